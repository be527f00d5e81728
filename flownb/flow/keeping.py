"""A run's dealings with the store, which are the same for functions, cells and targets."""

import copy
import glob
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flownb.analysis.conduct import Conduct
from flownb.cache.history import Recorder
from flownb.cache.journal import Journal
from flownb.cache.keys import Key
from flownb.cache.results import Output, Results, Stale
from flownb.cache.rules import Terms
from flownb.cache.store import Entry, open_store
from flownb.engine import events as ev
from flownb.engine.context import observer
from flownb.engine.scheduler import OPEN, Task
from flownb.flow.work import Work
from flownb.tracing.trace import Effects
from flownb.values.fingerprint import Fingerprint, digest_of, fingerprint
from flownb.values.pickling import Packed, pack
from flownb.values.secrets import without_secrets

LEAVES_NOTHING = "leaves no value and no file"
UNSEEDED = "draws unseeded random numbers"
FORCED = "forced"
LONGEST_CHAIN = 8


class Keeper:
    def __init__(self, work: Work, folder: Path, named: Collection[str], scope: str = "") -> None:
        self._work = work
        self._named = named
        unseen = observer.set(None)  # a task that runs a flow does not depend on the store's files
        try:
            self.store = open_store(folder)
            params = sorted((k, fingerprint(v).digest) for k, v in work.options.params.items())
            self.journal = Journal(
                self.store, work.flow, digest_of(params, scope), work.options.resume
            )
        finally:
            observer.reset(unseen)
        self.results = Results(self.store, work.flow)
        self.incomplete: set[str] = set()  # tasks that succeeded with failed items
        self.output = Outputs(work).take
        self._others: dict[str, Keeper] = {}

    def of(self, flow: str) -> "Keeper":
        """The same run, for a task whose results are filed under another flow."""
        if flow != self.results.flow and flow not in self._others:
            self._others[flow] = copy.copy(self)
            self._others[flow].results = Results(self.store, flow)
        return self._others.get(flow, self)

    def open(self, tasks: Collection[str], since: float | None = None) -> None:
        driver = self._work.driver
        self.journal.open(tasks, since or driver.clock)
        try:
            self.recorder = Recorder(self.store, self._work.flow, driver.log, self._summary)
        except BaseException:  # a kernel keeps the last error, which would keep the lock
            self.journal.unlock()
            raise
        if self.journal.note:
            self.note(self.journal.note)

    def note(self, text: str) -> None:
        self._work.driver.note("", text)

    def terms(self, task: str, keep: str | float | None) -> Terms:
        return Terms(keep, self.journal.resumed_since(task))

    def forced(self, task: str, terms: Terms) -> bool:
        if not self._work.options.force:
            return False
        return task in self._named if self._named else terms.keep != "forever"

    def adopts(self, task: str) -> bool:
        return self._work.options.adopt and (task in self._named or not self._named)

    def has_gone(self, flow: str, task: str) -> bool:
        return not self._work.has_task(flow, task)

    def find(self, task: str, key: Key, terms: Terms, force_as: str | None) -> Entry | Stale:
        """`force_as` is the task by whose name it may be forced."""
        if terms.keep == "never":
            return Stale("it is never kept")
        found = self.results.find(task, key, terms)
        if force_as and self.forced(force_as, terms):
            replaces = [found.id] if isinstance(found, Entry) else found.replaces
            return Stale(FORCED, None, replaces)
        return found

    def _tasks(self) -> list[Task]:
        everything = self._work.driver.scheduler.tasks.values()
        return [task for task in everything if not (task.node.parent or task.node.plain)]

    def _summary(self) -> str:
        counts = Counter("unfinished" if t.state in OPEN else t.state for t in self._tasks())
        return ", ".join(f"{count} {state}" for state, count in counts.items())

    def close(self, state: str, declared: Collection[str] | None) -> None:
        """`declared` are all the flow's tasks, in this run or not, if all are known."""
        driver = self._work.driver
        tasks = self._tasks()
        unfinished = {t.node.name for t in tasks if t.state not in ev.SUCCEEDED}
        try:
            self.recorder.close(ev.Closed(driver.now(), "", state))
            for keeper in (self, *self._others.values()):
                keeper.results.close(driver.clock)
        finally:
            self.journal.close(
                unfinished if state != "done" else set(),
                {task.node.name for task in tasks},
                self.incomplete,
                declared,
            )


