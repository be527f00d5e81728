"""`%flow every-cell on`: each cell is a task, which is run or reused when the cell is executed.

Under Run All the kernel has the next requests already. Once a cell has taken a moment, theirs are
declared too and join the run, where they may start early.
"""

import ast
import atexit
import time
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from flownb.cells import declarations, every_cell, markers, process_state
from flownb.cells.attempt import UndefinedInput
from flownb.cells.cell import Cell, CellEvent
from flownb.cells.replays import Replays
from flownb.cells.source import Source
from flownb.cells.staleness import changed_files
from flownb.engine import events as ev
from flownb.engine.collector import sparing_imports
from flownb.engine.context import unobserved
from flownb.engine.errors import FlowError
from flownb.engine.reasons import Code, code_of
from flownb.engine.scheduler import OPEN
from flownb.flow import interrupts
from flownb.flow.run import Run, RunRecord
from flownb.ipython import edits, front_end
from flownb.ipython.cell_output import CellOutput, emit, mark_reused
from flownb.ipython.figures import FigureDrawer
from flownb.ipython.request_work import RequestWork
from flownb.ipython.session import Session
from flownb.lanes.job import cell_titles, user_traceback
from flownb.views import kernel

LOOK_AHEAD_SECONDS, MAX_AHEAD = 0.1, 8
IDLE_SECONDS = 1.0  # after which the run is closed, and the deferred cells get their values


class EveryCell:
    def __init__(self, session: Session) -> None:
        self._session, self._notebook, self._shell = session, session.notebook, session.shell
        self._replays = Replays(session.notebook)
        self._figures = FigureDrawer(session.notebook, session.shell)
        self._work: RequestWork | None = None
        self._ahead: dict[str, Cell] = {}  # by request: the cells that have arrived before theirs
        self._foreseen: set[str] = set()
        self._requests = 0
        self._last = -1, 0.0  # the position of the last cell that was executed, and when it ended

    def expected(self) -> Cell | None:
        """Return the cell of this request, if it has arrived ahead of it."""
        self._requests += 1
        if not self._ahead:
            return None
        if next(iter(self._ahead)) == (request := kernel.request()["header"]["msg_id"]):
            return self._ahead.pop(request)
        self._end_run()
        return None

    def execute(self, cell: Cell, nodes: list[ast.stmt], file: str, result: Any) -> bool | None:
        """Return whether the cell failed, or None if it is for the kernel to execute."""
        work, failed = self._work, None
        is_declared = work and cell in work.goal.ahead
        if work and not is_declared and not self._follows_on(cell, work):
            self._end_run()
        if not is_declared and self._session.is_under_every_cell(cell):
            self._look_above(cell)
        compared = len(self._notebook.index.compared)
        if is_declared or self._declare(cell, nodes, file, result.execution_count):
            if len(self._notebook.index.compared) > compared:  # the cells above need another look
                self._end_run()
            failed = self._replay(cell) if not self._work else None
            failed = self._run(cell, result) if failed is None else failed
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
            changed = [c for c in changed_files(notebook) if c.position < cell.position]
        if typed or changed:
            self.catch_up()
        with notebook.lock:
            for entry in typed:
                edits.take(self._shell, notebook, entry)
            for other in changed:
                notebook.apply(other, CellEvent.EXECUTED)

    def _follows_on(self, cell: Cell, work: RequestWork) -> bool:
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

    def _take_deferred(self) -> list[Cell]:
        cells = [cell for cell in self._replays.deferred if cell in self._notebook and cell.name]
        self._replays.deferred.clear()
        return cells

    def catch_up(self) -> None:
        """Leave the kernel as if it had executed all the cells itself."""
        if cells := self._take_deferred():
            work = self._open_run(cells[-1])
            work.serve(cells[-1], cells[:-1])
            self._install(work)
        self._end_run()

    def _on_idle(self, requests: int) -> None:
        if requests == self._requests and not self._session.cell:
            with suppress(KeyboardInterrupt), interrupts.held():
                self.catch_up()

    def close(self) -> None:
        self._requests += 1
        self.catch_up()
        self._figures.close()

    # The run.

    def _open_run(self, cell: Cell) -> RequestWork:
        if self._work is None:
            self._session.wait_for_background()
            self._work = work = RequestWork(self._notebook, cell)
            self._output = CellOutput(self._shell, work.driver.log)
            work.driver.on_output = self._output.follow
            self._session.last = RunRecord(work.driver.log)
            atexit.register(self._end_run)
        return self._work

    def _end_run(self) -> None:
        work, self._work, notebook = self._work, None, self._notebook
        if work is None:
            return
        atexit.unregister(self._end_run)
        with unobserved():
            work.end()
            self._figures.collect(wait=True)
            with notebook.lock:
                # A cell whose request was cancelled has not been executed.
                for cell in self._ahead.values():
                    if cell in notebook and cell.executions <= 1:
                        declarations.remove(notebook, cell)
                self._ahead = {}
                self._replays.record()

    def _run(self, cell: Cell, result: Any) -> bool | None:
        queued, notebook = kernel.queued() if kernel.running() else [], self._notebook
        behind = [message["content"]["code"] for message in queued]
        texts = {*behind, *(entry.text for entry in notebook.page.outline.entries)}
        markers.foresee(texts - self._foreseen, notebook.index)
        self._foreseen = texts
        work = self._open_run(cell)
        name, deferred = work.nodes.name(cell), self._take_deferred()
        look_ahead = partial(self._look_ahead, work, cell, queued, result.execution_count or 0)
        timer = work.later(LOOK_AHEAD_SECONDS, look_ahead) if queued else None
        began = work.driver.now()
        self._output.show(name)
        try:
            sparing = sparing_imports if cell.source.loads_libraries else nullcontext
            with self._figures.around(cell, name, behind), sparing():
                work.serve(cell, [c for c in deferred if c is not cell])
        finally:
            if timer:
                timer.cancel()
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
        self._end_run()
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
            if known := self._ahead.get(message["msg_id"]):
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
            self._ahead[message["msg_id"]] = other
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
