"""The crash test, which checks that a workflow can be run again wherever it was cut off."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from flownb.engine.errors import FlowError, quoted
from flownb.flow.options import RunOptions
from flownb.lab.crashes import AFTER, BEFORE, CrashInjector, CrashPoint, run_handler, run_workflow
from flownb.lab.memory import Memory
from flownb.lab.reports import LAB, Experiment
from flownb.lab.subjects import subject_of
from flownb.lab.trials import NOTHING_OBSERVED, Fixture, Observation, require_positive


@dataclass(frozen=True, slots=True)
class Trial:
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
            if repeated and not trial.safe:
                fewer = (each for each in known if each[0] < repeated)
                nearest, result = max(fewer, key=lambda each: len(each[0]))
                if result != trial.result:
                    blamed += [point.owner for point in trial.repeated if point not in nearest]
        return list(dict.fromkeys(blamed))

    @property
    def verdict(self) -> str:
        tried = f"{len(self.trials)} crash points"
        if len(self.trials) < self.points:
            tried += f" (a sample of the {self.points:,} that there are)"
        if self.status == "not tested":
            return f"Not tested: {self.untested}."
        if self.safe:
            return (
                f"Safe to run again: each of {tried} ends as the clean run does. "
                "None is in the middle of a task's own code."
            )
        wrong, unsafe = sum(not trial.safe for trial in self.trials), self.unsafe
        who = f"Unsafe to repeat: {quoted(unsafe)}." if unsafe else "Not safe to run again."
        return f"{who} The result differs from the clean run's at {wrong} of {tried}."

    def _rows(self) -> list[tuple[object, ...]]:
        return [
            (
                *(t.point.task, t.point.moment, [point.task for point in t.repeated]),
                *(t.safe, t.result.value, t.result.problem),
            )
            for t in self.trials
        ]

    def _evidence(self) -> str:
        return str(LAB.crash_test(self))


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
    """Crash a flow, tree or target at each point, run it again, and compare with a clean run.

    `reset()` is called before each trial and `observe()` after it. With `items`, rows as for
    `Queue.add`, `workflow` is a queue handler, and `key` is the queue's. Of more than `most`
    crash points, a seeded sample is tried, with one for each task. The tasks' effects are
    real; only the store is scratch.
    """
    fixture, most = Fixture(observe, reset), require_positive("most", most)
    subject = subject_of(workflow, RunOptions.parse({"params": params, "workers": workers}))
    if items is not None:
        rows = list(items) if hasattr(items, "__next__") else items
        attempt = partial(run_handler, workflow, rows, key)
    elif callable(workflow) and not isinstance(workflow, type):
        raise FlowError("to test a queue handler, give it some `items=[{…}, …]` to work on.")
    else:
        attempt = partial(run_workflow, subject)

    def trial(at: CrashPoint | None, *, wipes: bool = True) -> tuple[CrashInjector, Observation]:
        folder = TemporaryDirectory(prefix="flownb-", ignore_cleanup_errors=True)
        with folder as scratch, subject.trial():
            fixture.reset()
            injector = CrashInjector(at, Memory(observe), wipes=wipes)
            result = fixture.observe(attempt(injector, Path(scratch)))
            injector.memory.wipe()  # each trial starts as a new process would
            return injector, result

    before = None
    with subject.trial():
        fixture.reset()
        with suppress(Exception):  # what it looks at may not exist until a run has made it
            before = fixture.observe("")
    clean_run, clean = trial(None)
    if clean.problem and items is None:  # a handler may well reject some of its items
        raise FlowError(f"the crash test needs a run that succeeds, but {clean.problem}")
    points = list(dict.fromkeys(clean_run.passed))
    untested = _why_untested(clean_run, before, clean)
    always_repeated = set(clean_run.repeated())
    trials, remembered = [], clean_run.memory.stuck
    for point in _sample(points, most, Random(seed)):
        injector, result = trial(point)
        if injector.wiped:  # which may stand for a server's records, so that is no proof of a fault
            remembered.update(injector.wiped if result != clean else ())
            injector, result = trial(point, wipes=False)
        if not injector.crashed:
            untested = untested or f'"{point.task}" does not run every time, so no crash hit it'
        repeated = [point for point in injector.repeated() if point not in always_repeated]
        trials.append(Trial(point, repeated, result, result == clean))
    if len(trials) < len(points):
        sample = f"{len(trials)} crash points (a sample of the {len(points):,} that there are)"
        untested = untested or f"only {sample} were tried. Use fewer items, or raise `most`"
    memory = ", ".join(f"`{name}`" for name in sorted(remembered))
    if memory:
        memory = f"the tasks may rely on {memory}, in memory, which a real crash loses"
    test = CrashTest(clean, trials, len(points), memory or untested)
    if test.found and (again := trial(None)[1]) != clean:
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
