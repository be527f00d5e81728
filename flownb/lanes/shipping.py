"""A job and its outcome as bytes, for the lanes that run in another process.

A large argument or result may travel as a *piece* of its own, so that a cluster can keep it.
"""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from flownb.engine.context import unobserved
from flownb.engine.errors import FlowError
from flownb.engine.events import Event, Started
from flownb.lanes.job import Job, Stopped, summary, user_traceback
from flownb.tracing.output import show
from flownb.tracing.patches import routing
from flownb.values.pickling import ATOMS, Packed, Packer, pack, unpack

LARGE = 1 << 15  # bytes from which a value is worth a piece
WIDEST, DEEPEST = 64, 8  # a longer or deeper tuple is data, not a grouping of arguments


@dataclass(slots=True)
class Slot:
    """Stands in a call or a result for one of its pieces."""

    index: int


def swap(value: Any, change: Callable[[Any], Any], depth: int = DEEPEST) -> Any:
    """Apply `change` to each value in a nest of tuples."""
    if type(value) is tuple and len(value) <= WIDEST and depth:
        return tuple([swap(part, change, depth - 1) for part in value])
    return change(value)


def pack_piece(value: object, known: dict[int, object] | None = None) -> tuple[Packed, list[Any]]:
    """The piece, and the classes and functions that it carries copies of."""
    packer = Packer(known)
    # The list fills while the value is written, and so is complete when its own turn comes.
    return packer.pack((value, packer.copied)), packer.copied


def _fill(value: Any, pieces: Sequence[Any]) -> Any:
    return swap(value, lambda v: pieces[v.index] if type(v) is Slot else v) if pieces else value


@dataclass(slots=True)
class Order:
    task: str
    number: int
    held: frozenset[str]
    call: Packed


@dataclass(slots=True)
class Outcome:
    result: Packed  # the value, or the error if there is a trace
    trace: str
    cpu: float
    told_to_stop: bool
    pieces: Sequence[Packed] = ()


def prepare(job: Job, call: object = None) -> tuple[Order, list[Any]]:
    """The order to send, and its copied definitions. `call` is `(fn, args)` with slots in it."""
    try:
        packed, copied = pack_piece(call or (job.fn, job.args))
    except Exception as error:
        raise cannot_cross(job.task, job.cargo(), error) from None
    return Order(job.task, job.number, job.held, packed), copied


def cannot_cross(task: str, values: Any, error: Exception, what: str = "") -> FlowError:
    what = what or "a value that it uses to"
    for name, value in values.items():
        try:
            pack(value)
        except Exception:
            what = f"`{name}` ({type(value).__name__}) to"
            break
    return FlowError(
        f'task "{task}" cannot send {what} another process: {str(error).rstrip(".")}. '
        "Keep that value inside the task, or run the task on the thread lane."
    )


def settle(job: Job, outcome: Outcome, copied: list[Any]) -> list[Any]:
    """Give the job its outcome, and return the values of its pieces.

    Copies of classes and functions turn back into the originals.
    """
    job.cpu, job.told_to_stop, job.trace = outcome.cpu, outcome.told_to_stop, outcome.trace
    try:
        pieces = [unpack(piece, copied.__getitem__)[0] for piece in outcome.pieces]
        result = _fill(unpack(outcome.result, copied.__getitem__), pieces)
    except Exception as error:
        raise cannot_cross(job.task, {}, error, "its result back from") from None
    if outcome.trace:
        job.error = result
    else:
        job.value = result
    return pieces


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
            self._send(event)

    def started(self, job: Job, event: Started) -> None:
        event.where = f"process {os.getpid()}"
        self.post(event)

    def finished(self, job: Job) -> None:
        """`carry_out` returns the outcome instead."""


def carry_out(order: Order, host: RemoteHost, pieces: Sequence[Packed] | None = None) -> Outcome:
    """Run an order. Given its pieces, even none, it answers in pieces too."""
    job = Job(host, order.task, order.number)
    job.held = order.held
    known: dict[int, object] = {}
    routing.acquire()
    try:
        try:
            parts = [unpack(part) for part in (order.call, *(pieces or ()))]
        except Exception as error:
            raise cannot_cross(job.task, {}, error) from None
        job.fn, job.args = _fill(parts[0][0], [value for value, _ in parts[1:]])
        copied = [definition for _, definitions in parts for definition in definitions]
        known = {id(definition): index for index, definition in enumerate(copied)}
        _route_display()
        Context().run(job.call)
        if job.error is None:
            try:
                value, large = (job.value, []) if pieces is None else _split(job.value, known)
                return Outcome(pack(value, known), "", job.cpu, job.told_to_stop, large)
            except Exception as error:
                raise cannot_cross(job.task, {}, error, "its result back from") from None
    except Exception as error:
        job.error = error
    finally:
        job.over = True
        routing.release()
    trace = user_traceback(job.error)
    return Outcome(_pack_error(job.error, known), trace, job.cpu, job.told_to_stop)


def is_small(value: Any) -> bool:
    """Whether a value is plainly not worth a piece."""
    if type(value) in (str, bytes):
        return len(value) < LARGE
    return type(value) in ATOMS


def _split(result: Any, known: dict[int, object]) -> tuple[Any, list[Packed]]:
    pieces: list[Packed] = []
    slots: dict[int, Slot] = {}

    def set_aside(value: Any) -> Any:
        if id(value) not in slots and not is_small(value):
            piece = pack_piece(value, known)[0]
            if piece.size >= LARGE:
                slots[id(value)] = Slot(len(pieces))
                pieces.append(piece)
        return slots.get(id(value), value)

    return swap(result, set_aside), pieces


def _pack_error(error: BaseException, known: dict[int, object]) -> Packed:
    try:
        pickle.loads(pack(error).data)  # many errors can be written but not read back
        return pack(error, known)
    except Exception:
        stopped = isinstance(error, Stopped)
        return pack(Stopped(str(error)) if stopped else RuntimeError(summary(error)))


def display(*values: object, metadata: dict[str, Any] | None = None, **options: Any) -> None:
    """IPython's `display`, for a process that has no shell."""
    with unobserved():
        from IPython.core.formatters import DisplayFormatter
        from IPython.core.pylabtools import print_figure

    for value in values:
        if hasattr(value, "savefig"):
            show({"text/plain": repr(value), "image/png": print_figure(value)}, metadata)  # type: ignore[no-untyped-call]
        else:
            data, own = DisplayFormatter().format(value)  # type: ignore[no-untyped-call]
            show(data, own | (metadata or {}))


def _route_display() -> None:
    vars(sys.modules["builtins"]).setdefault("display", display)
