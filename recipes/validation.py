"""What a validation measures: the method's loss, as if all validation data were one global batch, and task metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise

import numpy as np

from meshtune.components.config.method import GrpoConfig
from meshtune.components.config.schema import Config
from meshtune.components.data.batching.global_batch import GlobalBatches, Mix
from meshtune.components.data.corpus import Corpus
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch, Scorer
from meshtune.components.engine.engine import Engine
from meshtune.components.errors import UserError
from meshtune.components.generation.judges import mean_of, weighted_sum
from meshtune.components.generation.questions import Answer, good_rows
from meshtune.components.methods import Method
from meshtune.recipes.sampling import OF_A_REWARD, Sampling, as_sample, lengths_of

Found = tuple[dict[str, float], list[float | None]]
"""The whole's metrics, and each dataset's loss."""


@dataclass
class Validation:
    config: Config
    corpus: Corpus
    method: Method
    sampling: Sampling | None

    def __call__(self, engine: Engine, score: Scorer, state: dict[str, float]) -> dict[str, float]:
        answers = self.sampling.held_out_answers() if self.sampling else []
        of_tasks = self.sampling.metrics(answers, engine.mesh, **state).means() if self.sampling else {}

        if isinstance(self.config.method, GrpoConfig):
            found, losses = self._of_rewards(engine, answers, self.config.method, state)
        elif self.corpus.kind.prompts:
            samples = self._by_set(map(as_sample, answers))
            found, losses = self._of_sums(engine, [in_batches(own, self._batch_size) for own in samples])
        elif self.method.uses_scores:
            found, losses = self._of_scores(engine, score)
        else:
            found, losses = self._of_sums(engine, map(self._batches, self._sets.values()))
        if taken := [name for name in of_tasks if name in found and not name.startswith("extra/")]:
            raise UserError(
                f"evaluation.metrics has a function called {taken[0]}, a name that meshtune logs itself. Rename it."
            )
        by_set = {
            f"loss/{name}": loss for name, loss in zip(self._sets, losses, strict=True) if name and loss is not None
        }
        return {"loss": found.pop("loss")} | of_tasks | found | by_set | (lengths_of(answers) if answers else {})

    def samples(self) -> list[list[Sample]]:
        """All of them, and then those of each dataset that gets a loss of its own."""
        by_set = [list(chain(*self._batches(parts))) for parts in self._sets.values()]
        return by_set if len(by_set) == 1 else [list(chain(*by_set)), *by_set]

    @property
    def _batch_size(self) -> int:
        return self.config.step_scheduler.global_batch_size

    @cached_property
    def _sets(self) -> dict[str, Mix]:
        parts = self.corpus.validation or ()
        if not self.config.evaluation or len(parts) < 2:
            return {"": parts}
        labels = Counter(part.label for part in parts)
        numbered = enumerate(parts, start=1)
        return {
            part.label if labels[part.label] == 1 else f"{part.label} {number}": (part,) for number, part in numbered
        }

    def _batches(self, parts: Mix) -> Iterator[list[Sample]]:
        batches = GlobalBatches(parts, self._batch_size, 0)
        return (batches[index] for index in range(1, batches.steps_per_epoch + 1))

    def _by_set(self, values: Iterable[object]) -> list[list]:
        """One value for each reply."""
        assert self.sampling is not None
        rows = list(zip(self.sampling.held_out, values, strict=True))
        return [[value for (part, _), value in rows if part in parts] for parts in self._sets.values()]

    def _of_sums(self, engine: Engine, by_set: Iterable[Iterable[list[Sample]]]) -> Found:
        whole: Counter[str] = Counter()
        losses, count_hits = [], self.config.evaluation is not None and not self.corpus.kind.prompts
        for batches in by_set:
            own: Counter[str] = Counter()
            for batch in (batch for batch in map(self.method, batches) if batch.denominator):
                own.update({"count": batch.denominator, **engine.evaluate(batch, count_hits)})
            losses.append(own["loss"] / own["count"] if own else None)
            whole.update(own)
        return {name: total / whole["count"] for name, total in whole.items() if name != "count"}, losses

    def _of_scores(self, engine: Engine, score: Scorer) -> Found:
        whole, *by_set = map(self.method, self.samples())
        scores = score(whole.samples)
        found, bounds = whole.means(scores), pairwise(accumulate((len(one.samples) for one in by_set), initial=0))
        losses: list[float | None] = [
            one.means(scores[a:b])["loss"] for one, (a, b) in zip(by_set, bounds, strict=True)
        ]
        if self.config.evaluation and "token_accuracy" in self.config.evaluation.metrics:
            good = [part.store[index] for part, index in good_rows(self.corpus.validation or (), self.corpus.kind)]
            sums = [engine.evaluate(Batch(batch, 1), count_hits=True) for batch in in_batches(good, self._batch_size)]
            labels = sum(sample.num_label_tokens for sample in good)
            found |= {"token_accuracy": sum(one["token_accuracy"] for one in sums) / labels} if labels else {}
        return found, losses or [None]

    def _of_rewards(self, engine: Engine, answers: list[Answer], method: GrpoConfig, state: dict[str, float]) -> Found:
        """GRPO's own loss is about 0 for any model. What it minimises is minus the reward."""
        assert self.sampling is not None
        verdicts = self.sampling.rewards(answers, engine.mesh, **state)
        rewards = weighted_sum(verdicts.values, method.reward_weights)
        if not (mean := mean_of("reward", rewards)):
            raise UserError("method.rewards gave None for every validation row. Let one of them judge these rows.")
        losses = [mean_of("loss", 0 - np.array(own, float)).get("loss") for own in self._by_set(rewards)]
        return {"loss": 0 - mean["reward"]} | mean | verdicts.means(OF_A_REWARD), losses


def in_batches(samples: Sequence[Sample], size: int) -> list[list[Sample]]:
    return [list(samples[start : start + size]) for start in range(0, len(samples), size)]
