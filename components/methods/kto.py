"""Kahneman-Tversky optimization (Ethayarajh et al., 2024): each reply is labelled good or bad by itself."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from meshtune.components.config.method import KtoConfig
from meshtune.components.data.corpus import Corpus
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch
from meshtune.components.methods import Method

logger = logging.getLogger(__name__)


class Kto(Method):
    config: KtoConfig
    uses_reference = True

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        baseline = 0.0
        if mismatched := self.also_scored(samples):
            baseline = max(0.0, float((_sums(self.policy(mismatched)) - _sums(self.reference(mismatched))).mean()))
        # The baseline has no gradient, so once it is known the loss is a sum over the rows.
        good_share = sum(sample.rating for sample in samples) / len(samples)
        return Batch(samples, len(samples), partial(self._loss, baseline, good_share), is_separable=True)

    def also_scored(self, samples: Sequence[Sample]) -> list[Sample]:
        """Each prompt, with the reply of the row before it."""
        return [self._joined(sample, samples[index - 1]) for index, sample in enumerate(samples) if len(samples) > 1]

    def _joined(self, first: Sample, second: Sample) -> Sample:
        prompt, reply = slice(first.prompt_length), slice(second.prompt_length, None)
        parts = (first.input_ids[prompt], second.input_ids[reply]), (first.labels[prompt], second.labels[reply])
        input_ids, labels = (np.concatenate(both)[: self.max_length] for both in parts)
        return Sample(input_ids, labels, first.origin, images=first.images)

    def _loss(self, baseline: float, good: float, samples: Sequence[Sample], scores: list[Tensor]) -> dict[str, Tensor]:
        config, log_probs, is_good = self.config, _sums(scores), torch.tensor([bool(s.rating) for s in samples])
        rewards = config.beta * (log_probs - _sums(self.reference(samples)))
        lead = rewards - config.beta * baseline
        losses = torch.where(
            is_good, config.desirable_weight * (-lead).sigmoid(), config.undesirable_weight * lead.sigmoid()
        )
        found = {"loss": losses.sum(), "kl": torch.full_like(losses, baseline).sum()}
        for side, rows, share in (("chosen", is_good, good), ("rejected", ~is_good, 1 - good)):
            if share:  # The engine divides by all rows, but these are to be means over one kind.
                found[f"rewards/{side}"] = rewards[rows].sum() / share
                found[f"logps/{side}"] = log_probs[rows].sum() / share
        if 0 < good < 1:
            found["rewards/margins"] = found["rewards/chosen"] - found["rewards/rejected"]
        return found

    @staticmethod
    def check_data(config: KtoConfig, corpus: Corpus) -> None:
        good = round(sum(part.quota * part.store.ratings[part.samples].mean() for part in corpus.train))
        bad = sum(part.quota for part in corpus.train) - good
        counts = f"An epoch has {good:,} desirable and {bad:,} undesirable rows."
        if not (good and bad):
            logger.warning("%s KTO learns from the contrast between the two. Check dataset.label.", counts)
        elif not 0.5 <= (ratio := config.desirable_weight * good / (config.undesirable_weight * bad)) <= 2:
            key, factor = ("desirable_weight", 1 / ratio) if ratio < 1 else ("undesirable_weight", ratio)
            advice = f"Set method.{key} to about {getattr(config, key) * factor:.3g}."
            logger.warning("%s With their weights, they are out of balance. %s", counts, advice)


def _sums(scores: list[Tensor]) -> Tensor:
    return torch.stack([score.sum() for score in scores])
