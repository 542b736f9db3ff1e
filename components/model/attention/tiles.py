"""The CPU kernel for short samples: plain matmuls, a few queries at a time, that keep their probabilities.

At these lengths the flash kernel's blocks are too coarse to skip the masked half, and the probabilities that it would
compute a second time take less memory than the block's other activations.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshtune.components.model import draws
from meshtune.components.model.attention.options import Options
from meshtune.components.model.forward_context import ForwardContext

LONGEST = 448
_TILE = 96


class _Tile(NamedTuple):
    rows: slice
    mask: Tensor
    """[rows, keys]. The keys are the first of those that its run reaches."""


class _Run(NamedTuple):
    """Consecutive queries, and the keys that any of them sees."""

    reached: Tensor
    tiles: list[_Tile]
    positions: Tensor
    """Of the keys, in their own samples."""


def supports(query: Tensor, context: ForwardContext, options: Options) -> bool:
    return query.is_cpu and query.dtype == torch.float32 and options.is_plain_softmax and context.longest <= LONGEST


def attend(query: Tensor, key: Tensor, value: Tensor, context: ForwardContext, options: Options) -> Tensor:
    runs = context.once(_runs, query.shape[1] // key.shape[1], options.window)
    return _Tiled.apply(query.squeeze(0), key.squeeze(0), value.squeeze(0), runs, options)[None]


def _runs(context: ForwardContext, group: int, window: int | None) -> list[_Run]:
    # A run goes on into a child segment, and takes in any segment while it is short.
    bounds, previous = [0], None
    done = 0
    for segment, start, stop in context.spans:
        goes_on = start == 0 and previous is not None and context.segments[segment].parent == previous
        if done and not goes_on and done + stop - start - bounds[-1] > _TILE:
            bounds.append(done)
        done, previous = done + stop - start, segment

    runs, keys, ends, positions = [], np.arange(context.starts[-1]), context.subtree_ends, context.positions
    horizons = context.horizons(window)
    for first, last in zip(bounds, [*bounds[1:], done], strict=True):
        tokens, horizon = context.own_tokens[first:last, None], horizons[first:last, None]
        reached = np.flatnonzero((keys <= horizon.max()) & (tokens.min() < ends))
        visible = (reached <= horizon) & (tokens < ends[reached])
        if window is not None:
            visible &= positions[tokens] - positions[reached] < window
        is_seen = visible.any(0)
        mask = torch.from_numpy(np.where(visible[:, is_seen], np.float32(0), np.float32(-np.inf)))
        tiles = []
        for rows in np.array_split(np.arange(last - first), -(-(last - first) // _TILE)):
            reach = np.searchsorted(reached[is_seen], horizon[rows].max(), "right")
            span = slice(group * (first + rows[0]), group * (first + rows[-1] + 1))
            tiles.append(_Tile(span, mask[rows.repeat(group), :reach]))
        runs.append(_Run(torch.from_numpy(reached[is_seen]), tiles, torch.from_numpy(positions[reached[is_seen]])))
    return runs


class _Tiled(torch.autograd.Function):
    """Works on [key heads, tokens x query heads per key head, size], so that a tile is one batched matmul."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, runs: list[_Run], options: Options) -> Tensor:
        tokens, scale = query.shape[1], options.scale
        query = _by_key_head(query, len(key))
        row_keys = None if options.row_keys is None else _by_key_head(options.row_keys, len(key))
        saved, outputs = [], []
        for reached, tiles, positions in runs:
            keys, values = key.index_select(1, reached).mT, value.index_select(1, reached)
            for rows, mask in tiles:
                reach = mask.shape[1]
                weights = torch.baddbmm(mask, query[:, rows], keys[:, :, :reach], alpha=scale).softmax(-1)
                saved.append(weights)
                if row_keys is not None:
                    saved.append(_kept(row_keys[:, rows], positions[:reach], options.dropout))
                    weights = draws.masked(weights, saved[-1], options.dropout)
                outputs.append(torch.bmm(weights, values[:, :reach]))
        ctx.save_for_backward(query, key, value, *saved)
        ctx.runs, ctx.scale, ctx.dropout = runs, scale, options.dropout
        return _by_token(outputs, query.shape[1] // tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *saved = ctx.saved_tensors
        group, pending = grad.shape[1] // len(key), iter(saved)
        grad = grad.unflatten(1, (len(key), group)).transpose(0, 1).flatten(1, 2)
        query_grads, key_grad, value_grad = [], torch.zeros_like(key), torch.zeros_like(value)
        for reached, tiles, _ in ctx.runs:
            keys, values = key.index_select(1, reached), value.index_select(1, reached)
            keys_grad, values_grad = torch.zeros_like(keys), torch.zeros_like(values)
            for (rows, mask), weights in zip(tiles, pending, strict=False):
                reach, of_rows = mask.shape[1], grad[:, rows]
                used, weights_grad = weights, torch.bmm(of_rows, values[:, :reach].mT)
                if ctx.dropout:
                    factors = next(pending).float().mul_(draws.scale(ctx.dropout))
                    weights_grad, used = weights_grad.mul_(factors), factors.mul_(weights)
                values_grad[:, :reach].add_(torch.bmm(used.mT, of_rows))
                scores_grad = torch._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
                query_grads.append(torch.bmm(scores_grad, keys[:, :reach]))
                keys_grad[:, :reach].add_(torch.bmm(scores_grad.mT, query[:, rows]))
            key_grad.index_add_(1, reached, keys_grad, alpha=ctx.scale)
            value_grad.index_add_(1, reached, values_grad)
        return _by_token(query_grads, group).mul_(ctx.scale).transpose(0, 1), key_grad, value_grad, None, None


def _by_key_head(of_query_heads: Tensor, key_heads: int) -> Tensor:
    return of_query_heads.unflatten(0, (key_heads, -1)).transpose(1, 2).flatten(1, 2)


def _kept(row_keys: Tensor, positions: Tensor, rate: float) -> Tensor:
    """The keys of one sample are at consecutive positions. Those of several start over."""
    first, last = (int(bound) for bound in (positions.numpy().min(), positions.numpy().max()))
    mask = draws.kept(row_keys, first, last + 1 - first, rate)
    is_one_run = np.array_equal(positions.numpy(), np.arange(first, last + 1))
    return mask if is_one_run else mask.gather(2, (positions - first).expand(*row_keys.shape, -1))


def _by_token(tiles: list[Tensor], group: int) -> Tensor:
    """[tokens, query heads, size]"""
    return torch.cat([tile.unflatten(1, (-1, group)).transpose(0, 1) for tile in tiles]).flatten(1, 2)
