"""The state of a run, folded from its events. Tables and views are all built from this."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.engine.reasons import Code, clauses, code_of, one_wait_a_cell

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = "task lane state start end wall cpu waited slack attempts reason".split()
_USUAL = (Code.NEW, Code.NEW_OR_EDITED, Code.REUSE_OFF, Code.NEVER_KEPT)
LIVE = ("pending", "running", "retrying", "idle")


@dataclass(slots=True)
class Span:
    """A stretch of time in which a task ran."""

    start: float
    end: float | None
    where: str


@dataclass(slots=True)
class Row:
    node: Node
    state: str = "pending"  # one of LIVE, or the state in which it ended
    planned: float = 0.0
    start: float | None = None
    end: float | None = None
    cpu: float = 0.0
    saved: float = 0.0  # by reusing its result
    attempts: int = 0
    runs: int = 1  # it may succeed, and then be needed again
    earlier_attempts: int = 0  # those of its earlier runs
    between_runs: float = 0.0  # seconds
    succeeded_at: float | None = None  # and it has not started since
    spans: list[Span] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str = ""  # why it did not succeed
    traceback: str = ""
    waits_on: tuple[str, ...] = ()  # order that was found during the run
    queued_for: str = ""
    bookmark: str = ""
    output: ev.Output = field(default_factory=list)
    edits: int = 0  # how often its output has changed
    superseded: bool = False  # it is planned once more, and only the last time's output counts
    count: ev.Counted | None = None

    @property
    def upstream(self) -> tuple[str, ...]:
        return self.node.needs + self.node.after + self.waits_on

    @property
    def remarks(self) -> list[str]:
        queued = [Code.WAITED_FOR(self.queued_for)] if self.queued_for else []
        said = (clause for text in (self.error, *self.notes, *queued) for clause in clauses(text))
        # What nearly every task says goes last, where a narrow column can do without it.
        return sorted(one_wait_a_cell(said), key=lambda clause: code_of(clause) in _USUAL)

    @property
    def reason(self) -> str:
        return "; ".join(self.remarks)

    def begin(self, time: float) -> None:
        self.state, self.start = "running", time if self.start is None else self.start
        if self.succeeded_at is not None:
            self.runs, self.earlier_attempts = self.runs + 1, self.attempts
            self.between_runs += time - self.succeeded_at
            self.succeeded_at = None

    def start_over(self) -> None:
        self.state, self.end, self.error, self.superseded = "pending", None, "", bool(self.output)

    def text(self) -> str:
        """Return all that it printed and displayed, as plain text."""
        return "".join(
            part.text if isinstance(part, ev.Printed) else part.data.get("text/plain", "") + "\n"
            for part in self.output
        )


class Progress:
    def __init__(self, events: Iterable[ev.Event] = ()) -> None:
        self.opened = ev.Opened(0.0, "", "", None, 0.0)
        self.state = "running"  # then stopping, or done, failed or stopped
        self.now = 0.0
        self.notes: list[str] = []
        self.rows: dict[str, Row] = {}  # with items and plain cells; `tasks` leaves those out
        self.seen = 0
        self._tasks: dict[str, Row] = {}
        self._plans = 0
        self._sorted: tuple[int, list[Row]] = 0, []  # those by position, after so many plans
        for event in events:
            self.apply(event)

    def catch_up(self, events: list[ev.Event]) -> "Progress":
        """Apply what has been added to a growing log."""
        for event in events[self.seen :]:
            self.apply(event)
        return self

    def tasks(self) -> list[Row]:
        """Return the rows to show, by position: no items, and only plain cells that had to run."""
        plans, rows = self._sorted
        if plans != self._plans:
            plans, rows = self._plans, sorted(self._tasks.values(), key=lambda r: r.node.position)
            self._sorted = plans, rows
        return [row for row in rows if not row.node.plain or row.attempts or row.state == "failed"]

    def apply(self, event: ev.Event) -> None:
        self.seen += 1
        self.now = max(self.now, event.time)
        if isinstance(event, ev.Conflicted):
            return self._start_over(event)
        if event.task:
            if row := self.rows.get(event.task):
                self._apply_to(row, event)
            return None
        match event:
            case ev.Opened():
                self.opened = event
            case ev.Planned():
                for node in event.nodes:
                    row = self.rows.get(node.name) or Row(node, planned=event.time)
                    self.rows[node.name] = row
                    row.node = node
                    row.start_over()
                    if not node.parent:
                        self._tasks[node.name] = row
                self._plans += 1
                self.state = self.state if self.state == "stopping" else "running"
            case ev.Noted():
                self.notes.append(event.text)
            case ev.Stopping():
                self.state = "stopping"
            case ev.Settled() if self.state != "stopping":
                self.state = event.state
            case ev.Closed():
                self.state = event.state
                self._end_the_rest(event)
        return None

    def _start_over(self, event: ev.Conflicted) -> None:
        for name in event.tasks:
            self._pause(self.rows[name], event.time, event.cpu if name == event.task else 0.0)
            self.rows[name].start_over()
        if event.reason:
            self.rows[event.tasks[0]].notes.append(event.reason)

    def _end_the_rest(self, closed: ev.Closed) -> None:
        """Give a final state to the tasks that never ended, as their process was killed."""
        for row in self.rows.values():
            if row.state in LIVE and closed.state != "done":
                never_began = closed.state == "failed" and row.state == "pending"
                row.state, row.end = "blocked" if never_began else closed.state, closed.time
                self._pause(row, closed.time, 0.0)

    def _apply_to(self, row: Row, event: ev.Event) -> None:
        parent = self.rows.get(row.node.parent)
        match event:
            case ev.Started() if row.state in LIVE:  # else it was cancelled in the same breath
                row.begin(event.time)
                row.error = row.traceback = ""
                row.attempts += 1
                row.queued_for = event.queued_for or row.queued_for
                row.spans.append(Span(event.time, None, event.where))
                if row.superseded:
                    row.output, row.superseded = [], False
                if parent:
                    parent.begin(event.time)
                    parent.attempts = max(parent.attempts, row.attempts)
            case ev.Ended():
                # A task that ran, and was then found up to date in a later pass, did run.
                ran = event.state == "reused" and row.attempts
                row.state = "done" if ran else event.state
                row.end = row.spans[-1].end if ran and row.spans else event.time
                if row.state == "done" and row.attempts and row.succeeded_at is None:
                    row.succeeded_at = event.time
                row.traceback, row.bookmark = event.traceback, ""
                row.saved = 0.0 if row.attempts else event.saved
                self._pause(row, event.time, event.cpu)
                if event.state not in ev.SUCCEEDED:
                    row.error = event.reason
                elif event.reason and not ran:
                    row.notes.append(event.reason)
                if parent and parent.count:
                    parent.cpu += row.cpu
                    parent.count.done += event.state == "done"
                    parent.count.failed += event.state == "failed"
            case ev.Printed() | ev.Displayed() | ev.Cleared():
                if row.superseded:
                    row.output, row.superseded = [], False
                for each in (row, parent) if parent else (row,):
                    ev.add_output(each.output, event)
                    each.edits += 1
            case ev.Noted() if event.text not in row.notes:
                row.notes.append(event.text)
            case ev.Retrying():
                row.state, row.error = "retrying", event.reason
                row.attempts -= event.refused
                self._pause(row, event.time, event.cpu)
            case ev.Waiting():
                others = (name for name in event.on if not self.rows[name].node.parent)
                row.waits_on = tuple(dict.fromkeys((*row.waits_on, *others)))
                if event.why and event.why not in row.notes:
                    row.notes.append(event.why)
            case ev.Counted():
                row.count = ev.Counted(
                    event.time, event.task, event.total, event.done, event.reused, event.failed
                )
            case ev.Idled() if row.state == "running":
                row.state, row.bookmark = "idle", event.bookmark
                self._pause(row, event.time, 0.0)
            case ev.Resumed() if row.state == "idle":
                row.state, row.bookmark = "running", ""
                row.spans.append(Span(event.time, None, row.spans[-1].where))
            case ev.Holding() if event.action == "wants":
                row.queued_for = event.resource

    @staticmethod
    def _pause(row: Row, time: float, cpu: float) -> None:
        row.cpu += cpu
        if row.spans and row.spans[-1].end is None:
            row.spans[-1].end = time

    def wall(self, row: Row) -> float:
        if row.start is None:
            return 0.0
        end = row.succeeded_at or (self.now if row.end is None else row.end)
        return end - row.start - row.between_runs

    def saved(self) -> tuple[float, float]:
        """Return the seconds that reuse has spared, and those that overlap has.

        Threads that take turns on the GIL gain nothing by overlapping, so the time for which one
        that computed may have waited for the others is left out.
        """
        rows = [row for row in self.rows.values() if not row.node.idles]
        spans = sorted((s.start, s.end) for row in rows for s in row.spans if s.end is not None)
        covered = reached = 0.0
        for start, end in spans:
            covered += max(0.0, end - max(start, reached))
            reached = max(reached, end)
        threads = [row for row in rows if row.spans and row.node.lane in ("thread", "sync")]
        cpu, alone = sum(row.cpu for row in threads), sum(end - start for start, end in spans)
        for row in threads:
            wall = sum(s.end - s.start for s in row.spans if s.end is not None)
            alone -= max(0.0, min(wall - row.cpu, cpu - row.cpu)) if row.cpu > wall / 20 else 0.0
        return sum(row.saved for row in rows), max(0.0, alone - covered)

    def waited(self, row: Row) -> float:
        """Return how long it was ready, but held back by workers, resources or a sync task."""
        if row.start is None:
            return 0.0
        ends = (self.rows[name].end for name in row.upstream)
        ready = max((end for end in ends if end is not None and end <= row.start), default=0.0)
        return max(0.0, row.start - max(ready, row.planned))

    def slack(self) -> dict[str, float]:
        """Return how much longer each task could have taken without lengthening the run."""
        order = self._in_order()
        finish: dict[str, float] = {}
        for row in order:
            before = max((finish.get(name, 0.0) for name in row.upstream), default=0.0)
            finish[row.node.name] = before + self._length(row)
        latest = dict.fromkeys(finish, max(finish.values(), default=0.0))
        for row in reversed(order):
            begin = latest[row.node.name] - self._length(row)
            for name in row.upstream:
                if name in latest:
                    latest[name] = min(latest[name], begin)
        return {name: max(0.0, round(latest[name] - finish[name], 9)) for name in finish}

    def _length(self, row: Row) -> float:
        # A cancelled task lasted only because others did.
        return 0.0 if row.state == "cancelled" else self.wall(row)

    def critical_path(self) -> list[str]:
        """Return the tasks that ran and had no slack, in order. Unrelated tasks give none."""
        if not any(row.upstream for row in self._tasks.values()):
            return []
        slack = self.slack()
        rows = [r for r in self._in_order() if r.start is not None and not slack[r.node.name]]
        return [row.node.name for row in rows]

    def _in_order(self) -> list[Row]:
        # A task ends after all that it waited for, and the sort keeps the plan's order otherwise.
        return sorted(self._tasks.values(), key=lambda r: self.now + 1 if r.end is None else r.end)

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        slack, nan = self.slack(), float("nan")
        rows = [
            (
                *(row.node.name, row.node.lane, row.state),
                *(nan if time is None else time for time in (row.start, row.end)),
                *(self.wall(row), row.cpu, self.waited(row), slack[row.node.name]),
                *(row.attempts, row.reason),
            )
            for row in self.tasks()
        ]
        return pd.DataFrame(rows, columns=COLUMNS)
