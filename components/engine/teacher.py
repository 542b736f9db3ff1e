"""A frozen model on the student's mesh, and the objective that compares the two.

The teacher runs the student's own micro-batches, so each of its hidden states is on the rank that needs it. Its head
waits for the student's loss.
"""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.loss.divergence import Divergence, distillation_sum
from meshtune.components.loss.lazy_logits import LazyLogits
from meshtune.components.model.forward_context import on_device
from meshtune.components.parallel import shards
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.parallel.step import Step


class Teacher:
    def __init__(self, step: Step, mesh: Mesh) -> None:
        self._step, self._mesh = step, mesh
        self._hidden: deque[Tensor] = deque()
        self._head: LazyLogits | None = None
        self._is_aligned = False

    def prepare(self, micro_batches: Sequence[MicroBatch], divergence: Divergence) -> "Teacher":
        """The objective for one pass over these micro-batches, in their order."""
        self._divergence, self._sums = divergence, torch.zeros(2, dtype=torch.float64, device=self._mesh.device)
        self._step.evaluate(micro_batches, self._keep)
        return self

    def __call__(self, logits: Tensor | LazyLogits, micro_batch: MicroBatch) -> Tensor:
        assert self._head is not None
        if not self._is_aligned:
            self._head, self._is_aligned = _aligned(self._head, logits), True
        theirs = self._head._replace(hidden=self._hidden.popleft())
        targets, counts = on_device(micro_batch.labels[:, 1:].T, logits.device)
        loss, sums = distillation_sum(logits, theirs, targets, counts, self._divergence)
        self._sums += sums
        return loss

    def sums(self) -> dict[str, Tensor]:
        """Over the global batch, once all micro-batches have run."""
        return dict(zip(("cross_entropy", "divergence"), self._mesh.total(self._sums), strict=True))

    def _keep(self, logits: Tensor | LazyLogits, _micro_batch: MicroBatch) -> Tensor:
        assert isinstance(logits, LazyLogits)
        self._hidden.append(logits.hidden)
        if self._head is None:
            # FSDP frees what it has gathered when the pass ends.
            own = Tensor.clone if self._mesh.shard_size > 1 else Tensor.detach
            bias = None if logits.bias is None else own(logits.bias)
            self._head = logits._replace(weight=own(logits.weight), bias=bias)
        return torch.zeros((), device=logits.device)


def _aligned(teacher: LazyLogits, student: Tensor | LazyLogits) -> LazyLogits:
    """With the rows of the tokens that the student has on this rank. Padding moves where a vocabulary is cut."""
    if isinstance(student, Tensor):
        rows = slice(student.shape[1])
    else:
        head = student.own_head()
        rows = slice(head.first, head.first + len(head.weight))

    def own_rows(tensor: Tensor) -> Tensor:
        whole = shards.whole(tensor)
        return tensor[rows] if whole is tensor else whole[rows].clone()

    bias = None if teacher.bias is None else own_rows(teacher.bias)
    return teacher._replace(weight=own_rows(teacher.weight), bias=bias)
