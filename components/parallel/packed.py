"""Frozen weights become NF4 bytes, after tensor and expert parallelism have cut them and before a sharder does."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Shard

from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.patching.unpacking import Unpack, unpack_while_running
from meshtune.components.model.quantization.packing import Packing
from meshtune.components.model.structure import set_tensor


def hold_packed(model: LanguageModel, dtype: torch.dtype, recomputed: bool) -> dict[str, Packing]:
    """The bytes are on the meta device. Returns how they lie, now that the cuts are known."""
    found, unpackers = {}, {}
    for name, packing in model.packings.items():
        weight = model.model.get_parameter(name)
        if isinstance(weight, DTensor):
            (placement,), mesh = weight.placements, weight.device_mesh
            assert isinstance(placement, Shard)
            packing = replace(packing, shape=weight.shape, dim=placement.dim, shards=mesh.size())
        rows, width = packing.packed_shape
        packed = torch.empty(rows // packing.shards, width, dtype=torch.uint8, device="meta")
        unpack: Unpack = partial(packing.unpack, dtype=dtype, compiled=model.path.compiled)
        if isinstance(weight, DTensor):
            packed, unpack = DTensor.from_local(packed, mesh, [Shard(0)]), partial(_as_it_was_cut, unpack, placement)
        set_tensor(model.model, name, nn.Parameter(packed, requires_grad=False))
        found[name], unpackers[name] = packing, unpack
    unpack_while_running(model.model, unpackers, recomputed)
    return found


def _as_it_was_cut(unpack: Unpack, placement: Placement, packed: Tensor) -> Tensor:
    assert isinstance(packed, DTensor)
    return DTensor.from_local(unpack(packed.to_local()), packed.device_mesh, [placement])
