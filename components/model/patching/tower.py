"""Two shortcuts for a vision tower on the CPU. Together they are a tenth of a step with a frozen SigLIP tower."""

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
    elif _is_tanh_gelu(module):
        module.forward = partial(_gelu, module.forward)


def _is_tanh_gelu(module: nn.Module) -> bool:
    if "gelu" not in type(module).__name__.lower() or list(module.children()) or list(module.parameters()):
        return False
    values = torch.linspace(-30, 30, 240, dtype=torch.float64)
    found = module(values)
    return found.shape == values.shape and torch.allclose(found, gelu(values, approximate="tanh"), rtol=0, atol=1e-8)


def _gelu(stock: Any, values: Tensor) -> Tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u), whose CPU kernel is several times faster."""
    if values.requires_grad or not (values.is_cpu and values.dtype == torch.float32 and values.is_contiguous()):
        return stock(values)
    output, slope = torch.empty_like(values), values.new_tensor(_SLOPE)
    for given, found in zip(*(one.view(-1).split(_ELEMENTS_IN_CACHE) for one in (values, output)), strict=True):
        torch.addcmul(slope, given, given, value=_CUBIC, out=found).mul_(given).sigmoid_().mul_(given)
    return output
