import time
from functools import partial

import pytest

import flownb
from flownb import FlowError, what_if
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.flow.run import RunRecord


def one_at_a_time(*tasks):
    """The record of a run of (node, seconds) pairs."""
    events, now = [ev.Opened(0, "", "f", 1, 0), ev.Planned(0, "", [n for n, _ in tasks])], 0
    for node, seconds in tasks:
        events.append(ev.Started(now, node.name, 1, "thread"))
        events.append(ev.Ended(now := now + seconds, node.name, "done"))
    return RunRecord([*events, ev.Closed(now, "", "done")])


def test_it_follows_the_schedulers_own_order():
    short = [(Node(name, place), 1) for place, name in enumerate("abcd")]
    found = what_if(one_at_a_time(*short, (Node("long", 4), 4), (Node("z", 5, needs=("long",)), 1)))
    assert list(found.totals.values()) == [9, 7, 6, 6, 5, 5, 5, 5]
    assert (found.bound, found.enough) == (5, 5)
    assert "Prediction" in found._repr_html_() and len(found.table) == 8


@pytest.mark.parametrize(
    "options, totals",
    [
        ({"uses": (("excel", 1),)}, [3, 3, 3]),
        ({"lane": "sync"}, [3, 3, 3]),
        ({"lane": "async"}, [3, 1, 1]),
        ({"lane": "process"}, [3, 2, 1]),
    ],
)
def test_lanes_and_resources_count(options, totals):
    run = one_at_a_time(*[(Node(name, **options), 1) for name in "abc"])
    assert list(what_if(run, 3).totals.values()) == totals


def test_it_is_within_a_tenth_of_real_runs():
    flow = flownb.Flow(store=None)
    flow.task(lambda: time.sleep(0.2) or [0.3, 0.2, 0.4, 0.3], name="pauses")
    flow.task(lambda seconds: time.sleep(seconds), name="pages", each="pauses")
    flow.task(partial(time.sleep, 0.5), name="rates", needs=[])
    flow.task(lambda pages, rates: time.sleep(0.4), name="report")
    runs = {workers: flow.start(workers=workers) for workers in (1, 2, 3, 5)}
    found = what_if(runs[1].wait())
    for workers, run in runs.items():
        assert found[workers] == pytest.approx(run.wait().progress.now, rel=0.1)
    assert found.bound == pytest.approx(found[8])


def test_a_run_from_the_history_and_one_in_which_nothing_ran():
    flow = flownb.Flow()
    flow.task(lambda: 1, name="one")
    first = flow.run()
    assert what_if(flow.history(-1)).bound == pytest.approx(what_if(first).bound, abs=1e-3)
    with pytest.raises(FlowError, match="no task ran"):
        what_if(flow.run())
    with pytest.raises(FlowError, match="is not a run"):
        what_if(flow)
    with pytest.raises(FlowError, match="at most 64"):
        what_if(first, 65)
