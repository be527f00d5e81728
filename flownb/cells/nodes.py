"""Cells as the scheduler's nodes: under which name, in which lane, and after which others."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

from flownb.analysis.unknown import generator_of
from flownb.cells.cell import Cell
from flownb.cells.dependencies import Dependency, Need
from flownb.cells.keys import globals_in, modules_key
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import info_at, patchers_above, predict
from flownb.engine.access import RANDOM, Kind, Resource, of_kind, variable
from flownb.engine.graph import AUTO, Node, select
from flownb.engine.reasons import Code, Reason
from flownb.flow.functions import REMOTE
from flownb.flow.waits import PYPLOT
from flownb.tracing import library_state
from flownb.tracing.state import calls_of
from flownb.values.libraries import unknown_among


@dataclass(frozen=True, slots=True)
class Placement:
    lane: str
    plots: bool
    reason: Reason | None = None


def placement(cell: Cell, notebook: Notebook, lane: str | None = None) -> Placement:
    """Return where a cell runs. `lane` is one that the run asks for."""
    prediction = predict(cell, notebook)
    plots, alone = prediction.plots, prediction.alone
    if not cell.name:
        return Placement("sync", plots)
    own = None if cell.options.on == AUTO else cell.options.on
    asked = (lane != AUTO and lane) or own or ("async" if cell.source.awaits else "thread")
    if asked in REMOTE and alone:
        return Placement("sync", plots, Code.KEPT_IN_KERNEL(alone))
    if asked in REMOTE:
        if local := [*map(str, _local_state(cell, notebook)), *cell.options.shared]:
            return Placement("thread", plots, Code.KEPT_IN_KERNEL(Code.USES_LOCAL_STATE(local[0])))
        for patcher in patchers_above(cell, notebook):
            for name in sorted((theirs := predict(patcher, notebook)).patches | theirs.procedures):
                if name.partition(".")[0] in prediction.libraries:
                    return Placement(
                        "thread", plots, Code.KEPT_IN_KERNEL(Code.USES_LOCAL_STATE(name))
                    )
        return Placement(asked, False)
    if asked != "sync" and (bound := prediction.thread_bound):
        return Placement("sync", plots, Code.MOVED_TO_SYNC(Code.THREAD_BOUND(bound)))
    if asked == "thread" and not (own or cell.options.timeout) and (why := _tied(cell, notebook)):
        return Placement("sync", plots, Code.MOVED_TO_SYNC(why))
    if asked == "thread" and alone and not cell.options.timeout and not cell.each:
        return Placement("sync", plots, Code.RUNS_ALONE(alone))
    return Placement(asked, plots, Code.HOLDS_PYPLOT() if plots else None)


def _tied(cell: Cell, notebook: Notebook) -> Reason | None:
    """Return why an unknown library may work on one thread only: a seed, an option or SQLite."""
    prediction = predict(cell, notebook)
    for library in unknown_among(prediction.libraries):
        if notebook.index.version(calls_of(library), cell):
            return Code.SEEDED_ON_ONE_THREAD(library)
        for generator in prediction.mutates & {generator_of(library), RANDOM}:
            if generator in prediction.access.binds or notebook.index.version(generator, cell):
                return Code.SEEDED_ON_ONE_THREAD(library)
        if not cell.each and library_state.imports(library, "sqlite3"):
            return Code.MAY_OPEN_SQLITE(library)
        if (
            prediction.acts_unseen
            and not cell.each
            and library_state.keeps_state_by_thread(library)
        ):
            return Code.SEEDED_ON_ONE_THREAD(library)
    return None


def _local_state(cell: Cell, notebook: Notebook) -> list[Resource]:
    """Return what a cell uses or changes of which another process would have its own."""
    prediction = predict(cell, notebook)
    changed = (resource for resource in prediction.mutates if not resource.is_variable)
    ordered = (r for r in changed if r.kind is Kind.GLOBAL or notebook.index.version(r, cell))
    index, found = (
        notebook.index,
        {
            *ordered,
            *prediction.seeds,
            *of_kind(Kind.STATE, prediction.access.binds),
            *(r for r in of_kind(Kind.STATE, prediction.mutates) if r.owner),
        },
    )
    # Another process has only copies of definitions, and its own copy of each local module.
    for resource in prediction.access.writes & prediction.inputs.keys():
        if info_at(resource.name, cell, notebook).kind == "definition":
            found.add(resource)
    found.update(r for r in prediction.inputs if (v := index.version(r, cell)) and v.is_marker)
    if cell.each:  # its items would change copies of their elements
        found |= prediction.mutates.intersection(map(variable, cell.each.collection.names.reads))
    altered = {r for r in index.resources() if r.kind is Kind.GLOBAL and index.version(r, cell)}
    assigned = {
        name for c in notebook.cells[: cell.position] for name in predict(c, notebook).settings
    }
    if altered or assigned:
        inputs = (index.version(resource, cell) for resource in prediction.inputs)
        for used in globals_in(modules_key(cell, inputs, notebook, importing=False)):
            if used in altered or str(used) in assigned:
                found.add(used)
    return sorted(found)


class Nodes:
    """The node that stands for each cell in one run."""

    def __init__(self, notebook: Notebook, flow: str | None, lane: str | None = None) -> None:
        """A task of another flow than `flow` has that flow in its name."""
        self._notebook, self._flow, self.lane = notebook, flow, lane
        self.cells: dict[str, Cell] = {}
        self.of: dict[Cell, Node] = {}
        self.sent_away: set[Cell] = set()  # to a process, by `--on auto`
        self._names: dict[Cell, str] = {}

    def name(self, cell: Cell) -> str:
        if cell not in self._names:
            foreign = cell.name and self._flow not in (None, cell.section.flow)
            name = f"{cell.section.flow}/{cell.name}" if foreign else cell.label
            while name in self.cells:
                name += "'"
            self._names[cell], self.cells[name] = name, cell
        return self._names[cell]

    def make(
        self, cell: Cell, edges: Iterable[Dependency] = (), *, all_edges: bool = False
    ) -> Node:
        """Order that is only caution is no edge, since by the cell's turn it may prove needless."""
        needs, after, labels = [], [], {}
        for edge in edges:
            other, label = self.name(edge.cell), edge.label
            certain = edge.need is not Need.ORDER and not edge.caution
            if certain and edge.need is Need.VALUE:
                needs.append(other)
            elif all_edges or edge.cell.name in cell.options.after or (certain and label):
                after.append(other)
            else:
                continue
            if label or all_edges:
                labels[other] = label if certain and label else edge.reason
        node = Node(
            self.name(cell), cell.position, "sync", tuple(needs), tuple(after), labels=labels
        )
        node.optional, node.plain = cell.options.optional, not cell.name
        if not cell.each:
            node.retries, node.timeout = cell.options.retries, cell.options.timeout
        self.of[cell] = node
        self._place(node, cell)
        return node

    def moved(self, cell: Cell) -> tuple[Node | None, Reason | None]:
        """Return a new node if the cell now belongs elsewhere, and why it runs where it does."""
        node = self.of[cell]
        reason = self._place(moved := copy.copy(node), cell)
        if (moved.lane, moved.uses) == (node.lane, node.uses):
            return None, reason
        self.of[cell] = moved
        return moved, reason

    def _place(self, node: Node, cell: Cell) -> Reason | None:
        where = placement(cell, self._notebook, "process" if cell in self.sent_away else self.lane)
        node.lane, node.uses = where.lane, cell.options.uses + ((PYPLOT, 1),) * where.plots
        return Code.GIL_WAS_HELD() if cell in self.sent_away else where.reason

    def plan(self, cells: dict[Cell, list[Dependency]], *, all_edges: bool = False) -> list[Node]:
        nodes = [self.make(cell, edges, all_edges=all_edges) for cell, edges in cells.items()]
        by_name = {node.name: node for node in self.of.values()}
        wanted = {node.name for node in nodes}
        return [node for node in select(by_name, [n.name for n in nodes]) if node.name in wanted]
