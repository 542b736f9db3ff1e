"""Samples to the units that a batch counts: grouped by row, packed, and for a stream, shuffled block by block."""

import hashlib
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from meshtune.components.data.batching.global_batch import Part, permutation
from meshtune.components.data.batching.packing import pack
from meshtune.components.data.tokenizing.store import TokenStore


def part_of(label: str, store: TokenStore, samples: NDArray[np.int64], pairs: bool, shuffle: bool = False) -> Part:
    """A unit is a sample, a pair, or the samples of a chat that is split at each reply."""
    starts = np.arange(0, len(samples), 2 if pairs else 1)
    if store.summary.is_split:
        starts = np.flatnonzero(np.diff(store.rows[samples], prepend=-1))
    return Part(label, store, samples, np.append(starts, len(samples)), len(starts), shuffle)


def packed(part: Part, size: int, seed: int, purpose: str = "pack") -> Part:
    part = _shuffled(part, seed, purpose)
    order, bounds = pack(np.minimum(unit_lengths(part), size).tolist(), size)
    part = _reordered(part, np.array(order))
    return replace(part, bounds=part.bounds[bounds], quota=len(bounds) - 1)


def unit_lengths(part: Part) -> NDArray[np.int64]:
    """Before packing. A split chat computes about its last sample, from which the earlier replies branch off."""
    last = part.samples[part.bounds[1:] - 1]
    labels = np.add.reduceat(part.store.label_counts[part.samples], part.bounds[:-1])
    return part.store.lengths[last] + labels - part.store.label_counts[last]


def streamed(part: Part, pairs: bool, pack_size: int, seed: int) -> Part:
    """In the order of the first pass. No block's units depend on a later block."""
    summary, blocks, digests = part.store.summary, [], []
    ends = np.searchsorted(part.store.rows[part.samples], [rows for rows, _ in summary.blocks])
    for (rows, tokens), samples in zip(summary.blocks, np.split(part.samples, ends[:-1]), strict=True):
        block = part_of(part.label, part.store, samples, pairs, part.shuffle)
        if pack_size and len(samples):
            block = packed(block, pack_size, seed, f"pack up to row {rows}")
        blocks.append(block := _shuffled(block, seed, f"block up to row {rows}"))
        digests.append(digest_of(tokens, block))
    sizes = np.concatenate([np.diff(block.bounds) for block in blocks])
    return replace(
        part,
        samples=np.concatenate([block.samples for block in blocks]),
        bounds=np.append(0, np.cumsum(sizes)),
        quota=len(sizes),
        block_digests=(*digests, *([] if summary.is_partial else ["end"])),
    )


def digest_of(tokens: str, part: Part) -> str:
    return hashlib.sha256(tokens.encode() + part.samples.tobytes() + part.bounds.tobytes()).hexdigest()[:16]


def _shuffled(part: Part, seed: int, purpose: str) -> Part:
    return _reordered(part, permutation(part.num_units, seed, purpose)) if part.shuffle else part


def _reordered(part: Part, units: NDArray[np.int64]) -> Part:
    sizes = np.diff(part.bounds)[units]
    bounds = np.append(0, np.cumsum(sizes))
    places = np.repeat(part.bounds[units] - bounds[:-1], sizes) + np.arange(bounds[-1])
    return replace(part, samples=part.samples[places], bounds=bounds)
