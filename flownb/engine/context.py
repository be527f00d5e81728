"""What running task code can find out about itself, in any lane."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from flownb.engine.events import Event


class Host(Protocol):
    """The run, as seen from one of its tasks."""

    stopping: bool

    def now(self) -> float: ...
    def post(self, event: Event) -> None: ...


class Attempt:
    """One try at one task. Defaults live on the class, as most attempts change none of them."""

    told_to_stop = False
    over = False  # ended or abandoned: what it still prints belongs to no run
    is_live = False  # its output is shown as it comes, so `flush` is heeded within a line
    held: frozenset[str] = frozenset()  # resources, so that asking again does not deadlock
    flush: Callable[[], None] | None = None  # sends the output that is still buffered

    def __init__(self, host: Host, task: str, number: int) -> None:
        self.host = host
        self.task = task
        self.number = number


current: ContextVar[Attempt | None] = ContextVar("flownb.attempt", default=None)
observer: ContextVar[Any] = ContextVar("flownb.observer", default=None)
"""Collects what the running code touches. Like `current`, it follows a task into its threads."""
run_guard: ContextVar[Callable[[], None] | None] = ContextVar("flownb.run_guard", default=None)
"""Called before a run opens. Whoever only looks at a file sets it, to refuse runs."""


class CancelScope:
    """A stop, passed on to all that subscribe: first as a request, and perhaps then for now."""

    def __init__(self) -> None:
        self.requested = False
        self.now = False
        self._lock = threading.RLock()
        self._subscribers: list[Callable[..., None]] = []

    def cancel(self, *, now: bool) -> None:
        with self._lock:
            if self.requested and self.now >= now:
                return
            self.requested, self.now = True, now
            for stop in self._subscribers:
                stop(now=now)

    def subscribe(self, stop: Callable[..., None]) -> None:
        """Have `stop(now=…)` called once for each stage, also for one that has passed."""
        with self._lock:
            self._subscribers.append(stop)
            if self.requested:
                stop(now=self.now)


@contextmanager
def unobserved() -> Iterator[None]:
    """Keep what flownb does for itself inside a task out of the task's trace."""
    token = observer.set(None)
    try:
        yield
    finally:
        observer.reset(token)


def stop_requested() -> bool:
    """Whether the task should leave at its next safe point.

    A task that was told so ends as `stopped`, and its partial result is not kept.
    """
    running = current.get()
    if running is None or not (running.host.stopping or running.over):
        return False
    running.told_to_stop = True
    return True


def attempt() -> int:
    """Return which try this is, counting from 1."""
    running = current.get()
    return running.number if running else 1
