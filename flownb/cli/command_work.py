"""The one run of a `flownb run` command. It stays open while the kernel executes plain cells.

Each time that tasks are wanted, by a plain cell, by `%flow run` or at the notebook's end, the same
run is given a new goal, under the options of the command line.
"""

from dataclasses import replace
from typing import Any

from flownb.cache.entry import CacheEntry
from flownb.cache.history import Outcome
from flownb.cells.cell import Cell
from flownb.cells.dependencies import Dependency
from flownb.cells.nodes import Nodes
from flownb.cells.notebook import Notebook
from flownb.cells.outcome import outcome_of
from flownb.cells.parameters import Text
from flownb.cells.run_state import Goal
from flownb.cells.source import Source
from flownb.cells.staleness import stale_reason
from flownb.cells.work import CellWork
from flownb.cli.request import Request
from flownb.engine import events as ev
from flownb.engine.context import CancelScope
from flownb.flow.driver import Driver
from flownb.flow.options import RunOptions
from flownb.flow.work import Verdict
from flownb.lanes.job import Job


class CommandWork(CellWork):
    driver: Driver

    def __init__(self, notebook: Notebook, request: Request, until: Source | None) -> None:
        params = {name: Text(text) for name, text in request.params.items()}
        options = RunOptions(params, **request.options)
        super().__init__(notebook, notebook.section.flow, options, Goal([]))
        self._given, self._named, self._until = request.options, request.tasks, until
        self._is_explicit = False  # the goal is that of the notebook's own `%flow run`
        self._outputs: dict[str, ev.Output] = {}  # that are to be replayed
        self._replayed: dict[Cell, CacheEntry] = {}
        self.failures = 0  # of goals

    def make_nodes(self) -> Nodes:
        return Nodes(self.notebook, None, self.options.on)

    def open(self, scope: CancelScope) -> None:
        """Take the lock, before any cell has had an effect."""
        assert self.run.store is not None
        Driver(self, echo=False).keep_open(scope)
        self.run.store.lock(self.flow, ())

    def aim(self, flow: str, options: RunOptions, goal: Goal) -> None:
        self._is_explicit = self.notebook.executing is not None and not goal.partial
        if self._is_explicit:  # it means what it says, as it would in a kernel of one's own
            self.run.checked.clear()
        if "force" in self._given or "adopt" in self._given:
            goal.named = self._named
        elif options.force:
            self.run.forced.clear()
        self.flow, self.options, self.run.goal = flow, replace(options, **self._given), goal
        self.nodes.lane, self.shown = self.options.on, False

    def plan(self) -> Any:
        if self._until and not self.goal.partial:
            self.goal.until = self._until
        return super().plan()

    def needed(self) -> dict[Cell, list[Dependency]]:
        cells = super().needed()
        if self._is_explicit:
            return cells
        return {cell: edges for cell, edges in cells.items() if not self.is_over(cell)}

    def is_over(self, cell: Cell) -> bool:
        """Whether a cell has ended in this run, and another turn would change nothing."""
        if self.state(cell) in ev.SUCCEEDED:
            return cell.is_fresh and not stale_reason(cell, self.notebook)
        return self.sequencer.has_failed(cell)

    def bar(self, cell: Cell, state: str, reason: str, traceback: str = "") -> None:
        """Have a cell end so, without running, if its turn comes."""
        end = ev.Ended(0.0, self.nodes.name(cell), state, 0.0, reason, traceback)
        self.sequencer.barred.setdefault(cell, end)

    def replay(self, cell: Cell, entry: CacheEntry) -> None:
        """Have a cell end as reused, with its stored output and without its values."""
        name = self.nodes.name(cell)
        self.sequencer.barred[cell] = ev.Ended(0.0, name, "reused", saved=entry.seconds)
        self._outputs[name], self._replayed[cell] = entry.output, entry

    def outcome(self) -> Outcome:
        return outcome_of(self.notebook, self._replayed)

    def begin(self, node: Any, job: Job) -> Verdict:
        self.executor.replay(node.name, self._outputs.pop(node.name, []))
        return super().begin(node, job)

    def settle(self, state: str) -> None:
        self.failures += state == "failed"
        super().settle(state)

    def close(self, state: str) -> None:
        self.goal.partial = bool(self._named) or state != "done"  # not all tasks have been seen
        super().close(state)

    def preview(self) -> list[ev.Event]:
        return CellWork(self.notebook, self.flow, self.options, self.goal).preview()
