"""A cell on its way through the executor."""

import ast
import os
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from importlib import import_module
from itertools import filterfalse
from typing import Any

from flownb.adapters import NAMES, adapter
from flownb.analysis.fields import Fields
from flownb.cache import rules
from flownb.cache.cache import Payload, Stale
from flownb.cache.entry import CacheEntry
from flownb.cache.keys import Key, Part
from flownb.cache.portable import PortableKey
from flownb.cache.rules import ReusePolicy
from flownb.cells import keys, markers, outputs, rewinding, sets
from flownb.cells.attempt import CellAttempt, connections_of
from flownb.cells.cell import Cell, CellEvent, CellVersion, Result, State
from flownb.cells.index import can_share
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import predict
from flownb.cells.run_state import RunState
from flownb.cells.source import Source
from flownb.cells.staleness import (
    LeftByLowerCell,
    cleared_folders,
    is_on_disk,
    last_write_above,
    learn,
    missed_state,
    outdated,
    rewritten_by_library,
    stale_reason,
)
from flownb.cells.validation import validate_files
from flownb.engine.access import (
    NUMPY_RANDOM,
    POLARS_RANDOM,
    Hazard,
    Kind,
    Resource,
    conflicts,
    of_kind,
    variable,
)
from flownb.engine.errors import FlowError, TaskError
from flownb.engine.events import Output
from flownb.engine.graph import Node
from flownb.engine.reasons import Code, Reason
from flownb.flow.functions import REMOTE
from flownb.flow.runnable import Gathered, Splittable
from flownb.flow.version import Lost
from flownb.lanes.job import Job
from flownb.tracing import files
from flownb.tracing.output import displayed, shell
from flownb.tracing.state import PATCHED
from flownb.tracing.trace import Trace
from flownb.values.aliases import Walk
from flownb.values.fingerprint import fingerprint, traits_of
from flownb.values.info import NOTHING
from flownb.values.libraries import CLIENTS, is_local, unknown_among

_TEMPORARY = re.compile(r"[._]context|catch_|redirect_|contextlib|patch(?!.*start)")


