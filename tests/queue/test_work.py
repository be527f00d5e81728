import asyncio
import os
import signal
import threading

import pytest

import flownb
from flownb.engine.context import observer
from flownb.engine.events import Counted
from flownb.queue.errors import Outage, QueueError
from tests.queue.helpers import events, eventually, numbered

KILL = getattr(signal, "SIGKILL", signal.SIGTERM)


def double(item):
    return item.data["n"] * 2


async def double_later(item):
    await asyncio.sleep(0)
    return double(item)


@pytest.mark.parametrize(
    ("handler", "options"),
    [
        (double, {"workers": 4}),
        (double, {"on": "sync"}),
        (double, {"workers": 3, "batch": 7}),
        (double_later, {"workers": 4}),
        (double_later, {"on": "thread"}),
        (lambda item: item.data["n"] * 2, {"on": "process", "workers": 2}),
    ],
)
def test_every_item_is_worked_once(make, handler, options):
    queue = make()
    queue.add(numbered(60))
    worked = queue.work(handler, **options)
    assert (worked.completed, worked.failed, worked.left) == (60, 0, 0)
    assert queue.items()["result"].tolist() == list(range(0, 120, 2))
    assert (queue.history()["event"] == "claimed").sum() == 60


def test_workers_may_run_on_dask():
    distributed = pytest.importorskip("distributed")
    queue = flownb.Queue("jobs")
    queue.add(numbered(10))
    with distributed.Client(processes=False, threads_per_worker=2, dashboard_address=None):
        assert queue.work(lambda item: item.id, on="dask", workers=2).completed == 10


def test_workers_overlap_and_stay_for_items_that_a_handler_adds(make):
    queue, together = make(), threading.Barrier(3, timeout=30)
    queue.add({"n": 0})

    def handler(item):
        return together.wait() if item.data["n"] else queue.add(numbered(3, 1))

    assert queue.work(handler, workers=3).completed == 4


def test_one_bad_item_never_stops_the_rest(make):
    queue = make(backoff=0.01)
    queue.add(numbered(8))

    class Unprintable(Exception):
        __str__ = None

    def handler(item):
        match item.data["n"]:
            case 0:
                raise flownb.BusinessError("no such customer")
            case 1:
                return 1 / 0
            case 2 if item.attempt == 1:
                raise ConnectionError
            case 3:
                return {object()}
            case 4:
                raise SystemExit(2)
            case 5:
                item.defer("1h")
            case 6:
                raise Unprintable
        return None

    worked = queue.work(handler)
    assert (worked.completed, worked.failed, worked.left) == (2, 5, 1)
    items = queue.items()
    assert items["attempt"].tolist() == [1, 3, 2, 1, 3, 0, 3, 1]
    business, system = ["Business Exception"], ["System Exception"]
    assert items["tags"].tolist() == [business, system, [], system, system, [], system, []]
    assert items["error"][0] == "BusinessError: no such customer"
    assert "the result of item 4 holds a value of type set" in items["error"][3]
    assert "return 1 / 0" in queue.get(2).traceback
    assert "worker.py" not in queue.get(2).traceback


@pytest.mark.parametrize("options", [{}, {"batch": 20}, {"on": "async"}, {"on": "process"}])
def test_an_outage_does_not_use_up_the_queue(make, options):
    queue = make(backoff=0)
    queue.add(numbered(50))
    with pytest.raises(Outage, match=r"3 items in a row .* ZeroDivisionError"):
        queue.work(lambda item: 1 / 0, stop_after=3, **options)
    assert (queue.items()["attempt"] > 0).sum() == 3
    assert queue.counts()["locked"] == 0


@pytest.mark.parametrize(
    ("attempts", "said"),
    [
        (3, "Items: 3 completed, 0 failed, 17 left (5 to be tried again, 12 not tried). Remove"),
        (1, "Items: 3 completed, 5 failed, 12 left. Remove"),
    ],
)
def test_an_outage_says_where_it_left_the_items(make, attempts, said):
    queue = make(max_attempts=attempts, backoff="1m")
    queue.add(numbered(20))
    with pytest.raises(Outage) as outage:
        queue.work(lambda item: 1 / (item.id <= 3))
    assert said in str(outage.value)
    assert ("q.retry()" in str(outage.value)) == (attempts == 1)


def test_an_outage_fails_the_row_of_the_items_and_stops_those_of_the_workers(make):
    queue, together = make(max_attempts=1), threading.Barrier(2, timeout=30)
    queue.add(numbered(9))
    run = queue.start(lambda item: together.wait() / 0, workers=2, stop_after=1).wait()
    assert run.state == "failed"
    assert run.timings["state"].tolist() == ["failed", "stopped", "stopped"]
    assert "Items: 0 completed, 2 failed, 7 left." in run.timings["reason"][0]


def test_failures_that_the_handler_records_itself_count_towards_an_outage(make):
    queue = make()
    queue.add(numbered(10))
    with pytest.raises(Outage, match="item 5: the ledger is down"):
        queue.work(lambda item: item.fail("the ledger is down", retry=item.id > 3), stop_after=2)


