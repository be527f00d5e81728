"""One attempt at a cell within a run: its namespace before, and its record afterwards."""

import time
from collections.abc import Collection
from typing import Any

from flownb.cache.keys import Key
from flownb.cache.results import Stale
from flownb.cells import ambient, bundling, execute, local_code
from flownb.cells.book import Book, is_builtin
from flownb.cells.cell import Cell
from flownb.cells.holding import Holding
from flownb.cells.reach import Reach
from flownb.cells.versions import Bundle, Record, family
from flownb.engine.errors import FlowError, suggest
from flownb.flow import keeping
from flownb.flow.functions import REMOTE
from flownb.lanes.job import Job
from flownb.lanes.remote import transfer_error
from flownb.tracing.audit import observed
from flownb.tracing.trace import Effects
from flownb.values import libraries
from flownb.values.fingerprint import SLOW_TO_HASH, digest_again, digest_of
from flownb.values.info import NOTHING
from flownb.values.pickling import Packed, Packer, unpack

_WRITING, _UNTOUCHED = object(), object()
SETTINGS = "<the settings>"


def claims_of(
    cell: Cell, reach: Reach, book: Book, variables: Collection[str] = ()
) -> dict[str, object]:
    """The version of each process-wide thing that a cell needs. Only equal claims may overlap."""
    missing = {name for name in reach.reads if book.version(name, cell) is None}
    in_namespace = (reach.shared | (set() if reach.private else missing)) - {*cell.options.shared}
    claims: dict[str, object] = {
        name: _WRITING if name in reach.writes and not cell.each else book.version(name, cell)
        for name in in_namespace & (reach.reads.keys() | reach.writes)
    }
    for name in ambient.Watch(cell, reach, variables, book).names:
        version = book.version(name, cell)
        ordered = version is not None or name in reach.writes or name not in ambient.GENERATORS
        claims[name] = _WRITING if ordered and name in reach.changes else version
    above = tuple(setter.record for setter in book.setters if setter.position < cell.position)
    claims[SETTINGS] = _WRITING if reach.alone else above
    return claims


def clashing(mine: dict[str, object], theirs: dict[str, object]) -> str | None:
    shared = mine.keys() & theirs.keys()
    return next((n for n in shared if mine[n] is _WRITING or mine[n] != theirs[n]), None)


