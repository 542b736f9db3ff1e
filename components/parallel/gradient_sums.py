"""The fp32 gradients of weights that are not sharded. They stay allocated, and each micro-batch adds to them."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from meshtune.components.device.matmul import add_product
from meshtune.components.parallel import shards

_ALIGNMENT = 64  # Elements. Matmuls and the fused optimizer are slower on memory that is not aligned.


class GradientSum:
    def __init__(self, weight: Tensor, total: Tensor) -> None:
        """Takes over whatever autograd leaves on `weight`."""
        self.total = total
        self.is_empty, self.is_open = True, True
        weight.register_post_accumulate_grad_hook(self._take)

    def add_product(self, left: Tensor, right: Tensor, scale: float = 1) -> None:
        add_product(self.total, left, right, scale, overwrite=self._begin_term())

    def _take(self, weight: Tensor) -> None:
        if weight.grad is None:
            return
        term, weight.grad, is_first = shards.local(weight.grad), None, self._begin_term()
        if term.is_sparse:
            total, rows, values = self.total.zero_() if is_first else self.total, term._indices()[0], term._values()
            # On each device, the one that sums a repeated row in a fixed order.
            if total.is_cpu:
                total.index_add_(0, rows, values.float())
            else:
                total.index_put_((rows,), values.float(), accumulate=True)
        elif is_first:
            self.total.copy_(term)
        else:
            self.total.add_(term)

    def _begin_term(self) -> bool:
        """Whether it is the step's first."""
        assert self.is_open, "the model uses a block's weight before that block runs, so it cannot be averaged in time"
        is_first, self.is_empty = self.is_empty, False
        return is_first


class Bucket:
    """Gradients that lie end to end, so that one collective averages them over the replicas."""

    def __init__(self, working: dict[Tensor, Tensor], group: dist.ProcessGroup | None) -> None:
        """`working` gives, for each master weight, the one that the passes use."""
        parts = [shards.local(master) for master in working]
        sizes = [part.numel() + -part.numel() % _ALIGNMENT for part in parts]
        self._flat, self._group = parts[0].new_empty(sum(sizes)), group
        self.sums = {
            master: GradientSum(working[master], memory[: part.numel()].view(part.shape))
            for master, part, memory in zip(working, parts, self._flat.split(sizes), strict=True)
        }
        self._is_started = False
        self._collective: Any = None

    def start_averaging(self) -> None:
        if self._is_started:
            return
        self._is_started = True
        for gradient in self.sums.values():
            # A weight that this step did not reach has a zero gradient on some layouts, so it has one on all.
            if gradient.is_empty:
                gradient.total.zero_()
            gradient.is_open = False
        if self._group is not None:
            self._collective = dist.all_reduce(self._flat, group=self._group, async_op=True)

    def finish(self) -> None:
        """The totals are then the step's gradients, until the next step overwrites them."""
        if self._group is not None:
            self._collective.wait()
            self._flat.div_(self._group.size())
        self._is_started = False
        for gradient in self.sums.values():
            gradient.is_empty = gradient.is_open = True
