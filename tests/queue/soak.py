"""Kill workers at random, and check that nothing is lost, held twice or repeated too often.

The tests run this briefly. In full, on both databases:

    python -m tests.queue.soak --items 10000 --kills 100 --restarts 5
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import flownb
from flownb.db.database import Unreachable
from flownb.queue import storage

WORKERS = 4
ROOT = Path(__file__).parents[2]


def work(folder, url, remote, pause):
    import fcntl

    if remote:  # nobody can see that this process has died, so only its lease frees its item
        storage.machine = lambda: f"machine {os.getpid()}"
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    locks = os.open(folder / "locks", os.O_RDWR | os.O_CREAT)

    def handler(item):
        try:  # the system drops this lock when its process dies, and no sooner
            fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, item.id)
        except OSError:
            (folder / f"overlap {item.id}").touch()
        os.write(log, f"{item.key} {os.getpid()}\n".encode())
        time.sleep(random.uniform(0, 2 * pause))
        fcntl.lockf(locks, fcntl.LOCK_UN, 1, item.id)
        return item.key

    while True:
        try:
            queue = flownb.Queue("soak", url=url, store=folder)
            break
        except Unreachable:  # opening does not wait, and this worker was started during a restart
            time.sleep(0.1)
    queue.work(handler, wait=True)


def soak(folder, server, *, items, kills, restarts=0, remote=False, lease=5, pause=0.004, seed=1):
    """Returns what happened. `server` is a PostgreSQL server, or None for SQLite."""
    url, chance = server and server.url, random.Random(seed)
    options = {"key": "n", "max_attempts": 1000, "lease": lease if remote else 60}
    queue = flownb.Queue("soak", url=url, store=folder, **options)
    queue.add([{"n": n} for n in range(items)])
    (folder / "log").touch()
    call = f"work(Path({str(folder)!r}), {url!r}, {remote}, {pause})"
    command = [sys.executable, "-c", f"from tests.queue.soak import *; {call}"]
    workers = [subprocess.Popen(command, cwd=ROOT) for _ in range(WORKERS)]
    blows = ["kill"] * kills + ["restart"] * restarts
    chance.shuffle(blows)
    calls, pids, log = Counter(), set(), (folder / "log").open()

    def wait_until(condition):
        deadline = time.monotonic() + 150
        while not condition():
            assert time.monotonic() < deadline, queue.counts()
            assert all(worker.poll() is None for worker in workers), "a worker gave up"
            time.sleep(0.002)
            read_log()

    def read_log():
        for line in log.readlines():
            key, pid = map(int, line.split())
            calls[key] += 1
            pids.add(pid)

    try:
        for number, blow in enumerate(blows, 1):
            due = 0.9 * items * number / len(blows)
            wait_until(lambda: len(calls) >= due and any(w.pid in pids for w in workers))  # noqa: B023
            if blow == "restart":
                server.stop(chance.choice(["immediate", "fast"]))
                server.start()
            else:
                victim = chance.choice([n for n, w in enumerate(workers) if w.pid in pids])
                workers[victim].kill()
                workers[victim].wait()
                workers[victim] = subprocess.Popen(command, cwd=ROOT)
        wait_until(lambda: len(calls) == items and queue.counts()["completed"] == items)
        read_log()
    finally:
        log.close()
        for worker in workers:
            worker.kill()
            worker.wait()

    table, history = queue.items(), queue.history().dropna(subset="item")
    queue.close()
    stories = history.groupby("item")["event"].agg(" ".join)
    outcome = {
        "items": items,
        "kills": kills,
        "restarts": restarts,
        "lost": int((table["result"] != table["key"]).sum()),
        "held twice": len(list(folder.glob("overlap *"))),
        "repeated": calls.total() - items,
        "taken back": int((history["event"] == "expired").sum()),
    }
    assert outcome["lost"] == outcome["held twice"] == 0, outcome
    assert outcome["repeated"] <= outcome["taken back"] <= kills, outcome
    odd = stories[~stories.str.fullmatch("added (claimed expired )*claimed completed")]
    assert odd.empty, odd.to_dict()
    return outcome


def main():
    from tests.db.server import Server

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in ("items", 10_000), ("kills", 100), ("restarts", 5), ("seed", 1):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", choices=["SQLite", "PostgreSQL"])
    options = vars(parser.parse_args())
    only = options.pop("only")
    with Server() as postgres:
        for name, server in ("SQLite", None), ("PostgreSQL", postgres):
            for remote in (False, True) if only in (None, name) else ():
                given = options | {"restarts": options["restarts"] if server else 0}
                with tempfile.TemporaryDirectory() as folder:
                    outcome = soak(Path(folder), server, remote=remote, lease=20, **given)
                print(name, "by lease" if remote else "by process id", outcome, flush=True)
                postgres.empty()


if __name__ == "__main__":
    main()
