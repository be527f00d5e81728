"""The what-if prediction: the real scheduler on a simulated clock, fed a run's measured times."""

from dataclasses import dataclass, replace
from heapq import heappop, heappush
from itertools import count

from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node
from flownb.engine.scheduler import Scheduler, Start, Wake
from flownb.flow.progress import Progress, Row
from flownb.flow.run import RunRecord
from flownb.lab.reports import LAB, LabReport, require_ended
from flownb.lab.trials import require_positive
from flownb.views.basics import duration
from flownb.views.macros import frame, svg_uri
from flownb.views.timeline import Axis

MAX_WORKERS = 64
TOLERANCE = 1.02  # a total within this factor of the best is as good


@dataclass(repr=False)
class WhatIf(LabReport):
    _COLUMNS = ("workers", "predicted", "speed_up", "bound")

    totals: dict[int, float]  # seconds, by the number of workers
    bound: float  # the length of the critical path
    measured: float
    caveats: list[str]

    def __getitem__(self, workers: int) -> float:
        return self.totals[workers]

    @property
    def enough(self) -> int:
        """The fewest workers that do as well as any number that was tried."""
        best = min(self.totals.values())
        return next(n for n, total in self.totals.items() if total <= best * TOLERANCE)

    @property
    def verdict(self) -> str:
        text = f"Prediction, not a measurement: {duration(self[1])} with 1 worker"
        if self.enough > 1:
            text += f", {duration(self[self.enough])} with {self.enough}"
        if self.enough < len(self.totals):
            text += f", and no less with {len(self.totals)}"
        return f"{text}. No number of workers beats the critical path, {duration(self.bound)}."

    def _rows(self) -> list[tuple[object, ...]]:
        return [(n, total, self[1] / total, self.bound) for n, total in self.totals.items()]

    def _repr_html_(self) -> str:
        plot = LAB.prediction_plot(self, Axis(max(self.totals.values()), growing=False))
        return frame(LAB.prediction(self, svg_uri(str(plot))))


def what_if(run: RunRecord, workers: int = 8) -> WhatIf:
    """Predict a run's total time with 1 to `workers` workers, if each task takes as long again."""
    progress = require_ended(run).progress
    if require_positive("workers", workers) > MAX_WORKERS:
        raise FlowError(f"`what_if` tries at most {MAX_WORKERS} workers, not {workers}.")
    nodes, seconds = _static_graph(progress)
    if not any(seconds.values()):
        raise FlowError("no task ran, so there are no times to go by. Run with `force` first.")
    finish: dict[str, float] = {}
    for node in nodes:
        finish[node.name] = seconds[node.name] + max(map(finish.__getitem__, node.after), default=0)
    totals = {n: _simulate(nodes, seconds, n) for n in range(1, workers + 1)}
    return WhatIf(totals, max(finish.values()), progress.now, _caveats(progress))


def _static_graph(progress: Progress) -> tuple[list[Node], dict[str, float]]:
    """Return a graph that needs no replanning, and the seconds that each of its nodes took.

    Items follow whatever their task followed, and the task follows its items.
    """
    rows = progress.rows
    items: dict[str, list[str]] = {}
    for name, row in rows.items():
        items.setdefault(row.node.parent, []).append(name)

    def upstream(row: Row) -> tuple[str, ...]:
        return (*rows.get(row.node.parent, row).upstream, *items.get(row.node.name, ()))

    nodes: dict[str, Node] = {}
    # A task ends after all that it waited for, and the sort keeps the plan's order otherwise.
    for row in sorted(rows.values(), key=lambda row: (row.end or 0.0, row.node.name in items)):
        after = tuple(name for name in upstream(row) if name in nodes)
        node = replace(row.node, needs=(), after=after, timeout=None)
        nodes[node.name] = node if row.spans else replace(node, lane="async", uses=())
    seconds = {name: progress.wall(row) if row.spans else 0.0 for name, row in rows.items()}
    return list(nodes.values()), seconds


def _simulate(nodes: list[Node], seconds: dict[str, float], workers: int) -> float:
    scheduler, serials, now = Scheduler(workers), count(1), 0.0
    future: list[tuple[float, int, ev.Event]] = [(0.0, 0, ev.Planned(0.0, "", nodes))]
    while future:
        now, _, event = heappop(future)
        for command in scheduler.step(event):
            if isinstance(command, Start):
                event = ev.Ended(now + seconds[command.node.name], command.node.name, "done")
            elif isinstance(command, Wake):
                event = ev.Tick(command.at, "")
            else:
                continue
            heappush(future, (event.time, next(serials), event))
    return now


def _caveats(progress: Progress) -> list[str]:
    ran = [row for row in progress.rows.values() if row.spans]
    caveats = []
    if sum(row.cpu for row in ran) > 0.25 * progress.now:
        caveats.append(
            "These tasks compute. The prediction gives each a CPU of its own, and knows nothing of "
            "the GIL: expect less."
        )
    if any(row.node.lane == "async" for row in ran):
        caveats.append("A coroutine takes no worker, so with 2 or more all ready ones overlap.")
    if any(row.state != "done" for row in progress.tasks()):
        caveats.append("Tasks that were reused or cut short count only for the time that they ran.")
    return caveats
