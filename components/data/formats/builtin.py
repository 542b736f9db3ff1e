"""The formats: which columns each needs, and the function that turns its row into an example."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshtune.components.data.formats.columns import Record, Templates, as_text
from meshtune.components.data.formats.examples import Chat, Document, Example, Pair
from meshtune.components.data.formats.messages import parse_chat
from meshtune.components.data.reading.rows import BrokenRow, Row, excerpt
from meshtune.components.data.sample import IGNORE_INDEX, Sample

TextOrTurns = str | list[Any]
# Where one of these is 0, the token is no label.
_LABEL_MASKS = ("loss_mask", "completion_mask", "assistant_masks")


def exchange(prompt: str, reply: str, separator: str) -> Chat:
    return Chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}], separator=separator)


def _cell(key: str, record: Record, templates: Templates, column: str = "") -> str:
    """The text of the template `key`, or without one that of the format's own column."""
    return templates[key].fill_required(record) if key in templates else record.filled(column or key)


def text_or_turns(key: str, record: Record, templates: Templates) -> TextOrTurns:
    """Like `_cell`, for one side of an exchange."""
    if key in templates:
        return templates[key].turns(record) or templates[key].fill_required(record)
    match record.require(key):
        case [{"role": _, "content": _}, *_] as turns:  # Even with a role that is unknown, and will be refused.
            return turns
    return record.turns(key) or record.filled(key)


def as_turns(side: TextOrTurns, role: str) -> list[Any]:
    return [{"role": role, "content": side}] if isinstance(side, str) else side


def chat_column(record: Record, templates: Templates) -> list[Any]:
    return record.items(templates["messages"].columns[0] if "messages" in templates else "messages")


def from_messages(record: Record, templates: Templates) -> Example:
    return parse_chat(chat_column(record, templates))


def from_sharegpt(record: Record, templates: Templates) -> Example:
    return parse_chat(record.items("conversations"))


def alpaca_prompt(record: Record, templates: Templates) -> TextOrTurns:
    prompt = "\n\n".join(part for part in (record.text("instruction"), record.text("input")) if part.strip())
    prompt, history = prompt or record.filled("instruction"), record.nested("history")
    if not history:
        return prompt
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BrokenRow(f"the column 'history' must be a list of [prompt, reply] pairs, but is {excerpt(history)}")
    earlier = [turn for asked, reply in history for turn in exchange(as_text(asked), as_text(reply), "").messages]
    return earlier + as_turns(prompt, "user")


def from_alpaca(record: Record, templates: Templates) -> Example:
    prompt, reply = alpaca_prompt(record, templates), record.filled("output")
    if isinstance(prompt, str):
        return exchange(prompt, reply, separator="\n\n")
    return parse_chat(prompt + as_turns(reply, "assistant"))


def from_prompt_completion(record: Record, templates: Templates) -> Example:
    prompt, completion = (text_or_turns(key, record, templates) for key in ("prompt", "completion"))
    if isinstance(prompt, str) and isinstance(completion, str):
        return replace(exchange(prompt, completion, separator=""), has_completion=True)
    context, replies = as_turns(prompt, "user"), as_turns(completion, "assistant")
    if replies[: len(context)] == context and len(replies) > len(context):  # The completion repeats the prompt.
        replies = replies[len(context) :]
    return replace(parse_chat(context + replies, context=len(context)), has_completion=True)


def from_text(record: Record, templates: Templates) -> Example:
    if "text" in templates and templates["text"].turns(record):
        raise BrokenRow("the text template names a column of turns. Name it with the key `messages` instead")
    return Document(_cell("text", record, templates))


def from_squad(record: Record, templates: Templates) -> Example:
    record.require("answers")
    match record.nested("answers"):
        case {"text": [answer, *_]} | [{"text": answer}, *_] | [str(answer), *_]:
            record = Record({"answer": answer, **record.cells})
        case {"text": []} | []:
            record = Record({"answer": "unanswerable", **record.cells})
        case other:
            raise BrokenRow(f"the column 'answers' must hold a list of answer texts, but is {excerpt(other)}")
    reply = _cell("completion", record, templates, column="answer")
    if "prompt" in templates:
        return exchange(_cell("prompt", record, templates), reply, separator="")
    return exchange(f"Context: {record.filled('context')}\nQuestion: {record.filled('question')}\nAnswer:", reply, " ")


def from_hellaswag(record: Record, templates: Templates) -> Example:
    endings = {str(index): as_text(ending) for index, ending in enumerate(record.items("endings"))}
    label = record.filled("label").strip()
    if not endings.get(label, "").strip():
        raise BrokenRow(f"the label {excerpt(label)} does not pick one of the {len(endings)} endings, counted from 0")
    return exchange(record.filled("ctx"), endings[label], separator=" ")


