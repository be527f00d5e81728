"""The part of `flownb run` that lives in the kernel.

The command offers the cells before it executes them, and asks at the end for whatever is still to
do. Every run that the kernel makes meanwhile follows the command line, and is reported to it.
"""

import ast
import atexit
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from ipykernel.iostream import OutStream

from flownb.analysis.scopes import names_of
from flownb.cells import currency, declaring, parameters
from flownb.cells.book import Book
from flownb.cells.cell import Cell, Section
from flownb.cells.flow import CellFlow
from flownb.cells.order import COURTESY, waits
from flownb.cells.planning import Nodes, needed
from flownb.cells.reach import is_unsettled
from flownb.cells.reusing import Reusing
from flownb.cells.source import Source
from flownb.cells.work import CellWork
from flownb.engine import events as ev
from flownb.engine.errors import FlowError, suggest
from flownb.flow.functions import NO_OPTIONS
from flownb.flow.options import RunOptions
from flownb.ipython import extension
from flownb.ipython.link import Link
from flownb.ipython.session import Session
from flownb.lanes.job import user_traceback
from flownb.queue.errors import on_warning
from flownb.tracing.output import shell

TASK_LINE = re.compile(r"\A(?:[ \t]*(?:#.*)?\n)*[ \t]*%%task\b[ \t]*([^\s#-]\S*)?.*")
_STARTS_A_RUN = re.compile(r"%flow\s+(run|compare|debug)\b")
# Output that a task's log cannot hold, and what only the kernel's own execution provides.
_STAYS_PLAIN = re.compile(
    r"get_ipython|__future__|\bflownb\b|\bsignal\.(signal|alarm|setitimer)\b"
    r"|ipywidgets|\bwidgets\.[A-Z]|tqdm\.(auto|notebook)"
    r"|os\.system|subprocess\.(?!check_output)(?!.*(capture_output|PIPE))"
)


class Offered(NamedTuple):
    id: str
    text: str
    tags: Sequence[str]


class Orders(NamedTuple):
    """What the command line says."""

    cells: Sequence[Offered]
    tasks: Sequence[str]
    params: dict[str, str]
    every_cell: bool
    options: dict[str, Any]  # the keywords of `RunOptions` that were given
    until: str | None
    since: float | None  # of the unfinished command that this one resumes
    connect: bool


class _Flow(CellFlow):
    def __init__(self, session: "Unattended", book: Book, section: Section) -> None:
        super().__init__(book, section)
        self._session = session

    def work(self, wanted: Sequence[str], options: RunOptions) -> CellWork:
        return self._session.adopt(super().work(wanted, options), wanted)


def _show_users_lines(shell: Any, kind: type, error: FlowError, *_: Any, **options: Any) -> None:
    user_traceback(error)  # which takes our frames out of it
    shell.showtraceback((kind, error, error.__traceback__), **options)


