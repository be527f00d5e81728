"""A plain cell, which the kernel executes itself: what must happen before, and what it leaves."""

import ast
import re
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from flownb.cells import ambient, currency, local_code, surprises
from flownb.cells.book import Book
from flownb.cells.cell import Cell
from flownb.cells.holding import Holding
from flownb.cells.order import EFFECT, VALUE, Wait, waits
from flownb.cells.planning import needed
from flownb.cells.reach import is_unsettled, reach_of
from flownb.cells.source import Source
from flownb.cells.turn import claims_of, clashing, note_handles
from flownb.cells.versions import Bundle, Record, Unavailable
from flownb.engine.events import SUCCEEDED
from flownb.engine.scheduler import OPEN
from flownb.tracing.trace import Effects
from flownb.values.info import NOTHING

if TYPE_CHECKING:
    from flownb.cells.work import CellWork

_RUNS_THE_FLOW = re.compile(r"('flow', '|%flow +)(run|compare)")


def exposed_part(cell: Cell) -> Cell | None:
    """As much of a cell as tasks can affect. What follows a `%flow run` is that run's business."""
    source = cell.source
    if not cell.name and "%flow" in source.text:
        running = (n for n, s in enumerate(source.body) if _RUNS_THE_FLOW.search(ast.unparse(s)))
        source = source.with_body(source.body[: next(running, None)])
        cell = replace(cell, source=source, reach=None)
    inert = not (source.names.reads or source.actions.calls or source.actions.imports)
    return None if inert and not source.names.binds and not cell.name else cell


def to_pull(cell: Cell, book: Book) -> list[Cell]:
    """The cells that must have their turn before a plain one executes, or none if all is ready."""
    if not book.has_tasks():
        return []
    roots = [
        w.cell
        for w in waits(cell, book, lambda c: not c.calm)
        if _is_ours(w.cell) and (w.kind == VALUE or (is_unsettled(w.cell) and not _was_put_off(w)))
    ]
    roots = [root for root in roots if root.name or not surprises.outside_effect(root, book)]
    if roots:
        book.link()
    above = needed(roots, book, lambda other: other.calm)
    if any(other.pending or currency.staleness(other, book) for other in above):
        return roots
    for other in above:
        other.calm = True
    for name in _inputs(cell, book):
        bundle = _version_for(name, cell, book)
        try:
            if bundle and not bundle.is_deleted(name):
                bundle.get(name)
        except Unavailable as lack:
            maker = lack.bundle.record.cell
            if not lack.bundle.is_current():
                return [bundle.record.cell]  # type: ignore[union-attr]
            if maker.name or (
                maker is not book.base
                and (lack.bundle.spoiled_by_task or bundle.record.from_task)  # type: ignore[union-attr]
                and not surprises.outside_effect(maker, book)
            ):
                maker.must_run = f"a plain cell needs `{name}` as this cell left it"
                return [maker, bundle.record.cell]  # type: ignore[union-attr]
    return []


def lacking(cell: Cell, work: "CellWork") -> list[Cell]:
    """The cells that a plain cell cannot do without, and that did not succeed in a run."""
    book = work.book
    # A magic, such as `%debug` or `!pip install`, may be just what mends a failure.
    heeded = (VALUE,) if reach_of(cell, book).alone else (VALUE, EFFECT)
    found = waits(cell, book, lambda other: work.state(other) not in ("", *SUCCEEDED))
    return [
        wait.cell
        for wait in found
        if wait.kind in heeded
        and not wait.caution
        and (wait.kind == VALUE or not wait.cell.options.optional)
    ]


def in_flight(cell: Cell, book: Book) -> list[Cell]:
    """The unfinished cells of a background run that a plain cell must not overlap."""
    work = book.active
    if work is None:
        return []
    reach = reach_of(cell, book)
    mine = claims_of(cell, reach, book)
    # A plain cell lives in the real namespace with all its names.
    mine |= {name: book.version(name, cell) for name in reach.reads} | dict.fromkeys(
        reach.writes, object()
    )
    found = {wait.cell: None for wait in waits(cell, book, lambda other: work.state(other) in OPEN)}
    for other in list(work.nodes.of):
        if other.id != cell.id and work.state(other) in OPEN:
            theirs = reach_of(other, book)
            claims = (
                work.turns[other].claims if other in work.turns else claims_of(other, theirs, book)
            )
            shared = {*other.options.shared}
            if (
                clashing(claims, mine)
                or clashing(mine, claims)
                or (reach.conduct.draws and theirs.conduct.draws)
                or surprises.contested(cell, reach, other, theirs, book) not in (None, *shared)
            ):
                found[other] = None
    return list(found)


def _gives_work(source: Source) -> bool:
    return any(call.name in ("add", "add_once", "retry", "resume") for call in source.actions.calls)


def _was_put_off(wait: Wait) -> bool:
    """Looking at a queue or a database after a stop must not set its work going again."""
    return wait.cell.cut_short and not wait.carries


def _is_ours(cell: Cell) -> bool:
    return bool(cell.name or (cell.record and cell.record.from_task) or cell.written)


def _inputs(cell: Cell, book: Book) -> list[str]:
    reach = reach_of(cell, book)
    names = dict.fromkeys(reach.reads)
    if reach.sees_all:
        names |= dict.fromkeys(n for n in book.names() if n[0] != "<" and n not in book.namespace)
    if any(name[0] != "<" for name in reach.changes):
        book.link()
        names |= dict.fromkeys(book.relatives(reach.changes, cell))
    return list(names)


