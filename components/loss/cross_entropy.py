"""Next-token cross-entropy, fused with the output head so that the full logits never exist."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from meshtune.components.device.kernels import row_kernel
from meshtune.components.device.matmul import add_product
from meshtune.components.launch.allocator import large_empty

# Enough rows for the matmuls to run at full speed, at a cost in memory that does not grow with the batch.
CHUNK_ROWS = {"cpu": 512, "cuda": 2048}


AddProduct = Callable[[Tensor, Tensor], None]
"""Adds the product of two matrices to a gradient."""


class LogitTransform(NamedTuple):
    """What a model does to its head's output: `cap * tanh(scale * z / cap)`, or `scale * z` without a cap."""

    scale: float = 1.0
    cap: float | None = None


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


def cross_entropy_sum(logits: Tensor | LazyLogits, targets: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum, never the mean, of the losses of one prediction per row."""
    if isinstance(logits, Tensor):
        return (_losses(logits, targets) * weights).sum()
    weight, bias, targets, group = _own_rows(logits, targets)
    settings = logits.transform, group, torch.is_grad_enabled(), logits.compiled, logits.add_weight_gradient
    return _HeadCrossEntropy.apply(logits.hidden, weight, bias, targets, weights.float(), *settings)


@torch.no_grad()
def log_probs(logits: Tensor | LazyLogits, targets: Tensor) -> Tensor:
    """Of each row's target, without a gradient."""
    if isinstance(logits, Tensor):
        return -_losses(logits, targets)
    weight, bias, targets, group = _own_rows(logits, targets)
    losses = _in_two_kernels if logits.compiled else _in_place
    chunks = _chunks(logits.hidden, weight, bias, logits.compiled)
    return -torch.cat([losses(chunk, targets[rows, None], None, logits.transform, group)[0] for rows, chunk in chunks])


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    # Spelt out, because the CPU kernel of `cross_entropy` loses the many small terms of a large vocabulary's sum.
    shifted = logits.float() - logits.detach().amax(1, keepdim=True)
    return shifted.exp().sum(1).log() - shifted.gather(1, targets[:, None])[:, 0]


def _own_rows(logits: LazyLogits, targets: Tensor) -> tuple[Tensor, Tensor | None, Tensor, dist.ProcessGroup | None]:
    """This rank's part of the head, the targets counted from its first row, and the ranks with the other parts."""
    weight, bias = logits.weight, logits.bias
    if not isinstance(weight, DTensor):
        return weight, bias, targets, None
    mesh = weight.device_mesh
    targets = targets - mesh.get_local_rank() * -(-len(weight) // mesh.size())
    return weight.to_local(), bias.to_local() if isinstance(bias, DTensor) else None, targets, mesh.get_group()


def _chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None, compiled: bool) -> Iterator[tuple[slice, Tensor]]:
    """Some rows and their logits, which the next chunk's overwrite."""
    count = max(1, len(hidden))
    chunk_rows = math.ceil(count / math.ceil(count / CHUNK_ROWS[hidden.device.type]))
    scratch = large_empty((chunk_rows, len(weight)), weight.dtype, weight.device)
    for start in range(0, count, chunk_rows):
        rows = slice(start, start + chunk_rows)
        logits = torch.mm(hidden[rows], weight.T, out=scratch[: len(hidden[rows])])
        logits = logits if compiled else logits.float()
        yield rows, logits if bias is None else logits.add_(bias)


class _HeadCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits are at hand, so nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        transform: LogitTransform,
        group: dist.ProcessGroup | None,
        training: bool,
        compiled: bool,
        add_weight_gradient: AddProduct | None,
    ) -> Tensor:
        hidden_grad = torch.empty_like(hidden) if training else None
        weight_grad = bias_grad = None
        if training and ctx.needs_input_grad[1] and add_weight_gradient is None:
            weight_grad = large_empty(weight.shape, torch.float32, weight.device)
        if training and ctx.needs_input_grad[2]:
            bias_grad = weights.new_zeros(len(weight))
        loss = weights.new_zeros(())
        losses_and_gradient = _in_two_kernels if compiled else _in_place
        for rows, logits in _chunks(hidden, weight, bias, compiled):
            wanted = weights[rows, None] if training else None
            losses, logits = losses_and_gradient(logits, targets[rows, None], wanted, transform, group)
            loss += (weights[rows] * losses).sum()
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


def _in_place(
    logits: Tensor, targets: Tensor, weights: Tensor | None, transform: LogitTransform, group: dist.ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """Each row's loss. With `weights`, also the gradient of their weighted sum, which overwrites `logits`."""
    scale, cap = transform
    slope = None
    if cap is not None:
        slope = 1 - logits.mul_(scale / cap).tanh_().square()
        logits.mul_(cap)
    elif scale != 1:
        logits.mul_(scale)

    is_here = (targets >= 0) & (targets < logits.shape[1])
    targets = targets * is_here
    largest = logits.amax(1, keepdim=True)
    if group is not None:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    target_logits = logits.sub_(largest).gather(1, targets) * is_here
    sums = torch.stack([logits.exp_().sum(1, keepdim=True), target_logits])
    if group is not None:
        dist.all_reduce(sums, group=group)
    normaliser, target_logits = sums

    if weights is not None:
        logits.mul_(scale * weights / normaliser).scatter_add_(1, targets, -scale * weights * is_here)
        if slope is not None:
            logits.mul_(slope)
    return (normaliser.log() - target_logits)[:, 0], logits


def _in_two_kernels(
    logits: Tensor, targets: Tensor, weights: Tensor | None, transform: LogitTransform, group: dist.ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """The same, with no fp32 copy of the logits. The ranks' collectives go between the kernels."""
    targets = targets.clone()  # A slice's offset would be compiled in.
    log_sums, target_logits = _log_sums((logits, targets), *transform, compiled=True)
    if group is not None:
        largest = log_sums.clone()
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        sums = torch.stack([(log_sums - largest).exp(), target_logits])
        dist.all_reduce(sums, group=group)
        log_sums, target_logits = largest + sums[0].log(), sums[1]
    if weights is not None:
        logits = _gradient((logits, targets, weights.clone(), log_sums), *transform, compiled=True)
    return (log_sums - target_logits)[:, 0], logits


@row_kernel("cross-entropy")
def _log_sums(logits: Tensor, targets: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
    is_here = (targets >= 0) & (targets < logits.shape[1])
    target_logits = _transformed(logits.gather(1, targets * is_here), scale, cap) * is_here
    return _transformed(logits, scale, cap).logsumexp(1, keepdim=True), target_logits


@row_kernel("cross-entropy")
def _gradient(
    logits: Tensor, targets: Tensor, weights: Tensor, log_sums: Tensor, scale: float, cap: float | None
) -> Tensor:
    scores, is_target = _transformed(logits, scale, cap), torch.arange(logits.shape[1], device=logits.device) == targets
    slope = scale if cap is None else scale * (1 - (scores / cap).square())
    return (((scores - log_sums).exp() - is_target.float()) * weights * slope).to(logits.dtype)


def _transformed(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    return logits.float() * scale if cap is None else (logits.float() * (scale / cap)).tanh() * cap
