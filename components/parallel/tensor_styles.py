"""The ways in which one layer can be cut across tensor-parallel ranks."""

from enum import StrEnum
from typing import NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from meshtune.components.model.structure import unwrapped


class Style(StrEnum):
    COLWISE = "colwise"
    """Output features are cut, and stay so until a `ROWWISE` layer beside this one."""
    PACKED_COLWISE = "packed_colwise"
    """The same for a layer that holds several projections end to end, such as [q | k | v]: each is cut."""
    ROWWISE = "rowwise"
    """Input features are cut, and the ranks' outputs are summed."""
    COLWISE_GATHER_OUTPUT = "colwise_gather_output"
    ROWWISE_SPLIT_INPUT = "rowwise_split_input"
    """With these two, the layer's input and output are whole, so they fit anywhere."""
    EMBEDDING_ROWWISE = "embedding_rowwise"
    EXPERTS = "moe_tp_experts"
    """Every expert's inner features are cut."""
    REPLICATE = "replicate"


TpPlan = dict[str, Style]
"""Module names, with no patterns left in them, and their styles."""

STYLE_NAMES = {style.value: style for style in Style} | {
    "colwise_rep": Style.COLWISE_GATHER_OUTPUT,
    "rowwise_rep": Style.ROWWISE_SPLIT_INPUT,
    "unit_colwise": Style.COLWISE,
    "unit_rowwise": Style.ROWWISE,
    # transformers marks the replicated weights whose gradients need a sum. Here that follows from where they are.
    "replicated_with_grad_allreduce": Style.REPLICATE,
    "mla_kv_a_proj": Style.REPLICATE,
    "sequence_parallel": Style.REPLICATE,
}
CUTS_OUTPUT = (Style.COLWISE, Style.PACKED_COLWISE, Style.COLWISE_GATHER_OUTPUT)
CUTS_INPUT = (Style.ROWWISE, Style.ROWWISE_SPLIT_INPUT)
NEEDS_PARTNER = (Style.COLWISE, Style.PACKED_COLWISE, Style.ROWWISE)
HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads", "num_kv_heads")
DELTA_NET_SIZES = ("num_k_heads", "num_v_heads", "key_dim", "value_dim")


class Cut(NamedTuple):
    dim: int
    parts: int = 1
    """How many tensors lie end to end along `dim`."""


def is_linear(module: nn.Module) -> bool:
    return isinstance(unwrapped(module), nn.Linear | Conv1D)


def has_stacked_weights(module: nn.Module) -> bool:
    """All that `Style.EXPERTS` needs. Llama 4's experts have them, though they are not among `fused_experts`."""
    return getattr(getattr(module, "down_proj", None), "ndim", None) == 3


def convolution_of(module: nn.Module) -> nn.Conv1d | None:
    return next((child for child in module.children() if isinstance(child, nn.Conv1d)), None)


def is_delta_net(module: nn.Module) -> bool:
    """A recurrent layer with key and value heads, and one convolution over [q | k | v]."""
    sizes, convolution = vars(module), convolution_of(module)
    if convolution is None or not all(name in sizes for name in DELTA_NET_SIZES):
        return False
    return convolution.out_channels == 2 * sizes["key_dim"] + sizes["value_dim"]


def features(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's input and output sizes."""
    layer = unwrapped(layer)
    rows, columns = layer.get_parameter("weight").shape
    return (rows, columns) if isinstance(layer, Conv1D) else (columns, rows)


def cuts(model: nn.Module, name: str, plan: TpPlan) -> dict[str, Cut]:
    """How the parameters of the layer `name` are cut, by their names within it."""
    layer, style = model.get_submodule(name), plan[name]
    output_dim = 1 if isinstance(unwrapped(layer), Conv1D) else 0
    found: dict[str, Cut] = {}
    if style in CUTS_OUTPUT:
        parts = _packed_parts(model, name, plan) if style is Style.PACKED_COLWISE else 1
        found = {"weight": Cut(output_dim, parts), "bias": Cut(0, parts), "lora_B.default.weight": Cut(0, parts)}
    elif style in CUTS_INPUT:
        found = {"weight": Cut(1 - output_dim), "lora_A.default.weight": Cut(1)}
    elif style is Style.EMBEDDING_ROWWISE:
        found = {"weight": Cut(0)}
    elif style is Style.EXPERTS:
        inner, outer = (2, 1) if _is_transposed(layer) else (1, 2)
        parts = 2 if getattr(layer, "is_concatenated", True) else 1
        found = {"gate_up_proj": Cut(inner, parts), "gate_up_proj_bias": Cut(1, parts), "down_proj": Cut(outer)}
        found |= {"up_proj": Cut(inner), "up_proj_bias": Cut(1)}
    # A LoRA layer's other factor stays whole, like any weight inside a region.
    return {
        key: found[stock] for key, _ in layer.named_parameters() if (stock := key.removeprefix("base_layer.")) in found
    }


def _is_transposed(experts: nn.Module) -> bool:
    """Whether each expert's matrices are stored as [input, output]. Not every model says."""
    shapes = {name: parameter.shape for name, parameter in experts.named_parameters()}
    looks_so = "gate_up_proj" in shapes and shapes["gate_up_proj"][2] == 2 * shapes["down_proj"][1]
    return getattr(experts, "is_transposed", looks_so)


def all_cuts(model: nn.Module, plan: TpPlan) -> dict[str, Cut]:
    """How the plan cuts the model's parameters, by their full names."""
    found = {f"{name}.{key}": cut for name in plan for key, cut in cuts(model, name, plan).items()}
    for name in dict.fromkeys(parent_of(layer) for layer, style in plan.items() if style is Style.ROWWISE):
        found |= {f"{name}.{key}": Cut(0) for key in _going_with_the_heads(model.get_submodule(name))}
    return found


def _going_with_the_heads(module: nn.Module) -> list[str]:
    """The parameters outside a module's projections that have an entry for each head, or for each of its channels."""
    own = [name for name, _ in module.named_parameters(recurse=False)]
    if not is_delta_net(module):
        return [name for name in own if "sink" in name]
    (convolution,) = (name for name, child in module.named_children() if child is convolution_of(module))
    return own + [name for name, _ in module.get_submodule(convolution).named_parameters(convolution)]


def summed_biases(layer: nn.Module, style: Style) -> list[str]:
    """The biases that are added to a term of a sum over the ranks, and so must be added on one rank only."""
    name = "bias" if style in CUTS_INPUT else "down_proj_bias"
    return [found for found, _ in layer.named_parameters() if found.rpartition(".")[2] == name]


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def _packed_parts(model: nn.Module, name: str, plan: TpPlan) -> int:
    partners = (other for other in plan if plan[other] is Style.ROWWISE and parent_of(other) == parent_of(name))
    width = features(model.get_submodule(next(partners, name)))[0]
    return max(1, features(model.get_submodule(name))[1] // width)
