"""The exploration of every order in which async tasks can interleave, grouped by outcome."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from random import Random
from typing import TYPE_CHECKING, Any

from flownb.engine.errors import FlowError
from flownb.engine.reasons import Code, code_of
from flownb.flow.flow import Flow
from flownb.flow.options import RunOptions
from flownb.flow.run import RunRecord
from flownb.flow.trees import Step, Tree
from flownb.lab.reports import LAB, LabReport
from flownb.lab.stepper import Stepper
from flownb.lab.subjects import Subject, subject_of
from flownb.lab.trials import Fixture, Observation, problem_of, require_positive

if TYPE_CHECKING:
    from flownb.lab.replay import Replay

Choices = tuple[tuple[int, int], ...]  # at each step: which was taken, and of how many


@dataclass(frozen=True, slots=True)
class Interleaving:
    steps: tuple[str, ...]  # the task that took each
    result: Observation
    choices: Choices

    @property
    def serial(self) -> bool:
        """True if each task, once begun, ran to its end before another took a step."""
        return len(list(groupby(self.steps))) == len(set(self.steps))


@dataclass(slots=True)
class Outcome:
    result: Observation
    orders: list[int] = field(default_factory=list)  # their numbers
    serial: bool = False  # whether one of them is

    @property
    def value(self) -> Any:
        return self.result.value


RunOrder = Callable[[Choices, Callable[[int], int]], tuple[Interleaving, RunRecord]]


class Exploration(LabReport):
    """The report of `explore`. `complete` says whether `orders` are all there are, or a sample."""

    _COLUMNS = ("steps", "serial", "saw", "problem")

    def __init__(self, run_order: RunOrder, orders: list[Interleaving], *, complete: bool) -> None:
        self._run_order, self.orders, self.complete = run_order, orders, complete
        self.outcomes: list[Outcome] = []
        for number, order in enumerate(orders):
            outcome = next((o for o in self.outcomes if o.result == order.result), None)
            if outcome is None:
                self.outcomes.append(outcome := Outcome(order.result))
            outcome.orders.append(number)
            outcome.serial |= order.serial
        self.outcomes.sort(key=lambda outcome: -len(outcome.orders))

    @property
    def deadlocks(self) -> list[int]:
        """The numbers of the orders that end in deadlock."""
        return [n for n, o in enumerate(self.orders) if code_of(o.result.problem) is Code.DEADLOCK]

    @property
    def races(self) -> list[int]:
        """The orders that succeed with a result that no serial order gives.

        A sample may lack the serial orders, and tasks that talk to each other have none.
        """
        if not (self.complete and any(outcome.serial for outcome in self.outcomes)):
            return []
        unexplained = (o for o in self.outcomes if not (o.serial or o.result.problem))
        return sorted(number for outcome in unexplained for number in outcome.orders)

    @property
    def verdict(self) -> str:
        total = len(self.orders)
        of = f"of {total:,} orders"
        failed = sum(bool(order.result.problem) for order in self.orders) - len(self.deadlocks)
        results = [outcome for outcome in self.outcomes if not outcome.result.problem]
        parts = []
        if not self.complete:
            parts.append(f"There are too many orders to try all, so this is a sample of {total:,}.")
        if self.deadlocks:
            parts.append(f"{len(self.deadlocks):,} {of} end in deadlock.")
        if failed:
            parts.append(f"{failed:,} {of} fail.")
        if self.races:
            parts.append(
                f"{len(self.races):,} {of} give a result that running the tasks one at a time "
                "never gives: a race, such as a lost update."
            )
        elif len(results) > 1:
            parts.append(f"The order matters: there are {len(results):,} different results.")
        elif results:
            parts.append(f"In {len(results[0].orders):,} {of} the result is {results[0].result}.")
        return " ".join(parts)

    def _rows(self) -> list[tuple[object, ...]]:
        return [
            (" ".join(o.steps), o.serial, o.result.value, o.result.problem) for o in self.orders
        ]

    def run(self, order: int) -> RunRecord:
        """Reset, and run the order with this number once more."""
        if not isinstance(order, int) or not 0 <= order < len(self.orders):
            raise FlowError(f"the orders are numbered 0 to {len(self.orders) - 1}, not {order!r}.")
        return self._run_order(self.orders[order].choices, _first)[1]

    def replay(self, order: int) -> "Replay":
        """Run an order as `run` does, and show it step by step."""
        from flownb.lab.replay import replay

        return replay(self.run(order))

    def _evidence(self) -> str:
        return str(LAB.exploration(self))


def explore(
    workflow: object,
    observe: Callable[[], object],
    reset: Callable[[], object],
    *,
    params: Any = None,
    most: int = 1000,
    seed: int = 0,
) -> Exploration:
    """Run a flow or tree under every order of its tasks' `await` points.

    `reset()` is called before each order and `observe()` after it. If there are more than `most`
    orders, that many are drawn at random, by `seed`. Nothing is stored or reused.
    """
    if not isinstance(workflow, Flow | Tree | Step):
        raise FlowError(f"cannot explore {workflow!r}. Give a flow, or a tree: `Parallel(a, b)`.")
    options = RunOptions.parse({"params": params, "reuse": False})
    run_order = partial(_run_order, subject_of(workflow, options), Fixture(observe, reset))
    if orders := _every_order(run_order, require_positive("most", most)):
        return Exploration(run_order, orders, complete=True)
    random = Random(seed)
    drawn = (run_order((), random.randrange)[0] for _ in range(most))
    return Exploration(run_order, list({o.choices: o for o in drawn}.values()), complete=False)


def _first(options: int) -> int:
    return 0  # the step that has waited longest, so that a task that polls starves nobody


def _every_order(run_order: RunOrder, most: int) -> list[Interleaving]:
    """Search breadth first through the choices not yet taken. Return none if over `most`."""
    orders: list[Interleaving] = []
    untried: deque[tuple[Choices, int, int]] = deque([((), 0, 0)])  # an order, a step, a choice
    while untried:
        if len(orders) + len(untried) > most:
            return []
        earlier, place, choice = untried.popleft()
        prefix = (*earlier[:place], (choice, earlier[place][1])) if earlier else ()
        orders.append(run_order(prefix, _first)[0])
        choices = orders[-1].choices
        for place in range(len(prefix), len(choices)):
            untried += [(choices, place, other) for other in range(1, choices[place][1])]
    return sorted(orders, key=lambda order: order.steps)


def _run_order(
    subject: Subject, fixture: Fixture, prefix: Choices, then: Callable[[int], int]
) -> tuple[Interleaving, RunRecord]:
    made: list[tuple[int, int]] = []

    def choose(count: int) -> int:
        choice, expected = prefix[len(made)] if len(made) < len(prefix) else (then(count), count)
        if count != expected:
            raise _unrepeatable()
        made.append((choice, count))
        return choice

    with subject.trial():
        fixture.reset()
        stepper = Stepper(subject.work(), choose)
        stepper.run()
        if len(made) < len(prefix):
            raise _unrepeatable()
        run = RunRecord(stepper.log)
        result = fixture.observe(stepper.deadlock or problem_of(run))
    return Interleaving(tuple(stepper.steps), result, tuple(made)), run


def _unrepeatable() -> FlowError:
    return FlowError(
        "the same order went differently the second time. Make `reset` undo all that a run does, "
        "and keep the clock and unseeded random numbers out of the tasks."
    )
