"""Turns `Task` objects into a graph, and decides when a target is adopted or rebuilt."""

import copy
import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from flownb.analysis.effects import Prediction
from flownb.analysis.predictor import Arguments, predict_call
from flownb.cache.cache import Stale
from flownb.cache.entry import CacheEntry
from flownb.engine import events as ev
from flownb.engine.errors import FlowError, TaskError
from flownb.engine.reasons import Code
from flownb.flow.cached_work import CachedWork
from flownb.flow.function_runnable import FunctionRunnable
from flownb.flow.functions import FunctionTask, declare
from flownb.flow.options import Options, RunOptions, task_name
from flownb.flow.targets import LocalFileTarget, Target, Task
from flownb.flow.work import Verdict
from flownb.lanes.job import Job
from flownb.tracing import files
from flownb.tracing.trace import Trace
from flownb.values.digests import digest_of
from flownb.values.fingerprint import fingerprint
from flownb.values.info import describe

FLOW = "targets"
MAX_TASKS = 1_000_000
_BEGUN = "begun"


class TargetWork(CachedWork):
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
            if len(found) > MAX_TASKS:
                raise FlowError(f"requires() leads to more than {MAX_TASKS:,} tasks.")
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

    def runnable(self, task: FunctionTask) -> FunctionRunnable:
        runnable = TargetRunnable(task, self.keys, self.cache, self.policy(task), self.yet_to_read)
        runnable.targets = _leaves(self._outputs[task.name])
        if runnable.targets:
            runnable.policy.held_since = 0.0  # a target is its own proof, however it was made
        return runnable

    def start(self, runnable: FunctionRunnable, job: Job) -> Verdict:
        assert isinstance(runnable, TargetRunnable)
        verdict = super().start(runnable, job)
        if verdict is None and runnable.stale.reason.code is Code.TARGET_ADOPTED:
            self.executor.finish(runnable, None, Trace())
            return ev.Ended(self.driver.now(), runnable.name, "reused")
        if verdict is None:
            for target in runnable.targets:
                self.cache.mark_written(_place(target), runnable.name, _BEGUN)
        return verdict


class TargetRunnable(FunctionRunnable):
    """A task whose result is the files that it makes."""

    targets: list[Target]

    def check(self) -> Stale | None:
        targets = self.targets
        if self.policy.forced or not targets:
            return super().check()
        records = [self._cache.last_write(_place(target)) for target in targets]
        for target, record in zip(targets, records, strict=True):
            if record and record[1] == _BEGUN:
                return Stale(Code.TARGET_CUT_OFF())
            if record and target.exists() and not files.same(_state(target), record[1]):
                raise FlowError(
                    f'{files.shown(_place(target))} was changed after task "{self.name}" made it. '
                    "Delete it or run with force=True to make it again; move it to keep it."
                )
        if missing := [target for target in targets if not target.exists()]:
            return Stale(Code.TARGET_MISSING(files.shown(_place(missing[0]))))
        return super().check() if any(records) else Stale(Code.TARGET_ADOPTED())

    def predict(self, arguments: Arguments) -> Prediction:
        own = self.node.fn.args[0]  # type: ignore[attr-defined]
        return predict_call(type(own).run, {0: ("self", describe(own))})

    def validate(self, value: Any) -> bool:
        for target in self.targets:
            if not target.exists():
                shown = files.shown(_place(target))
                raise TaskError(f'task "{self.name}" ended without making its target {shown}.')
        self._states = states = {_place(target): _state(target) for target in self.targets}
        local = {_place(t) for t in self.targets if isinstance(t, LocalFileTarget)}
        self.trace.writes |= {place: states[place] for place in local}
        # What follows depends on the files' content, or else on which result of this task it was.
        content = [state.partition(" ")[0] for state in states.values()]
        vague = len(local) < len(self.targets) or files.FOLDER in content
        super().validate(digest_of(content, os.urandom(8).hex() if vague else ""))
        return bool(self.targets)

    def commit(self, entry: CacheEntry | None, output: ev.Output) -> None:
        super().commit(entry, output)
        for place, state in self._states.items():
            self._cache.mark_written(place, self.name, state)


# Its name and module are part of every target's key.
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
