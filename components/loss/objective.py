"""What the model hands to an objective, and what it gets back."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor


class LogitTransform(NamedTuple):
    """What a model does to its head's output: `cap * tanh(scale * z / cap)`, or `scale * z` without a cap."""

    scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class LazyLogits:
    """Logits that have not been computed, so that the objective can go through them a chunk at a time."""

    hidden: Tensor
    weight: Tensor
    """A DTensor when tensor parallelism has sharded the vocabulary."""
    bias: Tensor | None
    transform: LogitTransform
    compiled: bool = False
    """Whether to use compiled kernels on them."""


class Objective(Protocol):
    def __call__(self, logits: Tensor | LazyLogits, targets: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum, never the mean, of the losses of one prediction per row."""
        ...
