"""Rows as prompts for the model to reply to, and what rewards and metrics need to judge the reply."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from meshtune.components.data.formats.builtin import FORMATS, Format, TextOrTurns, alpaca_prompt, text_or_turns
from meshtune.components.data.formats.columns import Record, Templates, as_text, is_empty
from meshtune.components.data.formats.examples import IMAGE, Chat, Example, Message
from meshtune.components.data.formats.images import without_pixels
from meshtune.components.data.formats.messages import parse_chat
from meshtune.components.data.reading.rows import BrokenRow
from meshtune.components.data.sample import IGNORE_INDEX, Sample

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "reference", "target", "label")


class KeptRow(NamedTuple):
    cells: dict[str, Any]
    chat: list[Message] | None = None
    """The turns before the last reply. None for a row of tokens."""
    is_text: bool = True
    """Whether the row gave its prompt as text, and not as turns."""
    reference: str | list[int] | None = None
    """The right reply, if the row has one and its sample does not hold it."""

    def dumps(self) -> str:
        return json.dumps(self, default=as_text)

    @classmethod
    def loads(cls, text: str) -> "KeptRow":
        return cls(*json.loads(text)) if text else cls({})


def _asking(prompt: TextOrTurns, separator: str) -> Chat:
    if isinstance(prompt, str):
        return Chat([{"role": "user", "content": prompt}], separator=separator)
    chat = parse_chat(prompt)
    if chat.messages[-1]["role"] == "assistant":
        raise BrokenRow("the prompt ends with the assistant's turn, but the model has to start its own reply")
    return chat


def from_prompt(record: Record, templates: Templates) -> Example:
    return _asking(text_or_turns("prompt", record, templates), "")


def from_instruction(record: Record, templates: Templates) -> Example:
    return _asking(alpaca_prompt(record, templates), "\n\n")


PROMPT_FORMATS = {name: found for name, found in FORMATS.items() if name != "text"} | {
    "prompt": Format(from_prompt, ("prompt",), has_tools=True),
    "instruction": Format(from_instruction, ("instruction",), ("input", "history"), has_tools=True),
}


def split_off_reply(example: Example, record: Record) -> tuple[Example, KeptRow]:
    """The example up to its last reply. Without one, a column with a name such as `answer` is the reference."""
    answers = (record.get(column) for column in ANSWER_COLUMNS)
    kept = KeptRow(record.cells, reference=next((as_text(cell) for cell in answers if not is_empty(cell)), None))
    if isinstance(example, Sample):
        if prompt := len(before_last_reply(example)):
            kept = kept._replace(reference=example.input_ids[prompt:].tolist())
        ids = example.input_ids[: prompt or None]
        return Sample(ids, np.full_like(ids, IGNORE_INDEX)), kept
    if not isinstance(example, Chat):
        return example, kept
    turns = list(example.messages)
    if turns[-1]["role"] == "assistant":
        reply = turns.pop()
        calls = [call["function"] for call in reply.get("tool_calls", ())]
        kept = kept._replace(reference=reply["content"] or as_text(calls))
    kept = kept._replace(chat=turns, is_text=example.separator is not None)
    if example.images:
        texts = [turn | {"content": turn["content"].replace(IMAGE, "")} for turn in turns]
        kept = kept._replace(cells=without_pixels(kept.cells), chat=texts)
    return replace(example, messages=turns), kept


def before_last_reply(sample: Sample) -> list[int]:
    """Empty for a sample that is labelled throughout."""
    is_label = np.append(False, sample.labels != IGNORE_INDEX)
    starts = np.flatnonzero(is_label[1:] & ~is_label[:-1])
    return sample.input_ids[: starts[-1] if len(starts) else 0].tolist()
