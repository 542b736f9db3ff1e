"""The GPU kernel: one flex attention call for the whole micro-batch, which skips the tiles that no query sees."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from meshtune.components.data.micro_batch import Segment
from meshtune.components.errors import first_line
from meshtune.components.model.attention import segments
from meshtune.components.model.attention.options import Options
from meshtune.components.model.layout import TokenLayout, on_device

TILE = 128


def supports(options: Options) -> bool:
    return not options.dropout and options.sinks is None


def attend(query: Tensor, key: Tensor, value: Tensor, layout: TokenLayout, options: Options) -> Tensor:
    padded = (pad(states, (0, 0, 0, _padding(states.shape[2]))).contiguous() for states in (query, key, value))
    output = _kernel(query.device.type)(
        *padded,
        score_mod=None if options.cap is None else _capping(options.cap),
        block_mask=layout.once(block_mask, options.window, query.device),
        scale=options.scale,
        enable_gqa=True,
    )
    return output[:, :, : query.shape[2]].transpose(1, 2).contiguous()


def block_mask(layout: TokenLayout, window: int | None, device: torch.device) -> BlockMask:
    """Built on the host from each tile's extremes. Only tiles that are partly visible evaluate the rule."""
    tokens, positions = layout.own_tokens, layout.positions
    # Padding queries repeat the last one, and padding keys are seen by none.
    tokens = np.pad(tokens, (0, _padding(len(tokens))), "edge")
    nearest = positions[tokens] + 1 - (window or layout.longest)
    ends = np.pad(layout.subtree_ends, (0, _padding(len(positions))))
    positions = np.pad(positions, (0, _padding(len(positions))), "edge")

    tables = np.arange(len(ends)), ends, positions, tokens, nearest
    key, end, position, token, near = (_extremes(table) for table in tables)
    some = (key[0] <= token[1, :, None]) & (token[0, :, None] < end[1]) & (near[0, :, None] <= position[1])
    full = (key[1] <= token[0, :, None]) & (token[1, :, None] < end[0]) & (near[1, :, None] <= position[0])
    end_of, position_of, token_of, near_of = (on_device(table.astype(np.int32), device) for table in tables[1:])

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= token_of[query]) & (token_of[query] < end_of[key]) & (near_of[query] <= position_of[key])

    lists: dict[str, Any] = {}
    for name, tiles in {"kv": some & ~full, "full_kv": full, "q": (some & ~full).T, "full_q": full.T}.items():
        lists[f"{name}_num_blocks"] = on_device(tiles.sum(1, dtype=np.int32)[None, None], device)
        lists[f"{name}_indices"] = on_device(np.argsort(~tiles, 1, "stable").astype(np.int32)[None, None], device)
    return BlockMask(seq_lengths=(len(tokens), len(ends)), BLOCK_SIZE=(TILE, TILE), mask_mod=sees, **lists)


def objection(heads: tuple[int, int], sizes: tuple[int, int], cap: float | None, like: Tensor) -> str | None:
    """Why the kernel cannot be used for these query and key heads, and key and value sizes, on this device."""
    generator = torch.Generator().manual_seed(0)
    options = Options(sizes[0] ** -0.5, window=3 * TILE, cap=cap)
    for stem in (150, 700):  # Two lengths, because the kernel is compiled once for all.
        layout = TokenLayout([Segment(stem), Segment(40, 0), Segment(200, 0), Segment(90)])
        shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1]), (heads[0], sizes[1])
        *inputs, direction = (
            torch.randn(1, count, layout.starts[-1], size, generator=generator).to(like).requires_grad_()
            for count, size in shapes
        )
        results = []
        for kernel in (attend, segments.attend):
            try:
                output = kernel(inputs[0], inputs[1], inputs[2], layout, options)
                results.append([output, *torch.autograd.grad(output, inputs, direction.transpose(1, 2))])
            except Exception as error:  # A missing compiler, too little shared memory, an unsupported head size...
                return f"it fails here ({type(error).__name__}: {first_line(error)})"
        tolerance = max(1e-4, 8 * torch.finfo(like.dtype).eps)
        for found, expected in zip(*results, strict=True):
            if not (found - expected).abs().max() <= tolerance * expected.abs().max():
                return "its results differ here from those of the general kernel"
    return None


@functools.cache
def _kernel(device_type: str) -> Callable[..., Any]:
    # Uncompiled, it is the slow definition of the same thing, with which the rule is tested on the CPU.
    return torch.compile(flex_attention, dynamic=True, fullgraph=True) if device_type == "cuda" else flex_attention


@functools.cache
def _capping(cap: float) -> Callable[..., Tensor]:
    return lambda score, _batch, _head, _query, _key: torch.tanh(score / cap) * cap


def _padding(tokens: int) -> int:
    """To whole tiles, and at least two: a ragged or a single one would be compiled as a case of its own."""
    return max(-tokens % TILE, 2 * TILE - tokens)


def _extremes(table: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.stack([table.reshape(-1, TILE).min(1), table.reshape(-1, TILE).max(1)])
