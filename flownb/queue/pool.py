"""A worker pool is one `work` call as a run: a task for each worker, and a monitor task."""

import inspect
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from itertools import count, islice
from time import perf_counter
from typing import Any

from flownb.db.folder import StoreError
from flownb.engine import events as ev
from flownb.engine.context import current, stop_requested
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node
from flownb.flow.options import Options, RunOptions
from flownb.flow.run import Run, RunStopped
from flownb.flow.work import Work
from flownb.lanes.job import Job, WorkerDied, summary
from flownb.queue import forecast, inputs, reports, transitions, worker
from flownb.queue.errors import Outage, QueueError, log
from flownb.queue.forecast import Forecast
from flownb.queue.inputs import Tags, filter_terms
from flownb.queue.listeners import WorkListener
from flownb.queue.schema import FINISHED, OPEN, UNFINISHED
from flownb.queue.storage import Storage

MONITOR_TASK = "items"  # the name of the task that posts counts and alerts
MONITOR_INTERVAL = 0.05
COUNT_INTERVAL, FORECAST_INTERVAL = 0.2, 0.5
IDLE_FACTOR = 30  # on a big queue, monitoring takes no more than a thirtieth of the time
MAX_STARTUP_FAILURES = 5
_FINISHED_BY_POOL = f"""
select count(*) filter (where state = 'completed'), count(*) filter (where state = 'failed')
from items where {FINISHED} and moment >= ? and holder in (select id from actors where crew = ?)
"""
_AWAITING_RETRY = f"select count(*) from items where {UNFINISHED} and failed is not null and {{}}"


@dataclass(slots=True)
class WorkOptions:
    """The keywords of `Queue.work`."""

    workers: int = 1
    on: str | None = None
    tags: Tags = None
    batch: int = 1
    batch_name: object = None
    wait: bool = False
    stop_after: int | None = 5
    deadline: object = None
    on_alert: Callable[[Forecast], object] | None = None
    progress: bool | None = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "WorkOptions":
        inputs.check_option_names("work", given, [each.name for each in fields(cls)])
        options = cls(**given)
        if isinstance(options.batch, str):
            raise QueueError(
                "`batch` is how many items a worker claims at once. For the items of one "
                f"`add_once`, write `batch_name={options.batch!r}`."
            )
        options.workers = inputs.integer("`workers`", options.workers, 1, 1000)
        options.batch = inputs.integer("`batch`", options.batch, 1, 10_000)
        if options.stop_after is not None:
            options.stop_after = inputs.integer("`stop_after`", options.stop_after, 1)
        if Options.parse({"on": options.on}).on == "sync" and options.workers > 1:
            raise QueueError("the sync lane is the caller's own thread, so it has one worker.")
        return options


@dataclass(frozen=True, slots=True)
class WorkResult:
    """The counts of what one `work` call finished, and of what it left within its filter."""

    completed: int
    failed: int
    left: int
    paused: bool
    seconds: float

    def summary(self) -> str:
        counts = f"{self.completed:,} completed, {self.failed:,} failed, {self.left:,} left"
        return f"{counts}; the queue is paused" if self.paused else counts

    def __repr__(self) -> str:
        return f"<Worked for {self.seconds:.1f} s: {self.summary()}>"


