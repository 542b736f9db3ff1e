"""Building something once per node, safely, whoever else is trying and whenever a process dies."""

import hashlib
import json
import logging
import os
import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from meshtune.components.checksums import file_digest
from meshtune.components.data.tokenizing.eviction import evict, limit_gib, mark_in_use
from meshtune.components.errors import UserError, first_line

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Outdated(UserError, ValueError):
    """A folder is whole, but something that it was made from, and that its key cannot cover, has changed."""


def cache_root() -> Path:
    if root := os.environ.get("MESHTUNE_CACHE"):
        return Path(root).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshtune"


def file_stamp(path: Path) -> list[int]:
    """For files that are too large or too many to read at every start. No write leaves the change time as it was."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def cached(key: Any, build: Callable[[Path], None], load: Callable[[Path], T]) -> T:
    """Loads the folder that `key` stands for, after having `build` fill it if it is missing or damaged."""
    digest = hashlib.sha256(json.dumps([key, _code_version()], sort_keys=True).encode())
    folder = cache_root() / "data" / digest.hexdigest()[:32]
    mark_in_use(folder, loaded := _loaded(folder, build, load))
    return loaded


def _loaded(folder: Path, build: Callable[[Path], None], load: Callable[[Path], T]) -> T:
    with suppress(OSError, ValueError):
        return load(folder)
    limit_gib()  # A wrong value is reported before the long work.
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The system releases the lock when its holder dies, so waiting needs no timeout.
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            logger.info("Waiting for another process that is preparing the same data.")
            held = lock.acquire()
        with held:
            try:
                return load(folder)
            except Outdated as change:
                logger.info("%s The data is prepared again.", change)
            except (OSError, ValueError):
                if folder.exists():
                    logger.warning("The cached tokens in %s are damaged, and are built again.", folder)
            _build_atomically(folder, build)
            evict(cache_root(), folder)
    except OSError as error:
        raise UserError(
            f"The data cache in {folder.parent} cannot be written: {first_line(error)}. "
            "Set MESHTUNE_CACHE to a writable folder with enough room."
        ) from error
    return load(folder)


def _build_atomically(folder: Path, build: Callable[[Path], None]) -> None:
    # Locks do not reach other nodes on every shared file system, so each node builds under its own name.
    partial = folder.with_name(f"{folder.name}.{platform.node()}.partial")
    for leftover in (partial, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        for path in partial.iterdir():
            with path.open("rb") as stream:
                os.fsync(stream.fileno())
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another node has finished the same work first.
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@cache
def _code_version() -> list[str]:
    """The code is part of every key, so that no fix is ever hidden by tokens from before it."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return [*map(file_digest, sources), version("transformers"), version("tokenizers")]
