"""A run too large to follow event by event, as the live dashboard sees it.

Folding every event of many short tasks costs a third as much as running them. So of a large plan
only the first tasks or items get a row at once. Any other gets one when a frame finds it running,
or when it fails, prints or waits at a bookmark. The rest are only counted.
"""

from collections import Counter
from copy import copy
from dataclasses import replace

from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.flow.progress import Progress

MOST_ROWS = 1_000  # in a table
FIRST_TASKS = 100


class Glance(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._read = 0
        self._nodes: dict[str, Node] = {}  # those without a row
        self.states: dict[str, str] = {}  # of the tasks among them

    @property
    def partial(self) -> bool:
        return bool(self._nodes)

    def catch_up(self, events: list[ev.Event]) -> "Glance":
        news = events[self._read :]
        self._read += len(news)
        nodes, running = self._nodes, dict[str, ev.Started]()
        for event in news:
            node = nodes.get(event.task)
            if node is None:
                self.apply(self._thinned(event))
            elif type(event) is ev.Started:
                running[event.task] = event
            elif type(event) is ev.Ended and event.state != "failed":
                running.pop(event.task, None)
                if not node.parent:
                    self.states[event.task] = event.state
                elif (parent := self.rows[node.parent]).count:
                    parent.count.done += event.state == "done"
                    parent.cpu += event.cpu
            elif not isinstance(event, ev.Noted | ev.Waiting):
                self._list(running.pop(event.task, event), event)
        for event in running.values():
            self._list(event, event)
        return self

    def _thinned(self, event: ev.Event) -> ev.Event:
        if isinstance(event, ev.Waiting) and self._nodes:
            return replace(event, on=tuple(filter(self.rows.__contains__, event.on)))
        if not isinstance(event, ev.Planned):
            return event
        nodes = event.nodes
        if nodes and len(self.rows) + len(nodes) > MOST_ROWS:
            first = 1 if nodes[0].parent else FIRST_TASKS
            later = {node.name: node for node in nodes[first:]}
            nodes = [*nodes[:first], *(later.pop(name) for name in self.rows if name in later)]
            self._nodes |= later
            if not nodes[0].parent:
                self.states |= dict.fromkeys(later, "pending")
        return replace(event, nodes=list(map(self._admit, nodes)))

    def _list(self, first: ev.Event, last: ev.Event) -> None:
        """Give a task its row, from its start or else from the event that calls for one."""
        self.apply(ev.Planned(first.time, "", [self._admit(self._nodes[first.task])]))
        if first is not last:
            self.apply(first)
        self.apply(last)

    def _admit(self, node: Node) -> Node:
        """A node for a row. It loses its edges if they may lead to tasks that have none."""
        self._nodes.pop(node.name, None)
        self.states.pop(node.name, None)
        if self.states:
            node = copy(node)
            node.needs = node.after = ()
        return node


def unlisted(progress: Progress) -> Counter[str]:
    """The tasks that have no row, counted by state."""
    return Counter(progress.states.values() if isinstance(progress, Glance) else ())