class Turn(Holding):
    def __init__(self, cell: Cell, reach: Reach, key: Key, lane: str, book: Book) -> None:
        super().__init__(cell, reach, book)
        self.key, self.lane, self.code = key, lane, cell.code
        self.stale = Stale("")
        self.retried = False
        self.unverified: set[str] = set()  # inputs that may have changed before it began
        self.claims = claims_of(cell, reach, book, local_code.variables(key))
        self.watch = ambient.Watch(cell, reach, local_code.variables(key), book)
        self.effects = Effects()
        self.disturbed: tuple[Cell, str] | None = None  # by which cell, through which variable
        self.overlapped: list[Turn] = []
        self._own: dict[str, Any] = {}
        self._families: list[list[str]] = []
        self._copied: list[Any] = []
        self._namespace_before: dict[str, Any] = {}

    def hold(self, run: object) -> None:
        """Load the inputs, as their cells left them. May raise `Unavailable`."""
        book, cell, reach = self.book, self.cell, self.reach
        names = dict.fromkeys(reach.reads)
        if self.lane in REMOTE:
            kin = (book.relatives([name], cell) for name in reach.reads)
            mutable = {
                tuple(sorted(k))
                for k in kin
                if any(bundling.can_change(n, b) for n, b in k.items())
            }
            self._families = [list(group) for group in mutable]
            names |= dict.fromkeys(name for group in mutable for name in group)
        names |= dict.fromkeys(book.relatives(reach.changes, cell))
        for name in list(names):  # a method may change its class
            bundle = book.version(name, cell)
            for label, definer in bundle.definers.items() if bundle else ():
                for defined in definer.record.outputs:
                    if label.endswith(defined) and book.version(defined, cell) is definer:
                        names[defined] = None
        versions = {name: book.version(name, cell) for name in names}
        for name, bundle in versions.items():
            if bundle and bundle.objects and name not in cell.options.shared:
                self._verify(name, bundle, run)
        for name, bundle in versions.items():
            self.take(name, bundle, watch=self.lane not in REMOTE)
            if bundle and name not in self.unverified:
                bundle.verified = run
        for name in sorted(self.source.names.required - self.values.keys()):
            in_collection = name in reach.reads and not is_builtin(name)
            if in_collection and not reach.alone and name not in book.space.hidden:
                raise FlowError(self.missing(name))

    def _verify(self, name: str, bundle: Bundle, run: object) -> None:
        """Something other than a cell, such as a widget's callback, may have changed it."""
        watched = bundle.was_seen(name) and bundling.can_change(name, bundle)
        if bundle.verified is run or bundle.busy or not watched:
            return
        seen = bundle.seen(name)
        expected = name in self.reach.changes or self.cell.each or self.lane in REMOTE
        if seen.seconds > SLOW_TO_HASH and not expected:
            self.unverified.add(name)  # the hashing after the cell will show that too
        elif digest_again(bundle.get(name)) != seen.digest:
            for member in family([bundle]):
                member.release()

    def missing(self, name: str) -> str:
        cell, book = self.cell, self.book
        hint = suggest(name, (n for n in book.names() if book.version(n, cell)))
        if any(other.position > cell.position for other in book.binders(name)):
            hint = " A cell below it does: move that one up, and save the notebook."
        return f'task "{cell.label}" reads `{name}`, but no cell above it defines that name.{hint}'

    def prepare(self, job: Job, thread_settings: dict[str, Any]) -> None:
        """Set up the namespace, and give the job its call."""
        self.effects = keeping.expected_effects(self.key, self.reach.conduct)
        for path in self.reach.open_files:
            self.effects.wrote(path)
        if self.source.unreadable:
            self.effects.outside(f"uses {self.source.unreadable}", external=False)
        if not self.cell.name:
            self.effects.largest = ambient.PLAIN_LARGEST
        self.watch.start(self.cell)
        self._lend()
        shared = (
            () if self.reach.private or self._is_bare() or self.lane in REMOTE else self._globals()
        )
        self.program = execute.Program(
            self.source.compile(shared),
            self.source.shows_value and not self.cell.each,
            self.reach.conduct.draws,
            ambient.options_at(self.cell, self.book) if self.lane in REMOTE else thread_settings,
            bool(self.reach.alone),
        )
        self.load(job, self.effects, {})

    def _is_bare(self) -> bool:
        """Whether it runs in the real namespace, as it may use names that no source shows."""
        return (self.reach.sees_all or self.source.names.star) and not self.cell.each

    def _globals(self) -> set[str]:
        return self.reach.shared | {*self.cell.options.shared}

    def _lend(self) -> None:
        book, deletes = self.book, self.source.names.deletes
        if self._is_bare():
            for name in book.names():
                if (
                    name[0] != "<"
                    and name not in self.values
                    and book.version(name, self.cell) is None
                ):
                    book.space.lend(name, NOTHING)
            for name, value in self.values.items():
                book.space.lend(name, value)
            self._namespace_before = dict(book.namespace)
            return
        for name in self.claims:
            if name[0] != "<" and name not in book.space.hidden:
                book.space.lend(
                    name, self.values.get(name, _UNTOUCHED if name in deletes else NOTHING)
                )
        for name in self.cell.options.shared:
            if name in self.values and book.space.published.get(name) is not self.inputs[name]:
                book.space.show(name, self.inputs[name])  # type: ignore[arg-type]
        self._own = dict.fromkeys(deletes - self.reach.reads.keys(), _UNTOUCHED) | self.values
        if self.reach.private:
            self._own |= {
                name: book.namespace[name] for name in _ENVIRONMENT if name in book.namespace
            }
        else:
            self._own = {name: v for name, v in self._own.items() if name not in self._globals()}

    def load(self, job: Job, effects: Effects, item: dict[str, Any]) -> None:
        """An item gets a namespace of its own, in which its target is bound."""
        namespace = self.book.namespace
        if self.lane in REMOTE:
            given = self.values | item
            if item:
                given = {n: v for n, v in given.items() if n in self.reach.item_reads or n in item}
            packer = Packer(namespace=namespace)
            try:
                packed = packer.pack((given, packer.copied))
            except Exception as error:
                raise transfer_error(self.cell.label, given, error) from None
            self._copied = packer.copied
            binds = [] if item else sorted(self.reach.writes)
            call: tuple[Any, ...] = (
                execute.run_elsewhere,
                self.program,
                packed,
                binds,
                [] if item else self._families,
            )
        elif self._is_bare():
            call = (execute.run, self.program, namespace, namespace)
        else:
            own = self._own | item if item else self._own
            call = (execute.run, self.program, own if self.reach.private else namespace, own)
        job.fn, job.args, job.modules = observed, (effects, *call), self.key.modules

    def unpacked(self, result: Packed) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        return unpack(result, self._copied.__getitem__, self.book.namespace)  # type: ignore[no-any-return]

    def bound(self) -> dict[str, Any]:
        """The names that the cell assigned or deleted, with what they hold now."""
        namespace, names = self.book.namespace, self.source.names
        if self._is_bare():
            before = self._namespace_before
            differ = (
                n
                for n in [*namespace, *before]
                if namespace.get(n, NOTHING) is not before.get(n, NOTHING)
            )
            found = {
                n: namespace.get(n, NOTHING)
                for n in [*differ, *names.sure]
                if not self.book.space.is_ours(n)
            }
            for name in found:
                self.book.space.displace(name, before.get(name, NOTHING))
            return found
        found = {}
        for name in [*names.binds, *sorted(self.reach.conduct.binds)]:
            in_namespace = not self.reach.private and name in self._globals()
            value = (namespace if in_namespace else self._own).get(name, NOTHING)
            before = self.values.get(name, _UNTOUCHED if name in names.deletes else NOTHING)
            if name not in self.cell.options.shared and (value is not before or name in names.sure):
                found[name] = value
        return found

    def conclude(
        self, result: Any, effects: Effects, written: dict[str, Any], moved: list[str]
    ) -> Record:
        """`written` are the inputs that it changed in place, with their relatives."""
        cell, book = self.cell, self.book
        if self.lane in REMOTE:
            result, bound, written = self.unpacked(result)
            bound = {
                n: v
                for n, v in bound.items()
                if n in self.source.names.binds or n in self.reach.conduct.binds
            }
        else:
            bound = self.bound()
        if not cell.name:
            bound, book.extra_outputs = bound | book.extra_outputs, {}
        states = self.watch.outputs(moved, self.program.settings_after)
        record = self.new_record(effects, frozenset(written), moved)
        record.last = result
        values = {**written, **bound, **states}
        # Whether a client's reply, say, was the same as last time cannot be seen in what holds it.
        fresh = time.time() if effects.snapshot and not self.reach.conduct.uses else ""
        origin = digest_of(self.key.digest, _steady(effects), fresh)
        bundling.bundle_outputs(record, values, origin, self.reach.reads, book)
        note_handles(record, self.reach)
        for name in states:
            book.installed[name] = record.outputs[name]
        if cell.name and not values and not effects.writes:
            effects.outside(keeping.LEAVES_NOTHING, external=False)
        return record

    def let_go(self) -> None:
        """The run keeps its turns until it ends, but need not keep their values."""
        self.values, self._own, self._namespace_before = {}, {}, {}
        self.overlapped = []

    def new_record(
        self, effects: Effects, changed: frozenset[str], moved: Collection[str]
    ) -> Record:
        cell = self.cell
        record = Record(
            cell, self.code, self.source, dict(self.inputs), changed=changed, effects=effects
        )
        for name, bundle in self.watch.inputs.items():
            seeded_here = name in self.reach.conduct.seeds
            if name not in ambient.GENERATORS or (name in moved and not seeded_here):
                record.inputs[name] = bundle
        record.started, record.created = self.started, time.time()
        record.finished = record.created
        record.versions = libraries.versions(self.key.libraries)
        record.settings = self.key.parts.get("a setting", "")
        record.from_task = bool(cell.name) or any(
            b and b.record.from_task for b in self.inputs.values()
        )
        return record


