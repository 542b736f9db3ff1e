"""RMSNorm in a third of the passes over memory that autograd would make, keeping one tensor fewer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshtune.components.model.structure import takes_one_input


def fuse(module: nn.Module) -> None:
    forward, eps = module.forward, _epsilon(module)

    def wrapped(hidden_states: Tensor) -> Tensor:
        if not hidden_states.dtype == module.weight.dtype == torch.float32:
            return forward(hidden_states)
        return _RmsNorm.apply(hidden_states, module.weight, eps)

    if eps is not None:
        module.forward = wrapped


@torch.no_grad()
def _epsilon(module: nn.Module) -> float | None:
    """None, unless the module computes `weight * x / sqrt(mean(x^2) + eps)`. Many that are called RMSNorm do not."""
    eps: Any = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()} if isinstance(eps, float) else {}
    if not type(module).__name__.endswith("RMSNorm") or list(shapes) != ["weight"] or not takes_one_input(module):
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


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        norms = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        scale = norms.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """LayerNorm has a fused kernel. Given a mean of zero, it differs only in centring each row of its result."""
        hidden, weight, scale = ctx.saved_tensors
        grad, scale, wanted = grad.contiguous(), scale.contiguous(), (True, ctx.needs_input_grad[1], False)
        hidden_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, hidden, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        centre = (grad @ weight).unsqueeze_(-1).mul_(scale)
        return hidden_grad.add_(centre, alpha=1 / len(weight)), weight_grad, None
