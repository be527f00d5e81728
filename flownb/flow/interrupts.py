"""Turns SIGINT into an immediate stop of every run that the main thread is waiting for."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

_stops: list[Callable[[], None]] = []  # nested runs, outermost first


@contextmanager
def caught(stop: Callable[[], None], task: CodeType, books: CodeType) -> Iterator[None]:
    """Call `stop` on an interrupt. Raise it too, but only under `task` code and not `books`."""
    ours = _stops or signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    entered = sys._getframe(2)  # the frames from here outwards belong to whoever waits

    def interrupt(number: int, frame: FrameType | None) -> None:
        for each in dict.fromkeys(_stops):
            each()
        while frame and frame is not entered and frame.f_code is not books:
            if frame.f_code is task:
                raise KeyboardInterrupt
            frame = frame.f_back

    before = signal.getsignal(signal.SIGINT)
    try:
        _stops.append(stop)
        signal.signal(signal.SIGINT, interrupt)
        yield
    finally:
        _stops.remove(stop)
        # Runs on the caller's loop may end in any order, so only the last restores the default.
        if not _stops:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        elif before is not signal.default_int_handler:
            signal.signal(signal.SIGINT, before)
