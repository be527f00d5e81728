"""A notebook's present results, as the history keeps them."""

import ast
from collections.abc import Mapping
from typing import Any

from flownb.cache.entry import CacheEntry
from flownb.cache.history import Outcome, shown, small
from flownb.cells.cell import Cell, Result
from flownb.cells.notebook import Notebook
from flownb.cells.parameters import assigned
from flownb.cells.staleness import root_causes
from flownb.flow.past_run import variables_in


def outcome_of(notebook: Notebook, replayed: Mapping[Cell, CacheEntry] = {}) -> Outcome:
    """A cell without a valid stored result is a step too, as it hides the variables above it."""
    found, stale = Outcome(), root_causes(notebook, {})
    for cell in notebook.cells:
        result = cell.result if cell.is_fresh and cell not in stale else None
        step: dict[str, Any] = {"cell": cell.title or cell.label, "names": cell.bound_names}
        if defaults := _defaults(cell):
            step["defaults"] = defaults
        if cell.name:
            step |= {"task": cell.name, "implicit": cell.is_implicit}
        if result:
            step |= {"names": result.written_names, "value": result.value_name, **result.stored}
            step |= {} if cell.name else _plain_values(result)
            found.small |= _small_value(cell, result)
        elif entry := replayed.get(cell):
            names = [name for group in entry.info["groups"] for name in variables_in(group)]
            step |= {"names": names, "value": "".join(cell.bound_names[-1:]), "row": entry.id}
        found.steps += [step] * bool(step["names"] or cell.name)
    return found


def _defaults(cell: Cell) -> dict[str, str]:
    """Return the constants that `-p` could replace."""
    given = ((name, statement.value) for name, statement in assigned(cell.source.body).items())
    return {name: shown(name, v.value) for name, v in given if isinstance(v, ast.Constant)}


def _small_value(cell: Cell, result: Result) -> dict[str, Any]:
    is_computed = result.stored and result.inputs
    values = (v.peek() for v in result.outputs.values() if v.name == result.value_name)
    name = result.value_name if cell.is_implicit else cell.name
    return small(name, next(values, None)) if is_computed else {}


def _plain_values(result: Result) -> dict[str, Any]:
    """A plain cell stores nothing, but its numbers and imports are cheap, and hold no secret."""
    live = {r.name: version.peek() for r, version in result.outputs.items() if r.is_variable}
    imports = result.source.summary.imports if result.source else {}
    return {
        "plain": {
            name: v for name, v in live.items() if type(v) in (bool, int, float) and small(name, v)
        },
        "imports": {name: imports[name] for name in imports.keys() & live.keys()},
    }
