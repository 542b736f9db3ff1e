"""Which blocks each pipeline stage runs, and which ranks hold each weight."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.errors import UserError
from meshtune.components.model.flops import matmul_flops
from meshtune.components.model.patching.stages import BlockOutputs, Stage, skips_lookup
from meshtune.components.model.structure import blocks, output_head, stored_tensors


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[Stage, ...]
    ranks: int
    """Stage `i` runs on rank `i % ranks`."""
    holders: dict[str, tuple[int, ...]]
    """The ranks that hold each stored tensor. Where there are several, they sum its gradient."""

    @classmethod
    def of(cls, model: Any, config: DistributedConfig, outputs: BlockOutputs) -> "Pipeline":
        costs = [matmul_flops(block, model.config) for block in blocks(model).values()]
        if len(costs) < 2:
            raise UserError("distributed.pp_size: this model has no run of blocks to cut. Use distributed.pp_size=1.")
        costs[-1] += matmul_flops(output_head(model), model.config)
        ranges = balanced(costs, config.pipeline_stages)
        shards = config.tp_size if config.splits_sequence else 1
        stages = [Stage(index, own, index == len(ranges) - 1, outputs, shards) for index, own in enumerate(ranges)]
        return cls(tuple(stages), config.pp_size, _holders(model, stages, config.pp_size))

    def stages_of(self, rank: int) -> tuple[Stage, ...]:
        return self.stages[rank :: self.ranks]

    def __str__(self) -> str:
        runs = (f"{stage.blocks[0]}-{stage.blocks[-1]}" if stage.blocks else "none" for stage in self.stages)
        return f"{len(self.stages)} stages on {self.ranks} ranks, with blocks {', '.join(runs)}"


def balanced(costs: Sequence[int], count: int) -> list[range]:
    """Consecutive runs whose most costly is as cheap as can be. With too few blocks, middle runs are empty."""

    def bounds(limit: int) -> list[int]:
        """Filled from the end, because early stages keep the activations of more micro-batches."""
        found, filled = [len(costs), len(costs) - 1], costs[-1]
        for index in reversed(range(len(costs) - 1)):
            filled += costs[index]
            if filled > limit or index < count - len(found) + 1:  # Or else a later run would be left empty.
                found.append(index)
                filled = costs[index]
            found[-1] = index
        return found[::-1]

    limits = range(max(costs), sum(costs) + 1)
    found = bounds(limits[bisect.bisect_left(limits, True, key=lambda limit: len(bounds(limit)) <= count + 1)])
    found[1:1] = [found[1]] * (count + 1 - len(found))
    return [range(start, stop) for start, stop in pairwise(found)]


def _holders(model: Any, stages: Sequence[Stage], ranks: int) -> dict[str, tuple[int, ...]]:
    """A weight outside the blocks, the embedding and the head may be used anywhere, so all ranks keep it."""
    in_order = list(blocks(model).values())
    places: list[tuple[Any, int]] = [
        (in_order[index], stage.index % ranks) for stage in stages for index in stage.blocks
    ]
    places.append((output_head(model), ranks - 1))
    if skips_lookup(model.get_input_embeddings()):
        places.append((model.get_input_embeddings(), 0))
    found: dict[Tensor, set[int]] = {}
    for module, rank in places:
        for _, tensor in stored_tensors(module) if module is not None else ():
            found.setdefault(tensor, set()).add(rank)
    return {name: tuple(sorted(found.get(tensor, range(ranks)))) for name, tensor in stored_tensors(model)}


def keep_own_weights(model: Any, pipeline: Pipeline, rank: int, device: torch.device) -> dict[str, Tensor]:
    """Take the other ranks' tensors out of the model, and return them. Its modules and their names stay."""
    others = {name: tensor for name, tensor in stored_tensors(model) if rank not in pipeline.holders[name]}
    gone = set(others.values())
    for module in model.modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor in gone:
                delattr(module, name)
                # Some models look at a weight to learn the dtype or the device.
                setattr(module, name, torch.empty(0, dtype=tensor.dtype, device=device))
    return others
