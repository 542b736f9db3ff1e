"""The user's own loss: any function of the global batch's label log-probabilities."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from meshtune.components.config.importing import import_target
from meshtune.components.config.method import CustomConfig
from meshtune.components.data.sample import IGNORE_INDEX, Sample
from meshtune.components.engine.batch import Batch
from meshtune.components.errors import UserError, first_line
from meshtune.components.methods import Method
from meshtune.components.run.metrics import is_reserved


@dataclass
class Custom(Method):
    config: CustomConfig

    def __post_init__(self) -> None:
        config = self.config
        self._function = import_target(config.loss, "method.loss")
        try:
            signature = inspect.signature(self._function)
            self._wanted = signature.parameters.keys() & {"reference", "labels"}
            signature.bind([], **dict.fromkeys(self._wanted), **config.arguments)
        except (TypeError, ValueError) as error:
            raise self._error(f"does not take the log-probabilities and method.arguments: {error}") from None
        self.uses_reference = "reference" in self._wanted
        if config.reference and not self.uses_reference:
            raise self._error("has no parameter `reference`, so method.reference would do nothing. Remove the key")

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        return Batch(samples, 1, self._loss, group_size=2 if self.config.pairs else 1)

    def _loss(self, samples: Sequence[Sample], scores: list[Tensor]) -> dict[str, Tensor]:
        # Copies, which the function is free to change in place.
        keywords = {"reference": [score.clone() for score in self.reference(samples)]} if self.uses_reference else {}
        if "labels" in self._wanted:
            keywords["labels"] = [torch.from_numpy(s.labels[1:][s.labels[1:] != IGNORE_INDEX]) for s in samples]
        try:
            found = self._function([score.clone() for score in scores], **keywords, **self.config.arguments)
        except Exception as error:  # The function is the user's, and so is whatever it raises.
            raise self._error(f"failed ({type(error).__name__}: {first_line(error)})") from error
        found = found if isinstance(found, dict) else {"loss": found}
        if not isinstance(found.get("loss"), Tensor):
            raise self._error("should return a tensor, or a dict of metrics with a tensor under 'loss'")
        for name, value in found.items():
            if not isinstance(name, str) or is_reserved(name):
                raise self._error(f"returns the metric {name!r}, a name that meshtune keeps for its own. Rename it")
            if not isinstance(value, Tensor | Real) or torch.as_tensor(value).numel() != 1:
                raise self._error(f"should return one number as '{name}'. Take a mean or a sum")
        numbers = {name: torch.as_tensor(value, dtype=torch.float64).sum() for name, value in found.items()}
        # JSON has no NaN.
        return {name: value for name, value in numbers.items() if name == "loss" or value.isfinite()}

    def _error(self, problem: str) -> UserError:
        return UserError(f"method.loss: {self.config.loss} {problem}.")
