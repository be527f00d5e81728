"""Simulated crashes, which cut a workflow or a queue handler off at one chosen point."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.flow.functions import REMOTE
from flownb.flow.work import Work
from flownb.lab.lines import LineTracer, SimulatedCrash
from flownb.lab.memory import Memory
from flownb.lab.subjects import Subject
from flownb.lab.trials import call_to_end, problem_of, run_quietly
from flownb.lanes.job import Job
from flownb.queue.item import Item
from flownb.queue.pool import WorkerPool, WorkOptions
from flownb.queue.queue import Queue
from flownb.queue.transitions import Change

BEFORE, AFTER = "before it starts", "after its effect, before it is recorded"
RECORDED = "after it is recorded, before it goes on"


class CrashPoint(NamedTuple):
    task: str  # or a queue's item, or a step of one
    moment: str
    owner: str  # the code to blame: the task itself, or the task or handler that has this item

    @property
    def is_inside(self) -> bool:
        """Whether it lies between two lines of the task's own code."""
        return self.moment not in (BEFORE, AFTER, RECORDED)


class CrashInjector:
    """A recorder of the points passed, which crashes the first time it meets the chosen one.

    Following lines is slow, so the points inside a task count only if `inside` is set.
    """

    def __init__(self, at: CrashPoint | None, memory: Memory, *, wipes: bool, inside: bool) -> None:
        self._at, self._wipes, self.memory = at, wipes, memory
        self._tracer = LineTracer() if inside else None
        self.wiped: list[str] = []  # the variables whose changes were lost in the crash
        self.skipped: list[str] = []  # the tasks that had no need to run
        self.untested = ""  # why the crash was not what a real one would be
        self.crashed = False
        self.passed: list[CrashPoint] = []

    def crashes_at(self, point: CrashPoint) -> bool:
        self.passed.append(point)
        if self.crashed or point != self._at:
            return False
        self.crashed = True
        return True

    def with_lines(self, fn: Callable[..., Any], task: str, owner: str) -> Callable[..., Any]:
        """Add the points between the lines of `fn`. It returns early if it crashes at one."""
        if self._tracer is None or self.crashed:
            return fn

        def before_line(moment: str) -> None:
            if self.crashes_at(CrashPoint(task, moment, owner)):
                self.untested = f'"{owner}" catches the crash itself. Catch `Exception` instead'
                raise SimulatedCrash

        def on_crash() -> None:
            self.untested = ""
            self.memory.release()

        return self._tracer.traced(fn, owner, before_line, on_crash)

    def restart(self) -> None:
        """Lose what a new process would not have."""
        if self._wipes:
            self.wiped = self.memory.wipe()

    def repeated(self) -> list[CrashPoint]:
        """Return what had its effect and was then done again, whether or not that succeeded."""
        done: dict[str, CrashPoint] = {}
        again = []
        for point in self.passed:
            if point.moment not in (BEFORE, AFTER):
                continue
            if point.task in done:
                again.append(done[point.task])
            elif point.moment == AFTER:
                done[point.task] = point
        if self.crashed and self._at and self._at.moment not in (BEFORE, RECORDED):
            again.append(self._at._replace(moment=AFTER))
        return list(dict.fromkeys(again))


def run_workflow(subject: Subject, injector: CrashInjector, store: Path) -> str:
    """Run the workflow, and once more if it crashed. Return what went wrong, if anything."""
    for name, value in subject.variables().items():
        injector.memory.save(name, value)
    run = run_quietly(_instrument(subject.work(store), injector))
    injector.skipped = [row.node.name for row in run.progress.tasks() if row.state == "reused"]
    if injector.crashed:
        injector.restart()
        run = run_quietly(_instrument(subject.work(store, resume=True), injector))
    if run.state == "stopped":  # not by us
        run.check()
    return problem_of(run)


def _instrument(work: Work, injector: CrashInjector) -> Work:
    """Add crash points to the work. After the crash, nothing starts and nothing is recorded."""
    begin, finish, already_crashed = work.begin, work.finish, injector.crashed

    def is_down(node: Any, moment: str) -> bool:
        injector.crashes_at(CrashPoint(node.name, moment, node.parent or node.name))
        if down := injector.crashed and not already_crashed:
            work.driver.stop(now=True)
        return down

    def begin_or_crash(node: Any, job: Job) -> ev.Event | list[ev.Event] | None:
        injector.memory.save(node.name, getattr(node, "fn", None))
        ending = begin(node, job)
        if ending is None and is_down(node, BEFORE):
            return ev.Ended(work.driver.now(), node.name, "stopped")
        if ending is None and node.lane in REMOTE:
            injector.untested = (
                f'"{node.name}" runs in the {node.lane} lane, so no crash came between its lines. '
                "Test it in the thread lane"
            )
        elif ending is None:
            job.fn = injector.with_lines(job.fn, node.name, node.parent or node.name)
        return ending

    def finish_or_crash(node: Any, job: Job) -> ev.Conflicted | None:
        if is_down(node, AFTER):
            raise FlowError("crashed")
        return finish(node, job)

    vars(work).update(begin=begin_or_crash, finish=finish_or_crash)
    return work


def run_handler(handler: Any, rows: Any, key: Any, injector: CrashInjector, store: Path) -> str:
    """Work a new queue. An item whose worker crashed comes back, as its next attempt."""
    with Queue("crash test", key=key, backoff=0, store=store, fsync=False) as queue:
        queue.add(rows)
        pool = WorkerPool(queue._storage, handler, WorkOptions(on="sync", stop_after=None))
        pool.config.handler = _instrument_handler(handler, injector)
        pool.result(run_quietly(pool))
        failed = map(queue.get, map(int, queue.items("failed")["id"]))
        return "; ".join(f"item {item.id} failed: {item.error}" for item in failed)


def _instrument_handler(handler: Any, injector: CrashInjector) -> Callable[[Item], Any]:
    name = getattr(handler, "__name__", "handler")
    injector.memory.save(name, handler)

    def crash_point(item: Item, moment: str, step: str = "") -> None:
        part = f", step {step}" if step else ""
        if injector.crashes_at(CrashPoint(f"item {item.id}{part}", moment, name + part)):
            injector.restart()
            raise SimulatedCrash

    class InstrumentedItem(Item):
        """An item with a crash point before and after each change that the handler records."""

        __slots__ = ()

        def _apply(self, change: Change) -> None:
            step = change.columns.get("status") or change.kind
            crash_point(self, AFTER, step)
            super()._apply(change)
            crash_point(self, RECORDED, step)

    InstrumentedItem.__name__ = Item.__name__  # for a student's AttributeError

    def instrumented(item: Item) -> Any:
        item.__class__ = InstrumentedItem
        crash_point(item, BEFORE)
        already_crashed = injector.crashed
        result = call_to_end(injector.with_lines(handler, f"item {item.id}", name), item)
        if injector.crashed and not already_crashed:
            injector.restart()
            raise SimulatedCrash
        if item.state == "locked":
            crash_point(item, AFTER)
        return result

    return instrumented
