"""One attempt at a cell within a run: its namespace before, and what it has changed afterwards."""

from collections.abc import Collection, Iterable, Sized
from functools import cache
from typing import Any

from flownb.adapters import adapter
from flownb.cache import rules
from flownb.cache.keys import Key, Part
from flownb.cells import lingering, process_state, program, sets
from flownb.cells.cell import Cell, CellVersion, Each, Result
from flownb.cells.index import nearest
from flownb.cells.input_guard import InputGuard, is_mutable
from flownb.cells.keys import globals_in
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import info_at, may_be_table, predict
from flownb.cells.source import ITEM, LAST
from flownb.cells.staleness import has_read_old_files
from flownb.engine.access import Kind, Resource, of_kind, variable
from flownb.engine.errors import TaskError, suggest
from flownb.engine.reasons import Code, Reason
from flownb.flow.functions import REMOTE
from flownb.flow.items import split
from flownb.flow.runnable import expected_trace
from flownb.flow.turns import connections_in
from flownb.flow.version import Version, family
from flownb.lanes.job import Job
from flownb.lanes.remote import transfer_error
from flownb.tracing.library_state import Snapshot
from flownb.tracing.trace import Trace
from flownb.tracing.tracer import traced
from flownb.values.alias_packing import AliasPacker, find
from flownb.values.aliases import Walk
from flownb.values.fingerprint import SLOW_TO_HASH, digest_again
from flownb.values.info import NOTHING, kind_of
from flownb.values.pickling import CachedFunction, Packed, unpack

Pins = dict[Resource, object]
"""For each thing that the process has only one of, the version that a cell needs it to hold."""
WRITING, _UNTOUCHED = object(), object()
_SETTINGS = Resource(Kind.SETTING, "the settings")
_LENT = ("data", "flat", "object", "array")  # the kinds that an item's result may share a part of
_ENVIRONMENT = "__name__ __doc__ __package__ __loader__ __spec__ __builtins__ get_ipython".split()


def pins_of(cell: Cell, notebook: Notebook, globals_: Iterable[Resource] = ()) -> Pins:
    prediction, index = predict(cell, notebook), notebook.index
    in_namespace = set(map(variable, prediction.namespace))
    if not prediction.private:
        in_namespace |= {r for r in prediction.inputs if index.version(r, cell) is None}
    pins: Pins = {}
    for resource in in_namespace & (prediction.inputs.keys() | prediction.outputs):
        if not cell.shares(resource):
            writes = resource in prediction.outputs and not cell.each
            pins[resource] = WRITING if writes else index.version(resource, cell)
    for resource in process_state.state_used(prediction, globals_):
        version = index.version(resource, cell)
        ordered = version or resource in prediction.outputs or not resource.is_generator
        pins[resource] = WRITING if ordered and resource in prediction.mutates else version
        if resource in prediction.mutates and not ordered:
            # A cell that may draw is kept from those that do, or their draws would count as its.
            pins[Resource(Kind.TURN, resource.name)] = resource in prediction.access.writes
    pins |= dict.fromkeys(connections_of(cell, notebook), WRITING)
    pins |= {
        Resource(Kind.TURN, n): WRITING for n in prediction.libraries if adapter(n).takes_turns
    }
    for resource in of_kind(Kind.STATE, prediction.mutates):
        if (
            resource in prediction.access.writes
            or not resource.is_random
            or index.version(resource, cell)
        ):
            pins[resource] = WRITING
    above = tuple(setter.result for setter in index.setters if setter.position < cell.position)
    pins[_SETTINGS] = WRITING if prediction.alone else above
    return pins


def connections_of(cell: Cell, notebook: Notebook) -> list[Resource]:
    """Return the connections and cursors among a cell's inputs that serve one thread at a time."""
    versions = (notebook.index.version(r, cell) for r in predict(cell, notebook).inputs)
    clients = (
        v
        for v in versions
        if v and v.is_live and "client" in v.info.traits and not cell.shares(v.resource)
    )
    found = (connection for version in clients for connection in connections_in(version.walk))
    return [Resource(Kind.TURN, type(c).__name__, str(id(c))) for c in found]


def pinned_by_both(one: Pins, other: Pins) -> Resource | None:
    """Return something that two cells cannot both have as they need it."""
    common = one.keys() & other.keys()
    return next((r for r in common if one[r] is WRITING or one[r] != other[r]), None)


