"""The sharder of a lone process. No hook waits for its gradients, so they can be summed where they are kept.

Autograd would allocate each micro-batch's gradient, and add it in a pass of its own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshtune.components.loss.cross_entropy import cross_entropy_sum
from meshtune.components.parallel.sharder import Sharder


class LoneSharder(Sharder):
    _head: "_GradientSum | None" = None

    def wrap(self) -> nn.Module:
        module = super().wrap()
        if not self.model.path.shortcuts:
            return module
        head = self.model.model.get_output_embeddings()
        for name, layer in module.named_modules():
            if type(layer) is nn.Linear and layer.weight.requires_grad and layer is not head and "lora_" not in name:
                _accumulate_in_place(layer)
            # Beside a tied head's dense gradient, the few rows that the embedding adds need no second one.
            if isinstance(layer, nn.Embedding) and layer.weight is getattr(head, "weight", None):
                layer.sparse = self.mesh.device.type == "cpu"
        # Another objective may scale the cross-entropy, which only autograd would know.
        if self.model.path.fused_head and head.weight.requires_grad and self.model.objective is cross_entropy_sum:
            self._head = _GradientSum(head.weight)
        return module

    def before_step(self, scale: float) -> None:
        if self._head is not None:
            self.model.objective = partial(cross_entropy_sum, to_head_gradient=partial(self._head.add, scale=scale))

    def after_backward(self) -> None:
        if self._head is not None:
            self.model.objective = cross_entropy_sum
        super().after_backward()


class _GradientSum:
    def __init__(self, weight: Tensor) -> None:
        self._weight, self._storage = weight, torch.empty_like(weight)

    def add(self, left: Tensor, right: Tensor, scale: float = 1) -> None:
        if self._weight.grad is None:
            self._weight.grad = self._storage.addmm_(left, right, beta=0, alpha=scale)
        else:
            self._weight.grad.addmm_(left, right, alpha=scale)


def _accumulate_in_place(layer: nn.Linear) -> None:
    gradient = _GradientSum(layer.weight)

    def wrapped(input: Tensor) -> Tensor:
        output = _Linear.apply(input, layer.weight, gradient)
        return output if layer.bias is None else output + layer.bias

    layer.forward = wrapped  # type: ignore[method-assign]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, gradient: _GradientSum) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.gradient = gradient
        return nn.functional.linear(input, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        input, weight = ctx.saved_tensors
        ctx.gradient.add(grad.reshape(-1, weight.shape[0]).T, input.reshape(-1, weight.shape[1]))
        return grad @ weight if ctx.needs_input_grad[0] else None, None, None
