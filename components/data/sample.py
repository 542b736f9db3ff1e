"""One tokenised training example."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

IGNORE_INDEX = -100


@dataclass(frozen=True, eq=False)
class Sample:
    """Tokens and labels, aligned as in transformers: unshifted, with `IGNORE_INDEX` where nothing is trained."""

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    origin: str = ""
    """Where the user finds it, such as `train.csv:17`."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def num_label_tokens(self) -> int:
        # Nothing predicts the first token, so its label never counts.
        return int(np.count_nonzero(self.labels[1:] != IGNORE_INDEX))
