"""One run's use of the store: a cache for each flow, the journal entry and the history."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import Context
from functools import cached_property
from pathlib import Path
from typing import Any

from flownb.cache.cache import Cache
from flownb.cache.entry import CacheEntry
from flownb.cache.history import Recorder, runs_of
from flownb.cache.journal import Journal
from flownb.cache.rules import ReusePolicy, age
from flownb.cache.store import open_store
from flownb.db.folder import flow_name
from flownb.engine import events as ev
from flownb.engine.context import observer
from flownb.engine.reasons import Code, code_of
from flownb.engine.scheduler import OPEN, TaskState
from flownb.flow.past_run import PastRun
from flownb.flow.work import Work
from flownb.tracing.output import is_watched_kernel
from flownb.tracing.trace import Trace
from flownb.values import secrets
from flownb.values.digests import digest_of, without_details
from flownb.values.fingerprint import fingerprint


class RunStore:
    """A run is in the journal and the history of each flow that it has entered, usually one."""

    def __init__(
        self, work: Work, folder: Path, params: Mapping[str, object], scope: str = ""
    ) -> None:
        self._work, self.shown_params = work, params
        self._timer: threading.Timer | None = None
        self._caches: dict[str, Cache] = {}
        self._journals: dict[str, Journal] = {}
        self._locked: list[Journal] = []
        self._recorders: dict[str, Recorder] = {}
        self._would_repeat = False  # it stopped, rather than do again what an unfinished run did
        self._failures: dict[str, Trace] = {}  # what each task's failed attempts touched
        self.incomplete: set[str] = set()  # tasks that succeeded with failed items
        unseen = observer.set(None)  # a task that runs a flow does not depend on the store's files
        try:
            self._store = open_store(folder)
            secrets.note_nearby_files()
            digests = sorted((name, fingerprint(value).digest) for name, value in params.items())
            self._params = without_details(digest_of(digests, scope))
            self.journal = self.journal_of(work.flow)
        finally:
            observer.reset(unseen)

    def cache(self, flow: str) -> Cache:
        if flow not in self._caches:
            self._caches[flow] = Cache(self._store, flow)
        return self._caches[flow]

    def flush(self) -> None:
        self._store.files.flush()

    def journal_of(self, flow: str) -> Journal:
        if flow not in self._journals:
            options = self._work.options
            watched = options.watched or is_watched_kernel() or os.isatty(0)
            self._journals[flow] = Journal(
                self._store, flow, self._params, options.resume, watched=watched
            )
        return self._journals[flow]

    def policy(
        self, task: str, keep: str | float | None, named: Collection[str], *, is_split: bool
    ) -> ReusePolicy:
        """`named` are the tasks that the run was asked for by name."""
        options, journal = self._work.options, self.journal
        forced = options.force and (task in named if named else keep != "forever")
        since = None if options.resume is False else journal.resumed_since(task)
        policy = ReusePolicy(keep, since, forced, dropped_since=journal.dropped_since)
        if journal.failures and not is_split and task in self._retaken:
            policy.retaken_before = journal.began
        if (keep or is_split) and (forced or journal.redone):
            self._follow_redo(task, policy)
        return policy

    def _follow_redo(self, task: str, policy: ReusePolicy) -> None:
        """Have a forced redo that was cut off go on where it was, with or without --force."""
        options, journal = self._work.options, self.journal
        since, is_running = journal.redone.get(task), journal in self._locked
        is_earlier = since is not None and since < journal.began
        is_dropped = options.resume is False or options.adopt or not (policy.keep or journal.since)
        if is_earlier and is_dropped:
            since = None
            if is_running:
                journal.end_redo(task)
        if since is not None:
            policy.forced, policy.redone_since = True, since
            if is_running and is_earlier:
                self._work.driver.note(task, Code.RESUMING_REDO(age(since)))
        elif policy.forced and is_running:
            journal.begin_redo(task)

    def end_redos(self, state: str) -> None:
        """Forget the redos that were not cut off. One with failed items was."""
        tasks, journal = self._work.driver.scheduler.tasks, self.journal
        for name in journal.redone.keys() & tasks.keys() if state != "stopped" else ():
            if tasks[name].state in ev.SUCCEEDED or name not in self._work.batches:
                journal.end_redo(name)

    @cached_property
    def _retaken(self) -> set[str]:
        """The tasks above one that failed by itself, and would only fail again on the same data."""
        return {
            name
            for tasks, code, trace in self.journal.failures
            if code == self._work.code_digest(tasks) and not Trace.from_json(trace).changed_input()
            for name in tasks
        }

    def note_failure(self, task: str, trace: Trace, modules: Iterable[str] = ()) -> None:
        touched = self._failures.setdefault(task, Trace())
        touched.add(trace)
        for path in filter(None, (getattr(sys.modules.get(m), "__file__", None) for m in modules)):
            touched.read("read", path)

    def _own_failures(self) -> list[Any]:
        work, found = self._work, []
        for name, trace in self._failures.items():
            task = work.driver.scheduler.tasks.get(name)
            if task and task.state == "failed" and not (task.node.optional or trace.external):
                tasks = work.rests_on(name)
                found.append([tasks, work.code_digest(tasks), trace.to_json()])
        return found

    def note_result(self, earlier: CacheEntry | None, entry: CacheEntry | None) -> None:
        """What each retry does anew is no progress, or it would keep a run's old data for ever."""
        since = self.journal.since
        if since is None or (entry and not (earlier and earlier.created >= since)):
            self.journal.note_result()

    def resumed_since(self) -> float | None:
        """Return from when the results of all tasks belong to this run."""
        return None if self._work.options.resume is False else self.journal.whole_since

    def lock(self, flow: str, tasks: Collection[str], since: float | None = None) -> None:
        """Count the run as unfinished for this flow. `since` is when its oldest result was made."""
        journal, driver = self.journal_of(flow), self._work.driver
        if journal not in self._locked:
            journal.open(tasks, since or driver.clock)
            self._locked.append(journal)
            if journal.note and len(self._locked) == 1:
                driver.note("", journal.note)
        self.journal = journal

    def enter(self, flow: str, tasks: Collection[str], since: float | None = None) -> None:
        self.lock(flow, tasks, since)
        if flow not in self._recorders:
            try:
                log, is_swept = self._work.driver.log, self._work.is_swept
                self._recorders[flow] = self.recorder(
                    flow, log, self._summary, self.shown_params, is_swept
                )
            except BaseException:  # a kernel keeps the last error, which would keep the lock
                self._locked.pop().unlock()
                raise
        self._save_later()

    def as_past(self, flow: str) -> PastRun:
        """Return the run, once it has closed, as the history has it."""
        own = (run for run in runs_of(self._store, flow) if run.id == self._recorders[flow].id)
        return PastRun(self._store, next(own), None)

    def recorder(
        self,
        flow: str,
        log: list[ev.Event],
        summary: Callable[[], str],
        params: Mapping[str, object],
        is_swept: bool,
    ) -> Recorder:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        source = self._work.source or (
            script and flow_name(Path(script).resolve(), self._store.folder)
        )
        return Recorder(self._store, flow, log, summary, source or "", params, swept=is_swept)

    def _save_later(self) -> None:
        """So that a run which is killed in a long task shows that task, and those before it."""
        if self._timer is None:
            self._timer = threading.Timer(1.0, self._work.driver.call, [self._save])
            self._timer.daemon = True
            Context().run(self._timer.start)

    def _save(self) -> None:
        if self._timer:  # else the run has closed
            self._timer = None
            for recorder in self._recorders.values():
                recorder.save_if_due(0.0)

    def ended(self, event: ev.Ended) -> None:
        self._would_repeat |= code_of(event.reason) is Code.WOULD_REPEAT_ITEMS
        for recorder in self._recorders.values():
            recorder.save_if_due()
        self._save_later()

    def _tasks(self) -> list[TaskState]:
        everything = self._work.driver.scheduler.tasks.values()
        return [task for task in everything if not (task.node.parent or task.node.plain)]

    def _summary(self) -> str:
        counts = Counter("unfinished" if t.state in OPEN else t.state for t in self._tasks())
        return ", ".join(f"{count} {state}" for state, count in counts.items())

    def close(self, state: str, declared: Collection[str] | None) -> None:
        """Record the run's end. `declared` are all the flow's tasks, if all are known."""
        driver, tasks = self._work.driver, self._tasks()
        unfinished = {t.node.name for t in tasks if t.state not in ev.SUCCEEDED}
        settled = {task.node.name for task in tasks}
        failures, timer, self._timer = [], self._timer, None
        if timer:
            timer.cancel()
        try:
            self.end_redos(state)
            failures = self._own_failures()
            outcome = self._work.outcome()
            for recorder in self._recorders.values():
                recorder.close(ev.Closed(driver.now(), "", state), outcome)
            for cache in self._caches.values():
                cache.close(driver.clock)
        finally:
            for journal in self._locked:
                left = None if state == "done" else unfinished
                if self._would_repeat and journal.dropped_since:
                    journal.put_back()
                else:
                    journal.close(left, settled, self.incomplete, declared, failures)
