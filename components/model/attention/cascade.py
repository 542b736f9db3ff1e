"""The CPU kernel: a shared prefix is attended to in one call by all the tokens below it, and never copied.

Attention over several runs of keys is the mean of the attentions over each, weighted by their softmax denominators.
This file holds our use of the private flash operators, which unlike the public function return those.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshtune.components.model.attention.options import Options
from meshtune.components.model.forward_context import ForwardContext

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
# Short segments share one call, under a mask, up to this many tokens.
_BUNDLE = 96


class _Block(NamedTuple):
    queries: slice
    keys: slice
    is_bundle: bool = False
    mask: Tensor | None = None


def supports(query: Tensor, value: Tensor, context: ForwardContext, options: Options) -> bool:
    reaches_all = options.window is None or options.window >= context.longest
    is_plain = options.is_plain_softmax and not options.dropout
    return query.is_cpu and is_plain and not context.lookahead and reaches_all and query.shape[-1] == value.shape[-1]


def attend(query: Tensor, key: Tensor, value: Tensor, context: ForwardContext, options: Options) -> Tensor:
    query, key, value = (states if states.stride(-1) == 1 else states.contiguous() for states in (query, key, value))
    # From here on, tensors are [key heads, query heads per key head, tokens, head size].
    grouped = query.squeeze(0).unflatten(0, (key.shape[1], -1)), key.transpose(0, 1), value.transpose(0, 1)
    return _Cascade.apply(*grouped, *context.once(_blocks, query.dtype), options.scale).flatten(1, 2)[None]


def _blocks(context: ForwardContext, dtype: torch.dtype) -> tuple[list[_Block], list[_Block]]:
    """The squares, which tile the queries, and the rectangles in which every query sees every key."""
    squares: list[_Block] = []
    rectangles: list[_Block] = []
    newest: dict[tuple[int, int], int] = {}
    for segment, start, stop in context.spans:
        first, own = squares[-1].queries.stop if squares else 0, context.starts[segment]
        rows, keys = slice(first, first + stop - start), slice(own + start, own + stop)
        if squares and squares[-1].keys.stop == keys.start and keys.stop - squares[-1].keys.start <= _BUNDLE:
            bundle = squares.pop()
            keys = slice(bundle.keys.start, keys.stop)
            squares.append(_Block(slice(bundle.queries.start, rows.stop), keys, is_bundle=True))
        else:
            squares.append(_Block(rows, keys))
        for index in context.lineage(segment):
            run = context.starts[index], min(context.starts[index + 1], keys.start)
            if run in newest and (queries := rectangles[newest[run]].queries).stop == first:
                rectangles[newest[run]] = _Block(slice(queries.start, rows.stop), slice(*run))
            elif run[0] < run[1]:
                newest[run] = len(rectangles)
                rectangles.append(_Block(rows, slice(*run)))
    return [_masked(square, context, dtype) if square.is_bundle else square for square in squares], rectangles


def _masked(square: _Block, context: ForwardContext, dtype: torch.dtype) -> _Block:
    tokens, ends = (
        torch.arange(square.keys.start, square.keys.stop),
        torch.from_numpy(context.subtree_ends[square.keys]),
    )
    hidden = (tokens[:, None] < tokens) | (tokens[:, None] >= ends)
    return square._replace(mask=torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf))


class _Cascade(torch.autograd.Function):
    """A rectangle's query heads are folded into its rows: fewer and larger matmuls. A square's must stay apart."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        squares: list[_Block],
        rectangles: list[_Block],
        scale: float,
    ) -> Tensor:
        key_heads, group, tokens, size = query.shape
        output = query.new_empty(tokens, key_heads, group, size, dtype=torch.float32).permute(1, 2, 0, 3)
        log_sums = output.new_empty(key_heads, group, tokens)
        for rows, keys, _, mask in squares:
            given = query[:, :, rows], *_repeated(key, value, keys, group)
            output[:, :, rows], log_sums[:, :, rows] = _flash(*given, 0.0, mask is None, attn_mask=mask, scale=scale)
        for rows, keys, _, _ in rectangles:
            part, log_sum = _flash(_folded(query, rows), key[:, :, keys], value[:, :, keys], scale=scale)
            log_sum, so_far = log_sum.reshape(key_heads, group, -1), log_sums[:, :, rows]
            output[:, :, rows].lerp_(_unfolded(part, group).float(), (log_sum - so_far).sigmoid_()[..., None])
            so_far.copy_(torch.logaddexp(so_far, log_sum))
        result = output.permute(2, 0, 1, 3).to(query.dtype)
        ctx.save_for_backward(query, key, value, result, log_sums)
        ctx.blocks, ctx.scale = (squares, rectangles), scale
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, result_grad: Tensor) -> tuple[Tensor | None, ...]:
        # Given the merged output and denominators, each block's backward pass yields its term of the true gradient.
        query, key, value, result, log_sums = ctx.saved_tensors
        output, grad = result.permute(1, 2, 0, 3), result_grad.permute(1, 2, 0, 3)
        (squares, rectangles), group = ctx.blocks, query.shape[1]
        query_grad = torch.empty_like(query, dtype=torch.float32)
        key_grad, value_grad = (torch.zeros_like(states, dtype=torch.float32) for states in (key, value))
        for rows, keys, _, mask in squares:
            given = grad[:, :, rows], query[:, :, rows], *_repeated(key, value, keys, group), output[:, :, rows]
            terms = _flash_backward(*given, log_sums[:, :, rows], 0.0, mask is None, attn_mask=mask, scale=ctx.scale)
            query_grad[:, :, rows] = terms[0]
            for total, term in zip((key_grad, value_grad), terms[1:], strict=True):
                total[:, :, keys] = term.sum(1, keepdim=True)
        for rows, keys, _, _ in rectangles:
            folded = [_folded(tensor, rows) for tensor in (grad, query, output, log_sums)]
            terms = _flash_backward(
                *folded[:2], key[:, :, keys], value[:, :, keys], *folded[2:], 0.0, False, scale=ctx.scale
            )
            query_grad[:, :, rows].add_(_unfolded(terms[0], group))
            for total, term in zip((key_grad, value_grad), terms[1:], strict=True):
                total[:, :, keys].add_(term)
        return query_grad, key_grad, value_grad, None, None, None


def _repeated(key: Tensor, value: Tensor, keys: slice, group: int) -> list[Tensor]:
    """As views. The backward kernel has one task per key head, and this gives it enough to share out evenly."""
    return [states[:, :, keys].expand(-1, group, -1, -1) for states in (key, value)]


def _folded(tensor: Tensor, rows: slice) -> Tensor:
    return tensor[:, :, rows].flatten(1, 2).unsqueeze(1)


def _unfolded(tensor: Tensor, group: int) -> Tensor:
    return tensor.squeeze(1).unflatten(1, (group, -1))
