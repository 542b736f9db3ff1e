"""FSDP2 and HSDP. They differ only in the mesh."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from meshtune.components.model.structure import blocks, tied_names
from meshtune.components.parallel import shards
from meshtune.components.parallel.sharder import Sharder


class Fsdp2Sharder(Sharder):
    def wrap(self) -> nn.Module:
        policy = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        of_experts = (
            {"mesh": self.mesh.expert_sharding, "shard_placement_fn": self._placement} if self.expert_layers else {}
        )
        experts: list[Any] = [
            fully_shard(layer, mp_policy=policy, **of_experts)  # type: ignore[call-overload]
            for layer in self.expert_layers.values()
            if list(layer.parameters())
        ]
        # The embedding and the head stay together in the root unit, which is what keeps them tied.
        separable = self._separable_blocks()
        units: list[Any] = [
            fully_shard(unit, mesh=self.mesh.sharding, mp_policy=policy) for unit in (*separable, self.model)
        ]
        # Left to itself, FSDP gathers the next block in time only while the host runs ahead of the GPU.
        for unit, following in zip(units[:-1], [*units[1:-1], None], strict=True):
            own = [module for module in unit.modules() if module in experts]
            unit.set_modules_to_forward_prefetch([*own, following] if following is not None else own)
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

    def _placement(self, weight: nn.Parameter) -> Shard:
        """A rank may have fewer experts than they have shards."""
        sizes = shards.local(weight).shape
        return Shard(next((dim for dim, size in enumerate(sizes) if size % self.mesh.expert_shard_size == 0), 0))

    def _separable_blocks(self) -> list[nn.Module]:
        """A block that shares a weight with another cannot be a unit of its own."""
        shared = {self.model.get_parameter(name) for name in tied_names(self.model)}
        held = [block for block in blocks(self.model.model).values() if list(block.parameters())]
        return [block for block in held if shared.isdisjoint(block.parameters())]
