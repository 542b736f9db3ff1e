"""Replies to one batch of requests, which are sorted by their prompts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from meshtune.components.data.batching.micro_batch import MicroBatch, Segment
from meshtune.components.data.batching.prefix_tree import flatten
from meshtune.components.data.sample import Sample
from meshtune.components.errors import UserError, first_line
from meshtune.components.generation.cache import KeyValueCache
from meshtune.components.generation.draws import Draws
from meshtune.components.generation.requests import Decoding, Reply, Request
from meshtune.components.loss.lazy_logits import LazyLogits, logits_in_chunks, transformed
from meshtune.components.model.forward_context import ForwardContext, on_device
from meshtune.components.model.language_model import LanguageModel


def with_shared_prompts(model: LanguageModel, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
    """For a model on the fast path. The prompts are one prefix tree, and each later pass is one flat run of tokens."""
    groups = [list(same) for _, same in groupby(requests, lambda request: request.prompt_key)]
    prompts = [group[0].prompt for group in groups]
    prompt_of = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    # With a label after every token, the tree says where each one lies.
    labelled = [Sample(one.prompt, np.zeros(len(one.prompt) + 1, np.int64), images=one.images) for one, *_ in groups]
    tree = flatten([(sample, 0) for sample in labelled], True, whole=True)
    ends = np.cumsum([len(ids) for ids in prompts])
    paths, longest = np.split(tree.requests[:, 0], ends[:-1]), max(request.limit for request in requests)
    cache, draws = KeyValueCache(paths, prompt_of, longest - 1, model.device), Draws(requests, decoding)

    tree = replace(tree, requests=tree.requests[ends - 1])
    context = ForwardContext(tree.segments)
    logits = _logits(model, tree, context, cache.fill)[on_device(tree.label_rows[prompt_of], model.device)]
    shifts = context.position_shifts[tree.requests[prompt_of, 0]]
    rows = np.arange(len(requests))
    while True:
        tokens, goes_on = draws.extend(rows, logits)
        if not goes_on.any():
            return draws.replies()
        order = cache.advance(goes_on)
        rows, each = rows[order], np.arange(len(order))
        requested = np.stack([each, 0 * each, each], 1)
        positions = cache.positions + shifts[rows]
        batch = MicroBatch(tokens[order], positions, (Segment(len(rows)),), requested, np.ones_like(each))
        logits = _logits(model, batch, ForwardContext(batch.segments), cache.attend)


def _logits(model: LanguageModel, batch: MicroBatch, context: ForwardContext, cache: Any) -> Tensor:
    context.cache = cache
    return model(batch, context, _computed)


def _computed(logits: Tensor | LazyLogits, _batch: MicroBatch) -> Tensor:
    if isinstance(logits, Tensor):
        return logits
    ((_, found),) = logits_in_chunks(logits.hidden, logits.own_head(), logits.compiled, len(logits.hidden))
    return found if logits.transform == (1, None) else transformed(found, *logits.transform)


def with_stock_generate(model: LanguageModel, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
    """For any other model. The prompts are equally long, because not every model is blind to padding.

    One with images comes alone.
    """
    draws, rows = Draws(requests, decoding), np.arange(len(requests))

    def choose(_ids: Tensor, logits: Tensor) -> Tensor:
        nonlocal rows
        chosen, own = torch.zeros_like(logits), on_device(rows, logits.device)
        tokens, goes_on = draws.extend(rows, logits[own]) if len(rows) else (rows, rows)
        chosen[own, on_device(tokens, logits.device)] = 1
        rows = rows[goes_on]
        return chosen

    # From scratch, so that a repetition penalty or the like does not bend the replies.
    model.model.generation_config = GenerationConfig(eos_token_id=list(decoding.stop_ids) or None, pad_token_id=0)
    ids = on_device(np.stack([request.prompt for request in requests]), model.device)
    first = requests[0]
    of_images = model.vision.inputs(first.prompt, first.images) if model.vision and first.images else {}
    try:
        model.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max(request.limit for request in requests),
            logits_processor=LogitsProcessorList([choose]),
            **of_images,
        )
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"model: transformers cannot generate with it: {first_line(error)}") from error
    return draws.replies()


def generates_in_batches(model: LanguageModel, dtype: torch.dtype) -> bool:
    """Whether stock `generate` keeps a batch's rows apart. RWKV's does not."""
    requests = [Request(np.arange(3) + 3 * row + 4, 3, (row,)) for row in range(2)]
    together = with_stock_generate(model, requests, Decoding((), temperature=1))
    alone = [with_stock_generate(model, [request], Decoding((), temperature=1))[0] for request in requests]
    gaps = [np.subtract(one.log_probs, other.log_probs) for one, other in zip(together, alone, strict=True)]
    return bool(np.abs(gaps).max() < (1e-4 if dtype == torch.float32 else 0.1))
