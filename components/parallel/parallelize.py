"""From a stock model on the meta device to a sharded one, in one fixed order."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.config.schema import Config
from meshtune.components.model.forward_context import current_context, using_context
from meshtune.components.model.language_model import LanguageModel, whole_batch
from meshtune.components.model.structure import blocks
from meshtune.components.parallel import context, shards
from meshtune.components.parallel.fsdp2 import Fsdp2Sharder
from meshtune.components.parallel.megatron import MegatronSharder
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.parallel.pipeline import PipelinedStep
from meshtune.components.parallel.pipeline_split import Pipeline, keep_own_weights
from meshtune.components.parallel.replicated import ReplicatedSharder
from meshtune.components.parallel.sharder import Inventory, Sharder
from meshtune.components.parallel.step import PlainStep, Step
from meshtune.components.parallel.tensor import apply_tensor_parallel
from meshtune.components.parallel.tensor_plan import Plan
from meshtune.components.parallel.tensor_styles import is_experts


def parallelize(
    model: LanguageModel, config: Config, mesh: Mesh, dtype: torch.dtype, plan: Plan, pipeline: Pipeline | None
) -> tuple[Sharder, Step]:
    layout, stock = config.distributed, model.model
    inventory = Inventory({name: tensor.shape for name, tensor in stock.state_dict().items()})
    _store_frozen_weights_as(dtype, stock)
    split_the_work(model, mesh, plan, layout.splits_sequence, context_parallel=mesh.cp_size > 1)
    _fit_expert_kernel(stock)
    # Forwards are replaced, because a wrapper module would put its own name into every parameter's.
    for block in blocks(stock).values():
        if config.compile.enabled:
            block.forward = torch.compile(block.forward, dynamic=True)
        if layout.activation_checkpointing:
            block.forward = partial(_checkpointed, block.forward)
    if pipeline is None:
        sharder = _shard(model, layout, mesh, inventory, dtype)
        return sharder, PlainStep(sharder)
    elsewhere = keep_own_weights(stock, pipeline, mesh.pp_rank, mesh.device)
    sharder = _shard(model, layout, mesh, Inventory(inventory.shapes, elsewhere, pipeline.holders), dtype)
    return sharder, PipelinedStep(sharder, pipeline, layout.pipeline.pp_schedule, dtype)


def _shard(
    model: LanguageModel, config: DistributedConfig, mesh: Mesh, inventory: Inventory, dtype: torch.dtype
) -> Sharder:
    if config.strategy == "megatron_fsdp":
        only_replicas = 1 < config.dp_replicate_size == mesh.gradient_group_size
        return MegatronSharder(model, mesh, inventory, dtype, 0 if only_replicas else config.zero_dp_strategy)
    if mesh.devices is None or mesh.devices.size(-2) == 1:
        return ReplicatedSharder(model, mesh, inventory, dtype)
    return Fsdp2Sharder(model, mesh, inventory, dtype)


def split_the_work(
    model: LanguageModel, mesh: Mesh, plan: Plan, sequence_parallel: bool, context_parallel: bool
) -> None:
    """The axes that change what a rank computes, as opposed to what it stores."""
    if plan:
        apply_tensor_parallel(model.model, plan, mesh.tp, sequence_parallel)
    multiple = mesh.tp_size if sequence_parallel else 1
    if context_parallel:
        model.local_share = partial(context.local_share, group=mesh.cp_group, multiple=multiple)
    elif sequence_parallel:
        model.local_share = lambda batch: whole_batch(batch.padded(-len(batch) % multiple))


def _store_frozen_weights_as(dtype: torch.dtype, model: nn.Module) -> None:
    """Only a weight that is updated needs an fp32 master copy."""
    for parameter in model.parameters():
        if not parameter.requires_grad and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def _fit_expert_kernel(model: PreTrainedModel) -> None:
    """The grouped matmul needs rows of whole 16-byte words, which a small or cut expert may not have."""
    experts = [shards.local(module.down_proj) for module in model.modules() if is_experts(module)]
    if any(size % 8 for weight in experts for size in weight.shape[1:]):
        model.set_experts_implementation("eager")


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    contexts = nullcontext(), using_context(current_context())  # The second is entered for the recomputation.
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)
