"""What the start-up trials need of a model that is given images."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from meshtune.components.data.images import ImageProcessor
from meshtune.components.data.sample import IGNORE_INDEX, Sample, tokens_of
from meshtune.components.errors import UserError
from meshtune.components.model.settings import settings
from meshtune.components.model.source import ModelSource
from meshtune.components.model.tower import tower_parts

# Far from square, which is the fewest tiles for a processor that scales every image up.
_SIZES = (160, 40), (30, 120)


def samples(source: ModelSource, processor: ImageProcessor) -> list[Sample]:
    """Two images behind the same text, and one of them behind another."""
    from PIL import Image

    assert source.tokenizer is not None
    generator, special = np.random.default_rng(0), source.tokenizer.added_tokens_decoder
    words = np.setdiff1d(np.arange(min(source.vocab_size, len(source.tokenizer))), list(special))
    first, second = (Image.fromarray(generator.integers(0, 256, (*size[::-1], 3), np.uint8)) for size in _SIZES)
    text, found = generator.choice(words, 24).tolist(), []
    for before, picture, after in (
        (text[:3], first, text[3:12]),
        (text[:3], second, text[3:9]),
        (text[12:17], first, text[17:]),
    ):
        ids, images = processor.expand([*before, *processor.placeholder_ids, *after], [picture])
        found.append(
            Sample(ids, np.where(np.arange(len(ids)) > len(ids) - len(after), ids, IGNORE_INDEX), images=images)
        )
    return found


def refuse_cross_attention(config: PreTrainedConfig) -> None:
    if any(value and name.startswith(("cross_attention_layers", "cross_layer")) for _, name, value in settings(config)):
        raise UserError("model: it reads images by cross-attention, which meshtune does not train. Choose another.")


@torch.no_grad()
def check_causal(model: nn.Module, inputs: dict[str, Any], logits: Tensor) -> None:
    """`logits` are what the model makes of `inputs`. Another last token has to leave the earlier ones alone."""
    ids = inputs["input_ids"].clone()
    ids[0, -1] = ids[0, 0]
    changed = model(**inputs | {"input_ids": ids}).logits
    if logits.shape[1] != ids.shape[1] or not torch.allclose(logits[0, -2], changed[0, -2], atol=1e-4, rtol=1e-3):
        raise UserError("model: beside an image, it does not predict each token from those before. Choose another.")


def tower_rows(model: nn.Module, sample: Sample, inputs: dict[str, Any]) -> dict[str, float]:
    """Leaves its hooks on the model."""
    rows: Counter[str] = Counter()

    def count(name: str, _layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        rows[name] += given[0].shape[:-1].numel()

    for prefix, part in tower_parts(model).items():
        for name, layer in part.named_modules(prefix=prefix):
            if type(layer) is nn.Linear:
                layer.register_forward_pre_hook(partial(count, name))
    model(**inputs)
    return {name: total / tokens_of(sample.images) for name, total in rows.items()}
