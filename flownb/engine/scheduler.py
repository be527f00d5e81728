"""Decides what starts when: events in, commands out.

A task is *pending* until everything it waits for has ended, then *ready* in a line, then *active*
from its `Start` until its lane answers with `Ended` or `Waiting`. A failed attempt with retries
left is pending again until its back-off has passed. Any other state is final, unless the task is
`Planned` again or is `Conflicted`, which also takes back an attempt without counting it.

A cancelled attempt is *abandoned*: the task's fate is settled at once, but the attempt keeps its
resources, and bars the next one, until its lane reports that it has really gone.

The commands are `Start`, `Cancel`, `Wake`, and events, which are to be logged.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any

from flownb.engine import events as ev
from flownb.engine.claims import WORKERS, Claims, Line
from flownb.engine.errors import quoted
from flownb.engine.graph import Claim, Node
from flownb.engine.reasons import Code, joined

FIRST_BACKOFF, MAX_BACKOFF = 0.2, 30.0
MIN_PAUSE, MAX_PAUSE = 1.0, 900.0  # that a server may ask for; the latter is between two successes
# Seconds that a run with nothing else to do waits for an abandoned attempt: for one that timed
# out, and for one that was only stopped, and so is likely to end.
ABANDONED_TIMEOUT, STOPPED_TIMEOUT = 10.0, 600.0
OPEN = ("pending", "ready", "active")


@dataclass(slots=True)
class Start:
    node: Node
    attempt: int
    queued_for: str


@dataclass(slots=True)
class Cancel:
    task: str


@dataclass(slots=True)
class Wake:
    """Send a `Tick` at this time."""

    at: float


Command = Start | Cancel | Wake | ev.Event


@dataclass(slots=True, eq=False)
class TaskState:
    node: Node
    line: Line
    followers: list["TaskState"]  # blocked if this one does not succeed
    state: str = "pending"
    unmet: int = 0
    attempts: int = 0
    watchers: list["TaskState"] | None = None  # only want it out of the way
    excused: bool = False  # cancelled on purpose, so what follows may go on


class Scheduler:
    def __init__(
        self, workers: int | None = None, cpus: int = 1, fail_fast: bool = False, seed: int = 0
    ) -> None:
        self.tasks: dict[str, TaskState] = {}
        self.resources = Claims(workers, cpus)
        self.unfinished = 0
        self.has_failures = False
        self.halted = ""  # once set, nothing starts, and what has not started ends in this state
        self.abandoned: dict[str, tuple[Claim, ...]] = {}
        self._stopped: set[str] = (
            set()
        )  # those of them that an earlier run left when it was stopped
        self._fail_fast = fail_fast
        self._seed = seed
        self._active: dict[str, TaskState] = {}
        self._idle: dict[str, str] = {}  # task → bookmark
        self._resuming: dict[str, list[str]] = {}  # answered, but queueing for its worker
        self._postponed: set[str] = set()
        self._sync = ""  # the task that occupies the scheduler's thread
        self._timers: list[
            tuple[float, int, TaskState, int, str]
        ] = []  # when, serial, _, attempt, kind
        self._serials = count()
        self._wake = float("inf")
        self._give_up: float | None = None
        self._now = 0.0
        self._out: list[Command] = []

    def step(self, event: ev.Event) -> list[Command]:
        out = self._out = []
        if event.time > self._now:
            self._now = event.time
        _HANDLERS.get(type(event), Scheduler._log)(self, event)
        if self.resources.busy:
            self._start_ready()
        if self.unfinished and not self._active:
            self._detect_stall()
        return out

    @property
    def active(self) -> Iterable[TaskState]:
        return self._active.values()

    def inherit(self, task: str, claims: tuple[Claim, ...], *, stopped: bool = False) -> None:
        """Take over an attempt that an earlier run abandoned."""
        self._stopped.update([task] * stopped)
        self.abandoned[task] = claims
        for resource, _ in claims:
            self.resources.holders.setdefault(resource, set()).add(task)

    def restart(self, workers: int | None, cpus: int, fail_fast: bool) -> None:
        """Go on under other options, now that every task has ended."""
        self.resources, self.halted, self._fail_fast = Claims(workers, cpus), "", fail_fast
        for name, claims in self.abandoned.items():
            self.inherit(name, claims)

    def outcome(self, names: Iterable[str] | None = None) -> str:
        """Return how a run of these tasks, or of all, has ended."""
        tasks = self.tasks.values() if names is None else map(self.tasks.__getitem__, names)
        ends = {
            task.state
            for task in tasks
            if task.state != "done" and not (task.node.optional and task.state == "failed")
        }
        return "failed" if "failed" in ends else "stopped" if "stopped" in ends else "done"

    def _log(self, event: ev.Event) -> None:
        self._out.append(event)

    def _planned(self, event: ev.Planned) -> None:
        self._out.append(event)
        if event.is_move and (task := self._active.get(event.nodes[0].name)):
            self._take_back(task)
            task.node, task.line = event.nodes[0], self.resources.line_for(event.nodes[0])
            self._make_ready(task)
        else:
            self._add(event.nodes)

    def _conflicted(self, event: ev.Conflicted) -> None:
        if event.task and event.task not in self._active:  # cancelled in the same breath
            return self._ended(ev.Ended(event.time, event.task, "cancelled"))
        self._out.append(event)
        tasks = [self.tasks[name] for name in event.tasks]
        if task := self._active.get(event.task):
            self._take_back(task)
            watchers, task.watchers = task.watchers or [], None
            for watcher in watchers:  # one may only have wanted this attempt out of the way
                if watcher.state == "pending":
                    self._meet(watcher)
            self._make_ready(task)
        return self._add(
            [t.node for t in tasks if t.state not in OPEN and t.node.name != event.task]
        )

    def _add(self, nodes: Iterable[Node]) -> None:
        tasks, line_for = self.tasks, self.resources.line_for
        for node in nodes:
            old = tasks.get(node.name)
            if old is not None and old.state in OPEN:
                continue
            task = tasks[node.name] = TaskState(node, line_for(node), [])
            self.unfinished += 1
            for name in node.needs + node.after:
                upstream = tasks[name]
                if upstream.state in OPEN:
                    upstream.followers.append(task)
                    task.unmet += 1
                elif task.state == "pending" and self._blocks(upstream, task):
                    self._finish(task, self._held_back(task, upstream))
            if task.state == "pending" and (self.halted or not task.unmet):
                self._make_ready(task)

    def _waiting(self, event: ev.Waiting) -> None:
        task = self._active.get(event.task)
        if task is None:  # cancelled in the same breath
            return self._ended(ev.Ended(event.time, event.task, "cancelled"))
        self._out.append(event)
        self._take_back(task)
        for name in event.on:
            other = self.tasks[name]
            if other.state in OPEN:
                other.watchers = other.watchers or []
                other.watchers.append(task)
                task.unmet += 1
        return self._make_ready(task) if self.halted or not task.unmet else None

    def _postpone(self, event: ev.Postponed) -> None:
        task = self._active.get(event.task)
        if task is None:  # cancelled in the same breath
            return self._ended(ev.Ended(event.time, event.task, "cancelled"))
        self._take_back(task)
        self._postponed.add(event.task)
        return self._make_ready(task) if self.halted else None

    def _offered(self, event: ev.Offered) -> None:
        if event.task in self._postponed:
            self._postponed.remove(event.task)
            if (task := self.tasks[event.task]).state == "pending":
                self._make_ready(task)

    def _started(self, event: ev.Started) -> None:
        # The clock runs from here, so that starting a worker process is not held against a task.
        if task := self._active.get(event.task):
            self._out.append(event)
            if task.node.timeout and task.node.lane != "sync":
                self._set_timer(event.time + task.node.timeout, task, "timeout")

    def _ended(self, event: ev.Ended, pause: float = 0.0) -> None:
        task = self._active.get(event.task)
        if task is not None:
            self._deactivate(task)
            self.resources.free(task.line.claims, event.task)
            if event.state == "done":
                task.line.paused_since = None
            self._settle(task, event, pause)
        elif event.task in self.abandoned:
            self.resources.free(self.abandoned.pop(event.task), event.task)
            task = self.tasks.get(event.task)
            if task and task.state == "pending" and not task.unmet:
                self._make_ready(task)

    def _throttled(self, event: ev.Throttled) -> None:
        """All of a task's items wait, and the refusal is no attempt. Any other task backs off."""
        task, end, now = self._active.get(event.task), event.end, self._now
        delay = max(event.delay, MIN_PAUSE)
        if task is None or not task.node.parent:
            return self._ended(end, min(delay, MAX_PAUSE))
        line = task.line
        line.paused_since = now if line.paused_since is None else line.paused_since
        if now + delay - line.paused_since > MAX_PAUSE:
            end.reason = joined(end.reason, Code.PAUSE_TOO_LONG(MAX_PAUSE / 60))
            return self._ended(end)
        line.next_start = max(line.next_start, now + delay)
        self._take_back(task)
        self._out.append(ev.Retrying(now, event.task, delay, end.cpu, end.reason, True))
        self._out.append(ev.Noted(now, task.node.parent, Code.PAUSED_BY_SERVER()))
        return self._make_ready(task)

    def _tick(self, event: ev.Tick) -> None:
        self._wake = float("inf")
        while self._timers and self._timers[0][0] <= self._now:
            _, _, task, attempt, kind = heappop(self._timers)
            if task.attempts != attempt:
                continue
            if kind == "retry" and task.state == "pending":
                task.unmet = 0
                self._make_ready(task)
            elif kind == "timeout" and task.state == "active":
                self._abort(task, "failed", Code.TIMED_OUT(task.node.timeout or 0))
        if self._timers:
            self._wake_at(self._timers[0][0])

    def _stopping(self, event: ev.Stopping) -> None:
        self._out.append(event)
        self._halt("stopped", Code.STOPPED_NOW() if event.now else "")

    def _cancelling(self, event: ev.Cancelling) -> None:
        tasks = [t for t in map(self.tasks.__getitem__, event.tasks) if t.state in OPEN]
        for task in tasks:
            task.excused = True
        for task in tasks:
            self._abort(task, "cancelled", event.why)

    def _idled(self, event: ev.Idled) -> None:
        self._out.append(event)
        if event.task in self._active:
            self._idle[event.task] = event.bookmark
            if event.task != self._sync:  # which goes on occupying its thread
                self.resources.give_back(WORKERS, event.task)
            if self.halted:
                self._halt(self.halted, "")

    def _resumed(self, event: ev.Resumed) -> None:
        # Logging the event is what lets the task go on. It needs its worker back first.
        if self._idle.pop(event.task, None) is not None and event.task != self._sync:
            node = self.tasks[event.task].node
            self._resuming.setdefault(event.task, []).append(event.bookmark)
            self.resources.enqueue(self.resources.line_for(Node("", lane=node.lane)), node)
        elif event.task in self._resuming:
            self._resuming[event.task].append(event.bookmark)
        elif event.task in self._active:
            self._out.append(event)

    def _holding(self, event: ev.Holding) -> None:
        self._out.append(event)
        name, resources = event.task, self.resources
        resources.wants.pop(name, None)
        if event.action == "frees":
            resources.give_back(event.resource, name)
        elif event.action == "holds" and (name in self._active or name in self.abandoned):
            resources.borrow(event.resource, name)
        elif name in self._active:
            resources.wants[name] = (event.resource, event.slots)
            if story := resources.deadlock(name):
                self._abort(self.tasks[name], "failed", Code.DEADLOCK(*story))

    def _make_ready(self, task: TaskState) -> None:
        name = task.node.name
        if self.halted:
            self._finish(task, ev.Ended(self._now, name, self.halted, 0.0, self._halt_reason()))
        elif name not in self.abandoned:
            task.state = "ready"
            self.resources.enqueue(task.line, task.node)

    def _start_ready(self) -> None:
        resources, now = self.resources, self._now
        while resources.busy and not self._sync:
            line = resources.next_line(now)
            if line is None:
                for line in resources.busy:
                    if line.next_start > now:
                        self._wake_at(line.next_start)
                return
            name = resources.dequeue(line)
            task = self.tasks[name]
            if task.state == "ready" and task.line is line:  # else cancelled while it queued
                task.state = "active"
                task.attempts += 1
                self._active[name] = task
                self._give_up = None
                if line.claims:
                    resources.take(line.claims, name)
                if line.gap:
                    line.next_start = now + line.gap
                if task.node.lane == "sync":
                    self._sync = name
                self._out.append(Start(task.node, task.attempts, line.stalled_on))
            elif name in self._resuming:
                resources.take(line.claims, name)
                self._out += [ev.Resumed(now, name, mark) for mark in self._resuming.pop(name)]

    def _deactivate(self, task: TaskState) -> None:
        name = task.node.name
        del self._active[name]
        task.state = "pending"
        if self._sync == name:
            self._sync = ""
        if self._idle or self._resuming or self.resources.wants:
            for waits in (self._idle, self._resuming, self.resources.wants):
                waits.pop(name, None)

    def _take_back(self, task: TaskState) -> None:
        """Undo a `Start` that does not count as an attempt."""
        self._deactivate(task)
        self.resources.free(task.line.claims, task.node.name)
        task.attempts -= 1

    def _abort(self, task: TaskState, state: str, reason: str) -> None:
        name = task.node.name
        if task.state == "active":
            self._deactivate(task)
            self.abandoned[name] = task.line.claims
            self._out.append(Cancel(name))
        if task.state in OPEN:
            self._settle(task, ev.Ended(self._now, name, state, 0.0, reason))

    def _settle(self, task: TaskState, end: ev.Ended, pause: float = 0.0) -> None:
        if end.state != "failed":
            self._finish(task, end)
        elif task.attempts <= task.node.retries and not self.halted:
            longest = min(FIRST_BACKOFF * 2 ** min(task.attempts - 1, 16), MAX_BACKOFF)
            jitter = Random(f"{self._seed} {end.task} {task.attempts}").uniform(0.5, 1.0)
            task.unmet, delay = 1, max(longest * jitter, pause)  # the back-off
            self._out.append(ev.Retrying(end.time, end.task, delay, end.cpu, end.reason))
            self._set_timer(self._now + delay, task, "retry")
        elif task.attempts <= task.node.retries and task.node.parent and self.halted == "stopped":
            reason = Code.STOPPED_BEFORE_RETRY(end.reason)
            self._finish(task, ev.Ended(end.time, end.task, "stopped", end.cpu, reason))
        else:
            self._finish(task, end)
            if self._fail_fast and not task.node.optional:
                self._halt("cancelled", Code.UPSTREAM_FAILED(end.task))

    def _finish(self, task: TaskState, end: ev.Ended) -> None:
        task.state = end.state
        ending = [(task, end)]
        for task, end in ending:  # grows as a failure spreads
            self.unfinished -= 1
            self._out.append(end)
            if not (succeeded := end.state in ev.SUCCEEDED):
                self.has_failures = True
            for follower in task.followers:
                if follower.state != "pending":
                    continue
                if succeeded or not self._blocks(task, follower):
                    self._meet(follower)
                else:
                    held = self._held_back(follower, task)
                    follower.state = held.state
                    ending.append((follower, held))
            for watcher in task.watchers or ():
                if watcher.state == "pending":
                    self._meet(watcher)
                    if self.halted and not watcher.unmet and watcher.node.name == task.node.parent:
                        self._make_ready(watcher)  # which ends it

    def _meet(self, task: TaskState) -> None:
        task.unmet -= 1
        if not task.unmet and not self.halted and not task.excused:
            self._make_ready(task)

    def _blocks(self, upstream: TaskState, task: TaskState) -> bool:
        if upstream.state in ev.SUCCEEDED:
            return False
        tolerated = upstream.excused or (upstream.node.optional and upstream.state == "failed")
        return not tolerated or upstream.node.name in task.node.needs

    def _held_back(self, task: TaskState, upstream: TaskState) -> ev.Ended:
        state = "blocked" if upstream.state in ("failed", "blocked") else upstream.state
        name, ended = upstream.node.name, upstream.state
        reason = (
            Code.UPSTREAM_FAILED(name) if ended == "failed" else Code.UPSTREAM_ENDED(name, ended)
        )
        return ev.Ended(self._now, task.node.name, state, 0.0, reason)

    def _halt(self, state: str, abort_because: str) -> None:
        """Start nothing more. Running tasks are cancelled if a reason is given."""
        self.halted = self.halted or state
        # A task outlasts its running items, so that their results are kept.
        busy = set() if abort_because else {task.node.parent for task in self._active.values()}
        for name, task in self.tasks.items():
            if task.state == "active" and abort_because:
                self._abort(task, state, abort_because)
            elif name in busy:
                continue
            elif task.state in ("pending", "ready") or name in self._idle:
                self._abort(task, self.halted, self._halt_reason())

    def _halt_reason(self) -> str:
        return Code.RUN_STOPPED() if self.halted == "stopped" else Code.OTHER_TASK_FAILED()

    def _set_timer(self, at: float, task: TaskState, kind: str) -> None:
        heappush(self._timers, (at, next(self._serials), task, task.attempts, kind))
        self._wake_at(at)

    def _wake_at(self, at: float) -> None:
        if at < self._wake:
            self._wake = at
            self._out.append(Wake(at))

    def _detect_stall(self) -> None:
        """Nothing runs. Unless time alone will change that, fail the tasks that are stuck."""
        if any(self.tasks[name].state == "pending" for name in self._postponed):
            return
        if any(line.next_start > self._now for line in self.resources.busy) or any(
            kind == "retry" and task.state == "pending" for _, _, task, _, kind in self._timers
        ):
            return
        if self.abandoned:
            stopped = not self._stopped.isdisjoint(self.abandoned)
            if stopped and not self._give_up:
                self._out.append(ev.Noted(self._now, "", Code.WAITS_FOR_ABANDONED()))
            patience = STOPPED_TIMEOUT if stopped else ABANDONED_TIMEOUT
            self._give_up = self._give_up or self._now + patience
            if self._now < self._give_up:
                self._wake_at(self._give_up)
                return
        stuck = [t for t in self.tasks.values() if t.state in OPEN]
        for task in sorted(stuck, key=lambda t: t.unmet > 0):
            if task.state in OPEN:
                reason = Code.STALLED(self._obstacle(task))
                self._finish(task, ev.Ended(self._now, task.node.name, "failed", 0.0, reason))

    def _obstacle(self, task: TaskState) -> str:
        if task.node.name in self.abandoned:
            return "its own abandoned attempt, which is still running"
        if task.state == "ready":
            resource = task.line.stalled_on
            holders = quoted(sorted(self.resources.holders.get(resource, ())))
            return f"`{resource}`, held by the abandoned {holders}"
        return quoted(name for name, other in self.tasks.items() if task in (other.watchers or ()))


_HANDLERS: dict[type[ev.Event], Callable[[Scheduler, Any], None]] = {
    ev.Planned: Scheduler._planned,
    ev.Conflicted: Scheduler._conflicted,
    ev.Waiting: Scheduler._waiting,
    ev.Postponed: Scheduler._postpone,
    ev.Offered: Scheduler._offered,
    ev.Started: Scheduler._started,
    ev.Ended: Scheduler._ended,
    ev.Throttled: Scheduler._throttled,
    ev.Tick: Scheduler._tick,
    ev.Stopping: Scheduler._stopping,
    ev.Cancelling: Scheduler._cancelling,
    ev.Idled: Scheduler._idled,
    ev.Resumed: Scheduler._resumed,
    ev.Holding: Scheduler._holding,
}
SCHEDULED = frozenset(_HANDLERS)
"""The events that the scheduler acts on. The others may go straight to the log."""
