"""A sweep of function tasks is one run, with a copy of a task for each value that reaches it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from flownb.analysis.predictor import predict_call
from flownb.cache import history
from flownb.engine import events as ev
from flownb.engine.access import Kind, of_kind
from flownb.engine.graph import select
from flownb.flow.cached_work import CachedWork
from flownb.flow.functions import FunctionTask, bind
from flownb.flow.options import RunOptions
from flownb.flow.run import Run
from flownb.flow.sweep import Combination, Sweep, first_error
from flownb.flow.work import Work
from flownb.values import secrets
from flownb.values.fingerprint import fingerprint

MakeWork = Callable[[Mapping[str, FunctionTask], Sequence[str], RunOptions], Work]


class FunctionSweep:
    def __init__(
        self,
        sweep: Sweep,
        tasks: Mapping[str, FunctionTask],
        wanted: Sequence[str],
        options: RunOptions,
    ) -> None:
        self._sweep, self._options = sweep, options
        bound = bind(tasks, replace(options, params=sweep.combinations[0]))
        self._nodes = select(bound, wanted or bound)
        self._reach: dict[str, set[str]] = {name: {name} for name in sweep.values}
        for node in self._nodes:
            reached = (self._reach.get(name, set()) for name in node.inputs + node.after)
            self._reach[node.name] = set().union(*reached)
            if self._reach[node.name] and _may_write_files(node):
                # Its copies may write the same file, so each combination runs whole, in its turn.
                self._reach[node.name], self._options = {*sweep.values}, replace(options, workers=1)
        needed = {name for node in self._nodes for name in node.needs + node.after}
        last = (n.name for n in self._nodes if n.name not in needed and self._reach[n.name])
        self._wanted = list(wanted or last)
        # For each combination: what its copy of each task and parameter is called.
        self._names = list(map(self._names_for, sweep.combinations))

    def _names_for(self, combination: Combination) -> dict[str, str]:
        labels = {name: f"{name}={_label(name, value)}" for name, value in combination.items()}
        names = dict(labels)
        for node in self._nodes:
            own = ", ".join(labels[name] for name in sorted(self._reach[node.name]))
            names[node.name] = f"{node.name}({own})" if own else node.name
        return names

    def run(self, make_work: MakeWork) -> None:
        sweep, tasks, params = self._sweep, dict[str, FunctionTask](), dict[str, Any]()
        self._users: dict[str, list[int]] = {}  # of each wanted copy
        for number, names in enumerate(self._names):
            params |= {names[name]: value for name, value in sweep.combinations[number].items()}
            for node in self._nodes:
                if names[node.name] not in tasks:
                    tasks[names[node.name]] = _renamed(node, names, len(tasks))
            for name in self._wanted:
                self._users.setdefault(names[name], []).append(number)
        taken = {name for task in tasks.values() for name in task.inputs}
        options = replace(self._options, params={n: v for n, v in params.items() if n in taken})
        work = make_work(tasks, list(self._users), options)
        work.is_swept, self._run = True, Run(work)
        self._run.driver.on_ended = self._ended
        if isinstance(work, CachedWork):
            work.store.shown_params = {}
        sweep.show(self._wanted)
        try:
            with self._run.driver.interruptible():
                self._run.driver.open()
                sweep.stop.subscribe(self._run.driver.stop)
                self._run.driver.serve()
        finally:
            sweep.close()
        if self._run.state == "stopped" or "" in self._run.driver.errors:
            self._run.check()

    def _ended(self, event: ev.Ended) -> None:
        run = self._run
        for number in self._users.get(event.task, ()):
            copies = {self._names[number][node.name]: node.name for node in self._nodes}
            states = {copy: run.driver.scheduler.tasks[copy].state for copy in copies}
            is_over = {*states.values()} <= {*ev.SUCCEEDED, "failed", "blocked"}
            if is_over and number not in self._sweep.results:
                self._add(number, copies, states)

    def _add(self, number: int, copies: dict[str, str], states: dict[str, str]) -> None:
        work, names = self._run.driver.work, self._names[number]
        succeeded = [name for name in self._wanted if states[names[name]] in ev.SUCCEEDED]
        error = first_error(self._run.progress, copies) * (succeeded != self._wanted)
        results = {name: work.value(names[name]) for name in succeeded}
        self._sweep.add(number, results, error, is_reused={*states.values()} == {"reused"})
        if isinstance(work, CachedWork):  # so that `load` and the history know the combination
            params, log = self._sweep.combinations[number], work.driver.log[:1]
            recorder = work.store.recorder(work.flow, log, lambda: "in a sweep", params, True)
            recorder.close(ev.Closed(0.0, "", "failed" if error else "done"), work.outcome(copies))


def _may_write_files(task: FunctionTask) -> bool:
    return bool(of_kind(Kind.FILE, predict_call(task.fn, {}).access.changes))


def _label(name: str, value: Any) -> str:
    """It is part of a task's name in the store, so it tells values apart and hides secrets."""
    text = history.shown(name, value)
    is_clear = text == str(value) and "[" not in text and not secrets.is_secret(name, text)
    return (
        repr(value)
        if is_clear and type(value).__module__ == "builtins"
        else fingerprint(value).digest[:12]
    )


def _renamed(node: FunctionTask, names: Mapping[str, str], position: int) -> FunctionTask:
    def mapped(old: Sequence[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in old)

    each = node.options.each and names[node.options.each]
    return replace(
        node,
        name=names[node.name],
        position=position,
        inputs=mapped(node.inputs),
        needs=mapped(node.needs),
        after=mapped(node.after),
        defaults=(),
        options=replace(node.options, each=each, shared=mapped(node.options.shared)),
    )
