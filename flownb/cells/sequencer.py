"""Decides when a cell must wait, and which cells must start over. Its answers are events.

The plan has only the dependencies that were certain. The rest are found when a cell's turn comes,
with the values at hand, and whenever a cell gets a new result the cells below are validated again.

Why a run ends: each cell has one *speculative* attempt, which overlaps whatever it is not predicted
to depend on. Any further attempt, and any request that a cell which has run should run again, waits
until every cell above has ended. So once the speculative attempts are spent, the lowest cell that
is not valid runs on settled inputs, and is valid.
"""

from collections.abc import Sequence

from flownb.cells.attempt import Pins, mutated_in_use, pinned_by_both
from flownb.cells.cell import Cell, CellEvent, CellVersion, State
from flownb.cells.dependencies import Need, dependencies
from flownb.cells.nodes import Nodes
from flownb.cells.prediction import predict
from flownb.cells.run_state import RunState
from flownb.cells.staleness import outdated, stale_reason
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.engine.reasons import Code, Reason, joined
from flownb.engine.scheduler import OPEN
from flownb.flow.work import Verdict, Work


class Sequencer:
    def __init__(self, work: Work, nodes: Nodes, run: RunState) -> None:
        self._work, self._nodes, self._run, self._notebook = work, nodes, run, run.notebook
        self.waiting: dict[Cell, Sequence[Cell]] = {}  # beyond the edges of its node
        self.ended: set[Cell] = set()  # at least once
        self.barred: dict[Cell, ev.Ended] = {}  # how it ends without being looked at

    def state(self, cell: Cell) -> str:
        """Return a cell's state in the scheduler, or nothing if it is no part of this run."""
        node = self._nodes.of.get(cell)
        task = node and self._work.driver.scheduler.tasks.get(node.name)
        return task.state if task else ""

    def has_failed(self, cell: Cell) -> bool:
        return self.state(cell) not in (*OPEN, *ev.SUCCEEDED, "")

    def open_above(self, cell: Cell) -> list[Cell]:
        """Return the cells above that have not ended, but for those that wait for this one."""
        still_open = [other for other in self._nodes.of if self.state(other) in OPEN]
        above = [other for other in still_open if other.position < cell.position]
        behind = self.waiting_for(cell, still_open) if above else set()
        return [other for other in above if other not in behind]

    def waiting_for(self, cell: Cell, among: Sequence[Cell]) -> set[Cell]:
        followers: dict[Cell, list[Cell]] = {}
        for other in among:
            node = self._nodes.of[other]
            named = map(self._nodes.cells.__getitem__, node.needs + node.after)
            for awaited in (*named, *self.waiting.get(other, ())):
                followers.setdefault(awaited, []).append(other)
        found = [cell]
        for each in found:  # grows
            found += followers.pop(each, ())
        return set(found)

    # Before a cell starts.

    def wait_for_dependencies(self, cell: Cell) -> Verdict:
        self.waiting.pop(cell, None)
        ahead = []
        for edge in dependencies(cell, self._notebook, self._is_unfinished):
            other, state = edge.cell, self.state(edge.cell)
            if not (state or edge.matters):
                continue
            is_excused = edge.need is Need.ORDER or (
                edge.need is Need.EFFECT and other.options.optional
            )
            if not self.has_failed(other):
                ahead.append(edge)
            elif other in self.barred or not is_excused:
                ended = "blocked" if state in ("failed", "blocked") else state
                return self.end(cell, ended, Code.BLOCKED_BY(other.label, state, edge.reason))
        if not ahead:
            return self._wait_for_givers(cell)
        said = [e.sentence() for e in ahead if e.cell.name and not e.goes_without_saying]
        return self.wait(cell, [edge.cell for edge in ahead], joined(*said[:2]))

    def _is_unfinished(self, cell: Cell) -> bool:
        if state := self.state(cell):
            return state not in ev.SUCCEEDED or not cell.is_fresh
        return not (self._run.goal.partial and cell in self._notebook.verified)

    def _wait_for_givers(self, cell: Cell) -> Verdict:
        """The versions that it would take, aliases included, must themselves be valid."""
        notebook, index, prediction = (
            self._notebook,
            self._notebook.index,
            predict(cell, self._notebook),
        )
        resources = [*prediction.inputs, *index.relatives(prediction.mutates, cell)]
        givers = {v.origin.cell for r in resources if (v := index.version(r, cell))} - {
            index.base.cell
        }
        unproven = (other for other in givers if self.state(other) not in ev.SUCCEEDED)
        behind = [c for c in unproven if self.state(c) in OPEN or stale_reason(c, notebook)]
        if failed := next(filter(self.has_failed, behind), None):
            return self._blocked(cell, failed)
        return self.wait(cell, behind) if behind else None

    def wait_for_room(self, cell: Cell, pins: Pins, *, to_run: bool) -> Verdict:
        """Wait for a running cell that needs another version, or shares what changes."""
        notebook = self._notebook
        for other, attempt in self._run.running.items():
            resource = pinned_by_both(pins, attempt.pins)
            if to_run:
                resource = resource or mutated_in_use(cell, other, notebook)
                resource = resource or mutated_in_use(other, cell, notebook)
            if resource:
                return self.wait(
                    cell, [other], Code.AFTER(other.label, Code.BOTH_NEED(str(resource)))
                )
        return None

    def wait_for_all_above(self, cell: Cell) -> Verdict:
        above = self.open_above(cell)
        return self.wait(cell, above) if above else None

    def wait_for_version(self, cell: Cell, version: CellVersion) -> Verdict:
        """Have a version that is lost made again."""
        maker = version.origin.cell
        if version.origin is self._notebook.index.base:
            return self.ask(cell, Code.ASK_TO_DEFINE(version.name))
        if version.retired:  # so it is the versions that refer into it that must be made again
            current = (child for child in version.children or () if not child.retired)
            above = (child for child in current if child.origin.cell.position < cell.position)
            version = next(above, version)
            maker = version.origin.cell
        return self.rewind(cell, maker, Code.VALUE_NEEDED(cell.label, version.name))

    def rewind(self, cell: Cell, maker: Cell, reason: Reason) -> Verdict:
        """Have a cell above run again, for something that this one needs as that one left it."""
        if self.has_failed(maker):
            return self._blocked(cell, maker)
        if maker in self._run.ran and (verdict := self.wait_for_all_above(cell)):
            return verdict
        if maker.state is not State.RUNNING:
            self._notebook.apply(maker, CellEvent.INVALIDATED, reason)
        return self.wait(cell, [maker])

    def wait(self, cell: Cell, others: Sequence[Cell], reason: str = "") -> list[ev.Event]:
        now, again, name = self._work.driver.now(), self.reopen(others), self._nodes.name
        self.waiting[cell] = others
        waiting = ev.Waiting(now, name(cell), tuple(map(name, others)), reason)
        return [ev.Planned(now, "", again), waiting] if again else [waiting]

    def reopen(self, cells: Sequence[Cell]) -> list[Node]:
        """Return the nodes to plan, so that each of these cells has a turn to come."""
        closed = (cell for cell in cells if self.state(cell) not in OPEN)
        return [self._nodes.of.get(cell) or self._nodes.make(cell) for cell in closed]

    def end(self, cell: Cell, state: str, reason: str = "") -> ev.Ended:
        return ev.Ended(self._work.driver.now(), self._nodes.name(cell), state, 0.0, reason)

    def ask(self, cell: Cell, request: Reason) -> list[ev.Event]:
        """Stop the cell, since going on is for a person to decide."""
        return [ev.Noted(self._work.driver.now(), "", request), self.end(cell, "stopped", request)]

    def _blocked(self, cell: Cell, by: Cell) -> ev.Ended:
        state = self.state(by)
        failed = state == "failed"
        reason = Code.UPSTREAM_FAILED(by.label) if failed else Code.UPSTREAM_ENDED(by.label, state)
        return self.end(cell, "blocked", reason)

    # After a cell has run.

    def start_over(self, cell: Cell, reason: Reason, cpu: float) -> ev.Conflicted:
        """Return the event for an attempt whose result cannot count."""
        if cell.state is State.RUNNING:
            self._notebook.apply(cell, CellEvent.INVALIDATED, reason)
        for other in [other for other, awaited in self.waiting.items() if cell in awaited]:
            del self.waiting[other]  # the scheduler gives it another turn
        name = self._nodes.name(cell)
        return ev.Conflicted(self._work.driver.now(), name, (name,), reason, cpu)

    def revalidate(self, position: int) -> ev.Conflicted | None:
        """Return the event for the cells that have ended below a position and are now invalid.

        The cells that rest on one of them start over too, and mostly find their result still valid.
        """
        notebook, again = self._notebook, dict[Cell, Reason | None]()
        for cell, attempt in self._run.running.items():
            attempt.overtaken |= cell.position > position
        for cell in filter(self.ended.__contains__, notebook.cells[position + 1 :]):
            state = self.state(cell)
            if state not in ("done", "reused", "failed", "blocked") or cell in self.barred:
                continue
            if reason := self._invalidity(cell, state):
                if cell.state is not State.DECLARED:
                    notebook.apply(cell, CellEvent.INVALIDATED, reason)
                again[cell] = reason
            elif again and state != "failed" and self._rests_on(cell, again):
                again[cell] = None
        if not again:
            return None
        names, first = tuple(map(self._nodes.name, again)), next(iter(again.values()))
        return ev.Conflicted(self._work.driver.now(), "", names, first or "")

    def _invalidity(self, cell: Cell, state: str) -> Reason | None:
        if state in ev.SUCCEEDED:
            return stale_reason(cell, self._notebook)
        # A failure may come only of having run too soon.
        failure = cell.failure if cell in self._run.ran and state == "failed" else None
        return outdated(failure, self._notebook) if failure and not failure.trace.external else None

    def _rests_on(self, cell: Cell, others: dict[Cell, Reason | None]) -> bool:
        edges = dependencies(cell, self._notebook, others.__contains__)
        return any(edge.need is not Need.ORDER for edge in edges)
