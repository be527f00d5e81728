"""Keeps Ctrl-C from raising `KeyboardInterrupt` in the midst of flownb's bookkeeping.

While the main thread waits for runs, an interrupt stops them all, and is raised only in a sync
task. During other bookkeeping it is held until that is done. A program's own handler is left alone.
"""

import _signal  # type: ignore[import-not-found]  # `signal` tries each handler as an enum, slowly
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeVar

from flownb.lanes.job import Job

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(slots=True, eq=False)
class _Guard:
    stop: Callable[[], None] | None = None  # of a run. Without one, it holds the interrupt.
    frame: FrameType | None = None  # the frames from here outwards belong to whoever waits
    heard: bool = False
    lifted: bool = False


_guards: list[_Guard] = []  # the main thread's, outermost first
_shielded: set[CodeType] = set()


def shielded(function: F) -> F:
    """Mark a function that is never cut short, even when a sync task calls it."""
    _shielded.add(function.__code__)
    return function


@contextmanager
def caught(stop: Callable[[], None], too_late: Callable[[], bool]) -> Iterator[None]:
    """Call `stop` on an interrupt. If that came `too_late` to stop anything, raise it after all."""
    if not _in_main_thread() or (_guards and _guards[-1].stop == stop):
        yield
        return
    _raise_if_heard(_hold())
    with _guarded(_Guard(stop, sys._getframe(2))) as guard:
        yield
    if guard.heard and too_late():
        raise KeyboardInterrupt


@contextmanager
def held() -> Iterator[None]:
    """Put an interrupt off until the block ends. A second one does not wait."""
    if not _in_main_thread():
        yield
        return
    with _guarded(_Guard()) as guard:
        yield
    _raise_if_heard(guard)


@contextmanager
def allowed() -> Iterator[None]:
    """Let an interrupt through, for the user's own code or a long wait within `held`."""
    guard = _hold()
    if guard is None:
        yield
        return
    try:
        guard.lifted = True
        _choose_handler()
        _raise_if_heard(guard)
        yield
    finally:
        guard.lifted = False
        _choose_handler()


def _hold() -> _Guard | None:
    top = _guards[-1] if _guards and _in_main_thread() else None
    return top if top and not (top.stop or top.lifted) else None


def _raise_if_heard(guard: _Guard | None) -> None:
    if guard and guard.heard:
        guard.heard = False
        raise KeyboardInterrupt


@contextmanager
def _guarded(guard: _Guard) -> Iterator[_Guard]:
    try:
        _guards.append(guard)
        _choose_handler()
        yield guard
    finally:
        _guards.remove(guard)  # not the last, as runs on the caller's loop may end in any order
        _choose_handler()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _choose_handler() -> None:
    usual = signal.default_int_handler
    if _in_main_thread() and _signal.getsignal(signal.SIGINT) in (usual, _handle):
        _signal.signal(signal.SIGINT, usual if all(g.lifted for g in _guards) else _handle)


def _handle(number: int, frame: FrameType | None) -> None:
    for guard in _guards:
        if guard.stop:
            guard.heard = True
            guard.stop()
    if not _guards or _guards[-1].lifted:
        _choose_handler()
        raise KeyboardInterrupt
    top = _guards[-1]
    if not top.stop:
        top.heard = not top.heard
        if not top.heard:
            raise KeyboardInterrupt
        return
    while frame and frame is not top.frame and frame.f_code not in _shielded:
        if frame.f_code is Job.call.__code__:
            raise KeyboardInterrupt
        frame = frame.f_back


def wait_until(condition: Callable[[], bool]) -> None:
    """Wait, and let an interrupt through. In `Event.wait` one can leave the event's lock held."""
    with allowed():
        while not condition():
            time.sleep(0.002)
