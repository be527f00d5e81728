"""The status line that a `%%task` cell shows under itself.

A status line is plain HTML that is replaced in place, so it is cheap, and whatever it shows can be
saved. Its button, like a sweep's, is hidden until one widget, shared by all, reveals and wires it.
A notebook that is exported or opened without its kernel thus has no dead button.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import traitlets

from flownb.engine.events import SUCCEEDED, Displayed
from flownb.flow.progress import LIVE, Progress, Row
from flownb.flow.run import RunEnded
from flownb.lanes.job import summary
from flownb.views import kernel, labels, output, page
from flownb.views.basics import duration
from flownb.views.dashboard import MAX_BYTES_PER_SECOND
from flownb.views.labels import NOT_RUN, OUT_OF_DATE, STYLES, StateStyle, one_line
from flownb.views.macros import PARTS
from flownb.views.widget import Widget, asset

MAX_LIVE_TASKS = 50  # in a larger run, transient states are not shown

on_click: dict[str, Callable[[str], object]] = {}
"""By live view: what is given the label of its button when that is clicked."""


class StatusBridge(Widget):
    _esm = asset("status.js")
    _css = asset("dashboard.css")
    session = traitlets.Unicode().tag(sync=True)  # tells our buttons from another kernel's


@cache
def _bridge() -> StatusBridge:
    def on_message(message: Any) -> None:
        match message:
            case {"do": str(label), "line": str(view)} if handle := on_click.get(view):
                handle(label)

    widget = StatusBridge(session=uuid.uuid4().hex)
    widget.listen(on_message)
    return widget


def button(view: str, label: str) -> str:
    """Return the HTML of a view's button, or nothing if there is no label."""
    return label and PARTS.button(view, _bridge().session, label)


def close_bridge() -> None:
    """Close the widget behind the lines. The next status line makes a new one."""
    if _bridge.cache_info().currsize:
        _bridge().close()
        _bridge.cache_clear()


def _is_transient(row: Row, progress: Progress) -> bool:
    """Return whether a long notebook can skip this update, as each one is costly to the page."""
    if len(progress.rows) <= MAX_LIVE_TASKS or progress.opened.preview or row.state not in LIVE:
        return False
    return row.start is None or time.time() - progress.opened.clock - row.start < 1


def _button_label(row: Row, progress: Progress) -> str:
    if row.state not in LIVE or progress.opened.preview:
        return "" if row.state in SUCCEEDED else "Run"
    return "Stop now" if progress.state == "stopping" else "Stop"


class StatusFields(NamedTuple):
    style: StateStyle
    lane: str
    reason: str = ""
    took: str = ""
    fraction: float = 0.0
    button: str = "Run"