class Unattended(Session):
    link: Link
    orders: Orders

    @classmethod
    def connect(cls, address: str, key: bytes) -> None:
        extension.load_ipython_extension(shell(), cls)
        session = extension.current_session()
        assert isinstance(session, cls)
        session.link = Link(address, key)
        on_warning(partial(session.link.send, "warning"))
        session.shell.set_custom_exc((FlowError,), _show_users_lines)
        # As it exits, ipykernel may wait 10 s for a flush by a thread that it has just stopped.
        atexit.register(setattr, OutStream, "flush_timeout", 0.1)
        manager = session.shell.extension_manager
        reload = manager.reload_extension  # which would put an ordinary session in our place
        manager.reload_extension = lambda name: None if name == "flownb" else reload(name)

    def answer(self, request: str, *arguments: Any) -> None:
        """Call a method for the command, which hears of its events before its result."""
        reply: tuple[str, object]
        try:
            reply = "reply", getattr(self, request)(*arguments)
        except FlowError as error:
            reply = "refusal", str(error)
        self.link.flush()
        self.link.send(*reply)

    def begin(self, orders: dict[str, Any]) -> None:
        """Refuse unknown names now, before any cell has had an effect."""
        cells = [Offered(*cell) for cell in orders.pop("cells")]
        self.orders = Orders(cells, **orders)
        self._works: list[CellWork] = []
        self._barred: set[Cell] = set()  # not to be run, as something above them has failed
        self._trouble = ""  # "task" once one has failed, "cell" once a plain cell has
        self._until = self.orders.until and declaring.parse_condition(self.orders.until)
        # The file may have no ids, and may be edited while we run.
        saved = self.book.saved
        saved.path, saved.places = None, {cell.id: n for n, cell in enumerate(cells)}
        saved.tagged = {cell.id for cell in cells if "parameters" in cell.tags}
        self._owners = {name: self._owner(name) for name in self.orders.params}
        self._give_parameters(None)
        found = [(TASK_LINE.search(cell.text), cell.text) for cell in cells]
        self._named = {line[1] for line, _ in found if line and line[1]}
        # A task without a name takes that of a variable, which shows only when it is declared.
        unnamed = (
            text
            for line, text in found
            if (not line[1] if line else self.orders.every_cell or ".task" in text)
        )
        known = {*self._named, *re.findall(r"\w+", " ".join(["cell", *unnamed]))}
        for name in self.orders.tasks:
            if name not in known and re.sub(r"_\d+$", "", name) not in known:
                raise FlowError(f'there is no task "{name}".{suggest(name, known)}')

    def _python(self, text: str) -> str:
        python: str = self.shell.input_transformer_manager.transform_cell(text)
        return "\n" * text[: len(text) - len(text.lstrip())].count("\n") + python.lstrip("\n")

    def _statements(self) -> Iterator[tuple[Offered, list[ast.stmt]]]:
        for cell in sorted(self.orders.cells, key=lambda cell: "parameters" not in cell.tags):
            with suppress(SyntaxError):  # the kernel will say so when the cell's turn comes
                yield cell, ast.parse(self._python(TASK_LINE.sub("", cell.text))).body

    def _owner(self, name: str) -> str | None:
        """The cell whose assignment a parameter replaces. None if tasks only read the name."""
        known, bound, read = set[str](), set[str](), set[str]()
        for cell, body in self._statements():
            assigned, names = parameters.assigned(body), names_of(body)
            if name in assigned:
                with suppress(ValueError, TypeError):  # the default is not a literal
                    default = ast.literal_eval(assigned[name].value)  # type: ignore[arg-type]
                    parameters.convert(name, parameters.Text(self.orders.params[name]), default)
                return cell.id
            known |= assigned.keys()
            bound |= names.binds.keys()
            read |= names.reads.keys() if TASK_LINE.search(cell.text) else set()
            tasks = (s for s in body if getattr(s, "decorator_list", ()) and ".task" in cell.text)
            read |= {n.arg for task in tasks for n in ast.walk(task) if isinstance(n, ast.arg)}
        if name in bound or name not in read:
            raise FlowError(f"no cell assigns a parameter `{name}`.{suggest(name, known)}")
        return None

    def _give_parameters(self, cell_id: str | None) -> None:
        """Not before their cell's turn, or a cell above that assigns the name would take them."""
        book = self.book
        for name in (name for name, owner in self._owners.items() if owner == cell_id):
            value = book.params[name] = parameters.Text(self.orders.params[name])
            if cell_id is None:
                book.namespace[name] = parameters.convert(name, value, None)
            book.fixed_params[name] = value

    def announce(self, cell: Cell) -> None:
        """No status line: the command puts the task's own output there."""
        if self._trouble == "cell":
            self._barred.add(cell)

    def say(self, text: str) -> None:
        """The command shows the same from the events."""

    def mailbox(self) -> None:
        """The command has one."""

    def flow(self, cell: Cell | None = None) -> CellFlow:
        return _Flow(self, self.book, super().flow(cell)._section)

    def work_for(self, cells: Sequence[Cell], pull_for: Cell | None) -> CellWork:
        return self.adopt(super().work_for(cells, pull_for), ())

    def adopt(self, work: CellWork, named: Sequence[str]) -> CellWork:
        """Make a run follow the command line, whoever asked for it."""
        given, options = dict(self.orders.options), work.options
        if options.reuse:
            if given.pop("force", False) and (due := self._still_to_force()):
                options.force, named = True, due
            for name, value in given.items():
                setattr(options, name, value)
            work.nodes = Nodes(self.book, work.flow, options.on)
            work.reusing = Reusing(work, named)
            journal, since = work.reusing.keeper.journal, self.orders.since  # type: ignore[union-attr]
            if since and options.resume is not False:
                journal.since = min(since, journal.since or since)
            if not work.partial:
                self._spare_what_has_run()
            self._works.append(work)
        self.link.follow(work)
        return work

    def run(self, work: CellWork, **how: bool) -> Any:
        if self._until and not work.partial:
            work.until = self._until
        run = super().run(work, **how)
        self.link.flush()  # ahead of what the waiting cell prints
        return run

    def make_ready(self, cell: Cell) -> None:
        """A person may want `!ls` after a failure, but a job must not go on to its `!rsync`."""
        before = len(self._works)
        super().make_ready(cell)
        if any(work.driver.state == "failed" for work in self._works[before:]):
            raise FlowError("this cell was not executed, as a task above it failed.")

    def _states(self) -> dict[Cell, str]:
        """How each cell last ended in this command."""
        works = (work for work in self._works if hasattr(work, "driver"))
        return {cell: state for w in works for cell in w.nodes.of if (state := w.state(cell))}

    def _still_to_force(self) -> list[str]:
        met, named = self._states(), self.orders.tasks
        return [
            cell.name
            for cell in self.book.tasks
            if cell not in met
            and (
                cell.name in named
                if named
                else (cell.options.keep or cell.section.keep) != "forever"
            )
        ]

    def _spare_what_has_run(self) -> None:
        if self.book.executing is None:  # a `%flow run` of the notebook's own means what it says
            for cell in self.book.tasks:
                if cell.record:
                    cell.record.pulled = True

    def offer(self, first: int, stopping: bool = False) -> range:
        """Take in the cells from this one on, counted from 1, until the command must execute some.

        Returns those. They come several at once, since asking costs as much as executing a cell.
        """
        if stopping and self.link.stop is None:  # the word may still be on its way
            self.link.stop = False
        cells = self.orders.cells
        for number in range(first, len(cells) + 1):
            if self._take_in(number):
                usual = takewhile(self._is_usual, cells[number:])
                return range(number, number + 1 + len(list(usual)))
        return range(0)

    def _is_usual(self, offered: Offered) -> bool:
        """A plain cell that is to be executed with no more ado, if all goes well until then."""
        if self._halted() or self.orders.every_cell or self.holds_back():
            return False
        return not (TASK_LINE.search(offered.text) or offered.id in self._owners.values())

    def _halted(self) -> bool:
        return bool(self._trouble) or self.link.stop is not None

    def _take_in(self, number: int) -> bool:
        """Returns whether the command is to execute the cell."""
        offered, book, wanted = self.orders.cells[number - 1], self.book, self.orders.tasks
        if wanted and {*wanted} <= {cell.name for cell in book.tasks}:
            return False
        self.shell.execution_count = number
        self._give_parameters(offered.id)
        if TASK_LINE.search(offered.text):
            return not self._declared(offered)
        halted = self._halted()
        if not (halted or self.orders.every_cell or self.holds_back()):
            return True
        python, title = self._python(offered.text), f"cell [{number}]"
        try:
            source = Source.parse(offered.text, python, f"[{number}]", self.shell.compile.flags)
        except SyntaxError:
            return not halted
        if not source.body:
            return not halted
        with book.lock:
            special = _STAYS_PLAIN.search(python) or "raises-exception" in offered.tags
            if self.orders.every_cell and not special:
                self._make_task(offered.id, source)
                return False
            cell = declaring.declare_plain(book, offered.id, source, title)
            book.executing = None
            if halted:
                self._barred |= {cell} if self._trouble else set()
                return False
        return not self.holds_back() or self.consider(cell)

    def _declared(self, offered: Offered) -> bool:
        self.cell_id = offered.id
        try:
            exec(self._python(offered.text), {"get_ipython": shell})
        except Exception:  # the kernel will show it in its place, when it meets it again
            return False
        finally:
            self.cell_id = self.book.executing = None
        return True

    def _make_task(self, cell_id: str, source: Source) -> None:
        """A cell that assigns nothing is named by its first line, which survives its moving."""
        book = self.book
        cell = declaring.declare_task(book, cell_id, None, source, NO_OPTIONS)
        name = cell.name if source.names.binds else cell.summary
        while name in self._named or any(name == c.name for c in book.tasks if c is not cell):
            name += "'"
        if name != cell.name:
            declaring.declare_task(book, cell_id, name, source, NO_OPTIONS)
        self.announce(cell)

    def holds_back(self) -> bool:
        return bool(self.orders.tasks)

    def consider(self, cell: Cell) -> bool:
        """A plain cell that needs a task is left to the run, which has it only if it is needed."""
        return not (waits(cell, self.book, is_unsettled) or _STARTS_A_RUN.search(cell.source.text))

    def blame(self, error: str) -> bool:
        """A cell has raised an error of this name. Returns whether that was a task's doing."""
        by_task = error in ("RunFailed", "FlowError") and "failed" in self._states().values()
        self._trouble = "task" if by_task and self._trouble != "cell" else "cell"
        if by_task:
            last = max(self.book.cells, key=lambda cell: cell.executed_at)
            self.book.set_record(last, None)
            self._barred.add(last)
        return by_task

    def roots(self) -> list[Cell]:
        flow = self.book.section.flow
        return [self.book.task(name, flow) for name in self.orders.tasks] or self.book.tasks

    def finish(self) -> None:
        """Run what is outstanding, and account for what cannot be run."""
        book = self.book
        self.wait_for_background()
        book.executing = None
        for section in dict.fromkeys(cell.section for cell in self.roots()):
            if self.link.stop is not None or (self._trouble and "fail_fast" in self.orders.options):
                break
            states, hindered = self._states(), self._hindered()
            due = [
                cell
                for cell in self.roots()
                if cell.section == section
                and cell not in hindered
                and states.get(cell) != "cancelled"
                and (is_unsettled(cell) or currency.staleness(cell, book))
            ]
            if due:
                options = RunOptions(book.params, resume=section.resume)
                work = self.adopt(CellWork(book, section.flow, options, due), ())
                self.run(work, dashboard=False)
        self._account_for_the_rest()

    def _hindered(self) -> dict[Cell, str]:
        """The cells that have failed or are barred, and those that rest on one."""
        found = dict.fromkeys(self._barred, "a cell above it failed")
        found |= {cell: "" for cell, state in self._states().items() if state == "failed"}
        for cell, edges in needed(self.roots(), self.book).items() if found else ():
            for wait in edges:
                if wait.cell in found and (wait.kind != COURTESY or wait.cell in self._barred):
                    found.setdefault(cell, f"it follows `{wait.cell.label}`, which did not succeed")
        return found

    def _account_for_the_rest(self) -> None:
        states, hindered, book = self._states(), self._hindered(), self.book
        if not (left := [cell for cell in self.roots() if cell not in states]):
            return
        nodes = Nodes(book, left[-1].section.flow)
        cells = needed(left, book)
        events = [ev.Opened(0.0, "", "", None, time.time()), ev.Planned(0.0, "", nodes.plan(cells))]
        for cell in (cell for cell in cells if cell not in states):
            if cell in hindered:
                state, reason = "blocked", hindered[cell]
            else:
                state, reason = "cancelled" if self.link.stop is None else "stopped", "not started"
            events.append(ev.Ended(0.0, nodes.name(cell), state, 0.0, reason))
        self.link.flush()
        self.link.send_events(events, nodes)
