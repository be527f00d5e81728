"""A function task on its way through the executor. No other task sees its changes to an input."""

import copy
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from flownb.adapters import adapter
from flownb.analysis.effects import Prediction
from flownb.analysis.fields import Fields, fields_of_argument
from flownb.analysis.predictor import Arguments, predict_call
from flownb.cache.cache import Cache, Payload, Stale
from flownb.cache.entry import CacheEntry
from flownb.cache.keys import Key, Part, value_digest
from flownb.cache.portable import PortableKey, may_differ
from flownb.cache.rules import ReusePolicy
from flownb.engine.access import NUMPY_RANDOM, Resource, variable
from flownb.engine.errors import TaskError
from flownb.engine.events import Output
from flownb.engine.reasons import Code, Reason
from flownb.flow.function_keys import FunctionKeys, FunctionVersion, binds_constants
from flownb.flow.functions import REMOTE, FunctionTask, load_call
from flownb.flow.placer import Crossing, may_cross
from flownb.flow.runnable import Gathered, Splittable, pack_value, tokens_for
from flownb.flow.turns import connections_in, in_turn
from flownb.flow.version import Lost
from flownb.lanes.job import Job
from flownb.tracing import state
from flownb.tracing.trace import Trace
from flownb.tracing.tracer import traced
from flownb.values import libraries
from flownb.values.aliases import Walk
from flownb.values.digests import digest_of
from flownb.values.fingerprint import digest_again, fingerprint
from flownb.values.pickling import ATOMS, pack, unpack


