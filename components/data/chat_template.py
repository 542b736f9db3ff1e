"""Finding the chat template, and rendering chats in the spelling that it understands."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from meshtune.components.data.examples import Message
from meshtune.components.data.rows import BrokenRow, excerpt, printable
from meshtune.components.errors import UserError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Turns with known texts, to learn a template's habits from.
SYSTEM: Message = {"role": "system", "content": "ProbeSystem"}
USER: Message = {"role": "user", "content": "ProbeUser"}
REPLY: Message = {"role": "assistant", "content": "ProbeReply"}
FOLLOW_UP: Message = {"role": "user", "content": "ProbeFollowUp"}
RESULT: Message = {"role": "tool", "content": "ProbeResult", "name": "probe", "tool_call_id": "probecall"}
ARGUMENT = "ProbeArgument"
_FUNCTION = {"name": "probe", "arguments": {"key": ARGUMENT}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "probecall", "type": "function", "function": _FUNCTION}],
}


def find_chat_template(setting: str | None, tokenizer: PreTrainedTokenizerBase | None, key: str) -> str | None:
    """The Jinja source that `setting` means, or None for no template."""
    own = getattr(tokenizer, "chat_template", None)
    named = own if isinstance(own, dict) else {"default": own}
    if setting is None or setting in named:
        return named.get(setting or "default") or None
    if setting == "none":
        return None
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        source = Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"{key}: {excerpt(setting)} is neither Jinja nor a readable file: {first_line(error)}"
        ) from None
    if Path(setting).suffix == ".json":
        raise UserError(f"{key}: {setting} is JSON. Put the template itself into a .jinja file.")
    return source


class ChatTemplate:
    def __init__(self, source: str, tokenizer: PreTrainedTokenizerBase, key: str) -> None:
        self.key = key
        self._source, self._tokenizer = source, tokenizer
        # Templates of multimodal models read content only as a list of parts.
        self._wants_parts = False
        if not self._shows_text():
            self._wants_parts = True
            self._wants_parts = self._shows_text()

    def render(self, chats: list[list[Message]], tools: Any = None, *, generation_prompt: bool = False) -> list[str]:
        spelled = [[self._spell(message) for message in chat] for chat in chats]
        return self._apply(spelled, tools, generation_prompt)

    def probe(self, chat: list[Message], *, generation_prompt: bool = False) -> str:
        """The text of a made-up chat, which is empty if the template refuses it."""
        try:
            return self.render([chat], generation_prompt=generation_prompt)[0]
        except BrokenRow:
            return ""

    def _shows_text(self) -> bool:
        text = self.probe([USER, REPLY])
        return USER["content"] in text and REPLY["content"] in text

    @cached_property
    def _wants_json_arguments(self) -> bool:
        """Whether the template pastes a call's arguments in as they are, instead of encoding them itself."""
        try:
            text = self._apply([[self._spell(USER), CALL]], None, False)[0]
        except BrokenRow as fault:
            return "dict" in str(fault)
        return repr(_FUNCTION["arguments"]) in text

    def _spell(self, message: Message) -> Message:
        if "reasoning_content" in message:
            message = {**message, "thinking": message["reasoning_content"]}
        if message.get("tool_calls") and self._wants_json_arguments:
            message = {**message, "tool_calls": [_with_json_arguments(call) for call in message["tool_calls"]]}
        if self._wants_parts:
            message = {**message, "content": [{"type": "text", "text": message["content"]}]}
        return message

    def _apply(self, chats: list[list[Message]], tools: Any, generation_prompt: bool) -> list[str]:
        try:
            return self._tokenizer.apply_chat_template(
                chats, tools=tools, chat_template=self._source, add_generation_prompt=generation_prompt, tokenize=False
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{self.key}: line {error.lineno} is not valid Jinja: {error.message}") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BrokenRow(f"the chat template refuses this chat: {printable(first_line(error)[:200])}") from None


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
