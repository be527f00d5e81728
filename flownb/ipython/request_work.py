"""The one run of the cells that are executed in a row under every-cell. It stays open between."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flownb.cells.attempt import CellAttempt
from flownb.cells.cell import Cell, Result
from flownb.cells.notebook import Notebook
from flownb.cells.run_state import Goal
from flownb.cells.work import CellWork
from flownb.engine import events as ev
from flownb.engine.access import Resource
from flownb.engine.collector import is_importing
from flownb.engine.context import CancelScope
from flownb.engine.scheduler import OPEN
from flownb.flow import interrupts
from flownb.flow.driver import Driver
from flownb.flow.options import RunOptions
from flownb.lanes.job import Job
from flownb.lanes.threads import pool


class RequestWork(CellWork):
    driver: Driver

    def __init__(self, notebook: Notebook, cell: Cell) -> None:
        options = RunOptions(notebook.params, resume=cell.section.resume)
        super().__init__(notebook, cell.section.flow, options, Goal([], partial=True))
        self.shown = True
        self.errors: dict[Cell, BaseException] = {}
        self.leftovers: dict[Cell, Result] = {}  # of the cells that failed on the kernel's thread
        Driver(self, echo=False).keep_open(CancelScope())

    def serve(self, cell: Cell, others: list[Cell]) -> None:
        """Be the run's owner until a cell has ended, or the whole run if no cell is ahead."""
        driver, goal, notebook = self.driver, self.goal, self.notebook

        def interrupt() -> None:
            if cell not in self.run.running or not self.admission.is_on_owner(cell):
                driver.interrupt()

        def is_over() -> bool:
            if driver.closed.is_set():
                return True
            with notebook.lock:
                has_ended = self.state(cell) not in ("", *OPEN) and cell in self.sequencer.ended
                return has_ended and bool(goal.ahead) and not self.sequencer.open_above(cell)

        driver.take_over(echo=False)
        goal.left_out = next(iter(notebook.cells[cell.position + 1 :]), None)
        with interrupts.caught(interrupt, lambda: False):
            goal.requested = cell
            goal.ahead.discard(cell)
            if not self.state(cell):
                goal.roots = [*others, cell]
                driver.open()
            else:
                driver.call(self._advance)
            driver.serve_until(is_over)

    def _advance(self) -> None:
        with self.notebook.lock:
            self.admission.advance()

    @contextmanager
    def if_slow(self, seconds: float, call: Callable[[], None]) -> Iterator[None]:
        """Have a call made between two steps of the run, should the block take a while.

        Imports do not count: the cells below wait for them, and a worker that starts slows them.
        """
        is_over = threading.Event()

        def wait() -> None:
            was_importing = False
            while not is_over.wait(seconds):
                if not (was_importing or is_importing()):
                    return self.driver.call(call)
                was_importing = is_importing()
            return None

        pool.submit(wait)
        try:
            yield
        finally:
            is_over.set()

    def failed(
        self, attempt: CellAttempt, job: Job, written: dict[Resource, Any], moved: list[Resource]
    ) -> None:
        if job.error and not (attempt.trace.refusal or attempt.is_tentative):
            self.errors[attempt.cell] = job.error
            if attempt.cell.is_implicit:
                self.leftovers[attempt.cell] = attempt.leftovers(written, moved)

    def ended(self, event: ev.Ended) -> None:
        super().ended(event)
        self.driver.wake_owner(None)

    def end(self) -> None:
        """Stop what has started early, and close the run."""
        driver, is_done = self.driver, self.driver.state == "done"
        if driver.state == "running":
            driver.stop(now=True)
            driver.serve_until(driver.closed.is_set)
        has_failed = any(task.state == "failed" for task in driver.scheduler.tasks.values())
        driver.close("failed" if has_failed else "done" if is_done else "stopped")
