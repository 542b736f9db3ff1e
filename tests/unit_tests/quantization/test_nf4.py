"""The format, against bitsandbytes itself."""

import itertools

import pytest
import torch
from bitsandbytes import functional

from meshtune.components.model.quantization import nf4
from meshtune.components.model.quantization.packing import Packing

CPU = torch.device("cpu")


def weight_of(*shape):
    """Rows of very different sizes, as real models have. The smallest get scales below zero, and one is all zeros."""
    generator = torch.Generator().manual_seed(sum(shape))
    weight = torch.randn(shape, generator=generator) * torch.rand(
        shape[0], *[1] * (len(shape) - 1), generator=generator
    )
    weight[::3] *= 1e-5
    weight[1] = 0
    return weight


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("shape", [(64, 64), (72, 90), (512, 576), (4, 48, 64)])
def test_the_values_are_those_of_bitsandbytes(shape, double, monkeypatch):
    monkeypatch.setattr(nf4, "_AT_ONCE", 2**12)
    weight = weight_of(*shape)
    expected = functional.dequantize_4bit(
        *functional.quantize_4bit(weight, compress_statistics=double, quant_type="nf4")
    )
    # bitsandbytes sums the scales' mean in fp32, and the last bit of that stays in each.
    torch.testing.assert_close(nf4.rounded(weight, double), expected, rtol=0, atol=3e-7 * double)


def test_what_has_been_rounded_is_packed_without_loss():
    weight = weight_of(96, 576)
    assert (nf4.quantize(weight, double=True).scales < 0).any()
    once, packing = nf4.rounded(weight, double=True), Packing(weight.shape, double=True)
    assert nf4.is_rounded(once) and not nf4.is_rounded(weight)
    assert torch.equal(packing.unpack(packing.pack(once, CPU), torch.float32), once)


@pytest.mark.parametrize("shape", [(6, 576), (18, 30), (6, 6, 12), (6, 42)])
def test_a_shard_has_the_values_that_the_whole_has_there(shape):
    weight = weight_of(*shape)
    for dim, shards, is_transposed in itertools.product(range(len(shape)), (1, 2, 3), (False, True)):
        turned = weight.movedim(0, -1) if is_transposed else weight
        expected = nf4.rounded(turned, double=True).movedim(-1 if is_transposed else 0, 0)
        packing = Packing(weight.shape, True, is_transposed, dim, shards)
        packed = packing.pack(weight, CPU)
        assert packed.shape == packing.packed_shape and torch.equal(packing.unpack(packed, torch.float32), expected)
        for part, wanted in zip(packed.chunk(shards), expected.chunk(shards, dim), strict=True):
            assert torch.equal(packing.unpack(part, torch.float32), wanted)
