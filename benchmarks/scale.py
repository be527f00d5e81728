"""Reuse on large inputs of the kinds that people bring, beside joblib.Memory where it can."""

import pickle
import shutil
import tempfile
from pathlib import Path
from time import perf_counter

import joblib
import numpy as np
import pandas as pd

import flownb
from benchmarks.common import best_of, heading, row

ROWS = 2_000_000


class Point:
    def __init__(self, n):
        self.n, self.label = n, "p"


def text():
    return pd.DataFrame({"name": pd.Series(np.arange(ROWS) * 7919).astype(str)})


def text_as_objects():
    return text().astype(object)


def categories_and_dates():
    numbers = np.arange(ROWS)
    kinds = pd.Categorical.from_codes(numbers % 1000, [f"kind {n}" for n in range(1000)])
    return pd.DataFrame({"kind": kinds, "when": pd.to_datetime(numbers, unit="s", utc=True)})


def dicts():
    return [{"id": n, "name": "x", "price": 1.5} for n in range(1_000_000)]


def objects():
    return [Point(n) for n in range(1_000_000)]


def size(value):
    return len(value)


def read_folder(folder):
    return sum(len(path.read_bytes()) for path in Path(folder).glob("*.txt"))


def seconds(call):
    start = perf_counter()
    call()
    return perf_counter() - start


def made_and_read(make, store):
    def ours():
        flow = flownb.Flow(store=store / "flownb")
        flow.task(make, name="value")
        flow.task(size)
        return flow.run()["size"]

    cached = joblib.Memory(store / "joblib", verbose=0).cache
    return ours, lambda: cached(size)(cached(make)())


def main():
    folder = Path(tempfile.mkdtemp())
    heading("One task makes a large value, and another reads it")
    for make in (text, text_as_objects, categories_and_dates):
        ours, theirs = made_and_read(make, folder / make.__name__)
        for title in ("first run", "again"):
            work = f"{make.__name__.replace('_', ' ')}, {title}"
            row(work, seconds(ours), "joblib.Memory", seconds(theirs))

    # joblib pickles these in Python, which is too slow to wait for.
    for make in (dicts, objects):
        ours = made_and_read(make, folder / make.__name__)[0]
        floor = seconds(lambda make=make: pickle.dumps(make()))
        row(f"a million {make.__name__}, first run", seconds(ours), "make and pickle", floor)

    heading("A task that reads a folder")
    times = []
    for count in (5_000, 50_000):
        files = folder / f"{count} files"
        files.mkdir()
        for number in range(count):
            (files / f"{number}.txt").write_text(str(number))
        flow = flownb.Flow(store=folder / "store")
        flow.task(read_folder)
        bare = min(seconds(lambda files=files: read_folder(files)) for _ in range(2))
        runs = [seconds(lambda f=flow, p=files: f.run(params={"folder": p})) for _ in range(2)]
        times.append((bare, *runs))
    for place, title in ((1, "first run"), (2, "nothing changed")):
        row(f"50,000 files, {title}", times[1][place], "reading them", times[1][0])
        row(f"50,000 files, {title}", times[1][place], "5,000 files", times[0][place], within=12)

    heading("Five stored tasks, after many runs")
    flows = [flownb.Flow(store=folder / name) for name in ("old", "new")]
    for flow, runs in zip(flows, (1000, 10), strict=True):
        for number in range(5):
            flow.task(size, name=f"t{number}", needs=["value"])
        for number in range(runs):
            flow.run(params={"value": str(number)})
    for title, act in {
        "run": lambda flow: flow.run(params={"value": "0"}),
        "why": lambda flow: flow.why(params={"value": "new"}),
        "history(-1)": lambda flow: flow.history(-1),
    }.items():
        old, new = best_of(*(lambda flow=flow, act=act: act(flow) for flow in flows))
        row(f"{title}, after 1,000 runs", old, "after 10", new)
    shutil.rmtree(folder)
