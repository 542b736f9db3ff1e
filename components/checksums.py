"""Telling whether a file is the same as before: by a digest, or for those that meshtune wrote, a quick checksum."""

import hashlib
import zlib
from pathlib import Path


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def size_and_checksum(path: Path) -> list[int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
        return [file.tell(), checksum]
