"""Looking up a row's cells, and filling templates such as "Q: {question}" with them."""

import json
import re
from typing import Any

from meshtune.components.data.rows import BrokenRow, SpelledFloat, column_key, excerpt, parse_json
from meshtune.components.errors import UserError

_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


class Record:
    """A row whose columns are found whatever their case and spacing."""

    def __init__(self, cells: dict[str, Any]) -> None:
        self.cells = cells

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

    def text(self, column: str) -> str:
        """The cell as text, which is empty if the row has no such cell."""
        return as_text(self.get(column))

    def filled(self, column: str) -> str:
        text = as_text(self.require(column))
        if not text.strip():
            raise BrokenRow(f"the column {column!r} is empty")
        return text

    def nested(self, column: str) -> Any:
        """A list or an object, which a table can only hold as JSON text. None if the cell is empty."""
        value = self.get(column)
        if isinstance(value, str):
            return parse_json(value, f"the column {column!r}") if value.strip() else None
        return value

    def items(self, column: str) -> list[Any]:
        self.require(column)
        value = self.nested(column)
        if not isinstance(value, list) or not value:
            raise BrokenRow(f"the column {column!r} must be a list with something in it, but is {excerpt(value)}")
        return value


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

    def fill(self, record: Record) -> str:
        return _TEMPLATE_PART.sub(lambda part: as_text(record.require(part[1])) if part[1] else part[0][0], self.source)

    def fill_required(self, record: Record) -> str:
        """Like `fill`, but refuses a row that has nothing to put in."""
        if self.columns and not any(record.text(column).strip() for column in self.columns):
            record.filled(self.columns[0])
        return self.fill(record)
