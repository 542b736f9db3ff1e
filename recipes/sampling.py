"""A run's sampler and judges: rollouts for its steps, and answers for its validations."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from meshtune.components.config.generation import EvaluationConfig
from meshtune.components.config.method import GrpoConfig
from meshtune.components.config.schema import Config
from meshtune.components.data.corpus import Corpus
from meshtune.components.data.sample import IGNORE_INDEX, Sample
from meshtune.components.engine.engine import Engine
from meshtune.components.errors import UserError
from meshtune.components.generation.judges import Judges, mean_of, weighted_sum
from meshtune.components.generation.questions import Answer, Question, Speech, evenly_spread, good_rows, rows_to_ask
from meshtune.components.generation.requests import Decoding, Sampler
from meshtune.components.generation.reward_model import RewardModel
from meshtune.components.generation.rollouts import Rollouts
from meshtune.components.generation.sampler import LocalSampler
from meshtune.components.methods.advantages import advantages
from meshtune.components.model.settings import rope_depends_on_length
from meshtune.components.model.source import ModelSource
from meshtune.components.run.metrics import LENGTH
from meshtune.recipes.choices import replies_per_prompt, reward_model
from meshtune.recipes.vllm_sampler import vllm_sampler

logger = logging.getLogger(__name__)

OF_A_REWARD = "rewards/{}/mean"
"""The name under which each reward's mean is logged."""


