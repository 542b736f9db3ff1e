"""Running one rank's micro-batches of a global batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.parallel.mesh import Mesh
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
        self._sharder.before_passes(scale)
        for number, batch in enumerate(micro_batches, start=1):
            self._sharder.before_micro_batch(is_last=number == len(micro_batches))
            loss_sum = self._sharder.module(batch)
            (loss_sum * scale).backward()
            losses.append(loss_sum.detach())
            # The spent graph's nodes lie all over the heap, and would cut it too small for the next activations.
            del loss_sum
        self._sharder.after_backward()
        return total_loss(losses, self._sharder.mesh)

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        with evaluating(self._sharder):
            return total_loss([self._sharder.module(batch) for batch in micro_batches], self._sharder.mesh)


@contextmanager
def evaluating(sharder: Sharder) -> Iterator[None]:
    sharder.module.eval()
    sharder.before_passes(None)
    with torch.no_grad():
        yield
    sharder.after_evaluation()
    sharder.module.train()


def total_loss(losses: list[Tensor], mesh: Mesh) -> Tensor:
    own = torch.stack([torch.zeros((), device=mesh.device), *losses]).double().sum()
    # The ranks of a tensor-parallel group all hold the same loss.
    return mesh.sum(own) / mesh.tp_size
