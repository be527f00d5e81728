"""`flownb run --every-cell` beside papermill, each as a whole command on an ordinary notebook.

Set PAPERMILL to that command's path if it is installed in another environment.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from nbformat import v4

from benchmarks.common import best_of, duration, heading, row

PAPERMILL = os.environ.get("PAPERMILL") or Path(sys.executable).with_name("papermill")
# Four waits of 5 s, which stand for downloads or queries.
INDEPENDENT = [
    "import time",
    *(f"time.sleep(5)\n{name} = {number}" for number, name in enumerate("abcd")),
    "print(a + b + c + d)",
]
# A chain, so nothing overlaps. Each link computes for 7 s of CPU time on any machine.
COMPUTING = [
    "import time\n\ndef compute(seed):\n    end = time.thread_time() + 7\n"
    "    while time.thread_time() < end:\n        total = sum(n * seed for n in range(100_000))\n"
    "    return total % 1000 + 1",
    "a = compute(3)",
    "b = compute(a)",
    "c = compute(b)",
    "print(a, b, c)",
]


def write(path, cells):
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    node = v4.new_notebook(cells=[*map(v4.new_code_cell, cells)], metadata={"kernelspec": kernel})
    nbformat.write(node, path)


def call(folder, *words):
    environment = os.environ | {"FLOWNB_STORE": str(folder / "store")}
    subprocess.run(words, cwd=folder, env=environment, check=True, capture_output=True)


def command(folder, words):
    call(folder, sys.executable, "-m", "flownb", *words.split())


def commands(folder, cells):
    write(folder / "in.ipynb", cells)

    def ours():
        command(folder, "run in.ipynb --every-cell --output ours.ipynb")

    def afresh():
        shutil.rmtree(folder / "store", ignore_errors=True)
        ours()

    return afresh, ours, lambda: call(folder, PAPERMILL, "in.ipynb", "theirs.ipynb")


def print_times(title, cases, times):
    """A table with no peer: a column for each case."""
    print(f"\n{title:40}" + "".join(f"{case:>19}" for case in cases))
    for work, seconds in times.items():
        print(f"{work:40}" + "".join(f"{duration(each):>19}" for each in seconds))


def check(folder):
    ours, theirs = (nbformat.read(folder / f"{name}.ipynb", 4) for name in ("ours", "theirs"))
    assert ours.cells[-1].outputs[0].text == theirs.cells[-1].outputs[0].text


def main():
    heading("The command line")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        afresh, _, papermill = commands(folder, ["x = 1", "print(x)"])
        first, theirs = best_of(afresh, papermill, rounds=3)
        row("two trivial cells", first, "papermill", theirs)

        afresh, _, papermill = commands(folder, INDEPENDENT)
        first, theirs = best_of(afresh, papermill, rounds=1)
        check(folder)
        row("four independent 5 s cells, first run", first, "papermill", theirs, faster=2)

        afresh, again, papermill = commands(folder, COMPUTING)
        first, theirs = best_of(afresh, papermill, rounds=1)
        (second,) = best_of(again, rounds=3)
        check(folder)
        row("21 s of computation, first run", first, "papermill", theirs)
        row("21 s of computation, second run", second, "papermill", theirs, faster=10)
