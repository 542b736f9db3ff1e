"""A file of another tool while its table and its steps turn it into our keys."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from meshtune.components.config.switching.account import brief
from meshtune.components.config.switching.keys import Keys
from meshtune.components.config.switching.rules import Differs, Lacks, Table, To
from meshtune.components.config.tree import listed
from meshtune.components.errors import UserError


class Tool(NamedTuple):
    name: str
    table: Table
    recognises: Callable[[dict[Any, Any]], bool]
    translate: Callable[["Translation"], None]


@dataclass
class Translation(Keys):
    """Reads `values`, which have the overrides in the tool's spelling, by dotted key, and builds `ours` from them."""

    table: Table
    file: Path
    overrides: dict[str, Any]
    """Those in our spelling. They are set afterwards, but other values may follow from them."""
    ranks: int | None
    """How many are being started, if that is known."""
    method: str = "sft"
    has_adapter: bool = False
    ours: dict[str, Any] = field(default_factory=dict)
    """By dotted key. Those of `dataset` go to each of `datasets`."""
    datasets: list[dict[str, Any]] = field(default_factory=list)
    taken: set[str] = field(default_factory=set)
    mentioned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.values = dict(_dotted(self.values, self.table))

    def get(self, key: str) -> Any:
        """The file's value, or else the tool's default."""
        self.taken.add(key)
        if key in self:
            return self.values[key]
        default = rule.default if isinstance(rule := self.table.get(key), To) else None
        return default.get(self.method, default.get("*")) if isinstance(default, dict) else default

    def number(self, key: str) -> Any:
        """To PyYAML `2e-5` is text, so the tools take a number in quotes too."""
        if (value := self.get(key)) is None:
            return None
        try:
            if isinstance(value, bool) or not math.isfinite(number := float(value)):
                raise ValueError
        except (TypeError, ValueError, OverflowError):
            raise self._wrong(key, "a number") from None
        return int(number) if number.is_integer() else number

    def count(self, key: str) -> Any:
        if (number := self.number(key)) is not None and (not isinstance(number, int) or number < 1):
            raise self._wrong(key, "a whole number above 0")
        return number

    def switch(self, key: str) -> bool:
        if not isinstance(value := self.get(key), bool | None):
            raise self._wrong(key, "true or false")
        return bool(value)

    def names(self, key: str) -> list[str]:
        """A list, or a text with commas."""
        value = self.get(key) or []
        items = listed(value)
        if not all(isinstance(item, str | int | float) for item in items):
            raise self._wrong(key, "a list of names")
        return list(map(str, value)) if items is value else [name.strip() for name in str(value).split(",")]

    def choice(self, key: str, choices: Mapping[Any, Any]) -> Any:
        """Our spelling of the value. One that we lack is refused."""
        if (value := self.get(key)) is None:
            return None
        if isinstance(value, list | dict) or value not in choices:
            known = ", ".join(map(brief, choices))
            self.refuse(key, f"meshtune has no {brief(value)}. It has {known}")
            return None
        return choices[value]

    def _wrong(self, key: str, wanted: str) -> UserError:
        return UserError(f"{self.name(key)}: should be {wanted}, but got {self.values[key]!r:.200}.")

    def set(self, key: str, value: Any, *sources: str) -> None:
        """Set our key, which follows from the tool's `sources`, or from their defaults."""
        if key in self.ours:  # A default that a later step replaces was never in force.
            self.account.defaults.pop(key, None)
        self.ours[key] = value
        self.mentioned.update(sources)
        written = ", ".join(self.name(source) for source in sources if source in self)
        if key in self.overrides:
            if written:
                self.account.give_way(written, key)
        elif not written:
            self.account.defaults[key] = value
        elif written != key:
            self.account.carry(written, key, value)

    def set_names(self, key: str, *sources: str) -> None:
        """Set our key to all the names that `sources` list, if there are any."""
        if names := [name for source in sources for name in self.names(source)]:
            self.set(key, names, *sources)

    def final(self, key: str) -> Any:
        return self.overrides.get(key, self.ours.get(key))

    def differs(self, key: str, how: str) -> None:
        self.mentioned.add(key)
        super().differs(key, how)

    def apply_table(self) -> None:
        """Everything that needs no step. The method, and whether there is an adapter, have to be known."""
        for key, entry in self.table.items():
            if type(entry) is To and self._uses(entry) and (key in self or entry.ours not in self.ours):
                value = self.choice(key, entry.choices) if entry.choices else self.get(key)
                if value is not None:
                    self.set(entry.ours, value, key)
        for key, value in self.values.items():
            match self.table.rule(key):
                case _ if value is None:
                    continue
                case None:
                    self.refuse(key, f"unknown key. If it does not change the result, set {self.name(key)}=null")
                case Lacks(feature, harmless):
                    self.forbid(key, feature, harmless)
                case Differs(how, harmless) if value not in harmless:
                    self.differs(key, how)

    def _uses(self, rule: To) -> bool:
        is_for_method = not rule.only or self.method in rule.only.split()
        return is_for_method and (self.has_adapter or not rule.ours.startswith("peft."))

    def list_the_rest(self) -> None:
        rest = [key for key in self.values if key in self and key not in self.mentioned]
        self.account.skipped += [self.name(key) for key in rest if key not in self.taken]
        if read := [self.name(key) for key in rest if key in self.taken]:
            self.account.changes.append(f"Also read: {', '.join(read)}")

    def dataset(self, name: str, keys: Any, table: Table, step: Callable[["Translation"], None]) -> dict[str, Any]:
        """One entry of a list of datasets, which has a table of its own."""
        entry = Translation(keys, name, self.account, table, self.file, self.overrides, self.ranks, self.method)
        entry.apply_table()
        step(entry)
        entry.list_the_rest()
        return {key.removeprefix("dataset."): value for key, value in entry.ours.items()}

    def dataset_list(self, key: str, table: Table, step: Callable[["Translation"], None]) -> list[dict[str, Any]]:
        if not isinstance(entries := self.get(key) or [], list):
            raise self._wrong(key, "a list of datasets")
        return [self.dataset(f"{key}.{index}", keys, table, step) for index, keys in enumerate(entries)]


def _dotted(keys: dict[Any, Any], table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in keys.items():
        if isinstance(value, dict) and table.is_section(f"{prefix}{name}"):
            yield from _dotted(value, table, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
