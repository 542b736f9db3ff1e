"""Excel workbooks, with each cell as the text that the sheet shows."""

import datetime
import re
import warnings
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from itertools import dropwhile, islice
from typing import Any

from meshtune.components.data.reading.rows import DataFile, Reading, Row, excerpt
from meshtune.components.data.reading.tables import HEADER_SEARCH_LINES, Line, find_header, table_rows
from meshtune.components.errors import UserError, import_extra, suggest

_NUMBER_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<fraction>0+))?(?P<percent>%?)")
_ESCAPED_CHARACTER = re.compile(r"_x(00[01][0-9A-F]|005F)_")


def read_workbook(file: DataFile, reading: Reading) -> Iterator[Row]:
    openpyxl = import_extra("openpyxl", "excel", f"Reading {file.name}")
    with file.path.open("rb") as stream:
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which hold no data.
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        heads = {title: list(islice(_lines(sheet), HEADER_SEARCH_LINES)) for title, sheet in sheets.items()}
        title, header_line = find_header(
            {title: heads[title] for title in _sheets_to_try(file, heads, reading)}, reading
        )
        if len(sheets) > 1 or header_line > 1:
            reading.remarks.append(f"{file.name}: reading sheet {excerpt(title)} from its header in row {header_line}.")
        lines = dropwhile(lambda line: line[0] < header_line, _lines(sheets[title]))
        yield from table_rows(file.name, _as_wide_as_the_header(lines), reading)


def _sheets_to_try(file: DataFile, heads: dict[str, list[Line]], reading: Reading) -> list[str]:
    if reading.sheet is not None:
        if reading.sheet not in heads:
            raise UserError(f"{file.name} has no sheet {reading.sheet!r}. {suggest(reading.sheet, heads)}")
        return [reading.sheet]
    usable = [title for title, lines in heads.items() if any(reading.fits(cells) for _, cells in lines)]
    if len(usable) > 1:
        raise UserError(f"{file.name} has data on several sheets: {usable}. Choose one with the dataset's `name` key.")
    return usable or list(heads)


def _lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield number, [_shown(cell) for cell in cells]


def _as_wide_as_the_header(lines: Iterator[Line]) -> Iterator[Line]:
    """A sheet stores no empty cells at the end of a row, and a note beside the table shifts nothing."""
    width = 0
    for number, cells in lines:
        width = width or len(cells)
        yield number, (cells + [""] * width)[:width]


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return re.sub("\r\n?", "\n", _ESCAPED_CHARACTER.sub(lambda code: chr(int(code[1], 16)), value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        return _shown_number(value, cell.number_format)
    return str(value)


def _shown_number(value: float, number_format: str) -> str:
    digits = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel shows 15 digits.
    style = _NUMBER_FORMAT.fullmatch(number_format)
    if not style:
        return digits
    places = len(style["fraction"] or "")
    number = Decimal(digits).scaleb(places + 2 * bool(style["percent"])).to_integral(ROUND_HALF_UP).scaleb(-places)
    width = (number < 0) + len(style["whole"]) + bool(places) + places
    return f"{number:0{width}{',' if style['grouped'] else ''}.{places}f}{style['percent']}"
