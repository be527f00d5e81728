"""The subjects of experiments: workflows, isolated from the user's store and notebook results."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from flownb.cells.book import Book, bound_names, nearest
from flownb.cells.cell import Cell
from flownb.cells.flow import CellFlow
from flownb.cells.reach import reach_of
from flownb.cells.versions import Unavailable
from flownb.engine.errors import FlowError, suggest
from flownb.flow.flow import Flow
from flownb.flow.launch import work_for
from flownb.flow.options import RunOptions
from flownb.flow.work import Work


class Subject:
    """A flow of functions, a tree or a target."""

    def __init__(self, workflow: object, options: RunOptions) -> None:
        self._workflow, self._options = workflow, options

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Enclose `reset()`, the runs of one trial, and `observe()`."""
        yield

    def work(self, store: Path | None = None, *, resume: bool | None = None) -> Work:
        workflow, options = self._workflow, copy.copy(self._options)
        if isinstance(workflow, Flow) and workflow.store is not None:
            workflow = copy.copy(workflow)
            workflow.store = store
        options.resume = resume
        return work_for(workflow, options, store)


class Cells(Subject):
    """A notebook's task cells. Each run has a `Book` of its own, which holds nothing else.

    Plain cells are not executed again: their variables are the world that `reset` and `observe`
    look after. The namespace is the real one, since the notebook's functions read that.
    """

    def __init__(self, flow: CellFlow, options: RunOptions) -> None:
        self._book = book = flow.book
        self._options = copy.copy(options)
        self._options.params = {}
        self._start: dict[str, Any] | None = None  # the namespace as `reset` left it
        with book.lock:
            if book.active:
                raise FlowError("this notebook's tasks are running. Wait, or use `%flow stop`.")
            self._tasks = [cell for cell in book.tasks if cell.section.flow == flow.name]
            if not self._tasks:
                raise FlowError(f'flow "{flow.name}" has no tasks. Execute its cells first.')
            self._shared = {name for cell in self._tasks for name in cell.options.shared}
            makers = self._makers()
            if name := min(options.params.keys() - makers.keys(), default=""):
                raise FlowError(
                    f"no task reads a variable `{name}` from a plain cell.{suggest(name, makers)}"
                )
            displaced = (name for name, maker in makers.items() if self._displaced(name, maker))
            self._given = {name: _value(name, makers[name]) for name in displaced}
            self._given |= options.params

    def _makers(self) -> dict[str, Cell]:
        """The other cells whose variables the tasks read."""
        book, tasks = self._book, set(self._tasks)
        makers: dict[str, Cell] = {}
        for task in self._tasks:
            for name in sorted(reach_of(task, book).reads.keys() - self._shared):
                maker = nearest([*book.binders(name), *book.writers(name)], task)
                if maker is None and book.version(name, task):
                    maker = book.base
                if maker is None or maker in tasks or name.startswith("<"):
                    continue
                after_a_task = maker.position > self._tasks[0].position
                follows = after_a_task and maker.record and maker.record.from_task
                if follows or makers.setdefault(name, maker) is not maker:
                    raise FlowError(
                        f'task "{task.name}" reads `{name}` from {maker.label}, which would have '
                        "to be executed again in every trial. Make that cell a task."
                    )
        return makers

    def _displaced(self, name: str, maker: Cell) -> bool:
        """Whether the namespace lacks what this cell put there."""
        book = self._book
        lower = (cell for cell in book.binders(name) if cell.position > maker.position)
        return name not in book.namespace or any(lower)

    @contextmanager
    def trial(self) -> Iterator[None]:
        namespace = self._book.namespace
        before = dict(namespace)
        self._start = None
        namespace.update(self._given)
        try:
            yield
        finally:
            self._put_back(before)

    def work(self, store: Path | None = None, *, resume: bool | None = None) -> Work:
        real = self._book
        if self._start is None:
            results = {name for cell in self._tasks for name in bound_names(cell)}
            inputs = real.namespace.keys() - (results - self._given.keys())
            self._start = {name: real.namespace[name] for name in inputs}
        self._put_back(self._start)  # what the tasks assigned does not outlive a crash
        book = Book(real.namespace, real.space.hidden, None, store or real.folder)
        for cell in self._tasks:
            twin = Cell(cell.id, cell.source, cell.name, cell.options, cell.each)
            twin.function, twin.pending = cell.function, True
            book.add(twin)
        options = copy.copy(self._options)
        options.resume = resume
        return CellFlow(book, book.section).work([], options)

    def _put_back(self, values: dict[str, Any]) -> None:
        namespace = self._book.namespace
        for name in namespace.keys() - values.keys() - self._shared:
            del namespace[name]
        namespace.update({name: values[name] for name in values.keys() - self._shared})


def _value(name: str, maker: Cell) -> Any:
    if maker.record and name in maker.record.outputs:
        with suppress(Unavailable):
            return maker.record.outputs[name].get(name)
    raise FlowError(
        f"the tasks need `{name}` as {maker.label} left it, and that value has gone. "
        "Execute that cell once more."
    )


def subject_of(workflow: object, options: RunOptions) -> Subject:
    return (
        Cells(workflow, options) if isinstance(workflow, CellFlow) else Subject(workflow, options)
    )
