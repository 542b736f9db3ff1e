"""Rendering chats in the spelling that a chat template understands."""

import inspect
import json
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
from transformers import PreTrainedTokenizerBase

from meshtune.components.data.formats.examples import IMAGE, Message
from meshtune.components.data.formats.messages import split_reasoning
from meshtune.components.data.reading.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BrokenRow, printable
from meshtune.components.errors import UserError, first_line

MAX_SECONDS = 2
_LONGEST_PROBE = 1_000_000
Templates = str | dict[str, str]
"""Jinja source, or a tokenizer's several by name."""

# Turns with known texts, to learn a template's habits from.
SYSTEM: Message = {"role": "system", "content": "ProbeSystem"}
USER: Message = {"role": "user", "content": "ProbeUser"}
REPLY: Message = {"role": "assistant", "content": "ProbeReply"}
FOLLOW_UP: Message = {"role": "user", "content": "ProbeFollowUp"}
RESULT: Message = {"role": "tool", "content": "ProbeResult", "name": "probe", "tool_call_id": "probecall"}
ARGUMENT = "ProbeArgument"
THOUGHT = "ProbeThought"
_FUNCTION = {"name": "probe", "arguments": {"key": ARGUMENT}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "probecall", "type": "function", "function": _FUNCTION}],
}


def choose_template(templates: Templates, has_tools: bool, key: str) -> str:
    """One chat's template, by the rule of `apply_chat_template`."""
    if isinstance(templates, str):
        return templates
    name = "tool_use" if has_tools and "tool_use" in templates else "default"
    if name not in templates:
        raise UserError(f"The tokenizer has no default chat template. Set {key} to one of: {', '.join(templates)}.")
    return templates[name]


class _CallStyle(NamedTuple):
    """Templates disagree on how a turn with tool calls is spelled."""

    as_json: bool
    """Whether arguments are JSON text instead of a mapping."""
    with_content: bool
    """Whether a turn without text keeps its empty `content`."""

    def spell(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        spelled = {key: value for key, value in message.items() if value or self.with_content}
        if self.as_json:
            spelled["tool_calls"] = deepcopy(message["tool_calls"])
            for call in spelled["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return spelled


class ChatTemplate:
    def __init__(self, source: str, tokenizer: PreTrainedTokenizerBase, key: str, options: dict[str, Any]) -> None:
        """`options` are the template's variables, which `apply_chat_template` takes as keywords."""
        self.key = key
        self._source, self._tokenizer, self._options = source, tokenizer, options
        taken = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations", "self"}
        if reserved := sorted(options.keys() & (taken - {"documents"})):
            raise UserError(
                f"{key}_kwargs: {reserved[0]!r} is no option of a template, and is set by meshtune. Remove it."
            )
        # Templates of multimodal models read content only as a list of parts.
        self._wants_parts = False
        if not self._shows_text():
            self._wants_parts = True
            self._wants_parts = self._shows_text()

    def render(
        self, chats: list[list[Message]], tools: Any = None, options: Any = None, *, generation_prompt: bool = False
    ) -> list[str]:
        if any("tool_calls" in message for message in chats[0]):
            chats = [[self._call_style.spell(message) for message in chat] for chat in chats]
        return self._apply(chats, tools, generation_prompt, options)

    def probe(self, chat: list[Message], *, generation_prompt: bool = False) -> str:
        """The text of a made-up chat, which is empty if the template refuses it."""
        try:
            (text,) = self.render([chat], generation_prompt=generation_prompt)
        except BrokenRow:
            return ""
        if len(text) > _LONGEST_PROBE:
            raise UserError(f"{self.key}: the template adds over {_LONGEST_PROBE:,} characters to a chat. Use another.")
        return text

    def with_reasoning_apart(self, message: Message) -> Message:
        """A reply's `<think>` block as its reasoning, for a template that would not look for it in the text."""
        is_candidate = message["role"] == "assistant" and "reasoning_content" not in message
        if not is_candidate or not (parts := split_reasoning(message["content"])) or not self._wants_reasoning_apart:
            return message
        if not parts[1] and "tool_calls" not in message:
            raise BrokenRow("a reply holds reasoning, but no answer after it")
        return {**message, "content": parts[1], **({"reasoning_content": parts[0]} if parts[0] else {})}

    @cached_property
    def _wants_reasoning_apart(self) -> bool:
        apart = self.probe([USER, {**REPLY, "reasoning_content": THOUGHT}])
        inline = self.probe([USER, {**REPLY, "content": f"<think>{THOUGHT}</think>{REPLY['content']}"}])
        return THOUGHT in apart and inline.count("</think>") > apart.count("</think>")

    def _shows_text(self) -> bool:
        text = self.probe([USER, REPLY])
        return USER["content"] in text and REPLY["content"] in text

    @cached_property
    def _call_style(self) -> _CallStyle:
        styles = [_CallStyle(as_json, with_content) for as_json in (False, True) for with_content in (True, False)]
        for style in styles:
            with suppress(BrokenRow):
                chat = [style.spell(message) for message in (USER, CALL, RESULT, REPLY, FOLLOW_UP, CALL)]
                (text,) = self._apply([chat], None, False)
                # A template that expects JSON text would paste a mapping in as Python spells it.
                if text.count(ARGUMENT) == 2 and repr(_FUNCTION["arguments"]) not in text:
                    return style
        return styles[0]

    def _spell(self, message: Message) -> Message:
        if "reasoning_content" in message:
            message = {**message, "thinking": message["reasoning_content"]}
        if IMAGE in message.get("content", ""):
            texts = message["content"].split(IMAGE)
            parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
            return {**message, "content": [part for part in parts[1:] if part.get("text") != ""]}
        if self._wants_parts and "content" in message:
            message = {**message, "content": [{"type": "text", "text": message["content"]}]}
        return message

    def _apply(self, chats: list[list[Message]], tools: Any, generation_prompt: bool, options: Any = None) -> list[str]:
        chats = [[self._spell(message) for message in chat] for chat in chats]
        options = self._options | (options or {}) | {"tools": tools, "add_generation_prompt": generation_prompt}
        try:
            with time_limit(MAX_SECONDS):
                texts = self._tokenizer.apply_chat_template(
                    chats, chat_template=self._source, tokenize=False, **options
                )
        except OutOfTime:
            raise UserError(
                f"{self.key}: the template takes longer than the limit of {MAX_SECONDS} seconds for one chat. "
                "Use another, or split a chat of very many turns."
            ) from None
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{self.key}: line {error.lineno} is not valid Jinja: {error.message}") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BrokenRow(f"the chat template refuses this chat: {printable(first_line(error)[:200])}") from None
        if len(texts[0]) > 2 * MAX_ROW_CHARACTERS:  # Marks may have made it longer than the row.
            raise BrokenRow(TOO_LARGE)
        return texts


class OutOfTime(BaseException):
    """No `Exception`, so that the code that is interrupted cannot catch it by accident."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Counts processor time, so that a busy or suspended machine does not trip it. It needs the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    deadline = time.thread_time() + seconds

    def interrupt(*_: object) -> None:
        if time.thread_time() >= deadline:  # The timer also counts other threads, such as torch's many.
            raise OutOfTime

    handler = signal.signal(signal.SIGPROF, interrupt)
    timer = signal.setitimer(signal.ITIMER_PROF, seconds, seconds / 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, *timer)
