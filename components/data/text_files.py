"""Opening a text file, however it was compressed and encoded."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from typing import IO, TextIO, cast

from meshtune.components.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BrokenRow, DataFile, Reading, Row
from meshtune.components.errors import UserError

_BLOCK = 1 << 20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DECODED_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western words have an accent here and there. In Cyrillic, Greek or CJK code pages, whole words are beyond ASCII.
_NOT_WESTERN = re.compile("[\udcc0-\udcff][\udc80-\udcff]{2,}[\udcc0-\udcff]|(?:[\udc81-\udc83][@-~\udc80-\udcfc]){3}")


def open_text(file: DataFile, reading: Reading) -> TextIO:
    """The file's text, with every line ending as `\\n`.

    Stray bytes become lone surrogates, so that they break the row that holds them and not the whole file.
    """
    encoding = _detect_encoding(file)
    if encoding == "cp1252":
        reading.remarks.append(f"{file.name} is not UTF-8, so it is read as Windows-1252.")
    return io.TextIOWrapper(_open_bytes(file), encoding=encoding, errors="surrogateescape")


def bounded_lines(stream: TextIO, file: DataFile) -> Iterator[str]:
    """The lines of `stream`. One that is too long ends the reading, since finding its end could take any time."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise UserError(f"{file.name}:{number}: {TOO_LARGE}.")
        # Files that were joined with `cat` have a byte-order mark at each seam.
        yield line.removeprefix("\ufeff")


def read_document(file: DataFile, reading: Reading) -> Iterator[Row]:
    """A `.txt` file, which is one document."""
    with open_text(file, reading) as stream:
        text = stream.read(MAX_ROW_CHARACTERS + 1)
    yield Row(f"{file.name}:1", BrokenRow(TOO_LARGE) if len(text) > MAX_ROW_CHARACTERS else {"text": text})


def _open_bytes(file: DataFile) -> IO[bytes]:
    with file.path.open("rb") as stream:
        compressed = stream.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(file.path)) if compressed else file.path.open("rb")


def _detect_encoding(file: DataFile) -> str:
    with _open_bytes(file) as stream:
        head = stream.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{file.name} is a workbook, archive or Parquet file, not text. Give it the right ending.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return _tell_utf8_from_windows(file)


def _tell_utf8_from_windows(file: DataFile) -> str:
    valid = stray = 0
    foreign = False
    with io.TextIOWrapper(_open_bytes(file), encoding="utf-8", errors="surrogateescape") as stream:
        # A line that never ends is refused by the reader, and must not be read to its end here.
        unbroken = 0
        while unbroken <= 8 * MAX_ROW_CHARACTERS and (block := stream.read(_BLOCK)):
            unbroken = 0 if "\n" in block else unbroken + len(block)
            if block.isascii():
                continue
            decoded = len(_DECODED_BEYOND_ASCII.findall(block))
            valid += decoded
            stray += len(block) - len(block.encode("ascii", "ignore")) - decoded
            foreign = foreign or _NOT_WESTERN.search(block) is not None
            if valid > 1000 + stray:
                break
    if foreign and stray > valid:
        raise UserError(f"{file.name} is neither UTF-8, UTF-16 nor Windows-1252. Save it as UTF-8.")
    # Windows-1252 text spells valid UTF-8 only by rare accident.
    return "cp1252" if stray > 1000 * valid else "utf-8"
