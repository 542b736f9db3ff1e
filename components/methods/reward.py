"""A reward model (Bradley and Terry, 1952): the chosen sample should get the higher score from a scalar head."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch
from meshtune.components.methods import Method
from meshtune.components.methods.pairs import batch_of_pairs, by_pair, summed


class Reward(Method):
    def __call__(self, samples: Sequence[Sample]) -> Batch:
        return batch_of_pairs([sample.scored_at_the_end() for sample in samples], self._loss)

    def _loss(self, samples: Sequence[Sample], scores: list[Tensor]) -> dict[str, Tensor]:
        rewards, margins = by_pair(scores), torch.tensor([s.rating for s in samples[::2]], dtype=torch.float64)
        return summed(-logsigmoid(rewards[:, 0] - rewards[:, 1] - margins), rewards)
