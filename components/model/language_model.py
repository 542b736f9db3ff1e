"""The module that a sharder wraps: a micro-batch goes in, and its summed loss comes out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from meshtune.components.config.schema import PeftConfig
from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.loss.cross_entropy import cross_entropy_sum
from meshtune.components.loss.lazy_logits import LazyLogits
from meshtune.components.model.attention import FLAT_ATTENTION
from meshtune.components.model.balance import BalanceLoss
from meshtune.components.model.build import build_empty
from meshtune.components.model.dropout import KeyedDropout
from meshtune.components.model.forward_context import ForwardContext, on_device, using_context
from meshtune.components.model.patching import take_shortcuts
from meshtune.components.model.patching.head import DeferredHead, output_during
from meshtune.components.model.patching.stages import Stage
from meshtune.components.model.quantization.layers import packings
from meshtune.components.model.quantization.packing import Packing
from meshtune.components.model.settings import has_rope
from meshtune.components.model.source import ModelSource
from meshtune.components.model.structure import output_head, scalar_head
from meshtune.components.model.vision import Vision


@dataclass(frozen=True)
class ForwardPath:
    """How the model is run. Every choice gives the same result; the defaults are the fastest on the CPU."""

    attention: str = FLAT_ATTENTION
    """Ours, for flat micro-batches, or one of transformers', for one sample at a time."""
    fused_head: bool = True
    shortcuts: bool = True
    compiled: bool = False
    """Whether attention, the shortcuts and the loss use compiled kernels. Those have trials of their own."""

    @property
    def flat(self) -> bool:
        return self.attention == FLAT_ATTENTION


Objective = Callable[[Tensor | LazyLogits, MicroBatch], Tensor]
"""A summed loss, from the logits of each row of the micro-batch's `labels`. A scalar head gives one number each."""


def cross_entropy(logits: Tensor | LazyLogits, batch: MicroBatch) -> Tensor:
    return cross_entropy_sum(logits, *on_device(batch.labels[:, 1:].T, logits.device))


class LanguageModel(nn.Module):
    def __init__(self, model: PreTrainedModel, path: ForwardPath, device: torch.device) -> None:
        super().__init__()
        self.model, self.path, self.device = model, path, device
        self.packings: dict[str, Packing] = {}
        """The weights that are to be held in NF4."""
        self.deferred_head = (
            DeferredHead(output_head(model), path.compiled) if path.fused_head and not scalar_head(model) else None
        )
        self.balance = BalanceLoss.of(model, device)
        self.dropout: KeyedDropout | None = None
        """That of a model that trains."""
        self.vision: Vision | None = None
        """That of a model that is given images."""
        if path.shortcuts:
            take_shortcuts(model, path.compiled)

    @property
    def packed_count(self) -> int:
        return sum(packing.shape.numel() for packing in self.packings.values())

    def train(self, mode: bool = True) -> Self:
        """Samples share what a tower makes of an image, so it has no dropout and keeps no batch statistics."""
        super().train(mode)
        for part in self.vision.parts.values() if self.vision else ():
            part.eval()
        return self

    def forward(
        self,
        batch: MicroBatch,
        context: ForwardContext | None = None,
        objective: Objective = cross_entropy,
        stage: Stage | None = None,
        received: Tensor | None = None,
    ) -> Tensor:
        """A pipeline stage other than the last returns its hidden states instead."""
        context = context or ForwardContext(batch.segments)
        context.block_sparse, context.occurrences = self.path.compiled, batch.occurrences
        if self.dropout and self.training:
            self.dropout.start(batch, context)
        # Token 0 is always among them, so that no tensor is empty.
        if len(predicting := np.union1d(batch.labels[:, 0], 0)) < 0.9 * len(batch):
            context.predicting = on_device(predicting, self.device)
        forward = partial(self.model, input_ids=on_device(batch.input_ids, self.device)[None], use_cache=False)
        # Left to count for itself, RoPE would take a lone sample's padding for part of its length. With images it
        # has to count, because given positions would replace those of M-RoPE.
        if self.path.flat or (len(batch.segments) > 1 and has_rope(self.model.config) and not batch.pictured):
            forward = partial(forward, position_ids=on_device(batch.positions, self.device)[None])
        if self.vision:
            forward = partial(self.vision.run, forward, batch, context, self.path.flat, received is None)
            received = None if received is None else self.vision.anchored(received)
        if stage is not None:
            forward = partial(stage.run, self.model, forward, received)
        if stage is None or stage.is_last:
            forward = partial(self._loss, forward, batch, objective)
        with using_context(context):
            return self.balance.attached_to(forward) if self.balance else forward()

    def _loss(self, forward: Callable[[], Any], batch: MicroBatch, objective: Objective) -> Tensor:
        indices = on_device(batch.labels[:, 0], self.device)
        if self.deferred_head:
            return objective(self.deferred_head.run(forward, indices), batch)
        if head := scalar_head(self.model):
            return objective(output_during(forward, head)[0, indices, 0], batch)
        return objective(forward().logits[0, indices], batch)


def build_model(source: ModelSource, path: ForwardPath, peft: PeftConfig | None, device: torch.device) -> LanguageModel:
    """For a run, for its estimate and for its small copy alike. The weights are still on the meta device."""
    model = build_empty(source, peft, path.attention)
    built = LanguageModel(model, path, device)
    built.packings = packings(model, source.nf4, peft)
    built.vision = Vision(model, source.images, device) if source.images else None
    return built.train()