class FunctionRunnable(Splittable):
    node: FunctionTask
    _generators: Mapping[Resource, object] = {}  # their states before the call
    _locks: Sequence[Any] = ()

    def __init__(
        self,
        node: FunctionTask,
        keys: FunctionKeys,
        cache: Cache,
        policy: ReusePolicy,
        yet_to_read: Callable[[str], list[str]],
    ) -> None:
        """`yet_to_read` gives the tasks that take a value and have not started."""
        self.node, self.options, self.lane = node, node.options, node.lane
        self.name = self.task = node.name
        self.is_split = bool(node.options.each)
        self.flow, self.policy, self.key = cache.flow, policy, keys.key(node)
        self._keys, self._cache, self._yet_to_read = keys, cache, yet_to_read

    def rescue(self, stale: Stale) -> bool:
        """Format 1 hashed a `partial` whole."""
        if not (self._cache.store.was_format_1 and binds_constants(self.node)):
            return False
        whole = self._keys.key(self.node, whole=True)
        found = self._cache.find(self.task, whole, self.policy, self.unmet)
        if isinstance(found, CacheEntry):
            self._cache.adopt(self.task, self.key, found, self.policy)
        return isinstance(found, CacheEntry)

    def restore(self, entry: CacheEntry) -> Reason | None:
        version = self._version(entry.info["digest"], entry.info.get("traits", {}), entry)
        if "set" in version.traits:  # its order may be another in this process
            try:
                version.digest = digest_of(version.fingerprint.digest, entry.info.get("origin"))
            except Lost:
                return Code.DAMAGED()
        self.result, self._keys.versions[self.name] = entry, version
        return None

    def complete(self, key: PortableKey) -> None:
        node = self.node
        for place, name in zip(node.places, node.inputs, strict=True):
            if key.parts.get(part := Part.INPUT.of(name), "shared") != "shared":
                version, fields = self._keys.versions[name], fields_of_argument(node.fn, place)
                if node.inputs.count(name) == 1 and not version.fingerprint.blind:
                    differs = may_differ(version.fingerprint)
                    key.put(part, version.get(), fields, follow=True, only_fields=not differs)

    def item_reader(self) -> Callable[[object], dict[str, tuple[object, Fields]]]:
        fields = fields_of_argument(self.node.fn, 0)
        return lambda item: {"": (item, fields)}

    def _version(
        self, digest: str, traits: dict[str, str], entry: CacheEntry | None
    ) -> FunctionVersion:
        version = FunctionVersion(variable(self.name), None, digest=digest)
        version.traits, version.definitions = traits, self.key.definitions
        version.created = entry.created if entry else time.time()
        if entry and entry.info["values"]:
            version.load = partial(_load, self._cache, entry, self.key.definitions)
            version.size, version.stored = entry.size_of(0), {"row": entry.id}
        return version

    def predict(self, arguments: Arguments) -> Prediction:
        return predict_call(self.node.fn, arguments)

    def prepare(self, job: Job) -> None:
        self.prepare_items()
        self.has_effects = bool(self.trace.snapshot or self._prediction.access.changes)
        self._call(job, self.trace, [])

    def prepare_items(self) -> None:
        self._prediction, self.trace = self._keys.predict(self.node, self.key, self.predict)
        if self.key.libraries or self.key.traits:
            self._generators = {
                g: state.get(g) for g in libraries.generators_of(self.key.libraries)
            }
            self._locks = (
                self._keys.turns.at(self._shared()) if self.lane in ("thread", "sync") else ()
            )

    def crossing(self) -> Crossing | None:
        prediction, trace = self._keys.predict(self.node, self.key, self.predict)
        inputs = [self._keys.versions[name] for name in self.node.inputs]
        is_data = all(version.traits.keys() <= {"object"} for version in inputs)
        is_pure = not (trace.snapshot or prediction.access.changes or self.options.shared)
        if not (is_data and is_pure and may_cross(self.key, prediction)):
            return None
        return Crossing(self.key.libraries | prediction.libraries, sum(v.size for v in inputs))

    def _shared(self) -> Iterator[Hashable]:
        """Yield what it cannot use while another task does."""
        prediction, versions = self._prediction, self._keys.versions
        yield from prediction.seeds
        yield from (n for n in prediction.libraries if adapter(n).state or adapter(n).takes_turns)
        if "client" in self.key.traits:
            inputs = [
                versions[name].get() for name in self.node.inputs if name not in self.options.shared
            ]
            held = [*inputs, self.node.fn, *(space[name] for space, name in self.key.variables)]
            yield from map(id, connections_in(Walk(held)))

    def collection(self) -> Any:
        return self._keys.versions[self.node.inputs[0]].get()

    def prepare_item(self, job: Job, item: object) -> None:
        if type(item) not in ATOMS:
            item = self._lend(FunctionVersion(variable(self.node.inputs[0]), None, item))
        self._call(job, self.trace.copy(), [item])

    def _call(self, job: Job, trace: Trace, arguments: list[Any]) -> None:
        for name in self.node.inputs[len(arguments) :]:
            version = self._keys.versions[name]
            as_it_is = name in self.options.shared or self.lane in REMOTE
            arguments.append(version.get() if as_it_is else self._lend(version))
        load_call(self.node, job, tuple(arguments))
        if self._locks:
            job.fn, job.args = in_turn, (self._locks, job.fn, *job.args)
        job.fn, job.args, job.modules = traced, (trace, job.fn, *job.args), self.key.modules

    def _lend(self, version: FunctionVersion) -> Any:
        """Return an input itself, or a copy if the task is likely to change it."""
        value = version.get()
        if type(value) in ATOMS:
            return value
        others = [reader for reader in version.readers if reader != self.name]
        if others and _is_consumed_by_use(version):
            raise _clash(others[0], self.name, version.name)
        if version.resource in self._prediction.access.changes and not version.fingerprint.blind:
            return copy.deepcopy(value)
        version.readers = (*others, self.name)
        # Under copy-on-write, a shallow copy of a frame is free and protects all but its objects.
        is_pandas = (
            version.info.kind == "frame" and hasattr(value, "iloc") and hasattr(value, "_mgr")
        )
        return value.copy(deep=libraries.frames_share_changes()) if is_pandas else value

    def validate(self, value: Any) -> bool:
        self.validate_items()
        trace = self.trace
        for generator, before in self._generators.items():
            drew = state.has_moved(generator, before, state.get(generator))
            drew &= not (generator == NUMPY_RANDOM and trace.only_wasted)
            if drew and generator not in self._prediction.seeds:
                trace.outside(Code.UNSEEDED(), external=False)
        if trace.snapshot and trace.snapshot.code is Code.CHANGES_GLOBAL:
            self._keys.forget_globals()
        self._describe(value)
        return value is not None

    def validate_items(self) -> None:
        """Undo the task's change to an input, or fail if another task may have seen it."""
        versions = self._keys.versions
        for version in map(versions.__getitem__, self.node.inputs):
            if self.name not in version.readers:
                continue
            others = [reader for reader in version.readers if reader != self.name]
            if not _was_changed(version):
                version.readers = tuple(others)
                continue
            if version.load is None:
                others += self._yet_to_read(version.name)
            if others or self.options.each:
                raise _clash(self.name, (others or [f"{self.name}'s items"])[0], version.name)
            for other in versions.values():  # any of them may hold the same object
                if other.load and (other is version or not other.readers):
                    other.release()
                    other.readers = ()

    def has_other_key(self) -> bool:
        self._keys.forget_globals()
        return self._keys.key(self.node).digest != self.key.digest

    def _describe(self, value: object) -> None:
        self._value, self._found = value, fingerprint(value)
        found, origin = self._found, None
        if found.blind:
            origin = self.origin(
                repeatable="client" in found.traits and "handle" not in found.traits
            )
        elif found.reads:  # it holds code, which is nothing without its globals
            reach = Key()
            reach.follow(found.reads, find=self._keys.fingerprint)
            origin = value_digest(reach)
        self._info: dict[str, Any] = {"digest": found.digest}
        if origin or "set" in found.traits:
            self._info = {"digest": digest_of(found.digest, origin), "origin": origin}
        if found.traits:
            self._info["traits"] = found.traits

    def pack(self) -> Payload:
        known = None if type(self._value) in ATOMS else tokens_for(self.key.definitions)[0]
        return pack_value(self._value, self._found, self._info, partial(pack, known=known))

    def commit(self, entry: CacheEntry | None, output: Output) -> None:
        version = self._version(self._info["digest"], self._found.traits, entry)
        self._keys.versions[self.name] = version.hold(self._value, self._found)

    def commit_items(self, items: Gathered) -> None:
        version = self._version(items.fingerprint.digest, items.fingerprint.traits, None)
        version.stored = items.stored
        if items.all_reused:
            version.created = items.oldest or 0.0
        self._keys.versions[self.name] = version.hold(items.value)


def _load(cache: Cache, entry: CacheEntry, definitions: list[Any]) -> list[Any]:
    try:
        return [unpack(cache.store.load(entry, 0), tokens_for(definitions)[1].__getitem__)]
    except Exception:
        cache.drop(entry)
        raise


def _is_consumed_by_use(version: FunctionVersion) -> bool:
    return "iterator" in version.fingerprint.traits and version.fingerprint.blind


def _was_changed(version: FunctionVersion) -> bool:
    return _is_consumed_by_use(version) or digest_again(version.get()) != version.fingerprint.digest


def _clash(changer: str, other: str, name: str) -> TaskError:
    return TaskError(
        f'task "{changer}" changed its input `{name}` in place, and "{other}" uses the same '
        f'object. Change a copy instead, or give both tasks shared="{name}" if that is intended.'
    )
