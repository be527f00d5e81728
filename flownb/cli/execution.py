"""Going through a notebook from top to bottom, to run it or only to look at it."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from nbclient.exceptions import DeadKernelError

from flownb.cache.journal import Journal
from flownb.cache.store import open_store
from flownb.cli.kernel import Kernel
from flownb.cli.log import Log
from flownb.cli.notebooks import Notebook, outputs_of
from flownb.cli.outcome import Misuse, Request
from flownb.cli.screen import Screen, without_colours
from flownb.cli.stopping import TICK_SECONDS, Stop
from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.flow.progress import Row
from flownb.values.fingerprint import digest_of
from flownb.values.secrets import mask
from flownb.views import text

PATIENCE = 4.0  # seconds between an immediate stop and killing the kernel
_WHOLE = "the notebook"


class Execution:
    def __init__(self, notebook: Notebook, request: Request) -> None:
        self._notebook, self._request = notebook, request
        self._kernel = Kernel(notebook, request.kernel)
        self.log = Log(notebook.flow, request.options.get("workers"))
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

    def _journal(self) -> Journal:
        """The runs in the kernel have their own. This one also covers the time between them."""
        request, notebook = self._request, self._notebook
        params = digest_of(sorted(request.params.items()), sorted(request.tasks), _WHOLE)
        return Journal(
            open_store(notebook.store), notebook.flow, params, request.options.get("resume")
        )

    def _orders(self, since: float | None) -> dict[str, Any]:
        request = self._request
        return {
            "cells": [(_id(index), cell.source, _tags(cell)) for index, cell in self.cells],
            "tasks": request.tasks,
            "params": request.params,
            "options": request.options,
            "every_cell": request.every_cell,
            "until": request.until,
            "since": since,
            "connect": request.connect,
        }

    def preview(self) -> list[ev.Event]:
        async def look() -> Any:
            async with self._kernel.running("flownb.cli.looking", "Looking"):
                await self._kernel.ask("begin", self._orders(self._journal().since))
                async for number, index, _ in self._to_execute(Stop()):
                    if error := await self._kernel.execute(index, _id(index), number):
                        raise FlowError(f"cell [{number}]: {_reason(error)}")
                return await self._kernel.ask("finish")

        try:
            return list(asyncio.run(look()))
        except DeadKernelError:
            raise FlowError("the kernel died.") from None

    def run(self, screen: Screen, stop: Stop) -> None:
        """Fills in the log and the notebook, however it ends."""
        screen.events, self._screen = self.log.events, screen
        self._kernel.on_events, self._kernel.on_print = self._take, self._show
        self._kernel.on_warning = screen.warn
        asyncio.run(self._run(stop))
        for number, cell, row in self.rows():
            # A plain cell keeps what it showed in its place, even if a run executed it again.
            if row and (not row.node.plain or (row.attempts and cell.execution_count is None)):
                ran = row.attempts or row.state in ev.SUCCEEDED
                cell.outputs, cell.execution_count = (
                    outputs_of(row, number),
                    number if ran else None,
                )

    def rows(self) -> Iterator[tuple[int, Any, Row | None]]:
        """Each code cell with its number, and its row in the log if it has one."""
        for number, (index, cell) in enumerate(self.cells, 1):
            yield number, cell, self.log.progress.rows.get(self.log.names.get(_id(index), ""))

    def _take(self, events: list[ev.Event], homes: dict[str, str]) -> None:
        with self._logging:
            self.log.take(events, homes)

    def _show(self, printed: str) -> None:
        name = f"cell {self._number}" if self._number else "kernel"
        self._screen.refresh()
        self._screen.say(text.printed([ev.Printed(0.0, name, mask(printed))]))

    async def _run(self, stop: Stop) -> None:
        kernel, journal, cause = self._kernel, self._journal(), ""
        async with kernel.running("flownb.ipython.unattended", "Unattended"):
            await kernel.ask("begin", self._orders(journal.since))
            journal.open([_WHOLE], time.time())
            if journal.note:
                self.log.note(journal.note)
            obeying = asyncio.create_task(self._obey(stop))
            try:
                await self._go_through(stop)
            except Misuse:
                journal.close(set(), {_WHOLE} if journal.since is None else set(), set(), None)
                raise
            except (DeadKernelError, InterruptedError, FlowError) as error:
                cause = str(error) if isinstance(error, FlowError) else "the kernel died"
                cause = "interrupted" if stop.now else cause
                self._troubles.add("stopped" if stop.now else "failed")
                if not stop.now:
                    self.log.note(f"{cause[0].upper()}{cause[1:]}{self._where()}.")
            finally:
                obeying.cancel()
        with self._logging:
            state = self._state(stop)
            self.log.close(state, cause)
        journal.close(set() if state == "done" else {_WHOLE}, {_WHOLE}, set(), None)

    def _where(self) -> str:
        return f" in cell [{self._number}]" if self._number else ""

    def _state(self, stop: Stop) -> str:
        rows = self.log.progress.tasks()
        counted = {row.state for row in rows if row.state == "stopped" or not row.node.optional}
        states = self._troubles | {self.log.last_state} | counted
        if "stopped" in states and (stop.asked or "failed" not in states):
            return "stopped"
        return "failed" if "failed" in states else "done"

    async def _to_execute(self, stop: Stop) -> AsyncIterator[tuple[int, int, Any]]:
        """The cells that the kernel does not take in by itself, with their numbers and indexes."""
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

    async def _go_through(self, stop: Stop) -> None:
        kernel = self._kernel
        async for number, index, cell in self._to_execute(stop):
            self._number, began = number, self.log.now()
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
            if not await kernel.ask("blame", error["ename"]):
                trace = mask(without_colours("\n".join(error["traceback"])))
                trace = "" if trace == _reason(error) else trace.lstrip("-\n")
                with self._logging:
                    name = self.log.name_for(_id(index), f"cell [{number}]")
                    self.log.fail_cell(name, number - 1, began, _reason(error), trace)
        await kernel.ask("finish")

    async def _obey(self, stop: Stop) -> None:
        for now in (False, True):
            while not (stop.now if now else stop.asked):
                await asyncio.sleep(TICK_SECONDS / 2)
            self._kernel.tell_to_stop(now)
            with self._logging:
                self.log.stopping(now)
        await self._kernel.interrupt(PATIENCE)


def _id(index: int) -> str:
    """The file's own ids may be missing or repeated, and nothing that is stored depends on them."""
    return f"cell-{index}"


def _tags(cell: Any) -> list[str]:
    return list(cell.metadata.get("tags") or ())


def _reason(error: dict[str, Any]) -> str:
    return mask(": ".join(filter(None, [error["ename"], error["evalue"]])))
