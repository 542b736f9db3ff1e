"""The built-in sampler. The ranks share the requests out, and each has the whole model for its own."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from meshtune.components.data.batching.sharing import shared_length
from meshtune.components.data.progress import progress
from meshtune.components.engine.replica import Replica
from meshtune.components.generation.decoding import generates_in_batches, with_shared_prompts, with_stock_generate
from meshtune.components.generation.requests import Decoding, Reply, Request
from meshtune.components.launch import process
from meshtune.components.launch.memory import total_memory
from meshtune.components.model.settings import layer_overrides, setting

logger = logging.getLogger(__name__)

# More replies at a time are no faster.
MOST_REPLIES = {"cpu": 256, "cuda": 1024}
_SHARE_OF_MEMORY = 1 / 8


class Costs(NamedTuple):
    """Bytes, from a model's config."""

    cached_token: int
    prompt_token: int
    """One layer's activations in the pass over the prompts."""
    reply: int
    """Its logits, and what a draw makes of them."""

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype) -> "Costs":
        text = config.get_text_config()

        def size(*names: str, default: int) -> int:
            of_layers = [layer.get(name) for layer in layer_overrides(text).values() for name in names]
            found = [setting(text, name) for name in names] + of_layers
            return max((value for value in found if isinstance(value, int) and value > 0), default=default)

        hidden, heads = size("hidden_size", default=1), size("num_attention_heads", default=1)
        head = size("head_dim", "qk_head_dim", "v_head_dim", default=hidden // heads)
        cached = 2 * size("num_hidden_layers", default=1) * size("num_key_value_heads", default=heads) * head
        activations = 6 * hidden + 3 * size("intermediate_size", default=4 * hidden)
        return cls(cached * dtype.itemsize, activations * dtype.itemsize, 20 * text.vocab_size)

    def of_batch(self, prompts: int, longest: int, common: int, replies: int, new_tokens: int) -> int:
        in_prompts = common + prompts * (longest - common)
        return in_prompts * (self.cached_token + self.prompt_token) + replies * (
            new_tokens * self.cached_token + self.reply
        )


def default_budget(device: torch.device) -> float:
    """Of all memory and not of what is free, so that a resumed run forms the same batches, and rounds alike."""
    return _SHARE_OF_MEMORY * total_memory(device, process.local_world_size())


class LocalSampler:
    def __init__(self, replica: Replica, memory_gib: float | None = None, shows_progress: bool = False) -> None:
        self._replica, self._mesh, self._shows_progress = replica, replica.sharder.mesh, shows_progress
        self._costs = Costs.of(replica.source.config, replica.sharder.dtype)
        self._budget = memory_gib * 2**30 if memory_gib else default_budget(self._mesh.device)
        self._is_fast, self._most_replies = replica.path.flat, MOST_REPLIES[self._mesh.device.type]
        self._is_tried = self._is_fast
        if not self._is_fast:
            logger.warning(
                "Replies come from transformers' own generate, because this model does not take the fast path. That "
                "shares no prompt, and batches only prompts of one length, so it is several times slower."
            )

    @torch.no_grad()
    def replies(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        def place(index: int) -> tuple[int, bytes]:
            return 0 if self._is_fast else len(requests[index].prompt), requests[index].prompt_key

        order, rank, ranks = sorted(range(len(requests)), key=place), self._mesh.rank, self._mesh.world_size
        own = [requests[index] for index in order[len(order) * rank // ranks : len(order) * (rank + 1) // ranks]]
        decode = with_shared_prompts if self._is_fast else with_stock_generate
        with self._replica.filled() as model:
            if not self._is_tried and not generates_in_batches(model, self._replica.sharder.dtype):
                logger.warning("transformers' generate gives this model other replies in a batch, so each runs alone.")
                self._most_replies = 1
            self._is_tried = True
            found = (reply for batch in self._batches(own) for reply in decode(model, batch, decoding))
            replies = list(progress(found, "replies", lambda: len(own)) if self._shows_progress else found)
        by_index = dict(zip(order, (reply for of_rank in self._mesh.share(replies) for reply in of_rank), strict=True))
        return [by_index[index] for index in range(len(requests))]

    def _batches(self, requests: list[Request]) -> Iterator[list[Request]]:
        start = 0
        while start < len(requests):
            first, end = requests[start], start + 1
            prompts, longest, new_tokens = 1, len(first.prompt), first.limit
            for request in requests[end : start + self._most_replies]:
                prompts += not self._is_fast or request.prompt_key != requests[end - 1].prompt_key
                longest, new_tokens = max(longest, len(request.prompt)), max(new_tokens, request.limit)
                common = shared_length(first.prompt, request.prompt, first.images, request.images) * self._is_fast
                fits = self._costs.of_batch(prompts, longest, common, end + 1 - start, new_tokens) <= self._budget
                is_alike = longest == len(first.prompt) and not (first.images or request.images)
                if not fits or not (self._is_fast or is_alike):
                    break
                end += 1
            yield requests[start:end]
            start = end
