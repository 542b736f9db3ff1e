"""What the loop needs from a way of sharding."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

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
            name: nn.Parameter(shards.local(tensor)) for name, tensor in self.tensors.items() if tensor.requires_grad
        }
        """What the optimizer gets: this rank's part of each trained weight, as a plain tensor that shares its memory.

        So any optimizer and its fused kernel work on any layout, and its state is split exactly as the weights are.
        """
        self._counted = [name for name in self.trainable if shards.is_first_replica(self.tensors[name], mesh)]

    def wrap(self) -> nn.Module:
        allocate(self.model, self.mesh.device)
        return self.model

    def before_micro_batch(self, is_last: bool) -> None:
        """Called before each forward pass of a training step."""

    def after_backward(self) -> None:
        """Called after a step's last backward pass. Leaves the averaged gradients on `trainable`."""
        for name, shard in self.trainable.items():
            weight = self.tensors[name]
            shard.data = shards.local(weight)  # FSDP2 may move a shard when it first runs.
            # A weight that this batch did not reach has a zero gradient on some layouts, so it has one on all.
            shard.grad = torch.zeros_like(shard) if weight.grad is None else shards.local(weight.grad)
            weight.grad = None

    def after_evaluation(self) -> None:
        """Called after forward passes that no backward pass follows."""

    def after_update(self) -> None:
        """Called after the optimizer, or a load, has written to the master weights."""

    def load(self, whole_tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, whole in whole_tensors:
            shards.fill(self.tensors[name], whole)
        self.after_update()

    def whole(self, name: str, values: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """A weight, or `values` that are split as it is, such as its gradient. A collective; valid on rank 0."""
        weight = self.tensors[name]
        return shards.gather(weight, weight if values is None else values, self.mesh, dtype).view(self.shapes[name])

    def gradient_norm(self) -> Tensor:
        """The whole model's, with each element counted once, whatever meshes the weights are on."""
        square = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        if gradients := self._gradients(self._counted):
            square += _sum_of_squares(gradients)
        return self.mesh.sum(square).sqrt()

    def scale_gradients(self, factor: float) -> None:
        if gradients := self._gradients(self.trainable):
            torch._foreach_mul_(gradients, factor)

    def _gradients(self, names: Iterable[str]) -> list[Tensor]:
        gradients = (self.trainable[name].grad for name in names)
        return [gradient for gradient in gradients if gradient is not None and gradient.numel()]


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cuda:
        return torch.nn.utils.get_total_norm(tensors).double().square()
    # Row by row: the CPU kernel keeps one running fp32 sum, which loses digits over millions of elements.
    row_norms = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
    return torch.cat(row_norms).double().square().sum()
