"""Ending a computation that someone else wrote, such as a chat template, when it takes too long."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class OutOfTime(BaseException):
    """No `Exception`, so that the code that is interrupted cannot catch it by accident."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Counts processor time, so that a busy or suspended machine does not trip it. It needs the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    deadline = time.thread_time() + seconds

    def interrupt(*_: object) -> None:
        if time.thread_time() >= deadline:  # The timer also counts other threads, such as torch's many.
            raise OutOfTime

    handler = signal.signal(signal.SIGPROF, interrupt)
    timer = signal.setitimer(signal.ITIMER_PROF, seconds, seconds / 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, *timer)
