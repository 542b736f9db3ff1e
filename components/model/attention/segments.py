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
    if context.lookahead:
        return _attend_looking_ahead(query, key, value, options, context, first)
    key, value = (states[:, :, :-future] if future else states for states in (key, value))
    return _attend_to_last(query, key, value, options, context, first)


def _attend_looking_ahead(
    query: Tensor, key: Tensor, value: Tensor, options: Options, context: ForwardContext, first: int
) -> list[Tensor]:
    """For a model whose image tokens all see each other. The keys are those of the queries' sample, by position."""
    horizons, outputs = context.horizons(options.window), []

    def of_tile(tile: Tensor, key: Tensor, value: Tensor, first: int) -> Tensor:
        rows = slice(first, first + tile.shape[2])
        last = context.positions[horizons[rows], None]
        nearest = context.positions[context.own_tokens[rows], None] + 1 - (options.window or context.longest)
        start, stop = max(0, int(nearest.min())), int(last.max()) + 1
        is_seen = on_device((nearest <= np.arange(start, stop)) & (np.arange(start, stop) <= last), tile.device)
        mask = torch.zeros_like(is_seen, dtype=tile.dtype).masked_fill_(~is_seen, -torch.inf)
        key, value = key[:, :, start:stop], value[:, :, start:stop]
        if options.is_plain_softmax and not options.dropout:
            return _fused(tile, key, value, mask, options)
        return _spelt_out(tile, key, value, mask, options, first, start)

    for index, tile in enumerate(query.split(QUERY_TILE, dim=2)):
        # Each tile has a mask of its own, and those would add up to a dense matrix if they were kept.
        outputs.append(checkpoint(of_tile, tile, key, value, first + index * QUERY_TILE, use_reentrant=False))
    return outputs


def _attend_to_last(
    query: Tensor, key: Tensor, value: Tensor, options: Options, context: ForwardContext, first: int
) -> list[Tensor]:
    """Attention for queries that belong to the last of the keys, as consecutive pieces."""
    query_count, key_count = query.shape[2], key.shape[2]
    window = options.window if options.window is not None and options.window < key_count else None
    has_fused_kernel = options.is_plain_softmax and not options.dropout
    if window is None and has_fused_kernel:
        if query_count == key_count:
            return [_fused(query, key, value, None, options)]
        if query.is_cuda:
            return [_fused(query, key, value, _lower_right(query_count, key_count), options)]
    outputs = []
    stop = key_count - query_count
    for tile in query.split(QUERY_TILE, dim=2):
        start = 0 if window is None else max(0, stop + 1 - window)
        stop += tile.shape[2]
        seen = [states if stop - start == key_count else states[:, :, start:stop] for states in (key, value)]
        # Autograd keeps every mask until the backward pass, so separate ones would add up to a dense matrix.
        strip = context.once(_mask_strip, window, query.dtype, query.device)
        mask = strip[-tile.shape[2] :, start - stop :]
        if has_fused_kernel:
            outputs.append(_fused(tile, seen[0], seen[1], mask, options))
        else:
            # Recomputing the scores keeps them from piling up.
            outputs.append(checkpoint(_spelt_out, tile, *seen, mask, options, first, start, use_reentrant=False))
        first += tile.shape[2]
    return outputs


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
