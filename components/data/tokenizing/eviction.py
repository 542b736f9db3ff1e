"""Keeping the cache within its size. What a process has loaded stays for as long as that process uses it."""

import fcntl
import logging
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path

from meshtune.components.errors import UserError

logger = logging.getLogger(__name__)

_LIMIT, _DEFAULT_GIB = "MESHTUNE_CACHE_GIB", 50


def limit_gib() -> float:
    given = os.environ.get(_LIMIT) or _DEFAULT_GIB
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given)
    raise UserError(f"{_LIMIT} is '{given}'. Set it to a number of GiB, such as {_DEFAULT_GIB}.")


def entries(root: Path) -> list[Path]:
    """The one that was used longest ago comes first."""
    times = {}
    for folder in root.glob("data/" + "[0-9a-f]" * 32):
        with suppress(FileNotFoundError):  # Another process may be evicting too.
            times[folder] = folder.stat().st_mtime
    return sorted(times, key=times.__getitem__)


def size_gib(folder: Path) -> float:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size * path.is_file()
    return total / 2**30


def mark_in_use(folder: Path, user: object) -> None:
    """Until `user` is gone, or its process."""
    if not hasattr(user, "__weakref__"):  # A plain value, which keeps no file open.
        return
    with suppress(OSError):  # From a cache that is read-only or has no locks, nothing is evicted either.
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(user, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(folder)


def remove_if_unused(folder: Path) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return True


def evict(root: Path, newest: Path) -> None:
    """Tokens can always be prepared again, so this changes no result."""
    sizes, limit = {folder: size_gib(folder) for folder in entries(root)}, limit_gib()
    left, removed = sum(sizes.values()), 0
    for folder, size in sizes.items():
        if left > limit and folder != newest and remove_if_unused(folder):
            left, removed = left - size, removed + 1
    if removed:
        logger.info(
            "The cache has dropped its %d least recently used datasets, to keep to %s=%g.", removed, _LIMIT, limit
        )
