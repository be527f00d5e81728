"""Calls that have changed a library where flownb can neither read the change nor undo it.

Such a call holds for the whole process, also for the cells above it and after it is deleted.
"""

import re
from collections.abc import Iterator

from flownb.analysis.effects import SETS, Prediction
from flownb.analysis.paths import ANYTHING
from flownb.analysis.summary import Call
from flownb.cells.cell import Cell
from flownb.cells.notebook import LibraryCall, Notebook
from flownb.cells.prediction import info_at, predict
from flownb.engine.access import Kind, Resource
from flownb.tracing.state import CALLED, globals_beside

ADDS = re.compile(r"\.(add|register)\w*$", re.IGNORECASE)  # so a later call replaces nothing


def record(
    functions: list[str], digest: str, cell: Cell, notebook: Notebook, changed: set[Resource]
) -> Iterator[Resource]:
    """Note that a cell's statements with this digest have called these, to this effect."""
    elsewhere = changed - globals_beside(functions).keys()
    prediction = predict(cell, notebook)
    for function in functions:
        name, is_setter = function.rpartition(".")[2], _is_setter(function, prediction)
        calls = [call for call in cell.source.summary.calls if call.name == name]
        is_setter &= not (calls and all(_is_confined(call, cell, notebook) for call in calls))
        options = frozenset(_options(function, digest, calls))
        resource = Resource(Kind.SETTING, f"{function} {digest}", CALLED)
        was_seen = bool(elsewhere) or not changed.isdisjoint(globals_beside([function]))
        was_seen |= function in prediction.settings  # which are read back
        call = LibraryCall(function, options, is_setter, was_seen)
        notebook.library_calls.setdefault(resource, call)
        yield resource


def _is_setter(function: str, prediction: Prediction) -> bool:
    return function in prediction.setters or bool(SETS.match(function.rpartition(".")[2]))


def _is_confined(call: Call, cell: Cell, notebook: Notebook) -> bool:
    """Whether it holds for a `with` block, or for an object, as in `set_props(model, props)`."""
    kinds = (info_at(link.root, cell, notebook).kind for link in call.arguments.get(0, ()))
    return call in cell.source.summary.entered or (1 in call.arguments and "object" in kinds)


def _options(function: str, digest: str, calls: list[Call]) -> Iterator[object]:
    """Yield what is set through a function, as in `set(option=1)` or `set("option", 1)`."""
    for call in calls:
        yield from (place for place in call.arguments if isinstance(place, str))
        if (0 if ADDS.search(function) else 1) in call.arguments:
            first = call.texts.get(0, ANYTHING)
            yield digest if first == ANYTHING else first


def _made(cell: Cell, notebook: Notebook, *, above: bool) -> list[LibraryCall]:
    """Return the calls that have gone to the cell's libraries, from the cells above it or not."""
    if not notebook.library_calls:
        return []
    results = (c.result for c in notebook.index.setters if c.position < cell.position)
    wanted = {resource for result in results if result for resource in result.outputs}
    reached = predict(cell, notebook).libraries
    return [
        call
        for resource, call in notebook.library_calls.items()
        if (resource in wanted) == above and call.function.partition(".")[0] in reached
    ]


def heeded(cell: Cell, notebook: Notebook) -> list[LibraryCall]:
    """Return the calls that the cell may heed, although top to bottom it would not."""
    prediction = predict(cell, notebook)
    own = prediction.procedures | prediction.setters
    others = _made(cell, notebook, above=False)
    return [call for call in others if not (call.was_seen or call.function in own)]


def in_force(cell: Cell, notebook: Notebook) -> str:
    """Return a setter among those that no call above replaces, if the cell computes anything."""
    for call in (call for call in heeded(cell, notebook) if call.is_setter):
        summary = cell.source.summary
        computes = any(not each.discarded for each in summary.calls)
        computes |= bool(cell.source.names.binds.keys() - summary.imports.keys())
        above = _made(cell, notebook, above=True)
        again = [other.options for other in above if other.function == call.function]
        if computes and not (again and call.options <= frozenset().union(*again)):
            return call.function
    return ""


def to_remake_first(cell: Cell, notebook: Notebook) -> Iterator[tuple[Cell, str]]:
    """Yield each task above that could not be run any more, once this cell has called its setter.

    Those are the ones that were reused without some of their values.
    """
    prediction = predict(cell, notebook)
    called = prediction.procedures | prediction.setters
    for function in sorted(f for f in called if _is_setter(f, prediction)):
        for upper in notebook.cells[: cell.position]:
            if not (result := upper.result) or result.finished or upper.each or upper.is_kept:
                continue
            variables = (v for r, v in result.outputs.items() if r.is_variable)
            is_partial = any(not (v.is_live or v.load or v.is_deleted) for v in variables)
            uses_it = function.partition(".")[0] in predict(upper, notebook).libraries
            if is_partial and uses_it and not result.trace.was_seen_outside:
                yield upper, function
