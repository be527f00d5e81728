"""A run's views as plain text: for terminals, and for front ends that show no HTML."""

from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len

from flownb.engine import events as ev
from flownb.flow.progress import Progress
from flownb.views import labels, markup
from flownb.views.basics import duration
from flownb.views.diagnosis import diagnose
from flownb.views.labels import STYLES, one_line, style_of
from flownb.views.layout import shape_of

TIMES = ("wall", "CPU", "waited", "slack")


def heading(progress: Progress) -> str:
    counts = labels.count_states(progress)
    summary = ", ".join(f"{count} {style.word}" for style, count in counts) or "no tasks"
    first = one_line(progress.opened.flow)
    if not progress.opened.preview:
        first += f" {STYLES[progress.state]}, {duration(progress.now)}"
    summary = "; ".join(filter(None, [summary, labels.savings(progress)]))
    return "\n".join([f"{first}: {summary}", *progress.notes[: markup.MAX_NOTES]])


def timings(progress: Progress) -> str:
    """Return the timing table, with the diagnosis under it."""
    slack, rows = markup.slack_of(progress), markup.shown_rows(progress)
    lines = [["task", "state", "lane", *TIMES, "reason"]]
    for row in rows:
        name, state = row.node.name, str(style_of(row, progress))
        times = (progress.wall(row), row.cpu, progress.waited(row), slack[name])
        shown = ["" if row.start is None else duration(time) for time in times]
        lines.append([name, state, row.node.lane, *shown, labels.reason_text(row, progress)])
    hidden = len(progress.tasks()) - len(rows)
    more = [f"… and {hidden:,} more tasks"] if hidden else []
    return "\n".join([heading(progress), *_aligned(lines, range(3, 7)), *more, *diagnose(progress)])


def graph(progress: Progress) -> str:
    """List each task with its state, and the tasks that it follows."""
    follows: dict[str, list[str]] = {}
    for edge in shape_of(progress).edges:
        follows.setdefault(edge.head, []).append(edge.tail if edge.data else f"after {edge.tail}")
    lines = []
    for row in markup.shown_rows(progress):
        tails = follows.get(row.node.name)
        arrow = f"← {', '.join(tails)}" if tails else ""
        lines.append([row.node.name, str(style_of(row, progress)), arrow, row.reason])
    return "\n".join([heading(progress), *_aligned(lines)])


def side_by_side(runs: Mapping[str, Progress]) -> str:
    totals = [
        [title, str(STYLES[progress.state]), duration(progress.now), verdict]
        for (title, progress), verdict in zip(runs.items(), markup.speed_ups(runs), strict=True)
    ]
    tables = [f"{title}\n{timings(progress)}" for title, progress in runs.items()]
    return "\n\n".join([*tables, "\n".join(_aligned(totals, [2]))])


def printed(events: Iterable[ev.Event]) -> str:
    """Return what these events print, display or ask, each line after its task's name."""
    lines = []
    for event in events:
        match event:
            case ev.Printed():
                text = event.text
            case ev.Displayed():
                text = event.data.get("text/plain", "")
            case ev.Idled():
                text = f'waits at bookmark "{event.bookmark}"'
            case _:
                continue
        prefix = f"[{one_line(event.task)}] "
        lines.append(prefix + text.removesuffix("\n").replace("\n", f"\n{prefix}") + "\n")
    return "".join(lines)


def _aligned(lines: list[list[str]], right: Sequence[int] = ()) -> list[str]:
    lines = [[one_line(cell) for cell in line] for line in lines]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(index: int, cell: str) -> str:
        padding = " " * (widths[index] - cell_len(cell))
        return padding + cell if index in right else cell + padding

    return ["  ".join(map(padded, range(len(line)), line)).rstrip() for line in lines]
