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
from flownb.lanes import remote
from flownb.lanes.job import Job
from flownb.lanes.local_modules import load_same_code
from flownb.values.pickling import Packed, pack

REPORT_INTERVAL = 0.1  # seconds


@dataclass(slots=True)
class ClusterRequest:
    key: str
    run: str
    topic: str
    call: remote.RemoteCall
    code: dict[str, str]


@dataclass
class Blob:
    packed: Packed

    def __sizeof__(self) -> int:  # Dask moves tasks to their largest inputs
        return self.packed.size


@dataclass(slots=True)
class EventReport:
    """One execution's events, from the one numbered `first`."""

    key: str
    execution: str
    first: int
    events: list[Event]
    sent: float


@dataclass(slots=True)
class ClusterReply:
    report: EventReport
    worker: str
    outcome: remote.RemoteOutcome | None  # none if a blob had been lost
    kept: list[Blob]  # alive, and so claimable, for as long as the worker holds this reply

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the blobs, since the outcome has the same bytes.
        return ClusterReply, (self.report, self.worker, self.outcome, [])


class ClusterHost(remote.RemoteHost):
    """A host that buffers events. They return with the reply, or sooner if the task is slow."""

    def __init__(self, request: ClusterRequest, worker: Any) -> None:
        self.events: list[Event] = []
        super().__init__(self.events.append)
        self.request, self.worker = request, worker
        self.execution = uuid4().hex
        self.reported = 0

    def started(self, job: Job, event: Started) -> None:
        event.where = f"worker {self.worker.name}"
        self.post(event)

    def report(self, first: int) -> EventReport:
        return EventReport(
            self.request.key, self.execution, first, self.events[first:], perf_counter()
        )


_running: set[ClusterHost] = set()
_stopped: deque[frozenset[str]] = deque(maxlen=100)  # the runs and tasks most lately stopped
_kept: WeakValueDictionary[str, Blob] = WeakValueDictionary()
_reporter_started = threading.Lock()


def run_request(pickled: bytes, blobs: list[Blob | None]) -> ClusterReply:
    from distributed import get_worker

    request: ClusterRequest = pickle.loads(pickled)
    host = ClusterHost(request, get_worker())
    _running.add(host)
    if _reporter_started.acquire(False):
        threading.Thread(target=_send_reports, name="flownb reports", daemon=True).start()
    try:
        outcome = _execute(request, host, blobs)
    finally:
        _running.discard(host)
    kept = [Blob(packed) for packed in outcome.blobs] if outcome else []
    _kept.update({f"{host.execution} {index}": blob for index, blob in enumerate(kept)})
    return ClusterReply(host.report(0), host.worker.address, outcome, kept)


def _execute(
    request: ClusterRequest, host: ClusterHost, blobs: list[Blob | None]
) -> remote.RemoteOutcome | None:
    if any(request.run in names or request.key in names for names in list(_stopped)):
        return remote.RemoteOutcome(pack(None), "", 0.0, True)
    # Copies, so that one task's change in place reaches no other.
    own = [Packed(p.packed.data, [bytearray(b) for b in p.packed.buffers]) for p in blobs if p]
    if len(own) < len(blobs):
        return None
    try:
        load_same_code(request.code)
    except Exception as error:
        return remote.RemoteOutcome.of_setup_error(error)
    return remote.execute(request.call, host, own)


def claim(name: str) -> Blob | None:
    return _kept.get(name)


def stop(names: list[str]) -> None:
    """Tell these runs or tasks to leave at a safe point, or not to start."""
    _stopped.append(told := frozenset(names))
    for host in list(_running):
        if host.request.run in told or host.request.key in told:
            host.stopping = True


def _send_reports() -> None:
    while True:
        sleep(REPORT_INTERVAL)
        for host in list(_running):
            report = host.report(host.reported)
            if report.events:
                host.reported += len(report.events)
                host.worker.log_event(host.request.topic, pickle.dumps(report))
