"""Writing and reading `metrics.jsonl`."""

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from meshtune.components.errors import RunError

logger = logging.getLogger(__name__)

Metrics = Mapping[str, float]
"""One line: a training step's, or a validation's."""


class JsonlLogger:
    """It remembers all lines, so checkpoints and the model card do not depend on what becomes of the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = bytearray(path.read_bytes())

    @property
    def contents(self) -> bytes:
        return bytes(self._lines)

    def log(self, metrics: Metrics) -> None:
        line, is_intact = json.dumps(metrics).encode() + b"\n", False
        with suppress(OSError):
            is_intact = self._path.stat().st_size == len(self._lines)
        if not is_intact:
            logger.warning("%s was deleted or changed, so it is written again.", self._path)
        self._lines += line
        try:
            with self._path.open("ab" if is_intact else "wb") as file:
                file.write(line if is_intact else self._lines)
        except OSError as error:
            raise RunError(f"Could not write {self._path}: {error.strerror}.") from None


def parse_metrics(contents: bytes, name: object = "metrics.jsonl") -> list[dict[str, float]]:
    """The file may be damaged, or still being written."""
    lines, unreadable = [], []
    for number, text in enumerate(contents.splitlines(keepends=True), start=1):
        try:
            line = json.loads(text)
            lines.append(line | {"step": int(line["step"])})
        except (ValueError, TypeError, KeyError, OverflowError):
            if text.strip() and text.endswith(b"\n"):  # A last line without its end is still being written.
                unreadable.append(number)
    if unreadable:
        logger.warning("%s: skipping %d unreadable line(s). First: line %d.", name, len(unreadable), unreadable[0])
    return lines


def latest(lines: Iterable[Metrics]) -> dict[str, float]:
    """Each metric's last value."""
    return {key: value for line in lines for key, value in line.items()}
