import os
import signal
import subprocess
import sys
import traceback

import pytest

import flownb
from flownb.db.database import Unreachable
from flownb.db.folder import StoreError
from tests.db.server import PASSWORD
from tests.ports import free_port
from tests.queue.helpers import events, eventually, numbered
from tests.queue.soak import soak

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and locks")


@posix
@pytest.mark.parametrize("remote", [False, True])
def test_killed_workers_lose_nothing(request, url, tmp_path, remote):
    server = url and request.getfixturevalue("postgres")
    outcome = soak(tmp_path, server, items=300, kills=5, remote=remote)
    assert outcome["taken back"] > 0


@posix
def test_workers_ride_out_a_restart_of_the_server(postgres, tmp_path):
    assert soak(tmp_path, postgres, items=400, kills=0, restarts=2)["repeated"] == 0


FROZEN = """
import signal, sys, flownb
queue = flownb.Queue("jobs", url=sys.argv[1] or None, lease=1)
def handler(item):
    print("worked", item.id)
    with queue._storage.db.lock:  # not in the midst of a renewal
        signal.raise_signal(signal.SIGSTOP)
    return "stale"
queue.work(handler, batch=2)
"""


@posix
def test_a_worker_frozen_past_its_lease_is_refused(make, url):
    queue = make(lease=60)
    queue.add(numbered(2))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FROZEN, url or ""], **pipes) as frozen:
        try:
            os.waitpid(frozen.pid, os.WUNTRACED)
            mine = [eventually(queue.next), eventually(queue.next)]
            frozen.send_signal(signal.SIGCONT)
            printed, logged = frozen.communicate(timeout=60)
        finally:
            frozen.kill()
    assert printed == "worked 1\n"  # it did not go on to the rest of its batch
    assert "lost its lease on 2 item(s)" in logged
    for item in mine:
        item.complete("fresh")
    assert queue.items()["result"].tolist() == ["fresh", "fresh"]
    assert events(queue, 1) == ["added", "claimed", "expired", "claimed", "completed"]


def test_an_item_of_a_dead_process_on_this_machine_comes_back_at_once(make, url):
    queue = make(lease="1h")
    queue.add({})
    claim = "import sys, flownb; flownb.Queue('jobs', url=sys.argv[1] or None).next()"
    subprocess.run([sys.executable, "-c", claim, url or ""], check=True)
    assert queue.next().attempt == 2
    assert queue.next() is None  # this process is alive


def shown(error):
    return "".join(traceback.format_exception(error.with_traceback(None)))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("postgresql://me:s3cr3t@127.0.0.1:{}/db", r"cannot reach postgresql://127.0.0.1:\d+/db"),
        ("postgresql://127.0.0.1:{}/db?password=s3cr3t", "cannot reach"),
        ("postgresql://me:a@s3cr3t@127.0.0.1:{}/db", "write @ as %40"),
        ("postgresql://me:a/s3cr3t@127.0.0.1:{}/db", "write @ as %40"),
        ("postgresql://me:%s3cr3t@127.0.0.1:{}/db", "write @ as %40"),
        ("mysql://me:s3cr3t@127.0.0.1:{}/db", "must have the form"),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(form, message):
    with pytest.raises(StoreError, match=message) as caught:
        flownb.Queue("jobs", url=form.format(free_port()))
    assert "s3cr3t" not in shown(caught.value)


def test_a_password_is_not_shown_whether_it_is_right_or_wrong(postgres):
    with flownb.Queue("jobs", url=postgres.url) as queue:
        assert PASSWORD not in repr(queue) + queue.history().to_csv()
    with pytest.raises(Unreachable, match="authentication failed") as caught:
        flownb.Queue("jobs", url=postgres.url.replace(PASSWORD, "s3cr3t"))
    assert "s3cr3t" not in shown(caught.value)


def test_a_damaged_file_is_named_and_left_alone(tmp_path):
    flownb.Queue("jobs").close()
    [path] = (tmp_path / "store").rglob("*.db")
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(StoreError, match=path.name):
        flownb.Queue("jobs")
    assert path.read_bytes() == b"not a database" * 100