class Sampling:
    def __init__(self, config: Config, source: ModelSource, corpus: Corpus, dtype: torch.dtype) -> None:
        """Checks all that needs no weights."""
        self._config, self._source, self.speech = config, source, Speech(source, corpus.stop_token_ids)
        method, evaluation = config.method, config.evaluation or EvaluationConfig()
        self._evaluation = evaluation
        self.rewards = Judges(method.rewards if isinstance(method, GrpoConfig) else (), "method.rewards", self.speech)
        self.metrics = Judges(evaluation.of_replies, "evaluation.metrics", self.speech)
        self.rewards.check(
            self.speech.question(part.store[index]) for part, index in good_rows(corpus.parts, corpus.kind)
        )

        chosen = evenly_spread(rows_to_ask(corpus.validation or (), corpus.kind), evaluation.limit)
        rows = [(part, self.speech.question(part.store[index])) for part, index in chosen]
        self.held_out = [row for row in rows for _ in range(evaluation.num_generations)]
        """For each reply in a validation, its dataset and its question."""
        if corpus.validation and not self.held_out:
            raise UserError(
                "evaluation.metrics need rows with a prompt and a whole good reply, but the validation data has none. "
                "For chats that are trained whole, set validation_dataset.train_on: last_reply. For rows that are cut, "
                "raise validation_dataset.max_length."
            )
        if self.held_out:
            self.metrics.check(question for _, question in self.held_out)
        asked = (self.speech.request(one.ids, config.generation.max_new_tokens) for _, one in self.held_out)
        self._context = max([corpus.longest * corpus.kind.prompts, *(len(one.prompt) + one.limit for one in asked)])
        try:
            self._rope_changes = rope_depends_on_length(source.config, self._context)
        except UserError:
            raise UserError(
                f"A prompt and its reply may take {self._context} tokens, and at that length the model's dynamic RoPE "
                "changes with the order of samples. Lower generation.max_new_tokens, or dataset.max_length."
            ) from None
        self.reward_models = [
            (judges, name, reward_model(name, judges.key, config, dtype))
            for judges in (self.rewards, self.metrics)
            for name in judges.reward_models
        ]
        if corpus.has_images and config.generation.vllm:
            raise UserError("generation.vllm is not sent images, and the data has some. Set generation.vllm=null.")
        if corpus.has_images and self.reward_models:
            judges, name, _ = self.reward_models[0]
            raise UserError(f"{judges.key}: the reward model {name} would not see the images. Use a function.")

    def start(self, engine: Engine) -> None:
        self._engine, generation = engine, self._config.generation
        if generation.vllm:
            self._sampler: Sampler = vllm_sampler(self._config, generation.vllm, self._source, engine, self._context)
            return
        replica = engine.replica
        if replica.path.flat and self._rope_changes:  # A validation's replies may be longer than any sample.
            logger.warning("The model's RoPE changes within the %d tokens of a prompt and its reply.", self._context)
            replica = replace(replica, path=replace(replica.path, attention="eager", shortcuts=False, compiled=False))
        self._sampler = LocalSampler(replica, generation.memory_gib)

    def load_reward_models(self, frozen: Callable[[ModelSource], Engine]) -> None:
        for judges, name, source in self.reward_models:
            judges.reward_models[name] = RewardModel(source, frozen(source), self.speech)

    def held_out_answers(self) -> list[Answer]:
        keyed = [(question, (self._config.seed, 0, row)) for row, (_, question) in enumerate(self.held_out)]
        return self._answers(keyed, Decoding(self.speech.stop_ids, self._evaluation.temperature))

    def rollouts(self, step: int, prompts: Sequence[Sample], state: dict[str, float]) -> Rollouts:
        config, count = self._config, replies_per_prompt(self._config)
        method, generation = config.method, config.generation
        questions = enumerate(map(self.speech.question, prompts))
        keyed = [(question, (config.seed, step, row, index)) for row, question in questions for index in range(count)]
        answers = self._answers(keyed, Decoding(self.speech.stop_ids, generation.temperature, generation.top_p))
        lines = [self._line(index // count, answer) for index, answer in enumerate(answers)]
        tokens = sum(len(answer.reply.ids) for answer in answers)
        metrics = lengths_of(answers) | {"entropy": sum(answer.reply.entropy for answer in answers) / tokens}
        if not isinstance(method, GrpoConfig):
            return Rollouts(step, lines, metrics)

        verdicts = self.rewards(answers, self._engine.mesh, **state)
        rewards = weighted_sum(verdicts.values, method.reward_weights)
        leads, of_groups = advantages(rewards, method)
        columns = {"reward": rewards, "advantage": leads} | {f"rewards/{k}": v for k, v in verdicts.values.items()}
        for index, line in enumerate(lines):
            line |= {
                name: None if np.isnan(values[index]) else float(values[index]) for name, values in columns.items()
            }
            line |= {f"extra/{name}": cells[index] for name, cells in verdicts.extras.items()}
        rollouts = Rollouts(step, lines, mean_of("reward", rewards) | metrics | of_groups | verdicts.means(OF_A_REWARD))
        if np.isnan(rewards).all():
            logger.warning("Step %d learns nothing from method.rewards, which gave None for every rollout.", step)
        elif method.mask_truncated_completions and all(answer.reply.is_truncated for answer in answers):
            logger.warning("Step %d masks all its rollouts as truncated. Raise generation.max_new_tokens.", step)
        if method.num_iterations > 1:
            scores = self._engine.score(rollouts.samples, temperature=generation.temperature)
            for line, score in zip(lines, scores, strict=True):
                line["old_log_probs"] = score.tolist()
        return rollouts

    def _answers(self, keyed: Sequence[tuple[Question, tuple[int, ...]]], decoding: Decoding) -> list[Answer]:
        limit = self._config.generation.max_new_tokens
        requests = [self.speech.request(one.ids, limit, key, one.images) for one, key in keyed]
        replies = self._sampler.replies(requests, decoding)
        return [self.speech.answer(question, reply) for (question, _), reply in zip(keyed, replies, strict=True)]

    def _line(self, group: int, answer: Answer) -> dict[str, Any]:
        sample, reply = as_sample(answer), answer.reply
        return {
            "group": group,
            "prompt": self.speech.text(answer.question.ids.tolist(), skip_special_tokens=False),
            "completion": answer.text,
            "input_ids": sample.input_ids.tolist(),
            "labels": sample.labels.tolist(),
            "reward": None,
            "advantage": None,
            "truncated": reply.is_truncated,
            "origin": answer.question.origin,
            "sampler_log_probs": reply.log_probs,
            **({"images": list(map(asdict, answer.question.images))} if answer.question.images else {}),
        }


def as_sample(answer: Answer) -> Sample:
    prompt, reply = answer.question.ids, np.array(answer.reply.ids, np.int64)
    labels = np.append(np.full_like(prompt, IGNORE_INDEX), reply)
    return Sample(np.append(prompt, reply), labels, images=answer.question.images)


def lengths_of(answers: Sequence[Answer]) -> dict[str, float]:
    return {
        LENGTH: sum(len(answer.reply.ids) for answer in answers) / len(answers),
        "completions/clipped_ratio": sum(answer.reply.is_truncated for answer in answers) / len(answers),
    }
