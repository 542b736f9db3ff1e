"""A row that Python code has made, as a line of JSONL."""

import datetime
import decimal
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshtune.components.data.pixels import as_data_url, is_picture
from meshtune.components.data.reading.rows import excerpt
from meshtune.components.errors import UserError, first_line


def as_json(row: Any, origin: str, ensure_ascii: bool = True) -> str:
    if not isinstance(row, Mapping):
        raise UserError(f"{origin} should be a dict of columns, such as {{'text': ...}}, but is {excerpt(row)}.")
    try:
        return json.dumps(row, ensure_ascii=ensure_ascii, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{origin} cannot be used: {first_line(error)}. Convert or remove that column.") from None


def _plain(value: Any) -> Any:
    if is_picture(value):
        return as_data_url(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | Path):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers.
        return value.tolist()
    raise TypeError(f"it holds {excerpt(value)}, which is no text, number, list or dict")
