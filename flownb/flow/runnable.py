"""What the executor needs of a function task, an item, a target or a cell."""

import os
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from flownb.adapters import NAMES, adapter
from flownb.analysis.effects import Prediction
from flownb.analysis.fields import Fields
from flownb.analysis.paths import Exact
from flownb.cache.cache import NEW, Payload, Stale
from flownb.cache.entry import CacheEntry
from flownb.cache.keys import Key
from flownb.cache.portable import FirstReleaseKey, PortableKey
from flownb.cache.rules import Recorded, ReusePolicy
from flownb.engine.access import Kind
from flownb.engine.events import Output
from flownb.engine.graph import Node
from flownb.engine.reasons import Code, Reason
from flownb.flow.options import Options
from flownb.flow.version import Lost
from flownb.lanes.job import Job
from flownb.tracing.trace import Trace, environ_digest
from flownb.values.aliases import Walk
from flownb.values.digests import digest_of
from flownb.values.fingerprint import Fingerprint
from flownb.values.pickling import Packed
from flownb.values.secrets import mask

_NOT_IN_MEMORY = Stale(NEW)


class Reusable(Recorded, Protocol):
    @property
    def output(self) -> Output: ...
    @property
    def seconds(self) -> float: ...


class Runnable(ABC):
    """One task on its way through the executor, which calls these methods in this order."""

    name: str  # in the run
    task: str  # in the store
    flow: str
    lane: str
    key: Key
    policy: ReusePolicy
    is_cached = True  # else the store is neither read nor written for it
    is_item = is_split = False
    has_effects = False  # once it is prepared: it may change an input, or something outside
    may_leave_nothing = False  # else such a task is taken to be there for an unseen effect
    waiting_for: Sequence[str] = ()  # in a preview: the tasks with its inputs that would run first
    result: Reusable  # once it is known that an earlier one will do
    stale: Stale  # once it is known that it has to run
    trace: Trace  # once it runs

    def check(self) -> Stale | None:
        """Return why the result that is in memory will not do, or None if it will."""
        return _NOT_IN_MEMORY

    def unmet(self, entry: CacheEntry) -> Reason | None:
        """Return which of an entry's conditions, beyond its key, does not hold."""
        return None

    def rescue(self, stale: Stale) -> bool:
        """Copy a result from elsewhere in the store to this task's key. Returns whether it did."""
        return False

    @property
    @abstractmethod
    def portable_key(self) -> tuple[str, Collection[str]] | None:
        """Its portable key, and the parts of which that has only some fields."""

    @property
    @abstractmethod
    def first_release_key(self) -> str: ...

    @abstractmethod
    def restore(self, entry: CacheEntry) -> Reason | None:
        """Take up a stored result, or return why that failed."""

    @abstractmethod
    def prepare(self, job: Job) -> None:
        """Give the job its call, which returns a value and a trace."""

    @abstractmethod
    def validate(self, value: Any) -> bool:
        """Check what the call did against what was predicted. Returns whether it left a value."""

    @abstractmethod
    def pack(self) -> Payload: ...

    @abstractmethod
    def commit(self, entry: CacheEntry | None, output: Output) -> None:
        """Make the result visible to what follows."""

    def origin(self, *, repeatable: bool) -> str:
        """Return what stands in for the parts of its result that cannot be hashed."""
        trace, earlier = self.trace, self.stale.earlier
        inputs = (trace.inputs, sorted(trace.environ.items()))
        if trace.snapshot and not repeatable:
            return digest_of(self.key.digest, inputs, time.time())
        if earlier and earlier.key == self.key.digest and "origin" in earlier.info:
            before = earlier.trace
            if inputs == (before.inputs, sorted(before.environ.items())):
                return str(earlier.info["origin"])  # which may be from another format
        return digest_of(self.key.digest, inputs)


class Gathered(NamedTuple):
    """The results of all of a task's items, as one."""

    value: object
    fingerprint: Fingerprint
    trace: Trace
    output: Output
    oldest: float | None  # when the first of the reused items was made
    all_reused: bool
    complete: bool  # none has failed
    stored: dict[str, Any]  # as a step in the history has them


