"""A run's views as HTML that needs no script, style sheet or kernel.

Every style is inline and the graph is an image, because that is what survives saving, an untrusted
notebook and export. The live dashboard is made of the same parts.
"""

from collections.abc import Callable, Collection, Mapping
from heapq import nlargest
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from flownb.flow.progress import Progress, Row
from flownb.views import graph, labels, output, timeline
from flownb.views.diagnosis import diagnose
from flownb.views.labels import STYLES, StateStyle, style_of
from flownb.views.macros import PARTS, RUN, frame
from flownb.views.sampled_progress import MAX_ROWS, SampledProgress, unlisted
from flownb.views.timeline import Axis, Bar

T = TypeVar("T")

MAX_NOTES = 20
VISIBLE_ROWS = 20  # a longer table scrolls, so the heading gives an overview
MAX_FAILURES = 5  # named in that overview
MAX_OUTPUT_BYTES = 10_000_000  # of all tasks together, in one saved dashboard


class TableRow(NamedTuple):
    row: Row
    style: StateStyle
    bars: list[Bar]
    wall: float
    waited: float | None  # these two are unknown while some tasks have no row
    slack: float | None
    critical: bool
    reason: str
    fraction: float
    output: str
    open: bool


def dashboard(progress: Progress, opened: Collection[str] = ()) -> str:
    """Render everything about a run at one moment, or a preview. `opened` tasks show output."""
    if progress.opened.preview:
        return graph_view(progress)
    timed = table(progress, opened=opened)
    return frame(heading(progress), graph.html(progress), timed, log(progress))


def graph_view(progress: Progress) -> str:
    """Render the graph, and for a preview the reason why each task would run."""
    rows = shown_rows(progress) if progress.opened.preview else []
    reasons = [(row.node.name, style_of(row, progress), row.reason) for row in rows if row.reason]
    return frame(heading(progress), graph.html(progress), RUN.reasons(reasons))


def timings(progress: Progress) -> str:
    return frame(heading(progress), table(progress))


def side_by_side(runs: Mapping[str, Progress]) -> str:
    """Render timelines on one scale, each with its total and its speed-up over the first."""
    axis = Axis(max((progress.now for progress in runs.values()), default=0.0))
    panels = [
        (title, progress, verdict, _table_rows(progress, axis, outputs=False), diagnose(progress))
        for (title, progress), verdict in zip(runs.items(), speed_ups(runs), strict=True)
    ]
    return frame(RUN.side_by_side(panels, axis))


def speed_ups(runs: Mapping[str, Progress]) -> list[str]:
    """Say how each run compares with the first, if both got to the end."""
    verdicts = []
    for progress in runs.values():
        title, first = next(iter(runs.items()))
        if progress is first or not (progress.state == first.state == "done" and progress.now):
            verdicts.append("")
        else:
            verdicts.append(f"{first.now / progress.now:.1f}× as fast as {title}")  # noqa: RUF001
    return verdicts


def heading(progress: Progress, if_empty: str = "no tasks") -> str:
    """Render the flow's name, state and counts, then the notes on the whole run."""
    state = None if progress.opened.preview else STYLES[progress.state]
    notes = list(dict.fromkeys(progress.notes))
    if len(notes) > MAX_NOTES:
        notes[MAX_NOTES - 1 : -1] = [f"… and {len(notes) - MAX_NOTES} more remarks"]
    counts = labels.count_states(progress)
    html = str(RUN.heading(progress, state, counts, notes, labels.savings(progress), if_empty))
    rows = shown_rows(progress)
    if len(rows) > VISIBLE_ROWS:
        failed = [row for row in rows if row.state == "failed"][:MAX_FAILURES]
        styles = [(row.node.name, style_of(row, progress)) for row in rows]
        html += str(RUN.overview(styles, failed))
    return html


def table(progress: Progress, *, live: bool = False, opened: Collection[str] = ()) -> str:
    """Render the timeline and timing table, with the diagnosis under it.

    A `live` one leaves out the tasks' output, which the page asks for when a row is opened.
    """
    axis = Axis(progress.now, growing=not labels.ended(progress))
    rows = _table_rows(progress, axis, opened, outputs=not live)
    if not rows:
        return ""
    hidden = len(progress.tasks()) - len(rows) + unlisted(progress).total()
    sampled = isinstance(progress, SampledProgress) and progress.partial
    threads = {} if sampled else timeline.by_thread(progress, axis)  # these two need every item
    diagnosis = [] if sampled else diagnose(progress)
    return str(RUN.table(rows, axis, hidden, diagnosis, threads, live))


def log(progress: Progress) -> str:
    """Render the latest printed lines in the order they happened, coloured by task."""
    lines, cut = output.log(progress)
    if not lines:
        return ""
    colours, rows = labels.task_colours(progress), progress.rows
    coloured = [(line, colours[rows[line.task].node.parent or line.task]) for line in lines]
    return str(RUN.log(coloured, cut))


def _memoize(compute: Callable[[Progress], T]) -> Callable[[Progress], T]:
    """Cache a function that reads every task, until the progress or its clock moves on."""
    memo: WeakKeyDictionary[Progress, tuple[object, T]] = WeakKeyDictionary()

    def memoized(progress: Progress) -> T:
        moment = progress.seen, progress.now
        if progress not in memo or memo[progress][0] != moment:
            memo[progress] = moment, compute(progress)
        return memo[progress][1]

    return memoized


slack_of = _memoize(Progress.slack)


@_memoize
def shown_rows(progress: Progress) -> list[Row]:
    """Return the tasks in order: of too many, the failed, the running and the longest."""
    rows = progress.tasks()
    if len(rows) <= MAX_ROWS:
        return rows
    urgent = ("failed", "running", "idle")
    chosen = nlargest(MAX_ROWS, rows, key=lambda row: (row.state in urgent, progress.wall(row)))
    return sorted(chosen, key=lambda row: row.node.position)


def _table_rows(
    progress: Progress, axis: Axis, opened: Collection[str] = (), *, outputs: bool
) -> list[TableRow]:
    rows, slack = shown_rows(progress), {} if unlisted(progress) else slack_of(progress)
    failure = next((row for row in rows if row.state == "failed" and not row.node.optional), None)
    budget, related = MAX_OUTPUT_BYTES, any(row.upstream for row in rows)
    found = []
    for row in rows:
        detail = ""
        if outputs and (row.output or row.traceback):
            fits = budget > 0 or row is failure
            detail = output.html(row) if fits else PARTS.left_out(row.node.name)
            budget -= len(detail)
        name = row.node.name
        found.append(
            TableRow(
                row,
                style_of(row, progress),
                timeline.bars(row, progress, axis),
                progress.wall(row),
                progress.waited(row) if slack else None,
                slack.get(name),
                related and row.start is not None and slack.get(name) == 0,
                labels.reason_text(row, progress),
                labels.fraction_done(row),
                detail,
                name in opened or (outputs and row is failure),
            )
        )
    return found
