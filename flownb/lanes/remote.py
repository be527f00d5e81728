"""Remote calls: a job and its outcome as bytes, for the lanes that run in another process.

A large argument or result may travel as a *blob* of its own, so that a cluster can keep it.
"""

import os
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from flownb.engine.context import unobserved
from flownb.engine.errors import FlowError, TaskError
from flownb.engine.events import Event, Started
from flownb.lanes.job import Job, Stopped, summary, user_traceback
from flownb.lanes.throttling import retry_after
from flownb.tracing import patches
from flownb.tracing.output import masked, show
from flownb.values.pickling import ATOMS, Packed, Packer, pack, unpack

MIN_BLOB_BYTES = 1 << 15  # a smaller value travels inside its call or result
MAX_TUPLE_LENGTH, MAX_TUPLE_DEPTH = (
    64,
    8,
)  # a longer or deeper tuple is data, not a grouping of arguments


@dataclass(slots=True)
class BlobRef:
    """A placeholder, in a call or a result, for one of its blobs."""

    index: int


def map_nested(value: Any, change: Callable[[Any], Any], depth: int = MAX_TUPLE_DEPTH) -> Any:
    """Apply `change` to each value in a nest of tuples."""
    if type(value) is tuple and len(value) <= MAX_TUPLE_LENGTH and depth:
        return tuple([map_nested(part, change, depth - 1) for part in value])
    return change(value)


def pack_blob(value: object, known: dict[int, object] | None = None) -> tuple[Packed, list[Any]]:
    """Return the packed value, and the classes and functions that it carries copies of."""
    packer = Packer(known)
    # The list fills while the value is written, and so is complete when its own turn comes.
    return packer.pack((value, packer.copied)), packer.copied


def _resolve_refs(value: Any, blobs: Sequence[Any]) -> Any:
    return (
        map_nested(value, lambda v: blobs[v.index] if type(v) is BlobRef else v) if blobs else value
    )


@dataclass(slots=True)
class RemoteCall:
    task: str
    number: int
    held: frozenset[str]
    packed: Packed


@dataclass(slots=True)
class RemoteOutcome:
    result: Packed  # the value, or the error if there is a trace
    trace: str
    cpu: float
    told_to_stop: bool
    blobs: Sequence[Packed] = ()
    retry_after: float | None = None  # an HTTP client's error seldom survives the journey

    @classmethod
    def of_setup_error(cls, error: Exception) -> "RemoteOutcome":
        return cls(pack(error), user_traceback(error), 0.0, False)


def pack_call(job: Job, with_refs: object = None) -> tuple[RemoteCall, list[Any]]:
    """Return the call to send, and the definitions that it carries copies of.

    `with_refs` is `(fn, args)` with a `BlobRef` in place of each large value.
    """
    try:
        packed, copied = pack_blob(with_refs or (job.fn, job.args))
    except Exception as error:
        raise transfer_error(job.task, job.payload(), error) from None
    return RemoteCall(job.task, job.number, job.held, packed), copied


def transfer_error(task: str, values: Any, error: Exception, what: str = "") -> FlowError:
    what = what or "a value that it uses to"
    for name, value in values.items():
        try:
            pack(value)
        except Exception:
            what = f"`{name}` ({type(value).__name__}) to"
            break
    return TaskError(
        f'task "{task}" cannot send {what} another process: {str(error).rstrip(".")}. '
        "Keep that value inside the task, or run the task on the thread lane."
    )


def unpack_outcome(job: Job, outcome: RemoteOutcome, copied: list[Any]) -> list[Any]:
    """Give the job its outcome, and return the values of its blobs.

    Copies of classes and functions turn back into the originals.
    """
    job.cpu, job.told_to_stop, job.trace = outcome.cpu, outcome.told_to_stop, outcome.trace
    job.retry_after = outcome.retry_after
    try:
        blobs = [unpack(blob, copied.__getitem__)[0] for blob in outcome.blobs]
        result = _resolve_refs(unpack(outcome.result, copied.__getitem__), blobs)
    except Exception as error:
        raise transfer_error(job.task, {}, error, "its result back from") from None
    if outcome.trace:
        job.error = result
    else:
        job.value = result
    return blobs


