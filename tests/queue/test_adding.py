import datetime as dt
import multiprocessing
import os
import pickle
import subprocess
import sys
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flownb
from flownb.queue import codec
from flownb.queue.errors import DuplicateKey, QueueError
from tests.queue.helpers import drain, numbered

VALUES = [
    *(
        None,
        True,
        2**80,
        -0.0,
        float("nan"),
        float("inf"),
        "",
        "東京 مرحبا 🙂",
        "\0\ud800",
        b"\xff",
    ),
    *(pd.NA, pd.NaT, Decimal("1.10"), UUID(int=7), (1, (2, [3])), {1: "a", (2, 3): None}),
    *({"$": "float", "v": "1"}, '"$"', "},\n{"),
    *(dt.date(2027, 1, 2), dt.time(9, 30), dt.timedelta(-1, 2, 3), dt.datetime(2027, 1, 2, 3)),
    dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    dt.datetime(2027, 1, 2, tzinfo=dt.UTC),
    pd.Timestamp("2027-01-02 03:04:05.123456789", tz="Asia/Tokyo"),
    *(pd.Timestamp("2027-01-02"), pd.Timedelta("1ns"), np.datetime64("2027-01-02")),
    *(np.int8(-3), np.uint64(2**64 - 1), np.float32(0.1), np.float64("nan"), np.bool_(True)),
    *(np.str_("x"), np.timedelta64("NaT", "s"), np.array([[1.5, np.nan]])),
]


def test_values_come_back_as_they_went_in(make):
    queue = make()
    for value, id in zip(VALUES, queue.add({"v": value} for value in VALUES), strict=True):
        item = queue.next()
        item.complete([value])
        for back in item.data["v"], queue.get(id).result[0]:
            assert (type(back), repr(back)) == (type(value), repr(value))


