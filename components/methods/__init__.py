"""One file for each method. A method turns a step's samples into the batch that the engine trains on."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from torch import Tensor

from meshtune.components.config.method import MethodConfig
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch

Scorer = Callable[[Sequence[Sample]], list[Tensor]]


class Method:
    uses_scores = True
    """False where the loss is the labels' cross-entropy itself."""
    uses_reference = False

    def __init__(self, config: Any, reference: Scorer) -> None:
        self.config, self.reference = config, reference

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        raise NotImplementedError


def method_class(config: MethodConfig) -> type[Method]:
    """`dpo` is the class `Dpo` in dpo.py."""
    return getattr(import_module(f"{__name__}.{config.name}"), config.name.capitalize())
