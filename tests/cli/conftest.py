import pytest

from tests.cli.command import Running
from tests.db.server import postgres, postgres_server  # noqa: F401


@pytest.fixture(autouse=True)
def folder(private_store, tmp_path, monkeypatch):
    """An empty working folder, in which the store takes its default place."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FLOWNB_STORE")
    monkeypatch.delenv("FLOWNB_QUEUE_URL", raising=False)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    return tmp_path


@pytest.fixture
def start(folder):
    started = []

    def start(*arguments):
        started.append(Running(*arguments))
        return started[-1]

    yield start
    (folder / "go").touch()
    for each in started:
        each.process.kill()
        each.process.wait()
        each.process.stdout.close()
