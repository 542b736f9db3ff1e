"""What one forward pass computes: a flat run of tokens, and the predictions asked of it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from meshtune.components.data.sample import IGNORE_INDEX, Image, Sample


class Segment(NamedTuple):
    """Consecutive tokens. Each attends to those before it in the segment, and to all of its ancestor segments."""

    length: int
    parent: int | None = None


class Pictured(NamedTuple):
    """A sample that has images."""

    input_ids: NDArray[np.int64]
    images: tuple[Image, ...]
    path: NDArray[np.int64]
    """Where its tokens lie in the whole micro-batch, as far as they are computed."""


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The arrays stay on the host, so that rearranging them never waits for a device."""

    input_ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    """Each token's position in its own sample."""
    segments: tuple[Segment, ...]
    """They tile the tokens, in depth-first order."""
    requests: NDArray[np.int64]
    """One row (token index, target, number) per label, already shifted. The number is its place in the global batch."""
    occurrences: NDArray[np.int64]
    """How many samples each token stands for: several in a shared prefix, and none in padding."""
    owners: NDArray[np.int64] | None = None
    """The index in the global batch of each token's sample. None where prefixes may be shared."""
    pictured: tuple[Pictured, ...] = ()

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def labels(self) -> NDArray[np.int64]:
        """One row (token index, target, count) per prediction. One that several samples ask for is made once."""
        return self._merged[0]

    @property
    def label_rows(self) -> NDArray[np.int64]:
        """The row of `labels` that answers each request."""
        return self._merged[1]

    @cached_property
    def _merged(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        tokens, targets, _ = self.requests.T
        base = targets.max(initial=0) + 1
        keys, rows, counts = np.unique(tokens * base + targets, return_inverse=True, return_counts=True)
        return np.stack([keys // base, keys % base, counts], axis=1), rows

    @classmethod
    def of_sample(cls, sample: Sample, first_label: int = 0) -> Self:
        count, requests = len(sample), label_requests(sample, first_label)
        tokens = np.arange(count)
        pictured = (Pictured(sample.input_ids, sample.images, tokens),) if sample.images else ()
        return cls(sample.input_ids, tokens, (Segment(count),), requests, np.ones(count, int), pictured=pictured)

    @classmethod
    def label_free(cls) -> Self:
        """For a rank that is short of work but has to join every collective."""
        zeros = np.zeros(2, np.int64)
        return replace(cls.of_sample(Sample(zeros, np.full(2, IGNORE_INDEX))), occurrences=zeros)

    def of_tokens(self, tokens: NDArray[np.int64]) -> Self:
        """Some of the tokens and their predictions. The segments still describe all."""
        index = np.full(len(self), -1)
        index[tokens] = np.arange(len(tokens))
        requests = np.column_stack([index[self.requests[:, 0]], self.requests[:, 1:]])
        arrays = {name: getattr(self, name)[tokens] for name in ("input_ids", "positions", "occurrences")}
        owners = None if self.owners is None else self.owners[tokens]
        return replace(self, requests=requests[requests[:, 0] >= 0], owners=owners, **arrays)

    def padded(self, count: int) -> Self:
        """With `count` more tokens at the end, which nothing attends to and nothing is predicted from."""
        if count == 0:
            return self
        zeros = np.zeros(count, np.int64)
        return replace(
            self,
            input_ids=np.concatenate([self.input_ids, zeros]),
            positions=np.concatenate([self.positions, zeros]),
            occurrences=np.concatenate([self.occurrences, zeros]),
            owners=None if self.owners is None else np.concatenate([self.owners, zeros]),
            segments=(*self.segments, Segment(count)),
        )


def label_requests(sample: Sample, first_label: int) -> NDArray[np.int64]:
    (indices,) = np.nonzero(sample.labels[1:] != IGNORE_INDEX)
    return np.stack([indices, sample.labels[indices + 1], first_label + np.arange(len(indices))], axis=1)
