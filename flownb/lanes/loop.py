"""The async lane: one lasting event loop on its own thread, or the caller's loop.

The loop outlives runs, because a queue or client made on one loop breaks on another.
"""

import asyncio
import contextvars
import inspect
import os
import threading
import types
from collections import deque
from collections.abc import Coroutine, Generator
from contextlib import closing, suppress
from functools import cache
from time import perf_counter, thread_time
from typing import Any, cast

import nest_asyncio

from flownb.engine.context import current, unobserved
from flownb.engine.events import Noted
from flownb.lanes.job import Job

BLOCKING_SECONDS = 0.1
BLOCKED_THE_LOOP = "blocked the event loop"


def _nestable_loop() -> asyncio.AbstractEventLoop:
    """A loop on which a task may call `run_until_complete`, as much notebook code does."""
    # nest-asyncio patches the loop's class, so a class of our own keeps it from all other loops.
    base = getattr(asyncio, "ProactorEventLoop", asyncio.SelectorEventLoop)
    loop: Any = type("NestableLoop", (base,), {})()
    nest_asyncio._patch_loop(loop)
    nested = loop.run_until_complete

    def run_until_complete(future: Any) -> Any:
        outer = asyncio.current_task(loop)
        if outer is None:
            return nested(future)
        asyncio._leave_task(loop, outer)
        try:
            return nested(future)
        finally:
            asyncio._enter_task(loop, outer)

    loop.run_until_complete = run_until_complete
    return cast(asyncio.AbstractEventLoop, loop)


class AsyncLane:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._arrivals: deque[tuple[Job, contextvars.Context]] = deque()
        self._called = False
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds them only weakly

    def submit(self, job: Job, context: contextvars.Context) -> None:
        self._arrivals.append((job, context))
        if asyncio._get_running_loop() is self.loop:
            self._launch()
        elif not self._called:
            self._called = True
            self.loop.call_soon_threadsafe(self._launch)

    def _launch(self) -> None:
        self._called = False
        while self._arrivals:
            job, context = self._arrivals.popleft()
            self._tasks.add(self.loop.create_task(self._run(job), context=context))

    async def _run(self, job: Job) -> None:
        task = asyncio.current_task()
        assert task is not None
        job.kill = lambda: _cancel(task)
        if not job.over:
            current.set(job)
            job.begin("event loop")
            try:
                job.value = await _measured(job)
            except BaseException as error:
                job.error = error
            if job.flush:
                job.flush()
        job.kill = None
        self._tasks.discard(task)
        job.host.finished(job)


def _cancel(task: asyncio.Task[None]) -> None:
    task.get_loop().call_soon_threadsafe(task.cancel)


async def _invoke(job: Job) -> Any:
    value = job.fn(*job.args)
    return await value if inspect.iscoroutine(value) else value


@types.coroutine
def _measured(job: Job) -> Generator[Any, Any, Any]:
    """Time each stretch between two awaits, since the loop's thread is shared by all tasks."""
    coroutine = _invoke(job)
    advance: Any = coroutine.send
    message = None
    named = False
    while True:
        wall, cpu = perf_counter(), thread_time()
        try:
            awaited = advance(message)
        except StopIteration as stop:
            return stop.value
        finally:
            job.cpu += thread_time() - cpu
            held = perf_counter() - wall
            if held > BLOCKING_SECONDS and not named:
                named = True
                note = f"{BLOCKED_THE_LOOP} for {held:.2f} s"
                job.host.post(Noted(job.host.now(), job.task, note))
        try:
            advance, message = coroutine.send, (yield awaited)
        except BaseException as error:
            advance, message = coroutine.throw, error


_starting = threading.Lock()


def shared_lane() -> AsyncLane:
    with _starting, unobserved():
        return _start(os.getpid())


@cache
def _start(pid: int) -> AsyncLane:
    loop = _nestable_loop()
    thread = threading.Thread(target=_keep_running, args=(loop,), name="event loop", daemon=True)
    contextvars.Context().run(thread.start)
    return AsyncLane(loop)


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    # One task's `loop.stop()`, or `sys.exit()` in a sub-task, must not end everyone's loop.
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def on_shared_loop() -> bool:
    return type(asyncio._get_running_loop()).__name__ == "NestableLoop"


def run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Finish a coroutine from plain code, in a lane that has no loop of its own."""
    if asyncio._get_running_loop() is None:
        with unobserved():  # a new loop opens a pair of sockets
            runner = asyncio.Runner()
            runner.get_loop()
        with closing(runner):
            return runner.run(coroutine, context=contextvars.copy_context())
    # A kernel's main thread is already inside a loop.
    loop = shared_lane().loop
    if on_shared_loop():
        return loop.run_until_complete(coroutine)
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        future.cancel()
