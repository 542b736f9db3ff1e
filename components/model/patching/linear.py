"""A linear layer whose backward matmul adds the weight's gradient to its running sum, and so allocates none."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshtune.components.loss.lazy_logits import AddProduct


def sum_in_the_matmul(layer: Any, add_product: AddProduct) -> None:
    layer.forward = lambda input: _Linear.apply(input, layer.weight, layer.bias, add_product)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, add_product: AddProduct) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.add_product = add_product
        # Not a view, which no model could then change in place.
        return nn.functional.linear(input, weight, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        input, weight = ctx.saved_tensors
        rows = grad.reshape(-1, weight.shape[0])
        ctx.add_product(rows.T, input.reshape(-1, weight.shape[1]))
        for_input, _, for_bias, _ = ctx.needs_input_grad
        return grad @ weight if for_input else None, None, rows.sum(0) if for_bias else None, None
