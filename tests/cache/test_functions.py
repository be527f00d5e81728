"""What makes a function task run again, and what does not."""

import datetime
import functools
import os
import random
import subprocess
import sys
import threading
import time
import uuid
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import requests

import flownb


def states(run):
    return {row.node.name: row.state for row in run.progress.tasks()}


def reason(run, task="t"):
    return run.progress.rows[task].reason


def flow_of(fn, **options):
    flow = flownb.Flow("test")
    flow.task(fn, name="t", **options)
    return flow


def defined(source):
    space = {"__name__": "__main__"}
    exec(source, space)
    return flow_of(space["t"])


@pytest.mark.parametrize("lane", ["sync", "thread", "async", "process"])
def test_every_lane_stores_replays_and_watches_files(lane):
    def t():
        print("reading")
        return Path("in.txt").read_text()

    Path("in.txt").write_text("one")
    flow = flow_of(t, on=lane)
    assert states(flow.run()) == {"t": "done"}
    again = flow.run()
    assert (states(again), again["t"], again.output("t")) == ({"t": "reused"}, "one", "reading\n")
    Path("in.txt").write_text("two")
    changed = flow.run()
    assert (changed["t"], reason(changed)) == ("two", "file in.txt changed")
    Path("in.txt").write_text("one")
    assert states(flow.run()) == {"t": "reused"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def t(): return VALUE", "its code"),
        ("K = VALUE\ndef t(): return K", "`K`"),
        (
            "def inner(): return VALUE\ndef outer(): return inner()\ndef t(): return outer()",
            "function `inner`",
        ),
        ("def t(k=VALUE): return k", "its code"),
        ("def make(k): return lambda: k\nt = make(VALUE)", "its code"),
        ("class C:\n @property\n def v(self): return VALUE\ndef t(): return C().v", "class `C`"),
        (
            "import functools\n@functools.cache\ndef f(): return VALUE\ndef t(): return f()",
            "function `f`",
        ),
        ("table = {'f': lambda: VALUE}\ndef t(): return table['f']()", "`table`"),
        (
            "import contextlib\n@contextlib.contextmanager\ndef c(): yield VALUE\ndef "
            "t():\n with c() as v: return v",
            "function `c`",
        ),
    ],
)
def test_an_edit_is_noticed_and_undoing_it_finds_the_old_result(source, cause):
    assert defined(source.replace("VALUE", "1")).run()["t"] == 1
    edited = defined(source.replace("VALUE", "2"))
    assert edited.why().startswith(f"t ← {cause} changed")
    assert edited.run()["t"] == 2
    undone = defined("# a comment\n\n" + source.replace("VALUE", "1")).run()
    assert (undone["t"], states(undone)) == (1, {"t": "reused"})


def test_why_gives_the_chain_and_a_diff(script):
    code = """
        import flownb
        flow = flownb.Flow("sales")
        def inner(x):
            return x + STEP
        @flow.task
        def clean(): return inner(1)
        @flow.task
        def report(clean): return clean
        print(flow.why()); flow.run()
    """
    script(code.replace("STEP", "1"))
    lines = script(code.replace("STEP", "2")).splitlines()
    assert lines[-1] == "report ← clean ← function `inner` changed"
    assert {"    -    return x + 1", "    +    return x + 2"} <= set(lines)


def test_an_equal_value_spares_what_follows():
    def run(first):
        flow = flownb.Flow("test")
        flow.task(first, name="a")
        flow.task(lambda a: len(a), name="b")
        return states(flow.run())

    run(lambda: pd.DataFrame({"x": [1, 2], "y": [3, 4], "s": ["a", "b"]}))
    assert run(lambda: pd.DataFrame({"x": [1, 2]}).assign(y=[3, 4], s=["a", "b"])) == {
        "a": "done",
        "b": "reused",
    }


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda: datetime.date.today(), "reads the date"),
        (lambda: pd.Timestamp("now"), "reads the date"),
        (lambda: time.time(), "reads the date"),
        (lambda: random.random(), "unseeded"),
        (lambda: np.random.default_rng().random(), "unseeded"),
        (lambda: pd.Series(range(9)).sample(1), "unseeded"),
        (lambda: uuid.uuid4(), "uuid4"),
        (
            lambda: subprocess.run([sys.executable, "-V"], capture_output=True).returncode,
            "subprocess",
        ),
        (lambda: requests.codes.ok, "uses requests"),
        (lambda: open("log", "a").close() or 1, "adds to log"),
        (lambda: None, "no value and no file"),
    ],
)
def test_snapshots_are_taken_afresh_unless_kept(fn, cause):
    assert cause in reason(flow_of(fn).run())
    assert states(flow_of(fn).run()) == {"t": "done"}
    kept = flow_of(fn, keep="1h").run()
    assert states(kept) == {"t": "reused"}
    assert "a snapshot from" in reason(kept)


