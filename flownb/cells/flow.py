"""A notebook's cells as a `Flow`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flownb.cells import declarations, parameters
from flownb.cells.cell import Section
from flownb.cells.function_cells import declare_function
from flownb.cells.notebook import Notebook
from flownb.cells.run_state import Goal
from flownb.cells.sweep import CellSweep
from flownb.cells.work import CellWork
from flownb.engine.context import current, unobserved
from flownb.flow import interrupts
from flownb.flow.flow import Flow
from flownb.flow.options import RunOptions, task_name
from flownb.flow.run import Run, run_in_background
from flownb.flow.sweep import Sweep

MakeWork = Callable[[Notebook, str, RunOptions, Goal], CellWork]


class CellFlow(Flow):
    """Holds the task cells of one section of a notebook, and any functions that are added to it."""

    def __init__(
        self, notebook: Notebook, section: Section, make_work: MakeWork = CellWork
    ) -> None:
        super().__init__(section.flow, store=notebook.folder, keep=section.keep)
        self.notebook = notebook
        self.section, self._make_work = section, make_work

    def task(self, fn: Any = None, /, **options: Any) -> Any:
        result = super().task(fn, **options)
        if fn is not None:
            task = self.tasks.pop(options.get("name") or task_name(fn))
            with self.notebook.lock:
                running, work = current.get(), CellWork.active_in(self.notebook)
                host = work.nodes.cells.get(running.task) if running and work else None
                declare_function(self.notebook, host or self.notebook.executing, task)
        return result

    def start(self, *tasks: object, **options: Any) -> Run:
        work = self.work([task_name(task) for task in tasks], RunOptions.parse(options))
        work.goal.background = True
        return run_in_background(work)

    def work(self, wanted: Sequence[str], options: RunOptions) -> CellWork:
        notebook = self.notebook
        with notebook.lock:
            declarations.follow_page(notebook)
            notebook.reorder()
            roots = [notebook.task(name, self.name) for name in wanted]
            options.params = {**options.params, **notebook.fixed_params}
            if options.params or notebook.params:
                parameters.use(options.params, notebook)
            if options.resume is None:
                options.resume = self.section.resume
            later = dict.fromkeys(notebook.page.dormant)
            own = (cell for cell in notebook.tasks if cell.section.flow == self.name)
            roots = roots or [cell for cell in own if cell not in later]
            left_out = next(iter(later), None) if later.keys().isdisjoint(roots) else None
            goal = Goal(roots, wanted, left_out=left_out)
            return self._make_work(notebook, self.name, options, goal)

    def run_sweep(
        self, sweep: Sweep, wanted: Sequence[str], options: RunOptions, *, restore: bool = True
    ) -> None:
        notebook = self.notebook
        with interrupts.held(), unobserved():
            with notebook.lock:
                declarations.follow_page(notebook)
                notebook.reorder()
                cells = CellSweep(sweep, notebook, wanted, options)
            cells.run(restore=restore)

    @property
    def folder(self) -> Path:
        return self.notebook.folder

    def __repr__(self) -> str:
        count = sum(cell.section.flow == self.name for cell in self.notebook.tasks)
        return f"<Flow {self.name!r}: {count} tasks>"
