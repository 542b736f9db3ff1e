"""A run's data, method and engine, and what one step does with them. It writes no files."""

import logging
import math
from collections.abc import Sequence

import torch

from meshtune.components.config.schema import Config
from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.data.sample import Sample
from meshtune.components.device.backends import own_backends
from meshtune.components.engine.batch import StepResult
from meshtune.components.engine.engine import Engine
from meshtune.components.errors import RunError
from meshtune.components.launch import process
from meshtune.components.launch.allocator import expand_segments, limit_kernel_caches
from meshtune.components.methods.sft import sft
from meshtune.components.model.settings import check_positions_fit
from meshtune.components.model.source import ModelSource
from meshtune.components.optim.optimizer import check_optimizer, learning_rate
from meshtune.components.parallel.mesh import build_mesh, local_device
from meshtune.recipes.choices import compute_dtype, corpus_of, dropouts, splitter_of

logger = logging.getLogger(__name__)


class Trainer:
    @own_backends()
    def __init__(self, config: Config, source: ModelSource) -> None:
        self.config, self.source = config, source
        device = local_device()
        self.dtype = compute_dtype(config, device.type)
        if device.type == "cpu" and self.dtype == torch.bfloat16:
            limit_kernel_caches()
        if device.type == "cuda":
            expand_segments()
        check_optimizer(config.optimizer, device, config.distributed.shards_weights(process.world_size()))

        # Data and downloads come before the process group, so that ranks waiting for them cannot time out.
        self.corpus = corpus_of(config, source)
        check_positions_fit(source.config, self.corpus.longest)
        self.batches = GlobalBatches(self.corpus.train, config.step_scheduler.global_batch_size, config.seed)
        self.total_steps = config.step_scheduler.total_steps(self.batches.steps_per_epoch)
        source.weight_files()

        self.mesh = build_mesh(config.distributed, config.dist_env, device)
        splitter = splitter_of(config, source, self.mesh.dp_size, device.type, flat=True)
        settings = self.dtype, self.corpus.longest, config.compile.enabled, config.peft, config.optimizer
        self.engine = Engine(source, self.mesh, config.distributed, splitter, *settings)
        self.method = sft

        if dropout := dropouts(config, source):
            logger.warning(
                "Dropout is on (%s): its masks, and so the results, differ between layouts and micro-batch sizes, "
                "and shared prefixes are computed for each sample. model.overrides can set the model's to 0.",
                ", ".join(dropout),
            )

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

    @own_backends()
    def compute_gradients(self, step: int) -> StepResult:
        samples = self.batches[step]
        if not any(sample.num_label_tokens for sample in samples):
            logger.warning("Step %d has no labelled token, so it changes nothing. Rows: %s", step, _rows(samples))
            return StepResult(0.0, 0.0, sum(map(len, samples)), 0, 0, 0, {})
        result = self.engine.forward_backward(self.method(samples), seed=(self.config.seed, step))
        if not (math.isfinite(result.loss) and math.isfinite(result.grad_norm)):
            raise RunError(
                f"Step {step} has loss {result.loss} and gradient norm {result.grad_norm}, so the run stops without "
                f"applying it. Try a lower optimizer.lr, or look at its rows: {_rows(samples)}"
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
    def validation_loss(self) -> float:
        assert self.corpus.validation is not None
        batches = GlobalBatches(self.corpus.validation, self.config.step_scheduler.global_batch_size, self.config.seed)
        loss_sum, denominator = 0.0, 0
        for index in range(1, batches.steps_per_epoch + 1):
            if (batch := self.method(batches[index])).denominator:
                loss_sum += self.engine.evaluate(batch) * batch.denominator
                denominator += batch.denominator
        return loss_sum / denominator


def _rows(samples: Sequence[Sample], most: int = 64) -> str:
    more = f" and {len(samples) - most} more" if len(samples) > most else ""
    return ", ".join(sample.origin for sample in samples[:most]) + more
