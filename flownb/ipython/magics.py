"""`%%task` and `%flow`."""

import re
from argparse import Namespace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from flownb.cells import declarations
from flownb.cells.cell import Cell, Section
from flownb.cells.notebook import Notebook
from flownb.cells.parameters import listed
from flownb.cells.source import Source
from flownb.engine.errors import FlowError, suggest
from flownb.engine.events import Event
from flownb.flow import interrupts
from flownb.flow.options import RunOptions, parse_keep
from flownb.ipython import arguments
from flownb.ipython.session import Session
from flownb.lanes.job import summary

if TYPE_CHECKING:
    from flownb.flow.run import Run


def briefly(error: BaseException) -> BaseException:
    """Have IPython show an error as its message alone: our frames would only hide it."""
    vars(error)["_render_traceback_"] = lambda: [f"{type(error).__name__}: {error}"]
    return error


class Commands:
    """One method for each command of `%flow`."""

    def __init__(self, session: Session) -> None:
        self._session, self._notebook = session, session.notebook

    def __call__(self, line: str) -> Any:
        command, _, rest = line.strip().partition(" ")
        if command in ("", "--help", "-h", "help"):
            return print(arguments.overview())
        if command not in arguments.COMMANDS:
            raise FlowError(
                f"%flow has no command `{command}`.{suggest(command, arguments.COMMANDS)}"
            )
        given = arguments.COMMANDS[command].read(rest)
        if given and command in ("run", "why", "graph", "compare", "sweep"):
            self._session.take_edits()
        return given and getattr(self, command.replace("-", "_"))(given)

    def run(self, given: Namespace) -> "Run | None":
        for one, other in (("sequential", "workers"), ("resume", "fresh")):
            if getattr(given, one) and getattr(given, other):
                raise FlowError(f"%flow run takes --{one} or --{other}, not both.")
        options = RunOptions.parse(
            {
                "params": self._params(given),
                "workers": 1 if given.sequential else given.workers,
                "force": given.force,
                "adopt": given.adopt,
                "fail_fast": given.fail_fast,
                "resume": given.resume if given.resume or given.fresh else None,
            }
        )
        until = given.until and declarations.parse_condition(given.until)
        self._session.wait_for_background()
        work = self._session.flow().work(given.tasks, options)
        work.goal.until = until or None
        run = self._session.run(work, background=given.background)
        if not given.background:
            run.check()
        cell = self._notebook.executing
        with self._notebook.lock:  # the cell may go on to read a value that was left in the store
            if cell and not self._session.active:
                self._notebook.namespace.load(cell.source.names.reads)
        # The dashboard is already on show, so the run is returned only to be assigned.
        return None if cell and cell.source.ends_with_magic() else run

    def _params(self, given: Namespace) -> dict[str, Any]:
        pairs = map(arguments.parameter, given.p)
        return {name: arguments.expanded(text, self._evaluate) for name, text in pairs}

    def _evaluate(self, expression: str) -> Any:
        space = self._notebook.namespace
        with self._notebook.lock:
            space.load(re.findall(r"\w+", expression))
        try:
            return eval(expression, space.values)
        except Exception as error:
            raise FlowError(f"-p cannot work out {{{expression}}}: {summary(error)}.") from None

    def sweep(self, given: Namespace) -> Any:
        params = {name: listed(value) for name, value in self._params(given).items()}
        self._session.wait_for_background()
        options = {
            "workers": 1 if given.sequential else None,
            "resume": False if given.fresh else None,
        }
        table = self._session.flow().sweep(*given.tasks, params=params, **options)
        cell = self._notebook.executing
        return None if cell and cell.source.ends_with_magic() else table  # its view is on show

    def graph(self, given: Namespace) -> None:
        _views().show_graph(
            self._session.flow().preview(*given.tasks, params=self._notebook.params)
        )

    def timings(self, given: Namespace) -> None:
        last = self._session.last or self._session.flow().history(-1)
        _views().show_timings(last.events)

    def history(self, given: Namespace) -> Any:
        return self._session.flow().history(given.run)

    def why(self, given: Namespace) -> None:
        params = self._params(given) or self._notebook.params
        print(self._session.flow().why(*given.tasks, params=params))

    def compare(self, given: Namespace) -> None:
        session, notebook = self._session, self._notebook
        session.wait_for_background()
        ways = {"sequential": {"workers": 1}, "concurrent": {}}
        chosen: dict[str, Any] = (
            {lane: {"on": lane} for lane in given.on.split(",")} if given.on else ways
        )
        settings = {
            title: RunOptions.parse({**way, "reuse": False, "params": notebook.params})
            for title, way in chosen.items()
        }
        logs: dict[str, list[Event]] = {}
        for title, options in settings.items():
            work = session.flow().work(given.tasks, options)
            work.goal.is_comparison = True
            with notebook.lock:
                unnamed = [
                    c.name
                    for c in work.needed()
                    if c.name not in given.tasks and _reaches_outside(c, notebook)
                ]
            if unnamed and not logs:
                raise FlowError(
                    f"compare runs every task {len(settings)} times, and these have outside "
                    "effects. If that is safe, name them: "
                    f"%flow compare {' '.join([*given.tasks, *unnamed])}"
                )
            logs[title] = session.run(work, dashboard=False).check().events
        _views().show_side_by_side(logs)

    def stop(self, given: Namespace) -> None:
        if work := self._session.active:
            work.driver.stop(now=given.now)
            if given.now:
                work.driver.closed.wait()
        else:
            print("Nothing is running.")

    def debug(self, given: Namespace) -> None:
        from flownb.cells.debugger import debug

        session = self._session
        session.wait_for_background()
        cell = self._notebook.task(given.task, session.flow().name)
        session.make_ready(cell)
        with interrupts.allowed():
            debug(cell, given.item, self._notebook)

    def auto(self, given: Namespace) -> None:
        self._session.auto = given.switch == "on"

    def every_cell(self, given: Namespace) -> None:
        self._session.switch_every_cell(on=given.switch == "on")

    def use(self, given: Namespace) -> None:
        keep = given.keep and parse_keep(given.keep)
        notebook = self._notebook
        with notebook.lock:
            cell = notebook.executing or declarations.declare_plain(
                notebook, declarations.cell_for(notebook, None), Source("", []), "%flow use"
            )
            cell.opens = Section(given.name, keep, False if given.fresh else None)
            notebook.reorder()

    def remove(self, given: Namespace) -> None:
        notebook, flow = self._notebook, self._session.flow().name
        with notebook.lock:
            cells = [notebook.task(name, flow) for name in dict.fromkeys(given.tasks)]
            for cell in cells:  # all are known, so that a wrong name removes none
                declarations.remove(notebook, cell)

    def clean(self, given: Namespace) -> None:
        count, size = self._session.flow().clean(*given.tasks)
        print(f"Freed {count:,} stored results ({size / 1e6:,.1f} MB).")


def _reaches_outside(cell: Cell, notebook: Notebook) -> bool:
    """Whether running a task once more might do harm."""
    from flownb.cells.prediction import predict

    was_seen_to = cell.result and cell.result.trace.external
    return bool(
        cell.name and (was_seen_to or predict(cell, notebook).services or cell.source.opaque)
    )


def _views() -> Any:
    """They are slow to import, and every-cell has no need of them."""
    return import_module("flownb.views.display")
