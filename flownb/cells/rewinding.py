"""Winds an unknown library back, before a cell that has changed it runs again.

The changes of that cell and of all that ran after it are undone together, and those cells run
again. That is done only if nothing which they made lives on: a counter that is wound back under a
living object would give its number twice.
"""

import time
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from itertools import filterfalse, takewhile

from flownb.cells.cell import Cell, CellEvent, CellVersion, Result
from flownb.cells.input_guard import InputGuard
from flownb.cells.lingering import ADDS
from flownb.cells.notebook import LibraryUse, Notebook
from flownb.cells.prediction import predict
from flownb.engine.access import Kind, of_kind
from flownb.engine.reasons import Code
from flownb.tracing.library_state import Snapshot, undo
from flownb.tracing.trace import Trace
from flownb.values.libraries import library_of, unknown_among

QUICK_SECONDS = 10


def watch(cell: Cell, notebook: Notebook) -> dict[str, Snapshot]:
    """Cells that may change the same library never overlap, so a change is this one's doing."""
    prediction = predict(cell, notebook)
    services = {service.name for service in of_kind(Kind.SERVICE, prediction.access.changes)}
    try:
        return {name: Snapshot(name) for name in unknown_among(prediction.libraries & services)}
    except Exception:  # an object refuses to be looked at, or a thread is changing it
        return {}


def record(attempt: InputGuard, snapshots: dict[str, Snapshot]) -> None:
    for library, snapshot in snapshots.items():
        uses = attempt.notebook.library_uses.setdefault(library, [])
        if _has_reached_outside(attempt.trace, attempt.inputs.values()):
            uses.clear()  # its record of a connection or a process must stay true
            continue
        with suppress(Exception):
            if changes := snapshot.changes():
                uses.append(LibraryUse(attempt.cell, attempt.started, changes))


def left_state_in(attempt: InputGuard) -> str:
    """Return a library in which an attempt may have left state that a new kernel would lack.

    Compiled code may hold some too, so a quick cell always counts.
    """
    cell, notebook = attempt.cell, attempt.notebook
    if cell.each or not attempt.prediction.acts_unseen or attempt.trace.was_seen_outside:
        return ""
    for library in unknown_among(attempt.prediction.libraries - notebook.connected):
        has_changed = any(use.cell is cell for use in notebook.library_uses.get(library, ()))
        if has_changed or time.time() - attempt.started < QUICK_SECONDS:
            return library
    return ""


def overridden_setters(cell: Cell, notebook: Notebook) -> Iterator[tuple[Cell, str]]:
    """Yield each cell above, with its call, whose option a cell below has since set anew.

    Compiled code may hold the option, so only making that call again brings it back.
    """
    reached = predict(cell, notebook).libraries
    if not unknown_among(reached):
        return
    setters = sorted(notebook.index.setters, key=lambda setter: setter.position)
    calls = {
        setter: {c for c in predict(setter, notebook).setters if c.partition(".")[0] in reached}
        for setter in setters
    }
    for upper in (setter for setter in calls if setter.position < cell.position):
        later = (c for c in calls if c.position > cell.position and c.made_at > upper.made_at)
        common = calls[upper] & {call for lower in later for call in calls[lower]}
        is_dear = (
            upper.is_kept or upper.each or not upper.result or upper.result.trace.was_seen_outside
        )
        if (replaced := sorted(filterfalse(ADDS.search, common))) and not is_dear:
            yield upper, replaced[0]


def wind_back(cell: Cell, notebook: Notebook, has_run: Container[Cell]) -> None:
    _close_files(cell, notebook, has_run)
    used = predict(cell, notebook).libraries & notebook.library_uses.keys()
    for library in used:
        if not any(library in predict(other, notebook).libraries for other in notebook.in_use):
            _wind_back(library, cell, notebook, has_run)


def _close_files(cell: Cell, notebook: Notebook, has_run: Container[Cell]) -> None:
    """Many libraries refuse to open a file that this cell, or a task below, has left open."""
    written = {path for path, may_write in predict(cell, notebook).suspects.items() if may_write}
    for other in [c for c in notebook.opened if c in notebook and c.position >= cell.position]:
        is_next = other.name and other not in has_run and not other.is_kept
        if other is cell or (is_next and written & predict(other, notebook).suspects.keys()):
            opened = [file for held in notebook.opened.pop(other) if (file := held()) is not None]
            for file in opened:
                with suppress(Exception):  # it has been closed
                    file.close()
            if opened and other is not cell:
                reason = Code.LIBRARY_USED_ABOVE(cell.label, library_of(type(opened[0])))
                notebook.apply(other, CellEvent.INVALIDATED, reason)


def _wind_back(library: str, cell: Cell, notebook: Notebook, has_run: Container[Cell]) -> None:
    uses = notebook.library_uses[library]
    above = list(takewhile(lambda u: u.cell in notebook and u.cell.position < cell.position, uses))
    notebook.library_uses[library], undone = above, uses[len(above) :]
    if not undone:
        return
    since = {
        other: result
        for other in notebook.cells
        if (result := other.result) and result.finished >= undone[0].started and other is not cell
        if (other.name or _holds_objects(result)) and library in predict(other, notebook).libraries
    }
    for other, result in since.items():
        is_dear = other.is_kept or _has_reached_outside(result.trace, result.outputs.values())
        is_next = other.name and other.position > cell.position and other not in has_run
        if is_dear or other.each or not is_next:
            return
    if undo([change for use in undone for change in use.changes]):
        reason = Code.LIBRARY_USED_ABOVE(cell.label, library)
        for other in since:
            notebook.apply(other, CellEvent.INVALIDATED, reason)


def _holds_objects(result: Result) -> bool:
    return any(not r.is_variable or v.info.kind != "fixed" for r, v in result.outputs.items())


def _has_reached_outside(trace: Trace, versions: Iterable[CellVersion | None]) -> bool:
    clients = (v for v in versions if v and v.resource.is_variable and "client" in v.info.traits)
    return trace.was_seen_outside or any(clients)
