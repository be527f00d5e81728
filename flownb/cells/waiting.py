"""Holds a cell back, when its turn comes, for the cells that may still affect it.

The plan has only the edges that were certain. The rest are found here, with the values at hand,
and a cell that the plan left out, or that has ended already, may be given a turn.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flownb.cells import currency, surprises
from flownb.cells.cell import Cell
from flownb.cells.order import COURTESY, VALUE, waits
from flownb.cells.planning import matters
from flownb.cells.reach import is_unsettled, reach_of
from flownb.cells.turn import clashing
from flownb.cells.versions import Bundle
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.engine.scheduler import OPEN

if TYPE_CHECKING:
    from flownb.cells.work import CellWork

Verdict = ev.Event | list[ev.Event] | None
"""What happens to a cell instead of running. None lets it go on."""


class Waiting:
    def __init__(self, work: "CellWork") -> None:
        self._work, self._book, self._state = work, work.book, work.state
        # Cells can keep using up what each other need. Going from top to bottom ends that.
        self.is_tangled = False
        self._out_of_turn: set[Cell] = set()  # given a turn that the plan did not foresee
        self._doubted: set[Cell] = set()  # ended, but one of those above has since got a new record

    def for_cells_above(self, cell: Cell) -> Verdict:
        if self.is_tangled and (above := self._unsettled_above(cell)):
            return self.on(cell, above)
        ahead = []
        for wait in waits(cell, self._book, self._is_unfinished):
            state = self._state(wait.cell)
            if not state and not matters(wait):
                continue
            if not self._has_failed(wait.cell):
                ahead.append(wait)
            elif wait.kind == VALUE or (wait.kind != COURTESY and not wait.cell.options.optional):
                ended = "blocked" if state in ("failed", "blocked") else state
                return self._work.end(cell, ended, f'"{wait.cell.label}" {state}, and {wait.why}')
        if not ahead:
            return self._for_givers(cell)
        unplain = [w for w in ahead if w.cell.name and not w.why.startswith("it gives")]
        return self.on(cell, [w.cell for w in ahead], "; ".join(w.sentence() for w in unplain[:2]))

    def _unsettled_above(self, cell: Cell) -> list[Cell]:
        above = (other for other in self._work.nodes.of if other.position < cell.position)
        return [other for other in above if other in self._doubted or self._state(other) in OPEN]

    def _is_unfinished(self, cell: Cell) -> bool:
        state = self._state(cell)
        settled = state in ev.SUCCEEDED if state else self._work.partial and cell.calm
        return not settled or is_unsettled(cell) or cell in self._doubted

    def _has_failed(self, cell: Cell) -> bool:
        return self._state(cell) not in (*OPEN, *ev.SUCCEEDED, "")

    def _for_givers(self, cell: Cell) -> Verdict:
        """The versions that it would take must themselves be up to date."""
        book, reach = self._book, reach_of(cell, self._book)
        names = [*reach.reads, *book.relatives(reach.changes, cell)]
        givers = {b.record.cell for n in names if (b := book.version(n, cell))} - {book.base}
        behind = [c for c in givers if self._state(c) in OPEN or currency.staleness(c, book)]
        if failed := next(filter(self._has_failed, behind), None):
            return self._blocked(cell, failed)
        return self.on(cell, behind) if behind else None

    def _blocked(self, cell: Cell, by: Cell) -> ev.Ended:
        return self._work.end(cell, "blocked", f'"{by.label}" {self._state(by)}')

    def for_room(self, cell: Cell, claims: dict[str, object], *, to_run: bool) -> Verdict:
        """For a running cell that needs another version of something, or shares what changes."""
        book = self._book
        for other, turn in self._work.turns.items():
            name = clashing(claims, turn.claims) or clashing(turn.claims, claims)
            if name is None and to_run:
                name = surprises.contested(cell, reach_of(cell, book), other, turn.reach, book)
            if name is not None:
                why = f"after `{other.label}`: both need `{name.strip('<>')}`"
                return self.on(cell, [other], why)
        return None

    def for_version(self, cell: Cell, bundle: Bundle) -> Verdict:
        """The cell needs a version that has gone, so the cell that made it gets another turn."""
        maker = bundle.record.cell
        name = next((n for n, b in bundle.record.outputs.items() if b is bundle), "")
        if maker is self._book.base:
            request = (
                f"`{name}` was changed in place, and no cell that flownb has seen defines it. "
                "Run the cell that does once more."
            )
            return self._work.ask(cell, request)
        if not bundle.is_current():  # an earlier version, which another one still hangs on
            children = (child.record.cell for child in bundle.children if child.is_current())
            return self.on(cell, [c for c in children if c.position < cell.position] or [maker])
        if self._has_failed(maker):
            return self._blocked(cell, maker)
        maker.must_run = f'"{cell.label}" needs `{name}` as this cell left it'
        return self.on(cell, [maker])

    def on(self, cell: Cell, others: Sequence[Cell], why: str = "") -> list[ev.Event]:
        now, again, name = self._work.driver.now(), self.reopen(others), self._work.nodes.name
        waiting = ev.Waiting(now, name(cell), tuple(map(name, others)), why)
        return [ev.Planned(now, "", again), waiting] if again else [waiting]

    def reopen(self, cells: Sequence[Cell]) -> list[Node]:
        """The nodes to plan, so that each of these cells has a turn to come."""
        nodes, closed = self._work.nodes, [c for c in cells if self._state(c) not in OPEN]
        self._out_of_turn.update(closed)
        self._doubted.difference_update(closed)
        return [nodes.of.get(cell) or nodes.make(cell) for cell in closed]

    def got_new_record(self, cell: Cell) -> None:
        if cell in self._out_of_turn:
            lower = self._book.cells[cell.position + 1 :]
            self._doubted.update(c for c in lower if self._state(c) in ev.SUCCEEDED)
