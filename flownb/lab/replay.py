"""The replay widget, which shows a recorded run one event at a time."""

from typing import Any

import ipywidgets

from flownb.engine import events as ev
from flownb.flow.progress import LIVE, Progress
from flownb.flow.run import RunRecord
from flownb.lab.reports import LAB, require_ended
from flownb.views import graph, markup
from flownb.views.labels import one_line
from flownb.views.layout import lay_out, shape_of
from flownb.views.macros import frame

STEP_MILLISECONDS = 700


class Replay(ipywidgets.VBox):  # type: ignore[misc]
    def __init__(self, run: RunRecord) -> None:
        self._events = list(run.events)
        self._steps = [(i, text) for i, e in enumerate(self._events) if (text := _caption(e))]
        self._layout = lay_out(shape_of(run.progress))
        self._progress = Progress()
        last = len(self._steps) - 1
        self.play = ipywidgets.Play(max=last, interval=STEP_MILLISECONDS, show_repeat=False)
        self.slider = ipywidgets.IntSlider(max=last, layout={"flex": "1"})
        self.picture = ipywidgets.HTML()
        ipywidgets.jslink((self.play, "value"), (self.slider, "value"))
        self.slider.observe(self._draw, "value")
        self._draw()
        super().__init__([ipywidgets.HBox([self.play, self.slider]), self.picture])
        self.add_class("flownb-replay")

    def lists(self) -> dict[str, list[str]]:
        """Return the tasks that are ready, running and idle at the slider's step."""
        rows = self._progress.rows
        found: dict[str, list[str]] = {"ready": [], "running": [], "idle": []}
        for row in sorted(rows.values(), key=lambda row: row.node.position):
            state = "idle" if row.state == "retrying" else row.state
            if state == "pending" and not any(rows[name].state in LIVE for name in row.upstream):
                state = "ready"
            if state in found and not (row.count or (row.node.plain and not row.attempts)):
                found[state].append(row.node.name)
        return found

    def _draw(self, change: Any = None) -> None:
        index, caption = self._steps[self.slider.value]
        if self._progress.seen > index:
            self._progress = Progress()
        progress = self._progress.catch_up(self._events[: index + 1])
        picture = graph.html(progress, self._layout)
        moment = LAB.moment(progress.now, caption, self.lists())
        self.picture.value = frame(moment, picture, markup.log(progress))

    def __repr__(self) -> str:
        return f"<Replay of {len(self._steps)} steps; it needs a running kernel>"


def replay(run: RunRecord) -> Replay:
    """Show a slider and a play button that step through a run that has ended."""
    return Replay(require_ended(run))


def _caption(event: ev.Event) -> str:
    """Describe an event, or return an empty string if it is not a step of the replay."""
    task = f'"{event.task}"'
    match event:
        case ev.Planned():
            return "tasks join the run"
        case ev.Started():
            return f"{task} starts on {event.where}"
        case ev.Printed():
            return f"{task} prints: {one_line(event.text.strip(), 80)}"
        case ev.Idled():
            return f'{task} idles at "{event.bookmark}"' if event.bookmark else f"{task} awaits"
        case ev.Resumed():
            return f"{task} goes on"
        case ev.Holding():
            return f"{task} {event.action} `{event.resource}`"
        case ev.Retrying():
            return f"{task} will be tried again: {event.reason}"
        case ev.Ended():
            return f"{task} ends as {event.state}" + (f": {event.reason}" if event.reason else "")
        case ev.Noted() if not event.task:
            return event.text
        case ev.Stopping():
            return "the run is stopped immediately" if event.now else "a stop is requested"
        case ev.Closed():
            return f"the run ends as {event.state}"
    return ""
