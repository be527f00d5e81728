"""Turns `Task` objects into a graph, and decides when a target is adopted or rebuilt."""

import copy
import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from flownb.analysis.conduct import Conduct
from flownb.analysis.judge import judge_call
from flownb.cache.keys import Key
from flownb.cache.results import Stale
from flownb.cache.rules import Terms
from flownb.cache.store import Entry
from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.flow.functions import FunctionTask, declare
from flownb.flow.options import Options, RunOptions, task_name
from flownb.flow.stored import StoredWork, Turn
from flownb.flow.targets import LocalFileTarget, Target, Task
from flownb.lanes.job import Job
from flownb.tracing import files
from flownb.tracing.trace import Effects
from flownb.values.fingerprint import Fingerprint, digest_of, fingerprint
from flownb.values.info import know

FLOW = "targets"
MOST_TASKS = 1_000_000
_BEGUN = "begun"


class TargetWork(StoredWork):
    def __init__(self, roots: list[Task], options: RunOptions, folder: Path) -> None:
        self._names: dict[str, str] = {}  # by identity
        self._outputs: dict[str, Any] = {}
        tasks = self._discover(roots)
        wanted = [self.name_of(root) for root in roots]
        super().__init__(FLOW, options, tasks, wanted, folder, None, digest_of(wanted))

    def _discover(self, roots: list[Task]) -> dict[str, FunctionTask]:
        found: dict[str, tuple[Task, Any]] = {}
        makers: dict[str, str] = {}
        todo = list(roots)
        for task in todo:
            if not isinstance(task, Task):
                raise FlowError(f"requires() must give tasks, such as `Load()`, not {task!r}.")
            identity = _identity(task)
            if identity in self._names:
                continue
            name = _describe(task)
            name = self._names[identity] = f"{name} {identity[:6]}" if name in found else name
            found[name] = (task, task.requires())
            self._outputs[name] = task.output()
            todo += _leaves(found[name][1])
            for target in _leaves(self._outputs[name]):
                if not isinstance(target, Target):
                    raise FlowError(f"{name}.output() must give targets, not {target!r}.")
                if (other := makers.setdefault(_place(target), name)) != name:
                    raise FlowError(f'tasks "{other}" and "{name}" both make {_place(target)}.')
            if len(found) > MOST_TASKS:
                raise FlowError(f"requires() leads to more than {MOST_TASKS:,} tasks.")
        tasks = {}
        for position, (name, (task, required)) in enumerate(found.items()):
            given = _mirror(required, lambda other: self._outputs[self.name_of(other)])
            needs = tuple(dict.fromkeys(map(self.name_of, _leaves(required))))
            options = Options.parse(task.options)
            lane = options.on or ("async" if inspect.iscoroutinefunction(task.run) else "thread")
            step = partial(_perform, task, given, self._outputs[name])
            tasks[name] = declare(step, name, position, lane, needs, options)
        return tasks

    def name_of(self, task: object) -> str:
        return self._names.get(_identity(task), "") if isinstance(task, Task) else task_name(task)

    def value(self, task: str) -> Any:
        return self._outputs[task]

    def terms(self, task: FunctionTask) -> Terms:
        terms = super().terms(task)
        if _leaves(self._outputs[task.name]):
            terms.held_since = 0.0  # a target is its own proof, however it came by its content
        return terms

    def find(self, task: FunctionTask, key: Key, terms: Terms) -> Entry | Stale:
        results, targets = self.keeper.results, _leaves(self._outputs[task.name])
        records = [results.last_write(_place(target)) for target in targets]
        if self.keeper.forced(task.name, terms) or not targets:
            return super().find(task, key, terms)
        for target, record in zip(targets, records, strict=True):
            if record and record[1] == _BEGUN:
                return Stale("it was cut off")
            if record and target.exists() and not files.same(_state(target), record[1]):
                raise FlowError(
                    f'{files.shown(_place(target))} was changed after task "{task.name}" made it. '
                    "Delete it or run with force=True to make it again; move it to keep it."
                )
        if missing := [target for target in targets if not target.exists()]:
            return Stale(f"{files.shown(_place(missing[0]))} is missing")
        if not any(records):
            return Stale(ADOPTED)
        return super().find(task, key, terms)

    def begin(self, node: Any, job: Job) -> ev.Event | list[ev.Event] | None:
        verdict = super().begin(node, job)
        if verdict is None and (turn := self._turns[node.name]).stale.reason == ADOPTED:
            self.save(node, turn, None, Effects(), Fingerprint(""))
            return ev.Ended(self.driver.now(), node.name, "reused")
        if verdict is None:
            for target in _leaves(self._outputs[node.name]):
                self.keeper.results.mark_written(_place(target), node.name, _BEGUN)
        return verdict

    def judge(self, task: FunctionTask, arguments: Any) -> Conduct:
        own = task.fn.args[0]  # type: ignore[attr-defined]
        return judge_call(type(own).run, {0: ("self", know(own))})

    def save(
        self, task: FunctionTask, turn: Turn, result: object, effects: Effects, found: Fingerprint
    ) -> None:
        targets = _leaves(self._outputs[task.name])
        for target in targets:
            if not target.exists():
                shown = files.shown(_place(target))
                raise FlowError(f'task "{task.name}" ended without making its target {shown}.')
        states = {_place(target): _state(target) for target in targets}
        local = {_place(t) for t in targets if isinstance(t, LocalFileTarget)}
        effects.writes |= {place: states[place] for place in local}
        # What follows depends on the files' content, or else on which result of this task it was.
        content = [state.partition(" ")[0] for state in states.values()]
        vague = len(local) < len(targets) or files.FOLDER in content
        made = digest_of(content, os.urandom(8).hex() if vague else "")
        super().save(task, turn, made, effects, fingerprint(made))
        for place, state in states.items():
            self.keeper.results.mark_written(place, task.name, state)


ADOPTED = "adopted: its target exists, though there is no record of it"


def _perform(task: Task, given: Any, output: Any, *upstream: object) -> Any:
    # A copy, so that what `run` keeps on itself does not change which task it is.
    task = copy.copy(task)
    vars(task).update(input=given, output=lambda: output)
    result = task.run()
    return result if inspect.iscoroutine(result) else None


def _identity(task: Task) -> str:
    attributes = fingerprint(sorted(vars(task).items()), by_value=True).digest
    return digest_of(type(task).__module__, type(task).__qualname__, attributes)


def _describe(task: Task) -> str:
    simple = (str, int, float, os.PathLike)
    shown = ", ".join(
        f"{name}={value}" if isinstance(value, simple) or hasattr(value, "isoformat") else name
        for name, value in vars(task).items()
    )
    return f"{type(task).__name__}({shown[:80]})" if shown else type(task).__name__


def _leaves(shape: Any) -> list[Any]:
    leaves: list[Any] = []
    _mirror(shape, leaves.append)
    return leaves


def _mirror(shape: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(shape, Mapping):
        return {name: _mirror(part, change) for name, part in shape.items()}
    if isinstance(shape, list | tuple):
        return (tuple if isinstance(shape, tuple) else list)(_mirror(p, change) for p in shape)
    return None if shape is None else change(shape)


def _place(target: Target) -> str:
    if isinstance(target, LocalFileTarget):
        return os.path.abspath(target.path)
    return f"{type(target).__name__} {fingerprint(vars(target), by_value=True).digest[:12]}"


def _state(target: Target) -> str:
    return files.content(_place(target)) if isinstance(target, LocalFileTarget) else files.PRESENT
