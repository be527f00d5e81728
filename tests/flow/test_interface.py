import asyncio
import gc
import subprocess
import sys
import threading
from itertools import accumulate

import pytest

import flownb
from flownb.lanes.job import awaited
from flownb.tracing.trace import Trace
from flownb.tracing.tracer import traced
from tests.lanes.helpers import printed, reason, states, until


@pytest.fixture
def flow(request):
    return flownb.Flow(request.node.name, store=None)


def idle(run, task):
    until(lambda: states(run).get(task) == "idle")


def test_importing_loads_nothing_heavy():
    code = (
        "import flownb, sys; print({'pandas', 'IPython', 'ipywidgets', 'numpy'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_very_long_chain_runs(flow):
    flow.task(lambda: 0, name="t0")
    for i in range(1, 100_000):
        flow.task(lambda n: n + 1, name=f"t{i}", needs=[f"t{i - 1}"])
    assert flow.run("t99999")["t99999"] == 99_999


def test_independent_tasks_overlap(flow):
    barrier = threading.Barrier(64, timeout=30)
    for i in range(64):
        flow.task(lambda: barrier.wait(), name=f"t{i}")
    assert flow.run().summary() == "64 done"


@pytest.mark.parametrize(("workers", "at_once"), [(None, 32), (40, 40)])
def test_items_get_fewer_threads_unless_more_are_asked_for(flow, workers, at_once):
    barrier = threading.Barrier(at_once, timeout=30)
    flow.task(lambda n: barrier.wait(), name="t", each="numbers")
    log = flow.run(params={"numbers": range(2 * at_once)}, workers=workers).driver.log
    steps = ({"Started": 1, "Ended": -1}.get(type(event).__name__, 0) for event in log)
    assert max(accumulate(steps)) == at_once


def test_fail_fast_cancels_the_rest(flow):
    flow.task(lambda: asyncio.sleep(60), name="slow", on="async")
    flow.task(lambda: 1 / 0, name="bad")
    with pytest.raises(flownb.RunFailed, match='task "bad" failed: ZeroDivisionError') as caught:
        flow.run(fail_fast=True)
    assert states(caught.value.run) == {"slow": "cancelled", "bad": "failed"}


def test_an_abandoned_thread_keeps_its_resource_and_bars_its_rerun_in_later_runs(flow):
    go, inside = threading.Event(), []

    @flow.task(uses="desk")
    def stuck():
        print("here")
        go.wait(60)
        inside.append("left")

    first = flow.start()
    printed(first, "stuck")
    first.stop()
    assert "abandoned at line" in reason(first.wait(), "stuck")

    other = flownb.Flow("another", store=None)
    other.task(lambda: inside[0], name="rival", uses="desk")
    runs = [flow.start(), other.start()]
    assert [list(states(run.wait(0.1)).values()) for run in runs] == [["pending"]] * 2
    go.set()
    assert [run.wait().state for run in runs] == ["done", "done"]


def test_run_async_uses_the_callers_loop_and_stops_when_cancelled(flow):
    async def main():
        here, begun = asyncio.get_running_loop(), asyncio.Event()
        flow.task(lambda: asyncio.get_running_loop() is here, name="same", on="async")
        flow.task(lambda same: same, name="sync", on="sync")
        assert (await flow.run_async())["sync"]

        flow.task(lambda: begun.set() or asyncio.sleep(60), name="slow", on="async")
        task = asyncio.create_task(flow.run_async("slow"))
        await begun.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())


def test_an_async_task_may_nest_the_loop_and_use_timeouts_and_groups(flow):
    @flow.task
    async def nested():
        async with asyncio.timeout(30), asyncio.TaskGroup() as group:
            first = asyncio.get_event_loop().run_until_complete(asyncio.sleep(0.01, 1))
            second = group.create_task(asyncio.sleep(0, 2))
        return first + second.result()

    assert flow.run()["nested"] == 3


