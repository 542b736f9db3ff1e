"""One file for each method. A method turns a step's samples into the batch that the engine trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from meshtune.components.config.generation import GenerationConfig
from meshtune.components.config.method import MethodConfig
from meshtune.components.data.corpus import Corpus
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch, Scorer


@dataclass
class Method:
    config: Any
    reference: Scorer
    policy: Scorer
    """The model as it is now. Each call is a forward pass."""
    max_length: int
    """For samples that the method makes itself."""
    generation: GenerationConfig = GenerationConfig()  # noqa: RUF009  It is frozen.
    """How the samples came about, if they are rollouts."""

    uses_scores = True
    """False where the loss is a sum over the labels that the engine knows: a cross-entropy or a divergence."""
    uses_reference = False

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        raise NotImplementedError

    def also_scored(self, samples: Sequence[Sample]) -> list[Sample]:
        """What else the reference will be asked about for this global batch."""
        return []

    @staticmethod
    def check_data(config: Any, corpus: Corpus) -> None:
        """Warn of data that suits the method badly."""


def method_class(config: MethodConfig) -> type[Method]:
    """`dpo` is the class `Dpo` in dpo.py."""
    return getattr(import_module(f"{__name__}.{config.name}"), config.name.capitalize())
