"""Feeding experiment trackers from threads, so that their outages neither end nor slow a run."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from meshtune.components.config.tree import without_passwords
from meshtune.components.errors import first_line
from meshtune.components.run.metrics import Metrics

logger = logging.getLogger(__name__)

Outcome = Literal["finished", "stopped", "failed"]

_SECONDS_TO_FINISH = 20
"""Less than the 30 that torchrun and Slurm leave between SIGTERM and SIGKILL."""
_SECONDS_BETWEEN_SENDS, _MOST_SECONDS_BETWEEN_TRIES = 1.0, 60.0
_LINES_PER_SEND = 64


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


class Trackers:
    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self._feeds = [_Feed(tracker) for tracker in trackers]

    def log(self, metrics: Metrics) -> None:
        values = {key: value for key, value in metrics.items() if key != "step" and isinstance(value, int | float)}
        for feed in self._feeds:
            feed.unsent.append(Line(int(metrics["step"]), values, time.time()))

    def close(self, outcome: Outcome) -> None:
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for feed in self._feeds:
            feed.end(outcome)
        for feed in self._feeds:
            feed.wait(deadline)


class _Feed:
    """One tracker's thread. A line leaves `unsent` only once the tracker has it."""

    def __init__(self, tracker: Tracker) -> None:
        self.unsent: deque[Line] = deque()
        self._tracker = tracker
        self._outcome: Outcome = "failed"
        self._ending = threading.Event()
        self._is_started = self._is_finished = False
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._work, name=tracker.name, daemon=True)
        self._thread.start()

    def end(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._ending.set()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0, deadline - time.monotonic()))
        if not self._is_finished:
            cause = "it does not answer" if self._thread.is_alive() else self._failure
            unsent = self.unsent.copy()
            lacks = f"the metrics from step {unsent[0].step} on" if unsent else "the end of the run"
            logger.warning("%s lacks %s (%s). metrics.jsonl has everything.", self._tracker.name, lacks, cause)

    def _work(self) -> None:
        pause, is_last_try = _SECONDS_BETWEEN_SENDS, False
        while not is_last_try:
            is_last_try = self._ending.is_set()
            try:
                self._catch_up()
                if is_last_try:
                    self._tracker.finish(self._outcome)
                    self._is_finished = True
            except Exception as error:  # Each client has errors of its own, and none may reach the run.
                is_news, self._failure = self._failure is None, without_passwords(first_line(error))
                if is_news and not is_last_try:
                    logger.warning("%s failed (%s). Training goes on, and retries.", self._tracker.name, self._failure)
                pause = min(2 * pause, _MOST_SECONDS_BETWEEN_TRIES)
            else:
                if self._failure is not None:
                    logger.info("%s works again, and has caught up.", self._tracker.name)
                pause, self._failure = _SECONDS_BETWEEN_SENDS, None
            self._ending.wait(pause)

    def _catch_up(self) -> None:
        if not self._is_started:
            self._tracker.start()
            self._is_started = True
        for count in range(len(self.unsent), 0, -_LINES_PER_SEND):
            # By index, because a deque may not be iterated while the training thread appends to it.
            lines = [self.unsent[index] for index in range(min(count, _LINES_PER_SEND))]
            self._tracker.send(lines)
            for _ in lines:
                self.unsent.popleft()
