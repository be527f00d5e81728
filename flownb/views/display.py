"""Shows flows and runs in a notebook, or as text where there is none."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flownb.engine.context import current
from flownb.engine.events import Event
from flownb.flow.flow import Flow
from flownb.flow.progress import Progress
from flownb.flow.run import Record, Run
from flownb.tracing.output import shell
from flownb.views import kernel, render, text
from flownb.views.live import Dashboard, Terminal
from flownb.views.refresher import Step, refresh


def display(subject: Flow | Record) -> None:
    """A flow's preview, a run's live dashboard, or what a finished run left."""
    if not isinstance(subject, Record):
        show_graph(subject.preview())
    elif isinstance(subject, Run) and subject.state == "running" and _widgets_work():
        follow(subject)
    else:
        _show(render.dashboard, text.timings, Progress(list(subject.events)))


def show_graph(events: Iterable[Event]) -> None:
    _show(render.graph_view, text.graph, Progress(events))


def show_timings(events: Iterable[Event]) -> None:
    _show(render.timings, text.timings, Progress(events))


def show_side_by_side(runs: Mapping[str, Iterable[Event]]) -> None:
    """Timelines on one scale, with each run's speed-up over the first."""
    folded = {title: Progress(events) for title, events in runs.items()}
    _show(render.side_by_side, text.side_by_side, folded)


def watch(run: Run, *, dashboard: bool = True, tick: Step | None = None) -> None:
    """Serve an opened run on this thread until it ends, showing it meanwhile.

    `tick` is called about ten times a second from another thread, and once more at the end.
    """
    shown = None
    try:
        shown = _start(run, dashboard, tick, blocking=True)
    except BaseException:
        run.stop()  # an opened run holds its lock and the output streams until it is served
        raise
    finally:
        run.driver.serve()
        if shown:
            with run.driver.interruptible():
                shown.wait()


def follow(run: Run, *, dashboard: bool = True, tick: Step | None = None) -> None:
    """As `watch`, for a run that is served in the background. Returns at once."""
    shown = _start(run, dashboard, tick, blocking=False)
    if not _widgets_work():
        return
    events = shell().events

    def settle() -> None:
        # nbclient drops what arrives after its last cell, so a cell outlasts the final update.
        if run.state != "running":
            shown.wait()
            events.unregister("post_execute", settle)

    events.register("post_execute", settle)


def _widgets_work() -> bool:
    """Not inside a task, whose output is recorded and cannot be replaced later."""
    return kernel.running() is not None and current.get() is None


def _start(run: Run, dashboard: bool, tick: Step | None, *, blocking: bool) -> threading.Event:
    last = [tick] if tick else []
    steps = [kernel.pump(), *last] if blocking else [*last]
    if dashboard:
        screen = Dashboard(run, blocking=blocking) if _widgets_work() else Terminal(run)
        steps.append(screen.refresh)
        last.append(screen.finish)
    return refresh(run.driver.closed, steps, last)


def _show(as_html: Callable[[Any], str], as_text: Callable[[Any], str], subject: Any) -> None:
    if kernel.running() is None:
        print(as_text(subject))
    else:
        shell().display_pub.publish({"text/html": as_html(subject), "text/plain": as_text(subject)})
