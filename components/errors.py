"""Failures that end a run with a message instead of a traceback."""

import difflib
import errno
import importlib.util
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_PERMISSIONS = "Change its permissions or those of its folder, or use another place."
_PATH_ADVICE = {
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), _PERMISSIONS),
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP), "Check the path."),
    errno.ENAMETOOLONG: "Use a shorter one.",
}


class RunError(Exception):
    """The run cannot go on, and the message says why."""

    exit_code = 1


class UserError(RunError):
    """Bad input. The message names the file, row or key, and the fix."""

    exit_code = 2


class Stopped(BaseException):
    """A signal has ended the run in good order. Like `KeyboardInterrupt`, it is no error for `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number, self.exit_code = signal_number, 128 + signal_number


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Any file call can find a wrong path, a missing permission or a full disk, and none of these is a bug."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if str(error).startswith("Could not determine home"):
            raise UserError("A path starts with ~ and the name of no user. For your own home, write ~/.") from None
        # Before Python 3.13, pathlib reports a loop of links as a RuntimeError.
        cause = error.__context__ if str(error).startswith("Symlink loop") else error
        if not isinstance(cause, OSError):
            raise
        message = f"{cause.filename!s:.300}: {cause.strerror}." if cause.filename else f"{first_line(cause)}."
        # safetensors gives no number, and calls any file that it cannot open missing.
        if cause.errno is None and isinstance(cause, FileNotFoundError | PermissionError):
            raise UserError(f"{message} Check the path and its permissions.") from None
        if cause.errno in _PATH_ADVICE:
            raise UserError(f"{message} {_PATH_ADVICE[cause.errno]}") from None
        if cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(message) from None
        raise


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the choice nearest to `word`, or all choices when none is near."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of our messages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0] if lines else type(error).__name__


def root_cause(error: BaseException) -> str:
    """The system's own words, such as "No space left on device", from under a library's."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    return (cause.strerror or first_line(cause)) if cause else first_line(error)


def is_missing_path(name: str) -> bool:
    """A name that starts in another way may be a hub id."""
    return name.startswith((".", "/", "~")) and not os.path.lexists(os.path.expanduser(name))  # noqa: PTH111


def import_extra(module: str, extra: str, needed_for: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{needed_for} needs the {module} package. In meshtune's folder: pip install '.[{extra}]'")
    return importlib.import_module(module)
