"""Python functions as tasks, run with nothing stored and nothing checked."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

from flownb.engine import events as ev
from flownb.engine.errors import FlowError, TaskError, suggest
from flownb.engine.graph import AUTO, Node, select
from flownb.flow.items import Batch, ItemNode
from flownb.flow.options import NO_OPTIONS, Options, RunOptions
from flownb.flow.work import Verdict, Work
from flownb.lanes.job import Job
from flownb.values import bytecode

REMOTE = ("process", "dask")


@dataclass(slots=True, eq=False)
class FunctionTask(Node):
    """A function as a node. Until a run binds it, `needs` may name parameters as well as tasks."""

    fn: Callable[..., Any] = print
    options: Options = NO_OPTIONS
    inputs: tuple[str, ...] = ()  # tasks and parameters, one for each argument
    keywords: tuple[str, ...] = ()  # the last inputs, when they are passed by name
    defaults: tuple[str, ...] = ()  # arguments that a task or parameter may override
    is_auto: bool = False

    def in_lane(self, lane: str) -> None:
        self.lane = _usual_lane(self.fn) if lane == AUTO else lane
        self.is_auto = lane == AUTO and self.lane == "thread"

    @property
    def places(self) -> list[int | str]:
        """The position or keyword by which each input is passed."""
        return [*range(len(self.inputs) - len(self.keywords)), *self.keywords]


def declare(
    fn: Callable[..., Any],
    name: str,
    position: float,
    lane: str | None,
    needs: tuple[str, ...] | None,
    options: Options,
) -> FunctionTask:
    task = FunctionTask(name, position, lane or _usual_lane(fn))
    task.fn = fn
    if lane == AUTO:
        task.in_lane(lane)
    if needs is None:
        needs = _read_signature(task, options)
    elif options.each:
        needs = (options.each, *(need for need in needs if need != options.each))
    task.needs = task.inputs = needs
    if options is not NO_OPTIONS:
        task.options, task.after, task.optional = options, options.after, options.optional
        task.uses = options.uses
        if not options.each:  # else they belong to each item
            task.retries, task.timeout = options.retries, options.timeout
    return task


def _usual_lane(fn: Callable[..., Any]) -> str:
    if type(fn) is partial:
        fn = fn.func
    if type(fn) is FunctionType:
        return "async" if fn.__code__.co_flags & inspect.CO_COROUTINE else "thread"
    is_async = inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
    return "async" if is_async else "thread"


def _read_signature(task: FunctionTask, options: Options) -> tuple[str, ...]:
    fn = task.fn
    if type(fn) is FunctionType and not (
        options.each or fn.__defaults__ or fn.__code__.co_kwonlyargcount or fn.__dict__
    ):
        return fn.__code__.co_varnames[: fn.__code__.co_argcount]
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:
        raise TaskError(f'task "{task.name}" has no signature to read. Give it `needs`.') from None
    first: tuple[str, ...] = ()
    if options.each:
        if not parameters:
            raise TaskError(f'task "{task.name}" has `each`, so it must take the item.')
        first, parameters = (options.each,), parameters[1:]
    parameters = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p for p in parameters if p.default is p.empty]
    task.keywords = tuple(p.name for p in required if p.kind is p.KEYWORD_ONLY)
    task.defaults = tuple(
        p.name for p in parameters if p.default is not p.empty and p.kind is not p.POSITIONAL_ONLY
    )
    return first + tuple(p.name for p in required)


def bind(tasks: Mapping[str, FunctionTask], options: RunOptions) -> dict[str, FunctionTask]:
    """Return the tasks as one run sees them: parameters are no edges, and may override defaults."""
    params, bound = options.params, dict(tasks)
    for name, task in tasks.items():
        if task.defaults or options.on or (params and not params.keys().isdisjoint(task.inputs)):
            given = tuple(n for n in task.defaults if n in params or (n in tasks and n != name))
            inputs = task.inputs + given
            bound[name] = replace(
                task,
                inputs=inputs,
                keywords=task.keywords + given,
                needs=tuple(n for n in inputs if n not in params),
            )
            if options.on:
                bound[name].in_lane(options.on)
    taken = {name for task in bound.values() for name in task.inputs} if params else set()
    for name in params:
        if name in tasks:
            raise FlowError(f"`{name}` is both a task and a parameter. Rename one of them.")
        if name not in taken:
            known = taken.union(*(task.defaults for task in tasks.values())) - tasks.keys()
            raise FlowError(f"no task takes a parameter `{name}`.{suggest(name, known)}")
    return bound


def call_with_keywords(fn: Callable[..., Any], keywords: Sequence[str], *values: Any) -> Any:
    split = len(values) - len(keywords)
    return fn(*values[:split], **dict(zip(keywords, values[split:], strict=True)))


def load_call(task: FunctionTask, job: Job, arguments: tuple[Any, ...]) -> None:
    job.fn, job.args = task.fn, arguments
    if task.keywords:
        job.fn, job.args = call_with_keywords, (task.fn, task.keywords, *arguments)
    if task.lane in REMOTE:
        job.payload = lambda: dict(zip(task.inputs, arguments, strict=True)) | _held(task.fn)


class FunctionWork(Work):
    def __init__(
        self,
        flow: str,
        options: RunOptions,
        tasks: Mapping[str, FunctionTask],
        wanted: Sequence[str] = (),
    ) -> None:
        super().__init__(flow, options)
        self.tasks = bind(tasks, options)
        self.wanted = wanted
        self.values: dict[str, Any] = dict(options.params)

    def plan(self) -> Sequence[FunctionTask]:
        return select(self.tasks, self.wanted or self.tasks)

    def begin(self, node: Any, job: Job) -> Verdict:
        values = self.values
        if type(node) is ItemNode:
            task = self.tasks[node.parent]
            item = self.batches[node.parent].values[node.index]
            load_call(task, job, (item, *[values[name] for name in task.inputs[1:]]))
        elif node.options.each:
            return self._each(node)
        else:
            load_call(node, job, tuple([values[name] for name in node.inputs]))
        return None

    def _each(self, task: FunctionTask) -> ev.Event | list[ev.Event]:
        batch = self.batches.get(task.name)
        if batch is None:
            batch = self.batches[task.name] = Batch(task, task.options, self.values[task.inputs[0]])
            return batch.launch(self.driver.now())
        self.values[task.name] = batch.gather()
        return batch.verdict(self.driver.now())

    def finish(self, node: Any, job: Job) -> ev.Conflicted | None:
        if type(node) is ItemNode:
            self.batches[node.parent].results[node.index] = job.value
        else:
            self.values[node.name] = job.value
        return None

    def value(self, task: str) -> Any:
        return self.values[task]


def _held(fn: Callable[..., Any]) -> dict[str, object]:
    """Return the globals and closure variables that travel with a function."""
    if not isinstance(fn, FunctionType):
        return {}
    names = (name for name in bytecode.read(fn.__code__).reads if name in fn.__globals__)
    return {
        **{name: fn.__globals__[name] for name in names},
        **inspect.getclosurevars(fn).nonlocals,
    }
