"""Reading a run's folder, which may be from another release, or still being written."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from meshtune.components.config.tree import flattened
from meshtune.components.errors import UserError, root_cause
from meshtune.components.run import atomic
from meshtune.components.run.folder import RunFolder

logger = logging.getLogger(__name__)

_ROLLOUTS_SHOWN = 4


@dataclass(frozen=True)
class Facts:
    """`run_facts.json`. Every field has a default, since a folder from an earlier release has no such file."""

    outcome: str = ""
    """`running`, `finished`, `stopped` or `failed`. A run that was killed stays `running`."""
    reason: str = ""
    total_steps: int | None = None
    layout: str = ""
    trained_parameters: int | None = None
    data: list[tuple[str, dict[str, int]]] = field(default_factory=list)
    sample_origin: str = ""
    sample: list[tuple[str, bool]] = field(default_factory=list)
    """Stretches of text, each with whether it is labelled."""
    rejected: list[tuple[str, bool]] = field(default_factory=list)
    """The other side, if `sample` is the chosen side of a pair."""

    def write(self, path: Path) -> None:
        atomic.write_text(path, json.dumps(asdict(self), indent=1))


@dataclass(frozen=True)
class ShownRollout:
    prompt: str
    completion: str
    reward: float | None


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
    rollouts: dict[int, list[ShownRollout]] = field(default_factory=dict)
    """A few of the first step's and of the last one's."""

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        if not folder.metrics.is_file():
            raise UserError(f"{folder.path} is not a run's folder: it has no metrics.jsonl. Name a run's output_dir.")
        try:
            metrics = _by_key(folder.read_metrics())
        except OSError as error:
            raise UserError(f"{folder.metrics} cannot be read: {error.strerror}.") from None
        config, facts = {}, Facts()
        with _left_out_if_damaged(folder.config):
            config = flattened(folder.read_config())
        with _left_out_if_damaged(folder.facts), suppress(FileNotFoundError):
            facts = TypeAdapter(Facts).validate_python(json.loads(folder.facts.read_bytes()))
        steps, rollouts = folder.rollout_steps(), {}
        for step in steps[:1] + steps[1:][-1:]:
            with _left_out_if_damaged(path := folder.rollout_file(step)), path.open("rb") as file:
                lines = map(json.loads, islice(file, _ROLLOUTS_SHOWN))
                rollouts[step] = TypeAdapter(list[ShownRollout]).validate_python(list(lines))
        return cls(folder.path, config, metrics, facts, rollouts)

    @property
    def last_step(self) -> int:
        return max((int(series.steps[-1]) for series in self.metrics.values()), default=0)

    @property
    def method(self) -> str:
        """A run from before there were others has no such key."""
        return self.config.get("method.name", "sft")

    def difference(self, other: Self, key: str) -> Series | None:
        """|own - other's| / |other's| at the steps that both have, if there are any and they mean the same."""
        if key not in self.metrics or key not in other.metrics or self.method != other.method:
            return None
        own, others = self.metrics[key], other.metrics[key]
        steps, here, there = np.intersect1d(own.steps, others.steps, assume_unique=True, return_indices=True)
        scale = np.abs(others.values[there])
        gaps = np.abs(own.values[here] - others.values[there]) / np.where(scale > 0, scale, 1)
        return Series(steps, gaps) if len(steps) else None


@contextmanager
def _left_out_if_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, UserError) as error:
        logger.warning("The report leaves out %s: %s", path, root_cause(error))


def _by_key(lines: list[dict[str, float]]) -> dict[str, Series]:
    by_key: dict[str, dict[int, float]] = defaultdict(dict)
    for line in sorted(lines, key=lambda line: line["step"]):
        for key, value in line.items():
            if key != "step" and type(value) in (float, int):
                by_key[key][int(line["step"])] = value
    return {
        key: Series(np.fromiter(by_step, np.int64), np.fromiter(by_step.values(), np.float64))
        for key, by_step in by_key.items()
    }
