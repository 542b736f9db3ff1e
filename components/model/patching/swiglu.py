"""The gated MLP's activation as one kernel, or on the CPU in place."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshtune.components.device.kernels import row_kernel
from meshtune.components.model.structure import takes_one_input


def fuse(mlp: Any, compiled: bool = False) -> None:
    if (activation := _activation(mlp)) is None:
        return

    def forward(hidden_states: Tensor) -> Tensor:
        gate, up = mlp.gate_proj(hidden_states), mlp.up_proj(hidden_states)
        if gate.is_cpu and not compiled and activation == "silu":
            return mlp.down_proj(_SwiGlu.apply(gate, up))
        rows = gate.flatten(0, -2), up.flatten(0, -2)
        return mlp.down_proj(_gated(rows, activation, compiled=compiled).view(gate.shape))

    mlp.forward = forward


@row_kernel("gated activation")
def _gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return (nn.functional.silu(gate) if activation == "silu" else nn.functional.gelu(gate, approximate="tanh")) * up


def _activation(module: nn.Module) -> str | None:
    """Tried without its projections, on values large enough for a clamp to show, which on a miniature it would not."""
    projections = dict.fromkeys(("gate_proj", "up_proj", "down_proj"), nn.Identity())
    if module._modules.keys() != {*projections, "act_fn"} or not takes_one_input(module):
        return None
    bare, given = copy.copy(module), torch.linspace(-200, 200, 4001).view(1, 1, -1)
    bare._modules = module._modules | projections
    try:
        answer = type(module).forward(bare, given)
        return next(
            (name for name in ("silu", "gelu") if torch.equal(answer, _gated.function(given, given, name))), None
        )
    except (RuntimeError, AttributeError):  # It has weights of its own, or looks into the projections.
        return None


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
