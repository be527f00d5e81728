"""The stepper: a driver that decides, in the event loop's stead, which task takes the next step.

A *step* is what a coroutine does between two awaits that suspend it, or the whole of a task in
another lane. The run is a real one on the async lane's own loop, since locks and queues belong to
the loop that first waited on them. It all happens inside one callback of that loop, during which
whatever the tasks ask of the loop comes to us instead.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import Context, copy_context
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import Any, NamedTuple, NoReturn

from flownb.engine import events as ev
from flownb.engine.context import current
from flownb.engine.errors import FlowError, quoted
from flownb.engine.reasons import Code
from flownb.engine.scheduler import Scheduler
from flownb.flow.driver import Driver
from flownb.flow.functions import REMOTE
from flownb.flow.work import Work
from flownb.lanes import threads
from flownb.lanes.coroutines import AsyncLane
from flownb.lanes.job import Job
from flownb.lanes.loop import on_shared_loop, shared_loop
from flownb.tracing.patches import take_over_loop

MAX_STEPS = 10_000
STEP_TIMEOUT = 10.0  # seconds, for a task that is not async
_SLEEP_CALLBACK = asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]


class ReadyStep(NamedTuple):
    take: Callable[[], object]
    context: Context  # its task's, which says whose step it is once that task has begun


class Stepper(Driver):
    """A driver that asks `choose` for each next step.

    `choose` is given the number of steps that are ready, and returns an index among them.
    The first is the one that has waited longest.
    """

    def __init__(self, work: Work, choose: Callable[[int], int]) -> None:
        super().__init__(work, echo=False)
        self.steps: list[str] = []  # the task that took each
        self.deadlock = ""
        self._choose = choose
        self._loop = shared_loop()
        self._ready: list[ReadyStep] = []
        self._calls: deque[Callable[[], object]] = deque()  # all else, which is done between steps
        self._timers: list[tuple[float, int, asyncio.Handle]] = []
        self._serials = count()
        self._clock = 0.0  # when the last timer fell due
        self._polling: list[tuple[str, asyncio.Handle]] = []  # tasks in `async with uses()`
        self._unsupported: FlowError | None = None
        # With a fixed seed, so that retries come back in the same order every time.
        self.scheduler = Scheduler(work.options.workers, fail_fast=work.options.fail_fast)
        self.wake_owner = lambda call: self._calls.append(call) if call else None
        self.lanes = {"async": AsyncLane(self._loop).submit}
        self.lanes |= dict.fromkeys(("sync", "thread"), self._submit_as_one_step)
        self.lanes |= {lane: partial(self._submit_remote, lane) for lane in REMOTE}

    def run(self) -> None:
        if on_shared_loop():
            raise FlowError("`explore` needs the event loop to itself. Call it outside any task.")
        done: Future[None] = Future()
        self._loop.call_soon_threadsafe(self._take_over, done)
        done.result()

    def _take_over(self, done: Future[None]) -> None:
        loop, here = self._loop, threading.get_ident()
        threadsafe = loop.call_soon_threadsafe

        def call_from_anywhere(*args: Any, **options: Any) -> asyncio.Handle:
            ours = threading.get_ident() == here or getattr(current.get(), "host", None) is self
            return (self._call_soon if ours else threadsafe)(*args, **options)

        ours: dict[str, Any] = {
            "call_soon": self._call_soon,
            "call_soon_threadsafe": call_from_anywhere,
            "call_at": self._call_at,
            "run_in_executor": self._run_in_executor,
        }
        for name in ("create_connection", "getaddrinfo", "subprocess_exec", "subprocess_shell"):
            ours[name] = partial(self._reject, "waits for the network or a subprocess")
        ours["run_until_complete"] = partial(self._reject, "runs an event loop of its own")
        patches = take_over_loop(loop, ours)
        try:
            self.open()
            self._take_steps()
            outcome: BaseException | None = self._unsupported
        except BaseException as error:
            outcome = error
        patches.undo()
        if outcome:
            done.set_exception(outcome)
        else:
            done.set_result(None)

    def _take_steps(self) -> None:
        try:
            # Once a failure has halted the run, the order of the cleaning up is of no interest.
            while self._advance() and not (self._unsupported or self.scheduler.halted):
                if len(self.steps) >= MAX_STEPS:
                    raise FlowError(
                        f"one order took more than {MAX_STEPS:,} steps. Make the example smaller."
                    )
                self._take(self._ready.pop(self._choose(len(self._ready))))
            if self.state == "running" and not self.scheduler.halted:
                tasks = self.scheduler.tasks.items()
                stuck = quoted(name for name, task in tasks if task.state == "active")
                self.deadlock = Code.DEADLOCK(f"nothing can wake {stuck}")
                self.note("", self.deadlock)
        finally:
            self.stop(now=True)
            for _ in range(MAX_STEPS):  # cancelled tasks clean up, and release their locks
                if not self._advance():
                    break
                self._ready.pop(0).take()

    def _advance(self) -> bool:
        """Do all that is not a step, and return whether a step is ready.

        Time passes only when no step can be taken.
        """
        while True:
            while self._calls:
                self._calls.popleft()()
            if self._polling and self._wake_pollers():
                continue
            if self._ready or not self._timers or self.state != "running":
                return bool(self._ready)
            self._clock, _, handle = heappop(self._timers)
            _run(handle)

    def _take(self, step: ReadyStep) -> None:
        if job := step.context.get(current):
            self.log.append(ev.Resumed(self.now(), job.task, ""))
        step.take()
        job = step.context.get(current)
        self.steps.append(job.task if job else "")
        if job and not job.over:
            self.log.append(ev.Idled(self.now(), job.task, ""))

    def _wake_pollers(self) -> bool:
        """Wake the tasks whose resource is free. Were each poll a step, orders would be endless."""
        resources, polling, self._polling = self.scheduler.resources, self._polling, []
        for task, handle in polling:
            resource, slots = resources.wants.get(task, ("", 1))
            holders = resources.holders.get(resource, ())
            if sum(resources.wants.get(n, ("",))[0] != resource for n in holders) < slots:
                _run(handle)
            else:
                self._polling.append((task, handle))
        return len(self._polling) < len(polling)

    def _call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        context = copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self._loop, context)
        if isinstance(getattr(callback, "__self__", None), asyncio.Task) and (
            getattr(callback, "__name__", "") != "cancel"
        ):
            self._ready.append(ReadyStep(partial(_run, handle), context))
        else:
            self._calls.append(partial(_run, handle))
        return handle

    def _call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        handle, job = asyncio.TimerHandle(when, callback, args, self._loop, context), current.get()
        if callback is not _SLEEP_CALLBACK:
            delay = round(when - self._loop.time(), 2)  # so that equal time-outs keep their order
            heappush(self._timers, (self._clock + delay, next(self._serials), handle))
        elif job and job.task in self.scheduler.resources.wants:
            self._polling.append((job.task, handle))
        else:  # a sleep stands for any wait, and may end before or after any other
            self._calls.append(partial(_run, handle))
        return handle

    def _run_in_executor(self, executor: object, fn: Any, *args: Any) -> "asyncio.Future[Any]":
        future = self._loop.create_future()
        try:
            settle = partial(future.set_result, self._call_with_timeout(partial(fn, *args)))
        except Exception as error:
            settle = partial(future.set_exception, error)
        self._calls.append(lambda: future.done() or settle())
        return future

    def _submit_as_one_step(self, job: Job, context: Context) -> None:
        def take() -> None:
            self._call_with_timeout(partial(context.run, job.call))
            self.finished(job)

        self._ready.append(ReadyStep(take, context))

    def _call_with_timeout(self, call: Callable[[], Any]) -> Any:
        """Call on another thread, so that a call that never returns cannot hang the loop."""
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

        threads.pool.submit(run)
        if wait([future], STEP_TIMEOUT).done:
            return future.result()
        self._unsupported = FlowError(
            f"a call that is not async took more than {STEP_TIMEOUT:g} s. `explore` runs such a "
            "call as one step, so it cannot wait for another task: write it with `async def`."
        )
        return None

    def _submit_remote(self, lane: str, job: Job, context: Context) -> None:
        try:
            self._reject(f"runs in the {lane} lane")
        except FlowError as error:
            job.error = error
        self.finished(job)

    def _reject(self, what: str, *args: Any, **options: Any) -> NoReturn:
        self._unsupported = FlowError(
            f"`explore` cannot order a task that {what}. Stand in for the slow part with "
            "`await asyncio.sleep(…)`."
        )
        raise self._unsupported

    def wake_at(self, at: float) -> None:
        def tick() -> None:
            self.skip_to(at)
            self.post(ev.Tick(max(at, self.now()), ""))

        self._call_at(self._loop.time() + at - self.now(), tick)


def _run(handle: asyncio.Handle) -> None:
    if not handle.cancelled():
        handle._run()
