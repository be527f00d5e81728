"""One run of a notebook's cells.

When its turn comes a cell waits for what may still affect it, then keeps its record, takes one from
the store, or runs. What it did is then checked against what was expected. When all cells have
ended, any whose record no longer follows from those above it gets another turn.
"""

import copy
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

from flownb.cache.keys import Key
from flownb.cache.results import Stale
from flownb.cells import ambient, currency, surprises
from flownb.cells.book import Book
from flownb.cells.cell import Cell
from flownb.cells.each import EachTurn
from flownb.cells.local_code import local_modules
from flownb.cells.order import Wait
from flownb.cells.planning import Nodes, needed
from flownb.cells.reach import is_unsettled, provide_last_value, reach_of
from flownb.cells.reusing import Reusing
from flownb.cells.source import LAST, Source
from flownb.cells.turn import Turn, claims_of
from flownb.cells.versions import Bundle, Record, Unavailable
from flownb.cells.waiting import Verdict, Waiting
from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node
from flownb.flow.items import Item
from flownb.flow.options import RunOptions
from flownb.flow.work import Work
from flownb.lanes.job import Job
from flownb.tracing import files
from flownb.tracing.audit import watcher

# How often one cell may run in one run, retries aside: until nothing overlaps, and at all.
TANGLED_TURNS, MOST_TURNS = 4, 25


def _locked(method: Any) -> Any:
    @wraps(method)
    def locked(self: "CellWork", *args: Any) -> Any:
        with self.book.lock:
            return method(self, *args)

    return locked


