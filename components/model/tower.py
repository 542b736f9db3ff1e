"""Which parts of an image-text-to-text model come before its decoder. Found by structure, as the blocks are."""

import re

from torch import nn
from transformers import PreTrainedModel

from meshtune.components.model.structure import blocks, output_head

_ENCODER = re.compile(r"(^|\.)(vision_(tower|model|encoder)|visual)$")


def decoder_name(model: nn.Module) -> str:
    """Of the innermost stock model around the blocks. Its forward takes the embeddings of text and images alike."""
    path = next(iter(blocks(model)), "")
    while path and not isinstance(model.get_submodule(path), PreTrainedModel):
        path = path.rpartition(".")[0]
    return path


def tower_parts(model: nn.Module) -> dict[str, nn.Module]:
    """All the modules beside the decoder and the head: encoders and projectors."""
    path, head = decoder_name(model), output_head(model)
    found: dict[str, nn.Module] = {}
    while path:
        path, _, inner = path.rpartition(".")
        children = model.get_submodule(path).named_children()
        found |= {f"{path}.{name}".lstrip("."): part for name, part in children if name != inner and part is not head}
    return found


def encoders(model: nn.Module) -> dict[str, nn.Module]:
    """The vision tower itself, without a projector that lies beside it."""
    parts = tower_parts(model).items()
    return {name: part for name, part in parts if isinstance(part, PreTrainedModel) or _ENCODER.search(name)}


def tower_weights(model: nn.Module) -> list[str]:
    """With those that belong to no part, such as the embedding of an image's line break."""
    inside, head = f"{decoder_name(model)}.".lstrip("."), output_head(model)
    of_head = set(head.parameters()) if head else set()
    return [name for name, weight in model.named_parameters() if not name.startswith(inside) and weight not in of_head]


def tower_owners(model: nn.Module) -> list[str]:
    """The parts, and the weights that belong to none."""
    parts = tuple(f"{name}." for name in tower_parts(model))
    return [*tower_parts(model), *(name for name in tower_weights(model) if not name.startswith(parts))]
