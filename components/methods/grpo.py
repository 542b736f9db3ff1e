"""Group relative policy optimization (Shao et al., 2024), with the variants of DAPO, Dr. GRPO and GSPO."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshtune.components.config.method import GrpoConfig
from meshtune.components.data.sample import IGNORE_INDEX, Sample
from meshtune.components.engine.batch import Batch
from meshtune.components.generation.rollouts import Rollout
from meshtune.components.methods import Method


@dataclass
class Grpo(Method):
    config: GrpoConfig

    def __post_init__(self) -> None:
        self.uses_reference = self.config.beta > 0

    def __call__(self, rollouts: Any) -> Batch:
        config = self.config
        counted = [one for one in rollouts if not (config.mask_truncated_completions and one.is_truncated)]
        # Without the KL term, a rollout with no advantage has no gradient. With no labels, it is not computed.
        needed = {one for one in counted if one.rating or config.beta}
        samples = [one if one in needed else replace(one, labels=np.full(len(one), IGNORE_INDEX)) for one in rollouts]
        reference = dict(zip(samples, self.reference(samples), strict=True)) if config.beta else {}
        tokens, scored = (max(1, sum(one.num_label_tokens for one in part)) for part in (counted, needed))
        loss = partial(self._loss, reference, len(samples), tokens, scored)
        needs_scores = bool(config.beta or rollouts[0].old_log_probs or self.generation.vllm)
        temperature = self.generation.temperature
        return Batch(samples, 1, loss, is_separable=True, temperature=temperature, needs_scores=needs_scores)

    def _loss(
        self,
        reference: dict[Sample, Tensor],
        rollouts: int,
        tokens: int,
        scored: int,
        samples: Any,
        scores: list[Tensor],
    ) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = defaultdict(partial(torch.zeros, ()), loss=torch.zeros((), dtype=torch.float64))
        longest = self.generation.max_new_tokens
        for rollout, now in ((one, now) for one, now in zip(samples, scores, strict=True) if len(now)):
            divisor = {"dapo": tokens, "grpo": rollouts * len(now), "dr_grpo": rollouts * longest}[self.config.loss]
            for name, values in self._of_tokens(rollout, now, reference.get(rollout)).items():
                among = divisor if name == "loss" else scored if name.startswith("sampling/") else tokens
                sums[name] = sums[name] + values.sum() / among
        return sums

    def _of_tokens(self, rollout: Rollout, now: Tensor, reference: Tensor | None) -> dict[str, Tensor]:
        config, advantage = self.config, rollout.rating
        old = now.new_tensor(rollout.old_log_probs) if rollout.old_log_probs else now.detach()
        ratios = (now - old if config.importance_sampling_level == "token" else (now - old).mean().expand_as(now)).exp()
        clipped = ratios.clamp(1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
        found = {"loss": -torch.minimum(ratios * advantage, clipped * advantage)}
        if rollout.old_log_probs:
            found["clip_ratio/region_mean"] = (clipped * advantage < ratios * advantage).double()
        if rollout.sampler_log_probs and self.generation.vllm:
            gap = old - now.new_tensor(rollout.sampler_log_probs)
            found["loss"] = found["loss"] * gap.exp().clamp(max=self.generation.vllm.importance_cap)
            found["sampling/sampling_logp_difference/mean"] = gap.abs()
        if reference is not None:
            found["kl"] = (reference - now).expm1() - (reference - now)
            found["loss"] = found["loss"] + config.beta * found["kl"]
        return found
