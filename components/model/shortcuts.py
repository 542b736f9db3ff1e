"""Cheaper ways to the same result inside a stock model. The start-up probe checks them with everything else."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshtune.components.model.layout import current_layout
from meshtune.components.model.structure import blocks

_MLP_NAMES = ("mlp", "feed_forward", "ffn")


def take_shortcuts(model: nn.Module, device: torch.device) -> None:
    mlp = last_mlp(model)
    for module in model.modules():
        if _is_plain_lora(module):
            module.forward = partial(_lora_in_one_sum, module)
        elif device.type == "cpu" and _is_swiglu(module):
            module.forward = partial(_swiglu_mlp, module)
        elif device.type == "cpu" and (eps := _rms_norm_eps(module)) is not None:
            module.forward = _fused_norm(module, eps)
    if mlp is not None:
        mlp.forward = _on_predicting_tokens(mlp.forward)


def last_mlp(model: nn.Module) -> nn.Module | None:
    """The last block's dense MLP. No later attention reads its output, so only the head needs it."""
    for block in list(blocks(model).values())[-1:]:
        for name, module in block.named_children():
            # A router has to see every token, for the balance loss.
            has_experts = any("expert" in key or weight.ndim > 2 for key, weight in module.named_parameters())
            if name in _MLP_NAMES and not has_experts and _takes_one_input(module):
                return module
    return None


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _on_predicting_tokens(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def wrapped(hidden_states: Tensor) -> Tensor:
        tokens = current_layout().predicting
        if tokens is None:
            return forward(hidden_states)
        output = forward(hidden_states.index_select(-2, tokens))
        return output.new_zeros(*hidden_states.shape[:-1], output.shape[-1]).index_copy(-2, tokens, output)

    return wrapped


def _is_plain_lora(module: Any) -> bool:
    if type(module._modules.get("base_layer")) is not nn.Linear or list(getattr(module, "lora_A", ())) != ["default"]:
        return False
    return not module.lora_variant and isinstance(module.lora_dropout["default"], nn.Identity)


def _lora_in_one_sum(layer: Any, x: Tensor) -> Tensor:
    """The matmul adds the adapter's product to the layer's output. peft would store, scale and add it in turn."""
    rows = x.reshape(-1, x.shape[-1])
    low_rank = layer.lora_A["default"](rows) * layer.scaling["default"]
    output = layer.base_layer(rows).addmm_(low_rank, layer.lora_B["default"].weight.T)
    return output.view(*x.shape[:-1], output.shape[-1])


def _is_swiglu(module: nn.Module) -> bool:
    """Tried without its projections, on values large enough for a clamp to show, which on a miniature it would not."""
    projections = dict.fromkeys(("gate_proj", "up_proj", "down_proj"), nn.Identity())
    if module._modules.keys() != {*projections, "act_fn"} or not _takes_one_input(module):
        return False
    bare, given = copy.copy(module), torch.linspace(-200, 200, 4001).view(1, 1, -1)
    bare._modules = module._modules | projections
    try:
        return torch.equal(type(module).forward(bare, given), nn.functional.silu(given) * given)
    except (RuntimeError, AttributeError):  # It has weights of its own, or looks into the projections.
        return False


def _swiglu_mlp(mlp: Any, hidden_states: Tensor) -> Tensor:
    return mlp.down_proj(_SwiGlu.apply(mlp.gate_proj(hidden_states), mlp.up_proj(hidden_states)))


class _SwiGlu(torch.autograd.Function):
    """Works in place where it can, and does not keep the activation, which is cheap to make again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad = grad * up
        torch.ops.aten.silu_backward(gate_grad, gate, grad_input=gate_grad)
        return gate_grad, nn.functional.silu(gate).mul_(grad)


@torch.no_grad()
def _rms_norm_eps(module: nn.Module) -> float | None:
    """The epsilon, if the module computes `weight * x / sqrt(mean(x^2) + eps)`. Many that are called so do not."""
    eps: Any = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()} if isinstance(eps, float) else {}
    if not type(module).__name__.endswith("RMSNorm") or list(shapes) != ["weight"] or not _takes_one_input(module):
        return None
    weight = torch.linspace(0.5, 2, shapes["weight"].numel()).view(shapes["weight"])
    # Large enough in one row for epsilon to vanish, and small enough in the other for it to count.
    given = torch.stack([weight.flip(-1), weight * eps**0.5])[None]
    try:
        answer = torch.func.functional_call(module, {"weight": weight}, given)
    except (RuntimeError, ValueError, IndexError):  # It wants another shape.
        return None
    expected = weight * given * (given.square().mean(-1, keepdim=True) + eps).rsqrt()
    return eps if weight.ndim == 1 and answer.shape == given.shape and torch.allclose(answer, expected) else None


def _fused_norm(module: nn.Module, eps: float) -> Callable[[Tensor], Tensor]:
    forward = module.forward

    def wrapped(hidden_states: Tensor) -> Tensor:
        if not hidden_states.dtype == module.weight.dtype == torch.float32:
            return forward(hidden_states)
        return _RmsNorm.apply(hidden_states, module.weight, eps)

    return wrapped


class _RmsNorm(torch.autograd.Function):
    """Half the passes over memory that autograd would make, and it keeps one tensor fewer."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        norms = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        scale = norms.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        hidden_grad = grad * scale
        products = (hidden_grad * hidden).reshape(-1, len(weight))
        along_hidden = (products @ weight).view_as(scale).mul_(scale.square()).div_(len(weight))
        hidden_grad.mul_(weight).addcmul_(hidden, along_hidden, value=-1)
        return hidden_grad, products.sum(0) if ctx.needs_input_grad[1] else None, None
