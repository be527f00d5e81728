"""Queues behind PgBouncer in transaction mode, where a session's state belongs to nobody."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import flownb
from tests.db.server import pooler


@pytest.fixture
def url(postgres):
    with pooler(postgres) as pooled:
        yield pooled


def test_two_queues_stay_apart(make):
    queues = {name: make(name, key="n") for name in ("left", "right")}
    for n in range(30):  # past the count at which the driver would prepare a statement
        for name, queue in queues.items():
            queue.add({"n": n, "of": name})
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda q: q.work(lambda item: item.data["of"], workers=3), queues.values()))
    for name, queue in queues.items():
        assert queue.items("completed", reveal=True)["result"].tolist() == [name] * 30


def test_nothing_is_left_in_the_sessions_that_others_get(make, url, postgres):
    queue = make()
    for _ in range(2):
        queue.add_once("today", lambda: [{"n": 1}])
    assert len(queue.items()) == 1
    with psycopg.connect(url, autocommit=True) as other:
        paths = {other.execute("show search_path").fetchone()[0] for _ in range(4)}
    assert paths == {'"$user", public'}
    assert postgres.sql("select 1 from pg_locks where locktype = 'advisory'") == []


def test_a_secret_can_be_changed(make, url):
    queue = make(secret="the first")
    queue.add({"n": 1})
    queue.rotate("the second")
    again = flownb.Queue("jobs", url=url, secret="the second")
    assert again.items(reveal=True)["data"].tolist() == [{"n": 1}]
    again.close()
