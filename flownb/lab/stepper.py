"""The stepper: a driver that decides, in the event loop's stead, which task takes the next step.

A *step* is what a coroutine does between two awaits that suspend it, the firing of a timer, or a
whole call on a thread. The run is a real one on the async lane's own loop, since locks and queues
belong to the loop that first waited on them. It all happens inside one callback of that loop,
during which whatever the tasks ask of the loop comes to us instead.

The scheduler would give a declared resource to the first task in line. So it is not told of them,
and a task's first step waits for its resources here, where any of those that wait may be chosen.
"""

import asyncio
import copy
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import Context, copy_context
from functools import partial
from itertools import count
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from flownb.engine import events as ev
from flownb.engine.claims import Claims, Line
from flownb.engine.context import current
from flownb.engine.errors import FlowError, quoted
from flownb.engine.graph import Node
from flownb.engine.reasons import Code, code_of
from flownb.engine.scheduler import OPEN, Scheduler
from flownb.flow.driver import Driver
from flownb.flow.functions import REMOTE
from flownb.flow.options import RunOptions
from flownb.flow.waits import declared
from flownb.flow.work import Work
from flownb.lanes import threads
from flownb.lanes.coroutines import AsyncLane
from flownb.lanes.job import Job
from flownb.lanes.loop import on_shared_loop, shared_loop
from flownb.tracing.patches import OUTPUT, before_starting_threads, take_over_loop
from flownb.values.libraries import READS_THE_DATE, is_local_file

MAX_STEPS = 10_000
STEP_TIMEOUT = 10.0  # seconds, for a task that is not async
_CLOCKS = READS_THE_DATE | {
    c + unit for c in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")
}
_LOOP_CLOCK = asyncio.BaseEventLoop.time.__code__
_SLEEP_CALLBACK = asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]
_TIME_OUT_MODULES = ("asyncio.tasks", "asyncio.timeouts")  # of `wait_for`, `wait` and `timeout`


Strand = tuple[str | int, ...]
"""Whose step it is: the branches that hold the task, the task, and then its sub-tasks."""


class ReadyStep(NamedTuple):
    take: Callable[[], bool | None]  # true if it was on a thread, with other steps ready
    context: Context  # its task's, which says whose step it is once that task has begun
    strand: Strand
    timer: asyncio.Handle | None = None
    may_go: Callable[[], bool] = lambda: True


class UndeclaredClaims(Claims):
    """The scheduler's claims, without those that `uses=` declares."""

    def line_for(self, node: Node) -> Line:
        own, node = declared(node), copy.copy(node)
        node.uses = tuple(claim for claim in node.uses if claim not in own)
        return super().line_for(node)


class StepperScheduler(Scheduler):
    """A scheduler that leaves declared resources to the stepper."""

    def __init__(self, options: RunOptions) -> None:
        # With its fixed seed, so that retries come back in the same order every time.
        super().__init__(fail_fast=options.fail_fast)
        self.resources = UndeclaredClaims(options.workers, cpus=1)

    def _start_ready(self) -> None:
        super()._start_ready()
        # A sync task that may have to wait for a resource holds nobody back meanwhile.
        while self._sync and self._has_rival(self.tasks[self._sync].node):
            self._sync = ""
            super()._start_ready()

    def _has_rival(self, node: Node) -> bool:
        others = [t.node for t in self.tasks.values() if t.state in OPEN and t.node is not node]
        return any(
            self.resources.in_hands(name) or any(name in dict(other.uses) for other in others)
            for name, _ in declared(node)
        )


