"""`load`, the history and sweeps, for function tasks."""

import random
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest

import flownb
from flownb import FlowError

SCRIPT = """
import flownb
flow = flownb.Flow("sums")
@flow.task
def rows(): return [int(word) for word in open("data.txt").read().split()]
@flow.task
def total(rows, scale=1): return sum(rows) * scale
if __name__ == "__main__":
    print(flow.run().summary())
"""


@dataclass
class Point:
    x: int


@pytest.fixture
def flow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flow = flownb.Flow()
    flow.task(lambda: [1, 2, 3], name="rows")
    flow.task(lambda rows, a=1: [row * a for row in rows], name="scaled")
    flow.task(lambda scaled, b=1: sum(scaled) / b, name="mean")
    return flow


def ran(flow):
    """What the last sweep ran. Its combinations follow it in the history."""
    table = flow.history()
    timings = flow.history(table.index[table.tasks != "in a sweep"][-1]).timings
    return sorted(timings.task[timings.state == "done"])


def test_load_by_run_and_by_parameters(flow):
    for params in ({}, {"a": 2}, {"a": 3, "b": 2}):
        flow.run(params=params)
    with pytest.raises(flownb.RunFailed):
        flow.run(params={"b": 0})
    assert flownb.load(flow, "mean") == 9
    assert [flownb.load(flow, "mean", run=n) for n in (1, -3)] == [6, 12]
    assert [flownb.load(flow, "mean", params=p) for p in ({}, {"a": 2}, {"b": "2"})] == [6, 12, 9]
    assert flow.history(-1)["scaled"] == [1, 2, 3]
    table = flow.history()
    assert (list(table.index), list(table["mean"][:3]), table.a[2]) == ([1, 2, 3, 4], [6, 12, 9], 2)


def test_what_cannot_be_loaded_says_why(flow):
    with pytest.raises(FlowError, match="has yet to be run"):
        flownb.load(flow, "mean")
    with pytest.raises(FlowError, match="there is no file"):
        flownb.load("nowhere.ipynb", "mean")
    flow.run(params={"a": 2})
    with pytest.raises(FlowError, match="Did you mean `mean`"):
        flownb.load(flow, "maen")
    with pytest.raises(FlowError, match="no run of flow with a=5"):
        flownb.load(flow, "mean", params={"a": 5})
    flow.clean()
    evicted = r'no longer in the store\. Run task "mean" of flow with a=2'
    with pytest.raises(FlowError, match=evicted):
        flownb.load(flow, "mean")


def test_runs_are_numbered_for_each_flow_and_keep_their_snapshots(flow):
    other = flownb.Flow("other")
    other.task(lambda: random.random(), name="draw")
    flow.run()
    draws = [other.run()["draw"] for _ in range(3)]
    assert [other.history(n)["draw"] for n in (1, 2, 3)] == draws


def test_items_and_instances_are_loaded(flow):
    flow.task(lambda: {"p": 1, "q": 2}, name="named")
    flow.task(lambda x: Point(x), name="points", each="named")
    flow.run()
    assert flownb.load(flow, "points") == {"p": Point(1), "q": Point(2)}


def test_a_task_depends_on_what_it_loads_and_a_copied_project_reuses_all(tmp_path, monkeypatch):
    def run_script():
        return subprocess.check_output([sys.executable, "sums.py"], text=True).strip()

    monkeypatch.delenv("FLOWNB_STORE")
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path / "mine")
    Path("sums.py").write_text(SCRIPT)
    Path("data.txt").write_text("1 2")
    run_script()
    report = flownb.Flow("report")
    report.task(lambda: 2 * flownb.load("sums.py", "total"), name="doubled")
    assert report.run()["doubled"] == 6

    monkeypatch.chdir(shutil.copytree(".", tmp_path / "theirs"))
    assert (run_script(), report.run().summary()) == ("2 reused", "1 reused")
    Path("data.txt").write_text("1 2 3")
    run_script()
    assert "`total` of sums.py changed" in str(report.why())
    assert report.run()["doubled"] == 12


def test_a_sweep_runs_each_task_once_for_each_value_that_reaches_it(flow):
    table = flow.sweep(params={"a": [1, 2], "b": [2, 0]})
    assert table[["a", "b"]].to_numpy().tolist() == [[1, 2], [1, 0], [2, 2], [2, 0]]
    assert list(table["mean"].fillna(-1)) == [3, -1, 6, -1]
    assert list(table.error) == [None, "mean: ZeroDivisionError: division by zero"] * 2
    assert ran(flow) == ["mean(a=1, b=2)", "mean(a=2, b=2)", "rows", "scaled(a=1)", "scaled(a=2)"]
    table = flow.sweep("scaled", "mean", params={"a": range(1, 4), "b": 2})
    assert (table.scaled[2], ran(flow)) == ([3, 6, 9], ["mean(a=3, b=2)", "scaled(a=3)"])
    assert flownb.load(flow, "scaled", params={"a": 2}) == [2, 4, 6]
    with pytest.raises(FlowError, match="several `a`"):
        flownb.load(flow, "mean", params={"b": 2})


def test_a_sweep_that_was_stopped_goes_on_where_it_was(flow):
    def draw(n):
        if n == 2 and not Path("go").exists():
            raise KeyboardInterrupt
        return random.random()

    flow.task(draw)
    with pytest.raises(flownb.RunStopped):
        flow.sweep("draw", params={"n": [1, 2]}, workers=1)
    Path("go").touch()
    flow.sweep("draw", params={"n": [1, 2]})
    assert ran(flow) == ["draw(n=2)"]


def test_bad_sweeps_are_refused(flow):
    for params, cause in [
        ({"a": range(200), "b": range(200)}, "40,000 combinations"),
        ({"a": range(10**12)}, "more values"),
        ({"a": []}, "no values"),
        ({"c": [1]}, "no task takes"),
        ({}, "needs parameters"),
    ]:
        with pytest.raises(FlowError, match=cause):
            flow.sweep(params=params)


def test_values_that_are_tables_stay_in_their_cells():
    flow = flownb.Flow(store=None)
    flow.task(lambda n: pd.DataFrame({"x": range(n)}), name="frame")
    assert [len(frame) for frame in flow.sweep(params={"n": [2, 3]}).frame] == [2, 3]
