"""Running one rank's micro-batches of a global batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.model.language_model import Objective, cross_entropy
from meshtune.components.parallel.context import LocalShare
from meshtune.components.parallel.sharder import Sharder


class Step:
    """Takes all the micro-batches at once, because a pipeline schedule owns the order of its passes.

    Both methods return the loss summed over the whole global batch, on every rank.
    """

    def __init__(self, sharder: Sharder, local_share: LocalShare) -> None:
        self._sharder, self._local_share = sharder, local_share

    def forward_backward(
        self, micro_batches: Sequence[MicroBatch], scale: float, objective: Objective = cross_entropy
    ) -> Tensor:
        """Leaves the gradients of `scale` times each rank's loss, averaged over the gradient group."""
        self._sharder.before_passes(scale)
        losses = self._run(micro_batches, scale, objective)
        self._after_backward()
        return self._total(losses)

    @torch.no_grad()
    def evaluate(
        self, micro_batches: Sequence[MicroBatch], objective: Objective = cross_entropy, training: bool = False
    ) -> Tensor:
        self._sharder.module.train(training)
        self._sharder.before_passes(None)
        losses = self._run(micro_batches, None, objective)
        self._sharder.after_evaluation()
        self._sharder.module.train()
        return self._total(losses)

    def _run(self, micro_batches: Sequence[MicroBatch], scale: float | None, objective: Objective) -> list[Tensor]:
        losses = []
        for number, batch in enumerate(micro_batches, start=1):
            if scale is not None:
                self._sharder.before_micro_batch(is_last=number == len(micro_batches))
            loss_sum = self._sharder.module(*self._local_share(batch), objective)
            if scale is not None:
                (loss_sum * scale).backward()
            losses.append(loss_sum.detach())
            # The spent graph's nodes lie all over the heap, and would cut it too small for the next activations.
            del loss_sum
        return losses

    def _after_backward(self) -> None:
        self._sharder.after_backward()
        self._sharder.rescale_expert_gradients()

    def _total(self, losses: list[Tensor]) -> Tensor:
        mesh = self._sharder.mesh
        return mesh.total(torch.stack([torch.zeros((), device=mesh.device), *losses]).double().sum())
