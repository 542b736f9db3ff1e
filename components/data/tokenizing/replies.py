"""Finding the replies in a rendered chat, for any chat template.

A chat is rendered twice: as it is, and with a numbered mark at both ends of every text. If taking the marks out
gives the first rendering, then they show where each text went, whatever the template moved, trimmed or rewrote.
Nothing is ever searched for by its wording, so a reply may repeat the user's words.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any, Literal, NamedTuple

from meshtune.components.data.formats.examples import IMAGE, Chat, Message
from meshtune.components.data.reading.rows import BrokenRow
from meshtune.components.data.tokenizing.chat_template import USER, ChatTemplate
from meshtune.components.data.tokenizing.turn_grammar import TurnGrammar

# ASCII, and without letters, so that it passes through `tojson` and `upper` unchanged.
_MARK = "~60417~{}~"
_MARKS = re.compile(_MARK.format(r"(\d*)"))
_LITERAL = _MARK.format("")
# Marks go inside white space, tags and images, which templates trim, test for and move.
_LEAD = re.compile(rf"(?:\s*+(?:<[^<>\s]{{1,40}}>|{IMAGE}))*+\s*+")
_REVERSED_TRAIL = re.compile(rf"(?:\s*+(?:>[^<>\s]{{1,40}}<|{IMAGE}))*+\s*+")
_BLANK = re.compile(rf"(?:\s*+{IMAGE})*+\s*+")

Kind = Literal["start", "padded start", "reasoning", "call", "end"]


class Mark(NamedTuple):
    turn: int
    kind: Kind


@dataclass
class Rendering:
    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The characters to train on."""
    literals: list[int] = field(default_factory=list)
    """Where the user's own text spells a special token."""
    stops: set[str] = field(default_factory=set)
    """The markers at which generation should stop."""
    notes: set[str] = field(default_factory=set)
    """What the user should know about this row, each as the end of the sentence "3 rows ..."."""


class ReplyFinder:
    def __init__(self, template: ChatTemplate, added_tokens: Collection[str], literal: re.Pattern[str] | None) -> None:
        """`literal` matches the special tokens that are to stay text where the data spells them."""
        self._template, self._shield = template, partial(shielded, literal)
        self._grammar = TurnGrammar(template, added_tokens)

    def render(self, chat: Chat, trained: Collection[int], history: int = 0) -> Rendering:
        """The chat's text, with one span for each of the `trained` turns: the reply and the marker that ends it.

        The first `history` turns have samples of their own, so their reasoning is not missed here.
        """
        rendering, placed = self._render_marked(chat, history=history)
        runs = [list(run) for _, run in groupby(placed, key=lambda item: item[1].turn)]
        for index, run in enumerate(runs):
            if run[0][1].turn in trained:
                low = runs[index - 1][-1][0] if index else 0
                following = runs[index + 1][0] if index + 1 < len(runs) else None
                start = self._find_start(rendering.text, chat, run, low)
                rendering.spans.append((start, self._find_end(rendering, chat, run, following)))
        if chat.tools and not all(tool["function"]["name"] in rendering.text for tool in chat.tools):
            rendering.notes.add("list tools that the chat template does not show")
        return rendering

    def label_opening_spaces(self, rendering: Rendering) -> None:
        """A generation prompt such as `Assistant:` leaves the space to the model. Before a digit, that is a token."""
        if ending := self._end_of_prompt:
            rendering.spans = [
                (start - rendering.text.endswith(f"{ending} ", 0, start), end) for start, end in rendering.spans
            ]

    @cached_property
    def _end_of_prompt(self) -> str:
        return re.split(r"\s", self._template.probe([USER], generation_prompt=True))[-1]

    def render_prompt(self, chat: Chat) -> Rendering:
        """With the template's generation prompt, and the markers that may end the reply."""
        rendering, _ = self._render_marked(chat, generation_prompt=True)
        endings = self._grammar.reply_ending, *([self._grammar.call_ending] if chat.tools else [])
        rendering.stops = {
            stop for ending in endings for stop in ending.stops if stop not in self._grammar.inner_markers
        }
        return rendering

    def _render_marked(
        self, chat: Chat, generation_prompt: bool = False, history: int = 0
    ) -> tuple[Rendering, list[tuple[int, Mark]]]:
        chat = replace(chat, messages=list(map(self._template.with_reasoning_apart, chat.messages)))
        render = partial(self._template.render, generation_prompt=generation_prompt)
        # Some templates read switches out of the system turn. It borders no reply, so it can do without marks.
        for unmarked in range(1 + (chat.messages[0]["role"] == "system")):
            marks: list[Mark] = []
            shielded = self._shield(chat.messages)
            marked = [item if turn < unmarked else _mark(item, turn, marks) for turn, item in enumerate(shielded)]
            tools, options = self._shield(chat.tools), self._shield(chat.options)
            if (tools, options) == (chat.tools, chat.options):
                text, marked_text = render([chat.messages, marked], tools)
            else:
                (text,) = render([chat.messages], chat.tools)
                (marked_text,) = render([marked], tools, options)
            pieces = _MARKS.split(marked_text)
            if "".join(pieces[::2]) == text:
                break
        else:
            hint = ", unless parse_special_tokens is set" if _LITERAL in marked_text else ""
            raise self._refusal(f"rewrites this chat's text in a way that hides where the replies are{hint}")

        rendering, position = Rendering(text), 0
        positions: dict[int, int] = {}
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            position += len(piece)
            if number:
                positions.setdefault(int(number), position)  # A tool's name may come again above its result.
            else:
                rendering.literals.append(position - 1)
        for number, mark in enumerate(marks):
            if number not in positions and not (mark.kind == "reasoning" and mark.turn < history):
                self._account_for_lost(mark, chat.messages, rendering)
        return rendering, [(position, marks[number]) for number, position in positions.items()]

    def _account_for_lost(self, mark: Mark, messages: list[Message], rendering: Rendering) -> None:
        message, is_earlier = messages[mark.turn], mark.turn < len(messages) - 1
        if mark.kind == "call":
            raise self._refusal(f"leaves out a tool call of turn {mark.turn + 1}")
        if mark.kind == "end" and "tool_calls" not in message:
            raise self._refusal(f"leaves out turn {mark.turn + 1} ({message['role']})")
        hint = (
            " (for earlier turns in SFT, see train_on: each_reply)" if mark.kind == "reasoning" and is_earlier else ""
        )
        rendering.notes.add(f"hold reasoning or remarks that the chat template leaves out{hint}")

    def _find_start(self, text: str, chat: Chat, run: list[tuple[int, Mark]], low: int) -> int:
        position, (turn, kind) = run[0]
        if kind == "start":
            return position
        role = chat.messages[turn - 1]["role"] if turn else "system"
        start = self._grammar.reply_start(text, low, position, role, reasons=kind == "reasoning")
        if start is None:
            raise self._refusal(f"has no header that shows where the reply in turn {turn + 1} begins")
        return start

    def _find_end(
        self, rendering: Rendering, chat: Chat, run: list[tuple[int, Mark]], following: tuple[int, Mark] | None
    ) -> int:
        position, (turn, kind) = run[-1]
        calls = "tool_calls" in chat.messages[turn]
        stops, implied = self._grammar.call_ending if calls else self._grammar.reply_ending
        high = following[0] if following else len(rendering.text)
        found = [(_find_marker(rendering, stop, position, high), stop) for stop in stops]
        if found := [(place, stop) for place, stop in found if place >= 0]:
            place, stop = min(found)
        elif implied and turn == len(chat.messages) - 1:
            place, stop = high, implied
            rendering.text += implied
            rendering.notes.add(
                f"get {implied} appended, as this chat template ends a reply with the next role's marker"
            )
        elif following and kind == "end" and chat.messages[following[1].turn]["role"] == "assistant":
            return position  # The assistant goes on, so its next turn has the stop.
        else:
            raise self._refusal(f"puts no stop token, such as {{{{ eos_token }}}}, after the reply in turn {turn + 1}")
        if stop not in self._grammar.inner_markers:
            rendering.stops.add(stop)
        return place + len(stop)

    def _refusal(self, cause: str) -> BrokenRow:
        return BrokenRow(f"the chat template {cause}. Set {self._template.key} to one that suits this data")


