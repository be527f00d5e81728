"""Under every-cell, runs the cell that the kernel is asked to execute, and shows it as usual.

Under Run All the kernel has the next requests already. Once a cell has taken a moment, theirs are
declared too and join the run, where they may start early.
"""

import ast
import atexit
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from flownb.cells import declarations, markers, process_state
from flownb.cells.attempt import UndefinedInput
from flownb.cells.cell import Cell, CellEvent
from flownb.cells.replays import Replays
from flownb.engine import events as ev
from flownb.engine.context import unobserved
from flownb.engine.errors import FlowError
from flownb.engine.reasons import Code, code_of
from flownb.engine.scheduler import OPEN
from flownb.flow.progress import Progress
from flownb.flow.run import Run, RunRecord
from flownb.ipython import front_end
from flownb.ipython.cell_output import CellOutput, mark_reused
from flownb.ipython.figures import FigureDrawer
from flownb.ipython.request_work import RequestWork
from flownb.ipython.session import Session
from flownb.lanes.job import user_traceback
from flownb.tracing import patches
from flownb.views import kernel

LOOK_AHEAD_SECONDS, MAX_AHEAD = 0.1, 8

Declare = Callable[[Cell, list[ast.stmt], str, int], bool]
"""Is given a cell, its code, file and number, and returns whether it has made it a task."""


