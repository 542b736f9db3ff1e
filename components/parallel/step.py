"""Running one rank's micro-batches of a global batch."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from meshtune.components.data.micro_batch import MicroBatch
from meshtune.components.parallel.sharder import Sharder


class Step(Protocol):
    """Takes all the micro-batches at once, because a pipeline schedule owns the order of its passes.

    Both methods return the loss summed over the whole global batch, on every rank.
    """

    def forward_backward(self, micro_batches: Sequence[MicroBatch], scale: float) -> Tensor:
        """Leaves the gradients of `scale` times each rank's loss, averaged over the gradient group."""
        ...

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Tensor: ...


class PlainStep:
    def __init__(self, sharder: Sharder) -> None:
        self._sharder = sharder

    def forward_backward(self, micro_batches: Sequence[MicroBatch], scale: float) -> Tensor:
        losses = []
        for number, batch in enumerate(micro_batches, start=1):
            self._sharder.before_micro_batch(is_last=number == len(micro_batches))
            loss_sum = self._sharder.module(batch)
            (loss_sum * scale).backward()
            losses.append(loss_sum.detach())
        self._sharder.after_backward()
        return self._total(losses)

    @torch.no_grad()
    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        self._sharder.module.eval()
        losses = [self._sharder.module(batch) for batch in micro_batches]
        self._sharder.after_evaluation()
        self._sharder.module.train()
        return self._total(losses)

    def _total(self, losses: list[Tensor]) -> Tensor:
        mesh = self._sharder.mesh
        # The ranks of a tensor-parallel group all hold the same loss.
        return mesh.sum(torch.stack(losses).double().sum()) / mesh.tp_size
