"""One worker's loop: claim, call the handler, record; and the thread that renews its leases."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from time import perf_counter
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from flownb.db.cipher import Tampered
from flownb.db.database import Row, Unreachable
from flownb.engine.context import Attempt, current
from flownb.engine.errors import FlowError
from flownb.flow.interrupts import shielded
from flownb.lanes.loop import run_coroutine
from flownb.queue import codec, moves, reports
from flownb.queue.errors import BusinessError, LeaseLost, Outage, QueueError, log
from flownb.queue.item import Item, failure
from flownb.queue.moves import Change
from flownb.queue.rows import encode_result
from flownb.queue.vault import MASK

if TYPE_CHECKING:
    from flownb.queue.queue import Queue

SHORTEST_NAP, LONGEST_NAP = 0.002, 0.25
PATIENCE = 600.0  # seconds that a worker waits for its database to come back

_MORE_TO_COME = """
select 1 from items where state = 'deferred' and moment < ? and failed is not null and {}
union all
select 1 from items join actors on actors.id = holder where state = 'locked' and crew = ?
union all
select 1 from queue where shuffles <> ?
limit 1
"""


@dataclass
class Crew:
    """What the workers of one `work` call share. A worker in another process has a copy."""

    queue: "Queue"
    handler: Callable[[Item], Any]
    name: str
    began: float  # by the database's clock, as is the deadline
    deadline: float | None
    tags: tuple[str, ...]
    batch_name: str | None
    size: int
    wait: bool
    stop_after: int | None
    failing: list[int] = field(default_factory=list)  # the items that have just failed in a row
    outer: Attempt | None = None  # the task that called `work`

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"outer": None}


def work(crew: Crew, name: str) -> None:
    worker, handler = Worker(crew, name), crew.handler
    try:
        while (rows := worker.turn()) is not None:
            if not rows:
                time.sleep(worker.nap)
            while item := worker.next():
                try:
                    result = handler(item)
                    if type(result) is CoroutineType:
                        result = run_coroutine(result)
                except BaseException as error:
                    worker.failed(item, error)
                else:
                    worker.succeeded(item, result)
    finally:
        worker.leave()
    worker.verdict()


async def work_async(crew: Crew, name: str) -> None:
    """The same loop, with the database's waits kept off the event loop."""
    worker = Worker(crew, name)
    try:
        while (rows := await asyncio.to_thread(worker.turn)) is not None:
            if not rows:
                await asyncio.sleep(worker.nap)
            while item := worker.next():
                try:
                    result = crew.handler(item)
                    if type(result) is CoroutineType:
                        result = await result
                except BaseException as error:
                    worker.failed(item, error)
                else:
                    worker.succeeded(item, result)
    finally:
        await asyncio.to_thread(worker.leave)
    worker.verdict()


