"""One `work` call as a run: a task for each worker, and one that keeps count and keeps watch."""

import inspect
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import count, islice
from time import perf_counter
from typing import TYPE_CHECKING, Any

from flownb.db.folder import StoreError
from flownb.engine import events as ev
from flownb.engine.context import current, stop_requested
from flownb.engine.errors import FlowError, suggest
from flownb.engine.graph import Node
from flownb.flow.options import Options, RunOptions
from flownb.flow.run import Run, RunStopped
from flownb.flow.work import Work
from flownb.lanes.job import Job, summary
from flownb.queue import forecast, moves, reports, values, worker
from flownb.queue.errors import QueueError, log
from flownb.queue.filters import Tags, terms_of
from flownb.queue.forecast import Forecast
from flownb.queue.schema import FINISHED, OPEN

if TYPE_CHECKING:
    from flownb.queue.queue import Queue

TALLY = "items"  # the name of the task that keeps count
TICK = 0.05
COUNT_EVERY, FORECAST_EVERY = 0.2, 0.5
IDLE_FACTOR = 30  # on a big queue, looking takes no more than a thirtieth of the time
FALSE_STARTS = 5
_ENDED = f"""
select state, count(*) from items where {FINISHED} and moment >= ?
    and holder in (select id from actors where crew = ?) group by state
"""


@dataclass(slots=True)
class Orders:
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
    def parse(cls, given: dict[str, Any]) -> "Orders":
        names = [each.name for each in fields(cls)]
        for name in given.keys() - names:
            raise QueueError(f"`work` has no option `{name}`.{suggest(name, names)}")
        orders = cls(**given)
        if isinstance(orders.batch, str):
            raise QueueError(
                "`batch` is how many items a worker claims at once. For the items of one "
                f"`add_once`, write `batch_name={orders.batch!r}`."
            )
        orders.workers = values.whole("`workers`", orders.workers, 1, 1000)
        orders.batch = values.whole("`batch`", orders.batch, 1, 10_000)
        if orders.stop_after is not None:
            orders.stop_after = values.whole("`stop_after`", orders.stop_after, 1)
        if Options.parse({"on": orders.on}).on == "sync" and orders.workers > 1:
            raise QueueError("the sync lane is the caller's own thread, so it has one worker.")
        return orders


@dataclass(frozen=True, slots=True)
class Worked:
    """What one `work` call finished, and how many items within its filter it left unfinished."""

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


