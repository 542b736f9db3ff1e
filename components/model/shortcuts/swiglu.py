"""The gated MLP's activation, in place where it can be."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshtune.components.model.structure import takes_one_input


def fuse(mlp: Any) -> None:
    def forward(hidden_states: Tensor) -> Tensor:
        return mlp.down_proj(_SwiGlu.apply(mlp.gate_proj(hidden_states), mlp.up_proj(hidden_states)))

    if _is_swiglu(mlp):
        mlp.forward = forward


def _is_swiglu(module: nn.Module) -> bool:
    """Tried without its projections, on values large enough for a clamp to show, which on a miniature it would not."""
    projections = dict.fromkeys(("gate_proj", "up_proj", "down_proj"), nn.Identity())
    if module._modules.keys() != {*projections, "act_fn"} or not takes_one_input(module):
        return False
    bare, given = copy.copy(module), torch.linspace(-200, 200, 4001).view(1, 1, -1)
    bare._modules = module._modules | projections
    try:
        return torch.equal(type(module).forward(bare, given), nn.functional.silu(given) * given)
    except (RuntimeError, AttributeError):  # It has weights of its own, or looks into the projections.
        return False


class _SwiGlu(torch.autograd.Function):
    """Keeps the two partial derivatives instead of the two inputs, which it overwrites while they are in the cache."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        by_gate = torch.ops.aten.silu_backward(up, gate) if any(ctx.needs_input_grad) else None
        by_up = nn.functional.silu(gate.detach(), inplace=True)
        ctx.save_for_backward(by_gate, by_up)
        return up.detach().mul_(by_up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        by_gate, by_up = ctx.saved_tensors
        return by_gate.mul_(grad), by_up.mul_(grad)
