"""The dask lane's half that runs on the cluster's workers."""

import pickle
import threading
from collections import deque
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

from flownb.engine.events import Event, Started
from flownb.lanes import shipping
from flownb.lanes.job import Job, user_traceback
from flownb.lanes.local_modules import load_same_code
from flownb.values.pickling import Packed, pack

REPORT_SECONDS = 0.1


@dataclass(slots=True)
class Ticket:
    key: str
    run: str
    topic: str
    order: shipping.Order
    code: dict[str, str]


@dataclass
class Piece:
    packed: Packed

    def __sizeof__(self) -> int:  # Dask moves tasks to their largest inputs
        return self.packed.size


@dataclass(slots=True)
class News:
    """One execution's events, from the one numbered `first`."""

    key: str
    execution: str
    first: int
    events: list[Event]
    sent: float


@dataclass(slots=True)
class Reply:
    news: News
    worker: str
    outcome: shipping.Outcome | None  # none if a piece had been lost
    kept: list[Piece]  # alive, and so claimable, for as long as the worker holds this reply

    def __reduce__(self) -> tuple[Any, ...]:
        return Reply, (self.news, self.worker, self.outcome, [])  # the outcome has the same bytes


class Host(shipping.RemoteHost):
    """Gathers events. They go home with the reply, and sooner if the task takes a while."""

    def __init__(self, ticket: Ticket, worker: Any) -> None:
        self.events: list[Event] = []
        super().__init__(self.events.append)
        self.ticket, self.worker = ticket, worker
        self.execution = uuid4().hex
        self.reported = 0

    def started(self, job: Job, event: Started) -> None:
        event.where = f"worker {self.worker.name}"
        self.post(event)

    def news(self, first: int) -> News:
        return News(self.ticket.key, self.execution, first, self.events[first:], perf_counter())


_running: set[Host] = set()
_stopped: deque[frozenset[str]] = deque(maxlen=100)  # the runs and tasks most lately stopped
_kept: WeakValueDictionary[str, Piece] = WeakValueDictionary()
_reporting = threading.Lock()


def carry(sealed: bytes, pieces: list[Piece | None]) -> Reply:
    from distributed import get_worker

    ticket: Ticket = pickle.loads(sealed)
    host = Host(ticket, get_worker())
    _running.add(host)
    if _reporting.acquire(False):
        threading.Thread(target=_report, name="flownb reports", daemon=True).start()
    try:
        outcome = _carry_out(ticket, host, pieces)
    finally:
        _running.discard(host)
    kept = [Piece(packed) for packed in (outcome.pieces if outcome else ())]
    _kept.update({f"{host.execution} {index}": piece for index, piece in enumerate(kept)})
    return Reply(host.news(0), host.worker.address, outcome, kept)


def _carry_out(ticket: Ticket, host: Host, pieces: list[Piece | None]) -> shipping.Outcome | None:
    if any(ticket.run in names or ticket.key in names for names in list(_stopped)):
        return shipping.Outcome(pack(None), "", 0.0, True)
    # Copies, so that one task's change in place reaches no other.
    own = [Packed(p.packed.data, [bytearray(b) for b in p.packed.buffers]) for p in pieces if p]
    if len(own) < len(pieces):
        return None
    try:
        load_same_code(ticket.code)
    except Exception as error:
        return shipping.Outcome(pack(error), user_traceback(error), 0.0, False)
    return shipping.carry_out(ticket.order, host, own)


def claim(name: str) -> Piece | None:
    return _kept.get(name)


def stop(names: list[str]) -> None:
    """Tell these runs or tasks to leave at a safe point, or not to start."""
    _stopped.append(told := frozenset(names))
    for host in list(_running):
        if host.ticket.run in told or host.ticket.key in told:
            host.stopping = True


def _report() -> None:
    while True:
        sleep(REPORT_SECONDS)
        for host in list(_running):
            news = host.news(host.reported)
            if news.events:
                host.reported += len(news.events)
                host.worker.log_event(host.ticket.topic, pickle.dumps(news))
