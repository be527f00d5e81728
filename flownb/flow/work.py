"""What the driver asks of the thing that it runs: functions, cells, targets, a tree or a queue."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from flownb.cache.history import Outcome
from flownb.engine.context import Host
from flownb.engine.errors import TaskError
from flownb.engine.events import Conflicted, Ended, Event, Opened, Planned
from flownb.engine.graph import Node
from flownb.engine.scheduler import Scheduler
from flownb.flow.items import Batch, ItemNode
from flownb.flow.options import RunOptions, task_name
from flownb.flow.progress import Progress
from flownb.lanes.job import Job

if TYPE_CHECKING:
    import pandas as pd

Verdict = Event | list[Event] | None
"""What happens to a task instead of running. None lets it run."""


class WorkHost(Host, Protocol):
    """The driver, as a `Work` sees it."""

    log: list[Event]
    scheduler: Scheduler
    clock: float
    state: str
    closed: threading.Event

    def note(self, task: str, text: str) -> None: ...
    def call(self, function: Callable[[], None]) -> None: ...
    def stop(self, *, now: bool) -> None: ...
    def follow_outer(self) -> None: ...


class Work(ABC):
    """The meaning of one run's tasks. The driver calls one method at a time, from any thread."""

    driver: WorkHost
    source = ""  # its notebook. That of a script is found by the store
    is_swept = False
    sweeps_rarely = False  # the collector's full sweeps are to be rarer while it runs

    def __init__(self, flow: str, options: RunOptions) -> None:
        self.flow = flow
        self.options = options
        self.batches: dict[str, Batch] = {}  # the items of each task that has some

    @abstractmethod
    def plan(self) -> Sequence[Node]:
        """Return the tasks to run, each after its ancestors. After an error, no run starts."""

    @abstractmethod
    def begin(self, node: Any, job: Job) -> Verdict:
        """Give the job its call, now that a task's turn has come, or say why there is none.

        `Ended` settles the task without running it, `Waiting` sends it back, and `move`
        takes it to another lane. An error fails the task.
        """

    @abstractmethod
    def finish(self, node: Any, job: Job) -> Conflicted | None:
        """Take `job.value`. What follows starts after this, and an error fails the task."""

    def discard(self, node: Any, job: Job) -> Conflicted | None:  # noqa: B027
        """Clean up after a call that failed, stopped or was cancelled."""

    def ended(self, event: Ended) -> None:
        """Hear that a task has reached its final state."""
        if self.batches and type(node := self.driver.scheduler.tasks[event.task].node) is ItemNode:
            self.batches[node.parent].ended(node, event)

    def move(self, node: Node) -> Planned:
        """Return the verdict that gives a task its turn again, as this node."""
        return Planned(self.driver.now(), "", [node], is_move=True)

    def more(self) -> Event | None:
        """Return an event that gives the scheduler more to do, now that every task has ended."""
        return None

    def settle(self, state: str) -> None:  # noqa: B027
        """Hear that there is no more to do. A run that is kept open may be planned again."""

    def close(self, state: str) -> None:  # noqa: B027
        """Hear that the run is over."""

    @abstractmethod
    def value(self, task: str) -> Any:
        """Return the result of a task that succeeded."""

    def preview(self) -> list[Event]:
        """Return what a run would do, as events. Nothing runs."""
        opened = Opened(0.0, "", self.flow, self.options.workers, time.time(), preview=True)
        return [opened, Planned(0.0, "", self.plan())]

    def has_task(self, flow: str, task: str) -> bool:
        """Whether a task that once stored results may still exist."""
        return True

    def rests_on(self, task: str) -> list[str]:
        """Return a task, and all those from which its inputs come."""
        return [task]

    def code_digest(self, tasks: Sequence[str]) -> str:
        """Return what changes when these tasks are edited. It is asked before any has its turn."""
        return ""

    def outcome(self) -> Outcome:
        """Return what the run has left in the store."""
        return Outcome()

    def name_of(self, task: object) -> str:
        return task_name(task)

    def item_table(self, task: str, progress: Progress) -> "pd.DataFrame":
        if task not in self.batches:
            raise TaskError(f'task "{task}" has no items in this run.')
        return self.batches[task].table(progress)
