"""The part of `flownb run` that lives in the kernel.

The command offers the cells before it executes them, and asks at the end for whatever is still to
do. All tasks belong to one run, whose events go to the command.
"""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from flownb.analysis.scopes import names_of
from flownb.cells import declarations, every_cell, parameters
from flownb.cells.cell import Cell
from flownb.cells.dependencies import dependencies
from flownb.cells.notebook import Notebook
from flownb.cells.outline import TASK_LINE, Entry, Outline
from flownb.cells.replays import Replays
from flownb.cells.run_state import Goal
from flownb.cells.source import Source
from flownb.cells.work import CellWork
from flownb.cli.command_work import CommandWork
from flownb.cli.link import CommandLink
from flownb.cli.request import Request, UsageError, as_usage_errors
from flownb.engine.errors import FlowError, suggest
from flownb.engine.reasons import Code
from flownb.flow.options import RunOptions
from flownb.flow.run import Run, RunFailed, RunRecord, RunStopped
from flownb.flow.sweep import Sweep
from flownb.ipython import extension, front_end
from flownb.ipython.session import Session
from flownb.lanes.job import user_traceback
from flownb.queue.listeners import listen
from flownb.tracing import patches
from flownb.tracing.output import shell
from flownb.values import secrets
from flownb.values.info import is_fixed
from flownb.values.secrets import mask

_STARTS_A_RUN = re.compile(r"%flow\s+(run|compare|debug|sweep)\b")


def _show_users_lines(shell: Any, kind: type, error: FlowError, *_: Any, **options: Any) -> None:
    user_traceback(error)  # which takes our frames out of it
    shell.showtraceback((kind, error, error.__traceback__), **options)


