"""One kernel's use of flownb: starting runs of its cells, and showing them."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flownb.cells import ambient, declaring, plain
from flownb.cells.book import Book
from flownb.cells.cell import Cell, Section
from flownb.cells.doubts import doubted
from flownb.cells.flow import CellFlow
from flownb.cells.work import CellWork
from flownb.db.folder import store_folder
from flownb.engine.errors import FlowError
from flownb.engine.scheduler import OPEN
from flownb.flow import interrupts
from flownb.flow.options import RunOptions
from flownb.flow.run import Record, Run
from flownb.flow.stop_file import Mailbox
from flownb.views import display
from flownb.views.status import StatusLine

_MOST_PULLS = 20  # for one plain cell; each shows a little more of what it needs


class Session:
    def __init__(self, shell: Any, path: Path | None) -> None:
        self.shell = shell
        self.book = Book(shell.user_ns, shell.user_ns_hidden, path, store_folder())
        self.cell_id: str | None = None  # of the cell that is executing
        self.auto = False
        self.last: Record | None = None
        self._flows: dict[Section, CellFlow] = {}
        self._shown: dict[Cell, object] = {}  # the record whose run each status line shows
        self._doubting = False  # whether a line says "out of date"

    def flow(self, cell: Cell | None = None) -> CellFlow:
        """That of a cell: by default the one that is executing, or else the last."""
        book = self.book
        cell = cell or book.executing or (book.cells[-1] if book.cells else None)
        section = (cell.opens or cell.section) if cell else book.section
        return self._flows.setdefault(section, CellFlow(book, section))

    def announce(self, cell: Cell) -> None:
        """Put a status line under a task cell that has just been executed."""
        if cell.view:
            cell.view.close()
        with self.book.lock:
            lane, inputs, notes = declaring.describe(cell, self.book)
        cell.view = StatusLine(
            cell.name, lane=lane, inputs=inputs, notes=notes, on_run=lambda: self.start([cell])
        )
        self._shown.pop(cell, None)
        cell.view.show()
        if self.auto:
            self.start([cell])

    def start(self, cells: Sequence[Cell]) -> None:
        """Run these tasks without holding up the kernel, unless one needs its thread."""
        if self._join(cells):
            return
        work = self.work_for(cells, None)
        with self.book.lock:
            bound = any(cell.reach and cell.reach.conduct.bound for cell in work.needed())
        self.run(work, background=not bound, dashboard=False)

    def work_for(self, cells: Sequence[Cell], pull_for: Cell | None) -> CellWork:
        book, section = self.book, cells[-1].section
        options = RunOptions(book.params, resume=section.resume)
        work = CellWork(book, section.flow, options, cells, pull_for=pull_for)
        work.partial = True
        return work

    def _join(self, cells: Sequence[Cell]) -> bool:
        """Add cells to the run that is under way, if there is one."""
        work, joined = self.book.active, threading.Event()
        if work is None:
            return False

        def extend() -> None:
            work.extend(cells)
            joined.set()

        work.driver.call(extend)
        _wait_until(joined.is_set, work)
        return joined.is_set()

    def run(self, work: CellWork, *, background: bool = False, dashboard: bool = True) -> Run:
        run = Run(work)
        work.background = background
        mailbox = self.mailbox()

        def tick() -> None:
            over = run.state != "running"
            self.show_rows(work, run)
            if over:
                self._review_lines()
            if mailbox:
                mailbox.relay(run.driver)

        with run.driver.interruptible():
            run.driver.open()
            work.shown = True
            if work.pull_for is None:
                self.last = run
            if background:
                run.driver.serve_in_background()
                display.follow(run, dashboard=dashboard, tick=tick)
            else:
                display.watch(run, dashboard=dashboard, tick=tick)
                with self.book.lock:
                    ambient.install_in_kernel(work.pull_for, self.book)
        return run

    def mailbox(self) -> Mailbox | None:
        """By which `flownb stop` reaches a run."""
        return Mailbox(self.book.folder, self.book.saved.path or "a notebook")

    def show_rows(self, work: CellWork, run: Record) -> None:
        progress = run.progress
        for name, cell in list(work.nodes.cells.items()):
            row = progress.rows.get(name)
            if row is None or cell.view is None:
                continue
            # A line that shows how its result was made has more to tell than "reused".
            known = cell.record is not None and self._shown.get(cell) is cell.record
            if not (known and row.state in ("pending", "reused")):
                cell.view.update(row, progress)
                if row.state in ("done", "reused"):
                    self._shown[cell] = cell.record
                else:
                    self._shown.pop(cell, None)

    def catch_up(self) -> None:
        """Show a run that was started from Python, not by a magic."""
        work = self.book.finished
        self.book.finished = None
        if work is not None and not work.shown:
            self.last = Record(work.driver.log)
            self.show_rows(work, self.last)
        if self._shown and (work or self._last_cell_bears_on_lines()):
            self._review_lines()
        if len(self._shown) > len(self.book.cells):
            for cell in self._shown.keys() - set(self.book.cells):
                del self._shown[cell]

    def _last_cell_bears_on_lines(self) -> bool:
        cell = max(self.book.cells, key=lambda cell: cell.executed_at, default=None)
        if cell is None or self._doubting:
            return True
        unchanged = cell.name and cell.record and cell.record.code == cell.code
        return not unchanged and any(c.position > cell.position for c in list(self._shown))

    def _review_lines(self) -> None:
        """Mark the results on show that no longer follow from the cells above them."""
        with self.book.lock:
            if self.book.active:
                return
            doubts = doubted(self.book)
            self._doubting = not doubts.keys().isdisjoint(self._shown)
            for cell in list(self._shown):
                if cell.view and cell.record:
                    cell.view.set_stale(doubts.get(cell, ""))

    def wait_for_background(self) -> None:
        if work := self.book.active:
            self.say("Waiting for the background run to end.")
            _wait_until(lambda: False, work)

    def make_ready(self, cell: Cell) -> None:
        """Before a plain cell executes: run, or wait for, the tasks that may affect it."""
        book = self.book
        tried: set[Cell] = set()
        for _ in range(_MOST_PULLS):
            self._wait_for_tasks_in_flight(cell)
            with book.lock:
                roots = plain.to_pull(cell, book)
            if not roots or (tried.issuperset(roots) and not any(root.must_run for root in roots)):
                return
            tried.update(roots)
            work = book.active
            if work is not None and self._join(roots):
                self._wait(work, roots)
                run = None
            else:
                work = self.work_for(roots, cell)
                run = self.run(work, dashboard=not hasattr(self.shell, "kernel"))
                self._report(run)
            with book.lock:
                lacking = plain.lacking(cell, work)
            if run and (run.driver.stopping or (lacking and run.state != "done")):
                run.check()
            if lacking:
                row = Record(work.driver.log).progress.rows[work.nodes.name(lacking[0])]
                raise FlowError(
                    f'this cell needs task "{row.node.name}" ({row.state}: {row.error})'
                )

    def _wait_for_tasks_in_flight(self, cell: Cell) -> None:
        while work := self.book.active:
            with self.book.lock:
                ahead = plain.in_flight(cell, self.book)
            if not ahead:
                return
            self._wait(work, ahead)

    def _wait(self, work: CellWork, cells: Sequence[Cell]) -> None:
        names = [f"`{cell.name}`" for cell in cells if cell.name and work.state(cell) in OPEN]
        if names:
            self.say(f"Waiting for {', '.join(names[:5])}{' and others' * (len(names) > 5)}.")
        _wait_until(lambda: all(work.state(cell) not in OPEN for cell in cells), work)

    def _report(self, run: Run) -> None:
        """What a run for a plain cell did that no status line shows."""
        progress = run.progress
        for note in progress.notes if run.state == "done" else ():
            self.say(note)
        for row in progress.tasks():
            if row.node.plain and row.state == "done":
                self.say(f"{row.node.name} was {row.reason}.")

    def say(self, text: str) -> None:
        print(f"flownb: {text}", file=sys.stderr, flush=True)


def _wait_until(condition: Callable[[], bool], work: CellWork) -> None:
    """Or until the run closes. An interrupt ends the wait, and leaves the run going."""
    with interrupts.allowed():
        while not (work.driver.closed.is_set() or condition()):
            time.sleep(0.005)  # an interrupt in `Event.wait` can leave the event's lock held
