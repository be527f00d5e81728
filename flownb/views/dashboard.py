"""The dashboard of a run in progress, as a widget or as text. It turns static at the end."""

import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import traitlets

from flownb.engine.errors import FlowError
from flownb.flow.progress import Progress
from flownb.flow.run import Run
from flownb.views import graph, markup, output, page, text
from flownb.views.layout import Layout, lay_out, shape_of
from flownb.views.sampled_progress import SampledProgress
from flownb.views.widget import Widget, asset

# Of one core, for drawing each part: a costly one is followed by a long pause.
CPU_SHARE, CPU_SHARE_WHILE_WAITING = 0.008, 0.04
MAX_BYTES_PER_SECOND = 500_000  # of HTML that a page takes in and still answers clicks
MAX_PAUSE = 10.0


class TextDashboard:
    """The dashboard of a terminal: printed lines as they come, then the table."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._seen = 0
        self._stream = sys.stdout  # a task may put a buffer of its own there meanwhile

    def refresh(self) -> None:
        unread = self._run.events[self._seen :]
        self._seen += len(unread)
        print(text.printed(unread), end="", file=self._stream, flush=True)

    def finish(self) -> None:
        self.refresh()
        print(text.timings(self._run.progress), flush=True)


class DashboardWidget(Widget):
    _esm = asset("dashboard.js")
    _css = asset("dashboard.css")

    # A trait each, so that only what has changed is sent.
    heading = traitlets.Unicode().tag(sync=True)
    graph = traitlets.Unicode().tag(sync=True)
    table = traitlets.Unicode().tag(sync=True)
    log = traitlets.Unicode().tag(sync=True)
    outputs: Any = traitlets.List().tag(sync=True)  # (task, HTML) for each row that is open
    bookmarks: Any = traitlets.List().tag(sync=True)  # (name, task, which of its waits)
    receives_clicks = traitlets.Bool(True).tag(sync=True)


class Dashboard:
    """The live widget, which static HTML replaces when the run ends."""

    def __init__(self, run: Run, *, blocking: bool) -> None:
        self._run = run
        self._progress = SampledProgress()
        self._clicks: SimpleQueue[Any] = SimpleQueue()
        self._open: list[str] = []
        self._due: dict[str, float] = {}  # by part
        self._usage = time.monotonic(), time.process_time()  # by every thread but the refresher
        self._layout: Layout | None = None
        self._next_layout: Future[Layout] | None = None
        self._layout_thread = ThreadPoolExecutor(1, "flownb layout")
        self._id = uuid.uuid4().hex
        widget = self._widget = DashboardWidget()
        widget.receives_clicks = widget.listen(self._clicks.put) or not blocking
        view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        bundle = {"application/vnd.jupyter.widget-view+json": view, "text/plain": "running…"}
        page.publish(bundle, self._id, new=True)

    def refresh(self) -> None:
        while not self._clicks.empty():
            self._on_click(self._clicks.get())
            self._due["heading"] = self._due["outputs"] = 0.0
        progress = self._progress.catch_up(self._run.events)
        progress.now = max(progress.now, self._run.driver.now())
        if self._layout is None and self._next_layout and self._next_layout.done():
            self._due["graph"] = 0.0
        # Each part at its own pace, so that a long table does not hold back the counts.
        painters: dict[str, Callable[[], object]] = {
            "heading": lambda: markup.heading(progress),
            "bookmarks": lambda: _open_bookmarks(progress),
            "graph": self._graph,
            "table": lambda: markup.table(progress, live=True),
            "log": lambda: markup.log(progress),
            "outputs": self._outputs,
        }
        share = CPU_SHARE if self._tasks_compute() else CPU_SHARE_WHILE_WAITING
        with self._widget.hold_sync():
            for part, paint in painters.items():
                if time.monotonic() >= self._due.get(part, 0.0):
                    self._paint(part, paint, share)

    def _paint(self, part: str, paint: Callable[[], object], share: float) -> None:
        before = time.thread_time()
        value = paint()
        sent = 0 if value == getattr(self._widget, part) else len(str(value))
        setattr(self._widget, part, value)
        pause = max((time.thread_time() - before) / share, sent / MAX_BYTES_PER_SECOND)
        self._due[part] = time.monotonic() + min(pause, MAX_PAUSE)

    def _graph(self) -> str:
        progress = self._progress
        if self._next_layout and self._next_layout.done():
            self._layout, self._next_layout = self._next_layout.result(), None
        if self._next_layout is None and progress.rows:
            self._next_layout = self._layout_thread.submit(lay_out, shape_of(progress))
        return graph.html(progress, self._layout or Layout(), inline=True)

    def _outputs(self) -> list[tuple[str, str]]:
        rows = self._progress.rows
        return [(name, output.html(rows[name])) for name in self._open if name in rows]

    def _tasks_compute(self) -> bool:
        """Return whether drawing has lately competed with the run for the GIL or for a core."""
        then, used = self._usage
        self._usage = now, using = time.monotonic(), time.process_time() - time.thread_time()
        elsewhere = (row for row in self._progress.rows.values() if row.node.lane == "process")
        return using - used > 0.1 * (now - then) or any(r.state == "running" for r in elsewhere)

    def _on_click(self, click: Any) -> None:
        match click:
            case {"do": "stop"}:
                self._run.request_stop()
            case {"do": "stop now"}:
                self._run.stop()
            case {"do": "open", "tasks": list(tasks)}:
                self._open = tasks
            case {"do": "resume", "bookmark": [str(name), task, turn], "text": str(answer)}:
                if (name, task, turn) not in _open_bookmarks(self._run.progress):
                    return  # a second answer must not go to the next bookmark of that name
                try:
                    self._run.resume_bookmark(name, answer)
                except FlowError as error:  # it has just been answered from elsewhere
                    self._progress.notes.append(str(error))

    def finish(self) -> None:
        try:
            progress = self._run.progress
            html, plain = markup.dashboard(progress, self._open), text.timings(progress)
            metadata = {"flownb_run": progress.opened.clock}
            page.publish({"text/html": html, "text/plain": plain}, self._id, metadata, new=False)
        finally:
            self._layout_thread.shutdown(wait=False)
            # nbclient saves the last state of every widget, closed or not.
            with self._widget.hold_sync():
                self._widget.graph = self._widget.table = self._widget.log = ""
                self._widget.outputs = []
            self._widget.close()


def _open_bookmarks(progress: Progress) -> list[tuple[str, str, int]]:
    return [(r.bookmark, task, len(r.spans)) for task, r in progress.rows.items() if r.bookmark]
