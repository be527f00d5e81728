"""Each feature of the work queue once, from Python and the command line, small and large."""

import logging
import os
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd

import flownb
from benchmarks.cli import print_times
from benchmarks.common import best_of

CASES = {"10": (10, False), "1,000,000": (1_000_000, False), "100,000 encrypted": (100_000, "x")}


def frame(size):
    n = np.arange(size)
    columns = {
        "number": n,
        "name": pd.Series(n).astype(str) + " Müller",
        "region": pd.Categorical.from_codes(n % 4, list("NESW")),
        "day": pd.Timestamp("2027-01-01") + pd.to_timedelta(n % 1000, "D"),
        "amount": np.where(n % 50, n / 4, np.nan),
    }
    tags = np.where(n >= size - 3, "rare", np.where(n % 20, "usual", "some"))
    return pd.DataFrame(columns), pd.Series(tags)


def refuse(item):
    raise flownb.BusinessError("no")


def features(folder, size, secret):
    rows, tags = frame(size)
    queue = flownb.Queue("bench", key="number", store=folder, secret=secret)
    environment = {"FLOWNB_QUEUE_SECRET": secret or "", "FLOWNB_SECRET": "", "FLOWNB_STORE": folder}

    def command(words):
        line = [sys.executable, "-m", "flownb", "queue", *words.split()]
        return lambda: subprocess.run(
            line, env=os.environ | environment, check=True, stdout=subprocess.DEVNULL
        )

    def export(name):
        return lambda: queue.export(f"{folder}/{name}", tags="some", reveal=True)

    return {
        "add a frame, with key and tags": lambda: queue.add(rows, tags=tags),
        "counts": queue.counts,
        "items, all": lambda: queue.items(reveal=True),
        "items, 3 by tag": lambda: queue.items(tags="rare"),
        "history, all": queue.history,
        "history, the last 10": lambda: queue.history(limit=10),
        "report by tag": lambda: queue.report("tag"),
        "export a twentieth to CSV": export("items.csv"),
        "export a twentieth to Excel": export("items.xlsx"),
        "flownb queue list": command("list"),
        "flownb queue items --limit 10": command("items bench --limit 10"),
        "flownb queue items --json, a twentieth": command("items bench --tags some --json"),
        "flownb queue work, 3 by tag": command("work bench builtins:id --tags rare --until-empty"),
        "forecast": lambda: queue.forecast("1h"),
        "fail a twentieth": lambda: queue.work(refuse, tags="some", batch=100),
        "retry them": queue.retry,
        "complete them": lambda: queue.work(id, tags="some", batch=100),
        "purge them": lambda: queue.purge(0),
    }


def main():
    logging.getLogger("flownb.queue").setLevel(logging.ERROR)
    times = {}
    for size, secret in CASES.values():
        with tempfile.TemporaryDirectory() as folder:
            for name, call in features(folder, size, secret).items():
                times.setdefault(name, []).extend(best_of(call, rounds=1))
    print_times("Work queue, items", CASES, times)
