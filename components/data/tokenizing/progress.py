"""Showing how far a long preparation is."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(rows: Iterable[T], label: str, count: Callable[[], int | None]) -> Iterator[Iterable[T]]:
    """`rows`, with a bar on a terminal or a line now and then in a log. Only the bar pays for `count`."""
    if not sys.stderr.isatty():
        yield _logging_now_and_then(rows, label)
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(f"Preparing {label}", total=None)
        yield bar.track(rows, total=count(), task_id=task)


def _logging_now_and_then(rows: Iterable[T], label: str) -> Iterator[T]:
    last_line = time.monotonic()
    for done, row in enumerate(rows):
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            logger.info("Preparing %s: %s rows so far.", label, f"{done:,}")
            last_line = time.monotonic()
        yield row
