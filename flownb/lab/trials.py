"""The parts of a trial, which is one of an experiment's many runs of a workflow."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from flownb.engine.errors import FlowError
from flownb.engine.reasons import Code, Reason
from flownb.flow.run import Run, RunRecord
from flownb.flow.work import Work
from flownb.lanes.job import awaited
from flownb.values.fingerprint import fingerprint
from flownb.views.labels import one_line

MAX_VALUE_LENGTH = 160
NOTHING_OBSERVED = "`observe()` returned None, so there is nothing to compare. Return what it sees"


@dataclass(frozen=True, slots=True, eq=False)
class Observation:
    """The end of a trial: what `observe()` saw, and what went wrong if anything did."""

    value: Any
    problem: str = ""

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Observation)
            and self.problem == other.problem
            and _same(self.value, other.value)
        )

    def __str__(self) -> str:
        return self.problem or one_line(repr(self.value), MAX_VALUE_LENGTH)


class Fixture:
    """The user's two functions: one observes the world, and the other resets it."""

    def __init__(self, observe: Callable[[], object], reset: Callable[[], object]) -> None:
        for name, given in (("observe", observe), ("reset", reset)):
            if not callable(given):
                raise FlowError(f"`{name}` is a function that takes no arguments, not {given!r}.")
        self._observe, self.reset = observe, partial(call_to_end, reset)

    def observe(self, problem: str) -> Observation:
        value = call_to_end(self._observe)
        return Observation(copy.deepcopy(value), problem)  # `reset` may empty that very object


def call_to_end(fn: Callable[..., object], *args: object) -> object:
    """Call a function, and await its result if that is a coroutine."""
    value = fn(*args)
    return awaited(value) if inspect.iscoroutine(value) else value


def _same(one: Any, other: Any) -> bool:
    with suppress(ValueError):  # arrays and frames compare element by element
        if one == other:
            return True
    return fingerprint(one, by_value=True).digest == fingerprint(other, by_value=True).digest


def run_quietly(work: Work) -> Run:
    """Run the work on this thread, without echoing its output or raising its failure."""
    run = Run(work)
    with run.driver.interruptible():
        run.driver.open()
        run.driver.serve()
    return run


def problem_of(run: RunRecord) -> str:
    if run.state == "done":
        return ""
    rows = run.progress.tasks()
    for row in rows:
        if row.state == "failed" and not row.node.optional:
            error = row.error
            if isinstance(error, Reason) and error.code is Code.DEADLOCK:
                return Code.DEADLOCK(*sorted(error.fields))  # whichever task came to it last
            return f'"{row.node.name}" failed: {error}'
    return "; ".join([f"the run ended as {run.state}", *run.progress.notes])


def require_positive(name: str, value: object) -> int:
    if not isinstance(value, int) or value < 1:
        raise FlowError(f"`{name}` must be a whole number, 1 or more, not {value!r}.")
    return value
