"""Where a Hugging Face model keeps its parts. Found by structure, so that no model has to be named."""

import inspect
import re
from collections.abc import Iterator

from torch import Tensor, nn

SCALAR_HEAD = "score"
EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
_OTHER_MODALITY = re.compile(r"vision|visual|image|audio")


class UnsupportedModelError(Exception):
    """The model does something that a fast path cannot reproduce."""


def blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The decoder's repeated layers, in order: the largest list of modules in the part that embeds the text."""
    embedding = model.get_input_embeddings()  # type: ignore[operator]
    path = next((name for name, module in model.named_modules() if module is embedding), "")
    while True:
        path = path.rpartition(".")[0]
        lists = {
            name: module
            for name, module in model.get_submodule(path).named_modules(prefix=path)
            if isinstance(module, nn.ModuleList)
            and any(any(layer.children()) for layer in module)
            and not _OTHER_MODALITY.search(name)
        }
        if lists or not path:
            break
    if not lists:
        return {}
    # Remembered, because a pipeline rank goes on to drop most of the weights that tell.
    largest = max(lists, key=lambda name: sum(parameter.numel() for parameter in lists[name].parameters()))
    largest = vars(model).setdefault("_blocks_name", largest)
    return {f"{largest}.{index}": layer for index, layer in enumerate(lists[largest])}


def output_head(model: nn.Module) -> nn.Module | None:
    return scalar_head(model) or model.get_output_embeddings()  # type: ignore[operator]


def head_name(model: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is output_head(model))


def token_tables(model: nn.Module) -> dict[str, nn.Module]:
    """The embedding, and then the head if that has a row for each token."""
    names = {module: name for name, module in model.named_modules()}
    tables = model.get_input_embeddings(), model.get_output_embeddings()  # type: ignore[operator]
    return {names[table]: table for table in tables if table in names}


def scalar_head(model: nn.Module) -> nn.Module | None:
    """A reward model's."""
    return model._modules.get(SCALAR_HEAD)


def unwrapped(module: nn.Module) -> nn.Module:
    """The stock layer inside a LoRA layer; any other module itself."""
    inner = module._modules.get("base_layer")
    return module if inner is None else unwrapped(inner)


def fused_experts(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks' stacks of experts on transformers' shared interface, each with any LoRA layers around it."""
    return {
        name: module
        for prefix, block in blocks(model).items()
        for name, module in block.named_modules(prefix=prefix)
        if not name.endswith(".base_layer") and {"has_gate", "is_transposed"} <= vars(unwrapped(module)).keys()
    }


def expert_count(layer: nn.Module) -> int:
    return len(unwrapped(layer).get_parameter("down_proj"))


def is_attention(module: nn.Module) -> bool:
    return any(word in type(module).__name__.lower() for word in ("attention", "attn"))


def takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def stored_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters and persistent buffers, with a tied weight under its first name only."""
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def tied_names(model: nn.Module) -> dict[str, str]:
    """Each further name of a tied parameter, and its first name."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    everywhere = model.named_parameters(remove_duplicate=False)
    return {name: first_names[parameter] for name, parameter in everywhere if name != first_names[parameter]}


def retie(model: nn.Module, ties: dict[str, str]) -> None:
    for name, first_name in ties.items():
        set_tensor(model, name, model.get_parameter(first_name))


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def kind_of(name: str) -> str:
    """`model.layers.*.mlp` for the MLP of any layer."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def layer_of(name: str) -> str:
    """`model.layers.3` for any name inside that layer; the name's own module for one outside every list."""
    parts = re.sub(r"\.(base_layer|lora_).*", ".weight", name).split(".")
    numbered = next((index for index, part in enumerate(parts) if part.isdigit()), len(parts) - 2)
    return ".".join(parts[: numbered + 1])
