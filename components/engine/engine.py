"""A sharded model and its optimizer. Every rank calls every method, with the same global batch."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.config.schema import PeftConfig
from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.data.batching.split import BatchSplitter
from meshtune.components.data.sample import Sample
from meshtune.components.engine.batch import Batch, StepResult
from meshtune.components.engine.layout_check import check_layout
from meshtune.components.engine.probe import Probe
from meshtune.components.engine.replica import Replica
from meshtune.components.engine.scores import CountingHits, Scores, SlopeWeighted
from meshtune.components.engine.starting_weights import starting_weights
from meshtune.components.engine.teacher import Teacher
from meshtune.components.engine.updates import Updates, UpdateSettings
from meshtune.components.errors import UserError
from meshtune.components.launch.allocator import keep_freed_memory
from meshtune.components.model.adapter_weights import without_merging
from meshtune.components.model.bias_balancing import BiasBalancing
from meshtune.components.model.dropout import KeyedDropout
from meshtune.components.model.flops import FlopCounter
from meshtune.components.model.language_model import cross_entropy
from meshtune.components.model.lora import adapts_weights
from meshtune.components.model.patching.rounding import Rounding
from meshtune.components.model.quantization.layers import noting_new_rounding
from meshtune.components.model.seeding import seeded
from meshtune.components.model.settings import dropout_settings
from meshtune.components.model.source import ModelSource
from meshtune.components.optim.optimizer import set_learning_rate
from meshtune.components.parallel.mesh import Mesh
from meshtune.components.parallel.parallelize import parallelize
from meshtune.components.parallel.tensor import feature_cuts

logger = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        source: ModelSource,
        mesh: Mesh,
        distributed: DistributedConfig,
        splitter: BatchSplitter,
        dtype: torch.dtype,
        longest: int,
        compile_blocks: bool,
        peft: PeftConfig | None,
        updates: UpdateSettings | None,
    ) -> None:
        """For samples of up to `longest` tokens, and frozen without `updates`. The weights have no values yet."""
        if updates is None and peft is None and (nf4 := source.nf4 or source.stored_nf4):
            # Merged into weights in NF4, an adapter would be rounded away.
            source, peft = replace(source, nf4=nf4), without_merging(source)
        self._source, self._peft, self.mesh = source, peft, mesh
        probe = Probe(source, mesh.device, mesh.tp_size, peft)
        path = probe.choose_path(longest, dtype)
        # The compiler fuses more than the shortcuts, and would compile each changed block on its own.
        self.model = model = probe.checked_model(replace(path, shortcuts=False) if compile_blocks else path)
        if updates is None:
            model.requires_grad_(False)
        else:
            self.updates = Updates.choose(updates, model.model, source, peft)
        if model.vision:
            is_plain = model.path.shortcuts and not (model.packings or source.rounding)
            model.vision.encodings.note_what_is_frozen(is_plain and mesh.device.type == "cpu" and not mesh.devices)
        rate = updates.router_bias_rate if updates else 0
        self._biases = BiasBalancing(model.model, rate, mesh.device) if rate else None
        self.balanced_biases = self._biases.names if self._biases else []
        self._flops = FlopCounter(model)
        tp_plan, pipeline = check_layout(model, distributed, mesh, probe)
        self.rounding = Rounding(model.model, source.rounding, mesh.device) if source.rounding else None
        if self.rounding:
            cuts = feature_cuts(model.model, self.rounding.layers, tp_plan, mesh.tp) if tp_plan else {}
            self.rounding.apply(model.model, cuts)
        if updates and (dropout_settings(source.config) or (peft and peft.dropout)):
            model.dropout = KeyedDropout(model.model, mesh.device)
        self.own_draws = probe.draws
        """The random functions that the model calls in training whatever its settings are."""
        self.sharder, self.step = parallelize(model, distributed, mesh, dtype, tp_plan, pipeline, compile_blocks)
        self.splitter = replace(splitter, flat=path.flat)
        self.replica = Replica(source, path, peft, self.sharder, self.rounding)
        self._teacher: Teacher | None = None
        self.weights_version = 0
        """Goes up with each update, so that whoever has a copy of the weights can tell that it is stale."""
        trainable = {*self.sharder.trained_names, *(self.updates.frozen if updates else ())}
        self.trainable_names = [name for name in self.sharder.everything if name in trainable]
        """With those that `model.freeze` keeps as they are. They are a part of an adapter all the same."""
        if updates is not None:
            self.optimizer = self.updates.optimizer(self.sharder)
            self._announce_training()
        if count := model.packed_count:
            logger.info("%s frozen parameters are held in NF4.", f"{count:,}")
        if model.balance:
            logger.info("Balance loss with weight %g, over the whole global batch.", model.balance.weight)

    def _announce_training(self) -> None:
        if self.own_draws:
            logger.warning(
                "The model draws random numbers that none of its settings turns off (%s). The results may differ "
                "between layouts and micro-batch sizes.",
                ", ".join(self.own_draws),
            )
        if self.rounding:
            self.rounding.announce()
        if self._peft and self._peft.dropout and adapts_weights(self.model.model):
            logger.warning("peft.dropout leaves out the adapters of fused experts and routers. peft has none for them.")

    def load_initial_weights(self, seed: int) -> None:
        held = self.model.packings
        weights = starting_weights(self.model.model, self.sharder.shapes, held, self._source, self._peft, seed)
        self.sharder.load(noting_new_rounding(weights, held) if self._source.stored_nf4 else weights)

    def learn_from(self, teacher: "Engine") -> None:
        if teacher.model.deferred_head is None:
            raise UserError("its logits are not those of a linear head, so they would all have to be kept.")
        self._teacher = Teacher(teacher.step, self.mesh)
        self.splitter = replace(self.splitter, flat=self.splitter.flat and teacher.splitter.flat)

    def score(self, samples: Sequence[Sample], group_size: int = 1, temperature: float = 1) -> list[Tensor]:
        """The log-probabilities of each sample's labels."""
        scores = Scores(samples, self.mesh, temperature)
        if any(scores.counts):
            self.step.evaluate(self._split(samples, group_size)[self.mesh.dp_rank], scores)
        return scores.gathered()

    def evaluate(self, batch: Batch, count_hits: bool = False) -> dict[str, float]:
        """The sums of a batch that has no `loss` of scores."""
        own = self._split(batch.samples, 1)[self.mesh.dp_rank]
        taught = self._taught(batch, own)
        counting = CountingHits(taught or cross_entropy, self.mesh) if count_hits else None
        sums = {"loss": self.step.evaluate(own, counting or taught or cross_entropy)}
        sums |= (taught.sums() if taught else {}) | (counting.sums() if counting else {})
        return {name: total.item() for name, total in sums.items()}

    def forward_backward(self, batch: Batch, seed: Sequence[int]) -> StepResult:
        """Leaves the gradients of the batch's loss. `seed` is for dropout."""
        by_rank = self._split(batch.samples, batch.group_size)
        own, everyones, tokens = by_rank[self.mesh.dp_rank], list(chain(*by_rank)), sum(map(len, batch.samples))
        if self._biases:
            self._biases.reset()
        if not everyones:  # No label asks for a pass.
            self.sharder.set_zero_gradients()
            return StepResult(0.0, 0.0, tokens, 0, 0, 0, {})
        score = partial(self.score, group_size=batch.group_size, temperature=batch.temperature)
        weighted = SlopeWeighted(batch, everyones, self.mesh, score) if batch.loss else None
        taught = self._taught(batch, own)
        # The gradient group averages, and multiplying by its size makes that a sum. FP8 rounds gradients on their way,
        # and only a power of two leaves that as it is.
        ranks = self.mesh.gradient_group_size
        factor = ranks & -ranks if self.rounding and self.rounding.is_fp8 else ranks
        if self.model.dropout:
            self.model.dropout.seed = seed
        with self._seeded(seed):
            routing = self._count_routing(own, tokens, factor)
            loss_sum = self.step.forward_backward(own, factor / batch.denominator, weighted or taught or cross_entropy)
        if factor != ranks:
            self.sharder.scale_gradients(ranks / factor)
        measured = {"loss": loss_sum / batch.denominator, "grad_norm": self.sharder.gradient_norm(), **routing}
        measured |= {name: total / batch.denominator for name, total in taught.sums().items()} if taught else {}
        labels = sum(sample.num_label_tokens for sample in batch.samples)
        counts = tokens, labels, sum(map(len, everyones)), sum(map(self._flops, everyones))
        # For cross-entropy, this is the first time that the host waits for a GPU.
        metrics = dict(zip(measured, torch.stack(list(measured.values())).tolist(), strict=True))
        metrics |= weighted.means() if weighted else {}
        return StepResult(metrics.pop("loss"), metrics.pop("grad_norm"), *counts, metrics)

    def update(self, learning_rate: float, gradient_scale: float, seed: Sequence[int]) -> None:
        if gradient_scale != 1:
            self.sharder.scale_gradients(gradient_scale)
        set_learning_rate(self.optimizer, learning_rate)
        with self._seeded(seed):  # For an optimizer that draws.
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.sharder.after_update()
        if self._biases:
            self._biases.update(self.sharder.tensors, self.mesh.sum)  # A TP group's copies change no sign.
        self.weights_version += 1

    def _split(self, samples: Sequence[Sample], group_size: int) -> list[list[MicroBatch]]:
        if self.mesh.device.type == "cpu":
            keep_freed_memory()  # Only from the first pass on: what loading has freed should go back to the system.
        by_rank = self.splitter.split(samples, group_size)
        if vision := self.model.vision:
            vision.encodings.start_batch()
            vision.processor.prefetch(one.images for batch in by_rank[self.mesh.dp_rank] for one in batch.pictured)
        return by_rank

    def _taught(self, batch: Batch, micro_batches: list[MicroBatch]) -> Teacher | None:
        if batch.divergence is None:
            return None
        assert self._teacher is not None
        return self._teacher.prepare(micro_batches, batch.divergence)

    def _count_routing(self, micro_batches: list[MicroBatch], tokens: int, scale: int) -> dict[str, Tensor]:
        if self.model.balance is None:
            return {}
        unlabelled = [replace(batch, requests=batch.requests[:0]) for batch in micro_batches]  # Spares the head.
        # With the masks of the pass that trains, so that it counts the choices that are made there.
        passes = partial(self.step.evaluate, unlabelled, training=self.model.dropout is not None)
        return self.model.balance.count(passes, self.mesh.total, tokens, scale)

    def _seeded(self, seed: Sequence[int]) -> AbstractContextManager[None]:
        """Seeded anew each time, there is no generator state to save. A TP group has to draw alike."""
        number = int(np.random.SeedSequence([*seed, self.mesh.rank // self.mesh.tp_size]).generate_state(1)[0])
        return seeded(number, self.mesh.device)
