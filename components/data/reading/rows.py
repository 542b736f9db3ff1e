"""What every reader yields, and the limits that all of them keep."""

import ast
import io
import json
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from meshtune.components.errors import UserError

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 100
_LONGEST_PYTHON_CELL = 1_000_000  # Python's parser takes up to a kilobyte for each value.
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several rows"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


class BrokenRow(UserError):
    """One row cannot be used. Whoever catches this knows the row's origin, and whether to skip it."""


class Row(NamedTuple):
    origin: str
    """The file and line, such as `train.csv:17`."""
    cells: dict[str, Any] | BrokenRow
    """A fault is yielded, not raised, so that reading can go on after it."""


class DataFile(NamedTuple):
    name: str
    """What messages call the file. Its ending picks the reader."""
    path: Path
    url: str | None = None
    """Of a file that is streamed. It is read from there, and not from `path`."""

    def open(self) -> IO[bytes]:
        if self.url is None:
            return self.path.open("rb")
        import fsspec

        return io.BufferedReader(fsspec.open(self.url).open())


@dataclass
class Reading:
    """What a reader needs to know, and what it has to tell the user."""

    fits: Callable[[Iterable[str]], bool]
    """Whether these are columns that can be trained on. It tells a header from a title."""
    sheet: str | None = None
    encoding: str | None = None
    quoting: bool | None = None
    detects: bool = True
    """Whether the format is left to detection, so that no column has been asked for by name."""
    section: str = "dataset"
    streaming: bool = False
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Guesses that decide what is trained."""
    folder: Path | None = None
    """Of the file that is being read, if it is on this machine."""

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """The spelling under which `Input IDs ` and `input_ids` are the same column."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal shows them instead of obeying them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def excerpt(value: Any) -> str:
    """A value from the user's data, safe and short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


class SpelledFloat(float):
    """A JSON number that remembers its spelling, so that a template gives `1.50` and not `1.5`."""

    spelling: str

    @classmethod
    def parse(cls, spelling: str) -> Self:
        number = cls(spelling)
        number.spelling = spelling
        return number


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*mapping, None], strict=False) if key != kept)
        raise BrokenRow(f"the key {excerpt(repeated)} occurs twice in one object. Keep one")
    return mapping


# pandas writes NaN for an empty cell, and people type line breaks into strings.
_DECODER = json.JSONDecoder(
    parse_float=SpelledFloat.parse,
    parse_constant=lambda word: None if word == "NaN" else SpelledFloat.parse(word),
    object_pairs_hook=_unique_keys,
    strict=False,
)


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The JSON value at `start`, and where it ends. Bad syntax raises `JSONDecodeError`."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise BrokenRow(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BrokenRow("a number has too many digits. Put it in quotes") from None
    if end - start > MAX_ROW_CHARACTERS:
        raise BrokenRow(TOO_LARGE)
    if text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING:
        _check_nesting(value)
    return value, end


def parse_json(text: str, what: str) -> Any:
    """The one JSON value that `text` holds. `what` names the text in a message."""
    text = text.strip()
    try:
        value, end = decode_json(text)
    except json.JSONDecodeError as error:
        raise BrokenRow(f"{what} is not valid JSON ({error.msg}: character {error.pos + 1})") from None
    if end < len(text):
        raise BrokenRow(f"{what} is not valid JSON ({excerpt(text[end:])} follows the value)")
    return value


def parse_cell(text: str, what: str) -> Any:
    """Like `parse_json`, but also as Python prints a value, which is how pandas writes a list into a CSV."""
    try:
        return parse_json(text, what)
    except BrokenRow as fault:
        if len(text) > _LONGEST_PYTHON_CELL or not text.lstrip().startswith(("[", "{")):
            raise
        try:
            with warnings.catch_warnings(action="ignore"):
                # NumPy puts a line break between objects instead of a comma. In a printed string, it is escaped.
                return parse_json(json.dumps(ast.literal_eval(text.strip().replace("}\n {", "}, {"))), what)
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise fault from None


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise BrokenRow(TOO_DEEP)
