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
        low_rank = nn.functional.linear(x.reshape(-1, x.shape[-1]), down)
        ctx.save_for_backward(x, low_rank, weight, down, up)
        ctx.scale = scale
        output = nn.functional.linear(x, weight, bias)
        output.view(-1, len(weight)).addmm_(low_rank, up.T, alpha=scale)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, weight, down, up = ctx.saved_tensors
        grad = grad.reshape(-1, len(weight))
        low_rank_grad = (grad @ up).mul_(ctx.scale)
        down_grad, up_grad = low_rank_grad.T @ x.reshape(-1, x.shape[-1]), (grad.T @ low_rank).mul_(ctx.scale)
        x_grad = (grad @ weight).addmm_(low_rank_grad, down).view_as(x) if ctx.needs_input_grad[0] else None
        return x_grad, None, None, down_grad, up_grad, None
