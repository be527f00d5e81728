"""The notebook's cells in order, and which version of a name each one sees."""

import builtins
import os
import threading
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flownb.cells import positions
from flownb.cells.cell import Cell, Section
from flownb.cells.module_state import Originals
from flownb.cells.namespace import Namespace
from flownb.cells.source import Source
from flownb.cells.versions import CHEAP, Bundle, Record, can_share, family, link_plain
from flownb.engine.errors import FlowError, suggest
from flownb.values.info import kind_of

if TYPE_CHECKING:
    from flownb.cells.work import CellWork

FILE = "\0"  # before a path, in the index of who writes what


class Book:
    def __init__(
        self, namespace: dict[str, Any], hidden: Mapping[str, Any], path: Path | None, folder: Path
    ) -> None:
        self.namespace = namespace
        self.space = Namespace(self, namespace, hidden)
        self.folder = folder  # of the store
        self.saved = positions.Saved(path)
        name = path and (
            path.relative_to(folder.parent) if path.is_relative_to(folder.parent) else path
        )
        # Notebooks whose path is unknown cannot be told apart, so none resumes another's run.
        self.section = Section(name.as_posix()) if name else Section("notebook", resume=False)
        self.lock = threading.RLock()
        self.cells: list[Cell] = []  # by position
        self.by_id: dict[str, Cell] = {}  # in order of first execution
        self.base = Cell("", Source("", []), title="an earlier cell", position=-1)
        self.base.record = Record(self.base)
        self.active: CellWork | None = None
        self.finished: CellWork | None = None  # the last run, until it has been shown
        self.closed = False
        self.executing: Cell | None = None
        self.extra_outputs: dict[str, Any] = {}  # of the executing cell: its function tasks' code
        self.params: dict[str, Any] = {}
        self.fixed_params: dict[str, Any] = {}  # from the command line, so for every run
        self.has_run = False
        self.resumed_since: float | None = None
        self.installed: dict[str, Bundle] = {}  # the version that each setting has in the process
        self.originals = Originals()
        self.setters: list[Cell] = []  # the cells that changed a setting
        self.awaited: set[str] = set()  # names that a task needed before any cell bound them
        self.unlinked: list[Record] = []
        self._writers: dict[str, list[Cell]] = {}  # by their records
        self._binders: dict[str, list[Cell]] = {}  # by their source

    @property
    def tasks(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.name]

    def has_tasks(self) -> bool:
        return any(cell.name for cell in reversed(self.cells))

    def section_for(self, cell_id: str | None) -> Section:
        """That of a cell which is about to be added."""
        self.drop_departed()
        places = self.saved.places
        place = places.get(cell_id or "", len(places))
        above = [cell for cell in self.cells if cell.opens and places.get(cell.id, -1) < place]
        return above[-1].opens or self.section if above else self.section

    def drop_departed(self) -> None:
        """Nothing tells a kernel that a cell has become Markdown, nor in some editors that it was
        deleted, but the saved notebook does."""
        if self.saved.refresh():
            self.reorder()
        for cell in list(self.cells):
            host = cell.id.partition("\0")[0]
            gone = host in self.saved.prose or self.saved.has_lost(host)
            if gone and cell.executed_at < self.saved.time:
                self.remove(cell)

    def task(self, name: str, flow: str) -> Cell:
        found = [cell for cell in self.cells if cell.name == name]
        if not found:
            raise FlowError(
                f'there is no task "{name}".{suggest(name, (c.name for c in self.tasks))}'
            )
        return next((cell for cell in found if cell.section.flow == flow), found[-1])

    def add(self, cell: Cell) -> None:
        self.by_id[cell.id] = cell
        cell.position = len(self.cells)
        last = self.cells[-1] if self.cells else None
        cell.section = (last.opens or last.section) if last else self.section
        self.cells.append(cell)
        self._index(cell)
        if self.saved.refresh() or not positions.belongs_last(cell, self):
            self.reorder()

    def rewrite(self, cell: Cell, source: Source, **others: Any) -> None:
        """The cell was executed again, perhaps with other code or other attributes."""
        old, bound = cell.source, {*bound_names(cell)}
        self._unindex(cell)
        vars(cell).update(others, source=source, reach=None)
        self._index(cell)
        self.unsettle(cell, bound | {*bound_names(cell)})
        if self.saved.refresh() or (cell.id not in self.saved.places and old.text != source.text):
            self.reorder()

    def remove(self, cell: Cell) -> None:
        self.set_record(cell, None)
        self._unindex(cell)
        del self.by_id[cell.id]
        if cell.view:
            cell.view.close()
        for other in self.cells:
            other.follows.pop(cell, None)
        self.reorder()

    def _index(self, cell: Cell) -> None:
        for name in bound_names(cell):
            self._binders.setdefault(name, []).append(cell)
        if cell.name:
            self.awaited.update(name for name in positions.needs(cell) if not self.binders(name))

    def _unindex(self, cell: Cell) -> None:
        for name in bound_names(cell):
            self._binders[name].remove(cell)

    def reorder(self) -> None:
        self.saved.refresh()
        cells = positions.in_order(self)
        moved = cells != self.cells
        self.cells, section = cells, self.section
        for position, cell in enumerate(cells):
            cell.position, cell.section = position, section
            section = cell.opens or section
            if moved:
                cell.reach, cell.calm = None, False

    def unsettle(self, cell: Cell, names: Collection[str]) -> None:
        """What the cells below were judged to do rested on these names, so judge them again."""
        cell.calm = False
        for lower in self.cells[cell.position + 1 :]:
            lower.calm = False
            if lower.reach and not lower.reach.consulted.isdisjoint(names):
                lower.reach = None

    def set_record(self, cell: Cell, record: Record | None) -> None:
        if cell.record and any(can_share(n, b) for n, b in cell.record.outputs.items()):
            self.link()  # while its objects are still there to be compared
        old, cell.record, cell.reach = cell.record, record, None
        for name in _written(old):
            self._writers[name].remove(cell)
        for name in _written(record):
            self._writers.setdefault(name, []).append(cell)
        self.setters = [other for other in self.setters if other is not cell]
        if record and any(":" in name for name in record.outputs):
            self.setters.append(cell)
        if record and not record.linked:
            self.unlinked.append(record)
        self.unsettle(cell, {*_written(old), *_written(record), *cell.source.names.binds})
        for bundle in set(old.outputs.values()) if old else ():
            bundle.retire()
        if old:
            old.last, old.inputs, old.output = None, {}, []

    def add_output(self, cell: Cell, name: str, value: object) -> Bundle:
        record = cell.record
        assert record is not None
        if name not in record.outputs and cell is not self.base:
            self._writers.setdefault(name, []).append(cell)
        bundle = record.outputs[name] = Bundle(record, {name: value})
        if not name.startswith("<"):
            self.unlinked += [record] if record.linked else []
            record.linked = False
        self.unsettle(cell, {name})
        return bundle

    def link(self) -> None:
        records, self.unlinked = self.unlinked, []
        for record in records:
            if record.cell.record is record:
                link_plain(record)

    def notice_reloads(self, *, running: bool = False) -> list[str]:
        """Returns the globals of the modules that have been loaded again since the last look."""
        names = self.originals.forget_reloaded(
            running=running or bool(self.active and self.active.turns)
        )
        for name in names:
            self.installed.pop(name, None)
        return names

    def files(self) -> list[str]:
        """Those that cells have written."""
        return [name[1:] for name, cells in self._writers.items() if cells and name[0] == FILE]

    def files_in(self, folder: str) -> list[str]:
        return [path for path in self.files() if os.path.dirname(path) == folder]

    def writers(self, name: str) -> list[Cell]:
        return self._writers.get(name, [])

    def binders(self, name: str) -> list[Cell]:
        return self._binders.get(name, [])

    def names(self) -> list[str]:
        assert self.base.record is not None
        written = (name for name, cells in self._writers.items() if cells and name[0] != FILE)
        return list(dict.fromkeys([*self.base.record.outputs, *written]))

    def version(self, name: str, at: Cell | None) -> Bundle | None:
        """The version that a cell sees, or without one, that which the last cell leaves."""
        writer = nearest(self.writers(name), at)
        if at is not None and writer is not None and writer.function and calls(at, name):
            writer = nearest(self.writers(name), writer)  # it wants the function, not its result
        record = (writer or self.base).record
        assert record is not None
        return record.outputs.get(name)

    def relatives(self, names: Iterable[str], at: Cell) -> dict[str, Bundle]:
        """These names, and all that a cell sees which share an object with one of them."""

        start = {b for name in names if name[0] != "<" and (b := self.version(name, at))}
        return {
            name: bundle
            for bundle in family_above(start, at)
            for name, held in bundle.record.outputs.items()
            if held is bundle and self.version(name, at) is bundle and not bundle.is_deleted(name)
        }

    def may_draw_in_background(self) -> bool:
        cells = list(self.active.nodes.of) if self.active else ()
        return any(cell.reach and cell.reach.conduct.draws for cell in cells)

    def let_go(self, names: Iterable[str] | None = None) -> None:
        """Release the versions that a lower cell has replaced and that no cell waits for."""
        held = self.active.held() if self.active else set()
        for name in self.names() if names is None else names:
            cells = self.writers(name)
            for cell in [self.base, *cells] if cells and name[0] != "<" else ():
                bundle = cell.record.outputs.get(name) if cell.record else None
                if bundle and bundle.objects and bundle not in held and self._is_spare(bundle):
                    self.link()
                    if self._is_spare(bundle):  # now that what shares its objects is known
                        bundle.release()

    def _is_spare(self, bundle: Bundle) -> bool:
        if self.active and bundle.record.called_back:
            return False
        for name, value in (bundle.objects or {}).items():
            if bundle in (self.space.published.get(name), self.version(name, None)):
                return False
            if name[0] == "<" or kind_of(value) in CHEAP:
                return False
            if bundle.load is None:  # letting go would mean running its cell again
                deleted = (last := self.version(name, None)) is not None and last.is_deleted(name)
                if self.active or (bundle.record.effects.external and not deleted):
                    return False
                readers = (
                    c for c in self.cells[bundle.record.cell.position + 1 :] if _may_rerun(c)
                )
                if any(_reads(c, name) and self.version(name, c) is bundle for c in readers):
                    return False
        return not any(child.objects for child in bundle.children)