class WorkerPool(Work):
    """The pool starts workers, replaces dead worker processes, and posts counts and alerts."""

    listeners: Sequence[WorkListener] = ()

    def __init__(self, storage: Storage, handler: Callable[..., Any], options: WorkOptions) -> None:
        super().__init__(f"queue {storage.name}", RunOptions(workers=options.workers + 1))
        _check_handler(handler)
        self.work_options = options
        self._storage = storage
        now = reports.refresh(storage)
        deadline = inputs.time_spec("`deadline`", options.deadline)
        batch = None if options.batch_name is None else inputs.batch_name(options.batch_name)
        self.config = worker.WorkerConfig(
            storage,
            handler,
            pool_id=uuid.uuid4().hex,
            started=now,
            deadline=deadline and deadline.at(now),
            tags=filter_terms(options.tags),
            batch_name=batch,
            batch_size=options.batch,
            wait=options.wait,
            stop_after=options.stop_after,
            outer=current.get(),
        )
        storage.filter(self.config.tags)  # a malformed filter is refused before anything starts
        calls = (handler, type(handler).__call__)
        self._awaits = options.on == "async" or any(map(inspect.iscoroutinefunction, calls))
        self.lane = options.on or ("async" if self._awaits else "thread")
        self._workers: dict[str, Node] = {}
        self._died: set[str] = set()
        self._deaths = self._startup_failures = self._completed_at_death = 0
        self._finished = threading.Event()
        self._error: BaseException | None = None
        self._alerted = False
        self._relaying = threading.Lock()
        self._last_counts = (-1, 0, 0)

    def plan(self) -> Sequence[Node]:
        self._unrelayed = ev.Cursor(self.driver.log)
        return [Node(MONITOR_TASK, idles=True)]

    def _start_workers(self) -> None:
        # A thread that was abandoned in its handler keeps its name, and must not hold up the rest.
        taken = self.driver.scheduler.abandoned
        free = (name for number in count(1) if (name := f"worker {number}") not in taken)
        for position, name in enumerate(islice(free, self.work_options.workers), 1):
            self._workers[name] = Node(name, position, self.lane, idles=True)
        self.driver.post(ev.Planned(self.driver.now(), "", list(self._workers.values())))

    def begin(self, node: Any, job: Job) -> None:
        if node.name == MONITOR_TASK:
            job.fn, job.args = self._monitor, (job,)
            self._start_workers()
        else:
            job.fn = worker.work_async if self._awaits else worker.work
            job.args = (self.config, node.name)
            job.payload = lambda: {"handler": self.config.handler}

    def finish(self, node: Any, job: Job) -> None:
        """Do nothing, since a worker has recorded everything itself."""

    def discard(self, node: Any, job: Job) -> None:
        error = job.error
        if isinstance(error, Outage) and node.name != MONITOR_TASK:
            job.told_to_stop = True  # the monitor fails for all workers, once the counts are final
        if error is None or self.driver.stopping or isinstance(error, KeyboardInterrupt):
            return
        if not job.trace and isinstance(error, WorkerDied):
            if self._should_restart(job):
                self._died.add(node.name)
                self.driver.note(node.name, f"started again, because {error}")
                return
            if self._startup_failures < MAX_STARTUP_FAILURES:
                error = Outage(
                    f'work on queue "{self._storage.name}" stopped, because its workers died '
                    f"{self._deaths} times in a row. The last time, {error}"
                )
        self._error = self._error or error
        self.driver.call(lambda: self.driver.stop(now=False))

    def _should_restart(self, job: Job) -> bool:
        """Decide whether to replace a dead worker. Deaths with no success between are an outage."""
        with suppress(StoreError):
            if (completed := self.value().completed) != self._completed_at_death:
                self._completed_at_death, self._deaths, self._startup_failures = completed, 0, 0
        self._deaths += 1
        self._startup_failures += not job.began
        items = self._deaths // self._storage.settings.max_attempts
        limit = self.work_options.stop_after or items + 1
        return self._startup_failures < MAX_STARTUP_FAILURES and items < limit

    def ended(self, event: ev.Ended) -> None:
        if event.task in self._died:
            self._died.remove(event.task)
            self.driver.post(ev.Planned(event.time, "", [self._workers[event.task]]))
        elif self._workers.pop(event.task, None) and not self._workers:
            self._finished.set()

    def close(self, state: str) -> None:
        self._finished.set()
        if self.lane == "process" and state != "done":
            stopped_pool = self.config.pool_id if state == "stopped" else None
            with suppress(FlowError):  # otherwise the items come back when their leases run out
                transitions.recover(self._storage, stopped_pool)
        for listener in self.listeners:
            task = self.config.outer.task if self.config.outer else ""
            with suppress(StoreError):  # `result` will meet it too
                listener(self._storage.name, task, asdict(self.value()))

    def value(self, task: str = MONITOR_TASK) -> WorkResult:
        storage, config = self._storage, self.config
        [(completed, failed)] = storage.read(_FINISHED_BY_POOL, [config.started, config.pool_id])
        left = sum(reports.counts(storage, config.where(), OPEN).values())
        return WorkResult(completed, failed, left, storage.paused, self.driver.now())

    def result(self, run: Run) -> WorkResult:
        """Return what the closed run did, or raise the reason why it did not finish."""
        self._relay()
        if self._error:
            raise self._error
        if run.state == "stopped":
            stop_requested()  # a task that was stopped ends as stopped, not as failed
            name, counts = self._storage.name, self.value().summary()
            message = f'work on queue "{name}" was stopped: {counts}. Work it again to go on.'
            raise RunStopped(message, run)
        run.check()
        return self.value()

    def _monitor(self, job: Job) -> None:
        intervals = {self._post_counts: COUNT_INTERVAL, self._check_forecast: FORECAST_INTERVAL}
        due = dict.fromkeys(intervals, 0.0)
        while not (self._finished.wait(MONITOR_INTERVAL) or job.over):
            self._relay()
            self.driver.follow_outer()
            for check, interval in intervals.items():
                if (start := perf_counter()) >= due[check]:
                    with suppress(StoreError):  # the workers decide when to give up
                        check()
                    due[check] = start + max(interval, (perf_counter() - start) * IDLE_FACTOR)
        with suppress(StoreError):
            self._post_counts()
            if not (self._alerted or job.over):
                self._check_forecast()
        if isinstance(self._error, Outage):
            with suppress(StoreError):
                self._error = Outage(f"{self._error}\n{self._after_outage()}")
            raise self._error

    def _after_outage(self) -> str:
        """Say where an outage has left the items, and how to go on."""
        transitions.recover(self._storage)  # a dead worker's item is not counted until then
        worked, (condition, parameters) = self.value(), self.config.where()
        [(tried,)] = self._storage.read(_AWAITING_RETRY.format(condition), parameters)
        waiting = f" ({tried:,} to be tried again, {worked.left - tried:,} not tried)"
        retry = " `q.retry()` brings back those that failed." if worked.failed else ""
        return (
            f"Items: {replace(worked, paused=False).summary()}{waiting if tried else ''}. "
            f"Remove the cause, and work the queue again to go on.{retry}"
        )

    def _relay(self) -> None:
        """Inside a task, what the handlers print and display is that task's output."""
        outer = self.config.outer
        if outer is None or outer.over:
            return
        with self._relaying:
            for event in self._unrelayed.read():
                if isinstance(event, ev.Printed | ev.Displayed | ev.Counted | ev.Noted):
                    task = outer.task if event.task else ""
                    outer.host.post(replace(event, time=outer.host.now(), task=task))

    def _post_counts(self) -> None:
        worked = self.value()
        done, failed = worked.completed, worked.failed
        total = done + failed + worked.left
        if (total, done, failed) != self._last_counts:
            self._last_counts = (total, done, failed)
            self.driver.post(ev.Counted(self.driver.now(), MONITOR_TASK, total, done, 0, failed))

    def _check_forecast(self) -> None:
        config, storage, where = self.config, self._storage, self.config.where()
        if config.deadline is None and not forecast.has_deadlines(storage, where):
            return
        workers = self.work_options.workers
        prediction = forecast.make(storage, where, config.deadline, min_workers=workers)
        if prediction.on_time is False and not self._alerted:
            self._alert(prediction)
        if prediction.on_time is not None:
            self._alerted = not prediction.on_time

    def _alert(self, prediction: Forecast) -> None:
        text = f'queue "{self._storage.name}": {prediction.alert}'
        log.warning("%s", text)
        self.driver.note("", text)
        try:
            if self.work_options.on_alert:
                self.work_options.on_alert(prediction)
        except Exception as error:  # a broken alarm must not stop the work
            log.warning("`on_alert` failed: %s", summary(error))


def _check_handler(handler: Any) -> None:
    """Refuse a handler that can never be called, which would use up the attempts of good items."""
    lazy = inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler)
    try:
        with suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(handler, follow_wrapped=False).bind("item")
        if not lazy:
            return
    except TypeError:
        pass
    raise QueueError(
        f"a handler is a function that takes one item and returns its result, not {handler!r}."
    )
