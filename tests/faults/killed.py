"""SIGKILL at a chosen step of a write. `test_kills.py` runs this in a process of its own.

Each piece of work is a function that may be cut off anywhere, and a check of what it then leaves.
"""

import os
import shutil
import signal
import traceback
from pathlib import Path
from random import Random

import numpy  # noqa: F401 (loading it in every child would be slow)

import flownb
from tests.faults import victim
from tests.faults.full_disk import WHOLE, Part, sizes
from tests.faults.helpers import ROUNDS, SEED, Interrupter

WRITERS = tuple(
    os.path.join("flownb", place) for place in ("db", "reuse", "queue", "flow/targets.py")
)


def store(n):
    assert victim.functions(".", "sync").run(params={"n": n})["total"] == victim.answer(n)


def store_is_right(n):
    store(n)
    victim.check_little_was_repeated(".", n)


def targets(n):
    flownb.run(Part(2), on="sync")


def targets_are_right(n):
    assert {(name, size) for name, size in sizes().items() if name[0] != "."} <= WHOLE.items()
    targets(n)
    assert [sizes()[name] for name in "012"] == [WHOLE[name] for name in "012"]
    shutil.rmtree("parts")


def queue(n):
    def handle(item):
        with open(f"queue {n}.log", "a") as log:
            print(item.key, file=log)
        return item.key

    with flownb.Queue(f"jobs {n}", key="n", fsync=False) as jobs:
        jobs.add_once("all", lambda: [{"n": i} for i in range(4)])
        jobs.work(handle, on="sync")
        return [jobs.get(number).result for number in range(1, 5)], jobs.counts()


def queue_is_right(n):
    results, counts = queue(n)
    assert (results, counts["completed"], counts["pending"]) == ([0, 1, 2, 3], 4, 0)
    assert len(Path(f"queue {n}.log").read_text().split()) <= 5


def in_a_child(call, *arguments):
    """Returns its exit status."""
    if not (pid := os.fork()):
        try:
            call(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def cut_off(work, n, at):
    with Interrupter(at, signal.SIGKILL, WRITERS) as counter:
        work(n)
    Path("steps").write_text(str(counter.steps))


if __name__ == "__main__":
    chance, rounds = Random(SEED), 3 * ROUNDS
    flownb.Queue, flownb.run  # noqa: B018 (imported once, here)
    for work, check in [
        (store, store_is_right),
        (targets, targets_are_right),
        (queue, queue_is_right),
    ]:
        assert in_a_child(cut_off, work, 0, None) == in_a_child(check, 0) == 0
        steps, killed = int(Path("steps").read_text()), 0
        for n in range(1, rounds + 1):
            if n % 2:  # or else the store is in use already
                shutil.rmtree(".flownb")
            status = in_a_child(cut_off, work, n, at := chance.randint(1, steps))
            assert status in (0, -signal.SIGKILL) and in_a_child(check, n) == 0, (work, n, at)
            killed += status != 0
        assert killed
        print(f"{work.__name__}: {killed} kills among {steps} steps", flush=True)