def test_the_loop_survives_an_exit_in_a_sub_task(flow):
    async def leave():
        sys.exit(2)

    @flow.task
    async def parent():
        await asyncio.create_task(leave())

    assert flow.start().wait(30).state == "failed"


@pytest.mark.parametrize("lane", ["async", "thread", "sync"])
def test_bookmarks_give_their_values(flow, lane):
    @flow.task(on=lane)
    async def ask():
        return await asyncio.gather(flownb.bookmark("a"), flownb.bookmark("b"))

    run = flow.start(workers=1)
    until(lambda: sum(type(event).__name__ == "Idled" for event in run.events) == 2)
    with pytest.raises(flownb.FlowError, match='Open now: "a", "b"'):
        run.resume_bookmark("other")
    run.resume_bookmark("a", 1)
    run.resume_bookmark("b", 2)
    assert run.wait(30)["ask"] == [1, 2]


@pytest.mark.parametrize("lane", ["async", "thread", "sync"])
def test_a_requested_stop_ends_an_idle_task(flow, lane):
    flow.task(lambda: flownb.bookmark("never"), name="ask", on=lane)
    run = flow.start()
    idle(run, "ask")
    run.request_stop()
    assert run.wait(30).state == "stopped"


def test_an_idle_task_gives_up_its_worker_and_may_stop_waiting(flow):
    @flow.task
    async def ask():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(flownb.bookmark("never"), 0.05)
        return states(run)["ask"]

    flow.task(lambda: 1, name="other", on="async")
    run = flow.start(workers=1)
    assert run.wait(30)["ask"] != "idle"
    assert run.timings.start[1] < run.timings.end[0]


def test_a_deadlock_fails_one_task_and_tells_who_waits_for_what(flow):
    barrier = threading.Barrier(2, timeout=30)

    def dine(first, second):
        with flownb.uses(first):
            barrier.wait()
            with flownb.uses(second):
                pass

    flow.task(lambda: dine("fork", "knife"), name="a")
    flow.task(lambda: dine("knife", "fork"), name="b")
    with pytest.raises(flownb.RunFailed, match='"a" waits for `knife`, held by "b"') as caught:
        flow.run()
    assert sorted(states(caught.value.run).values()) == ["done", "failed"]


@pytest.mark.parametrize("lane", ["sync", "thread", "async"])
def test_a_nested_flow_shares_its_tasks_output_and_resources(flow, lane):
    inner = flownb.Flow("inner", store=None)
    inner.task(lambda: print("inside") or 1, name="one", on="async", uses="desk")
    flow.task(lambda: inner.run()["one"], name="outer", on=lane, uses="desk")
    run = flow.run()
    assert (run["outer"], run.output("outer")) == (1, "inside\n")


@pytest.mark.parametrize("stop", ["stop", "request_stop"])
def test_a_nested_flow_stops_with_its_task(flow, stop):
    inner, left = flownb.Flow("inner", store=None), threading.Event()

    @inner.task
    def patient():
        print("here")
        until(flownb.stop_requested)
        left.set()

    flow.task(lambda: inner.run(), name="outer")
    run = flow.start()
    printed(run, "outer")
    getattr(run, stop)()
    assert left.wait(20) and run.wait().state == "stopped"


def test_what_flownb_does_inside_a_task_is_not_observed(flow):
    def watched():
        with flownb.uses("desk"):
            print(awaited(asyncio.sleep(0, 1)))

    flow.task(lambda: traced(Trace(), watched)[1], name="effects")
    trace = flow.run()["effects"]
    # That field only says whether an earlier test has imported joblib.
    assert trace == Trace(closed=True, follows_workers=trace.follows_workers)


def test_a_large_run_makes_full_collections_rarer_only_while_it_lasts():
    flow, usual = flownb.Flow(store=None), gc.get_threshold()
    flow.task(lambda x: gc.get_threshold(), name="t", each="xs", on="sync")
    assert flow.run(params={"xs": range(20_000)})["t"][-1] == (*usual[:2], usual[2] * 50)
    assert gc.get_threshold() == usual
