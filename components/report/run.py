"""Reading a run's folder, which may be from another release, or still being written."""

import json
import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from meshtune.components.config.display import flattened
from meshtune.components.config.parsing import read, settled
from meshtune.components.config.validation import keeps_spelling, validate
from meshtune.components.errors import UserError, root_cause
from meshtune.components.report.facts import Facts
from meshtune.components.run.folder import RunFolder

logger = logging.getLogger(__name__)


class Series(NamedTuple):
    steps: NDArray[np.int64]
    """Ascending, each once."""
    values: NDArray[np.float64]

    def finite(self) -> "Series":
        kept = np.isfinite(self.values)
        return Series(self.steps[kept], self.values[kept])


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    config: dict[str, str]
    metrics: dict[str, Series]
    facts: Facts

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        if not folder.metrics.is_file():
            raise UserError(f"{folder.path} is not a run's folder: it has no metrics.jsonl. Name a run's output_dir.")
        try:
            metrics = _read_metrics(folder.metrics)
        except OSError as error:
            raise UserError(f"{folder.metrics} cannot be read: {error.strerror}.") from None
        config, facts = {}, Facts()
        try:
            config = _read_config(folder.config)
        except (OSError, ValueError, UserError) as error:
            logger.warning("The report leaves out %s: %s", folder.config, root_cause(error))
        try:
            facts = Facts.read(folder.facts) if folder.facts.exists() else facts
        except (OSError, ValueError) as error:
            logger.warning("The report leaves out %s: %s", folder.facts, root_cause(error))
        return cls(folder.path, config, metrics, facts)

    @property
    def last_step(self) -> int:
        return max((int(series.steps[-1]) for series in self.metrics.values()), default=0)

    def difference(self, other: Self, key: str) -> Series | None:
        """|own - other's| / |other's| at the steps that both have, if there are any."""
        if key not in self.metrics or key not in other.metrics:
            return None
        own, others = self.metrics[key], other.metrics[key]
        steps, here, there = np.intersect1d(own.steps, others.steps, assume_unique=True, return_indices=True)
        scale = np.abs(others.values[there])
        gaps = np.abs(own.values[here] - others.values[there]) / np.where(scale > 0, scale, 1)
        return Series(steps, gaps) if len(steps) else None


def _read_config(path: Path) -> dict[str, str]:
    """Not through `load_config`, which imports the modules that a config names: looking at a run runs no code."""
    keys = settled(read(path), keeps_spelling)
    if not keys or not isinstance(keys, dict):
        raise ValueError("it holds no config.")
    # The schema adds the defaults of keys that are newer than the run, which would otherwise show as differences.
    with suppress(UserError):
        keys = validate(keys).model_dump(mode="json")
    return flattened(keys)


def _read_metrics(path: Path) -> dict[str, Series]:
    by_key: dict[str, dict[int, float]] = defaultdict(dict)
    unreadable = []
    with path.open("rb") as file:
        for number, text in enumerate(file, start=1):
            try:
                line = json.loads(text)
                step = int(line.pop("step"))
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
                if text.strip() and text.endswith(b"\n"):  # A last line without its end is still being written.
                    unreadable.append(number)
                continue
            for key, value in line.items():
                if type(value) in (float, int):
                    by_key[key][step] = value
    if unreadable:
        logger.warning("%s: skipping %d unreadable line(s). First: line %d.", path, len(unreadable), unreadable[0])
    metrics = {}
    for key, by_step in by_key.items():
        steps, values = np.fromiter(by_step, np.int64), np.fromiter(by_step.values(), np.float64)
        order = np.argsort(steps)
        metrics[key] = Series(steps[order], values[order])
    return metrics
