"""A linear layer that uses the CPU's faster library, and can add its weight's gradient to a running sum."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshtune.components.device import onednn
from meshtune.components.device.matmul import product
from meshtune.components.loss.lazy_logits import AddProduct


def is_plain(layer: Any) -> bool:
    return type(layer) is nn.Linear and getattr(layer.forward, "__func__", None) in (nn.Linear.forward, _forward)


def fuse(layer: Any) -> None:
    if is_plain(layer):
        layer.forward = MethodType(_forward, layer)


def sum_in_the_matmul(layer: Any, add_product: AddProduct) -> None:
    """The backward pass then allocates no gradient for the weight."""
    layer.forward = lambda input: _Linear.apply(input, layer.weight, layer.bias, add_product)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    if onednn.takes(input, layer.weight):
        return _Linear.apply(input, layer.weight, layer.bias, None)
    return nn.functional.linear(input, layer.weight, layer.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, add_product: AddProduct | None) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        ctx.add_product = add_product
        # Not a view, which no model could then change in place.
        return product(input, weight.T, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        rows, weight_grad = grad.reshape(-1, weight.shape[0]), None
        if for_weight:
            weight_grad = (ctx.add_product or product)(rows.T, input.reshape(-1, weight.shape[1]))
        return product(grad, weight) if for_input else None, weight_grad, rows.sum(0) if for_bias else None, None
