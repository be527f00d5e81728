"""The dask lane: jobs go to the current Dask client's cluster, in batches.

One thread for each client does all the talking, so nothing here needs a lock and the scheduler
never waits for the network. Large values are *pieces* that the cluster keeps until the run ends.
They are known by their content, so a value that has been changed in place is sent again.
"""

import os
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import xxhash

from flownb.engine.errors import FlowError
from flownb.engine.events import Event, Started
from flownb.lanes import cluster_worker as remote
from flownb.lanes import shipping
from flownb.lanes.job import Job, JobHost, summary
from flownb.lanes.local_modules import local_code
from flownb.values.pickling import Packed

ADDRESS = "FLOWNB_SCHEDULER"  # the environment variable that names a scheduler
CONNECT_SECONDS = 5
IDLE_SECONDS = 0.5
BATCH = 1_000

_connected: dict[str, Any] = {}
_links: dict[Any, "Link"] = {}
_unreachable: WeakKeyDictionary[JobHost, str] = WeakKeyDictionary()
_linking = threading.Lock()


def connect(address: str = "") -> Any:
    """The client of the scheduler at `address` or `FLOWNB_SCHEDULER`, else the current client."""
    try:
        from distributed import Client
    except ImportError:
        raise FlowError("the dask lane needs Dask. Install flownb's `[dask]` extra.") from None
    address = address or os.environ.get(ADDRESS, "")
    if not address:
        try:
            return Client.current()  # type: ignore[no-untyped-call]
        except ValueError:
            raise FlowError(
                "the dask lane needs a client. Make one first: "
                "`from distributed import Client; client = Client()`."
            ) from None
    if address not in _connected or _connected[address].status != "running":
        try:
            _connected[address] = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise FlowError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    return _connected[address]


def submit(job: Job, context: Context) -> None:
    try:
        if job.host in _unreachable:  # or each of a thousand items would wait to find that out
            raise FlowError(_unreachable[job.host])
        client = context.run(connect)
    except FlowError as error:
        job.error, _unreachable[job.host] = error, str(error)
        return job.host.finished(job)
    with _linking:
        link = _links[client] = _links.get(client) or Link(client)
        return link.inbox.put(job)


def request_stop(host: object) -> None:
    """Let this run's tasks see `stop_requested()`. Those still queued there do not start."""
    for link in list(_links.values()):
        link.inbox.put(partial(link.stop, host))


@dataclass(slots=True)
class Flight:
    """A job that the cluster has."""

    job: Job
    copied: list[Any]
    digests: list[str]
    sent: float
    future: Any = None
    execution: str = ""  # Dask starts a task over when its worker dies
    heard: int = 0  # how many of that execution's events have arrived


