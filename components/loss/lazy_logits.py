"""A loss that is fused with the output head, a chunk of rows at a time, so that the full logits never exist."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from meshtune.components.device.collectives import own_rows, sum_gradient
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


class Rows(NamedTuple):
    """Trained rows that take the place of a frozen table's own."""

    tokens: NDArray[np.int64]
    values: Tensor

    def within(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        """The places and the values of those in one rank's part of the table."""
        (own,) = np.nonzero((self.tokens >= first) & (self.tokens < first + count))
        slots, places = torch.from_numpy(np.stack([own, self.tokens[own] - first])).to(
            self.values.device, non_blocking=True
        )
        return places, self.values.index_select(0, slots)


class Head(NamedTuple):
    """One rank's part of the vocabulary."""

    weight: Tensor
    bias: Tensor | None
    first: int = 0
    """The token of its first row."""
    group: dist.ProcessGroup | None = None
    """The ranks that have the other parts."""
    places: Tensor | None = None
    rows: Tensor | None = None
    """They replace the rows of `weight` at those places."""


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
    rows: Rows | None = None

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def own_head(self) -> Head:
        weight, bias, first, group, rows = self.weight, self.bias, 0, None, self.rows
        if isinstance(weight, DTensor):
            mesh = weight.device_mesh
            first, group = own_rows(len(weight), mesh.get_group()).start, mesh.get_group()
            weight, bias = weight.to_local(), bias.to_local() if isinstance(bias, DTensor) else None
            rows = rows and rows._replace(values=sum_gradient(rows.values, group))
        return Head(weight, bias, first, group, *(rows.within(first, len(weight)) if rows else (None, None)))


def over_ranks(columns: Tensor, logarithms: int, group: dist.ProcessGroup | None) -> Tensor:
    """The sums over the vocabulary's parts. The first few columns are logarithms of sums."""
    if group is None:
        return columns
    by_rank = [torch.empty_like(columns) for _ in range(group.size())]
    dist.all_gather(by_rank, columns, group)
    stacked = torch.stack(by_rank)
    return torch.cat([stacked[..., :logarithms].logsumexp(0), stacked[..., logarithms:].sum(0)], 1)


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
        logits = scratch[: len(hidden[rows])]
        add_product(logits, hidden[rows], weight.T, overwrite=True)
        if head.places is not None and head.rows is not None:
            logits.index_copy_(1, head.places, hidden[rows] @ head.rows.T)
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
        places: Tensor | None,
        trained_rows: Tensor | None,
        chunk_loss: ChunkLoss,
        training: bool,
        compiled: bool,
        add_weight_gradient: AddProduct | None,
        most_rows: int,
    ) -> Tensor:
        hidden_grad = torch.empty_like(hidden) if training else None
        weight_grad = bias_grad = rows_grad = None
        loss = hidden.new_zeros((), dtype=torch.float32)
        if training and ctx.needs_input_grad[1] and add_weight_gradient is None:
            weight_grad = large_empty(weight.shape, torch.float32, weight.device)
        if training and ctx.needs_input_grad[2]:
            bias_grad = loss.new_zeros(len(weight))
        if training and trained_rows is not None:
            rows_grad = loss.new_zeros(trained_rows.shape)
        head = Head(weight, bias, places=places, rows=trained_rows)
        for rows, logits in logits_in_chunks(hidden, head, compiled, most_rows):
            of_chunk, logits = chunk_loss(rows, logits, training)
            loss += of_chunk
            if hidden_grad is None:
                continue
            logits_grad = logits.to(weight.dtype)
            if rows_grad is None or places is None or trained_rows is None:
                # Never oneDNN, whose order of summing loses more of a large vocabulary's many small terms.
                torch.mm(logits_grad, weight, out=hidden_grad[rows])
            else:  # The rest of such a head is frozen, so nothing below reads the columns that are cleared.
                own_grad = logits_grad[:, places]
                add_product(rows_grad, own_grad.T, hidden[rows])
                torch.addmm(
                    own_grad @ trained_rows, logits_grad.index_fill_(1, places, 0), weight, out=hidden_grad[rows]
                )
            if add_weight_gradient is not None:
                add_weight_gradient(logits_grad.T, hidden[rows])
            elif weight_grad is not None:
                add_product(weight_grad, logits_grad.T, hidden[rows], overwrite=not rows.start)
            if bias_grad is not None:
                bias_grad += logits.sum(0, dtype=torch.float32)
        if hidden_grad is not None and group is not None:
            dist.all_reduce(hidden_grad, group=group)
        ctx.gradients = hidden_grad, weight_grad, bias_grad, None, None, None, rows_grad
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        # Letting go of them allows autograd to keep each as `.grad` without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.mul_(loss_grad) for grad in gradients), *[None] * 5
