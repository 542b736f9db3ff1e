"""Direct preference optimization (Rafailov et al., 2023). The samples are chosen, rejected, chosen, and so on."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from meshtune.components.config.method import DpoConfig
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch
from meshtune.components.methods import Method


class Dpo(Method):
    config: DpoConfig
    uses_reference = True

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        pairs, chosen_labels = len(samples) // 2, sum(sample.num_label_tokens for sample in samples[::2])
        # The engine divides by the pairs, but the cross-entropy is to be a mean over tokens.
        return Batch(samples, pairs, partial(self._loss, self.config.sft_weight * pairs / chosen_labels), group_size=2)

    def _loss(self, sft_weight: float, samples: Sequence[Sample], scores: list[Tensor]) -> dict[str, Tensor]:
        log_probs = _sums(scores)
        ratios = log_probs - _sums(self.reference(samples))
        lengths = torch.tensor([len(score) for score in scores]).view(-1, 2)
        chosen, rejected = (self.config.beta * ratios).unbind(1)
        by_pair = {
            "loss": self._preference(ratios, lengths) - sft_weight * log_probs[:, 0],
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/margins": chosen - rejected,
            "rewards/accuracies": chosen > rejected,
            "logps/chosen": log_probs[:, 0],
            "logps/rejected": log_probs[:, 1],
        }
        return {name: values.sum() for name, values in by_pair.items()}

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


def _sums(scores: list[Tensor]) -> Tensor:
    """[pairs, 2]: each reply's log-probability."""
    return torch.stack([score.sum() for score in scores]).view(-1, 2)
