"""The thread lane: one pool for the whole process. The scheduler, not the pool, caps its use.

At most one thread is being woken at any moment, and it wakes the next if work is left. Tasks that
wait therefore fan out at once, while a thread that finishes short tasks simply takes the next one
and saves the cost of a hand-over.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from itertools import count
from typing import Any

from flownb.lanes.job import PACKAGE, Job

IDLE_TIMEOUT = 20  # seconds


class ThreadPool:
    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._idle: list[threading.Lock] = []
        self._waking = False
        self._numbers = count(1)

    def submit(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        if not self._waking:
            self._wake()

    def _wake(self) -> None:
        self._waking = True
        try:
            self._idle.pop().release()
        except IndexError:
            name = f"thread {next(self._numbers)}"
            try:
                # In an empty context, or it would belong to the task that happened to ask.
                Context().run(
                    lambda: threading.Thread(None, self._serve, name, daemon=True).start()
                )
            except RuntimeError:  # the system has no more: the threads that exist share the work
                self._waking = False

    def _serve(self) -> None:
        calls, wakeup = self._calls, threading.Lock()
        wakeup.acquire()
        while True:
            self._waking = False
            while calls:
                try:
                    call = calls.popleft()
                except IndexError:
                    break
                if calls and not self._waking:
                    self._wake()
                call()
                del call
            self._idle.append(wakeup)
            if not wakeup.acquire(timeout=IDLE_TIMEOUT):
                try:
                    return self._idle.remove(wakeup)
                except ValueError:  # woken just as it gave up
                    wakeup.acquire()


pool = ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: ThreadPool.__init__(pool))


def submit(job: Job, context: Context) -> None:
    def run() -> None:
        context.run(job.call)
        job.host.finished(job)

    pool.submit(run)


def killable(job: Job, fn: Callable[..., Any], *args: Any) -> Any:
    """Call a function that has no effects, so that cancelling its job may interrupt it."""
    import ctypes

    raise_in = partial(
        ctypes.pythonapi.PyThreadState_SetAsyncExc, ctypes.c_ulong(threading.get_ident())
    )
    lock = threading.Lock()

    def kill() -> None:
        with lock:
            if job.kill is kill:
                raise_in(ctypes.py_object(KeyboardInterrupt))

    try:
        job.kill = kill
        return fn(*args)
    finally:
        with lock:
            job.kill = None


def current_line(job: Job) -> str:
    """Return the line of the user's code that a job's thread is at, or an empty string."""
    library = (os.path.dirname(os.__file__), sys.prefix, PACKAGE)
    for frame in sys._current_frames().values():
        place = None
        while frame.f_back and frame.f_code is not Job.call.__code__:
            if place is None and not frame.f_code.co_filename.startswith(library):
                place = frame
            frame = frame.f_back
        if place and frame.f_code is Job.call.__code__ and frame.f_locals["self"] is job:
            from linecache import getline

            text = getline(place.f_code.co_filename, place.f_lineno).strip()
            return f"line {place.f_lineno}: {text}"
    return ""
