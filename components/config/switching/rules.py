"""What a tool's table can say of one of its keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any


@dataclass(frozen=True)
class To:
    """Our key `ours` takes the value."""

    ours: str
    default: Any = None
    """The tool's own. A dict has one for each method, and for the others under `*`."""
    only: str = ""
    """The methods that use the key. A key of `peft` is used only with an adapter."""
    choices: Mapping[Any, Any] | None = None
    """The values that we have, and our spelling of each."""


def same(*names: str) -> dict[Any, Any]:
    """Choices that we spell as the tool does."""
    return {name: name for name in names}


class Into(To):
    """One of the tool's steps works the value into `ours`. That is empty if the step only checks the value."""


@dataclass(frozen=True)
class Lacks:
    """It changes the result in a way that we cannot, unless it has a harmless value. The first is the way out."""

    feature: str
    harmless: tuple[Any, ...] = (None, False)


@dataclass(frozen=True)
class Differs:
    """We do something close to it, and warn."""

    how: str
    harmless: tuple[Any, ...] = (False,)


@dataclass(frozen=True)
class Unused:
    """It chooses a kernel, a log or a use of memory, and not the result."""


Rule = To | Lacks | Differs | Unused


class Table(dict[str, Rule]):
    """Each entry names one or more keys, which may have wildcards. A nested key is dotted."""

    def __init__(self, *parts: Mapping[str, Rule]) -> None:
        super().__init__((key, rule) for part in parts for keys, rule in part.items() for key in keys.split())

    def rule(self, key: str) -> Rule | None:
        return self.get(key) or next((rule for pattern, rule in self.items() if fnmatchcase(key, pattern)), None)

    def is_section(self, key: str) -> bool:
        return any(other.startswith(f"{key}.") for other in self)
