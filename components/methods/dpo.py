"""Direct preference optimization (Rafailov et al., 2023)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from meshtune.components.config.method import DpoConfig
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch
from meshtune.components.methods import Method
from meshtune.components.methods.pairs import batch_of_pairs, by_pair, summed


class Dpo(Method):
    config: DpoConfig
    uses_reference = True

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        pairs, chosen_labels = len(samples) // 2, sum(sample.num_label_tokens for sample in samples[::2])
        # The engine divides by the pairs, but the cross-entropy is to be a mean over tokens.
        return batch_of_pairs(samples, partial(self._loss, self.config.sft_weight * pairs / chosen_labels))

    def _loss(self, sft_weight: float, samples: Sequence[Sample], scores: list[Tensor]) -> dict[str, Tensor]:
        log_probs = by_pair(score.sum() for score in scores)
        ratios = log_probs - by_pair(score.sum() for score in self.reference(samples))
        lengths = torch.tensor([len(score) for score in scores]).view(-1, 2)
        losses = self._preference(ratios, lengths) - sft_weight * log_probs[:, 0]
        return summed(losses, self.config.beta * ratios, log_probs)

    def _preference(self, ratios: Tensor, lengths: Tensor) -> Tensor:
        beta, smoothing = self.config.beta, self.config.label_smoothing
        if self.config.loss == "ipo":
            chosen, rejected = (ratios / lengths).unbind(1)
            return (chosen - rejected - 1 / (2 * beta)).square()
        margin = beta * (ratios[:, 0] - ratios[:, 1])
        if self.config.loss == "hinge":
            return (1 - margin).relu()
        as_given, if_swapped = -(1 - smoothing) * logsigmoid(margin), -smoothing * logsigmoid(-margin)
        if self.config.loss == "robust":
            return (as_given - if_swapped) / (1 - 2 * smoothing)
        return as_given + if_swapped