class UnattendedSession(Session):
    link: CommandLink
    request: Request
    cells: list[Entry]
    _outline = Outline()
    _trouble = ""  # "task" once one has failed, "cell" once a plain cell has

    @classmethod
    def connect(cls, address: str, key: bytes) -> None:
        extension.load_ipython_extension(shell(), cls)
        session = extension.current_session()
        assert isinstance(session, cls)
        session.link = CommandLink(address, key)
        listen(partial(session.link.send, "warning"), partial(session.link.send, "worked"))
        session.shell.set_custom_exc((FlowError,), _show_users_lines)
        patches.for_unattended_kernel(session.shell)

    def answer(self, method: str, *arguments: Any) -> None:
        """Call a method for the command, which hears of its events before its result."""
        try:
            reply = getattr(self, method)(*arguments)
        except FlowError as error:  # as a class that the command can be sure to unpickle
            reply = (UsageError if isinstance(error, UsageError) else FlowError)(str(error))
        self.link.flush()
        self.link.send("reply", reply)

    def begin(self, cells: list[tuple[str, str, list[str]]], request: dict[str, Any]) -> None:
        """Refuse unknown names now, before any cell has had an effect."""
        self.cells, self.request = [Entry(*cell) for cell in cells], Request(**request)
        # The cells are executed once, with the first value of each parameter that is swept.
        self._swept = {
            n: parameters.listed(parameters.Text(t)) for n, t in self.request.params.items()
        }
        if self.request.sweep:
            self.request.params = {name: values[0] for name, values in self._swept.items()}
        self._every, is_on = set[str](), self.request.every_cell  # the cells under every-cell
        for cell in self.cells:
            self._every.update([cell.id] * is_on)
            is_on = next((w == "on" for w in every_cell.SWITCH.findall(cell.text)[::-1]), is_on)
        # The file may have no ids, and may be edited while we run.
        self.notebook.page.live = self._outline = Outline(self.cells)
        self.notebook.page.follow()
        self._follower.use_session_name(None)
        secrets.note_parameters(self.request.params)
        with as_usage_errors():
            until = declarations.parse_condition(self.request.until) if self.request.until else None
            self._owners = {name: self._owner(name) for name in self.request.params}
            self._give_parameters(None)
            self._check_task_names()
        self.open_run(until)

    def _check_task_names(self) -> None:
        self._named = {cell.task for cell in self.cells if cell.task}
        # A task without a name takes that of a variable, which shows only when it is declared.
        unnamed = (
            cell.text
            for cell in self.cells
            if self.request.sweep  # which takes any variable
            or (
                not cell.task
                and (cell.task == "" or cell.id in self._every or ".task" in cell.text)
            )
        )
        known = {*self._named, *re.findall(r"\w+", " ".join(["cell", *unnamed]))}
        for name in self.request.tasks:
            if name not in known and re.sub(r"_\d+$", "", name) not in known:
                raise FlowError(f'there is no task "{name}".{suggest(name, known)}')

    def _python(self, text: str) -> str:
        python: str = self.shell.input_transformer_manager.transform_cell(text)
        return "\n" * text[: len(text) - len(text.lstrip())].count("\n") + python.lstrip("\n")

    def _statements(self) -> Iterator[tuple[Entry, list[ast.stmt]]]:
        for cell in sorted(self.cells, key=lambda cell: "parameters" not in cell.tags):
            with suppress(SyntaxError):  # the kernel will say so when the cell's turn comes
                yield cell, ast.parse(self._python(TASK_LINE.sub("", cell.text))).body

    def _owner(self, name: str) -> str | None:
        """Return the cell whose assignment a parameter replaces, or None if tasks only read it."""
        known, bound, read = set[str](), set[str](), set[str]()
        for cell, body in self._statements():
            assigned, names = parameters.assigned(body), names_of(body)
            if name in assigned:
                with suppress(ValueError, TypeError):  # the default is not a literal
                    default = ast.literal_eval(assigned[name].value)  # type: ignore[arg-type]
                    given = [self.request.params[name]]
                    for text in self._swept[name] if self.request.sweep else given:
                        parameters.convert(name, parameters.Text(text), default)
                return cell.id
            known |= assigned.keys()
            bound |= names.binds.keys()
            read |= names.reads.keys() if cell.task is not None else set()
            tasks = (s for s in body if getattr(s, "decorator_list", ()) and ".task" in cell.text)
            read |= {n.arg for task in tasks for n in ast.walk(task) if isinstance(n, ast.arg)}
        if name in bound or name not in read:
            raise FlowError(f"no cell assigns a parameter `{name}`.{suggest(name, known)}")
        return None

    def _give_parameters(self, cell_id: str | None) -> None:
        """Set a cell's parameters at its turn, so that no cell above gets them."""
        notebook = self.notebook
        for name in (name for name, owner in self._owners.items() if owner == cell_id):
            value = notebook.params[name] = parameters.Text(self.request.params[name])
            if cell_id is None:
                notebook.namespace.values[name] = parameters.convert(name, value, None)
            notebook.fixed_params[name] = value

    # The run.

    def open_run(self, until: Source | None) -> None:
        self._work = CommandWork(self.notebook, self.request, until)
        self._work.open(self.link.stop)
        self._replays = Replays(self.notebook)
        self.link.follow(self._work)

    def make_work(self, notebook: Notebook, flow: str, options: RunOptions, goal: Goal) -> CellWork:
        if self.active or not options.reuse:  # `%flow compare` has runs of its own
            return super().make_work(notebook, flow, options, goal)
        self._work.aim(flow, options, goal)
        return self._work

    def run(self, work: CellWork, **how: bool) -> Run:
        run = super().run(work, **how)
        self.link.flush()  # ahead of what the waiting cell prints
        return run

    def make_ready(self, cell: Cell) -> None:
        """A person may want `!ls` after a failure, but a job must not go on to its `!rsync`."""
        before = self._work.failures
        super().make_ready(cell)
        if self._work.failures > before:
            raise FlowError("this cell was not executed, as a task above it failed.")

    def announce(self, cell: Cell) -> None:
        """Show no status line: the command puts the task's own output there."""
        if self._trouble == "cell":
            self._work.bar(cell, "blocked", Code.CELL_ABOVE_FAILED())

    def show(self, work: CellWork, run: RunRecord) -> None:
        """Show nothing, as the command has the events."""

    def report(self, run: Run) -> None:
        """Say nothing, as the command has the events."""

    def say(self, text: str) -> None:
        """Say nothing, as the command has the events."""

    def live_page(self, request: front_end.Request) -> Outline:
        return self._outline

    def switch_every_cell(self, *, on: bool) -> None:
        """Do nothing, as `begin` has found the line."""

    def take_edits(self) -> None:
        """Take none, as nobody types."""

    def stop_file(self) -> None:
        """Return none, as the command has one."""

    # The cells.

    def offer(self, first: int, stopping: bool = False) -> range:
        """Take in the cells from this one on, counted from 1, until the command must execute some.

        Returns those. They come several at once, since asking costs as much as executing a cell.
        """
        if stopping:  # the word may still be on its way
            self.link.stop.cancel(now=False)
        for number in range(first, len(self.cells) + 1):
            if self._take_in(number):
                usual = takewhile(self._is_usual, self.cells[number:])
                return range(number, number + 1 + len(list(usual)))
        return range(0)

    def _is_usual(self, offered: Entry) -> bool:
        """Whether a cell is plain and is simply to be executed, if all goes well until then."""
        if self._is_halted() or offered.id in self._every or self.holds_back():
            return False
        return offered.task is None and offered.id not in self._owners.values()

    def _is_halted(self) -> bool:
        return bool(self._trouble) or self.link.stop.requested

    def _take_in(self, number: int) -> bool:
        """Return whether the command is to execute the cell."""
        offered, notebook, wanted = self.cells[number - 1], self.notebook, self.request.tasks
        if wanted and {*wanted} <= {cell.name for cell in notebook.tasks}:
            return False
        self.shell.execution_count = number
        self._give_parameters(offered.id)
        if offered.task is not None:
            return not self._declare(offered)
        halted = self._is_halted()
        if not (halted or offered.id in self._every or self.holds_back()):
            return True
        python = self._python(offered.text)
        try:
            source = Source.parse(offered.text, python, f"[{number}]", self.shell.compile.flags)
        except SyntaxError:
            return not halted
        if not source.body:
            return not halted
        with notebook.lock:
            special = every_cell.stays_plain(source) or "raises-exception" in offered.tags
            if offered.id in self._every and not special:
                cell = declarations.cell_for(notebook, offered.id)
                every_cell.declare(notebook, cell, source, self._named)
                self.announce(cell)
                return False
            cell = self._declare_plain(number, source)
            notebook.executing = None
        if self._trouble:
            self._work.bar(cell, "blocked", Code.CELL_ABOVE_FAILED())
        return not halted and (not self.holds_back() or self.consider(cell))

    def _declare_plain(self, number: int, source: Source) -> Cell:
        cell = declarations.cell_for(self.notebook, self.cells[number - 1].id)
        return declarations.declare_plain(self.notebook, cell, source, f"cell [{number}]")

    def _declare(self, offered: Entry) -> bool:
        self.cell = declarations.cell_for(self.notebook, offered.id)
        try:
            exec(self._python(offered.text), {"get_ipython": shell})
            self.cell.every_cell = offered.id in self._every
        except Exception:  # the kernel will show it in its place, when it meets it again
            return False
        finally:
            self.cell = self.notebook.executing = None
        return True

    def holds_back(self) -> bool:
        return bool(self.request.tasks or self.request.sweep)

    def consider(self, cell: Cell) -> bool:
        """A plain cell that needs a task is left to the run, which has it only if it is needed."""
        needs_task = dependencies(cell, self.notebook, lambda other: not other.is_fresh)
        return not (needs_task or _STARTS_A_RUN.search(cell.source.text))

    def fail_cell(self, number: int, error: str, reason: str, traceback: str) -> None:
        """Hear that a cell has raised an exception of the class `error`."""
        notebook, work, offered = self.notebook, self._work, self.cells[number - 1]
        self.wait_for_background()
        by_task = error in (RunFailed.__name__, FlowError.__name__) and work.failures
        self._trouble = "task" if by_task and self._trouble != "cell" else "cell"
        with notebook.lock:
            cell = notebook.by_id.get(offered.id)  # there is none if it could not be parsed
            cell = cell or self._declare_plain(number, Source(offered.text, []))
            if cell.result and work.run.store:
                work.run.store.note_failure(work.nodes.name(cell), cell.result.trace)
            notebook.set_result(cell, None)
        if by_task:
            work.bar(cell, "blocked", Code.CELL_ABOVE_FAILED())
        else:
            work.bar(cell, "failed", reason, traceback)
            self.run(self.work_for(Goal([cell], pull_for=cell, partial=True)), dashboard=False)

    @as_usage_errors()
    def roots(self) -> list[Cell]:
        notebook = self.notebook
        named = [notebook.task(name, notebook.section.flow) for name in self.request.tasks]
        return named or notebook.tasks

    def finish(self) -> Any:
        """Give every task that is wanted its turn."""
        self.wait_for_background()
        self.notebook.executing, work = None, self._work
        if self.request.sweep:
            return self._sweep()
        self._replay()
        for section in dict.fromkeys(cell.section for cell in self.roots()):
            due = [c for c in self.roots() if c.section == section and not work.is_over(c)]
            if work.failures and "fail_fast" in self.request.options:
                for cell in self.notebook.cells:
                    work.bar(cell, "cancelled", Code.OTHER_TASK_FAILED())
            if due:
                self.run(self.work_for(Goal(due)), dashboard=False)
        return None

    def _sweep(self) -> Any:
        """Return the table, with whatever is not plain data as text."""
        flow, request = self.flow(), self.request
        if self._trouble == "cell" or self.link.stop.requested:
            return None
        self._work.driver.close("done")  # the first combination needs its lock
        self.notebook.params, sweep = {}, Sweep(flow.name, self._swept)
        self.link.stop.subscribe(lambda now: sweep.stop.cancel(now=now))
        try:
            flow.run_sweep(sweep, request.tasks, RunOptions.parse(request.options), restore=False)
        except RunStopped:
            return None
        return sweep.table().map(lambda value: value if is_fixed(value) else mask(repr(value)))

    def _replay(self) -> None:
        """If nothing at all has changed, end the tasks without importing what they import."""
        work, tasks, options = self._work, self.notebook.tasks, self.request.options
        if self._is_halted() or self.request.until or "force" in options or "resume" in options:
            return
        if tasks and all(map(self._replays.defer, tasks)):
            for cell, entry in self._replays.deferred.items():
                work.replay(cell, entry)

    def close_run(self, state: str) -> None:
        if self.active:
            self.link.stop.cancel(now=True)
            self.wait_for_background()
        if self._work.driver.kept_open_by:
            self._work.driver.close(state)
        self._replays.record()
