"""The dask lane: jobs go to the current Dask client's cluster, in batches.

One thread for each client does all the talking, so nothing here needs a lock and the scheduler
never waits for the network. Large values are *blobs* that the cluster keeps until the run ends.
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

from flownb.engine.errors import FlowError, TaskError
from flownb.engine.events import Event, Started
from flownb.lanes import cluster_worker, remote
from flownb.lanes.cluster_worker import Blob, ClusterReply, ClusterRequest, EventReport
from flownb.lanes.job import Job, JobHost, summary
from flownb.lanes.local_modules import local_code
from flownb.values.pickling import Packed

ADDRESS = "FLOWNB_SCHEDULER"  # the environment variable that names a scheduler
CONNECT_TIMEOUT = 5  # seconds, as is the next
IDLE_TIMEOUT = 0.5
MAX_BATCH_SIZE = 1_000

_clients: dict[str, Any] = {}
_connections: dict[Any, "ClusterConnection"] = {}
_unreachable: WeakKeyDictionary[JobHost, str] = WeakKeyDictionary()
_connections_lock = threading.Lock()


def connect(address: str = "") -> Any:
    """Return a client of the scheduler at `address` or `FLOWNB_SCHEDULER`, or the current one."""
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
    if address not in _clients or _clients[address].status != "running":
        try:
            _clients[address] = Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise FlowError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    return _clients[address]


def submit(job: Job, context: Context) -> None:
    try:
        if job.host in _unreachable:  # or each of a thousand items would wait to find that out
            raise FlowError(_unreachable[job.host])
        client = context.run(connect)
    except FlowError as error:
        job.error, _unreachable[job.host] = error, str(error)
        return job.host.finished(job)
    with _connections_lock:
        connection = _connections[client] = _connections.get(client) or ClusterConnection(client)
        return connection.inbox.put(job)


def request_stop(host: object) -> None:
    """Let this run's tasks see `stop_requested()`. Those still queued there do not start."""
    for connection in list(_connections.values()):
        connection.inbox.put(partial(connection.stop, host))


@dataclass(slots=True)
class Submission:
    """A job that has been submitted to the cluster."""

    job: Job
    copied: list[Any]
    digests: list[str]
    sent: float
    future: Any = None
    execution: str = ""  # Dask starts a task over when its worker dies
    received: int = 0  # how many of that execution's events have arrived


