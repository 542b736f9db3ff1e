"""`metrics.jsonl`."""

import json
from pathlib import Path

from meshtune.components.loggers.logger import Metrics


class JsonlLogger:
    def __init__(self, path: Path) -> None:
        self._file = path.open("a", encoding="utf-8", buffering=1)

    def log(self, metrics: Metrics) -> None:
        self._file.write(json.dumps(metrics) + "\n")

    def close(self) -> None:
        self._file.close()
