"""How states, times and names read, in every view."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from flownb.cache.results import NEW
from flownb.engine.claims import PROCESSES, WORKERS
from flownb.flow.progress import LIVE, Progress, Row
from flownb.views.glance import unlisted


class Look(NamedTuple):
    icon: str
    word: str
    ink: str  # of middling brightness, because a saved view cannot know the page's theme
    fill: str  # always under dark text

    def __str__(self) -> str:
        return f"{self.icon} {self.word}"


GREY = "#7d8590"
LOOKS = {
    "pending": Look("○", "pending", GREY, "#f3f4f6"),
    "running": Look("►", "running", "#2b7de9", "#d8e8fd"),
    "retrying": Look("↻", "retrying", "#b57600", "#fdeec8"),
    "idle": Look("‖", "idle", "#b57600", "#fdeec8"),
    "done": Look("✓", "done", "#1a9162", "#d7f2e4"),
    "reused": Look("≡", "reused", "#9165e0", "#eae1fb"),
    "failed": Look("✗", "failed", "#e2492f", "#fddfd9"),
    "blocked": Look("⊘", "blocked", "#a8795a", "#efe5dd"),
    "stopping": Look("□", "stopping", "#b57600", "#fdeec8"),
    "stopped": Look("■", "stopped", "#b57600", "#fdeec8"),
    "cancelled": Look("⊖", "cancelled", GREY, "#e3e5e9"),
}
NOT_RUN = LOOKS["pending"]._replace(word="not run yet")
OUT_OF_DATE = LOOKS["stopped"]._replace(icon="●", word="out of date")
NOT_KNOWN = LOOKS["pending"]._replace(icon="?", word="not known")
UP_TO_DATE = LOOKS["reused"]._replace(word="up to date")
TASK_INKS = ("#2b7de9", "#c96a00", "#1a9162", "#c9559f", "#9165e0", "#0e8fa3", "#8f8400", "#d9534f")

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_PLAINER = {NEW: "first run", "it is never kept": "runs every time"}
# A reason's own counts of items, which are those of the moment when it was given.
_ITEM_COUNTS = re.compile(r"^(\d+ of )?\d+ items?( to run: |(, \d+ \w+)*$)")


def look(row: Row, progress: Progress) -> Look:
    if progress.opened.preview and row.state == "pending":
        if not row.notes:
            return NOT_RUN
        return NOT_KNOWN if row.notes[0].startswith(NOT_KNOWN.word) else OUT_OF_DATE
    if progress.opened.preview and row.state == "reused":
        return UP_TO_DATE
    return LOOKS[row.state]


def ended(progress: Progress) -> bool:
    return progress.state not in ("running", "stopping")


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def one_line(text: str, most: int = 200) -> str:
    """Text that is safe in XML and on a terminal, and no longer than `most`."""
    return _CONTROL.sub(" ", text if len(text) <= most else text[: most - 1] + "…")


def tally(rows: Iterable[Row], progress: Progress) -> list[tuple[Look, int]]:
    counts = Counter(look(row, progress) for row in rows)
    counts.update({LOOKS[state]: count for state, count in unlisted(progress).items()})
    order = [*LOOKS.values(), UP_TO_DATE, OUT_OF_DATE, NOT_KNOWN, NOT_RUN]
    return [(each, counts[each]) for each in order if each in counts]


def share_done(row: Row) -> float:
    """How far a task is through its items."""
    count = row.count
    if count is None or not count.total:
        return 0.0
    return min(1.0, (count.done + count.reused + count.failed) / count.total)


def items(row: Row, progress: Progress, *, brief: bool = False) -> str:
    """A task's items counted, such as "40/100 items, 2 failed, 12.0 s left"."""
    count = row.count
    if count is None:
        return ""
    worked = count.done + count.failed
    text = f"{worked + count.reused:,}/{count.total:,}"
    if brief:
        return text
    text += " items"
    for word, number in (("reused", count.reused), ("failed", count.failed)):
        text += f", {number:,} {word}" if number else ""
    left = count.total - worked - count.reused
    if row.state in LIVE and worked and left > 0:
        text += f", {duration(progress.wall(row) / worked * left)} left"
    return text


def remark(row: Row, progress: Progress) -> str:
    """What the reason column says."""
    reasons = row.reason.split("; ")
    if row.count:
        reasons = [_ITEM_COUNTS.sub("", reason) for reason in reasons]
    if not progress.opened.preview:  # "done" beside "not run before" reads as a contradiction
        reasons = [_PLAINER.get(reason, reason) for reason in reasons]
    if row.queued_for in (WORKERS, PROCESSES) and progress.waited(row) < 0.005:
        reasons = [reason for reason in reasons if reason != f"waited for {row.queued_for}"]
    waiting = f'at bookmark "{row.bookmark}"' if row.bookmark else ""
    tries = f"an item took {row.attempts} attempts" if row.count else f"attempt {row.attempts}"
    parts = [items(row, progress), waiting, *reasons, tries if row.attempts > 1 else ""]
    return "; ".join(filter(None, parts))
