"""A worker claims items, calls the handler and records outcomes. A thread renews its lease."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from time import perf_counter
from types import CoroutineType
from typing import Any

from flownb.db.cipher import Tampered
from flownb.db.database import Row, Unreachable
from flownb.engine.context import Attempt, current
from flownb.engine.errors import FlowError
from flownb.flow.interrupts import shielded
from flownb.lanes.loop import run_coroutine
from flownb.queue import codec, reports, transitions
from flownb.queue.errors import BusinessError, LeaseLost, Outage, QueueError, log
from flownb.queue.inputs import encode_result
from flownb.queue.item import Item, failure, permanent_failure
from flownb.queue.storage import Storage, Where
from flownb.queue.transitions import Change

MIN_POLL_INTERVAL, MAX_POLL_INTERVAL = 0.002, 0.25
DATABASE_TIMEOUT = 600.0  # seconds that a worker waits for its database to come back

_EXPECTS_MORE = """
select 1 from items where state = 'deferred' and moment < ? and failed is not null and {}
union all
select 1 from items join actors on actors.id = holder where state = 'locked' and crew = ?
union all
select 1 from queue where shuffles <> ?
limit 1
"""


@dataclass
class WorkerConfig:
    """The settings that a pool's workers share. A worker in another process has a copy."""

    storage: Storage
    handler: Callable[[Item], Any]
    pool_id: str
    started: float  # by the database's clock, as is the deadline
    deadline: float | None
    tags: tuple[str, ...]
    batch_name: str | None
    batch_size: int
    wait: bool
    stop_after: int | None
    consecutive_failures: list[int] = field(default_factory=list)  # item ids
    outer: Attempt | None = None  # the task that called `work`

    def where(self) -> Where:
        return self.storage.where(self.tags, self.batch_name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"outer": None}


def work(config: WorkerConfig, name: str) -> None:
    worker, handler = QueueWorker(config, name), config.handler
    try:
        while (rows := worker.poll()) is not None:
            if not rows:
                time.sleep(worker.poll_interval)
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
        worker.close()
    worker.report_exit()


async def work_async(config: WorkerConfig, name: str) -> None:
    """Run the loop of `work`, with the database's waits kept off the event loop."""
    worker = QueueWorker(config, name)
    try:
        while (rows := await asyncio.to_thread(worker.poll)) is not None:
            if not rows:
                await asyncio.sleep(worker.poll_interval)
            while item := worker.next():
                try:
                    result = config.handler(item)
                    if type(result) is CoroutineType:
                        result = await result
                except BaseException as error:
                    worker.failed(item, error)
                else:
                    worker.succeeded(item, result)
    finally:
        await asyncio.to_thread(worker.close)
    worker.report_exit()


