"""Odds ratio preference optimization (Hong et al., 2024): fine-tuning on the chosen replies, with a penalty."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from meshtune.components.config.method import OrpoConfig
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch
from meshtune.components.methods import Method
from meshtune.components.methods.pairs import batch_of_pairs, by_pair, summed

# A reply that the model is sure of has a log-probability that rounds to 0, and its odds would be infinite.
_MOST_LIKELY = -1e-8


class Orpo(Method):
    config: OrpoConfig

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        return batch_of_pairs(samples, self._loss)

    def _loss(self, samples: Sequence[Sample], scores: list[Tensor]) -> dict[str, Tensor]:
        log_probs = by_pair(score.mean() for score in scores)
        log_odds = log_probs - torch.log(-torch.expm1(log_probs.clamp(max=_MOST_LIKELY)))
        lead, nll = log_odds[:, 0] - log_odds[:, 1], -log_probs[:, 0]
        others = {"nll_loss": nll, "log_odds_ratio": logsigmoid(lead), "log_odds_chosen": lead}
        return summed(nll - self.config.beta * logsigmoid(lead), self.config.beta * log_probs, log_probs, **others)
