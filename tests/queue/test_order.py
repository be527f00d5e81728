import datetime as dt
import time

import numpy as np
import pandas as pd
import pytest

import flownb
from flownb.queue import inputs
from flownb.queue.errors import QueueError
from tests.queue.helpers import drain, events, numbered


def test_lowest_priority_number_first_then_first_in(make):
    queue = make()
    queue.add(numbered(5), priority=[1, 0, -1, 1, 0])
    queue.get(4).update(priority=-5)
    assert drain(queue) == [3, 2, 1, 4, 0]


@pytest.mark.parametrize(("ageing", "order"), [(None, [1, 0, 2]), ("10m", [0, 1, 2])])
def test_ageing_lets_an_old_item_overtake(make, clock, ageing, order):
    queue = make(ageing=ageing)
    queue.add({"n": 0}, priority=3)
    clock.wait(31 * 60)
    queue.add(numbered(2, 1), priority=[0, 3])
    assert drain(queue) == order


def test_ageing_can_be_turned_on_and_off_later(make, clock):
    queue = make()
    queue.add({"n": 0}, priority=1)
    clock.wait(61)
    queue.add({"n": 1})
    for ageing, first in ("1m", 0), (0, 1):
        make(ageing=ageing)
        item = queue.next()
        assert item.data["n"] == first
        item.release()


def test_an_item_is_not_given_out_before_its_time(make, clock):
    queue = make()
    queue.add(numbered(2), not_before=["1h", None])
    item = queue.next()
    item.defer("2h")
    assert queue.next() is None
    clock.wait(3600)
    assert drain(queue) == [0]
    clock.wait(3600)
    assert queue.next().attempt == 1
    assert events(queue, 2) == ["added", "claimed", "deferred", "due", "claimed"]


TAGS = [["vip"], ["vip", "test"], [], ["region:eu"], ["region:us", "vip"], ["a;b*", "-x", "[1]?"]]


@pytest.mark.parametrize(
    ("wanted", "matching"),
    [
        ("", [0, 1, 2, 3, 4, 5]),
        ("vip", [0, 1, 4]),
        (" +vip ; -test;", [0, 4]),
        ("-vip", [2, 3, 5]),
        ("+region:*", [3, 4]),
        ("+*i*;-*:us", [0, 1, 3]),
        ("-*", [2]),
        ("+VIP", []),
        ("+v_p", []),
        ("+v%", []),
        (r"+a\;b\*;+\-x;+[1]?", [5]),
        (["+a;b*"], [5]),
    ],
)
def test_filters_agree_in_claims_and_reports(make, wanted, matching):
    queue = make()
    queue.add(numbered(6), tags=TAGS)
    assert [row["n"] for row in queue.items(tags=wanted)["data"]] == matching
    assert queue.report(tags=wanted).loc["pending", "items"] == len(matching)
    assert queue.history(tags=wanted)["item"].dropna().tolist() == [n + 1 for n in matching]
    assert drain(queue, wanted) == matching


@pytest.mark.parametrize("wanted", ["+", "+a;;-b", "+-a", "+a -b", "+a,-b", "a\\", ";a", 5, [""]])
def test_a_malformed_filter_is_refused(wanted):
    queue = flownb.Queue("jobs")
    queue.add({})
    for use in queue.next, queue.counts, lambda tags: queue.work(print, tags=tags):
        with pytest.raises(QueueError, match="filter"):
            use(wanted)
    assert queue.counts()["pending"] == 1


def test_a_filtered_claim_sees_what_others_change_meanwhile(make):
    queue, other = make(), make()
    queue.add(numbered(200), tags=lambda row: ["vip", f"customer {row['n']}"])
    assert queue.next("+vip").data["n"] == 0
    other.add({"n": -1}, priority=-1, tags=["vip", "new"])
    other.get(2).untag("vip")
    other.get(150).update(priority=-2)
    assert other.next().data["n"] == 149
    assert drain(queue, "+vip") == [-1, *range(2, 149), *range(150, 200)]


def test_a_filter_of_many_lines_finds_items_far_from_the_front(make):
    queue = make(fsync=False)
    queue.add(numbered(700), tags=lambda row: [f"vip {row['n']}"] if row["n"] % 600 < 70 else [])
    assert drain(queue, "+vip *") == [*range(70), *range(600, 670)]


def test_tags_are_added_removed_and_replaced(make):
    queue = make()
    queue.add({}, tags=["a", "b"])
    item = queue.next()
    queue.get(item.id).tag("from an operator")
    item.untag("a")
    assert item.tags == ["b", "from an operator"]
    item.update(tags=["c"])
    item.complete(tags=["closed"])
    assert queue.get(item.id).tags == ["c", "closed"]


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="needs tzset")
def test_a_time_with_no_zone_is_local_whatever_its_type(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        text = "2027-01-02 09:00"
        kinds = (str, dt.datetime.fromisoformat, pd.Timestamp, np.datetime64)
        found = {inputs.time_spec("it", kind(text)) for kind in kinds}
    time.tzset()
    assert found == {(dt.datetime(2027, 1, 2, tzinfo=dt.UTC).timestamp(), False)}
