"""One flow's results in the store: finding one that will do, saying why none does, and saving."""

import difflib
import math
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from flownb.cache import cleaning, rules
from flownb.cache.entry import CacheEntry, output_to_json
from flownb.cache.keys import Key, change_of, changed_parts, source_of
from flownb.cache.moving import moved_here
from flownb.cache.rules import ReusePolicy
from flownb.cache.store import Retention, Store
from flownb.cache.value_files import Damaged
from flownb.engine.events import Output
from flownb.engine.reasons import Code, Reason
from flownb.tracing import files
from flownb.tracing.trace import Trace
from flownb.values.digests import without_details
from flownb.values.pickling import Packed
from flownb.values.secrets import mask_code, note_file

NEW = Code.NEW()
TRIVIAL_SECONDS = 0.001
_COMMITTED_SINGLY = 100
_UNPROTECTED = Retention(False, None)


@dataclass(slots=True)
class Stale:
    """Why a task has to run."""

    reason: Reason
    earlier: CacheEntry | None = None  # the stored result that came nearest
    replaces: Sequence[int] = ()  # rows that the new result makes pointless


@dataclass(slots=True)
class Payload:
    """A result's values as they are stored. With "unstored" in `info`, there are none."""

    values: list[Packed] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    problem: Reason | None = None  # what could not be stored


