"""Telling whether a file that meshtune wrote is still whole."""

import zlib
from pathlib import Path


def size_and_checksum(path: Path) -> list[int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
        return [file.tell(), checksum]