def shielded(literal: re.Pattern[str] | None, value: Any) -> Any:
    """`value` with a mark inside each special token that it spells."""
    if isinstance(value, str) and literal:
        return literal.sub(lambda token: token[0][0] + _LITERAL + token[0][1:], value)
    if isinstance(value, list):
        return [shielded(literal, item) for item in value]
    if isinstance(value, dict):
        return {shielded(literal, key): shielded(literal, item) for key, item in value.items()}
    return value


def unshielded(text: str) -> Rendering:
    """For a reader of the whole text, who needs no replies found in it."""
    pieces = text.split(_LITERAL)
    return Rendering("".join(pieces), literals=[end - 1 for end in accumulate(map(len, pieces[:-1]))])


def _find_marker(rendering: Rendering, marker: str, low: int, high: int) -> int:
    place, literals = rendering.text.find(marker, low, high), rendering.literals
    while bisect_left(literals, place) < bisect_right(literals, place):
        place = rendering.text.find(marker, place + 1, high)
    return place


def _mark(message: Message, turn: int, marks: list[Mark]) -> Message:
    """A copy of `message` with marks in it, which are added to `marks`."""

    def new(kind: Kind) -> str:
        marks.append(Mark(turn, kind))
        return _MARK.format(len(marks) - 1)

    marked = dict(message)
    if (reasoning := message.get("reasoning_content", "")).strip():
        lead, core, trail = _peel(reasoning)
        marked["reasoning_content"] = lead + new("reasoning") + core + trail
    if not _BLANK.fullmatch(message["content"]):
        lead, core, trail = _peel(message["content"])
        kind: Kind = "reasoning" if lead.rstrip().endswith("<think>") else "padded start" if lead else "start"
        marked["content"] = lead + new(kind) + core + new("end") + trail
    if "tool_calls" in message:
        marked["tool_calls"] = [
            {**call, "function": {**call["function"], "name": call["function"]["name"] + new("call")}}
            for call in message["tool_calls"]
        ]
    return marked


def _peel(text: str) -> tuple[str, str, str]:
    """The white space and tags at the start of `text`, what they surround, and those at its end."""
    start, end = _length(_LEAD, text), len(text) - _length(_REVERSED_TRAIL, text[::-1])
    if start >= end:
        start, end = _length(_BLANK, text), len(text) - _length(_BLANK, text[::-1])
    return text[:start], text[start:end], text[end:]


def _length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0
