"""One run's use of the store: a cache for each flow, the journal entry and the history."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from flownb.cache.cache import Cache
from flownb.cache.history import Recorder
from flownb.cache.journal import Journal
from flownb.cache.rules import ReusePolicy
from flownb.cache.store import open_store
from flownb.engine import events as ev
from flownb.engine.context import observer
from flownb.engine.reasons import Code, code_of
from flownb.engine.scheduler import OPEN, TaskState
from flownb.flow.work import Work
from flownb.tracing.output import is_watched_kernel
from flownb.values.digests import digest_of, without_details
from flownb.values.fingerprint import fingerprint


class RunStore:
    """A run is in the journal and the history of each flow that it has entered, usually one."""

    def __init__(
        self, work: Work, folder: Path, params: Mapping[str, object], scope: str = ""
    ) -> None:
        self._work = work
        self._caches: dict[str, Cache] = {}
        self._journals: dict[str, Journal] = {}
        self._locked: list[Journal] = []
        self._recorders: dict[str, Recorder] = {}
        self._would_repeat = False  # it stopped, rather than do again what an unfinished run did
        self.incomplete: set[str] = set()  # tasks that succeeded with failed items
        unseen = observer.set(None)  # a task that runs a flow does not depend on the store's files
        try:
            self._store = open_store(folder)
            digests = sorted((name, fingerprint(value).digest) for name, value in params.items())
            self._params = without_details(digest_of(digests, scope))
            self.journal = self.journal_of(work.flow)
        finally:
            observer.reset(unseen)

    def cache(self, flow: str) -> Cache:
        if flow not in self._caches:
            self._caches[flow] = Cache(self._store, flow)
        return self._caches[flow]

    def journal_of(self, flow: str) -> Journal:
        if flow not in self._journals:
            options = self._work.options
            watched = options.watched or is_watched_kernel() or os.isatty(0)
            self._journals[flow] = Journal(
                self._store, flow, self._params, options.resume, watched=watched
            )
        return self._journals[flow]

    def policy(self, task: str, keep: str | float | None, named: Collection[str]) -> ReusePolicy:
        """`named` are the tasks that the run was asked for by name."""
        options = self._work.options
        forced = options.force and (task in named if named else keep != "forever")
        since = None if options.resume is False else self.journal.resumed_since(task)
        return ReusePolicy(keep, since, forced, dropped_since=self.journal.dropped_since)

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
                log = self._work.driver.log
                self._recorders[flow] = Recorder(self._store, flow, log, self._summary)
            except BaseException:  # a kernel keeps the last error, which would keep the lock
                self._locked.pop().unlock()
                raise

    def ended(self, event: ev.Ended) -> None:
        if event.state == "done":
            self.journal.note_result()
        self._would_repeat |= code_of(event.reason) is Code.WOULD_REPEAT_ITEMS
        for recorder in self._recorders.values():
            recorder.save_if_due()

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
        try:
            for recorder in self._recorders.values():
                recorder.close(ev.Closed(driver.now(), "", state))
            for cache in self._caches.values():
                cache.close(driver.clock)
        finally:
            for journal in self._locked:
                left = None if state == "done" else unfinished
                if self._would_repeat and journal.dropped_since:
                    journal.put_back()
                else:
                    journal.close(left, settled, self.incomplete, declared)
