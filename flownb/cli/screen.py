"""A command's progress: live on a terminal, and as timestamped lines anywhere else."""

import re
import threading
import time
from contextlib import suppress
from typing import Any, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from flownb.engine import events as ev
from flownb.flow.progress import LIVE, Progress, Row
from flownb.views import text
from flownb.views.basics import duration
from flownb.views.labels import (
    STYLES,
    count_states,
    item_counts,
    one_line,
    reason_text,
    style_of,
)

COUNT_SECONDS = 5.0  # between two lines that count a task's items
MAX_LIVE_ROWS = 12
MAX_NAMES = 20
_COUNTS = ("total", "done", "reused", "failed")
_COLOURS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class ItemTally:
    """The items of a whole run: those of its tasks, and those of the queues that it worked."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._queues: dict[str, dict[str, Any]] = {}
        self._queue_tasks: set[str] = set()  # their rows repeat what a queue has counted

    def add_work(self, queue: str, task: str, counts: dict[str, Any]) -> None:
        before = self._queues.get(queue, {})
        sums = {name: before.get(name, 0) + counts[name] for name in ("completed", "failed")}
        self._queues[queue] = sums | {"left": counts["left"], "paused": counts["paused"]}
        self._queue_tasks.add(task)

    def failed(self) -> dict[str, int]:
        """Return the number of failed items for each task and queue that has any."""
        counts = {
            name: row.count.failed
            for name, row in self._progress.rows.items()
            if row.count and name not in self._queue_tasks
        }
        counts |= {f'queue "{name}"': each["failed"] for name, each in self._queues.items()}
        return {where: count for where, count in counts.items() if count}

    def headline(self) -> str:
        """Return words such as "2 items failed", or nothing."""
        total = sum(self.failed().values())
        return f"{total:,} item{'s' * (total > 1)} failed" if total else ""

    def as_data(self) -> dict[str, Any]:
        """Return the run with its items, for `flownb run --json`."""
        run = as_data(self._progress)
        for task, row in zip(run["tasks"], self._progress.tasks(), strict=True):
            task["items"] = row.count and {name: getattr(row.count, name) for name in _COUNTS}
        queues = [{"queue": name} | counts for name, counts in self._queues.items()]
        return run | {"queues": queues, "failed_items": sum(self.failed().values())}


class Screen:
    def __init__(self, stream: TextIO, *, quiet: bool = False, unnamed: str = "") -> None:
        """A `quiet` one shows only what went wrong. The task `unnamed` starts and ends unsaid."""
        self.events: list[ev.Event] = []
        self.progress = Progress()
        self.items = ItemTally(self.progress)
        self.executing = ""  # the plain cell that the kernel is busy with
        self._stream, self._quiet, self._unnamed = stream, quiet, unnamed
        self._lock = threading.RLock()
        self._counted: dict[str, tuple[float, str]] = {}
        self._ended: dict[str, str] = {}
        self._live: Live | None = None
        self._drawn = 0.0
        if stream.isatty() and not quiet:
            console = Console(file=stream, highlight=False, soft_wrap=True)
            self._live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )

    def refresh(self) -> None:
        with self._lock:
            for event in self.events[self.progress.seen :]:
                self.progress.apply(event)
                self._tell(event)
            running = [row for row in self.progress.tasks() if row.state in LIVE[1:]]
            if self._live:
                self._draw(self._live, running)
            else:
                for row in running:
                    self._count(row)

    def _tell(self, event: ev.Event) -> None:
        row = self.progress.rows.get(event.task)
        name, when = one_line(event.task), self.progress.opened.clock + event.time
        is_item = row is not None and bool(row.node.parent)
        match event:
            case ev.Idled(bookmark=""):
                pass
            case ev.Printed() | ev.Displayed() | ev.Idled():
                self.say(text.printed([event]), when)
            case ev.Noted(task=""):
                self.say(event.text, when)
            case ev.Stopping(now=False):
                self.say("Stopping: running tasks may finish. Ctrl-C again stops at once.", when)
            case ev.Started() | ev.Counted() | ev.Ended() if name == self._unnamed:
                pass
            case ev.Started() if not is_item and not self._live:
                self.say(f"started {name}", when)
            case ev.Counted() if event.task not in self._counted and not self._live:
                self._counted[event.task] = when, ""
                if not (row and row.attempts):  # as a task that works a queue has
                    self.say(f"started {name}", when)
            case ev.Retrying():
                self.say(f"retrying {name} in {duration(event.delay)}: {event.reason}", when)
            case ev.Ended(state="failed"):
                detail = f"\n{event.traceback}" if event.traceback else ""
                self.say(f"failed {name}: {event.reason}{detail}", when, "failed")
            case ev.Ended() if row and not is_item and (row.attempts or not row.node.plain):
                if event.state == row.state and (event.state == "done" or self._is_news(event)):
                    took = f" in {duration(self.progress.wall(row))}" * (row.state == "done")
                    why = f": {event.reason}" if event.reason else ""
                    self.say(f"{event.state} {name}{took}{why}", when, event.state)

    def _is_news(self, event: ev.Ended) -> bool:
        """A task may be looked at several times in one run."""
        before, self._ended[event.task] = self._ended.get(event.task), event.state
        return before != event.state

    def _count(self, row: Row) -> None:
        name, now = row.node.name, time.time()
        then, said = self._counted.setdefault(name, (now, ""))
        if now - then <= COUNT_SECONDS:
            return
        if (count := item_counts(row, self.progress, brief=True)) != said:
            self._counted[name] = now, count
            self.say(f"running {one_line(name)}: {item_counts(row, self.progress)}")

    def _draw(self, live: Live, running: list[Row]) -> None:
        progress = self.progress
        if time.time() - self._drawn < 0.1 or not progress.seen:
            return
        self._drawn = time.time()
        progress.now = max(progress.now, self._drawn - progress.opened.clock)
        counts = ", ".join(f"{n} {seen.word}" for seen, n in count_states(progress))
        lines = [Text(f"{one_line(progress.opened.flow)}  {duration(progress.now)}  {counts}")]
        if self.executing and not running:
            seen = STYLES["running"]
            lines.append(Text.assemble((str(seen), seen.colour), " ", self.executing))
        for row in running[:MAX_LIVE_ROWS]:
            seen, took = style_of(row, progress), duration(progress.wall(row))
            about = one_line(f" {row.node.name}  {took}  {reason_text(row, progress)}")
            lines.append(Text.assemble((str(seen), seen.colour), about))
        for line in lines:
            line.truncate(live.console.width - 1, overflow="ellipsis")
        live.start()
        live.update(Group(*lines), refresh=True)

    def say(self, lines: str, when: float | None = None, state: str = "") -> None:
        if self._quiet and state not in ("failed", "warning"):
            return
        lines = without_colours(lines).removesuffix("\n")
        # Whoever reads this may have gone, which is no reason to abandon the run.
        with self._lock, suppress(OSError):
            if self._live:
                seen = STYLES.get(state)
                mark = (f"{seen.icon} ", seen.colour) if seen else ""
                self._live.console.print(Text.assemble(mark, lines))
            else:
                stamp = time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(when))
                self._stream.write(stamp + lines.replace("\n", f"\n{stamp}") + "\n")
                self._stream.flush()

    def warn(self, warning: str) -> None:
        if self._quiet:  # otherwise it is among the printed lines
            self.say(warning, state="warning")

    def close(self) -> None:
        self.refresh()
        if self._live:
            self._live.stop()

    def sum_up(self) -> None:
        """Print the timing table, then the tasks by how they ended."""
        progress = self.progress
        if self._quiet and progress.state == "done":
            return
        table = (text.timings if progress.tasks() else text.heading)(progress)
        heading, *rows = table.split("\n")
        lines = ["", "; ".join(filter(None, [heading, self.items.headline()])), *rows, ""]
        states: dict[str, list[str]] = {"done": [], "reused": [], "failed": [], "blocked": []}
        for row in progress.tasks():
            states.setdefault(row.state, []).append(row.node.name)
        lines += [f"{state} ({len(n):,}): {_listed(n)}" for state, n in states.items() if n]
        if failed := self.items.failed():
            places = [f"{count:,} in {where}" for where, count in failed.items()]
            lines.append(f"failed items: {_listed(places)}")
        with suppress(OSError):
            print("\n".join(lines).rstrip(), file=self._stream, flush=True)


def without_colours(lines: str) -> str:
    return _COLOURS.sub("", lines)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMES:,} more" * (len(names) > MAX_NAMES)
    return ", ".join(map(one_line, names[:MAX_NAMES])) + more


def as_data(progress: Progress) -> dict[str, Any]:
    """Return a run or a preview, for `--json`."""
    tasks = [
        {
            "task": row.node.name,
            "state": style_of(row, progress).word,
            "lane": row.node.lane,
            "follows": list(dict.fromkeys(row.upstream)),
            "reason": row.reason,
        }
        | ({} if progress.opened.preview else _measures(row, progress))
        for row in progress.tasks()
    ]
    whole = {}
    if not progress.opened.preview:
        saved = dict(zip(("reuse", "overlap"), progress.saved(), strict=True))
        whole = {"state": progress.state, "seconds": progress.now, "saved": saved}
    return {"flow": progress.opened.flow, **whole, "notes": progress.notes, "tasks": tasks}


def _measures(row: Row, progress: Progress) -> dict[str, Any]:
    times = {"start": row.start, "end": row.end, "wall": progress.wall(row), "cpu": row.cpu}
    return times | {"attempts": row.attempts, "traceback": row.traceback}
