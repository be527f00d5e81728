"""Where the bars of a timeline go, by task and by thread."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from flownb.flow.progress import Progress, Row
from flownb.views.look import LOOKS, duration, look

MOST_THREADS = 64
FINEST = 0.004  # of the axis: closer bars are joined, which bounds their number


class Bar(NamedTuple):
    left: float  # in percent of the axis, as is the width
    width: float
    ink: str  # empty for time spent waiting
    tip: str


class Axis:
    def __init__(self, seconds: float, *, growing: bool = False) -> None:
        seconds = max(seconds, 1.0 if growing else 0.001)
        power = 10.0 ** math.floor(math.log10(seconds / 4))
        self.step = next(power * m for m in (1, 2, 5, 10) if power * m * 4 >= seconds)
        # A growing axis moves in steps, so that finished bars mostly stand still.
        self.seconds = math.ceil(seconds / self.step) * self.step if growing else seconds

    def ticks(self) -> list[tuple[float, str]]:
        times = (self.step * index for index in range(5))
        return [(self.percent(t), f"{t:g} s") for t in times if t <= self.seconds * 0.88]

    def percent(self, seconds: float) -> float:
        return round(100 * seconds / self.seconds, 2)

    def bar(self, start: float, end: float, ink: str, tip: str) -> Bar:
        return Bar(self.percent(start), self.percent(end - start), ink, tip)


def bars(row: Row, progress: Progress, axis: Axis) -> list[Bar]:
    """One task's waiting, then each stretch in which it ran."""
    if row.start is None:
        return []
    ink, end = look(row, progress).ink, row.start + progress.wall(row)
    waited = progress.waited(row)
    found = []
    if waited > axis.seconds * FINEST:
        found.append(axis.bar(row.start - waited, row.start, "", f"waited {duration(waited)}"))
    if not row.spans:  # its items did the running
        return [*found, axis.bar(row.start, end, ink, duration(end - row.start))]
    stretches = [(s.start, end if s.end is None else s.end, s.where) for s in row.spans]
    reached = row.start
    for start, stop, where in _joined(stretches, axis, alike=True):
        if start > reached:
            found.append(axis.bar(reached, start, "", f"waited {duration(start - reached)}"))
        found.append(axis.bar(start, stop, ink, f"{duration(stop - start)} on {where}"))
        reached = stop
    if end - reached > axis.seconds * FINEST:
        found.append(axis.bar(reached, end, "", f"waited {duration(end - reached)}"))
    return found


def by_thread(progress: Progress, axis: Axis, inks: dict[str, str]) -> dict[str, list[Bar]]:
    """What each thread, process or worker ran. A gap is time in which it was idle."""
    threads: defaultdict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for row in progress.rows.values():
        for span in row.spans:
            end = progress.now if span.end is None else span.end
            threads[span.where].append((span.start, end, row.node.parent or row.node.name))
    return {
        where: [
            axis.bar(start, end, inks.get(task, LOOKS["done"].ink), task)
            for start, end, task in _joined(sorted(threads[where]), axis, alike=False)
        ]
        for where in sorted(threads, key=_naturally)[:MOST_THREADS]
    }


def _joined(
    stretches: Iterable[tuple[float, float, str]], axis: Axis, *, alike: bool
) -> list[tuple[float, float, str]]:
    """Neighbours joined into one: all if they are `alike`, or else those too short to see."""
    finest = axis.seconds * FINEST
    joined: list[tuple[float, float, str]] = []
    for start, end, name in stretches:
        if joined and start - joined[-1][1] < finest:
            first, last, earlier = joined[-1]
            if alike or name == earlier or max(end - start, last - first) < finest:
                joined[-1] = (first, max(end, last), earlier)
                continue
        joined.append((start, end, name))
    return joined


def _naturally(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(10), name)
