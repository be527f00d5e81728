"""The timeline: its axis, and its bars by task and by thread."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from flownb.flow.progress import Progress, Row
from flownb.views.basics import duration
from flownb.views.labels import STYLES, style_of, task_colours

MAX_THREADS = 64
RESOLUTION = 0.004  # of the axis: closer bars are merged, which bounds their number


class Bar(NamedTuple):
    left: float  # in percent of the axis, as is the width
    width: float
    colour: str  # empty for time spent waiting
    tooltip: str


class Axis:
    def __init__(self, seconds: float, *, growing: bool = False) -> None:
        seconds = max(seconds, 1.0 if growing else 0.001)
        power = 10.0 ** math.floor(math.log10(seconds / 4))
        self.step = next(power * m for m in (1, 2, 5, 10) if power * m * 4 >= seconds)
        # A growing axis moves in steps, so that finished bars mostly stand still.
        self.seconds = math.ceil(seconds / self.step) * self.step if growing else seconds

    def ticks(self) -> list[tuple[float, str]]:
        times = (self.step * index for index in range(5))
        return [
            (self.percent(t), f"{t:g}" if t else "0 s") for t in times if t <= self.seconds * 0.88
        ]

    def percent(self, seconds: float) -> float:
        return round(100 * seconds / self.seconds, 2)

    def bar(self, start: float, end: float, colour: str, tooltip: str) -> Bar:
        return Bar(self.percent(start), self.percent(end - start), colour, tooltip)


def bars(row: Row, progress: Progress, axis: Axis) -> list[Bar]:
    """Return a task's bars: its waiting, then each interval in which it ran."""
    if row.start is None:
        return []
    colour, end = style_of(row, progress).colour, row.start + progress.wall(row)
    waited = progress.waited(row)
    found = []
    if waited > axis.seconds * RESOLUTION:
        found.append(axis.bar(row.start - waited, row.start, "", f"waited {duration(waited)}"))
    if not row.spans:  # its items did the running
        return [*found, axis.bar(row.start, end, colour, duration(end - row.start))]
    intervals = [(s.start, end if s.end is None else s.end, s.where) for s in row.spans]
    reached = row.start
    for start, stop, where in _merged(intervals, axis, alike=True):
        if start > reached:
            found.append(axis.bar(reached, start, "", f"waited {duration(start - reached)}"))
        found.append(axis.bar(start, stop, colour, f"{duration(stop - start)} on {where}"))
        reached = stop
    if end - reached > axis.seconds * RESOLUTION:
        found.append(axis.bar(reached, end, "", f"waited {duration(end - reached)}"))
    return found


def by_thread(progress: Progress, axis: Axis) -> dict[str, list[Bar]]:
    """Return the bars of each thread, process or worker. A gap is time in which it was idle."""
    threads: defaultdict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for row in progress.rows.values():
        for span in row.spans:
            end = progress.now if span.end is None else span.end
            threads[span.where].append((span.start, end, row.node.parent or row.node.name))
    colours = task_colours(progress)
    return {
        where: [
            axis.bar(start, end, colours.get(task, STYLES["done"].colour), task)
            for start, end, task in _merged(sorted(threads[where]), axis, alike=False)
        ]
        for where in sorted(threads, key=_natural_key)[:MAX_THREADS]
    }


def _merged(
    intervals: Iterable[tuple[float, float, str]], axis: Axis, *, alike: bool
) -> list[tuple[float, float, str]]:
    """Merge neighbouring intervals: all if they are `alike`, or else those too short to see."""
    resolution = axis.seconds * RESOLUTION
    merged: list[tuple[float, float, str]] = []
    for start, end, name in intervals:
        if merged and start - merged[-1][1] < resolution:
            first, last, earlier = merged[-1]
            if alike or name == earlier or max(end - start, last - first) < resolution:
                merged[-1] = (first, max(end, last), earlier)
                continue
        merged.append((start, end, name))
    return merged


def _natural_key(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(10), name)
