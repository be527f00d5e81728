"""A job and its outcome as bytes, for the lanes that run in another process."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from flownb.analysis.pickling import Packed, Packer, pack, unpack
from flownb.engine.errors import FlowError
from flownb.engine.events import Event, Started
from flownb.lanes.job import Job, summary, user_traceback
from flownb.lanes.output import routing, show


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


def prepare(job: Job) -> tuple[Order, list[Any]]:
    """The order to send, and the classes and functions that it carries copies of."""
    packer = Packer()
    try:
        # The list fills while the call is written, and so is complete when its own turn comes.
        packed = packer.pack((job.fn, job.args, packer.copied))
    except Exception as error:
        raise cannot_cross(job.task, job.cargo(), error) from None
    return Order(job.task, job.number, job.held, packed), packer.copied


def cannot_cross(task: str, values: Any, error: Exception, what: str = "") -> FlowError:
    what = what or "a value that it uses to"
    for name, value in values.items():
        try:
            pack(value)
        except Exception:
            what = f"`{name}` ({type(value).__name__}) to"
            break
    return FlowError(
        f'task "{task}" cannot send {what} another process: {error}. '
        "Keep that value inside the task, or run the task on the thread lane."
    )


def settle(job: Job, outcome: Outcome, copied: list[Any]) -> None:
    """Give the job its outcome. Copies of classes and functions turn back into the originals."""
    job.cpu, job.told_to_stop, job.trace = outcome.cpu, outcome.told_to_stop, outcome.trace
    result = unpack(outcome.result, copied.__getitem__)
    if outcome.trace:
        job.error = result
    else:
        job.value = result


class RemoteHost:
    """The run, as seen from another process. The receiver stamps the events with its own clock."""

    stopping = False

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


def carry_out(order: Order, host: RemoteHost) -> Outcome:
    job = Job(host, order.task, order.number)
    job.held = order.held
    known: dict[int, object] = {}
    routing.acquire()
    try:
        job.fn, job.args, copied = unpack(order.call)
        known = {id(definition): index for index, definition in enumerate(copied)}
        _route_display()
        Context().run(job.call)
        if job.error is None:
            try:
                return Outcome(pack(job.value, known), "", job.cpu, job.told_to_stop)
            except Exception as error:
                raise cannot_cross(job.task, {}, error, "its result back from") from None
    except Exception as error:
        job.error = error
    finally:
        job.over = True
        routing.release()
    trace = user_traceback(job.error)
    return Outcome(_pack_error(job.error, known), trace, job.cpu, job.told_to_stop)


def _pack_error(error: BaseException, known: dict[int, object]) -> Packed:
    try:
        pickle.loads(pack(error).data)  # many errors can be written but not read back
        return pack(error, known)
    except Exception:
        return pack(RuntimeError(summary(error)))


def display(*values: object, **options: Any) -> None:
    """IPython's `display`, for a process that has no shell."""
    from IPython.core.formatters import DisplayFormatter

    for value in values:
        if hasattr(value, "savefig"):
            from IPython.core.pylabtools import print_figure

            show({"text/plain": repr(value), "image/png": print_figure(value)})  # type: ignore[no-untyped-call]
        else:
            show(*DisplayFormatter().format(value))  # type: ignore[no-untyped-call]


def _route_display() -> None:
    vars(sys.modules["builtins"]).setdefault("display", display)