class Outputs:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._output: dict[str, Output] = {}
        self._read = 0

    def take(self, task: str) -> Output:
        """What a task's last attempt printed and displayed."""
        fresh = self._work.driver.log[self._read :]
        self._read += len(fresh)
        for event in fresh:
            kind = type(event)
            if kind is ev.Printed or kind is ev.Displayed or kind is ev.Cleared:
                ev.add_output(self._output.setdefault(event.task, []), event)  # type: ignore[arg-type]
            elif kind is ev.Started and self._output:
                self._output.pop(event.task, None)
        return self._output.pop(task, [])


def replay(work: Work, task: str, output: Output) -> None:
    for part in output:
        work.driver.post(replace(part, time=work.driver.now(), task=task))


def expected_effects(key: Key, conduct: Conduct) -> Effects:
    """What is known of a task's effects before it runs."""
    effects = Effects(cached=tuple(conduct.cached))
    if "queue" in key.traits:
        effects.queue()
    effects.snapshot = effects.snapshot or conduct.snapshot or key.snapshot_cause()
    if any(conduct.uses.values()):
        effects.external = f"writes to {next(s for s, writes in conduct.uses.items() if writes)}"
    for how, pattern in conduct.files_in_c:
        if "*" in pattern:
            effects.outside(
                "may use a file, through a library, whose name cannot be seen", external=False
            )
        elif how == "write":
            effects.wrote(os.path.abspath(pattern))
        else:
            path = os.path.abspath(pattern)
            inside = glob.glob(os.path.join(glob.escape(path), "**"), recursive=True)
            for found in [path, *inside]:
                effects.looked("list *" if os.path.isdir(found) else "read", os.path.abspath(found))
    return effects


def localised(effects: Effects, lane: str) -> Effects:
    """Files on a cluster's machines are not this machine's, so they can vouch for nothing."""
    if lane == "dask" and (effects.looks or effects.writes or effects.environ):
        effects.outside("uses files or variables on another machine", external=bool(effects.writes))
        return Effects(
            snapshot=effects.snapshot, external=effects.external, every_run=effects.every_run
        )
    return effects


def packed(
    result: object, found: Fingerprint, known: Mapping[int, object] | None, info: dict[str, Any]
) -> list[Packed]:
    """The result as it is stored. If it cannot be, there is none, and `info` says why."""
    try:
        if "client" in found.traits:
            raise TypeError(f"a {found.traits['client']} belongs to this process")
        return [without_secrets(pack(result, known))]
    except Exception as error:
        info["unstored"] = f"its value, a {type(result).__name__}, cannot be stored: {error}"
        return []


def tokens_for(definitions: Sequence[Any]) -> tuple[dict[int, object], Mapping[Any, Any]]:
    """Names for the user's classes and functions, by which a stored value refers to them."""
    by_token: dict[Any, Any] = {}
    tokens: dict[int, object] = {}
    seen: Counter[str] = Counter()
    for definition in definitions:
        if id(definition) not in tokens:
            seen[definition.__qualname__] += 1
            token = tokens[id(definition)] = (
                f"{definition.__qualname__} {seen[definition.__qualname__]}"
            )
            by_token[token] = definition
    return tokens, by_token


def foresee(
    keeper: Keeper | None,
    task: str,
    key: Key,
    stale: Stale,
    unknown: Sequence[str],
    causes: dict[str, str],
) -> list[ev.Event]:
    """A task's events in a preview. `unknown` are the tasks it follows that would run first."""
    if not stale.reason and not unknown:
        return [ev.Ended(0.0, task, "reused")]
    if stale.reason:
        causes[task] = stale.reason
    else:
        links = f"{unknown[0]} ← {causes[unknown[0]]}".split(" ← ")
        causes[task] = " ← ".join(
            links if len(links) <= LONGEST_CHAIN else [*links[:3], "…", *links[-3:]]
        )
    diff = keeper.results.diff(stale.earlier, key) if keeper and stale.earlier else ""
    return [ev.Noted(0.0, task, causes[task]), *([ev.Printed(0.0, task, diff)] if diff else [])]
