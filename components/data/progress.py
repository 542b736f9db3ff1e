"""Showing how far a long preparation is."""

import sys
from collections.abc import Callable, Iterable

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 30


def progress(rows: Iterable[object], label: str, count: Callable[[], int | None]) -> tqdm:
    """`rows`, with a bar that a log gets only now and then. Only a terminal pays for `count`."""
    total, pause = (count(), 0.1) if sys.stderr.isatty() else (None, _SECONDS_BETWEEN_LOG_LINES)
    return tqdm(rows, f"Preparing {label}", total, leave=False, delay=pause, mininterval=pause, miniters=1)
