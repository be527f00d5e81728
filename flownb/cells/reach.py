"""All that a cell may read, write and touch, as judged from its place in the notebook."""

import re
from dataclasses import dataclass, field

from flownb.analysis.conduct import Conduct
from flownb.analysis.habits import NUMPY_RANDOM, RANDOM
from flownb.analysis.judge import judge
from flownb.cells.book import Book, bound_names, nearest
from flownb.cells.cell import Cell
from flownb.tracing import settings
from flownb.values.info import UNKNOWN, Known


@dataclass(slots=True)
class Reach:
    conduct: Conduct
    reads: dict[str, None]  # in a steady order
    writes: set[str]
    sure: set[str]
    changes: set[str]  # in place. Generators and local modules' globals are here too
    shared: set[str]  # the names that must be in the real namespace while it runs
    consulted: set[str] = field(default_factory=set)  # the judgement rests on their values
    item_reads: set[str] = field(default_factory=set)  # what the body of an `--each` cell reads
    open_files: set[str] = field(default_factory=set)  # that it may write through an input
    alone: str = ""  # why nothing may overlap it
    sees_all: bool = False  # it may use any name at all
    only_binds: bool = False  # it can affect other cells through names alone
    private: bool = False  # it can run with a namespace of its own


def reach_of(cell: Cell, book: Book) -> Reach:
    if cell.reach is None:
        cell.reach = _judge(cell, book)
    return cell.reach


def is_unsettled(cell: Cell) -> bool:
    """Whether its record, if any, is known not to be the last word."""
    return bool(cell.record is None or cell.pending or cell.must_run)


def provide_last_value(cell: Cell, book: Book) -> None:
    """`_` is the last value that a cell above showed."""
    for upper in reversed(book.cells[: cell.position]) if "_" in cell.source.names.reads else ():
        if "_" in upper.source.names.binds or (
            upper.record and "_" in upper.record.outputs and not upper.name
        ):
            return
        if upper.name and upper.source.has_value and not upper.each:
            book.rewrite(upper, upper.source.giving_last())
            upper.pending = True
        elif upper.record and upper.record.last is not None:
            book.add_output(upper, "_", upper.record.last)
            return


def known_at(name: str, cell: Cell, book: Book) -> Known:
    bundle = book.version(name, cell)
    binder = nearest(filter(is_unsettled, book.binders(name)), cell)
    if binder and (bundle is None or binder.position >= bundle.record.cell.position):
        actions = binder.source.actions
        return Known(imported=actions.imports.get(name, ""), defined=actions.defines.get(name))
    bundle = bundle or (None if cell.name else book.space.published.get(name))
    return UNKNOWN if bundle is None or bundle.is_deleted(name) else bundle.known(name)


