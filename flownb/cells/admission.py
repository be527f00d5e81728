"""Which cells may start ahead of those above them, under every-cell and `--on auto`, and where.

Under every-cell a cell is *due* when all above it have ended and, in a notebook, its request has
come. It then runs on the kernel's own thread. One that starts before that is *early*: it is refused
any write or outside call, and then starts over when it is due.
"""

import sys
from functools import partial

from flownb.cells.cell import Cell
from flownb.cells.nodes import Nodes, placement
from flownb.cells.prediction import predict
from flownb.cells.run_state import RunState
from flownb.cells.runnable import CellRunnable
from flownb.cells.sequencer import Sequencer
from flownb.engine import events as ev
from flownb.engine.access import FOLDERS, Kind, of_kind
from flownb.engine.graph import AUTO
from flownb.engine.reasons import Code
from flownb.engine.scheduler import OPEN
from flownb.flow.placer import Crossing, Placer, may_cross
from flownb.flow.work import Verdict, Work
from flownb.lanes import threads
from flownb.lanes.job import Job
from flownb.values import libraries


class Admission:
    def __init__(self, work: Work, nodes: Nodes, run: RunState, sequencer: Sequencer) -> None:
        self._work, self._nodes, self._run, self._sequencer = work, nodes, run, sequencer
        self._notebook = run.notebook
        self.placer = Placer(work, self._seconds_of)
        self.placer.is_paused = self._is_between_cells
        self._postponed: set[Cell] = set()
        self._held: set[Cell] = set()  # they cannot be early
        self._on_owner: Cell | None = None

    def before_look_up(self, cell: Cell) -> Verdict:
        self._postponed.discard(cell)
        if cell.every_cell and self._is_due(cell):
            return None
        if cell.every_cell and (cell in self._held or not self._sequencer.open_above(cell)):
            return self._hold(cell)
        return self._postpone(cell) if self._is_auto(cell) else None

    def before_start(self, runnable: CellRunnable) -> Verdict:
        cell, sequencer = runnable.cell, self._sequencer
        is_due = cell.every_cell and self._is_due(cell)
        if cell.every_cell and (not is_due or self._failed_above(cell)):
            if self._must_be_due(runnable) and not is_due:
                self._held.add(cell)
                return self._hold(cell)
            if is_due and self._has_effects(runnable):
                return sequencer.end(cell, "blocked", Code.CELL_ABOVE_FAILED())
        self._nodes.sent_away.discard(cell)
        if self._is_auto(cell) and not is_due:
            lane = self.placer.lane(runnable.name, partial(self._crossing, runnable))
            if lane is None:
                return self._postpone(cell)
            self._nodes.sent_away.update([cell] * (lane == "process"))
        return None

    def prepare(self, runnable: CellRunnable, job: Job) -> None:
        cell, attempt = runnable.cell, runnable.attempt
        is_early = cell.every_cell and not self._is_due(cell)
        job.is_live = cell.every_cell
        if is_early or attempt.is_tentative or (cell.every_cell and self._failed_above(cell)):
            attempt.trace.refuse_effects()
        if runnable.lane != "thread":
            return
        if is_early:
            job.fn = partial(threads.killable, job, job.fn)
        elif cell.is_implicit and self._on_owner not in self._run.running:
            job.on_owner, self._on_owner = True, cell

    def is_on_owner(self, cell: Cell) -> bool:
        return cell is self._on_owner or self._nodes.of[cell].lane == "sync"

    def keep_here(self, cell: Cell) -> None:
        self._nodes.sent_away.discard(cell)
        self.placer.keep_here(self._nodes.name(cell))

    def had_turn(self, cell: Cell, verdict: Verdict) -> None:
        if not isinstance(verdict, ev.Postponed | ev.Planned):
            self.placer.forget(self._nodes.name(cell))

    def advance(self) -> None:
        """Hear that a cell has ended, or that the next request has come."""
        self.placer.look_again()
        for cell, attempt in self._run.running.items():
            is_held_back = attempt.trace.refuses_writes and not attempt.is_tentative
            if is_held_back and self._is_due(cell) and not self._failed_above(cell):
                attempt.trace.refuse_effects(False)
        # The scheduler may have yet to hear that one of them is postponed.
        self._postponed = {c for c in self._postponed if self._sequencer.state(c) in OPEN}
        for cell in sorted(self._postponed, key=lambda cell: cell.position):
            if cell.every_cell and not self._is_due(cell):
                break
            if cell.every_cell:
                self._postponed.remove(cell)
                self.placer.forget(name := self._nodes.name(cell))
                self._work.driver.post(ev.Offered(self._work.driver.now(), name))

    def _is_auto(self, cell: Cell) -> bool:
        lane = self._nodes.lane or cell.options.on or (AUTO if cell.every_cell else "")
        return lane == AUTO and bool(cell.name) and not (cell.each or cell.source.awaits)

    def _is_due(self, cell: Cell) -> bool:
        return cell not in self._run.goal.ahead and not self._sequencer.open_above(cell)

    def _is_between_cells(self) -> bool:
        """Whether the next cell is about to be due, and so should find the kernel free."""
        requested = self._run.goal.requested
        if requested is not None and self._sequencer.state(requested) in ev.SUCCEEDED:
            return True
        still_open = (c for c in self._nodes.of if self._sequencer.state(c) in OPEN)
        return not self._run.running and any(cell.every_cell for cell in still_open)

    def _failed_above(self, cell: Cell) -> bool:
        above = (c for c in self._nodes.of if c.position < cell.position and not c.options.optional)
        return self._work.driver.scheduler.has_failures and any(
            map(self._sequencer.has_failed, above)
        )

    def _hold(self, cell: Cell) -> ev.Postponed:
        self._postponed.add(cell)
        self.placer.forget(name := self._nodes.name(cell))
        return ev.Postponed(self._work.driver.now(), name)

    def _postpone(self, cell: Cell) -> ev.Postponed | None:
        if event := self.placer.postpone(self._nodes.name(cell)):
            self._postponed.add(cell)
        return event

    def _has_effects(self, runnable: CellRunnable) -> bool:
        cell, key = runnable.cell, runnable.key
        prediction = predict(cell, self._notebook)
        writes = of_kind(Kind.FILE, prediction.access.changes) or FOLDERS in prediction.access.binds
        is_outside = "client" in key.traits or not all(
            map(libraries.is_self_contained, key.libraries)
        )
        return bool(writes or is_outside or prediction.services or cell in self._run.ran)

    def _must_be_due(self, runnable: CellRunnable) -> bool:
        """Whether a cell has effects, or might be another for starting at another time."""
        cell = runnable.cell
        prediction = predict(cell, self._notebook)
        is_special = cell.each or prediction.snapshot or prediction.spawns
        is_sync = placement(cell, self._notebook, self._nodes.lane).lane == "sync"
        imports = not sys.modules.keys() >= {*cell.source.summary.modules}
        return bool(is_special or is_sync or imports or self._has_effects(runnable))

    def _crossing(self, runnable: CellRunnable) -> Crossing | None:
        cell, notebook, key = runnable.cell, self._notebook, runnable.key
        prediction = predict(cell, notebook)
        if placement(cell, notebook, "process").lane != "process" or self._has_effects(runnable):
            return None
        # A magic may have changed how values are shown, and a change in place comes back a copy.
        above = notebook.cells[: cell.position]
        mutates = any(resource.is_variable for resource in prediction.access.writes)
        if cell.source.names.lasting:  # its functions are to live here
            return None
        if mutates or any(other.source.opaque for other in above) or not may_cross(key, prediction):
            return None
        inputs = filter(None, (notebook.index.version(r, cell) for r in prediction.inputs))
        size = sum(version.size or sys.getsizeof(version.peek()) for version in inputs)
        return Crossing(key.libraries, size)

    def _seconds_of(self, name: str) -> float | None:
        cell, store = self._nodes.cells[name], self._run.store
        if cell.source.only_defines:
            return 0.0
        return store.cache(cell.section.flow).seconds_of(cell.name) if store else None
