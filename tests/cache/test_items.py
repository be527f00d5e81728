"""Tasks with `each`. Set FLOWNB_KILL_ROUNDS for a long run of the kill test."""

import os
import random
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

import flownb


def each(fn, xs, **options):
    flow = flownb.Flow("test")
    flow.task(fn, name="t", each="xs", **options)
    return flow.start(params={"xs": xs}).wait()


def test_results_take_the_shape_of_the_collection():
    assert each(lambda x: x * 2, (1, 2))["t"] == [2, 4]
    assert each(lambda x: x * 2, {"a": 1, "b": 2})["t"] == {"a": 2, "b": 4}
    assert each(lambda x: x, [])["t"] == []
    frame = pd.DataFrame({"n": [1, 2], "f": [0.5, 1.5]}, index=["p", "q"])
    assert each(lambda row: repr(row.n), frame)["t"].to_dict() == {"p": "1", "q": "2"}


def test_text_is_not_taken_for_a_collection():
    assert "one str" in each(len, "abc", needs=[]).progress.rows["t"].reason


def test_only_new_items_run_wherever_they_stand():
    def double(x):
        return x * 2

    each(double, [1, 2, 2])
    run = each(double, [3, 2, 1, 2, 2])
    assert run["t"] == [6, 4, 2, 4, 4]
    assert list(run.items("t").state) == ["done", "reused", "reused", "reused", "done"]


def test_a_row_is_known_by_its_values_not_its_label():
    def name(row):
        return row["name"]

    each(name, pd.DataFrame({"name": ["a", "b"]}))
    run = each(name, pd.DataFrame({"name": ["new", "a", "b"]}))
    assert list(run.items("t").state) == ["done", "reused", "reused"]


def flaky(x):
    with open("calls", "a") as calls:
        calls.write(f"{x}\n")
    if x == 2 and not os.path.exists("mended"):
        raise ValueError("two")
    return x


@pytest.mark.parametrize(
    ("allowed", "state"), [(0, "failed"), (1, "done"), ("25%", "done"), ("24%", "failed")]
)
def test_a_failed_item_keeps_the_others_and_alone_runs_again(allowed, state):
    run = each(flaky, [1, 2, 3, 4], allow_failures=allowed, keep="1h")
    assert run.state == state
    assert list(run.items("t").error) == ["", "ValueError: two", "", ""]
    assert state == "failed" or run["t"] == [1, None, 3, 4]
    Path("mended").touch()
    assert each(flaky, [1, 2, 3, 4], allow_failures=allowed, keep="1h")["t"] == [1, 2, 3, 4]
    assert Counter(Path("calls").read_text().split()) == {"1": 1, "2": 2, "3": 1, "4": 1}


def test_each_item_has_its_own_retries():
    run = each(lambda x: x / (flownb.attempt() - x), [0, 1], retries=1)
    assert list(run.items("t").attempts) == [1, 2]


def test_limit_is_reached_and_not_exceeded():
    three = threading.Barrier(3)
    run = each(lambda x: three.wait(), range(9), limit=3)
    steps = [
        {"Started": 1, "Ended": -1}.get(type(e).__name__, 0) for e in run.events if "[" in e.task
    ]
    assert max(pd.Series(steps).cumsum()) == 3


def test_rate_spaces_the_starts():
    run = each(lambda x: x, range(5), rate="50/s")
    assert run.progress.rows["t[4]"].start - run.progress.rows["t"].planned >= 4 / 50


def test_what_follows_is_spared_when_the_items_come_back_from_the_store():
    flow = flownb.Flow("test")
    flow.task(lambda x: {"key": x}, name="t", each="xs")
    flow.task(lambda t: len(t), name="count")
    flow.run(params={"xs": [1, 2]})
    assert flow.run(params={"xs": [1, 2]}).progress.rows["count"].state == "reused"


KILLED = """
import os, sys, flownb
flow = flownb.Flow("payments")
@flow.task(each="xs", limit=4)
def paid(x):
    with open("ledger", "a") as ledger:
        ledger.write(f"{x}\\n")
    os.write(1, b".")
    return x
@flow.task
def total(paid):
    with open("total", "w") as file:
        file.write(str(sum(paid)))
flow.run(params={"xs": range(400)})
"""


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLOWNB_KILL_ROUNDS", "2"))))
def test_sigkill_repeats_only_the_items_in_flight(seed):
    rng, kills = random.Random(seed), 0
    Path("job.py").write_text(KILLED)
    while True:
        with subprocess.Popen([sys.executable, "job.py"], stdout=subprocess.PIPE, bufsize=0) as job:
            printed, moment = b"", rng.randint(1, 300)
            while len(printed) < moment and (more := job.stdout.read(1)):
                printed += more
            job.kill()
        if "done" in list(flownb.Flow("payments").history().state):
            break
        kills += 1
    ledger = Path("ledger").read_text().split()
    assert Path("total").read_text() == "79800"
    assert set(ledger) == set(map(str, range(400)))
    assert len(ledger) - 400 <= 4 * kills


@pytest.mark.parametrize("labels", [["p", "q"], [7, 8]])
def test_a_label_that_the_item_reads_is_part_of_its_key(labels):
    def label(row):
        return row.name

    each(label, pd.DataFrame({"n": [1, 2]}))
    assert list(each(label, pd.DataFrame({"n": [1, 2]}, labels))["t"]) == labels


def calls():
    return sorted(map(int, Path("calls").read_text().split()))


def test_a_renamed_task_keeps_its_items_and_a_second_one_does_not_share_them():
    for names in (["old"], ["new"], ["new", "second"]):
        flow = flownb.Flow("test", keep="forever")
        for name in names:
            flow.task(flaky, name=name, each="xs")
        assert flow.run(params={"xs": [1, 3]})[names[-1]] == [1, 3]
        assert calls() == sorted([1, 3] * len(names))


def test_adopt_keeps_items_through_a_new_token_and_an_edit(monkeypatch):
    def before(x):
        return os.environ["API_TOKEN"] and flaky(x)

    def after(x):
        return os.environ["API_TOKEN"] and flaky(x + 0)

    def run(fn, token, **options):
        monkeypatch.setenv("API_TOKEN", token)
        flow = flownb.Flow("test", keep="forever")
        flow.task(fn, name="t", each="xs")
        return flow.run(params={"xs": [1, 3]}, **options)["t"]

    run(before, "first")
    assert run(after, "second", adopt=True) == run(after, "second") == [1, 3]
    assert calls() == [1, 3]
    run(after, "third")
    assert calls() == [1, 1, 3, 3]


@pytest.mark.parametrize(("keep", "state"), [("forever", "stopped"), ("1d", "done")])
def test_only_what_is_kept_for_ever_makes_an_unattended_run_refuse_to_pay_again(keep, state):
    def edited(x):
        return flaky(x)

    each(flaky, range(3, 104), keep=keep)
    assert each(edited, range(3, 104), keep=keep).state == state
    assert len(calls()) == (101 if state == "stopped" else 202)


def test_an_item_that_a_stop_denies_its_retry_has_not_failed():
    begun, go = threading.Event(), threading.Event()
    flow = flownb.Flow("test")
    flow.task(lambda x: (begun.set(), go.wait(20), 1 / x), name="t", each="xs", retries=1)
    run = flow.start(params={"xs": [0]})
    begun.wait(20)
    run.request_stop()
    go.set()
    assert list(run.wait().items("t").state) == ["stopped"]
