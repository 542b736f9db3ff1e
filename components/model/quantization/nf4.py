"""NF4, as bitsandbytes defines it: a weight is one of 16 values, times the largest magnitude in its block of 64."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 64
# Quantiles of the normal distribution, from the QLoRA paper.
VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_SCALES_PER_GROUP = 256
_AT_ONCE = 2**24  # Weights. The fp32 copies of a whole stack of experts would take more than it saves.


class Quantized(NamedTuple):
    codes: Tensor
    """One byte for each weight, in rows of a block. The last block is filled up with zeros."""
    scales: Tensor

    def values(self) -> Tensor:
        return values_on(self.codes.device)[self.codes.int()].mul_(self.scales[:, None])


@functools.cache
def values_on(device: torch.device) -> Tensor:
    return torch.tensor(VALUES, device=device)


def quantize(weight: Tensor, double: bool, device: torch.device | None = None) -> Quantized:
    """A weight that has been through NF4 already gets the codes and scales that it had."""
    parts = weight.detach().flatten().split(_AT_ONCE)
    if is_rounded(weight):
        exact = [_exactly(_blocks(part, device)) for part in parts]
        if all(exact):
            return Quantized(*map(torch.cat, zip(*exact, strict=True)))
    codes, scales = map(torch.cat, zip(*(_nearest(_blocks(part, device)) for part in parts), strict=True))
    return Quantized(codes, _in_8_bits(scales.cpu()).to(scales.device) if double else scales)


def rounded(weight: Tensor, double: bool) -> Tensor:
    """What training sees of it, in fp32."""
    return quantize(weight, double).values().flatten()[: weight.numel()].view(weight.shape)


def is_rounded(weight: Tensor) -> bool:
    """Going by its first blocks."""
    return _exactly(_blocks(weight.detach().flatten()[: 64 * BLOCK], None)) is not None


def _blocks(flat: Tensor, device: torch.device | None) -> Tensor:
    return pad(flat.to(device).float(), (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def _nearest(blocks: Tensor) -> Quantized:
    values, scales = values_on(blocks.device), blocks.abs().amax(1)
    normalised = blocks * scales.clamp(min=1e-38).reciprocal()[:, None]
    return Quantized(torch.bucketize(normalised, (values[:-1] + values[1:]) / 2, out_int32=True).byte(), scales)


def _exactly(blocks: Tensor) -> Quantized | None:
    found = _nearest(blocks)
    # Double quantization can leave a tiny block's scale below zero, and the 16 values are not symmetric.
    others = (found.values() != blocks).any(1)
    found.codes[others], found.scales[others] = _nearest(-blocks[others]).codes, -found.scales[others]
    return found if torch.equal(found.values(), blocks) else None


def _in_8_bits(scales: Tensor) -> Tensor:
    """Double quantization: each scale's distance from the tensor's mean, as a share of the largest in its group."""
    mean = scales.double().mean().float()  # In fp32, it would depend on the number of threads.
    groups = pad(scales - mean, (0, -len(scales) % _SCALES_PER_GROUP)).view(-1, _SCALES_PER_GROUP)
    largest = groups.abs().amax(1, keepdim=True)
    shares = (groups * largest.clamp(min=1e-38).reciprocal()).clamp(-1, 1)
    # bitsandbytes' CPU kernel looks the code up in a table of 2**16 entries, and so misses the nearest now and then.
    entries = ((shares + 1) * 0.5 * 65535 + 0.5).floor()
    code = _dynamic_code()
    chosen = code[torch.bucketize(-1 + 2 * entries / 65535, (code[:-1] + code[1:]) / 2, right=True)]
    return (chosen * largest).flatten()[: len(scales)] + mean


@functools.cache
def _dynamic_code() -> Tensor:
    """Dettmers' 8-bit type: seven decades below 1, each with half the values of the one above."""
    edges = [torch.linspace(0.1, 1, 2**decade + 1) for decade in range(7)]
    sizes = torch.cat([10 ** (decade - 6) * ((edge[:-1] + edge[1:]) / 2) for decade, edge in enumerate(edges)])
    return torch.cat([-sizes.flip(0), torch.zeros(1), sizes, torch.ones(1)])
