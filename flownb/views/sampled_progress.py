"""The live dashboard's `Progress`, which keeps rows for only a sample of a large run's tasks.

Folding every event of many short tasks costs a third as much as running them. So of a large plan
only the first tasks or items get a row at once. Any other gets one when a frame finds it running,
or when it fails, prints or waits at a bookmark. The rest are only counted.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace

from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.flow.progress import Progress

MAX_ROWS = 1_000  # in a table
FIRST_TASKS = 100


class SampledProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()  # of the tasks without a row, by state
        self._nodes: dict[str, Node] = {}  # the tasks and items without a row
        self._ended: dict[str, str] = {}  # the state of the tasks among them that have ended
        self._read = 0

    @property
    def partial(self) -> bool:
        return bool(self._nodes)

    def catch_up(self, events: list[ev.Event]) -> "SampledProgress":
        unread = events[self._read :]
        self._read += len(unread)
        nodes, states, running = self._nodes, list[str](), dict[str, ev.Started]()
        for event in unread:
            node = nodes.get(event.task)
            if node is None:
                self.apply(self._filtered(event))
            elif type(event) is ev.Started:
                running[event.task] = event
            elif type(event) is ev.Ended and event.state != "failed":
                running.pop(event.task, None)
                if not node.parent:
                    self._ended[event.task] = event.state
                    states.append(event.state)
                elif (parent := self.rows[node.parent]).count:
                    parent.count.done += event.state == "done"
                    parent.cpu += event.cpu
            elif not isinstance(event, ev.Noted | ev.Waiting):
                self._add_row(running.pop(event.task, event), event)
        self.counts.update(states)
        self.counts["pending"] -= len(states)
        for event in running.values():
            self._add_row(event, event)
        return self

    def _filtered(self, event: ev.Event) -> ev.Event:
        if isinstance(event, ev.Waiting) and self._nodes:
            return replace(event, on=tuple(filter(self.rows.__contains__, event.on)))
        if isinstance(event, ev.Planned) and event.nodes:
            return replace(event, nodes=self._sample(event.nodes))
        return event

    def _sample(self, nodes: Sequence[Node]) -> list[Node]:
        """Return the nodes that get a row now, and set the others aside."""
        if len(self.rows) + len(nodes) > MAX_ROWS:
            are_items = bool(nodes[0].parent)
            first = 1 if are_items else FIRST_TASKS
            later = {node.name: node for node in nodes[first:]}
            nodes = [*nodes[:first], *(later.pop(name) for name in self.rows if name in later)]
            self._forget(self._nodes.keys() & later.keys())  # they start over
            self._nodes |= later
            if not are_items:
                self.counts["pending"] += len(later)
        return list(map(self._node_for_row, nodes))

    def _add_row(self, first: ev.Event, last: ev.Event) -> None:
        """Give a task its row, from its start or else from the event that calls for one."""
        if node := self._nodes.get(first.task):  # or else a later plan has given it one
            self.apply(ev.Planned(first.time, "", [self._node_for_row(node)]))
        self.apply(first)
        if last is not first:
            self.apply(last)

    def _node_for_row(self, node: Node) -> Node:
        """Return the node for a new row, without edges if they may lead to tasks with no row."""
        self._forget([node.name])
        if any(self.counts.values()):
            node = copy(node)
            node.needs = node.after = ()
        return node

    def _forget(self, names: Iterable[str]) -> None:
        for name in names:
            if (node := self._nodes.pop(name, None)) and not node.parent:
                self.counts[self._ended.pop(name, "pending")] -= 1


def unlisted(progress: Progress) -> Counter[str]:
    """Count the tasks that have no row, by state."""
    return +progress.counts if isinstance(progress, SampledProgress) else Counter()
