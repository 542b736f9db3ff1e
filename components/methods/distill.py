"""Distillation (Hinton et al., 2015): at each label, the student learns the teacher's whole distribution."""

from collections.abc import Sequence

from meshtune.components.config.method import DistillConfig
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch
from meshtune.components.loss.divergence import Divergence
from meshtune.components.methods import Method


class Distill(Method):
    config: DistillConfig
    uses_scores = False

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        config = self.config
        divergence = Divergence(config.divergence, config.beta, config.temperature, config.kd_ratio)
        return Batch(samples, sum(sample.num_label_tokens for sample in samples), divergence=divergence)
