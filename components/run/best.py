"""The best validation so far. It is read off the lines of metrics, which each checkpoint holds."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from meshtune.components.run.metrics import Metrics

_LOWEST_IS_BEST = ("loss", "cross_entropy", "divergence")


class Best(NamedTuple):
    step: int
    value: float
    validations_since: int


def best_of(lines: Iterable[Metrics], metric: str) -> Best | None:
    """Of equal values, the first."""
    sign = 1 if metric.partition("/")[0].endswith(tuple(f"_{name}" for name in _LOWEST_IS_BEST)) else -1
    found = [(int(line["step"]), line[metric]) for line in lines if math.isfinite(line.get(metric, math.nan))]
    if not found:
        return None
    index = min(range(len(found)), key=lambda index: sign * found[index][1])
    return Best(*found[index], validations_since=len(found) - 1 - index)
