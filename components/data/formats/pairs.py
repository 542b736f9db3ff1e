"""The formats of preference pairs. They differ in where the prompt is, and all become two whole examples."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from meshtune.components.data.formats.builtin import (
    Format,
    TextOrTurns,
    alpaca_prompt,
    as_turns,
    chat_column,
    exchange,
    from_tokenized,
    text_or_turns,
)
from meshtune.components.data.formats.columns import Record, Templates
from meshtune.components.data.formats.examples import IMAGE, Chat, Document, Example, Pair
from meshtune.components.data.formats.messages import parse_chat
from meshtune.components.data.reading.rows import BrokenRow, excerpt

SIDES = ("chosen", "rejected")
OPENAI_SIDES = ("preferred_output", "non_preferred_output")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
# Scripts from U+2E80 on, such as Chinese, put no spaces between words.
_LETTERS = re.compile(r"[^\W\u2e80-\U0010ffff]*")
_NO_PROMPT = "chosen and rejected do not start with the same prompt. If it is in another column, set the key `prompt`"


def _from_tokenized(record: Record, templates: Templates) -> Pair:
    def side(key: str) -> Example:
        if not isinstance(cells := _structure(key, record, templates), dict):
            raise BrokenRow(f"{key} must be an object with 'input_ids', but is {excerpt(cells)}")
        return from_tokenized(Record(cells), {})

    return Pair(*map(side, SIDES))


def _from_openai(record: Record, templates: Templates) -> Pair:
    if not isinstance(cells := record.nested("input"), dict):
        raise BrokenRow(f"the column 'input' must be an object with 'messages', but is {excerpt(cells)}")
    sides = [text_or_turns(column, record, {}) for column in OPENAI_SIDES]
    return _after(Record(cells).items("messages"), sides, tools=cells.get("tools"))


def _from_implicit(record: Record, templates: Templates) -> Pair:
    sides = _sides(record, templates)
    if any(isinstance(side, list) for side in sides):
        return _of_whole_chats(sides)
    if record.text("system").strip():
        raise BrokenRow("chosen and rejected are whole texts, with no place for 'system'. Set the key `prompt`")
    return _of_whole_texts(*map(str, sides))


def _explicit(read_prompt: Callable[[Record, Templates], TextOrTurns], separator: str = "") -> Callable[..., Pair]:
    def convert(record: Record, templates: Templates) -> Pair:
        sides = _sides(record, templates)
        if not all(isinstance(side, list) and _roles(side[:1])[0] in ("system", "user") for side in sides):
            return _after(read_prompt(record, templates), sides, separator)
        # These are whole chats, as in UltraFeedback, where the prompt's column only repeats a part of them.
        pair, said = _of_whole_chats(sides), _texts(sides[0])
        with suppress(BrokenRow):
            if not _texts(read_prompt(record, templates)) <= said:
                record.notes.add("have whole chats as chosen and rejected, and another prompt, which is not used")
        return pair

    return convert


def holds_tokens(record: Record, templates: Templates) -> bool:
    cells = _structure("chosen", record, templates)
    return isinstance(cells, dict) and Record(cells).find("input_ids") is not None


def holds_plain_text(record: Record, templates: Templates) -> bool:
    """Whether nothing in `chosen` shows if it starts with its prompt."""
    chosen = _structure("chosen", record, templates)
    return not isinstance(chosen, list | dict) and not _is_transcript(str(chosen))


def _structure(key: str, record: Record, templates: Templates) -> Any:
    column = templates[key].only_column if key in templates else key
    return column and record.structure(column)


def _sides(record: Record, templates: Templates) -> list[TextOrTurns]:
    sides = [text_or_turns(key, record, templates) for key in SIDES]
    transcripts = [_SPEAKER.split(side)[1:] for side in sides if isinstance(side, str) and _is_transcript(side)]
    if len(transcripts) < len(sides):
        return sides
    return [
        [{"role": speaker, "content": text.strip()} for speaker, text in zip(parts[::2], parts[1::2], strict=True)]
        for parts in transcripts
    ]


def _is_transcript(text: str) -> bool:
    """As in Anthropic's HH."""
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def _roles(turns: list[Any]) -> list[str]:
    return [message["role"] for message in parse_chat(turns, context=len(turns)).messages]


