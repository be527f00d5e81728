"""What the line under each task cell says: before a run, during one, and after an edit."""

import sys
import time
from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING
from weakref import WeakMethod

from flownb.cells.cell import Cell, Result
from flownb.cells.dependencies import Dependency, dependencies
from flownb.cells.index import nearest
from flownb.cells.nodes import Nodes, placement
from flownb.cells.notebook import Notebook
from flownb.cells.outline import Entry
from flownb.cells.prediction import info_at, predict
from flownb.cells.staleness import changed_files, has_same_code, root_causes
from flownb.engine.access import variable
from flownb.engine.errors import suggest
from flownb.engine.reasons import Code, Reason, one_wait_a_cell
from flownb.flow.progress import Progress
from flownb.ipython import edits
from flownb.values.info import kind_of
from flownb.views import kernel, page

if TYPE_CHECKING:
    from flownb.views.status import StatusLine

MAX_WAITS_SHOWN = 3
FILE_SECONDS = 2.0  # between two looks at the files that the results on show have read


class StatusLines:
    def __init__(
        self, notebook: Notebook, on_run: Callable[[str], None], on_stop: Callable[..., None]
    ) -> None:
        """`on_run` is given the id of a line's cell."""
        self._notebook, self._on_run, self._on_stop = notebook, on_run, on_stop
        self._shown: dict[Cell, Result | None] = {}  # the result whose run each line shows
        self._departed: dict[str, StatusLine] = {}  # by the id of a cell that may come back
        self._changed_files: dict[Cell, Reason] = {}
        self._any_stale = self._is_watching = False

    def add(self, cell: Cell) -> None:
        """Put a line under a task cell that has just been executed."""
        self.note_departures()
        if old := cell.view or self._departed.pop(cell.id, None):
            old.close()
        cell.view = self._line_for(cell)
        cell.view.show()

    def renew(self, cell: Cell) -> None:
        """Replace the line of a task that has new code, if it has a line."""
        if old := cell.view or self._departed.pop(cell.id, None):
            cell.view = self._line_for(cell)
            cell.view.show(in_place_of=old)

    def _line_for(self, cell: Cell) -> "StatusLine":
        from flownb.views.status import StatusLine  # slow, and every-cell has no need of it

        with self._notebook.lock:
            where = placement(cell, self._notebook)
            inputs, notes = _inputs(cell, self._notebook)
            notes = [*filter(None, [where.reason]), *notes, *_waits(cell, self._notebook)]
        self._shown.pop(cell, None)
        run, stop = partial(self._on_run, cell.id), partial(self._on_stop, now=False)
        return StatusLine(
            cell.name, lane=where.lane, inputs=inputs, notes=notes, on_run=run, on_stop=stop
        )

    def note_departures(self) -> None:
        notebook = self._notebook
        for cell in notebook.departed:
            self._any_stale = True
            self._shown.pop(cell, None)
            if cell.view:
                cell.view.set_stale(Code.OUT_OF_FLOW())
                if notebook.page.live:
                    self._departed[cell.id] = cell.view
                else:
                    cell.view.close()
        notebook.departed.clear()

    def returned(self, edited: Collection[Cell]) -> list[Entry]:
        """Return the page's tasks that have the cell or the name of one that it had lost."""
        notebook = self._notebook
        names = {line.name for line in self._departed.values()} | {cell.name for cell in edited}
        return [
            task
            for task in (notebook.page.live.tasks if notebook.page.live else ())
            if task.id not in notebook.by_id
            and (task.id in self._departed or (task.task and task.task in names))
        ]

    def close(self) -> None:
        for line in [*self._departed.values(), *(cell.view for cell in self._notebook.cells)]:
            if line:
                line.close()
        self._shown.clear()
        page.close_reader()
        if status := sys.modules.get("flownb.views.status"):
            status.close_bridge()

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
        self.note_departures()
        if self._shown and (flow_ran or self._last_cell_matters()):
            self.mark_stale()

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
            causes = root_causes(self._notebook, self._known_causes())
            self._any_stale = not causes.keys().isdisjoint(self._shown)
            for cell in list(self._shown):
                if cell.view and cell.result:
                    cell.view.set_stale(causes.get(cell, ""))
            if self._shown and not self._is_watching:
                self._is_watching = self._watch_later(FILE_SECONDS)

    def _known_causes(self) -> dict[Cell, Reason]:
        notebook = self._notebook
        if self._changed_files:  # a run may have made up for some
            self._changed_files = changed_files(notebook)
        typed = {c: Code.CELL_EDITED(_subject(c)) for c in edits.edited(notebook)}
        gone = notebook.page.gone() if notebook.page.live else ()
        return self._changed_files | typed | {c: Code.DELETED(_subject(c)) for c in gone}

    def _watch_later(self, seconds: float) -> bool:
        watch = WeakMethod(self._watch_files)  # or the timer would outlast `%unload_ext`
        return kernel.when_idle(lambda: (watch() or bool)(), seconds)

    def _watch_files(self) -> None:
        began, notebook = time.monotonic(), self._notebook
        if self._shown and not (notebook.active or notebook.executing):
            with notebook.lock:
                before, self._changed_files = self._changed_files, changed_files(notebook)
            if before != self._changed_files:
                self.mark_stale()
        pause = max(FILE_SECONDS, 100 * (time.monotonic() - began))
        self._is_watching = bool(self._shown) and self._watch_later(pause)


def _subject(cell: Cell) -> str:
    return f"`{cell.name}`" if cell.name else cell.label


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
            return not edge.goes_without_saying
        # Until a value exists, nearly any method may change it, and nearly all turn out not to.
        name = edge.carries[0].name
        return not (
            notebook.index.binders(name) and info_at(name, cell, notebook).kind == "unknown"
        )

    edges = list(filter(is_worth_saying, dependencies(cell, notebook, lambda c: bool(c.name))))
    return one_wait_a_cell(edge.sentence(advice=True) for edge in edges)[-MAX_WAITS_SHOWN:]
