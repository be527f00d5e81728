"""Items that are each stored alone, so that only new and unfinished ones run."""

import pickle
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from numbers import Integral
from typing import Any

from flownb.cache import rules
from flownb.cache.cache import NEW, Cache, Payload, Stale
from flownb.cache.entry import CacheEntry
from flownb.cache.keys import source_of
from flownb.cache.portable import item_digest
from flownb.engine import events as ev
from flownb.engine.errors import TaskError
from flownb.engine.reasons import Code, Reason, joined
from flownb.flow.items import Batch
from flownb.flow.runnable import Gathered, Runnable, Splittable, pack_value, tokens_for
from flownb.lanes.job import Job
from flownb.tracing import files
from flownb.tracing.output import is_watched_kernel
from flownb.tracing.trace import Trace
from flownb.values import libraries, secrets
from flownb.values.alias_packing import AliasPacker, find
from flownb.values.aliases import Walk
from flownb.values.digests import digest_of
from flownb.values.fingerprint import Fingerprint, digest_again, fingerprint
from flownb.values.info import is_fixed
from flownb.values.pickling import ATOMS, Packed, pack, unpack

MAX_REPEATED = 100  # stored outside items that a run fetches again without asking
_EXPIRED = (Code.SNAPSHOT_EXPIRED, Code.NOT_FROM_TODAY, Code.TOO_OLD)


class ItemRunnable(Runnable):
    is_item = True
    _before = ""  # the digest of its element, if that could change

    def __init__(self, batch: "CachedBatch", index: int, task: str) -> None:
        parent = batch.parent
        self._batch, self.index, self.task = batch, index, task
        self.flow, self.key, self.policy = parent.flow, parent.key, parent.policy

    def rescue(self, stale: Stale) -> bool:
        """Take over the item from a task that was renamed, or from any if the run is told to."""
        batch, renamed = self._batch, False
        cache, twin = batch.cache, batch.twin
        assert cache is not None
        if twin and not stale.earlier:
            theirs = twin[1] + self.task.removeprefix(batch.parent.task)
            stale.earlier = next(iter(cache.store.find(twin[0], theirs, self.key.digest)), None)
            if stale.earlier and not (renamed := not batch.has_task(*twin)):
                stale.reason = Code.ITEMS_ELSEWHERE(twin[1], twin[0])
        is_copy = twin and twin[0] != self.flow and twin[1] == batch.parent.task
        is_kept = stale.earlier and (self.policy.keep or not stale.earlier.trace.snapshot)
        is_its_twins = stale.reason.code is Code.ITEMS_ELSEWHERE
        is_shared = is_copy and is_kept and is_its_twins and batch.parent.lends_items
        if not stale.earlier or not (batch.adopt or renamed or is_shared):
            return False
        cache.adopt(self.task, self.key, stale.earlier, self.policy, as_current=batch.adopt)
        if renamed:
            cache.store.delete([stale.earlier.id])
        return True

    @property
    def portable_key(self) -> tuple[str, Collection[str]] | None:
        of_task, name = self._batch.parent.portable_key, self._batch.portable_names[self.index]
        return (f"{of_task[0]} {name}", of_task[1]) if of_task and name else None

    @property
    def first_release_key(self) -> str:
        return self._batch.parent.first_release_key

    def restore(self, entry: CacheEntry) -> Reason | None:
        batch = self._batch
        assert batch.cache is not None
        try:
            value = unpack(batch.cache.store.load(entry, 0), self._resolve)
        except Exception:
            return Code.DAMAGED()
        if "labelled" in entry.info and not _has_label_of(batch.values[self.index], value):
            return Code.ROW_LABEL_CHANGED()
        found = Fingerprint(entry.info["digest"], traits=entry.info.get("traits", {}))
        if "set" in found.traits:  # its order may be another in this process
            found = fingerprint(value)
        batch.states[self.index], batch.rows[self.index] = "reused", entry.id
        batch.oldest = min(entry.created, batch.oldest or entry.created)
        batch.add_result(self.index, value, found, entry.trace, entry.output)
        return None

    def prepare(self, job: Job) -> None:
        parent = self._batch.parent
        self.name, self.lane = job.task, parent.lane
        item = self._batch.values[self.index]
        if (self._batch.is_lent or parent.options.retries) and not is_fixed(item):
            now = digest_again(item)
            if self._before and now != self._before:
                raise TaskError(Code.RETRY_ON_CHANGED_ITEM())
            self._before = now
        self._commits_before = self._batch.commits
        parent.prepare_item(job, item)

    def validate(self, value: Any) -> bool:
        batch = self._batch
        self._value = batch.parent.item_result(batch.values[self.index], value, self.trace)
        self._found = fingerprint(self._value)
        return self._value is not None

    def pack(self) -> Payload:
        info: dict[str, Any] = {"digest": self._found.digest}
        if self._found.traits:
            info["traits"] = self._found.traits
        if _has_label_of(self._batch.values[self.index], self._value):
            info["labelled"] = True
        is_watched = self._before and self._batch.is_lent
        if is_watched and self._before != digest_again(self._batch.values[self.index]):
            problem = Code.CHANGES_ELEMENT()
            payload = Payload([], info | {"unstored": problem.to_json()}, problem)
        else:
            payload = pack_value(self._value, self._found, info, self._pack)
        self._batch.problem = self._batch.problem or payload.problem
        return payload

    @cached_property
    def _parents(self) -> dict[str, Walk]:
        """The values with which its result may share objects. The element has no name."""
        return {"": Walk(self._batch.values[self.index]), **self._batch.parent.lent}

    def _pack(self, value: object) -> Packed:
        batch = self._batch
        if batch.is_lent and (self._before or batch.parent.lent) and not is_fixed(value):
            walk = Walk(value)
            parents = self._parents.items()
            if shared := {n: p for n, p in parents if not p.numbers.keys().isdisjoint(walk.keys)}:
                return AliasPacker([walk], shared, batch.tokens, None).pack(value)
        return pack(value, batch.tokens)

    def _resolve(self, token: Any) -> Any:
        if isinstance(token, str):
            return self._batch.definitions[token]
        return find(self._parents[token[0]], token)

    def commit(self, entry: CacheEntry | None, output: ev.Output) -> None:
        batch = self._batch
        batch.saved += [entry.id] if entry else []
        batch.rows[self.index] = entry.id if entry else -1
        batch.note_files(self.trace, self._commits_before)
        batch.add_result(self.index, self._value, self._found, self.trace, output)
        del batch.pending[self.index]


