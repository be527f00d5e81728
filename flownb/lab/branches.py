"""The playground's branches, which print a few lines, and the explanation of their order."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial

from flownb.engine.errors import FlowError, quoted
from flownb.engine.reasons import Code, code_of
from flownb.flow.progress import Progress, Row
from flownb.flow.trees import Step, step
from flownb.views.basics import duration

KINDS = ("waiting", "computing")
_KEEPS_LOOP = "both are on the one event loop, and a coroutine that never awaits keeps it"


def branch(
    message: str, on: str, kind: str = "waiting", times: int = 5, seconds: float = 0.12
) -> Step:
    """Make a step that waits or computes for `seconds` before each of its lines."""
    if kind not in KINDS:
        raise FlowError(f"a branch is {' or '.join(KINDS)}, not {kind!r}.")
    if (on, kind) == ("async", "waiting"):
        return step(partial(_awaiting, message, times, seconds), name=message, on=on)
    return step(partial(_blocking, message, times, seconds, kind), name=message, on=on)


async def _awaiting(message: str, times: int, seconds: float) -> None:
    for number in range(1, times + 1):
        await asyncio.sleep(seconds)
        print(message, number)


def _blocking(message: str, times: int, seconds: float, kind: str) -> None:
    for number in range(1, times + 1):
        (time.sleep if kind == "waiting" else compute)(seconds)
        print(message, number)


def compute(seconds: float) -> None:
    """Use this much CPU time in plain Python, which holds the GIL."""
    enough = time.thread_time() + seconds
    while time.thread_time() < enough:
        sum(number * number for number in range(2000))


def explain_order(progress: Progress) -> Iterator[str]:
    """Say what each task but the first waited for, or why it did not have to wait."""
    rows = [row for row in progress.tasks() if row.start is not None and row.end is not None]
    for place, row in enumerate(rows[1:], 1):
        name, start = quoted([row.node.name]), row.start or 0.0
        over = [other for other in rows[:place] if (other.end or 0.0) <= start]
        beside = [o for o in rows[:place] if o not in over and (o.start or 0.0) < (row.end or 0.0)]
        if blockers := [(other, cause) for other in over if (cause := _why_blocked(other, row))]:
            other, cause = max(blockers, key=lambda found: found[0].end or 0.0)
            yield f'{name} could not start until "{other.node.name}" had ended: {cause}.'
        elif starved := [o for o in beside if _share_the_loop(o, row) and _blocked_the_loop(row)]:
            others = quoted(other.node.name for other in starved)
            yield f"{name} kept {others} from going on, so their lines are serial: {_KEEPS_LOOP}."
        elif beside:
            reasons = "; ".join(f'"{other.node.name}" {_why_free(other, row)}' for other in beside)
            others = quoted(other.node.name for other in beside)
            yield f"{name} overlapped with {others}: {reasons}."
        elif row.node.lane != "process" and any(o.node.lane == "process" for o in rows[:place]):
            yield f"{name} was free to overlap, but had ended before a new process could start."
        else:
            yield f"{name} was free to overlap, but a new process takes a while to start."


def _why_blocked(earlier: Row, later: Row) -> str:
    if earlier.node.lane == "sync":
        return "a sync branch keeps the scheduler's thread, even while it waits"
    if _share_the_loop(earlier, later) and _blocked_the_loop(earlier):
        return _KEEPS_LOOP
    if later.queued_for and earlier.node.lane == later.node.lane:
        return f"it had to wait for {later.queued_for}"
    return ""


def _why_free(row: Row, later: Row) -> str:
    if row.node.lane == "async":
        if _blocked_the_loop(row):
            return "kept the event loop, but that is another thread"
        return "gave way at each `await`"
    handed = f"was handed to another {row.node.lane}, which left the scheduler free"
    if row.node.lane == "process" and (row.start or 0.0) > (later.start or 0.0):
        return f"{handed}, and that process took {duration(row.start or 0.0)} to start"
    return handed


def _blocked_the_loop(row: Row) -> bool:
    return Code.BLOCKED_LOOP in map(code_of, row.notes)


def _share_the_loop(one: Row, other: Row) -> bool:
    return one.node.lane == other.node.lane == "async"
