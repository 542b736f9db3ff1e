"""What a method gives the engine, and what it gets back."""

from collections.abc import Sequence
from typing import NamedTuple

from meshtune.components.data.sample import Sample


class Batch(NamedTuple):
    """A global batch. Its loss is the labels' summed cross-entropy, over `denominator`."""

    samples: Sequence[Sample]
    denominator: int


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    num_tokens: int
    num_label_tokens: int
    num_computed_tokens: int
    flops: float
    metrics: dict[str, float]
    """What else there is to log."""
