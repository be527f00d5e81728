"""A run of function tasks whose results are stored, checked and reused."""

import os
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flownb.cache.history import MAX_SMALL, Outcome, small
from flownb.cache.keys import Part, value_digest
from flownb.cache.rules import ReusePolicy
from flownb.engine import events as ev
from flownb.engine.access import variable
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node
from flownb.engine.reasons import Code
from flownb.flow.executor import Executor
from flownb.flow.function_keys import FunctionKeys, FunctionVersion
from flownb.flow.function_runnable import FunctionRunnable
from flownb.flow.functions import FunctionTask, FunctionWork
from flownb.flow.item_runnable import CachedBatch
from flownb.flow.items import ItemNode
from flownb.flow.options import RunOptions
from flownb.flow.placer import Placer
from flownb.flow.run import run_here
from flownb.flow.run_store import RunStore
from flownb.flow.version import Lost
from flownb.flow.work import Verdict
from flownb.lanes.job import Job
from flownb.tracing import patches
from flownb.values.digests import digest_of
from flownb.values.fingerprint import UNHASHED, fingerprint

WORTH_RELEASING, SMALL_BYTES = 1 << 20, 200  # bytes


class CachedWork(FunctionWork):
    def __init__(
        self,
        flow: str,
        options: RunOptions,
        tasks: Mapping[str, FunctionTask],
        wanted: Sequence[str],
        folder: Path,
        keep: str | float | None,
        scope: str = "",
    ) -> None:
        super().__init__(flow, options, tasks, wanted)
        self._keep = keep
        self._again = partial(
            CachedWork, flow, RunOptions(options.params), tasks, folder=folder, keep=keep
        )
        self._nodes = super().plan()
        self.store = RunStore(self, folder, options.params, scope)
        self.cache = self.store.cache(flow)
        self.executor = Executor(self, self.store)
        self.keys = FunctionKeys()
        self._placer = Placer(self, self.cache.seconds_of)
        self._running: dict[str, FunctionRunnable] = {}
        self._unread = Counter(name for node in self._nodes for name in node.needs)
        for name, param in options.params.items():
            key = self.keys.reach(Part.INPUT.of(name), param)
            version = FunctionVersion(variable(name), None, param, value_digest(key))
            if not key.traits.keys().isdisjoint(UNHASHED):
                version.digest = os.urandom(16).hex()
            version.traits, version.definitions = key.traits, key.definitions
            self.keys.versions[name] = version

    def plan(self) -> Sequence[FunctionTask]:
        self.store.enter(self.flow, [node.name for node in self._nodes])
        self.cache.prefetch(len(self._nodes))
        patches.TRACING.acquire()
        return self._nodes

    def close(self, state: str) -> None:
        patches.TRACING.release()
        self._placer.settle()
        self.keys.forget_globals()
        self.store.close(state, self.tasks)

    def outcome(self, names: Mapping[str, str] | None = None) -> Outcome:
        """`names` gives the tasks to take, each with the name that the history is to have."""
        found, versions = Outcome(), self.keys.versions
        names = names or {node.name: node.name for node in self._nodes}
        tasks = [task for task in names if task in versions]
        found.steps = [{"task": names[task], **versions[task].stored} for task in tasks]
        for task in tasks[-2 * MAX_SMALL :]:
            if 0 < versions[task].size < SMALL_BYTES:
                with suppress(Lost):
                    found.small |= small(names[task], versions[task].get())
        return found

    def has_task(self, flow: str, task: str) -> bool:
        return flow != self.flow or task in self.tasks

    def rests_on(self, task: str) -> list[str]:
        found = {task: None}
        for name in (todo := [task]):  # grows
            todo += [need for need in self.tasks[name].needs if need not in found]
            found |= dict.fromkeys(self.tasks[name].needs)
        return list(found)

    def code_digest(self, tasks: Sequence[str]) -> str:
        functions = (self.tasks[name].fn for name in tasks if name in self.tasks)
        return digest_of([self.keys.reach(Part.CODE, fn).digest for fn in functions])

    def runnable(self, task: FunctionTask) -> FunctionRunnable:
        return FunctionRunnable(task, self.keys, self.cache, self.policy(task), self.yet_to_read)

    def policy(self, task: FunctionTask) -> ReusePolicy:
        keep = "never" if task.options.shared else task.options.keep or self._keep
        policy = self.store.policy(task.name, keep, self.wanted, is_split=bool(task.options.each))
        policy.overwritten = partial(self._overwritten, task)
        for name in task.after:
            if version := self.keys.versions.get(name):
                policy.not_before = max(policy.not_before, version.created)
        return policy

    def _overwritten(self, task: FunctionTask, path: str) -> bool:
        """Whether the file is as a task that follows this one left it."""
        todo, seen = [self.cache.left_by(path)], set()
        for name in todo:
            if name in self.tasks and name not in seen:
                seen.add(name)
                todo += self.tasks[name].needs + self.tasks[name].after
        return task.name in seen and task.name != todo[0]

    def yet_to_read(self, name: str) -> list[str]:
        states = self.driver.scheduler.tasks
        readers = (node.name for node in self._nodes if name in node.inputs)
        return [reader for reader in readers if states[reader].state in ("pending", "ready")]

    def begin(self, node: Any, job: Job) -> Verdict:
        try:
            if type(node) is ItemNode:
                self.executor.call(self._batch(node.parent).pending[node.index], job)
                return None
            if node.name in self.batches:
                return self.executor.gather(self._batch(node.name), self.driver.now())
            if node.is_auto and not node.options.each:
                return self._placer.postpone(node.name) or self._start_auto(node, job)
            return self.start(self.runnable(node), job)
        except Lost as lost:  # its stored value is damaged
            now, maker = self.driver.now(), self.tasks[lost.version.name]
            self._unread.update(maker.needs)
            return [ev.Planned(now, "", [maker]), ev.Waiting(now, node.name, (maker.name,))]

    def start(self, runnable: FunctionRunnable, job: Job) -> Verdict:
        executor = self.executor
        if runnable.options.each:
            return executor.launch(executor.split(runnable, adopt=self.adopts(runnable.task)))
        if (stale := executor.look_up(runnable)) is None:
            return executor.reuse(runnable)
        runnable.stale, self._running[runnable.name] = stale, runnable
        executor.call(runnable, job)
        return None

    def _start_auto(self, node: FunctionTask, job: Job) -> Verdict:
        placer, runnable, is_placed = self._placer, self.runnable(node), False
        try:
            if self.executor.look_up(runnable):
                lane = placer.lane(node.name, runnable.crossing)
                if is_placed := lane != node.lane:
                    moved = lane and self.move(replace(node, lane=lane))
                    return moved or placer.postpone(node.name)
            verdict = self.start(runnable, job)
            if verdict is None and node.lane == "process":
                job.args[0].refuse_effects()  # so that it can be done over here
                self.driver.note(node.name, Code.GIL_WAS_HELD())
            return verdict
        finally:
            if not is_placed:
                placer.forget(node.name)

    def _take_back(self, node: Any, job: Job) -> ev.Conflicted | None:
        """Have a task run here after all, as `--on auto` must not change how it ends."""
        self._running.pop(node.name, None)
        self._placer.keep_here(node.name)
        return ev.Conflicted(
            self.driver.now(), node.name, (node.name,), Code.STAYED_HERE(), job.cpu
        )

    def adopts(self, task: str) -> bool:
        return self.options.adopt and (task in self.wanted or not self.wanted)

    def _batch(self, name: str) -> CachedBatch:
        return self.batches[name]  # type: ignore[return-value]

    def finish(self, node: Any, job: Job) -> ev.Conflicted | None:
        if _was_sent_away(node):
            value, trace = job.value
            if trace.refusal or not fingerprint(value).traits.keys() <= {"object"}:
                return self._take_back(node, job)
        if type(node) is ItemNode:
            self.executor.finish(self._batch(node.parent).pending[node.index], *job.value)
        else:
            self.executor.finish(self._running.pop(node.name), *job.value)
        return None

    def discard(self, node: Any, job: Job) -> ev.Conflicted | None:
        if _was_sent_away(node) and not self.driver.stopping:
            return self._take_back(node, job)
        self.executor.discard(node, job)
        if runnable := self._running.pop(node.name, None):
            try:
                runnable.validate_items()
            except FlowError as error:
                self.driver.note(node.name, str(error))
                self.driver.stop(now=True)
        return None

    def ended(self, event: ev.Ended) -> None:
        self._placer.look_again()
        if self.batches:
            super().ended(event)
        if event.state != "reused":
            self.store.ended(event)
        if task := self.tasks.get(event.task):
            for name in task.needs:
                self._unread[name] -= 1
                version = self.keys.versions.get(name)
                if version and version.size > WORTH_RELEASING and not self._unread[name]:
                    version.release()

    def value(self, task: str) -> Any:
        version = self.keys.versions[task]
        try:
            return version.get()
        except Lost:
            return version.hold(run_here(self._again(wanted=[task]))[task]).get()

    def preview(self) -> list[ev.Event]:
        def runnable_for(node: Node, stale: Container[str]) -> FunctionRunnable:
            runnable = self.runnable(self.tasks[node.name])
            runnable.waiting_for = [name for name in node.needs if name in stale]
            return runnable

        return self.executor.preview(self._nodes, runnable_for)


def _was_sent_away(node: Node) -> bool:
    return node.lane == "process" and getattr(node, "is_auto", False)
