"""The `distributed` and `dist_env` sections, and how the axes divide the ranks."""

import math
import os
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from meshtune.components.config.section import Section
from meshtune.components.errors import UserError

_Ranks = Annotated[PositiveInt, Field(le=2**20)]


@dataclass(frozen=True, kw_only=True)
class ParallelDims:
    """The size of every group of ranks. Nothing else derives one."""

    dp_size: int = 1
    """How many ranks get different samples."""
    cp_size: int = 1
    tp_size: int = 1
    pp_size: int = 1
    ep_size: int = 1
    """It adds no ranks: the experts see those of a pipeline stage as (replicate, shard, ep)."""
    replicate_size: int = 1
    """With `shard_size`, it divides the dp x cp ranks in another way: as the weights see them."""
    zero_stage: int = 3

    @property
    def world_size(self) -> int:
        return self.pp_size * self.ranks_per_stage

    @property
    def ranks_per_stage(self) -> int:
        return self.gradient_group_size * self.tp_size

    @property
    def gradient_group_size(self) -> int:
        """How many ranks' gradients are averaged."""
        return self.dp_size * self.cp_size

    @property
    def shard_size(self) -> int:
        return self.gradient_group_size // self.replicate_size

    @property
    def expert_shard_size(self) -> int:
        """Over how many ranks each rank's experts are sharded in turn. Like all weights, they stay within a replica."""
        sharing = self.shard_size * self.tp_size if self.shard_size > 1 else 1
        return sharing // math.gcd(sharing, self.ep_size)

    @property
    def expert_replicate_size(self) -> int:
        return self.ranks_per_stage // (self.ep_size * self.expert_shard_size)

    def shards(self, from_stage: int) -> int:
        """Into how many parts something is cut that ZeRO shards from that stage on."""
        return self.shard_size if self.zero_stage >= from_stage else 1


class PipelineConfig(Section):
    pp_schedule: Literal["1f1b", "gpipe", "interleaved1f1b"] = "1f1b"
    """`interleaved1f1b` gives each rank two stages, which halves the time that ranks wait for each other."""