class Worker:
    """Outcomes are gathered, and written in the transaction that claims the next items."""

    def __init__(self, crew: Crew, name: str) -> None:
        job = current.get()
        assert job is not None
        self._job = job
        self._crew = crew
        self._name = name
        self._ledger = crew.queue._ledger
        self._filter = self._ledger.filter(crew.tags, crew.batch_name)
        self._actor = self._hold = 0
        self._waiting: list[Row] = []  # claimed and not begun, last first
        self._done: list[tuple[int, bytes | None, float]] = []
        self._changes: list[tuple[int, Change]] = []
        self._outage: Outage | None = None
        self._leased = (0, 0.0)  # a hold, and until when it is known to be good
        self._turning = threading.Lock()  # a cancelled coroutine leaves while its turn goes on
        self._left = threading.Event()
        self._now = 0.0
        self._failed_before: float | None = None  # when the current item last did
        self.nap = SHORTEST_NAP

    def _stopping(self) -> bool:
        job, outer = self._job, self._crew.outer
        if job.host.stopping or job.over or self._outage:
            return True
        return outer is not None and (outer.host.stopping or outer.over)

    @shielded  # a sync worker that is interrupted here leaves when it next looks
    def turn(self) -> list[Row] | None:
        """The next items. Empty means that it should look again after a nap, None that it ends."""
        with self._turning:
            give_up = None
            while not (self._stopping() or self._left.is_set()):
                try:
                    return self._turn()
                except Unreachable as error:
                    give_up = give_up or perf_counter() + PATIENCE
                    if perf_counter() > give_up:
                        raise
                    log.warning("%s is waiting: %s", self._name, error)
                    time.sleep(1)
            return None

    def _turn(self) -> list[Row] | None:
        ledger, crew = self._ledger, self._crew
        if not self._actor:
            moves.recover(ledger)
            reports.refresh(ledger)  # in another process, nothing has read the settings yet
            self._actor = ledger.enrol(self._name, crew.name, crew.deadline)
            Context().run(threading.Thread(None, self._renew, "leases", daemon=True).start)
        asked = perf_counter()
        rows, shuffles = self._exchange(crew.size)
        if rows:
            self._leased = (self._hold, asked + ledger.settings.lease)
            self._waiting, self.nap = rows[::-1], SHORTEST_NAP
            return rows
        self.nap = min(self.nap * 2, LONGEST_NAP)
        if moves.recover(ledger) or crew.wait:
            return rows
        return rows if not ledger.paused and self._more_to_come(shuffles) else None

    def _more_to_come(self, shuffles: int) -> bool:
        """A retry is backing off, or a fellow worker may yet add an item or die with one."""
        ledger, crew = self._ledger, self._crew
        condition, parameters = ledger.where(crew.tags, crew.batch_name)
        horizon = self._now + max(ledger.settings.backoff, moves.LONGEST_BACKOFF) + 1
        parameters = [horizon, *parameters, crew.name, shuffles]
        return bool(ledger.read(_MORE_TO_COME.format(condition), parameters))

    def _exchange(self, most: int) -> tuple[list[Row], int]:
        if self._waiting:
            self._changes += [(row[moves.ID], Change("release")) for row in self._waiting]
            self._waiting = []
        lost, claim, shuffles = self._ledger.write(self._record_and_claim, most)
        self._hold, rows, self._vault = claim
        self._done, self._changes = [], []
        if lost:
            message = '%s lost its lease on %d item(s) of queue "%s"; no outcome was recorded'
            log.warning(message, self._name, lost, self._ledger.name)
        return rows, shuffles

    def _record_and_claim(self, now: float, most: int) -> tuple[int, moves.Claim, int]:
        ledger, self._now, lost = self._ledger, now, 0
        if self._done:
            lost = len(self._done) - moves.complete_all(now, ledger, self._hold, self._done)
        for item, change in self._changes:
            try:
                moves.apply(now, ledger, self._actor, item, self._hold, change)
            except QueueError:
                lost += 1
        return lost, moves.claim(now, ledger, self._actor, self._filter, most), ledger.shuffles

    def next(self) -> Item | None:
        """The next claimed item, unless the rest should go back."""
        while self._waiting and not self._stopping() and perf_counter() < self._leased[1]:
            row = self._waiting.pop()
            self._failed_before = row[moves.FAILED]
            try:
                return Item(self._ledger, self._vault, row, self._actor, self._hold)
            except Tampered as error:
                log.warning("%s", error)
                self._changes.append((row[moves.ID], unusable(error)))
        return None

    def succeeded(self, item: Item, result: object) -> None:
        if not item._hold:  # the handler has settled it
            failed = item._row[moves.FAILED] not in (None, self._failed_before)
            self._judge(item, failed and moves.SYSTEM in item.tags, item.error if failed else None)
            return
        if self._crew.failing:
            self._crew.failing.clear()
        item._hold = 0
        took = perf_counter() - item._began
        if self._job.told_to_stop:  # it left at a safe point, so it is not done
            self._changes.append((item.id, Change("release", worked=took)))
            return
        try:
            encoded = encode_result(item.id, result)
        except QueueError as error:  # its effects have happened, so it must not be tried again
            self._changes.append((item.id, unusable(error)))
            return
        if item._untried():
            self._done.append((item.id, encoded, took))
        else:
            self._changes.append((item.id, Change("complete", {"result": encoded}, worked=took)))

    def failed(self, item: Item, error: BaseException) -> None:
        cut_off = isinstance(error, KeyboardInterrupt) or (
            not isinstance(error, Exception) and self._job.over
        )
        business = isinstance(error, BusinessError)
        unfinished = cut_off or (self._job.told_to_stop and not business)
        change = Change("release") if unfinished else failure(error, retry=not business)
        change.worked = perf_counter() - item._began
        if item._hold:
            item._hold = 0
            self._changes.append((item.id, change))
        if cut_off:
            raise error
        if unfinished or isinstance(error, LeaseLost):
            return
        why = codec.decode(change.columns["error"])[0]
        log.info('item %d of queue "%s" failed: %s', item.id, self._ledger.name, self._masked(why))
        self._judge(item, not business, why)

    def _masked(self, text: str | None) -> str | None:
        return MASK if self._vault.cipher else text

    def _judge(self, item: Item, system_failure: bool, why: str | None) -> None:
        failing, most = self._crew.failing, self._crew.stop_after
        if not system_failure:
            failing.clear()
        # Only an item's first failure counts: the retries of a few bad items come in a row too.
        elif (self._failed_before or 0) < self._crew.began:
            failing.append(item.id)
        if most and len(failing) >= most:
            self._outage = Outage(
                f'work on queue "{self._ledger.name}" stopped, because {most} items in a row had '
                f"a system failure. The last was item {item.id}: {self._masked(why)}\n"
                f"The other items are untouched. See `q.get({item.id}).traceback`, then work the "
                "queue again. `stop_after=` sets the number."
            )

    @shielded
    def leave(self) -> None:
        with self._turning:
            try:
                if self._done or self._changes or self._waiting:
                    self._exchange(0)
            finally:
                self._left.set()

    def verdict(self) -> None:
        if self._outage:
            raise self._outage
        if self._stopping():
            self._job.told_to_stop = True  # so that the task ends as stopped

    def _renew(self) -> None:
        """An abandoned thread may hang for ever, so its lease is left to run out."""
        ledger = self._ledger
        while not self._left.wait(ledger.settings.lease / 4) and not self._job.over:
            hold, asked = self._hold, perf_counter()
            with suppress(FlowError):  # the worker's own next turn will meet it too
                if hold and ledger.write(moves.renew, ledger, [hold]) and self._leased[0] == hold:
                    self._leased = (hold, asked + ledger.settings.lease)


def unusable(error: FlowError) -> Change:
    """A system exception that another attempt would not cure."""
    return failure(str(error), False, frozenset({moves.SYSTEM}))
