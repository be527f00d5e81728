"""Waiting from inside a task: for a bookmark's value, or for a resource."""

import inspect
import threading
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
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


class Bookmarks:
    def __init__(self, driver: Host) -> None:
        self._driver = driver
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
    """Hold a resource for a `with` or `async with` block, against other tasks and processes.

    `uses("api:4")` admits four holders at once.
    """

    def __init__(self, resource: str, *, declared: bool = False) -> None:
        self._name, self._slots = claim(resource)
        self._task = current.get()
        self._declared = declared  # the scheduler has already counted it
        self._lock: Any = None
        self._told = ""

    def __enter__(self) -> None:
        try:
            while not self._try():
                time.sleep(POLL_SECONDS)
        except BaseException:  # an interrupt, just as it got its turn
            self.__exit__()
            raise

    async def __aenter__(self) -> None:
        import asyncio

        while not self._try():
            await asyncio.sleep(POLL_SECONDS)

    @shielded
    def __exit__(self, *error: object) -> None:
        if self._lock is not None:
            with held(), unobserved():
                self._tell("frees")
                self._lock.release()
                self._lock = None
                if self._task:
                    self._task.held -= {self._name}
                if isinstance(self._task, Job):
                    self._task.holding -= {self}

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()

    def _try(self) -> bool:
        task = self._task = current.get()
        if task and self._name in task.held:
            return True
        if task and task.over:
            raise FlowError(f"cancelled while it waited for `{self._name}`")
        with held(), unobserved():  # an interrupt inside filelock can hang its next use
            from filelock import FileLock, Timeout

            folder = prepare(store_folder()) / "locks"
            for slot in range(self._slots):
                digest = xxhash.xxh3_128_hexdigest(f"{slot} {self._name}".encode())
                lock = FileLock(folder / digest, thread_local=False, mode=0o600)
                try:
                    lock.acquire(blocking=False)
                except Timeout:
                    continue
                self._lock = lock
                if task:
                    task.held |= {self._name}
                if isinstance(task, Job):
                    task.holding |= {self}
                self._tell("holds")
                return True
        self._tell("wants")
        return False

    def _tell(self, action: str) -> None:
        task = self._task
        counted = self._declared and action != "wants" and self._told != "wants"
        if task and action != self._told and not counted:
            task.host.post(ev.Holding(task.host.now(), task.task, self._name, action, self._slots))
        self._told = action


def hold_while_running(node: Node, job: Job) -> None:
    """Make a task's declared resources count against `with uses()` blocks and other runs too."""
    shared = sorted(
        f"{name}:{cap}" for name, cap in node.uses if not name.startswith((PYPLOT, LIMIT))
    )
    if shared:
        holder = _hold_async if node.lane == "async" else _hold
        job.fn, job.args = holder, (shared, job.fn, job.args)


def _hold(resources: list[str], fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    with ExitStack() as stack:
        for resource in resources:
            stack.enter_context(uses(resource, declared=True))
        value = fn(*args)
        return awaited(value) if inspect.iscoroutine(value) else value


async def _hold_async(resources: list[str], fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    async with AsyncExitStack() as stack:
        for resource in resources:
            await stack.enter_async_context(uses(resource, declared=True))
        value = fn(*args)
        return await value if inspect.iscoroutine(value) else value
