"""Making tokens fit the model: its vocabulary, its way to align labels, and the longest sample that the user allows."""

from itertools import pairwise

import numpy as np

from meshtune.components.data.formats.examples import Tokens
from meshtune.components.data.reading.rows import BrokenRow
from meshtune.components.data.sample import IGNORE_INDEX


def check_vocabulary(tokens: Tokens, vocab_size: int) -> None:
    for what, ids in (("token id", tokens.input_ids), ("label", tokens.labels[tokens.labels != IGNORE_INDEX])):
        if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
            raise BrokenRow(
                f"the {what} {outside[0]} is outside the model's vocabulary of {vocab_size}. "
                "Use the tokenizer that belongs to the model"
            )


def align_labels(shifted: Tokens) -> Tokens:
    """From labels that name the next token to labels under their own token. The last label may add a token."""
    last = shifted.labels[-1:]
    input_ids = np.concatenate([shifted.input_ids, last[last != IGNORE_INDEX]])
    return Tokens(input_ids, np.concatenate([[IGNORE_INDEX], shifted.labels])[: len(input_ids)])


def is_aligned(tokens: Tokens) -> bool:
    """Whether every label is the token at its own position, and that cannot be a token which happens to repeat."""
    labelled = tokens.labels != IGNORE_INDEX
    is_next = (tokens.labels[:-1] == tokens.input_ids[1:])[labelled[:-1]]
    return bool((tokens.labels == tokens.input_ids)[labelled].all() and not is_next.all())


def split_document(length: int, max_length: int) -> list[tuple[int, int]]:
    """Consecutive pieces that cover a document."""
    bounds = [*range(0, length, max_length), length]
    # A token that is alone in its piece would never be predicted, and the last one is EOS.
    if length > max_length > 2 and length % max_length == 1:
        bounds[-2] -= 1
    return list(pairwise(bounds))
