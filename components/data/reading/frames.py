"""A whole table as one JSON object, as pandas writes it in each `orient` but `records`."""

from collections.abc import Iterable
from typing import Any

from meshtune.components.data.formats.dialects import is_text_part, is_turn
from meshtune.components.data.reading.rows import Reading


def frame_rows(frame: dict[str, Any], reading: Reading) -> list[dict[str, Any]] | None:
    """The table's rows, or None if `frame` is itself a row."""
    match frame:
        case {"schema": {"fields": list()}, "data": list(rows)} if all(isinstance(row, dict) for row in rows):
            return rows
        case {"columns": list(names), "data": list(rows)} if _are_lists([names, *rows]):
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    columns = list(frame.values())
    if _are_lists(columns) and any(cells and all(isinstance(cell, str) for cell in cells) for cells in columns):
        return [dict(zip(frame, row, strict=True)) for row in zip(*columns, strict=True)]
    if not columns or not all(isinstance(cells, dict) and cells.keys() == columns[0].keys() for cells in columns):
        return None
    if is_turn(columns[0]) or is_text_part(columns[0], typed=True):
        return None
    if _are_numbers(frame) or (reading.fits(columns[0]) and not reading.fits(frame)):
        return columns
    if _are_numbers(columns[0]) or reading.fits(frame):
        return [{name: cells[index] for name, cells in frame.items()} for index in columns[0]]
    return None


def _are_lists(values: list[Any]) -> bool:
    return all(isinstance(value, list) and len(value) == len(values[0]) for value in values)


def _are_numbers(keys: Iterable[str]) -> bool:
    return all(key.isdigit() for key in keys)
