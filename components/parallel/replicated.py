"""The sharder of ranks that each hold their weights whole: one device, DDP, and TP or PP with nothing to shard over.

FSDP2 with shards of one would cast and copy every weight, and copy every gradient, for each micro-batch. Here the
weights are cast once per step, gradients are summed where they are kept, and replicas average them once per step.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.lora import is_adapter_weight
from meshtune.components.model.patching.head import DeferredHead
from meshtune.components.model.patching.linear import is_plain, sum_in_the_matmul
from meshtune.components.model.structure import blocks, tied_names
from meshtune.components.parallel import shards
from meshtune.components.parallel.gradient_sums import Bucket
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.parallel.sharder import Inventory, Sharder


class ReplicatedSharder(Sharder):
    def __init__(self, model: LanguageModel, mesh: Mesh, inventory: Inventory, dtype: torch.dtype) -> None:
        super().__init__(model, mesh, inventory, dtype)
        masters = [self.tensors[name] for name in self.trainable]
        self._working = {
            master: master if master.dtype == dtype else nn.Parameter(torch.empty_like(master, dtype=dtype))
            for master in masters
        }
        """What the passes compute with. Between steps, the model holds the master weights."""
        self._slots = [
            (module._parameters, name, weight)
            for module in model.modules()
            for name, weight in module._parameters.items()
            if weight is not None and self._working.get(weight, weight) is not weight
        ]
        self._make_buckets(masters)
        self._is_last = False
        self._head: DeferredHead | None = None
        if model.path.shortcuts:
            self._bypass_autograd()

    def before_passes(self, scale: float | None) -> None:
        for parameters, name, master in self._slots:
            parameters[name] = self._working[master]  # type: ignore[assignment]
        if scale is not None and self._head is not None:
            self._head.add_weight_gradient = partial(self._head_sum.add_product, scale=scale)

    def before_micro_batch(self, is_last: bool) -> None:
        self._is_last = is_last

    def after_backward(self) -> None:
        for bucket in self._buckets:
            bucket.start_averaging()
        for bucket in self._buckets:
            bucket.finish()
        for name, shard in self.trainable.items():
            shard.grad = self._sums[self.tensors[name]].total
        self.after_evaluation()

    def after_evaluation(self) -> None:
        for parameters, name, master in self._slots:
            parameters[name] = master
        if self._head is not None:
            self._head.add_weight_gradient = None

    def after_update(self) -> None:
        if masters := [master for master, working in self._working.items() if working is not master]:
            copies = [shards.local(self._working[master]) for master in masters]
            torch._foreach_copy_(copies, [shards.local(master) for master in masters])

    def _make_buckets(self, masters: Sequence[Tensor]) -> None:
        """One per block, which is averaged while the last backward pass goes on below it, and one for the rest.

        A block's experts have other replicas than its other weights, and so a bucket of their own.
        """
        stock, mesh = self.model.model, self.mesh
        group = mesh.devices.get_group("replicate") if mesh.devices and mesh.gradient_group_size > 1 else None
        groups: dict[Tensor, dist.ProcessGroup | None] = dict.fromkeys(masters, group)
        for name in self.trained_experts:
            has_replicas = mesh.expert_replicate_size > 1
            groups[self.tensors[name]] = mesh.expert_sharding.get_group("replicate") if has_replicas else None
        shared = {stock.get_parameter(name) for name in tied_names(stock)}
        block_of: dict[Tensor, nn.Module] = {
            weight: block for block in blocks(stock).values() for weight in block.parameters() if weight not in shared
        }
        members: dict[tuple[nn.Module | None, dist.ProcessGroup | None], dict[Tensor, Tensor]] = {}
        for master in masters:
            members.setdefault((block_of.get(master), groups[master]), {})[master] = self._working[master]
        self._buckets = [Bucket(weights, group) for (_, group), weights in members.items()]
        self._sums = {master: total for bucket in self._buckets for master, total in bucket.sums.items()}
        entered: set[Bucket] = set()
        self.model.register_forward_pre_hook(lambda *_: entered.clear())
        for (block, group), bucket in zip(members, self._buckets, strict=True):
            if block is not None and group is not None:
                block.register_forward_pre_hook(partial(self._on_entering, bucket, entered), with_kwargs=True)

    def _on_entering(self, bucket: Bucket, entered: set[Bucket], _block: nn.Module, args: Any, kwargs: Any) -> None:
        """Autograd runs later nodes first, so all that follows the block's first input is done when that is reached.

        This does not depend on which weights the tokens reached, so all ranks start their collectives in one order.
        """
        hidden = args[0] if args else kwargs.get("hidden_states")
        if bucket not in entered and isinstance(hidden, Tensor) and hidden.grad_fn is not None:
            hidden.register_hook(lambda _: bucket.start_averaging() if self._is_last else None)
        entered.add(bucket)

    def _bypass_autograd(self) -> None:
        """It would allocate each micro-batch's gradient of a matrix, which then takes a pass to add."""
        model, head = self.model, self.model.model.get_output_embeddings()
        if model.deferred_head and head.weight in self._sums:
            self._head, self._head_sum = model.deferred_head, self._sums[head.weight]
        # Under tensor parallelism, a layer computes on views of its weights, with collectives of their own.
        for name, layer in model.named_modules() if self.mesh.tp_size == 1 else ():
            if is_plain(layer) and layer.weight in self._sums and layer is not head and not is_adapter_weight(name):
                sum_in_the_matmul(layer, self._sums[layer.get_parameter("weight")].add_product)
            # Only the rows that were looked up. Leaving the padding token's out would make the host wait for a GPU.
            if isinstance(layer, nn.Embedding) and layer.weight in self._sums and not layer.scale_grad_by_freq:
                layer.sparse = layer.padding_idx is None or self.mesh.device.type == "cpu"
