"""Fused experts as grouped matmuls, with each adapter's two thin products beside them.

peft would add an adapter's product to the whole stack, keep that sum for the backward pass, and take its whole
gradient. transformers would sum a bias's gradient in bf16.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshtune.components.device.matmul import grouped_matmul
from meshtune.components.model.structure import EXPERT_MATRICES, unwrapped


def fuse(layer: Any) -> None:
    """`layer` is one of `fused_experts`."""
    experts, adapters, wrapper = unwrapped(layer), {}, layer
    while wrapper is not experts:
        adapters[wrapper.parameter_name], wrapper = wrapper, wrapper.base_layer
    if (adapters or experts.has_bias) and adapters.keys() <= set(EXPERT_MATRICES):
        layer.forward = partial(_forward, experts, adapters)


def rows_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the tokens' flattened choices, and how many each expert has."""
    flat = choices.flatten()
    # `bincount` would make the host wait for a GPU.
    return flat.argsort(stable=True), flat.new_zeros(experts).scatter_add_(0, flat, torch.ones_like(flat))


def weighted_sum(rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    """Each token's output, from rows in that order."""
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, weights.shape)
    return (by_token * weights[..., None]).sum(1).to(rows.dtype)


def _forward(experts: Any, adapters: dict[str, Any], hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    count = len(experts.down_proj)  # Under expert parallelism, those of this rank.
    order, sizes = rows_by_expert(choices, count)
    owners, ends = choices.flatten()[order], sizes.cumsum(0, dtype=torch.int32)

    def project(name: str, rows: Tensor) -> Tensor:
        weight = getattr(experts, name)
        output = grouped_matmul(rows, weight if experts.is_transposed else weight.mT, ends)
        if adapter := adapters.get(name):
            down, up = _factors(adapter, count)
            output = output + grouped_matmul(grouped_matmul(rows, down, ends) * adapter.scaling["default"], up, ends)
        if experts.has_bias:
            output = output + getattr(experts, f"{name}_bias").float()[owners].to(output.dtype)
        return output

    rows = hidden[order // choices.shape[1]]
    if experts.has_gate:
        rows = project("down_proj", experts._apply_gate(project("gate_up_proj", rows)))
    else:
        rows = project("down_proj", experts.act_fn(project("up_proj", rows)))
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, owners)
    return weighted_sum(rows, order, weights)


def _factors(adapter: Any, count: int) -> tuple[Tensor, Tensor]:
    """As [expert, input, rank] and [expert, rank, output]. peft interleaves the experts in B's columns."""
    down = adapter.lora_A["default"].weight.unflatten(0, (count, -1))
    up = adapter.lora_B["default"].weight.unflatten(1, (-1, count)).permute(2, 1, 0)
    padding = 0, 0, 0, -down.shape[1] % 8  # Zeros, so that any rank suits the grouped kernel.
    return nn.functional.pad(down, padding).mT, nn.functional.pad(up, padding).contiguous()
