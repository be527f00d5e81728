"""flownb's place in the execution of every cell.

`run_ast_nodes` is wrapped, rather than events registered, because only there can a cell be kept
from running when a task that it needs has failed.
"""

import ast
import re
import sys
from contextlib import suppress
from typing import Any

from flownb.cells import declarations
from flownb.cells.cell import Cell
from flownb.cells.source import Source
from flownb.engine.context import current, observer
from flownb.engine.errors import FlowError
from flownb.flow import interrupts
from flownb.ipython import front_end
from flownb.ipython.edits import task_magic
from flownb.ipython.every_cell import EveryCell
from flownb.ipython.magics import briefly
from flownb.ipython.session import Session
from flownb.lanes.job import cell_titles
from flownb.tracing import patches
from flownb.tracing.pyplot import pyplot_lock
from flownb.tracing.trace import Trace


class _VariableChecker:
    """Keeps IPython from taking `run(3)` for a magic while the notebook's `run` is yet to come."""

    enabled, priority = True, 650  # just ahead of IPython's check for a magic without its `%`

    def __init__(self, session: Session) -> None:
        self._session = session

    def check(self, line: Any) -> Any:
        is_variable = self._session.notebook.index.binders(line.ifun.partition(".")[0])
        return self._session.shell.prefilter_manager.handlers["normal"] if is_variable else None


class ShellHooks:
    def __init__(self, session: Session) -> None:
        self._session, self._shell = session, session.shell
        self._original = self._shell.run_ast_nodes
        self._every_cell = EveryCell(session)
        self._checker = _VariableChecker(session)
        self._inside = self._removed = False
        self._figure_flusher: Any = None

    def install(self) -> None:
        self._patches = patches.around_cells(self._shell, self._run_ast_nodes)
        self._shell.input_transformers_cleanup.append(_lift_task_line)
        self._shell.prefilter_manager.register_checker(self._checker)
        self._shell.events.register("post_run_cell", self._on_idle)

    def remove(self) -> None:
        self._patches.undo()
        self._every_cell.close()
        self._shell.input_transformers_cleanup.remove(_lift_task_line)
        self._shell.prefilter_manager.unregister_checker(self._checker)
        self._shell.events.unregister("post_run_cell", self._on_idle)
        self._removed = True
        self._guard_figures()

    def _on_idle(self, result: object) -> None:
        self._session.notebook.page.end()

    async def _run_ast_nodes(
        self, nodes: list[ast.stmt], name: str, *args: Any, **options: Any
    ) -> Any:
        result: Any = options.get("result")
        notebook = self._session.notebook
        info = getattr(result, "info", None)
        if self._inside and (task := task_magic(nodes)) and "--each" not in task[0]:
            # It is another notebook's, under `%run`, and so just a part of the cell that runs that.
            nodes = ast.parse(self._shell.transform_cell(task[1])).body
        if self._inside or self._removed or current.get() or info is None or info.silent:
            return await self._original(nodes, name, *args, **options)
        try:
            with interrupts.held():
                self._inside = True
                try:
                    return await self._execute(nodes, name, result, args, options)
                finally:
                    if self._session.cell and "%flow" not in info.raw_cell:
                        self._session.tell_of_parameters(self._session.cell)
                    self._inside, notebook.executing, self._session.cell = False, None, None
                    self._session.after_cell()
                    self._guard_figures()
        except (Exception, KeyboardInterrupt) as error:
            return self._refuse(error, result)

    async def _execute(
        self, nodes: list[ast.stmt], name: str, result: Any, args: Any, options: dict[str, Any]
    ) -> Any:
        """Execute a cell, and return whether it failed, as `run_ast_nodes` does."""
        session, notebook = self._session, self._session.notebook
        every_cell, text, number = self._every_cell, result.info.raw_cell, result.execution_count
        request = front_end.request(self._shell, getattr(result.info, "cell_id", None))
        cell = session.cell = every_cell.expected() or session.arrive(request, text)
        if nodes and (failed := every_cell.execute(cell, nodes, name, result)) is not None:
            return failed
        if task := task_magic(nodes):
            session.declare(*task)
            return False
        if not nodes:
            with notebook.lock:
                declarations.remove(notebook, cell)
            return False
        from flownb.cells.plain import PlainAttempt, exposed_part  # not needed by a replay

        self._declare_plain(cell, text, nodes, name, number)
        if exposed := exposed_part(cell):
            session.make_ready(exposed)
        with notebook.lock:
            attempt = PlainAttempt(cell, notebook, Trace())
        attempt.trace.watch()
        patches.TRACING.acquire()
        token, failed = observer.set(attempt.trace), True
        try:
            with interrupts.allowed():
                failed = await self._original(list(cell.source.body), name, *args, **options)
        finally:
            observer.reset(token)
            patches.TRACING.release()
            with notebook.lock:
                attempt.conclude(not failed, result.result)
        return failed

    def _declare_plain(
        self, cell: Cell, text: str, nodes: list[ast.stmt], name: str, number: int | None
    ) -> None:
        notebook = self._session.notebook
        source = Source(
            text, nodes, name, self._shell.compile.flags & ~ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        )
        title = cell_titles[name] = f"cell [{number or len(notebook.cells)}]"
        with notebook.lock:
            notebook.executing = declarations.declare_plain(notebook, cell, source, title)

    def _refuse(self, error: BaseException, result: Any) -> bool:
        result.error_before_exec = error
        if isinstance(error, SyntaxError):
            self._shell.showsyntaxerror()
        else:
            if isinstance(error, FlowError | KeyboardInterrupt):
                briefly(error)
            self._shell.showtraceback()
        return True

    def _guard_figures(self) -> None:
        """After every cell the inline backend takes all open figures, even a running task's."""
        events = self._shell.events
        backend = sys.modules.get("matplotlib_inline.backend_inline")
        cells = list(self._session.active.nodes.of) if self._session.active else []
        drawing = pyplot_lock.holder or any(c.prediction and c.prediction.plots for c in cells)
        if self._figure_flusher and not drawing:
            events.register("post_execute", self._figure_flusher)
            self._figure_flusher = None
        elif backend and drawing:
            with suppress(ValueError):
                events.unregister("post_execute", backend.flush_figures)
                self._figure_flusher = backend.flush_figures


def _lift_task_line(lines: list[str]) -> list[str]:
    """IPython wants a cell magic on the first line, but people put a comment above it."""
    for number, line in enumerate(lines):
        if re.match(r"%%task\b", line):
            return [line.rstrip("\r\n") + "\n", *lines[:number], *lines[number + 1 :]]
        if line.strip() and not line.lstrip().startswith("#"):
            break
    return lines