class Cache:
    def __init__(self, store: Store, flow: str) -> None:
        self.store = store
        self.flow = flow
        self._used: dict[Retention, list[int]] = {}
        self._saved: set[str] = set()
        self._sources: object = None  # of the last result
        self._rows: dict[tuple[str, str], list[Any]] | None = None

    @cached_property
    def others(self) -> list[str]:
        """The other flows that have run in this store."""
        return self.store.other_flows(self.flow)

    def prefetch(self, tasks: int) -> None:
        """Read the flow's rows at once, if that pays for about this many lookups."""
        self._rows = self.store.find_all(self.flow, 2 * tasks)

    def forget_rows(self) -> None:
        self._rows = None

    def find(
        self, task: str, key: Key, policy: ReusePolicy, unmet: Callable[[CacheEntry], Reason | None]
    ) -> CacheEntry | Stale:
        """`unmet` judges the conditions that an entry has beyond its key."""
        if self._rows == {} and task not in self._saved:
            return Stale(NEW)
        entries = self._entries(task, key.digest)
        if not entries and self.store.was_format_1:
            entries = self._from_format_1(task, key)
        stale = None
        replaces: list[int] = []
        for entry in entries:
            other_inputs = unmet(entry)
            reason = other_inputs or self._objection(entry, policy)
            if reason is None:
                return entry
            stale = stale or Stale(reason, entry, replaces)
            # One that read other files may do again, when those are put back.
            trace = entry.trace
            if trace.snapshot or not (other_inputs or trace.changed_input(policy.excused)):
                replaces.append(entry.id)
        return stale or self.explain(task, key) or Stale(NEW)

    def find_elsewhere(
        self,
        flows: Sequence[str],
        task: str | None,
        key: Key,
        policy: ReusePolicy,
        unmet: Callable[[CacheEntry], Reason | None],
    ) -> CacheEntry | None:
        """Return a result that will do from these flows, such as the notebook that was copied."""
        for entry in self.store.find_in(flows, task, key.digest):
            is_lasting = policy.keep or not entry.trace.snapshot
            broken = unmet(entry) or self._objection(entry, policy)
            if is_lasting and not broken:
                return entry
        return None

    def find_portable(
        self, key: Key, policy: ReusePolicy, portable: str, narrowed: Collection[str]
    ) -> CacheEntry | None:
        """Return a kept result whose key differs only by Python, a package or unread fields."""
        for entry in self.store.find_portable(self.flow, portable):
            is_explained = {*changed_parts(entry.info["parts"], key.parts)} <= {*narrowed}
            is_explained |= entry.facts["packages"] != rules.facts_of(key)["packages"]
            if is_explained and not self._objection(entry, policy):
                return entry
        return None

    def find_by_chain(self, chain: str, policy: ReusePolicy) -> CacheEntry | None:
        """Return the result of a cell that followed these very results, under these packages."""
        found = self.store.find_by_chain(chain)
        for entry in found:
            entry.facts = entry.facts | {"packages": {}}  # asking for a version may import it
        return next((entry for entry in found if not self._objection(entry, policy)), None)

    def find_in_format_1(self, task: str, key: str, policy: ReusePolicy) -> CacheEntry | None:
        found = self.store.find(self.flow, without_details(task), key)
        usable = (e for e in found if "format" in e.facts and not self._objection(e, policy))
        return next(usable, None)

    def _entries(self, task: str, key: str) -> list[CacheEntry]:
        if self._rows is None or task in self._saved:
            return self.store.find(self.flow, task, key)
        return self.store.entries(self._rows.get((task, key), []))

    def _from_format_1(self, task: str, key: Key) -> list[CacheEntry]:
        """Find the results that have this key but for its details, and give them those."""
        digest = key.digest
        if "+" not in task + digest:
            return []
        found = self._entries(without_details(task), without_details(digest))
        found = [e for e in found if e.facts.get("format") == 1]
        for entry in found:
            self.store.rewrite(entry, digest, entry.info | {"parts": key.parts}, task)
            self._saved.add(task)
        return found

    def _objection(self, entry: CacheEntry, policy: ReusePolicy) -> Reason | None:
        info = entry.info
        stored = info.get("trace")
        if stored and "folder" in stored and stored["folder"] != os.getcwd():
            info["trace"] = moved_here(stored, is_kept=bool(policy.keep))
        if reason := rules.first_broken(entry, policy):
            return reason
        if "unstored" in info:
            return Reason.from_json(info["unstored"])
        if "output" in info and entry.lacks_a_picture:
            return Code.FIGURE_NOT_STORED()
        if "locks" in info:
            for _, path in entry.trace.reads:
                note_file(path)  # where its secret may be
            for lock in chain(*info["locks"].values()):
                if not self.store.vault.key_to(lock):
                    return Code.SECRET_CHANGED(lock[0])
        return None if self.store.is_whole(entry) else Code.DAMAGED()

    def explain(self, task: str, key: Key, *, partial: bool = False) -> Stale | None:
        """Say how the key differs from the latest result's. A `partial` key lacks some parts."""
        latest = self.store.latest(self.flow, task)
        if latest is None:
            return Stale(NEW)
        old = latest.info["parts"]
        if "format" in latest.facts:  # what differs only in its details has not changed
            old = old | {p: d for p, d in key.parts.items() if without_details(d) == old.get(p, "")}
        if partial:
            old = latest.info["parts"] = {part: old[part] for part in old if part in key.parts}
        changed = changed_parts(old, key.parts)
        return Stale(change_of(changed), latest) if changed else None

    def seconds_of(self, task: str) -> float | None:
        latest = self.store.latest(self.flow, task)
        return latest.seconds if latest else None

    def diff(self, earlier: CacheEntry, key: Key) -> str:
        """Return the changes in code since an earlier result."""
        lines: list[str] = []
        for part in changed_parts(earlier.info["parts"], key.parts):
            old = self.store.source(earlier.info["parts"].get(part, ""))
            if old and key.parts.get(part) in key.sources:
                new = mask_code(source_of(key.sources[key.parts[part]]))
                changes = difflib.unified_diff(old.splitlines(), new.splitlines(), n=2, lineterm="")
                lines += [line for line in list(changes)[2:] if not line.startswith("@@")]
        return "".join(f"{line}\n" for line in lines)

    def use(self, entry: CacheEntry, policy: ReusePolicy) -> None:
        self._used.setdefault(_retention(entry.info, policy), []).append(entry.id)

    def load(self, entry: CacheEntry, index: int) -> Packed:
        try:
            return self.store.load(entry, index)
        except Damaged:
            self.drop(entry)
            raise

    def drop(self, entry: CacheEntry) -> None:
        self.store.delete([entry.id])
        self.forget_rows()

    def save(
        self,
        task: str,
        key: Key,
        payload: Payload,
        trace: Trace,
        output: Output,
        policy: ReusePolicy,
    ) -> CacheEntry:
        store, info = self.store, payload.info
        info["parts"], info["facts"] = key.parts, rules.facts_of(key)
        if touched := trace.to_json():
            info["trace"] = touched
        if TRIVIAL_SECONDS < trace.seconds < math.inf:
            info["seconds"] = round(trace.seconds, 3)
        if output and "unstored" not in info:
            info["output"] = list(map(output_to_json, output))
        if key.sources is not self._sources:  # a task's items have the same
            store.keep_sources(key.sources)
            self._sources = key.sources
        for path, state in trace.writes.items():
            self.mark_written(path, task, state)
        # What can be made again, and has had no effect, is no loss if its writing is cut off.
        may_wait, retention = (
            not (policy.keep or trace.snapshot or trace.writes),
            _retention(info, policy),
        )
        entry = store.save(
            self.flow, task, key.digest, info, payload.values, retention, may_wait=may_wait
        )
        # In a long series of results that touched nothing and cost less to make than to commit,
        # losing the last few to a kill loses nothing.
        if touched or trace.seconds > TRIVIAL_SECONDS or len(self._saved) < _COMMITTED_SINGLY:
            store.commit()
        else:
            store.commit_soon()
        self._saved.add(task)
        return entry

    def adopt(
        self,
        task: str,
        key: Key,
        entry: CacheEntry,
        policy: ReusePolicy,
        *,
        as_current: bool = False,
    ) -> None:
        """Store a copy of another's result under this task and key. It keeps its age.

        `as_current` also declares that it follows from today's files, variables and packages.
        """
        info = {**entry.info, "parts": key.parts}
        info.pop("portable", None)
        if as_current:
            info["facts"] = rules.facts_of(key)
            info["trace"] = entry.trace.read_again().to_json()
        with suppress(Damaged):
            values = [self.store.load(entry, n) for n in range(len(info["values"]))]
            self.store.keep_sources(key.sources)
            retention = _retention(info, policy)
            self.store.save(self.flow, task, key.digest, info, values, retention, entry.created)
            self.store.commit()
            self._saved.add(task)

    def mark_written(self, path: str, task: str, state: str) -> None:
        statement = "insert or replace into written values (?, ?, ?, ?)"
        self.store.sql(statement, self.flow, _printable(path), task, state)

    def last_write(self, path: str) -> tuple[str, str] | None:
        """Return the task of this flow that last wrote a file, and the state that it left."""
        query = "select task, state from written where flow = ? and path = ?"
        return next(iter(self.store.sql(query, self.flow, _printable(path))), None)

    def written_by(self, task: str) -> list[tuple[str, str]]:
        """Return the files that a task or its items wrote last, with the state that they left."""
        query = (
            "select path, state from written where flow = ? and (task = ? or instr(task, ?) = 1)"
        )
        return self.store.sql(query, self.flow, task, f"{task}[")

    def left_by(self, path: str) -> str | None:
        """Return the task that left a file as it is now, if any did."""
        task, state = self.last_write(path) or (None, "")
        return task if task and files.same(files.content(path, state), state) else None

    def close(self, started: float) -> None:
        self.forget_rows()
        self.store.files.flush()
        for retention, ids in self._used.items():
            self.store.touch(ids, retention)
        if self._saved:
            cleaning.evict(self.store, started)


def _retention(info: dict[str, Any], policy: ReusePolicy) -> Retention:
    keep = policy.keep
    if keep is None and "trace" not in info:
        return _UNPROTECTED
    seconds = cleaning.DAY if keep == "today" else keep if isinstance(keep, float) else 0.0
    return Retention(keep == "forever", seconds if "snapshot" in info.get("trace", ()) else None)


def _printable(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()
