"""A model, its data and its optimizer, and what one step does with them. It writes no files."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from meshtune.components.config.schema import Config
from meshtune.components.data.global_batch import GlobalBatches
from meshtune.components.data.sample import Sample
from meshtune.components.data.split import BatchSplitter
from meshtune.components.errors import RunError
from meshtune.components.launch import process
from meshtune.components.model.build import build_empty
from meshtune.components.model.language_model import LanguageModel
from meshtune.components.model.lora import add_adapters, with_adapter_weights
from meshtune.components.model.probe import Probe
from meshtune.components.model.settings import check_positions_fit, dropout_settings
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import tied_names
from meshtune.components.model.weights import initial_weights
from meshtune.components.optim.optimizer import build_optimizer, check_optimizer, set_learning_rate
from meshtune.components.optim.schedule import learning_rate
from meshtune.components.parallel.mesh import build_mesh, local_device
from meshtune.components.parallel.parallelize import needs_process_group, parallelize
from meshtune.components.parallel.rehearsal import rehearse
from meshtune.components.parallel.step import PlainStep, Step
from meshtune.recipes.data import corpus_of

logger = logging.getLogger(__name__)

_TOKEN_BUDGET = {"cpu": 1024, "cuda": 4096}


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    num_tokens: int
    num_label_tokens: int
    num_computed_tokens: int


class Trainer:
    def __init__(self, config: Config, source: ModelSource) -> None:
        self.config, self.source = config, source
        device = local_device()
        use_bf16 = config.precision == "bf16" or (config.precision == "auto" and device.type == "cuda")
        self.dtype = torch.bfloat16 if use_bf16 else torch.float32
        check_optimizer(config.optimizer, device, config.distributed.shards_weights(process.world_size()))

        # Data comes before the process group, so that ranks waiting for its cache cannot time out.
        self.corpus = corpus_of(config, source)
        check_positions_fit(source.config, self.corpus.longest)
        self.batches = GlobalBatches(self.corpus.train, config.step_scheduler.global_batch_size, config.seed)
        self.total_steps = config.step_scheduler.total_steps(self.batches.steps_per_epoch)

        self.mesh = build_mesh(
            config.distributed, config.dist_env, device, needs_process_group(config.distributed, self.dtype)
        )
        probe = Probe(source, device, self.mesh.tp_size, config.peft)
        path = probe.choose_path(self.corpus.longest)
        stock_model = build_empty(source, path.attention)
        self._stock_ties = tied_names(stock_model)
        add_adapters(stock_model, config.peft)
        model = LanguageModel(stock_model, path, device)
        probe.freeze_unused(model)
        plan = rehearse(model, config.distributed, self.mesh, probe)
        self.sharder = parallelize(model, config.distributed, self.mesh, self.dtype, plan)
        self.optimizer = build_optimizer(config.optimizer, self.sharder.trainable.values())
        self.step: Step = PlainStep(self.sharder)

        dropout = dropout_settings(source.config)
        if config.peft and config.peft.dropout:
            dropout.append(f"peft.dropout={config.peft.dropout}")
        if dropout:
            logger.warning(
                "Dropout is on (%s): its masks, and so the results, differ between layouts and micro-batch sizes, "
                "and shared prefixes are computed for each sample. model.overrides can set the model's to 0.",
                ", ".join(dropout),
            )
        self.splitter = self._splitter(flat=path.flat, share_prefixes=not dropout)

    def __str__(self) -> str:
        count = sum(self.sharder.shapes[name].numel() for name in self.sharder.trainable)
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{count:,} parameters for {self.total_steps} steps: {self.mesh}, in {dtype}"

    def load_initial_weights(self) -> None:
        sharder, seed = self.sharder, self.config.seed
        stock_weights = initial_weights(self.source, seed)
        sharder.load(with_adapter_weights(sharder.model.model, stock_weights, self._stock_ties, sharder.shapes, seed))

    def compute_gradients(self, step: int) -> StepResult:
        samples = self.batches[step]
        num_tokens, num_label_tokens = sum(map(len, samples)), _label_tokens(samples)
        if num_label_tokens == 0:
            logger.warning("Step %d has no labelled token, so it changes nothing. Rows: %s", step, _rows(samples))
            return StepResult(0.0, 0.0, num_tokens, 0, 0)

        self._seed_dropout(step)
        micro_batches = self.splitter.split(samples)
        # The gradient group averages, and multiplying by its size makes that a sum.
        scale = self.mesh.gradient_group_size / num_label_tokens
        loss_sum = self.step.forward_backward(micro_batches[self.mesh.dp_rank], scale)
        loss, grad_norm = torch.stack([loss_sum / num_label_tokens, self.sharder.gradient_norm()]).tolist()
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise RunError(
                f"Step {step} has loss {loss} and gradient norm {grad_norm}, so the run stops without applying it. "
                f"Try a lower optimizer.lr, or look at its rows: {_rows(samples)}"
            )
        num_computed_tokens = sum(len(batch) for of_rank in micro_batches for batch in of_rank)
        return StepResult(loss, grad_norm, num_tokens, num_label_tokens, num_computed_tokens)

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

    def _splitter(self, flat: bool, share_prefixes: bool) -> BatchSplitter:
        scheduler, pack_size = self.config.step_scheduler, self.config.packed_sequence.packed_sequence_size
        max_samples = max_tokens = math.inf
        if scheduler.local_batch_size == "auto":
            max_tokens = (scheduler.token_budget or _TOKEN_BUDGET[self.mesh.device.type]) * self.mesh.cp_size
        elif pack_size:
            max_tokens = scheduler.local_batch_size * pack_size
        else:
            max_samples = scheduler.local_batch_size
        return BatchSplitter(self.mesh.dp_size, max_samples, max_tokens, flat, share_prefixes)

    def _seed_dropout(self, step: int) -> None:
        """From the step alone, so that there is no generator state to save. A TP group has to draw alike."""
        entropy = (self.config.seed, step, self.mesh.rank // self.mesh.tp_size)
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def _label_tokens(samples: Sequence[Sample]) -> int:
    return sum(sample.num_label_tokens for sample in samples)


def _rows(samples: Sequence[Sample], most: int = 64) -> str:
    more = f" and {len(samples) - most} more" if len(samples) > most else ""
    return ", ".join(sample.origin for sample in samples[:most]) + more
