"""What must run again before a cell repeats its write to a database, which keeps the old one.

That is the cell above which empties what is written to, and the writers between. Without such a
cell, Run All would add to the old content too.
"""

import re
from collections.abc import Callable
from functools import partial

from flownb.analysis.effects import OUTSIDE_READ
from flownb.cells.cell import Cell
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import info_at, predict
from flownb.engine.access import DATABASE, Kind, Resource
from flownb.values.libraries import unknown_among

_EMPTIES_TABLE = re.compile(
    r"(?:^|;)\s*(?:drop table(?: if exists)?|truncate(?: table)?|create or replace table|"
    r"delete from(?=\s+\S+\s*(?:;|$)))\s+(?:\w+\.)?\W?(\w+)"
)
_EMPTIES_OBJECT = re.compile(r"(clear|drop|purge|reset|truncate)(_all|_tables)?|flush(all|db)")
_OPENS_AFRESH = {"overwrite", "recreate"}  # keywords


def earlier_writers(cell: Cell, notebook: Notebook) -> list[Cell]:
    if not cell.made_at:
        return []
    prediction, summary = predict(cell, notebook), cell.source.summary
    is_sql = summary.writes_sql or prediction.members & {"commit()", "to_sql()"}
    if is_sql and DATABASE in prediction.access.writes:
        named = {"*", *map(str.lower, prediction.words)}
        return _chain(cell, DATABASE, lambda other: bool(named & _emptied_tables(other)), notebook)
    for name in cell.source.names.reads if _is_for_effect(cell) else ():
        reached = unknown_among(info_at(name, cell, notebook).libraries)
        for library in notebook.connected.intersection(reached):
            store = Resource(Kind.SERVICE, library)
            if chain := _chain(cell, store, partial(_empties, name, summary.strings), notebook):
                return chain
    return []


def _chain(
    cell: Cell, store: Resource, empties: Callable[[Cell], bool], notebook: Notebook
) -> list[Cell]:
    chain = [cell]
    for upper in reversed(notebook.cells[: cell.position]):
        if empties(chain[0]):
            break
        theirs = predict(upper, notebook)
        writes = store in theirs.access.writes or bool(_emptied_tables(upper))
        writes |= store != DATABASE and _is_for_effect(upper)
        if upper.result and writes and store in theirs.services:
            chain.insert(0, upper)
    services = {service for c in chain for service in predict(c, notebook).services}
    is_dear = services - {store, DATABASE} or any(c.each or c.is_kept for c in chain)
    if is_dear or not empties(chain[0]):
        return []
    return [other for other in chain if other.made_at < cell.made_at]


def _is_for_effect(cell: Cell) -> bool:
    summary = cell.source.summary
    calls = (call for call in summary.calls if call.discarded and call.receiver)
    return bool(summary.stored_into) or any(not OUTSIDE_READ.fullmatch(c.name) for c in calls)


def _empties(name: str, parts: set[str], cell: Cell) -> bool:
    """Whether a cell opens an object afresh, or empties it or one of these parts of it."""
    summary = cell.source.summary
    for call in summary.calls:
        keywords = (k for k in _OPENS_AFRESH & call.texts.keys() if call.texts[k] == ("True",))
        if name in summary.derives and not call.discarded and any(keywords):
            return True
        is_part = any(link.root == name for link in call.receiver) and parts & summary.strings
        is_meant = call.chain[:-1] == (name,) or is_part
        if is_meant and call.discarded and _EMPTIES_OBJECT.fullmatch(call.name):
            return True
    return False


def _emptied_tables(cell: Cell) -> set[str]:
    """Return the tables that it drops or empties, in lower case, with "*" for a whole database."""
    summary = cell.source.summary
    found = {name for text in summary.strings for name in _EMPTIES_TABLE.findall(text.lower())}
    if "replace" in summary.strings and "if_exists" in summary.keywords:
        calls = (call for call in summary.calls if call.name == "to_sql")
        found |= {str(part).lower() for call in calls for part in call.texts.get(0, ())}
    found.discard("*")  # a name that is worked out
    is_removed = any(c.name == "unlink" or c.chain == ("os", "remove") for c in summary.calls)
    is_opened = not summary.members.isdisjoint(("connect()", "create_engine()"))
    is_whole = "drop_all()" in summary.members or (is_removed and is_opened)
    return found | {"*"} if is_whole else found
