"""Several samples as one micro-batch, with each prefix that they share stored once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from meshtune.components.data.batching.micro_batch import MicroBatch, Pictured, Segment, label_requests
from meshtune.components.data.batching.sharing import shared_length
from meshtune.components.data.sample import IGNORE_INDEX, Image, Sample


def needed_tokens(sample: Sample, whole: bool) -> NDArray[np.int64]:
    """The tokens up to the last one that predicts a label. The rest affect only a balance loss."""
    if whole:
        return sample.input_ids
    (labelled,) = np.nonzero(sample.labels != IGNORE_INDEX)
    return sample.input_ids[: labelled[-1] if len(labelled) else 0]


def flatten(samples: Sequence[tuple[Sample, int]], share_prefixes: bool, whole: bool) -> MicroBatch:
    """Takes each sample with the number of its first label.

    A sample shares only with the one before it. In lexicographic order, that finds all there is to share.
    """
    tokens: list[NDArray[np.int64]] = []
    positions, requests, paths, pictured = [], [], [], []
    images: tuple[Image, ...] = ()
    forks: dict[int, int | None] = {}  # Where a sample's own tokens start, and the token that they follow.
    path = previous = np.empty(0, np.int64)
    total = 0
    for sample, first_label in samples:
        needed = needed_tokens(sample, whole)
        shared = shared_length(previous, needed, images, sample.images) if share_prefixes else 0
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
        pictured += [Pictured(sample.input_ids, sample.images, path)] if sample.images else []
        previous, images, total = needed, sample.images, total + own
    segments, occurrences = _segments(forks, total), np.bincount(np.concatenate(paths))
    arrays = np.concatenate(tokens), np.concatenate(positions)
    return MicroBatch(*arrays, segments, np.concatenate(requests), occurrences, pictured=tuple(pictured))


def _segments(forks: dict[int, int | None], total: int) -> tuple[Segment, ...]:
    starts = sorted({*forks, *(token + 1 for token in forks.values() if token is not None)})
    stops = [*starts[1:], total]
    ending_at = {stop - 1: index for index, stop in enumerate(stops)}
    follows = [forks.get(start, start - 1) for start in starts]
    return tuple(
        Segment(stop - start, None if token is None else ending_at[token])
        for start, stop, token in zip(starts, stops, follows, strict=True)
    )
