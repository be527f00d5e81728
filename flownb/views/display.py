"""The functions that display flows and runs in a notebook, or as text where there is none."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flownb.engine.context import current
from flownb.engine.events import Event
from flownb.flow.flow import Flow
from flownb.flow.progress import Progress
from flownb.flow.run import Run, RunRecord
from flownb.tracing.output import shell
from flownb.views import kernel, markup, text
from flownb.views.dashboard import Dashboard, TextDashboard
from flownb.views.refresher import Callback, refresh


def display(subject: Flow | RunRecord) -> None:
    """Show a flow's preview, a running run's live dashboard, or a finished run's static one."""
    if not isinstance(subject, RunRecord):
        show_graph(subject.preview())
    elif isinstance(subject, Run) and subject.state == "running" and _widgets_work():
        follow(subject)
    else:
        _show(markup.dashboard, text.timings, Progress(list(subject.events)))


def show_graph(events: Iterable[Event]) -> None:
    _show(markup.graph_view, text.graph, Progress(events))


def show_timings(events: Iterable[Event]) -> None:
    _show(markup.timings, text.timings, Progress(events))


def show_side_by_side(runs: Mapping[str, Iterable[Event]]) -> None:
    """Show timelines on one scale, with each run's speed-up over the first."""
    folded = {title: Progress(events) for title, events in runs.items()}
    _show(markup.side_by_side, text.side_by_side, folded)


def watch(run: Run, *, dashboard: bool = True, tick: Callback | None = None) -> None:
    """Serve an opened run on this thread until it ends, showing it meanwhile.

    `tick` is called about ten times a second from another thread, and once more at the end.
    """
    finished = None
    try:
        finished = _start(run, dashboard, tick, blocking=True)
    except BaseException:
        run.stop()  # an opened run holds its lock and the output streams until it is served
        raise
    finally:
        run.driver.serve()
        if finished:
            with run.driver.interruptible():
                finished.wait()


def follow(run: Run, *, dashboard: bool = True, tick: Callback | None = None) -> None:
    """Show a run that is served in the background, as `watch` does, but return at once."""
    finished = _start(run, dashboard, tick, blocking=run.is_blocking)
    if not _widgets_work():
        return
    events = shell().events

    def await_last_update() -> None:
        # nbclient drops what arrives after its last cell, so a cell outlasts the final update.
        if run.state != "running":
            finished.wait()
            events.unregister("post_execute", await_last_update)

    events.register("post_execute", await_last_update)


def _widgets_work() -> bool:
    """Return whether we are in a kernel and outside a task, whose output cannot be replaced."""
    return kernel.running() is not None and current.get() is None


def _start(run: Run, dashboard: bool, tick: Callback | None, *, blocking: bool) -> threading.Event:
    final = [tick] if tick else []
    callbacks = [kernel.message_pump(), *final] if blocking else [*final]
    if dashboard:
        view = Dashboard(run, blocking=blocking) if _widgets_work() else TextDashboard(run)
        callbacks.append(view.refresh)
        final.append(view.finish)
    return refresh(run.driver.closed, callbacks, final)


def _show(as_html: Callable[[Any], str], as_text: Callable[[Any], str], subject: Any) -> None:
    if kernel.running() is None:
        print(as_text(subject))
    else:
        shell().display_pub.publish({"text/html": as_html(subject), "text/plain": as_text(subject)})
