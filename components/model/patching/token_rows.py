"""An embedding or a head in which some tokens' rows come from a small trained weight, and the others stay frozen.

peft's layer for this copies the whole table in each pass, takes the whole table's gradient, and renames the weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshtune.components.loss.lazy_logits import Rows
from meshtune.components.model.forward_context import on_device

TOKEN_ROWS = "lora_token_rows"
"""The weight's name in its module. By it, the weight counts as an adapter's."""


def replace_rows(layer: Any, tokens: Sequence[int], values: nn.Parameter) -> None:
    layer.register_parameter(TOKEN_ROWS, values)
    layer.row_tokens = np.array(tokens, np.int64)
    layer.first_token = 0  # That of the table's first row, until tensor parallelism cuts it.
    layer.forward = _embedding_forward(layer) if isinstance(layer, nn.Embedding) else _head_forward(layer)


def rows_of(layer: Any) -> Rows | None:
    return Rows(layer.row_tokens, getattr(layer, TOKEN_ROWS)) if hasattr(layer, "row_tokens") else None


def _embedding_forward(layer: Any) -> Any:
    forward, tokens = layer.forward, layer.row_tokens.tolist()
    padding_slot = tokens.index(layer.padding_idx) if layer.padding_idx in tokens else None

    def look_up(slots: Tensor) -> Tensor:
        """With the layer's own forward, which may scale."""
        table, padding = layer._parameters["weight"], layer.padding_idx
        layer._parameters["weight"], layer.padding_idx = getattr(layer, TOKEN_ROWS), padding_slot
        try:
            return forward(slots)
        finally:
            layer._parameters["weight"], layer.padding_idx = table, padding

    def wrapped(input_ids: Tensor) -> Tensor:
        slot_of = input_ids.new_full([layer.num_embeddings], -1)
        slot_of[on_device(layer.row_tokens, input_ids.device)] = torch.arange(len(tokens), device=input_ids.device)
        slots = slot_of[input_ids + layer.first_token]
        return torch.where(slots[..., None] >= 0, look_up(slots.clamp(min=0)), forward(input_ids))

    return wrapped


def _head_forward(layer: Any) -> Any:
    """For a model that computes its full logits. The fused loss reads `rows_of` instead."""
    forward = layer.forward

    def wrapped(hidden: Tensor) -> Tensor:
        logits = forward(hidden)
        places, values = Rows(layer.row_tokens, getattr(layer, TOKEN_ROWS)).within(layer.first_token, logits.shape[-1])
        own = nn.functional.linear(hidden, values, None if layer.bias is None else layer.bias[places])
        return logits.index_copy(-1, places, own)

    return wrapped
