"""The sharder of a lone process. No hook waits for its gradients, so they can be summed where they are kept."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from meshtune.components.parallel.sharder import Sharder


class LoneSharder(Sharder):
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
        return module


def _accumulate_in_place(layer: nn.Linear) -> None:
    """Autograd would allocate each micro-batch's gradient, and add it in a pass of its own."""
    storage = torch.empty_like(layer.weight)

    def wrapped(input: Tensor) -> Tensor:
        output = _Linear.apply(input, layer.weight, storage)
        return output if layer.bias is None else output + layer.bias

    layer.forward = wrapped  # type: ignore[method-assign]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, storage: Tensor) -> Tensor:
        ctx.save_for_backward(input)
        ctx.weight, ctx.storage = weight, storage
        return nn.functional.linear(input, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (input,), weight = ctx.saved_tensors, ctx.weight
        factors = grad.reshape(-1, weight.shape[0]).T, input.reshape(-1, weight.shape[1])
        if weight.grad is None:
            weight.grad = torch.mm(*factors, out=ctx.storage)
        else:
            weight.grad.addmm_(*factors)
        return grad @ weight if ctx.needs_input_grad[0] else None, None, None