class DistributedConfig(Section):
    strategy: Literal["fsdp2", "ddp", "megatron_fsdp"] = "fsdp2"
    """How weights, gradients and optimizer state are spread over the dp x cp ranks."""
    zero_dp_strategy: int = Field(default=3, ge=0, le=3)
    """What `megatron_fsdp` shards: 0 nothing, 1 the optimizer state, 2 gradients too, 3 weights too."""
    dp_size: _Ranks | None = None
    """Ranks that get different samples. Default: what the other axes leave of the world size."""
    dp_replicate_size: _Ranks = 1
    """Above 1, this many replicas each shard the model over their part of `dp_size` (HSDP)."""
    tp_size: _Ranks = 1
    """Ranks that each hold a cut of every layer."""
    cp_size: _Ranks = 1
    """Ranks that share out the tokens of a micro-batch."""
    pp_size: _Ranks = 1
    """Ranks that each hold some of the blocks."""
    ep_size: _Ranks = 1
    """Ranks that each hold some of a layer's experts. It adds none: it has to divide dp x cp x tp."""
    sequence_parallel: bool = False
    """Under tensor parallelism, also split the tokens between the sharded layers."""
    use_hf_tp_plan: bool = False
    """Use the model's own tensor-parallel plan instead of ours."""
    tp_plan: dict[str, str] | None = None
    """A plan of your own: module patterns and their styles."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: less memory for about a third more compute."""
    pipeline: PipelineConfig = PipelineConfig()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.use_hf_tp_plan and self.tp_plan is not None:
            raise ValueError("has both use_hf_tp_plan and tp_plan; keep one")
        if self.zero_dp_strategy != 3 and self.strategy != "megatron_fsdp":
            raise ValueError("zero_dp_strategy needs strategy: megatron_fsdp")
        if self.zero_dp_strategy == 0 and self.dp_replicate_size > 1:
            raise ValueError("zero_dp_strategy: 0 replicates on every rank already. Remove dp_replicate_size")
        for axis in ("pp_size", "ep_size"):
            if getattr(self, axis) > 1 and self.strategy == "megatron_fsdp":
                raise ValueError(f"megatron_fsdp does not work with {axis} above 1. Use strategy: fsdp2 or ddp")
        return self

    @property
    def pipeline_stages(self) -> int:
        return self.pp_size * (2 if self.pipeline.pp_schedule == "interleaved1f1b" else 1)

    @property
    def splits_sequence(self) -> bool:
        return self.sequence_parallel and self.tp_size > 1

    @property
    def fewest_ranks(self) -> int:
        per_stage = (self.dp_size or self.dp_replicate_size) * self.tp_size * self.cp_size
        return self.pp_size * math.lcm(per_stage, self.ep_size)

    def dims(self, world_size: int) -> ParallelDims:
        dp_size, stage = self.resolve_dp_size(world_size), self.zero_dp_strategy
        replicas = dp_size * self.cp_size if self.strategy == "ddp" else self.dp_replicate_size
        if self.strategy == "megatron_fsdp" and 1 < replicas == dp_size * self.cp_size:
            replicas, stage = 1, 0  # With shards of one rank, it would skip the replicas' reduction.
        axes = {"cp_size": self.cp_size, "tp_size": self.tp_size, "pp_size": self.pp_size, "ep_size": self.ep_size}
        return ParallelDims(dp_size=dp_size, replicate_size=replicas, zero_stage=stage, **axes)

    def shards_weights(self, world_size: int) -> bool:
        """Whether the optimizer sees only a part of a weight."""
        return self.tp_size * self.ep_size * self.dims(world_size).shards(1) > 1

    def resolve_dp_size(self, world_size: int) -> int:
        """The data-parallel size on `world_size` ranks. Refuses axes that do not divide them."""
        axes = {"tp_size": self.tp_size, "cp_size": self.cp_size, "pp_size": self.pp_size}
        ranks_per_replica = self.tp_size * self.cp_size * self.pp_size
        dp_size, left_over = divmod(world_size, ranks_per_replica)
        if left_over:
            named = " x ".join(f"distributed.{axis}={size}" for axis, size in axes.items() if size > 1)
            raise UserError(
                f"{named} does not divide the world size of {world_size}. Start a multiple of {ranks_per_replica} "
                f"ranks (--nproc-per-node {ranks_per_replica}), or make the product one of: {divisors(world_size)}."
            )
        if self.dp_size not in (None, dp_size):
            raise UserError(
                f"distributed.dp_size={self.dp_size} does not fit the world size of {world_size}. Set it to "
                f"{dp_size} or null, or use --nproc-per-node {(self.dp_size or 1) * ranks_per_replica}."
            )
        if dp_size % self.dp_replicate_size:
            raise UserError(
                f"distributed.dp_replicate_size={self.dp_replicate_size} does not divide the {dp_size} data-parallel "
                f"ranks. Use one of: {divisors(dp_size)}, or --nproc-per-node "
                f"{self.dp_replicate_size * ranks_per_replica}."
            )
        if (ranks_per_stage := world_size // self.pp_size) % self.ep_size:
            raise UserError(
                f"distributed.ep_size={self.ep_size} does not divide the {ranks_per_stage} rank(s) of dp x cp x tp. "
                f"Use one of: {divisors(ranks_per_stage)}, or --nproc-per-node {self.fewest_ranks}."
            )
        return dp_size


class DistEnvConfig(Section):
    timeout_minutes: PositiveFloat = 10
    """How long a rank waits for the others in a collective."""


def launched_ranks() -> int | None:
    """The world size, if a launcher such as torchrun has started this process as a rank."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if "RANK" in os.environ and size.isdigit() else None


def divisors(number: int) -> str:
    return ", ".join(str(size) for size in range(1, number + 1) if number % size == 0)
