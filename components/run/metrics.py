"""Writing and reading `metrics.jsonl`."""

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from meshtune.components.data.reading.rows import printable
from meshtune.components.errors import RunError

logger = logging.getLogger(__name__)

Metrics = Mapping[str, float]
"""One line: a training step's, or a validation's."""

ACCURACY, MARGIN, LENGTH = "rewards/accuracies", "rewards/margins", "completions/mean_length"
_OF_EVERY_METHOD = (
    *("step", "epoch", "loss", "grad_norm", "lr", "num_tokens", "num_label_tokens", "num_computed_tokens"),
    *("step_seconds", "tokens_per_second", "tflops", "mfu", "peak_memory_gib", "peak_reserved_gib"),
    *("balance_loss", "max_expert_load"),
)
_RESERVED_STARTS = ("val_", "num_", "peak_", "step_", "tokens_")
_MOST_IN_A_HEADLINE = 3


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


def is_reserved(name: str) -> bool:
    """Whether the run keeps the name for itself, so that a method may not return it."""
    return name != "loss" and (name in _OF_EVERY_METHOD or name.startswith(_RESERVED_STARTS))


def method_metrics(keys: Iterable[str]) -> list[str]:
    """The keys that only the run's method logs, in training or in validation."""
    return [key for key in keys if key.removeprefix("val_") not in _OF_EVERY_METHOD]


def headline(metrics: Metrics, validation: bool) -> dict[str, float]:
    """The few of a method's metrics that are shown beside its loss, under short names."""
    prefix = "val_" if validation else ""
    if prefix + ACCURACY in metrics:
        names = {prefix + ACCURACY: f"{prefix}accuracy", prefix + MARGIN: f"{prefix}margin"}
    elif prefix + "reward" in metrics and prefix + LENGTH in metrics:
        names = {prefix + "reward": f"{prefix}reward", prefix + LENGTH: f"{prefix}length"}
    else:
        own = [key for key in method_metrics(metrics) if key.startswith("val_") == validation]
        own = [key for key in own if not key.startswith("val_completions/")]
        names = {key: printable(key) for key in own[:_MOST_IN_A_HEADLINE]}
    return {name: metrics[key] for key, name in names.items() if isinstance(metrics.get(key), int | float)}