class Shift(Work):
    def __init__(self, queue: "Queue", handler: Callable[..., Any], orders: Orders) -> None:
        super().__init__(f"queue {queue.name}", RunOptions(workers=orders.workers + 1))
        _check_handler(handler)
        self.orders = orders
        self._ledger = ledger = queue._ledger
        now = reports.refresh(ledger)
        deadline = values.when("`deadline`", orders.deadline)
        batch = None if orders.batch_name is None else values.batch_name(orders.batch_name)
        self.crew = worker.Crew(
            queue,
            handler,
            name=uuid.uuid4().hex,
            began=now,
            deadline=deadline and deadline.at(now),
            tags=terms_of(orders.tags),
            batch_name=batch,
            size=orders.batch,
            wait=orders.wait,
            stop_after=orders.stop_after,
            outer=current.get(),
        )
        ledger.filter(self.crew.tags)  # a malformed filter is refused before anything starts
        calls = (handler, type(handler).__call__)
        self._awaits = orders.on == "async" or any(map(inspect.iscoroutinefunction, calls))
        self.lane = orders.on or ("async" if self._awaits else "thread")
        self._workers: dict[str, Node] = {}
        self._died: set[str] = set()
        self._deaths = self._false_starts = self._completed_at_death = 0
        self._over = threading.Event()
        self._error: BaseException | None = None
        self._alerted = False
        self._relaying = threading.Lock()
        self._relayed = 0
        self._shown = (-1, 0, 0)

    def plan(self) -> Sequence[Node]:
        return [Node(TALLY)]

    def _hire(self) -> None:
        # A thread that was abandoned in its handler keeps its name, and must not hold up the rest.
        taken = self.driver.scheduler.lingering
        free = (name for number in count(1) if (name := f"worker {number}") not in taken)
        for position, name in enumerate(islice(free, self.orders.workers), 1):
            self._workers[name] = Node(name, position, self.lane)
        self.driver.post(ev.Planned(self.driver.now(), "", list(self._workers.values())))

    def begin(self, node: Any, job: Job) -> None:
        if node.name == TALLY:
            job.fn, job.args = self._keep_watch, (job,)
            self._hire()
        else:
            job.fn = worker.work_async if self._awaits else worker.work
            job.args = (self.crew, node.name)
            job.cargo = lambda: {"handler": self.crew.handler}

    def finish(self, node: Any, job: Job) -> None:
        """A worker has recorded everything itself."""

    def discard(self, node: Any, job: Job) -> None:
        error = job.error
        if error is None or self.driver.stopping or isinstance(error, KeyboardInterrupt):
            return
        if not job.trace and str(error).startswith("the process running") and self._go_on(job):
            self._died.add(node.name)
            self.driver.note(node.name, f"started again, because {error}")
        else:
            self._error = self._error or error
            self.driver.call(lambda: self.driver.stop(now=False))

    def _go_on(self, job: Job) -> bool:
        """Whether to replace a dead worker. Deaths with no success between them are an outage."""
        with suppress(StoreError):
            if (completed := self._ended()["completed"]) != self._completed_at_death:
                self._completed_at_death, self._deaths, self._false_starts = completed, 0, 0
        self._deaths += 1
        self._false_starts += not job.began
        items = self._deaths // self._ledger.settings.max_attempts
        return self._false_starts < FALSE_STARTS and items < (self.orders.stop_after or items + 1)

    def ended(self, event: ev.Ended) -> None:
        if event.task in self._died:
            self._died.remove(event.task)
            self.driver.post(ev.Planned(event.time, "", [self._workers[event.task]]))
        elif self._workers.pop(event.task, None) and not self._workers:
            self._over.set()

    def close(self, state: str) -> None:
        self._over.set()
        if self.lane == "process" and state != "done":
            with suppress(FlowError):  # the leases will see to it
                moves.recover(self._ledger, self.crew.name if state == "stopped" else None)

    def value(self, task: str) -> Worked:
        ended = self._ended()
        return Worked(
            ended["completed"],
            ended["failed"],
            self._left(),
            self._ledger.paused,
            self.driver.now(),
        )

    def conclude(self, run: Run) -> Worked:
        """Once the run has closed: what it did, or why it did not finish."""
        self._relay()
        if self._error:
            raise self._error
        if run.state == "stopped":
            stop_requested()  # a task that was stopped ends as stopped, not as failed
            name, counts = self._ledger.name, self.value(TALLY).summary()
            message = f'work on queue "{name}" was stopped: {counts}. Work it again to go on.'
            raise RunStopped(message, run)
        run.check()
        return self.value(TALLY)

    def _ended(self) -> Counter[str]:
        return Counter(dict(self._ledger.read(_ENDED, [self.crew.began, self.crew.name])))

    def _left(self) -> int:
        where = self._ledger.where(self.crew.tags, self.crew.batch_name)
        return sum(reports.counts(self._ledger, where, OPEN).values())

    def _keep_watch(self, job: Job) -> None:
        duties = {self._count: COUNT_EVERY, self._foresee: FORECAST_EVERY}
        due = dict.fromkeys(duties, 0.0)
        while not (self._over.wait(TICK) or job.over):
            self._obey_outer()
            for duty, every in duties.items():
                if (start := perf_counter()) >= due[duty]:
                    with suppress(StoreError):  # the workers decide when to give up
                        duty()
                    due[duty] = start + max(every, (perf_counter() - start) * IDLE_FACTOR)
        with suppress(StoreError):
            self._count()
            if not (self._alerted or job.over):
                self._foresee()

    def _obey_outer(self) -> None:
        self._relay()
        outer = self.crew.outer
        if outer and (outer.over or (outer.host.stopping and not self.driver.stopping)):
            self.driver.stop(now=outer.over)

    def _relay(self) -> None:
        """Inside a task, what the handlers print and display is that task's output."""
        outer = self.crew.outer
        if outer is None or outer.over:
            return
        with self._relaying:
            news = self.driver.log[self._relayed :]
            self._relayed += len(news)
            for event in news:
                if isinstance(event, ev.Printed | ev.Displayed | ev.Counted | ev.Noted):
                    task = outer.task if event.task else ""
                    outer.host.post(replace(event, time=outer.host.now(), task=task))

    def _count(self) -> None:
        ended = self._ended()
        total = self._left() + ended.total()
        counted = ev.Counted(
            self.driver.now(), TALLY, total, ended["completed"], 0, ended["failed"]
        )
        shown = (counted.total, counted.done, counted.failed)
        if shown != self._shown:
            self._shown = shown
            self.driver.post(counted)

    def _foresee(self) -> None:
        crew, ledger = self.crew, self._ledger
        where = ledger.where(crew.tags, crew.batch_name)
        if crew.deadline is None and not forecast.has_deadlines(ledger, where):
            return
        ahead = forecast.make(ledger, where, crew.deadline, least_workers=self.orders.workers)
        if ahead.alert and not self._alerted:
            self._alert(ahead)
        if ahead.alert or ahead.on_time:
            self._alerted = bool(ahead.alert)

    def _alert(self, ahead: Forecast) -> None:
        text = f'queue "{self._ledger.name}": {ahead.alert}'
        log.warning("%s", text)
        self.driver.note("", text)
        try:
            if self.orders.on_alert:
                self.orders.on_alert(ahead)
        except Exception as error:  # a broken alarm must not stop the work
            log.warning("`on_alert` failed: %s", summary(error))


def _check_handler(handler: Any) -> None:
    """A handler that can never be called would otherwise use up the attempts of good items."""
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
