"""Opening a text file, however it was compressed and encoded."""

import codecs
import gzip
import io
import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, TextIO, cast

from meshtune.components.data.reading.rows import MAX_ROW_CHARACTERS, TOO_LARGE, DataFile, Reading
from meshtune.components.errors import UserError

_LONGEST_LINE = 4 * MAX_ROW_CHARACTERS + 8
_SURVEY_OF_A_STREAM = 1 << 20  # Bytes.


def open_text(file: DataFile, reading: Reading) -> TextIO:
    """The file's text, with every line ending as `\\n`.

    Stray bytes become lone surrogates, so that they break the row that holds them and not the whole file.
    """
    utf8_lines, other_text = _survey(file, _SURVEY_OF_A_STREAM if reading.streaming else math.inf)
    encoding = codecs.lookup(reading.encoding or (_guess(other_text, file, reading) if other_text else "utf-8")).name
    if utf8_lines and not other_text and not encoding.startswith("utf"):
        reading.warn(f"{file.name} looks like UTF-8, but {reading.section}.encoding has it read as {encoding}.")
    return io.TextIOWrapper(_open_bytes(file), "utf-8-sig" if encoding == "utf-8" else encoding, "surrogateescape")


def bounded_lines(stream: TextIO, file: DataFile) -> Iterator[str]:
    """The lines of `stream`. One that is too long ends the reading, since finding its end could take any time."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise UserError(f"{file.name}:{number}: {TOO_LARGE}.")
        # Files that were joined with `cat` have a byte-order mark at each seam.
        yield line.removeprefix("\ufeff")


def _open_bytes(file: DataFile) -> IO[bytes]:
    with ExitStack() as unless_returned:
        stream = unless_returned.enter_context(file.open())
        head = stream.read(32)
        stream.seek(0)
        if head.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
            raise UserError(f"{file.name} is a workbook, archive or Parquet file, not text. Give it the right ending.")
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        is_compressed = head.startswith(b"\x1f\x8b")
        if is_compressed and file.url is None:
            return cast(IO[bytes], gzip.open(file.path))  # It closes only a file that it has opened itself.
        unless_returned.pop_all()
        return cast(IO[bytes], gzip.open(stream)) if is_compressed else stream


def _survey(file: DataFile, most_bytes: float) -> tuple[int, bytes]:
    """How many lines are UTF-8 beyond ASCII, and, if the file is not UTF-8, the text that shows it.

    That is the lines at fault, with a little context: they may come late, and be too few for chardet to notice.
    """
    with _open_bytes(file) as stream:
        head = stream.read(4096)
        if head.count(0) > len(head) / 8 or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return 0, head
        stream.seek(0)
        valid, invalid, before = 0, list[bytes](), b""
        while valid + len(invalid) < 1000 and most_bytes > 0 and (line := stream.readline(_LONGEST_LINE)):
            most_bytes -= len(line)
            try:
                valid += not line.isascii() and bool(codecs.utf_8_decode(line)[0])
                before = (before + line[-48:])[-48:]
            except UnicodeDecodeError as error:
                invalid.append(before + line[max(error.start - 1000, 0) : error.start + 10_000])
                before = b""
            if len(line) == _LONGEST_LINE:
                break  # The reader refuses it, and it may never end.
    # A UTF-8 file with a few stray bytes is still UTF-8. Those break their own rows.
    return valid, b"" if 4 * valid >= len(invalid) or head.startswith(codecs.BOM_UTF8) else b"".join(invalid)


def _guess(text: bytes, file: DataFile, reading: Reading) -> str:
    from chardet import EncodingEra, detect_all

    key = f"{reading.section}.encoding"
    guesses = detect_all(text, True, encoding_era=EncodingEra.MODERN_WEB, prefer_superset=True)
    # A few accents fit several code pages about equally well. The most widely used one takes a close call.
    best = max(guesses, key=lambda guess: guess["confidence"] * (1.25 if guess["encoding"] == "Windows-1252" else 1))
    if best["encoding"] is None:
        raise UserError(f"{file.name} does not look like text. If it is, name its encoding with {key}.")
    reading.warn(
        f"{file.name} is not UTF-8, so it is read as {best['encoding']}. Check the text with `meshtune data`, and if "
        f"it is wrong, set {key} or save the file as UTF-8."
    )
    return best["encoding"]
