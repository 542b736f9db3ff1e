"""Making tokens fit the model: its vocabulary, and the longest sample that the user allows."""

from itertools import pairwise

import numpy as np

from meshtune.components.data.reading.rows import BrokenRow
from meshtune.components.data.sample import IGNORE_INDEX, Image, Sample


def check_vocabulary(tokens: Sample, vocab_size: int) -> None:
    for what, ids in (("token id", tokens.input_ids), ("label", tokens.labels[tokens.labels != IGNORE_INDEX])):
        if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
            raise BrokenRow(
                f"the {what} {outside[0]} is outside the model's vocabulary of {vocab_size}. "
                "Use the tokenizer that belongs to the model"
            )


def cut(sample: Sample, max_length: int) -> tuple[int, tuple[Image, ...]]:
    """How many tokens stay, and which images. One that does not fit goes whole, with all since the last label."""
    images = tuple(image for image in sample.images if image.stop <= max_length)
    if len(images) < len(sample.images):
        labelled = np.flatnonzero(sample.labels[: min(sample.images[len(images)].start, max_length)] != IGNORE_INDEX)
        max_length = 1 + int(labelled.max(initial=0))
        images = tuple(image for image in images if image.stop <= max_length)
    return max_length, images


def split_document(length: int, max_length: int) -> list[tuple[int, int]]:
    """Consecutive pieces that cover a document."""
    bounds = [*range(0, length, max_length), length]
    # A token that is alone in its piece would never be predicted, and the last one is EOS.
    if length > max_length > 2 and length % max_length == 1:
        bounds[-2] -= 1
    return list(pairwise(bounds))
