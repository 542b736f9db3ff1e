"""What became of each key of another tool's config."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from meshtune.components.errors import UserError

logger = logging.getLogger(__name__)


@dataclass
class Account:
    written: dict[str, Any]
    """The file, before overrides."""
    overridden: Collection[str]
    """The keys that were set on the command line."""
    changes: list[str] = field(default_factory=list)
    defaults: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    def settle(self, heading: str, tool: str) -> None:
        """Refuse the file, or say what was changed."""
        if self.refusals:
            raise UserError("\n  ".join([f"{heading} with keys that cannot be translated:", *self.refusals]))
        lines = [f"{heading}. Translated:", *self.changes]
        if self.defaults:
            lines.append(f"{tool}'s defaults: {', '.join(self.defaults)}")
        if self.skipped:
            lines.append(f"Not used, and of no effect on the result: {', '.join(self.skipped)}")
        logger.info("%s", "\n  ".join(lines))
        for difference in dict.fromkeys(self.differences):
            logger.warning("%s", difference)


def brief(value: Any) -> str:
    text = {None: "null", True: "true", False: "false"}[value] if isinstance(value, bool | None) else str(value)
    text = repr(text) if text != text.strip() or not text.isprintable() else text
    return text if len(text) <= 70 else f"{text[:67]}..."
