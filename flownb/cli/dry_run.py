"""The kernel's side of `flownb why` and `graph`: no task runs, and nothing outside is touched.

Whether a task is up to date rests on values that plain cells make, so the harmless ones are
executed. Any other is left out, or cut off just before its first effect, and counts as unknown.
"""

import ast

from flownb.cells.cell import Cell, CellEvent
from flownb.cells.dependencies import Need, dependencies
from flownb.cells.notebook import Notebook
from flownb.cells.plain import PlainAttempt
from flownb.cells.prediction import predict
from flownb.cells.run_state import Goal
from flownb.cells.source import LAST, Source
from flownb.cells.work import CellWork
from flownb.cli.unattended import UnattendedSession
from flownb.engine import events as ev
from flownb.engine.context import run_guard
from flownb.engine.reasons import Code, Reason, code_of
from flownb.flow.options import RunOptions
from flownb.lanes.job import summary
from flownb.tracing.trace import EffectRefused, Trace
from flownb.tracing.tracer import traced

_HARMLESS_MAGICS = "flow load_ext reload_ext autoreload matplotlib config precision env cd".split()
_UNTRACED = {"threading", "concurrent", "multiprocessing", "atexit", "ctypes"}


class DryRun(UnattendedSession):
    def open_run(self, until: Source | None) -> None:
        magics = self.shell.magics_manager.magics["line"]
        flow = magics["flow"]
        magics["flow"] = lambda line: flow(line) if line.split()[:1] == ["use"] else None

    def make_work(self, notebook: Notebook, flow: str, options: RunOptions, goal: Goal) -> CellWork:
        return CellWork(notebook, flow, options, goal)

    def holds_back(self) -> bool:
        return True

    def consider(self, cell: Cell) -> bool:
        cause = self._unstoppable(cell)
        if cause is None and self._has_inputs(cell):
            cause = self._execute(cell)
        if cause:
            self.notebook.set_result(cell, None)
            self.notebook.apply(cell, CellEvent.INVALIDATED, Code.LEFT_OUT(cause))
        return False

    def _unstoppable(self, cell: Cell) -> Reason | None:
        """Return what a cell may do that no trace could stop in time."""
        prediction = predict(cell, self.notebook)
        for node in ast.walk(ast.Module(cell.source.body, [])):
            match node:
                case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), how), arguments):
                    magic = getattr(arguments[0], "value", "") if arguments else ""
                    if how != "run_line_magic" or magic not in _HARMLESS_MAGICS:
                        return Code.HAS_MAGIC()
        if prediction.services and not self._may_connect(cell):
            return Code.USES(prediction.services[0].name)
        if prediction.native.writes:
            return Code.WRITES_FILE("a file")
        if cell.source.awaits or (
            prediction.libraries & _UNTRACED and _does_more_than_import(cell)
        ):
            return Code.STARTS_BACKGROUND_WORK()
        return None

    def _may_connect(self, cell: Cell) -> bool:
        """A cell that could give no task a value, such as one that only sends a report, may not."""
        below = self.cells[self.shell.execution_count :]
        tasks_follow = any(each.task is not None or ".task" in each.text for each in below)
        return self.request.connect and tasks_follow and bool(cell.source.names.binds)

    def _has_inputs(self, cell: Cell) -> bool:
        """Take up the stored results that a cell needs. Returns whether all are there."""
        edges = dependencies(cell, self.notebook, lambda other: not other.is_fresh)
        ahead = [edge.cell for edge in edges if edge.need is not Need.ORDER]
        if ahead:
            self.work_for(Goal(ahead)).preview()
        return all(other.is_fresh for other in ahead)

    def _execute(self, cell: Cell) -> Reason | None:
        """Execute a plain cell. Returns why it was cut off, if it was."""
        notebook, trace, cause = self.notebook, Trace(refuses_writes=True), None
        trace.refuses_outside, notebook.executing = not self._may_connect(cell), cell
        guard = run_guard.set(lambda: trace.refuse(Code.RUNS_FLOW()))
        attempt = None
        try:
            attempt = PlainAttempt(cell, notebook, trace)
            traced(trace, exec, cell.source.compile(()), notebook.namespace.values)
        except (EffectRefused, Exception, SystemExit) as error:
            cause = Code.RAISES(summary(error))
        run_guard.reset(guard)
        cause, notebook.executing = trace.refusal or cause, None
        if attempt:
            attempt.conclude(not cause, notebook.namespace.values.pop(LAST, None))
        return cause

    def finish(self) -> list[ev.Event]:
        events = self.work_for(Goal(self.roots())).preview()
        notes = (event.text for event in events if isinstance(event, ev.Noted))
        if Code.NOT_KNOWN in map(code_of, notes) and not self.request.connect:
            hint = "--connect lets plain cells reach databases and servers."
            events.append(ev.Noted(0.0, "", hint))
        return events


def _does_more_than_import(cell: Cell) -> bool:
    return bool(cell.source.summary.calls) and not all(
        isinstance(statement, ast.Import | ast.ImportFrom) or "get_ipython" in ast.dump(statement)
        for statement in cell.source.body
    )