def from_donut(record: Record, templates: Templates) -> Example:
    """A document's fields as tags, which is how Donut and its datasets, such as CORD, spell a parse."""
    match record.nested("ground_truth"):
        case {"gt_parses": [parse, *_]} | {"gt_parse": dict(parse)}:
            return exchange(_cell("prompt", record, templates), _as_tags(parse), separator="")
        case other:
            raise BrokenRow(f"the column 'ground_truth' must be an object with 'gt_parse', but is {excerpt(other)}")


def _as_tags(value: Any) -> str:
    if isinstance(value, list):
        return "<sep/>".join(map(_as_tags, value))
    if not isinstance(value, dict):
        return str(value)
    if value.keys() == {"text_sequence"}:
        return str(value["text_sequence"])
    return "".join(f"<s_{key}>{_as_tags(value[key])}</s_{key}>" for key in sorted(value, reverse=True))


def from_tokenized(record: Record, templates: Templates) -> Example:
    input_ids = _integers(record, "input_ids")
    optional = ("labels", "attention_mask", *_LABEL_MASKS)
    given = {key: _integers(record, key) for key in optional if record.nested(key) is not None}
    for key, values in given.items():
        if len(values) != len(input_ids):
            raise BrokenRow(f"there are {len(input_ids)} input_ids, but {len(values)} {key}")
    real = given.get("attention_mask", np.ones_like(input_ids)) != 0
    if not real.any():
        raise BrokenRow("the attention_mask hides every token")
    labels = given.get("labels", input_ids)
    for mask in given.keys() & _LABEL_MASKS:
        labels = np.where(given[mask] != 0, labels, IGNORE_INDEX)
    return Sample(input_ids[real], labels[real])


def with_aligned_labels(shifted: Sample, notes: set[str]) -> Sample:
    """From labels that name the next token to labels under their own token. The last label may add a token."""
    ids, labels = shifted.input_ids, shifted.labels
    labelled = labels != IGNORE_INDEX
    # Taken as shifted, these would teach the model to repeat each token. A token may also just happen to repeat.
    if (labels == ids)[labelled].all() and not (labels[:-1] == ids[1:])[labelled[:-1]].all():
        notes.add("have labels that equal their tokens, and are taken as not shifted")
        return shifted
    ids = np.concatenate([ids, labels[-1:][labelled[-1:]]])
    return Sample(ids, np.concatenate([[IGNORE_INDEX], labels])[: len(ids)])


def _integers(record: Record, column: str) -> NDArray[np.int64]:
    values = record.items(column)
    if column in _LABEL_MASKS and all(value in (0, 1) for value in values):
        values = list(map(int, values))
    if set(map(type, values)) != {int} or max(map(abs, values)) >= 2**63:
        raise BrokenRow(f"the column {column!r} must be a list of token ids, but is {excerpt(values)}")
    return np.array(values, dtype=np.int64)


class Format(NamedTuple):
    convert: Callable[[Record, Templates], Example | Pair]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    has_turns: bool = True
    has_tools: bool = False


# `auto` takes the first that fits. Datasets often carry a flattened `text` or `prompt` beside a richer form.
FORMATS = {
    "tokenized": Format(from_tokenized, ("input_ids",), ("labels", "attention_mask", *_LABEL_MASKS), has_turns=False),
    "messages": Format(from_messages, ("messages",), has_tools=True),
    "sharegpt": Format(from_sharegpt, ("conversations",), has_tools=True),
    "squad": Format(from_squad, ("context", "question", "answers")),
    "hellaswag": Format(from_hellaswag, ("ctx", "endings", "label")),
    "alpaca": Format(from_alpaca, ("instruction", "output"), ("input", "history"), has_tools=True),
    "prompt_completion": Format(from_prompt_completion, ("prompt", "completion"), has_tools=True),
    "text": Format(from_text, ("text",), has_turns=False),
    "donut": Format(from_donut, ("prompt", "ground_truth")),
}
ONLY_BY_NAME = ("donut",)
"""Its columns are also those of a prompt with a right answer."""


def flatten_squad(rows: Iterable[Row]) -> Iterator[Row]:
    """One row per question, where a row is an article of the original SQuAD files. Other rows pass through."""
    for row in rows:
        match row.cells:
            case {"paragraphs": [{"qas": list()}, *_] as paragraphs, **article}:
                yield from _questions(row.origin, article.get("title", ""), paragraphs)
            case {"data": [{"paragraphs": list()}, *_] as articles}:
                yield from flatten_squad(Row(row.origin, item) for item in articles if isinstance(item, dict))
            case _:
                yield row


def _questions(origin: str, title: object, paragraphs: list[Any]) -> Iterator[Row]:
    for number, paragraph in enumerate(paragraphs, 1):
        match paragraph:
            case {"context": context, "qas": list(questions)} if all(isinstance(item, dict) for item in questions):
                for index, question in enumerate(questions, 1):
                    place = f"{origin} (paragraph {number}, question {index})"
                    yield Row(place, {"title": title, "context": context, **question})
            case _:
                yield Row(f"{origin} (paragraph {number})", BrokenRow("a paragraph needs 'context' and a list 'qas'"))
