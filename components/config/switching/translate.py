"""Recognising another tool's file, and translating it. Every key is carried over, noted, or refused by name.

Automodel's files have our sections, so a key that nothing takes stays for our schema to judge, and overrides in both
spellings are set first. The other tools share no section with us, so a table has to know every key, and our overrides
are set last.
"""

from pathlib import Path
from typing import Any

from meshtune.components.config.composing import escape_interpolations, expand
from meshtune.components.config.overrides import Overrides
from meshtune.components.config.switching import by_table
from meshtune.components.config.switching.automodel import dialect, steps
from meshtune.components.config.switching.tools import tool_of


def is_foreign(written: dict[Any, Any]) -> bool:
    return dialect.is_automodel(written) or tool_of(written) is not None


def translate(
    file: Path, written: dict[Any, Any], pairs: Overrides, defaults: dict[str, Any], ranks: int | None
) -> dict[str, Any]:
    """What `expand` gives for a file of ours."""
    if not dialect.is_automodel(written) and (tool := tool_of(written)):
        keys, ours = by_table.translate(tool, written, pairs, file, ranks)
        return expand(file, escape_interpolations(keys), ours, defaults)
    # Automodel's defaults are not ours, and are known only after the translation.
    keys = expand(file, dialect.respell(written), pairs, {}, dialect.keeps_spelling, lambda _: None)
    return defaults | steps.translate(keys, written, [key for key, _ in pairs], file.name)
