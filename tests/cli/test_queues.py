import json
from pathlib import Path

import pytest

from flownb import Queue
from tests.cli.command import data, flownb, notebook, refusal

HANDLER = """
import flownb

def handle(item):
    print("handling", item.data["n"])
    if item.data["n"] < 0:
        raise flownb.BusinessError("negative")
    return item.data["n"] * 2
"""


def test_working_looking_at_and_steering_a_queue():
    Path("robot.py").write_text(HANDLER)
    with Queue("invoices") as queue:
        _, bad = queue.add([{"n": 4, "rate": 1 / 3, "id": 2**70}, {"n": -1}])
        flownb("queue", "pause", "invoices")
        assert queue.paused
        assert data("queue", "work", "invoices", "robot:handle", "--until-empty", status=3)[
            "paused"
        ]
        flownb("queue", "resume", "invoices")
        worked = data("queue", "work", "invoices", "robot:handle", "--until-empty")
        assert (worked["completed"], worked["failed"], worked["left"]) == (1, 1, 0)
        (listed,) = data("queue", "list")
        assert (listed["name"], listed["completed"], listed["failed"]) == ("invoices", 1, 1)
        (item,) = data("queue", "items", "invoices", "--state", "completed")
        assert (item["data"], item["result"]) == ({"n": 4, "rate": 1 / 3, "id": 2**70}, 8)
        assert data("queue", "export", "invoices", "bad.csv", "--state", "failed") == {
            "exported": 1
        }
        assert "negative" in Path("bad.csv").read_text("utf-8")
        assert "negative" in flownb("queue", "items", "invoices").stdout
        assert "completed" in flownb("queue", "report", "invoices").stdout
        assert "negative" in data("queue", "history", "invoices", str(bad))[-1]["error"]
        assert data("queue", "retry", "invoices") == {"retried": [bad]}
        assert data("queue", "purge", "invoices", "--older-than", "0s") == {"purged": 1}
        assert list(queue.items().state) == ["pending"]


@pytest.mark.parametrize(("key", "typed"), [("n", "-2"), (["shop", "n"], "007,-2")])
def test_an_item_is_retried_by_its_key(key, typed):
    with Queue("invoices", key=key) as queue:
        ids = queue.add([{"shop": "007", "n": n} for n in (-1, -2, -3)])
        for _ in ids:
            queue.next().fail("negative", retry=False)
        assert "--key 001" in refusal("queue", "retry", "invoices", "001")
        assert data("queue", "retry", "invoices", "--key", typed) == {"retried": [ids[1]]}
        assert "no failed item with the key" in refusal(
            "queue", "retry", "invoices", "--key", typed
        )
        assert list(queue.items().state) == ["failed", "pending", "failed"]


def test_a_worker_waits_for_items_until_it_is_stopped(start):
    Path("robot.py").write_text(HANDLER)
    with Queue("invoices") as queue:
        running = start("queue", "work", "invoices", "robot:handle", "--workers", "2")
        running.until("started worker 2")
        queue.add([{"n": -1}, {"n": 7}])
        running.until("failed: BusinessError: negative")
        if "handling 7" not in running.said:
            running.until("handling 7")
        flownb("stop")
        assert running.ends(3).endswith("1 completed, 1 failed, 0 left.\n")
        assert " items" not in running.said


def test_an_outage_is_told_once_with_its_counts():
    Path("robot.py").write_text("def handle(item): raise ConnectionError")
    with Queue("invoices", backoff="1m") as queue:
        queue.add([{"n": n} for n in range(8)])
    done = flownb("queue", "work", "invoices", "robot:handle", "--json", status=1)
    assert done.stderr.count("5 items in a row") == 1
    assert "8 left (5 to be tried again, 3 not tried)" in done.stderr
    assert json.loads(done.stdout)["left"] == 8


def test_mistakes_create_and_claim_nothing():
    with Queue("invoices") as queue:
        queue.add({"n": 1})
        assert "Did you mean `invoices`?" in refusal("queue", "pause", "invoice")
        assert "No module named 'robot'" in refusal("queue", "work", "invoices", "robot:handle")
        assert "soon" in refusal("queue", "purge", "invoices", "--older-than", "soon")
        assert list(Queue.list_all().name) == ["invoices"]
        assert queue.counts()["pending"] == 1


def test_an_encrypted_queue_on_postgresql(postgres, monkeypatch):
    with Queue("invoices", url=postgres.url, secret="open sesame") as queue:
        queue.add({"iban": "DE02"})
    monkeypatch.setenv("FLOWNB_QUEUE_URL", postgres.url)
    assert "secret" in refusal("queue", "items", "invoices", "--reveal", status=1)
    monkeypatch.setenv("FLOWNB_SECRET", "that of the results")
    monkeypatch.setenv("FLOWNB_QUEUE_SECRET", "open sesame")
    assert "DE02" not in flownb("queue", "items", "invoices").stdout
    assert "DE02" in flownb("queue", "items", "invoices", "--reveal").stdout


def test_a_quiet_run_tells_of_a_paused_queue_and_shows_none_of_our_frames():
    with Queue("invoices") as queue:
        queue.add({"n": 1})
        queue.pause()
    work = "flownb.Queue('invoices').work(print)"
    Path("job.py").write_text(f"import flownb\nflow = flownb.Flow()\n@flow.task\ndef a(): {work}")
    (line,) = flownb("run", "job.py", "--quiet").stdout.splitlines()
    assert 'queue "invoices": 0 completed, 0 failed, 1 left; the queue is paused' in line
    path = notebook(f"import flownb\n{work}", "flownb.Queue('invoices', secret='sesame')")
    said = flownb("run", path, "--quiet", status=1).stdout
    assert "the queue is paused" in said
    assert "is not encrypted" in said
    assert ".py" not in said
