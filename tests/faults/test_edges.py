"""Faults whose moment is too narrow for a random blow to find."""

import os
import signal
import subprocess
import sys
import weakref

import pytest

import flownb
from flownb.db.folder import StoreError
from flownb.lanes import processes
from tests.faults.helpers import no_process_left
from tests.lanes.helpers import until


def test_the_stream_that_another_thread_prints_to_outlives_the_run():
    """`print` borrows its reference to `sys.stdout`, so Python would crash."""
    flow = flownb.Flow(store=None)
    flow.task(lambda: weakref.ref(sys.stdout), name="stream")
    assert flow.run()["stream"]() is not None


def test_an_interrupt_too_late_to_stop_the_run_is_not_lost(monkeypatch):
    flow = flownb.Flow(store=None)
    flow.task(lambda: 1, name="one", on="sync")
    monkeypatch.setattr(
        "flownb.flow.abandoned.disown", lambda _: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        flow.run()


def test_a_starting_worker_survives_an_interrupt_meant_for_its_parent():
    processes.reap_idle()
    flow = flownb.Flow(store=None)
    flow.task(lambda: signal.pthread_sigmask(signal.SIG_BLOCK, []), name="blocked", on="process")
    others = set(processes._workers)
    run = flow.start()
    until(lambda: processes._workers - others or run.state != "running")
    for worker in processes._workers - others:
        if os.getpgid(pid := worker._process.pid) != pid:
            os.kill(pid, signal.SIGINT)
    assert run.wait()["blocked"] == set()


BUSY = """
import os, sys, flownb
flow = flownb.Flow(store=None)
for n in range(20):
    flow.task(lambda: (open("busy", "w"), sum(range(10**15))), name=str(n), on="process")
flow.start(workers=2)
sys.stdin.read()
"""


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_workers_that_never_free_the_gil_end_with_their_parent(end, tmp_path, monkeypatch):
    command = [sys.executable, "-c", BUSY]
    with no_process_left(monkeypatch):
        parent = subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE)
        until((tmp_path / "busy").exists)
        if end == "kill":
            parent.kill()
        parent.communicate(timeout=60)


@pytest.mark.parametrize("lane", ["thread", "process"])
def test_a_task_whose_inner_flow_is_stopped_is_stopped_and_not_tried_again(lane):
    outer = flownb.Flow(store=None)

    @outer.task(on=lane, retries=2)
    def nested():
        run = flownb.start(flownb.Sequence(lambda: until(flownb.stop_requested)))
        run.request_stop()
        run.wait().check()

    run = outer.start().wait()
    row = run.progress.rows["nested"]
    assert (run.state, row.state, row.attempts) == ("stopped", "stopped", 1)
    assert "the run was stopped" in row.reason


def test_no_more_items_are_paid_for_once_their_results_cannot_be_stored(monkeypatch):
    def save(*arguments, **options):
        raise StoreError("the disk is full")

    flow, calls = flownb.Flow(), []
    flow.task(lambda n: calls.append(n) or n, name="paid", each="numbers", limit=1, retries=3)
    monkeypatch.setattr("flownb.cache.store.Store.save", save)
    with pytest.raises(flownb.RunFailed, match="the disk is full"):
        flow.run(params={"numbers": range(100)})
    assert calls == [0]


def test_an_interrupt_at_the_edge_of_a_with_block_frees_the_resource():
    flow, door = flownb.Flow(store=None), flownb.uses("door")

    @flow.task(on="sync")
    def cut_off():
        door.__enter__()
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(flownb.RunStopped):
        flow.run()
    after = flownb.start(flownb.step(int, uses="door"))
    assert after.wait(30).state == "done"


@pytest.mark.parametrize("lane", ["sync", "thread", "async", "process", "auto"])
def test_a_task_that_holds_a_resource_fails_with_its_own_error(lane):
    flow = flownb.Flow()
    flow.task(lambda: 1 / 0, name="divide", uses="door", on=lane)
    with pytest.raises(flownb.RunFailed, match="ZeroDivisionError") as raised:
        flow.run()
    assert "" not in raised.value.run.driver.errors