def _texts(prompt: TextOrTurns) -> set[str]:
    turns = as_turns(prompt, "user")
    return {turn["content"].replace(IMAGE, "").strip() for turn in parse_chat(turns, context=len(turns)).messages}


def _after(prompt: TextOrTurns, sides: list[TextOrTurns], separator: str = "", tools: Any = None) -> Pair:
    if isinstance(prompt, str) and all(isinstance(side, str) for side in sides):
        return Pair(*(exchange(prompt, str(side), separator) for side in sides))
    context = as_turns(prompt, "user")
    if _roles(context[-1:])[-1] == "assistant":
        raise BrokenRow("the prompt ends with a reply, but only chosen and rejected should hold the last one")
    return _checked([parse_chat(context + as_turns(side, "assistant"), tools, len(context)) for side in sides])


def _of_whole_chats(sides: list[TextOrTurns]) -> Pair:
    """The prompt is the turns that both start with. Of equal chats, it is all but the last."""
    chats = [parse_chat(as_turns(side, "assistant")) for side in sides]
    prompt = frozenset(range(_first_difference(*(chat.messages for chat in chats))))
    return _checked([replace(chat, untrained=chat.untrained | prompt) for chat in chats])


def _checked(chats: list[Chat]) -> Pair:
    prompts = []
    for name, chat in zip(SIDES, chats, strict=True):
        if not chat.trained:
            raise BrokenRow(f"{name} has no assistant's reply to train on after the prompt")
        prompts.append(chat.messages[: chat.trained[0]])
    if prompts[0] != prompts[1] or not prompts[0]:
        raise BrokenRow(_NO_PROMPT)
    if chats[0].images != chats[1].images:
        raise BrokenRow("chosen and rejected do not have the same images")
    return Pair(*chats)


def _of_whole_texts(chosen: str, rejected: str) -> Pair:
    """The prompt is the words that both start with. Of equal texts, it is all but the last."""
    start = _first_difference(chosen.rstrip(), rejected.rstrip())
    if any(_letters(text[start : start + 1]) for text in (chosen, rejected)):
        start -= _letters(chosen[:start][::-1])
    start = len(chosen[:start].rstrip(" "))  # A space belongs to the word after it, as tokenizers see it.
    if not chosen[:start].strip():
        raise BrokenRow(_NO_PROMPT)
    return Pair(Document(chosen, start), Document(rejected, start))


def _first_difference(first: Sequence[Any], second: Sequence[Any]) -> int:
    """If there is none, the last place that both have, so that each keeps a reply."""
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)) - 1)


def _letters(text: str) -> int:
    """How many letters `text` starts with."""
    return len(text) - len(_LETTERS.sub("", text, count=1))


# `auto` takes the first that fits, but `tokenized` by its cells.
PAIR_FORMATS = {
    "tokenized": Format(_from_tokenized, SIDES, has_turns=False),
    "openai": Format(_from_openai, ("input", *OPENAI_SIDES), has_tools=True),
    "messages": Format(_explicit(chat_column), ("messages", *SIDES), has_tools=True),
    "sharegpt": Format(_explicit(lambda row, _: row.items("conversations")), ("conversations", *SIDES), has_tools=True),
    "alpaca": Format(_explicit(alpaca_prompt, "\n\n"), ("instruction", *SIDES), ("input", "history"), has_tools=True),
    "explicit": Format(_explicit(partial(text_or_turns, "prompt")), ("prompt", *SIDES), has_tools=True),
    "orca": Format(_explicit(partial(text_or_turns, "question"), "\n\n"), ("question", *SIDES), has_tools=True),
    "implicit": Format(_from_implicit, SIDES, has_tools=True),
}
