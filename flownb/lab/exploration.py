"""The exploration of every order in which async tasks can interleave, grouped by outcome."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, takewhile
from operator import eq, itemgetter
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

from flownb.engine.errors import FlowError, quoted
from flownb.engine.reasons import Code, code_of
from flownb.flow.flow import Flow
from flownb.flow.options import RunOptions
from flownb.flow.run import RunRecord
from flownb.flow.trees import Step, Tree
from flownb.lab.reports import LAB, Experiment
from flownb.lab.stepper import MAX_STEPS, Stepper, Strand
from flownb.lab.subjects import Subject, subject_of
from flownb.lab.trials import NOTHING_OBSERVED, Fixture, Observation, problem_of, require_positive
from flownb.views.macros import frame

if TYPE_CHECKING:
    from flownb.lab.replay import Replay

MAX_SERIAL_STEPS = MAX_STEPS // 2  # by then a task is taken to be polling for another
Choices = tuple[tuple[int, int], ...]  # at each step: which was taken, and of how many


@dataclass(frozen=True, slots=True)
class Interleaving:
    steps: tuple[str, ...]  # the task that took each
    result: Observation
    choices: Choices
    serial: bool  # each branch, task and sub-task, once begun, ended before another took a step
    untested: str
    timed_out: tuple[str, ...]  # the task of each time-out that fired


@dataclass(slots=True)
class Outcome:
    result: Observation
    orders: list[int] = field(default_factory=list)  # their numbers
    on_time: list[int] = field(default_factory=list)  # those with no time-out that is avoidable
    serial: bool = False  # whether one of the latter is

    @property
    def value(self) -> Any:
        return self.result.value


class OrderRun(NamedTuple):
    order: Interleaving
    run: RunRecord
    open_choices: list[Sequence[int]]  # at each step


Pick = Callable[[Sequence[int]], int]
RunOrder = Callable[[Choices, Pick, bool], OrderRun]
_FIRST: Pick = itemgetter(0)  # the step that has waited longest, so that polling starves nobody


class Exploration(Experiment):
    """The report of `explore`. `complete` says whether `orders` are all there are, or a sample."""

    _COLUMNS = ("steps", "serial", "saw", "problem")

    def __init__(
        self, run_order: RunOrder, orders: list[Interleaving], *, complete: bool, all_serial: bool
    ) -> None:
        self._run_order, self.orders, self.complete = run_order, orders, complete
        self.all_serial = all_serial  # whether every serial order is among them
        self.outcomes: list[Outcome] = []
        fewest = min((len(o.timed_out) for o in orders if not o.result.problem), default=0)
        for number, order in enumerate(orders):
            outcome = next((o for o in self.outcomes if o.result == order.result), None)
            if outcome is None:
                self.outcomes.append(outcome := Outcome(order.result))
            outcome.orders.append(number)
            if len(order.timed_out) <= fewest:
                outcome.on_time.append(number)
                outcome.serial |= order.serial
        self.outcomes.sort(key=lambda outcome: -len(outcome.orders))
        self.untested = next((order.untested for order in orders if order.untested), "")
        if not complete:
            self.untested = (
                f"there are too many orders to try all. This is a sample of {len(orders):,}"
            )
        if all(order.result.value is None for order in orders):
            self.untested = NOTHING_OBSERVED

    @property
    def found(self) -> bool:
        """Whether some order fails, or gives another result than the rest."""
        return len(self.outcomes) > 1 or bool(self.outcomes[0].result.problem)

    @property
    def deadlocks(self) -> list[int]:
        """The numbers of the orders that end in deadlock."""
        return [n for n, o in enumerate(self.orders) if code_of(o.result.problem) is Code.DEADLOCK]

    @property
    def races(self) -> list[int]:
        """The orders that succeed on time, with a result that no serial order gives.

        Tasks that talk to each other have no serial order. A sample of the serial orders stands
        for them all only if it agrees with itself.
        """
        serial = sum(outcome.serial for outcome in self.outcomes)
        if not serial or (serial > 1 and not self.all_serial):
            return []
        unexplained = (o for o in self.outcomes if not (o.serial or o.result.problem))
        return sorted(number for outcome in unexplained for number in outcome.on_time)

    @property
    def time_outs(self) -> list[int]:
        """The orders that succeed with a result that comes only after a time-out."""
        late = (o for o in self.outcomes if not (o.on_time or o.result.problem))
        return sorted(number for outcome in late for number in outcome.orders)

    @property
    def verdict(self) -> str:
        total = len(self.orders)
        of = f"of {total:,} orders" + ("" if self.complete else " in a sample")
        if not self.found:
            lead = f"Not tested: {self.untested}. In" if self.untested else "No race: in"
            return f"{lead} {total:,} {of} the result is {self.outcomes[0].result}."
        failed = sum(bool(order.result.problem) for order in self.orders) - len(self.deadlocks)
        results = [o for o in self.outcomes if o.on_time and not o.result.problem]
        parts = []
        if self.deadlocks:
            parts.append(f"{len(self.deadlocks):,} {of} end in deadlock.")
        if failed:
            parts.append(f"{failed:,} {of} fail.")
        if late := self.time_outs:
            tasks = quoted(dict.fromkeys(t for n in late for t in self.orders[n].timed_out))
            parts.append(
                f"{len(late):,} {of} give a result that comes only after a time-out in {tasks}. "
                "A time-out undoes nothing: work may be left half done, and a retry does its "
                "effect twice."
            )
        if self.races:
            parts.append(
                f"{len(self.races):,} {of} give a result that running the tasks one at a time "
                "never gives: a race, such as a lost update."
            )
        elif len(results) > 1:
            parts.append(
                f"The order matters: there are {len(results):,} different results, though none is "
                "a race. If all are right, observe only what must hold in each, such as a count."
            )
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
        return self._run_order(self.orders[order].choices, _FIRST, False).run

    def replay(self, order: int) -> "Replay":
        """Run an order as `run` does, and show it step by step."""
        from flownb.lab.replay import replay

        return replay(self.run(order))

    def _repr_html_(self) -> str:
        return frame(LAB.exploration(self))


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
    orders, the serial ones are set against a sample that `seed` draws. Nothing is stored or reused.
    """
    if not isinstance(workflow, Flow | Tree | Step):
        raise FlowError(f"cannot explore {workflow!r}. Give a flow, or a tree: `Parallel(a, b)`.")
    options = RunOptions.parse({"params": params, "reuse": False})
    run_order = partial(_run_order, subject_of(workflow, options), Fixture(observe, reset))
    orders, complete = _search(run_order, require_positive("most", most), serial=False)
    if complete:
        return Exploration(run_order, orders, complete=True, all_serial=True)
    pick, half = Random(seed).choice, most // 2
    orders, all_serial = _search(run_order, half, serial=True)
    if not (all_serial or any(len(order.steps) > MAX_SERIAL_STEPS for order in orders)):
        orders = [run_order((), pick, True).order for _ in range(half)]
    orders += [run_order((), pick, False).order for _ in range(most - len(orders))]
    orders = list({order.choices: order for order in orders}.values())
    return Exploration(run_order, orders, complete=False, all_serial=all_serial)