class RequestRunner:
    def __init__(self, session: Session, replays: Replays, declare: Declare) -> None:
        self._session, self._notebook, self._shell = session, session.notebook, session.shell
        self._replays, self._declare = replays, declare
        self._figures = FigureDrawer(session.notebook, session.shell)
        self.work: RequestWork | None = None
        self.ahead: dict[str, Cell] = {}  # by request: the cells that have arrived before theirs
        self._foreseen: set[str] = set()

    def catch_up(self) -> None:
        """Give the deferred cells their values, and close the run."""
        if cells := self._replays.take():
            work = self._open(cells[-1])
            work.serve(cells[-1], cells[:-1])
            self._install(work)
        self.end()

    def close(self) -> None:
        self._figures.close()

    def _open(self, cell: Cell) -> RequestWork:
        if self.work is None:
            self._session.wait_for_background()
            self.work = work = RequestWork(self._notebook, cell)
            self._output = CellOutput(self._shell, work.driver.log, Progress())
            work.driver.on_output = self._output.follow
            self._session.last = RunRecord(work.driver.log)
            atexit.register(self.end)
            patches.RARER_SWEEPS.acquire()  # or the one that is put off would come between cells
        return self.work

    def end(self) -> None:
        work, self.work, notebook = self.work, None, self._notebook
        if work is None:
            return
        atexit.unregister(self.end)
        patches.RARER_SWEEPS.release()
        with unobserved():
            work.end()
            self._figures.collect(wait=True)
            with notebook.lock:
                # A cell whose request was cancelled has not been executed.
                for cell in self.ahead.values():
                    if cell in notebook and cell.executions <= 1:
                        declarations.remove(notebook, cell)
                self.ahead = {}
                self._replays.record()

    def run(self, cell: Cell, result: Any) -> bool | None:
        queued, notebook = kernel.queued() if kernel.running() else [], self._notebook
        behind = [message["content"]["code"] for message in queued]
        texts = {*behind, *(entry.text for entry in notebook.page.outline.entries)}
        markers.foresee(texts - self._foreseen, notebook.index)
        self._foreseen = texts
        work = self._open(cell)
        name, deferred = work.nodes.name(cell), self._replays.take()
        look_ahead = partial(self._look_ahead, work, cell, queued, result.execution_count or 0)
        looking = work.if_slow(LOOK_AHEAD_SECONDS, look_ahead) if queued else nullcontext()
        began = work.driver.now()
        self._output.show(name)
        try:
            with looking, self._figures.around(cell, name, behind):
                work.serve(cell, [c for c in deferred if c is not cell])
        finally:
            self._output.show("")
        if work.state(cell) not in ev.SUCCEEDED:
            return self._fail(work, cell, result)
        self._figures.collect(wait=not any(map(str.strip, behind)))
        self._install(work)
        self._report(work, cell, began, deferred)
        made = cell.result
        if made and work.state(cell) == "reused":
            mark_reused(self._shell, cell, made.seconds)
        elif made and code_of(made.trace.snapshot) is Code.LINGERS:
            self._session.say(f"This cell {made.trace.snapshot}.")
        if made and made.last is not None and cell.source.shows_value:
            self._shell.displayhook.update_user_ns(made.last)
            result.result = made.last
        return False

    def _install(self, work: RequestWork) -> None:
        if work.driver.closed.is_set():
            with self._notebook.lock:
                process_state.install_in_kernel(work.goal.end, self._notebook)

    def _report(self, work: RequestWork, cell: Cell, began: float, deferred: list[Cell]) -> None:
        """Say which cells above had to run again, as their output is not replaced."""
        rows = self._output.progress.rows.items()
        ran = (
            work.nodes.cells.get(n) for n, row in rows if row.spans and row.spans[-1].start >= began
        )
        above = (c for c in ran if c and c.position < cell.position and c not in deferred)
        if names := [c.title or c.label for c in above if not (c.result and c.result.remade)]:
            self._session.say(
                f"{', '.join(names)} ran again first, as something above had changed. "
                "The output up there is still the old one."
            )

    def _fail(self, work: RequestWork, cell: Cell, result: Any) -> bool | None:
        notebook, name = self._notebook, work.nodes.name(cell)
        error = work.errors.get(cell) or work.driver.errors.get(name)
        self.end()
        if cell.is_implicit and isinstance(error, UndefinedInput):
            return None  # the kernel has the name from a cell below, or else says so itself
        with notebook.lock:
            if left := work.leftovers.get(cell):
                declarations.declare_plain(notebook, cell, cell.source, cell.title)
                notebook.set_result(cell, left)
                notebook.apply(cell, CellEvent.VERIFIED)
                notebook.index.link_later(left)
                notebook.publish(work.goal.end)
            process_state.install_in_kernel(work.goal.end, notebook)
        if error is None:
            Run(work).check()
        if error is None or (isinstance(error, FlowError) and not work.errors.get(cell)):
            raise error or KeyboardInterrupt
        user_traceback(error)  # which takes our frames out of it
        self._shell.showtraceback((type(error), error, error.__traceback__), tb_offset=0)
        result.error_in_exec = error
        return True

    # Cells that start early.

    def _look_ahead(self, work: RequestWork, cell: Cell, queued: list[Any], number: int) -> None:
        """Declare the cells of the next requests, up to one that is not to be a task."""
        notebook, shell, cells = self._notebook, self._shell, []
        if work.state(cell) not in OPEN or work.driver.stopping:
            return
        last = cell
        for count, message in enumerate(queued[:MAX_AHEAD], number + 1):
            if known := self.ahead.get(message["msg_id"]):
                if (last := known) in work.goal.ahead:
                    continue
                break
            text, is_silent = message["content"]["code"], message["content"].get("silent")
            try:
                python = shell.transform_cell(text)
                file = shell.compile.cache(python, count, raw_code=text)
                nodes = shell.transform_ast(shell.compile.ast_parse(python, filename=file)).body
            except Exception:  # the kernel will say so
                break
            if is_silent or not nodes:
                break
            notebook.page.end()
            other = self._session.arrive(front_end.request_in(message), text)
            self.ahead[message["msg_id"]] = other
            is_next = other.position > last.position and other.section == cell.section
            try:
                if not (is_next and self._declare(other, nodes, file, count)):
                    break
            except (FlowError, SyntaxError):  # it is met again at its own request
                break
            work.goal.ahead.add(last := other)
            cells.append(other)
        if cells:
            work.extend(cells)
