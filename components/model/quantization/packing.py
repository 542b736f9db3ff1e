"""How a weight in NF4 lies in memory: as rows of bytes, each with some codes and their scale in fp32.

The weight is quantized whole, and cut afterwards. A cut through a block gives both sides its scale. As bytes, the
scales pass every sharder's casts unchanged.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from meshtune.components.device.kernels import row_kernel
from meshtune.components.model.quantization import nf4

_SCALE_BYTES = 4


@dataclass(frozen=True)
class Packing:
    shape: torch.Size
    double: bool
    is_transposed: bool = False
    """bitsandbytes takes its blocks along the input features, which GPT-2's layers store first."""
    dim: int = 0
    shards: int = 1
    """Along `dim`. Each has consecutive rows of the bytes."""

    @property
    def packed_shape(self) -> tuple[int, int]:
        return math.ceil(self.shape.numel() / self._per_row), math.ceil(self._per_row / 2) + _SCALE_BYTES

    def pack(self, weight: Tensor, device: torch.device) -> Tensor:
        weight = weight.reshape(self.shape)
        codes, scales = nf4.quantize(weight.movedim(0, -1) if self.is_transposed else weight, self.double, device)
        count, size = self.packed_shape[0], self._per_row
        codes = self._by_shard(codes.view(-1, size)[:count])
        scales = self._by_shard(scales.repeat_interleave(nf4.BLOCK // size)[:count, None])
        codes = pad(codes, (0, size % 2))
        return torch.cat([codes[:, ::2] << 4 | codes[:, 1::2], scales.view(torch.uint8)], 1)

    def rounded(self, weight: Tensor) -> Tensor:
        """What training sees of the whole weight, in fp32."""
        if self.is_transposed:
            return nf4.rounded(weight.T, self.double).T.contiguous()
        return nf4.rounded(weight, self.double)

    def unpack(self, packed: Tensor, dtype: torch.dtype, compiled: bool = False) -> Tensor:
        """Of all the bytes, the whole weight. Of a shard's, that shard."""
        packed = packed.byte()  # Some versions of FSDP cast it to bf16, which holds every byte.
        codes, scales = packed[:, :-_SCALE_BYTES], packed[:, -_SCALE_BYTES:].contiguous().view(torch.float32)
        if packed.is_cpu and not compiled:  # One look-up gives both weights of a byte.
            pairs = _pairs().index_select(0, codes.int().flatten()).view(torch.float32)
            values = pairs.view(len(codes), -1).mul_(scales).to(dtype)
        else:
            values = _dequantized((scales, codes), nf4.values_on(packed.device), dtype, compiled=compiled)
        values, (shape, dim) = values[:, : self._per_row], self._as_quantized
        if len(packed) < self.packed_shape[0]:
            shape[dim] //= self.shards
        elif self.shards > 1:
            values = values.reshape(self.shards, math.prod(shape[:dim]), -1).transpose(0, 1)
        weight = values.flatten()[: math.prod(shape)].view(shape)
        return weight.movedim(-1, 0).contiguous() if self.is_transposed else weight

    @property
    def _as_quantized(self) -> tuple[list[int], int]:
        """The shape, and the dimension that is cut."""
        if self.is_transposed:
            return [*self.shape[1:], self.shape[0]], (self.dim - 1) % len(self.shape)
        return list(self.shape), self.dim

    @functools.cached_property
    def _per_row(self) -> int:
        """The most weights that always lie in one block and one shard."""
        shape, dim = self._as_quantized
        return nf4.BLOCK if self.shards == 1 else math.gcd(nf4.BLOCK, math.prod(shape[dim:]) // self.shards)

    def _by_shard(self, rows: Tensor) -> Tensor:
        if self.shards == 1:
            return rows
        shape, dim = self._as_quantized
        return rows.view(math.prod(shape[:dim]), self.shards, -1).transpose(0, 1).reshape(rows.shape)


@functools.cache
def _pairs() -> Tensor:
    values = nf4.values_on(torch.device("cpu"))
    return torch.cartesian_prod(values, values).view(torch.int64).flatten()


@row_kernel("NF4 dequantization")
def _dequantized(scales: Tensor, codes: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    return (values[torch.stack([codes >> 4, codes & 15], -1).flatten(1).int()] * scales).to(dtype)
