"""Failures that end a run with a message instead of a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable
from typing import Any


class RunError(Exception):
    """The run cannot go on, and the message says why."""

    exit_code = 1


class UserError(RunError):
    """Bad input. The message names the file, row or key, and the fix."""

    exit_code = 2


class Stopped(BaseException):
    """A signal has ended the run in good order. Like `KeyboardInterrupt`, it is no error for `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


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


def import_extra(module: str, extra: str, needed_for: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{needed_for} needs the {module} package. In meshtune's folder: pip install '.[{extra}]'")
    return importlib.import_module(module)
