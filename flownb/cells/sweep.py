"""A sweep of a notebook's cells. Each combination is a run with those parameters.

The first runs in the notebook itself, and shows whether the rest can overlap, each in a branch.
If not, they take turns. At the end the notebook gets its own parameters and results back.
"""

import copy
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

from flownb.cache.journal import Journal
from flownb.cache.store import open_store
from flownb.cells import parameters, process_state
from flownb.cells.branch import Branch, BranchWork, is_self_contained, may_branch
from flownb.cells.cell import Cell
from flownb.cells.dependencies import Need, needed
from flownb.cells.index import nearest
from flownb.cells.notebook import Notebook
from flownb.cells.run_state import Goal
from flownb.cells.staleness import root_causes
from flownb.cells.work import CellWork
from flownb.engine.access import variable
from flownb.engine.errors import FlowError
from flownb.flow import interrupts
from flownb.flow.options import RunOptions
from flownb.flow.run import Run
from flownb.flow.sweep import Sweep, first_error
from flownb.flow.version import Lost
from flownb.lanes.load import cpus
from flownb.tracing.output import is_watched_kernel
from flownb.values.digests import digest_of
from flownb.values.info import NOTHING

MIN_OVERLAP = 4  # combinations at once


class CellSweep:
    def __init__(
        self, sweep: Sweep, notebook: Notebook, wanted: Sequence[str], options: RunOptions
    ) -> None:
        self._sweep, self._notebook, self._options = sweep, notebook, options
        self._params = dict(notebook.params)
        self._runs: set[Run] = set()  # that are under way
        self._is_stopping = False
        sweep.stop.subscribe(self._stop_runs)
        self._owners = {name: parameters.owner(name, notebook) for name in sweep.values}
        for combination in sweep.combinations:
            combination |= parameters.typed(combination, notebook)
        self._roots = {name: self._cell_for(name) for name in wanted}
        if not wanted:
            own = [cell for cell in notebook.tasks if cell.section.flow == sweep.flow]
            reached = [cell for cell in self._reached(own) if cell.name and cell.bound_names]
            edges = needed(reached, notebook).values()
            read = {edge.cell for found in edges for edge in found if edge.is_obvious}
            last = (
                cell for cell in reached if cell not in read and cell not in self._owners.values()
            )
            self._roots = {c.bound_names[-1] if c.is_implicit else c.name: c for c in last}
        if not self._roots:
            raise FlowError("no task that assigns a variable uses these parameters.")

    def _cell_for(self, name: str) -> Cell:
        notebook = self._notebook
        is_task = any(cell.name == name and not cell.is_implicit for cell in notebook.cells)
        giver = None if is_task else nearest(notebook.index.givers(variable(name)), None)
        cell = giver or notebook.task(name, self._sweep.flow)
        if not cell.bound_names and not giver:
            raise FlowError(f'task "{name}" assigns no variable, so a sweep has nothing to show.')
        return cell

    def _reached(self, roots: Sequence[Cell]) -> list[Cell]:
        """Return those of the cells that the roots need which a parameter may change."""
        found: dict[Cell, None] = {}
        unowned = {name for name, owner in self._owners.items() if owner is None}
        for cell, edges in needed(roots, self._notebook).items():
            follows = any(edge.cell in found and edge.need is not Need.ORDER for edge in edges)
            if follows or cell in self._owners.values() or unowned & cell.source.names.reads.keys():
                found[cell] = None
        return list(found)

    def run(self, *, restore: bool = True) -> None:
        notebook, sweep = self._notebook, self._sweep
        stale = root_causes(notebook, {})
        valid = {c for c in notebook.cells if c.result and c.is_fresh and c not in stale}
        results = {cell: cell.result for cell in notebook.cells}
        given = {variable(n): notebook.index.base.outputs.get(variable(n)) for n in sweep.values}
        journal, is_done = self._open_journal(), False
        try:
            sweep.show(list(self._roots))
            self._in_turn(0)
            left = range(1, len(sweep.combinations))
            for number in self._overlapped(left):
                self._in_turn(number)
                journal.note_result()
            is_done = True
        finally:
            sweep.close()
            journal.close(None if is_done else {"sweep"}, {"sweep"}, set(), None, [])
            if restore:
                self._restore(valid, results, given)

    def _open_journal(self) -> Journal:
        """A sweep that was cut off keeps its snapshots, as a run does."""
        notebook, options = self._notebook, self._options
        identity = digest_of("sweep", sorted(self._sweep.values), sorted(self._roots))
        watched = options.watched or is_watched_kernel()
        store = open_store(notebook.folder)
        journal = Journal(store, self._sweep.flow, identity, options.resume, watched=watched)
        journal.open(["sweep"], time.time())
        for cell in notebook.tasks if journal.since else ():
            cell.holds_since = min(cell.holds_since, journal.since or cell.holds_since)
        return journal

    def _serve(self, kind: type[CellWork], notebook: Notebook, params: Any, goal: Goal) -> Run:
        with notebook.lock:
            parameters.use(params, notebook)
            work = kind(notebook, self._sweep.flow, replace(self._options, params=params), goal)
        work.is_swept = params is not self._params
        self._runs.add(run := Run(work))
        with run.driver.interruptible():
            run.driver.open()
            if self._is_stopping or (work.is_swept and self._sweep.stop.requested):
                run.stop()
            run.driver.serve()
        self._runs.remove(run)
        return run

    def _in_turn(self, number: int) -> None:
        # Only the first looks outside for the tasks that no parameter reaches.
        goal = Goal(list(self._roots.values()), partial=number > 0)
        run = self._serve(
            CellWork, self._notebook, self._params | self._sweep.combinations[number], goal
        )
        if run.state == "stopped" or "" in run.driver.errors:
            run.check()
        self._add(number, run, self._notebook, self._roots)

    def _add(self, number: int, run: Run, notebook: Notebook, roots: dict[str, Cell]) -> None:
        results, error = {}, ""
        with notebook.lock:
            for name, cell in roots.items():
                result = cell.result if cell.is_fresh and not cell.cut_short else None
                if result is None:
                    error = first_error(run.progress, {task: task for task in run.progress.rows})
                    continue
                own = variable(result.value_name if cell.name == name else name)
                version = result.outputs.get(own) or notebook.index.version(own, cell)
                try:
                    value = version.get() if version else NOTHING
                except Lost:
                    value = NOTHING
                if value is NOTHING:
                    error = f"{name}: it has left no value"
                    continue
                results[name] = value
                with suppress(Exception):  # a later combination may change it in place
                    results[name] = copy.deepcopy(value)
        is_reused = not any(row.attempts for row in run.progress.tasks() if not row.node.plain)
        self._sweep.add(number, results, error, is_reused=is_reused)

    def _overlapped(self, numbers: Sequence[int]) -> Sequence[int]:
        """Run these combinations in branches, if that is safe. Returns those that are left."""
        notebook, roots = self._notebook, list(self._roots.values())
        with notebook.lock:
            own = self._reached(roots)
            is_allowed = self._options.workers != 1 and None not in self._owners.values()
            if not (is_allowed and numbers and own and may_branch(own, notebook)):
                return numbers
            notebook.index.link()
        rows: list[int] = []
        left, self._is_unsound = set(numbers), False

        def in_branch(number: int) -> None:
            if self._is_stopping or self._is_unsound or self._sweep.stop.requested:
                return
            with notebook.lock:
                branch = Branch(notebook, own)
            copies = {name: branch.copies.get(cell, cell) for name, cell in self._roots.items()}
            goal = Goal(list(copies.values()), partial=True)
            run = self._serve(
                BranchWork, branch, self._params | self._sweep.combinations[number], goal
            )
            cells = list(branch.copies.values())
            with notebook.lock:
                made = (c.result for c in cells if c.result and c.result.finished)
                rows.extend(result.stored["row"] for result in made if result.stored)
                self._is_unsound |= not is_self_contained(cells)
            # A failure may be the branch's fault, so it is tried again unless that could do harm.
            is_final = run.state == "failed" and any(
                c.failure and c.failure.trace.external for c in cells
            )
            if run.state == "done" or is_final:
                self._add(number, run, branch, copies)
                left.remove(number)
            with notebook.lock:
                for cell in cells:
                    branch.set_result(cell, None)

        with ThreadPoolExecutor(max(cpus(), MIN_OVERLAP), "flownb sweep") as pool:
            futures = [pool.submit(in_branch, number) for number in numbers]
            with interrupts.caught(self._stop, lambda: False):
                while wait(futures, 0.05).not_done:
                    if self._is_stopping:
                        self._stop_runs(now=True)
        for future in futures:
            future.result()
        for cell in notebook.cells:  # a branch may have predicted them by its own values
            cell.prediction = None
        if self._is_unsound:  # one has changed what the others were using
            open_store(notebook.folder).delete(rows)
        return numbers if self._is_unsound else sorted(left)

    def _stop_runs(self, *, now: bool) -> None:
        for run in list(self._runs):
            run.driver.stop(now=now)

    def _stop(self) -> None:
        self._is_stopping = True

    def _restore(self, valid: set[Cell], results: dict[Cell, Any], given: dict[Any, Any]) -> None:
        notebook, self._is_stopping = self._notebook, False
        base, space = notebook.index.base, notebook.namespace
        with notebook.lock:
            reached = self._reached(list(self._roots.values()))
            for resource, version in given.items():
                if base.outputs.get(resource) is not version:
                    del base.outputs[resource]
                    base.outputs |= {resource: version} if version else {}
                    space.values.pop(resource.name, None)
                    space.published.pop(resource.name, None)
            parameters.use(self._params, notebook)
            changed = [cell for cell in reached if cell.result is not results[cell]]
            for cell in changed:
                if cell.name and cell not in valid:
                    notebook.set_result(cell, None)
                    space.withdraw(cell)
            again = [c for c in changed if c in valid or not c.name]
        if again:
            self._serve(CellWork, notebook, self._params, Goal(again, partial=True))
        with notebook.lock:
            for result in filter(None, (cell.result for cell in notebook.cells)):
                result.pulled = False
            notebook.publish()
            process_state.install_in_kernel(None, notebook)
