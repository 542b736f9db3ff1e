"""A loss that is fused with the output head, a chunk of rows at a time, so that the full logits never exist."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from meshtune.components.device.matmul import add_product
from meshtune.components.launch.allocator import large_empty

# Enough rows for the matmuls to run at full speed, at a cost in memory that does not grow with the batch.
CHUNK_ROWS = {"cpu": 512, "cuda": 2048}

AddProduct = Callable[[Tensor, Tensor], None]
"""Adds the product of two matrices to a gradient."""
ChunkLoss = Callable[[slice, Tensor, bool], tuple[Tensor, Tensor]]
"""From some rows and their logits to their summed loss and, if asked for, its gradient, which may overwrite them."""


class LogitTransform(NamedTuple):
    """What a model does to its head's output: `cap * tanh(scale * z / cap)`, or `scale * z` without a cap."""

    scale: float = 1.0
    cap: float | None = None


def transformed(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    return logits.float() * scale if cap is None else (logits.float() * (scale / cap)).tanh() * cap


class Head(NamedTuple):
    """One rank's part of the vocabulary."""

    weight: Tensor
    bias: Tensor | None
    first: int = 0
    """The token of its first row."""
    group: dist.ProcessGroup | None = None
    """The ranks that have the other parts."""


class LazyLogits(NamedTuple):
    """Logits that have not been computed, so that a loss can go through them a chunk at a time."""

    hidden: Tensor
    weight: Tensor
    """A DTensor when tensor parallelism has sharded the vocabulary."""
    bias: Tensor | None
    transform: LogitTransform
    compiled: bool = False
    add_weight_gradient: AddProduct | None = None
    """Takes the weight's gradient in the place of autograd."""

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def own_head(self) -> Head:
        weight, bias = self.weight, self.bias
        if not isinstance(weight, DTensor):
            return Head(weight, bias)
        mesh = weight.device_mesh
        first = mesh.get_local_rank() * -(-len(weight) // mesh.size())
        return Head(weight.to_local(), bias.to_local() if isinstance(bias, DTensor) else None, first, mesh.get_group())


def at_temperature(logits: Tensor | LazyLogits, temperature: float) -> Tensor | LazyLogits:
    if isinstance(logits, Tensor):
        return logits if temperature == 1 else logits.float() / temperature
    scale, cap = logits.transform
    return logits._replace(transform=LogitTransform(scale / temperature, cap and cap / temperature))


def logits_in_chunks(hidden: Tensor, head: Head, compiled: bool, most_rows: int) -> Iterator[tuple[slice, Tensor]]:
    """Some rows and their logits, which the next chunk's overwrite."""
    count, weight = max(1, len(hidden)), head.weight
    chunk_rows = math.ceil(count / math.ceil(count / most_rows))
    scratch = large_empty((chunk_rows, len(weight)), weight.dtype, weight.device)
    for start in range(0, count, chunk_rows):
        rows = slice(start, start + chunk_rows)
        logits = torch.mm(hidden[rows], weight.T, out=scratch[: len(hidden[rows])])
        logits = logits if compiled else logits.float()
        yield rows, logits if head.bias is None else logits.add_(head.bias)


def chunked_loss(logits: LazyLogits, chunk_loss: ChunkLoss, most_rows: int) -> Tensor:
    settings = torch.is_grad_enabled(), logits.compiled, logits.add_weight_gradient, most_rows
    return _HeadLoss.apply(logits.hidden, *logits.own_head(), chunk_loss, *settings)


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits are at hand, so nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        _first: int,
        group: dist.ProcessGroup | None,
        chunk_loss: ChunkLoss,
        training: bool,
        compiled: bool,
        add_weight_gradient: AddProduct | None,
        most_rows: int,
    ) -> Tensor:
        hidden_grad = torch.empty_like(hidden) if training else None
        weight_grad = bias_grad = None
        loss = hidden.new_zeros((), dtype=torch.float32)
        if training and ctx.needs_input_grad[1] and add_weight_gradient is None:
            weight_grad = large_empty(weight.shape, torch.float32, weight.device)
        if training and ctx.needs_input_grad[2]:
            bias_grad = loss.new_zeros(len(weight))
        for rows, logits in logits_in_chunks(hidden, Head(weight, bias), compiled, most_rows):
            of_chunk, logits = chunk_loss(rows, logits, training)
            loss += of_chunk
            if hidden_grad is None:
                continue
            logits_grad = logits.to(weight.dtype)
            torch.mm(logits_grad, weight, out=hidden_grad[rows])
            if add_weight_gradient is not None:
                add_weight_gradient(logits_grad.T, hidden[rows])
            elif weight_grad is not None:
                add_product(weight_grad, logits_grad.T, hidden[rows], overwrite=not rows.start)
            if bias_grad is not None:
                bias_grad += logits.sum(0, dtype=torch.float32)
        if hidden_grad is not None and group is not None:
            dist.all_reduce(hidden_grad, group=group)
        ctx.gradients = hidden_grad, weight_grad, bias_grad
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        # Letting go of them allows autograd to keep each as `.grad` without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.mul_(loss_grad) for grad in gradients), *[None] * 7
