"""A run's data, method and engine, and what one step does with them. It writes no files."""

import gc
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.config.schema import Config, ModelConfig, PeftConfig
from meshtune.components.data.progress import progress
from meshtune.components.data.sample import Sample
from meshtune.components.device import onednn
from meshtune.components.device.backends import own_backends
from meshtune.components.engine.batch import StepResult
from meshtune.components.engine.engine import Engine
from meshtune.components.engine.reference_scores import ReferenceScores
from meshtune.components.engine.updates import UpdateSettings
from meshtune.components.errors import RunError
from meshtune.components.generation.rollouts import Rollouts
from meshtune.components.launch import process
from meshtune.components.launch.allocator import expand_segments
from meshtune.components.methods import method_class
from meshtune.components.methods.trial import try_loss
from meshtune.components.model.source import ModelSource
from meshtune.components.optim.optimizer import check_optimizer, learning_rate
from meshtune.components.parallel.mesh import build_mesh, local_device
from meshtune.recipes.choices import (
    as_frozen,
    as_trained,
    batches_of,
    blaming_the_reference,
    compute_dtype,
    corpus_of,
    dropouts,
    group_size,
    named_reference,
    settled_by_the_data,
    settled_by_the_model,
    splitter_of,
    warn_of_lost_overrides,
)
from meshtune.recipes.printing import first_few
from meshtune.recipes.sampling import Sampling
from meshtune.recipes.tokens import warn_of_frozen_rows
from meshtune.recipes.validation import Validation, in_batches

logger = logging.getLogger(__name__)

_ROWS_NAMED = 64


