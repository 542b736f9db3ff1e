"""Distillation (Hinton et al., 2015): at each label, the student learns the teacher's whole distribution."""

import logging
from collections.abc import Sequence

from meshtune.components.config.method import DistillConfig
from meshtune.components.data.corpus import Corpus
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch
from meshtune.components.loss.divergence import Divergence
from meshtune.components.methods import Method

logger = logging.getLogger(__name__)


class Distill(Method):
    config: DistillConfig
    uses_scores = False

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        config = self.config
        divergence = Divergence(config.divergence, config.beta, config.temperature, config.kd_ratio)
        return Batch(samples, sum(sample.num_label_tokens for sample in samples), divergence=divergence)

    @staticmethod
    def check_data(config: DistillConfig, corpus: Corpus) -> None:
        if config.on_policy and config.kd_ratio < 1:
            logger.warning("With on_policy, the cross-entropy is that of the student's own replies. Use kd_ratio: 1.")