def _has_label_of(element: Any, result: Any) -> bool:
    """A row's number is no part of its key, but a result that is made of the row has it."""
    if type(result) in ATOMS or not libraries.is_a(type(result), "pandas.Series"):
        return False
    is_row = libraries.is_a(type(element), "pandas.Series") and isinstance(element.name, Integral)
    return is_row and isinstance(result.name, Integral) and bool(result.name == element.name)


class CachedBatch(Batch):
    def __init__(
        self,
        parent: Splittable,
        cache: Cache | None,
        has_task: Callable[[str, str], bool],
        *,
        adopt: bool,
    ) -> None:
        collection = parent.collection()
        super().__init__(parent.node, parent.options, collection)
        self.parent, self.cache, self.has_task, self.adopt = parent, cache, has_task, adopt
        self.is_lent = parent.lends_items and not hasattr(collection, "iterrows")  # rows are copies
        self.tokens, self.definitions = tokens_for(parent.key.definitions)
        self.pending: dict[int, ItemRunnable] = {}  # those that have yet to succeed
        self.stale = 0  # how many had to run
        self.saved: list[int] = []
        self.rows = [0] * len(self.values)  # in the store: 0 if it failed, and -1 if it has none
        self.problem: Reason | None = None  # with the first item that could not be stored
        self.oldest: float | None = None  # of the reused items
        self.trace = Trace()
        self.output: ev.Output = []
        self.commits = 0
        self._last_writes: dict[str, tuple[int, bool]] = {}  # which commit, and if it read it back
        self._clash = ""  # a file that an item read back while another could write it
        self._first_reason = NEW
        self._repeats: list[Reason] = []  # for each stored outside item that would run again
        self._written = 0  # how many of those wrote outside, in a run that was left unfinished
        self._digests = [""] * len(self.values)
        self._traits: dict[str, str] = {}
        shape = getattr(collection, "index", 0)
        shape = list(collection) if isinstance(collection, Mapping) else shape
        self._shape = "" if callable(shape) else fingerprint(shape, by_value=True).digest

    @cached_property
    def twin(self) -> tuple[str, str] | None:
        """The flow and name of another task that has items under the same key."""
        assert self.cache is not None
        return self.cache.store.other_with(
            self.parent.key.digest, self.cache.flow, self.parent.task
        )

    @cached_property
    def portable_names(self) -> list[str]:
        """Each item's digest by what is read of it, with its occurrence number."""
        read, seen, names = self.parent.item_reader(), Counter[str](), []
        for value in self.values:
            digest = ""
            with suppress(TypeError, ValueError):  # it cannot be unpacked, which its call will say
                digest = item_digest(read(value))
            seen[digest] += 1
            names.append(digest and f"{digest} {seen[digest]}")
        return names

    def items(self) -> Iterator[ItemRunnable]:
        parent, cache = self.parent, self.cache
        sources = parent.key.sources.values()
        has_rows = hasattr(self._collection, "iterrows")
        labelled = has_rows and any(".name" in (source_of(s) or ".name") for s in sources)
        if cache:
            cache.prefetch(len(self.values))
        for index, key in enumerate(self.keys(reads_labels=labelled)):
            yield ItemRunnable(self, index, f"{parent.task}[{key}]")
        if cache:
            cache.forget_rows()

    def add_stale(self, item: ItemRunnable, stale: Stale) -> None:
        earlier = stale.earlier
        if earlier and earlier.trace.snapshot and stale.reason.code is not Code.FORCED:
            self._repeats.append(stale.reason)
        if earlier and stale.reason.code is Code.SNAPSHOT_EXPIRED:
            since = item.policy.dropped_since
            self._written += bool(
                since and earlier.created >= since and earlier.trace.may_have_written
            )
        if not self.stale:
            self._first_reason = stale.reason
        stale.earlier = None  # a million entries would fill the memory
        item.stale, self.pending[item.index] = stale, item
        self.stale += 1

    def add_result(
        self, index: int, value: object, found: Fingerprint, trace: Trace, output: ev.Output
    ) -> None:
        self.results[index], self._digests[index] = value, found.digest
        self._traits |= found.traits
        self.output += output
        if trace.folder or trace.snapshot or trace.external or trace.environ or trace.writes:
            self.trace.add(trace)

    def note_files(self, trace: Trace, commits_before: int) -> None:
        self.commits += 1
        for path in trace.before.keys() - trace.appends.keys() if trace.before else ():
            commit, was_read = self._last_writes.get(path, (0, False))
            if commit > commits_before and (was_read or path in trace.read_back):
                self._clash = path
            self._last_writes[path] = self.commits, path in trace.read_back

    def validate(self) -> None:
        """Raise an error if the items have disturbed one another."""
        self.parent.validate_items()
        key, is_dear = self.parent.key, self.trace.snapshot or self.parent.policy.keep
        # Only the first item opens a file that a global or an object then holds for the rest.
        if self.saved and self.trace.reads and not is_dear and self.parent.has_other_key():
            self.forget()
        may_lock = "signal" in key.traits or "flownb" in key.libraries
        if self._clash and not may_lock:
            raise TaskError(
                f'the items of task "{self.parent.task}" wrote and read {files.shown(self._clash)} '
                "at the same time. Give each a file of its own, or give the task a limit of 1."
            )

    def gathered(self) -> Gathered:
        found = Fingerprint(digest_of(self._digests, self._shape), traits=self._traits)
        about = (self.trace, self.output, self.oldest, not self.stale, not self.errors)
        return Gathered(self.gather(), found, *about, self._as_step())

    def _as_step(self) -> dict[str, Any]:
        with suppress(Exception):  # its labels cannot be pickled
            labels = pickle.dumps(self.labels())
            if not secrets.held_by(Packed(labels)):
                return {"items": self.rows, "labels": b64encode(labels).decode()}
        return {}

    def reason(self) -> Reason | None:
        """Return why items are to run, if any are."""
        if not self.stale:
            return None
        are_added = self._first_reason.code is Code.NEW and self.stale < len(self.values)
        cause = Code.NEW_ITEMS() if are_added else self._first_reason
        return Code.ITEMS_TO_RUN(self.stale, len(self.values), cause)

    def launch(self, now: float) -> list[ev.Event]:
        name = self.node.name
        # With nobody to ask, a schedule must go on, unless it was told never to pay twice.
        may_stop = self.parent.policy.keep == "forever" or is_watched_kernel()
        request = Code.WOULD_REPEAT_ITEMS(self._written) if self._written else None
        if len(self._repeats) > MAX_REPEATED and may_stop:
            code = Code.ITEMS_EXPIRED if self._repeats[0].code in _EXPIRED else Code.ITEMS_OUTDATED
            request = request or code(len(self._repeats), self._repeats[0], name)
        if request:
            asks = ev.Noted(now, "", Code.TASK_ASKS(name, request))
            return [asks, ev.Ended(now, name, "stopped", 0, request)]
        reason = self.reason()
        return [*([ev.Noted(now, name, reason)] if reason else []), *super().launch(now)]

    def forget(self) -> None:
        """Delete this run's results, which have turned out to be unsound."""
        if self.cache:
            self.cache.store.delete(self.saved)

    def verdict(self, now: float) -> ev.Ended:
        end = super().verdict(now)
        if snapshot := self.trace.snapshot:
            ago = self.oldest and Code.OLD_SNAPSHOT(rules.age(self.oldest), snapshot)
            end.reason = joined(end.reason, ago or Code.SNAPSHOT(snapshot))
        if self.problem:
            end.reason = joined(end.reason, Code.ITEM_UNSTORABLE(self.problem))
        return end
