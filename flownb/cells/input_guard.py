"""A cell's inputs while it runs, and what it turns out to have changed in place."""

import glob
import os
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from os import PathLike
from typing import Any

from flownb.analysis.effects import DATABASES
from flownb.analysis.summary import RECEIVER
from flownb.analysis.unknown import is_to_change
from flownb.cells import imports
from flownb.cells.cell import Cell, CellVersion, Result
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import keeps_subclasses, predict
from flownb.engine.access import Kind, Resource, of_kind
from flownb.flow.version import Lost, family
from flownb.tracing import figures
from flownb.tracing.channels import open_channels
from flownb.tracing.files import log_buffers
from flownb.tracing.library_state import Snapshot
from flownb.tracing.module_globals import homes_of
from flownb.tracing.patches import replaced_streams
from flownb.tracing.trace import Trace
from flownb.values import held, libraries
from flownb.values.aliases import Walk, remembered_by
from flownb.values.fingerprint import digest_again
from flownb.values.info import NOTHING, kind_of

MAX_HASHED_BY_PLAIN_CELL = 1 << 20  # bytes; it should not pay for hashing the files that it reads
MAX_COMMAND = 10_000  # characters
_WORDS = re.compile(r"[^\s\0'\"<>|;&=()]+")
_FREED = object()
DRIVERS = DATABASES - {"apsw", "duckdb", "sqlalchemy", "sqlite3"}


