"""The crash test, which checks that a workflow can be run again wherever it was cut off."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import isfunction, signature
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from flownb.engine.errors import FlowError, quoted
from flownb.flow.options import RunOptions
from flownb.flow.trees import Sequence
from flownb.lab.crashes import AFTER, BEFORE, CrashInjector, CrashPoint, run_handler, run_workflow
from flownb.lab.memory import Memory
from flownb.lab.reports import LAB, Experiment
from flownb.lab.subjects import subject_of
from flownb.lab.trials import NOTHING_OBSERVED, Fixture, Observation, require_positive
from flownb.views.macros import frame


class Trial(NamedTuple):
    point: CrashPoint
    repeated: list[CrashPoint]
    result: Observation
    safe: bool


@dataclass(repr=False)
class CrashTest(Experiment):
    _COLUMNS = ("task", "crash", "repeated", "safe", "saw", "problem")

    clean: Observation
    trials: list[Trial]
    points: int  # how many there are; `trials` may be a sample
    untested: str

    @property
    def found(self) -> bool:
        return not all(trial.safe for trial in self.trials)

    def __bool__(self) -> bool:
        return self.safe

    @property
    def unsafe(self) -> list[str]:
        """The tasks that are unsafe to repeat.

        Where nothing is stored a crash repeats many, so a trial is set against the one that
        repeated most of the same. If the two differ, the rest are to blame.
        """
        known = [(set[CrashPoint](), self.clean)]
        known += [(set(trial.repeated), trial.result) for trial in self.trials]
        blamed: list[str] = []
        for trial in self.trials:
            repeated = set(trial.repeated)
            if trial.point.is_inside and not trial.safe:  # tried only if all repeats are harmless
                blamed.append(trial.point.owner)
            elif repeated and not trial.safe:
                fewer = (each for each in known if each[0] < repeated)
                nearest, result = max(fewer, key=lambda each: len(each[0]))
                if result != trial.result:
                    blamed += [point.owner for point in trial.repeated if point not in nearest]
        return list(dict.fromkeys(blamed))

    @property
    def tried(self) -> str:
        sample = f" (a sample of the {self.points:,} that there are)"
        return f"{len(self.trials)} crash points{sample if len(self.trials) < self.points else ''}"

    @property
    def verdict(self) -> str:
        if self.status == "not tested":
            return f"Not tested: {self.untested}."
        if self.safe:
            return (
                f"Safe to run again at each of {self.tried}: before and after each task, and "
                "between its lines. None is within a line, or in a thread or sub-task that a task "
                "starts, and `with` and `finally` blocks still clean up."
            )
        wrong, unsafe = sum(not trial.safe for trial in self.trials), self.unsafe
        who = f"Unsafe to repeat: {quoted(unsafe)}." if unsafe else "Not safe to run again."
        return f"{who} The result differs from the clean run's at {wrong} of {self.tried}."

    def _rows(self) -> list[tuple[object, ...]]:
        return [
            (point.task, point.moment, [p.task for p in repeated], safe, saw.value, saw.problem)
            for point, repeated, saw, safe in self.trials
        ]

    def _repr_html_(self) -> str:
        return frame(LAB.crash_test(self))


def check_idempotent(
    workflow: object,
    observe: Callable[[], object],
    reset: Callable[[], object],
    *,
    items: Any = None,
    key: Any = None,
    params: Any = None,
    workers: int = 1,
    most: int = 200,
    seed: int = 0,
) -> CrashTest:
    """Crash a flow, tree, target or function at each point, rerun it, and compare with a clean run.

    `reset()` is called before each trial and `observe()` after it. The points lie before and after
    each task and, if all of those are safe, between its lines. With `items`, rows as for
    `Queue.add`, `workflow` is a queue handler, and `key` is the queue's. Of more than `most`
    crash points, a seeded sample is tried, with one for each task. The tasks' effects are
    real; only the store is scratch.
    """
    fixture, most = Fixture(observe, reset), require_positive("most", most)
    if items is None and isfunction(workflow) and not signature(workflow).parameters:
        workflow = Sequence(workflow)
    subject = subject_of(workflow, RunOptions.parse({"params": params, "workers": workers}))
    if items is not None:
        rows = list(items) if hasattr(items, "__next__") else items
        attempt = partial(run_handler, workflow, rows, key)
    elif callable(workflow) and not isinstance(workflow, type):
        raise FlowError("to test a queue handler, give it some `items=[{…}, …]` to work on.")
    else:
        attempt = partial(run_workflow, subject)

    def run(
        at: CrashPoint | None, *, wipes: bool = True, inside: bool = False
    ) -> tuple[CrashInjector, Observation]:
        folder = TemporaryDirectory(prefix="flownb-", ignore_cleanup_errors=True)
        with folder as scratch, subject.trial():
            fixture.reset()
            injector = CrashInjector(at, Memory(observe), wipes=wipes, inside=inside)
            result = fixture.observe(attempt(injector, Path(scratch)))
            injector.memory.wipe()  # each trial starts as a new process would
            return injector, result

    before = None
    with subject.trial():
        fixture.reset()
        with suppress(Exception):  # what it looks at may not exist until a run has made it
            before = fixture.observe("")
    clean_run, clean = run(None)
    if clean.problem and items is None:  # a handler may well reject some of its items
        raise FlowError(f"the crash test needs a run that succeeds, but {clean.problem}")
    test = CrashTest(clean, [], 0, _why_untested(clean_run, before, clean))
    always_repeated, remembered = set(clean_run.repeated()), clean_run.memory.stuck

    def crash_at(passed: list[CrashPoint]) -> None:
        points = list(dict.fromkeys(passed))
        test.points += len(points)
        for point in _sample(points, most - len(test.trials), Random(seed)):
            injector, result = run(point, inside=point.is_inside)
            if injector.wiped:  # which may stand for a server's records, so is no proof of a fault
                remembered.update(injector.wiped if result != clean else ())
                injector, result = run(point, wipes=False, inside=point.is_inside)
            missed = f'"{point.task}" does not run the same way every time, so a crash missed it'
            test.untested = test.untested or (injector.untested if injector.crashed else missed)
            repeated = [point for point in injector.repeated() if point not in always_repeated]
            test.trials.append(Trial(point, repeated, result, result == clean))
        if remembered:
            names = ", ".join(f"`{name}`" for name in sorted(remembered))
            test.untested = (
                f"the tasks may rely on {names}, in memory, which a real crash loses. "
                "If that stands for lasting records, have `observe` return it too"
            )
        elif len(test.trials) < test.points and not test.untested:
            test.untested = f"only {test.tried} were tried. Use fewer items, or raise `most`"

    crash_at(clean_run.passed)
    if test.safe:  # or else the many points inside the tasks would only bury the finding
        crash_at([point for point in run(None, inside=True)[0].passed if point.is_inside])
    if test.found and (again := run(None)[1]) != clean:
        raise FlowError(
            f"two runs with no crash differ: the first gave {clean} and the last {again}. "
            "Make `reset` undo all that a run does, and keep times and random ids out of `observe`."
        )
    return test


def _why_untested(clean_run: CrashInjector, before: Observation | None, clean: Observation) -> str:
    if clean_run.skipped:
        return f"{quoted(clean_run.skipped)} had no need to run. Make `reset` remove the output"
    if not clean_run.passed:
        return "there was no task or item to crash"
    if not any(point.moment == AFTER for point in clean_run.passed):
        return f"nothing succeeded, even with no crash: {clean.problem}"
    if clean.value is None:
        return NOTHING_OBSERVED
    if before == Observation(clean.value):
        return "`observe()` sees the same before a run as after it, so it misses what the tasks do"
    return ""


def _sample(points: list[CrashPoint], most: int, random: Random) -> list[CrashPoint]:
    """Draw `most` points. Each task gets one after its effect, even if that makes more."""
    shuffled = random.sample(points, len(points))
    chosen = set({p.owner: p for p in shuffled if p.moment == AFTER}.values())
    # The crash just before it repeats all the same but this task, which shows whom to blame.
    chosen |= {point._replace(moment=BEFORE) for point in chosen} & set(points)
    others = [point for point in shuffled if point not in chosen]
    chosen.update(others[: max(0, most - len(chosen))])
    return [point for point in points if point in chosen]
