"""Tensor and sequence parallelism. Parameters become DTensors; stock modules compute on their local shards.

One rule covers every model. A *region* is a module, such as an attention or an MLP, whose output is a sum with one
term per rank. Whatever goes into it whole therefore gets only a term of its gradient, and that is summed: its inputs,
and each weight in it that is not cut, be it a QK norm or a low-rank projection. The sum is taken in each backward
pass, before the gradient accumulates.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from meshtune.components.device import collectives
from meshtune.components.device.collectives import own_rows
from meshtune.components.errors import UserError
from meshtune.components.model.patching.rounding import Cuts
from meshtune.components.model.patching.wrappers import Change, around, looking_up_only, viewing_parameters
from meshtune.components.model.structure import blocks, is_attention, retie, set_tensor, tied_names
from meshtune.components.parallel import delta_net
from meshtune.components.parallel.tensor_styles import (
    CUTS_INPUT,
    CUTS_OUTPUT,
    HEAD_COUNTS,
    NEEDS_PARTNER,
    Cut,
    Style,
    TpPlan,
    all_cuts,
    features,
    is_delta_net,
    parent_of,
    summed_biases,
)

_TOKENS, _FEATURES = -2, -1


def apply_tensor_parallel(model: nn.Module, plan: TpPlan, mesh: DeviceMesh, sequence_parallel: bool) -> None:
    group, block_names = mesh.get_group(), blocks(model).keys()
    views = _cut_parameters(model, plan, mesh)
    regions = _regions(plan, set(block_names))
    for name, style in regions.items():
        # Under sequence parallelism, a region that is a direct part of a block also gathers and splits the tokens.
        _make_region(model, name, style, views, group, sequence_parallel and parent_of(name) in block_names)
    if sequence_parallel:
        _split_tokens_between_regions(model, set(regions), group)


def feature_cuts(model: nn.Module, layers: list[str], plan: TpPlan, mesh: DeviceMesh) -> dict[str, Cuts]:
    """For FP8, whose scales have to span the cuts."""
    found: dict[str, Cuts] = {}
    regions = _regions(plan, set(blocks(model)))
    for name in layers:
        style = plan.get(layer := name.removesuffix(".base_layer"))
        if style is None and any(_is_inside(layer, region) for region in regions):
            raise UserError(
                f"fp8: under tensor parallelism, each rank would round its own term of the gradient of {layer}. "
                f"Add {layer.rpartition('.')[2]} to fp8.filter_fqns, or use distributed.tp_size=1."
            )
        found[name] = mesh if style in CUTS_INPUT else None, mesh if style in CUTS_OUTPUT else None
    return found


def cut_sides(plan: TpPlan) -> dict[str, str]:
    """For dropout, which has to know where a rank has only its share of the features."""
    sides = dict.fromkeys((Style.COLWISE, Style.PACKED_COLWISE), "output")
    sides |= {Style.ROWWISE: "input", Style.ROWWISE_SPLIT_INPUT: "adapter"}
    return {name: sides[style] for name, style in plan.items() if style in sides}


def _cut_parameters(model: nn.Module, plan: TpPlan, mesh: DeviceMesh) -> dict[str, Change]:
    """Returns how the forward pass is to see each parameter that is special."""
    ties = tied_names(model)
    views: dict[str, Change] = {}
    for name, cut in all_cuts(model, plan).items():
        set_tensor(model, name, cut_parameter(model.get_parameter(name), cut, mesh))
        views[name] = partial(local_view, cut=cut)
    retie(model, ties)
    for name, style in plan.items():
        layer = model.get_submodule(name)
        for bias in summed_biases(layer, style):
            views[f"{name}.{bias}"] = partial(_on_first_rank, group=mesh.get_group())
        for part in layer.modules():
            if isinstance(part, Conv1D) and style in CUTS_OUTPUT:
                part.nf = part.weight.to_local()[0].numel()
        if hasattr(layer, "first_token"):
            vars(layer)["first_token"] = own_rows(len(layer.get_parameter("weight")), mesh.get_group()).start
    return views


def cut_parameter(parameter: nn.Parameter, cut: Cut, mesh: DeviceMesh) -> nn.Parameter:
    # A fused weight gets a dimension for its parts. A plain `Shard` then says all there is to know about it.
    whole = parameter.detach().unflatten(cut.dim, (cut.parts, -1)) if cut.parts > 1 else parameter.detach()
    dim = cut.dim + (cut.parts > 1)
    shard = whole.chunk(mesh.size(), dim)[mesh.get_local_rank()].clone(memory_format=torch.contiguous_format)
    tensor = DTensor.from_local(shard, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride())
    return nn.Parameter(tensor, parameter.requires_grad)


def local_view(parameter: Tensor, cut: Cut) -> Tensor:
    assert isinstance(parameter, DTensor)
    return parameter.to_local().flatten(cut.dim, cut.dim + (cut.parts > 1))


def _on_first_rank(bias: Tensor, group: ProcessGroup) -> Tensor:
    return collectives.sum_gradient(bias, group) * (group.rank() == 0)


def _regions(plan: TpPlan, block_names: set[str]) -> dict[str, Style | None]:
    """Layers that need a partner form a region with their parent (None). Any other layer is one by itself."""
    regions: dict[str, Style | None] = {}
    for name, style in plan.items():
        # A block's output includes its residual, which is no term of a sum.
        if style in NEEDS_PARTNER and parent_of(name) not in block_names:
            regions[parent_of(name)] = None
        else:
            regions[name] = style
    return {name: style for name, style in regions.items() if not any(_is_inside(name, other) for other in regions)}


def _is_inside(name: str, other: str) -> bool:
    return name.startswith(f"{other}.")


def _make_region(
    model: nn.Module,
    name: str,
    style: Style | None,
    views: dict[str, Change],
    group: ProcessGroup,
    on_token_shards: bool,
) -> None:
    module = model.get_submodule(name)
    sum_gradient = partial(collectives.sum_gradient, group=group)
    parameters = dict(module.named_parameters(remove_duplicate=False))
    if style is None and is_delta_net(module):
        delta_net.run_on_own_heads(module, group)
    viewing_parameters(module, {key: views.get(f"{name}.{key}", sum_gradient) for key in parameters})
    if style is None and is_attention(module):
        # Most attention modules infer their head count from the tensors, but some keep it.
        for attribute in (*HEAD_COUNTS, "split_size"):
            if isinstance(count := vars(module).get(attribute), int):
                setattr(module, attribute, count // group.size())

    enter: Change = sum_gradient
    leave: Change = partial(collectives.sum_value, group=group)
    if on_token_shards and style not in (Style.COLWISE_GATHER_OUTPUT, Style.ROWWISE_SPLIT_INPUT):
        enter = partial(collectives.gather_for_split_work, group=group, dim=_TOKENS)
        leave = partial(collectives.sum_and_split, group=group, dim=_TOKENS)

    if style is Style.EMBEDDING_ROWWISE:
        _look_up_own_rows(module, group)
        around(module, output=leave)
    elif style is Style.COLWISE_GATHER_OUTPUT:
        around(module, enter, partial(_gather_features, group=group, total=features(module)[1]))
    elif style is Style.ROWWISE_SPLIT_INPUT:
        around(module, partial(collectives.split, group=group, dim=_FEATURES), leave)
    else:
        has_whole_input, has_whole_output = style is not Style.ROWWISE, style not in CUTS_OUTPUT
        around(module, enter if has_whole_input else None, leave if has_whole_output else None, others=sum_gradient)
    if on_token_shards and style in (Style.COLWISE_GATHER_OUTPUT, Style.ROWWISE_SPLIT_INPUT):
        _run_on_all_tokens(module, group)


def _gather_features(output: Tensor, group: ProcessGroup, total: int) -> Tensor:
    missing = -(-total // group.size()) - output.shape[_FEATURES]  # The last shard of an odd vocabulary is short.
    padded = pad(output, (0, missing)) if missing else output
    return collectives.gather_for_same_work(padded, group, _FEATURES)[..., :total]


def _look_up_own_rows(embedding: nn.Module, group: ProcessGroup) -> None:
    assert isinstance(embedding, nn.Embedding)
    own = own_rows(embedding.num_embeddings, group)
    padding = embedding.padding_idx
    embedding.padding_idx = padding - own.start if padding is not None and padding in own else None
    looking_up_only(embedding, own)


def _split_tokens_between_regions(model: nn.Module, regions: set[str], group: ProcessGroup) -> None:
    """Each rank keeps a share of the tokens through the norms and residuals.

    That starts at the first block and not at the embedding, whose output the model reads the length from.
    """
    all_blocks = blocks(model)
    for block_name, block in all_blocks.items():
        on_shards = [name for name, _ in block.named_parameters(recurse=False)]
        for name, part in block.named_children():
            if f"{block_name}.{name}" in regions:
                continue
            if all(parameter.ndim < 2 for parameter in part.parameters()):
                on_shards += [f"{name}.{key}" for key, _ in part.named_parameters()]
            else:
                _run_on_all_tokens(part, group)
        viewing_parameters(block, dict.fromkeys(on_shards, partial(collectives.sum_gradient, group=group)))
    in_order = list(all_blocks.values())
    around(in_order[0], hidden=partial(collectives.split, group=group, dim=_TOKENS))
    around(in_order[-1], output=partial(collectives.gather_for_same_work, group=group, dim=_TOKENS))


def _run_on_all_tokens(module: nn.Module, group: ProcessGroup) -> None:
    gather = partial(collectives.gather_for_same_work, group=group, dim=_TOKENS)
    around(module, gather, partial(collectives.split, group=group, dim=_TOKENS))
