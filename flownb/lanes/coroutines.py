"""The async lane: jobs run as coroutines, on the shared event loop or on the caller's."""

import asyncio
import contextvars
import inspect
import types
from collections import deque
from collections.abc import Callable, Generator
from functools import cache
from time import perf_counter, thread_time
from typing import Any

from flownb.engine.context import current
from flownb.engine.events import Noted
from flownb.engine.reasons import Code
from flownb.lanes.job import Job
from flownb.lanes.loop import shared_loop

BLOCKING_SECONDS = 0.1
Step = Callable[[Callable[[Any], Any], Any], Any]


class AsyncLane:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._pending: deque[tuple[Job, contextvars.Context]] = deque()
        self._scheduled = False
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds them only weakly

    def submit(self, job: Job, context: contextvars.Context) -> None:
        self._pending.append((job, context))
        if asyncio._get_running_loop() is self.loop:
            self._launch()
        elif not self._scheduled:
            self._scheduled = True
            self.loop.call_soon_threadsafe(self._launch)

    def _launch(self) -> None:
        self._scheduled = False
        while self._pending:
            job, context = self._pending.popleft()
            self._tasks.add(self.loop.create_task(self._run(job), context=context))

    async def _run(self, job: Job) -> None:
        task = asyncio.current_task()
        assert task is not None
        job.kill = lambda: _cancel(task)
        if not job.over:
            current.set(job)
            job.begin("event loop")
            try:
                job.value = await stepwise(_invoke(job), _measuring(job))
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


def _measuring(job: Job) -> Step:
    reported = False

    def step(advance: Callable[[Any], Any], message: Any) -> Any:
        nonlocal reported
        wall, cpu = perf_counter(), thread_time()
        try:
            return advance(message)
        finally:
            job.cpu += thread_time() - cpu
            if (held := perf_counter() - wall) > BLOCKING_SECONDS and not reported:
                reported = True
                job.host.post(Noted(job.host.now(), job.task, Code.BLOCKED_LOOP(held)))

    return step


@types.coroutine
def stepwise(coroutine: Any, step: Step) -> Generator[Any, Any, Any]:
    """Have `step` run each stretch between two awaits, as all tasks share the loop's thread."""
    advance, message = coroutine.send, None
    while True:
        try:
            awaited = step(advance, message)
        except StopIteration as stop:
            return stop.value
        try:
            advance, message = coroutine.send, (yield awaited)
        except BaseException as error:
            advance, message = coroutine.throw, error


_lane_on = cache(AsyncLane)


def shared_lane() -> AsyncLane:
    return _lane_on(shared_loop())
