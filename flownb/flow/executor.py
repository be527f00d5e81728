"""The one pipeline for functions, items, targets and cells.

1. *Check*: will the result that is in memory do?
2. *Look up*: will one from the store?
3. *Call* the task's code, traced, in its lane.
4. *Validate* what it did.
5. *Commit*: store the result, and make it visible.

`why`, the graph and the status lines take the first two steps, and stop.
"""

import math
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, cast

from flownb.cache import rules
from flownb.cache.cache import Cache, Stale
from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node
from flownb.engine.reasons import MUST_RUN, Code, Reason, joined
from flownb.flow.item_runnable import CachedBatch
from flownb.flow.run_store import RunStore
from flownb.flow.runnable import Runnable, Splittable
from flownb.flow.version import Lost
from flownb.flow.work import Work
from flownb.lanes.job import Job
from flownb.tracing.trace import Trace
from flownb.values import secrets

SLOW_SECONDS = 10
UNKNOWN_TASK = (Code.NEW, Code.NEW_OR_EDITED)
MAX_CHAIN = 8  # tasks shown between a task and its root cause


class Executor:
    """Without a `store`, nothing is looked up or stored."""

    def __init__(self, work: Work, store: RunStore | None) -> None:
        self._work = work
        self.store = store
        self._log: ev.Cursor | None = None
        self._outputs: dict[str, ev.Output] = {}

    def _cache(self, runnable: Runnable) -> Cache | None:
        return self.store.cache(runnable.flow) if self.store and runnable.is_cached else None

    def look_up(self, runnable: Runnable) -> Stale | None:
        """Return why a task has to run, or None if it now has a result that will do."""
        stale = runnable.check()
        if stale is None or self.store is None or not runnable.is_cached or runnable.is_split:
            return stale
        cache, policy = self.store.cache(runnable.flow), runnable.policy
        if policy.keep == "never":
            return Stale(Code.NEVER_KEPT())
        found = cache.find(runnable.task, runnable.key, policy, runnable.unmet)
        if isinstance(found, Stale) and not policy.forced and _rescue(runnable, found, cache):
            found = cache.find(runnable.task, runnable.key, policy, runnable.unmet)
        created = 0.0 if isinstance(found, Stale) else found.created
        # These rule out any stored result. It is still looked for, as the new one replaces it.
        refusal = stale.reason if stale.reason.code in MUST_RUN else policy.refusal(created)
        if isinstance(found, Stale):
            found.reason = refusal or (found.reason if found.earlier else stale.reason)
            return found
        if reason := refusal or runnable.restore(found):
            return Stale(reason, found, [found.id])
        cache.use(found, policy)
        if policy.keep and "portable" not in found.info and (portable := runnable.portable_key):
            cache.store.rewrite(found, found.key, found.info | {"portable": portable[0]})
        return None

    def reuse(self, runnable: Runnable, *, replay: bool = True, remark: str = "") -> ev.Ended:
        """Show a task's earlier output, and return the event that ends it."""
        result, now = runnable.result, self._work.driver.now()
        if replay and (output := result.output):
            self.replay(runnable.name, output)
        if snapshot := result.trace.snapshot:
            remark = joined(remark, Code.OLD_SNAPSHOT(rules.age(result.created), snapshot))
        return ev.Ended(now, runnable.name, "reused", 0.0, remark, "", result.seconds)

    def call(self, runnable: Runnable, job: Job) -> None:
        if runnable.policy.keep not in (None, "never") and self._cache(runnable):
            runnable.portable_key  # noqa: B018  worked out now, as the call may change the inputs
        runnable.prepare(job)
        if self.store and runnable.has_effects:
            self.store.flush()
        if not runnable.is_item:
            reason = runnable.stale.reason
            self._work.driver.note(
                job.task, reason if runnable.task else Code.EXECUTED_AGAIN(reason)
            )

    def finish(self, runnable: Runnable, value: Any, trace: Trace) -> None:
        """Validate and commit what a call has returned."""
        runnable.trace = trace = _localised(trace) if runnable.lane == "dask" else trace
        for _, path in trace.reads if runnable.lane == "process" else ():
            secrets.note_file(path)
        has_value = runnable.validate(value)
        output, cache, entry = self._take_output(runnable.name), self._cache(runnable), None
        if not (has_value or trace.writes or output or runnable.may_leave_nothing):
            trace.outside(Code.LEAVES_NOTHING(), external=False)
        policy, stale, remarks = runnable.policy, runnable.stale, []
        if runnable.task and policy.keep != "never":
            if trace.snapshot and stale.reason.code not in (Code.SNAPSHOT_EXPIRED, Code.EVERY_RUN):
                remarks.append(Code.SNAPSHOT(trace.snapshot))
            if trace.snapshot and not policy.keep and SLOW_SECONDS < trace.seconds < math.inf:
                remarks.append(Code.SLOW_SNAPSHOT(trace.seconds))
            if cache:
                payload = runnable.pack()
                if policy.keep and runnable.portable_key:
                    payload.info["portable"] = runnable.portable_key[0]
                entry = cache.save(runnable.task, runnable.key, payload, trace, output, policy)
                if stale.replaces:
                    cache.store.retire(stale.replaces)
                if payload.problem:
                    remarks.append(payload.problem)
        if self.store:
            self.store.note_result(stale.earlier, entry)
        runnable.commit(entry, output)
        if not runnable.is_item:
            for remark in remarks:
                self._work.driver.note(runnable.name, remark)

    def discard(self, node: Node, job: Job) -> None:
        """Hear of a call that did not return."""
        if job.error and (batch := self._work.batches.get(node.parent)):
            failed: Trace = job.args[0]  # what has made it fail may be mended
            cast(CachedBatch, batch).trace.add(Trace(failed.reads, folder=failed.folder))
        if self.store and job.error:
            self.store.note_failure(node.parent or node.name, job.args[0], job.modules)

    def split(self, parent: Splittable, *, adopt: bool = False) -> CachedBatch:
        """Look up each item of a task. With `adopt`, stored items count whatever has changed."""
        batch = CachedBatch(parent, self._cache(parent), self._work.has_task, adopt=adopt)
        for item in batch.items():
            if stale := self.look_up(item):
                batch.add_stale(item, stale)
        return batch

    def launch(self, batch: CachedBatch) -> list[ev.Event]:
        """Return the events that start the items which have to run."""
        if batch.stale:
            batch.parent.prepare_items()
            if self.store:
                self.store.flush()
        self._work.batches[batch.node.name] = batch
        self.replay(batch.node.name, batch.output)
        return batch.launch(self._work.driver.now())

    def gather(self, batch: CachedBatch, now: float) -> ev.Ended:
        """Validate and commit a task whose items have all ended."""
        try:
            batch.validate()
        except FlowError:
            batch.forget()
            raise
        end = batch.verdict(now)
        if batch.errors and self.store:
            self.store.incomplete.add(batch.node.name)
        if end.state in ev.SUCCEEDED:
            batch.parent.commit_items(batch.gathered())
        return end

    def preview(
        self, nodes: Sequence[Node], runnable_for: Callable[[Node, Container[str]], Splittable]
    ) -> list[ev.Event]:
        """Return what a run would do, as events. `runnable_for` is told which tasks would run."""
        work = self._work
        opened = ev.Opened(0.0, "", work.flow, work.options.workers, time.time(), preview=True)
        log: list[ev.Event] = [opened, ev.Planned(0.0, "", nodes)]
        causes: dict[str, Reason] = {}
        for node in nodes:
            runnable = runnable_for(node, causes)
            try:
                stale = self._foresee(runnable)
            except Lost:
                stale = Stale(Code.INPUT_LOST())
            if stale is None and not runnable.waiting_for and causes:
                runnable.waiting_for = [name for name in self._writers(runnable) if name in causes]
            if stale is None and not runnable.waiting_for:
                log.append(ev.Ended(0.0, node.name, "reused"))
                continue
            causes[node.name] = stale.reason if stale else _inherited(runnable.waiting_for, causes)
            log.append(ev.Noted(0.0, node.name, causes[node.name]))
            cache = self._cache(runnable)
            if (
                cache
                and stale
                and stale.earlier
                and (diff := cache.diff(stale.earlier, runnable.key))
            ):
                log.append(ev.Printed(0.0, node.name, diff))
        return log

    def _writers(self, runnable: Splittable) -> list[str]:
        """Return the tasks that wrote the files which a reusable result has read."""
        cache, result = self._cache(runnable), getattr(runnable, "result", None)
        if cache is None or result is None:
            return []
        return [write[0] for _, path in result.trace.reads if (write := cache.last_write(path))]

    def _foresee(self, runnable: Splittable) -> Stale | None:
        """Return a task's own reason to run, leaving aside the tasks that it waits for."""
        cache, is_split = self._cache(runnable), runnable.is_split
        if not runnable.waiting_for:
            stale = self.look_up(runnable)
            return self._foresee_items(runnable) if stale and cache and is_split else stale
        stale = runnable.check()
        if stale and cache:
            task = f"{runnable.task}[" if is_split else runnable.task
            return cache.explain(task, runnable.key, partial=True)
        is_inherited = stale and stale.reason.code in (*UNKNOWN_TASK, Code.INPUT_CHANGED)
        return None if is_inherited else stale

    def _foresee_items(self, runnable: Splittable) -> Stale | None:
        try:
            batch = self.split(runnable, adopt=False)
        except Exception as error:
            return Stale(
                Code.INPUT_LOST() if isinstance(error, Lost) else Code.ITEMS_UNLISTED(str(error))
            )
        if reason := batch.reason():
            return Stale(reason)
        self.gather(batch, 0.0)
        return None

    def replay(self, task: str, output: ev.Output) -> None:
        driver = self._work.driver
        for part in output:
            driver.post(replace(part, time=driver.now(), task=task))

    def _take_output(self, task: str) -> ev.Output:
        """Return what a task's last attempt printed and displayed."""
        self._log = self._log or ev.Cursor(self._work.driver.log)
        outputs = self._outputs
        for event in self._log.read():
            kind = type(event)
            if kind is ev.Printed or kind is ev.Displayed or kind is ev.Cleared:
                ev.add_output(outputs.setdefault(event.task, []), event)  # type: ignore[arg-type]
            elif kind is ev.Started and outputs:
                outputs.pop(event.task, None)
        return outputs.pop(task, [])