def _version_for(name: str, cell: Cell, book: Book) -> Bundle | None:
    """What only plain cells have touched is read as it stands, as in any notebook."""
    version, shown = book.version(name, cell), book.space.published.get(name)
    if version and (
        shown is None or shown.objects is None or version.record.from_task or shown.record.from_task
    ):
        return version
    return shown or version


class PlainTurn(Holding):
    def __init__(self, cell: Cell, book: Book) -> None:
        super().__init__(cell, reach_of(cell, book), book)
        namespace, names = book.namespace, cell.source.names
        for name in _inputs(cell, book):
            if name in namespace:
                book.space.notice(name, namespace[name])
            self._take(name)
        key = local_code.local_modules(cell, self.inputs, book, importing=False)
        self.watch = ambient.Watch(cell, self.reach, local_code.variables(key), book)
        # What only plain cells have set stays as it is, as in any notebook.
        follows_tasks = book.active is None and (book.has_run or cell in book.setters)
        if follows_tasks:
            ambient.install_in_kernel(cell, book)
        self.watch.start(cell, install_versions=follows_tasks)
        self.effects = Effects(largest=ambient.PLAIN_LARGEST)
        for path in self.reach.open_files:
            self.effects.wrote(path)
        book.space.busy = self.reach.reads.keys() | self.reach.writes
        self._before_all = dict(namespace) if self.reach.alone else None
        # Taken out for a moment, so that assigning the very same object still shows.
        unsure = self.reach.writes - self.reach.reads.keys() if not self.reach.alone else ()
        self._set_aside = {
            name: namespace.pop(name)
            for name in unsure
            if name in namespace and name not in names.deletes
        }
        self._found = {name: namespace.get(name, NOTHING) for name in self.reach.writes}

    def _take(self, name: str) -> None:
        book = self.book
        bundle = _version_for(name, self.cell, book)
        try:
            if bundle and (book.space.published.get(name) is not bundle or bundle.record.from_task):
                book.space.show(name, bundle)
            self.take(name, bundle, watch=False)
        except Unavailable:  # so it reads what is there, and its record says that it did
            shown = book.space.published.get(name)
            stray = Bundle(Record(book.base), {name: book.namespace.get(name, NOTHING)})
            self.take(name, shown if shown and shown.objects else stray, watch=False)

    def conclude(self, succeeded: bool, last: Any) -> None:
        cell, book, namespace = self.cell, self.book, self.book.namespace
        self.effects.close()
        before = self._before_all or self._found
        candidates = [*namespace, *before] if self._before_all else list(before)
        sure = self.reach.sure if succeeded else set()
        if succeeded and self.reach.alone and cell.record and currency.same_code(cell.record, cell):
            sure = sure | cell.record.outputs.keys()  # it may have assigned the very same objects
        bound = {
            name: namespace.get(name, NOTHING)
            for name in [*self.source.names.binds, *candidates]
            if name[0] != "<"
            and not book.space.is_ours(name)
            and (namespace.get(name, NOTHING) is not before.get(name, NOTHING) or name in sure)
            and not self._is_published_by_a_run(name)
        }
        for name, value in self._set_aside.items():
            namespace.setdefault(name, value)
        changed = {n for n in self.changed() if (b := self.inputs[n]) and b.objects is not None}
        if changed:
            book.link()
        written, _ = self.use_up(changed)
        moved = self.watch.moved()
        states = self.watch.outputs(moved, None)
        record = Record(cell, "", self.source, changed=frozenset(written), effects=self.effects)
        # A name that no cell above defines is taken as given.
        record.inputs = {n: b if book.version(n, cell) else None for n, b in self.inputs.items()}
        record.inputs |= {
            n: self.watch.inputs[n] for n in moved if n not in self.reach.conduct.seeds
        }
        record.started, record.created, record.finished = self.started, time.time(), time.time()
        record.from_task = any(b and b.record.from_task for b in self.inputs.values())
        record.linked, record.last = False, last
        bound |= book.extra_outputs
        book.extra_outputs = {}
        present = {name: value for name, value in written.items() if value is not NOTHING}
        for name, value in {**present, **bound, **states}.items():
            record.outputs[name] = Bundle(record, {name: value})
        note_handles(record, self.reach)
        record.modules = local_code.modules_digest(record, book)
        cell.must_run = ""
        book.set_record(cell, record)
        if "a queue" in self.reach.conduct.uses and _gives_work(self.source):
            for task in book.tasks:  # what it did for a plain cell no longer stands for a run
                if task.record and task.record.effects.every_run:
                    task.record.pulled = False
        for name, bundle in record.outputs.items():
            if name[0] == "<":
                book.installed[name] = bundle
            elif name in bound or namespace.get(name) is present[name]:
                book.space.show(name, bundle)
        book.space.busy = set()
        book.let_go(bound)

    def _is_published_by_a_run(self, name: str) -> bool:
        """The cell may have run the flow, which fills the namespace with the tasks' values."""
        shown = self.book.space.published.get(name)
        if shown is None or name in self.source.names.binds or name in self.reach.conduct.binds:
            return False
        value = self.book.namespace.get(name, NOTHING)
        return value is (shown.objects or {}).get(name, NOTHING) or (
            value is NOTHING and shown.record.from_task
        )
