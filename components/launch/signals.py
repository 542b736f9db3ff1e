"""Turning a request to stop into a flag that the loop looks at between steps."""

import signal
import threading
from types import FrameType
from typing import Self

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopRequest:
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