class InputGuard:
    def __init__(self, cell: Cell, notebook: Notebook) -> None:
        self.cell, self.notebook, self.prediction = cell, notebook, predict(cell, notebook)
        self.source = cell.source  # the cell may be edited while it runs
        self.started = notebook.now()
        self.inputs: dict[Resource, CellVersion | None] = {}
        self.values: dict[Resource, Any] = {}
        self.trace = Trace()
        self._before: dict[Resource, tuple[str, bool]] = {}  # digest, and whether it shows all
        self._shapes: dict[Resource, object] = {}
        self._presumed: set[Resource] = set()
        self._clients: dict[Resource, Snapshot] = {}
        self._unknown = libraries.unknown_among(self.prediction.libraries)
        self._channels = open_channels() if self._unknown else None

    def take(self, resource: Resource, version: CellVersion | None, *, watch: bool) -> None:
        """Hold an input. Unless it is to be watched, it is hashed only if it has been already."""
        self.inputs[resource] = version
        if version is None or (value := version.get()) is NOTHING:
            return
        self.values[resource] = value
        if "figure" in version.info.traits:
            figures.catch_up(version.walk.nodes)
        kind, may_change = version.info.kind, resource in self.prediction.mutates
        if kind == "client" and not self.cell.shares(resource):
            self._watch_client(resource, value)
        is_handle = kind in ("client", "signal") or (may_change and keeps_subclasses(version))
        if not (is_mutable(version) or (may_change and is_handle)) or self.cell.shares(resource):
            return
        if watch or version.is_hashed or is_handle or kind in ("definition", "flat"):
            found = version.fingerprint
            is_hidden = (
                version.open_files
                or version.in_memory_database
                or is_handle
                or (may_change and self._unknown and self._may_hide_change(version))
                or self.prediction.spawns  # its threads may have yet to get there
                or found.traits.keys() & {"opaque", "figure"}
                or (kind == "definition" and "cache" in found.traits)
                or ("iterator" in found.traits and found.blind)
            )
            self._before[resource] = (found.digest, not is_hidden)
            # A library's object may put equal parts in place of its own when it is only used.
            is_a_librarys = kind == "object" and libraries.library_of(type(value))
            if is_a_librarys or (may_change and kind in ("data", "object", "flat", "frame")):
                self._shapes[resource] = version.walk.shape
        elif may_change:
            self._presumed.add(resource)

    def _may_hide_change(self, version: CellVersion) -> bool:
        """A method that is called only for its effect has one, also where no hash shows it."""
        uses = self.source.summary.uses.get(version.name, ())
        calls = [use.call for use in uses if use.call and use.place == RECEIVER]
        is_theirs = libraries.library_of(type(version.info.value)) in self._unknown
        return bool(version.walk.sealed) or (is_theirs and any(map(is_to_change, calls)))

    def _watch_client(self, resource: Resource, client: object) -> None:
        """One that reaches no server keeps what it is told, such as cookies, in itself."""
        library = libraries.library_of(type(client))
        if library in self._unknown and library not in self.notebook.connected:
            with suppress(Exception):  # an object refuses to be looked at, or a thread changes it
                self._clients[resource] = Snapshot(library, client)

    def let_go(self) -> None:
        """Stop holding the objects that the cell is to free, if other code would notice."""
        for resource in self.prediction.frees & self.values.keys():
            if version := self.inputs[resource]:
                version.digest = version.digest
                version.hold(_FREED)  # until it is released, with all that the cell has changed
            self.values[resource] = _FREED
            self._presumed.update(self.values.keys() & self.prediction.mutates)

    def start_trace(self, trace: Trace) -> None:
        self.trace, trace.members = trace, self.prediction.members
        if not self.cell.name:
            trace.max_hashed = MAX_HASHED_BY_PLAIN_CELL
        for path in self.prediction.open_files:
            trace.write(path)
        for made in imports.made_by(self.cell, self.notebook).values():
            for how, path in made.trace.reads:
                trace.read(how, path)
        if self.source.runs_programs:  # only their times tell what those do to the cells' files
            for path in (read := list(map(trace.locate, self._files_of_programs()))):
                trace.read("read", path)
            trace.exposed = [*{*self.notebook.index.files(), *read}]
        trace.may_change_state = not self.cell.each and any(
            r.owner for r in of_kind(Kind.STATE, self.prediction.mutates)
        )
        for version in filter(None, self.inputs.values()):
            if version.resource.is_variable and "handle" in version.info.traits:
                _inherit(trace, version)

    def _files_of_programs(self) -> Iterator[str]:
        """Yield the files that its commands name, and if it is cheap all that cells above wrote."""
        cell, index, values = self.cell, self.notebook.index, self.values.values()
        texts = [
            *self.source.summary.strings,
            *(v for v in values if isinstance(v, str | PathLike)),
        ]
        words = {word for text in texts for word in _WORDS.findall(str(text)[:MAX_COMMAND])}
        named = (path for word in words - {"*"} for path in glob.glob(word))
        is_cheap = cell.name and not (cell.is_kept or cell.each)
        written = (path for path in index.files() if is_cheap and index.file_writer(path, cell))
        return filter(os.path.isfile, chain(named, written))

    def mutated(self, *, presuming: bool = True) -> set[Resource]:
        """Return the inputs that have changed.

        With `presuming`, what cannot be hashed has changed if the source says that it may.
        """
        changed = set(self._presumed)
        if self._clients and not self._may_have_connected():
            with suppress(Exception):
                changed.update(r for r, before in self._clients.items() if before.differences())
            if presuming and self.prediction.acts_on:  # or in compiled code, or another library's
                changed.update(self._clients)
        for resource, (digest, shows_all) in self._before.items():
            value = self.values[resource]
            is_presumed = presuming and not shows_all and resource in self.prediction.mutates
            if is_presumed or digest_again(value) != digest:
                changed.add(resource)
            elif resource in self._shapes and Walk(value).shape != self._shapes[resource]:
                changed.add(resource)  # an equal object took another's place, which aliases notice
        return changed

    def consume(self, mutated: Iterable[Resource]) -> tuple[dict[Resource, Any], set[CellVersion]]:
        """Release the families of the inputs that have changed.

        Returns the variables that the cell now writes, with their objects (NOTHING for one that
        was not loaded), and the versions that were released.
        """
        written = {resource: self.values[resource] for resource in mutated}
        # A widget stays in use, since making it again would not replace the one that is shown.
        lost = [self.inputs[r] for r, value in written.items() if kind_of(value) != "signal"]
        for resource, version in self.notebook.index.relatives(written, self.cell).items():
            if self.inputs.setdefault(resource, version) is version:
                written.setdefault(resource, version.peek())
        if self.cell.name:
            for version in filter(None, map(self.inputs.get, written)):
                with suppress(Lost):
                    version.digest = version.digest  # the result's conditions will need it
        released = family(filter(None, lost))
        for version in released:
            version.consumed_by_task |= bool(self.cell.name)
            version.release()
        return dict(sorted(written.items())), released

    def new_result(self, mutated: Iterable[Resource] = ()) -> Result:
        result = Result(self.cell, self.source, inputs=dict(self.inputs), trace=self.trace)
        result.mutated, result.started = frozenset(mutated), self.started
        result.created = result.finished = self.notebook.now()
        from_tasks = (version and version.origin.from_task for version in self.inputs.values())
        result.from_task = bool(self.cell.name) or any(from_tasks)
        if self._unknown and self._may_have_connected():
            self.notebook.connected.update(self._unknown)
        return result

    def _may_have_connected(self) -> bool:
        """A database's driver may connect and disconnect within the cell, and leave no sign."""
        if self._channels is None or self.trace.was_seen_outside or DRIVERS & sys.modules.keys():
            return True
        return not self._channels.issuperset(open_channels() or ())

    def mark_handles(self, result: Result) -> None:
        """Mark the outputs that stand for a database in memory, an open file or a thread."""
        outputs = [version for version in result.outputs.values() if version.resource.is_variable]
        inputs = list(filter(None, result.inputs.values()))
        if self.prediction.spawns and any("worker" in version.info.traits for version in outputs):
            busy = [v for v in outputs if v.info.kind not in ("fixed", "module", "definition")]
            for version in busy:
                version.in_flight = [other.resource for other in busy]
        if self._unknown and (self.prediction.suspects or result.trace.reads):
            self.notebook.opened[self.cell] = list(self._opened(outputs))
        in_memory = result.trace.in_memory or any(v.in_memory_database for v in inputs)
        has_files = result.trace.writes or any(version.open_files for version in inputs)
        for version in outputs:
            info = version.info
            if info.kind == "object":
                streams = replaced_streams() + log_buffers()
                version.is_log = any(info.value is stream for stream in streams)
            if info.kind in held.DATA:
                version.home = self._home_of(info.value) or self._imported_from(version.name)
            if info.kind in ("fixed", "module", "flat", "frame"):
                continue
            for member in version.group:
                if "client" in info.traits and (in_memory or "memory" in info.traits):
                    member.in_memory_database = True
                if has_files:
                    member.open_files |= version.walk.open_files()

    def _opened(self, outputs: list[CellVersion]) -> Iterator[weakref.ref[Any]]:
        """Yield the new objects through which an unknown library may keep a file open."""
        for value in (version.peek() for version in outputs if version.info.kind == "object"):
            kind, is_new = type(value), all(value is not given for given in self.values.values())
            is_file = hasattr(kind, "close") and hasattr(kind, "__exit__")
            if is_new and is_file and libraries.library_of(kind) in self._unknown:
                with suppress(TypeError):  # and a strong reference would keep it open
                    yield weakref.ref(value)

    def _home_of(self, value: object) -> str:
        for home, other in self._held_objects.items():
            if other is value:
                return home
        if kind_of(value) == "object" and (home := held.home_beside_class(value)):
            return home
        caches = (name for space, name in homes_of([value]) if remembered_by(space[name]))
        return next((f"{name}()" for name in caches), "")

    def _imported_from(self, name: str) -> str:
        """An unknown library's own generator, say, must come back as that very object."""
        module, _, attribute = self.source.summary.imports.get(name, "").rpartition(".")
        is_unknown = module and libraries.unknown_among([module.partition(".")[0]])
        is_kept = name not in self.source.summary.derives
        return (
            f"{module}:{attribute}"
            if is_unknown and is_kept and not libraries.is_local(module)
            else ""
        )

    @cached_property
    def _held_objects(self) -> dict[str, Any]:
        """The objects of libraries that the cell's code names."""
        summary = self.source.summary
        roots = {r.name: held.dotted_name(value) for r, value in self.values.items()}
        found = held.objects_at(summary.imports.values())
        for name, root in (roots | summary.imports).items():
            found |= held.objects_under(root, summary.attributes.get(name, ()))
        return found


def _inherit(trace: Trace, handle: CellVersion) -> None:
    """A lazy query reads its files when it is used, and not when it is made."""
    made = handle.origin.trace
    if handle.info.traits["handle"].endswith("Connection"):
        return
    for how, path in made.reads:
        trace.relative.setdefault(path, made.relative.get(path, False))
        trace.read(how, path)
    if made.snapshot:
        trace.outside(made.snapshot, external=False)


def is_mutable(version: CellVersion) -> bool:
    info = version.info
    is_a_librarys = info.kind == "definition" and not info.definitions
    return not (is_a_librarys or info.kind in ("fixed", "module", "client", "signal", "deleted"))
