"""What the start-up trials need of a model that is given images."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from meshtune.components.data.images import ImageProcessor
from meshtune.components.data.sample import IGNORE_INDEX, Sample
from meshtune.components.errors import UserError
from meshtune.components.model.settings import settings
from meshtune.components.model.source import ModelSource
from meshtune.components.model.tower import tower_parts
from meshtune.components.model.vision import model_inputs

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


@torch.no_grad()
def examine(model: Any, processor: ImageProcessor, sample: Sample) -> dict[str, float]:
    """Refuses a model that cannot be trained on images. Returns each tower layer's rows for each image token."""
    if any(
        value and name.startswith(("cross_attention_layers", "cross_layer"))
        for _, name, value in settings(model.config)
    ):
        raise UserError("model: it reads images by cross-attention, which meshtune does not train. Choose another.")
    rows: Counter[str] = Counter()
    inputs = model_inputs(processor, sample.input_ids, sample.images, model.dtype, model.device)
    ids = torch.tensor(sample.input_ids, device=model.device)[None]
    with ExitStack() as hooks:
        for prefix, part in tower_parts(model).items():
            for name, layer in part.eval().named_modules(prefix=prefix):
                if type(layer) is nn.Linear:
                    count = lambda _, given, name=name: rows.update({name: given[0].shape[:-1].numel()})  # noqa: E731
                    hooks.enter_context(layer.register_forward_pre_hook(count))
        logits = model(input_ids=ids, use_cache=False, **inputs).logits
    if logits.ndim == 3:
        ids[0, -1] = ids[0, 0]
        changed = model(input_ids=ids, use_cache=False, **inputs).logits
        if logits.shape[1] != len(sample) or not torch.allclose(logits[0, -2], changed[0, -2], atol=1e-4, rtol=1e-3):
            raise UserError("model: beside an image, it does not predict each token from those before. Choose another.")
    return {name: count / sum(image.stop - image.start for image in sample.images) for name, count in rows.items()}
