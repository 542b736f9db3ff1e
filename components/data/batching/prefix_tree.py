"""Several samples as one micro-batch, with each prefix that they share stored once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from meshtune.components.data.batching.micro_batch import MicroBatch, Segment, label_requests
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


def flatten(samples: Sequence[tuple[Sample, int]], share_prefixes: bool, whole: bool) -> MicroBatch:
    """Takes each sample with the number of its first label.

    A sample shares only with the one before it. In lexicographic order, that finds all there is to share.
    """
    tokens: list[NDArray[np.int64]] = []
    positions, requests, paths = [], [], []
    forks: dict[int, int | None] = {}  # Where a sample's own tokens start, and the token that they follow.
    path = previous = np.empty(0, np.int64)
    total = 0
    for sample, first_label in samples:
        needed = needed_tokens(sample, whole)
        shared = common_prefix(previous, needed) if share_prefixes else 0
        own = len(needed) - shared
        if own:
            forks[total] = int(path[shared - 1]) if shared else None
        path = np.concatenate([path[:shared], np.arange(total, total + own)])
        tokens.append(needed[shared:])
        positions.append(np.arange(shared, len(needed)))
        rows = label_requests(sample, first_label)
        rows[:, 0] = path[rows[:, 0]]
        requests.append(rows)
        paths.append(path)
        previous, total = needed, total + own
    segments, occurrences = _segments(forks, total), np.bincount(np.concatenate(paths))
    return MicroBatch(
        np.concatenate(tokens), np.concatenate(positions), segments, np.concatenate(requests), occurrences
    )


def _segments(forks: dict[int, int | None], total: int) -> tuple[Segment, ...]:
    starts = sorted({*forks, *(token + 1 for token in forks.values() if token is not None)})
    stops = [*starts[1:], total]
    ending_at = {stop - 1: index for index, stop in enumerate(stops)}
    follows = [forks.get(start, start - 1) for start in starts]
    return tuple(
        Segment(stop - start, None if token is None else ending_at[token])
        for start, stop, token in zip(starts, stops, follows, strict=True)
    )
