"""One kernel's use of flownb: starting runs of its cells, and showing them.

What runs or analyses cells is imported where it is first needed. A notebook whose stored output
is only shown again needs none of it.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from flownb.cells import declarations, parameters
from flownb.cells.cell import Cell, CellEvent, Section, State
from flownb.cells.every_cell import SWITCH
from flownb.cells.index import nearest
from flownb.cells.notebook import Notebook
from flownb.cells.outline import Outline
from flownb.cells.run_state import Goal
from flownb.db.folder import store_folder
from flownb.engine.errors import FlowError
from flownb.flow import interrupts
from flownb.flow.options import RunOptions
from flownb.ipython import edits, front_end
from flownb.ipython.follower import PageFollower
from flownb.views import kernel, page

if TYPE_CHECKING:
    from flownb.cells.flow import CellFlow
    from flownb.cells.work import CellWork
    from flownb.flow.run import Run, RunRecord
    from flownb.flow.stop_file import StopFile
    from flownb.ipython.status_lines import StatusLines


class Session:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.notebook = Notebook(shell.user_ns, shell.user_ns_hidden, store_folder())
        self.cell: Cell | None = None  # that is executing
        self.auto = False
        self.every_cell: dict[Cell | None, bool] = {}  # by the cell that switches it
        self.last: RunRecord | None = None
        self._flows: dict[Section, CellFlow] = {}
        self._follower = PageFollower(shell, self.notebook, self._on_edit)
        self._restore_interrupts = kernel.on_idle_interrupt(lambda: self._on_stop(now=True))

    def close(self) -> None:
        self._restore_interrupts()
        self._follower.close()
        self._lines.close()

    @cached_property
    def _lines(self) -> StatusLines:
        from flownb.ipython.status_lines import StatusLines

        return StatusLines(self.notebook, self._on_run, self._on_stop)

    @property
    def _has_lines(self) -> bool:
        return "_lines" in vars(self)

    def _on_edit(self) -> None:
        if self._has_lines:
            self._lines.mark_stale()

    @property
    def active(self) -> CellWork | None:
        return cast("CellWork | None", self.notebook.active)

    def flow(self) -> CellFlow:
        """Return the flow of the cell that is executing, or else of the last."""
        from flownb.cells.flow import CellFlow

        notebook = self.notebook
        self.find_file()
        cell = notebook.executing or (notebook.cells[-1] if notebook.cells else None)
        section = (cell.opens or cell.section) if cell else notebook.section
        return self._flows.setdefault(section, CellFlow(notebook, section, self.make_work))

    def find_file(self) -> None:
        self._follower.find_file()

    def make_work(self, notebook: Notebook, flow: str, options: RunOptions, goal: Goal) -> CellWork:
        from flownb.cells.work import CellWork

        return CellWork(notebook, flow, options, goal)

    def work_for(self, goal: Goal) -> CellWork:
        """Return the work for cells that the user has not asked for with `%flow run`."""
        self.find_file()
        section = goal.roots[-1].section if goal.roots else self.notebook.section
        options = RunOptions(self.notebook.params, resume=section.resume)
        return self.make_work(self.notebook, section.flow, options, goal)

    def arrive(self, request: front_end.Request, text: str) -> Cell:
        """Return the cell that the kernel is to execute, in its place on the page."""
        with self.notebook.lock:
            self._follower.follow(request, self.live_page(request))
            return declarations.arrive(self.notebook, request.cell_id, text)

    def live_page(self, request: front_end.Request) -> Outline | None:
        return self._follower.outline(request.page)

    def declare(self, line: str, body: str) -> None:
        with self.notebook.lock:
            cell = self.cell or declarations.arrive(self.notebook, None, f"%%task {line}\n{body}")
            is_declared = edits.declare_task(self.shell, self.notebook, cell, line, body)
        if is_declared:
            self.announce(cell)

    def take_edits(self) -> None:
        """Take in what has been typed over the cells' code, and the tasks that have come back."""
        notebook = self.notebook
        with notebook.lock:
            declarations.follow_page(notebook)
            self._lines.note_departures()
            typed = edits.edited(notebook)
            typed.pop(notebook.executing, None)  # type: ignore[arg-type]
            for entry in [*typed.values(), *self._lines.returned(typed)]:
                if task := edits.take(self.shell, notebook, entry):
                    self._lines.renew(task)

    def _on_run(self, cell_id: str) -> None:
        """Handle the Run button of a task's line."""
        from flownb.cells.dependencies import needed
        from flownb.cells.staleness import changed_files

        notebook = self.notebook
        with notebook.lock:
            self._follower.follow_latest()
            self.take_edits()
            if (cell := notebook.by_id.get(cell_id)) is None:
                raise FlowError("execute its cell to bring it back.")
            changed = changed_files(notebook)
            for other in needed([cell], notebook):
                if other.state is State.FAILED or other in changed:
                    notebook.apply(other, CellEvent.EXECUTED)
        self.start([cell])

    def _on_stop(self, *, now: bool) -> None:
        if work := self.active:
            work.driver.stop(now=now or work.driver.stopping)

    def switch_every_cell(self, *, on: bool) -> None:
        self.every_cell[self.notebook.executing] = on
        kernel.queued()  # from now on it knows them
        page.follow_live_page()

    def is_under_every_cell(self, cell: Cell) -> bool:
        above = (c for c in self.every_cell if c and c in self.notebook and SWITCH.search(c.typed))
        return self.every_cell.get(nearest(above, cell), False)

    def announce(self, cell: Cell) -> None:
        """Show a task cell that has just been executed."""
        self._lines.add(cell)
        if self.auto:
            self.start([cell])

    def start(self, cells: Sequence[Cell]) -> None:
        """Run these tasks without holding up the kernel, unless one needs its thread."""
        from flownb.cells.prediction import predict

        if self._join(cells):
            return
        work = self.work_for(Goal(list(cells), partial=True))
        with self.notebook.lock:
            is_bound = any(predict(cell, self.notebook).thread_bound for cell in work.needed())
        self.run(work, background=not is_bound, dashboard=False)

    def _join(self, cells: Sequence[Cell]) -> bool:
        """Add cells to the run that is under way, if there is one."""
        work, joined = self.active, threading.Event()
        if work is None:
            return False

        def extend() -> None:
            if self.active is work:
                work.extend(cells)
                joined.set()

        work.driver.call(extend)
        _wait_until(joined.is_set, work)
        return joined.is_set()

    def run(self, work: CellWork, *, background: bool = False, dashboard: bool = True) -> Run:
        from flownb.cells import process_state
        from flownb.flow.run import Run
        from flownb.views import display

        run, stop_file = Run(work), self.stop_file()
        work.goal.background = background

        def tick() -> None:
            is_over = run.state != "running"
            self.show(work, run)
            if is_over:
                self._lines.mark_stale()
            if stop_file:
                stop_file.relay(run.driver)

        with run.driver.interruptible():
            run.driver.open()
            work.shown = True
            if work.goal.pull_for is None:
                self.last = run
            if background:
                run.driver.serve_in_background()
                display.follow(run, dashboard=dashboard, tick=tick)
            else:
                display.watch(run, dashboard=dashboard, tick=tick)
                with self.notebook.lock:
                    process_state.install_in_kernel(work.goal.end, self.notebook)
        return run

    def stop_file(self) -> StopFile | None:
        """Return the stop file that `flownb stop` writes to."""
        from flownb.flow.stop_file import StopFile

        return StopFile(self.notebook.folder, self.notebook.page.saved.path or "a notebook")

    def show(self, work: CellWork, run: RunRecord) -> None:
        if not work.goal.is_comparison:
            self._lines.show_run(work.nodes, run.progress)

    def after_cell(self) -> None:
        """Update the status lines, also for a run that was started from Python."""
        work, self.notebook.finished = cast("CellWork | None", self.notebook.finished), None
        if work and not work.shown:
            from flownb.flow.run import RunRecord

            self.last = RunRecord(work.driver.log)
            self.show(work, self.last)
        if self._has_lines:
            self._lines.after_cell(flow_ran=work is not None)
        else:
            self.notebook.departed.clear()

    def tell_of_parameters(self, cell: Cell) -> None:
        """Nothing else on the page shows that the cell's own value was passed over."""
        notebook = self.notebook
        given = notebook.params.keys() - notebook.fixed_params.keys() if cell.written else ()
        for name in sorted(n for n in given if parameters.owner(n, notebook) is cell):
            self.say(f"`{name}` still has the value that `-p` gave it. `%flow run` ends that.")

    def wait_for_background(self) -> None:
        if work := self.active:
            self.say("Waiting for the background run to end.")
            _wait_until(lambda: False, work)

    def make_ready(self, cell: Cell) -> None:
        """Run, or wait for, the tasks that may affect a plain cell, before it executes."""
        from flownb.cells import plain

        if self._has_lines and not self.active:  # a command looks at the files once
            with self.notebook.lock:
                plain.notice_changed_files(cell, self.notebook)
        tried: set[tuple[Cell, object]] = set()
        while True:  # each run may show more of what the cell needs
            self._wait_for_tasks_in_flight(cell)
            with self.notebook.lock:
                roots = plain.to_pull(cell, self.notebook)
                wanted = {(root, root.must_run and root.must_run.fields) for root in roots}
            if wanted <= tried:
                return
            tried |= wanted
            self._pull(roots, cell)

    def _pull(self, roots: list[Cell], cell: Cell) -> None:
        from flownb.cells import plain
        from flownb.flow.run import RunRecord

        work, run = self.active, None
        if work is not None and self._join(roots):
            self._wait(work, roots)
        else:
            work = self.work_for(Goal(roots, pull_for=cell, partial=True))
            run = self.run(work, dashboard=not hasattr(self.shell, "kernel"))
            self.report(run)
        with self.notebook.lock:
            lacking = plain.lacking(cell, work)
        if run and (run.driver.stopping or (lacking and run.state != "done")):
            run.check()
        if lacking:
            row = RunRecord(work.driver.log).progress.rows[work.nodes.name(lacking[0])]
            raise FlowError(f'this cell needs task "{row.node.name}" ({row.state}: {row.error})')

    def _wait_for_tasks_in_flight(self, cell: Cell) -> None:
        from flownb.cells import plain

        while work := self.active:
            with self.notebook.lock:
                ahead = plain.in_flight(cell, work)
            if not ahead:
                return
            self._wait(work, ahead)

    def _wait(self, work: CellWork, cells: Sequence[Cell]) -> None:
        names = [f"`{cell.name}`" for cell in cells if cell.name and work.is_open(cell)]
        if names:
            self.say(f"Waiting for {', '.join(names[:5])}{' and others' * (len(names) > 5)}.")
        _wait_until(lambda: not any(map(work.is_open, cells)), work)

    def report(self, run: Run) -> None:
        """Say what a run for a plain cell did that no status line shows."""
        progress = run.progress
        if run.state == "done":
            for note in progress.notes:
                self.say(note)
        for row in progress.tasks():
            if row.node.plain and row.state == "done":
                self.say(f"{row.node.name} was {row.reason}.")

    def say(self, text: str) -> None:
        print(f"flownb: {text}", file=sys.stderr, flush=True)


def _wait_until(condition: Callable[[], bool], work: CellWork) -> None:
    """Wait for a condition or for the run's end. An interrupt leaves the run going."""
    interrupts.wait_until(lambda: work.driver.closed.is_set() or condition())
