"""`metrics.jsonl`."""

import json
from pathlib import Path

from meshtune.components.errors import RunError
from meshtune.components.loggers.logger import Metrics


class JsonlLogger:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)

    def log(self, metrics: Metrics) -> None:
        line = json.dumps(metrics).encode() + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise RunError(f"Could not write {self._file.name}: {error.strerror}.") from None

    def close(self) -> None:
        self._file.close()
