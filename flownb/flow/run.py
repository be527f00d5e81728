"""A run as its user holds it, and the three ways to carry one out."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from flownb.engine import events as ev
from flownb.engine.context import current
from flownb.engine.errors import FlowError, TaskError, suggest
from flownb.engine.reasons import Code, code_of
from flownb.flow.displayable import Displayable
from flownb.flow.driver import Driver
from flownb.flow.options import task_name
from flownb.flow.progress import Progress, Row
from flownb.flow.work import Work
from flownb.lanes.job import Stopped, awaited
from flownb.tracing.output import shell

if TYPE_CHECKING:
    import pandas as pd

MAX_FAILURES_LISTED = 10
_REQUESTS = (
    Code.TASK_ASKS,
    Code.ASK_TO_DEFINE,
    Code.ASK_TO_EXECUTE,
    Code.ASK_TO_RESTART,
    Code.ASK_FOR_FOREGROUND,
)


class RunRecord(Displayable):
    """What can be read of any run, live or from the history."""

    def __init__(self, events: list[ev.Event]) -> None:
        self.events = events
        self._progress = Progress()
        self._reading = threading.Lock()

    @property
    def progress(self) -> Progress:
        with self._reading:
            return self._progress.catch_up(self.events)

    @property
    def state(self) -> str:
        """At first "running", then "done", "failed" or "stopped"."""
        last = self.events[-1]
        return last.state if isinstance(last, ev.Closed) else "running"

    @property
    def timings(self) -> "pd.DataFrame":
        """One row for each task, with times in seconds from the run's start."""
        return self.progress.table()

    def output(self, task: object) -> str:
        """Return the plain text of all that a task printed and displayed."""
        return self._row(task).text()

    def _row(self, task: object) -> Row:
        name, rows = task_name(task), self.progress.rows
        if name not in rows:
            raise UnknownTask(f'this run has no task "{name}".{suggest(name, rows)}')
        return rows[name]

    def summary(self) -> str:
        """Return the tasks counted by state, such as "2 done, 1 reused"."""
        states = [row.state for row in self.progress.tasks()]
        return ", ".join(f"{states.count(s)} {s}" for s in dict.fromkeys(states)) or "no tasks"

    def __repr__(self) -> str:
        return f"<Run of {self.progress.opened.flow!r}, {self.state}: {self.summary()}>"


class Run(RunRecord):
    is_blocking = False  # the cell that started it waits for it

    def __init__(self, work: Work, *, echo: bool = False) -> None:
        driver = getattr(work, "driver", None)
        self.driver = driver if isinstance(driver, Driver) else Driver(work, echo=echo)
        self.driver.take_over(echo=echo)  # one that is kept open serves many a `Run`
        super().__init__(self.driver.log)

    @property
    def state(self) -> str:
        return self.driver.state

    def __getitem__(self, task: object) -> Any:
        name = self.driver.work.name_of(task)
        known = self.driver.scheduler.tasks.get(name)
        if known is None or known.state not in ev.SUCCEEDED:
            row = self._row(name)
            because = f" ({row.error})" if row.error else ""
            raise UnknownTask(f'task "{name}" has no result: its state is {row.state}{because}.')
        return self.driver.work.value(name)

    def items(self, task: object) -> "pd.DataFrame":
        """Return one row for each item of a task that has `each`."""
        name = self._row(task).node.name
        return self.driver.work.item_table(name, self.progress)

    def wait(self, timeout: float | None = None) -> "Run":
        """Wait for the run to end, however it does. An interrupt stops it immediately."""
        with self.driver.interruptible():
            self.driver.closed.wait(timeout)
        return self

    def request_stop(self) -> None:
        """Start nothing new, and let running tasks finish or leave at a safe point."""
        self.driver.stop(now=False)

    def stop(self) -> None:
        """Stop immediately: coroutines are cancelled, processes killed and threads abandoned."""
        self.driver.stop(now=True)

    def resume_bookmark(self, name: str, value: object = None) -> None:
        self.driver.bookmarks.resume(name, value)

    def check(self) -> "Run":
        """Raise `RunFailed` or `RunStopped` unless the run is done."""
        if self.state == "stopped":
            # A task that stops by itself, before it starts, says what it asks of the user.
            notes = [note for note in self.progress.notes if code_of(note) in _REQUESTS]
            raise RunStopped("\n".join([*notes, f"the run was stopped: {self.summary()}."]), self)
        if self.state == "failed":
            rows, errors = self.progress.tasks(), self.driver.errors
            failed = [r for r in rows if r.state == "failed" and not r.node.optional]
            lines = [
                row.error
                if isinstance(errors.get(row.node.name), TaskError)
                else f'task "{row.node.name}" failed: {row.error}'
                for row in failed[:MAX_FAILURES_LISTED]
            ]
            if "" in errors and all(errors.get(row.node.name) is not errors[""] for row in failed):
                lines.insert(0, str(errors[""]))
            cause = errors.get("") or errors.get(failed[0].node.name if failed else "")
            error = RunFailed("\n".join([*lines, f"({self.summary()})"]), self)
            if failed and failed[0].traceback and cause and not cause.__traceback__:
                error.add_note(failed[0].traceback)  # it was raised in another process
            raise error from (None if isinstance(cause, FlowError) else cause)
        return self


class UnknownTask(FlowError, KeyError):
    __str__ = FlowError.__str__


class RunEnded(Exception):
    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message)
        self.run = run

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows: the task's own lines, and none of ours."""
        traces = [row.traceback for row in self.run.progress.tasks() if row.state == "failed"]
        return [*filter(None, traces[:1]), f"{type(self).__name__}: {self}"]


class RunFailed(RunEnded):
    """A task failed. `.run` has the results of the others."""


class RunStopped(RunEnded, Stopped):
    """The run was stopped. `.run` has what was finished."""


def run_here(work: Work) -> Run:
    loop = sys.modules.get("flownb.lanes.loop")
    if hasattr(loop, "on_shared_loop") and loop.on_shared_loop():  # type: ignore[union-attr]
        return cast(Run, awaited(run_on_loop(work)))  # blocking would starve its async tasks
    run = Run(work, echo=True)
    if hasattr(shell(), "kernel") and current.get() is None:
        # Nobody has this run yet, so only a dashboard's field can answer its bookmark.
        run.is_blocking = True
        show = partial(Displayable.viewer, run)
        run.driver.bookmarks.on_first = partial(run.driver.wake_owner, show)
    with run.driver.interruptible():
        run.driver.open()
        run.driver.serve()
    return run.check()


def run_in_background(work: Work) -> Run:
    # In a kernel, echoed output would land in whichever cell happened to be running.
    run = Run(work, echo=not hasattr(shell(), "kernel"))
    with run.driver.interruptible():
        run.driver.open()
        run.driver.serve_in_background()
    return run


async def run_on_loop(work: Work) -> Run:
    import asyncio

    from flownb.lanes.coroutines import AsyncLane

    loop = asyncio.get_running_loop()
    closed = asyncio.Event()

    def wake_owner(call: Callable[[], None] | None) -> None:
        loop.call_soon_threadsafe(call or closed.set)

    run = Run(work, echo=True)
    run.driver.lanes["async"] = AsyncLane(loop).submit
    run.driver.wake_owner = wake_owner
    try:
        with run.driver.interruptible():
            run.driver.open()
            await closed.wait()
    except asyncio.CancelledError:
        run.stop()
        await closed.wait()
        raise
    return run.check()