class ClusterConnection:
    def __init__(self, client: Any) -> None:
        self.inbox: SimpleQueue[Job | Callable[[], None]] = SimpleQueue()
        self._client = client
        self._topic = f"flownb-{uuid4().hex}"
        self._runs: dict[JobHost, str] = {}
        self._submissions: dict[str, Submission] = {}
        self._blobs: dict[str, Any] = {}  # futures, by digest
        self._claims: dict[Any, str] = {}  # the blobs that were results, with their worker
        self._unsent: list[Job] = []
        self._completed: list[str] = []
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
                self._send_cancellations()
                self._collect()
                self._send()
            except Exception as error:
                self._fail_all(error)
            self._runs = {host: run for host, run in self._runs.items() if host.state == "running"}
            with _connections_lock:
                if not (self._runs or self._submissions or self._unsent) and self.inbox.empty():
                    del _connections[self._client]
                    break
        self._blobs.clear()
        self._claims.clear()
        if self._client.status == "running":
            with suppress(Exception):
                self._client.unsubscribe_topic(self._topic)

    def _read_inbox(self) -> bool:
        """Handle the messages in the inbox, and return whether there were any."""
        message = None
        with suppress(Empty):
            message = self.inbox.get(not self._unsent, IDLE_TIMEOUT)
            while True:
                if isinstance(message, Job):
                    self._unsent.append(message)
                    self._runs.setdefault(message.host, uuid4().hex)
                else:
                    message()
                message = self.inbox.get_nowait()
        return message is not None

    def _send(self) -> None:
        jobs = self._unsent[:MAX_BATCH_SIZE]
        if jobs and not self._subscribed:
            self._client.subscribe_topic(self._topic, lambda e: self._defer(self._on_message, e[1]))
            self._subscribed = True
        seen: dict[int, tuple[str, list[Any]] | None] = {}  # the jobs of a batch share values
        submissions, requests, blobs = {}, [], []
        for job in jobs:
            key = f"{job.task.partition('[')[0]}-{uuid4().hex}"  # Dask groups tasks by prefix
            job.kill = partial(self._defer, self._cancel, key)
            job.told_to_stop = job.host.stopping
            if not (job.over or job.told_to_stop):
                try:
                    call, submission = self._prepare(job, seen)
                except FlowError as error:
                    job.error = error
                    continue
                run, code = self._runs[job.host], local_code(job.modules)
                requests.append(ClusterRequest(key, run, self._topic, call, code))
                blobs.append([self._blobs[digest] for digest in submission.digests])
                submissions[key] = submission
        if submissions:
            pickled = [pickle.dumps(request, 5) for request in requests]
            futures = self._client.map(
                cluster_worker.run_request, pickled, blobs, key=list(submissions), pure=False
            )
            for (key, submission), future in zip(submissions.items(), futures, strict=True):
                submission.future = future
                future.add_done_callback(lambda _, key=key: self._defer(self._on_done, key))
        self._submissions |= submissions
        del self._unsent[: len(jobs)]
        submitted = {submission.job for submission in submissions.values()}
        for job in jobs:
            if job not in submitted:
                job.host.finished(job)

    def _prepare(self, job: Job, seen: dict[int, Any]) -> tuple[remote.RemoteCall, Submission]:
        refs: dict[int, remote.BlobRef] = {}

        def to_ref(value: Any) -> Any:
            if remote.is_small(value):
                return value
            if id(value) not in seen:
                seen[id(value)] = self._scatter(value)
            if seen[id(value)] is None:
                return value
            return refs.setdefault(id(value), remote.BlobRef(len(refs)))

        call, copied = remote.pack_call(job, remote.map_nested((job.fn, job.args), to_ref))
        copied = copied + [definition for at in refs for definition in seen[at][1]]
        return call, Submission(job, copied, [seen[at][0] for at in refs], job.host.now())

    def _scatter(self, value: object) -> tuple[str, list[Any]] | None:
        """Send a large value to the cluster, once. Return its digest and copied definitions."""
        try:
            packed, copied = remote.pack_blob(value)
        except Exception:
            return None  # `pack_call` will name it
        if packed.size < remote.MIN_BLOB_BYTES:
            return None
        digest = _digest(packed)
        if digest not in self._blobs or self._blobs[digest].status == "cancelled":
            self._blobs[digest] = self._client.scatter(Blob(packed), hash=False)
        return digest, copied

    def _defer(self, method: Callable[[Any], None], argument: object) -> None:
        self.inbox.put(partial(method, argument))

    def _on_done(self, key: str) -> None:
        self._completed.append(key)

    def _collect(self) -> None:
        keys, self._completed = [key for key in self._completed if key in self._submissions], []
        futures = [self._submissions[key].future for key in keys]
        finished = [future for future in futures if future.status == "finished"]
        replies = self._client.gather(finished, errors="skip") if finished else ()
        by_key = {reply.report.key: reply for reply in replies}
        for key, future in zip(keys, futures, strict=True):
            submission, reply = self._submissions[key], by_key.get(key)
            job = submission.job
            if reply is None and future.status == "error":
                job.error = _cluster_error(job, future.exception())
            elif reply is None or reply.outcome is None:
                if submission.digests:  # its blobs went with a worker
                    for digest in submission.digests:
                        self._blobs.pop(digest, None)
                    self._unsent.append(self._submissions.pop(key).job)
                    continue
                job.error = TaskError(f'task "{job.task}" was cancelled on the Dask cluster.')
            else:
                self._post_events(reply.report)
                try:
                    values = remote.unpack_outcome(job, reply.outcome, submission.copied)
                    self._claim_results(values, reply, future)
                except FlowError as error:
                    job.error = error
            del self._submissions[key]
            job.host.finished(job)

    def _claim_results(self, values: list[Any], reply: ClusterReply, future: Any) -> None:
        """Leave large results where they are, for the dask tasks that read them."""
        for index, value in enumerate(values):
            packed, copied = remote.pack_blob(value)
            if not copied:  # else the worker's bytes refer to definitions of that one task
                # Not a dependent of `future`, or losing it would make Dask run the task again.
                name = f"{reply.report.execution} {index}"
                place = {"workers": [reply.worker], "allow_other_workers": True}
                kept = self._client.submit(cluster_worker.claim, name, pure=False, **place)
                holding = [future]
                kept.add_done_callback(lambda _, holding=holding: holding.clear())
                self._blobs[_digest(packed)], self._claims[kept] = kept, reply.worker

    def _drop_orphans(self) -> None:
        """Cancel the claims on dead workers, which Dask may await for ever. They are sent anew."""
        if waiting := [kept for kept in self._claims if kept.status in ("pending", "lost")]:
            alive = self._client.nthreads()
            self._client.cancel([kept for kept in waiting if self._claims[kept] not in alive])

    def _on_message(self, message: bytes) -> None:
        self._post_events(pickle.loads(message))

    def _post_events(self, report: EventReport) -> None:
        submission = self._submissions.get(report.key)
        if submission is None or submission.job.over:
            return
        if submission.execution != report.execution:
            submission.execution, submission.received = report.execution, 0
        if report.first > submission.received:
            return  # the reply will have them all
        job, now = submission.job, submission.job.host.now()
        events: list[Event] = report.events[submission.received - report.first :]
        submission.received += len(events)
        for event in events:
            ago = min(report.sent - event.time, now - submission.sent)  # the clocks are unrelated
            if not isinstance(event, Started):
                event.time = now - ago
                job.host.post(event)
            elif not job.began:
                job.begin(event.where, ago)

    def _cancel(self, key: str) -> None:
        if submission := self._submissions.pop(key, None):
            self._cancelled[key] = submission.future
            submission.job.host.finished(submission.job)

    def _send_cancellations(self) -> None:
        cancelled, self._cancelled = self._cancelled, {}
        if cancelled:
            self._client.cancel(list(cancelled.values()))
            self._client.run(cluster_worker.stop, list(cancelled), on_error="ignore")

    def stop(self, host: Any) -> None:
        if host in self._runs:
            self._client.run(cluster_worker.stop, [self._runs[host]], on_error="ignore")

    def _fail_all(self, error: Exception) -> None:
        jobs = self._unsent + [submission.job for submission in self._submissions.values()]
        self._unsent, self._submissions, self._blobs = [], {}, {}
        for job in jobs:
            job.error = _cluster_error(job, error)
            job.host.finished(job)


def _cluster_error(job: Job, error: BaseException) -> FlowError:
    return TaskError(f'task "{job.task}" was lost by the Dask cluster. {summary(error)}')


def _digest(packed: Packed) -> str:
    digest = xxhash.xxh3_128(packed.data)
    for buffer in packed.buffers:
        digest.update(buffer)
    return digest.hexdigest()
