import time

import pytest

from flownb import Flow
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.engine.reasons import Code
from flownb.views import markup, text
from flownb.views.diagnosis import diagnose
from tests.views.logs import fold, ran


def test_threads_that_shared_one_cpu():
    progress = fold("abc", ran("a", 0, 2, 1.0), ran("b", 0, 2, 0.95), ran("c", 0, 2, 0.02))
    assert diagnose(progress) == [
        'The threads of "a" and "b" took turns on the GIL, with 1.97 s of CPU in 2.00 s: '
        "try the process lane."
    ]
    assert "took turns" in markup.timings(progress)
    assert "took turns" in text.timings(progress)


@pytest.mark.parametrize(
    "events",
    [
        pytest.param(ran("a", 0, 2, 0.05) + ran("b", 0, 2, 0.05), id="waiting"),
        pytest.param(ran("a", 0, 2, 1.9) + ran("b", 0, 2, 1.9), id="released the GIL"),
        pytest.param(ran("a", 0, 1, 0.7) + ran("b", 1, 2, 0.7), id="one after the other"),
        pytest.param(ran("a", 0, 2, 1.9) + ran("b", 0, 2, 0.05), id="only one computes"),
    ],
)
def test_threads_that_did_not_compete(events):
    assert diagnose(fold("ab", events)) == []


@pytest.mark.parametrize("workers", [None, 1])
def test_a_sync_task_holds_up_only_those_that_could_have_started(workers):
    nodes = [Node("s", lane="sync"), *"abc", Node("next", needs=("s",))]
    later = [ran(name, 1, 2) for name in ("a", "b", "c", "next")]
    found = diagnose(fold(nodes, ran("s", 0, 1), *later, workers=workers))
    expected = ['The sync task "s" held up 3 others ("a", "b" and "c")'] if workers is None else []
    assert [sentence.split(":")[0] for sentence in found] == expected


def test_waiting_for_a_resource():
    later = ran("b", 1, 2, queued_for="excel") + ran("c", 2, 3, queued_for="excel")
    assert diagnose(fold("abc", ran("a", 0, 1), later)) == [
        '"b" and "c" waited up to 2.00 s for `excel`.'
    ]


def test_a_coroutine_that_blocks_the_loop():
    flow = Flow(store=None)

    @flow.task
    async def careless():
        time.sleep(0.15)

    (sentence,) = diagnose(flow.run().progress)
    assert sentence.startswith('The coroutine "careless" blocked the event loop for')


def test_a_task_that_has_to_be_sync_gets_no_advice_that_would_not_work():
    note = ev.Noted(0, "a", Code.MOVED_TO_SYNC(Code.THREAD_BOUND("connection")))
    (said,) = diagnose(fold([Node("a", lane="sync"), "b"], note, ran("a", 0, 1), ran("b", 1, 2)))
    assert said.endswith("It has to be sync: a connection works only on its own thread.")


def test_a_process_that_was_slow_to_start_was_not_held_up_by_a_later_sync_task():
    nodes = [Node("a", lane="process"), Node("b", lane="sync")]
    assert diagnose(fold(nodes, ran("a", 0.6, 1), ran("b", 0, 0.7))) == []
