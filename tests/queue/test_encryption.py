import logging
import pickle

import pytest

import flownb
from flownb.db.cipher import Tampered
from flownb.queue.errors import DuplicateKey, Outage, WrongSecret
from tests.queue.helpers import numbered, tamper

MARKER = "MARKER-4111-1111"
SECRET, NEXT = "correct horse", "battery staple"


def use(queue):
    """Put the marker everywhere, and return all that the queue says unasked."""

    def handler(item):
        said.append(repr(item))
        item.update(data=item.data | {"copy": MARKER})
        if item.data["n"]:
            raise [flownb.BusinessError, OSError][item.data["n"] - 1](MARKER)
        return MARKER

    said = []
    rows = [{"card": f"{MARKER} {n}", "n": n, MARKER: MARKER} for n in range(3)]
    queue.add(rows)
    with pytest.raises(DuplicateKey) as duplicate:
        queue.add(rows)
    with pytest.raises(Outage) as outage:
        queue.work(handler, stop_after=1)
    tables = [queue.items(), queue.history(), queue.forecast(), queue.report("tag")]
    return [*said, str(duplicate.value), str(outage.value), *(t.to_csv() for t in tables)]


@pytest.fixture
def stored(request, url, tmp_path):
    """All the bytes that someone who stole the disk or a backup would have."""

    def stored():
        found = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        return found + (request.getfixturevalue("postgres").run("pg_dump", url) if url else b"")

    return stored


def holds_marker(data):
    return MARKER.encode() in data or MARKER.encode().hex().encode() in data


def test_a_marker_is_in_no_file_dump_log_or_default_report(make, stored, caplog, capfd):
    caplog.set_level(logging.DEBUG, "flownb")
    queue = make(key="card", secret=SECRET)
    said = use(queue)
    assert "item 3" in caplog.text
    assert MARKER not in "".join([*said, caplog.text, *capfd.readouterr(), repr(queue)])
    assert not holds_marker(stored())
    assert SECRET.encode() not in stored()
    items = queue.items(reveal=True)
    assert (items["key"][0], items["result"][0]) == (f"{MARKER} 0", MARKER)
    assert queue.history(3, reveal=True)["error"].dropna().tolist() == [f"OSError: {MARKER}"]


def test_encrypting_a_plain_queue_leaves_no_trace_of_the_marker(make, stored):
    queue = make(key="card")
    assert MARKER in "".join(use(queue))
    assert holds_marker(stored())  # so the test above can fail
    with pytest.raises(WrongSecret, match="is not encrypted"):
        make(secret=SECRET)
    queue.rotate(SECRET)
    assert not holds_marker(stored())
    assert make(secret=SECRET).get(1).result == MARKER


def test_rotating_keeps_everything_and_shuts_out_the_old_secret(make):
    queue, earlier = make(key="card", secret=SECRET), make(secret=SECRET)
    use(queue)
    before = queue.items(reveal=True), queue.history(3, reveal=True)
    queue.rotate(NEXT)
    for shut_out in lambda: earlier.add({"card": "x"}), earlier.next, lambda: make(secret=SECRET):
        with pytest.raises(WrongSecret, match="not the secret"):
            shut_out()
    again = make(secret=NEXT)
    assert again.items(reveal=True)[["key", "data", "result", "error"]].equals(
        before[0][["key", "data", "result", "error"]]
    )
    assert again.history(3, reveal=True)["error"].dropna().equals(before[1]["error"].dropna())
    with pytest.raises(DuplicateKey):
        again.add({"card": f"{MARKER} 2"})


def test_rotating_in_the_midst_of_a_batch_harms_no_item():
    queue = flownb.Queue("jobs", secret=SECRET)
    queue.add(numbered(3))

    def handler(item):
        if item.id == 1:
            queue.rotate(NEXT)
        return item.data["n"], item.state

    queue.work(handler, batch=3)
    assert queue.items(reveal=True)["result"].tolist() == [(n, "locked") for n in range(3)]


def test_the_secret_may_come_from_the_environment(make, url, monkeypatch):
    monkeypatch.setenv("FLOWNB_SECRET", SECRET)
    queue = make()
    queue.add({"n": 1})
    assert queue.encrypted
    assert SECRET.encode() not in pickle.dumps(queue)
    assert queue.work(lambda item: item.data["n"], on="process").completed == 1
    assert not make("open", secret=False).encrypted
    monkeypatch.setenv("FLOWNB_SECRET", "")
    with pytest.raises(WrongSecret, match=r"is encrypted\. Give its secret"):
        make()
    assert flownb.Queue.list_all(url=url)["encrypted"].tolist() == [True, False]


def test_a_changed_or_swapped_value_fails_its_item_and_no_other(make):
    queue = make(secret=SECRET)
    queue.add(numbered(3))
    tamper(queue, "update items set data = (select data from items where id = 3) where id = 1")
    tamper(queue, "update items set data = ? where id = 2", [b"\0" * 40])
    with pytest.raises(Tampered, match='data of item 1 in queue "jobs" was changed'):
        queue.next()
    assert queue.work(lambda item: item.data["n"]).completed == 1
    items = queue.items(reveal=True)
    assert items["state"].tolist() == ["failed", "failed", "completed"]
    assert items["data"].tolist() == ["[damaged]", "[damaged]", {"n": 2}]


def test_a_secret_variable_is_masked_in_the_errors_of_a_plain_queue(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", MARKER)
    queue = flownb.Queue("jobs")
    queue.add({})
    queue.next().fail(ValueError(f"refused {MARKER}"))
    assert queue.get(1).error == "ValueError: refused [SHOP_API_KEY]"


def test_an_item_in_hand_is_not_completed_under_a_secret_that_was_rotated(make):
    worker, operator = make(secret="old"), make(secret="old")
    worker.add({"n": 1})
    item = worker.next()
    operator.rotate("new")
    with pytest.raises(WrongSecret):
        item.complete("sealed under the old one")
    assert operator.get(1).state == "locked"
