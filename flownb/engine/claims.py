"""Ready tasks and the counted resources that they queue for.

`workers`, `--limit` and `--uses` are all claims. Tasks with equal claims share one line, so
that finding the next task costs the same however many are held back.
"""

from dataclasses import dataclass, field
from heapq import heappop, heappush

from flownb.engine.errors import quoted
from flownb.engine.graph import Claim, Node

WORKERS = "a worker"
PROCESSES = "a process"
DEFAULT_WORKERS = 64
DEFAULT_ITEM_WORKERS = 32  # the items of a task mostly go to one server


@dataclass(slots=True, eq=False)
class Line:
    claims: tuple[Claim, ...]
    gap: float
    ready: list[tuple[float, str]] = field(default_factory=list)  # a heap of (position, task)
    next_start: float = 0.0
    stalled_on: str = ""
    paused_since: float | None = None  # by a server, and none of its tasks has succeeded since


class Claims:
    def __init__(self, workers: int | None, cpus: int) -> None:
        threads: tuple[Claim, ...] = ((WORKERS, workers or DEFAULT_WORKERS),)
        self._by_lane = {"thread": threads, "process": ((PROCESSES, workers or cpus),)}
        self._item_threads = ((WORKERS, workers or DEFAULT_ITEM_WORKERS),)
        self._other_lanes: tuple[Claim, ...] = ()
        if workers == 1:
            self._by_lane, self._other_lanes = {}, threads
        self._lines: dict[object, Line] = {}
        self.busy: dict[Line, None] = {}  # lines that have a ready task
        self.holders: dict[str, set[str]] = {}
        self.wants: dict[str, Claim] = {}  # by running task: what its `with uses()` waits for
        self._borrowed: set[str] = set()  # resources that were taken in such a block

    def line_for(self, node: Node) -> Line:
        key = (
            (node.lane, node.uses, node.parent)
            if node.uses or node.parent or node.gap
            else node.lane
        )
        line = self._lines.get(key)
        if line is None:
            claims = self._by_lane.get(node.lane, self._other_lanes)
            is_item = node.parent and node.lane == "thread"
            claims = (self._item_threads if is_item else claims) + node.uses
            line = self._lines[key] = Line(claims, node.gap)
            for resource, _ in claims:
                self.holders.setdefault(resource, set())
        return line

    def enqueue(self, line: Line, node: Node) -> None:
        if not line.ready:
            self.busy[line] = None
            line.stalled_on = ""
        heappush(line.ready, (node.position, node.name))

    def next_line(self, now: float) -> Line | None:
        """Return the line of the lowest-placed task that can have all it claims."""
        best = None
        for line in self.busy:
            for resource, cap in line.claims:
                if len(self.holders[resource]) >= cap:
                    line.stalled_on = resource
                    break
            else:
                if line.next_start > now:
                    line.stalled_on = "its rate"
                elif best is None or line.ready[0] < best.ready[0]:
                    best = line
        return best

    def dequeue(self, line: Line) -> str:
        name = heappop(line.ready)[1]
        if not line.ready:
            del self.busy[line]
        return name

    def take(self, claims: tuple[Claim, ...], task: str) -> None:
        for resource, _ in claims:
            self.holders[resource].add(task)

    def free(self, claims: tuple[Claim, ...], task: str) -> None:
        for resource, _ in claims:
            self.holders[resource].discard(task)
        for resource in self._borrowed:  # a killed process cannot say that it has let go
            self.holders[resource].discard(task)

    def borrow(self, resource: str, task: str) -> None:
        self.holders.setdefault(resource, set()).add(task)
        self._borrowed.add(resource)

    def give_back(self, resource: str, task: str) -> None:
        holders = self.holders.get(resource, set())
        holders.discard(task)
        if not holders:
            self._borrowed.discard(resource)

    def in_hands(self, resource: str) -> list[str]:
        """Return who really holds a resource.

        A task that waits for one that it declared is counted for all of them, but holds none.
        """
        holders, wants = self.holders, self.wants
        counted = holders.get(resource, ())
        return sorted(n for n in counted if n not in wants or n not in holders.get(wants[n][0], ()))

    def deadlock(self, first: str) -> list[str]:
        """Return who waits for what, if nobody that this task waits for can ever go on."""
        story, involved = [], [first]
        for name in involved:  # grows
            if name not in self.wants:
                return []
            resource, slots = self.wants[name]
            holders = self.in_hands(resource)
            if len(holders) < slots:
                return []
            story.append(f'"{name}" waits for `{resource}`, held by {quoted(holders)}')
            involved += [n for n in holders if n not in involved]
        return story