def mutated_in_use(changer: Cell, reader: Cell, notebook: Notebook) -> Resource | None:
    """Return a variable that one cell may change in place while the other uses its objects."""
    index = notebook.index
    for resource in predict(changer, notebook).mutates:
        version = (
            resource.is_variable
            and not changer.shares(resource)
            and index.version(resource, changer)
        )
        if version:
            used = (index.version(other, reader) for other in predict(reader, notebook).inputs)
            if not family([version]).isdisjoint(used):
                return resource
    return None


class UndefinedInput(TaskError):
    """No cell above defines a name that a task reads."""


class StartOver(BaseException):
    """Ends an attempt that cannot count. It is no `Exception`, so handlers let it through."""


class CellAttempt(InputGuard):
    def __init__(self, cell: Cell, key: Key, lane: str, notebook: Notebook) -> None:
        super().__init__(cell, notebook)
        self.key, self.lane, self.code = key, lane, cell.code
        self.pins = pins_of(cell, notebook, globals_in(key))
        self.state = process_state.StateGuard(cell, globals_in(key), notebook)
        self.in_order = False  # it waited for every cell above to end
        self.is_tentative = False  # it is in a process only in case that works
        self.overtaken = False  # a cell above has got a new result since it began
        self.conflict: Reason | None = None  # why its result cannot count
        self.others_draw: set[Resource] = set()  # the generators of cells that ran meanwhile
        self.snapshots: dict[str, Snapshot] = {}  # of the unknown libraries that it may change
        self.listed = Trace()  # of the expression that gives its items
        self._unverified: set[Resource] = set()  # inputs that may have changed before it began
        self._own: dict[str, Any] = {}
        self._families: list[list[str]] = []
        self._copied: list[Any] = []
        self._namespace_before: dict[str, Any] = {}
        # It runs in the real namespace if it may use names that no source shows.
        self._is_bare = (self.prediction.sees_all or cell.source.names.star) and not cell.each
        self._globals = self.prediction.namespace | {*cell.options.shared}

    @property
    def _named_values(self) -> dict[str, Any]:
        return {resource.name: value for resource, value in self.values.items()}

    def load_inputs(self, run: object) -> None:
        """Load the inputs, as their cells left them. May raise `Lost`."""
        cell, prediction, index = self.cell, self.prediction, self.notebook.index
        self.state.require_hidden()
        resources = dict(prediction.inputs)
        if self.lane in REMOTE:
            kin = (index.relatives([resource], cell) for resource in prediction.inputs)
            mutable = {tuple(sorted(k)) for k in kin if any(map(is_mutable, k.values()))}
            self._families = [[resource.name for resource in group] for group in mutable]
            resources |= dict.fromkeys(resource for group in mutable for resource in group)
        for copy in index.detached(prediction.mutates, cell):
            copy.lose()
        resources |= dict.fromkeys(index.relatives(prediction.mutates, cell))
        versions = {resource: index.version(resource, cell) for resource in resources}
        for instance in filter(None, list(versions.values())):  # a method may change its class
            for definer in instance.definers.values():
                if index.version(definer.resource, cell) is definer:
                    versions[definer.resource] = definer
        for resource, version in versions.items():
            if version and version.is_live and not cell.shares(resource):
                self._verify(version, run)
            if version and sets.is_unfaithful(version, pops="pop()" in prediction.members):
                version.lose()
        for resource, version in versions.items():
            self.take(resource, version, watch=self.lane not in REMOTE)
            if version and resource not in self._unverified:
                version.verified_in = run
        for name in sorted(self.source.names.required - self._named_values.keys()):
            is_input = variable(name) in prediction.inputs
            if is_input and not prediction.alone and not self.notebook.namespace.is_given(name):
                raise UndefinedInput(self.undefined(name))

    def _verify(self, version: CellVersion, run: object) -> None:
        """Release an input that something other than a cell, such as a callback, has changed."""
        if version.verified_in is run or version.in_flight or not version.is_hashed:
            return
        expected = (
            version.resource in self.prediction.mutates or self.cell.each or self.lane in REMOTE
        )
        if not is_mutable(version):
            return
        if version.fingerprint.seconds > SLOW_TO_HASH and not expected:
            self._unverified.add(version.resource)  # the hashing after the cell will show that too
        elif digest_again(version.get()) != version.fingerprint.digest:
            for member in family([version]):
                member.release()

    def undefined(self, name: str) -> str:
        cell, index = self.cell, self.notebook.index
        hint = suggest(name, (v.name for v in index.variables() if index.version(v, cell)))
        if any(other.position > cell.position for other in index.binders(name)):
            hint = " A cell below it does: move that one up."
        return f'task "{cell.label}" reads `{name}`, but no cell above it defines that name.{hint}'

    def set_up(self, thread_settings: dict[Resource, Any]) -> None:
        """Put the process and the namespace in the state that the cell should find."""
        cell, prediction = self.cell, self.prediction
        self.start_trace(expected_trace(self.key, prediction.without_listing()))
        if calls := lingering.heeded(cell, self.notebook):
            self.trace.snapshot = Code.LINGERS(calls[0].function)
        if lasting := self.state.inputs.keys() & self.notebook.initial_globals.lasting:
            self.trace.outside(Code.USES_UNHASHED(str(min(lasting))), external=False)
        if self.source.opaque:
            self.trace.outside(Code.USES(self.source.opaque), external=False)
        if self.lane not in REMOTE and not (cell.each or self._is_bare):
            self.trace.on_look_up = self._check_names
        self.state.start()
        self._lend()
        if self.lane not in REMOTE:
            self._hand_over()
        self._clear_stale_caches()
        if self.lane in REMOTE:
            thread_settings = process_state.library_settings(cell, self.notebook)
        has_globals = not (prediction.private or self._is_bare or self.lane in REMOTE)
        self.program = program.Program(
            self.source.compile(self._globals if has_globals else ()),
            self.source.shows_value and not cell.each and not self.is_tentative,
            prediction.plots,
            thread_settings,
            bool(prediction.alone),
            self.is_tentative,
            None if self.lane in REMOTE or cell.each else self.notebook.context,
        )

    def _check_names(self, words: set[str]) -> None:
        """End the attempt if a query names a frame that it was not given."""
        cell, notebook = self.cell, self.notebook
        with notebook.lock:
            others = (
                words - cell.seen_in_sql - {resource.name for resource in self.prediction.inputs}
            )
            given = (w for w in sorted(others) if nearest(notebook.index.givers(variable(w)), cell))
            if missed := [name for name in given if may_be_table(info_at(name, cell, notebook))]:
                cell.seen_in_sql.update(missed)
                cell.prediction, self.conflict = None, Code.NAMED_IN_SQL(missed[0])
                raise StartOver(self.conflict)

    def _clear_stale_caches(self) -> None:
        """A cached function must not answer from globals or files that an edit has replaced."""
        for function in self.prediction.caches if self.prediction.cached_files else ():
            if has_read_old_files(function, self.notebook):
                function.cache_clear()
        for resource, value in self.values.items():
            if isinstance(value, CachedFunction) and (version := self.inputs[resource]):
                now = {r: self.inputs.get(r) for r in map(variable, self.prediction.globals_read)}
                if any(
                    old.retired and not old.equals(now.get(old.resource, old))
                    for old in version.cached_from
                ):
                    value.cache_clear()
                version.cached_from = list(filter(None, now.values()))

    def _lend(self) -> None:
        space, index, deletes = (
            self.notebook.namespace,
            self.notebook.index,
            self.source.names.deletes,
        )
        values = self._named_values
        if self._is_bare:
            for resource in {*index.variables(), *map(variable, space.published)}:
                if resource not in self.values and index.version(resource, self.cell) is None:
                    space.lend(resource.name, NOTHING)
            for name, value in values.items():
                space.lend(name, value)
            self._namespace_before = dict(space.values)
            return
        for name in (resource.name for resource in self.pins if resource.is_variable):
            if name not in space.hidden and name not in _ENVIRONMENT:
                space.lend(name, values.get(name, _UNTOUCHED if name in deletes else NOTHING))
        for name in self.cell.options.shared:
            version = self.inputs.get(variable(name))
            if version and name in values and space.published.get(name) is not version:
                space.show(version)
        unread = (name for name in deletes if variable(name) not in self.prediction.inputs)
        self._own = dict.fromkeys(unread, _UNTOUCHED) | values
        if self.prediction.private:
            self._own |= {name: space.values[name] for name in _ENVIRONMENT if name in space.values}
        else:
            self._own = {name: v for name, v in self._own.items() if name not in self._globals}

    def _hand_over(self) -> None:
        """Leave the cell's own variable as the only holder of an object that it frees."""
        space = self.notebook.namespace
        for resource in self.prediction.frees:
            if resource.name in self._own:
                space.values.pop(resource.name, None)
            space.displaced[resource.name] = NOTHING
        self.let_go()

    def collection(self) -> Any:
        """Evaluate the expression after `--each`, and leave what it touched in `listed`."""
        each, listing, space = self.cell.each, self.prediction.listing, self._named_values
        assert each is not None and listing is not None
        self._refuse_global_item(each)

        def evaluate() -> Any:
            exec(each.collection.compile(()), space)
            found = space[LAST]  # a generator such as `Path.glob` has yet to do its reading
            return found if isinstance(found, Sized) else split(self.cell.name, found)

        key = Key(libraries=listing.libraries)
        for name in (*each.collection.names.reads, *listing.globals_read):
            version = self.inputs.get(variable(name))
            key.traits |= version.info.traits if version else {}
        trace = expected_trace(key, listing)
        trace.members = listing.members | self.prediction.members  # an entry's `stat` is not traced
        found, self.listed = traced(trace, evaluate)
        return found

    def _refuse_global_item(self, each: Each) -> None:
        """A loop would give its variable to the functions above, but items run side by side."""
        for resource in sorted(self.prediction.item_inputs & self.values.keys()):
            version = self.inputs[resource]
            reads = version.fingerprint.reads if version and version.info.definitions else ()
            for space, name in reads:
                if space is self.notebook.namespace.values and name in each.target.names.binds:
                    raise TaskError(
                        f"`{resource}` reads a global `{name}`, and would not see the item of that "
                        f'name in task "{self.cell.name}". Pass it as an argument, or rename one.'
                    )

    def give_item(self, job: Job, item: object) -> None:
        """Give the job the call for an item, which gets a namespace of its own."""
        self.give(job, self.trace.copy(), self.unpack_item(item))

    def unpack_item(self, item: object) -> dict[str, Any]:
        assert self.cell.each is not None
        bound = {ITEM: item}
        exec(self.cell.each.target.compile(()), {}, bound)
        del bound[ITEM]
        return bound

    def give(self, job: Job, trace: Trace, item: dict[str, Any] | None = None) -> None:
        real = self.notebook.namespace.values
        if self.lane in REMOTE:
            call = self._remote_call(item)
        elif self._is_bare:
            call = (program.run, self.program, real, real)
        else:
            own = self._own | item if item else self._own
            call = (program.run, self.program, own if self.prediction.private else real, own)
        job.fn, job.args, job.modules = traced, (trace, *call), self.key.modules

    def _remote_call(self, item: dict[str, Any] | None) -> tuple[Any, ...]:
        prediction, given = self.prediction, self._named_values
        if item:
            given = {n: v for n, v in given.items() if variable(n) in prediction.item_inputs} | item
        shared = [given.get(name) for kin in self._families if kin[1:] for name in kin]
        real = self.notebook.namespace.values
        packer = AliasPacker([Walk([] if item else shared)], {}, {}, real, exact=False)
        try:
            packed = packer.pack((given, packer.copied))
        except Exception as error:
            raise transfer_error(self.cell.label, given, error) from None
        self._copied = packer.copied
        if item:
            lent = [name for name, value in given.items() if kind_of(value) in _LENT]
            return program.run_elsewhere, self.program, packed, None, [lent]
        binds = sorted(resource.name for resource in prediction.outputs if resource.is_variable)
        return program.run_elsewhere, self.program, packed, binds, self._families

    def unpack(self, returned: Packed, item: object = NOTHING) -> Any:
        """Return what `program.run_elsewhere` has sent back."""

        def resolve(token: Any) -> Any:
            if isinstance(token, int):
                return self._copied[token]
            return find(walk_of(token[0]), token)

        @cache
        def walk_of(name: str) -> Walk:
            return Walk((self._named_values | self.unpack_item(item))[name])

        return unpack(returned, resolve, self.notebook.namespace.values)

    def observe(
        self, running: Iterable["CellAttempt"]
    ) -> tuple[dict[Resource, Any], list[Resource]]:
        """Return the variables that the attempt changed in place, and the process state.

        It is in conflict with any running attempt that has one of them in use.
        """
        cell, mutated = self.cell, self.mutated()
        moved = [] if self.lane in REMOTE else self.state.moved()
        detached = {copy.resource for copy in self.notebook.index.detached(mutated, cell)}
        written, released = self.consume(mutated)
        ordered = {r for r in moved if self.state.inputs[r] or not r.is_generator}
        is_foreseen = self.prediction.mutates.issuperset([*mutated, *ordered])
        is_foreseen &= all(resource.is_generator for resource in moved)
        if cell.seen_mutating or not is_foreseen or self.prediction.alone:
            cell.prediction = None
        if self.in_order:  # nothing is forgotten, so that no change is a surprise twice
            cell.seen_mutating |= mutated | ordered
        elif not self.conflict:
            cell.seen_mutating = mutated | ordered
        for other in running:
            common = [
                r for r, v in other.inputs.items() if v in released and not other.cell.shares(r)
            ]
            common += [r for r in ordered & cell.seen_mutating if r in other.state.inputs]
            if common and other.lane not in REMOTE:
                other.conflict = Code.CHANGED_WHILE_USED(str(common[0]), cell.label)
                self.conflict = Code.CHANGED_WHILE_USED(str(common[0]), other.cell.label)
                other.cell.seen_mutating.update(common)
                other.cell.prediction = None
        # An alias that was still in the store missed the change; or it may not be this cell's.
        for resource, value in written.items():
            version = self.inputs[resource]
            missed = value is NOTHING or resource in detached
            if version and (missed or resource in self._unverified) and not self.conflict:
                self.conflict = Code.CHANGED_WHILE_USED(resource.name, version.origin.cell.label)
        self._follow_shared()
        return written, moved

    def _follow_shared(self) -> None:
        """A `--shared` variable has one version, which simply follows the live one."""
        notebook, space = self.notebook, self.notebook.namespace
        for name in space.values.keys() & self.cell.options.shared:
            version = notebook.index.version(variable(name), self.cell)
            version = version or notebook.add_output(notebook.index.base, variable(name), None)
            version.overwrite(space.values[name])
            space.published[name] = version

    def abandon(self) -> None:
        """Release what the attempt may still change."""
        for version in family(filter(None, map(self.inputs.get, self.prediction.mutates))):
            version.release()

    def bound(self) -> dict[str, Any]:
        """Return the names that the cell assigned or deleted, with what they hold now."""
        space, names = self.notebook.namespace, self.source.names
        real, found = space.values, {}
        if self._is_bare:
            old = self._namespace_before
            differ = [n for n in [*real, *old] if real.get(n, NOTHING) is not old.get(n, NOTHING)]
            for name in [*differ, *names.sure, *sorted(self.source.star_imported)]:
                if not space.is_the_shells(name):
                    found[name] = real.get(name, NOTHING)
                    space.displaced.setdefault(name, old.get(name, NOTHING))
            return found
        for name in [*names.binds, *sorted(self.prediction.globals_bound)]:
            is_global = not self.prediction.private and name in self._globals
            value = (real if is_global else self._own).get(name, NOTHING)
            before = self.values.get(
                variable(name), _UNTOUCHED if name in names.deletes else NOTHING
            )
            if name not in self.cell.options.shared and (value is not before or name in names.sure):
                found[name] = value
        return found

    def result(self, mutated: Iterable[Resource] = (), moved: Collection[Resource] = ()) -> Result:
        result = self.new_result(mutated)
        result.inputs |= self.state.read(moved) | (
            {} if self.cell.name else self.state.watched_inputs
        )
        result.code, result.in_order = self.code, self.in_order
        result.facts = rules.facts_of(self.key)
        result.settings = self.key.parts.get(Part.SETTINGS, "")
        return result

    def leftovers(self, written: dict[Resource, Any], moved: list[Resource]) -> Result:
        """Return what a failed attempt has done so far, which a plain cell would leave behind."""
        result = self.result(written, moved)
        values = written | {variable(name): value for name, value in self.bound().items()}
        values = {resource: value for resource, value in values.items() if value is not NOTHING}
        values |= self.state.outputs(moved, self.program.settings_after, result.provenance)
        result.outputs = {r: Version(r, result, value) for r, value in values.items()}
        self.mark_handles(result)
        return result

    def release(self) -> None:
        """Drop its values. The run keeps its attempts until it ends."""
        self.values, self._own, self._namespace_before = {}, {}, {}
