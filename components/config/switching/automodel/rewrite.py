"""One section of an Automodel config while it is rewritten."""

from collections.abc import Sequence
from typing import Any

from meshtune.components.config.switching.keys import Keys


class Rewrite(Keys):
    """Rewrites `values` in place. A key that nothing takes stays, so that our schema accepts or refuses it."""

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def is_overridden(self, key: str) -> bool:
        return self.name(key) in self.account.overridden

    def section(self, key: str) -> "Rewrite":
        """A section that we have too. It is made if it is missing."""
        self.values[key] = self.get(key, {})
        return Rewrite(self.values[key], self.name(key), self.account)

    def take(self, key: str, default: Any = None) -> Any:
        value = self.values.pop(key, None)
        return default if value is None else value

    def take_section(self, key: str) -> "Rewrite":
        """A section that we lack. `refuse_the_rest` has to follow."""
        return Rewrite(self.take(key, {}), self.name(key), self.account)

    def take_target(self) -> str:
        return str(self.take("_target_", ""))

    def put(self, key: str, value: Any, source: str) -> None:
        """Set our key from Automodel's `source`. If ours is set too, it wins, unless only `source` was overridden."""
        if key in self and (self.is_overridden(key) or source not in self.account.overridden):
            if self.values[key] != value:
                self.account.give_way(source, self.name(key))
        elif not self.is_overridden(key):
            self.values[key] = value
            self.account.carry(source, self.name(key), value)

    def move(self, key: str, new_key: str, into: "Rewrite | None" = None) -> None:
        if (value := self.take(key)) is not None:
            (into or self).put(new_key, value, self.name(key))

    def default(self, key: str, value: Any) -> None:
        if key not in self.values:
            self.values[key] = self.account.defaults[self.name(key)] = value

    def skip(self, *keys: str) -> None:
        """Keys that choose a kernel or an implementation, and not the result."""
        self.account.skipped += [self.name(key) for key in keys if self.take(key) is not None]

    def waive(self, key: str, how: str) -> None:
        """A key that is not followed. If it is on, a warning says what happens instead."""
        if self.take(key):
            self.differs(key, how)

    def refuse(self, key: str, why: str) -> None:
        self.values.pop(key, None)
        super().refuse(key, why)

    def forbid(self, key: str, feature: str, harmless: Sequence[Any] = (False,)) -> None:
        super().forbid(key, feature, harmless)
        self.skip(key)

    def refuse_the_rest(self) -> None:
        for key in [key for key in self.values if key in self]:
            self.refuse(key, "unknown key. Correct or remove it")

    def drop_nulls(self) -> None:
        """In Automodel, `none` asks for the default."""
        for key in [key for key in self.values if key not in self]:
            del self.values[key]


def target_of(value: Any) -> Any:
    """Code is named by a text, or by the `_target_` of a section."""
    return value.get("_target_") if isinstance(value, dict) else value
