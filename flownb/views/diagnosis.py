"""The diagnosis of a run: sentences that say why it took longer than it might have."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import nlargest

from flownb.engine.claims import PROCESSES, WORKERS
from flownb.engine.reasons import Code, Reason, code_of
from flownb.flow.progress import Progress, Row
from flownb.views.basics import duration

MIN_DELAY = 0.05  # seconds
MIN_CPU = 0.01  # seconds: two turns at the GIL
MAX_PER_RULE = 3
MAX_NAMES = 4
_FORCED_SYNC = (Code.MOVED_TO_SYNC, Code.RUNS_ALONE, Code.KEPT_IN_KERNEL)


def diagnose(progress: Progress) -> list[str]:
    sentences = []
    for rule in (_shared_the_gil, _held_up_by_sync, _blocked_the_loop, _queued):
        sentences += list(rule(progress))[:MAX_PER_RULE]
    return sentences


def _shared_the_gil(progress: Progress) -> Iterator[str]:
    """Report threads that overlapped and computed, yet together kept only one CPU busy."""
    busy = [
        row
        for row in progress.rows.values()
        if row.node.lane == "thread" and row.spans and row.cpu >= MIN_CPU
    ]
    for rows, elapsed in _overlapping(busy, progress):
        cpu, wall = sum(row.cpu for row in rows), sum(map(progress.wall, rows))
        if elapsed < 2 * MIN_DELAY or wall < 1.4 * elapsed or not 0.6 < cpu / elapsed < 1.2:
            continue
        # Each got about its share of that CPU. One that got far less was mostly waiting, and one
        # that got nearly all of it was not held back.
        fair = cpu / wall
        slowed = [row for row in rows if fair / 2 <= row.cpu / progress.wall(row) <= 0.8]
        if len(slowed) > 1:
            yield (
                f"The threads of {_names(slowed)} took turns on the GIL, with {duration(cpu)} of "
                f"CPU in {duration(elapsed)}: try the process lane."
            )


def _overlapping(rows: list[Row], progress: Progress) -> Iterator[tuple[list[Row], float]]:
    group: list[Row] = []
    began = reached = 0.0
    for row in sorted(rows, key=lambda row: row.spans[0].start):
        start = row.spans[0].start
        if group and start >= reached:
            yield group, reached - began
            group = []
        if not group:
            began = start
        group.append(row)
        reached = max(reached, start + progress.wall(row))
    if group:
        yield group, reached - began


def _held_up_by_sync(progress: Progress) -> Iterator[str]:
    if progress.opened.workers == 1:
        return  # nothing could have overlapped anyway
    tasks = progress.tasks()
    sync = [row for row in tasks if row.node.lane == "sync" and progress.wall(row) >= MIN_DELAY]
    if not sync:
        return
    ran = [(row, row.start) for row in tasks if row.start is not None]
    waits = [(row, at - progress.waited(row), at) for row, at in ran if not row.queued_for]
    for row in nlargest(10 * MAX_PER_RULE, sync, key=progress.wall):
        start, wall = row.start or 0.0, progress.wall(row)
        held = [
            other
            for other, ready, began in waits
            if min(began, start + wall) - max(ready, start) >= MIN_DELAY
            # One that went first had been started already, and was waiting for its process.
            and (ready > start or other.node.position > row.node.position)
        ]
        if held:
            others = "1 other" if len(held) == 1 else f"{len(held)} others"
            moved = (
                n.fields[0] for n in row.notes if isinstance(n, Reason) and n.code in _FORCED_SYNC
            )
            why = next(moved, "")
            advice = f"It has to be sync: {why}." if why else "Try the thread lane."
            yield (
                f"The sync task {_names([row])} held up {others} ({_names(held)}): nothing new "
                f"starts while a sync task runs. {advice}"
            )


def _blocked_the_loop(progress: Progress) -> Iterator[str]:
    reported = set()
    for row in progress.rows.values():
        for note in row.notes:
            if code_of(note) is Code.BLOCKED_LOOP and (name := _names([row])) not in reported:
                reported.add(name)
                yield (
                    f"The coroutine {name} {note}, and no other async task could run meanwhile: "
                    "`await` the slow call, or try the thread lane."
                )


def _queued(progress: Progress) -> Iterator[str]:
    queues: defaultdict[str, list[Row]] = defaultdict(list)
    for row in progress.tasks():
        if row.queued_for:
            queues[row.queued_for].append(row)
    for resource, rows in queues.items():
        longest = max(map(progress.waited, rows))
        if resource in (WORKERS, PROCESSES):
            if longest >= MIN_DELAY and progress.opened.workers != 1:
                held = (row for row in rows if progress.waited(row) >= MIN_DELAY)
                yield (
                    f"{_names(held)} waited up to {duration(longest)} for {resource}: "
                    "the `workers` option sets how many there are."
                )
        else:
            # A wait inside `with uses()` is part of the task's own time, and has no length here.
            up_to = "up to " if len(rows) > 1 else ""
            how_long = f"{up_to}{duration(longest)} " if longest >= MIN_DELAY else ""
            yield f"{_names(rows)} waited {how_long}for `{resource}`."


def _names(rows: Iterable[Row]) -> str:
    names = [f'"{name}"' for name in dict.fromkeys(r.node.parent or r.node.name for r in rows)]
    if len(names) > MAX_NAMES:
        names[MAX_NAMES - 1 :] = [f"{len(names) - MAX_NAMES + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
