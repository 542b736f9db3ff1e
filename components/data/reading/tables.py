"""Tables as people save them: finding the delimiter and the header, and keeping every cell as text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from meshtune.components.data.reading.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    BrokenRow,
    DataFile,
    Reading,
    Row,
    excerpt,
)
from meshtune.components.data.reading.text_files import bounded_lines, open_text
from meshtune.components.errors import UserError

Line = tuple[int, list[str]]
"""The number of the line on which a row starts, and its cells."""

HEADER_SEARCH_LINES = 50
_LONGEST_HEADER = 100_000
_LINES_SURVEYED_IN_A_STREAM = 10_000
# A table of one column has no delimiter, so its commas are text.
_NO_DELIMITER = "\x1f"
_DELIMITERS = (_NO_DELIMITER, ",", "\t", ";", "|")


class _Candidate(NamedTuple):
    way: str
    line: int
    width: int
    fits: bool


def read_delimited(file: DataFile, reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(file, reading) as stream:
        lines = bounded_lines(stream, file)
        head = list(islice(lines, HEADER_SEARCH_LINES))
        trials = {delimiter: _trial(head, delimiter) for delimiter in _DELIMITERS}
        delimiter, header_line = find_header(trials, reading)
        if any(line.strip(f"{delimiter} \n") for line in head[: header_line - 1]):
            reading.warn(f"{file.name}: the header is on line {header_line}; what is above it is left out.")
        head = head[header_line - 1 :]
        if padded := _is_padded(head, delimiter):
            reading.remarks.append(f"{file.name}: the space after each delimiter is left out.")
        quoting = reading.quoting
        if quoting is None:
            quoting = delimiter != "\t" or not _has_stray_quotes(file, reading, header_line)
        style = {
            "delimiter": delimiter,
            "skipinitialspace": padded,
            "quoting": csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        }
        yield from table_rows(file.name, _split(file, chain(head, lines), header_line, style, reading), reading)


def read_text(file: DataFile, reading: Reading) -> Iterator[Row]:
    """A `.txt` file is a document, unless it is a table, as Excel's "Unicode Text" is."""
    with open_text(file, reading) as stream:
        text = stream.read(MAX_ROW_CHARACTERS + 1).removeprefix("\ufeff")
    head = text[:_LONGEST_HEADER].lstrip().replace('"', "").splitlines()
    header = head[0].split("\t") if head else []
    if not reading.fits(["text"]) or (_width(header) > 1 and reading.fits(header)):
        yield from read_delimited(file, reading)
    else:
        yield Row(f"{file.name}:1", BrokenRow(TOO_LARGE) if len(text) > MAX_ROW_CHARACTERS else {"text": text})


def read_parquet(file: DataFile, reading: Reading) -> Iterator[Row]:
    with file.open() as stream, pq.ParquetFile(stream, pre_buffer=False) as parquet:
        batches = parquet.iter_batches(batch_size=256)
        yield from arrow_rows(file.name, (record for batch in batches for record in batch.to_pylist()))


def arrow_rows(name: str, records: Iterable[dict[str, Any]]) -> Iterator[Row]:
    """Rows from Arrow, which gives each nested object the keys of all the others, as nulls."""
    for number, record in enumerate(records, 1):
        yield Row(f"{name}:{number}", {column: _without_null_keys(cell) for column, cell in record.items()})


def _without_null_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_null_keys(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_without_null_keys(item) for item in value]
    return value


def _has_stray_quotes(file: DataFile, reading: Reading, header_line: int) -> bool:
    """Whether each line is a whole row by its tabs, but not if quotes count. Many TSV writers never quote."""
    stray, last = 0, _LINES_SURVEYED_IN_A_STREAM if reading.streaming else None
    with open_text(file, reading) as stream:
        lines = islice(enumerate(bounded_lines(stream, file), 1), header_line - 1, last)
        header = next(lines)[1]
        for number, line in lines:
            if '"' in header or (line.strip() and line.count("\t") != header.count("\t")):
                return False
            try:
                if not stray and '"' in line:
                    next(csv.reader([line], delimiter="\t", strict=True))
            except csv.Error:
                stray = number
    if stray:
        reading.warn(
            f"{file.name}:{stray}: a quote does not enclose its cell, so each line is one row and all quotes are text. "
            f"To say so yourself, or the opposite, set {reading.section}.quoting to false or true."
        )
    return bool(stray)