class Stepper(Driver):
    """A driver that asks `choose` for each next step.

    `choose` is given the strands of the steps that are ready, and returns an index among them.
    The first is the one that has waited longest.
    """

    def __init__(self, work: Work, choose: Callable[[list[Strand]], int]) -> None:
        super().__init__(work, echo=False)
        self.steps: list[str] = []  # the task that took each
        self.deadlock = ""
        self.untested = ""  # why real runs may go in a way that no order of steps does
        self._timed_out: list[str] = []  # the tasks in which one of asyncio's time-outs fired
        self._has_threads = False  # that tasks started for themselves
        self._choose = choose
        self._loop = shared_loop()
        self._ready: list[ReadyStep] = []
        self._calls: deque[Callable[[], object]] = deque()  # all else, which is done between steps
        self._strand: Strand = ()  # of the step that is being taken
        self._strands: dict[object, Strand] = {}  # by asyncio's task
        self._serials = count()
        self._tick: asyncio.Handle | None = None  # the scheduler's timer
        self._polling: list[tuple[str, asyncio.Handle]] = []  # tasks in `async with uses()`
        self._unsupported: FlowError | None = None
        self.scheduler = StepperScheduler(work.options)
        self.wake_owner = lambda call: self._calls.append(call) if call else None
        self._async_lane = AsyncLane(self._loop)
        self.lanes = {"async": partial(self._submit, self._begin_coroutine)}
        self.lanes |= dict.fromkeys(("sync", "thread"), partial(self._submit, self._call_whole))
        self.lanes |= dict.fromkeys(REMOTE, self._submit_remote)

    def timed_out(self) -> tuple[str, ...]:
        """Return the task of each time-out that has fired: in its own code, or its `timeout=`."""
        ends = (event for event in self.log if isinstance(event, ev.Retrying | ev.Ended))
        return (*self._timed_out, *(e.task for e in ends if code_of(e.reason) is Code.TIMED_OUT))

    def run(self) -> None:
        if on_shared_loop():
            raise FlowError("`explore` needs the event loop to itself. Call it outside any task.")
        done: Future[None] = Future()
        self._loop.call_soon_threadsafe(_fulfil, done, self._take_over)
        done.result()
        if self._unsupported:
            raise self._unsupported

    def _take_over(self) -> None:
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
        OUTPUT.acquire()  # which also replaces `Thread.start`, and must do so beneath us
        patches = [take_over_loop(loop, ours), before_starting_threads(self._thread_starts)]
        try:
            self.open()
            self._take_steps()
        finally:
            for each in patches:
                each.undo()
            OUTPUT.release()

    def _take_steps(self) -> None:
        try:
            # Once a failure has halted the run, the order of the cleaning up is of no interest.
            while (ready := self._advance()) and not (self._unsupported or self.scheduler.halted):
                if len(self.steps) >= MAX_STEPS:
                    raise FlowError(
                        f"one order took more than {MAX_STEPS:,} steps. Make the example smaller."
                    )
                self._take(
                    self._ready.pop(ready[self._choose([self._ready[n].strand for n in ready])])
                )
            if self.state == "running" and not self.scheduler.halted:
                tasks = self.scheduler.tasks.items()
                stuck = quoted(name for name, task in tasks if task.state == "active")
                if self._has_threads:
                    self._unsupported = FlowError(
                        f"`explore` cannot order {stuck}, which waits for a thread of its own. "
                        "Use `await asyncio.to_thread(…)`."
                    )
                self.deadlock = Code.DEADLOCK(f"nothing can wake {stuck}")
                self.note("", self.deadlock)
        finally:
            self.stop(now=True)
            for _ in range(MAX_STEPS):  # cancelled tasks clean up, and release their locks
                if not (ready := self._advance()):
                    break
                self._ready.pop(ready[0]).take()

    def _advance(self) -> list[int]:
        """Do all that is not a step, and return the places of the steps that may be taken."""
        while True:
            while self._calls:
                self._calls.popleft()()
            if self._polling and self._wake_pollers():
                continue
            is_over = self.state != "running"
            self._ready = [
                step
                for step in self._ready
                if not (step.timer and (is_over or step.timer.cancelled()))
            ]
            ready = [place for place, step in enumerate(self._ready) if step.may_go()]
            if ready or is_over or not self._tick:
                return ready
            _run(self._tick)

    def _take(self, step: ReadyStep) -> None:
        job = step.context.get(current)
        if job and not job.over:
            self.log.append(ev.Resumed(self.now(), job.task, ""))
        self._strand = step.strand
        profiler = sys.getprofile()
        sys.setprofile(self._notice_clock)
        try:
            had_company = step.take()
        finally:
            sys.setprofile(profiler)
        job = step.context.get(current)
        self.steps.append(job.task if job else "(timer)")
        if had_company:
            self.untested = self.untested or (
                f'"{self.steps[-1]}" runs on a thread beside other work, which can overtake it '
                "between any two of its lines. As an `async def`, it is tested at each `await`"
            )
        if job and not job.over:
            self.log.append(ev.Idled(self.now(), job.task, ""))

    def _notice_clock(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "c_call" and callee.__name__ in _CLOCKS:
            caller = frame.f_back if frame.f_code is _LOOP_CLOCK else frame
            if caller and is_local_file(caller.f_code.co_filename):
                self.untested = "a task reads the clock, but sleeps take no time here"

    def _thread_starts(self) -> None:
        job = current.get()
        if job and job.host is self:
            self._has_threads = True
            self.untested = f'"{job.task}" starts threads of its own'

    def _wake_pollers(self) -> bool:
        """Wake the tasks whose resource is free. Were each poll a step, orders would be endless."""
        resources, polling, self._polling = self.scheduler.resources, self._polling, []
        for task, handle in polling:
            resource, slots = resources.wants.get(task, ("", 1))
            if len(resources.in_hands(resource)) < slots:
                _run(handle)
            else:
                self._polling.append((task, handle))
        return len(self._polling) < len(polling)

    def _call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        context = copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self._loop, context)
        task = getattr(callback, "__self__", None)
        if isinstance(task, asyncio.Task) and getattr(callback, "__name__", "") != "cancel":
            strand = self._strands.setdefault(task, (*self._strand, next(self._serials)))
            self._ready.append(ReadyStep(partial(_run, handle), context, strand))
        else:
            self._calls.append(partial(_run, handle))
        return handle

    def _call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        context, job = copy_context() if context is None else context, current.get()
        handle = asyncio.TimerHandle(when, callback, args, self._loop, context)

        def fire() -> None:
            if job and getattr(callback, "__module__", "") in _TIME_OUT_MODULES:
                self._timed_out.append(job.task)
            _run(handle)

        if callback is not _SLEEP_CALLBACK:  # a time-out, which any wait may outlast
            self._ready.append(ReadyStep(fire, context, self._strand, handle))
        elif job and job.task in self.scheduler.resources.wants:
            self._polling.append((job.task, handle))
        else:  # a sleep stands for any wait, and may end before or after any other
            self._calls.append(partial(_run, handle))
        return handle

    def _run_in_executor(self, executor: object, fn: Any, *args: Any) -> "asyncio.Future[Any]":
        future = self._loop.create_future()

        def take() -> bool:
            try:
                settle = partial(future.set_result, self._call_with_timeout(partial(fn, *args)))
            except Exception as error:
                settle = partial(future.set_exception, error)
            had_company = self._has_company()
            self._calls.append(lambda: future.done() or settle())
            return had_company

        self._ready.append(ReadyStep(take, copy_context(), self._strand))
        return future

    def _has_company(self) -> bool:
        return bool(self._calls) or any(step.may_go() for step in self._ready)

    def _submit(
        self, begin: Callable[[Job, Context], bool | None], job: Job, context: Context
    ) -> None:
        """Make the job's first step, which may be taken once its declared resources are free."""
        node, resources = self._jobs[job.task][0], self.scheduler.resources
        claims = declared(node)

        def may_go() -> bool:
            return job.over or all(len(resources.in_hands(name)) < cap for name, cap in claims)

        def take() -> bool | None:
            if not job.over:
                for name, _ in claims:
                    resources.borrow(name, job.task)  # until the attempt has ended
            return begin(job, context)

        self._ready.append(ReadyStep(take, context, (*node.group, job.task), may_go=may_go))

    def _begin_coroutine(self, job: Job, context: Context) -> None:
        self._async_lane.submit(job, context)
        first = self._ready.pop()  # which the lane has just asked of the loop
        self._strand = first.strand
        first.take()

    def _call_whole(self, job: Job, context: Context) -> bool:
        self._call_with_timeout(partial(context.run, job.call))
        had_company, node = self._has_company(), self._jobs[job.task][0]
        if node.timeout and node.lane == "thread":  # which may fire before the call returns
            self._ready.append(ReadyStep(partial(self.finished, job), context, self._strand))
        else:
            self.finished(job)
        return had_company

    def _call_with_timeout(self, call: Callable[[], Any]) -> Any:
        """Call on another thread, so that a call that never returns cannot hang the loop."""
        future: Future[Any] = Future()
        threads.pool.submit(partial(_fulfil, future, call))
        if wait([future], STEP_TIMEOUT).done:
            return future.result()
        self._unsupported = FlowError(
            f"a call that is not async took more than {STEP_TIMEOUT:g} s. `explore` runs such a "
            "call as one step, so it cannot wait for another task: write it with `async def`."
        )
        return None

    def _submit_remote(self, job: Job, context: Context) -> None:
        try:
            self._reject(f"runs in the {self._jobs[job.task][0].lane} lane")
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
            self._tick = None
            self.skip_to(at)
            self.post(ev.Tick(max(at, self.now()), ""))

        if self._tick:
            self._tick.cancel()
        self._tick = handle = asyncio.Handle(tick, (), self._loop, Context())
        if self.scheduler.unfinished:  # or else it only bounds the cleaning up, and fires last
            self._ready.append(ReadyStep(partial(_run, handle), Context(), (), handle))


def _fulfil(future: Future[Any], call: Callable[[], Any]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)


def _run(handle: asyncio.Handle) -> None:
    if not handle.cancelled():
        handle._run()
