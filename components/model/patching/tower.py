"""Two shortcuts for a vision tower on the CPU, where it is most of a step even when it is frozen."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from meshtune.components.model.patching.wrappers import around

_SLOPE = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _SLOPE
_ELEMENTS_IN_CACHE = 2**17


def fuse(module: nn.Module) -> None:
    if isinstance(module, nn.ModuleList) and len(module) and hasattr(module[0], "self_attn"):
        # Patches come transposed out of a convolution, and every residual sum would hand that order on.
        around(module[0], hidden=Tensor.contiguous)
    # Between the only two layers of an MLP, nothing else reads an activation's input.
    others = [child for child in module.children() if not hasattr(child, "in_features")]
    if len(others) == 1 and len(module._modules) == 3 and _is_tanh_gelu(others[0]):
        others[0].forward = partial(_gelu_in_place, others[0].forward)


def _is_tanh_gelu(module: nn.Module) -> bool:
    if "gelu" not in type(module).__name__.lower() or module._modules or module._parameters:
        return False
    values = torch.linspace(-30, 30, 240, dtype=torch.float64)
    found = module(values)
    return found.shape == values.shape and torch.allclose(found, gelu(values, approximate="tanh"), rtol=0, atol=1e-8)


def _gelu_in_place(stock: Any, values: Tensor) -> Tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u), whose kernel is faster. Each piece stays in the cache for all its passes."""
    if values.requires_grad or not (values.is_cpu and values.dtype == torch.float32 and values.is_contiguous()):
        return stock(values)
    slope = values.new_tensor(_SLOPE)
    for piece in values.view(-1).split(_ELEMENTS_IN_CACHE):
        piece.mul_(torch.addcmul(slope, piece, piece, value=_CUBIC).mul_(piece).sigmoid_())
    return values
