"""What the experiments that run a workflow many times have in common."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flownb.engine.errors import FlowError
from flownb.flow.run import Record, Run
from flownb.flow.work import Work
from flownb.lanes.job import awaited
from flownb.values.fingerprint import fingerprint
from flownb.views.labels import one_line

LONGEST_VALUE = 160
DEADLOCK = "deadlock: "


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """How a trial ended: what `observe()` saw, and what went wrong if anything did."""

    value: Any
    problem: str = ""

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Result)
            and self.problem == other.problem
            and _same(self.value, other.value)
        )

    def __str__(self) -> str:
        return self.problem or one_line(repr(self.value), LONGEST_VALUE)


@dataclass(frozen=True, slots=True)
class Bench:
    """The user's two functions: one looks at the world, and the other puts it back."""

    observe: Callable[[], object]
    reset: Callable[[], object]

    def __post_init__(self) -> None:
        for name, given in (("observe", self.observe), ("reset", self.reset)):
            if not callable(given):
                raise FlowError(f"`{name}` is a function that takes no arguments, not {given!r}.")

    def look(self, problem: str = "") -> Result:
        seen = _call(self.observe)
        return Result(copy.deepcopy(seen), problem)  # `reset` may empty that very object

    def clear(self) -> None:
        _call(self.reset)


def _call(fn: Callable[[], object]) -> object:
    value = fn()
    return awaited(value) if inspect.iscoroutine(value) else value


def _same(one: Any, other: Any) -> bool:
    with suppress(ValueError):  # arrays and frames compare element by element
        if one == other:
            return True
    return fingerprint(one, by_value=True).digest == fingerprint(other, by_value=True).digest


def serve(work: Work) -> Run:
    """Run it here, with its output kept to itself. A failure is not raised."""
    run = Run(work)
    with run.driver.interruptible():
        run.driver.open()
        run.driver.serve()
    return run


def problem_of(run: Record) -> str:
    if run.state == "done":
        return ""
    rows = run.progress.tasks()
    for row in rows:
        if row.state == "failed" and not row.node.optional:
            if not row.error.startswith(DEADLOCK):
                return f'"{row.node.name}" failed: {row.error}'
            # It is the same deadlock, whichever task came to it last.
            return DEADLOCK + "; ".join(sorted(row.error.removeprefix(DEADLOCK).split("; ")))
    return "; ".join([f"the run ended as {run.state}", *run.progress.notes])


def at_least(name: str, value: object, least: int) -> int:
    if not isinstance(value, int) or value < least:
        raise FlowError(f"`{name}` must be a whole number, {least} or more, not {value!r}.")
    return value
