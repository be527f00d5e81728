"""A week of an hourly job that nobody watches, on a moved clock, with all that can go wrong.

Each run is a process of its own. The world is this test's server, which knows the time and faults.
"""

import json
import os
import random
import signal
import time
from collections import Counter
from datetime import datetime
from urllib.request import urlopen

import pytest

import flownb
from flownb.cache.journal import GRACE
from flownb.flow import run_store
from tests.interpreter import Interpreter
from tests.notebook import Notebook

HOURS = int(os.environ.get("FLOWNB_HOURS", 24 * 7))
FAULTS = [None] * 4 + ["down", "bad feed", "kill", "one item fails", "many items fail"]
CELLS = """
import json
from urllib.request import urlopen
def ask(what, data=None):
    return json.load(urlopen(f"{URL}{what}", data))
---
%%task feed
feed = ask("feed")
---
%%task checked
assert feed["good"]
checked = feed["time"]
---
%%task prices --each n in range(4) --limit 1 --allow-failures 1
ask(f"price/{n}") + 0 * checked
---
%%task publish
publish = ask(f"publish/{min(checked, *filter(None, prices))}", b"")
"""


def as_functions(url):
    def ask(what, data=None):
        return json.load(urlopen(f"{url}{what}", data))

    def checked(feed):
        assert feed["good"]
        return feed["time"]

    flow = flownb.Flow("hourly")
    flow.task(lambda: ask("feed"), name="feed")
    flow.task(checked)
    flow.task(lambda: range(4), name="numbers")
    options = {"each": "numbers", "limit": 1, "allow_failures": 1}
    flow.task(lambda n, checked: ask(f"price/{n}"), name="prices", **options)
    flow.task(
        lambda checked, prices: ask(f"publish/{min(checked, *filter(None, prices))}", b""),
        name="publish",
    )
    flow.run()


def as_cells(url):
    Notebook(CELLS.replace("{URL}", url)).run_all().run()


def job(kind, url, now):
    real, shift = time.time, now - time.time()
    time.time = lambda: real() + shift
    run_store.is_watched_kernel = lambda: False
    urlopen(f"{url}begin/{os.getpid()}")
    try:
        kind(url)
    except Exception:
        return False
    return True


class World:
    def __init__(self):
        self.now, self.fault, self.victim = 0, None, ""
        self.served, self.published = Counter(), []

    def answer(self, path):
        what, _, argument = path[1:].partition("/")
        if what == "begin":
            self.pid = int(argument)
            return 200, 0
        if self.fault == "kill" and path.startswith(self.victim):
            os.kill(self.pid, signal.SIGKILL)
            return 500, 0
        failing = {"down": "/publish", "one item fails": "/price/2"}
        failing["many items fail"] = ("/price/1", "/price/2")
        if path.startswith(failing.get(self.fault, ())):
            return 500, 0
        self.served[path if what == "price" else what] += 1
        if what == "publish":
            self.published.append(int(argument))
        good = self.fault != "bad feed"
        return 200, {"time": self.now, "good": good} if what == "feed" else self.now


@pytest.mark.parametrize(("kind", "hours"), [(as_functions, HOURS), (as_cells, HOURS // 4)])
def test_a_week(kind, hours, server):
    chance, world, python = random.Random(15), World(), Interpreter(1)
    server.answer = world.answer

    def run(now, fault):
        world.now, world.fault, world.published = now, fault, []
        try:
            succeeded = python.call(job, kind, server.url, now)
        except AssertionError:
            assert fault == "kill"
            return False
        if succeeded:
            assert [now - then <= GRACE for then in world.published] == [True]
        return succeeded

    for hour in range(hours):
        now = int(datetime(2030, 5, 1).timestamp()) + 3600 * hour
        fault, world.victim = (
            chance.choice(FAULTS),
            chance.choice(["/feed", "/price/2", "/publish"]),
        )
        world.served.clear()
        assert run(now, fault) == (fault in (None, "one item fails")), (hour, fault)
        if fault in (None, "one item fails") or chance.random() < 0.4:
            continue
        later = now + chance.randrange(5, 280)
        if fault != "kill" and chance.random() < 0.3:
            assert not run(later, fault)
            world.served["feed"] -= fault == "bad feed"
        assert run(later + 200, None), (hour, fault)
        repeated = [what for what, times in world.served.items() if times > 1]
        assert (len(world.served), repeated) == (6, ["feed"] * (fault == "bad feed")), (hour, fault)
    python.close()
