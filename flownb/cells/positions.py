"""The order of cells: as in the saved notebook where that has them, else as first executed."""

import builtins
import json
from pathlib import Path

from flownb.cells.cell import Cell
from flownb.cells.index import VersionIndex

_BUILTINS = frozenset(dir(builtins))


class SavedNotebook:
    """What the notebook's file says about its cells."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.places: dict[str, int] = {}  # code cells, by id
        self.prose: set[str] = set()  # the other cells
        self.tagged: set[str] = set()  # as holding the parameters
        self.tasks: set[str] = set()
        self.time = 0.0
        self._known: set[str] = set()
        self._stamp: object = None

    def has_lost(self, cell_id: str) -> bool:
        """Whether a cell that the file once had has gone from it."""
        return cell_id in self._known and cell_id not in self.places

    def refresh(self) -> bool:
        """Read the file if it has changed. One that is missing or half-written changes nothing."""
        if self.path is None:
            return False
        try:
            status = self.path.stat()
            if (status.st_mtime_ns, status.st_size) == self._stamp:
                return False
            self._stamp = (status.st_mtime_ns, status.st_size)
            cells = [cell for cell in json.loads(self.path.read_bytes())["cells"] if "id" in cell]
            code = [cell for cell in cells if cell["cell_type"] == "code"]
            tagged = {
                c["id"] for c in code if "parameters" in c.get("metadata", {}).get("tags", ())
            }
        except (OSError, ValueError, KeyError, TypeError):
            return False
        self.places = {cell["id"]: place for place, cell in enumerate(code)}
        self.prose, self.tagged = {cell["id"] for cell in cells} - self.places.keys(), tagged
        self.tasks = {cell["id"] for cell in code if "%%task" in "".join(cell.get("source", ""))}
        self.time = status.st_mtime
        self._known |= self.places.keys()
        return True

    def allows_last(self, cells: list[Cell]) -> bool:
        """Whether the last of these cells, which is new, can stay at the end, as nearly all do."""
        places, new = self.places, cells[-1]
        before = (places[cell.id] for cell in reversed(cells[:-1]) if cell.id in places)
        return new.id not in places or next(before, -1) <= places[new.id]


def in_order(cells: dict[str, Cell], saved: SavedNotebook, index: VersionIndex) -> list[Cell]:
    """Sort cells that are given by id, in the order of their first execution."""
    places = saved.places
    keys: dict[Cell, tuple[int, ...]] = {}
    furthest = -1
    for number, cell in enumerate(cells.values()):
        # An unsaved cell follows all that had been executed before it.
        host = cells.get(cell.id.partition("\0")[0], cell) if cell.function else cell
        furthest = max(furthest, places.get(cell.id, -1))
        own = (places[cell.id], 0) if cell.id in places else (furthest, number + 1)
        keys[cell] = (*keys[host], number) if host in keys else own
    return _with_definitions_first(sorted(keys, key=keys.__getitem__), places, index)


def _with_definitions_first(
    cells: list[Cell], places: dict[str, int], index: VersionIndex
) -> list[Cell]:
    """Where order is only guessed, a task follows the first cell that defines a name it needs."""
    number = {cell: n for n, cell in enumerate(cells)}
    defined = {resource.name for resource in index.base.outputs if resource.is_variable}
    done: dict[Cell, None] = {}
    for first in cells:
        stack = [first] if first not in done and first.name else []
        while stack:
            cell = stack[-1]
            missing = (name for name in needs(cell) if name not in defined)
            writers = (min(index.binders(n), key=number.__getitem__, default=cell) for n in missing)
            guessed = (
                w for w in writers if cell.id not in places or w.id not in places or cell.function
            )
            writer = next((w for w in guessed if w not in done and w not in stack), None)
            if writer:
                stack.append(writer)
            else:
                done[stack.pop()] = None
                defined.update([cell.name] if cell.each else cell.source.names.binds)
        done[first] = None
        defined.update(first.source.names.binds)
    return list(done)


def needs(cell: Cell) -> set[str]:
    names = cell.source.names
    needs = {name for name in names.reads if name not in names.binds and name not in _BUILTINS}
    if cell.each:
        needs -= cell.each.target.names.binds.keys()
        needs |= cell.each.collection.names.reads.keys() - _BUILTINS
    return needs
