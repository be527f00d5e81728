"""Showing a notebook's stored output again without loading or importing anything.

A key needs the values above it, and so their libraries. A *chain* does not: it is a digest of a
cell's code, and of the code and the stored result of every cell above it. A result that was valid
under a chain is valid under it again, if the files and variables that it read are unchanged.
Such a cell is *deferred*: its output is shown, and its values come when something needs them.
"""

import os
import sys
from contextlib import suppress

from flownb.cache.cache import Cache
from flownb.cache.entry import CacheEntry
from flownb.cache.keys import hashed_name
from flownb.cache.rules import ReusePolicy
from flownb.cache.store import open_store
from flownb.cells.cell import Cell
from flownb.cells.notebook import Notebook
from flownb.flow.version import Lost
from flownb.values.digests import digest_of


class Replays:
    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._top: tuple[list[object], str] | None = None  # the plain cells' results, and a digest
        self._chain = ""
        self.deferred: dict[Cell, CacheEntry] = {}

    def defer(self, cell: Cell) -> CacheEntry | None:
        """Return a cell's result, if the tasks above it are all deferred and its chain is known."""
        notebook, deferred = self._notebook, self.deferred
        above = [other for other in self._cells() if other.position < cell.position]
        if notebook.has_run or cell in deferred or above != [*deferred]:
            return None
        before = self._chain if deferred else self._start(cell)
        if not (before and notebook.folder.exists()):
            return None
        cache = Cache(open_store(notebook.folder), cell.section.flow)
        chain, policy = _link(before, cell), ReusePolicy(cell.options.keep or cell.section.keep)
        if entry := cache.find_by_chain(chain, policy):
            deferred[cell], self._chain = entry, digest_of(chain, entry.id)
        return entry

    def take(self) -> list[Cell]:
        """Return the deferred cells, which are now to get their values."""
        cells = [cell for cell in self.deferred if cell in self._notebook and cell.name]
        self.deferred.clear()
        return cells

    def record(self) -> None:
        """Store the chains of the cells from the top down to the first that cannot have one."""
        from flownb.cells.staleness import stale_reason

        notebook, chains, cells = self._notebook, {}, self._cells()
        before = self._start(cells[0]) if cells else ""
        for cell in cells if before else ():
            result = cell.result
            if not (cell.every_cell and cell.is_fresh and result and "row" in result.stored):
                break
            # A local module's globals may come from anywhere, and only a key has their values.
            is_lasting = cell.is_kept or not result.trace.snapshot
            is_valid = cell in notebook.verified or not stale_reason(cell, notebook)
            if result.modules or not (is_lasting and is_valid):
                break
            chains[chain := _link(before, cell)] = result.stored["row"]
            before = digest_of(chain, result.stored["row"])
        if chains:
            open_store(notebook.folder).keep_chains(chains)

    def _cells(self) -> list[Cell]:
        """Return the cells from the first task on, but for the plain ones that do nothing."""
        cells = self._notebook.cells
        first = next((cell.position for cell in cells if cell.name), len(cells))
        return [c for c in cells[first:] if c.name or c.source.uses_anything or c.bound_names]

    def _start(self, first: Cell) -> str:
        """Return a digest of all that the first task finds. Empty if that cannot be had."""
        notebook, index = self._notebook, self._notebook.index
        above = notebook.cells[: first.position]
        results: list[object] = [cell.result for cell in above]
        if self._top is None or self._top[0] != results:
            self._top = results, ""
            visible = (index.version(resource, first) for resource in index.resources())
            # What a setting was before any cell changed it is noted only once a cell does.
            given = (
                v for v in visible if v and (v.resource.is_variable or v.origin is not index.base)
            )
            with suppress(Lost):
                values = sorted((hashed_name(v.resource), v.digest) for v in given)
                code = [cell.source.digest for cell in above if cell.source.uses_anything]
                self._top = results, digest_of(values, code, sys.version, _installed())
        return self._top[1]


def _link(before: str, cell: Cell) -> str:
    return digest_of(before, cell.section.flow, cell.code, repr(cell.options), cell.section.keep)


def _installed() -> list[str]:
    """Return each package with its version, as the folders on the path name them."""
    names = []
    for folder in sys.path:
        with suppress(OSError):
            names += sorted(name for name in os.listdir(folder or ".") if name.endswith("-info"))
    return names