_ENVIRONMENT = ("__name__", "__builtins__", "get_ipython")


def _steady(effects: Effects) -> object:
    return sorted((look, state.partition(" ")[0]) for look, state in effects.looks.items())


def note_handles(record: Record, reach: Reach) -> None:
    """Note the outputs that stand for a database in memory, a file being written, or a thread."""
    outputs = [name for name in record.outputs if name[0] != "<"]
    if reach.conduct.spawns and any("worker" in record.outputs[n].known(n).traits for n in outputs):
        kinds = {name: record.outputs[name].known(name).kind for name in outputs}
        busy = [n for n in outputs if kinds[n] not in ("fixed", "module", "definition")]
        for name in busy:
            record.outputs[name].busy = busy
    inherited = any(bundle and bundle.stateful for bundle in record.inputs.values())
    has_files = record.effects.writes or any(b and b.files for b in record.inputs.values())
    for name, bundle in record.outputs.items():
        if name[0] != "<" and bundle.known(name).kind not in ("fixed", "module", "flat", "frame"):
            traits = bundle.known(name).traits
            in_memory = inherited or record.effects.in_memory or "memory" in traits
            bundle.stateful |= bool(in_memory and "client" in traits)
            if has_files:
                bundle.files |= bundle.walk(name).open_files()
