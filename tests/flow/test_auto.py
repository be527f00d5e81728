"""`on="auto"`: threads, and a process for work beside a task that holds the GIL."""

import os
import threading
import time
from functools import partial

import flownb


def hold_the_gil():
    while not any(entry.name == "go" for entry in os.scandir()):
        sum(range(1_000_000))
    return 0


def begin():
    open("pipe").close()


def beside_a_busy_task(fn):
    """Run `fn`, which calls `begin`, while another task holds the GIL."""
    os.mkfifo("pipe")
    flow = flownb.Flow()
    flow.task(hold_the_gil, on="auto")
    flow.task(fn, name="other", on="auto")
    run = flow.start()
    open("pipe", "w").close()
    open("go", "w").close()
    return run.wait().check()


def test_work_goes_to_a_process(tmp_path, monkeypatch):
    def answer():
        begin()
        return 42

    monkeypatch.chdir(tmp_path)
    run = beside_a_busy_task(answer)
    assert (run["other"], list(run.timings.lane)) == (42, ["thread", "process"])


def test_a_task_whose_value_cannot_come_back_runs_here(tmp_path, monkeypatch):
    def lazy():
        if not os.path.exists("go"):
            begin()
        return (n for n in range(3))

    monkeypatch.chdir(tmp_path)
    run = beside_a_busy_task(lazy)
    assert (list(run["other"]), list(run.timings.lane)) == ([0, 1, 2], ["thread", "thread"])


def test_tasks_that_wait_share_the_threads(tmp_path):
    flow, together = flownb.Flow(store=tmp_path), threading.Barrier(4, timeout=30)
    for name in "abcd":
        flow.task(lambda: together.wait() >= 0, name=name, on="auto")
    assert set(flow.run().timings.lane) == {"thread"}


def nap(seconds, *_):
    time.sleep(seconds)
    return seconds


def test_the_longest_chain_starts_first_and_reuse_says_what_it_saved(tmp_path):
    flow = flownb.Flow(store=tmp_path)
    flow.task(partial(nap, 0), name="short", needs=(), on="auto")
    flow.task(partial(nap, 0), name="head", needs=(), on="auto")
    flow.task(partial(nap, 0.3), name="tail", needs=["head"], on="auto")
    firsts = [flow.run(force=True).timings.sort_values("start").task.iloc[0] for _ in range(2)]
    assert firsts == ["short", "head"]
    assert flow.run().progress.saved()[0] >= 0.3
