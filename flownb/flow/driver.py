"""Joins the scheduler to the lanes and to a `Work`.

There is no scheduling thread. Whoever has news puts it in the inbox and, if nobody else is doing
so, drains the inbox: it steps the scheduler and carries out its commands. The thread that ends a
task thus starts the next, and nobody ever waits for a lock. Only `sync` tasks go to one particular
thread, the run's *owner*.

A run that is *kept open* does not close when its tasks have ended. It settles, and may be opened
again for more tasks, with the same scheduler and the same log, until `close` is called.
"""

import contextvars
import importlib
import sys
import threading
import time
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

from flownb.db.folder import StoreError
from flownb.engine import events as ev
from flownb.engine.context import CancelScope, current, observer, run_guard
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node
from flownb.engine.reasons import Code
from flownb.engine.scheduler import SCHEDULED, Cancel, Scheduler, Start, Wake
from flownb.flow import abandoned, interrupts, waits
from flownb.flow.work import Work
from flownb.lanes import threads
from flownb.lanes.job import Job, Stopped, summary
from flownb.lanes.load import cpus
from flownb.lanes.throttling import retry_after
from flownb.tracing import patches
from flownb.tracing.output import echo, masked
from flownb.values.secrets import mask

Submit = Callable[[Job, contextvars.Context], None]
CANCEL_TIMEOUT = 2.0  # seconds that a run waits for a cancelled coroutine or a killed process
MANY_TASKS = 20_000
POLL_SECONDS = 0.05
MAX_RUN_DEPTH = 100  # runs within tasks within runs
_REMOTE_LANES = {"process": "flownb.lanes.processes", "dask": "flownb.lanes.cluster"}


