"""What the driver asks of the thing that it runs: functions, cells, targets or a tree."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from flownb.engine.errors import FlowError
from flownb.engine.events import Ended, Event, Opened, Planned
from flownb.engine.graph import Node
from flownb.flow.items import Batch, Item
from flownb.flow.options import RunOptions, task_name
from flownb.lanes.job import Job

if TYPE_CHECKING:
    from flownb.flow.driver import Driver


class Work(ABC):
    """The meaning of one run's tasks. The driver calls one method at a time, from any thread."""

    driver: "Driver"

    def __init__(self, flow: str, options: RunOptions) -> None:
        self.flow = flow
        self.options = options
        self.batches: dict[str, Batch] = {}  # the items of each task that has some

    @abstractmethod
    def plan(self) -> Sequence[Node]:
        """The tasks to run, each after its ancestors. An error here means that no run starts."""

    @abstractmethod
    def begin(self, node: Any, job: Job) -> Event | list[Event] | None:
        """A task's turn has come. Give the job its call, or say why there is none.

        `Ended` settles the task without running it, `Waiting` sends it back, and `Planned` with a
        new node of the same name moves it to another lane. An error fails the task.
        """

    @abstractmethod
    def finish(self, node: Any, job: Job) -> None:
        """The call returned `job.value`. What follows starts after this. An error fails it."""

    def discard(self, node: Any, job: Job) -> None:  # noqa: B027
        """The call has gone, and its result does not count: it failed, stopped or was cancelled."""

    def ended(self, event: Ended) -> None:
        """A task has reached its final state."""
        if self.batches and type(node := self.driver.scheduler.tasks[event.task].node) is Item:
            self.batches[node.parent].ended(node, event)

    def replan(self) -> Sequence[Node]:
        """Every task has ended. Any that are returned run once more."""
        return ()

    def close(self, state: str) -> None:  # noqa: B027
        """The run is over."""

    @abstractmethod
    def value(self, task: str) -> Any:
        """The result of a task that succeeded."""

    def preview(self) -> list[Event]:
        """What a run would do, as events. Nothing runs."""
        opened = Opened(0.0, "", self.flow, self.options.workers, time.time(), preview=True)
        return [opened, Planned(0.0, "", self.plan())]

    def has_task(self, flow: str, task: str) -> bool:
        """False only if a task that once stored results is known to have gone."""
        return True

    def name_of(self, task: object) -> str:
        return task_name(task)

    def batch(self, task: str) -> Batch:
        if task not in self.batches:
            raise FlowError(f'task "{task}" has no items in this run.')
        return self.batches[task]
