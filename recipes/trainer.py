"""A model, its data and its optimizer, and what one step does with them. It writes no files."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from meshtune.components.config.schema import Config
from meshtune.components.data.batching.global_batch import GlobalBatches
from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.data.sample import Sample
from meshtune.components.device.backends import own_backends
from meshtune.components.engine.layout_check import rehearse
from meshtune.components.engine.probe import Probe
from meshtune.components.errors import RunError
from meshtune.components.launch import process
from meshtune.components.launch.allocator import expand_segments, keep_freed_memory, limit_kernel_caches
from meshtune.components.model.balance import coefficient
from meshtune.components.model.build import build_empty
from meshtune.components.model.flops import FlopCounter
from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.lora import add_adapters, with_adapter_weights
from meshtune.components.model.settings import check_positions_fit
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import blocks, tied_names
from meshtune.components.model.weights import initial_weights
from meshtune.components.optim.optimizer import build_optimizer, check_optimizer, set_learning_rate
from meshtune.components.optim.schedule import learning_rate
from meshtune.components.parallel.mesh import build_mesh, local_device
from meshtune.components.parallel.parallelize import parallelize
from meshtune.recipes.choices import compute_dtype, corpus_of, dropouts, splitter_of

logger = logging.getLogger(__name__)


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    num_tokens: int
    num_label_tokens: int
    num_computed_tokens: int
    flops: float
    routing: dict[str, float]
    """With a balance loss: that, and the busiest expert's load."""


