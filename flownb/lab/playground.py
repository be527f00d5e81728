"""The playground: a widget that runs a few branches and explains the order of their lines."""

from functools import partial
from typing import Any

import ipywidgets as widgets

from flownb.engine.errors import FlowError
from flownb.flow.options import RunOptions
from flownb.flow.run import Run
from flownb.flow.trees import Parallel, TreeWork
from flownb.lab import branches
from flownb.lab.reports import LAB
from flownb.lab.trials import run_quietly
from flownb.views import kernel, markup, output
from flownb.views.labels import task_colours
from flownb.views.macros import frame

LANES = ("sync", "thread", "async", "process")
MESSAGES = ("apple", "banana", "cherry", "date")
MAX_TIMES = 12


class BranchRow(widgets.HBox):  # type: ignore[misc]
    def __init__(self, message: str, lane: str) -> None:
        narrow = {"width": "130px"}
        self.message = widgets.Text(message, layout=narrow)
        self.lane = widgets.Dropdown(options=LANES, value=lane, layout=narrow)
        self.kind = widgets.Dropdown(options=branches.KINDS, layout=narrow)
        self.earlier = widgets.Button(description="↑ Earlier", layout={"width": "90px"})
        lane_label, kind_label = widgets.Label("in lane"), widgets.Label("and is")
        parts = [widgets.Label("Prints"), self.message, lane_label, self.lane, kind_label]
        super().__init__([*parts, self.kind, self.earlier])
        self.add_class("flownb-branch")


class Playground(widgets.VBox):  # type: ignore[misc]
    def __init__(self, lanes: tuple[str, ...], times: int) -> None:
        self.last: Run | None = None
        padded = (*lanes, "sync", "sync")
        self.branches = [BranchRow(*pair) for pair in zip(MESSAGES, padded, strict=False)]
        narrow = {"width": "160px"}
        self.count = widgets.Dropdown(
            options=(2, 3, 4), value=len(lanes), description="Branches", layout=narrow
        )
        self.times = widgets.BoundedIntText(
            times, min=1, max=MAX_TIMES, description="Lines each", layout=narrow
        )
        self.button = widgets.Button(description="Run", button_style="primary")
        self.result = widgets.HTML()
        self._shown = widgets.VBox()
        for each in self.branches:
            each.earlier.on_click(partial(self._move_up, each))
        self.count.observe(self._arrange, "value")
        self.button.on_click(self._clicked)
        self._arrange()
        controls = widgets.HBox([self.button, self.count, self.times])
        super().__init__([self._shown, controls, self.result])
        self.add_class("flownb-playground")

    def _arrange(self, change: Any = None) -> None:
        self._shown.children = self.branches[: self.count.value]
        for place, each in enumerate(self.branches):
            each.earlier.disabled = not place

    def _move_up(self, moved: BranchRow, button: Any) -> None:
        place = self.branches.index(moved)
        self.branches.insert(max(place - 1, 0), self.branches.pop(place))
        self._arrange()

    def _clicked(self, button: Any) -> None:
        if not kernel.when_idle(self.run, is_brief=False):
            self.run()

    def run(self) -> None:
        """Run the branches, as the button does. `last` is the run, for `replay` or `what_if`."""
        steps = [
            branches.branch(
                b.message.value or "branch", b.lane.value, b.kind.value, self.times.value
            )
            for b in self._shown.children
        ]
        self.button.disabled, self.button.description = True, "Running…"
        try:
            self.last = run_quietly(TreeWork(Parallel(*steps), RunOptions()))
            progress = self.last.progress
            why = list(branches.explain_order(progress)) if progress.state == "done" else []
            colours = task_colours(progress)
            lines = [(line, colours[line.task]) for line in output.log(progress)[0]]
            parts = LAB.playground(why, lines, markup.table(progress))
            self.result.value = frame(markup.heading(progress), parts)
        finally:
            self.button.disabled, self.button.description = False, "Run"

    def __repr__(self) -> str:
        return "<Playground; it needs a running kernel>"


def playground(*lanes: str, times: int = 5) -> Playground:
    """Show two to four branches that each print `times` lines, at first in these lanes."""
    lanes = lanes or ("sync", "sync")
    if not (2 <= len(lanes) <= len(MESSAGES) and all(lane in LANES for lane in lanes)):
        raise FlowError(f"give two to four lanes out of {', '.join(LANES)}, not {lanes!r}.")
    if times not in range(1, MAX_TIMES + 1):
        raise FlowError(f"`times` must be from 1 to {MAX_TIMES}, not {times!r}.")
    return Playground(lanes, times)
