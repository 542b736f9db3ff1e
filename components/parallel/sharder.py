"""What the loop needs from a way of sharding, and the lone process's answer: shard nothing."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshtune.components.model.build import allocate
from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.structure import stored_tensors
from meshtune.components.parallel import shards
from meshtune.components.parallel.mesh import Mesh


class Sharder:
    """Takes a model on the meta device and gives it memory. Subclasses override `wrap` and the hooks below it."""

    def __init__(self, model: LanguageModel, mesh: Mesh, shapes: dict[str, torch.Size]) -> None:
        self.model = model
        self.mesh = mesh
        self.shapes = shapes
        """Each tensor's shape in the stock model. A TP plan may view a fused weight with one more dimension."""
        self.module = self.wrap()
        """Call this, never the model inside it."""
        self.tensors = dict(stored_tensors(model.model))
        """Master weights and persistent buffers, under their Hugging Face names."""
        self.trainable = {
            name: tensor
            for name, tensor in self.tensors.items()
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad
        }
        self._counted = [tensor for tensor in self.trainable.values() if shards.is_first_replica(tensor, mesh)]

    def wrap(self) -> nn.Module:
        allocate(self.model, self.mesh.device)
        return self.model

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return optimizer

    def before_micro_batch(self, is_last: bool) -> None:
        """Called before each forward pass of a training step."""

    def after_backward(self) -> None:
        """Called after a step's last backward pass. Leaves the averaged gradients on `trainable`."""
        # A weight that this batch did not reach has a zero gradient on other layouts, so it has one here too.
        for parameter in self.trainable.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def after_evaluation(self) -> None:
        """Called after forward passes that no backward pass follows."""

    def after_load(self) -> None:
        """Called after `tensors` were written to from outside."""

    def load(self, whole_tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, whole in whole_tensors:
            shards.fill(self.tensors[name], whole)
        self.after_load()

    def whole(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A collective, whose result is valid on rank 0."""
        return shards.gather(self.tensors[name], self.tensors[name], self.mesh, dtype).view(self.shapes[name])

    def whole_gradient(self, name: str) -> Tensor:
        """A collective, whose result is valid on rank 0."""
        return shards.gather(self.tensors[name], self.tensors[name].grad, self.mesh).view(self.shapes[name])

    def gradient_norm(self) -> Tensor:
        """The whole model's, with each element counted once, whatever meshes the parameters are on."""
        square = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        if gradients := _local_gradients(self._counted):
            square += _sum_of_squares(gradients)
        return self.mesh.sum(square).sqrt()

    def scale_gradients(self, factor: float) -> None:
        if gradients := _local_gradients(self.trainable.values()):
            torch._foreach_mul_(gradients, factor)


def _local_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    gradients = (shards.local(parameter.grad) for parameter in parameters if parameter.grad is not None)
    return [gradient for gradient in gradients if gradient.numel()]


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cuda:
        return torch.nn.utils.get_total_norm(tensors).double().square()
    # Row by row: the CPU kernel keeps one running fp32 sum, which loses digits over millions of elements.
    row_norms = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
    return torch.cat(row_norms).double().square().sum()
