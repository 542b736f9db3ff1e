"""Looking up a row's cells, and filling templates such as "Q: {question}" with them."""

import json
import re
from typing import Any

from meshtune.components.data import dialects
from meshtune.components.data.reading.rows import BrokenRow, SpelledFloat, column_key, excerpt, parse_cell
from meshtune.components.errors import UserError

_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
_OPENS_AN_OBJECT = re.compile(r"""\s*(?:\[\s*)?\{\s*["']""")
_OPENS_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|from)["']\s*:\s*["'](?:system|user|human|assistant|gpt)["']""")
_SWITCHES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class Record:
    """A row whose columns are found whatever their case and spacing."""

    def __init__(self, cells: dict[str, Any]) -> None:
        self.cells = cells
        self.notes: set[str] = set()
        """What the user should know about this row, each as the end of the sentence "3 rows ..."."""

    def find(self, column: str) -> str | None:
        """The row's own spelling of `column`."""
        if column in self.cells:
            return column
        key = column_key(column)
        matches = [name for name in self.cells if column_key(name) == key]
        if len(matches) > 1:
            raise BrokenRow(f"{column!r} could mean the column {matches[0]!r} or {matches[1]!r}. Rename one")
        return matches[0] if matches else None

    def get(self, column: str) -> Any:
        name = self.find(column)
        return None if name is None else self.cells[name]

    def require(self, column: str) -> Any:
        name = self.find(column)
        if name is None:
            raise BrokenRow(f"the row has no column {column!r}, only {', '.join(map(excerpt, self.cells)) or 'none'}")
        return self.cells[name]

    def text(self, column: str, typed: bool = True) -> str:
        """A cell that the format takes to be text. It is empty if the row has no such cell.

        Text that spells content parts is taken for them only if they have a `type`, unless `typed` is false.
        """
        value = self.get(column)
        if value == []:
            return ""
        if (joined := _joined_parts(self.structure(column), typed and isinstance(value, str))) is not None:
            return joined
        if self.turns(column):
            raise BrokenRow(f"the column {column!r} holds turns where text should be. Name it with the key `messages`")
        if isinstance(value, list) and not all(isinstance(item, dict) for item in value):
            raise BrokenRow(
                f"the column {column!r} should be text, but is the list {excerpt(value)}. To train on it as JSON, "
                f'name it in a template: "{{{column}}}"'
            )
        if isinstance(value, list | dict):
            self.notes.add(f"have a list or an object in the column {column!r}, which is trained as JSON text")
        return as_text(value)

    def filled(self, column: str) -> str:
        self.require(column)
        if not (text := self.text(column)).strip():
            raise BrokenRow(f"the column {column!r} is empty")
        return text

    def structure(self, column: str) -> Any:
        """The cell, or the objects that it spells if it is text."""
        value = self.get(column)
        if isinstance(value, str) and _OPENS_AN_OBJECT.match(value):
            try:
                return self.nested(column)
            except BrokenRow:
                return value
        return value

    def turns(self, column: str) -> list[Any] | None:
        """The turns that the cell holds, if it holds any."""
        value = self.structure(column)
        if isinstance(value, str) and _OPENS_A_CHAT.match(value):
            self.nested(column)  # It is a damaged chat, and this says how.
        is_one_turn = dialects.is_turn(value) and dialects.role_key(value) in ("role", "from")
        turns = [value] if is_one_turn else value
        return turns if dialects.is_chat(turns) else None

    def nested(self, column: str) -> Any:
        """A list or an object, which a table can only hold as JSON text. None if the cell is empty."""
        value = self.get(column)
        if isinstance(value, str):
            return parse_cell(value, f"the column {column!r}") if value.strip() else None
        return value

    def items(self, column: str) -> list[Any]:
        self.require(column)
        value = self.nested(column)
        if not isinstance(value, list) or not value:
            raise BrokenRow(f"the column {column!r} must be a list with something in it, but is {excerpt(value)}")
        return value


def _joined_parts(value: Any, typed: bool) -> str | None:
    """The text of a cell that holds content parts and nothing else."""
    if isinstance(value, dict) and "parts" in value and value.keys() <= {"parts", "role"}:
        value, typed = value["parts"], False
    if isinstance(value, dict):
        value, typed = [value], True
    parts = [part for part in value if part != {"cachePoint": {"type": "default"}}] if isinstance(value, list) else []
    if not parts or not all(dialects.is_text_part(part, typed=typed) for part in parts):
        return None
    return "".join(dialects.first_of(part, ("text", "value")) for part in parts)


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in ("", "[]", "{}", "null", "none", "nan")
    return value is None or value != value or (isinstance(value, list | dict) and not any(value))


def as_switch(value: Any) -> bool | None:
    """True or false, however the file's format spells it. None for any other value."""
    if isinstance(value, str):
        return _SWITCHES.get(value.strip().lower())
    return bool(value) if value in (0, 1) else None


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, SpelledFloat):
        return value.spelling
    if value is None or value != value:  # pandas stores an empty cell as NaN.
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


class ColumnTemplate:
    """Text with `{column}` fields. Unlike `str.format`, a field is only ever a column's name."""

    def __init__(self, source: str, key: str) -> None:
        self.source = source
        parts = list(_TEMPLATE_PART.finditer(source))
        if any(part[0] in ("{", "}") for part in parts):
            raise UserError(f"{key}: a brace in {excerpt(source)} has no partner. Write {{{{ and }}}} for braces.")
        self.columns = [part[1] for part in parts if part[1]]
        is_one_column = len(self.columns) == 1 and source.strip() == f"{{{self.columns[0]}}}"
        self.only_column = self.columns[0] if is_one_column else None

    def turns(self, record: Record) -> list[Any] | None:
        """The turns of the column that is the whole template."""
        return record.turns(self.only_column) if self.only_column else None

    def fill(self, record: Record) -> str:
        return _TEMPLATE_PART.sub(lambda part: _field(record, part[1]) if part[1] else part[0][0], self.source)

    def fill_required(self, record: Record) -> str:
        """Like `fill`, but refuses a row that has nothing to put in."""
        if self.columns and not any(as_text(record.get(column)).strip() for column in self.columns):
            record.filled(self.columns[0])
        return self.fill(record)


Templates = dict[str, ColumnTemplate]
"""The templates that the user set, by their key."""


def _field(record: Record, column: str) -> str:
    """Whoever names a list or an object in a template gets its JSON, unless it is a way to write text."""
    value, structure = record.require(column), record.structure(column)
    if dialects.is_chat(structure):
        record.notes.add(f"have turns in the column {column!r}, which the template makes JSON text")
    joined = _joined_parts(structure, typed=True)
    return as_text(value) if joined is None else joined