class Link:
    def __init__(self, client: Any) -> None:
        self.inbox: SimpleQueue[Job | Callable[[], None]] = SimpleQueue()
        self._client = client
        self._topic = f"flownb-{uuid4().hex}"
        self._runs: dict[JobHost, str] = {}
        self._flights: dict[str, Flight] = {}
        self._pieces: dict[str, Any] = {}  # futures, by digest
        self._claims: dict[Any, str] = {}  # the pieces that were results, with their worker
        self._unsent: list[Job] = []
        self._landed: list[str] = []
        self._cancelled: dict[str, Any] = {}
        self._subscribed = False
        threading.Thread(target=self._serve, name="dask lane", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                idle = not self._read_inbox()
                if self._client.status != "running":
                    raise ConnectionError("its client was closed")
                if idle:
                    self._drop_orphans()
                self._withdraw()
                self._collect()
                self._send()
            except Exception as error:
                self._fail_all(error)
            self._runs = {host: run for host, run in self._runs.items() if host.state == "running"}
            with _linking:
                if not (self._runs or self._flights or self._unsent) and self.inbox.empty():
                    del _links[self._client]
                    break
        self._pieces.clear()
        self._claims.clear()
        if self._client.status == "running":
            with suppress(Exception):
                self._client.unsubscribe_topic(self._topic)

    def _read_inbox(self) -> bool:
        """Whether there was any news."""
        news = None
        with suppress(Empty):
            news = self.inbox.get(not self._unsent, IDLE_SECONDS)
            while True:
                if isinstance(news, Job):
                    self._unsent.append(news)
                    self._runs.setdefault(news.host, uuid4().hex)
                else:
                    news()
                news = self.inbox.get_nowait()
        return news is not None

    def _send(self) -> None:
        jobs = self._unsent[:BATCH]
        if jobs and not self._subscribed:
            self._client.subscribe_topic(self._topic, lambda e: self._later(self._heard, e[1]))
            self._subscribed = True
        seen: dict[int, tuple[str, list[Any]] | None] = {}  # jobs in flight together share values
        flights, tickets, pieces = {}, [], []
        for job in jobs:
            key = f"{job.task.partition('[')[0]}-{uuid4().hex}"  # Dask groups tasks by prefix
            job.kill = partial(self._later, self._cancel, key)
            job.told_to_stop = job.host.stopping
            if not (job.over or job.told_to_stop):
                try:
                    order, flight = self._prepare(job, seen)
                except FlowError as error:
                    job.error = error
                    continue
                code = local_code(job.modules)
                tickets.append(remote.Ticket(key, self._runs[job.host], self._topic, order, code))
                pieces.append([self._pieces[digest] for digest in flight.digests])
                flights[key] = flight
        if flights:
            sealed = [pickle.dumps(ticket, 5) for ticket in tickets]
            futures = self._client.map(remote.carry, sealed, pieces, key=list(flights), pure=False)
            for (key, flight), future in zip(flights.items(), futures, strict=True):
                flight.future = future
                future.add_done_callback(lambda _, key=key: self._later(self._land, key))
        self._flights |= flights
        del self._unsent[: len(jobs)]
        flying = {flight.job for flight in flights.values()}
        for job in jobs:
            if job not in flying:
                job.host.finished(job)

    def _prepare(self, job: Job, seen: dict[int, Any]) -> tuple[shipping.Order, Flight]:
        slots: dict[int, shipping.Slot] = {}

        def set_aside(value: Any) -> Any:
            if shipping.is_small(value):
                return value
            if id(value) not in seen:
                seen[id(value)] = self._share(value)
            if seen[id(value)] is None:
                return value
            return slots.setdefault(id(value), shipping.Slot(len(slots)))

        order, copied = shipping.prepare(job, shipping.swap((job.fn, job.args), set_aside))
        copied = copied + [definition for at in slots for definition in seen[at][1]]
        return order, Flight(job, copied, [seen[at][0] for at in slots], job.host.now())

    def _share(self, value: object) -> tuple[str, list[Any]] | None:
        """See that the cluster has this value, if it is large."""
        try:
            packed, copied = shipping.pack_piece(value)
        except Exception:
            return None  # `prepare` will name it
        if packed.size < shipping.LARGE:
            return None
        digest = _digest(packed)
        if digest not in self._pieces or self._pieces[digest].status == "cancelled":
            self._pieces[digest] = self._client.scatter(remote.Piece(packed), hash=False)
        return digest, copied

    def _later(self, method: Callable[[Any], None], argument: object) -> None:
        self.inbox.put(partial(method, argument))

    def _land(self, key: str) -> None:
        self._landed.append(key)

    def _collect(self) -> None:
        keys, self._landed = [key for key in self._landed if key in self._flights], []
        futures = [self._flights[key].future for key in keys]
        finished = [future for future in futures if future.status == "finished"]
        replies = self._client.gather(finished, errors="skip") if finished else ()
        by_key = {reply.news.key: reply for reply in replies}
        for key, future in zip(keys, futures, strict=True):
            flight, reply = self._flights[key], by_key.get(key)
            job = flight.job
            if reply is None and future.status == "error":
                job.error = _cluster_error(job, future.exception())
            elif reply is None or reply.outcome is None:
                if self._forget(flight.digests):  # its pieces went with a worker
                    self._unsent.append(self._flights.pop(key).job)
                    continue
                job.error = FlowError(f'task "{job.task}" was cancelled on the Dask cluster.')
            else:
                self._report(reply.news)
                try:
                    self._keep(shipping.settle(job, reply.outcome, flight.copied), reply, future)
                except FlowError as error:
                    job.error = error
            del self._flights[key]
            job.host.finished(job)

    def _forget(self, digests: list[str]) -> bool:
        for digest in digests:
            self._pieces.pop(digest, None)
        return bool(digests)

    def _keep(self, values: list[Any], reply: remote.Reply, future: Any) -> None:
        """Leave large results where they are, for the dask tasks that read them."""
        for index, value in enumerate(values):
            packed, copied = shipping.pack_piece(value)
            if not copied:  # else the worker's bytes refer to definitions of that one task
                # Not a dependent of `future`, or losing it would make Dask run the task again.
                name = f"{reply.news.execution} {index}"
                place = {"workers": [reply.worker], "allow_other_workers": True}
                kept = self._client.submit(remote.claim, name, pure=False, **place)
                holding = [future]
                kept.add_done_callback(lambda _, holding=holding: holding.clear())
                self._pieces[_digest(packed)], self._claims[kept] = kept, reply.worker

    def _drop_orphans(self) -> None:
        """Dask may wait for ever for a claim's dead worker. Cancelled, the piece is sent anew."""
        if waiting := [kept for kept in self._claims if kept.status in ("pending", "lost")]:
            alive = self._client.nthreads()
            self._client.cancel([kept for kept in waiting if self._claims[kept] not in alive])

    def _heard(self, message: bytes) -> None:
        self._report(pickle.loads(message))

    def _report(self, news: remote.News) -> None:
        flight = self._flights.get(news.key)
        if flight is None or flight.job.over:
            return
        if flight.execution != news.execution:
            flight.execution, flight.heard = news.execution, 0
        if news.first > flight.heard:
            return  # the reply will have them all
        job, now = flight.job, flight.job.host.now()
        events: list[Event] = news.events[flight.heard - news.first :]
        flight.heard += len(events)
        for event in events:
            ago = min(news.sent - event.time, now - flight.sent)  # the clocks are unrelated
            if not isinstance(event, Started):
                event.time = now - ago
                job.host.post(event)
            elif not job.began:
                job.begin(event.where, ago)

    def _cancel(self, key: str) -> None:
        if flight := self._flights.pop(key, None):
            self._cancelled[key] = flight.future
            flight.job.host.finished(flight.job)

    def _withdraw(self) -> None:
        cancelled, self._cancelled = self._cancelled, {}
        if cancelled:
            self._client.cancel(list(cancelled.values()))
            self._client.run(remote.stop, list(cancelled), on_error="ignore")

    def stop(self, host: Any) -> None:
        if host in self._runs:
            self._client.run(remote.stop, [self._runs[host]], on_error="ignore")

    def _fail_all(self, error: Exception) -> None:
        jobs = self._unsent + [flight.job for flight in self._flights.values()]
        self._unsent, self._flights, self._pieces = [], {}, {}
        for job in jobs:
            job.error = _cluster_error(job, error)
            job.host.finished(job)


def _cluster_error(job: Job, error: BaseException) -> FlowError:
    return FlowError(f'task "{job.task}" was lost by the Dask cluster. {summary(error)}')


def _digest(packed: Packed) -> str:
    digest = xxhash.xxh3_128(packed.data)
    for buffer in packed.buffers:
        digest.update(buffer)
    return digest.hexdigest()