def find_header(trials: dict[str, list[Line]], reading: Reading) -> tuple[str, int]:
    """Which of several ways to split a table's first lines gives a header, and on which line.

    The header is the first row that names usable columns. Failing that, the first row of the usual width stands in,
    so that the user can be told which columns there are.
    """
    rows = [
        _Candidate(way, line, width, reading.fits(cells) and not _is_data(line, cells, lines, reading))
        for way, lines in trials.items()
        for line, cells in lines
        if (width := _width(cells))
    ]
    rows.sort(key=lambda row: (row.line, -row.width))
    if fitting := [row for row in rows if row.fits]:
        # A single word, such as "Text", is a title if a wider header follows at once.
        found = next((row for row in fitting if row.width > 1 and row.line <= fitting[0].line + 3), fitting[0])
        return found.way, found.line
    # No name gives away a column of chats, but its first cell does.
    lists = {(way, line) for way, lines in trials.items() for line, cells in lines if any(map(_opens_a_list, cells))}
    if first := [row for row in rows if row.line == rows[0].line and (row.way, row.line + 1) in lists]:
        return first[0].way, first[0].line
    if shapes := Counter((row.way, row.width) for row in rows if row.width > 1):
        way, width = max(shapes, key=shapes.__getitem__)
        return way, next(row.line for row in rows if row.way == way and row.width >= width)
    return next(iter(trials)), rows[0].line if rows else 1


def _opens_a_list(cell: str) -> bool:
    return cell.startswith("[{")


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_data(line: int, cells: list[str], lines: list[Line], reading: Reading) -> bool:
    """Whether a row that fits by one word, such as `text`, only has that word in a cell of a table that began above."""
    if not reading.detects or not any(reading.fits([cell]) for cell in cells):
        return False
    above = list(takewhile(_width, (other for number, other in reversed(lines) if number < line)))
    is_like = [len(other) == len(cells) and _width(other) >= max(_width(cells), 2) for other in above]
    return any(is_like) or len(above) > 3


def table_rows(name: str, lines: Iterator[Line], reading: Reading) -> Iterator[Row]:
    """The rows under the header, which is the first of `lines`."""
    header_line, header = next(lines, (1, []))
    columns = [cell.strip() for cell in header]
    if repeated := [column for column, count in Counter(columns).items() if column and count > 1]:
        raise UserError(f"{name}:{header_line}: two columns are called {excerpt(repeated[0])}. Rename one.")
    width = max((index + 1 for index, column in enumerate(columns) if column), default=0)
    for line, cells in lines:
        origin = f"{name}:{line}"
        if not any(cell.strip() for cell in cells):
            continue
        if cells == header and width > 1:
            if (remark := f"{name}: rows that repeat the header are left out.") not in reading.remarks:
                reading.remarks.append(remark)
        elif len(cells) < width or (len(cells) > len(header) and any(cell.strip() for cell in cells[width:])):
            cause = f"the header has {width} columns, but this row has {len(cells)}"
            yield Row(origin, BrokenRow(f"{cause}. Put quotes around cells that hold a delimiter or a line break"))
        else:
            yield Row(origin, {column: cell for column, cell in zip(columns, cells, strict=False) if column})


def _trial(head: list[str], delimiter: str) -> list[Line]:
    """The first lines, each split by itself, so that a stray quote in a title cannot swallow the header."""
    rows = []
    for number, line in enumerate(head, 1):
        with suppress(csv.Error):
            cells = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter), [])
            rows.append((number, [cell.replace('"', "") for cell in cells]))
    return rows


def _is_padded(head: list[str], delimiter: str) -> bool:
    """Whether a space follows the delimiters of the header and the rows alike. Otherwise it belongs to its cell."""
    unquoted = re.sub(r'"[^"]*"?', '"', "".join(head))
    header = unquoted.partition("\n")[0]
    return f"{delimiter} " in header and re.search(f'{re.escape(delimiter)}[^ "\\n]', unquoted) is None


def _split(file: DataFile, lines: Iterable[str], first: int, style: dict[str, Any], reading: Reading) -> Iterator[Line]:
    reader = csv.reader(lines, strict=True, **style)
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        # Not a row to skip: an open quote has swallowed an unknown number of others.
        quoting = 'a quote is not closed, or text follows it. Inside a quoted cell, write " as ""'
        quoting += f". If no cell is quoted, set {reading.section}.quoting: false"
        raise UserError(f"{file.name}:{line}: {TOO_LARGE if 'limit' in str(error) else quoting}.") from None
