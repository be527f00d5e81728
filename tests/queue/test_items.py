import asyncio
import pickle
import socket

import pytest

import flownb
from flownb.queue.errors import QueueError
from tests.queue.helpers import drain, events, numbered


def test_a_system_failure_backs_off_until_its_attempts_are_used(make, clock):
    queue = make(max_attempts=3, backoff=10)
    queue.add({"n": 0})
    for attempt, longest in (1, 10), (2, 20):
        item = queue.next()
        assert item.attempt == attempt
        item.fail("timed out", retry=True)
        clock.wait(longest / 2 - 0.01)
        assert queue.next() is None
        clock.wait(longest / 2 + 0.02)
    queue.next().fail("timed out again", retry=True)
    item = queue.get(1)
    assert (item.state, item.error, item.tags) == (
        "failed",
        "timed out again",
        ["System Exception"],
    )
    assert queue.history(1)["error"].dropna().tolist() == ["timed out"] * 2 + ["timed out again"]


def test_retry_brings_failed_items_back_where_they_were(make):
    queue = make()
    queue.add(numbered(3), tags=[["a"], ["b"], ["b"]], status="02 checked")
    while item := queue.next():
        item.fail("no such customer")
    assert queue.get(1).tags == ["Business Exception", "a"]
    assert queue.retry(1) == [1]
    assert queue.retry(tags="+b", restart=True) == [2, 3]
    assert queue.items()["status"].tolist() == ["02 checked", "", ""]
    item = queue.next()
    assert (item.attempt, item.tags) == (1, ["a"])
    assert queue.work(lambda item: None).completed == 2
    assert queue.get(2).error is None
    with pytest.raises(QueueError, match=r"item 2 .* is completed"):
        queue.retry([2])
    with pytest.raises(QueueError, match="no item 9"):
        queue.retry([9])


def test_a_worker_that_lost_its_lease_cannot_touch_the_item(make, clock):
    queue = make(lease=30)
    queue.add({"n": 0})
    slow = queue.next()
    clock.wait(29)
    slow.renew()
    clock.wait(29)
    assert queue.next() is None
    clock.wait(2)
    with pytest.raises(flownb.LeaseLost):
        slow.renew()
    new = make().next()
    for change in (
        lambda: slow.complete("stale"),
        lambda: slow.fail("stale"),
        lambda: slow.update(status="stale"),
        lambda: slow.defer(1),
        slow.release,
        slow.renew,
    ):
        with pytest.raises(flownb.LeaseLost):
            change()
    new.complete("fresh")
    assert (queue.get(1).result, new.attempt) == ("fresh", 2)
    assert events(queue, 1) == ["added", "claimed", "expired", "claimed", "completed"]


def test_an_item_that_is_always_abandoned_ends_as_failed(make, clock):
    queue = make(max_attempts=2)
    queue.add({})
    while queue.next():
        clock.wait(61)
    item = queue.get(1)
    assert (item.state, item.attempt, item.tags) == ("failed", 2, ["System Exception"])
    assert "lease ran out" in item.error


def test_an_operator_may_settle_only_what_nobody_holds(make):
    queue = make()
    queue.add(numbered(2))
    held = queue.next()
    with pytest.raises(flownb.LeaseLost, match="held by a worker"):
        queue.get(held.id).complete()
    queue.get(2).fail("withdrawn")
    queue.get(2).update(data={"n": 5})
    held.complete()
    with pytest.raises(QueueError, match="already completed"):
        held.complete()
    queue.retry()
    assert drain(queue) == [5]


def test_data_may_change_but_not_its_key(make):
    queue = make(key="n")
    queue.add({"n": 1})
    item = queue.next()
    item.data["n"] = 2
    with pytest.raises(QueueError, match="must keep its key"):
        item.update(data=item.data)
    assert queue.get(1).data == {"n": 1}


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_retry_goes_on_from_the_step_that_failed(make, asynchronous):
    queue, calls = make(backoff=0), []
    queue.add({})

    def step(number):
        def plain(item):
            calls.append(number)
            if number == 5 and item.attempt == 1:
                raise TimeoutError
            item.data["total"] = item.data.get("total", 0) + number
            return item.data["total"]

        async def waiting(item):
            await asyncio.sleep(0)
            return plain(item)

        return waiting if asynchronous and number % 2 else plain

    steps = {f"{number:02}": step(number) for number in range(1, 8)}
    queue.work(lambda item: item.steps(steps))
    assert calls == [1, 2, 3, 4, 5, 5, 6, 7]
    item = queue.get(1)
    assert (item.status, item.result, item.tags) == ("07", 28, [])


def test_history_says_when_and_by_whom(make, clock):
    queue = make()
    queue.add({})
    clock.wait(5)
    queue.work(lambda item: item.update(status="01 read"))
    queue.pause()
    story = queue.history(1)
    assert story["event"].tolist() == ["added", "claimed", "updated", "completed"]
    assert story["state"].tolist() == ["pending", "locked", "locked", "completed"]
    assert [clock.now - time.timestamp() for time in story["time"]] == [5, 0, 0, 0]
    assert set(story["host"]) == {socket.gethostname()}
    assert story["worker"].str.startswith("worker 1 in process").tolist() == [0, 1, 1, 1]
    assert "paused" in events(queue, None)


def test_history_keeps_its_order_when_the_clock_goes_back(make, clock):
    queue = make()
    queue.add({})
    clock.wait(-5)
    queue.next().fail("no")
    queue.retry()
    clock.wait(-5)
    queue.work(lambda item: None)
    assert events(queue, 1) == ["added", "claimed", "failed", "retried", "claimed", "completed"]


def test_purge_deletes_only_what_finished_long_ago(make, clock):
    queue = make()
    queue.add(numbered(4))
    queue.next().complete()
    queue.next().fail("no")
    clock.wait(91 * 86400)
    queue.next().complete()
    assert queue.purge(older_than="90d") == 2
    assert queue.items()["id"].tolist() == [3, 4]
    assert queue.history(1).empty
    assert queue.history().query("event == 'purged'")["status"].tolist() == ["2 items"]
    with pytest.raises(QueueError, match="no item 1"):
        queue.get(1)


def test_an_item_in_hand_is_completed_after_the_settings_have_changed(make):
    worker, operator = make(), make()
    worker.add({"n": 1})
    item = worker.next()
    operator.pause()
    item.complete("paid")
    assert (item.state, operator.get(1).result) == ("completed", "paid")


def test_a_queue_that_was_pickled_claims_at_its_first_use(make):
    queue = make()
    queue.add({"n": 1})
    with pickle.loads(pickle.dumps(queue)) as copy:
        assert copy.next().data == {"n": 1}
