"""One section of another tool's file, and how its keys are named, warned of and refused."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from meshtune.components.config.switching.account import Account, brief
from meshtune.components.errors import UserError


@dataclass
class Keys:
    values: dict[str, Any]
    path: str
    """Empty for the whole file."""
    account: Account

    def __post_init__(self) -> None:
        if not isinstance(self.values, dict):
            raise UserError(f"{self.path}: should be a section with keys, but got {self.values!r:.200}.")

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def differs(self, key: str, how: str) -> None:
        self.account.differences.append(f"{self.name(key)}: {how}.")

    def refuse(self, key: str, why: str) -> None:
        self.account.refusals.append(f"{self.name(key)}: {why}.")

    def lack(self, key: str, feature: str, instead: Any = None) -> None:
        self.refuse(key, f"meshtune has no {feature}. To train without it, set {self.name(key)}={brief(instead)}")

    def forbid(self, key: str, feature: str, harmless: Sequence[Any]) -> None:
        """A key that changes the result in a way that we cannot, unless it has a harmless value."""
        if key in self and self.values[key] not in harmless:
            self.lack(key, feature, harmless[0] if harmless else None)
