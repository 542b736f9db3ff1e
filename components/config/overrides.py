"""Command-line overrides: `--a.b value`, `--a.b=value` and `a.b=value`."""

import re
from collections.abc import Sequence
from typing import Any

from meshtune.components.config.parsing import parse
from meshtune.components.config.validation import takes_only_text
from meshtune.components.errors import UserError

Overrides = list[tuple[str, str]]
"""Dotted keys, each with its unparsed value."""
_KEY = re.compile(r"[A-Za-z_][\w.*?\[\]-]*")


def split_overrides(words: Sequence[str], allow_flags: bool = False) -> Overrides:
    """With `allow_flags`, a lone `--key` means true."""
    if isinstance(words, str) or not isinstance(words, Sequence) or not all(isinstance(word, str) for word in words):
        raise UserError(f"overrides should be a list of words, such as ['optimizer.lr=1e-5'], but got {words!r:.200}.")
    pairs = []
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        # Hydra wants a plus for a key that the file lacks. We do not, but habit may add one.
        key, equals, value = word.removeprefix("--").lstrip("+").partition("=")
        if not _KEY.fullmatch(key) or not (equals or word.startswith("--")):
            raise UserError(f"Cannot read the argument '{word}'. Write an override as key=value or --key value.")
        if not equals:
            is_alone = not remaining or remaining[0].startswith("--")
            if is_alone and not allow_flags:
                raise UserError(f"{word} needs a value, as in {word}=true.")
            value = "true" if is_alone else remaining.pop(0)
        pairs.append((key, value))
    return pairs


def parse_value(key: str, text: str) -> Any:
    """An override's value: YAML, except that a text key keeps `{column}`, `007` and `a: b` as typed."""
    as_text = takes_only_text(key)
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
    # To YAML, a pattern such as *_proj would be a reference to an anchor.
    if (as_text and text != "null" and not is_quoted) or text.startswith("*"):
        return text
    return parse(text, f"{key}={text:.60}")


def set_key(keys: dict[str, Any], key: str, value: Any) -> None:
    """Creates the sections on the way. `OmegaConf.update` would drop a single value there, or write through a ${..}."""
    # A TP plan's keys are module patterns, which have dots of their own.
    parts = key.split(".", 2 if key.startswith("distributed.tp_plan.") else -1)
    node: Any = keys
    for depth, part in enumerate(parts, start=1):
        if not isinstance(node, dict | list):
            raise UserError(f"{key}: cannot set '{part}' inside a single value. Set that whole key instead.")
        if isinstance(node, list) and part not in map(str, range(len(node))):
            raise UserError(f"{key}: this is a list, so '{part}' should be an index from 0 to {len(node) - 1}.")
        slot: Any = int(part) if isinstance(node, list) else part
        if depth == len(parts):
            node[slot] = value
        elif isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        node = node[slot]
