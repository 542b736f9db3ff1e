"""Any loss of the labels' log-probabilities s, as a cross-entropy whose weight on each label is the slope -dL/ds.

The two have the same gradient, and a weighted cross-entropy is a sum, which every layout splits exactly. The slopes
need the scores first. A group that lies whole in a micro-batch gets them between that micro-batch's forward and
backward pass. For the other groups they are computed ahead, in a forward pass of its own.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch, Scorer
from meshtune.components.loss.cross_entropy import cross_entropy_sum, likeliest_tokens, log_probs
from meshtune.components.loss.lazy_logits import LazyLogits, at_temperature
from meshtune.components.model.forward_context import on_device
from meshtune.components.model.language_model import Objective
from meshtune.components.parallel.mesh import Mesh


class Scores:
    """An objective that notes the log-probability of each label of a global batch, on the rank that predicts it."""

    def __init__(self, samples: Sequence[Sample], mesh: Mesh, temperature: float) -> None:
        self.counts, self._mesh = [sample.num_label_tokens for sample in samples], mesh
        self._temperature = temperature
        self.own = torch.zeros(sum(self.counts), dtype=torch.float64, device=mesh.device)

    def __call__(self, logits: Tensor | LazyLogits, micro_batch: MicroBatch) -> Tensor:
        arrays = micro_batch.labels[:, 1], micro_batch.label_rows, micro_batch.requests[:, 2]
        targets, rows, numbers = (on_device(array, logits.device) for array in arrays)
        self.own[numbers] = log_probs(at_temperature(logits, self._temperature), targets)[rows].double()
        return torch.zeros((), device=logits.device)

    def gathered(self) -> list[Tensor]:
        """Each sample's, on every rank."""
        return list(self._mesh.total(self.own).cpu().split(self.counts))


class CountingHits:
    """Another objective, which also counts the labels that are the model's likeliest token."""

    def __init__(self, objective: Objective, mesh: Mesh) -> None:
        self._objective, self._mesh = objective, mesh
        self._hits = torch.zeros((), dtype=torch.float64, device=mesh.device)

    def __call__(self, logits: Tensor | LazyLogits, micro_batch: MicroBatch) -> Tensor:
        targets, counts = on_device(micro_batch.labels[:, 1:].T, logits.device)
        self._hits += (counts * (likeliest_tokens(logits) == targets)).sum()
        return self._objective(logits, micro_batch)

    def sums(self) -> dict[str, Tensor]:
        return {"token_accuracy": self._mesh.total(self._hits)}


class SlopeWeighted:
    """The objective whose gradient is that of `batch.loss`."""

    def __init__(self, batch: Batch, everyones: Sequence[MicroBatch], mesh: Mesh, score: Scorer) -> None:
        self._batch, self._scores = batch, Scores(batch.samples, mesh, batch.temperature)
        self._cp_group = mesh.cp_group if mesh.cp_size > 1 else None
        counts = self._scores.counts
        self._starts = np.cumsum([0, *counts])
        self._group_of = np.repeat(np.arange(len(counts)) // batch.group_size, counts)
        self._slopes = np.zeros(len(self._group_of), np.float32)

        spread = np.bincount(np.concatenate(list(map(self._groups_in, everyones))), minlength=len(counts))
        is_whole = spread[: len(counts) // batch.group_size] == 1
        self._is_whole = is_whole & batch.is_separable & batch.needs_scores
        ahead = self._samples_of(np.flatnonzero(~self._is_whole))
        if ahead and batch.needs_scores:
            self._ahead = dict(zip(ahead, score([batch.samples[index] for index in ahead]), strict=True))
        else:
            self._ahead = {index: torch.zeros(counts[index], dtype=torch.float64) for index in ahead}
        self._set_slopes(self._ahead)

    def __call__(self, logits: Tensor | LazyLogits, micro_batch: MicroBatch) -> Tensor:
        if self._is_whole.any():
            self._scores(logits, micro_batch)
            known = self._scores.own.clone()
            if self._cp_group is not None:
                dist.all_reduce(known, group=self._cp_group)
            groups, scores = self._groups_in(micro_batch), known.cpu().split(self._scores.counts)
            self._set_slopes({index: scores[index] for index in self._samples_of(groups[self._is_whole[groups]])})
        weights = np.bincount(micro_batch.label_rows, self._slopes[micro_batch.requests[:, 2]]).astype(np.float32)
        targets = on_device(micro_batch.labels[:, 1], logits.device)
        logits = at_temperature(logits, self._batch.temperature)
        return cross_entropy_sum(logits, targets, on_device(weights, logits.device))

    def means(self) -> dict[str, float]:
        """The batch's loss and metrics, once all micro-batches have run."""
        return self._batch.means([self._ahead.get(index, own) for index, own in enumerate(self._scores.gathered())])

    def _groups_in(self, micro_batch: MicroBatch) -> NDArray[np.int64]:
        return np.unique(self._group_of[micro_batch.requests[:, 2]])

    def _samples_of(self, groups: NDArray[np.int64]) -> list[int]:
        size = self._batch.group_size
        return [group * size + member for group in groups.tolist() for member in range(size)]

    def _set_slopes(self, scores: dict[int, Tensor]) -> None:
        if not scores:
            return
        assert self._batch.loss is not None
        leaves = [score.clone().requires_grad_() for score in scores.values()]
        loss = self._batch.loss([self._batch.samples[index] for index in scores], leaves)["loss"]
        # A loss may be a constant for some batches, such as one in which no sample passes a filter.
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.requires_grad else ()
        for index, gradient in zip(scores, gradients, strict=False):
            self._slopes[self._starts[index] : self._starts[index + 1]] = -gradient.numpy()