class CellWork(Work):
    def __init__(
        self,
        book: Book,
        flow: str,
        options: RunOptions,
        roots: Sequence[Cell],
        named: Collection[str] = (),
        pull_for: Cell | None = None,
    ) -> None:
        super().__init__(flow, options)
        self.book, self.roots, self.pull_for = book, list(roots), pull_for
        self.partial = pull_for is not None  # it serves a plain cell, and looks at nothing outside
        self.background = False
        self.shown = False  # whether the status lines follow it
        self.until: Source | None = None
        self._satisfied = self._learned = False
        self.nodes = Nodes(book, flow, options.on)
        self.reusing = Reusing(self, named)
        self._waiting = Waiting(self)
        self.turns: dict[Cell, Turn] = {}  # running now
        self.ran: dict[Cell, Turn] = {}  # each cell's last attempt in this run
        self._turns_taken: Counter[Cell] = Counter()

    @_locked
    def plan(self) -> Sequence[Node]:
        book = self.book
        if book.active is not None:
            raise FlowError("this notebook's tasks are already running. Wait, or use `%flow stop`.")
        nodes = self.nodes.plan(self.needed())
        self.reusing.open([node.name for node in nodes if not node.plain])
        watcher.acquire()
        book.active = self
        return nodes

    def needed(self) -> dict[Cell, list[Wait]]:
        self.book.space.take_stock()
        for cell in self.book.tasks:
            provide_last_value(cell, self.book)
        self.book.link()
        roots = [cell for cell in self.roots if cell.id in self.book.by_id]
        if not self.partial:
            roots += surprises.loose_ends(self.book, self.flow)
        return needed(roots, self.book, (lambda cell: cell.calm) if self.partial else None)

    @_locked
    def extend(self, cells: Sequence[Cell]) -> None:
        """Take more cells into a run that is under way. To be called through `driver.call`."""
        self.roots += cells
        self.driver.post(ev.Planned(self.driver.now(), "", self._waiting.reopen(cells)))

    def has_task(self, flow: str, task: str) -> bool:
        book = self.book
        if any(cell.section.flow == flow for cell in book.cells):
            return any((cell.section.flow, cell.name) == (flow, task) for cell in book.tasks)
        return not flow.endswith(".ipynb") or (book.folder.parent / flow).exists()

    def held(self) -> set[Bundle]:
        return {bundle for turn in self.turns.values() for bundle in turn.inputs.values() if bundle}

    def state(self, cell: Cell) -> str:
        """Nothing, if it is no part of this run."""
        node = self.nodes.of.get(cell)
        task = node and self.driver.scheduler.tasks.get(node.name)
        return task.state if task else ""

    @_locked
    def begin(self, node: Any, job: Job) -> Verdict:
        if type(node) is Item:
            self._each(node.parent).begin_item(node, job)
            return None
        cell = self.nodes.cells[node.name]
        if self._satisfied:
            return self.end(cell, "cancelled", "the --until condition came true")
        if cell in self.turns:
            return self._gather(cell)
        if self.book.by_id.get(cell.id) is not cell:
            return self.end(cell, "cancelled", "its cell was removed")
        if cell.pending and cell.source.actions.imports:
            # A cell above may have made a module, or put it on the path. Load it, to judge it.
            local_modules(cell, {}, self.book)
            cell.reach = None
        try:
            return self._waiting.for_cells_above(cell) or self._reuse_or_run(cell, job)
        except Unavailable as lack:
            return self._waiting.for_version(cell, lack.bundle)

    def end(self, cell: Cell, state: str, reason: str = "") -> ev.Ended:
        return ev.Ended(self.driver.now(), self.nodes.name(cell), state, 0.0, reason)

    def ask(self, cell: Cell, request: str) -> list[ev.Event]:
        """Stop the cell, since going on is for a person to decide."""
        return [ev.Noted(self.driver.now(), "", request), self.end(cell, "stopped", request)]

    def _reuse_or_run(self, cell: Cell, job: Job) -> Verdict:
        book, reach = self.book, reach_of(cell, self.book)
        if verdict := self._waiting.for_room(cell, claims_of(cell, reach, book), to_run=False):
            return verdict
        thread_settings = ambient.install_settings(cell, book)
        found = self.reusing.find(cell, reach)
        if isinstance(found, ev.Ended):
            return found
        key, stale = found
        if cell.failure and self.partial and not currency.outdated(cell.failure[0], book):
            return self.end(cell, "failed", cell.failure[1].reason)  # only `%flow run` tries again
        if not cell.name and cell.record and (outside := surprises.outside_effect(cell, book)):
            return self.ask(
                cell,
                f"{cell.label} (`{cell.summary}`) is needed again, as {stale.reason}, "
                f"but it {outside}. "
                "Run that cell yourself if that is safe, or make it a task.",
            )
        surprises.refuse_repeat(cell, self.ran.get(cell), job.number, stale.reason, book)
        earlier = cell.record.effects if cell.record else self.reusing.effects_of(stale)
        lost = currency.overwritten_input(cell, book, earlier)
        if lost and self._turns_taken[lost[0]] < MOST_TURNS:
            lost[0].must_run = f'"{cell.label}" needs {files.shown(lost[1])} as this cell left it'
            return self._waiting.on(cell, [lost[0]])
        return self._run(cell, job, key, stale, thread_settings)

    def _run(self, cell: Cell, job: Job, key: Key, stale: Stale, thread_settings: Any) -> Verdict:
        book, node, reach = self.book, self.nodes.of[cell], reach_of(cell, self.book)
        moved = self.nodes.of[cell] = copy.copy(node)
        where = self.nodes.place(cell)
        if (moved.lane, moved.uses) != (node.lane, node.uses):
            return ev.Planned(self.driver.now(), "", [moved])
        self.nodes.of[cell] = node
        if self.background and reach.conduct.bound:
            return self.ask(
                cell,
                f'task "{cell.label}" needs the kernel\'s own thread. Run it in the foreground.',
            )
        turn = (EachTurn if cell.each else Turn)(cell, reach, key, node.lane, book)
        if verdict := self._waiting.for_room(cell, turn.claims, to_run=True):
            return verdict
        turn.hold(self)
        self._turns_taken[cell] += job.number == 1
        self._waiting.is_tangled |= self._turns_taken[cell] > TANGLED_TURNS
        if self._turns_taken[cell] > MOST_TURNS:
            raise FlowError(f'task "{cell.label}" keeps going out of date: {stale.reason}.')
        turn.stale = stale
        turn.prepare(job, thread_settings)
        verdict = None
        if isinstance(turn, EachTurn):
            verdict = turn.launch(self, node)
            if isinstance(verdict[-1], ev.Ended):
                return verdict
        else:
            self.driver.note(
                node.name, stale.reason if cell.name else f"executed again: {stale.reason}"
            )
        if where.why:
            self.driver.note(node.name, where.why)
        for other in self.turns.values():
            other.overlapped.append(turn)
            turn.overlapped.append(other)
        self.turns[cell] = self.ran[cell] = turn
        return verdict

    def _each(self, name: str) -> EachTurn:
        turn = self.turns[self.nodes.cells[name]]
        assert isinstance(turn, EachTurn)
        return turn

    def _gather(self, cell: Cell) -> ev.Ended:
        turn = self._each(self.nodes.name(cell))
        del self.turns[cell]
        end, record = turn.gather(self.driver.now())
        if record:
            self.accept(cell, record, turn)
        return end

    @_locked
    def finish(self, node: Any, job: Job) -> None:
        if type(node) is Item:
            return self._each(node.parent).finish_item(node, job)
        cell = self.nodes.cells[node.name]
        turn = self.turns.pop(cell)
        result, effects = job.value
        job.args = ()  # they hold its namespace, and its thread may keep the job a moment longer
        written, moved = surprises.settle(turn, self.turns.values())
        if turn.disturbed:
            cell.must_run = surprises.redo_or_fail(turn, effects)
            return None
        surprises.check_files(turn, effects, self.ran.values())
        record = turn.conclude(result, self.reusing.localised(turn, effects, moved), written, moved)
        surprises.share(turn)
        self.reusing.save(record, turn, node.name)
        return self.accept(cell, record, turn)

    def accept(self, cell: Cell, record: Record, turn: Turn | None = None) -> None:
        book = self.book
        if book.by_id.get(cell.id) is cell:
            if turn is None or turn.started >= cell.executed_at:
                cell.pending = False
            record.called_back |= bool(cell.must_run)
            cell.must_run, cell.failure = "", None
            if record is not cell.record:
                record.pulled = self.partial and turn is not None
                self._learned |= any(b.links or b.parents for b in record.outputs.values()) or bool(
                    record.changed or record.effects.writes or cell.record
                )
                book.set_record(cell, record)
                self._waiting.got_new_record(cell)
        if turn:
            for bundle in record.outputs.values():
                bundle.verified = self  # it was hashed a moment ago
            turn.let_go()
            book.let_go([*record.inputs, *record.outputs])

    @_locked
    def discard(self, node: Any, job: Job) -> None:
        cell = self.nodes.cells.get(node.name)
        turn = self.turns.get(cell) if cell and type(node) is not Item else None
        if cell and turn:
            del self.turns[cell]
            surprises.settle(turn, self.turns.values())
            surprises.share(turn)
            if isinstance(job.error, NameError) and job.error.name in turn.reach.reads:
                job.error.args = (turn.missing(str(job.error.name)),)
            turn.let_go()

    @_locked
    def ended(self, event: ev.Ended) -> None:
        super().ended(event)
        self.reusing.save_log()
        cell = self.nodes.cells.get(event.task)
        if cell:
            cell.cut_short = event.state not in ev.SUCCEEDED
        if cell is None or event.state in ev.SUCCEEDED:
            if self.until and cell and cell.name and not self._satisfied:
                self._check_condition(self.until)
            return
        turn = self.turns.get(cell)
        if turn:  # abandoned, or stopped amid its items: what it may still change is lost
            self.turns.pop(cell)
            surprises.abandon(turn)
        if cell in self.ran and cell.name:
            # Its old record must not pass for the outcome of this attempt.
            self.book.set_record(cell, None)
            if event.state == "failed":
                turn = self.ran[cell]
                cell.failure = (turn.new_record(turn.effects, frozenset(), ()), event)

    def _check_condition(self, until: Source) -> None:
        book, space = self.book, {}
        for name in until.names.reads:
            settled = [c for c in book.writers(name) if self.state(c) in ("", *ev.SUCCEEDED)]
            writer = max(settled, key=lambda cell: cell.position, default=book.base)
            if writer.record and name in writer.record.outputs:
                space[name] = writer.record.outputs[name].get(name)
        with suppress(NameError):  # no task has assigned it yet
            exec(until.compile(()), space)
            self._satisfied = bool(space[LAST])
        if self._satisfied:
            tasks = tuple(self.driver.scheduler.tasks)
            self.driver.post(
                ev.Cancelling(self.driver.now(), "", tasks, "the --until condition came true")
            )

    @_locked
    def replan(self) -> Sequence[Node]:
        book = self.book
        if self._satisfied:
            return ()
        for cell in sorted(self.nodes.of, key=lambda cell: cell.position):
            state = self.state(cell)
            if book.by_id.get(cell.id) is not cell:
                continue
            if state in ev.SUCCEEDED and (cell.pending or self.reusing.second_thoughts(cell)):
                break
            if state == "failed" and surprises.failed_too_soon(cell, self.ran.get(cell), book):
                break
        else:
            if not self._learned:
                return ()
            self._learned = False  # new records may show that more cells bear on the wanted ones
            more = [
                c
                for c in self.needed()
                if not self.state(c) or (c.must_run and self.state(c) in ev.SUCCEEDED)
            ]
            return self._waiting.reopen(more)
        # From the first doubtful cell on, each gets another look, which for most is all it takes.
        lower = [
            c for c in self.nodes.of if c.position > cell.position and self.state(c) != "failed"
        ]
        nodes = self._waiting.reopen([cell, *lower])
        return sorted(nodes, key=lambda node: node.position)

    @_locked
    def close(self, state: str) -> None:
        book = self.book
        book.active, book.finished = None, self
        watcher.release()
        try:
            self.reusing.close(state)
        finally:
            for cell in self.nodes.of:
                cell.calm = (
                    self.state(cell) in ev.SUCCEEDED and state == "done" and not is_unsettled(cell)
                )
            book.space.publish(self.pull_for, book.space.busy if self.background else ())
            self.ran.clear()

    @_locked
    def value(self, task: str) -> Any:
        """The variable of the task's own name, else its last value, else its last variable."""
        cell = self.nodes.cells[task]
        record = cell.record
        if record is None:
            raise FlowError(f'task "{task}" has been removed.')
        names = [name for name in cell.source.names.binds if name in record.outputs]
        if cell.name not in record.outputs and (record.last is not None or not names):
            return record.last
        name = cell.name if cell.name in record.outputs else names[-1]
        try:
            return record.outputs[name].get(name)
        except Unavailable:
            raise FlowError(
                f'the value of task "{task}" has been used up, and is not stored.'
            ) from None

    def preview(self) -> list[ev.Event]:
        from flownb.cells.preview import preview

        with self.book.lock:
            return preview(self)