class _Work(NamedTuple):
    """A step's global batch, ready to run."""

    step: int
    samples: list[Sample]
    micro_batches: list[MicroBatch]
    """This rank's. The counts are for all ranks."""
    num_computed_tokens: int
    flops: float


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

        needs_group = config.distributed.strategy == "megatron_fsdp"
        self.mesh = build_mesh(config.distributed, config.dist_env, device, needs_group)
        probe = Probe(source, device, self.mesh.tp_size, config.peft)
        path = probe.choose_path(self.corpus.longest, self.dtype)
        if config.compile.enabled:  # The compiler fuses more, and would compile each changed block on its own.
            path = replace(path, shortcuts=False)
        stock_model = build_empty(source, path.attention)
        self._stock_ties = tied_names(stock_model)
        add_adapters(stock_model, config.peft)
        model = LanguageModel(stock_model, path, device)
        probe.freeze_unused(model)
        self._flops = FlopCounter(model)
        plan, pipeline = rehearse(model, config.distributed, self.mesh, probe)
        self.sharder, self.step = parallelize(model, config, self.mesh, self.dtype, plan, pipeline)
        # A pipeline stage may have nothing to train, and an optimizer refuses an empty list.
        weights = list(self.sharder.trainable.values()) or [torch.nn.Parameter(torch.zeros(1, 1, device=device))]
        self.optimizer = build_optimizer(config.optimizer, weights)
        if model.balance:
            logger.info("Balance loss with weight %g, over the whole global batch.", coefficient(source.config))

        if dropout := dropouts(config, source):
            logger.warning(
                "Dropout is on (%s): its masks, and so the results, differ between layouts and micro-batch sizes, "
                "and shared prefixes are computed for each sample. model.overrides can set the model's to 0.",
                ", ".join(dropout),
            )
        self.splitter = splitter_of(config, source, self.mesh.dp_size, device.type, path.flat)
        self._upcoming: _Work | None = None

    @property
    def trained_parameters(self) -> int:
        return sum(self.sharder.shapes[name].numel() for name in self.sharder.trained_names)

    @property
    def layout(self) -> str:
        return f"{self.mesh}, in {str(self.dtype).removeprefix('torch.')}"

    def __str__(self) -> str:
        return f"{self.trained_parameters:,} parameters for {self.total_steps} steps: {self.layout}"

    def load_initial_weights(self) -> None:
        sharder, seed = self.sharder, self.config.seed
        skipped = [name for name, block in blocks(sharder.model.model).items() if not list(block.parameters())]
        stock_weights = initial_weights(self.source, seed, skipped)
        sharder.load(with_adapter_weights(sharder.model.model, stock_weights, self._stock_ties, sharder.shapes, seed))

    @own_backends()
    def compute_gradients(self, step: int) -> StepResult:
        work = self._upcoming if self._upcoming and self._upcoming.step == step else self._prepare(step)
        samples = work.samples
        num_tokens, num_label_tokens = sum(map(len, samples)), _label_tokens(samples)
        if num_label_tokens == 0:
            logger.warning("Step %d has no labelled token, so it changes nothing. Rows: %s", step, _rows(samples))
            return StepResult(0.0, 0.0, num_tokens, 0, 0, 0, {})

        if self.mesh.device.type == "cpu":
            keep_freed_memory()
        self._seed_dropout(step)
        routing = self._settle_balance(work.micro_batches, num_tokens)
        # The gradient group averages, and multiplying by its size makes that a sum.
        scale = self.mesh.gradient_group_size / num_label_tokens
        loss_sum = self.step.forward_backward(work.micro_batches, scale)
        on_device = torch.stack([loss_sum / num_label_tokens, self.sharder.gradient_norm(), *routing.values()])
        self._upcoming = self._prepare(step + 1)  # A GPU is still busy with this step.
        loss, grad_norm, *others = on_device.tolist()
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise RunError(
                f"Step {step} has loss {loss} and gradient norm {grad_norm}, so the run stops without applying it. "
                f"Try a lower optimizer.lr, or look at its rows: {_rows(samples)}"
            )
        counts = num_tokens, num_label_tokens, work.num_computed_tokens, work.flops
        return StepResult(loss, grad_norm, *counts, dict(zip(routing, others, strict=True)))

    @own_backends()
    def apply_gradients(self, step: int, result: StepResult) -> None:
        if result.num_label_tokens == 0:
            return
        max_norm = self.config.clip_grad_norm.max_norm
        if max_norm is not None and result.grad_norm > max_norm:
            self.sharder.scale_gradients(max_norm / (result.grad_norm + 1e-6))
        set_learning_rate(self.optimizer, self.learning_rate(step))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.sharder.after_update()

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.config.lr_scheduler, self.config.optimizer.lr, step, self.total_steps)

    @own_backends()
    def validation_loss(self) -> float:
        assert self.corpus.validation is not None
        batches = GlobalBatches(self.corpus.validation, self.config.step_scheduler.global_batch_size, self.config.seed)
        loss_sum, label_tokens = 0.0, 0
        for index in range(1, batches.steps_per_epoch + 1):
            samples = batches[index]
            if count := _label_tokens(samples):
                loss_sum += self.step.evaluate(self.splitter.split(samples)[self.mesh.dp_rank]).item()
                label_tokens += count
        return loss_sum / label_tokens

    def _settle_balance(self, micro_batches: list[MicroBatch], num_tokens: int) -> dict[str, torch.Tensor]:
        """Count the global batch's routing choices, which every token's share of the balance loss depends on."""
        balance, mesh = self.sharder.model.balance, self.mesh
        if balance is None:
            return {}
        unlabelled = [replace(batch, labels=batch.labels[:0]) for batch in micro_batches]  # Spares the head.
        totals = mesh.sum(balance.count(lambda: self.step.evaluate(unlabelled))) / mesh.tp_size
        loss, load = balance.settle(totals, num_tokens, coefficient(self.source.config) * mesh.gradient_group_size)
        return {"balance_loss": loss, "max_expert_load": load}

    def _prepare(self, step: int) -> _Work:
        samples = self.batches[step]
        by_rank = self.splitter.split(samples)
        everyones = [batch for batches in by_rank for batch in batches]
        counts = sum(map(len, everyones)), sum(map(self._flops, everyones))
        return _Work(step, samples, by_rank[self.mesh.dp_rank], *counts)

    def _seed_dropout(self, step: int) -> None:
        """From the step alone, so that there is no generator state to save. A TP group has to draw alike."""
        entropy = (self.config.seed, step, self.mesh.rank // self.mesh.tp_size)
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def _label_tokens(samples: Sequence[Sample]) -> int:
    return sum(sample.num_label_tokens for sample in samples)


def _rows(samples: Sequence[Sample], most: int = 64) -> str:
    more = f" and {len(samples) - most} more" if len(samples) > most else ""
    return ", ".join(sample.origin for sample in samples[:most]) + more
