"""What the line under each task cell says: before a run, during one, and after an edit."""

from collections.abc import Callable
from operator import attrgetter

from flownb.cells.cell import Cell, Result
from flownb.cells.dependencies import Dependency, dependencies
from flownb.cells.index import nearest
from flownb.cells.nodes import Nodes, placement
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import info_at, predict
from flownb.cells.staleness import has_same_code, root_causes
from flownb.engine.access import variable
from flownb.engine.errors import suggest
from flownb.flow.progress import Progress
from flownb.values.info import kind_of
from flownb.views.status import StatusLine

MAX_WAITS_SHOWN = 3


class StatusLines:
    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._shown: dict[Cell, Result | None] = {}  # the result whose run each line shows
        self._any_stale = False

    def add(self, cell: Cell, on_run: Callable[[], object]) -> None:
        """Put a line under a task cell that has just been executed."""
        if cell.view:
            cell.view.close()
        with self._notebook.lock:
            where = placement(cell, self._notebook)
            inputs, notes = _inputs(cell, self._notebook)
            notes = [*filter(None, [where.reason]), *notes, *_waits(cell, self._notebook)]
        cell.view = StatusLine(
            cell.name, lane=where.lane, inputs=inputs, notes=notes, on_run=on_run
        )
        self._shown.pop(cell, None)
        cell.view.show()

    def show_run(self, nodes: Nodes, progress: Progress) -> None:
        for name, cell in list(nodes.cells.items()):
            row = progress.rows.get(name)
            if row is None or cell.view is None:
                continue
            # A line that shows how its result was made has more to tell than "reused".
            known = cell.result is not None and self._shown.get(cell) is cell.result
            if not (known and row.state in ("pending", "reused")):
                cell.view.update(row, progress)
                if row.state in ("done", "reused"):
                    self._shown[cell] = cell.result
                else:
                    self._shown.pop(cell, None)

    def after_cell(self, *, flow_ran: bool) -> None:
        if self._shown and (flow_ran or self._last_cell_matters()):
            self.mark_stale()
        if len(self._shown) > len(self._notebook.cells):
            for cell in self._shown.keys() - set(self._notebook.cells):
                del self._shown[cell]

    def _last_cell_matters(self) -> bool:
        cell = max(self._notebook.cells, key=attrgetter("executed_at"), default=None)
        if cell is None or self._any_stale:
            return True
        unchanged = cell.name and cell.result and has_same_code(cell.result)
        return not unchanged and any(c.position > cell.position for c in list(self._shown))

    def mark_stale(self) -> None:
        """Mark the results on show that no longer follow from the cells above them."""
        with self._notebook.lock:
            if self._notebook.active:
                return
            causes = root_causes(self._notebook)
            self._any_stale = not causes.keys().isdisjoint(self._shown)
            for cell in list(self._shown):
                if cell.view and cell.result:
                    cell.view.set_stale(causes.get(cell, ""))


def _inputs(cell: Cell, notebook: Notebook) -> tuple[list[tuple[str, str]], list[str]]:
    """Return each input with the cell that it comes from, and remarks on those in doubt."""
    prediction, index, names = predict(cell, notebook), notebook.index, cell.source.names
    inputs, notes = [], []
    for resource in map(variable, names.reads) if prediction.sees_all else prediction.inputs:
        name, givers = resource.name, index.givers(resource) - {cell}
        giver, version = nearest(givers, cell), index.version(resource, cell)
        if giver is None and version is None:
            if name in names.required and not (
                notebook.namespace.is_given(name) or prediction.alone
            ):
                known = {v.name for v in index.variables()}.union(
                    *(c.bound_names for c in notebook.cells)
                )
                notes.append(f"No cell above defines `{name}`.{suggest(name, known - {name})}")
            continue
        if not _is_import(name, giver, cell, notebook):
            inputs.append((name, (giver or index.base.cell).label))
        is_unsaved = any(other.id not in notebook.saved.places for other in (cell, *givers))
        if giver and len(givers) > 1 and is_unsaved and notebook.saved.path:
            notes.append(
                f"Several cells write `{name}`; it is taken from `{giver.label}`. Saving "
                "the notebook settles the order."
            )
    return inputs, notes


def _is_import(name: str, giver: Cell | None, cell: Cell, notebook: Notebook) -> bool:
    if info_at(name, cell, notebook).kind == "module":
        return True
    if giver:
        return name in giver.source.summary.imports
    # What was imported before flownb was loaded has no cell to tell that it was.
    value = notebook.namespace.values.get(name)
    return kind_of(value) == "definition" and getattr(value, "__module__", "") != "__main__"


def _waits(cell: Cell, notebook: Notebook) -> list[str]:
    def is_worth_saying(edge: Dependency) -> bool:
        if not edge.caution:
            return not edge.is_obvious
        # Until a value exists, nearly any method may change it, and nearly all turn out not to.
        name = edge.carries[0].name
        return not (
            notebook.index.binders(name) and info_at(name, cell, notebook).kind == "unknown"
        )

    edges = list(filter(is_worth_saying, dependencies(cell, notebook, lambda c: bool(c.name))))
    return [edge.sentence(advice=True) for edge in edges[-MAX_WAITS_SHOWN:]]