def test_an_async_handler_keeps_one_loop_in_any_lane():
    async def handler(item):
        loops.add(asyncio.get_running_loop())

    queue, loops = flownb.Queue("jobs"), set()
    queue.add(numbered(3))
    queue.work(handler, on="thread")
    assert len(loops) == 1


def test_a_worker_process_renews_its_leases(make):
    def handler(item):
        expiry = "select moment from items"
        first = queue._storage.read(expiry)
        eventually(lambda: queue._storage.read(expiry) > first, 20)

    queue = make(lease=4, max_attempts=1)
    queue.add({})
    assert queue.work(handler, on="process").completed == 1


def test_the_retries_of_scattered_bad_items_are_no_outage(make):
    queue = make(backoff=0.2, max_attempts=2)
    queue.add(numbered(20))
    worked = queue.work(lambda item: 1 / (item.data["n"] % 2), stop_after=2)
    assert (worked.completed, worked.failed) == (10, 10)


@pytest.mark.parametrize(
    ("handler", "options", "message"),
    [
        (lambda: None, {}, "takes one item"),
        ("handler", {}, "takes one item"),
        (lambda item: (yield), {}, "takes one item"),
        (double, {"worker": 2}, "Did you mean `workers`"),
        (double, {"workers": 0}, "whole number"),
        (double, {"batch": "monday"}, "batch_name='monday'"),
        (double, {"on": "threads"}, "Did you mean `thread`"),
        (double, {"on": "sync", "workers": 2}, "one worker"),
        (lambda item, lock=threading.Lock(): 0, {"on": "process"}, "cannot send `handler`"),  # noqa: B008
    ],
)
def test_a_wrong_call_touches_no_item(handler, options, message):
    queue = flownb.Queue("jobs")
    queue.add({"n": 1})
    with pytest.raises(flownb.FlowError, match=message):
        queue.work(handler, **options)
    assert events(queue, 1) == ["added"]


