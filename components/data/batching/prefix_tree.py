"""Several samples as one micro-batch, with each prefix that they share stored once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from meshtune.components.data.batching.micro_batch import MicroBatch, Segment, shifted_labels
from meshtune.components.data.sample import IGNORE_INDEX, Sample


def needed_tokens(sample: Sample, whole: bool) -> NDArray[np.int64]:
    """The tokens up to the last one that predicts a label. The rest affect only a balance loss."""
    if whole:
        return sample.input_ids
    (labelled,) = np.nonzero(sample.labels != IGNORE_INDEX)
    return sample.input_ids[: labelled[-1] if len(labelled) else 0]


def common_prefix(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    shorter = min(len(first), len(second))
    (differences,) = np.nonzero(first[:shorter] != second[:shorter])
    return int(differences[0]) if len(differences) else shorter


def flatten(samples: Sequence[Sample], share_prefixes: bool, whole: bool) -> MicroBatch:
    """A sample shares only with the one before it. In lexicographic order, that finds all there is to share."""
    tokens: list[NDArray[np.int64]] = []
    positions, labels, paths = [], [], []
    forks: dict[int, int | None] = {}  # Where a sample's own tokens start, and the token that they follow.
    path = previous = np.empty(0, np.int64)
    total = 0
    for sample in samples:
        needed = needed_tokens(sample, whole)
        shared = common_prefix(previous, needed) if share_prefixes else 0
        own = len(needed) - shared
        if own:
            forks[total] = int(path[shared - 1]) if shared else None
        path = np.concatenate([path[:shared], np.arange(total, total + own)])
        tokens.append(needed[shared:])
        positions.append(np.arange(shared, len(needed)))
        rows = shifted_labels(sample)
        rows[:, 0] = path[rows[:, 0]]
        labels.append(rows)
        paths.append(path)
        previous, total = needed, total + own
    segments, occurrences = _segments(forks, total), np.bincount(np.concatenate(paths))
    return MicroBatch(np.concatenate(tokens), np.concatenate(positions), segments, _merged(labels), occurrences)


def _segments(forks: dict[int, int | None], total: int) -> tuple[Segment, ...]:
    starts = sorted({*forks, *(token + 1 for token in forks.values() if token is not None)})
    stops = [*starts[1:], total]
    ending_at = {stop - 1: index for index, stop in enumerate(stops)}
    follows = [forks.get(start, start - 1) for start in starts]
    return tuple(
        Segment(stop - start, None if token is None else ending_at[token])
        for start, stop, token in zip(starts, stops, follows, strict=True)
    )


def _merged(labels: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """A prediction that several samples ask for is made once, and weighs as much as all of them."""
    rows = np.concatenate(labels)
    base = rows[:, 1].max(initial=0) + 1
    keys, counts = np.unique(rows[:, 0] * base + rows[:, 1], return_counts=True)
    return np.stack([keys // base, keys % base, counts], axis=1)
