"""A divergence between a teacher's distribution p and a student's q, mixed with the student's cross-entropy.

Both heads go through the same chunks of rows. The divergence is over the tokens that both heads have a row for, and the
cross-entropy over all of the student's. Each rank has one part of the vocabulary, so their sums go between the kernels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from meshtune.components.device.kernels import RowKernel, row_kernel
from meshtune.components.loss.lazy_logits import (
    CHUNK_ROWS,
    LazyLogits,
    LogitTransform,
    chunked_loss,
    logits_in_chunks,
    over_ranks,
    transformed,
)

# Without a compiled kernel, so many logits at a time keep a formula's many temporaries small, and in a CPU's cache.
_LOGITS_AT_A_TIME = {"cpu": 2**18, "cuda": 2**24}


class Divergence(NamedTuple):
    kind: str
    beta: float
    """For `jsd`, the teacher's share of the mixture."""
    temperature: float
    ratio: float
    """Its share of the loss."""


class _Formula(NamedTuple):
    divergence: Divergence
    student: LogitTransform
    teacher: LogitTransform


def distillation_sum(
    student: Tensor | LazyLogits, teacher: LazyLogits, targets: Tensor, weights: Tensor, divergence: Divergence
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the rows' losses. Without a gradient, also those of their cross-entropy and divergence.

    The teacher's head has no rows but those that the student's has on this rank.
    """
    if isinstance(student, Tensor):
        first, group, transform, compiled, most_rows = 0, None, LogitTransform(), False, max(1, len(student))
    else:
        _, _, first, group, *_ = student.own_head()
        transform, compiled = student.transform, student.compiled
        most_rows = CHUNK_ROWS[student.device.type] // 2  # Two models' chunks take the room of one.
    formula, weights = _Formula(divergence, transform, teacher.transform), weights.float()
    teachers = logits_in_chunks(teacher.hidden, teacher.own_head(), compiled, most_rows)
    parts = weights.new_zeros(2)

    def chunk_loss(rows: slice, chunk: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        given = chunk, next(teachers)[1], targets[rows, None] - first
        sums = over_ranks(_run(_log_sums, given, formula, compiled), 3, group)
        halves = over_ranks(_run(_halves, (*given[:2], sums), formula, compiled), 0, group)
        share = {"forward_kl": 1, "reverse_kl": 0}.get(divergence.kind, divergence.beta)
        terms = torch.stack([sums[:, 0] - sums[:, 3], share * halves[:, 0] + (1 - share) * halves[:, 1]])
        cross_entropy, of_divergence = found = (terms * weights[rows]).sum(1)
        parts.add_(found)
        if training:
            chunk = _run(_gradient, (*given, weights[rows, None].clone(), sums, halves), formula, compiled, chunk)
        ratio = divergence.ratio
        return (1 - ratio) * cross_entropy + ratio * divergence.temperature**2 * of_divergence, chunk

    if isinstance(student, LazyLogits):
        return chunked_loss(student, chunk_loss, most_rows), parts
    with torch.no_grad():
        loss, gradient = chunk_loss(slice(None), student.to(torch.float32, copy=True), student.requires_grad)
    return loss + ((student - student.detach()) * gradient).sum(), parts  # The sum is 0, and has that gradient.


def _run(
    kernel: RowKernel, rows: Sequence[Tensor], formula: _Formula, compiled: bool, out: Tensor | None = None
) -> Tensor:
    if compiled:
        return kernel(rows, formula, compiled=True)
    count = max(1, _LOGITS_AT_A_TIME[rows[0].device.type] // rows[0].shape[1])
    results = (kernel.function(*block, formula) for block in zip(*(part.split(count) for part in rows), strict=True))
    if out is None:
        return torch.cat(list(results))
    for place, result in zip(out.split(count), results, strict=True):
        place.copy_(result)
    return out


def _softened(student: Tensor, teacher: Tensor, formula: _Formula) -> tuple[Tensor, Tensor]:
    """The logits of p and of q."""
    temperature = formula.divergence.temperature
    both = (teacher, formula.teacher), (student[:, : teacher.shape[1]], formula.student)
    p, q = (transformed(logits, scale / temperature, cap and cap / temperature) for logits, (scale, cap) in both)
    return p, q


def _log_probs(student: Tensor, teacher: Tensor, sums: Tensor, formula: _Formula) -> tuple[Tensor, Tensor, Tensor]:
    """Of p, of q, and of the mixture m that they are compared with."""
    (p, q), (kind, beta, *_) = _softened(student, teacher, formula), formula.divergence
    p, q = p - sums[:, 1:2], q - sums[:, 2:3]
    if kind == "jsd":
        return p, q, torch.logaddexp(p + math.log(beta), q + math.log(1 - beta))
    return p, q, q if kind == "forward_kl" else p


@row_kernel("divergence")
def _log_sums(student: Tensor, teacher: Tensor, targets: Tensor, formula: _Formula) -> Tensor:
    """The normalisers of the student's own distribution, of p and of q, and the target's logit."""
    is_here = (targets >= 0) & (targets < student.shape[1])
    target = transformed(student.gather(1, targets * is_here), *formula.student) * is_here
    p, q = (logits.logsumexp(1, keepdim=True) for logits in _softened(student, teacher, formula))
    is_q = formula.divergence.temperature == 1 and student.shape[1] == teacher.shape[1]
    own = q if is_q else transformed(student, *formula.student).logsumexp(1, keepdim=True)
    return torch.cat([own, p, q, target], 1)


@row_kernel("divergence")
def _halves(student: Tensor, teacher: Tensor, sums: Tensor, formula: _Formula) -> Tensor:
    """KL(p || m) and KL(q || m)."""
    *both, m = _log_probs(student, teacher, sums, formula)
    return torch.stack([sums.new_zeros(len(m)) if one is m else (one.exp() * (one - m)).sum(1) for one in both], 1)


@row_kernel("divergence")
def _gradient(
    student: Tensor, teacher: Tensor, targets: Tensor, weights: Tensor, sums: Tensor, halves: Tensor, formula: _Formula
) -> Tensor:
    (kind, beta, temperature, ratio), (scale, cap) = formula.divergence, formula.student
    p, q, m = _log_probs(student, teacher, sums, formula)
    gradient = q.exp() - p.exp() if kind == "forward_kl" else q.exp() * (q - m - halves[:, 1:])
    gradient = gradient * (weights * scale * ratio * temperature * (1 - beta if kind == "jsd" else 1))
    if padding := student.shape[1] - teacher.shape[1]:
        gradient = pad(gradient, (0, padding))
    if ratio < 1:
        is_target = torch.arange(student.shape[1], device=student.device) == targets
        own = (transformed(student, scale, cap) - sums[:, :1]).exp()
        gradient = gradient + (own - is_target.float()) * (weights * scale * (1 - ratio))
    if cap is not None:
        gradient = gradient * (1 - (transformed(student, scale, cap) / cap).square())
    return gradient.to(student.dtype)