TEXT = st.text('{}",:\n\\$\0aé%s', max_size=6)
NAME = TEXT.filter(lambda name: name != "$")
CELL = TEXT | st.integers() | st.floats() | st.none() | st.just("NaN") | st.dates()


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(NAME, st.lists(CELL, min_size=3, max_size=3)))
def test_encoding_by_column_gives_the_same_bytes(columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    assert codec.encode_columns(columns) == [codec.encode(row) for row in rows]


@pytest.mark.parametrize("zone", [None, "UTC", "Europe/Paris", "+05:30"])
@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_a_column_of_times_comes_back_as_it_was(zone, unit):
    times = ["1900-01-01", "2027-10-31 00:30:00.123456789", "2027-10-31 01:30", None]
    column = pd.Series(pd.to_datetime(times, format="ISO8601", utc=True))
    column = column.dt.tz_convert(zone).dt.as_unit(unit)
    back = [codec.decode(row)["t"] for row in codec.encode_columns({"t": column})]
    assert list(map(repr, back)) == list(map(repr, column))
    assert back[0].unit == unit


def test_a_frame_comes_back_equal(make):
    frame = pd.DataFrame(
        {
            "when": pd.to_datetime(["2027-01-02 09:00", None]).tz_localize("Europe/Paris"),
            "price": [1.5, np.nan],
            "count": pd.array([1, None], "Int64"),
            "name": ["Ærø", None],
        },
        index=pd.Index([7, 8], name="number"),
    )
    queue = make(key="number")
    assert queue.add(frame) == [1, 2]
    rows = queue.items()["data"].tolist()
    assert rows[1]["count"] is pd.NA
    back = pd.DataFrame(rows).astype({"count": "Int64"}).set_index("number")
    pd.testing.assert_frame_equal(back, frame, check_index_type=False)
    assert queue.items()["key"].tolist() == [7, 8]


def test_options_are_for_all_rows_or_for_each(make, clock):
    queue, frame = make(), pd.DataFrame({"n": [0, 1], "urgency": [5, np.nan]})
    queue.add(frame, priority=2, tags=["a", "b"], status="new", deadline="1h")
    queue.add(
        frame,
        priority=frame["urgency"],
        tags=[["a"], []],
        status=lambda row: f"row {row['n']}",
        not_before=[None, "10m"],
    )
    items = queue.items()
    assert items["priority"].tolist() == [2, 2, 5, 0]
    assert items["tags"].tolist() == [["a", "b"], ["a", "b"], ["a"], []]
    assert items["status"].tolist() == ["new", "new", "row 0", "row 1"]
    assert items["state"].tolist() == ["pending"] * 3 + ["deferred"]
    assert items["due"][3].timestamp() == clock.now + 600
    assert queue.get(1).deadline.timestamp() == clock.now + 3600


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"n": 1}, {"n": 2, "tools": {1}}], {}, r"row 1, column 'tools', holds .* set"),
        ([{"n": 1}, {"n": 2, "scan": "x" * 1_000_001}], {}, r"row 1, column 'scan', .* 1,000,000"),
        ([{"n": 1}, {"m": 2}], {}, "row 1 .* and not the key column 'n'"),
        ([{"n": 1}, {"n": np.nan}], {}, "row 1 .* is empty in the key column 'n'"),
        ([{"n": 1}, 2], {}, "row 1 is a int"),
        ("text", {}, "dicts or a DataFrame"),
        (pd.DataFrame([[1, 2]], columns=["n", "n"]), {}, "two columns named 'n'"),
        (numbered(2), {"priority": [1]}, "1 values for 2 rows"),
        (numbered(2), {"priority": [1, "high"]}, "row 1: a priority must be a whole number"),
        (numbered(2), {"priority": 1.5}, "whole number"),
        (pd.DataFrame(numbered(2)), {"priority": pd.Series([1, 2], [1, 0])}, "another index"),
        (numbered(2), {"tags": ["a\0"]}, "cannot store"),
        (numbered(2), {"tags": [""]}, "not empty"),
        (numbered(2), {"deadline": "soon"}, "a deadline must be"),
        (numbered(2), {"not_before": 1.9e12}, "`not_before` must be"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_added(rows, options, message):
    queue = flownb.Queue("jobs", key="n")
    with pytest.raises(QueueError, match=message):
        queue.add(rows, **options)
    assert queue.items().empty


def test_a_row_that_contains_itself_is_refused():
    row = {}
    row["me"] = row
    with pytest.raises(QueueError, match=r"row 0, column 'me', .* contains itself"):
        flownb.Queue("jobs").add(row)


def test_a_key_is_unique_among_unfinished_items(make):
    queue = make(key="n")
    queue.add(numbered(2))
    for again in 1, 1.0, np.int64(1):
        with pytest.raises(DuplicateKey, match=r"row 1 .* has the key .*1.* so has item 2"):
            queue.add([{"n": 9}, {"n": again}])
    with pytest.raises(DuplicateKey, match="so has row 0"):
        queue.add([{"n": 9}, {"n": 9}])
    assert queue.add({"n": "1"}) == [3]
    queue.next().fail("no")
    assert queue.add({"n": 0}) == [4]
    with pytest.raises(DuplicateKey, match=r"item 1 .* same key as item 4"):
        queue.retry()


def test_a_key_may_have_several_columns(make):
    queue = make(key=["day", "n"])
    queue.add([{"day": "mon", "n": 1}, {"day": "tue", "n": 1}])
    assert queue.next().key == ("mon", 1)


def test_settings_are_stored_for_those_who_give_only_the_name(make):
    make(key="n", max_attempts=1).add({"n": 1})
    item = make().next()
    item.fail("broken", retry=True)
    assert (item.key, item.state) == (1, "failed")
    with pytest.raises(QueueError, match="has the key n"):
        make(key="other")


def test_a_batch_is_fetched_and_added_once(make):
    queue, calls = make(), []

    def fetch():
        calls.append(1)
        return numbered(3)

    assert queue.add_once(dt.date(2027, 1, 2), fetch, tags="new") == [1, 2, 3]
    assert queue.add_once("other", numbered(2, 10)) == [4, 5]
    assert queue.add_once("nothing", []) == []
    assert drain(queue, batch="other") == [10, 11]
    assert queue.work(lambda item: None, batch_name="2027-01-02").completed == 3
    assert queue.report("batch")["completed"].to_dict() == {"2027-01-02": 3, "other": 2}
    queue.purge(0)
    assert make().add_once("2027-01-02", fetch) == [1, 2, 3]
    assert queue.add_once("nothing", fetch) == []
    assert (calls, len(queue.items())) == ([1], 0)
    assert queue.add({}) == [6]


def test_a_batch_that_breaks_half_way_adds_nothing(make):
    def broken():
        yield {"n": 0}
        raise ConnectionError

    async def fetch():
        return numbered(2)

    queue = make()
    with pytest.raises(ConnectionError):
        queue.add_once("today", broken)
    assert queue.add_once("today", fetch) == [1, 2]


RACER = """
import sys, flownb
def fetch():
    print("fetched")
    return [{"n": n} for n in range(500)]
print("ready", flush=True); input()
ids = flownb.Queue("jobs", key="n", url=sys.argv[1] or None).add_once("today", fetch)
assert ids == list(range(1, 501))
"""


def test_racing_processes_create_the_queue_and_fetch_a_batch_once(make, url):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", RACER, url or ""], **pipes) for _ in range(4)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert "".join(racer.communicate()[0] for racer in racers) == "fetched\n"
    assert [racer.returncode for racer in racers] == [0] * 4
    assert make().counts()["pending"] == 500


@pytest.mark.parametrize("text", ["'; drop table items; --", '100% "sure" %s ? {x}', "../../東京"])
def test_names_tags_and_statuses_stay_text(make, url, text, tmp_path):
    queue, other = make(text), make(text.upper() + "x")
    queue.add({"n": 0})
    queue.add_once(text, {"n": 1}, tags=text, status=text)
    assert queue.items(tags=[f"+{text}"], batch=text, status=text)["id"].tolist() == [2]
    assert queue.report("tag").loc[text, "pending"] == 1
    listed = flownb.Queue.list_all(url=url).set_index("name")["pending"].to_dict()
    assert listed == {text: 2, other.name: 0}
    assert {path.name for path in tmp_path.iterdir()} <= {"store"}


def test_a_pickled_queue_is_the_same_queue(make):
    queue = make(key="n")
    pickle.loads(pickle.dumps(queue)).add({"n": 1})
    assert queue.next().key == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_a_connection_of_its_own(make):
    queue = make()
    queue.add({"n": 0})
    child = multiprocessing.get_context("fork").Process(target=queue.add, args=({"n": 1},))
    child.start()
    queue.add({"n": 2})
    child.join()
    assert sorted(drain(queue)) == [0, 1, 2]
    assert f"process {child.pid}" in queue.history()["worker"].tolist()


def test_a_scratch_store_is_private_and_apart(tmp_path):
    flownb.Queue("jobs", store=tmp_path / "scratch").add({})
    assert flownb.Queue.list_all().empty
    assert flownb.Queue.list_all(store=tmp_path / "scratch")["pending"].tolist() == [1]
    if os.name == "posix":
        assert not any(p.stat().st_mode & 0o077 for p in (tmp_path / "scratch").rglob("*.db*"))


def test_many_ids_are_a_list_that_shows_briefly():
    from IPython.lib.pretty import pretty

    queue = flownb.Queue("jobs")
    for _ in range(2):
        ids = queue.add_once("day", numbered(2000))
        assert ids == list(range(1, 2001))
        assert pretty(ids) == "<2,000 ids: 1, 2, …, 2000>"
    assert pretty(queue.add({})) == "[2001]"


def test_a_missing_key_column_is_told_from_those_that_are_there():
    with pytest.raises(QueueError, match="has the columns 'n;amount', and not the key column 'n'"):
        flownb.Queue("jobs", key="n").add(pd.DataFrame({"n;amount": ["1;5"]}))


def test_the_queue_goes_on_after_a_large_load_whether_or_not_it_is_refused(make, monkeypatch):
    monkeypatch.setattr("flownb.queue.transitions._LARGE_CACHE_THRESHOLD", 1)
    queue = make(key="n")
    queue.add(numbered(2))
    with pytest.raises(DuplicateKey):
        queue.add(numbered(2, start=1))
    assert drain(queue) == [0, 1]
