"""`Sequence` and `Parallel`: a workflow written as nested blocks.

A tree becomes an ordinary graph. Steps take their positions from left to right, and each child of
a `Sequence` comes after the last steps of the child before it. The scheduler does the rest.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.flow.displayable import Displayable
from flownb.flow.functions import FunctionTask, FunctionWork, declare
from flownb.flow.options import NO_OPTIONS, Options, RunOptions, task_name
from flownb.flow.work import Verdict
from flownb.lanes.job import Job, summary

MAX_JOIN_WIDTH = 16  # more steps than this meet in one hidden task, or edges would multiply
MAX_TITLE_LENGTH = 60
MAX_GROUP_DEPTH = 32  # a block that is nested deeper is drawn as part of the one around it
MAX_STEPS = 1_000_000


@dataclass(frozen=True, slots=True, repr=False)
class Step:
    fn: Callable[..., Any]
    name: str
    needs: tuple[str, ...] | None
    options: Options

    def __repr__(self) -> str:
        return self.name


def step(
    fn: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    needs: Iterable[object] | None = None,
    **options: Any,
) -> Step:
    """Make a function a step of a tree, with the keywords of `@flow.task`."""
    if not callable(fn):
        raise FlowError(
            f"a step is a function, not {fn!r}. Write `save`, not `save()`; to pass arguments, "
            "write `functools.partial(save, path)`."
        )
    given = None if needs is None else tuple(map(task_name, _listed(needs)))
    try:
        inspect.signature(fn)
    except ValueError:  # a built-in function, which is called with what `needs` lists
        given = given or ()
    return Step(fn, name or _name_of(fn), given, Options.parse(options))


def _listed(needs: Iterable[object]) -> Iterable[object]:
    return [needs] if isinstance(needs, str) else needs


def _name_of(fn: Callable[..., Any]) -> str:
    name: str = getattr(fn.func if isinstance(fn, partial) else fn, "__name__", type(fn).__name__)
    return "step" if name == "<lambda>" else name


class Tree(Displayable):
    until: Callable[[], object] | None = None

    def __init__(self, *children: "Child", name: str | None = None) -> None:
        self.name = name
        self.children = [c if isinstance(c, Tree | Step) else step(c) for c in children]
        # A tree may appear at many places of another, so a few lines can describe a vast one.
        self._steps: int = sum(c._steps if isinstance(c, Tree) else 1 for c in self.children) or 1
        if self._steps > MAX_STEPS:
            raise FlowError(
                f"this {type(self).__name__} has more than {MAX_STEPS:,} steps. "
                "Have each step do more, with a loop."
            )

    def preview(self) -> list[ev.Event]:
        """Return the plan as events. Nothing runs."""
        return TreeWork(self, RunOptions()).preview()

    def __repr__(self) -> str:
        # One level only, as a tree may be deeper than Python's stack.
        inside = ", ".join(c.name or f"{type(c).__name__}(…)" for c in self.children)
        inside = inside if len(inside) <= MAX_TITLE_LENGTH else inside[:MAX_TITLE_LENGTH] + "…"
        return self.name or f"{type(self).__name__}({inside})"


Child = Tree | Step | Callable[..., Any]


class Sequence(Tree):
    """Runs each child when the one before it has ended."""


class Parallel(Tree):
    """Starts its children from left to right, each as soon as the scheduler is free.

    `until` is called after each child ends. Once it is true, the other children are cancelled and
    the `Parallel` has succeeded. A child's failure cancels its siblings.
    """

    def __init__(
        self, *children: Child, until: Callable[[], object] | None = None, name: str | None = None
    ) -> None:
        super().__init__(*children, name=name)
        if until is not None and (not callable(until) or inspect.iscoroutinefunction(until)):
            raise FlowError(
                f"`until` is a plain function, such as `until=lambda: saved`, not {until!r}."
            )
        self.until = until


@dataclass(slots=True, eq=False)
class _Block:
    """One place at which a tree appears, during one run."""

    tree: Tree
    parent: "_Block | None"
    group: tuple[str, ...]
    todo: Iterator[Tree | Step]
    after: tuple[str, ...]  # what its next child follows
    first: int  # its tasks are those at the positions from here to `last`
    last: int = 0
    left: int = 0  # children that have not ended
    ends: list[str] = field(default_factory=list)  # the tasks with which it ends


class _UniqueNames:
    """Gives out names. The second of a name is "name 2"."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def unique(self, wanted: str) -> str:
        name = wanted
        while self._counts[name]:
            self._counts[wanted] += 1
            name = f"{wanted} {self._counts[wanted]}"
        self._counts[name] = 1
        return name


