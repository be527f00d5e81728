"""Waiting from inside a task: for a bookmark's value, or for a resource."""

import inspect
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import xxhash

from flownb.db.folder import prepare, store_folder
from flownb.engine import events as ev
from flownb.engine.context import Host, current, observer, unobserved
from flownb.engine.errors import FlowError, TaskError, quoted, suggest
from flownb.engine.graph import Node
from flownb.engine.reasons import Code
from flownb.flow.interrupts import held, shielded
from flownb.flow.options import claim
from flownb.lanes.job import Job, awaited

if TYPE_CHECKING:
    from concurrent.futures import Future

POLL_SECONDS = 0.005
PYPLOT, LIMIT = "pyplot", "the limit of "  # resources that concern no other process
private_locks: ContextVar[dict[str, Any] | None] = ContextVar("flownb.locks", default=None)
"""Set by an experiment, whose locks are to concern nothing outside it."""
_per_thread = threading.local()


class Bookmarks:
    def __init__(self, driver: Host) -> None:
        self._driver = driver
        self.on_first: Callable[[], None] | None = None  # called when the first one opens
        self._lock = threading.Lock()
        self._open: dict[str, tuple[str, Future[Any]]] = {}
        self._answered: dict[str, tuple[Future[Any], object]] = {}

    async def wait(self, job: Job, name: str) -> Any:
        import asyncio
        from concurrent.futures import Future

        driver, kill = self._driver, job.kill
        future: Future[Any] = Future()
        with self._lock:
            if name in self._open:
                raise TaskError(
                    f'task "{self._open[name][0]}" already waits at a bookmark named "{name}". '
                    "Give each open bookmark a name of its own."
                )
            self._open[name] = (job.task, future)
            job.kill = kill or future.cancel  # type: ignore[assignment]
            driver.post(ev.Idled(driver.now(), job.task, name))  # before anyone can answer
            announce, self.on_first = self.on_first, None
        if announce:
            announce()
        try:
            if job.over:
                future.cancel()
            return await asyncio.wrap_future(future)
        finally:
            job.kill = kill
            with self._lock:
                if self._open.get(name) == (job.task, future):  # it gave up waiting
                    del self._open[name]
                    driver.post(ev.Resumed(driver.now(), job.task, name))

    def resume(self, name: str, value: object) -> None:
        with self._lock:
            if name not in self._open:
                others = quoted(self._open) or "none"
                hint = suggest(name, self._open) or f" Open now: {others}."
                raise FlowError(f'no task waits at a bookmark named "{name}".{hint}')
            task, future = self._open.pop(name)
            self._answered[name] = (future, value)
        self._driver.post(ev.Resumed(self._driver.now(), task, name))

    def release(self, name: str) -> None:
        """Let a task go on, now that the scheduler has given it its worker back."""
        future, value = self._answered.pop(name, (None, None))
        if future and future.set_running_or_notify_cancel():
            future.set_result(value)


async def bookmark(name: str) -> Any:
    """Idle, holding no worker, until `run.resume_bookmark(name, value)`. Returns that value."""
    job = current.get()
    bookmarks = getattr(job and job.host, "bookmarks", None)
    if bookmarks is None:
        raise FlowError(
            f'bookmark "{name}" is awaited outside a task, or in another process. '
            "Await it in a task on the async lane."
        )
    if seen := observer.get():
        seen.outside(Code.WAITS_AT_BOOKMARK())
    return await bookmarks.wait(job, name)


