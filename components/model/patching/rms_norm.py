"""RMSNorm as one kernel, or on the CPU in a third of the passes that autograd would make."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshtune.components.device.kernels import row_kernel
from meshtune.components.model.structure import takes_one_input


def fuse(module: Any, compiled: bool = False) -> None:
    if (constants := _constants(module)) is None:
        return
    forward, (eps, offset) = module.forward, constants

    def wrapped(hidden_states: Tensor) -> Tensor:
        weight = module.weight
        if hidden_states.dtype != weight.dtype or (weight.dtype != torch.float32 and not compiled):
            return forward(hidden_states)
        if hidden_states.is_cpu and not compiled and not offset:
            return _RmsNorm.apply(hidden_states, weight, eps)
        rows = hidden_states.reshape(-1, len(weight))
        return _rms_norm([rows], weight, eps, offset, compiled=compiled).view(hidden_states.shape)

    module.forward = wrapped


@row_kernel("RMSNorm")
def _rms_norm(hidden: Tensor, weight: Tensor, eps: float, offset: int) -> Tensor:
    precise = hidden.float()
    normed = precise * (precise.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normed * (weight.float() + offset)).to(hidden.dtype)


@torch.no_grad()
def _constants(module: nn.Module) -> tuple[float, int] | None:
    """Those with which the formula gives what the module does: Gemma adds 1 to its weight. Many RMSNorms have none."""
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
    offsets = (0, 1) if weight.ndim == 1 and answer.shape == given.shape else ()
    fitting = (offset for offset in offsets if torch.allclose(answer, _rms_norm.function(given, weight, eps, offset)))
    return next(((eps, offset) for offset in fitting), None)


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
