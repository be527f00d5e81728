"""One flow's results in the store: finding one that will do, saying why none does, and saving."""

import difflib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flownb.cache import rules
from flownb.cache.keys import Key, changed_parts, source_of
from flownb.cache.rules import Past, Terms
from flownb.cache.store import Damaged, Entry, Store
from flownb.engine import events as ev
from flownb.tracing import files
from flownb.tracing.trace import Effects
from flownb.values import libraries
from flownb.values.pickling import Packed

NEW = "not run before"
TRIVIAL_SECONDS = 0.001
_COMMITTED_SINGLY = 100
Output = list[ev.Printed | ev.Displayed]


@dataclass(slots=True)
class Stale:
    """Why a task has to run."""

    reason: str
    earlier: Entry | None = None
    replaces: Sequence[int] = ()  # rows that the new result makes pointless


@dataclass(slots=True)
class Made:
    """What a task made. With "unstored" in `info`, only the fact that it did is kept."""

    effects: Effects
    values: Sequence[Packed]
    output: Output
    info: dict[str, Any]


class Results:
    def __init__(self, store: Store, flow: str) -> None:
        self.store = store
        self.flow = flow
        self._used: dict[bool, list[int]] = {False: [], True: []}  # by whether they are pinned
        self._saved: set[str] = set()
        self._rows: dict[tuple[str, str], list[Any]] | None = None

    def expect(self, tasks: int) -> None:
        """About this many lookups are coming, so it may pay to read the flow's rows at once."""
        self._rows = self.store.find_all(self.flow, 2 * tasks)

    def find(self, task: str, key: Key, terms: Terms) -> Entry | Stale:
        rows = None if task in self._saved else self._rows
        if rows is None:
            entries = self.store.find(self.flow, task, key.digest)
        elif rows:
            entries = self.store.entries(rows.get((task, key.digest), []))
        else:
            return Stale(NEW)
        stale = None
        replaces: list[int] = []
        for entry in entries:
            earlier = past(entry)
            reason = rules.objection(earlier, terms) or entry.info.get("unstored", "")
            if not reason and not self.store.is_whole(entry):
                reason = "its stored value is damaged"
            if not reason:
                return entry
            stale = stale or Stale(reason, entry, replaces)
            # One that read other files may do again, when those are put back.
            if earlier.effects.snapshot or not rules.input_changed(earlier, terms):
                replaces.append(entry.id)
        return stale or self.explain(task, key)

    def explain(self, task: str, key: Key, unknown: Sequence[str] = ()) -> Stale:
        """How the key differs from the latest result's, leaving aside its `unknown` parts."""
        latest = self.store.latest(self.flow, task)
        if latest is None:
            return Stale(NEW)
        old = {part: digest for part, digest in latest.info["parts"].items() if part not in unknown}
        return Stale(describe(changed_parts(old, key.parts)), latest)

    def diff(self, earlier: Entry, key: Key) -> str:
        """The changes in code since an earlier result."""
        lines: list[str] = []
        for part in changed_parts(earlier.info["parts"], key.parts):
            old = self.store.source(earlier.info["parts"].get(part, ""))
            if old and key.parts.get(part) in key.sources:
                new = source_of(key.sources[key.parts[part]])
                changes = difflib.unified_diff(old.splitlines(), new.splitlines(), n=2, lineterm="")
                lines += [line for line in list(changes)[2:] if not line.startswith("@@")]
        return "".join(f"{line}\n" for line in lines)

    def use(self, entry: Entry, terms: Terms) -> str:
        """Count an entry as reused. Returns what to say about it."""
        self._used[terms.keep == "forever"].append(entry.id)
        effects = entry.info.get("effects")
        return reuse_note(entry.created, effects.get("snapshot", "")) if effects else ""

    def save(self, task: str, key: Key, made: Made, terms: Terms, stale: Stale) -> Entry:
        store, effects, info = self.store, made.effects, made.info
        info["parts"], info["versions"] = key.parts, libraries.versions(key.libraries)
        if touched := effects.to_json():
            info["effects"] = touched
        if made.output and "unstored" not in info:
            info["output"] = [_output_to_json(part) for part in made.output]
        store.keep_sources(key.sources)
        for path, state in effects.writes.items():
            self.mark_written(path, task, state)
        entry = store.save(self.flow, task, key.digest, info, made.values, terms.keep == "forever")
        # In a long series of results that touched nothing and cost less to make than to commit,
        # losing the last few to a kill loses nothing.
        if touched or effects.seconds > TRIVIAL_SECONDS or len(self._saved) < _COMMITTED_SINGLY:
            store.commit()
        else:
            store.commit_soon()
        if stale.replaces:
            store.delete(stale.replaces)
        self._saved.add(task)
        return entry

    def adopt(self, task: str, key: Key, entry: Entry, *, as_current: bool) -> None:
        """File a copy of another's result under this task and key. It keeps its age.

        `as_current` also declares that it follows from today's files, variables and packages.
        """
        info = {**entry.info, "parts": key.parts}
        if as_current:
            info["versions"] = libraries.versions(key.libraries)
            info["effects"] = past(entry).effects.seen_again().to_json()
        with suppress(Damaged):
            values = [self.store.load(entry, n) for n in range(len(info["values"]))]
            self.store.keep_sources(key.sources)
            self.store.save(self.flow, task, key.digest, info, values, False, entry.created)
            self.store.commit()
            self._saved.add(task)

    def mark_written(self, path: str, task: str, state: str) -> None:
        statement = "insert or replace into written values (?, ?, ?, ?)"
        self.store.sql(statement, self.flow, _printable(path), task, state)

    def last_write(self, path: str) -> tuple[str, str] | None:
        """The task of this flow that last wrote a file, and the state that it left."""
        query = "select task, state from written where flow = ? and path = ?"
        return next(iter(self.store.sql(query, self.flow, _printable(path))), None)

    def left_by(self, path: str) -> str | None:
        """The task that left a file as it is now, if any did."""
        task, state = self.last_write(path) or (None, "")
        return task if files.same(files.content(path, state), state) else None

    def forget_rows(self) -> None:
        """A row has been deleted, or the run no longer needs them."""
        self._rows = None

    def close(self, started: float) -> None:
        self.forget_rows()
        for pinned, ids in self._used.items():
            if ids:
                self.store.touch(ids, pin=pinned)
        if self._saved:
            self.store.evict(started)


def past(entry: Entry) -> Past:
    stored = entry.info.get("effects")
    effects = Effects.from_json(stored) if stored else rules.NO_EFFECTS
    return Past(entry.created, effects, entry.info["versions"], entry.info.get("conditions", {}))


def describe(changed: Sequence[str]) -> str:
    if not changed:
        return ""
    more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
    return f"{', '.join(changed[:3])}{more} changed"


def reuse_note(created: float, snapshot: str) -> str:
    return f"a snapshot from {rules.age(created)} ago: it {snapshot}" if snapshot else ""


def stored_output(entry: Entry) -> Output:
    return [
        ev.Printed(0.0, "", *part) if isinstance(part[0], str) else ev.Displayed(0.0, "", *part)
        for part in entry.info.get("output", ())
    ]


def _output_to_json(part: ev.Printed | ev.Displayed) -> list[Any]:
    if isinstance(part, ev.Printed):
        return [part.text, part.stream]
    # A widget lives only as long as its kernel.
    return [{k: v for k, v in part.data.items() if "jupyter.widget" not in k}, part.metadata]


def _printable(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()
