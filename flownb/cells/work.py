"""One run of a notebook's cells, as the driver sees it.

When its turn comes a cell waits for what may still affect it, and then goes through the executor.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

from flownb.cache.cache import Stale
from flownb.cache.history import Outcome
from flownb.cells import process_state, rewinding
from flownb.cells.admission import Admission
from flownb.cells.attempt import CellAttempt, StartOver, pins_of
from flownb.cells.barrier import WriteBarrier
from flownb.cells.cell import Cell, CellEvent, Result, State
from flownb.cells.declarations import provide_last_value
from flownb.cells.dependencies import Dependency, Need, needed, with_suspects
from flownb.cells.keys import modules_key
from flownb.cells.nodes import Nodes
from flownb.cells.notebook import Notebook
from flownb.cells.outcome import outcome_of
from flownb.cells.preconditions import Preconditions
from flownb.cells.prediction import predict
from flownb.cells.renaming import is_orphan, take_over_renamed
from flownb.cells.run_state import Goal, RunState
from flownb.cells.runnable import CellRunnable, ConflictError
from flownb.cells.sequencer import Sequencer
from flownb.cells.source import LAST, Source
from flownb.cells.staleness import loose_ends
from flownb.engine import events as ev
from flownb.engine.access import Resource, variable
from flownb.engine.errors import FlowError, TaskError
from flownb.engine.graph import Node
from flownb.engine.reasons import Code
from flownb.engine.scheduler import OPEN
from flownb.flow.executor import Executor
from flownb.flow.functions import REMOTE
from flownb.flow.item_runnable import CachedBatch
from flownb.flow.items import ItemNode
from flownb.flow.options import RunOptions
from flownb.flow.progress import Progress
from flownb.flow.run_store import RunStore
from flownb.flow.version import Lost
from flownb.flow.work import Verdict, Work
from flownb.lanes.job import Job
from flownb.tracing import patches
from flownb.values.digests import digest_of

Method = TypeVar("Method", bound=Callable[..., Any])


def _locked(method: Method) -> Method:
    @wraps(method)
    def locked(self: "CellWork", *args: Any) -> Any:
        with self.notebook.lock:
            return method(self, *args)

    return cast(Method, locked)


class CellWork(Work):
    def __init__(self, notebook: Notebook, flow: str, options: RunOptions, goal: Goal) -> None:
        super().__init__(flow, options)
        self.notebook, self.source = notebook, notebook.section.flow
        self.shown = False  # whether the status lines follow it
        self.nodes = self.make_nodes()
        if options.reuse and flow == notebook.section.flow and not notebook.has_run:
            take_over_renamed(notebook)
        store = RunStore(self, notebook.folder, options.params) if options.reuse else None
        self.run = RunState(notebook, goal, store)
        self.executor = Executor(self, store)
        self.sequencer = Sequencer(self, self.nodes, self.run)
        self.state = self.sequencer.state
        self.admission = Admission(self, self.nodes, self.run, self.sequencer)
        self._barrier = WriteBarrier(self.run, self.sequencer)
        self._preconditions = Preconditions(self.run, self.sequencer)
        self._runnables: dict[Cell, CellRunnable] = {}  # of the cells that are running
        self._results: dict[Cell, Result] = {}  # that it gave, and whose output is in its log
        self._tidied: set[Cell] = set()  # were run again only to leave things as they should be
        self._edits = notebook.edits
        self._satisfied = self._learned = False

    @staticmethod
    def active_in(notebook: Notebook) -> "CellWork | None":
        return cast("CellWork | None", notebook.active)

    @property
    def goal(self) -> Goal:
        return self.run.goal

    def is_open(self, cell: Cell) -> bool:
        return self.state(cell) in OPEN

    def make_nodes(self) -> Nodes:
        return Nodes(self.notebook, self.flow, self.options.on)

    # Planning.

    @_locked
    def plan(self) -> Sequence[Node]:
        notebook, store = self.notebook, self.run.store
        if notebook.active is not None:
            raise FlowError("this notebook's tasks are already running. Wait, or use `%flow stop`.")
        nodes = self.nodes.plan(self.needed())
        self.sweeps_rarely = any(cell.every_cell for cell in self.goal.roots)
        if store:
            # Snapshots that the kernel holds belong to this run too, should it have to resume.
            results = (cell.result for cell in notebook.tasks if cell.is_fresh and cell.result)
            since = min(
                (result.created for result in results if result.trace.snapshot), default=None
            )
            store.enter(self.flow, [node.name for node in nodes if not node.plain], since)
            if not notebook.has_run or self.options.resume is False:
                notebook.resumed_since = store.resumed_since()
        patches.TRACING.acquire()
        notebook.active, notebook.has_run = self, True
        self._edits, self._satisfied = notebook.edits, False
        return nodes

    def needed(self) -> dict[Cell, list[Dependency]]:
        notebook, goal = self.notebook, self.goal
        notebook.adopt_strays()
        for cell in notebook.tasks:
            provide_last_value(cell, notebook)
        notebook.index.link()
        roots = [cell for cell in goal.roots if cell in notebook]
        if goal.partial:
            found = needed(roots, notebook, notebook.verified.__contains__)
            return with_suspects(found, notebook) if goal.requested else found
        for cell, reason in loose_ends(notebook, self.flow, goal.end, self._was_only_reused):
            roots.append(cell)
            if reason and cell not in self._tidied:
                self._tidied.add(cell)
                notebook.apply(cell, CellEvent.INVALIDATED, reason)
        return needed(roots, notebook)

    def _was_only_reused(self, cell: Cell) -> bool:
        return cell in self.run.checked and cell not in self.run.ran

    @_locked
    def extend(self, cells: Sequence[Cell]) -> None:
        """Take more cells into a run that is under way. Call it through `driver.call`."""
        self.goal.roots += cells
        self.driver.post(ev.Planned(self.driver.now(), "", self.sequencer.reopen(cells)))

    @_locked
    def more(self) -> ev.Event | None:
        notebook, state = self.notebook, self.state
        if self._satisfied:
            return None
        if self._edits != notebook.edits:  # the user has executed cells meanwhile
            self._edits, self._learned = notebook.edits, True
            if conflict := self.sequencer.revalidate(-1):
                return conflict
        if not self._learned:
            return None
        self._learned = False  # new results may show that more cells bear on the wanted ones
        due = [
            c
            for c in self.needed()
            if not state(c) or (state(c) in ev.SUCCEEDED and not c.is_fresh)
        ]
        return ev.Planned(self.driver.now(), "", self.sequencer.reopen(due)) if due else None

    def has_task(self, flow: str, task: str) -> bool:
        notebook = self.notebook
        if any(cell.section.flow == flow for cell in notebook.cells):
            return any((cell.section.flow, cell.name) == (flow, task) for cell in notebook.tasks)
        return not is_orphan(flow, notebook)

    def outcome(self) -> Outcome:
        return outcome_of(self.notebook)

    def rests_on(self, task: str) -> list[str]:
        return [cell.name for cell in needed([self.nodes.cells[task]], self.notebook) if cell.name]

    def code_digest(self, tasks: Sequence[str]) -> str:
        """The cells below have yet to be declared, so the page's whole text stands for them."""
        return digest_of([entry.text for entry in self.notebook.page.outline.entries])

    # A cell's turn.

    @_locked
    def begin(self, node: Any, job: Job) -> Verdict:
        if type(node) is ItemNode:
            self.executor.call(self._batch(node.parent).pending[node.index], job)
            return None
        cell, verdict = self.nodes.cells[node.name], None
        try:
            return (verdict := self._turn(cell, job))
        finally:
            self.admission.had_turn(cell, verdict)

    def _turn(self, cell: Cell, job: Job) -> Verdict:
        sequencer = self.sequencer
        if cell in sequencer.barred:
            return replace(sequencer.barred[cell], time=self.driver.now())
        if self._satisfied:
            return sequencer.end(cell, "cancelled", Code.CONDITION_MET())
        if cell in self._runnables:
            return self._gather(cell)
        if cell not in self.notebook:
            return sequencer.end(cell, "cancelled", Code.CELL_REMOVED())
        if cell.state is State.DECLARED and cell.source.modules:
            # A cell above may have made a module, or put it on the path. Load it, to read it.
            modules_key(cell, (), self.notebook)
            cell.prediction = None
        try:
            verdict = sequencer.wait_for_dependencies(cell) or self.admission.before_look_up(cell)
            return verdict or self._reuse_or_run(cell, job)
        except Lost as lost:
            return sequencer.wait_for_version(cell, lost.version)

    def _reuse_or_run(self, cell: Cell, job: Job) -> Verdict:
        notebook, sequencer = self.notebook, self.sequencer
        if verdict := sequencer.wait_for_room(cell, pins_of(cell, notebook), to_run=False):
            return verdict
        thread_settings = process_state.install_settings(cell, notebook)
        runnable, before = CellRunnable(cell, self.nodes.of[cell], self.run), cell.result
        if (stale := self.executor.look_up(runnable)) is None:
            return self._reuse(runnable, before)
        runnable.stale = stale
        earlier = self.run.ran.get(cell)
        if earlier and (job.number > 1 or earlier.started < cell.executed_at):
            earlier = None  # a retry, or the user's own wish
        verdict = self._preconditions.refuse(cell, stale.reason, earlier)
        verdict = verdict or self._preconditions.restore_outside(cell, stale, earlier)
        verdict = verdict or (sequencer.wait_for_all_above(cell) if earlier else None)
        verdict = verdict or self.admission.before_start(runnable)
        return verdict or self._run(runnable, job, thread_settings, in_order=earlier is not None)

    def _reuse(self, runnable: CellRunnable, before: Result | None) -> list[ev.Event]:
        cell, result, remark = runnable.cell, runnable.cell.result, ""
        assert result is not None
        self.notebook.apply(cell, CellEvent.VERIFIED)
        if result.pulled and not self.goal.partial:
            result.pulled, remark = False, Code.ALREADY_RUN()
        is_unshown = self._results.get(cell) is not result
        end = self.executor.reuse(runnable, replay=is_unshown, remark=remark)
        end.reason = end.reason if cell.name else ""
        conflict = self._succeeded(cell, before)
        return [conflict, end] if conflict else [end]

    def _run(
        self, runnable: CellRunnable, job: Job, thread_settings: Any, *, in_order: bool
    ) -> Verdict:
        cell, sequencer, node = runnable.cell, self.sequencer, runnable.node
        moved, placed = self.nodes.moved(cell)
        if moved:
            return self.move(moved)
        if self.goal.background and predict(cell, self.notebook).thread_bound:
            return sequencer.ask(cell, Code.ASK_FOR_FOREGROUND(cell.label))
        if ahead := self._barrier.before_start(cell, node):
            return sequencer.wait(cell, ahead)
        attempt = runnable.start()
        if verdict := sequencer.wait_for_room(cell, attempt.pins, to_run=True):
            return verdict
        attempt.is_tentative = cell in self.nodes.sent_away
        attempt.load_inputs(self.run)
        if not (cell.each or node.lane in REMOTE):
            rewinding.wind_back(cell, self.notebook, self.run.ran)
            attempt.snapshots = rewinding.watch(cell, self.notebook)
        attempt.set_up(thread_settings)
        attempt.in_order, events = in_order, None
        if cell.each:
            adopt = self.options.adopt and (cell.name in self.goal.named or not self.goal.named)
            events = self.executor.launch(self.executor.split(runnable, adopt=adopt))
            if isinstance(events[-1], ev.Ended):
                return events
        else:
            if node.lane not in REMOTE:
                attempt.trace.barrier = partial(self._barrier.hold, attempt, node, job)
            try:
                self.executor.call(runnable, job)
            except TaskError:
                if not attempt.is_tentative:
                    raise
                self.admission.keep_here(cell)  # a value cannot cross
                return self.move(self.nodes.moved(cell)[0] or node)
            self.admission.prepare(runnable, job)
        if placed:
            self.driver.note(node.name, placed)
        self._enter(runnable)
        return events

    def _enter(self, runnable: CellRunnable) -> None:
        cell, attempt, run = runnable.cell, runnable.attempt, self.run
        for other in run.running.values():
            other.others_draw |= attempt.prediction.mutates
            attempt.others_draw |= other.prediction.mutates
        run.running[cell] = run.ran[cell] = attempt
        run.forced.add(cell)
        if cell.options.shared:
            run.sharers.add(cell)
        self._runnables[cell], self.notebook.in_use[cell] = runnable, attempt.inputs.values()
        self.notebook.apply(cell, CellEvent.STARTED)

    def _leave(self, cell: Cell) -> CellRunnable:
        attempt = self.run.running.pop(cell)
        rewinding.record(attempt, attempt.snapshots)
        attempt.snapshots = {}
        self._preconditions.last_writer |= dict.fromkeys(attempt.trace.writes, cell)
        del self.notebook.in_use[cell]
        return self._runnables.pop(cell)

    def _batch(self, name: str) -> CachedBatch:
        return cast(CachedBatch, self.batches[name])

    # After its call.

    @_locked
    def finish(self, node: Any, job: Job) -> ev.Conflicted | None:
        if type(node) is ItemNode:
            self.executor.finish(self._batch(node.parent).pending[node.index], *job.value)
            return None
        cell = self.nodes.cells[node.name]
        runnable, before = self._leave(cell), cell.result
        job.args = ()  # they hold its namespace, and its thread may keep the job a moment longer
        try:
            self.executor.finish(runnable, *job.value)
        except (ConflictError, TaskError) as error:
            if not (isinstance(error, ConflictError) or runnable.attempt.is_tentative):
                raise
            self.admission.keep_here(cell)
            return self.sequencer.start_over(
                cell, getattr(error, "reason", Code.STAYED_HERE()), job.cpu
            )
        finally:
            self._preconditions.last_writer |= dict.fromkeys(runnable.attempt.trace.writes, cell)
            runnable.attempt.release()
        return self._succeeded(cell, before)

    def _gather(self, cell: Cell) -> Verdict:
        before, batch = cell.result, self._batch(self._leave(cell).name)
        cell.failed_item = min(batch.errors, default=0)
        self._preconditions.last_writer |= dict.fromkeys(batch.trace.writes, cell)
        try:
            end = self.executor.gather(batch, self.driver.now())
        except ConflictError as error:
            return self.sequencer.start_over(cell, error.reason, 0.0)
        if end.state not in ev.SUCCEEDED:
            return end
        assert cell.result is not None
        cell.result.items = batch.table_when_reused()
        conflict = self._succeeded(cell, before)
        return [conflict, end] if conflict else end

    def _succeeded(self, cell: Cell, before: Result | None) -> ev.Conflicted | None:
        result = cell.result
        self.run.checked.add(cell)
        if result is None:  # its cell has been removed
            return None
        self._results[cell] = result
        self._learned |= bool(result.trace.writes) or not cell.is_fresh
        if result is before:
            return None
        shares = any(version.links or version.parents for version in result.outputs.values())
        self._learned |= bool(before or result.mutated or shares)
        return self.sequencer.revalidate(cell.position)

    @_locked
    def discard(self, node: Any, job: Job) -> ev.Conflicted | None:
        self.executor.discard(node, job)
        cell = self.nodes.cells.get(node.name)
        if cell is None or cell not in self._runnables:
            return None
        attempt, error = self._leave(cell).attempt, job.error
        self.failed(attempt, job, *attempt.observe(self.run.running.values()))
        attempt.release()
        if not job.host.stopping and (attempt.is_tentative or attempt.trace.refusal):
            self.admission.keep_here(cell)
            refusal = attempt.trace.refusal
            reason = Code.EFFECT_TOO_SOON(refusal) if refusal else Code.STAYED_HERE()
            return self.sequencer.start_over(cell, reason, job.cpu)
        if isinstance(error, NameError) and variable(error.name or "") in attempt.prediction.inputs:
            error.args = (attempt.undefined(str(error.name)),)
        # Any other failure that came of running too soon is found when the cells above have ended.
        if isinstance(error, StartOver) and attempt.conflict and not attempt.trace.external:
            return self.sequencer.start_over(cell, attempt.conflict, job.cpu)
        return None

    def failed(
        self, attempt: CellAttempt, job: Job, written: dict[Resource, Any], moved: list[Resource]
    ) -> None:
        """Hear of a call that did not return, with what it has changed."""

    @_locked
    def ended(self, event: ev.Ended) -> None:
        super().ended(event)
        if self.run.store:
            self.run.store.ended(event)
        if (cell := self.nodes.cells.get(event.task)) is None:
            return
        self.sequencer.ended.add(cell)
        cell.cut_short = event.state not in ev.SUCCEEDED
        if cell.cut_short:
            self._cut_short(cell, event)
        elif self.goal.until and cell.name and not self._satisfied:
            self._check_condition(self.goal.until)
        self.admission.advance()

    def _cut_short(self, cell: Cell, event: ev.Ended) -> None:
        notebook = self.notebook
        if cell in self._runnables:  # abandoned, or stopped amid its items
            self._leave(cell).attempt.abandon()
        if cell not in self.run.ran:
            return
        if not cell.name:
            notebook.apply(cell, CellEvent.INVALIDATED, Code.INPUT_LOST())
            return
        had_result, is_edited = cell.result is not None, cell.state is State.DECLARED
        notebook.set_result(cell, None)  # which must not pass for the outcome of this attempt
        if event.state == "failed" and not is_edited:
            cell.failure = self.run.ran[cell].result()
            notebook.apply(cell, CellEvent.FAILED, event.reason)
        if had_result and (conflict := self.sequencer.revalidate(cell.position)):
            self.driver.post(conflict)

    def _check_condition(self, until: Source) -> None:
        index, space = self.notebook.index, {}
        for resource in map(variable, until.names.reads):
            settled = [c for c in index.writers(resource) if self.state(c) in ("", *ev.SUCCEEDED)]
            result = max(settled, key=lambda cell: cell.position, default=index.base.cell).result
            if result and resource in result.outputs:
                space[resource.name] = result.outputs[resource].get()
        with suppress(NameError):  # no task has assigned it yet
            exec(until.compile(()), space)
            self._satisfied = bool(space[LAST])
        if self._satisfied:
            tasks = tuple(self.driver.scheduler.tasks)
            self.driver.post(ev.Cancelling(self.driver.now(), "", tasks, Code.CONDITION_MET()))

    # The end.

    @_locked
    def settle(self, state: str) -> None:
        notebook, goal = self.notebook, self.goal
        notebook.active, notebook.finished = None, self
        patches.TRACING.release()
        self.admission.placer.settle()
        for cell in list(self._runnables):  # only a fault of ours leaves one behind
            self._leave(cell).attempt.abandon()
        if state == "done" and not self._satisfied:
            notebook.verified.update(c for c in self.nodes.of if c.is_fresh and not c.cut_short)
        notebook.publish(goal.end, notebook.namespace.busy if goal.background else ())
        if self.run.store:
            self.run.store.end_redos(state)
        self.run.ran.clear()
        self._tidied.clear()

    @_locked
    def close(self, state: str) -> None:
        notebook = self.notebook
        if self.run.store:
            more_to_come = self.goal.partial or len(notebook.page.outline.tasks) > len(
                notebook.tasks
            )
            self.run.store.close(state, None if more_to_come else [c.name for c in notebook.tasks])

    @_locked
    def value(self, task: str) -> Any:
        """Return the variable of the task's name, else its last value, else its last variable."""
        cell = self.nodes.cells[task]
        result, own = cell.result, self._results.get(cell)
        if not (result and own and (result is own or (own.stored and result.stored == own.stored))):
            if self.run.store is None or self.driver.state == "running":
                raise TaskError(f'task "{task}" has since been removed or run again.')
            return self.run.store.as_past(self.flow)[cell.name]
        name = result.value_name
        if name != cell.name and (result.last is not None or not name):
            return result.last
        try:
            return result.outputs[variable(name)].get()
        except Lost:
            raise FlowError(
                f'the value of task "{task}" has since been changed in place, and is not stored.'
            ) from None

    def item_table(self, task: str, progress: Progress) -> Any:
        result = self._results.get(self.nodes.cells[task])
        if progress.rows[task].state == "reused" and result and result.items:
            return result.items()
        return super().item_table(task, progress)

    @_locked
    def preview(self) -> list[ev.Event]:
        edges = self.needed()

        def runnable_for(node: Node, stale: Container[str]) -> CellRunnable:
            cell, name = self.nodes.cells[node.name], self.nodes.name
            ahead = [e for e in edges[cell] if e.need is Need.VALUE and name(e.cell) in stale]
            runnable = CellRunnable(cell, node, self.run)
            runnable.is_cached &= self.notebook.active is None  # or it would take up results
            runnable.waiting_for = [name(edge.cell) for edge in ahead]
            runnable.unknown = {resource for edge in ahead for resource in edge.carries}
            runnable.stale = Stale(Code.NEW())
            return runnable

        return self.executor.preview(self.nodes.plan(edges, all_edges=True), runnable_for)