class StatusLine:
    def __init__(
        self,
        name: str,
        *,
        lane: str,
        inputs: Iterable[tuple[str, str]],
        notes: Iterable[str],
        on_run: Callable[[], object],
        on_stop: Callable[[], object] = lambda: None,
    ) -> None:
        self.name = name
        self._fields = StatusFields(NOT_RUN, lane)
        self._stale_reason = ""
        self._notes = [*_sources(inputs), *notes]
        self._on_run, self._on_stop = on_run, on_stop
        self._id = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._signature: tuple[object, ...] = ()
        self._state = ""
        self._due = 0.0
        self._html = self._output = self._text = ""
        self._front_end_output: Displayed | None = None

    def show(self, in_place_of: "StatusLine | None" = None) -> None:
        if kernel.running() is None:
            facts = [f"{self.name}: {NOT_RUN.word}", self._fields.lane, *self._notes]
            print(one_line(" · ".join(facts), 1_000))
            return
        self._id = in_place_of._id if in_place_of else self._id
        on_click[self._id] = self._clicked
        page.publish(self._bundle(), self._id, new=not in_place_of, is_first=True)
        # A place for the one kind of output that HTML cannot hold.
        page.publish({}, f"{self._id}-special", new=not in_place_of, is_first=True)

    def update(self, row: Row, progress: Progress) -> None:
        """Show the task as it is in this run. May be called from any thread, at any time."""
        if self._id not in on_click or _is_transient(row, progress):
            return
        live = row.state in LIVE
        counts = row.count and (row.count.total, row.count.done, row.count.failed)
        run, label = progress.opened.clock, _button_label(row, progress)
        signature = run, row.state, row.end, row.attempts, row.reason, counts, row.edits, label
        with self._lock:
            if signature == self._signature:
                return
            if live and row.state == self._state and time.monotonic() < self._due:
                return
            self._signature, self._state = signature, row.state
            # As under any cell, the last output stays until there is a new run of it to show.
            if row.output or row.start is not None or row.state not in ("pending", "reused"):
                self._take_output(row)
            took = "" if live or row.start is None else duration(progress.wall(row))
            self._stale_reason = ""
            self._fields = StatusFields(
                labels.style_of(row, progress),
                row.node.lane,
                took=took,
                reason=labels.reason_text(row, progress),
                fraction=labels.fraction_done(row),
                button=label,
            )
            self._replace()
            self._due = time.monotonic() + len(self._html) / MAX_BYTES_PER_SECOND

    def set_stale(self, reason: str) -> None:
        """Show why the result is out of date or, given no reason, that it is current again."""
        with self._lock:
            if self._id in on_click and reason != self._stale_reason:
                self._stale_reason = reason
                self._replace()

    def _clicked(self, label: str) -> None:
        if label == "Run":
            kernel.when_idle(self.run, is_brief=False)
        else:
            self._on_stop()

    def run(self) -> None:
        """Handle the Run button. No cell is running, so the line itself shows any error."""
        try:
            self._on_run()
        except RunEnded:
            pass  # the lines of the tasks concerned have said so
        except Exception as error:
            with self._lock:
                self._signature, self._stale_reason = (), ""
                self._fields = StatusFields(STYLES["failed"], self._fields.lane, summary(error))
                self._replace()

    def close(self) -> None:
        """Stop updating. What is shown stays."""
        on_click.pop(self._id, None)

    def _replace(self) -> None:
        page.publish(self._bundle(), self._id, new=False)

    def _take_output(self, row: Row) -> None:
        self._output, self._text = output.html(row, own_cell=True), output.plain(row)
        displays = (part for part in reversed(row.output) if isinstance(part, Displayed))
        latest = next((part for part in displays if output.needs_front_end(part.data)), None)
        if latest is not self._front_end_output:
            self._front_end_output = latest
            data, metadata = (latest.data, latest.metadata) if latest else ({}, None)
            page.publish(data, f"{self._id}-special", metadata, new=False)

    def _bundle(self) -> dict[str, Any]:
        style, lane, reason, took, fraction, label = self._fields
        if self._stale_reason:
            style, reason, took, label = OUT_OF_DATE, self._stale_reason, "", "Run"
        facts = [one_line(fact, 1_000) for fact in (took, lane, reason) if fact]
        first = " · ".join([f"{self.name}: {style.word}", *facts])
        facts += [note for note in self._notes if note not in reason]
        control, faded = button(self._id, label), bool(self._stale_reason)
        html = PARTS.status(self.name, style, facts, fraction, control, self._output, faded)
        self._html = str(html)
        return {"text/html": self._html, "text/plain": f"{first}\n{self._text}".rstrip("\n")}


def _sources(inputs: Iterable[tuple[str, str]]) -> list[str]:
    """Say where the inputs come from. A variable that is named after its task needs no source."""
    by_source: dict[str, list[str]] = {}
    for variable, source in inputs:
        by_source.setdefault("" if variable == source else source, []).append(f"`{variable}`")
    return [
        f"{', '.join(names)} from {source}" if source else f"reads {', '.join(names)}"
        for source, names in sorted(by_source.items(), key=lambda pair: bool(pair[0]))
    ]
