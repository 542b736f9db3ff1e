"""The formats: which columns each needs, and the function that turns its row into an example."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.data.columns import ColumnTemplate, Record, as_text
from meshtune.components.data.examples import Chat, Document, Example, Tokens
from meshtune.components.data.messages import parse_chat
from meshtune.components.data.rows import BrokenRow, Row, column_key, excerpt
from meshtune.components.errors import UserError, suggest

Templates = dict[str, ColumnTemplate]
"""The templates that the user set, by their key."""


def _exchange(prompt: str, reply: str, separator: str) -> Chat:
    return Chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}], separator=separator)


def _templated(key: str, record: Record, templates: Templates) -> str | None:
    return templates[key].fill_required(record) if key in templates else None


def from_messages(record: Record, templates: Templates) -> Example:
    turns = [_as_message(turn) for turn in record.items("messages")]
    return parse_chat(turns, record.nested("tools") or record.nested("functions"))


def from_sharegpt(record: Record, templates: Templates) -> Example:
    return parse_chat([_as_message(turn) for turn in record.items("conversations")], record.nested("tools"))


def _as_message(turn: Any) -> Any:
    """A ShareGPT turn in OpenAI's spelling. Real files have either kind of turn under either column name."""
    if not isinstance(turn, dict) or "from" not in turn:
        return turn
    if turn["from"] == "function_call":
        return {**turn, "role": "assistant", "tool_calls": turn.get("value")}
    return {**turn, "role": turn["from"], "content": turn.get("value")}


def from_alpaca(record: Record, templates: Templates) -> Example:
    prompt = "\n\n".join(part for part in (record.text("instruction"), record.text("input")) if part.strip())
    last = _exchange(prompt or record.filled("instruction"), record.filled("output"), separator="\n\n")
    history = record.nested("history")
    if not history:
        return last
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BrokenRow(f"the column 'history' must be a list of [prompt, reply] pairs, but is {excerpt(history)}")
    earlier = [turn for asked, reply in history for turn in _exchange(as_text(asked), as_text(reply), "").messages]
    return parse_chat(earlier + last.messages)