class Driver:
    def __init__(self, work: Work, *, echo: bool) -> None:
        options = work.options
        self.work = work
        self.log: list[ev.Event] = []
        self.errors: dict[str, BaseException] = {}
        self.state = "running"
        self.stopping = False
        self.closed = threading.Event()
        self.bookmarks = waits.Bookmarks(self)
        self.owner_queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.kept_open_by: CancelScope | None = None
        self.on_ended: Callable[[ev.Ended], None] | None = None
        self.on_output: Callable[[ev.Printed | ev.Displayed | ev.Cleared], None] | None = None
        self.scheduler = Scheduler(options.workers, cpus(), options.fail_fast, time.time_ns())
        self._display_ids: set[str] = set()
        self._private = contextvars.Context()
        self._inbox: deque[Any] = deque()
        self._draining = threading.Lock()
        self._draining.acquire()  # until there is a plan, or a stop would close an unopened run
        self._jobs: dict[str, tuple[Node, Job]] = {}
        self._outer = current.get()  # the task that started this run, if one did
        self.depth: int = getattr(self._outer and self._outer.host, "depth", 0) + 1
        self._interrupted = self._routing = self._is_large = False
        self._planned: set[str] = set()  # since it last settled
        self._timer: threading.Timer | None = None
        self._closing_at: float | None = None
        self._zero = perf_counter()
        self.clock = time.time()
        work.driver = self
        self.take_over(echo=echo)

    def take_over(self, *, echo: bool) -> None:
        """Make the calling thread the owner. Tasks see its context variables."""
        self._echo, self._context = echo, contextvars.copy_context()
        self.lanes: dict[str, Submit] = {"thread": threads.submit, "sync": self._to_owner}
        self.wake_owner: Callable[[Callable[[], None] | None], None] = self.owner_queue.put

    def keep_open(self, scope: CancelScope) -> None:
        """Begin a run that has no tasks yet. Only a stop from `scope` outlasts its settling."""
        self.kept_open_by, self.state = scope, "done"
        self._log_opening()
        self.closed.set()
        self._draining.release()
        scope.subscribe(self.stop)

    def open(self) -> None:
        """Plan the run. Nothing starts until the owner serves it."""
        if guard := run_guard.get():
            guard()
        if self.depth > MAX_RUN_DEPTH:
            raise FlowError(f"runs are nested {MAX_RUN_DEPTH} deep. Does a task run its own flow?")
        if self.kept_open_by:
            nodes = self.work.plan()
            self._draining.acquire()
            self._restart(self.kept_open_by)
        else:
            self._log_opening()
            nodes = self.work.plan()
            abandoned.inherit(self, self.work.flow)
        self._ease_collector(len(nodes) >= MANY_TASKS or self.work.sweeps_rarely)
        self._inbox.append(ev.Planned(self.now() if self.kept_open_by else 0.0, "", nodes))
        self._route(True)
        self._draining.release()
        self.wake_owner(self._drain)

    def _log_opening(self) -> None:
        self.log.append(ev.Opened(0.0, "", self.work.flow, self.work.options.workers, self.clock))

    def _restart(self, scope: CancelScope) -> None:
        self.state, self.closed, self._closing_at = "running", threading.Event(), None
        if not scope.requested:
            self.stopping = self._interrupted = False
            self.scheduler.restart(self.work.options.workers, cpus(), self.work.options.fail_fast)

    def _route(self, on: bool) -> None:
        if on != self._routing:
            self._routing = on
            (patches.OUTPUT.acquire if on else patches.OUTPUT.release)()

    def _ease_collector(self, on: bool) -> None:
        if on != self._is_large:
            self._is_large = on
            (patches.RARER_SWEEPS.acquire if on else patches.RARER_SWEEPS.release)()

    def serve(self) -> None:
        """Be the run's owner until it closes."""
        with self.interruptible():
            try:
                self._serve()
            except BaseException:  # from someone else's signal handler
                self._interrupted = True
                self.stop(now=True)
                if not self.closed.is_set():
                    self._serve()
                raise

    def serve_until(self, condition: Callable[[], bool]) -> None:
        """Be the owner for a while. Whoever makes the condition true calls `wake_owner`."""
        while not condition():
            with suppress(Empty):
                if call := self.owner_queue.get(True, POLL_SECONDS):
                    call()

    def serve_in_background(self) -> None:
        threading.Thread(target=self.serve, name="scheduler", daemon=True).start()

    def _serve(self) -> None:
        take = self.owner_queue.get
        while True:
            try:
                if (call := take(True, POLL_SECONDS)) is None:
                    return
                call()
            except Empty:
                pass
            if self._outer and current.get() is self._outer:
                self.follow_outer()

    def follow_outer(self) -> None:
        """Stop if the task that waits for this run should."""
        outer = self._outer
        if outer is None or self._interrupted:
            return
        if outer.over or (outer.host.stopping and not self.stopping):
            outer.told_to_stop, self._interrupted = True, outer.over
            self.stop(now=outer.over)

    def interruptible(self) -> AbstractContextManager[None]:
        """Make an interrupt an immediate stop, instead of an error in the midst of bookkeeping."""
        return interrupts.caught(self.interrupt, lambda: self.state == "done")

    def interrupt(self) -> None:
        self.stopping = self._interrupted = True
        self._inbox.append(ev.Stopping(self.now(), "", True))
        # The owner may be deep in a sync task. Unlike `threading`, this takes no lock.
        start_new_thread(self._drain, ())

    def stop(self, *, now: bool) -> None:
        self.stopping = True
        self.post(ev.Stopping(self.now(), "", now))
        for module in _REMOTE_LANES.values():
            if request_stop := getattr(sys.modules.get(module), "request_stop", None):
                request_stop(self)

    def now(self) -> float:
        return perf_counter() - self._zero

    def skip_to(self, at: float) -> None:
        """Move the run's clock forward, without waiting."""
        self._zero -= max(0.0, at - self.now())

    def post(self, event: ev.Event) -> None:
        if type(event) in SCHEDULED:
            self._inbox.append(event)
            self._drain()
        elif self.state == "running":
            event = masked(event)
            self.log.append(event)
            if not isinstance(event, ev.Printed | ev.Displayed | ev.Cleared):
                return
            if self.on_output:
                self.on_output(event)
            elif self._echo:
                caller = self._context.copy()  # for a nested run, that is the outer task
                caller.run(observer.set, None)
                caller.run(echo, event, self._display_ids)

    def call(self, function: Callable[[], None]) -> None:
        """Have `function` called between two steps, unless the run closes first."""
        self._inbox.append(function)
        self._drain()

    def note(self, task: str, text: str) -> None:
        self.log.append(ev.Noted(self.now(), task, mask(text)))

    def started(self, job: Job, event: ev.Started) -> None:
        if self._jobs[job.task][0].timeout:
            self.post(event)
        elif not job.over:
            self.log.append(event)

    def finished(self, job: Job) -> None:
        self._inbox.append(job)
        self._drain()

    @interrupts.shielded
    def _drain(self) -> None:
        while self._inbox and self._draining.acquire(False):
            try:
                self._private.run(self._take_inbox)
            finally:
                self._draining.release()

    def _take_inbox(self) -> None:
        inbox, scheduler, log, work = self._inbox, self.scheduler, self.log, self.work
        while inbox:
            news = inbox.popleft()
            try:
                if type(news) is Job:
                    news = self._conclude(news)
                if self.state != "running" and not self.kept_open_by:
                    continue
                if not isinstance(news, ev.Event):
                    news()
                else:
                    for command in scheduler.step(news):
                        kind = type(command)
                        if kind is Start:
                            self._start(command)  # type: ignore[arg-type]
                        elif kind is ev.Ended:
                            log.append(command)  # type: ignore[arg-type]
                            work.ended(command)  # type: ignore[arg-type]
                            if self.on_ended:
                                self.on_ended(command)  # type: ignore[arg-type]
                        else:
                            self._obey(command)
                if not scheduler.unfinished and not inbox and self.state == "running":
                    self._wind_up()
            except BaseException as error:  # a fault of ours must not leave the owner waiting
                self.errors[""] = error
                self.note("", summary(error))
                self._settle("failed")

    def _obey(self, command: object) -> None:
        if isinstance(command, Cancel):
            if command.task in self._jobs:
                self._cancel(*self._jobs[command.task])
        elif isinstance(command, Wake):
            self.wake_at(command.at)
        elif isinstance(command, ev.Event):
            self.log.append(command)
            if isinstance(command, ev.Resumed):
                self.bookmarks.release(command.bookmark)
            elif isinstance(command, ev.Planned):
                if self.kept_open_by:
                    self._planned.update(node.name for node in command.nodes)
                self._ease_collector(self._is_large or len(command.nodes) >= MANY_TASKS)

    def _start(self, start: Start) -> None:
        node = start.node
        job = Job(self, node.name, start.attempt)
        job.queued_for = start.queued_for
        try:
            verdict = self.work.begin(node, job)
            if verdict is None:
                lane = "sync" if job.on_owner else node.lane
                submit = self.lanes.get(lane) or self._load_lane(lane)
        except Exception as error:
            verdict = self._failure(job, error)
        if verdict is not None:
            if type(verdict) is ev.Ended and verdict.state == "failed":
                verdict.reason, verdict.traceback = mask(verdict.reason), mask(verdict.traceback)
            # Ahead of other news, so that nothing can cancel a task that has no job.
            self._inbox.extendleft(reversed(verdict) if type(verdict) is list else [verdict])
            return
        if self._outer:
            job.held = self._outer.held
        if node.uses:
            waits.hold_while_running(node, job)
        self._jobs[node.name] = (node, job)
        submit(job, self._context.copy())

    def _load_lane(self, lane: str) -> Submit:
        if lane == "async":
            from flownb.lanes.coroutines import shared_lane

            self.lanes[lane] = shared_lane().submit
        else:
            self.lanes[lane] = importlib.import_module(_REMOTE_LANES[lane]).submit
        return self.lanes[lane]

    def _to_owner(self, job: Job, context: contextvars.Context) -> None:
        def run() -> None:
            if len(self._jobs) > 1 and not job.on_owner:
                self._let_earlier_jobs_begin(job)
            try:
                if self._interrupted:
                    raise KeyboardInterrupt
                context.run(job.call)
            except KeyboardInterrupt as interrupt:  # just outside the task's own code
                job.error = interrupt
            if isinstance(job.error, KeyboardInterrupt):  # it may have come at the edge of a `with`
                for block in job.holding:
                    block.__exit__()
            self.finished(job)

        self.wake_owner(run)

    def _let_earlier_jobs_begin(self, sync: Job) -> None:
        """Keep tasks starting in order of position, even when one thread is slower to wake."""
        deadline = self.now() + 1
        for node, job in list(self._jobs.values()):
            while node.lane in ("thread", "async") and not (job.began or job.over):
                if self.now() > deadline or self.wake_owner != self.owner_queue.put:
                    return
                time.sleep(0.0002)

    def _cancel(self, node: Node, job: Job) -> None:
        abandoned.add(job, self.work.flow, node)
        job.cancel()
        if node.lane == "thread" and (line := threads.current_line(job)):
            self.note(node.name, f"abandoned at {line}")

    def _conclude(self, job: Job) -> ev.Event:
        node = self._jobs.pop(job.task)[0]
        error, cancelled = job.error, job.over
        job.over = True
        if error is None and not cancelled and not job.told_to_stop:
            try:
                conflict = self.work.finish(node, job)
            except StoreError as raised:
                return self._give_up(job, raised)
            except Exception as raised:
                return self._failure(job, raised)
            end = ev.Ended(perf_counter() - self._zero, job.task, "done", job.cpu)
            if conflict and not conflict.task:  # others must start over, before anything follows
                self._inbox.appendleft(end)
            return conflict or end
        conflict = self.work.discard(node, job)
        if cancelled:
            self._release(job)
        elif conflict:
            return conflict
        elif isinstance(error, KeyboardInterrupt):
            self.stop(now=True)
        elif isinstance(error, Stopped) and not job.told_to_stop:
            return ev.Ended(self.now(), job.task, "stopped", job.cpu, mask(str(error)))
        elif error is not None and not job.told_to_stop:
            end, wait = self._failure(job, error), retry_after(error)
            wait = job.retry_after if wait is None else wait
            return end if wait is None else ev.Throttled(end.time, end.task, end, wait)
        reason = Code.INTERRUPTED() if error and not job.told_to_stop else Code.LEFT_AT_SAFE_POINT()
        return ev.Ended(self.now(), job.task, "stopped", job.cpu, reason)

    def _give_up(self, job: Job, error: StoreError) -> ev.Event:
        """Start nothing more, as its result would be lost like this one."""
        self.stopping = True
        if self.errors.setdefault("", error) is error:
            self.note("", f"Nothing more is started: {error}")
        self._inbox.appendleft(self._failure(job, error))
        return ev.Stopping(self.now(), "")

    def _release(self, job: Job) -> None:
        """Note that a cancelled attempt has gone at last."""
        abandoned.gone(job)
        if self.state != "running" and not self._jobs:
            self._route(False)

    def _failure(self, job: Job, error: BaseException) -> ev.Ended:
        self.errors[job.task] = error
        return ev.Ended(self.now(), job.task, "failed", job.cpu, *job.explain(error))

    def wake_at(self, at: float) -> None:
        """Post a `Tick` at this time. A driver with a simulated clock overrides it."""
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(
            at - self.now(), lambda: self.post(ev.Tick(max(at, self.now()), ""))
        )
        self._timer.daemon = True
        self._timer.start()

    def _wind_up(self) -> None:
        if any(node.lane != "thread" for node, _ in self._jobs.values()):
            if self._closing_at is None:
                self._closing_at = self.now() + CANCEL_TIMEOUT
            if self.now() < self._closing_at:
                return self.wake_at(self._closing_at)
        if not self.scheduler.halted and (more := self.work.more()):
            self._closing_at = None
            return self._inbox.append(more)
        outcome = self.scheduler.outcome(self._planned if self.kept_open_by else None)
        return self._settle("failed" if "" in self.errors else outcome)

    def _settle(self, state: str) -> None:
        if self._timer:
            self._timer.cancel()
        if self.state != "running":
            return
        for node, job in list(self._jobs.values()):
            if not job.over:
                self._cancel(node, job)
        state = self._tell_work(self.work.settle, state)
        if self.kept_open_by:
            self._planned = set()
            self.log.append(ev.Settled(self.now(), "", state))
            self.state = state
        else:
            self.close(state)
        self._ease_collector(False)
        if not self._jobs:
            self._route(False)
        self.closed.set()
        self.wake_owner(None)

    def close(self, state: str) -> None:
        """End the run. The driver does so itself, unless the run is kept open."""
        state = self._tell_work(self.work.close, state)
        self.log.append(ev.Closed(self.now(), "", state))
        self.state, self.kept_open_by = state, None
        abandoned.disown(self)

    def _tell_work(self, method: Callable[[str], None], state: str) -> str:
        try:
            method(state)
        except Exception as error:
            self.errors.setdefault("", error)
            self.note("", str(error))
            return "failed"
        return state
