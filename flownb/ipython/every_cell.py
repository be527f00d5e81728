"""`%flow every-cell on`: each cell is a task, which is run or reused when the cell is executed.

What runs a cell is imported only when one has to run, since that takes longer than showing the
stored output of a whole notebook.
"""

import ast
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from flownb.cells import every_cell
from flownb.cells.cell import Cell, CellEvent
from flownb.cells.replays import Replays
from flownb.cells.source import Source
from flownb.engine.collector import sparing_imports
from flownb.flow import interrupts
from flownb.ipython import edits
from flownb.ipython.cell_output import emit, mark_reused
from flownb.ipython.session import Session
from flownb.lanes.job import cell_titles
from flownb.views import kernel

if TYPE_CHECKING:
    from flownb.ipython.request_runner import RequestRunner
    from flownb.ipython.request_work import RequestWork

IDLE_SECONDS = 1.0  # after which the run is closed, and the deferred cells get their values


class EveryCell:
    def __init__(self, session: Session) -> None:
        self._session, self._notebook, self._shell = session, session.notebook, session.shell
        self._replays = Replays(session.notebook)
        self._loaded: RequestRunner | None = None
        self._requests = 0
        self._last = -1, 0.0  # the position of the last cell that was executed, and when it ended

    @property
    def _runner(self) -> "RequestRunner":
        if self._loaded is None:
            with sparing_imports():
                from flownb.ipython.request_runner import RequestRunner
            self._loaded = RequestRunner(self._session, self._replays, self._declare)
        return self._loaded

    @property
    def _work(self) -> "RequestWork | None":
        return self._loaded.work if self._loaded else None

    def expected(self) -> Cell | None:
        """Return the cell of this request, if it has arrived ahead of it."""
        self._requests += 1
        if not (self._loaded and self._loaded.ahead):
            return None
        if next(iter(self._runner.ahead)) == (request := kernel.request()["header"]["msg_id"]):
            return self._runner.ahead.pop(request)
        self._runner.end()
        return None

    def execute(self, cell: Cell, nodes: list[ast.stmt], file: str, result: Any) -> bool | None:
        """Return whether the cell failed, or None if it is for the kernel to execute."""
        work, failed = self._work, None
        is_declared = work and cell in work.goal.ahead
        if work and not is_declared and not self._follows_on(cell, work):
            self._runner.end()
        if not is_declared and self._session.is_under_every_cell(cell):
            self._look_above(cell)
        compared = len(self._notebook.index.compared)
        if is_declared or self._declare(cell, nodes, file, result.execution_count):
            if self._work and len(self._notebook.index.compared) > compared:  # look above again
                self._runner.end()
            failed = self._replay(cell) if not self._work else None
            failed = self._runner.run(cell, result) if failed is None else failed
            kernel.when_idle(partial(self._on_idle, self._requests), IDLE_SECONDS, is_brief=False)
        if failed is None:
            self.catch_up()
        self._last = cell.position, time.monotonic()
        return failed

    def _look_above(self, cell: Cell) -> None:
        """Take in what has been typed over the cells above, and their files that have changed."""
        notebook, (position, ended) = self._notebook, self._last
        if cell.position == position + 1 and time.monotonic() - ended < IDLE_SECONDS:
            return  # those cells have only just been executed
        with notebook.lock:
            typed = [e for c, e in edits.edited(notebook).items() if c.position < cell.position]
            changed = [c for c in self._changed_files() if c.position < cell.position]
        if typed or changed:
            self.catch_up()
        with notebook.lock:
            for entry in typed:
                edits.take(self._shell, notebook, entry)
            for other in changed:
                notebook.apply(other, CellEvent.EXECUTED)

    def _changed_files(self) -> Iterable[Cell]:
        if not any(cell.result for cell in self._notebook.cells):
            return ()
        from flownb.cells.staleness import changed_files

        return changed_files(self._notebook)

    def _follows_on(self, cell: Cell, work: "RequestWork") -> bool:
        last = work.goal.requested
        return bool(last and last.position < cell.position and last.section == cell.section)

    def _declare(self, cell: Cell, nodes: list[ast.stmt], file: str, number: int | None) -> bool:
        session, notebook, shell = self._session, self._notebook, self._shell
        if not (session.every_cell and session.is_under_every_cell(cell)):
            return False
        with notebook.lock:
            cell.title = cell_titles[file] = f"cell [{number}]"
            if task := edits.task_magic(nodes):
                cell.every_cell = edits.declare_task(shell, notebook, cell, *task)
                return cell.every_cell
            source = Source(cell.typed, nodes, file, shell.compile.flags)
            with suppress(SyntaxError):  # the kernel will say so
                if shell.ast_node_interactivity == "last_expr" and not every_cell.stays_plain(
                    source
                ):
                    every_cell.declare(notebook, cell, source)
                    return True
        return False

    # Deferred cells.

    def _replay(self, cell: Cell) -> bool | None:
        self._session.find_file()
        with self._notebook.lock:
            entry = self._replays.defer(cell)
        if entry is None:
            return None
        display_ids: set[str] = set()
        for event in entry.output:
            emit(self._shell, event, display_ids)
        mark_reused(self._shell, cell, entry.seconds)
        return False

    def catch_up(self) -> None:
        """Leave the kernel as if it had executed all the cells itself."""
        if self._loaded or self._replays.deferred:
            self._runner.catch_up()

    def _on_idle(self, requests: int) -> None:
        if requests == self._requests and not self._session.cell:
            with suppress(KeyboardInterrupt), interrupts.held():
                self.catch_up()

    def close(self) -> None:
        self._requests += 1
        self.catch_up()
        if self._loaded:
            self._loaded.close()
