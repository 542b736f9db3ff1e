"""The interface of every place that metrics go to."""

from collections.abc import Mapping
from typing import Protocol

Metrics = Mapping[str, float]


class MetricLogger(Protocol):
    def log(self, metrics: Metrics) -> None:
        """One line of `metrics.jsonl`: a training step's, or a validation's."""

    def close(self) -> None: ...
