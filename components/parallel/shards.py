"""A rank's part of a tensor, whichever sharder and plan split it. The DTensor is the only record of placement."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshtune.components.device.collectives import own_part
from meshtune.components.parallel.mesh import Mesh


def local(tensor: Tensor) -> Tensor:
    """The data that this rank holds, as a view that can be written to."""
    with torch.no_grad():
        return own_part(tensor).detach()


def box(tensor: Tensor) -> tuple[slice, ...]:
    """Where this rank's data lies in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def is_first_replica(tensor: Tensor, mesh: Mesh) -> bool:
    """True on exactly one of a pipeline stage's ranks that hold any given element."""
    first_rank = mesh.pp_rank * mesh.ranks_per_stage
    if not isinstance(tensor, DTensor):
        return mesh.rank == first_rank
    coordinate = tensor.device_mesh.get_coordinate() or ()
    is_first_in_mesh = all(
        index == 0 or not placement.is_replicate()
        for index, placement in zip(coordinate, tensor.placements, strict=True)
    )
    return is_first_in_mesh and first_rank in tensor.device_mesh.mesh


def fill(tensor: Tensor, whole: Tensor) -> None:
    """Copy this rank's part of `whole` into `tensor`."""
    if local(tensor).numel():
        local(tensor).copy_(whole.view(tensor.shape)[box(tensor)])


def gather(
    tensor: Tensor, values: Tensor | None, mesh: Mesh, dtype: torch.dtype | None = None, to_all: bool = False
) -> Tensor:
    """A whole copy of `values`, which is split as `tensor` is. A collective.

    The result is valid on rank 0, or with `to_all` on every rank. A rank that has no values to give passes None.
    """
    whole = torch.zeros(tensor.shape, dtype=dtype or tensor.dtype, device=mesh.device)
    if values is not None and local(values).numel() and is_first_replica(tensor, mesh):
        whole[box(tensor)] = local(values)
    if mesh.world_size > 1:
        # One rank has each byte and the others have zeros, so the sum is exact for every dtype and uneven split.
        (dist.all_reduce if to_all else partial(dist.reduce, dst=0))(whole.view(-1).view(torch.uint8))
    return whole


def whole(tensor: Tensor) -> Tensor:
    """Of one that only tensor parallelism has cut, on each of those ranks."""
    if not isinstance(tensor, DTensor):
        return tensor
    # `full_tensor` would take a coalesced collective, which is not safe on gloo (see megatron_compat.py).
    found = among_zeros(tensor)
    dist.all_reduce(found, group=tensor.device_mesh.get_group())
    return found


def among_zeros(tensor: DTensor) -> Tensor:
    """This rank's term of a sum over the tensor's mesh, which gives the whole."""
    found = local(tensor).new_zeros(tensor.shape)
    if tensor.device_mesh.get_local_rank() == 0 or not tensor.placements[0].is_replicate():
        found[box(tensor)] = local(tensor)
    return found
