"""A row as a question for the model, and the model's reply as text."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from meshtune.components.config.method import RowKind
from meshtune.components.data.batching.global_batch import Mix, Part
from meshtune.components.data.formats.prompts import KeptRow, before_last_reply
from meshtune.components.data.sample import Image, Sample
from meshtune.components.data.tokenizing.encoder import tokens_of_the_data
from meshtune.components.errors import UserError
from meshtune.components.generation.requests import Reply, Request
from meshtune.components.model.settings import eos_ids, position_table_size
from meshtune.components.model.source import ModelSource

logger = logging.getLogger(__name__)


class Question(NamedTuple):
    ids: NDArray[np.int64]
    origin: str
    row: KeptRow
    reference: str | None
    """The right reply, if the row has one. Like `Answer.verbatim`, it has its special tokens."""
    images: tuple[Image, ...] = ()


class Answer(NamedTuple):
    question: Question
    reply: Reply
    text: str
    """Without special tokens, as TRL gives it to a reward. The run's new tokens stay."""
    verbatim: str
    """With all of them, since a class's label may be one."""


class Speech:
    """How a model's tokens become text, and where its replies end."""

    def __init__(self, source: ModelSource, trained_stops: Sequence[int] = ()) -> None:
        self.tokenizer: PreTrainedTokenizerBase | None = source.tokenizer
        self._positions = position_table_size(source.config)
        stops: set[Any] = {*trained_stops, *eos_ids(source.generation_config())}
        stops.add(self.tokenizer.eos_token_id if self.tokenizer else None)
        self.stop_ids: tuple[int, ...] = tuple(sorted(stops - {None}))
        self.new_ids: set[int] = {*tokens_of_the_data(self.tokenizer).values()} - stops if self.tokenizer else set()
        """Special tokens that a reply says something with, such as a class's label."""
        added = self.tokenizer.added_tokens_decoder if self.tokenizer else {}
        self._skipped = {index for index, token in added.items() if token.special} - self.new_ids

    def text(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """Without a tokenizer, the ids with spaces between them."""
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        if skip_special_tokens and self.new_ids:
            ids, skip_special_tokens = [token for token in ids if token not in self._skipped], False
        return self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)

    def until_stop(self, ids: list[int]) -> list[int]:
        return ids[: next((place for place, token in enumerate(ids) if token in self.stop_ids), len(ids))]

    def question(self, sample: Sample) -> Question:
        """From a prompt, or from a sample that holds its last reply."""
        row, ids = KeptRow.loads(sample.row), sample.input_ids
        reference = row.reference
        if sample.num_label_tokens:
            ids, reply = np.split(ids, [len(before_last_reply(sample))])
            reference = reply.tolist()
        text = self.text(self.until_stop(reference), False) if isinstance(reference, list) else reference
        return Question(ids, sample.origin, row, text, tuple(one for one in sample.images if one.stop <= len(ids)))

    def request(
        self, prompt: NDArray[np.int64], limit: int, key: tuple[int, ...] = (0,), images: tuple[Image, ...] = ()
    ) -> Request:
        if self._positions and len(prompt) >= self._positions:
            raise UserError(f"A prompt has {len(prompt)} tokens, but the model has {self._positions} positions.")
        return Request(prompt, min(limit, self._positions - len(prompt)) if self._positions else limit, key, images)

    def answer(self, question: Question, reply: Reply) -> Answer:
        return Answer(question, reply, self.text(reply.said), self.text(reply.said, False))


def rows_to_ask(parts: Mix, kind: RowKind) -> list[tuple[Part, int]]:
    """A row that is cut has lost the end of its right reply, or all of it, so that an earlier turn would be asked."""
    rows = good_rows(parts, kind)
    if kind.prompts:
        return rows
    cut_at = {part: part.store.lengths.max() for part in parts if part.store.summary.cut_rows}
    whole = [(part, index) for part, index in rows if part.store.lengths[index] != cut_at.get(part)]
    asked = [(part, index) for part, index in whole if before_last_reply(part.store[index])]
    for count, cause in (
        (len(rows) - len(whole), "reach max_length, which cuts off the right reply"),
        (len(whole) - len(asked), "are not a prompt with a reply"),
    ):
        if count and asked:
            logger.warning("The replies' metrics leave out %d of %d rows, which %s.", count, len(rows), cause)
    return asked


def good_rows(parts: Mix, kind: RowKind) -> list[tuple[Part, int]]:
    """Each row's sample, by its index in the store. Of a pair the chosen one, and for KTO only the desirable."""
    rows = [(part, index) for part in parts for index in _one_per_row(part, kind).tolist()]
    return [(part, index) for part, index in rows if kind.rating != "label" or part.store.ratings[index]]


def _one_per_row(part: Part, kind: RowKind) -> NDArray[np.int64]:
    if part.store.summary.is_split:  # The cells that a row keeps are about its last reply.
        return part.samples[np.diff(part.store.rows[part.samples], append=-1) != 0]
    return part.samples[:: 2 if kind.pairs else 1]


def evenly_spread(rows: Sequence[Any], limit: int | None) -> list[Any]:
    """Not the first ones, because files are often sorted by their answer."""
    count = min(len(rows), limit or len(rows))
    return [rows[place * len(rows) // count] for place in range(count)]
