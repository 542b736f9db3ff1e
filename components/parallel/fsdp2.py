"""FSDP2 and HSDP. They differ only in the mesh."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from meshtune.components.model.structure import blocks, tied_names
from meshtune.components.parallel.sharder import Sharder


class Fsdp2Sharder(Sharder):
    def wrap(self) -> nn.Module:
        policy = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # The embedding and the head stay together in the root unit, which is what keeps them tied.
        separable = self._separable_blocks()
        units: list[Any] = [
            fully_shard(unit, mesh=self.mesh.sharding, mp_policy=policy) for unit in (*separable, self.model)
        ]
        # Left to itself, FSDP gathers the next block in time only while the host runs ahead of the GPU.
        for unit, following in pairwise(units[:-1]):
            unit.set_modules_to_forward_prefetch([following])
        assert isinstance(self.model, FSDPModule)
        self._root: FSDPModule = self.model
        if hasattr(self._root, "set_reduce_scatter_unused_params"):  # From torch 2.13.
            # Ranks must reduce the same weights, also when an expert got no tokens on one of them.
            self._root.set_reduce_scatter_unused_params(True)
        return super().wrap()

    def before_micro_batch(self, is_last: bool) -> None:
        self._root.set_requires_all_reduce(is_last)

    def after_evaluation(self) -> None:
        self._root.reshard()

    def _separable_blocks(self) -> list[nn.Module]:
        """A block that shares a weight with another cannot be a unit of its own."""
        shared = {self.model.get_parameter(name) for name in tied_names(self.model)}
        held = [block for block in blocks(self.model.model).values() if list(block.parameters())]
        return [block for block in held if shared.isdisjoint(block.parameters())]
