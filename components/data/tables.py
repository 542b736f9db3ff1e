"""Tables as people save them: finding the delimiter and the header, and keeping every cell as text."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from meshtune.components.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BrokenRow, DataFile, Reading, Row, excerpt
from meshtune.components.data.text_files import bounded_lines, open_text
from meshtune.components.errors import UserError

Line = tuple[int, list[str]]
"""The number of the line on which a row starts, and its cells."""

HEADER_SEARCH_LINES = 50
# A table of one column has no delimiter, so its commas are text.
_NO_DELIMITER = "\x1f"
_DELIMITERS = (_NO_DELIMITER, ",", "\t", ";", "|")


def read_delimited(file: DataFile, reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(file, reading) as stream:
        lines = bounded_lines(stream, file)
        head = list(islice(lines, HEADER_SEARCH_LINES))
        trials = {delimiter: _trial(head, delimiter) for delimiter in _DELIMITERS}
        delimiter = max(trials, key=lambda candidate: find_header(trials[candidate], reading)[0])
        header_line = find_header(trials[delimiter], reading)[1]
        # `a, b` is padding only where every row has it. Otherwise the space belongs to the cell.
        padded = all(
            cell.startswith(" ") for line, cells in trials[delimiter] if line >= header_line for cell in cells[1:2]
        )
        if any(line.strip(f"{delimiter} \n") for line in head[: header_line - 1]):
            reading.remarks.append(f"{file.name}: the header is on line {header_line}; what is above it is left out.")
        body = chain(head[header_line - 1 :], lines)
        yield from table_rows(file.name, _split(file, body, header_line, delimiter, padded), reading)


def find_header(head: list[Line], reading: Reading) -> tuple[tuple[bool, int], int]:
    """How good the best candidate for the header is, and its line.

    A row that names usable columns wins, and the widest of those. Failing that, the first row of the usual width
    stands in, so that the user can be told which columns there are.
    """
    filled = [(line, cells) for line, cells in head if any(cell.strip() for cell in cells)]
    if fitting := [(len(cells), -line) for line, cells in filled if reading.fits(cells)]:
        width, line = max(fitting)
        return (True, width), -line
    widths = [(line, sum(bool(cell.strip()) for cell in cells)) for line, cells in filled]
    if not widths:
        return (False, 0), 1
    usual, count = Counter(width for _, width in widths).most_common(1)[0]
    return (False, count if usual > 1 else 0), next(line for line, width in widths if width >= usual)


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
            remark = f"{name}: rows that repeat the header are left out."
            reading.remarks += [remark] * (remark not in reading.remarks)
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
            cells = next(csv.reader([line], delimiter=delimiter), [])
            rows.append((number, [cell.replace('"', "") for cell in cells]))
    return rows


def _split(file: DataFile, lines: Iterable[str], first: int, delimiter: str, padded: bool) -> Iterator[Line]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = first
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        # Not a row to skip: an open quote has swallowed an unknown number of others.
        quoting = 'a quote is not closed, or text follows it. Inside a quoted cell, write " as ""'
        raise UserError(f"{file.name}:{line}: {TOO_LARGE if 'limit' in str(error) else quoting}.") from None