class QueueWorker:
    """A worker buffers its outcomes, and writes them in the transaction that claims more items."""

    def __init__(self, config: WorkerConfig, name: str) -> None:
        job = current.get()
        assert job is not None
        self._job = job
        self._config = config
        self._name = name
        self._storage = config.storage
        self._filter = self._storage.filter(config.tags, config.batch_name)
        self._actor = self._token = 0
        self._claimed: list[Row] = []  # claimed and not begun, last first
        self._done: list[tuple[int, bytes | None, float]] = []
        self._changes: list[tuple[int, Change]] = []
        self._outage: Outage | None = None
        self._lease = (0, 0.0)  # a token, and until when it is known to be good
        self._polling = threading.Lock()  # a cancelled coroutine may close during its poll
        self._closed = threading.Event()
        self._now = 0.0
        self._failed_before: float | None = None  # when the current item last did
        self.poll_interval = MIN_POLL_INTERVAL

    def _stopping(self) -> bool:
        job, outer = self._job, self._config.outer
        if job.host.stopping or job.over or self._outage:
            return True
        return outer is not None and (outer.host.stopping or outer.over)

    @shielded  # a sync worker that is interrupted here exits at its next check
    def poll(self) -> list[Row] | None:
        """Claim the next items. An empty list means "poll again later", and None means "exit"."""
        with self._polling:
            deadline = None
            while not (self._stopping() or self._closed.is_set()):
                try:
                    return self._poll_once()
                except Unreachable as error:
                    deadline = deadline or perf_counter() + DATABASE_TIMEOUT
                    if perf_counter() > deadline:
                        raise
                    log.warning("%s is waiting: %s", self._name, error)
                    time.sleep(1)
            return None

    def _poll_once(self) -> list[Row] | None:
        storage, config = self._storage, self._config
        if not self._actor:
            transitions.recover(storage)
            reports.refresh(storage)  # in another process, nothing has read the settings yet
            self._actor = storage.register_actor(self._name, config.pool_id, config.deadline)
            Context().run(threading.Thread(None, self._heartbeat, "leases", daemon=True).start)
        asked = perf_counter()
        rows, order_version = self._flush_and_claim(config.batch_size)
        if rows:
            self._lease = (self._token, asked + storage.settings.lease)
            self._claimed, self.poll_interval = rows[::-1], MIN_POLL_INTERVAL
            return rows
        self.poll_interval = min(self.poll_interval * 2, MAX_POLL_INTERVAL)
        if transitions.recover(storage) or config.wait:
            return rows
        return rows if not storage.paused and self._expects_more(order_version) else None

    def _expects_more(self, order_version: int) -> bool:
        """Return whether a retry is backing off, or another worker may yet add or drop an item."""
        storage, config = self._storage, self._config
        condition, parameters = config.where()
        horizon = self._now + max(storage.settings.backoff, transitions.MAX_BACKOFF) + 1
        parameters = [horizon, *parameters, config.pool_id, order_version]
        return bool(storage.read(_EXPECTS_MORE.format(condition), parameters))

    def _flush_and_claim(self, limit: int) -> tuple[list[Row], int]:
        while self._claimed:
            self._changes.append((self._claimed.pop()[transitions.ID], Change("release")))
        lost, claim, order_version = self._storage.write(self._record_and_claim, limit)
        self._token, rows, self._encryption = claim
        self._done, self._changes = [], []
        if lost:
            message = '%s lost its lease on %d item(s) of queue "%s"; no outcome was recorded'
            log.warning(message, self._name, lost, self._storage.name)
        return rows, order_version

    def _record_and_claim(
        self, now: float, storage: Storage, limit: int
    ) -> tuple[int, transitions.Claim, int]:
        self._now, lost = now, 0
        if self._done:
            lost = len(self._done) - transitions.complete_all(now, storage, self._token, self._done)
        for item, change in self._changes:
            try:
                transitions.apply(now, storage, self._actor, item, self._token, change)
            except QueueError:
                lost += 1
        claim = transitions.claim(now, storage, self._actor, self._filter, limit)
        return lost, claim, storage.order_version

    def next(self) -> Item | None:
        """Return the next claimed item, or None if the rest should be released."""
        while self._claimed and not self._stopping() and perf_counter() < self._lease[1]:
            row = self._claimed.pop()
            self._failed_before = row[transitions.FAILED]
            try:
                return Item(self._storage, self._encryption, row, self._actor, self._token)
            except Tampered as error:
                log.warning("%s", error)
                self._changes.append((row[transitions.ID], permanent_failure(error)))
        return None

    def succeeded(self, item: Item, result: object) -> None:
        if not item._token:  # the handler has settled it
            failed = item._row[transitions.FAILED] not in (None, self._failed_before)
            system_failure = failed and transitions.SYSTEM in item.tags
            reason = self._encryption.shown(item.error) if failed else None
            self._count_failure(item, system_failure, reason)
            return
        self._config.consecutive_failures.clear()
        item._token = 0
        took = perf_counter() - item._started
        if self._job.told_to_stop:  # it left at a safe point, so it is not done
            self._changes.append((item.id, Change("release", worked=took)))
            return
        try:
            encoded = encode_result(item.id, result)
        except QueueError as error:  # its effects have happened, so it must not be tried again
            self._changes.append((item.id, permanent_failure(error)))
            return
        if item._is_first_attempt():
            self._done.append((item.id, encoded, took))
        else:
            self._changes.append((item.id, Change("complete", {"result": encoded}, worked=took)))

    def failed(self, item: Item, error: BaseException) -> None:
        interrupted = isinstance(error, KeyboardInterrupt) or (
            not isinstance(error, Exception) and self._job.over
        )
        business = isinstance(error, BusinessError)
        unfinished = interrupted or (self._job.told_to_stop and not business)
        change = Change("release") if unfinished else failure(error, retry=not business)
        change.worked = perf_counter() - item._started
        if item._token:
            item._token = 0
            self._changes.append((item.id, change))
        if interrupted:
            raise error
        if unfinished or isinstance(error, LeaseLost):
            return
        reason = self._encryption.shown(codec.decode(change.columns["error"])[0])
        which = (item.attempt, item.id, self._storage.name)
        log.info('attempt %d at item %d of queue "%s" failed: %s', *which, reason)
        self._count_failure(item, not business, reason)

    def _count_failure(self, item: Item, system_failure: bool, reason: str | None) -> None:
        consecutive_failures, limit = self._config.consecutive_failures, self._config.stop_after
        if not system_failure:
            consecutive_failures.clear()
        # Only an item's first failure counts: the retries of a few bad items come in a row too.
        elif (self._failed_before or 0) < self._config.started:
            consecutive_failures.append(item.id)
        if limit and len(consecutive_failures) >= limit:
            self._outage = Outage(
                f'work on queue "{self._storage.name}" stopped, because {limit} items in a row had '
                f"a system failure. The last was item {item.id}: {reason}\n"
                f"See `q.get({item.id}).traceback`. `stop_after=` sets how many it takes."
            )

    @shielded
    def close(self) -> None:
        with self._polling:
            try:
                if self._done or self._changes or self._claimed:
                    self._flush_and_claim(0)
            finally:
                self._closed.set()

    def report_exit(self) -> None:
        if self._outage:
            raise self._outage
        if self._stopping():
            self._job.told_to_stop = True  # so that the task ends as stopped

    def _heartbeat(self) -> None:
        """Renew the lease until the job ends. An abandoned thread's lease is left to run out."""
        storage = self._storage
        while not self._closed.wait(storage.settings.lease / 4) and not self._job.over:
            token, asked = self._token, perf_counter()
            with suppress(FlowError):  # the worker's own next poll will meet it too
                if token and storage.write(transitions.renew, token) and self._lease[0] == token:
                    self._lease = (token, asked + storage.settings.lease)
