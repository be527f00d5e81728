"""Cells as the scheduler's nodes: which a run needs, in which lane, and after which others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from flownb.cells.ambient import GENERATORS
from flownb.cells.book import Book
from flownb.cells.cell import Cell
from flownb.cells.order import COURTESY, VALUE, Wait, waits
from flownb.cells.reach import is_unsettled, reach_of
from flownb.engine.graph import Node, select
from flownb.flow.functions import REMOTE
from flownb.flow.waits import PYPLOT


@dataclass(frozen=True, slots=True)
class Placement:
    lane: str
    draws: bool
    why: str = ""


def placement(cell: Cell, book: Book, lane: str | None = None) -> Placement:
    """`lane` is one that the run asks for."""
    reach = reach_of(cell, book)
    conduct = reach.conduct
    if not cell.name:
        return Placement("sync", conduct.draws)
    asked = lane or cell.options.on or ("async" if cell.source.awaits else "thread")
    if asked in REMOTE:
        local = [name.strip("<>") for name in _state_in_use(cell, book)] or cell.options.shared
        if not (reach.alone or local):
            return Placement(asked, False)
        why = reach.alone or f"it uses `{local[0]}`, which lives in this process"
        lane = "sync" if reach.alone else "thread"
        return Placement(lane, conduct.draws, f"kept in the kernel: {why}")
    if asked != "sync" and conduct.bound:
        return Placement(
            "sync", conduct.draws, f"moved to sync: a {conduct.bound} works only on its own thread"
        )
    if asked == "thread" and reach.alone and not cell.options.timeout and not cell.each:
        return Placement("sync", conduct.draws, f"runs alone: {reach.alone}")
    return Placement(asked, conduct.draws, "holds pyplot, as it may draw" if conduct.draws else "")


def _state_in_use(cell: Cell, book: Book) -> list[str]:
    """The seeded generators, and the globals of local modules, that a cell may change."""
    reach = reach_of(cell, book)
    changed = (name for name in reach.changes if name[0] == "<")
    ordered = (name for name in changed if name not in GENERATORS or book.version(name, cell))
    return sorted({*ordered, *reach.conduct.seeds})


def needed(
    roots: Iterable[Cell], book: Book, skip: Callable[[Cell], bool] | None = None
) -> dict[Cell, list[Wait]]:
    """These cells and all that they rest on, by position, each with what it waits for."""
    found: dict[Cell, list[Wait]] = {}
    todo = list(roots)
    for cell in todo:
        if cell not in found:
            found[cell] = [
                w for w in waits(cell, book, lambda other: not (skip and skip(other))) if matters(w)
            ]
            todo += [wait.cell for wait in found[cell]]
    return dict(sorted(found.items(), key=lambda pair: pair[0].position))


def matters(wait: Wait) -> bool:
    return wait.kind != COURTESY or is_unsettled(wait.cell)


class Nodes:
    """The node that stands for each cell in one run."""

    def __init__(self, book: Book, flow: str, lane: str | None = None) -> None:
        self._book, self._flow, self._lane = book, flow, lane
        self.cells: dict[str, Cell] = {}
        self.of: dict[Cell, Node] = {}
        self._names: dict[Cell, str] = {}

    def name(self, cell: Cell) -> str:
        if cell not in self._names:
            foreign = cell.name and cell.section.flow != self._flow
            name = f"{cell.section.flow}/{cell.name}" if foreign else cell.label
            while name in self.cells:
                name += "'"
            self._names[cell], self.cells[name] = name, cell
        return self._names[cell]

    def make(self, cell: Cell, edges: Iterable[Wait] = (), *, all_edges: bool = False) -> Node:
        """Order that is only caution is no edge, since by the cell's turn it may prove needless."""
        needs, after, labels = [], [], {}
        for wait in edges:
            other = self.name(wait.cell)
            certain = wait.kind != COURTESY and not wait.caution and wait.carries != "a file"
            if certain and wait.kind == VALUE:
                needs.append(other)
            elif all_edges or wait.cell.name in cell.options.after or (certain and wait.carries):
                after.append(other)
            else:
                continue
            if wait.carries or all_edges:
                labels[other] = wait.carries if certain and wait.carries else wait.why
        node = Node(
            self.name(cell), cell.position, "sync", tuple(needs), tuple(after), labels=labels
        )
        options = cell.options
        node.optional, node.plain = options.optional, not cell.name
        if not cell.each:
            node.retries, node.timeout = options.retries, options.timeout
        self.of[cell] = node
        self.place(cell)
        return node

    def place(self, cell: Cell) -> Placement:
        where, node = placement(cell, self._book, self._lane), self.of[cell]
        node.lane, node.uses = where.lane, cell.options.uses + ((PYPLOT, 1),) * where.draws
        return where

    def plan(self, cells: dict[Cell, list[Wait]], *, all_edges: bool = False) -> list[Node]:
        nodes = [self.make(cell, edges, all_edges=all_edges) for cell, edges in cells.items()]
        by_name = {node.name: node for node in self.of.values()}
        wanted = {node.name for node in nodes}
        return [node for node in select(by_name, [n.name for n in nodes]) if node.name in wanted]