class TreeWork(FunctionWork):
    def __init__(self, root: Tree, options: RunOptions) -> None:
        self._nodes: list[FunctionTask] = []
        self._homes: dict[str, _Block] = {}  # by task: the block that it is a child of
        self._names, self._titles = _UniqueNames(), _UniqueNames()
        self._dropped: dict[str, str] = {}  # by task that must not run: why
        self._error: FlowError | None = None
        self._unfold(root)
        # A failure fails every block around it, and so cancels all that is still open.
        options = replace(options, fail_fast=True)
        super().__init__(repr(root), options, {node.name: node for node in self._nodes})

    def _unfold(self, root: Tree) -> None:
        block: _Block | None = self._enter(root, None)
        while block:
            child = next(block.todo, None)
            if isinstance(child, Tree):
                block = self._enter(child, block)
            elif child is None and block.left:
                block.last, ends, block.ends = len(self._nodes), block.ends, []
                block = block.parent
                if block:
                    self._add_child(block, ends)
            else:  # an empty block gets a hidden task, so that it too ends in its turn
                name = self._add_task(child, block, block.after)
                self._homes[name] = block
                self._add_child(block, [name])

    def _enter(self, tree: Tree, parent: _Block | None) -> _Block:
        group, after = (parent.group, parent.after) if parent else ((), ())
        if len(group) < MAX_GROUP_DEPTH:
            title = tree.name or type(tree).__name__ + (" until" if tree.until else "")
            group += (self._titles.unique(title),)
        return _Block(tree, parent, group, iter(tree.children), after, len(self._nodes))

    def _add_child(self, block: _Block, ends: list[str]) -> None:
        block.left += 1
        if isinstance(block.tree, Parallel):
            block.ends += ends
        else:
            wide = len(ends) > MAX_JOIN_WIDTH
            block.ends = [self._add_task(None, block, tuple(ends))] if wide else ends
            block.after = tuple(block.ends)

    def _add_task(self, child: Step | None, block: _Block, after: tuple[str, ...]) -> str:
        name, position = self._names.unique(child.name if child else "(end)"), len(self._nodes)
        if child:
            task = declare(child.fn, name, position, child.options.on, child.needs, child.options)
        else:  # sync, so that nothing to its right starts ahead of what follows it
            task = declare(print, name, position, "sync", (), NO_OPTIONS)
        task.after, task.group, task.plain = task.after + after, block.group, child is None
        self._nodes.append(task)
        return name

    def begin(self, node: Any, job: Job) -> Verdict:
        now = self.driver.now()
        if why := self._dropped.get(node.parent or node.name):
            # Its turn came in the step that made the condition true. Only `Cancelling` lets what
            # follows go on, and only `Ended` gives its worker back.
            return [
                ev.Cancelling(now, "", (node.name,), why),
                ev.Ended(now, node.name, "cancelled"),
            ]
        return ev.Ended(now, node.name, "done") if node.plain else super().begin(node, job)

    def ended(self, event: ev.Ended) -> None:
        super().ended(event)
        block = self._homes.get(event.task)
        if block is None or event.task in self._dropped or self.driver.scheduler.halted:
            return
        if event.state == "cancelled":  # and with it all that follows, which is no success
            self._fail(
                f'step "{event.task}" needs a value that an `until` cancelled: {event.reason}. '
                "Have the branches leave their results in a shared variable."
            )
            return
        while block:
            block.left -= 1
            if not self._satisfied(block) and block.left:
                return
            block = block.parent

    def _satisfied(self, block: _Block) -> bool:
        if block.tree.until is None or self._error:
            return False
        try:
            if not block.tree.until():
                return False
            self._drop(self._nodes[block.first : block.last], "the `until` condition came true")
        except Exception as error:
            self._fail(f"the `until` of {block.tree!r} raised {summary(error)}")
        return True

    def _fail(self, message: str) -> None:
        self._error = FlowError(message)
        self._drop(self._nodes, "the tree failed")

    def _drop(self, nodes: list[FunctionTask], why: str) -> None:
        names = [node.name for node in nodes]
        self._dropped |= dict.fromkeys(names, why)
        if self.batches:
            tasks = self.driver.scheduler.tasks
            names += [name for name, task in tasks.items() if task.node.parent in self._dropped]
        self.driver.post(ev.Cancelling(self.driver.now(), "", tuple(names), why))

    def close(self, state: str) -> None:
        if self._error:
            raise self._error

    def name_of(self, task: object) -> str:
        if isinstance(task, Step):
            return task.name
        found = (node.name for node in self._nodes if node.fn is task)
        return next(found, None) or task_name(task)