def stopwatch():
    start, precise = time.time(), time.perf_counter()
    time.sleep(0)
    return [time.time() - start, time.perf_counter() - precise]


@pytest.mark.parametrize(
    "fn", [stopwatch, lambda: np.random.default_rng(1).random(), lambda: random.Random(1).random()]
)
def test_these_are_no_snapshots(fn):
    flow_of(fn).run()
    assert states(flow_of(fn).run()) == {"t": "reused"}


def test_keep_and_force():
    def ends(keep, *names, **options):
        return states(flow_of(lambda: 1, keep=keep).run(*names, **options))["t"]

    assert [ends("forever"), ends("forever", force=True), ends("forever", "t", force=True)] == [
        "done",
        "reused",
        "done",
    ]
    assert [ends("today"), ends("0.001ms"), ends("never"), ends(None, force=True)] == [
        "reused",
        *["done"] * 3,
    ]


def test_a_package_upgrade_is_noticed_unless_kept_for_ever(monkeypatch):
    def t():
        return int(np.arange(3).sum())

    flow_of(t).run()
    monkeypatch.setattr(np, "__version__", "99")
    assert states(flow_of(t, keep="forever").run()) == {"t": "reused"}
    assert reason(flow_of(t).run()).endswith("to 99")


def test_environment_variables_are_watched(monkeypatch):
    flow = flow_of(lambda: os.environ.get("REGION", "none"))
    flow.run()
    monkeypatch.setenv("UNRELATED", "x")
    assert states(flow.run()) == {"t": "reused"}
    monkeypatch.setenv("REGION", "north")
    assert flow.run()["t"] == "north"


def read_in_a_thread(path):
    found = []
    thread = threading.Thread(target=lambda: found.append(pd.read_parquet(path)))
    thread.start()
    thread.join()
    return int(found[0].n.sum())


@pytest.mark.parametrize(
    "fn",
    [
        read_in_a_thread,
        lambda path: pq.read_table(path)["n"][0].as_py(),
        lambda path: pl.read_parquet(f"./{path}")["n"][0],
        lambda path: pl.scan_parquet(path.strip()).collect()["n"][0],
    ],
)
def test_files_read_in_threads_and_in_c_are_watched(fn):
    for n in (1, 2):
        pd.DataFrame({"n": [n]}).to_parquet("t.parquet")
        assert flow_of(fn).run(params={"path": "t.parquet"})["t"] == n


def test_a_written_file_is_made_again_but_not_for_its_next_writer():
    flow = flownb.Flow("test")
    flow.task(lambda: Path("out").write_text("first"), name="first")
    flow.task(lambda: Path("out").write_text("second"), name="second", after="first")
    flow.run()
    assert set(states(flow.run()).values()) == {"reused"}
    Path("out").unlink()
    flow.run()
    assert Path("out").read_text() == "second"


def hidden_append(xs):
    return len(functools.reduce(list.__iadd__, [[9]], xs))


def open_append(xs):
    xs.append(9)
    return len(xs)


@pytest.mark.parametrize("changer", [open_append, hidden_append])
def test_a_change_in_place_is_seen_by_no_other_task(changer):
    flow = flownb.Flow("test")
    flow.task(lambda: [1], name="xs")
    flow.task(changer, name="changer")
    flow.task(lambda xs: list(xs), name="reader", after="changer")
    run = flow.run()
    assert (run["xs"], run["changer"], run["reader"]) == ([1], 2, [1])


def test_a_hidden_change_beside_a_reader_fails_and_names_both():
    both = threading.Barrier(2)
    flow = flownb.Flow("test")
    flow.task(lambda: [1], name="xs")
    flow.task(lambda xs: (hidden_append(xs), both.wait())[0], name="changer")
    flow.task(lambda xs: (both.wait(), len(xs))[1], name="reader")
    with pytest.raises(flownb.RunFailed) as failure:
        flow.run()
    assert all(word in str(failure.value) for word in ('"changer"', '"reader"', "`xs`"))
    assert flow.run("xs")["xs"] == [1]


def test_a_value_that_cannot_be_stored_still_flows():
    flow = flownb.Flow("test")
    flow.task(lambda: (n for n in range(3)), name="numbers")
    flow.task(lambda numbers: sum(numbers), name="total")
    for _ in range(2):
        run = flow.run()
        assert run["total"] == 3
        assert "generator, cannot be stored" in reason(run, "numbers")


