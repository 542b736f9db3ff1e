"""The module that a sharder wraps: a micro-batch goes in, and its summed loss comes out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from meshtune.components.data.micro_batch import MicroBatch
from meshtune.components.loss.cross_entropy import cross_entropy_sum
from meshtune.components.loss.objective import Objective
from meshtune.components.model.attention import FLAT_ATTENTION, TokenLayout
from meshtune.components.model.head import DeferredHead
from meshtune.components.model.structure import output_head


@dataclass(frozen=True)
class ForwardPath:
    """How the model is run. Every choice gives the same result; the defaults are the fastest."""

    attention: str = FLAT_ATTENTION
    """Ours, for flat micro-batches, or one of transformers', for one sample at a time."""
    fused_head: bool = True

    @property
    def flat(self) -> bool:
        return self.attention == FLAT_ATTENTION


def whole_batch(batch: MicroBatch) -> tuple[MicroBatch, TokenLayout]:
    return batch, TokenLayout(batch.segments)


class LanguageModel(nn.Module):
    def __init__(
        self, model: PreTrainedModel, path: ForwardPath, device: torch.device, objective: Objective = cross_entropy_sum
    ) -> None:
        super().__init__()
        self.model = model
        self.path = path
        self.device = device
        self.objective = objective
        self.deferred_head = DeferredHead(output_head(model)) if path.fused_head else None
        self.local_share: Callable[[MicroBatch], tuple[MicroBatch, TokenLayout]] = whole_batch
        """The tokens that this rank runs. Axes that split the sequence replace it."""

    def forward(self, batch: MicroBatch) -> Tensor:
        batch, layout = self.local_share(batch)
        forward = partial(self.model, input_ids=self._on_device(batch.input_ids)[None], use_cache=False)
        if self.path.flat:
            forward = partial(forward, position_ids=self._on_device(batch.positions)[None], token_layout=layout)
        indices, targets, weights = self._on_device(batch.labels.T)
        logits = self.deferred_head.run(forward, indices) if self.deferred_head else forward().logits[0, indices]
        return self.objective(logits, targets, weights)

    def _on_device(self, array: NDArray[np.int64]) -> Tensor:
        tensor = torch.from_numpy(np.array(array, order="C"))
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
