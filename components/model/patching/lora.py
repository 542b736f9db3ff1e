"""A LoRA layer whose matmuls add the adapter's term as they go. peft would store, scale and add it in turn."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshtune.components.device import onednn


def fuse(layer: Any) -> None:
    base = layer._modules.get("base_layer")
    if type(base) is not nn.Linear or list(getattr(layer, "lora_A", ())) != ["default"] or layer.lora_variant:
        return
    if not isinstance(layer.lora_dropout["default"], nn.Identity) or any(w.requires_grad for w in base.parameters()):
        return
    down, up = layer.lora_A["default"], layer.lora_B["default"]

    def forward(x: Tensor) -> Tensor:
        return _Lora.apply(x, base.weight, base.bias, down.weight, up.weight, layer.scaling["default"])

    layer.forward = forward


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        low_rank = nn.functional.linear(rows, down)
        ctx.save_for_backward(x, low_rank, weight, down, up)
        ctx.scale = scale
        output = _sum_of_products(rows, weight.T, low_rank, up.T, scale)
        # Not a view, which no model could then change in place.
        return (output if bias is None else output.add_(bias)).view(*x.shape[:-1], len(weight)).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, weight, down, up = ctx.saved_tensors
        grad = grad.reshape(-1, len(weight))
        low_rank_grad = (grad @ up).mul_(ctx.scale)
        down_grad, up_grad = low_rank_grad.T @ x.reshape(-1, x.shape[-1]), (grad.T @ low_rank).mul_(ctx.scale)
        x_grad = _sum_of_products(grad, weight, low_rank_grad, down, 1).view_as(x) if ctx.needs_input_grad[0] else None
        return x_grad, None, None, down_grad, up_grad, None


def _sum_of_products(left: Tensor, right: Tensor, thin_left: Tensor, thin_right: Tensor, scale: float) -> Tensor:
    if onednn.takes(left, right):
        return onednn.product(left, right).addmm_(thin_left, thin_right, alpha=scale)
    # The thin product goes first. It is bound by memory, and so should not be the one that reads the sum.
    total = left.new_empty(len(left), right.shape[1])
    return total.addmm_(thin_left, thin_right, beta=0, alpha=scale).addmm_(left, right)
