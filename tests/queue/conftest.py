import pytest

import flownb
from flownb.queue.storage import Storage
from tests.db.server import postgres, postgres_server  # noqa: F401


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWNB_STORE", str(tmp_path / "store"))
    monkeypatch.delenv("FLOWNB_SECRET", raising=False)
    monkeypatch.delenv("FLOWNB_QUEUE_SECRET", raising=False)


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue("postgres").url if request.param == "postgres" else None


@pytest.fixture
def make(url):
    """Opens a queue on the database under test."""
    opened = []

    def make(name="jobs", **options):
        opened.append(flownb.Queue(name, url=url, **options))
        return opened[-1]

    yield make
    for queue in opened:
        queue.close()


class Clock:
    now = 1_900_000_000.0

    def wait(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the database's clock, and moves only when told to."""
    clock, real = Clock(), Storage._transaction
    monkeypatch.setattr(
        Storage, "_transaction", lambda storage, now, *rest: real(storage, clock.now, *rest)
    )
    return clock
