"""A `Progress` as HTML that needs no script, style sheet or kernel.

Every style is inline and the graph is an image, because that is what survives saving, an untrusted
notebook and export. The live dashboard is made of the same parts.
"""

from collections.abc import Callable, Collection, Mapping
from heapq import nlargest
from itertools import cycle
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from flownb.flow.progress import Progress, Row
from flownb.views import graph, output, timeline
from flownb.views.diagnosis import diagnose
from flownb.views.glance import MOST_ROWS, Glance, unlisted
from flownb.views.look import LOOKS, TASK_INKS, Look, ended, look, remark, share_done, tally
from flownb.views.templating import PARTS, RUN
from flownb.views.timeline import Axis, Bar

T = TypeVar("T")

MOST_NOTES = 20
ROWS_IN_SIGHT = 20  # a longer table scrolls, so the heading gives an overview
MOST_FAILURES = 5  # named in that overview
MOST_OUTPUT_BYTES = 10_000_000  # of all tasks together, in one saved dashboard


class TableRow(NamedTuple):
    row: Row
    look: Look
    bars: list[Bar]
    wall: float
    waited: float | None  # these two are unknown while some tasks have no row
    slack: float | None
    critical: bool
    remark: str
    share: float
    output: str
    open: bool


def dashboard(progress: Progress, opened: Collection[str] = ()) -> str:
    """Everything about a run at one moment, or about a preview. `opened` tasks show output."""
    if progress.opened.preview:
        return graph_view(progress)
    timed = table(progress, opened=opened)
    return _frame(heading(progress), graph.html(progress), timed, log(progress))


def graph_view(progress: Progress) -> str:
    """The graph, and for a preview the reason why each task would run."""
    rows = shown_rows(progress) if progress.opened.preview else []
    reasons = [(row.node.name, look(row, progress), row.reason) for row in rows if row.reason]
    return _frame(heading(progress), graph.html(progress), RUN.reasons(reasons))


def timings(progress: Progress) -> str:
    return _frame(heading(progress), table(progress))


def side_by_side(runs: Mapping[str, Progress]) -> str:
    """Timelines on one scale, each with its total and its speed-up over the first."""
    axis = Axis(max((progress.now for progress in runs.values()), default=0.0))
    panels = [
        (title, progress, verdict, _table_rows(progress, axis, outputs=False), diagnose(progress))
        for (title, progress), verdict in zip(runs.items(), speed_ups(runs), strict=True)
    ]
    return _frame(RUN.side_by_side(panels, axis))


def speed_ups(runs: Mapping[str, Progress]) -> list[str]:
    """How each run compares with the first, if both got to the end."""
    verdicts = []
    for progress in runs.values():
        title, first = next(iter(runs.items()))
        if progress is first or not (progress.state == first.state == "done" and progress.now):
            verdicts.append("")
        else:
            verdicts.append(f"{first.now / progress.now:.1f}× as fast as {title}")  # noqa: RUF001
    return verdicts


def heading(progress: Progress) -> str:
    """The flow's name, state and counts, then the remarks on the whole run."""
    state = None if progress.opened.preview else LOOKS[progress.state]
    notes = list(dict.fromkeys(progress.notes))
    if len(notes) > MOST_NOTES:
        notes[MOST_NOTES - 1 : -1] = [f"… and {len(notes) - MOST_NOTES} more remarks"]
    counts = tally(progress.tasks(), progress)
    html = str(RUN.heading(progress, state, counts, notes))
    rows = shown_rows(progress)
    if len(rows) > ROWS_IN_SIGHT:
        failed = [row for row in rows if row.state == "failed"][:MOST_FAILURES]
        html += str(RUN.overview([(row.node.name, look(row, progress)) for row in rows], failed))
    return html


def table(progress: Progress, *, live: bool = False, opened: Collection[str] = ()) -> str:
    """The timeline and timing table, with the diagnosis under it.

    A `live` one leaves out the tasks' output, which the page asks for when a row is opened.
    """
    axis = Axis(progress.now, growing=not ended(progress))
    rows = _table_rows(progress, axis, outputs=not live)
    if not rows:
        return ""
    hidden = len(progress.tasks()) - len(rows) + unlisted(progress).total()
    thorough = not (isinstance(progress, Glance) and progress.partial)  # these two need every item
    threads = timeline.by_thread(progress, axis, _inks(progress)) if thorough else {}
    diagnosis = diagnose(progress) if thorough else []
    rows = [each._replace(open=True) if each.row.node.name in opened else each for each in rows]
    return str(RUN.table(rows, axis, hidden, diagnosis, threads, live))


def log(progress: Progress) -> str:
    """The latest printed lines in the order they happened, coloured by task."""
    lines, cut = output.log(progress)
    if not lines:
        return ""
    inks = _inks(progress)
    inked = [(line, inks[progress.rows[line.task].node.parent or line.task]) for line in lines]
    return str(RUN.log(inked, cut))


def _once_a_moment(work_out: Callable[[Progress], T]) -> Callable[[Progress], T]:
    """For what reads every task, and is wanted by several parts of one view."""
    known: WeakKeyDictionary[Progress, tuple[object, T]] = WeakKeyDictionary()

    def remembered(progress: Progress) -> T:
        moment = progress.seen, progress.now
        if progress not in known or known[progress][0] != moment:
            known[progress] = moment, work_out(progress)
        return known[progress][1]

    return remembered


slack_of = _once_a_moment(Progress.slack)


@_once_a_moment
def shown_rows(progress: Progress) -> list[Row]:
    """The tasks in their order. Of too many, the failed, the running and the longest."""
    rows = progress.tasks()
    if len(rows) <= MOST_ROWS:
        return rows
    urgent = ("failed", "running", "idle")
    telling = nlargest(MOST_ROWS, rows, key=lambda row: (row.state in urgent, progress.wall(row)))
    return sorted(telling, key=lambda row: row.node.position)


def _table_rows(progress: Progress, axis: Axis, *, outputs: bool) -> list[TableRow]:
    rows, slack = shown_rows(progress), {} if unlisted(progress) else slack_of(progress)
    failure = next((row for row in rows if row.state == "failed" and not row.node.optional), None)
    room, related = MOST_OUTPUT_BYTES, any(row.upstream for row in rows)
    found = []
    for row in rows:
        detail = ""
        if outputs and (row.output or row.traceback):
            fits = room > 0 or row is failure
            detail = output.html(row) if fits else PARTS.left_out(row.node.name)
            room -= len(detail)
        name = row.node.name
        found.append(
            TableRow(
                row,
                look(row, progress),
                timeline.bars(row, progress, axis),
                progress.wall(row),
                progress.waited(row) if slack else None,
                slack.get(name),
                related and row.start is not None and slack.get(name) == 0,
                remark(row, progress),
                share_done(row) if row.end is None else 0.0,
                detail,
                outputs and row is failure,
            )
        )
    return found


def _inks(progress: Progress) -> dict[str, str]:
    return {row.node.name: ink for row, ink in zip(progress.tasks(), cycle(TASK_INKS))}


def _frame(*parts: str) -> str:
    return str(PARTS.frame(parts))
