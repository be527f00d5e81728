"""Each `flownb` command once, on a small and a large notebook, and after many runs."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import flownb
from benchmarks.cli import command, print_times, write
from benchmarks.common import best_of, row

CASES = {"10 cells": (10, 0), "500 cells": (500, 0), "10, and 1,000 runs": (10, 1000)}
COMMANDS = {
    "run, plain cells": "run plain.ipynb",
    "run, task cells": "run in.ipynb",
    "run again, --output --report": "run in.ipynb --output out.ipynb --report out.html",
    "why": "why in.ipynb",
    "graph -o .svg": "graph in.ipynb -o out.svg",
    "history": "history in.ipynb",
    "history --run -1": "history in.ipynb --run -1",
    "clean": "clean in.ipynb",
}
LOAD = """
from time import perf_counter
start = perf_counter()
import flownb
assert flownb.load("in.ipynb", "earlier", {}) == {}
print(perf_counter() - start)
"""


def prepare(folder, cells, runs):
    code = ["x0 = 1", *(f"x{n} = x{n // 2} + {n}\nprint(x{n})" for n in range(1, cells))]
    write(folder / "plain.ipynb", code)
    write(folder / "in.ipynb", ["%load_ext flownb", *(f"%%task\n{cell}" for cell in code)])
    flow = flownb.Flow("in.ipynb", store=folder / "store")  # the notebook's own name and store
    flow.task(lambda day: day, name="earlier")
    for day in range(runs):
        flow.run(params={"day": day})


def loading():
    print("\nA new process imports flownb and loads a small value, with 1,000 past runs")
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), 10, 1000)
        Path(folder, "store").rename(Path(folder, ".flownb"))
        for which, value in ("", 999), ("run=3", 2), ("params={'day': 5}", 5):
            words = [sys.executable, "-c", LOAD.format(which, value)]
            best = min(float(subprocess.check_output(words, cwd=folder)) for _ in range(5))
            row(f"load({which})", best, "the limit", 0.3, within=1)


def main():
    times = {name: [] for name in COMMANDS}
    for cells, runs in CASES.values():
        with tempfile.TemporaryDirectory() as name:
            prepare(Path(name), cells, runs)
            for title, words in COMMANDS.items():
                times[title] += best_of(partial(command, Path(name), words), rounds=1)
    print_times("Commands", CASES, times)
    loading()
