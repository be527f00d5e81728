"""Runs a task cell once more on the kernel's own thread, and lets its error through."""

import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from flownb.cells.attempt import CellAttempt
from flownb.cells.cell import Cell
from flownb.cells.keys import key_of
from flownb.cells.notebook import Notebook
from flownb.cells.process_state import install_settings
from flownb.engine.errors import TaskError
from flownb.flow.items import split
from flownb.lanes.job import awaited


def debug(cell: Cell, item: str | None, notebook: Notebook) -> None:
    """Run the cell, or one of its items. Nothing is recorded or stored."""
    if item is not None and not cell.each:
        raise TaskError(f'task "{cell.name}" has no items.')
    call: Any = SimpleNamespace()
    with notebook.lock:
        attempt = CellAttempt(cell, key_of(cell, notebook), "sync", notebook)
        attempt.load_inputs(attempt)
    try:
        with notebook.lock:
            attempt.set_up(install_settings(cell, notebook))
            if cell.each:
                attempt.program.shows_value = True
                attempt.give_item(call, _choose(cell, item, attempt.collection()))
            else:
                attempt.give(call, attempt.trace)
        if inspect.iscoroutine(result := call.fn(*call.args)):
            awaited(result)
    finally:
        with notebook.lock:
            attempt.observe(())
            notebook.publish()


def _choose(cell: Cell, item: str | None, collection: object) -> object:
    """Return the item of this value or key, else of this number, or else the first that failed."""
    values = split(cell.name, collection)
    if item is None:
        return values[cell.failed_item]
    for labels in (values, collection if isinstance(collection, Mapping) else ()):
        for value, label in zip(values, labels, strict=False):
            if isinstance(label, str | int | float) and str(label) == item:
                return value
    if item.isdigit() and int(item) < len(values):
        return values[int(item)]
    raise TaskError(f'task "{cell.name}" has no item {item!r} among its {len(values)}.')
