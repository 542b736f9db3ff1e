"""JSON Lines and JSON arrays, told apart by their content and read in constant memory."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TextIO

from meshtune.components.data.formats.dialects import is_bare_turn, is_chat
from meshtune.components.data.reading.frames import frame_rows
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
_SPACE = re.compile(r"\s*")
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
    if head and isinstance(head[0].cells, dict) and (table := frame_rows(head[0].cells, reading)):
        head += islice(rows, 1)
        if len(head) == 1:  # Only a whole file is a table.
            head = [Row(f"{head[0].origin} (row {number})", cells) for number, cells in enumerate(table, 1)]
    yield from chain(head, rows)


def _read_values(file: DataFile, reading: Reading) -> Iterator[Row]:
    with open_text(file, reading) as stream:
        head = stream.read(_BLOCK)
        stream.seek(0)
        cursor = _Cursor(stream, file)
        if (wrapper := _WRAPPER.match(head)) and not _SECOND_ROW.search(head):
            yield from cursor.wrapped_array(wrapper.end())
        elif (head.lstrip().startswith("[") and not _has_a_chat_per_line(head)) or _SPREAD_OBJECT.match(head):
            yield from cursor.values()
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
    """A position in JSON that may span lines. Bad syntax is final here: nothing says where the next row starts."""

    def __init__(self, stream: TextIO, file: DataFile) -> None:
        self._stream, self._file = stream, file
        self._buffer, self._position, self._line = "", 0, 1
        self._rows, self._line_of_last_row = 0, 0

    def values(self) -> Iterator[Row]:
        while char := self._peek():
            if char == "[" and not self._is_at_a_chat():
                yield from self._array()
            else:
                yield self._row()

    def wrapped_array(self, start: int) -> Iterator[Row]:
        self._fill()
        self._advance(start)
        yield from self._array()
        # What is left must be the wrapper's other keys.
        self._buffer, self._position = '{"": 0' + self._buffer[self._position :], 0
        self._row()
        if self._peek():
            raise self._error("more follows the object that holds the rows. Put all rows into one array")

    def _array(self) -> Iterator[Row]:
        self._advance(self._position + 1)
        while self._peek() != "]":
            yield self._row()
            if self._peek() == ",":
                self._advance(self._position + 1)
            elif self._peek() != "]":
                raise self._error("this is not valid JSON (expected ',' or ']' after a row)")
        self._advance(self._position + 1)

    def _is_at_a_chat(self) -> bool:
        """Whether the array here is one row's turns, and not the file's rows."""
        if len(self._buffer) - self._position < _BLOCK // 2:
            self._fill()
        opening = _FIRST_OBJECT.match(self._buffer, self._position)
        return opening is not None and is_bare_turn(self._decode(opening.end() - self._position)[0])

    def _row(self) -> Row:
        value, end = self._decode()
        self._rows += 1
        which = f" (row {self._rows})" if self._line == self._line_of_last_row else ""
        row = _row(f"{self._file.name}:{self._line}{which}", value)
        self._line_of_last_row = self._line
        self._advance(end)
        return row

    def _decode(self, ahead: int = 0) -> tuple[Any, int]:
        """The value that starts so many characters ahead, and where it ends."""
        while True:
            try:
                return decode_json(self._buffer, self._position + ahead)
            except BrokenRow as fault:
                raise self._error(str(fault)) from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut_off and len(self._buffer) - self._position > MAX_ROW_CHARACTERS:
                    raise self._error(TOO_LARGE) from None
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                if not (cut_off and self._fill()):
                    raise UserError(f"{self._file.name}:{line}: this is not valid JSON ({error.msg}).") from None

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self._advance(space.end() if space else self._position)
            if self._position < len(self._buffer) or not self._fill():
                return self._buffer[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _fill(self) -> bool:
        # Doubling keeps the time linear when a long row is parsed again after each read.
        rest = self._buffer[self._position :]
        more = self._stream.read(max(_BLOCK, len(rest)))
        self._buffer, self._position = rest + more, 0
        return bool(more)

    def _error(self, cause: str) -> UserError:
        return UserError(f"{self._file.name}:{self._line}: {cause}.")
