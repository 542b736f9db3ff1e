"""Random numbers that are a function of what they are drawn for, so that no generator and no order is involved.

`fold(key, n)` is the n-th output of splitmix64 from the state `key`. The seed, the step, the sample's index in the
global batch, the position in the sample and the site are folded in turn into one key for each token. For attention,
the query head follows. Folding in `column // 4` gives 64 bits, which are the 16-bit draws of four columns.
"""

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

LEVELS = 2**16
_GOLDEN, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
# Keys per pass over the CPU's memory. The eleven passes of a hash then stay in the cache.
_CHUNK = 2**15


def fold(keys: Tensor, numbers: Tensor | int) -> Tensor:
    """int64 wraps around as uint64 does."""
    steps = (numbers + 1) * _GOLDEN
    mixed = keys + (steps if isinstance(steps, Tensor) else (steps + 2**63) % 2**64 - 2**63)
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, None)):
        mixed ^= (mixed >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # The shift extends the sign.
        if factor:
            mixed *= factor
    return mixed


@cache
def number_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "little")


def token_keys(seed: Sequence[int], samples: Tensor, positions: Tensor) -> Tensor:
    key = torch.zeros((), dtype=torch.int64)
    for number in seed:
        key = fold(key, number)
    return fold(fold(key, samples), positions)


def draws(keys: Tensor, first: int, count: int) -> Tensor:
    """For each key, those of `count` columns from `first` on. They are uniform over int16."""
    groups = torch.arange(first // 4, (first + count + 3) // 4, device=keys.device)
    return fold(keys[..., None], groups).view(torch.int16)[..., first % 4 :][..., :count]


def kept(keys: Tensor, first: int, count: int, rate: float) -> Tensor:
    """0 with the probability `rate`, rounded to a multiple of 1 / LEVELS, and else 1. The CPU is slow on bools."""
    lowest = min(round(rate * LEVELS), LEVELS - 1) - LEVELS // 2
    mask = torch.empty(keys.numel(), count, dtype=torch.uint8, device=keys.device)
    rows = max(1, 4 * _CHUNK // max(1, count) if keys.is_cpu else keys.numel())
    for some, part in zip(keys.flatten().split(rows), mask.split(rows), strict=True):
        part.copy_(draws(some, first, count).ge_(lowest))
    return mask.view(*keys.shape, count)


def masked(values: Tensor, mask: Tensor, rate: float) -> Tensor:
    if values.is_cpu:
        return mask.to(values.dtype).mul_(values).mul_(scale(rate))
    return torch.ops.aten.native_dropout_backward(values, mask.view(torch.bool), scale(rate))  # One kernel.


def scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0


def dropped(values: Tensor, keys: Tensor, first: int, rate: float) -> Tensor:
    """`keys` has one for each row of `values`."""
    return _Masked.apply(values, kept(keys, first, values.shape[-1], rate).view(values.shape), rate)


class _Masked(torch.autograd.Function):
    """Keeps a byte for each element, where a product would keep a float."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, mask: Tensor, rate: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.rate = rate
        return masked(values, mask, rate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return masked(grad, ctx.saved_tensors[0], ctx.rate), None, None


def uniform(keys: Tensor, first: int, count: int) -> Tensor:
    """Strictly between 0 and 1."""
    return (draws(keys, first, count).float() + (LEVELS + 1) / 2) / LEVELS
