"""The ways to divide a number of ranks among the axes, and a rule of thumb for which is faster."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from meshtune.components.config.distributed import DistributedConfig

_WIDEST_AXIS = 16
# Extra time for each doubling of an axis. These are not measured: they put the layouts in the usual order.
_TP_COST, _CP_COST, _PP_COST = 0.12, 0.08, 0.03
_EP_COST = 0.15  # For all tokens leaving their rank.
_SHARDING_COST, _COST_ACROSS_NODES, _RECOMPUTING_COST = 0.04, 3, 1 / 3


def layouts(
    given: DistributedConfig, world_size: int, nodes: int, block_count: int, experts: int
) -> Iterator[dict[str, Any]]:
    """Keys of the `distributed` section. Megatron-FSDP is an extra, so it appears only if the config has it.

    `experts` is a layer's number of them, or 1.
    """
    sizes = [size for size in range(1, _WIDEST_AXIS + 1) if world_size % size == 0]
    sharder = "megatron_fsdp" if given.strategy == "megatron_fsdp" else "fsdp2"
    for tp_size, cp_size, pp_size in product(sizes, repeat=3):
        dp_size, left_over = divmod(world_size, tp_size * cp_size * pp_size)
        if left_over or pp_size > max(1, block_count):
            continue
        axes = {"dp_size": None, "tp_size": tp_size, "cp_size": cp_size, "pp_size": pp_size, "zero_dp_strategy": 3}
        axes["sequence_parallel"] = tp_size > 1
        widest = math.gcd(experts, world_size // pp_size)
        for ep_size in (size for size in range(1, widest + 1) if widest % size == 0):
            keys = axes | {"ep_size": ep_size, "strategy": sharder if ep_size == 1 else "fsdp2", "dp_replicate_size": 1}
            yield keys
            if dp_size * cp_size > 1:
                yield keys | {"strategy": "ddp"}
            if 1 < nodes < dp_size * cp_size and dp_size % nodes == 0:
                yield keys | {"dp_replicate_size": nodes}


def slowdown(
    config: DistributedConfig, world_size: int, nodes: int, micro_batches: int, repeats_work: bool, idle: float
) -> float:
    """How much longer a step takes than its evenly shared arithmetic.

    `repeats_work`: TP cannot split the heads. `idle`: the experts' weights that a token skips, for each that it uses.
    """
    ranks_per_node, shards = world_size // nodes, config.dims(world_size).shards(1)

    def doublings(size: int, ranks_spanned: int) -> float:
        return math.log2(size) * (_COST_ACROSS_NODES if ranks_spanned > ranks_per_node else 1)

    talking = (
        _TP_COST * doublings(config.tp_size, config.tp_size) * (3 if repeats_work else 1)
        + _CP_COST * doublings(config.cp_size, config.cp_size * config.tp_size)
        + _PP_COST * math.log2(config.pp_size)
        + _SHARDING_COST * doublings(min(shards, 2), shards * config.tp_size) * (1 + idle / config.ep_size)
        + _EP_COST * doublings(min(config.ep_size, 2), config.ep_size) * (1 - 1 / config.ep_size)
    )
    stages_per_rank = config.pipeline_stages // config.pp_size
    waiting = (config.pp_size - 1) / micro_batches / stages_per_rank
    return (1 + talking) * (1 + waiting) * (1 + _RECOMPUTING_COST * config.activation_checkpointing)
