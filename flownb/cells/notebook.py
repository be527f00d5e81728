"""The notebook: its cells in order, their states and versions, and the kernel's namespace."""

import decimal
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flownb.cells.cell import Cell, CellEvent, CellVersion, Result, Section
from flownb.cells.index import VersionIndex
from flownb.cells.namespace import Namespace
from flownb.cells.page import Page, needs
from flownb.cells.source import Source
from flownb.engine.access import Resource, variable
from flownb.engine.errors import FlowError, suggest
from flownb.flow.version import CHEAP
from flownb.tracing import state
from flownb.tracing.module_globals import InitialGlobals
from flownb.values.info import kind_of

if TYPE_CHECKING:
    from flownb.cells.program import Context
    from flownb.flow.work import Work
    from flownb.tracing.library_state import Change


class LibraryUse(NamedTuple):
    """What one attempt has changed in an unknown library."""

    cell: Cell
    started: float
    changes: list["Change"]


class LibraryCall(NamedTuple):
    """A call that was made to change a library."""

    function: str
    options: frozenset[object]  # what it sets, if the function sets several things
    is_setter: bool  # by its name. Otherwise it only seemed to have no other purpose.
    was_seen: bool  # to change the library's globals, which can be put back


class Notebook:
    def __init__(self, namespace: dict[str, Any], hidden: Mapping[str, Any], folder: Path) -> None:
        decimal.getcontext()  # so that tasks inherit this one, and do not each make their own
        self.index = VersionIndex()
        self.namespace = Namespace(self.index, namespace, hidden)
        self.folder = folder  # of the store
        self.page = Page()
        # Notebooks whose path is unknown cannot be told apart, so none resumes another's run.
        self.section = Section("notebook", resume=False)
        self.lock = threading.RLock()
        self.cells: list[Cell] = []  # by position
        self.by_id: dict[str, Cell] = {}  # in order of first execution
        self.departed: list[Cell] = []  # removed, and not yet shown to be
        self.verified: set[Cell] = set()  # valid, with all that they rest on, since the last change
        self.edits = 0  # changes by the user, as opposed to by a run
        self.active: Work | None = None
        self._now = 0.0
        self.finished: Work | None = None  # the last run, until it has been shown
        self.in_use: dict[Cell, Collection[CellVersion | None]] = {}  # by running cells
        self.executing: Cell | None = None
        self.extra_outputs: dict[str, Any] = {}  # of the executing cell: its function tasks' code
        self.params: dict[str, Any] = {}
        self.fixed_params: dict[str, Any] = {}  # from the command line, so for every run
        self.created, self.has_run = time.time(), False
        self.resumed_since: float | None = None
        self.installed: dict[Resource, CellVersion] = {}  # the process's own state
        self.context: Context = {}  # what tasks have set, until the kernel's thread has it too
        self.initial_globals = InitialGlobals()
        self.library_uses: dict[str, list[LibraryUse]] = {}  # oldest first
        self.opened: dict[Cell, list[weakref.ref[Any]]] = {}  # files of unknown libraries
        self.library_calls: dict[Resource, LibraryCall] = {}
        self.connected: set[str] = set()  # the unknown libraries that may have a way outside
        self._awaited: set[str] = set()  # names that a task needed before any cell bound them

    @property
    def tasks(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.name]

    def __contains__(self, cell: Cell) -> bool:
        return self.by_id.get(cell.id) is cell

    def task(self, name: str, flow: str) -> Cell:
        found = [cell for cell in self.cells if cell.name == name]
        if not found:
            hint = suggest(name, (cell.name for cell in self.tasks))
            raise FlowError(f'there is no task "{name}".{hint}')
        return next((cell for cell in found if cell.section.flow == flow), found[-1])

    # Cells and their order.

    def add(self, cell: Cell) -> None:
        """Add a cell that the page has placed, or a function task."""
        if not self.by_id:
            self.adopt_strays()
        self.by_id[cell.id] = cell
        cell.position = len(self.cells)
        last = self.cells[-1] if self.cells else None
        cell.section = (last.opens or last.section) if last else self.section
        self.cells.append(cell)
        self._add_source(cell)

    def follow_page(self) -> None:
        if self.cells != self.page.order:
            self.reorder()

    def rewrite(self, cell: Cell, source: Source, **others: Any) -> None:
        """Give a cell other code, or other attributes."""
        old, bound = cell.source, cell.bound_names
        self.index.remove_source(cell)
        vars(cell).update(others, source=source, prediction=None)
        self._add_source(cell)
        self._changed(cell, set(map(variable, bound + cell.bound_names)))
        is_awaited = not self._awaited.isdisjoint(source.names.binds)
        is_guessed = cell is not self.cells[-1] and not self.page.entry(cell)
        if is_awaited or (is_guessed and old.text != source.text):
            self.reorder()

    def remove(self, cell: Cell) -> None:
        self.edits += 1
        self.set_result(cell, None)
        self.index.remove_source(cell)
        del self.by_id[cell.id]
        self.page.remove(cell)
        self.departed.append(cell)
        for other in self.cells:
            other.follows.pop(cell, None)
        self.reorder()

    def _add_source(self, cell: Cell) -> None:
        self.edits += 1
        compared = len(self.index.compared)
        self.index.add_source(cell)
        if len(self.index.compared) > compared:  # a value above may have become a marker
            self.verified.clear()
        if cell.name:
            self._awaited.update(n for n in needs(cell) if not self.index.binders(n))

    def reorder(self) -> None:
        functions = [c for c in self.by_id.values() if c.function and c not in self.page.order]
        cells = self.page.cells(functions, self.index)
        if cells != self.cells:
            self.forget_predictions()
        self.cells, section = cells, self.section
        for position, cell in enumerate(cells):
            cell.position, cell.section = position, section
            section = cell.opens or section

    def now(self) -> float:
        """Return a time that never goes back, or a cell would for ever seem to be overtaken."""
        self._now = max(time.time(), self._now + 1e-6)
        return self._now

    def forget_predictions(self) -> None:
        self.verified.clear()
        for cell in self.by_id.values():
            cell.prediction = None

    # States and results.

    def apply(self, cell: Cell, event: CellEvent, reason: str = "") -> None:
        was_fresh = cell.is_fresh
        cell.apply(event, reason)
        if cell.is_fresh != was_fresh:  # predictions trust only a fresh cell's values
            self._changed(cell, set(map(variable, cell.bound_names)))

    def set_result(self, cell: Cell, result: Result | None) -> None:
        is_first, prediction = cell.result is None, cell.prediction
        written = self.index.set_result(cell, result)
        is_as_predicted = prediction and prediction.only_binds and written <= prediction.outputs
        if not (is_first and is_as_predicted and result and not result.mutated):
            cell.prediction = None
        self._changed(cell, written | set(map(variable, cell.source.names.binds)))
        if result is None:
            cell.apply(CellEvent.DISCARDED)
        else:
            cell.made_at = result.created

    def add_output(self, result: Result, resource: Resource, value: object) -> CellVersion:
        self._changed(result.cell, {resource})
        return self.index.add_output(result, resource, value)

    def _changed(self, cell: Cell, resources: set[Resource]) -> None:
        """Drop what was worked out for the cells below from these resources."""
        below = self.cells[cell.position + 1 :]
        self.verified.difference_update(below, [cell])
        is_patch = not resources.isdisjoint((state.PATCHED, state.CONFIGURED, state.LOG_HANDLERS))
        for lower in below:
            if lower.prediction and (
                is_patch or not resources.isdisjoint(lower.prediction.consulted)
            ):
                lower.prediction = None

    # The namespace.

    def adopt_strays(self) -> None:
        """Adopt what entered the namespace by no known cell: before loading, or from a widget."""
        space = self.namespace
        for name in list(space.values):
            if name not in space.busy and name not in space.displaced:
                self.adopt(name)

    def adopt(self, name: str) -> None:
        space = self.namespace
        if name == "_" or name not in space.values:
            return
        shown, value = space.published.get(name), space.values[name]
        if shown is None:
            if not space.is_the_shells(name):
                space.published[name] = self.add_output(self.index.base, variable(name), value)
        elif shown.is_live and not (
            shown.get() is value or shown.origin.cell.name or shown.retired
        ):
            space.published[name] = self.add_output(shown.origin, shown.resource, value)

    def publish(self, at: Cell | None = None, spare: Collection[str] = ()) -> None:
        self.namespace.publish(at, spare)
        self.release_unused(self.index.variables())

    def release_unused(self, resources: Iterable[Resource]) -> None:
        """Release the versions that a lower cell has replaced and that no cell waits for."""
        held = {version for versions in self.in_use.values() for version in versions}
        for resource in resources:
            if not resource.is_variable or not (writers := self.index.writers(resource)):
                continue
            for result in [self.index.base, *(cell.result for cell in writers)]:
                version = result and result.outputs.get(resource)
                if not (version and version.is_live and held.isdisjoint(version.group)):
                    continue
                if all(map(self._is_unused, version.group)):
                    self.index.link()
                    if all(map(self._is_unused, version.group)):  # its aliases are known now
                        version.release()

    def _is_unused(self, version: CellVersion) -> bool:
        result, last = version.origin, self.index.version(version.resource, None)
        if version in (self.namespace.published.get(version.name), last):
            return False
        if (self.active and result.remade) or kind_of(version.peek()) in CHEAP:
            return False
        if version.load is None:  # letting go would mean running its cell again
            if self.active or (result.trace.external and not (last and last.is_deleted)):
                return False
            for cell in self.cells[result.cell.position + 1 :]:
                if (
                    _may_read(cell, version)
                    and self.index.version(version.resource, cell) is version
                ):
                    return False
        return not any(c.is_live and not c.walk.is_weak for c in version.children or ())


def _may_read(cell: Cell, version: CellVersion) -> bool:
    """Whether a run may yet execute this cell, and have it read the version's variable."""
    result, names = cell.result, cell.source.names
    if result is None:
        return bool(cell.name)
    reads = version.resource in result.inputs or version.name in names.reads
    return result.from_task and reads and version.name not in names.deletes
