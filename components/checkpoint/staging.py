"""The copy in host memory that a save is written from: which rank makes it, and how."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from meshtune.components.checkpoint.storage import Pieces
from meshtune.components.parallel import shards
from meshtune.components.parallel.sharder import Sharder

_SMALL_BYTES = 2**20


def own_share(sharder: Sharder) -> set[str]:
    """The trained weights of which this rank saves its part. Ranks that hold the same part share them evenly.

    A collective.
    """
    held = {}
    for name, shard in sharder.trainable.items():
        box = tuple((side.start, side.stop) for side in shards.box(sharder.tensors[name])) if shard.numel() else ()
        held[name, box, shard.numel()] = sharder.answers_for(name)
    by_rank = sharder.mesh.share(held)
    holders = defaultdict(list)
    for rank, parts in enumerate(by_rank):
        for part in parts:
            holders[part].append(rank)
    needed = [part for parts in by_rank for part, answers in parts.items() if answers]
    loads, own = [0] * len(by_rank), set()
    for name, box, size in sorted(needed, key=lambda part: -part[2]):
        writer = min(holders[name, box, size], key=loads.__getitem__)
        loads[writer] += size
        if writer == sharder.mesh.rank:
            own.add(name)
    return own


def host_copies(tensors: dict[str, Pieces], device: torch.device) -> dict[str, Pieces]:
    """From a GPU they go to pinned memory, which torch keeps once they are written and hands to the next save."""
    copies = {}
    for key, (shape, parts) in tensors.items():
        blocks = (block for offsets, part in parts.items() for block in _blocks(offsets, part))
        copies[key] = Pieces(shape, {offsets: _host_copy(block) for offsets, block in blocks})
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return copies


def _host_copy(tensor: Tensor) -> Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return copy.copy_(tensor, non_blocking=tensor.is_cuda)


def _blocks(offsets: torch.Size, part: Tensor) -> Iterator[tuple[torch.Size, Tensor]]:
    """Slices that nearly fill a power of two of bytes each. The pinned allocator rounds every size up to one."""
    while part.nbytes > _SMALL_BYTES:
        power = 1 << (part.nbytes.bit_length() - 1)
        if part.nbytes == power or part.nbytes > 2 * power * 0.95:
            break
        dim = part.shape.index(max(part.shape))
        length = part.shape[dim] * power // part.nbytes
        block, part = part.split([length, part.shape[dim] - length], dim)
        yield offsets, block
        offsets = torch.Size([start + length * (index == dim) for index, start in enumerate(offsets)])
    yield offsets, part