class Gate:
    """A handler that waits in its first item until the test lets it go on."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self, item):
        self.entered.set()
        assert self.opened.wait(60)
        print("worked", item.id)


@pytest.mark.parametrize("batch", [1, 4])
def test_a_requested_stop_finishes_the_current_item(make, batch):
    queue, gate = make(), Gate()
    queue.add(numbered(5))
    run = queue.start(gate, batch=batch)
    gate.entered.wait()
    run.request_stop()
    gate.opened.set()
    assert run.wait().state == "stopped"
    assert queue.items()["state"].tolist() == ["completed"] + ["pending"] * 4
    assert queue.items()["attempt"].tolist() == [1, 0, 0, 0, 0]


def test_a_handler_that_leaves_at_a_safe_point_has_not_completed_its_item(make):
    queue, entered = make(), threading.Event()
    queue.add({})

    def handler(item):
        entered.set()
        eventually(flownb.stop_requested)

    run = queue.start(handler)
    entered.wait()
    run.request_stop()
    run.wait()
    assert events(queue, 1) == ["added", "claimed", "released"]


@pytest.mark.parametrize("lane", ["async", "process"])
def test_an_immediate_stop_gives_the_item_back_at_no_cost(make, lane):
    async def for_ever(item):
        item.update(status="begun")
        await asyncio.Event().wait()

    queue = make(max_attempts=1)
    queue.add({"n": 1})
    run = queue.start(for_ever, on=lane)
    eventually(lambda: queue.get(1).status)
    run.stop()
    assert run.wait().state == "stopped"
    eventually(lambda: queue.get(1).state == "pending")
    assert queue.work(double).completed == 1


def test_an_abandoned_thread_keeps_its_item_only_for_the_lease(make, clock, caplog):
    queue, gate = make(), Gate()
    queue.add({"n": 1})
    run = queue.start(gate)
    gate.entered.wait()
    run.stop()
    run.wait()
    assert queue.work(double).left == 1
    clock.wait(61)
    assert queue.work(double).completed == 1
    gate.opened.set()
    eventually(lambda: "lost its lease" in caplog.text)
    assert queue.get(1).result == 2


def test_an_interrupt_stops_work_and_says_what_is_left(make):
    def handler(item):
        if item.id == 2:
            raise KeyboardInterrupt

    queue = make()
    queue.add(numbered(3))
    with pytest.raises(flownb.RunStopped, match="1 completed, 0 failed, 2 left"):
        queue.work(handler, on="sync")
    assert queue.counts()["pending"] == 2


def test_leases_are_renewed_while_a_handler_works(make, clock):
    queue = make(lease=0.2)
    queue.add({})

    def handler(item):
        for _ in range(3):
            clock.wait(0.15)
            expiry = "select moment from items"
            eventually(lambda: queue._storage.read(expiry) == [(clock.now + 0.2,)])  # noqa: B023
            assert queue.next() is None

    assert queue.work(handler).completed == 1
    assert queue.get(1).attempt == 1


@pytest.mark.parametrize("batch", [1, 4])
def test_an_item_that_kills_every_worker_fails_alone(make, batch):
    def handler(item):
        if item.data["n"] == 1:
            os.kill(os.getpid(), KILL)

    queue = make(max_attempts=2)
    queue.add(numbered(5))
    worked = queue.work(handler, on="process", batch=batch)
    assert (worked.completed, worked.failed) == (4, 1)
    assert queue.get(2).error == "Abandoned: its worker died"


def test_a_handler_that_always_kills_its_worker_is_an_outage():
    queue = flownb.Queue("jobs", max_attempts=1)
    queue.add(numbered(20))
    with pytest.raises(Outage, match=r"(?s)died 2 times in a row.*0 completed, 2 failed, 18 left"):
        queue.work(lambda item: os._exit(3), on="process", stop_after=2)
    assert queue.counts() == {
        "pending": 18,
        "deferred": 0,
        "locked": 0,
        "completed": 0,
        "failed": 2,
    }


def test_pause_reaches_workers_that_use_another_connection(make):
    queue, operator = make(), make()
    queue.add(numbered(5))
    worked = queue.work(lambda item: operator.pause())
    assert (worked.completed, worked.left, worked.paused) == (1, 4, True)
    assert queue.next() is None
    operator.resume()
    assert not queue.paused
    assert queue.work(double).completed == 4


def test_a_waiting_worker_takes_new_items_and_outlasts_a_pause(make):
    queue = make()
    queue.pause()
    run = queue.start(double, wait=True)
    make().add({"n": 2})
    queue.resume()
    eventually(lambda: queue.get(1).result == 4)
    assert run.state == "running"
    run.request_stop()
    assert run.wait().state == "stopped"


def test_progress_is_counted(make):
    queue = make(max_attempts=1)
    queue.add(numbered(4))
    run = queue.start(lambda item: 1 / item.data["n"]).wait()
    last = [event for event in run.events if isinstance(event, Counted)][-1]
    assert (last.total, last.done, last.failed) == (4, 3, 1)
    assert run["items"].completed == 3


@pytest.mark.parametrize("lane", ["thread", "sync"])
def test_inside_a_task_work_obeys_the_run_and_prints_to_the_task(make, lane):
    queue, gate, flow = make(), Gate(), flownb.Flow(store=None)
    queue.add(numbered(3))
    flow.task(lambda: queue.work(gate), name="shift", on=lane)
    flow.task(lambda shift: None, name="afterwards")
    run = flow.start()
    gate.entered.wait()
    run.request_stop()
    gate.opened.set()
    assert run.wait().timings["state"].tolist() == ["stopped", "stopped"]
    assert run.output("shift") == "worked 1\n"
    assert queue.counts()["pending"] == 2
    assert flow.run()["shift"].completed == 2


def test_an_immediate_stop_of_the_run_reaches_worker_processes():
    def handler(item):
        item.update(status="begun")
        threading.Event().wait()

    queue, flow = flownb.Queue("jobs"), flownb.Flow(store=None)
    queue.add({})
    flow.task(lambda: queue.work(handler, on="process"), name="shift")
    run = flow.start()
    eventually(lambda: queue.get(1).status)
    run.stop()
    eventually(lambda: queue.get(1).state == "pending")


def test_work_runs_inside_async_and_process_tasks():
    queue, flow = flownb.Queue("jobs"), flownb.Flow(store=None)
    queue.add(numbered(4), tags=[["a"], ["a"], ["b"], ["c"]])

    @flow.task
    async def blocking():
        return queue.work(double_later, tags="a").completed

    @flow.task
    async def awaiting():
        return (await queue.work_async(double_later, tags="b")).completed

    flow.task(lambda: queue.work(lambda item: 0, tags="c").completed, name="far", on="process")
    run = flow.run()
    assert (run["blocking"], run["awaiting"], run["far"]) == (2, 1, 1)


def test_work_async_uses_the_callers_loop():
    async def main():
        async def handler(item):
            return asyncio.get_running_loop() is mine

        mine = asyncio.get_running_loop()
        await queue.work_async(handler)

    queue = flownb.Queue("jobs")
    queue.add({})
    asyncio.run(main())
    assert queue.get(1).result is True


def test_a_watching_task_is_told_of_every_use():
    class Watcher:
        uses = 0

        def queue(self):
            self.uses += 1

        def __getattr__(self, name):
            raise AssertionError(f"the queue's own {name} was seen")

    queue = flownb.Queue("jobs")
    for use in queue.next, queue.counts, lambda: queue.add_once("a", []), queue.pause:
        token = observer.set(watcher := Watcher())
        try:
            use()
        finally:
            observer.reset(token)
        assert watcher.uses


def test_a_result_that_cannot_be_stored_leaves_the_item_held():
    queue = flownb.Queue("jobs")
    queue.add({})
    with pytest.raises(QueueError, match="result of item 1"):
        (item := queue.next()).complete(item)
    assert item.state == "locked"


def test_the_time_for_which_workers_wait_is_not_counted_as_saved(make):
    queue, together = make(), threading.Barrier(2, timeout=30)
    queue.add(numbered(2))
    run = queue.start(lambda item: together.wait(), workers=2).wait()
    assert run.progress.saved() == (0, 0)
