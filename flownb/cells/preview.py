"""What a run of cells would do, and why. Nothing runs, though stored results are taken up."""

import time
from typing import TYPE_CHECKING

from flownb.cache.keys import Key, changed_parts
from flownb.cache.results import NEW, Stale, describe
from flownb.cells import currency, filing
from flownb.cells.book import is_builtin, nearest
from flownb.cells.cell import Cell
from flownb.cells.each import EachTurn
from flownb.cells.order import VALUE
from flownb.cells.reach import reach_of
from flownb.cells.versions import Unavailable
from flownb.engine import events as ev
from flownb.flow import keeping
from flownb.flow.stored_items import StoredBatch

if TYPE_CHECKING:
    from flownb.cells.work import CellWork


def preview(work: "CellWork") -> list[ev.Event]:
    cells = work.needed()
    opened = ev.Opened(0.0, "", work.flow, work.options.workers, time.time(), preview=True)
    log: list[ev.Event] = [opened, ev.Planned(0.0, "", work.nodes.plan(cells, all_edges=True))]
    causes: dict[str, str] = {}
    for cell, edges in cells.items():
        ahead = [w for w in edges if w.kind == VALUE and work.nodes.name(w.cell) in causes]
        unknown = {name for wait in ahead for name in wait.carries.split(", ")}
        try:
            key, stale = _look(work, cell, unknown)
        except Unavailable:
            key, stale = Key(), Stale("an input has to be made again")
        upstream = [work.nodes.name(wait.cell) for wait in ahead]
        log += keeping.foresee(
            work.reusing.keeper_of(cell), work.nodes.name(cell), key, stale, upstream, causes
        )
    return log


def _look(work: "CellWork", cell: Cell, unknown: set[str]) -> tuple[Key, Stale]:
    book, reusing = work.book, work.reusing
    reach, keeper = reach_of(cell, book), reusing.keeper_of(cell)
    reason = currency.staleness(cell, book)
    if not reason and cell.record:
        return Key(), Stale(reusing.objection(cell, cell.record))
    if not cell.name or keeper is None or book.active:
        only_upstream = unknown and (reason == NEW or any(f"`{n}`" in reason for n in unknown))
        return Key(), Stale("" if only_upstream else reason)
    for name in sorted(cell.source.names.required & reach.reads.keys()) if not reach.alone else ():
        is_given = book.version(name, cell) or nearest(book.binders(name), cell) or name in unknown
        if not (is_given or is_builtin(name) or name in book.space.hidden):
            return Key(), Stale(f"it reads `{name}`, which no cell above defines")
    key = filing.key_of(cell, reach, book, unknown)
    if cell.each and not unknown:
        return key, Stale(_look_at_items(work, EachTurn(cell, reach, key, "sync", book)))
    if unknown:
        labels = [f"{kind}`{name}`" for name in unknown for kind in ("", "function ", "class ")]
        name = f"{cell.name}[" if cell.each else cell.name
        stale = keeper.results.explain(name, key, [*labels, "which inputs share objects"])
        if stale.earlier:  # what only the unknown inputs lead to is not known either
            kept = {part: d for part, d in stale.earlier.info["parts"].items() if part in key.parts}
            stale.earlier.info["parts"] = kept
            stale.reason = describe(changed_parts(kept, key.parts))
        return key, stale
    found = reusing.stored(cell, reach, key, reason)
    if isinstance(found, Stale):
        return key, Stale(found.reason or reason, found.earlier)
    return key, Stale("")


def _look_at_items(work: "CellWork", turn: EachTurn) -> str:
    try:
        turn.hold(work)
        turn.look_up(work, work.nodes.of[turn.cell])
    except Exception as error:
        return f"its items cannot be listed: {error}"
    assert isinstance(turn.batch, StoredBatch)
    if not turn.batch.why() and (record := turn.gather(0.0)[1]):
        work.accept(turn.cell, record)
    return turn.batch.why()
