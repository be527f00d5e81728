"""Work on a disk with less and less room. `test_full_disk.py` runs this in a process of its own."""

import gc
import os
import resource
import shutil
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

import flownb
from tests.faults import victim
from tests.faults.helpers import ROUNDS, SEED

REFUSALS = (flownb.FlowError, flownb.RunFailed)
WORDS = ("space", "full", "too large", "disk I/O")
WHOLE = {str(number): 10_000 * 3**number for number in range(5)}  # the size of each `Part`


@contextmanager
def only(room):
    """Leaves this many bytes: on the disk if it is our own, or else for each file."""
    if not os.path.ismount("."):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    else:
        with open("ballast", "wb") as ballast, suppress(OSError):
            os.posix_fallocate(ballast.fileno(), 0, max(1, shutil.disk_usage(".").free - room))
    try:
        yield
    except REFUSALS as error:
        assert any(word in str(error) for word in WORDS), error
        refusals.append(str(error))
        sys.last_value = error  # as a kernel keeps it, with all that it refers to
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        Path("ballast").unlink(missing_ok=True)


def store(n, room):
    flow = victim.functions(logs, "thread")
    with only(room):
        assert flow.run(params={"n": n})["total"] == victim.answer(n)
    assert flow.run(params={"n": n})["total"] == victim.answer(n)
    if os.path.ismount("."):  # else the log itself was limited
        victim.check_little_was_repeated(logs, n)
        with only(0):
            assert flow.clean()[0] > 0
        assert not list(flow.folder.glob("values/*")), "cleaning is the cure for a full disk"
    assert (flow.folder / ".gitignore").read_text() == "*\n"


def cells(n, room):
    from tests.notebook import Notebook

    book = Notebook(victim.cells(logs, "thread", 1000 + n), saved=False)
    with only(room):
        book.run_all().run()
    book.run_all().run()
    assert book.show("total") == str(victim.answer(1000 + n))
    if os.path.ismount("."):
        victim.check_little_was_repeated(logs, 1000 + n)
    book.execute("%flow clean")
    book.close()


class Part(flownb.Task):
    def __init__(self, number):
        self.number = number

    def requires(self):
        return Part(self.number - 1) if self.number else None

    def output(self):
        return flownb.LocalFileTarget(f"parts/{self.number}")

    def run(self):
        with self.output().open("w") as file:
            for _ in range(100 * 3**self.number):
                file.write("x" * 99 + "\n")


def sizes():
    return {path.name: path.stat().st_size for path in Path("parts").glob("*")}


def targets(n, room):
    with only(room):
        flownb.run(Part(4))
    assert sizes().items() <= WHOLE.items(), sizes()
    flownb.run(Part(4))
    assert sizes() == WHOLE
    shutil.rmtree("parts")


def queue(n, room):
    rows, added = [{"n": i, "text": "x" * 500} for i in range(40)], []

    def opened():
        return flownb.Queue(f"jobs {n}", key="n", lease=1, fsync=False)

    with only(room), opened() as jobs:
        added += jobs.add_once("first", lambda: rows[:20])
        jobs.work(lambda item: item.key, workers=2)
        added += jobs.add_once("second", lambda: rows[20:])
    with opened() as jobs:
        assert jobs.items().index.size == len(added)
        jobs.add_once("first", lambda: rows[:20])
        jobs.add_once("second", lambda: rows[20:])
        while jobs.work(lambda item: item.key).left:
            pass
        assert sorted(jobs.items()["result"].astype(int)) == list(range(40))
        assert (jobs.history()["event"] == "completed").sum() == 40


if __name__ == "__main__":
    logs, chance = sys.argv[1], Random(SEED)
    for work, most in (store, 2e7), (cells, 2e7), (targets, 2e6), (queue, 1e6):
        refusals, rounds = [], 3 * ROUNDS
        for n in range(rounds):
            if n % 2 == 0:  # or else the store is in use already
                shutil.rmtree(".flownb", ignore_errors=True)
                flownb.cache.store._opened.cache_clear()
                gc.collect()
            work(n, 0 if n < 2 else int(most ** chance.uniform(0.6, 1)))
        assert refusals
        print(f"{work.__name__}: {len(refusals)} of {rounds} ran out of room")
