"""The subjects of experiments: workflows, isolated from the user's store and notebook results."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from flownb.cells.cell import Cell
from flownb.cells.flow import CellFlow
from flownb.cells.index import nearest
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import predict
from flownb.engine.access import variable
from flownb.engine.errors import FlowError, TaskError, suggest
from flownb.flow.flow import Flow
from flownb.flow.launch import work_for
from flownb.flow.options import RunOptions
from flownb.flow.version import Lost
from flownb.flow.waits import private_locks
from flownb.flow.work import Work


class Subject:
    """A flow of functions, a tree or a target."""

    def __init__(self, workflow: object, options: RunOptions) -> None:
        self._workflow, self._options = workflow, options

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Enclose `reset()`, the runs of one trial, and `observe()`."""
        token = private_locks.set({})
        try:
            yield
        finally:
            private_locks.reset(token)

    def variables(self) -> dict[str, Any]:
        """Return what the tasks read, other than through their functions."""
        return {}

    def work(self, store: Path | None = None, *, resume: bool | None = None) -> Work:
        workflow = self._workflow
        if isinstance(workflow, Flow) and workflow.store is not None:
            workflow = copy.copy(workflow)
            workflow.store = store
        return work_for(workflow, replace(self._options, resume=resume), store)


class Cells(Subject):
    """A notebook's task cells. Each run has a `Notebook` of its own, which holds nothing else.

    Plain cells are not executed again: their variables are the world that `reset` and `observe`
    look after. The namespace is the real one, since the notebook's functions read that.
    """

    def __init__(self, flow: CellFlow, options: RunOptions) -> None:
        self._notebook = notebook = flow.notebook
        super().__init__(flow, replace(options, params={}))
        self._start: dict[str, Any] | None = None  # the namespace as `reset` left it
        with notebook.lock:
            if notebook.active:
                raise FlowError("this notebook's tasks are running. Wait, or use `%flow stop`.")
            self._tasks = [cell for cell in notebook.tasks if cell.section.flow == flow.name]
            if not self._tasks:
                raise FlowError(f'flow "{flow.name}" has no tasks. Execute its cells first.')
            self._shared = {name for cell in self._tasks for name in cell.options.shared}
            makers = self._makers()
            self._inputs = makers.keys() | self._shared
            if name := min(options.params.keys() - makers.keys(), default=""):
                raise FlowError(
                    f"no task reads a variable `{name}` from a plain cell.{suggest(name, makers)}"
                )
            displaced = (name for name, maker in makers.items() if self._displaced(name, maker))
            self._given = {name: _value(name, makers[name]) for name in displaced}
            self._given |= options.params

    def _makers(self) -> dict[str, Cell]:
        """The other cells whose variables the tasks read."""
        notebook, tasks = self._notebook, set(self._tasks)
        makers: dict[str, Cell] = {}
        for task in self._tasks:
            for resource in sorted(predict(task, notebook).inputs):
                name, index = resource.name, notebook.index
                maker = nearest(index.givers(resource), task)
                if maker is None and index.version(resource, task):
                    maker = index.base.cell
                if maker is None or maker in tasks or name in self._shared:
                    continue
                after_a_task = maker.position > self._tasks[0].position
                follows = after_a_task and maker.result and maker.result.from_task
                if follows or makers.setdefault(name, maker) is not maker:
                    raise TaskError(
                        f'task "{task.name}" reads `{name}` from {maker.label}, which would have '
                        "to be executed again in every trial. Make that cell a task."
                    )
        return makers

    def _displaced(self, name: str, maker: Cell) -> bool:
        """Whether the namespace lacks what this cell put there."""
        notebook = self._notebook
        lower = (cell for cell in notebook.index.binders(name) if cell.position > maker.position)
        return name not in notebook.namespace.values or any(lower)

    @contextmanager
    def trial(self) -> Iterator[None]:
        namespace = self._notebook.namespace.values
        before = dict(namespace)
        self._start = None
        namespace.update(self._given)
        try:
            with super().trial():
                yield
        finally:
            self._put_back(before)

    def variables(self) -> dict[str, Any]:
        values = self._notebook.namespace.values
        return {name: values[name] for name in self._inputs & values.keys()}

    def work(self, store: Path | None = None, *, resume: bool | None = None) -> Work:
        real = self._notebook
        if self._start is None:
            results = {name for cell in self._tasks for name in cell.bound_names}
            inputs = real.namespace.values.keys() - (results - self._given.keys())
            self._start = {name: real.namespace.values[name] for name in inputs}
        self._put_back(self._start)  # what the tasks assigned does not outlive a crash
        notebook = Notebook(real.namespace.values, real.namespace.hidden, store or real.folder)
        for cell in self._tasks:
            twin = Cell(cell.id, cell.source, cell.name, cell.options, cell.each)
            twin.function = cell.function
            notebook.add(twin)
            notebook.page.place(twin)
        return CellFlow(notebook, notebook.section).work([], replace(self._options, resume=resume))

    def _put_back(self, values: dict[str, Any]) -> None:
        namespace = self._notebook.namespace.values
        for name in namespace.keys() - values.keys() - self._shared:
            del namespace[name]
        namespace.update({name: values[name] for name in values.keys() - self._shared})


def _value(name: str, maker: Cell) -> Any:
    if maker.result and variable(name) in maker.result.outputs:
        with suppress(Lost):
            return maker.result.outputs[variable(name)].get()
    raise FlowError(
        f"the tasks need `{name}` as {maker.label} left it, and that value has gone. "
        "Execute that cell once more."
    )


def subject_of(workflow: object, options: RunOptions) -> Subject:
    if isinstance(workflow, CellFlow):
        return Cells(workflow, options)
    return Subject(workflow, options)
