"""Picking a model's weights: by a pattern in their names, or as the matrices of its hidden layers."""

import logging
import re

from torch import Tensor, nn

from meshtune.components.errors import UserError
from meshtune.components.model.lora import stock_name
from meshtune.components.model.structure import kind_of, output_head, tied_names

logger = logging.getLogger(__name__)


def matching(model: nn.Module, pattern: str, key: str) -> list[str]:
    """A tied weight answers to each of its names, and is listed under its first. `key` is where the pattern is from."""
    ties, weights = tied_names(model), dict(model.named_parameters(remove_duplicate=False))
    found = dict.fromkeys(name for name in weights if re.search(pattern, name) or re.search(pattern, stock_name(name)))
    if not found:
        raise UserError(f"{key}: '{pattern}' matches no weight of the model. {such_as(list(weights))}")
    for name, first_name in ties.items():
        if weights[name].requires_grad and (name in found) != (first_name in found):
            logger.warning("%s: %s and %s are one tied weight, so '%s' covers both.", key, first_name, name, pattern)
    return list(dict.fromkeys(ties.get(name, name) for name in found))


def such_as(names: list[str]) -> str:
    """One name of each kind."""
    kinds = list({kind_of(name): name for name in names}.values())
    return f"Names are such as {', '.join(kinds if len(kinds) <= 16 else kinds[:12] + kinds[-4:])}."


def hidden_matrices(model: nn.Module) -> list[str]:
    """The trained linear maps between the embedding and the head. Fused experts are a stack of such matrices."""
    ends = [model.get_input_embeddings(), output_head(model)]  # type: ignore[operator]
    ends += [module for module in model.modules() if isinstance(module, nn.Embedding)]
    others = {weight for module in ends if module is not None for weight in module.parameters()}
    return [
        name
        for name, weight in model.named_parameters()
        if weight.requires_grad and weight not in others and _holds_matrices(model, name, weight)
    ]


def _holds_matrices(model: nn.Module, name: str, weight: Tensor) -> bool:
    """The shape alone would admit experts' biases, norms by head, decay rates and a convolution's kernel."""
    owner, _, attribute = name.rpartition(".")
    kind = type(model.get_submodule(owner)).__name__.lower()
    if weight.ndim == 3:
        return "experts" in kind
    return weight.ndim == 2 and attribute == "weight" and "norm" not in kind