def test_a_stopped_run_resumes_in_a_new_process_with_its_snapshot(script, server):
    code = """
        import sys, flownb
        from urllib.request import urlopen
        flow = flownb.Flow("prices")
        @flow.task
        def fetch(url): return urlopen(url).read().decode()
        @flow.task
        def post(fetch):
            if "stop" in sys.argv:
                run_ready.wait(); run.request_stop()
                if flownb.stop_requested(): return "half"
            return fetch
        import threading; run_ready = threading.Event()
        run = None
        run = flow.start(params={"url": sys.argv[1]}); run_ready.set(); run.wait()
        print(run.state, run["fetch"], any("Resuming" in note for note in run.progress.notes))
    """
    assert script(code, server.url, "stop") == "stopped 1 False"
    assert script(code, server.url) == "done 1 True"
    assert script(code, server.url) == "done 2 False"


def test_resuming_is_for_a_while_and_for_the_same_parameters(server, monkeypatch):
    flow = flownb.Flow("test")
    flow.task(lambda url: int(urlopen(url).read()), name="fetch")
    flow.task(lambda fetch: os.system("false") / 0, name="broken")

    def fetched(url=server.url, **options):
        return flow.start(params={"url": url}, **options).wait()["fetch"]

    assert [fetched(), fetched(), fetched(server.url + "other"), fetched(resume=False)] == [
        1,
        1,
        2,
        3,
    ]
    yesterday = "update unfinished set left_at = left_at - 86400, since = since - 86400"
    store = sys.modules["flownb.cache.store"].open_store(flow.folder)
    store.sql(yesterday)
    assert fetched(resume=True) == 3
    assert fetched() == 4


def test_an_edited_local_module_is_noticed_and_old_code_is_not_filed_under_it(script):
    code = """
        import sys, pathlib, flownb, helper
        if len(sys.argv) > 1: pathlib.Path("helper.py").write_text(sys.argv[1])
        flow = flownb.Flow("local")
        @flow.task
        def t(): return helper.f()
        run = flow.run(force="force" in sys.argv); print(run["t"], run.progress.rows["t"].state)
    """
    Path("helper.py").write_text("def f(): return 1")
    assert script(code) == "1 done"
    assert script(code, "def f(): return 22", "force") == "1 done"
    assert script(code) == "22 done"
    assert script(code) == "22 reused"


def test_a_worker_process_refuses_a_module_that_changed_on_disk(script):
    Path("helper.py").write_text("def f(): return 1")
    code = """
        import pathlib, flownb, helper
        pathlib.Path("helper.py").write_text("def f(): return 22")
        flow = flownb.Flow("local")
        flow.task(lambda: helper.f(), name="t", on="process")
        print(flow.start().wait().progress.rows["t"].reason)
    """
    assert "helper.py has changed since it was imported" in script(code)


def test_history_survives_and_holds_timings_and_logs():
    flow = flow_of(lambda: print("hello") or 1)
    flow.run()
    flow.run()
    assert list(flow.history().tasks) == ["1 done", "1 reused"]
    first = flow.history(-2)
    assert (first.state, first.output("t"), list(first.timings.attempts)) == (
        "done",
        "hello\n",
        [1],
    )


def test_each_partial_follows_the_file_that_its_number_names(tmp_path, monkeypatch):
    def read(number):
        with open(f"{number}.txt") as file:
            return file.read()

    monkeypatch.chdir(tmp_path)
    flow = flownb.Flow()
    for number in (1, 2):
        (tmp_path / f"{number}.txt").write_text("old")
        flow.task(partial(read, number), name=f"read{number}")
    flow.run()
    (tmp_path / "2.txt").write_text("newer")
    run = flow.run()
    assert (list(run.timings.state), run["read2"]) == (["reused", "done"], "newer")


def test_partials_of_one_function_differ_by_their_constants():
    def states_with(*constants):
        flow = flownb.Flow()
        for number, constant in enumerate(constants):
            flow.task(partial(lambda x: repr(x), constant), name=f"t{number}")
        run = flow.run()
        assert [run[f"t{n}"] for n in range(len(constants))] == list(map(repr, constants))
        return list(run.timings.state), reason(run, "t1")

    states_with(1, 1, 1, 0.0, "1")
    assert states_with(1, True, 1.0, -0.0, "1") == (
        ["reused", "done", "done", "done", "reused"],
        "its arguments changed",
    )


@pytest.mark.parametrize(
    ("selection", "also", "again"),
    [("cyclic", 0, "reused"), ("random", 0, "done"), ("cyclic", 1, "done")],
)
def test_only_a_seed_that_goes_unused_is_no_unseeded_draw(selection, also, again):
    def t():
        from sklearn.linear_model import Lasso

        frame = pd.DataFrame({"x": [0.0, 1.0]})
        frame = frame.sample(frac=1) if also else frame
        return Lasso(0.1, selection=selection).fit(frame, frame.x).coef_

    assert [states(flow_of(t).run())["t"] for _ in range(2)] == ["done", again]
