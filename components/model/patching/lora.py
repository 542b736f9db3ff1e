"""A LoRA layer whose matmuls add the adapter's term as they go. peft would store, scale and add it in turn."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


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
        # The thin product goes first. It is bound by memory, and so should not be the one that reads the sum.
        output = x.new_empty(*x.shape[:-1], len(weight))
        output.view(-1, len(weight)).addmm_(low_rank, up.T, beta=0, alpha=scale).addmm_(rows, weight.T)
        return output if bias is None else output.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, weight, down, up = ctx.saved_tensors
        grad = grad.reshape(-1, len(weight))
        low_rank_grad = (grad @ up).mul_(ctx.scale)
        down_grad, up_grad = low_rank_grad.T @ x.reshape(-1, x.shape[-1]), (grad.T @ low_rank).mul_(ctx.scale)
        x_grad = (low_rank_grad @ down).addmm_(grad, weight).view_as(x) if ctx.needs_input_grad[0] else None
        return x_grad, None, None, down_grad, up_grad, None
