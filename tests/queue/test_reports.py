import threading

import pytest

import flownb
from flownb.queue.errors import QueueError
from tests.queue.helpers import numbered, tamper


def finish(queue, count, seconds):
    for _ in range(count):
        item = queue.next()
        item.complete()
        tamper(queue, "update items set worked = ? where id = ?", [seconds, item.id])


def test_counts_and_work_times_by_state_tag_and_status(make):
    queue = make()
    queue.add(numbered(4), tags=[["a"], ["a", "b"], ["b"], []], status=["x", "y", "x", None])
    finish(queue, 1, 2.0)
    finish(queue, 1, 4.0)
    queue.next()
    by_state = queue.report()
    assert by_state["items"].to_dict() == queue.counts()
    assert by_state.loc["completed"].tolist() == [2, 6.0, 3.0, 4.0]
    by_tag = queue.report("tag")
    assert by_tag["items"].to_dict() == {"": 1, "a": 2, "b": 2}
    assert by_tag.loc["b", ["locked", "completed", "work_mean"]].tolist() == [1, 1, 4.0]
    assert queue.report("status", tags="a")["work_total"].to_dict() == {"x": 2.0, "y": 4.0}


def test_items_are_filtered_and_paged(make):
    queue = make()
    queue.add(numbered(6))
    finish(queue, 2, 1.0)
    assert queue.items("pending", limit=2, offset=1)["id"].tolist() == [4, 5]
    assert len(queue.items(["pending", "completed"])) == 6
    assert queue.history(limit=1)[["item", "event"]].to_numpy().tolist() == [[2, "completed"]]
    with pytest.raises(QueueError, match="Did you mean `pending`"):
        queue.items("pendng")


def test_an_empty_queue_has_reports(make):
    queue = make()
    assert queue.items().empty
    assert queue.report("tag").empty
    assert queue.report()["items"].sum() == 0
    assert queue.forecast("1h").loc[0, ["backlog", "on_time"]].tolist() == [0, True]


def test_the_forecast_follows_from_backlog_work_time_and_workers(make, clock):
    queue = make()
    queue.add(numbered(102))
    assert queue.forecast("1h").loc[0, ["empty_at", "on_time"]].isna().all()  # nothing to go by
    finish(queue, 2, 60.0)
    row = queue.forecast(until="30m").loc[0]
    assert row["empty_at"].timestamp() == pytest.approx(clock.now + 6000)
    assert row[["backlog", "work_time", "workers_needed", "on_time"]].tolist() == [
        100,
        60,
        4,
        False,
    ]
    assert queue.forecast("30m", workers=4).loc[0, "on_time"]
    assert queue.forecast("30s").loc[0, "workers_needed"] is None  # one item takes longer
    assert queue.forecast(arrivals_per_hour=60).loc[0, "empty_at"] is None


def test_a_trickle_counts_as_arrivals_and_one_big_load_does_not(make, clock):
    queue = make()
    queue.add(numbered(10))
    finish(queue, 1, 30.0)
    clock.wait(1)
    queue.add(numbered(81))
    assert queue.forecast().loc[0, "arrivals_per_hour"] == 0
    for _ in range(10):
        clock.wait(59.9)
        queue.add({})
    row = queue.forecast(until="1h").loc[0]
    assert row["arrivals_per_hour"] == pytest.approx(60)
    assert row["empty_at"].timestamp() == pytest.approx(clock.now + 100 / (1 / 30 - 1 / 60))
    assert row["workers_needed"] == 2


def test_the_deadline_of_an_item_is_judged_by_its_place_in_line(make, clock):
    queue = make()
    queue.add(numbered(10))
    finish(queue, 1, 60.0)
    [urgent] = queue.add({}, deadline="5m")
    assert queue.forecast().loc[0, ["late", "workers_needed", "on_time"]].tolist() == [1, 2, False]
    queue.get(urgent).update(priority=-1)
    assert queue.forecast().loc[0, ["late", "workers_needed", "on_time"]].tolist() == [0, 1, True]


def test_work_raises_one_alert_when_a_deadline_will_be_missed(make, clock, caplog):
    queue, alerts, raised = make(), [], threading.Event()
    queue.add(numbered(21))
    finish(queue, 1, 60.0)

    def on_alert(forecast):
        alerts.append(forecast)
        raised.set()
        raise OSError("the pager is down")

    run = queue.start(lambda item: raised.wait(60), deadline="5m", on_alert=on_alert).wait()
    assert run["items"].completed == 20
    assert [(alert.backlog, alert.workers_needed) for alert in alerts] == [(20, 4)]
    assert "It needs 4 workers; it has 1." in caplog.text
    assert "20 item(s) will not be done by" in run.progress.notes[0]


def test_work_raises_no_alert_when_there_is_time():
    queue, alerts = flownb.Queue("jobs"), []
    queue.add(numbered(3), deadline="1h")
    queue.work(lambda item: None, deadline="1h", on_alert=alerts.append)
    assert alerts == []
