"""What became of each key of another tool's config."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from meshtune.components.errors import UserError

logger = logging.getLogger(__name__)

NO_LIMIT = 2**17
"""The `max_length` of a file that has no limit on length."""


@dataclass
class Account:
    written: dict[str, Any]
    """The file, before overrides."""
    overridden: Collection[str]
    """The keys that were set on the command line."""
    changes: list[str] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)
    """Our keys that a default of the tool has set."""
    skipped: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    def carry(self, source: str, key: str, value: Any) -> None:
        self.changes.append(f"{source} -> {key}: {brief(value)}")

    def give_way(self, source: str, key: str) -> None:
        self.changes.append(f"{source} gives way to {key}")

    def settle(self, heading: str, tool: str) -> None:
        """Refuse the file, or say what was changed."""
        if self.refusals:
            raise UserError("\n  ".join([f"{heading} with keys that cannot be translated:", *self.refusals]))
        lines = [f"{heading}. Translated:", *self.changes]
        if self.defaults:
            defaults = ", ".join(f"{key}={brief(value)}" for key, value in self.defaults.items())
            lines.append(f"{tool}'s defaults: {defaults}")
        if self.skipped:
            lines.append(f"Not used, and of no effect on the result: {', '.join(self.skipped)}")
        logger.info("%s", "\n  ".join(lines))
        for difference in dict.fromkeys(self.differences):
            logger.warning("%s", difference)


def brief(value: Any) -> str:
    text = {None: "null", True: "true", False: "false"}[value] if isinstance(value, bool | None) else str(value)
    text = repr(text) if text != text.strip() or not text.isprintable() else text
    return text if len(text) <= 70 else f"{text[:67]}..."


def times(value: float, factor: float) -> float:
    """Without the binary rounding's last digits, which the saved config would show."""
    return float(f"{value * factor:.12g}")
