"""Runs a workflow or a queue handler from the top, cutting it off at one chosen point."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.flow.work import Work
from flownb.lab.subjects import Subject
from flownb.lab.trials import problem_of, serve
from flownb.lanes.job import Job, awaited
from flownb.queue.item import Item
from flownb.queue.pool import WorkerPool, WorkOptions
from flownb.queue.queue import Queue
from flownb.queue.transitions import Change

BEFORE, AFTER = "before it starts", "after its effect, before it is recorded"


class Point(NamedTuple):
    task: str  # or a queue's item, or a step of one
    moment: str
    owner: str  # the code to blame: the task itself, or the task or handler that has this item


class Crash(BaseException):
    """Not an `Exception`, because a real crash gives the code no chance to clean up."""


class Fuse:
    """Records the points that are passed, and blows the first time it meets the chosen one."""

    def __init__(self, at: Point | None) -> None:
        self._at = at
        self.blown = False
        self.passed: list[Point] = []

    def blows(self, point: Point) -> bool:
        self.passed.append(point)
        if self.blown or point != self._at:
            return False
        self.blown = True
        return True

    def repeated(self) -> list[Point]:
        """What had its effect and was then done again, whether or not that succeeded."""
        done: dict[str, Point] = {}
        again = []
        for point in self.passed:
            if point.task in done:
                again.append(done[point.task])
            elif point.moment == AFTER:
                done[point.task] = point
        if self.blown and self._at and self._at.moment == AFTER:
            again.append(self._at)
        return list(dict.fromkeys(again))


def run_workflow(subject: Subject, fuse: Fuse, store: Path) -> str:
    """Run it, and once more if it crashed. Returns what went wrong, if anything did."""
    run = serve(_fused(subject.work(store), fuse))
    if fuse.blown:  # it resumes even if midnight has just passed
        run = serve(_fused(subject.work(store, resume=True), fuse))
    if run.state == "stopped":  # not by us
        run.check()
    return problem_of(run)


def _fused(work: Work, fuse: Fuse) -> Work:
    """From the moment the fuse blows, nothing more starts and nothing more is recorded."""
    begin, finish, spent = work.begin, work.finish, fuse.blown

    def dead(node: Any, moment: str) -> bool:
        if fuse.blows(Point(node.name, moment, node.parent or node.name)):
            work.driver.stop(now=True)
        return fuse.blown and not spent

    def fused_begin(node: Any, job: Job) -> ev.Event | list[ev.Event] | None:
        verdict = begin(node, job)
        if verdict is None and dead(node, BEFORE):
            return ev.Ended(work.driver.now(), node.name, "stopped")
        return verdict

    def fused_finish(node: Any, job: Job) -> None:
        if dead(node, AFTER):
            raise FlowError("crashed")
        finish(node, job)

    vars(work).update(begin=fused_begin, finish=fused_finish)
    return work


def run_handler(handler: Any, rows: Any, key: Any, fuse: Fuse, store: Path) -> str:
    """Work a new queue. An item whose worker crashed comes back, as its next attempt."""
    with Queue("crash test", key=key, backoff=0, store=store, fsync=False) as queue:
        queue.add(rows)
        pool = WorkerPool(queue._storage, handler, WorkOptions(on="sync", stop_after=None))
        pool.config.handler = _fused_handler(handler, fuse)
        pool.result(serve(pool))
        failed = map(queue.get, map(int, queue.items("failed")["id"]))
        return "; ".join(f"item {item.id} failed: {item.error}" for item in failed)


def _fused_handler(handler: Any, fuse: Fuse) -> Callable[[Item], Any]:
    name = getattr(handler, "__name__", "handler")

    def reach(item: Item, moment: str, step: str = "") -> None:
        part = f", step {step}" if step else ""
        if fuse.blows(Point(f"item {item.id}{part}", moment, name + part)):
            raise Crash

    class FusedItem(Item):
        """A handler that records its progress has a crash point before each record."""

        __slots__ = ()

        def _apply(self, change: Change) -> None:
            reach(self, AFTER, change.columns.get("status") or change.kind)
            super()._apply(change)

    def fused(item: Item) -> Any:
        item.__class__ = FusedItem
        reach(item, BEFORE)
        result = handler(item)
        result = awaited(result) if inspect.iscoroutine(result) else result
        if item.state == "locked":
            reach(item, AFTER)
        return result

    return fused
