"""The labels that all views share: state styles, counts and reasons."""

import re
from collections import Counter
from itertools import cycle
from typing import NamedTuple, cast

from flownb.engine.claims import PROCESSES, WORKERS
from flownb.engine.reasons import Code, Reason, code_of
from flownb.flow.progress import LIVE, Progress, Row
from flownb.views.basics import GREY, duration
from flownb.views.sampled_progress import unlisted


class StateStyle(NamedTuple):
    icon: str
    word: str
    colour: str  # of middling brightness, because a saved view cannot know the page's theme
    fill: str  # always under dark text

    def __str__(self) -> str:
        return f"{self.icon} {self.word}"


STYLES = {
    "pending": StateStyle("○", "pending", GREY, "#f3f4f6"),
    "running": StateStyle("►", "running", "#2b7de9", "#d8e8fd"),
    "retrying": StateStyle("↻", "retrying", "#b57600", "#fdeec8"),
    "idle": StateStyle("‖", "idle", "#b57600", "#fdeec8"),
    "done": StateStyle("✓", "done", "#1a9162", "#d7f2e4"),
    "reused": StateStyle("≡", "reused", "#9165e0", "#eae1fb"),
    "failed": StateStyle("✗", "failed", "#e2492f", "#fddfd9"),
    "blocked": StateStyle("⊘", "blocked", "#a8795a", "#efe5dd"),
    "stopping": StateStyle("□", "stopping", "#b57600", "#fdeec8"),
    "stopped": StateStyle("■", "stopped", "#b57600", "#fdeec8"),
    "cancelled": StateStyle("⊖", "cancelled", GREY, "#e3e5e9"),
}
NOT_RUN = STYLES["pending"]._replace(word="not run yet")
OUT_OF_DATE = STYLES["stopped"]._replace(icon="●", word="out of date")
NOT_KNOWN = STYLES["pending"]._replace(icon="?", word="not known")
UP_TO_DATE = STYLES["reused"]._replace(word="up to date")
TASK_COLOURS = "#2b7de9 #c96a00 #1a9162 #c9559f #9165e0 #0e8fa3 #8f8400 #d9534f".split()

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# "done" beside "not run before" would read as a contradiction.
_AFTER_A_RUN: dict[Code | None, str] = {Code.NEW: "first run", Code.NEVER_KEPT: "runs every time"}


def style_of(row: Row, progress: Progress) -> StateStyle:
    if progress.opened.preview and row.state == "pending":
        if not row.notes:
            return NOT_RUN
        return NOT_KNOWN if code_of(row.notes[0]) is Code.NOT_KNOWN else OUT_OF_DATE
    if progress.opened.preview and row.state == "reused":
        return UP_TO_DATE
    return STYLES[row.state]


def ended(progress: Progress) -> bool:
    return progress.state not in ("running", "stopping")


def one_line(text: str, limit: int = 200) -> str:
    """Return text that is safe in XML and on a terminal, and no longer than `limit`."""
    return _CONTROL.sub(" ", text if len(text) <= limit else text[: limit - 1] + "…")


def count_states(progress: Progress) -> list[tuple[StateStyle, int]]:
    counts = Counter(style_of(row, progress) for row in progress.tasks())
    counts.update({STYLES[state]: count for state, count in unlisted(progress).items()})
    order = [*STYLES.values(), UP_TO_DATE, OUT_OF_DATE, NOT_KNOWN, NOT_RUN]
    return [(each, counts[each]) for each in order if each in counts]


def task_colours(progress: Progress) -> dict[str, str]:
    return {row.node.name: colour for row, colour in zip(progress.tasks(), cycle(TASK_COLOURS))}


def fraction_done(row: Row) -> float:
    """Return the fraction of a task's items that have ended, or 0 once the task itself has."""
    count = row.count
    if count is None or not count.total or row.end is not None:
        return 0.0
    return min(1.0, (count.done + count.reused + count.failed) / count.total)


def item_counts(row: Row, progress: Progress, *, brief: bool = False) -> str:
    """Count a task's items, as in "40/100 items, 2 failed, 12.0 s left"."""
    count = row.count
    if count is None:
        return ""
    worked = count.done + count.failed
    text = f"{worked + count.reused:,}/{count.total:,}"
    if brief:
        return text
    text += " items"
    for word, number in (("reused", count.reused), ("failed", count.failed)):
        if number:
            text += f", {number:,} {word}"
    left = count.total - worked - count.reused
    if row.state in LIVE and worked and left > 0:
        text += f", {duration(progress.wall(row) / worked * left)} left"
    return text


def reason_text(row: Row, progress: Progress) -> str:
    """Return the text of a task's reason column."""
    reasons = row.remarks
    if row.count:  # their own counts of items are those of the moment when they were given
        reasons = [_without_counts(r) for r in reasons if code_of(r) is not Code.ITEM_COUNTS]
    if not progress.opened.preview:
        reasons = [_AFTER_A_RUN.get(code_of(reason), reason) for reason in reasons]
    if row.queued_for in (WORKERS, PROCESSES) and progress.waited(row) < 0.005:
        reasons = [reason for reason in reasons if code_of(reason) is not Code.WAITED_FOR]
    waiting = f'at bookmark "{row.bookmark}"' if row.bookmark else ""
    attempts = row.attempts - row.earlier_attempts
    tries = f"an item took {attempts} attempts" if row.count else f"attempt {attempts}"
    parts = [item_counts(row, progress), waiting, *reasons, tries if attempts > 1 else ""]
    parts += [f"ran {row.runs} times" if row.runs > 1 else ""]
    return "; ".join(filter(None, parts))


def _without_counts(text: str) -> str:
    if isinstance(text, Reason) and text.code is Code.ITEMS_TO_RUN:
        return cast(str, text.fields[2])
    return text


def savings(progress: Progress) -> str:
    """Say how much time a run that has ended was spared, if that is worth saying."""
    spared = zip(progress.saved(), ("reuse", "overlap"), strict=True) if ended(progress) else ()
    parts = [f"{duration(seconds)} by {means}" for seconds, means in spared if seconds >= 0.1]
    return f"saved {' and '.join(parts)}" if parts else ""
