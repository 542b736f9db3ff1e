"""Rewards and metrics: from answers to one number each, which is the same on every rank."""

import logging
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshtune.components.config.generation import is_reward_model, short_names
from meshtune.components.data.formats.prompts import ANSWER_COLUMNS
from meshtune.components.data.reading.rows import excerpt
from meshtune.components.errors import UserError
from meshtune.components.generation import metrics
from meshtune.components.generation.own_function import OwnFunction, Values
from meshtune.components.generation.questions import Answer, Question, Speech
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.parallel.rank_zero import on_rank_0

logger = logging.getLogger(__name__)

Scorer = Callable[[Sequence[Answer]], Values]


class Verdicts(NamedTuple):
    values: dict[str, NDArray[np.float64]]
    """By each judge's short name. NaN where it has returned None."""
    metrics: dict[str, float]
    extras: dict[str, list[Any]]
    """These two are what functions have given to `log_metric` and `log_extra`."""

    def means(self, template: str = "{}") -> dict[str, float]:
        """Each judge's, and what the functions have logged. That cannot take the place of the run's own metrics."""
        means: dict[str, float] = {}
        for name, values in self.values.items():
            means |= mean_of(template.format(name), values)
        return means | {f"extra/{name}": value for name, value in self.metrics.items()}


class Judges:
    def __init__(self, names: tuple[str, ...], key: str, speech: Speech) -> None:
        self._names, self.key = dict(zip(names, short_names(names), strict=True)), key
        self.reward_models: dict[str, Scorer | None] = dict.fromkeys(filter(is_reward_model, names))
        """To be filled in once there is a mesh."""
        self._built_in = [name for name in names if name in (*metrics.OF_A_REPLY, "macro_f1")]
        own = [name for name in names if name not in self._built_in and name not in self.reward_models]
        self._functions = {name: OwnFunction(name, key, speech) for name in own}

    def check(self, questions: Iterable[Question]) -> None:
        """Before the first step, so that no late row ends the run."""
        columns: set[str] = set()
        comparing = [name for name in self._built_in if name != "valid_json"]
        for _, origin, row, reference, _ in questions if comparing or self._functions else ():
            columns.update(row.cells)
            if comparing and reference is None:
                raise UserError(
                    f"{self.key}: {comparing[0]} needs the right reply, which {origin} lacks. Name it with "
                    f'dataset.completion: "{{column}}", or call its column one of: {", ".join(ANSWER_COLUMNS)}.'
                )
            if "final_number" in comparing and metrics.last_number(reference or "") is None:
                raise UserError(
                    f"{self.key}: final_number needs a number in the right reply, but that of {origin} is "
                    f"{excerpt(reference)}. Remove the row, or use exact_match."
                )
        for function in self._functions.values():
            function.check(columns)

    def __call__(self, answers: Sequence[Answer], mesh: Mesh, **state: float) -> Verdicts:
        """A collective. Functions run once, on rank 0 and on the whole batch, so that no layout can change them."""
        values: dict[str, Any] = {name: scorer(answers) for name, scorer in self.reward_models.items() if scorer}
        found = on_rank_0(mesh, lambda: self._on_one_rank(answers, state))
        values |= found.values
        return found._replace(values={short: np.array(values[name], float) for name, short in self._names.items()})

    def _on_one_rank(self, answers: Sequence[Answer], state: dict[str, float]) -> Verdicts:
        logged: dict[str, list[float]] = {}
        extras: dict[str, list[Any]] = {}

        def log_metric(name: str, value: Real) -> None:
            logged.setdefault(str(name), []).append(float(value))

        context = {
            "trainer_state": SimpleNamespace(**state),
            "log_metric": log_metric,
            "log_extra": lambda column, cells: extras.setdefault(str(column), []).extend(cells),
        }
        values: dict[str, Any] = {name: function(answers, context) for name, function in self._functions.items()}
        texts, references = [one.verbatim for one in answers], [one.question.reference or "" for one in answers]
        for name in self._built_in:
            if name == "macro_f1":
                values[name] = [metrics.macro_f1(texts, references)] * len(answers)
            else:
                values[name] = list(map(metrics.OF_A_REPLY[name], texts, references))
        means = {name: float(np.mean(numbers)) for name, numbers in logged.items() if np.isfinite(numbers).all()}
        for name in [name for name, cells in extras.items() if len(cells) != len(texts)]:
            logger.warning(
                "%s: log_extra has got %d values of %r for %d completions, so they are left out.",
                *(self.key, len(extras.pop(name)), name, len(texts)),
            )
        # Whatever they are, they have to reach the other ranks and a JSON file.
        extras = {name: [_plain(cell) for cell in cells] for name, cells in extras.items()}
        return Verdicts(values, means, extras)


def _plain(cell: Any) -> Any:
    cell = cell.item() if getattr(cell, "ndim", None) == 0 else cell
    is_plain = type(cell) in (str, int, bool, type(None)) or (isinstance(cell, float) and np.isfinite(cell))
    return cell if is_plain else str(cell)


def weighted_sum(values: dict[str, NDArray[np.float64]], weights: Sequence[float] | None) -> NDArray[np.float64]:
    """NaN only where no reward has a value."""
    table = np.stack(list(values.values()), 1)
    return np.where(np.isnan(table).all(1), np.nan, np.nansum(table * np.array(weights or 1), 1))


def mean_of(name: str, values: NDArray[np.float64]) -> dict[str, float]:
    """Empty if there are none, since JSON has no NaN."""
    known = values[~np.isnan(values)]
    return {name: float(known.mean())} if len(known) else {}
