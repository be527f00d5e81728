"""The write barrier: a cell's write to a file waits for the cells above that it could disturb.

The audit event comes before the write, so the path is known and nothing has been lost yet. A write
waits for the unfinished cells above that may use that file. If it would destroy content that no
cell has made, and that none could therefore make again, it waits for all of them.
"""

import os
import time
from contextlib import suppress

from flownb.cells.attempt import CellAttempt, StartOver
from flownb.cells.cell import Cell
from flownb.cells.prediction import predict
from flownb.cells.run_state import RunState
from flownb.cells.sequencer import Sequencer
from flownb.cells.staleness import outdated
from flownb.engine import events as ev
from flownb.engine.access import Access, Kind, conflicts, file, of_kind
from flownb.engine.graph import Node
from flownb.engine.reasons import Code
from flownb.engine.scheduler import OPEN
from flownb.lanes.job import Job
from flownb.tracing import files
from flownb.tracing.pyplot import pyplot_lock

POLL_SECONDS = 0.01


class WriteBarrier:
    def __init__(self, run: RunState, sequencer: Sequencer) -> None:
        self._run, self._notebook, self._sequencer = run, run.notebook, sequencer

    def before_start(self, cell: Cell, node: Node) -> list[Cell]:
        """Return whom a cell must wait for now, as it will not be able to when it writes."""
        prediction = predict(cell, self._notebook)
        can_wait = _can_wait(node) and not cell.each
        writes = (prediction.native if can_wait else prediction.access).writes
        for resource in of_kind(Kind.FILE, writes):
            if "*" not in resource.name:
                path, destroys = (
                    os.path.abspath(resource.name),
                    resource not in prediction.access.reads,
                )
                if ahead := self._ahead(cell, path, destroys and self._is_foreign(cell, path)):
                    return ahead
        return []

    def hold(self, attempt: CellAttempt, node: Node, job: Job, path: str, destroys: bool) -> None:
        """Block the attempt's thread until it may write, or else raise `StartOver`."""
        cell, host, shown = attempt.cell, job.host, files.shown(path)
        with self._notebook.lock:
            destroys = destroys and bool(self._sequencer.open_above(cell))
            destroys = destroys and self._is_foreign(cell, path, attempt.started)
            ahead = self._ahead(cell, path, destroys)
        if not ahead:
            return
        reason = Code.WRITE_TOO_SOON(shown, ahead[0].label)
        if _can_wait(node) and not (job.held or job.on_owner) and pyplot_lock.holder is not job:
            host.post(ev.Noted(host.now(), job.task, Code.AT_WRITE_BARRIER(shown, ahead[0].label)))
            host.post(ev.Idled(host.now(), job.task, ""))  # so that its worker is free for them
            while not job.over and (may_write := self._may_write(attempt, path, destroys)) is None:
                time.sleep(POLL_SECONDS)
            host.post(ev.Resumed(host.now(), job.task, ""))
            if not job.over and may_write:
                return
        if attempt.trace.external and not job.over:
            return  # it cannot be done over, so validation has the last word
        attempt.conflict = reason
        raise StartOver(reason)

    def _may_write(self, attempt: CellAttempt, path: str, destroys: bool) -> bool | None:
        """Return None for as long as waiting may help."""
        cell, sequencer = attempt.cell, self._sequencer
        with self._notebook.lock:
            waiting = (other for other, awaited in sequencer.waiting.items() if cell in awaited)
            if any(o.position < cell.position and sequencer.state(o) in OPEN for o in waiting):
                return False  # a cell above needs something that this attempt holds
            if self._ahead(cell, path, destroys):
                return None
            overtaken = attempt.overtaken and outdated(attempt.result(), self._notebook)
            return not (attempt.conflict or overtaken)

    def _ahead(self, cell: Cell, path: str, destroys: bool) -> list[Cell]:
        above = self._sequencer.open_above(cell)
        if destroys:  # cells that share a live variable have asked to have no order
            return [
                other for other in above if {*other.options.shared}.isdisjoint(cell.options.shared)
            ]
        return [other for other in above if self._may_use(other, path)]

    def _may_use(self, cell: Cell, path: str) -> bool:
        earlier = cell.result or cell.failure
        if earlier and file(path) in earlier.trace.access.reads | earlier.trace.access.writes:
            return True
        named = set(predict(cell, self._notebook).access.of_kind(Kind.FILE))
        if not os.path.exists(path):  # a new file is seldom what an unknown path will lead to
            named.discard(file("*"))
        return any(conflicts(Access(named), Access(writes={file(path)})))

    def _is_foreign(self, cell: Cell, path: str, since: float = float("inf")) -> bool:
        """Whether a file holds something that no cell made, and that was there before `since`."""
        store = self._run.store
        # Under --until, a cell above may never end.
        if self._run.goal.until or self._notebook.index.writers(file(path)):
            return False
        with suppress(OSError):
            is_old = os.path.getmtime(path) < since
            return is_old and not (store and store.cache(cell.section.flow).left_by(path))
        return False


def _can_wait(node: Node) -> bool:
    """Whether a task can wait in mid-call without keeping the cells above from running."""
    return node.lane == "thread" and not node.uses