def _judge(cell: Cell, book: Book) -> Reach:
    source, names = cell.source, cell.source.names
    own = set(cell.each.target.names.binds) if cell.each else set()
    known: dict[str, Known] = dict.fromkeys(own, UNKNOWN)

    def lookup(name: str) -> Known:
        if name not in known:
            known[name] = known_at(name, cell, book)
        return known[name]

    quoted = sorted(source.actions.quoted - names.sure)
    reads = dict.fromkeys([*names.reads, *quoted])
    if any(call.name in ("query", "eval") for call in source.actions.calls):
        # The text of a query may be in a variable.
        texts = (repr(k.value) for k in map(lookup, list(reads)) if k.kind in ("fixed", "flat"))
        reads |= dict.fromkeys(re.findall(r"@([^\W\d]\w*)", " ".join(texts)))
    if source.unreadable:  # a magic's code is text, so any word in it may be a name
        reads |= dict.fromkeys(
            w for w in re.findall(r"[^\W\d]\w*", source.text) if _exists(w, book)
        )
    conduct = judge(source.actions, reads, lookup, book.namespace)
    # A global that the cell assigns before it touches any function is not read from above.
    holders = [
        bound for n, bound in names.reads.items() if known[n].definitions or known[n].defined
    ]
    already = frozenset.intersection(*holders) if holders else frozenset(names.sure)
    reads |= dict.fromkeys(sorted((conduct.through | conduct.binds) - already))
    if conduct.pickles:  # a pickle names its classes, and looks for them in the namespace
        upper = (other.source.actions.defines for other in book.cells[: cell.position])
        classes = {
            name for defines in upper for name, members in defines.items() if "" not in members
        }
        reads |= dict.fromkeys(sorted(classes - names.sure))
        conduct.through |= classes
    item_reads = reads.keys() - own
    if cell.each:
        collection = cell.each.collection
        through = judge(collection.actions, collection.names.reads, lookup, book.namespace).through
        reads = {name: None for name in reads if name not in own}
        reads |= dict.fromkeys([*collection.names.reads, *sorted(through)])
        conduct.through |= through

    unreadable = source.unreadable or (conduct.unreadable and f"`{conduct.unreadable}`")
    if unreadable:
        reads |= dict.fromkeys(_all_names(cell, book))
    reach = Reach(conduct, reads, {*bound_names(cell), *conduct.binds}, set(), set(), set())
    reach.sure = {cell.name} if cell.each else names.sure
    reach.item_reads = item_reads
    reach.sees_all = bool(unreadable)
    if unreadable or names.star:
        reach.alone = f"it uses {unreadable or '`import *`'}, which cannot be analysed"
    elif conduct.setting:
        reach.alone = "it may change a setting"
    elif conduct.asks:
        reach.alone = f"it calls `{conduct.asks}`"
    _add_changes(reach, cell, book)
    by_functions = conduct.through | conduct.binds
    reach.private = bool(cell.each) or not (
        names.lasting or names.star or unreadable or conduct.binds or by_functions & reach.writes
    )
    reach.shared = (
        by_functions - own
        if reach.private and not cell.options.shared
        else by_functions | names.nested
    )
    reach.consulted = known.keys() | reads.keys() | {RANDOM, NUMPY_RANDOM}
    if cell.options.shared:
        reach.changes |= {*cell.options.shared}
        reach.reads |= dict.fromkeys(cell.options.shared)
        reach.private = reach.private and bool(cell.each)
    effects = (conduct.binds, conduct.seeds, conduct.files, conduct.uses, names.guards)
    reach.only_binds = not (reach.changes or reach.alone or any(effects))
    return reach


def _add_changes(reach: Reach, cell: Cell, book: Book) -> None:
    conduct, record = reach.conduct, cell.record
    reach.changes = {name for name in conduct.changes if name in reach.reads or name[0] == "<"}
    reach.changes |= cell.changes_found
    if record:
        reach.changes |= record.changed & (reach.reads.keys() | cell.changes_found)
        reach.writes |= record.outputs.keys()
    for name in list(reach.reads):
        if bundle := book.version(name, cell):
            if bundle.busy and bundle.known(name).traits.keys() & {"worker", "signal"}:
                # It may wait for the threads, and then their changes count as its own.
                reach.reads |= dict.fromkeys(bundle.busy)
                reach.changes.update(bundle.busy)
            conduct.files |= {("write", path) for path in bundle.files}
            reach.open_files |= bundle.files
            if bundle.files or (bundle.stateful and conduct.uses.get("a database")):
                reach.changes.add(name)
    may_draw = conduct.may_draw and not conduct.libraries.isdisjoint(settings.MAY_DRAW_FROM_NUMPY)
    reach.writes |= conduct.seeds
    reach.changes |= conduct.generators | ({NUMPY_RANDOM} if may_draw else set())


def _exists(name: str, book: Book) -> bool:
    return bool(book.writers(name) or book.binders(name) or name in book.space.published)


def _all_names(cell: Cell, book: Book) -> list[str]:
    """A task that may read anything depends on everything. For a plain cell, that is left open."""
    if not cell.name:
        return []
    above = (name for upper in book.cells[: cell.position] for name in bound_names(upper))
    return sorted({*above, *(n for n in book.names() if n[0] != "<" and book.version(n, cell))})