class RemoteHost:
    """The run, as seen from another process. The receiver stamps the events with its own clock."""

    stopping = False
    state = "running"

    def __init__(self, send: Callable[[Event], None]) -> None:
        self._send = send
        self._lock = threading.Lock()

    def now(self) -> float:
        return time.perf_counter()

    def post(self, event: Event) -> None:
        with self._lock:
            self._send(masked(event))

    def started(self, job: Job, event: Started) -> None:
        event.where = f"process {os.getpid()}"
        self.post(event)

    def finished(self, job: Job) -> None:
        """Do nothing, since `execute` returns the outcome."""


def execute(
    call: RemoteCall, host: RemoteHost, blobs: Sequence[Packed] | None = None
) -> RemoteOutcome:
    """Run a call. If `blobs` is given, even empty, large results are returned as blobs too."""
    job = Job(host, call.task, call.number)
    job.held = call.held
    known: dict[int, object] = {}
    patches.OUTPUT.acquire()
    try:
        try:
            parts = [unpack(part) for part in (call.packed, *(blobs or ()))]
        except Exception as error:
            raise transfer_error(job.task, {}, error) from None
        job.fn, job.args = _resolve_refs(parts[0][0], [value for value, _ in parts[1:]])
        copied = [definition for _, definitions in parts for definition in definitions]
        known = {id(definition): index for index, definition in enumerate(copied)}
        patches.provide_display(display)
        Context().run(job.call)
        if job.error is None:
            try:
                value, large = (
                    (job.value, []) if blobs is None else _extract_blobs(job.value, known)
                )
                return RemoteOutcome(pack(value, known), "", job.cpu, job.told_to_stop, large)
            except Exception as error:
                raise transfer_error(job.task, {}, error, "its result back from") from None
    except Exception as error:
        job.error = error
    finally:
        job.over = True
        patches.OUTPUT.release()
    trace, wait = user_traceback(job.error), retry_after(job.error)
    return RemoteOutcome(_pack_error(job.error, known), trace, job.cpu, job.told_to_stop, (), wait)


def import_all(modules: Sequence[str]) -> None:
    for name in modules:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            import_module(name)


def is_small(value: Any) -> bool:
    """Return whether a value is plainly too small for a blob."""
    if type(value) in (str, bytes):
        return len(value) < MIN_BLOB_BYTES
    return type(value) in ATOMS


def _extract_blobs(result: Any, known: dict[int, object]) -> tuple[Any, list[Packed]]:
    blobs: list[Packed] = []
    refs: dict[int, BlobRef] = {}

    def to_ref(value: Any) -> Any:
        if id(value) not in refs and not is_small(value):
            blob = pack_blob(value, known)[0]
            if blob.size >= MIN_BLOB_BYTES:
                refs[id(value)] = BlobRef(len(blobs))
                blobs.append(blob)
        return refs.get(id(value), value)

    return map_nested(result, to_ref), blobs


def _pack_error(error: BaseException, known: dict[int, object]) -> Packed:
    try:
        pickle.loads(pack(error).data)  # many errors can be written but not read back
        return pack(error, known)
    except Exception:
        stopped = isinstance(error, Stopped)
        return pack(Stopped(str(error)) if stopped else RuntimeError(summary(error)))


def display(*values: object, metadata: dict[str, Any] | None = None, **options: Any) -> None:
    """Show values as IPython's `display` does, in a process that has no shell."""
    with unobserved():
        from IPython.core.formatters import DisplayFormatter
        from IPython.core.pylabtools import print_figure

    for value in values:
        if hasattr(value, "savefig"):
            show({"text/plain": repr(value), "image/png": print_figure(value)}, metadata)  # type: ignore[no-untyped-call]
        else:
            data, own = DisplayFormatter().format(value)  # type: ignore[no-untyped-call]
            show(data, own | (metadata or {}))