def _search(run_order: RunOrder, most: int, *, serial: bool) -> tuple[list[Interleaving], bool]:
    """Search breadth first through the choices not yet taken. Say too if `most` were enough."""
    orders: list[Interleaving] = []
    untried: deque[tuple[Choices, int, int]] = deque([((), 0, 0)])  # an order, a step, a choice
    while untried:
        if len(orders) + len(untried) > most:
            return orders, False
        earlier, place, choice = untried.popleft()
        prefix = (*earlier[:place], (choice, earlier[place][1])) if earlier else ()
        order, _, open_choices = run_order(prefix, _FIRST, serial)
        orders.append(order)
        if serial and len(order.steps) > MAX_SERIAL_STEPS:
            return orders, False
        for place in range(len(prefix), len(order.choices)):
            untried += [(order.choices, place, other) for other in open_choices[place][1:]]
    return sorted(orders, key=lambda order: order.steps), True


def _run_order(
    subject: Subject, fixture: Fixture, prefix: Choices, pick: Pick, serial: bool
) -> OrderRun:
    """Make the choices in `prefix`, and then pick. If `serial`, go on with what has begun."""
    made: list[tuple[int, int]] = []
    taken: list[Strand] = []
    open_choices: list[Sequence[int]] = []

    def choose(ready: list[Strand]) -> int:
        choices: Sequence[int] = range(len(ready))
        if serial and 0 < len(taken) <= MAX_SERIAL_STEPS:
            shared = [_shared_length(taken[-1], strand) for strand in ready]
            choices = [choice for choice in choices if shared[choice] == max(shared)]
        choice, count = (
            prefix[len(made)] if len(made) < len(prefix) else (pick(choices), len(ready))
        )
        if count != len(ready):
            raise _unrepeatable()
        made.append((choice, count))
        taken.append(ready[choice])
        open_choices.append(choices)
        return choice

    with subject.trial():
        fixture.reset()
        stepper = Stepper(subject.work(), choose)
        stepper.run()
        if len(made) < len(prefix):
            raise _unrepeatable()
        run = RunRecord(stepper.log)
        result = fixture.observe(stepper.deadlock or problem_of(run))
    steps = tuple(stepper.steps)
    order = Interleaving(
        steps, result, tuple(made), _is_serial(taken), stepper.untested, stepper.timed_out()
    )
    return OrderRun(order, run, open_choices)


def _shared_length(one: Strand, other: Strand) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))


def _is_serial(strands: list[Strand]) -> bool:
    strands = [strand for strand in strands if strand]  # the scheduler's timers are nobody's
    for depth in range(1, max(map(len, strands), default=0) + 1):
        turns = [head for head, _ in groupby(s[:depth] for s in strands) if len(head) == depth]
        if len(turns) > len(set(turns)):
            return False
    return True


def _unrepeatable() -> FlowError:
    return FlowError(
        "the same order went differently the second time. Make `reset` undo all that a run does, "
        "and keep the clock and unseeded random numbers out of the tasks."
    )
