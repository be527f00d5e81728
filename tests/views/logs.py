"""Logs written by hand, so that every time in them is exact."""

from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.flow.progress import Progress


def ran(task, start, end, cpu=0.0, *, state="done", where="thread 1", queued_for="", **ending):
    return [
        ev.Started(start, task, 1, where, queued_for),
        ev.Ended(end, task, state, cpu, **ending),
    ]


def fold(nodes, *events, state="done", workers=None, preview=False):
    """The `Progress` of these events, or lists of them. With no `state`, the run goes on."""
    flat = [e for each in events for e in (each if isinstance(each, list) else [each])]
    nodes = [Node(node) if isinstance(node, str) else node for node in nodes]
    for position, node in enumerate(nodes):
        node.position = position
    opening = [ev.Opened(0.0, "", "sales", workers, 0.0, preview), ev.Planned(0.0, "", nodes)]
    progress = Progress([*opening, *sorted(flat, key=lambda event: event.time)])
    if state and not preview:
        progress.apply(ev.Closed(progress.now, "", state))
    return progress
