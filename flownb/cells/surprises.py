"""What to do when a cell turns out to have touched more than its source showed.

The order is learned for next time. The cells concerned are done over, unless that would repeat an
outside effect: then the run fails, and names them.
"""

from collections.abc import Iterable
from typing import Any

from flownb.cells import ambient, currency
from flownb.cells.book import Book
from flownb.cells.cell import Cell
from flownb.cells.reach import Reach, reach_of
from flownb.cells.turn import Turn
from flownb.cells.versions import family
from flownb.engine.errors import FlowError
from flownb.flow.functions import REMOTE
from flownb.tracing import files
from flownb.tracing.files import shown
from flownb.tracing.trace import Effects
from flownb.values.info import NOTHING


def contested(cell: Cell, reach: Reach, other: Cell, theirs: Reach, book: Book) -> str | None:
    """A variable that one of the two may change in place while the other uses it."""
    for changer, changes, reader, reads in (
        (cell, reach.changes, other, theirs.reads),
        (other, theirs.changes, cell, reach.reads),
    ):
        for name in changes - {*changer.options.shared}:
            if (
                name[0] != "<"
                and (bundle := book.version(name, changer))
                and not family([bundle]).isdisjoint(book.version(n, reader) for n in reads)
            ):
                return name
    return None


def settle(turn: Turn, running: Iterable[Turn]) -> tuple[dict[str, Any], list[str]]:
    """See what an attempt changed. Returns the names it wrote in place, and the ambient ones."""
    cell = turn.cell
    changed = turn.changed()
    moved = [] if turn.lane in REMOTE else turn.watch.moved()
    written, spoiled = turn.use_up(changed)
    if not turn.disturbed:
        cell.changes_found = changed | {
            n for n in moved if turn.watch.inputs[n] or n not in ambient.GENERATORS
        }
    for other in running:
        through = [
            n
            for n, b in other.inputs.items()
            if b in spoiled and n not in other.cell.options.shared
        ]
        through += [n for n in moved if n in other.watch.names and n in cell.changes_found]
        if through and other.lane not in REMOTE:
            other.disturbed, turn.disturbed = (cell, through[0]), (other.cell, through[0])
            other.cell.changes_found.update(through)
            other.cell.reach = None
    # An alias that was still in the store missed the change; or it may not be this cell's at all.
    unloaded = [n for n, value in written.items() if value is NOTHING or n in turn.unverified]
    if unloaded and not turn.disturbed:
        turn.disturbed = (turn.inputs[unloaded[0]].record.cell, unloaded[0])  # type: ignore[union-attr]
    for name in moved:
        turn.book.installed.pop(name, None)
    cell.reach = None
    return written, moved


def abandon(turn: Turn) -> None:
    for bundle in family(b for name in turn.reach.changes if (b := turn.inputs.get(name))):
        bundle.release()


def share(turn: Turn) -> None:
    """A `--shared` variable has one version, which simply follows the live one."""
    book = turn.book
    for name in turn.cell.options.shared:
        if name in book.namespace:
            bundle = book.version(name, turn.cell) or book.add_output(book.base, name, None)
            bundle.overwrite(name, book.namespace[name])
            book.space.published[name] = bundle


def redo_or_fail(turn: Turn, effects: Effects) -> str:
    """Why a disturbed attempt is done over."""
    assert turn.disturbed is not None
    other, name = turn.disturbed
    why = f'`{name.strip("<>")}` changed in place while it and "{other.label}" were using it'
    if effects.external:
        turn.cell.must_run = why
        raise _cannot_redo(turn.cell, why, effects)
    return why


def refuse_repeat(cell: Cell, earlier: Turn | None, attempt: int, reason: str, book: Book) -> None:
    """Within one run, an outside effect happens once, unless a retry or the user asks for more."""
    if (
        earlier
        and attempt == 1
        and earlier.effects.external
        and earlier.started >= cell.executed_at
        and not all(
            currency.is_rewritten(path, cell, book) for path in earlier.effects.appends or [""]
        )
    ):
        writers = (
            b.record.cell.label
            for n in earlier.reach.reads
            if (b := book.version(n, cell)) and f"`{n}`" in reason
        )
        other = next(writers, None) or next((c.label for c in cell.follows), "")
        raise _cannot_redo(cell, reason + (f' (by "{other}")' if other else ""), earlier.effects)


def _cannot_redo(cell: Cell, why: str, effects: Effects) -> FlowError:
    return FlowError(
        f'task "{cell.label}" ran out of order: {why}. It is not done over by itself, because it '
        f"{effects.external}. The order is known now, so run again if that is safe; "
        "--after makes it last."
    )


def check_files(turn: Turn, effects: Effects, others: Iterable[Turn]) -> None:
    """Fail if a lower cell got to a file first, and what this one should have found is lost."""
    cell = turn.cell
    for other in others if effects.looks else ():
        if other.cell.position > cell.position and other.effects.writes:
            for (how, path), seen in effects.looks.items():
                before = other.effects.before.get(path)
                if before is None or currency.writer_above(path, cell, turn.book):
                    continue
                found = other.effects.appends.get(path, before) if how == "read" else before
                unseen = (
                    seen != files.MISSING
                    if found == files.MISSING
                    else how == "read" and currency.is_on_disk(path, seen)
                )
                earlier = cell.record.effects.looks.get((how, path), "") if cell.record else ""
                if unseen and not files.same(seen, earlier):
                    other.cell.follows[cell] = f"it reads {shown(path)}, which this cell writes"
                    raise FlowError(
                        f'task "{other.cell.label}" wrote {shown(path)} before '
                        f'"{cell.label}", which is above it, had read that file. '
                        f'Give "{other.cell.label}" --after {cell.label}.'
                    )


def failed_too_soon(cell: Cell, turn: Turn | None, book: Book) -> bool:
    """Whether a failure may come only of having run before, or beside, a cell that affects it."""
    if turn is None or cell.failure is None or turn.effects.external or turn.retried:
        return False
    turn.retried = bool(turn.disturbed or currency.outdated(cell.failure[0], book))
    if turn.retried:
        cell.failure = None
    return turn.retried


def outside_effect(cell: Cell, book: Book) -> str:
    """Why a plain cell is not executed again without asking."""
    assert cell.record is not None
    effects, uses = cell.record.effects, reach_of(cell, book).conduct.uses
    if effects.appends and effects.external.startswith("adds to"):
        return (
            ""
            if all(currency.is_rewritten(p, cell, book) for p in effects.appends)
            else effects.external
        )
    in_memory = effects.in_memory or any(b and b.stateful for b in cell.record.inputs.values())
    systems = [s for s in uses if not (in_memory and s == "a database")]
    return effects.external or (f"uses {systems[0]}" if systems else "")


def loose_ends(book: Book, flow: str) -> list[Cell]:
    """The plain cells without which a task's variable would not end as it does top to bottom."""
    found: dict[Cell, None] = {}
    for name in book.names():
        bundle = book.version(name, None)
        cell = bundle.record.cell if bundle else book.base
        if (
            not bundle
            or cell.name
            or cell is book.base
            or name[0] == "<"
            or cell.section.flow != flow
        ):
            continue
        used_up = bundle.objects is None and not bundle.is_deleted(name)
        if (used_up or any(writer.name for writer in book.writers(name))) and not outside_effect(
            cell, book
        ):
            found[cell] = None
            if used_up and not any(
                c.name and c.record is None for c in book.cells[cell.position :]
            ):
                cell.must_run = f"`{name}` was changed in place by a cell that no longer does so"
    return list(found)
