"""Ollama's Modelfile. Ollama may ignore a GGUF's Jinja template, so it gets a Go template that writes the same text."""

import logging
import re
from collections.abc import Iterable

from meshtune.components.data.formats.examples import Message
from meshtune.components.data.prompts import Prompter
from meshtune.components.data.reading.rows import BrokenRow
from meshtune.components.data.tokenizing.chat_template import FOLLOW_UP, REPLY, SYSTEM, USER

logger = logging.getLogger(__name__)

_SYSTEM, _USER, _REPLY, _FOLLOW_UP = (turn["content"] for turn in (SYSTEM, USER, REPLY, FOLLOW_UP))
_ESCAPES = {"\n": r"\n", "\t": r"\t", '"': r"\"", "\\": r"\\"}


def modelfile(gguf_name: str, prompter: Prompter, added_bos: str, stops: Iterable[str]) -> str:
    """`added_bos` is what Ollama's tokenizer will put before the template's text."""
    system = prompter.constant_system_prompt
    # SYSTEM has no escapes. A text that it would cut short or alter becomes the template's default instead.
    fits = '"""' not in system and re.sub("[\n\t\r]", "", system).isprintable()
    template = _template(prompter, added_bos, ".System" if fits else f"or .System {_quoted(system)}")
    lines = [f"FROM ./{gguf_name}", 'TEMPLATE """' + "\n".join(template) + '"""']
    lines += [f'SYSTEM """{system}"""'] if system and fits else []
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    # Greedy, as `meshtune generate` is. Ollama's own defaults sample, and may penalise repeats.
    return "\n".join([*lines, "PARAMETER temperature 0", "PARAMETER repeat_penalty 1", ""])


def _template(prompter: Prompter, added_bos: str, system_source: str) -> list[str]:
    """One action to a line. What stands between the texts of made-up chats is what the template has to write."""

    def text(system: str, *contents: str) -> str:
        turns: list[Message] = [REPLY if content == _REPLY else prompter.user_turn(content) for content in contents]
        return prompter.text(turns, system).removeprefix(added_bos)

    def written(text: str) -> str:
        return "{{- " + " }}{{ $system }}{{ ".join(map(_quoted, text.split(_SYSTEM))) + " }}"

    plain = text("", _USER).split(_USER)
    try:
        with_system = text(_SYSTEM, _USER).split(_USER)
    except BrokenRow:  # Some templates refuse a system turn.
        with_system = plain

    def either(part: int) -> str:
        if with_system[part] == plain[part]:
            return written(plain[part])
        return "{{- if $system }}" + written(with_system[part]) + "{{ else }}" + written(plain[part]) + "{{ end }}"

    opening = [f"{{{{- $system := {system_source} }}}}", either(0)]
    if prompter.can_chat and len(plain) == 2:
        system = _SYSTEM if prompter.constant_system_prompt and with_system != plain else ""
        first, *between, last = re.split(f"{_USER}|{_REPLY}|{_FOLLOW_UP}", text(system, _USER, _REPLY, _FOLLOW_UP))
        if len(between) == 2 and [first, last] == (with_system if system else plain):
            reply = written(between[0]) + "{{ .Content }}" + written(between[1])
            turns = ['{{- if eq .Role "user" }}{{ .Content }}', '{{- else if eq .Role "assistant" }}' + reply]
            return [*opening, "{{- range .Messages }}", *turns, "{{- end }}{{ end }}", either(1)]
    if prompter.can_chat:
        logger.warning("Ollama gets only a chat's last message, as a Modelfile cannot repeat this template's turns.")
    latest = '{{- $user := "" }}{{ range .Messages }}{{ if eq .Role "user" }}{{ $user = .Content }}{{ end }}{{ end }}'
    return [latest, *opening, *("{{- $user }}" + either(part) for part in range(1, len(plain)))]


def _quoted(text: str) -> str:
    """A Go string, in which braces mean nothing. Ollama's parser would drop a character that does not print."""
    return '"' + "".join(_ESCAPES.get(it) or (it if it.isprintable() else f"\\U{ord(it):08x}") for it in text) + '"'