class uses:
    """Hold resources for a `with` or `async with` block, against other tasks and processes.

    `uses("api:4")` admits four holders at once. Several resources are taken all or none.
    """

    def __init__(self, resource: str, *more: str, declared: bool = False) -> None:
        self._slots = dict(sorted(map(claim, (resource, *more))))
        self._task = current.get()
        self._declared = declared  # the scheduler has already counted them
        self._locks: dict[str, Any] = {}
        self._held_there: list[str] = []  # by the thread that has taken its locks
        self._wanted = ""  # what the scheduler has been told that it waits for

    def __enter__(self) -> None:
        try:
            while not self._try():
                if _held_here().count(self._wanted) >= self._slots[self._wanted]:
                    raise TaskError(
                        f"`{self._wanted}` is held by another task on this thread, which cannot go "
                        "on while this one waits. In an async task, write `async with uses(…)`."
                    )
                time.sleep(POLL_SECONDS)
        except BaseException:  # an interrupt, perhaps just as it got its turn
            self.__exit__()
            raise

    async def __aenter__(self) -> None:
        import asyncio

        try:
            while not self._try():
                await asyncio.sleep(POLL_SECONDS)
        except BaseException:
            self.__exit__()
            raise

    @shielded
    def __exit__(self, *error: object) -> None:
        with held(), unobserved():
            if not self._declared:
                for name in filter(None, (*self._locks, self._wanted)):
                    self._tell("frees", name)
            if self._task:
                self._task.held = self._task.held.difference(self._locks)
            if isinstance(self._task, Job):
                self._task.holding -= {self}
            self._wanted = ""
            for name in self._locks.keys() & self._held_there:
                self._held_there.remove(name)
            self._release()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()

    def _try(self) -> bool:
        task = self._task = current.get()
        missing = [name for name in self._slots if not (task and name in task.held)]
        if missing and task and task.over:
            raise FlowError(f"cancelled while it waited for `{self._wanted or missing[0]}`")
        with held(), unobserved():  # an interrupt inside filelock can hang its next use
            for name in missing:
                slots = (_lock_slot(f"{slot} {name}") for slot in range(self._slots[name]))
                if lock := next(filter(None, slots), None):
                    self._locks[name] = lock
                    continue
                self._release()
                if name != self._wanted:
                    self._wanted = name
                    self._tell("wants", name)
                return False
            self._held_there = _held_here()
            self._held_there += missing
            if task:
                task.held = task.held.union(missing)
            if isinstance(task, Job):
                task.holding |= {self}
            for name in missing:
                if name == self._wanted or not self._declared:
                    self._tell("holds", name)
            self._wanted = ""
        return True

    def _release(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()

    def _tell(self, action: str, name: str) -> None:
        if task := self._task:
            task.host.post(ev.Holding(task.host.now(), task.task, name, action, self._slots[name]))


def _held_here() -> list[str]:
    """Return the resources that are held on this thread, once for each holder."""
    return vars(_per_thread).setdefault("held", [])  # type: ignore[no-any-return]


def _lock_slot(slot: str) -> Any:
    """Return this slot's lock, acquired, or None if somebody has it."""
    if (private := private_locks.get()) is not None:
        lock = private.setdefault(slot, threading.Lock())
        return lock if lock.acquire(blocking=False) else None
    from filelock import FileLock, Timeout

    path = prepare(store_folder()) / "locks" / xxhash.xxh3_128_hexdigest(slot.encode())
    lock = FileLock(path, thread_local=False, mode=0o600)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


def declared(node: Node) -> list[tuple[str, int]]:
    """Return the resources that a task's `uses=` names."""
    return [claim for claim in node.uses if not claim[0].startswith((PYPLOT, LIMIT))]


def hold_while_running(node: Node, job: Job) -> None:
    """Make a task's declared resources count against `with uses()` blocks and other runs too."""
    if shared := [f"{name}:{cap}" for name, cap in declared(node)]:
        holder = _hold_async if node.lane == "async" else _hold
        job.fn = partial(holder, shared, job.fn)


def _hold(resources: list[str], fn: Callable[..., Any], *args: Any) -> Any:
    with uses(*resources, declared=True):
        value = fn(*args)
        return awaited(value) if inspect.iscoroutine(value) else value


async def _hold_async(resources: list[str], fn: Callable[..., Any], *args: Any) -> Any:
    async with uses(*resources, declared=True):
        value = fn(*args)
        return await value if inspect.iscoroutine(value) else value
