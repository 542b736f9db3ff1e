"""This process as one rank: who it is, what it prints, and how it ends. Nothing here imports torch."""

import logging
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import NoReturn, Self

from meshtune.components.config.distributed import launched_ranks
from meshtune.components.errors import RunError, Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_SECONDS_FOR_RANK_ZERO_TO_REPORT = 10


def under_launcher() -> bool:
    return launched_ranks() is not None


def rank() -> int:
    return int(os.environ["RANK"]) if under_launcher() else 0


def world_size() -> int:
    return launched_ranks() or 1


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class StopRequest:
    """Turns a signal to stop into a flag that the loop looks at between steps."""

    def __init__(self) -> None:
        self.signal_number = 0
        """0 until one arrives."""

    def __enter__(self) -> Self:
        can_handle = threading.current_thread() is threading.main_thread()
        self._earlier = {number: signal.signal(number, self._note) for number in STOP_SIGNALS if can_handle}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        # A scheduler's signal may well arrive twice, directly and through the launcher. A second Ctrl-C is meant.
        if number == signal.SIGINT == self.signal_number:
            raise KeyboardInterrupt
        self.signal_number = number


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because the progress bar replaces it to keep messages above itself.
        if rank() == 0:
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def log_to_console() -> None:
    """Print the package's messages on rank 0, unless the program has given them a handler of its own."""
    logger = logging.getLogger("meshtune")
    if not logger.handlers:
        logger.addHandler(_Console())
        logger.setLevel(logger.level or logging.INFO)


@contextmanager
def silenced() -> Iterator[None]:
    """Holds back the package's messages. Its errors are exceptions, and pass."""
    logger = logging.getLogger("meshtune")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def quiet_torchao() -> Iterator[None]:
    """Where torchao is installed, transformers imports it, and it complains of kernels that meshtune does not use."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    with ExitStack() as undo:
        for logger in map(logging.getLogger, ("torchao", "torch.utils._pytree")):
            logger.addFilter(is_error)
            undo.callback(logger.removeFilter, is_error)
        yield


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turn a failure into a message and an exit code. The launcher sees that exit and ends the other ranks."""
    log_to_console()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_end_with_launcher, args=[os.getppid()], daemon=True).start()
    try:
        with quiet_torchao():
            yield
    except Stopped as stop:
        _exit(stop.exit_code)
    except RunError as error:
        if local_rank() > 0:
            # Usually every rank has this same error, and rank 0's exit ends this one before it repeats it.
            time.sleep(_SECONDS_FOR_RANK_ZERO_TO_REPORT)
        print(f"error: {error}", file=sys.stderr)
        _exit(error.exit_code)
    except KeyboardInterrupt:
        _exit(130)
    except Exception as error:
        if world_size() == 1:
            raise
        if re.search(r"Connection (closed|reset) by peer|Broken pipe", str(error)):
            print(f"error: Rank {rank()} ends, because another rank has ended.", file=sys.stderr)
        else:
            traceback.print_exc()
        _exit(1)
    if world_size() > 1:
        _exit(0)


def _end_with_launcher(launcher: int) -> None:
    """torchrun starts each rank in a session of its own, so killing it would leave them training, with the lock."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


def _exit(code: int) -> NoReturn:
    if world_size() == 1:
        sys.exit(code)
    # Tearing down process groups waits for peers that may be stuck in a collective, and at times aborts in gloo.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
