"""Random tokens, for measuring speed and memory without data. Name the function as `dataset._target_`."""

from collections.abc import Iterator

import numpy as np


def random_rows(
    count: int, mean_length: float, length_std: float = 0, longest: int = 2**20, vocab_size: int = 100, seed: int = 0
) -> Iterator[dict[str, list[int]]]:
    """Rows with normally distributed lengths, in which every token is trained."""
    generator = np.random.RandomState(seed)
    for _ in range(count):
        length = np.clip(int(generator.normal(mean_length, length_std)), 2, longest)
        yield {"input_ids": generator.randint(vocab_size, size=length).tolist()}
