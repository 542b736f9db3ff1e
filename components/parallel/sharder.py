"""What the engine needs from a way of sharding."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshtune.components.model.build import allocate
from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.quantization.packing import Packing
from meshtune.components.model.structure import fused_experts, stored_tensors
from meshtune.components.parallel import shards
from meshtune.components.parallel.mesh import Mesh

Layers = Iterable[dict[str, Tensor]]
"""Whole weights by name, one layer in memory at a time."""


@dataclass(frozen=True)
class Inventory:
    """The whole model's tensors, of which a pipeline rank has only some."""

    shapes: dict[str, torch.Size]
    """Each tensor's shape in the stock model. A TP plan may view a fused weight with one more dimension."""
    packings: dict[str, Packing] = field(default_factory=dict)
    """Of those that are held as NF4 bytes."""
    elsewhere: dict[str, Tensor] = field(default_factory=dict)
    """Those that only other pipeline ranks hold, on the meta device."""
    holders: dict[str, tuple[int, ...]] = field(default_factory=dict)


class Sharder:
    """Takes a model on the meta device and gives it memory. Subclasses override `wrap` and the hooks below it."""

    def __init__(self, model: LanguageModel, mesh: Mesh, inventory: Inventory, dtype: torch.dtype) -> None:
        self.model, self.mesh, self.dtype = model, mesh, dtype
        self.shapes, self.packings, self._holders = inventory.shapes, inventory.packings, inventory.holders
        self.expert_layers = fused_experts(model.model) if mesh.ep_size > 1 else {}
        """Those that expert parallelism has cut. Their weights are on a mesh of their own."""
        self.module = self.wrap()
        """Call this, never the model inside it."""
        self.tensors = dict(stored_tensors(model.model))
        """This rank's master weights and persistent buffers, under their Hugging Face names."""
        self._held = inventory.elsewhere | self.tensors
        known = self._held | {name: torch.empty(self.shapes[name], device="meta") for name in self.packings}
        self.everything = {name: known[name] for name in self.shapes if name in known}
        """Those of all pipeline ranks, in the same order on each. One in NF4 is listed as floats."""
        self.trained_names = [name for name, tensor in self.everything.items() if tensor.requires_grad]
        self.trainable = {
            name: nn.Parameter(shards.local(tensor)) for name, tensor in self.tensors.items() if tensor.requires_grad
        }
        """What the optimizer gets: this rank's part of each trained weight, as a plain tensor that shares its memory.

        So any optimizer and its fused kernel work on any layout, and its state is split exactly as the weights are.
        """
        self._counted = [name for name in self.trainable if self.answers_for(name)]
        prefixes = tuple(f"{layer}." for layer in self.expert_layers)
        self.trained_experts = [name for name in self.trainable if name.startswith(prefixes)]

    def answers_for(self, name: str) -> bool:
        """True on exactly one of the ranks that hold any given element of the tensor."""
        return self.is_first_holder(name) and shards.is_first_replica(self.tensors[name], self.mesh)

    def is_first_holder(self, name: str) -> bool:
        """True on the ranks of exactly one pipeline stage."""
        return self.mesh.pp_rank == self._holders.get(name, (0,))[0]

    def wrap(self) -> nn.Module:
        allocate(self.model, self.mesh.device)
        return self.model

    def before_passes(self, scale: float | None) -> None:
        """Called before a step's first pass. Each backward pass starts from `scale` times its loss; None evaluates."""

    def before_micro_batch(self, is_last: bool) -> None:
        """Called before each backward pass of a training step; without a pipeline, before its forward pass too."""

    def after_backward(self) -> None:
        """Called after a step's last backward pass. Leaves the averaged gradients on `trainable`."""
        for name, shard in self.trainable.items():
            weight = self.tensors[name]
            shard.data = shards.local(weight)  # FSDP2 may move a shard when it first runs.
            # A weight that this batch did not reach has a zero gradient on some layouts, so it has one on all.
            shard.grad = torch.zeros_like(shard) if weight.grad is None else shards.local(weight.grad)
            weight.grad = None

    def rescale_expert_gradients(self) -> None:
        """They are averaged over the ranks that hold the same experts, and the loss is scaled for dp x cp ranks."""
        if self.mesh.tp_size != self.mesh.ep_size:
            self.scale_gradients(self.mesh.tp_size / self.mesh.ep_size, self.trained_experts)

    def after_evaluation(self) -> None:
        """Called after forward passes that no backward pass follows."""

    def after_update(self) -> None:
        """Called after the optimizer, or a load, has written to the master weights."""

    def load(self, whole_tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, whole in whole_tensors:
            if self.mesh.pp_rank in self._holders.get(name, (0,)):
                packing = self.packings.get(name)
                shards.fill(self.tensors[name], packing.pack(whole, self.mesh.device) if packing else whole)
        self.after_update()

    def whole(
        self, name: str, dtype: torch.dtype | None = None, gradient: bool = False, to_all: bool = False
    ) -> Tensor:
        """A copy of a weight, or of its gradient. A collective; valid on rank 0, or with `to_all` on every rank."""
        if packing := self.packings.get(name):
            found = packing.unpack(self._gather(name, None, False, to_all), dtype or torch.float32)
        else:
            found = self._gather(name, dtype, gradient, to_all)
        return found.view(self.shapes[name])

    def _gather(self, name: str, dtype: torch.dtype | None, gradient: bool, to_all: bool) -> Tensor:
        weight, values = self._held[name], None
        if self.is_first_holder(name):
            values = self.trainable[name].grad if gradient else weight
        return shards.gather(weight, values, self.mesh, dtype, to_all)

    def everywhere(self, name: str, dtype: torch.dtype | None) -> Tensor:
        """A whole weight on every rank, which is no copy where each has it already. NF4 stays packed. A collective."""
        weight, is_packed = self._held[name], name in self.packings
        if self.mesh.pp_size > 1 or isinstance(weight, DTensor):
            return self._gather(name, None, False, True) if is_packed else self.whole(name, dtype, to_all=True)
        return weight.detach().to(weight.dtype if is_packed else dtype or weight.dtype)

    def set_zero_gradients(self) -> None:
        """In the place of a step's passes."""
        for name, shard in self.trainable.items():
            shard.data = shards.local(self.tensors[name])
            shard.grad = torch.zeros_like(shard)

    def gradient_norm(self) -> Tensor:
        """The whole model's, with each element counted once, whatever meshes the weights are on."""
        square = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        if gradients := self._gradients(self._counted):
            square += _sum_of_squares(gradients)
        return self.mesh.sum(square).sqrt()

    def scale_gradients(self, factor: float, names: Iterable[str] | None = None) -> None:
        if gradients := self._gradients(self.trainable if names is None else names):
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
