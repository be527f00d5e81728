import socket
import threading
import time
from contextlib import suppress

import pytest

from flownb.db.database import SQLite, Unreachable
from flownb.db.folder import StoreError

FORMATS = ["create table notes (n bigint)", "alter table notes add column body {blob}"]


def on_postgres(url, formats=FORMATS):
    from flownb.db.postgres import Postgres

    return Postgres(url, "flownb_test", formats, fsync=True)


@pytest.fixture(params=["sqlite", "postgres"])
def connect(request, tmp_path):
    if request.param == "sqlite":
        return lambda formats=FORMATS: SQLite(tmp_path / "test.db", formats, fsync=True)
    url = request.getfixturevalue("postgres").url
    return lambda formats=FORMATS: on_postgres(url, formats)


def note(now, db, n=1):
    db.execute("insert into notes (n) values (?)", [n])
    return n


def test_an_older_format_is_upgraded_and_a_newer_one_refused(connect):
    old = connect(FORMATS[:1])
    old.write(note, old)
    assert connect().read("select n, body from notes") == [(1, None)]
    with pytest.raises(StoreError, match="newer flownb"):
        connect(FORMATS[:1]).read("select 1")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_undoes_the_whole_transaction(connect, error):
    def change(now):
        db.insert("notes", ["n", "body"], [(1, b"\0"), (2, None)])
        assert db.execute_many("update notes set n = 3 where n = ?", [[1], [2], [9]]) == 2
        raise error

    db = connect()
    with pytest.raises(error):
        db.write(change)
    db.write(note, db, 7)
    assert db.read("select n from notes where n {in_array}", [db.int_array([3, 7])]) == [(7,)]


def test_a_lone_statement_that_meets_a_writer_is_timed_after_the_wait(tmp_path):
    one, other = (SQLite(tmp_path / "test.db", FORMATS, fsync=False) for _ in range(2))
    one.read("select 1")
    holding, refused, times = threading.Event(), threading.Event(), []

    def hold(now):
        holding.set()
        assert refused.wait(30)
        times.append(time.time())

    def change(now):
        try:
            return note(now, one, now)
        finally:
            refused.set()

    writer = threading.Thread(target=other.write, args=[hold])
    writer.start()
    holding.wait()
    assert one.autocommit(change) >= times[0]
    writer.join()
    assert one.read("select count(*) from notes") == [(1,)]


class Cutter:
    """A relay to the test's own server that breaks the connection at the next commit."""

    def __init__(self, port):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.cut = None  # "request" or "answer"
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in (near, far), (far, near):
                    threading.Thread(target=self._relay, args=pair, daemon=True).start()

    def _relay(self, source, sink):
        marks = {"request": b"commit\0", "answer": b"COMMIT\0"}
        with suppress(OSError), source:
            while data := source.recv(65536):
                if self.cut and marks[self.cut] in data:
                    self.cut = None
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("lost", ["request", "answer"])
def test_a_commit_takes_effect_once_whichever_half_of_it_is_lost(postgres, lost):
    relay = Cutter(postgres.port)
    with relay.listener:
        port = relay.listener.getsockname()[1]
        db = on_postgres(postgres.url.replace(f":{postgres.port}/", f":{port}/"))
        db.write(note, db, 1)
        relay.cut = lost
        assert db.write(note, db, 2) == 2
        assert relay.cut is None
        assert db.read("select n from notes order by n") == [(1,), (2,)]


def test_a_server_that_stays_away_is_given_up_on(postgres, monkeypatch):
    monkeypatch.setattr("flownb.db.postgres.RECONNECT_TIMEOUT", 0.2)
    db = on_postgres(postgres.url)
    db.write(note, db, 1)
    postgres.stop()
    try:
        with pytest.raises(Unreachable):
            db.write(note, db, 2)
    finally:
        postgres.start()
    assert db.read("select n from notes") == [(1,)]
