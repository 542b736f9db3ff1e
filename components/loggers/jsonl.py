"""`metrics.jsonl`."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from meshtune.components.errors import RunError
from meshtune.components.loggers.logger import Metrics

logger = logging.getLogger(__name__)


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

    def close(self) -> None:
        pass
