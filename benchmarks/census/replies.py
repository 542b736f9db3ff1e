"""The sampler's replies beside those of stock transformers, which gets one prompt at a time."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from meshtune.components.engine.engine import Engine
from meshtune.components.generation.requests import Decoding, Request
from meshtune.components.generation.sampler import LocalSampler

_PROMPTS = ([5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 20, 21], [5, 6, 7, 20, 21], [5, 30, 31, 32, 33], [5, 40])
_LIMITS = (8, 3, 6, 8, 8)
_TOLERANCE = 1e-4


@torch.no_grad()
def difference_from_stock(engine: Engine, folder: Path, use_cache: bool) -> str | None:
    sampler, stock = LocalSampler(engine.replica), _stock(folder, use_cache)
    requests = [Request(np.array(ids), _LIMITS[row], (row,)) for row, ids in enumerate(_PROMPTS)]
    for request, reply in zip(requests, sampler.replies(requests, Decoding(())), strict=True):
        if reply.ids != (expected := _greedy(stock, request)):
            return f"the greedy reply is {reply.ids}, and that of stock generate {expected}"
    # A random model's greedy reply may be one token over and over, which shows little.
    sampled = sampler.replies(requests, Decoding((), 1)) if engine.replica.path.flat else []
    for request, reply in zip(requests, sampled, strict=False):
        logits = stock(torch.tensor([[*request.prompt, *reply.ids]]), use_cache=False).logits[0]
        expected = logits[len(request.prompt) - 1 : -1].log_softmax(1)[range(len(reply.ids)), reply.ids]
        if not (gap := (expected - torch.tensor(reply.log_probs)).abs().max()) < _TOLERANCE:
            return f"a sampled token's log-probability is off by {gap:.1e}"
    return None


def stock_reply(folder: Path, use_cache: bool) -> list[int] | None:
    try:
        return _greedy(_stock(folder, use_cache), Request(np.array(_PROMPTS[0]), _LIMITS[0], (0,)))
    except Exception:  # Whatever it raises, it has no reply.
        return None


def _stock(folder: Path, use_cache: bool) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model.generation_config = GenerationConfig(pad_token_id=0, use_cache=use_cache)
    return model


def _greedy(model: Any, request: Request) -> list[int]:
    ids = torch.tensor(request.prompt)[None]
    found = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=request.limit)
    return found[0, ids.shape[1] :].tolist()