class Trainer:
    @own_backends()
    def __init__(
        self,
        config: Config,
        source: ModelSource,
        reference_commits: Mapping[str, str] | None = None,
        start: ModelConfig | None = None,
        earlier: Manifest | None = None,
    ) -> None:
        """With `start`, the model that a run of this config starts from, `source` is another one to evaluate."""
        device = local_device()
        self.dtype = compute_dtype(config, device.type)
        config, source = settled_by_the_model(config, source, self.dtype)
        if start not in (None, config.model) and not config.peft:  # A finished model is evaluated as it is.
            source = replace(source, nf4=None)
        if device.type == "cpu":
            onednn.set_up(self.dtype)
        if device.type == "cuda":
            expand_segments()
        is_sharded = config.distributed.shards_weights(process.world_size())
        check_optimizer(config.optimizer, device, is_sharded, config.param_groups)

        # Data and downloads come before the process group, so that ranks waiting for them cannot time out.
        self.corpus = corpus_of(config, source)
        self.config, self.source = config, source = settled_by_the_data(config, source, self.corpus, earlier)
        self.batches = batches_of(config, self.corpus)
        self.total_steps = config.step_scheduler.total_steps(self.batches.steps_per_epoch)
        self.reference = ReferenceScores()
        self.rollouts: Rollouts | None = None
        scorer = self._score_with_the_reference if self.corpus.kind.prompts else self.reference
        settings = config.method, scorer, self._score_now, self.corpus.longest_joined, config.generation
        self.method = method_class(config.method)(*settings)
        default = start if self.scores_ahead else None
        self.reference_source = named_reference(config, source, self.corpus, reference_commits, default)
        self.sampling = Sampling(config, source, self.corpus, self.dtype) if config.generates else None
        self._validation = Validation(config, self.corpus, self.method, self.sampling)
        for model in filter(None, (source, self.reference_source)):
            warn_of_lost_overrides(model)
            model.weight_files()
        for _, _, model in self.sampling.reward_models if self.sampling else ():
            model.weight_files()
        if self.method.uses_scores and not self.corpus.kind.prompts:  # On each size of batch that the run will have.
            kinds = self.batches[1], self.batches[self.batches.steps_per_epoch], *self._validation.samples()
            try_loss(config.method, filter(None, kinds), self.corpus.longest_joined)

        self.mesh = build_mesh(config.distributed, config.dist_env, device)
        self._only_evaluates = start is not None
        if self._only_evaluates:
            self.engine = self._engine(source, self._frozen_layout, config.peft, None)
        else:
            trained, peft = as_trained(config, source)
            self.engine = self._engine(trained, config.distributed, peft, UpdateSettings.of(config))
            warn_of_frozen_rows(source, peft, self.engine.sharder.trained_names)
        if self.sampling:
            self.sampling.start(self.engine)

        if start is None and (dropout := dropouts(config, source)):
            logger.info("Dropout is on (%s), so shared prefixes are computed for each sample.", ", ".join(dropout))

    @property
    def trained_parameters(self) -> int:
        return sum(self.engine.sharder.shapes[name].numel() for name in self.engine.sharder.trained_names)

    @property
    def layout(self) -> str:
        return f"{self.mesh}, in {str(self.dtype).removeprefix('torch.')}"

    def __str__(self) -> str:
        return f"{self.trained_parameters:,} parameters for {self.total_steps} steps: {self.layout}"

    def load_initial_weights(self) -> None:
        self.engine.load_initial_weights(self.config.seed)

    @property
    def scores_ahead(self) -> bool:
        """Whether the reference does its work before the first step. Rollouts do not exist by then."""
        return self.method.uses_reference and not self.corpus.kind.prompts

    @property
    def lacks_reference_scores(self) -> bool:
        return self.scores_ahead and any(map(self.reference.lacks_any, self._batches_to_score()))

    @own_backends()
    def load_reference(self, batches: Sequence[list[Sample]] | None = None) -> None:
        """Load the frozen models that stay, or have the reference score `batches`: by default, all that will be needed.

        The engine has to hold its initial weights.
        """
        with blaming_the_reference(self.config):
            if self.reference_source and not self.method.uses_scores:
                self.engine.learn_from(self._frozen(self.reference_source))
            elif self.method.uses_reference and not (self.scores_ahead or self._only_evaluates):
                start = as_frozen(self.source)
                # Merged into weights in NF4, an adapter would be rounded away.
                unmerged = self.config.peft if start.nf4 and not self.reference_source else None
                self._live_reference = self._frozen(self.reference_source or start, unmerged)
        if self.sampling:
            self.sampling.load_reward_models(self._frozen)
        if not self.lacks_reference_scores:
            return
        count = len(batches) if batches else sum(1 for _ in self._batches_to_score())
        name = self.config.method.reference or "the model as it starts"
        logger.info("Scoring %d batches with the reference, %s.", count, name)
        with blaming_the_reference(self.config):
            engine = self._frozen(self.reference_source) if self.reference_source else self.engine
        pending: Iterable[list[Sample]] = batches or self._batches_to_score()
        if self.mesh.rank == 0:
            pending = progress(pending, "the reference's scores", lambda: count)
        self.reference.compute(pending, partial(engine.score, group_size=group_size(self.config)))
        del engine
        gc.collect()  # A model's hooks make cycles.

    @own_backends()
    def samples(self, step: int) -> list[Sample]:
        """For a method that samples, the first call draws them from the weights as they are."""
        self._count_steps(step - 1)
        if not (self.sampling and self.corpus.kind.prompts):
            return self.batches[step]
        first = step - (step - 1) % self.batches.repeats
        if self.rollouts is None or self.rollouts.step != first:
            self.rollouts = self.sampling.rollouts(first, self.batches[step], self._state(step - 1))
        return self.rollouts.samples

    @own_backends()
    def compute_gradients(self, step: int) -> StepResult:
        samples = self.samples(step)
        if not (labels := sum(sample.num_label_tokens for sample in samples)):
            logger.warning("Step %d has no labelled token, so it changes nothing. Rows: %s", step, _rows(samples))
            return StepResult(0.0, 0.0, sum(map(len, samples)), 0, 0, 0, {})
        result = self.engine.forward_backward(self.method(samples), seed=(self.config.seed, step))
        if self.rollouts:  # Those that the method has left out count too, so that the update never depends on that.
            result = result._replace(num_label_tokens=labels, metrics=self.rollouts.metrics | result.metrics)
        if not (math.isfinite(result.loss) and math.isfinite(result.grad_norm)):
            is_custom = self.config.method.name == "custom"
            own = "Check method.loss for an empty sample or a division by zero. " if is_custom else ""
            raise RunError(
                f"Step {step} has loss {result.loss} and gradient norm {result.grad_norm}, so the run stops without "
                f"applying it. {own}Try a lower optimizer.lr, or look at its rows: {_rows(samples)}"
            )
        return result

    @own_backends()
    def apply_gradients(self, step: int, result: StepResult) -> None:
        max_norm = self.config.clip_grad_norm.max_norm or math.inf
        clipping = max_norm / (result.grad_norm + 1e-6) if result.grad_norm > max_norm else 1
        if result.num_label_tokens:
            self.engine.update(self.learning_rate(step), clipping, seed=(self.config.seed, step))

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.config.lr_scheduler, self.config.optimizer.lr, step, self.total_steps)

    @own_backends()
    def validate(self, step: int = 0) -> dict[str, float]:
        """Of the weights after `step`."""
        self._count_steps(self.total_steps if self._only_evaluates else step)
        return self._validation(self.engine, self._score_now, self._state(step))

    def _count_steps(self, done: int) -> None:
        if self.engine.rounding:
            self.engine.rounding.steps_done = done

    def _state(self, steps_done: int) -> dict[str, float]:
        """What TRL's `trainer_state` has."""
        epoch = steps_done / self.batches.steps_per_epoch
        return {"global_step": steps_done, "max_steps": self.total_steps, "epoch": epoch}

    def _cut(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """Into runs of the size of a global batch."""
        return in_batches(samples, self.config.step_scheduler.global_batch_size * group_size(self.config))

    def _batches_to_score(self) -> Iterator[list[Sample]]:
        """Those of validation, those of training until every sample has come once, and what the method makes."""
        for held_out in self._validation.samples():
            yield from self._cut(held_out) + self._cut(self.method.also_scored(held_out))
        if self._only_evaluates:
            return
        epochs = max(math.ceil(part.num_units / part.quota) for part in self.corpus.train)
        distinct = min(self.total_steps, epochs * self.batches.steps_per_epoch)
        yield from (self.batches[step] for step in range(1, distinct + 1))
        if self.method.also_scored(self.batches[1]):
            yield from (self.method.also_scored(self.batches[step]) for step in range(1, self.total_steps + 1))

    def _score_now(self, samples: Sequence[Sample]) -> list[Tensor]:
        return [score for part in self._cut(samples) for score in self.engine.score(part, group_size(self.config))]

    def _score_with_the_reference(self, samples: Sequence[Sample]) -> list[Tensor]:
        return self._live_reference.score(samples, temperature=self.config.generation.temperature)

    @property
    def _frozen_layout(self) -> DistributedConfig:
        # Megatron-FSDP needs weights to train, and the user's TP plan may be for another family.
        return self.config.distributed.model_copy(
            update={"strategy": "fsdp2", "tp_plan": None, "use_hf_tp_plan": False}
        )

    def _frozen(self, source: ModelSource, peft: PeftConfig | None = None) -> Engine:
        engine = self._engine(source, self._frozen_layout, peft, None)
        engine.load_initial_weights(self.config.seed)
        return engine

    def _engine(
        self, source: ModelSource, layout: DistributedConfig, peft: PeftConfig | None, updates: UpdateSettings | None
    ) -> Engine:
        splitter = splitter_of(self.config, source, self.mesh.dp_size, self.mesh.device.type, flat=True)
        settings = self.dtype, self.corpus.longest, self.config.compile.enabled, peft, updates
        return Engine(source, self.mesh, layout, splitter, *settings)


def _rows(samples: Sequence[Sample]) -> str:
    return first_few(list(dict.fromkeys(sample.origin for sample in samples)), _ROWS_NAMED)
