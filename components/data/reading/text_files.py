"""Opening a text file, however it was compressed and encoded."""

import codecs
import gzip
import io
from collections.abc import Iterator
from importlib.util import find_spec
from typing import IO, TextIO, cast

from meshtune.components.data.reading.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BrokenRow, DataFile, Reading, Row
from meshtune.components.errors import UserError

_EVIDENCE_BYTES = 200_000
_CONTEXT_BYTES = 48
_LONGEST_LINE = 4 * MAX_ROW_CHARACTERS + 8
# A few accents fit several code pages about equally well. The most widely used one takes a close call.
_HEAD_START = {"cp1252": 1.25}


def open_text(file: DataFile, reading: Reading) -> TextIO:
    """The file's text, with every line ending as `\\n`.

    Stray bytes become lone surrogates, so that they break the row that holds them and not the whole file.
    """
    encoding = codecs.lookup(reading.encoding or _detect_encoding(file, reading)).name
    if reading.encoding and not encoding.startswith("utf") and _evidence(file) == (b"", True):
        reading.warn(f"{file.name} looks like UTF-8, but {reading.section}.encoding has it read as {encoding}.")
    return io.TextIOWrapper(_open_bytes(file), "utf-8-sig" if encoding == "utf-8" else encoding, "surrogateescape")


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
        text = stream.read(MAX_ROW_CHARACTERS + 1).removeprefix("\ufeff")
    yield Row(f"{file.name}:1", BrokenRow(TOO_LARGE) if len(text) > MAX_ROW_CHARACTERS else {"text": text})


def _open_bytes(file: DataFile) -> IO[bytes]:
    with file.path.open("rb") as stream:
        head = stream.read(32)
    if head.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{file.name} is a workbook, archive or Parquet file, not text. Give it the right ending.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return cast(IO[bytes], gzip.open(file.path)) if head.startswith(b"\x1f\x8b") else file.path.open("rb")


def _detect_encoding(file: DataFile, reading: Reading) -> str:
    evidence, _ = _evidence(file)
    if not evidence:
        return "utf-8"
    key = f"{reading.section}.encoding"
    if find_spec("chardet") is None:
        raise UserError(f"{file.name} is not UTF-8. Name its encoding with {key}, or run `pip install chardet`.")
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    guesses = chardet.detect_all(evidence, True, encoding_era=era, prefer_superset=True, compat_names=False)
    best = max(guesses, key=lambda guess: guess["confidence"] * _HEAD_START.get(guess["encoding"] or "", 1))
    if (encoding := best["encoding"]) is None:
        raise UserError(f"{file.name} does not look like text. If it is, name its encoding with {key}.")
    said = f"{file.name} is not UTF-8, so it is read as {encoding.replace('cp125', 'Windows-125')}."
    if not encoding.startswith("utf"):
        reading.warn(
            f"{said} That is a guess: check the text with `meshtune data`, and if it is wrong, "
            f"set {key} or save the file as UTF-8."
        )
    elif said not in reading.remarks:
        reading.remarks.append(said)
    return encoding


def _evidence(file: DataFile) -> tuple[bytes, bool]:
    """What chardet should see, which is nothing for UTF-8, and whether there is UTF-8 beyond ASCII.

    That is the lines that are not UTF-8, each with a little context: in a large file they may come late, and be few.
    """
    with _open_bytes(file) as stream:
        head = stream.read(4096)
        if head.count(0) > len(head) / 8 or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return head, False
        stream.seek(0)
        evidence, before, valid, invalid = bytearray(), b"", 0, 0
        while len(evidence) < _EVIDENCE_BYTES and valid < 1000 and (line := stream.readline(_LONGEST_LINE)):
            try:
                valid += not line.isascii() and bool(codecs.utf_8_decode(line)[0])
                before = (before + line[-_CONTEXT_BYTES:])[-_CONTEXT_BYTES:]
            except UnicodeDecodeError as error:
                evidence += before + line[max(error.start - 1000, 0) :]
                before, invalid = b"", invalid + 1
            if len(line) == _LONGEST_LINE:
                break  # The reader refuses it, and it may never end.
    # A UTF-8 file with a few stray bytes is still UTF-8. Those break their own rows.
    is_utf8 = head.startswith(codecs.BOM_UTF8) or valid * 4 >= invalid
    return b"" if is_utf8 else bytes(evidence), valid > 0
