"""A job: one call on its way through a lane, and how it ended."""

import os
import re
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterable, Mapping
from time import thread_time
from types import CoroutineType, TracebackType
from typing import Any, Protocol

from flownb.engine.context import Attempt, Host, current, unobserved
from flownb.engine.errors import FlowError
from flownb.engine.events import Started
from flownb.values.secrets import mask, mask_code

MAX_REASON_LENGTH, MAX_TRACEBACK_LENGTH = 10_000, 200_000  # characters
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# What may stand between our frames and the first of the user's.
_STDLIB_RUNNERS = tuple(
    os.path.join(os.path.dirname(os.__file__), name, "") for name in ("asyncio", "concurrent")
)
cell_titles: dict[str, str] = {}
"""What to call a plain cell in a traceback, by the temporary name that the kernel gave it."""


class Stopped(Exception):
    """Something that a task waited for was stopped, so the task is stopped too, and not failed."""


class WorkerDied(FlowError):
    """The process that ran a job has gone, with no word of how the job ended."""


class JobHost(Host, Protocol):
    state: str  # "running" until the run has closed

    def started(self, job: "Job", event: Started) -> None: ...
    def finished(self, job: "Job") -> None:
        """Receive a job that has ended. Its lane calls this exactly once, from any thread."""


class Job(Attempt):
    host: JobHost
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    value: Any = None
    error: BaseException | None = None
    trace = ""  # the error's traceback, when it was raised in another process
    retry_after: float | None = None  # the seconds that a server asked for, when it refused
    cpu = 0.0
    queued_for = ""
    began = False
    on_owner = False  # it runs on the owner's thread, though others may start meanwhile
    kill: Callable[[], None] | None = None  # set by the lanes that can end a running call
    holding: frozenset[Any] = frozenset()  # its open `uses` blocks
    payload: Callable[[], Mapping[str, object]] = dict  # the values that it sends, for messages
    modules: Iterable[str] = ()  # the local modules whose code it relies on

    def cancel(self) -> None:
        if self.flush:
            self.flush()
        self.over = True
        if kill := self.kill:  # read once, as the lane may be withdrawing it
            kill()

    def begin(self, where: str, ago: float = 0.0) -> None:
        self.began = True
        event = Started(self.host.now() - ago, self.task, self.number, where, self.queued_for)
        self.host.started(self, event)

    def call(self) -> None:
        """Run the job on this thread. The caller provides a context of the job's own."""
        if self.over:
            return
        current.set(self)
        self.begin(threading.current_thread().name)
        before = thread_time()
        try:
            self.value = self.fn(*self.args)
            if type(self.value) is CoroutineType:
                self.value = awaited(self.value)
        except BaseException as error:
            self.error = error
        self.cpu += thread_time() - before
        if self.flush:
            self.flush()

    def explain(self, error: BaseException) -> tuple[str, str]:
        """Return the reason and the traceback to log for an error of this job, or about it."""
        ours = isinstance(error, FlowError)
        trace = "" if ours and error is not self.error else self.trace or user_traceback(error)
        reason = str(error) if ours else summary(error)
        if ours and 'File "' not in trace:
            trace = ""
        if "attached to a different loop" in reason or "Timeout context manager" in reason:
            reason += (
                ". It uses an object that belongs to another event loop: make that object in a "
                "task, or use `await flow.run_async()`, which runs on the caller's loop."
            )
        trace = re.sub(r'(?<=File ")[^"]*', lambda file: _title(file[0]), trace)
        trace = re.sub(r"(?m)^    .*", lambda line: mask_code(line[0]), mask(trace))
        reason = _truncate(mask(reason), MAX_REASON_LENGTH)
        return reason, _truncate(trace, MAX_TRACEBACK_LENGTH)


def _title(file: str) -> str:
    return f"<{cell_titles[file]}>" if file in cell_titles else file


def _truncate(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-limit // 2 :]}"


def awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Return the coroutine's result. Only a flow that has one pays for importing asyncio."""
    with unobserved():
        from flownb.lanes.loop import run_coroutine
    return run_coroutine(coroutine)


def summary(error: BaseException) -> str:
    """Return the error as the last line of a traceback."""
    name = type(error).__name__
    try:
        return f"{name}: {error}" if str(error) else name
    except Exception:  # its own `__str__` is broken
        return name


def user_traceback(error: BaseException) -> str:
    """Drop flownb's frames from the error and its causes, and format what is left."""
    errors, seen = [error], {id(error)}
    for each in errors:  # grows
        _drop_our_frames(each)
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (each.__cause__, each.__context__, *members):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                errors.append(other)
    return "".join(traceback.format_exception(error))


def _drop_our_frames(error: BaseException) -> None:
    frames: list[TracebackType] = []
    entry = error.__traceback__
    while entry:
        file = entry.tb_frame.f_code.co_filename
        if not file.startswith(PACKAGE) and (frames or not file.startswith(_STDLIB_RUNNERS)):
            frames.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(frames):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.with_traceback(kept)
