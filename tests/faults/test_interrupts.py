"""An interrupt at any step of the main thread, in flownb's own code as well as in a task's."""

import signal
import sys
import threading
from contextlib import suppress
from random import Random

import pytest

import flownb
from flownb.lanes.job import PACKAGE
from flownb.tracing.patches import TRACING, Router
from tests.faults.helpers import ROUNDS, SEED, Interrupter
from tests.lanes.helpers import until
from tests.notebook import Notebook

STOPS = (KeyboardInterrupt, flownb.RunStopped)


@pytest.fixture(autouse=True)
def unwatched():
    """An interrupt at the very edge of a sync task leaves `os.stat` wrapped, which is harmless."""
    users = TRACING.users
    yield
    while TRACING.users > users:
        TRACING.release()


def patches():
    """What a run replaces for as long as it lasts."""
    return sys.stdout, threading.Thread.start, signal.getsignal(signal.SIGINT)


def interrupted(act, rounds, within=("",)):
    """Calls `act(number)` again and again, interrupted somewhere, and yields each number."""
    before, chance = patches(), Random(SEED)
    act(0)  # imports are slow, and Python's own business
    with Interrupter(within=within) as whole:
        act(1)
    for number in range(2, 2 + rounds * ROUNDS):
        blow = Interrupter(chance.randint(1, whole.steps), within=within)
        with suppress(*STOPS), blow:
            act(number)
        print("interrupted at", blow.place)
        yield number
        until(lambda: patches() == before, 10)


@pytest.mark.parametrize("lane", ["sync", "thread", *(["async", "process"] if ROUNDS > 1 else [])])
@pytest.mark.parametrize("how", ["run", "start"])
def test_functions(lane, how):
    flow = flownb.Flow()

    @flow.task(on=lane, uses="door")
    def small(n):
        print(n)
        return n + 1

    @flow.task(on=lane)
    def large(small):
        return str(small) * 50_000

    def act(n):
        if how == "run":
            flow.run(params={"n": n})
        else:
            flow.start(params={"n": n}).wait()

    for n in interrupted(act, 20):
        if how == "start":  # it may have been started just before the interrupt
            until(lambda: not isinstance(sys.stdout, Router))
        assert flow.run(params={"n": n})["large"] == str(n + 1) * 50_000


CELLS = """
n = {}
---
%%task small --on sync
print(n)
small = [n + 1]
---
%%task large
large = str(small[0]) * 50_000
---
size = len(large)
---
%%task last
small.append(size)
---
%flow run
"""


def test_cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    book = Notebook(CELLS)

    def act(n):
        book.cells["c0"] = f"n = {n}"
        book.run_all()

    try:
        for n in interrupted(act, 15, within=[PACKAGE]):  # the rest is IPython's business
            act(n)
            assert book.show("small") == repr([n + 1, len(str(n + 1)) * 50_000])
    finally:
        book.close()


@pytest.mark.parametrize("lane", ["sync", "thread", "async"] if ROUNDS > 1 else ["sync"])
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_queue(database, lane, request):
    url = request.getfixturevalue("postgres").url if database == "postgres" else None
    with flownb.Queue("jobs", url=url, key="n", lease=1, max_attempts=100, fsync=False) as queue:

        def act(n):
            queue.add_once(str(n), lambda: [{"n": 3 * n + i} for i in range(3)])
            if item := queue.next():
                item.complete(item.key)
            queue.work(lambda item: item.key, on=lane, progress=False)

        for n in interrupted(act, 8):
            act(n)
        # An item that `next` had just claimed comes back when its lease ends.
        until(lambda: not queue.work(lambda item: item.key, progress=False).left)
        items = queue.items()
        assert items["result"].tolist() == items["key"].tolist()
        assert len(items) == 3 * (n + 1)
        assert (queue.history()["event"] == "completed").sum() == len(items)
