"""One call on its way through a lane, and how it ended."""

import os
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from time import thread_time
from types import CoroutineType, TracebackType
from typing import Any, Protocol

from flownb.engine.context import Attempt, Host, current
from flownb.engine.events import Started

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class JobHost(Host, Protocol):
    def started(self, job: "Job", event: Started) -> None: ...
    def finished(self, job: "Job") -> None:
        """Called exactly once for every job that was handed to a lane, from any thread."""


class Job(Attempt):
    host: JobHost
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    value: Any = None
    error: BaseException | None = None
    trace = ""  # the error's traceback, when it was raised in another process
    cpu = 0.0
    queued_for = ""
    began = False
    kill: Callable[[], None] | None = None  # set by the lanes that can end a running call
    cargo: Callable[[], Mapping[str, object]] = dict  # what it carries, by name, for messages
    modules: Iterable[str] = ()  # the local modules whose code it relies on

    def cancel(self) -> None:
        if self.flush:
            self.flush()
        self.over = True
        if self.kill:
            self.kill()

    def begin(self, where: str) -> None:
        self.began = True
        event = Started(self.host.now(), self.task, self.number, where, self.queued_for)
        self.host.started(self, event)

    def call(self) -> None:
        """Run here and now. The caller provides a context of the job's own."""
        if self.over:
            return
        current.set(self)
        self.begin(threading.current_thread().name)
        before = thread_time()
        try:
            self.value = self.fn(*self.args)
            if type(self.value) is CoroutineType:
                from flownb.lanes.loop import run_coroutine

                self.value = run_coroutine(self.value)
        except BaseException as error:
            self.error = error
        self.cpu += thread_time() - before
        if self.flush:
            self.flush()


def summary(error: BaseException) -> str:
    """The error as the last line of a traceback."""
    name = type(error).__name__
    return f"{name}: {error}" if str(error) else name


def user_traceback(error: BaseException) -> str:
    """Drop flownb's frames from the error, and format what is left."""
    frames = []
    entry = error.__traceback__
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            frames.append(entry)
        elif entry.tb_next and not any(map(_is_users, frames)):
            frames.clear()  # library frames between ours, such as asyncio's
        entry = entry.tb_next
    kept = None
    for entry in reversed(frames):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return "".join(traceback.format_exception(error.with_traceback(kept)))


def _is_users(entry: TracebackType) -> bool:
    return not entry.tb_frame.f_code.co_filename.startswith(os.path.dirname(os.__file__))