def from_prompt_completion(record: Record, templates: Templates) -> Example:
    def side(key: str) -> Any:
        if key in templates:
            return templates[key].fill_required(record)
        match record.require(key):
            case [{"role": _}, *_] as turns:
                return turns
        return record.filled(key)

    prompt, completion = side("prompt"), side("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        return _exchange(prompt, completion, separator="")
    context = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    replies = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    context = [{**turn, "weight": 0} if isinstance(turn, dict) else turn for turn in context]
    return parse_chat(context + replies, record.nested("tools"))


def from_text(record: Record, templates: Templates) -> Example:
    return Document(_templated("text", record, templates) or record.filled("text"))


def from_squad(record: Record, templates: Templates) -> Example:
    record.require("answers")
    match record.nested("answers"):
        case {"text": [answer, *_]} | [{"text": answer}, *_] | [str(answer), *_]:
            record = Record({"answer": answer, **record.cells})
        case {"text": []} | []:
            record = Record({"answer": "unanswerable", **record.cells})
        case other:
            raise BrokenRow(f"the column 'answers' must hold a list of answer texts, but is {excerpt(other)}")
    prompt = _templated("prompt", record, templates)
    reply = _templated("completion", record, templates) or record.filled("answer")
    if prompt is not None:
        return _exchange(prompt, reply, separator="")
    return _exchange(f"Context: {record.filled('context')}\nQuestion: {record.filled('question')}\nAnswer:", reply, " ")


def from_hellaswag(record: Record, templates: Templates) -> Example:
    endings = {str(index): as_text(ending) for index, ending in enumerate(record.items("endings"))}
    label = record.filled("label").strip()
    if not endings.get(label, "").strip():
        raise BrokenRow(f"the label {excerpt(label)} does not pick one of the {len(endings)} endings, counted from 0")
    return _exchange(record.filled("ctx"), endings[label], separator=" ")


def from_tokenized(record: Record, templates: Templates) -> Example:
    input_ids = _integers(record, "input_ids")
    given = {key: _integers(record, key) for key in ("labels", "attention_mask") if record.nested(key) is not None}
    for key, values in given.items():
        if len(values) != len(input_ids):
            raise BrokenRow(f"there are {len(input_ids)} input_ids, but {len(values)} {key}")
    real = given.get("attention_mask", np.ones_like(input_ids)) != 0
    if not real.any():
        raise BrokenRow("the attention_mask hides every token")
    return Tokens(input_ids[real], given.get("labels", input_ids)[real])


def _integers(record: Record, column: str) -> NDArray[np.int64]:
    values = record.items(column)
    if set(map(type, values)) != {int} or max(map(abs, values)) >= 2**63:
        raise BrokenRow(f"the column {column!r} must be a list of token ids, but is {excerpt(values)}")
    return np.array(values, dtype=np.int64)


class Format(NamedTuple):
    convert: Callable[[Record, Templates], Example]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


# `auto` takes the first that fits. Datasets often carry a flattened `text` or `prompt` beside a richer form.
FORMATS = {
    "tokenized": Format(from_tokenized, ("input_ids",), ("labels", "attention_mask")),
    "messages": Format(from_messages, ("messages",), ("system", "tools", "functions")),
    "sharegpt": Format(from_sharegpt, ("conversations",), ("system", "tools")),
    "squad": Format(from_squad, ("context", "question", "answers"), ("system",)),
    "hellaswag": Format(from_hellaswag, ("ctx", "endings", "label"), ("system",)),
    "alpaca": Format(from_alpaca, ("instruction", "output"), ("input", "system", "history")),
    "prompt_completion": Format(from_prompt_completion, ("prompt", "completion"), ("system", "tools")),
    "text": Format(from_text, ("text",)),
}


class Converter:
    """Turns one dataset's rows into examples. The first row decides the format."""

    def __init__(self, config: DatasetConfig, section: str) -> None:
        self._section = section
        sources = {key: getattr(config, key) for key in ("system", "prompt", "completion", "text")}
        self._templates = {
            key: ColumnTemplate(source, f"{section}.{key}") for key, source in sources.items() if source is not None
        }
        if config.format != "auto":
            self._candidates: list[str] = [config.format]
        elif "prompt" in self._templates or "completion" in self._templates:
            self._candidates = ["squad", "prompt_completion"]
        else:
            self._candidates = ["text"] if "text" in self._templates else list(FORMATS)
        self.format: str | None = None
        self.unused_columns: list[str] = []

    def fits(self, columns: Iterable[str]) -> bool:
        return self._first_fit(columns) is not None

    def convert(self, origin: str, cells: dict[str, Any]) -> Example:
        name = self.format or self._choose(origin, list(cells))
        record = Record(cells)
        example = FORMATS[name].convert(record, self._templates)
        if not isinstance(example, Chat):
            if "system" in self._templates:
                raise UserError(
                    f"{self._section}.system is set, but {origin} is {name} data, with no turns. Remove it."
                )
            return example
        system = self._templates["system"].fill(record) if "system" in self._templates else record.text("system")
        if not system.strip() or example.messages[0]["role"] == "system":
            return example
        messages = [{"role": "system", "content": system}, *example.messages]
        return replace(example, messages=messages, untrained=frozenset(index + 1 for index in example.untrained))

    def _needed(self, name: str) -> list[str]:
        """The format's own columns, except where a template stands in, and those that the templates name."""
        named = [column for template in self._templates.values() for column in template.columns]
        own = [column for column in FORMATS[name].required if column not in self._templates]
        return own + [column for column in named if (name, column) != ("squad", "answer")]

    def _first_fit(self, columns: Iterable[str]) -> str | None:
        present = set(map(column_key, columns))
        return next((name for name in self._candidates if present >= set(map(column_key, self._needed(name)))), None)

    def _choose(self, origin: str, columns: list[str]) -> str:
        for key, template in self._templates.items():
            if key != "system" and template.source in columns:
                raise UserError(f'{self._section}.{key} is a template. For the column, write "{{{template.source}}}".')
        self.format = self._first_fit(columns)
        if self.format is None:
            raise UserError(f"{origin}: {self._explain_misfit(columns)}")
        used = set(map(column_key, [*self._needed(self.format), *FORMATS[self.format].optional]))
        self.unused_columns = [column for column in columns if column_key(column) not in used]
        return self.format

    def _explain_misfit(self, columns: list[str]) -> str:
        found = f"The columns are: {', '.join(map(excerpt, columns[:30])) or 'none'}."
        present = set(map(column_key, columns))
        shown = [column for column in columns if column.isprintable() and len(column) < 60]
        for key, template in self._templates.items():
            if missing := [column for column in template.columns if column_key(column) not in present]:
                hint = suggest(missing[0], shown)
                hint = hint if hint.startswith("Did") else "Write {{ and }} for braces that are text."
                return f"{self._section}.{key} names the column {missing[0]!r}, which is not there. {found} {hint}"
        if len(self._candidates) < len(FORMATS):
            name = self._candidates[-1]
            problem = f"format {name} needs the columns {', '.join(map(repr, self._needed(name)))}"
        else:
            problem = "no format fits"
        guesses = [column for column in shown if column_key(column) not in ("id", "index")]
        first, second = (*guesses, "column", "other column")[:2]
        return (
            f"{problem}. {found} Say which to train on, for example:\n"
            f'  {self._section}:\n    prompt: "{{{first}}}"\n    completion: "{{{second}}}"\n'
            f'or, for whole documents:\n    text: "{{{first}}}"'
        )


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
