"""The module that a sharder wraps: a micro-batch goes in, and its summed loss comes out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from meshtune.components.data.batching.micro_batch import MicroBatch
from meshtune.components.loss.cross_entropy import cross_entropy_sum
from meshtune.components.loss.objective import Objective
from meshtune.components.model.attention import FLAT_ATTENTION
from meshtune.components.model.balance import Balance, also_minimising, coefficient, turn_off_own_loss
from meshtune.components.model.forward_context import ForwardContext, on_device, using_context
from meshtune.components.model.patching import take_shortcuts
from meshtune.components.model.patching.head import DeferredHead
from meshtune.components.model.patching.stages import Stage
from meshtune.components.model.settings import has_rope
from meshtune.components.model.structure import output_head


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


def whole_batch(batch: MicroBatch) -> tuple[MicroBatch, ForwardContext]:
    return batch, ForwardContext(batch.segments)


class LanguageModel(nn.Module):
    def __init__(
        self, model: PreTrainedModel, path: ForwardPath, device: torch.device, objective: Objective = cross_entropy_sum
    ) -> None:
        super().__init__()
        self.model = model
        self.path = path
        self.device = device
        self.objective = objective
        self.deferred_head = DeferredHead(output_head(model), path.compiled) if path.fused_head else None
        self.balance = Balance(model, device) if coefficient(model.config) else None
        turn_off_own_loss(model.config)  # That one would balance each micro-batch by itself.
        if path.shortcuts:
            take_shortcuts(model, path.compiled)
        self.local_share: Callable[[MicroBatch], tuple[MicroBatch, ForwardContext]] = whole_batch
        """The tokens that this rank runs. Axes that split the sequence replace it."""

    def forward(self, batch: MicroBatch, stage: Stage | None = None, received: Tensor | None = None) -> Tensor:
        """A pipeline stage other than the last returns its hidden states instead."""
        batch, layout = self.local_share(batch)
        layout.block_sparse = self.path.compiled
        # Token 0 is always among them, so that no tensor is empty.
        if len(predicting := np.union1d(batch.labels[:, 0], 0)) < 0.9 * len(batch):
            layout.predicting = on_device(predicting, self.device)
        forward = partial(self.model, input_ids=on_device(batch.input_ids, self.device)[None], use_cache=False)
        # Left to count for itself, RoPE would take a lone sample's padding for part of its length.
        if self.path.flat or (len(batch.segments) > 1 and has_rope(self.model.config)):
            forward = partial(forward, position_ids=on_device(batch.positions, self.device)[None])
        if stage is not None:
            forward = partial(stage.run, self.model, forward, received)
        if self.balance:
            layout.occurrences = on_device(batch.occurrences.astype(np.float32), self.device)
        side_losses: list[Tensor] = []
        layout.side_losses = side_losses
        with using_context(layout):
            output = forward() if stage is not None and not stage.is_last else self._loss(forward, batch)
        layout.side_losses = None
        return also_minimising(output, side_losses)

    def _loss(self, forward: Callable[[], Any], batch: MicroBatch) -> Tensor:
        indices, targets, weights = on_device(batch.labels.T, self.device)
        logits = self.deferred_head.run(forward, indices) if self.deferred_head else forward().logits[0, indices]
        return self.objective(logits, targets, weights)
