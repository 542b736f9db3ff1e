"""Command-line overrides: `--a.b value`, `--a.b=value` and `a.b=value`."""

import re
from collections.abc import Sequence
from typing import Any

from meshtune.components.config.parsing import parse
from meshtune.components.config.validation import takes_only_text
from meshtune.components.errors import UserError

_KEY = re.compile(r"[A-Za-z_][\w.*?\[\]-]*")


def split_overrides(words: Sequence[str], allow_flags: bool = False) -> list[tuple[str, str]]:
    """Command-line words as (dotted key, unparsed value) pairs. With `allow_flags`, a lone `--key` means true."""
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
