"""What happens in a run. The ordered list of these is all that a view reads."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from flownb.engine.graph import Node

SUCCEEDED = frozenset({"done", "reused"})


@dataclass(slots=True, repr=False, eq=False)
class Event:
    time: float  # seconds from the run's start
    task: str  # empty when it concerns the whole run

    # Written once, since having them generated for each kind would add 3 ms to the import.
    def __repr__(self) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self))
        return f"{type(self).__name__}({', '.join(shown)})"

    def __eq__(self, other: object) -> bool:
        names = (each.name for each in fields(self))
        return type(self) is type(other) and all(
            getattr(self, n) == getattr(other, n) for n in names
        )


@dataclass(slots=True, repr=False, eq=False)
class Opened(Event):
    """The first event. A preview lists what would run, and runs nothing."""

    flow: str
    workers: int | None
    clock: float  # seconds since the epoch
    preview: bool = False


@dataclass(slots=True, repr=False, eq=False)
class Planned(Event):
    """Tasks join the run, each after its own ancestors. One that has ended starts over."""

    nodes: Sequence[Node]
    is_move: bool = False  # the one task gives back its `Start`, to have its turn as this new node


@dataclass(slots=True, repr=False, eq=False)
class Started(Event):
    attempt: int
    where: str  # the thread, process or worker
    queued_for: str = ""  # the resource that held it back


@dataclass(slots=True, repr=False, eq=False)
class Waiting(Event):
    """A task's turn came, but it must let these tasks end first."""

    on: tuple[str, ...]
    why: str = ""


@dataclass(slots=True, repr=False, eq=False)
class Postponed(Event):
    """A task's turn came, but it is to wait until it is `Offered` another. Never logged."""


@dataclass(slots=True, repr=False, eq=False)
class Offered(Event):
    """Never logged."""


@dataclass(slots=True, repr=False, eq=False)
class Ended(Event):
    state: str  # done, reused, failed, blocked, stopped or cancelled
    cpu: float = 0.0
    reason: str = ""
    traceback: str = ""
    saved: float = 0.0  # the seconds that a reused result had taken


@dataclass(slots=True, repr=False, eq=False)
class Throttled(Event):
    """An attempt has ended so, as a server refused it for `delay` seconds. Never logged."""

    end: Ended
    delay: float


@dataclass(slots=True, repr=False, eq=False)
class Retrying(Event):
    """An attempt failed, and the next one starts after `delay`."""

    delay: float
    cpu: float
    reason: str
    refused: bool = False  # by a server that asked for a pause, so it was no attempt


@dataclass(slots=True, repr=False, eq=False)
class Conflicted(Event):
    """These tasks went ahead of one that affects them, and each starts over.

    `task` is set if one of them has just returned from its lane. The others had ended.
    """

    tasks: tuple[str, ...]
    reason: str = ""  # of the first
    cpu: float = 0.0


@dataclass(slots=True, repr=False, eq=False)
class Printed(Event):
    text: str  # whole lines, except for a task's last words
    stream: str = "stdout"


@dataclass(slots=True, repr=False, eq=False)
class Displayed(Event):
    data: dict[str, Any]  # by MIME type, as in a notebook file
    metadata: dict[str, Any]
    display_id: str = ""  # it takes the place of the task's earlier display with this id


@dataclass(slots=True, repr=False, eq=False)
class Cleared(Event):
    """What the task has printed and displayed so far no longer counts."""


@dataclass(slots=True, repr=False, eq=False)
class Noted(Event):
    """A remark: why a task runs, or something about the whole run."""

    text: str


@dataclass(slots=True, repr=False, eq=False)
class Counted(Event):
    """Progress through a task's items. Each item that ends afterwards adds to these counts."""

    total: int
    done: int = 0
    reused: int = 0
    failed: int = 0


@dataclass(slots=True, repr=False, eq=False)
class Idled(Event):
    """A task waits at a bookmark, and gives up its worker meanwhile."""

    bookmark: str


@dataclass(slots=True, repr=False, eq=False)
class Resumed(Event):
    bookmark: str


@dataclass(slots=True, repr=False, eq=False)
class Holding(Event):
    """A running task "wants", "holds" or "frees" a resource, in a `with flownb.uses()`."""

    resource: str
    action: str
    slots: int = 1


@dataclass(slots=True, repr=False, eq=False)
class Stopping(Event):
    now: bool = False


@dataclass(slots=True, repr=False, eq=False)
class Cancelling(Event):
    """These tasks are no longer wanted. What follows them is not blocked."""

    tasks: tuple[str, ...]
    why: str = ""


@dataclass(slots=True, repr=False, eq=False)
class Tick(Event):
    """Time has passed. Never logged."""


@dataclass(slots=True, repr=False, eq=False)
class Settled(Event):
    """Every task so far has ended, but the run stays open for more."""

    state: str  # of the tasks since the last such event


@dataclass(slots=True, repr=False, eq=False)
class Closed(Event):
    """The last event."""

    state: str  # done, failed or stopped


Output = list[Printed | Displayed]


class Cursor:
    """Reads a log that may still be growing, and gives each event once."""

    def __init__(self, log: list[Event]) -> None:
        self._log = log
        self._position = 0

    def read(self) -> list[Event]:
        news = self._log[self._position :]
        self._position += len(news)
        return news


def add_output(output: Output, event: Printed | Displayed | Cleared) -> None:
    """Change a task's output as this event would change a cell's."""
    if isinstance(event, Cleared):
        output.clear()
        return
    if isinstance(event, Displayed) and event.display_id:
        for place in reversed(range(len(output))):
            if getattr(output[place], "display_id", "") == event.display_id:
                output[place] = event
                return
    output.append(event)
