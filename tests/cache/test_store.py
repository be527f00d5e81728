"""The store under damage, secrets, limits and company."""

import os
import stat
import threading
from pathlib import Path

import apsw
import numpy as np
import pytest

import flownb
from flownb.cache.store import open_store


def big_flow(name="test", **options):
    flow = flownb.Flow(name, **options)
    flow.task(lambda: np.arange(100_000), name="numbers")
    flow.task(lambda numbers, by=1: int(numbers.sum()) * by, name="total")
    return flow


def value_files(flow):
    return list((flow.folder / "values").iterdir())


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [Path.unlink, lambda p: os.truncate(p, 100), flip])
@pytest.mark.parametrize("read_by", ["a task", "the caller"])
def test_a_damaged_value_is_recomputed(damage, read_by):
    flow = big_flow()
    flow.run()
    damage(*value_files(flow))
    if read_by == "a task":
        assert flow.run(params={"by": 2})["total"] == 9_999_900_000
    else:
        assert flow.run()["numbers"].sum() == 4_999_950_000


def test_a_damaged_row_is_recomputed():
    flow = big_flow()
    flow.run()
    open_store(flow.folder).sql("update results set inline = x'0102' where task = 'total'")
    assert flow.run()["total"] == 4_999_950_000


def test_reused_values_load_only_when_needed(monkeypatch):
    flow = big_flow()
    flow.run()
    store, loads = open_store(flow.folder), []
    load = store.load
    monkeypatch.setattr(store, "load", lambda *args: loads.append(1) or load(*args))
    assert (flow.run()["total"], len(loads)) == (4_999_950_000, 1)


def test_the_store_is_private_and_ignored_by_git():
    flow = big_flow()
    flow.run()
    assert (flow.folder / ".gitignore").read_text() == "*\n"
    for path in [flow.folder, flow.folder / "results.db", *value_files(flow)]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_a_store_from_a_newer_release_is_refused_untouched():
    Path("newer").mkdir()
    db = apsw.Connection("newer/results.db")
    db.execute("create table later(x); pragma user_version = 99")
    db.close()
    before = Path("newer/results.db").read_bytes()
    with pytest.raises(flownb.FlowError, match="newer flownb"):
        big_flow(store="newer").run()
    assert Path("newer/results.db").read_bytes() == before


def test_a_folder_that_cannot_be_written_is_named():
    Path("file").write_text("")
    with pytest.raises(flownb.FlowError, match=r"cannot write to the store at .*file/store"):
        big_flow(store="file/store").run()


def test_a_full_disk_is_named_and_loses_no_earlier_result(script):
    code = """
        import resource, signal, sys, flownb
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]), -1))
        flow = flownb.Flow("full")
        flow.task(lambda: 1, name="small")
        flow.task(lambda small: bytes(3_000_000), name="large")
        for row in flow.start().wait().progress.tasks(): print(row.state, row.error)
    """
    small, large = script(code, 1_000_000).splitlines()
    assert small == "done "
    assert large.startswith(f"failed cannot use the store at {os.environ['FLOWNB_STORE']}")
    assert script(code, -1).split() == ["reused", "done"]


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "wrap", [str, lambda s: {"deep": [s] * 9000}, lambda s: np.array([s] * 9000)]
)
def test_a_secret_from_the_environment_is_neither_stored_in_clear_nor_logged(wrap, monkeypatch):
    monkeypatch.setenv("SHOP_API_TOKEN", "hunter2-hunter2")
    flow = flownb.Flow("test")
    flow.task(
        lambda: print(os.environ["SHOP_API_TOKEN"]) or wrap(os.environ["SHOP_API_TOKEN"]), name="t"
    )
    run = flow.run()
    assert "hunter2" in str(run["t"])
    again = flow.run()
    assert (again.progress.rows["t"].state, str(again["t"])) == ("reused", str(run["t"]))
    assert run.output("t") == flow.history(-1).output("t") == "[SHOP_API_TOKEN]\n"
    assert b"hunter2" not in everything_in(flow.folder)


def test_results_and_logs_are_encrypted_under_the_secret(monkeypatch):
    monkeypatch.setenv("FLOWNB_SECRET", "correct horse")
    flow = flownb.Flow("test")
    flow.task(lambda: print("MARKER") or "MARKER", name="small")
    flow.task(lambda: np.array([b"MARKER"] * 99_999), name="large")
    flow.run()
    again = flow.run()
    assert (again["small"], again["large"][5], flow.history(1).output("small")) == (
        "MARKER",
        b"MARKER",
        "MARKER\n",
    )
    assert b"MARKER" not in everything_in(flow.folder)
    for secret, message in (("wrong horse", "not the right one"), ("", "not set")):
        monkeypatch.setenv("FLOWNB_SECRET", secret)
        with pytest.raises(flownb.RunFailed, match=message):
            flow.run()


def test_the_cap_evicts_the_least_recently_used(monkeypatch):
    monkeypatch.setenv("FLOWNB_STORE_CAP", "2.5MB")
    flows = [big_flow("pinned", keep="forever"), *map(big_flow, "abc")]
    for flow in flows:
        flow.run()
    assert ["numbers ←" in flow.why() for flow in flows] == [False, True, False, False]


def test_clean_spares_history_and_unfinished_runs():
    done, failed = big_flow("done"), big_flow("failed")
    failed.task(lambda total: 1 / 0, name="broken")
    done.run()
    failed.start().wait()
    assert (done.clean()[0], failed.clean()[0]) == (2, 0)
    assert (len(done.history()), len(value_files(done))) == (1, 1)


def test_a_second_run_of_one_flow_is_refused_and_names_the_holder():
    gate = threading.Event()
    flow = flownb.Flow("test")
    flow.task(lambda day: day == 2 or gate.wait(), name="t")
    first = flow.start(params={"day": 1})
    with pytest.raises(flownb.FlowError, match=f"already being run.*process {os.getpid()}"):
        flow.run(params={"day": 1})
    assert flow.run(params={"day": 2}).state == "done"
    gate.set()
    assert first.wait().state == "done"


def test_a_run_is_found_by_the_number_that_the_table_gives():
    flow = flownb.Flow("test")
    flow.task(lambda: 1, name="one")
    flow.run()
    assert list(flow.history(flow.history().index.to_numpy()[0]).timings.task) == ["one"]


def test_a_buffer_that_is_stored_already_takes_no_more_room(tmp_path):
    flow = flownb.Flow(store=tmp_path / "shared")
    flow.task(lambda: {"a": np.arange(500_000.0)}, name="one")
    flow.task(lambda one: one | {"b": -one["a"]}, name="two")
    flow.run()
    sizes = {(s := path.stat()).st_ino: s.st_size for path in (flow.folder / "values").iterdir()}
    assert 8e6 < sum(sizes.values()) < 8.1e6
    assert flow.clean("one")[1] < 1e5
    run = flow.run("two")
    assert (run.summary(), run["two"]["a"][-1]) == ("1 done, 1 reused", 499_999)
