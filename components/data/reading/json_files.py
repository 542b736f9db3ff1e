"""JSON Lines, JSON arrays and the tables of pandas, told apart by their content and read in constant memory."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TextIO

from meshtune.components.data.dialects import is_bare_turn, is_chat, is_text_part, is_turn
from meshtune.components.data.reading.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    BrokenRow,
    DataFile,
    Reading,
    Row,
    decode_json,
    excerpt,
    parse_json,
)
from meshtune.components.data.reading.text_files import bounded_lines, open_text
from meshtune.components.errors import UserError

_BLOCK = 1 << 16
_NOT_SPACE = re.compile(r"\S")
# An object that only wraps the rows, as SQuAD's does: {"version": "1.1", "data": [{...
_WRAPPER = re.compile(
    r'\s*\{\s*(?:"[^"]*"\s*:\s*(?:"[^"]*"|[\w.]+)\s*,\s*)*"(?:data|rows|records|items|examples)"\s*:\s*(?=\[\s*\{)'
)
# An indented object, or one whose first line is followed by a key or a closing bracket.
_SPREAD_OBJECT = re.compile(r'\s*\{(?:[^\n]*[,\[{])?[ \t]*\n(?:[ \t]+\S|\s*["}\]])')
_FIRST_OBJECT = re.compile(r"\[\s*(?=\{)")
_SECOND_ROW = re.compile(r"\}\s*\n\{")


def read_json(file: DataFile, reading: Reading) -> Iterator[Row]:
    rows = _read_values(file, reading)
    head = list(islice(rows, 1))
    if head and isinstance(head[0].cells, dict) and (table := _table_rows(head[0].cells, reading)):
        head += islice(rows, 1)
        if len(head) == 1:  # Only a whole file is a table.
            head = [Row(f"{head[0].origin} (row {number})", cells) for number, cells in enumerate(table, 1)]
    yield from chain(head, rows)


def _table_rows(frame: dict[str, Any], reading: Reading) -> list[dict[str, Any]] | None:
    """The rows of a table that is one object, as in pandas' `to_json`. None if `frame` is itself a row."""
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
    is_tokenized_pair = "input_ids" in columns[0] and ("chosen" in frame or reading.fits(frame))
    if is_tokenized_pair or is_turn(columns[0]) or is_text_part(columns[0], typed=True):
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


def _read_values(file: DataFile, reading: Reading) -> Iterator[Row]:
    with open_text(file, reading) as stream:
        head = stream.read(_BLOCK)
        stream.seek(0)
        if (wrapper := _WRAPPER.match(head)) and not _SECOND_ROW.search(head):
            yield from _Cursor(stream, file, wrapper.end()).wrapped_array()
        elif (head.lstrip().startswith("[") and not _has_a_chat_per_line(head)) or _SPREAD_OBJECT.match(head):
            yield from _Cursor(stream, file).values()
        else:
            yield from _read_lines(stream, file)


def _has_a_chat_per_line(head: str) -> bool:
    with suppress(BrokenRow):
        line, _, rest = head.strip().partition("\n")
        first = parse_json(line, "the line")
        return is_chat(first) and (bool(rest) or is_bare_turn(first[0]))
    return False


def _read_lines(stream: TextIO, file: DataFile) -> Iterator[Row]:
    for number, line in enumerate(bounded_lines(stream, file), 1):
        if line.strip():
            origin = f"{file.name}:{number}"
            try:
                yield _row(origin, parse_json(line, "the line"))
            except BrokenRow as fault:
                yield Row(origin, fault)


def _row(origin: str, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(origin, value)
    if is_chat(value):
        return Row(origin, {"messages": value})
    return Row(origin, BrokenRow(f'a row must be an object such as {{"text": "..."}}, but this is {excerpt(value)}'))


class _Cursor:
    """A position in JSON that may span lines. Bad syntax is final here: nothing says where the next row starts.

    More than the longest row is always in memory ahead of it, so the standard decoder never meets half a row.
    """

    def __init__(self, stream: TextIO, file: DataFile, start: int = 0) -> None:
        self._stream, self._file = stream, file
        self._text, self._position, self._line = stream.read(_BLOCK), 0, 1
        self._rows, self._line_of_last_row = 0, 0
        self._move(start)

    def values(self) -> Iterator[Row]:
        while self._next:
            opening = _FIRST_OBJECT.match(self._text, self._position)
            is_one_chat = opening and is_bare_turn(self._decode(opening.end())[0])
            yield from self._array() if self._next == "[" and not is_one_chat else [self._row()]

    def wrapped_array(self) -> Iterator[Row]:
        yield from self._array()
        # What is left must be the wrapper's other keys.
        self._text, self._position = '{"": 0' + self._text[self._position :], 0
        self._row()
        if self._next:
            raise self._error("more follows the object that holds the rows. Put all rows into one array")

    def _array(self) -> Iterator[Row]:
        self._move(self._position + 1)
        while self._next != "]":
            yield self._row()
            if self._next == ",":
                self._move(self._position + 1)
            elif self._next != "]":
                raise self._error("this is not valid JSON (expected ',' or ']' after a row)")
        self._move(self._position + 1)

    def _row(self) -> Row:
        value, end = self._decode(self._position)
        self._rows += 1
        which = f" (row {self._rows})" if self._line == self._line_of_last_row else ""
        row = _row(f"{self._file.name}:{self._line}{which}", value)
        self._line_of_last_row = self._line
        self._move(end)
        return row

    def _decode(self, start: int) -> tuple[Any, int]:
        try:
            return decode_json(self._text, start)
        except BrokenRow as fault:
            raise self._error(str(fault)) from None
        except json.JSONDecodeError as error:
            if (len(self._text) if error.msg.startswith("Unterminated") else error.pos) - start >= MAX_ROW_CHARACTERS:
                raise self._error(TOO_LARGE) from None
            self._line += self._text.count("\n", self._position, error.pos)
            raise self._error(f"this is not valid JSON ({error.msg})") from None

    def _move(self, position: int) -> None:
        """To the first character from `position` on that is no white space. `_next` is that, or empty at the end."""
        while True:
            found = _NOT_SPACE.search(self._text, position)
            position = found.start() if found else len(self._text)
            self._line += self._text.count("\n", self._position, position)
            self._position, self._next = position, found[0] if found else ""
            if len(self._text) - position > MAX_ROW_CHARACTERS or not (more := self._stream.read(64 * _BLOCK)):
                return
            self._text, self._position, position = self._text[position:] + more, 0, 0

    def _error(self, cause: str) -> UserError:
        return UserError(f"{self._file.name}:{self._line}: {cause}.")
