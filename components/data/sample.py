"""One tokenised training example."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Image:
    """Where an image's pixels are. Two images are equal if their files' bytes are."""

    digest: str
    path: str = field(compare=False)
    size: tuple[int, int] = field(compare=False)
    """Width and height, once it is upright."""
    stop: int = field(compare=False)
    """The position after the last token that stands for it in its sample."""
    start: int = field(default=0, compare=False)
    """The position of the first."""


def tokens_of(images: Iterable[Image]) -> int:
    return sum(image.stop - image.start for image in images)


@dataclass(frozen=True, eq=False)
class Sample:
    """Tokens and labels, aligned as in transformers: unshifted, with `IGNORE_INDEX` where nothing is trained."""

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    """One more label than there are tokens asks for a prediction from the last token."""
    origin: str = ""
    """Where the user finds it, such as `train.csv:17`."""
    rating: float = 0.0
    """How good it is: KTO's label as 1 or 0, a pair's margin, or a rollout's advantage."""
    row: str = ""
    """What rewards and metrics need of its row, as the JSON of a `KeptRow`."""
    images: tuple[Image, ...] = ()
    """In order. `input_ids` has all of their tokens, as the model's processor writes them."""

    def __len__(self) -> int:
        return len(self.input_ids)

    def scored_at_the_end(self) -> Self:
        """With a single prediction, from the last token, which is where a scalar head is read."""
        return replace(self, labels=np.append(np.full(len(self), IGNORE_INDEX), 0))

    @property
    def prompt_length(self) -> int:
        """The tokens before the first label."""
        return 1 + int(np.argmax(self.labels[1:] != IGNORE_INDEX))

    @property
    def num_label_tokens(self) -> int:
        # Nothing predicts the first token, so its label never counts.
        return int(np.count_nonzero(self.labels[1:] != IGNORE_INDEX))


def common_prefix(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    shorter = min(len(first), len(second))
    (differences,) = np.nonzero(first[:shorter] != second[:shorter])
    return int(differences[0]) if len(differences) else shorter