def _rescue(runnable: Runnable, stale: Stale, cache: Cache) -> bool:
    """Copy a result that will do from elsewhere in the store. Returns whether there was one."""
    if runnable.rescue(stale):
        return True
    policy = runnable.policy
    portable = runnable.portable_key if policy.keep else None
    entry = portable and cache.find_portable(runnable.key, policy, *portable)
    if portable and not entry and cache.store.was_format_1:
        entry = cache.find_in_format_1(runnable.task, runnable.first_release_key, policy)
    if not entry or runnable.unmet(entry):
        return False
    cache.adopt(runnable.task, runnable.key, entry, policy)
    return True


def _localised(trace: Trace) -> Trace:
    """Drop the files of a cluster's machines, which can vouch for nothing on this one."""
    if trace.reads or trace.writes or trace.environ:
        trace.outside(Code.USES_OTHER_MACHINE(), external=bool(trace.writes))
        return Trace(snapshot=trace.snapshot, external=trace.external, every_run=trace.every_run)
    return trace


def _inherited(upstream: Sequence[str], causes: dict[str, Reason]) -> Reason:
    """Return the reason of a task that would run only because these tasks would."""
    known = [name for name in upstream if causes[name].code not in (Code.LEFT_OUT, Code.NOT_KNOWN)]
    first = (known or upstream)[0]
    cause = causes[first]
    if not known:
        return cause if cause.code is Code.NOT_KNOWN else Code.NOT_KNOWN(first)
    links = [first, *(cause.fields if cause.code is Code.CHAIN else [cause])]
    return Code.CHAIN(*(links if len(links) <= MAX_CHAIN else [*links[:3], "…", *links[-3:]]))
