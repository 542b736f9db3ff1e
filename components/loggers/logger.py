"""The interfaces of the places that metrics go to."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

Metrics = Mapping[str, float]
Outcome = Literal["finished", "stopped", "failed"]


class MetricLogger(Protocol):
    def log(self, metrics: Metrics) -> None:
        """One line of `metrics.jsonl`: a training step's, or a validation's."""

    def close(self) -> None: ...


class Line(NamedTuple):
    """A line of `metrics.jsonl` on its way to a tracker."""

    step: int
    values: Metrics
    time: float
    """When it was logged, in seconds since 1970."""


class TrackedRun(NamedTuple):
    id: str
    """The same after a resume."""
    folder: Path
    config: dict[str, Any]
    first_step: int


class Tracker(Protocol):
    """An experiment tracker's client. Its constructor may refuse with a `UserError`, but never uses the network.

    The methods run in a thread of their own, so they may fail or hang. `start` and `send` are then tried again.
    """

    name: str

    def start(self) -> None: ...

    def send(self, lines: Sequence[Line]) -> None: ...

    def finish(self, outcome: Outcome) -> None: ...
