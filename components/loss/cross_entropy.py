"""Next-token cross-entropy."""

import torch
import torch.distributed as dist
from torch import Tensor

from meshtune.components.device.kernels import row_kernel
from meshtune.components.loss.lazy_logits import (
    CHUNK_ROWS,
    LazyLogits,
    LogitTransform,
    chunked_loss,
    logits_in_chunks,
    over_ranks,
    transformed,
)


def cross_entropy_sum(logits: Tensor | LazyLogits, targets: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum, never the mean, of the losses of one prediction per row."""
    if isinstance(logits, Tensor):
        return (_losses(logits, targets) * weights).sum()
    head, weights = logits.own_head(), weights.float()
    losses_and_gradient, targets = _in_two_kernels if logits.compiled else _in_place, targets - head.first

    def chunk_loss(rows: slice, chunk: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        wanted = weights[rows, None] if training else None
        losses, gradient = losses_and_gradient(chunk, targets[rows, None], wanted, logits.transform, head.group)
        return (weights[rows] * losses).sum(), gradient

    return chunked_loss(logits, chunk_loss, CHUNK_ROWS[logits.device.type])


@torch.no_grad()
def log_probs(logits: Tensor | LazyLogits, targets: Tensor) -> Tensor:
    """Of each row's target, without a gradient."""
    if isinstance(logits, Tensor):
        return -_losses(logits, targets)
    head, losses = logits.own_head(), _in_two_kernels if logits.compiled else _in_place
    chunks = logits_in_chunks(logits.hidden, head, logits.compiled, CHUNK_ROWS[logits.device.type])
    targets = targets[:, None] - head.first
    return -torch.cat([losses(chunk, targets[rows], None, logits.transform, head.group)[0] for rows, chunk in chunks])


@torch.no_grad()
def likeliest_tokens(logits: Tensor | LazyLogits) -> Tensor:
    if isinstance(logits, Tensor):
        return logits.argmax(1)
    head = logits.own_head()
    chunks = logits_in_chunks(logits.hidden, head, False, CHUNK_ROWS[logits.device.type])
    values, tokens = map(torch.cat, zip(*(chunk.max(1) for _, chunk in chunks), strict=True))
    if head.group is None:
        return tokens
    largest = values.clone()
    dist.all_reduce(largest, dist.ReduceOp.MAX, head.group)
    tokens = torch.where(values == largest, tokens + head.first, len(logits.weight))
    dist.all_reduce(tokens, dist.ReduceOp.MIN, head.group)
    return tokens


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.ndim == 1:  # A scalar head's outputs take the place of log-probabilities.
        return -logits.float()
    # Spelt out, because the CPU kernel of `cross_entropy` loses the many small terms of a large vocabulary's sum.
    shifted = logits.float() - logits.detach().amax(1, keepdim=True)
    return shifted.exp().sum(1).log() - shifted.gather(1, targets[:, None])[:, 0]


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
        sums = over_ranks(torch.cat([log_sums, target_logits], 1), 1, group)
        log_sums, target_logits = sums[:, :1].contiguous(), sums[:, 1:]
    if weights is not None:
        logits = _gradient((logits, targets, weights.clone(), log_sums), *transform, compiled=True)
    return (log_sums - target_logits)[:, 0], logits


@row_kernel("cross-entropy")
def _log_sums(logits: Tensor, targets: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
    is_here = (targets >= 0) & (targets < logits.shape[1])
    target_logits = transformed(logits.gather(1, targets * is_here), scale, cap) * is_here
    return transformed(logits, scale, cap).logsumexp(1, keepdim=True), target_logits


@row_kernel("cross-entropy")
def _gradient(
    logits: Tensor, targets: Tensor, weights: Tensor, log_sums: Tensor, scale: float, cap: float | None
) -> Tensor:
    scores, is_target = transformed(logits, scale, cap), torch.arange(logits.shape[1], device=logits.device) == targets
    slope = scale if cap is None else scale * (1 - (scores / cap).square())
    return (((scores - log_sums).exp() - is_target.float()) * weights * slope).to(logits.dtype)
