"""Tasks as the scheduler sees them, and walks over their edges."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from flownb.engine.errors import FlowError, TaskError, suggest

LANES = ("sync", "thread", "async", "process", "dask")
AUTO = "auto"  # is no lane, but a choice between "thread" and "process" at the task's turn

Claim = tuple[str, int]
"""A counted resource: its name, and how many tasks may hold it at once."""


@dataclass(slots=True, eq=False)
class Node:
    name: str
    position: float = 0
    lane: str = "thread"
    needs: tuple[str, ...] = ()  # tasks whose value it reads
    after: tuple[str, ...] = ()  # order without data
    retries: int = 0
    timeout: float | None = None
    optional: bool = False
    uses: tuple[Claim, ...] = ()
    parent: str = ""  # the task that this one is an item of
    gap: float = 0.0  # least time between the starts of two items of one parent
    group: tuple[str, ...] = ()  # the clusters that hold it, outermost first
    labels: Mapping[str, str] | None = None  # by upstream task: what the edge carries
    plain: bool = False  # a plain cell, which counts as a task only when it has to run
    idles: bool = False  # it also waits for work, as a queue's worker does, so its time is no guide


N = TypeVar("N", bound=Node)


def select(nodes: Mapping[str, N], wanted: Iterable[str]) -> list[N]:
    """The wanted tasks and their ancestors, each after its own. Refuses cycles and typos."""
    done: dict[str, N] = {}
    for name in wanted:
        if name in done:
            continue
        if name not in nodes:
            raise FlowError(f'there is no task "{name}".{suggest(name, nodes)}')
        node = nodes[name]
        for upstream in node.needs + node.after:
            if upstream not in done:
                _descend(nodes, node, done)
                break
        else:
            done[name] = node
    return list(done.values())


def _descend(nodes: Mapping[str, N], start: N, done: dict[str, N]) -> None:
    # An explicit stack, so that a chain of any length fits.
    path = {start.name: iter(start.needs + start.after)}
    stack = [start.name]
    while stack:
        name = next((n for n in path[stack[-1]] if n not in done), None)
        if name is None:
            name = stack.pop()
            del path[name]
            done[name] = nodes[name]
        elif name in path:
            cycle = [*stack[stack.index(name) :], name]
            raise FlowError(f"these tasks wait for each other: {' → '.join(reversed(cycle))}")
        elif name not in nodes:
            raise TaskError(
                f'task "{stack[-1]}" needs `{name}`, but no task or parameter has that name.'
                + suggest(name, nodes)
            )
        else:
            stack.append(name)
            path[name] = iter(nodes[name].needs + nodes[name].after)
