"""Simple preference optimization (Meng et al., 2024): a reply's reward is its mean log-probability."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import logsigmoid

from meshtune.components.config.method import SimpoConfig
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch
from meshtune.components.methods import Method
from meshtune.components.methods.pairs import batch_of_pairs, by_pair, summed


class Simpo(Method):
    config: SimpoConfig

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        return batch_of_pairs(samples, self._loss)

    def _loss(self, samples: Sequence[Sample], scores: list[Tensor]) -> dict[str, Tensor]:
        log_probs = by_pair(score.mean() for score in scores)
        rewards = self.config.beta * log_probs
        return summed(-logsigmoid(rewards[:, 0] - rewards[:, 1] - self.config.gamma), rewards, log_probs)
