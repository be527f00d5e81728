"""`--on auto`: when a task starts, and whether on a thread or in a process.

Each such task is postponed at first, and then offered a turn when there is room for it:

- on a thread, if nothing runs in this process, or what does leaves the GIL and a core free;
- in a process, if the GIL is held, a core is free, and a worker has imported what it needs.

The task at the head of the longest chain, as far as history knows, is offered its turn first.
"""

import sys
import time
from collections.abc import Callable, Collection
from heapq import nlargest
from typing import NamedTuple

from flownb.adapters import adapter
from flownb.analysis.effects import Prediction
from flownb.cache.keys import Key
from flownb.engine import events as ev
from flownb.flow.work import Work
from flownb.lanes import load
from flownb.lanes.threads import pool
from flownb.tracing import patches
from flownb.values.libraries import DRAWING

SHORT_SECONDS = 0.05  # a task that took less is not worth moving
UNKNOWN_SECONDS = 0.5  # what a task without history is taken to need
IMPORT_SECONDS = 1.0
BYTES_PER_SECOND = 100e6  # at which inputs go to a process and are checked there
PAUSE_SECONDS, MAX_PAUSE_SECONDS, MIN_SEEN_FREE = 0.02, 0.2, 5


class Crossing(NamedTuple):
    """What it takes to run a task in another process."""

    libraries: Collection[str]
    size: int


def may_cross(key: Key, prediction: Prediction) -> bool:
    """Whether a task is sure to give the same in another process. A set may change its order."""
    is_special = prediction.snapshot or prediction.plots or prediction.spawns or prediction.pickles
    is_adapted = any(adapter(name).takes_turns or adapter(name).state for name in key.libraries)
    is_data = key.traits.keys() <= {"object"} and key.libraries.isdisjoint(DRAWING)
    return is_data and not (is_special or is_adapted or key.snapshot_cause())


