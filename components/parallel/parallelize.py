"""From a stock model on the meta device to a sharded one, in one fixed order."""

from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedModel

from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.device.matmul import suits_grouped_kernel
from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.patching import wrappers
from meshtune.components.model.structure import blocks, fused_experts, unwrapped
from meshtune.components.parallel import shards
from meshtune.components.parallel.context import LocalShare
from meshtune.components.parallel.expert import apply_expert_parallel
from meshtune.components.parallel.fsdp2 import Fsdp2Sharder
from meshtune.components.parallel.megatron import MegatronSharder
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.parallel.packed import hold_packed
from meshtune.components.parallel.pipeline import PipelinedStep
from meshtune.components.parallel.pipeline_split import Pipeline, keep_own_weights
from meshtune.components.parallel.replicated import ReplicatedSharder
from meshtune.components.parallel.sharder import Inventory, Sharder
from meshtune.components.parallel.step import Step
from meshtune.components.parallel.tensor import apply_tensor_parallel, cut_sides
from meshtune.components.parallel.tensor_styles import TpPlan


def parallelize(
    model: LanguageModel,
    config: DistributedConfig,
    mesh: Mesh,
    dtype: torch.dtype,
    tp_plan: TpPlan,
    pipeline: Pipeline | None,
    compile_blocks: bool,
) -> tuple[Sharder, Step]:
    stock = model.model
    shapes = {name: tensor.shape for name, tensor in stock.state_dict().items()}
    _store_frozen_weights_as(dtype, stock)
    local_share = split_the_work(model, mesh, tp_plan, config.splits_sequence, mesh.ep_size > 1, mesh.cp_size > 1)
    fit_expert_kernel(stock)
    for block in blocks(stock).values() if compile_blocks else ():
        wrappers.compile_forward(block)
    if model.dropout:
        tp_rank = mesh.tp.get_local_rank() if mesh.tp_size > 1 else 0
        model.dropout.apply(cut_sides(tp_plan), tp_rank, local_share.multiple)
    inventory = Inventory(shapes, hold_packed(model, dtype, config.activation_checkpointing))
    for block in blocks(stock).values() if config.activation_checkpointing else ():
        wrappers.checkpoint_forward(block)
    if pipeline is not None:
        elsewhere = keep_own_weights(stock, pipeline, mesh.pp_rank, mesh.device)
        inventory = replace(inventory, elsewhere=elsewhere, holders=pipeline.holders)
    sharder = _sharder_class(config, mesh)(model, mesh, inventory, dtype)
    if pipeline is None:
        return sharder, Step(sharder, local_share)
    return sharder, PipelinedStep(sharder, local_share, pipeline, config.pipeline.pp_schedule)


def _sharder_class(config: DistributedConfig, mesh: Mesh) -> type[Sharder]:
    if config.strategy == "megatron_fsdp":
        return MegatronSharder
    return Fsdp2Sharder if mesh.shard_size > 1 else ReplicatedSharder


def split_the_work(
    model: LanguageModel,
    mesh: Mesh,
    tp_plan: TpPlan,
    sequence_parallel: bool,
    expert_parallel: bool,
    context_parallel: bool,
) -> LocalShare:
    """The axes that change what a rank computes, as opposed to what it stores."""
    if expert_parallel:  # First, so that the collectives of a tensor-parallel region come to lie around its own.
        apply_expert_parallel(model.model, mesh.ep, mesh.tp.get_group() if mesh.tp_size > 1 else None)
    if tp_plan:
        apply_tensor_parallel(model.model, tp_plan, mesh.tp, sequence_parallel)
    return LocalShare(mesh.cp_group if context_parallel else None, mesh.tp_size if sequence_parallel else 1)


def _store_frozen_weights_as(dtype: torch.dtype, model: nn.Module) -> None:
    """Only a weight that is updated needs an fp32 master copy."""
    for parameter in model.parameters():
        if not parameter.requires_grad and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def fit_expert_kernel(model: PreTrainedModel) -> None:
    experts = [shards.local(unwrapped(layer).get_parameter("down_proj")) for layer in fused_experts(model).values()]
    if not all(map(suits_grouped_kernel, experts)):
        model.set_experts_implementation("eager")
