"""How the commands show the user's own text."""

from collections.abc import Sequence

from rich.console import Console


def plain_console(width: int | None) -> Console:
    """It takes nothing for markup. A `width` keeps a table whole where the output is no terminal."""
    return Console(markup=False, emoji=False, highlight=False, width=width)


def first_few(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