class Placer:
    """All of it is called between two steps of the driver, except `_watch`."""

    def __init__(self, work: Work, seconds_of: Callable[[str], float | None]) -> None:
        """`seconds_of` gives how long a task took last time."""
        self._work, self._seconds_of = work, seconds_of
        self._seconds: dict[str, float | None] = {}
        self._chains: dict[str, float] = {}
        self._waiting: dict[str, None] = {}  # for room
        self._offered: dict[str, str] = {}  # by task: the lane in which there is room
        self._needs: dict[str, Collection[str] | None] = {}  # the modules; None if it cannot cross
        self._is_watching = self._has_watched = self._is_due = False
        self._changes = 0  # of what is running
        self._quiet_since = 0.0  # the last of them
        self._seen_free = 0  # how many times in a row the GIL was
        self.is_paused: Callable[[], bool] = lambda: False

    def postpone(self, name: str) -> ev.Postponed | None:
        """Return the event that makes a task wait for room, unless it has been offered some."""
        if name in self._offered or self._work.options.workers == 1:
            return None
        self._waiting[name] = None
        self.look_again()
        return ev.Postponed(self._work.driver.now(), name)

    def lane(self, name: str, crossing: Callable[[], Crossing | None]) -> str | None:
        """Return the lane for a task that has to run, or None if it must be postponed again."""
        lane, seconds = self._offered.get(name, "thread"), self._took(name)
        if lane == "thread" or (seconds is not None and seconds < SHORT_SECONDS):
            return "thread"
        if name not in self._needs:
            found = crossing()
            pays = found and found.size / BYTES_PER_SECOND < (seconds or UNKNOWN_SECONDS) / 2
            self._needs[name] = _modules(found.libraries) if found and pays else None
        if self._may_cross(name):
            return "process"
        del self._offered[name]
        return None

    def keep_here(self, name: str) -> None:
        self._needs[name] = None
        self.forget(name)

    def forget(self, name: str) -> None:
        """Hear that a task has started or ended, or has had its turn for nothing."""
        self._offered.pop(name, None)
        self._waiting.pop(name, None)
        self._changes, self._seen_free = self._changes + 1, 0
        self._quiet_since = self._work.driver.now()
        self.look_again()

    def look_again(self) -> None:
        if self._waiting and not self._is_due:
            self._is_due = True
            self._work.driver.call(self._offer)  # after the turns that are already under way

    def settle(self) -> None:
        self._waiting, self._offered = {}, {}
        if self._has_watched:
            self._has_watched = False
            patches.QUICKER_SWITCHES.release()

    def _offer(self, measured: load.Load | None = None) -> None:
        self._is_due, tasks = False, self._work.driver.scheduler.tasks
        self._waiting = {name: None for name in self._waiting if tasks[name].state == "pending"}
        if not self._waiting or self._offered or self.is_paused():
            return
        lanes = [task.node.lane for task in self._work.driver.scheduler.active]
        free, lane, count = load.cpus() - lanes.count("process"), "", 1
        is_idle = measured is not None and measured.cores < load.IDLE_CORES
        if all(each in ("process", "dask") for each in lanes):
            lane = "thread" if free > 0 else ""
        elif measured and (is_idle or measured.cores < free - 0.7):
            # One look proves little: other threads or programs may have been in the way.
            self._seen_free = 0 if measured.holds_gil else self._seen_free + 1
            if self._seen_free >= MIN_SEEN_FREE:
                lane, count = "thread", len(lanes) if is_idle else 1
            elif measured.holds_gil:
                lane = "process"
        able = (n for n in self._waiting if lane == "thread" or (lane and self._may_cross(n)))
        if names := nlargest(count, able, key=self._rank):
            for name in names:
                del self._waiting[name]
                self._offered[name] = lane
                self._work.driver.post(ev.Offered(self._work.driver.now(), name))
        elif lanes and not self._is_watching:
            if not self._has_watched:
                self._has_watched = True
                patches.QUICKER_SWITCHES.acquire()
            self._is_watching, changes = True, self._changes
            pause = PAUSE_SECONDS if measured and not is_idle else 0.0
            if measured and measured.holds_gil:  # each look takes it from the task for a moment
                pause += min((self._work.driver.now() - self._quiet_since) / 5, MAX_PAUSE_SECONDS)
            pool.submit(lambda: self._watch(changes, pause))

    def _watch(self, changes: int, pause: float) -> None:
        time.sleep(pause)
        measured = load.measure()

        def report() -> None:
            self._is_watching = False
            self._offer(measured if changes == self._changes else None)

        self._work.driver.call(report)

    def _may_cross(self, name: str) -> bool:
        from flownb.lanes.processes import is_warm

        if name not in self._needs:  # it has yet to be asked
            return True
        if (modules := self._needs[name]) is None:
            return False
        # Importing a library takes a core from what runs here, so that has to be slow first.
        is_light = {m.partition(".")[0] for m in modules} - {"flownb"} <= sys.stdlib_module_names
        waited = max(self._work.driver.now() - self._quiet_since, self._took(name) or 0.0)
        return is_warm(modules, may_warm=is_light or waited > IMPORT_SECONDS)

    def _took(self, name: str) -> float | None:
        if name not in self._seconds:
            self._seconds[name] = self._seconds_of(name)
        return self._seconds[name]

    def _rank(self, name: str) -> tuple[float, float]:
        tasks, chains, todo = self._work.driver.scheduler.tasks, self._chains, [name]
        while name not in chains:
            followers = [task.node.name for task in tasks[todo[-1]].followers]
            if unknown := [other for other in followers if other not in chains]:
                todo += unknown
            else:
                last = todo.pop()
                longest = max(map(chains.__getitem__, followers), default=0.0)
                chains[last] = (self._took(last) or 0.0) + longest
        # Small differences are noise, and leave the tasks in their order.
        return round(chains[name] / SHORT_SECONDS), -tasks[name].node.position


def _modules(libraries: Collection[str]) -> frozenset[str]:
    """Return the loaded public modules of these libraries, and what runs a task."""
    loaded = (name for name in list(sys.modules) if name.count(".") < 2 and "._" not in name)
    theirs = (name for name in loaded if name.partition(".")[0] in libraries)
    return frozenset(["flownb.cells.program", *theirs])
