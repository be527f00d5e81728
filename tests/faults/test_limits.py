"""Past a limit, the answer is a clear one, under a cap on memory and processor time."""

import itertools
import os
import resource
import subprocess
import sys
from functools import reduce

import pytest

import flownb
from flownb.tracing import output
from tests.faults.helpers import ROOT


def task(fn, **options):
    flow = flownb.Flow()
    flow.task(fn, name="first", **options)
    flow.task(lambda first: 0, name="second")
    run = flow.start().wait()
    return run, run.progress.rows["first"]


def refused(message):
    return pytest.raises((flownb.FlowError, flownb.RunFailed), match=message)


def printing_two_gigabytes():
    def flood():
        for number in range(2_000):
            print(str(number).ljust(1_000_000), end="")  # not even in lines

    run, _ = task(flood)
    assert run.state == "done"
    assert run.output("first")[output.MAX_PRINTED :].strip() == (
        "[output past 64,000,000 characters is dropped]"
    )


def an_error_that_quotes_all_its_data():
    _, row = task(lambda: {}["x" * 10_000_000 + "end"])
    assert row.error.startswith("KeyError") and row.error.endswith("end'")
    assert len(row.error + row.traceback) < 300_000


def values_nested_100_000_deep():
    for wrap in (lambda v, _: [v]), (lambda v, _: (v,)), (lambda v, _: {0: v}):
        run, row = task(lambda: reduce(wrap, range(100_000), ()))  # noqa: B023
        assert run.state == "done" and "cannot be stored" in row.reason


def trees():
    for kind in flownb.Sequence, flownb.Parallel:
        deep = reduce(lambda tree, _: kind(int, tree), range(10_000), int)
        assert flownb.run(deep).summary() == "10001 done"
    with refused("more than 1,000,000 steps"):
        reduce(lambda tree, _: flownb.Sequence(tree, tree), range(100), int)


def a_task_that_runs_its_own_flow():
    flow = flownb.Flow(store=None)
    flow.task(lambda: flow.run(), name="again")
    with refused("nested 100 deep"):
        flow.run()


def endless_items():
    flow = flownb.Flow()
    flow.task(lambda: itertools.count(), name="numbers")
    flow.task(lambda number: number, name="each", each="numbers")
    with refused("more than 5,000,000 items"):
        flow.run()


def queue_items():
    with flownb.Queue("jobs") as queue:
        with refused("the most is 1,000,000"):
            queue.add({"text": "x" * 20_000_000})
        with refused("5,000,000"):
            queue.add(itertools.repeat({"n": 1}))
        assert queue.next() is None


def all_capped():
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    for case in [
        *(printing_two_gigabytes, an_error_that_quotes_all_its_data, values_nested_100_000_deep),
        *(trees, endless_items, queue_items, a_task_that_runs_its_own_flow),
    ]:
        case()


def test_each_limit():
    command = [sys.executable, "-c", "import tests.faults.test_limits as t; t.all_capped()"]
    # Each arena of malloc, and each thread of the BLAS, would count against the cap unused.
    env = os.environ | {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run(command, cwd=ROOT, env=env, check=True, stdout=subprocess.DEVNULL)


def test_displays_past_their_limit_are_dropped(monkeypatch):
    monkeypatch.setattr(output, "MAX_DISPLAYED", 5)
    run, _ = task(lambda: [output.show({"text/plain": text}) for text in ("abc", "def", "ghi")])
    assert run.output("first") == "abc\n\n[what is displayed past 5 characters is dropped]\n"
