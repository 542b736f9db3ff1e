"""Running a function on whole gradients, on any layout, with each matrix the work of one rank.

The ranks of a pipeline stage take one matrix each, in rounds. One collective brings every rank the parts of its
matrix, and a second returns the result to all that hold a part. So no rank has more than one foreign matrix at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from meshtune.components.optim.muon import Transform
from meshtune.components.parallel import shards
from meshtune.components.parallel.sharder import Sharder

Box = tuple[range, ...]


class _Task(NamedTuple):
    name: str
    box: Box
    """A matrix, or some of a stack of experts."""
    parts: list[Box | None]
    """What each rank holds of it."""
    senders: set[int]
    """One holder of each part."""


class WholeMatrices:
    def __init__(self, sharder: Sharder, names: Sequence[str]) -> None:
        """A collective. `names` are those of the matrices, and the stacks of them, that this pipeline stage holds."""
        self._sharder, mesh = sharder, sharder.mesh
        self._size, self._rank = mesh.ranks_per_stage, mesh.rank % mesh.ranks_per_stage
        self._group = mesh.stage_group if mesh.pp_size > 1 and self._size > 1 else None
        # Where a shard lies does not follow from the rank: Megatron-FSDP cuts a flat buffer, and leaves some with none.
        self._held = {name: _box(sharder.tensors[name]) for name in names if sharder.trainable[name].numel()}
        by_rank = mesh.share(self._held)[mesh.rank - self._rank :][: self._size]
        tasks: list[_Task] = []
        # Tasks of a size share a round. Stacks come first, so that a rank's experts are those of its own shard.
        for name in sorted(names, key=lambda name: (len(shape := sharder.shapes[name]), shape.numel()), reverse=True):
            for box in self._boxes(name):
                parts = [_overlap(box, held[name]) if name in held else None for held in by_rank]
                owner = len(tasks) % self._size
                senders = {parts[rank]: rank for rank in (*range(self._size), owner)}  # The owner is the best one.
                tasks.append(_Task(name, box, parts, set(senders.values())))
        self._rounds = [tasks[start : start + self._size] for start in range(0, len(tasks), self._size)]

    def transform_gradients(self, transform: Transform) -> None:
        """A collective. The function computes in the run's precision."""
        sharder = self._sharder
        nothing = torch.empty(0, dtype=sharder.dtype, device=sharder.mesh.device)
        for tasks in self._rounds:
            held, sent, places, received = ([nothing] * self._size for _ in range(4))
            for owner, task in enumerate(tasks):
                if part := task.parts[self._rank]:
                    held[owner] = _cut(sharder.trainable[task.name].grad, self._held[task.name], part)
                    sent[owner] = held[owner] if self._rank in task.senders else nothing
            if own := tasks[self._rank] if self._rank < len(tasks) else None:
                whole = nothing.new_empty([len(side) for side in own.box])
                places = [_cut(whole, own.box, part) if part else nothing for part in own.parts]
                received = [place if rank in own.senders else nothing for rank, place in enumerate(places)]
            self._exchange(sent, received)
            if own:
                stock = whole.view(-1, *sharder.shapes[own.name][1:])  # A TP plan may have given it a dimension.
                stock.copy_(transform(sharder.trainable[own.name], stock))
            self._exchange(places, held)

    def _boxes(self, name: str) -> list[Box]:
        first, *others = map(range, self._sharder.tensors[name].shape)
        length = -(-len(first) // self._size) if len(self._sharder.shapes[name]) == 3 else len(first)
        return [(first[start : start + length], *others) for start in first[::length]]

    def _exchange(self, sent: list[Tensor], received: list[Tensor]) -> None:
        """Each list has a tensor for each rank."""
        if self._size == 1:
            received[0].copy_(sent[0])
            return
        outgoing = torch.cat([tensor.to(self._sharder.dtype).flatten() for tensor in sent])
        sizes = [tensor.numel() for tensor in received]
        incoming = outgoing.new_empty(sum(sizes))
        dist.all_to_all_single(incoming, outgoing, sizes, [tensor.numel() for tensor in sent], self._group)
        for tensor, values in zip(received, incoming.split(sizes), strict=True):
            tensor.copy_(values.view(tensor.shape))


def _box(tensor: Tensor) -> Box:
    return tuple(range(side.start, side.stop) for side in shards.box(tensor))


def _overlap(one: Box, other: Box) -> Box | None:
    sides = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return sides if all(sides) else None


def _cut(values: Tensor | None, box: Box, part: Box) -> Tensor:
    """A view of `part`, in values that fill `box`."""
    assert values is not None
    return values[tuple(slice(b.start - a.start, b.stop - a.start) for a, b in zip(box, part, strict=True))]
