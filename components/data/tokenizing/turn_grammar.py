"""How a chat template opens and closes a reply, learned by rendering made-up chats."""

import re
from collections.abc import Collection
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from meshtune.components.data.formats.examples import Message
from meshtune.components.data.tokenizing.chat_template import (
    ARGUMENT,
    CALL,
    FOLLOW_UP,
    REPLY,
    RESULT,
    SYSTEM,
    THOUGHT,
    USER,
    ChatTemplate,
)

_LOOKS_LIKE_A_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_CONTEXTS = {"system": [SYSTEM], "user": [USER], "assistant": [USER, REPLY], "tool": [USER, CALL, RESULT]}


class Ending(NamedTuple):
    stops: frozenset[str]
    """The markers that end the turn, whichever comes first."""
    implied: str = ""
    """The stop that is missing at the end of a chat, where it is the next role's marker."""


class Header(NamedTuple):
    core: str
    """What always stands between the previous turn's text and a reply."""
    prompted: list[str]
    """What the generation prompt adds to the core."""
    fillers: list[list[str]]
    """What the template adds to the core before a plain reply, such as an empty reasoning block."""


class TurnGrammar:
    """Template text is compared in atoms, so that `<|end|>` and `<|eos|>` have nothing in common."""

    def __init__(self, template: ChatTemplate, added_tokens: Collection[str]) -> None:
        self._template = template
        self._tokens = {token for token in added_tokens if token.strip()}
        markers = "|".join([*map(re.escape, sorted(self._tokens, key=len, reverse=True)), _LOOKS_LIKE_A_MARKER])
        self._marker = re.compile(markers)
        self._atom = re.compile(rf"{markers}|\w+|.", re.DOTALL)
        self._headers: dict[str, Header] = {}

    @cached_property
    def reply_ending(self) -> Ending:
        inner = self._between([USER, REPLY, FOLLOW_UP], REPLY["content"], FOLLOW_UP["content"])
        final = self._between([USER, REPLY], REPLY["content"])
        # What follows a reply both inside a chat and at its end belongs to the reply.
        if shared := self._markers(_common(inner, final)):
            # A template that ignores the switch may end every chat with the next header.
            obeys = self._template.probe([USER]) != self._template.probe([USER], generation_prompt=True)
            return Ending(frozenset({shared[-1] if obeys else shared[0]}))
        following = [atom for atom in inner if atom.strip()][:1]
        inner_stop = [atom for atom in following if atom in self._tokens]
        final_stop = self._markers(final)[:1]
        return Ending(frozenset(inner_stop + final_stop), "" if final_stop else "".join(inner_stop))

    @cached_property
    def call_ending(self) -> Ending:
        stops, implied = self.reply_ending
        final = self._between([USER, CALL], ARGUMENT)
        if implied:
            inner = self._between([USER, CALL, RESULT], ARGUMENT, RESULT["content"])
            following = self._markers(inner[len(_common(inner, final)) :])[:1]
            return Ending(stops.union(following), "".join(following))
        return Ending(stops if stops.intersection(final) else stops.union(self._markers(final)[-1:]))

    @cached_property
    def inner_markers(self) -> set[str]:
        """The markers between reasoning and answer. Generation must not stop at them, even if they also end turns."""
        return set(self._between([USER, {**REPLY, "reasoning_content": THOUGHT}], THOUGHT, REPLY["content"]))

    def reply_start(self, text: str, low: int, high: int, previous_role: str, *, reasons: bool) -> int | None:
        """Where, between `low` and `high`, the header ends and the model's own words begin."""
        core, prompted, fillers = self._header(previous_role)
        found = text.find(core, low, high)
        if not core or found < 0:
            return None
        start = found + len(core)
        atoms = self._atom.findall(text, start, min(high, start + 1000))
        # A model that reasons must open the reasoning itself, unless the generation prompt has.
        supplied = [prompted, *(filler for filler in fillers if not reasons or atoms[: len(filler)] == filler)]
        return start + max(len("".join(_common(atoms, option))) for option in supplied)

    def _header(self, previous_role: str) -> Header:
        if previous_role not in self._headers:
            context = _CONTEXTS[previous_role]
            last, reply = context[-1]["content"], {**REPLY, "content": "ProbeAnswer"}
            prompted = self._between(context, last, generation_prompt=True)
            fillers = [self._between([*context, reply, *rest], last, reply["content"]) for rest in ([], [FOLLOW_UP])]
            reasoned = self._between([*context, {**reply, "reasoning_content": THOUGHT}], last, THOUGHT)
            core = _common(*(option for option in (prompted, reasoned, *fillers) if option))
            # Before the first marker there may be data, such as the id of a tool result.
            first = next((index for index, atom in enumerate(core) if self._marker.fullmatch(atom)), 0)
            tails = [option[len(core) :] for option in (prompted, *fillers)]
            self._headers[previous_role] = Header("".join(core[first:]), tails[0], tails[1:])
        return self._headers[previous_role]

    def _between(self, chat: list[Message], left: str, right: str = "", generation_prompt: bool = False) -> list[str]:
        """The atoms that the template puts after the text `left`, up to `right` or the end."""
        text = self._template.probe(chat, generation_prompt=generation_prompt).partition(left)[2]
        if right:
            text = text[: max(text.find(right), 0)]
        return self._atom.findall(text)

    def _markers(self, atoms: list[str]) -> list[str]:
        return [atom for atom in atoms if self._marker.fullmatch(atom)]


def _common(*sequences: list[str]) -> list[str]:
    return [atoms[0] for atoms in takewhile(lambda atoms: len(set(atoms)) == 1, zip(*sequences, strict=False))]
