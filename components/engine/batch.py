"""What a method gives the engine, and what it gets back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from meshtune.components.data.sample import Sample
from meshtune.components.loss.divergence import Divergence

Scorer = Callable[[Sequence[Sample]], list[Tensor]]
Loss = Callable[[Sequence[Sample], list[Tensor]], dict[str, Tensor]]
"""From samples and their scores to `loss` and any metrics. A sample's score is a vector: the log-probability of each of
its labels, or a scalar head's output, in float64 on the CPU."""


class Batch(NamedTuple):
    """A global batch. Its loss and its metrics are sums, which the engine divides by `denominator`."""

    samples: Sequence[Sample]
    denominator: int
    loss: Loss | None = None
    """Default: the labels' cross-entropy."""
    group_size: int = 1
    """So many consecutive samples come from one row of the data."""
    is_separable: bool = False
    """Whether the loss is a sum over the groups. It may then be given any few of them, which saves a forward pass."""
    divergence: Divergence | None = None
    """In the place of `loss`: how the model is compared with the engine's teacher at each label."""
    temperature: float = 1
    """The scores are those of the logits divided by it."""
    needs_scores: bool = True
    """False for a loss whose value and slopes are the same at any scores. They are then not computed."""

    def means(self, scores: list[Tensor]) -> dict[str, float]:
        assert self.loss is not None
        return {name: float(total) / self.denominator for name, total in self.loss(self.samples, scores).items()}


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    num_tokens: int
    num_label_tokens: int
    num_computed_tokens: int
    flops: float
    metrics: dict[str, float]
    """What else there is to log."""
