"""Writing so that a reader, or a crash, finds either the whole old version or the whole new one."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path


def staging_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def publish(path: Path, check: Callable[[], None] = lambda: None) -> None:
    """Move the finished file or folder at `staging_path(path)` into place, once it is on disk and `check` passes."""
    staged = staging_path(path)
    for entry in (*(staged.rglob("*") if staged.is_dir() else ()), staged):
        _sync(entry)
    check()
    if path.is_dir():
        discard(path)
    staged.replace(path)
    _sync(path.parent)


def write_text(path: Path, text: str) -> None:
    staging_path(path).write_text(text, encoding="utf-8")
    publish(path)


def discard(path: Path) -> None:
    """Delete a folder under another name, so that half of it is never taken for the whole."""
    doomed = path.with_name(f".{path.name}.discarded")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        path.rename(doomed)
        shutil.rmtree(doomed)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
