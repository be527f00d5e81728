"""A notebook's cells as a `Flow`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flownb.cells import declaring, parameters
from flownb.cells.book import Book
from flownb.cells.cell import Section
from flownb.cells.work import CellWork
from flownb.engine.context import current
from flownb.flow.flow import Flow
from flownb.flow.options import RunOptions, task_name
from flownb.flow.run import Run, run_in_background


class CellFlow(Flow):
    """Holds the task cells of one section of a notebook, and any functions that are added to it."""

    def __init__(self, book: Book, section: Section) -> None:
        super().__init__(section.flow, store=book.folder, keep=section.keep)
        self.book = book
        self._section = section

    def task(self, fn: Any = None, /, **options: Any) -> Any:
        result = super().task(fn, **options)
        if fn is not None:
            task = self.tasks.pop(options.get("name") or task_name(fn))
            with self.book.lock:
                running, work = current.get(), self.book.active
                host = work.nodes.cells.get(running.task) if running and work else None
                declaring.declare_function(self.book, host or self.book.executing, task)
        return result

    def start(self, *tasks: object, **options: Any) -> Run:
        work = self.work([task_name(task) for task in tasks], RunOptions.parse(options))
        work.background = True
        return run_in_background(work)

    def work(self, wanted: Sequence[str], options: RunOptions) -> CellWork:
        book = self.book
        with book.lock:
            book.reorder()
            book.drop_departed()
            roots = [book.task(name, self.name) for name in wanted]
            options.params = {**options.params, **book.fixed_params}
            if options.params or book.params:
                parameters.use(options.params, book)
            if options.resume is None:
                options.resume = self._section.resume
            roots = roots or [cell for cell in book.tasks if cell.section.flow == self.name]
            return CellWork(book, self.name, options, roots, wanted)

    @property
    def folder(self) -> Path:
        return self.book.folder

    def __repr__(self) -> str:
        count = sum(cell.section.flow == self.name for cell in self.book.tasks)
        return f"<Flow {self.name!r}: {count} tasks>"
