import os
import signal
import subprocess
import sys
import time
from random import Random

import psutil
import pytest

import flownb
from tests.lanes.helpers import printed, reason, states, until


def script(text):
    return subprocess.Popen([sys.executable, "-uc", text], stdout=subprocess.PIPE, text=True)


def test_a_dying_worker_fails_only_its_own_task(flow):
    flow.task(lambda: os._exit(7), name="exits", on="process")
    flow.task(lambda: os.kill(os.getpid(), signal.SIGKILL), name="killed", on="process")
    flow.task(lambda: flownb.attempt() > 1 or os._exit(1), name="once", on="process", retries=1)
    run = flow.start().wait()
    assert "exit status 7" in reason(run, "exits") and "SIGKILL" in reason(run, "killed")
    assert states(run)["once"] == "done"


def test_a_worker_has_the_callers_environment_and_not_the_last_tasks(flow, monkeypatch):
    monkeypatch.setenv("COLOUR", "red")
    flow.task(lambda: os.environ.update(COLOUR="blue"), name="first", on="process")
    flow.task(lambda first: os.environ["COLOUR"], name="second", on="process")
    assert flow.run()["second"] == "red"


def test_a_killed_holder_lets_go(flow):
    @flow.task(on="process", timeout=0.5, optional=True)
    def holder():
        with flownb.uses("printer"):
            time.sleep(60)

    flow.task(lambda: 1, name="next", after="holder", uses="printer")
    assert flow.run()["next"] == 1


def test_a_resource_is_held_against_another_process(flow):
    code = "import flownb, time\nwith flownb.uses('printer'):\n print('held'); time.sleep(60)"
    with script(code) as other:
        other.stdout.readline()
        flow.task(lambda: print("mine"), name="job", uses="printer")
        run = flow.start()
        try:
            until(lambda: "job" in run.progress.rows and "printer" in reason(run, "job"))
            assert not run.output("job")
        finally:
            other.kill()
    printed(run, "job", "mine")
    assert run.wait().state == "done"


def test_no_worker_outlives_a_killed_parent_even_while_it_holds_the_gil():
    code = """
import flownb, os, re
flow = flownb.Flow(store=None)
flow.task(lambda: (print(os.getpid()), re.match("(a+)+b", "a" * 99)), name="spin", on="process")
flow.run()
"""
    with script(code) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()

    def gone():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        until(gone, 10)
    finally:
        if not gone():
            worker.kill()


INTERRUPTED = """
import asyncio, flownb, sys, time
from flownb.flow.progress import LIVE

async def nap(*_):
    await asyncio.sleep(0)

for _ in range(25):
    flow = flownb.Flow(store=None)
    flow.task(lambda: print("ready"), name="t0", on="sync")
    for i in range(1, 400):
        lane = ["sync", "thread", "async"][i % 3]
        work = nap if lane == "async" else lambda *_: None
        flow.task(work, name=f"t{i}", needs=[f"t{max(0, i - 4)}"], on=lane, timeout=60)
    flow.task(lambda: time.sleep(60), name="last", after="t399", on="sync")
    try:
        flow.run()
    except flownb.RunStopped as error:
        assert not [r for r in error.run.progress.tasks() if r.state in LIVE]
        while sys.stdout is not sys.__stdout__:  # until the abandoned threads have gone
            time.sleep(0.001)
        print("stopped")
"""


def test_an_interrupt_at_any_moment_is_a_clean_stop():
    random = Random(0)
    with script(INTERRUPTED) as child:
        try:
            for _ in range(25):
                assert child.stdout.readline() == "ready\n"
                time.sleep(random.random() ** 2 * 0.03)
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "stopped\n"
            assert child.wait(30) == 0
        finally:
            child.kill()


@pytest.mark.parametrize("call", ["outer.run()", "inner.start().wait().check()"])
def test_an_interrupt_stops_nested_and_background_runs(call):
    code = f"""
import flownb, time
inner, outer = flownb.Flow("inner", store=None), flownb.Flow("outer", store=None)
inner.task(lambda: (time.sleep(0.2), print("ready"), time.sleep(60)), name="slow", on="sync")
outer.task(lambda: inner.run(), name="nested", on="sync")
try:
    {call}
except flownb.RunStopped:
    print("stopped")
"""
    with script(code) as child:
        assert child.stdout.readline() == "ready\n"
        child.send_signal(signal.SIGINT)
        assert child.stdout.read() == "stopped\n"


def test_a_thousand_runs_leak_nothing():
    code = """
import flownb, gc, psutil, threading

async def nap(): print("z")
flow = flownb.Flow(store=None)
for lane in ("sync", "thread", "async", "process"):
    flow.task(nap, name=lane, on=lane, timeout=60, uses="thing" if lane == "thread" else None)

def after(runs):
    for _ in range(runs):
        flow.run()
    gc.collect()
    return len(gc.get_objects()), threading.active_count(), psutil.Process().num_fds()

print(*(b - a for a, b in zip(after(50), after(1000))))
"""
    with script(code) as child:
        objects, threads, files = map(int, child.stdout.readlines()[-1].split())
    assert objects < 900 and threads < 5 and files == 0