def family_above(bundles: Iterable[Bundle], cell: Cell) -> set[Bundle]:
    return family(bundles, lambda b: b.record.cell.position < cell.position and b.is_current())


def nearest(cells: Iterable[Cell], at: Cell | None) -> Cell | None:
    """The lowest of these cells that is above `at`."""
    best = None
    for cell in cells:
        if (at is None or cell.position < at.position) and (
            not best or cell.position > best.position
        ):
            best = cell
    return best


def bound_names(cell: Cell) -> Collection[str]:
    if cell.options.shared and not cell.each:
        return [name for name in cell.source.names.binds if name not in cell.options.shared]
    return [cell.name] if cell.each else cell.source.names.binds


def is_builtin(name: str) -> bool:
    return name in vars(builtins) or name.startswith("__") or name == "get_ipython"


def _written(record: Record | None) -> list[str]:
    return [*record.outputs, *(FILE + path for path in record.effects.writes)] if record else []


def calls(cell: Cell, name: str) -> bool:
    return any(call.chain == (name,) for call in cell.source.actions.calls)


def _may_rerun(cell: Cell) -> bool:
    return bool(cell.name or (cell.record and cell.record.from_task))


def _reads(cell: Cell, name: str) -> bool:
    if name in cell.source.names.deletes:
        return cell.record is None
    return cell.record is None or name in cell.record.inputs or name in cell.source.names.reads