class ConflictError(Exception):
    """An attempt's result cannot count, as the cell went ahead of one that affects it."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class CellRunnable(Splittable):
    attempt: CellAttempt
    lends_items = True
    unknown: Collection[Resource] = ()  # in a preview: the inputs that are yet to be made

    def __init__(self, cell: Cell, node: Node, run: RunState) -> None:
        self.cell, self.node, self._run, self._notebook = cell, node, run, run.notebook
        self.name, self.task, self.flow = node.name, cell.name, cell.section.flow
        self.lane, self.options, self.is_cached = node.lane, cell.options, bool(cell.name)
        self.is_split, self.may_leave_nothing = bool(cell.options.each), cell.is_implicit
        # Items that seed a global generator take turns, and the last leaves its state behind.
        self._items_seed = self.is_split and bool(predict(cell, run.notebook).seeds)
        if self._items_seed or (
            self.is_split and self.lane not in REMOTE and _takes_turns(cell, run.notebook)
        ):
            self.options = replace(cell.options, limit=1)

    @cached_property
    def key(self) -> Key:  # type: ignore[override]
        cell, notebook = self.cell, self._notebook
        if cell.name:
            return keys.key_of(cell, notebook, self.unknown)
        inputs = (notebook.index.version(r, cell) for r in predict(cell, notebook).inputs)
        return keys.modules_key(cell, inputs, notebook)

    @cached_property
    def policy(self) -> ReusePolicy:  # type: ignore[override]
        cell, notebook, run = self.cell, self._notebook, self._run
        keep = "never" if cell.options.shared else cell.options.keep or cell.section.keep
        policy = ReusePolicy(keep)
        if run.store and cell.name:
            policy = run.store.policy(cell.name, keep, run.goal.named, is_split=self.is_split)
        policy.forced &= cell not in run.forced
        if cell.result is None and policy.resumed_since is None and cell.executions == 1:
            policy.resumed_since = notebook.resumed_since  # the kernel's first run began resuming
        if cell.is_implicit and run.goal.requested:  # executing it takes a new snapshot, as ever
            policy.resumed_since = None
        if notebook.active:  # a mere preview resumes nothing
            cell.holds_since = min(cell.holds_since, policy.resumed_since or cell.holds_since)
        policy.held_since = (
            time.time() if self._items_seed and stale_reason(cell, notebook) else cell.holds_since
        )
        policy.excused = LeftByLowerCell(cell, notebook.index)
        policy.overwritten = self._overwritten
        policy.not_before = last_write_above(cell, notebook)
        return policy

    def _overwritten(self, path: str) -> bool:
        """Whether a file is as a lower task left it, whose result this kernel has yet to meet."""
        store = self._run.store
        name = store.cache(self.flow).left_by(path) if store else None
        others = [other for other in self._notebook.tasks if other.name == name]
        if not others:
            return name is not None and self._run.goal.partial
        return others[0].position > self.cell.position and others[0].result is None

    def check(self) -> Stale | None:
        cell, run = self.cell, self._run
        if reason := stale_reason(cell, self._notebook):
            return Stale(self._undefined_input() or reason)
        assert cell.result is not None
        self.result, has_run = cell.result, cell in run.ran
        # If its attempt did not count, what called for that attempt may still hold.
        is_unchecked = cell.state is State.DECLARED or (has_run and cell.state is State.STALE)
        if has_run and not is_unchecked:
            return None
        if cell.name and cell not in run.checked and (name := self._shared_above()):
            return Stale(Code.INPUT_CHANGED(name))  # its key will tell
        if cell.name and run.store is None:
            return Stale(Code.REUSE_OFF())
        if not is_unchecked and (run.goal.partial or cell in run.checked):
            reason = rewritten_by_library(cell.result, self._notebook)
        else:
            reason = self._changed_outside(cell.result)
        return Stale(reason) if reason else None

    def _shared_above(self) -> str:
        """Return an input that a task above has just had as `--shared`, and so gave no version."""
        cell, read = self.cell, predict(self.cell, self._notebook).inputs
        above = (c for c in self._run.sharers if c.position < cell.position)
        return next((n for c in above for n in c.options.shared if variable(n) in read), "")

    def _undefined_input(self) -> Reason | None:
        """For a preview. A run fails instead, with more to say."""
        cell, notebook = self.cell, self._notebook
        prediction = predict(cell, notebook)
        if notebook.active or prediction.alone or not cell.name:
            return None
        for resource in sorted(
            map(variable, cell.source.names.required) & prediction.inputs.keys()
        ):
            above = (c for c in notebook.index.givers(resource) if c.position < cell.position)
            is_given = notebook.index.version(resource, cell) or any(above)
            if not (is_given or notebook.namespace.is_given(resource.name)):
                self.is_cached = False
                return Code.INPUT_UNDEFINED(resource.name)
        return None

    def _changed_outside(self, result: Result) -> Reason | None:
        """Return what speaks against a result that does follow from the cells above it."""
        cell = self.cell
        if result.modules != keys.modules_digest(result, self._notebook):
            return Code.MODULE_CHANGED()
        if not cell.name:
            return result.trace.changed_input(LeftByLowerCell(cell, self._notebook.index))
        is_latest = result.pulled and result.created >= self.policy.not_before
        if is_latest and cell.is_fresh and not self.policy.forced:
            return rules.files_changed(result, self.policy)  # it counts as made by this run
        incomplete = Code.ITEMS_FAILED() if result.incomplete else None
        return (
            self.policy.refusal(result.created)
            or incomplete
            or rules.first_broken(result, self.policy)
        )

    def unmet(self, entry: CacheEntry) -> Reason | None:
        conditions, policy = entry.info["conditions"], self.policy
        if "setting" in conditions:
            return Code.SETS_UP_KERNEL()
        library = conditions.get("library")
        if library and policy.keep is None and entry.created < self._notebook.created:
            return Code.STATE_IN_LIBRARY(library)
        if "partial" in conditions and policy.resumed_since is None and policy.keep is None:
            return Reason.from_json(conditions["partial"])
        return keys.unmet_condition(conditions, self.cell, self._notebook)

    def rescue(self, stale: Stale) -> bool:
        assert self._run.store is not None
        cache = self._run.store.cache(self.flow)
        given, entry = (self.key, self.policy, self.unmet), None
        if self.cell.is_implicit:  # its name has a number, which changes with the cells above
            entry = cache.find_elsewhere([self.flow], None, *given)
        if not entry and cache.others and self.flow == self._notebook.section.flow:
            entry = cache.find_elsewhere(cache.others, self.task, *given)
        if entry:
            cache.adopt(self.task, self.key, entry, self.policy)
        return bool(entry)

    def complete(self, key: PortableKey) -> None:
        keys.complete_portable_key(key, self.cell, self._notebook)

    def item_reader(self) -> Callable[[object], dict[str, tuple[object, Fields]]]:
        fields = lru_cache(lambda name: keys.fields_of(name, self.cell, self._notebook))

        def read(item: object) -> dict[str, tuple[object, Fields]]:
            # Unpacking anything else might use it up.
            is_bound = type(item) is tuple or self.cell.each.target.text.isidentifier()  # type: ignore[union-attr]
            bound = self.attempt.unpack_item(item) if is_bound else {"": item}
            return {name: (value, fields(name) if name else None) for name, value in bound.items()}

        return read

    def restore(self, entry: CacheEntry) -> Reason | None:
        cell, notebook, conditions = self.cell, self._notebook, entry.info["conditions"]
        result = Result(cell, cell.source, cell.code, trace=entry.trace, facts=entry.facts)
        result.created = result.started = entry.created
        result.output, result.from_task = entry.output, True
        result.seconds = entry.seconds
        result.settings = self.key.parts.get(Part.SETTINGS, "")
        result.mutated = frozenset(map(variable, conditions.get("changed", ())))
        generators = (Resource(Kind.GENERATOR, name) for name in conditions.get("generators", ()))
        reads = [
            *predict(cell, notebook).inputs,
            *keys.globals_in(self.key),
            *result.mutated,
            *generators,
        ]
        result.inputs = {resource: notebook.index.version(resource, cell) for resource in reads}
        if violation := validate_files(result, notebook.index):
            return learn(cell, violation)
        try:
            outputs.restore_outputs(result, entry, notebook)
            self._attach(result, entry)
            _import_submodules(cell.source)
            sets.rehash(result)
        except (LookupError, ImportError, Lost):
            _retire(result)
            return Code.DAMAGED()
        if reason := markers.missed(result, notebook.index) or missed_state(result, notebook):
            _retire(result)
            return reason
        self.result = result
        self._accept(result, CellEvent.VERIFIED)
        return None

    def start(self) -> CellAttempt:
        self.attempt = CellAttempt(self.cell, self.key, self.lane, self._notebook)
        return self.attempt

    def prepare(self, job: Job) -> None:
        attempt = self.attempt
        attempt.give(job, attempt.trace)
        changes = (
            resource for resource in attempt.prediction.access.changes if not resource.is_random
        )
        self.has_effects = bool(attempt.trace.snapshot) or any(changes)

    def validate(self, value: Any) -> bool:
        attempt, cell, notebook = self.attempt, self.cell, self._notebook
        attempt.trace = self.trace
        if self.trace.refusal:  # which the cell's own handler has swallowed
            attempt.conflict = Code.EFFECT_TOO_SOON(self.trace.refusal)
        written, moved = attempt.observe(self._run.running.values())
        if attempt.conflict:
            raise ConflictError(attempt.conflict)
        self._refuse_if_overwritten()
        self._note_unseeded(moved)
        prediction = attempt.prediction
        if self.lane in REMOTE:
            value, bound, returned = attempt.unpack(value)
            names = {*attempt.source.names.binds, *prediction.globals_bound}
            bound = {name: each for name, each in bound.items() if name in names}
            written = {variable(name): each for name, each in returned.items()}
            if attempt.is_tentative:
                self._take_in(value, bound, returned)
        else:
            bound = attempt.bound()
        if not cell.name:
            bound, notebook.extra_outputs = bound | notebook.extra_outputs, {}
        result = self._draft = attempt.result(written, moved)
        result.last = value
        values = written | {variable(name): each for name, each in bound.items()}
        # Whether a client's reply, say, was the same as last time cannot be seen in what holds it.
        self._origin = self.origin(
            repeatable=bool(prediction.services)
            and NAMES.isdisjoint(prediction.libraries - CLIENTS)
        )
        origin = (lambda: self._origin) if cell.name else result.provenance
        states = attempt.state.outputs(moved, attempt.program.settings_after, origin)
        self._add_outputs(result, values, states, self._origin)
        return bool(values or states or not cell.name)

    def _take_in(self, last: Any, *variables: dict[str, Any]) -> None:
        """Show the last value of a cell that `--on auto` sent away, unless it had better stay."""
        found = fingerprint([last, *variables])
        if not found.traits.keys() <= {"object"} or hasattr(last, "_ipython_display_"):
            raise ConflictError(Code.STAYED_HERE())
        if last is not None and self.attempt.source.shows_value and self._notebook.active:
            data, metadata = shell().display_formatter.format(last)
            driver = self._notebook.active.driver
            driver.post(displayed(driver.now(), self.name, data, metadata | {"flownb": "result"}))

    def _add_outputs(
        self, result: Result, values: dict[Resource, Any], states: dict[Resource, Any], origin: str
    ) -> None:
        attempt, notebook = self.attempt, self._notebook
        outputs.add_outputs(result, values | states, origin, attempt.prediction.inputs, notebook)
        attempt.mark_handles(result)
        notebook.installed |= {resource: result.outputs[resource] for resource in states}
        # An attempt that began when all above had ended, and was not overtaken, is valid as it is.
        is_current = result.code == self.cell.code and self.cell in notebook
        is_speculative = attempt.overtaken or not attempt.in_order
        if is_current and is_speculative and (reason := outdated(result, notebook)):
            _retire(result)
            raise ConflictError(reason)

    def _note_unseeded(self, moved: Collection[Resource]) -> None:
        attempt, prediction = self.attempt, self.attempt.prediction
        if attempt.state.is_unseeded:
            self.trace.outside(Code.UNSEEDED(), external=False)
        for generator in {*prediction.generators, *of_kind(Kind.GENERATOR, moved)} - {
            *prediction.seeds
        }:
            # If a cell that is known to draw ran meanwhile, the generator's moving is its doing.
            is_its_doing = generator in prediction.mutates or generator not in attempt.others_draw
            is_its_doing &= not (generator == NUMPY_RANDOM and self.trace.only_wasted)
            drew = generator in prediction.generators or (generator in moved and is_its_doing)
            if drew and attempt.state.inputs.get(generator) is None:
                self.trace.outside(Code.UNSEEDED(), external=False)

    def _refuse_if_overwritten(self) -> None:
        """Fail if a lower cell got to a file first, where the write barrier could not hold it."""
        cell, trace, index = self.cell, self.trace, self._notebook.index
        lower = [
            a for c, a in self._run.ran.items() if a.trace.writes and c.position > cell.position
        ]
        for other in lower:
            hazards = (found.hazard for found in conflicts(trace.access, other.trace.access))
            if Hazard.READ not in hazards:
                continue
            for (how, path), seen in trace.reads.items():
                if path not in other.trace.before or index.file_writer(path, cell):
                    continue
                earlier = cell.result.trace.reads.get((how, path), "") if cell.result else ""
                if _came_after(how, path, seen, other.trace) and not files.same(seen, earlier):
                    other.cell.follows[cell] = Code.READ_FILE(files.shown(path))
                    raise TaskError(
                        f'task "{other.cell.label}" wrote {files.shown(path)} before '
                        f'"{cell.label}", which is above it, had read that file. '
                        f'Give "{other.cell.label}" --after {cell.label}.'
                    )

    def pack(self) -> Payload:
        result, prediction = self._draft, self.attempt.prediction
        payload = outputs.pack_outputs(result, self._notebook)
        conditions = payload.info["conditions"] = keys.conditions_of(result)
        payload.info["origin"] = self._origin
        if payload.problem:
            conditions["partial"] = payload.problem.to_json()
        # A global that a module lacked until now has no version to be put back from.
        created = {
            *of_kind(Kind.GLOBAL, prediction.access.writes)
        } - self.attempt.state.inputs.keys()
        changes = prediction.settings | prediction.patches | {*map(str, created)}
        if lasting := sorted(filterfalse(_TEMPORARY.search, changes)):
            conditions["setting"] = lasting[0]
        if library := rewinding.left_state_in(self.attempt):
            conditions["library"] = library
        return payload

    def commit(self, entry: CacheEntry | None, output: Output) -> None:
        result, notebook = self._draft, self._notebook
        result.output = output if self.cell.name else []
        result.pulled, result.remade = self._run.goal.partial, self.stale.reason.must_run
        if entry:
            result.created, result.seconds = entry.created, entry.seconds
            self._attach(result, entry)
        for version in self._tied_to_library(result):
            for member in version.group:
                member.load = None
        for version in result.outputs.values():
            version.verified_in = self._run  # it was hashed a moment ago
        self._accept(result, CellEvent.COMMITTED if notebook.active else CellEvent.VERIFIED)
        self.attempt.release()
        notebook.release_unused([*result.inputs, *result.outputs])

    def _tied_to_library(self, result: Result) -> list[CellVersion]:
        """Return the outputs of which a copy may have lost its ties to a library."""
        if result.trace.was_seen_outside or self.policy.keep or "client" in self.key.traits:
            return []  # it is too dear to make them again
        # An unknown library may hold on to an object that it has changed, if only weakly.
        held = result.mutated if unknown_among(self.attempt.prediction.libraries) else ()
        return [
            version
            for resource, version in result.outputs.items()
            if resource.is_variable and version.info.kind != "module"
            if (result.trace.snapshot and unknown_among(version.info.libraries))
            or (version.info.kind == "object" and (resource in held or PATCHED in result.outputs))
        ]

    def _attach(self, result: Result, entry: CacheEntry) -> None:
        assert self._run.store is not None
        result.stored = {"row": entry.id}
        outputs.attach(result, self._run.store.cache(self.flow), entry, self._notebook)

    def _accept(self, result: Result, event: CellEvent) -> None:
        if self.cell in self._notebook:
            result.modules = keys.modules_digest(result, self._notebook)
            self._notebook.set_result(self.cell, result)
            self._notebook.apply(self.cell, event)
            self._clear_leftovers()

    def _clear_leftovers(self) -> None:
        """A cell above that removes a folder would remove what this one wrote there last time."""
        cleared = tuple(cleared_folders(self.cell, self._notebook))
        if not (cleared and self._run.store and self._notebook.active):
            return
        for path, state in self._run.store.cache(self.flow).written_by(self.task):
            is_left = path.startswith(cleared) and not self._notebook.index.file_writer(path, None)
            if is_left and os.path.isfile(path) and is_on_disk(path, state):
                os.remove(path)

    # Items.

    def collection(self) -> Any:
        if not self._notebook.active:
            if self._listing_draws:  # a preview must leave the generator where it is
                raise TaskError(Code.DRAWS_RANDOM())
            self.start().load_inputs(self._run)
        return self.attempt.collection()

    @property
    def _listing_draws(self) -> list[Resource]:
        listing = predict(self.cell, self._notebook).listing
        return of_kind(Kind.GENERATOR, listing.access.changes) if listing else []

    def prepare_items(self) -> None:
        attempt, prediction = self.attempt, self.attempt.prediction
        for resource in prediction.access.writes & prediction.item_inputs & attempt.values.keys():
            traits = traits_of(type(attempt.values[resource]))
            is_meant_to_be_shared = traits.keys() & {"signal", "opaque", "worker"}
            if not (self.cell.shares(resource) or is_meant_to_be_shared):
                raise self._items_change(resource)
        for generator in {*prediction.generators} - {*prediction.seeds}:
            if attempt.state.inputs.get(generator):
                raise self._items_change(generator)

    def prepare_item(self, job: Job, item: object) -> None:
        self.attempt.give_item(job, item)

    @cached_property
    def lent(self) -> Mapping[str, Walk]:  # type: ignore[override]
        inputs = (self.attempt.inputs.get(r) for r in sorted(self.attempt.prediction.item_inputs))
        return {v.name: v.walk for v in inputs if v and can_share(v) and v.walk.nodes}

    def item_result(self, item: object, value: Any, trace: Trace) -> Any:
        if self.attempt.prediction.generators or POLARS_RANDOM in self.attempt.prediction.mutates:
            trace.outside(Code.DRAWS_RANDOM(), external=False)
        return self.attempt.unpack(value, item)[0] if self.lane in REMOTE else value

    def validate_items(self) -> None:
        attempt = self.attempt
        mutated = attempt.mutated(presuming=False)
        self._written, _ = attempt.consume(mutated)
        moved = [r for r in attempt.state.moved() if not r.is_generator or r in self._listing_draws]
        self._drawn = of_kind(Kind.GENERATOR, moved)
        if not all(map(attempt.state.inputs.get, self._drawn)):
            attempt.listed.outside(Code.UNSEEDED(), external=False)
        self._states = attempt.state.outputs(moved, None, lambda: self.key.digest)
        if by_items := sorted(mutated & attempt.prediction.item_inputs):
            raise self._items_change(by_items[0])

    def has_other_key(self) -> bool:
        return bool(of_kind(Kind.GLOBAL, {*self._states, *self.attempt.prediction.access.changes}))

    def commit_items(self, items: Gathered) -> None:
        written = {r: value for r, value in self._written.items() if value is not NOTHING}
        result = self._draft = self.attempt.result(written, self._drawn)
        result.trace, result.incomplete = items.trace, not items.complete
        result.stored = items.stored
        listed = self.attempt.listed
        is_dated = items.trace.snapshot or self.policy.keep or not listed.snapshot
        result.created = (is_dated and items.oldest) or result.started
        result.trace.add(listed)
        resource = variable(self.cell.name)
        self._add_outputs(result, written | {resource: items.value}, self._states, self.key.digest)
        if not result.outputs[resource].is_marker:
            result.outputs[resource].digest = items.fingerprint.digest
        self.commit(None, items.output)

    def _items_change(self, resource: Resource) -> FlowError:
        kind = type(self.attempt.values.get(resource)).__name__
        if resource.is_generator or kind in ("Generator", "RandomState", "Random"):
            return FlowError(
                f'the items of task "{self.task}" would draw from `{resource}` in no fixed order. '
                "Give each a generator of its own, such as `np.random.default_rng([seed, x])`."
            )
        return FlowError(
            f'the items of task "{self.task}" change `{resource}`, which they all share. End the '
            f"cell with the item's result instead, or give it --shared {resource}."
        )


def _takes_turns(cell: Cell, notebook: Notebook) -> bool:
    prediction = predict(cell, notebook)
    watched = (r for r in of_kind(Kind.STATE, prediction.mutates) if r.owner)
    is_single = any(adapter(name).takes_turns for name in prediction.libraries)
    owners = (setting.partition(".")[0] for setting in prediction.settings)
    sets_global = prediction.calls_setter or any(map(is_local, owners))
    return is_single or sets_global or bool(connections_of(cell, notebook)) or any(watched)


def _retire(result: Result) -> None:
    for version in result.outputs.values():
        version.retire()


def _came_after(how: str, path: str, seen: str, writer: Trace) -> bool:
    """Whether a read saw a file as another cell's write had left it."""
    before = writer.appends.get(path, writer.before[path]) if how == "read" else writer.before[path]
    if before == files.MISSING:
        return seen != files.MISSING
    return how == "read" and is_on_disk(path, seen)


def _import_submodules(source: Source) -> None:
    """`import a.b` binds only `a`, so the stored value alone would not bring `a.b` back."""
    imports: Sequence[ast.Import] = [s for s in source.body if isinstance(s, ast.Import)]
    for alias in (alias for statement in imports for alias in statement.names):
        if "." in alias.name and not alias.asname:
            import_module(alias.name)
