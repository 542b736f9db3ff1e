"""The GPU kernel: one flex attention call for the whole micro-batch, which skips the tiles that no query sees."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad
from torch.utils._pytree import SUPPORTED_NODES

from meshtune.components.data.batching.micro_batch import Segment
from meshtune.components.device.kernels import (
    TYPICAL_ROWS,
    Function,
    Kernel,
    compare,
    of_any_length,
    outputs_and_gradients,
    packed,
)
from meshtune.components.model.attention import segments
from meshtune.components.model.attention.options import Options
from meshtune.components.model.forward_context import ForwardContext, on_device

TILE = 128
# Lengths are padded to whole tiles, so the kernel needs no bounds checks. A short one is no case for flex decoding.
_KERNEL_OPTIONS: Any = {"IS_DIVISIBLE": True, "BACKEND": "TRITON"}
_RULE = ("ends", "positions", "tokens", "nearest")
Tables = dict[str, Tensor]


def attend(query: Tensor, key: Tensor, value: Tensor, context: ForwardContext, options: Options) -> Tensor:
    """The window is in the tables, so one compiled kernel serves layers with and without one."""
    rows = [_padded(states) for states in (query, key, value)]
    if any(states.requires_grad for states in rows):  # Under LoRA, the first layer would be a case of its own.
        rows = [states if states.requires_grad else states.requires_grad_() for states in rows]
    sinks = None if options.sinks is None else options.sinks.float()
    # Importing another model registers its output types, and the compiled code holds only for their number so far.
    constants = sinks, options.scale, options.cap, len(SUPPORTED_NODES)
    kernel = flex.variant(rows, constants, lambda new: trial(new, rows, options))
    if kernel is None:
        return segments.attend(query, key, value, context, options)
    tables = context.once(mask_tables, options.window, query.device)
    return kernel(*rows, sinks, tables, options.scale, options.cap)[None, : query.shape[2]]


def _flex(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tables: Tables, scale: float, cap: float | None
) -> Tensor:
    """Tensors are [tokens, heads, size], as the layers before and after have them."""
    query, key, value = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
    output, extra = flex_attention(
        query,
        key,
        value,
        score_mod=None if cap is None else lambda score, *_: torch.tanh(score / cap) * cap,
        block_mask=block_mask(tables),
        scale=scale,
        enable_gqa=True,
        kernel_options=_KERNEL_OPTIONS,
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is not None and extra.lse is not None:  # One more term in the softmax's denominator.
        output = (output * (extra.lse - sinks[:, None]).sigmoid().unsqueeze(-1)).to(query.dtype)
    return output.squeeze(0).transpose(0, 1)


flex = Kernel(
    _flex,
    "The block-sparse attention kernel",
    "Attention runs one segment at a time, with the same result. On short samples, that is several times slower.",
)


def block_mask(tables: Tables) -> BlockMask:
    """Only tiles that are partly visible evaluate the rule."""
    end_of, position_of, token_of, near_of = (tables[name] for name in _RULE)

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= token_of[query]) & (token_of[query] < end_of[key]) & (near_of[query] <= position_of[key])

    lists: Any = {name: table[None, None] for name, table in tables.items() if name not in _RULE}
    return BlockMask(seq_lengths=(len(token_of), len(end_of)), BLOCK_SIZE=(TILE, TILE), mask_mod=sees, **lists)


def mask_tables(context: ForwardContext, window: int | None, device: torch.device) -> Tables:
    """What the rule reads, and the lists of tiles. They are built on the host, from each tile's extremes."""
    positions = context.positions
    # Padding queries repeat the last one, and padding keys are seen by none.
    own, tokens = (
        np.pad(one, (0, _padding(len(one))), "edge") for one in (context.own_tokens, context.horizons(window))
    )
    nearest = positions[own] + 1 - (window or context.longest)
    ends = np.pad(context.subtree_ends, (0, _padding(len(positions))))
    positions = np.pad(positions, (0, _padding(len(positions))), "edge")

    tables = np.arange(len(ends)), ends, positions, tokens, nearest
    key, end, position, token, near = (_extremes(table) for table in tables)
    some = (key[0] <= token[1, :, None]) & (token[0, :, None] < end[1]) & (near[0, :, None] <= position[1])
    full = (key[1] <= token[0, :, None]) & (token[1, :, None] < end[0]) & (near[1, :, None] <= position[0])
    arrays: dict[str, Any] = dict(zip(_RULE, tables[1:], strict=True))
    for name, tiles in {"kv": some & ~full, "full_kv": full, "q": (some & ~full).T, "full_q": full.T}.items():
        arrays |= {f"{name}_num_blocks": tiles.sum(1), f"{name}_indices": np.argsort(~tiles, 1, "stable")}
    return {name: on_device(array.astype(np.int32), device) for name, array in arrays.items()}


def trial(kernel: Function, like: list[Tensor], options: Options) -> None:
    """Against the general kernel, on random values with the heads, sizes and dtype of `like`."""
    device = like[0].device
    generator = torch.Generator(device).manual_seed(0)
    options = options._replace(window=3 * TILE)

    def arguments(context: ForwardContext) -> list[Any]:
        rows = [
            torch.randn(context.starts[-1], *states.shape[1:], generator=generator, device=device)
            .to(states.dtype)
            .requires_grad_(states.requires_grad)
            for states in like
        ]
        sinks, tables = options.sinks, mask_tables(context, options.window, device)
        if sinks is not None:
            needs_grad = sinks.float().requires_grad
            sinks = torch.linspace(0, 6, len(sinks), device=device, requires_grad=needs_grad)
        for tensor in rows:
            of_any_length(tensor, 0)
        for table in tables.values():
            of_any_length(table, *range(table.ndim))
        return [*rows, sinks, tables, options.scale, options.cap]

    def general(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *_: Any) -> Tensor:
        query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
        return segments.attend(query, key, value, tree, options._replace(sinks=sinks))[0]

    # Two lengths, because the kernel is compiled once for all.
    outputs_and_gradients(
        kernel, arguments(ForwardContext([Segment(TYPICAL_ROWS if device.type == "cuda" else 2 * TILE)]))
    )
    tree = ForwardContext([Segment(4 * TILE - 74), Segment(40, 0), Segment(200, 0), Segment(TILE - 38)])
    compare(kernel, general, arguments(tree))


def _padded(states: Tensor) -> Tensor:
    return packed(pad(states.squeeze(0).transpose(0, 1), (0, 0, 0, 0, 0, _padding(states.shape[2]))))


def _padding(tokens: int) -> int:
    """To whole tiles, and at least two: a ragged or a single one would be compiled as a case of its own."""
    return max(-tokens % TILE, 2 * TILE - tokens)


def _extremes(table: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.stack([table.reshape(-1, TILE).min(1), table.reshape(-1, TILE).max(1)])
