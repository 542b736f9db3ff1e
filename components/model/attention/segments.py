"""The general kernel: each segment attends to a copy of its ancestors' keys and its own."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from meshtune.components.model.attention.options import Options
from meshtune.components.model.draws import dropped
from meshtune.components.model.forward_context import ForwardContext, on_device

# Where a mask is needed, it spans this many queries at a time.
QUERY_TILE = 256
# Beyond this, the copy of a shared prefix is made again in the backward pass instead of being kept, so that memory
# follows the tokens that are computed.
_KEYS_KEPT_PER_QUERY = 4


def attend(query: Tensor, key: Tensor, value: Tensor, context: ForwardContext, options: Options) -> Tensor:
    lengths = [segment.length for segment in context.segments]
    keys, values = key.split(lengths, dim=2), value.split(lengths, dim=2)
    outputs, first = [], 0
    queries = query.split([span.stop - span.start for span in context.spans], dim=2)
    for span, span_query in zip(context.spans, queries, strict=True):
        lineage = context.lineage(span.segment)
        run = partial(_attend_to_pieces, options, context, lengths[span.segment] - span.stop, first)
        first += span.stop - span.start
        if sum(lengths[ancestor] for ancestor in lineage[:-1]) > _KEYS_KEPT_PER_QUERY * max(16, span_query.shape[2]):
            run = partial(checkpoint, run, use_reentrant=False)
        outputs += run(span_query, *(states[index] for index in lineage for states in (keys, values)))
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _attend_to_pieces(
    options: Options, context: ForwardContext, future: int, first: int, query: Tensor, *pieces: Tensor
) -> list[Tensor]:
    """`pieces` are keys and values in turn. Their last `future` tokens come after the queries.

    `first` is the index of the first query among this rank's.
    """
    key, value = (torch.cat(states, dim=2) if len(states) > 1 else states[0] for states in (pieces[::2], pieces[1::2]))
    query_count, key_count = query.shape[2], key.shape[2] - future
    window = options.window if options.window is not None and options.window < key_count else None
    has_fused_kernel = options.is_plain_softmax and not options.dropout
    if has_fused_kernel and window is None and not context.lookahead and (query_count == key_count or query.is_cuda):
        mask = None if query_count == key_count else _lower_right(query_count, key_count)
        return [_fused(query, *_seen(key, value, 0, key_count), mask, options)]

    def of_tile(tile: Tensor, key: Tensor, value: Tensor, done: int) -> Tensor:
        if context.lookahead:
            start, mask = _mask_looking_ahead(context, options.window, tile, first + done)
        else:
            start, mask = _causal_mask(context, window, tile, key_count - query_count + done)
        key, value = _seen(key, value, start, start + mask.shape[1])
        if has_fused_kernel:
            return _fused(tile, key, value, mask, options)
        return _spelt_out(tile, key, value, mask, options, first + done, start)

    # The tiles' scores, or masks of their own, would add up to a dense matrix if they were kept.
    run = of_tile if has_fused_kernel and not context.lookahead else partial(checkpoint, of_tile, use_reentrant=False)
    return [run(tile, key, value, index * QUERY_TILE) for index, tile in enumerate(query.split(QUERY_TILE, dim=2))]


def _seen(key: Tensor, value: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Even a slice of everything would cost the backward pass a copy."""
    return (key, value) if stop - start == key.shape[2] else (key[:, :, start:stop], value[:, :, start:stop])


def _causal_mask(context: ForwardContext, window: int | None, tile: Tensor, position: int) -> tuple[int, Tensor]:
    """For queries from `position` on: the position of the first key that they see, and the mask from there."""
    start = 0 if window is None else max(0, position + 1 - window)
    strip = context.once(_mask_strip, window, tile.dtype, tile.device)
    return start, strip[-tile.shape[2] :, start - position - tile.shape[2] :]


def _mask_looking_ahead(context: ForwardContext, window: int | None, tile: Tensor, first: int) -> tuple[int, Tensor]:
    """The same for a model whose image tokens all see each other, and this rank's queries from `first` on."""
    rows = slice(first, first + tile.shape[2])
    last = context.positions[context.once(ForwardContext.horizons, window)[rows], None]
    nearest = context.positions[context.own_tokens[rows], None] + 1 - (window or context.longest)
    keys = np.arange(max(0, nearest.min()), last.max() + 1)
    is_seen = on_device((nearest <= keys) & (keys <= last), tile.device)
    return int(keys[0]), torch.zeros_like(is_seen, dtype=tile.dtype).masked_fill_(~is_seen, -torch.inf)


def _lower_right(query_count: int, key_count: int) -> Tensor:
    """torch's marker for this mask is a tensor, and allocates one of the size that its constructor is given."""
    marker = causal_lower_right(0, 0)
    marker.seq_len_q, marker.seq_len_kv = query_count, key_count
    return marker


def _mask_strip(context: ForwardContext, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its lower right corner of any size is the additive mask for queries that are the last of the keys."""
    keys_from_end = torch.arange(context.longest - 1, -1, -1, device=device)
    queries_from_end = torch.arange(QUERY_TILE - 1, -1, -1, device=device)[:, None]
    hidden = keys_from_end < queries_from_end
    if window is not None:
        hidden |= keys_from_end >= queries_from_end + window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    if query.is_cuda and groups > 1 and (mask is not None or query.dtype == torch.float32):
        # Only the flash kernel takes grouped heads; without this the others would give way to dense attention.
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    if query.is_cuda and type(mask) is Tensor:
        mask = mask.clone()  # The kernel wants aligned memory, which a corner of the strip is not.
    grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=options.scale, enable_gqa=grouped
    )


def _spelt_out(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: Options, first: int, start: int
) -> Tensor:
    """`start` is the first key's position."""
    scores = query.unflatten(1, (key.shape[1], -1)) @ key.unsqueeze(2).mT * options.scale
    if options.cap is not None:
        scores = (scores / options.cap).tanh() * options.cap
    scores = scores + mask
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.view(key.shape[1], -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    probabilities = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(query.dtype)
    if options.row_keys is not None:
        probabilities = dropped(probabilities, options.row_keys[:, first:][:, : query.shape[2]], start, options.dropout)
    return (probabilities @ value.unsqueeze(2)).flatten(1, 2)
