"""How large a config may be. Aliases, `${..}` and `defaults:` can each make a few lines grow without bound."""

from collections import Counter
from typing import Any

from meshtune.components.errors import UserError

MOST = {"values": 50_000, "characters": 2_000_000, "references": 2_000, "included files": 100}
DEEPEST = 32
LONGEST_CHAIN = 16
"""Of references that lead to other references."""


class Budget:
    """Counts while a config is read, so that the refusal comes before the work."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._spent: Counter[str] = Counter()

    def spend(self, what: str, amount: int = 1) -> None:
        self._spent[what] += amount
        if self._spent[what] > MOST[what]:
            raise UserError(
                f"{self.name} is too large: the limit is {MOST[what]:,} {what}, with its aliases, ${{..}} and defaults "
                "written out. Look for one of those that repeats itself, and keep data in files of its own."
            )

    def count(self, text: str, depth: int) -> None:
        """One value, or one list or section without its contents."""
        if depth > DEEPEST:
            raise UserError(f"{self.name} is nested too deeply: the limit is {DEEPEST} levels of lists and sections.")
        self.spend("values")
        self.spend("characters", len(text))

    def count_all(self, value: Any, depth: int = 0) -> None:
        self.count(value if isinstance(value, str) else "", depth)
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self.count_all(item, depth + 1)
