"""The kernel's side of `flownb why` and `graph`: no task runs, and nothing outside is touched.

Whether a task is up to date rests on values that plain cells make, so the harmless ones are
executed. Any other is left out, or cut off just before its first effect, and counts as unknown.
"""

import ast
import errno
import os
from typing import Any, NoReturn

from flownb.cells.cell import Cell
from flownb.cells.order import COURTESY, waits
from flownb.cells.plain import PlainTurn
from flownb.cells.reach import is_unsettled, reach_of
from flownb.cells.source import LAST
from flownb.cells.work import CellWork
from flownb.engine import events as ev
from flownb.flow.driver import Driver
from flownb.flow.options import RunOptions
from flownb.flow.progress import Progress
from flownb.ipython.unattended import TASK_LINE, Unattended
from flownb.lanes.job import summary
from flownb.tracing import files
from flownb.tracing.audit import observed
from flownb.tracing.trace import Effects

_HARMLESS_MAGICS = "flow load_ext reload_ext autoreload matplotlib config precision env cd".split()
_LEFT_OUT = "not executed for this answer"
_UNWATCHED = {"threading", "concurrent", "multiprocessing", "atexit", "ctypes"}


class Refused(BaseException):
    """Not an `Exception`, so that the cell's own handlers let it through."""


class Harmless(Effects):
    """The observer hears of an effect before it happens, so raising here prevents it."""

    refusal = ""
    may_connect = False

    def refuse(self, cause: str) -> NoReturn:
        self.refusal = self.refusal or cause
        raise Refused(cause)

    def outside(self, cause: str, *, external: bool = True) -> None:
        if external and not self.may_connect:
            self.refuse(cause)
        super().outside(cause, external=external)

    def wrote(self, path: str, *, keeps_content: bool = False) -> None:
        self.refuse(f"writes {files.shown(path)}")


class Looking(Unattended):
    def begin(self, orders: dict[str, Any]) -> None:
        super().begin(orders)
        magics = self.shell.magics_manager.magics["line"]
        flow, mkdir = magics["flow"], os.mkdir

        def refuse_run(driver: Driver) -> None:
            raise Refused("runs a flow")

        def make_new_folder(path: Any, *args: Any, **options: Any) -> None:
            if os.path.isdir(path):  # no effect, and the first cell of many a notebook
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
            mkdir(path, *args, **options)

        # This kernel is ours alone, and ends with the command.
        magics["flow"] = lambda line: flow(line) if line.split()[:1] == ["use"] else None
        Driver.open, os.mkdir = refuse_run, make_new_folder  # type: ignore[method-assign,assignment]

    def holds_back(self) -> bool:
        return True

    def consider(self, cell: Cell) -> bool:
        if cause := self._suspicion(cell):
            cell.must_run = f"{_LEFT_OUT}, as it {cause}"
        elif self._has_inputs(cell):
            self._execute(cell)
        return False

    def _suspicion(self, cell: Cell) -> str:
        """What it may do that no observer could stop in time."""
        conduct = reach_of(cell, self.book).conduct
        for node in ast.walk(ast.Module(cell.source.body, [])):
            match node:
                case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), how), arguments):
                    magic = getattr(arguments[0], "value", "") if arguments else ""
                    if how != "run_line_magic" or magic not in _HARMLESS_MAGICS:
                        return "has a magic or a shell command"
        if conduct.uses and not self._may_connect(cell):
            return f"uses {next(iter(conduct.uses))}"
        if any(how == "write" for how, _ in conduct.files_in_c):
            return "writes a file"
        if cell.source.awaits or (conduct.libraries & _UNWATCHED and self._calls_unwatched(cell)):
            return "may start something that runs in the background"
        return ""

    def _may_connect(self, cell: Cell) -> bool:
        """Not a cell that could give no task a value, such as one that only sends a report."""
        below = self.orders.cells[self.shell.execution_count :]
        tasks_follow = any(TASK_LINE.search(each.text) or ".task" in each.text for each in below)
        return self.orders.connect and tasks_follow and bool(cell.source.names.binds)

    @staticmethod
    def _calls_unwatched(cell: Cell) -> bool:
        return bool(cell.source.actions.calls) and not all(
            isinstance(statement, ast.Import | ast.ImportFrom)
            or "get_ipython" in ast.dump(statement)
            for statement in cell.source.body
        )

    def _has_inputs(self, cell: Cell) -> bool:
        """Take up the stored results that it needs, if they are all there."""
        ahead = [w.cell for w in waits(cell, self.book, is_unsettled) if w.kind != COURTESY]
        if ahead:
            self._preview(ahead)
        return not any(map(is_unsettled, ahead))

    def _execute(self, cell: Cell) -> None:
        book, effects, cause = self.book, Harmless(), ""
        turn, effects.may_connect = PlainTurn(cell, book), self._may_connect(cell)
        turn.effects, book.executing = effects, cell
        try:
            observed(effects, exec, cell.source.compile(()), book.namespace)
        except Refused as refusal:
            cause = str(refusal)
        except (Exception, SystemExit) as error:
            cause = f"raises {summary(error)}"
        cause, book.executing = effects.refusal or cause, None
        turn.conclude(not cause, book.namespace.pop(LAST, None))
        if cause:
            book.set_record(cell, None)
            cell.must_run = f"{_LEFT_OUT}, as it {cause}"

    def _preview(self, cells: list[Cell]) -> list[ev.Event]:
        section = cells[-1].section if cells else self.book.section
        options = RunOptions(self.book.params, resume=section.resume)
        return self.adopt(CellWork(self.book, section.flow, options, cells), ()).preview()

    def finish(self) -> Any:
        events = self._preview(self.roots())
        if _admit_doubt(events) and not self.orders.connect:
            events.append(
                ev.Noted(0.0, "", "--connect lets plain cells reach databases and servers.")
            )
        return events


def _admit_doubt(preview: list[ev.Event]) -> bool:
    """A task that merely follows a cell that was left out is not out of date. Was there one?"""
    rows = Progress(preview).rows
    doubts: dict[str, str] = {}  # for each such task or cell, the cell that was left out
    for note in (event for event in preview if isinstance(event, ev.Noted) and event.task):
        due = [name for name in rows[note.task].node.needs if rows[name].state == "pending"]
        if not all(name in doubts for name in due):
            continue
        if note.text.startswith(_LEFT_OUT):
            doubts[note.task] = note.task
        elif (cause := note.text.partition(" ← ")[0]) in doubts:
            doubts[note.task] = doubts[cause]
            note.text = f"not known, as it rests on {doubts[cause]}"
    return any(name != cell for name, cell in doubts.items())
