"""Going through a notebook from top to bottom, to run it or only to look at it."""

import asyncio
import sys
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from nbclient.exceptions import DeadKernelError

from flownb.cli.kernel import Kernel
from flownb.cli.notebook_file import NotebookFile, outputs_of
from flownb.cli.request import Request, UsageError
from flownb.cli.screen import Screen, without_colours
from flownb.cli.stopping import TICK_SECONDS, StopListener
from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.flow.progress import Progress, Row
from flownb.values.secrets import mask
from flownb.views import text

KILL_TIMEOUT = 4.0  # seconds between an immediate stop and killing the kernel


class Execution:
    def __init__(self, notebook: NotebookFile, request: Request) -> None:
        self._notebook, self._request = notebook, request
        self._kernel = Kernel(notebook, request.kernel)
        self._events: list[ev.Event] = []  # of the run in the kernel
        self.progress = Progress()
        self.table: Any = None  # of a sweep
        self._names: dict[str, str] = {}  # of each cell's row, by the cell's id
        self._logging = threading.Lock()
        self._troubles: set[str] = set()  # the states that the cells themselves call for
        self._number = 0  # of the cell that is executing
        # papermill replaces the cell that it injected last time, which would otherwise win.
        skipped = {"skip-execution", *(["injected-parameters"] if request.params else [])}
        self.cells = [
            (index, cell)
            for index, cell in enumerate(notebook.node.cells)
            if cell.cell_type == "code" and cell.source.strip() and skipped.isdisjoint(_tags(cell))
        ]

    async def _begin(self) -> None:
        cells = [(_id(index), cell.source, _tags(cell)) for index, cell in self.cells]
        await self._kernel.ask("begin", cells, asdict(self._request))

    def preview(self) -> list[ev.Event]:
        async def look() -> Any:
            async with self._kernel.running("flownb.cli.dry_run", "DryRun"):
                await self._begin()
                async for number, index, _ in self._to_execute(StopListener()):
                    if error := await self._kernel.execute(index, _id(index), number):
                        raise FlowError(f"cell [{number}]: {_reason(error)}")
                return await self._kernel.ask("finish")

        if self._kernel.note:
            print(self._kernel.note, file=sys.stderr)
        try:
            return list(_run(look()))
        except DeadKernelError:
            raise FlowError("the kernel died.") from None

    def run(self, screen: Screen, stop: StopListener) -> None:
        """Fill in the log and the notebook, however it ends."""
        screen.events, self._screen = self._events, screen
        self._kernel.listeners.update(
            events=self._take, printed=self._show, warning=screen.warn, worked=screen.items.add_work
        )
        _run(self._run(stop))
        for number, cell, row in self.rows():
            # A plain cell keeps what it showed in its place, even if a run executed it again.
            if row and (not row.node.plain or (row.attempts and cell.execution_count is None)):
                ran = row.attempts or row.state in ev.SUCCEEDED
                cell.outputs = outputs_of(row, number)
                cell.execution_count = number if ran else None

    def rows(self) -> Iterator[tuple[int, Any, Row | None]]:
        """Yield each code cell with its number, and its row in the log if it has one."""
        for number, (index, cell) in enumerate(self.cells, 1):
            yield number, cell, self.progress.rows.get(self._names.get(_id(index), ""))

    def _take(self, events: list[ev.Event], names: dict[str, str]) -> None:
        with self._logging:
            if not (self._events and isinstance(self._events[-1], ev.Closed)):
                self._events += events
                self._names |= names
                self.progress.catch_up(self._events)

    def _show(self, printed: str) -> None:
        name = f"cell {self._number}" if self._number else "kernel"
        self._screen.refresh()
        self._screen.say(text.printed([ev.Printed(0.0, name, mask(printed))]))

    async def _run(self, stop: StopListener) -> None:
        kernel, cause = self._kernel, ""
        async with kernel.running("flownb.cli.unattended", "UnattendedSession"):
            await self._begin()
            if kernel.note:
                self._take([ev.Noted(0.0, "", kernel.note)], {})
            stop.scope.subscribe(kernel.stop)
            killer = asyncio.create_task(self._kill_on_immediate_stop(stop))
            try:
                await self._go_through(stop)
                await kernel.ask("close_run", self._state(stop))
            except UsageError:
                await kernel.ask("close_run", self._state(stop))
                raise
            except InterruptedError:
                self._troubles.add("stopped" if stop.now else "failed")
                with suppress(DeadKernelError, InterruptedError, FlowError):
                    await kernel.ask("close_run", self._state(stop))
            except (DeadKernelError, FlowError) as error:
                cause = str(error) if isinstance(error, FlowError) else "the kernel died"
                self._troubles.add("stopped" if stop.now else "failed")
            finally:
                killer.cancel()
        # A kernel that has died cannot close its log.
        now, where = time.time() - self.progress.opened.clock, f" in cell [{self._number}]"
        if cause and not stop.now:
            note = f"{cause[0].upper()}{cause[1:]}{where if self._number else ''}."
            self._take([ev.Noted(now, "", note)], {})
        self._take([ev.Closed(now, "", self._state(stop))], {})

    def _state(self, stop: StopListener) -> str:
        with self._logging:
            rows = self.progress.tasks()
            counted = {r.state for r in rows if r.state == "stopped" or not r.node.optional}
        states = self._troubles | {self.progress.state} | counted
        if "stopped" in states and (stop.asked or "failed" not in states):
            return "stopped"
        return "failed" if "failed" in states else "done"

    async def _to_execute(self, stop: StopListener) -> AsyncIterator[tuple[int, int, Any]]:
        """Yield the cells that the kernel does not take in, with their numbers and indexes."""
        number = 0
        while number < len(self.cells):
            due = await self._kernel.ask("offer", number + 1, stop.asked)
            if stop.asked:
                self._troubles.add("stopped")
            if not due:
                return
            for number in due:
                yield number, *self.cells[number - 1]
                if self._troubles or stop.asked:
                    break

    async def _go_through(self, stop: StopListener) -> None:
        kernel = self._kernel
        async for number, index, cell in self._to_execute(stop):
            self._number = number
            self._screen.executing = f"cell [{number}]"
            error = await kernel.execute(index, _id(index), number)
            self._number, self._screen.executing = 0, ""
            if not error or "raises-exception" in _tags(cell):
                continue
            if error["ename"] == "SystemExit" and error["evalue"] in ("", "0", "None"):
                break
            if stop.asked and error["ename"] in ("RunStopped", "KeyboardInterrupt"):
                self._troubles.add("stopped")
                continue
            self._troubles.add("failed")
            trace = mask(without_colours("\n".join(error["traceback"])))
            trace = "" if trace == _reason(error) else trace.lstrip("-\n")
            await kernel.ask("fail_cell", number, error["ename"], _reason(error), trace)
        self.table = await kernel.ask("finish")

    async def _kill_on_immediate_stop(self, stop: StopListener) -> None:
        while not stop.scope.now:
            await asyncio.sleep(TICK_SECONDS / 2)
        await self._kernel.interrupt(KILL_TIMEOUT)


def _id(index: int) -> str:
    """The file's own ids may be missing or repeated, and nothing that is stored depends on them."""
    return f"cell-{index}"


def _tags(cell: Any) -> list[str]:
    return list(cell.metadata.get("tags") or ())


def _reason(error: dict[str, Any]) -> str:
    return mask(": ".join(filter(None, [error["ename"], error["evalue"]])))


def _run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    # Windows' default loop cannot watch pyzmq's sockets.
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(coroutine)
