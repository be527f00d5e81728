"""Python functions as tasks whose results are stored, checked and reused."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from flownb.analysis.conduct import Conduct
from flownb.analysis.judge import judge_call
from flownb.cache.keys import Key
from flownb.cache.results import Made, Stale, stored_output
from flownb.cache.rules import Terms
from flownb.cache.store import Damaged, Entry
from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.flow import keeping
from flownb.flow.function_keys import CHANGES_A_GLOBAL, Arguments, Keys, input_label
from flownb.flow.functions import REMOTE, FunctionTask, FunctionWork
from flownb.flow.items import Item
from flownb.flow.options import RunOptions
from flownb.flow.stored_items import StoredBatch
from flownb.flow.values import WORTH_RELEASING, Value
from flownb.lanes.job import Job
from flownb.tracing import settings
from flownb.tracing.audit import observed, watcher
from flownb.tracing.trace import Effects
from flownb.values.fingerprint import Fingerprint, digest_of, fingerprint
from flownb.values.pickling import ATOMS, unpack


@dataclass(slots=True)
class Turn:
    """What is worked out when a task's turn comes, and needed again when it ends."""

    key: Key
    terms: Terms
    stale: Stale
    conduct: Conduct
    expected: Effects
    random: object = None


class StoredWork(FunctionWork):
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
            StoredWork, flow, RunOptions(options.params), tasks, folder=folder, keep=keep
        )
        self._nodes = super().plan()
        self.keeper = keeping.Keeper(self, folder, wanted, scope)
        self.results: dict[str, Value] = {}
        self._turns: dict[str, Turn] = {}
        self.keys = Keys(self.results, self.judge)
        self._unread = Counter(name for node in self._nodes for name in node.needs)
        for name, param in options.params.items():
            key = self.keys.reach(f"parameter {name}", param)
            self.results[name] = Value(key.digest, key.traits).hold(param, None)
            self.keys.definitions[name] = key.definitions

    def plan(self) -> Sequence[FunctionTask]:
        self.keeper.open([node.name for node in self._nodes])
        self.keeper.results.expect(len(self._nodes))
        watcher.acquire()
        return self._nodes

    def close(self, state: str) -> None:
        watcher.release()
        self.keys.forget_globals()
        self.keeper.close(state, self.tasks)

    def has_task(self, flow: str, task: str) -> bool:
        return flow != self.flow or task in self.tasks

    def terms(self, task: FunctionTask) -> Terms:
        keep = "never" if task.options.shared else task.options.keep or self._keep
        terms = self.keeper.terms(task.name, keep)
        terms.overwritten = partial(self._overwritten, task)
        for name in task.after:
            terms.not_before = max(terms.not_before, getattr(self.results.get(name), "created", 0))
        return terms

    def _overwritten(self, task: FunctionTask, path: str) -> bool:
        """Whether the file is as a task that follows this one left it."""
        todo, seen = [self.keeper.results.left_by(path)], set()
        for name in todo:
            if name in self.tasks and name not in seen:
                seen.add(name)
                todo += self.tasks[name].needs + self.tasks[name].after
        return task.name in seen and task.name != todo[0]

    def find(self, task: FunctionTask, key: Key, terms: Terms) -> Entry | Stale:
        found = self.keeper.find(task.name, key, terms, task.name)
        if isinstance(found, Entry):
            value = self._stored(task, found)
            if "set" in value.traits:  # its order may be another in this process
                try:
                    value.digest = digest_of(value.seen.digest, found.info.get("reach"))
                except Damaged:
                    return Stale("its stored value is damaged")
            self.results[task.name] = value
        return found

    def _stored(self, task: FunctionTask, entry: Entry) -> Value:
        value = Value(entry.info["digest"], entry.info.get("traits", {}), entry.created)
        value.load, value.size = partial(self._load, task.name, entry), entry.size_of(0)
        return value

    def _load(self, task: str, entry: Entry) -> Any:
        try:
            known = keeping.tokens_for(self.keys.definitions[task])[1]
            return unpack(self.keeper.store.load(entry, 0), known.__getitem__)
        except Exception:
            self.keeper.store.delete([entry.id])
            self.keeper.results.forget_rows()
            raise Damaged(task) from None

    def begin(self, node: Any, job: Job) -> ev.Event | list[ev.Event] | None:
        try:
            if type(node) is Item:
                task, batch = self.tasks[node.parent], self._batch(node.parent)
                turn = self._turns[task.name]
                item = Value("", {}).hold(batch.values[node.index], None)
                first = item.lend(node.name, may_change=task.inputs[0] in turn.conduct.changes)
                self._call(task, job, turn.expected.fresh(), turn, [first])
                return None
            if node.name in self.batches:
                return self._gather(node)
            return self._take_turn(node, job)
        except Damaged as damage:
            now, lost = self.driver.now(), str(damage)
            self.batches.pop(lost, None)
            self._unread.update(self.tasks[lost].needs)
            return [ev.Planned(now, "", [self.tasks[lost]]), ev.Waiting(now, node.name, (lost,))]

    def _take_turn(self, task: FunctionTask, job: Job) -> ev.Event | list[ev.Event] | None:
        key, terms = self.keys.of(task), self.terms(task)
        if task.options.each:
            batch = self._new_batch(task, key, terms)
            if batch.why():
                self._turns[task.name] = self._turn(task, key, terms, Stale(""))
            self.batches[task.name] = batch
            keeping.replay(self, task.name, batch.output)
            return batch.launch(self.driver.now())
        found = self.find(task, key, terms)
        if isinstance(found, Entry):
            if "output" in found.info:
                keeping.replay(self, task.name, stored_output(found))
            note = self.keeper.results.use(found, terms)
            return ev.Ended(self.driver.now(), task.name, "reused", 0.0, note)
        turn = self._turns[task.name] = self._turn(task, key, terms, found)
        self._call(task, job, turn.expected, turn, [])
        self.driver.note(task.name, found.reason)
        return None

    def _turn(self, task: FunctionTask, key: Key, terms: Terms, stale: Stale) -> Turn:
        turn = Turn(key, terms, stale, *self.keys.foresee(task, key))
        if not key.libraries.isdisjoint(settings.MAY_DRAW_FROM_NUMPY):
            turn.random = settings.numpy_random_state()
        return turn

    def judge(self, task: FunctionTask, arguments: Arguments) -> Conduct:
        return judge_call(task.fn, arguments)

    def _call(
        self, task: FunctionTask, job: Job, effects: Effects, turn: Turn, arguments: list[Any]
    ) -> None:
        for name in task.inputs[len(arguments) :]:
            value = self.results[name]
            if name in task.options.shared or task.lane in REMOTE:
                arguments.append(value.get())
            else:
                self._refuse_if_spent(task, name, value)
                arguments.append(value.lend(task.name, may_change=name in turn.conduct.changes))
        self.load(task, job, tuple(arguments))
        job.fn, job.args, job.modules = observed, (effects, job.fn, *job.args), turn.key.modules

    def _refuse_if_spent(self, task: FunctionTask, name: str, value: Value) -> None:
        others = [reader for reader in value.readers if reader != task.name]
        if others and "iterator" in value.traits and value.seen.blind:
            raise _clash(others[0], task.name, name)

    def finish(self, node: Any, job: Job) -> None:
        result, effects = job.value
        if type(node) is Item:
            return self._batch(node.parent).save(node, result, effects)
        turn = self._turns.pop(node.name)
        self._check_inputs(node)
        effects = keeping.localised(effects, node.lane)
        if turn.random and turn.random != settings.numpy_random_state() and not turn.conduct.seeds:
            effects.outside(keeping.UNSEEDED, external=False)
        if effects.snapshot.startswith(CHANGES_A_GLOBAL):
            self.keys.forget_globals()
        if result is None and not effects.writes:
            effects.outside(keeping.LEAVES_NOTHING, external=False)
        if effects.snapshot and not turn.stale.reason.endswith(effects.snapshot):
            self.driver.note(node.name, f"a snapshot: it {effects.snapshot}")
        return self.save(node, turn, result, effects, fingerprint(result))

    def save(
        self, task: FunctionTask, turn: Turn, result: object, effects: Effects, found: Fingerprint
    ) -> None:
        info: dict[str, Any] = {"digest": found.digest}
        if found.reads:  # it holds code, which is nothing without its globals
            reach = Key()
            reach.follow(found.reads, find=self.keys.fingerprint)
            info["reach"] = reach.digest
        if found.blind:
            origin = time.time() if effects.snapshot and "client" not in found.traits else ""
            info["reach"] = digest_of(turn.key.digest, effects.to_json(), origin)
        if "reach" in info or "set" in found.traits:
            info["digest"] = digest_of(found.digest, info.get("reach"))
        if found.traits:
            info["traits"] = found.traits
        value = Value(info["digest"], found.traits, time.time())
        output = self.keeper.output(task.name)
        if turn.terms.keep != "never":
            known = None if type(result) in ATOMS else keeping.tokens_for(turn.key.definitions)[0]
            values = keeping.packed(result, found, known, info)
            made = Made(effects, values, output, info)
            entry = self.keeper.results.save(task.name, turn.key, made, turn.terms, turn.stale)
            if "unstored" in info:
                self.driver.note(task.name, info["unstored"])
            else:
                value = self._stored(task, entry)
        self.results[task.name] = value.hold(result, found)

    def discard(self, node: Any, job: Job) -> None:
        if type(node) is not Item:
            try:
                self._check_inputs(node)
            except FlowError as error:
                self.driver.note(node.name, str(error))
                self.driver.stop(now=True)

    def _check_inputs(self, task: FunctionTask) -> None:
        """Undo the task's change to an input, or fail if another task may have seen it."""
        for name in task.inputs:
            value = self.results[name]
            if task.name not in value.readers:
                continue
            if value.was_changed():
                others = [reader for reader in value.readers if reader != task.name]
                waiting = [
                    node.name
                    for node in self._nodes
                    if name in node.inputs
                    and node is not task
                    and value.load is None
                    and self.driver.scheduler.tasks[node.name].state in ("pending", "ready")
                ]
                if others or waiting or task.options.each:
                    raise _clash(
                        task.name, (others or waiting or [f"{task.name}'s items"])[0], name
                    )
                for other in self.results.values():  # any of them may hold the same object
                    if not other.readers or other is value:
                        other.release()
            elif value.readers:
                value.readers = [reader for reader in value.readers if reader != task.name]

    def _new_batch(self, task: FunctionTask, key: Key, terms: Terms) -> StoredBatch:
        collection = self.results[task.inputs[0]].get()
        return StoredBatch(task, task.options, collection, self.keeper, key, terms, task.name)

    def _batch(self, name: str) -> StoredBatch:
        batch = self.batches[name]
        assert isinstance(batch, StoredBatch)
        return batch

    def _gather(self, task: FunctionTask) -> ev.Ended:
        batch = self._batch(task.name)
        try:
            self._check_inputs(task)
        except FlowError:
            batch.forget()
            raise
        end = batch.verdict(self.driver.now())
        self._keep_gathered(task, batch)
        return end

    def _keep_gathered(self, task: FunctionTask, batch: StoredBatch) -> None:
        created = time.time() if batch.why() else batch.oldest or 0.0
        value = Value(batch.summary.digest, batch.summary.traits, created)
        self.results[task.name] = value.hold(batch.gather(), None)

    def ended(self, event: ev.Ended) -> None:
        super().ended(event)
        self.keeper.recorder.save_if_due()
        task = self.tasks.get(event.task)
        for name in task.needs if task else ():
            self._unread[name] -= 1
            value = self.results.get(name)
            if value and value.size > WORTH_RELEASING and not self._unread[name]:
                value.release()

    def value(self, task: str) -> Any:
        try:
            return self.results[task].get()
        except Damaged:
            from flownb.flow.run import run_here

            result = run_here(self._again(wanted=[task]))[task]
            return self.results[task].hold(result, None).live

    def preview(self) -> list[ev.Event]:
        opened = ev.Opened(0.0, "", self.flow, self.options.workers, time.time(), preview=True)
        log: list[ev.Event] = [opened, ev.Planned(0.0, "", self._nodes)]
        causes: dict[str, str] = {}
        for task in self._nodes:
            unknown = [name for name in task.needs if name in causes]
            key, terms = self.keys.of(task), self.terms(task)
            if unknown:
                name = f"{task.name}[" if task.options.each else task.name
                stale = self.keeper.results.explain(name, key, [*map(input_label, unknown)])
            elif task.options.each:
                stale = Stale(self._preview_items(task, key, terms))
            else:
                found = self.find(task, key, terms)
                stale = found if isinstance(found, Stale) else Stale("")
            log += keeping.foresee(self.keeper, task.name, key, stale, unknown, causes)
        return log

    def _preview_items(self, task: FunctionTask, key: Key, terms: Terms) -> str:
        try:
            batch = self._new_batch(task, key, terms)
        except Damaged as damage:
            return f'the stored value of "{damage}" is damaged'
        batch.verdict(0.0)
        self._keep_gathered(task, batch)
        return batch.why()


def _clash(changer: str, other: str, name: str) -> FlowError:
    return FlowError(
        f'task "{changer}" changed its input `{name}` in place, and "{other}" uses the same '
        f'object. Change a copy instead, or give both tasks shared="{name}" if that is intended.'
    )
