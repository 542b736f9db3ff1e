"""Supervised fine-tuning: the mean cross-entropy of the global batch's label tokens."""

from collections.abc import Sequence

from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch
from meshtune.components.methods import Method


class Sft(Method):
    uses_scores = False

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        return Batch(samples, denominator=sum(sample.num_label_tokens for sample in samples))