class Splittable(Runnable):
    """A task that may have `each`. Its items then go through the executor in its place."""

    node: Node
    options: Options
    lends_items = False  # an item's change to its element is one to the collection
    lent: Mapping[str, Walk] = {}  # its other inputs, into which an item's result may refer

    @abstractmethod
    def complete(self, key: PortableKey) -> None:
        """Put in the parts that only this kind of task knows the values of."""

    @cached_property
    def portable_key(self) -> tuple[str, Collection[str]] | None:
        try:
            self.complete(key := PortableKey.of(self.key))
        except Lost:
            return None
        return key.digest(self.task), key.narrowed

    @cached_property
    def first_release_key(self) -> str:
        self.complete(key := FirstReleaseKey.of(self.key))
        return key.digest()

    @abstractmethod
    def item_reader(self) -> Callable[[object], Mapping[str, tuple[object, Fields]]]:
        """Return what gives the names that an item is bound to, with the fields read of each."""

    @abstractmethod
    def collection(self) -> Any: ...

    @abstractmethod
    def prepare_items(self) -> None:
        """Get ready for `prepare_item`. It is not called if every item is reused."""

    @abstractmethod
    def prepare_item(self, job: Job, item: object) -> None: ...

    def item_result(self, item: object, value: Any, trace: Trace) -> Any:
        return value

    @abstractmethod
    def has_other_key(self) -> bool:
        """Whether its items have changed a global, where `validate_items` allows that."""

    @abstractmethod
    def validate_items(self) -> None:
        """Raise an error if the items have changed what they share."""

    @abstractmethod
    def commit_items(self, items: Gathered) -> None:
        """Make the gathered results visible to what follows."""


def expected_trace(key: Key, prediction: Prediction) -> Trace:
    """Return a trace with what is known of a task's effects before it runs."""
    trace = Trace(cached=tuple(prediction.cached_files), members=prediction.members)
    trace.environ = {name: environ_digest(name) for name in prediction.cached_environ}
    if "queue" in key.traits:
        trace.queue()
    trace.snapshot = trace.snapshot or prediction.snapshot or key.snapshot_cause()
    if written := [s for s in prediction.services if s in prediction.access.writes]:
        trace.external = Code.WRITES_TO(written[0].name)
    add_unseen_uses(trace, prediction)
    return trace


def add_unseen_uses(trace: Trace, prediction: Prediction) -> None:
    """Add the files that compiled code is about to use, and have the adapters watch the rest."""
    trace.suspects = prediction.suspects
    known = sorted(NAMES & prediction.libraries)
    trace.watched = [name for name in known if adapter(name).imports_early or name in sys.modules]
    if prediction.access.of_kind(Kind.URL):
        trace.outside(Code.USES_NETWORK())
    native = prediction.native
    for file in native.reads | native.writes:
        if "*" in file.name and (file in native.writes or not isinstance(file.name, Exact)):
            trace.outside(Code.USES_UNSEEN_FILE(), external=False)
            folder, name = os.path.split(file.name)
            if file in native.reads and "*" not in folder and file.name != "*":  # perhaps a glob
                trace.read(f"list {name}", trace.locate(folder))
            continue
        if file in native.reads:
            trace.use_natively(str(file.name), is_written=False)
        if file in native.writes:
            trace.use_natively(str(file.name), is_written=True)


def pack_value(
    value: object,
    found: Fingerprint,
    info: dict[str, Any],
    packer: Callable[[object], Packed],
) -> Payload:
    """Pack the result of a function or an item."""
    try:
        if kind := found.traits.get("client") or found.traits.get("handle"):
            raise TypeError(f"a {kind} belongs to this process")
        return Payload([packer(value)], info)
    except Exception as error:
        problem = Code.VALUE_UNSTORABLE(type(value).__name__, mask(str(error)))
        return Payload([], info | {"unstored": problem.to_json()}, problem)


def tokens_for(definitions: Sequence[Any]) -> tuple[dict[int, object], Mapping[Any, Any]]:
    """Name the user's classes and functions, so that a stored value can refer to them.

    Returns the tokens by identity, and the definitions by token.
    """
    by_token: dict[Any, Any] = {}
    tokens: dict[int, object] = {}
    seen: Counter[str] = Counter()
    for definition in definitions:
        if id(definition) not in tokens:
            name = definition.__qualname__
            seen[name] += 1
            token = tokens[id(definition)] = f"{name} {seen[name]}"
            by_token[token] = definition
    return tokens, by_token
