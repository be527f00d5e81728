"""What local modules did when they were imported, which Python does only once in a process.

A cell that imports one again gets the seeds that it set, and reloads it if its data has changed.
"""

import sys
from functools import partial
from importlib import import_module, reload
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from flownb.cells.cell import Cell
from flownb.cells.notebook import Notebook
from flownb.engine.access import NUMPY_RANDOM, RANDOM, Resource
from flownb.tracing import state
from flownb.tracing.trace import Trace
from flownb.tracing.tracer import traced


class Import(NamedTuple):
    trace: Trace
    seeds: dict[Resource, Any]  # the states that it left


_imports: WeakKeyDictionary[ModuleType, Import] = WeakKeyDictionary()


def generators() -> dict[Resource, Any]:
    return {generator: state.get(generator) for generator in (RANDOM, NUMPY_RANDOM)}


def record(name: str, trace: Trace, before: dict[Resource, Any]) -> None:
    """Note what importing a module has just done. `before` is what `generators` gave."""
    moved = {g: now for g, now in generators().items() if state.has_moved(g, before[g], now)}
    if name in sys.modules and (moved or trace.reads):
        _imports[sys.modules[name]] = Import(trace, moved)


def load(name: str) -> ModuleType:
    module = sys.modules.get(name)
    if module and not (module in _imports and _imports[module].trace.changed_file(())):
        return module
    before = generators()
    call = partial(reload, module) if module else partial(import_module, name)
    record(name, traced(Trace(), call)[1], before)
    return sys.modules[name]


def made_by(cell: Cell, notebook: Notebook) -> dict[str, Import]:
    """Return the noted imports that this cell is the first on the page to make."""
    loaded = {name: sys.modules.get(name) for name in cell.source.packages if _imports}
    return {
        name: _imports[module]
        for name, module in loaded.items()
        if module and module in _imports
        if not any(name in upper.source.packages for upper in notebook.cells[: cell.position])
    }


def seeds_of(cell: Cell, notebook: Notebook) -> dict[Resource, Any]:
    return {g: left for made in made_by(cell, notebook).values() for g, left in made.seeds.items()}
