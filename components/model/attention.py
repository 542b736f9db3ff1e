"""Causal attention over a flat micro-batch, one segment at a time, so that no work goes to masked-out pairs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from meshtune.components.data.micro_batch import Segment
from meshtune.components.model.structure import UnsupportedModelError

FLAT_ATTENTION = "meshtune_flat"
# Where a mask is needed, it spans this many queries at a time.
QUERY_TILE = 256
# A segment attends to its own copy of a shared prefix. Beyond this, the copy is made again in the backward pass
# instead of being kept, so that memory follows the tokens that are computed.
_KEYS_KEPT_PER_QUERY = 4
# Arguments that models pass to every attention function, and that do not change its result.
_INERT = {"position_ids", "use_cache", "cache_position", "output_attentions", "output_hidden_states"}
_INERT |= {"output_router_logits", "return_dict", "logits_to_keep", "deterministic"}


class Span(NamedTuple):
    """Tokens `start` to `stop` of a segment."""

    segment: int
    start: int
    stop: int


class TokenLayout:
    """Which tokens this rank has queries for, and how it gets everyone's keys and values. By default it has all."""

    def __init__(
        self,
        segments: Sequence[Segment],
        spans: Sequence[Span] | None = None,
        gather: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda key, value: (key, value),
    ) -> None:
        self.segments = segments
        self.spans = spans or [Span(index, 0, segment.length) for index, segment in enumerate(segments)]
        self.gather = gather
        self._masks: dict[int | None, Tensor] = {}

    def lineage(self, segment: int) -> list[int]:
        """The segment's ancestors from the root on, and itself."""
        lineage = [segment]
        while (parent := self.segments[lineage[-1]].parent) is not None:
            lineage.append(parent)
        return lineage[::-1]

    def mask(self, query: Tensor, key_count: int, window: int | None) -> Tensor:
        """The additive mask for queries that are the last of the keys.

        It is a corner of one strip that all tiles and layers share. Autograd keeps every mask until the backward
        pass, so separate ones would add up to a dense sequence-by-sequence matrix.
        """
        strip = self._masks.get(window)
        if strip is None or strip.shape[1] < key_count:
            keys_from_end = torch.arange(2 * key_count - 1, -1, -1, device=query.device)
            queries_from_end = torch.arange(QUERY_TILE - 1, -1, -1, device=query.device)[:, None]
            hidden = keys_from_end < queries_from_end
            if window is not None:
                hidden |= keys_from_end >= queries_from_end + window
            strip = self._masks[window] = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return strip[-query.shape[2] :, -key_count:]


class _Options(NamedTuple):
    scale: float
    dropout: float
    window: int | None
    cap: float | None


def flat_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    token_layout: TokenLayout | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """An implementation of transformers' `AttentionInterface`. Tensors are [1, heads, tokens, head size]."""
    if token_layout is None:
        raise UnsupportedModelError("the model does not pass extra arguments on to its attention")
    if attention_mask is not None or is_causal is False:
        raise UnsupportedModelError("the model's attention has a mask of its own")
    if unknown := [name for name, argument in others.items() if argument is not None and name not in _INERT]:
        raise UnsupportedModelError(f"the model's attention takes {', '.join(unknown)}")

    options = _Options(query.shape[-1] ** -0.5 if scaling is None else scaling, dropout, sliding_window, softcap)
    lengths = [segment.length for segment in token_layout.segments]
    keys, values = (states.split(lengths, dim=2) for states in token_layout.gather(key, value))

    outputs = []
    queries = query.split([span.stop - span.start for span in token_layout.spans], dim=2)
    for span, span_query in zip(token_layout.spans, queries, strict=True):
        lineage = token_layout.lineage(span.segment)
        attend = partial(_attend_to_pieces, options, token_layout, lengths[span.segment] - span.stop)
        if sum(lengths[ancestor] for ancestor in lineage[:-1]) > _KEYS_KEPT_PER_QUERY * max(16, span_query.shape[2]):
            attend = partial(checkpoint, attend, use_reentrant=False)
        outputs += attend(span_query, *(states[index] for index in lineage for states in (keys, values)))
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


def _attend_to_pieces(
    options: _Options, layout: TokenLayout, future: int, query: Tensor, *pieces: Tensor
) -> list[Tensor]:
    """`pieces` are keys and values in turn. Their last `future` tokens come after the queries."""
    joined = (torch.cat(states, dim=2) if len(states) > 1 else states[0] for states in (pieces[::2], pieces[1::2]))
    key, value = (states[:, :, :-future] if future else states for states in joined)
    return _attend(query, key, value, options, layout)


def _attend(query: Tensor, key: Tensor, value: Tensor, options: _Options, layout: TokenLayout) -> list[Tensor]:
    """Attention for queries that belong to the last of the keys, as consecutive pieces."""
    query_count, key_count = query.shape[2], key.shape[2]
    window = options.window if options.window is not None and options.window < key_count else None
    if window is None and options.cap is None:
        if query_count == key_count:
            return [_fused(query, key, value, None, options)]
        if query.is_cuda:
            return [_fused(query, key, value, causal_lower_right(query_count, key_count), options)]
    outputs = []
    stop = key_count - query_count
    for tile in query.split(QUERY_TILE, dim=2):
        start = 0 if window is None else max(0, stop + 1 - window)
        stop += tile.shape[2]
        seen = [states if stop - start == key_count else states[:, :, start:stop] for states in (key, value)]
        mask = layout.mask(tile, stop - start, window)
        if options.cap is None:
            outputs.append(_fused(tile, seen[0], seen[1], mask, options))
        else:
            # No fused kernel has a soft cap. Recomputing the scores keeps them from piling up.
            outputs.append(checkpoint(_capped, tile, *seen, mask, options, use_reentrant=False))
    return outputs


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: _Options) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    if query.is_cuda and groups > 1 and (mask is not None or query.dtype == torch.float32):
        # Only the flash kernel takes grouped heads; without this the others would give way to dense attention.
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    if query.is_cuda and type(mask) is Tensor:
        mask = mask.clone()  # The kernel wants aligned memory, which a corner of the strip is not.
    grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, options.dropout, is_causal=mask is None, scale=options.scale, enable_gqa=grouped
    )


def _capped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: _Options) -> Tensor:
    assert options.cap is not None
    scores = query.unflatten(1, (key.shape[1], -1)) @ key.unsqueeze(2).mT
    scores = (scores * (options.scale / options.cap)).tanh() * options.cap + mask
    probabilities = dropout(scores.softmax(-1, dtype=torch.float32).to(query.dtype), options.dropout)
    return (probabilities @ value.unsqueeze(2)).flatten(1, 2)


AttentionInterface.register(FLAT_ATTENTION, flat_attention)
