"""One log for the whole command, though a notebook's tasks may run in several goes."""

import time
from dataclasses import replace

from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.flow.progress import LIVE, Progress


class Log:
    def __init__(self, flow: str, workers: int | None) -> None:
        self._clock = time.time()
        self.events: list[ev.Event] = []
        self.progress = Progress()
        self.names: dict[str, str] = {}  # of each cell's row, by the cell's id
        self.last_state = "done"  # of the latest run
        self._offset = 0.0
        self._local: dict[str, str] = {}  # what the present run's names are called here
        # The events of a task that an earlier run settled are news only if it is done over.
        self._held: dict[str, list[ev.Event]] = {}
        self._add(ev.Opened(0.0, "", flow, workers, self._clock))

    def now(self) -> float:
        return time.time() - self._clock

    def _add(self, *events: ev.Event) -> None:
        self.events += events
        self.progress.catch_up(self.events)

    def note(self, text: str) -> None:
        # A kernel's first run repeats what the command has said of resuming, in its own minute.
        if not any(note[:20] == text[:20] and "unfinished" in text for note in self.progress.notes):
            self._add(ev.Noted(self.now(), "", text))

    def take(self, events: list[ev.Event], homes: dict[str, str]) -> None:
        """More of a run. `homes` has the id of each task's cell."""
        for event in events:
            if isinstance(event, ev.Opened):
                self._offset, self._local, self._held = event.clock - self._clock, {}, {}
            elif isinstance(event, ev.Closed):
                self.last_state = event.state
            elif isinstance(event, ev.Planned):
                self._plan(event, homes)
            elif isinstance(event, ev.Noted) and not event.task:
                self.note(event.text)
            elif event.task:
                event = replace(event, time=event.time + self._offset, task=self._name(event.task))
                if isinstance(event, ev.Waiting):
                    event.on = tuple(map(self._name, event.on))
                self._pass_on(event)

    def _name(self, local: str) -> str:
        return self._local.get(local, local)

    def name_for(self, cell_id: str, name: str) -> str:
        """Two sections of a notebook may each have a task of one name."""
        while cell_id not in self.names and name in self.names.values():
            name += "'"
        return self.names.setdefault(cell_id, name)

    def _plan(self, event: ev.Planned, homes: dict[str, str]) -> None:
        at, fresh = event.time + self._offset, []
        first_met = {node.name for node in event.nodes} - self._local.keys()
        for node in event.nodes:
            self._local[node.name] = (
                self._name(node.parent) + node.name.removeprefix(node.parent)
                if node.parent
                else self.name_for(homes[node.name], node.name)
            )
        for given in event.nodes:
            node = replace(
                given,
                name=self._name(given.name),
                parent=self._name(given.parent),
                needs=tuple(map(self._name, given.needs)),
                after=tuple(map(self._name, given.after)),
                labels={self._name(name): label for name, label in (given.labels or {}).items()},
            )
            settled = given.name in first_met and node.name in self.progress.rows
            if not node.parent and (settled or node.name in self._held):
                self._held[node.name] = [ev.Planned(at, "", [node])]
            else:
                fresh.append(node)
        self._add(ev.Planned(at, "", fresh))

    def _pass_on(self, event: ev.Event) -> None:
        if event.task not in self._held:
            return self._add(event)
        self._held[event.task].append(event)
        succeeded = self.progress.rows[event.task].state in ev.SUCCEEDED
        if isinstance(event, ev.Started | ev.Counted) or (
            isinstance(event, ev.Ended) and event.state == ("failed" if succeeded else "reused")
        ):
            self._add(*self._held.pop(event.task))
        return None

    def fail_cell(self, name: str, place: int, since: float, reason: str, trace: str) -> None:
        """A cell has failed outside any run."""
        self._add(
            ev.Planned(since, "", [Node(name, place, "sync", plain=True)]),
            ev.Started(since, name, 1, "MainThread"),
            ev.Ended(self.now(), name, "failed", 0.0, reason, trace),
        )

    def stopping(self, now: bool) -> None:
        self._add(ev.Stopping(self.now(), "", now))

    def close(self, state: str, cause: str) -> None:
        """`cause` is why some tasks may never have ended."""
        for name, row in list(self.progress.rows.items()):
            if row.state in LIVE:
                waiting = state == "failed" and row.state == "pending"
                self._add(ev.Ended(self.now(), name, "blocked" if waiting else state, 0.0, cause))
        self._add(ev.Closed(self.now(), "", state))
