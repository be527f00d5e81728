"""Whole notebooks under `%flow every-cell on`, beside plain nbclient.

    python -m benchmarks.notebooks FOLDER

times every notebook in the folder, each in a copy of its own folder: a first run, an unchanged one
in a new kernel, and one after an edit to a late cell. It also compares their outputs. Without a
folder, it runs the made-up notebooks below. Kernels are started before the clock is, but loading
flownb counts. Both sides are sent all their requests at once, as Run All sends them. Each
side's time is the better of two runs, but for the edited one.
"""

import asyncio
import copy
import hashlib
import logging
import os
import re
import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import nbformat
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from benchmarks.common import duration, heading, megabytes, row

SWITCH = "%load_ext flownb\n%flow every-cell on"
# Addresses, a cell's temporary file, dates and timings.
UNSTEADY = re.compile(
    r"0x[0-9a-f]{6,}|ipykernel_\d+/\d+|\d\d:\d\d:\d\d|\w{3}, \w+ \w+ \d{4}|(CPU times|Wall time).*"
)
PUZZLE = """\
total_{0} = 0
for n in range({0}, 30_000_000):
    total_{0} += n * n % 7
total_{0}"""
FRAME = """\
import numpy as np, pandas as pd
rng = np.random.default_rng(0)
df = pd.DataFrame({f"a{k}": rng.normal(size=1_200_000) for k in range(10)})"""
COLUMN = 'df = df.assign(b{0}=np.log1p(df["a{0}"].abs()) * df["a0"])'


class Run(NamedTuple):
    seconds: float
    outputs: list
    has_snapshot: bool = False


class RunAll(NotebookClient):
    async def async_execute_cell(self, cell, index, *args, **options):
        if index == 0:
            await asyncio.sleep(0.2)  # for the kernel to finish starting
            self.began = perf_counter()
            requests = iter([self.kc.execute(each.source) for each in self.nb.cells])
            self.kc.execute = lambda *_, **__: next(requests)
            self.kc.iopub_channel.get_msg = partial(self.receive, self.kc.iopub_channel.get_msg)
        await super().async_execute_cell(cell, index, *args, **options)
        self.seconds = perf_counter() - self.began

    async def receive(self, get_msg, **options):
        """nbclient drops an update that comes between two cells, which JupyterLab does not."""
        message = await get_msg(**options)
        if message["msg_type"] == "update_display_data":
            self._update_display_id(message["content"]["transient"]["display_id"], message)
        return message


def run(cells, folder, *, plain=False):
    node = new_notebook(
        cells=[new_code_cell(text) for text in ["pass" if plain else SWITCH, *cells]]
    )
    os.environ["JPY_SESSION_NAME"] = str(Path(folder, "timed.ipynb"))
    client = RunAll(node, resources={"metadata": {"path": str(folder)}}, log=logging.Logger("", 50))
    with open(os.devnull, "w") as nowhere:
        client.execute(stderr=nowhere)
    return Run(client.seconds, [shown(cell) for cell in node.cells[1:]], has_snapshot(folder))


def shown(cell):
    """What a person sees below a cell, but for warnings, which come only once in a process."""
    parts = []
    for output in cell.outputs:
        if output.get("name") == "stdout" and parts and parts[-1][0] == "stream":
            parts[-1][1] += output.text
        elif output.get("name") == "stdout":
            parts.append(["stream", output.text])
        elif "data" in output and output.metadata.get("flownb") != "mark":
            image = hashlib.sha1(output.data.get("image/png", "").strip().encode()).hexdigest()
            parts.append(
                [
                    f"{output.output_type} {image} {sorted(output.data)}",
                    output.data.get("text/plain", ""),
                ]
            )
    return [(kind, UNSTEADY.sub("", text)) for kind, text in parts]


def has_snapshot(folder):
    from flownb.cache.store import open_store

    store = Path(folder, ".flownb")
    query = "select 1 from results where instr(info, cast('\"snapshot\"' as blob))"
    return store.exists() and bool(open_store(store).sql(query))


def edited(cells):
    """Add an assignment to the cell that is four fifths of the way down."""
    cells, late = copy.copy(cells), len(cells) * 4 // 5
    magic, rest = re.match(r"(\s*%%.*\n)?((?s:.*))", cells[late]).groups("")
    cells[late] = f"{magic}edited = 1\n{rest}"
    return cells


def cells_of(path):
    cells = nbformat.read(path, 4).cells
    return [cell.source for cell in cells if cell.cell_type == "code" and cell.source.strip()]


def measure(path, kinds, seed):
    """Run a notebook in a copy of its folder, once for each of `kinds`, with hash seeds in turn."""
    cells, runs = cells_of(path), []
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(path.parent, folder, dirs_exist_ok=True)
        for place, kind in enumerate(kinds):
            os.environ["PYTHONHASHSEED"] = str(seed + place)
            texts = edited(cells) if "edited" in kind else cells
            runs.append(run(texts, folder, plain="plain" in kind))
    return runs


def differing(plain, again, runs):
    """The cells whose output is not the plain one, of those that are the same in two plain runs."""
    steady = [n for n, output in enumerate(plain.outputs) if output == again.outputs[n]]
    return [n + 1 for n in steady if any(r.outputs[n] != plain.outputs[n] for r in runs)]


def report(name, plain, again, ours):
    best, wrong = min(plain.seconds, again.seconds), differing(plain, again, ours)
    runs = [min(ours[kind::3], key=lambda each: each.seconds) for kind in range(3)]
    ratios = "".join(f"{duration(r.seconds):>10}{best / r.seconds:6.2f}" for r in runs)
    remark = "  snapshot" * runs[0].has_snapshot + f"  DIFFERS in cells {wrong}" * bool(wrong)
    print(f"{name[:44]:44}{duration(best):>10}{ratios}{remark}", flush=True)
    return best, *runs, wrong


def folder_of_notebooks(folder):
    print(f"{'':44}{'plain':>10}{'first':>16}{'unchanged':>16}{'edited':>16}")
    results = []
    for path in sorted(Path(folder).glob("**/[!.]*.ipynb")):
        # A search through a set can take ten times as long in another order, so both sides start
        # from the same seeds. A later kernel gets a new one, as it would in use.
        plain = measure(path, ["plain"], 10) + measure(path, ["plain, edited"], 20)
        ours = measure(path, ["first", "again", "edited"], 10)
        ours += measure(path, ["first", "again"], 20)
        results.append(report(path.stem, *plain, ours))
    if not results:
        sys.exit(f"There is no notebook in {folder}.")
    sum_up(results)


def sum_up(results):
    plain = sum(each[0] for each in results)
    heading(f"{len(results)} notebooks, in all")
    for place, (title, target) in enumerate(
        {"first run": 1, "unchanged": 5, "edited": None}.items(), 1
    ):
        row(title, sum(each[place].seconds for each in results), "plain", plain, faster=target)
        ratios = [each[0] / each[place].seconds for each in results]
        print(f"    median {statistics.median(ratios):.2f}, worst {min(ratios):.2f}")
    if steady := [each for each in results if not each[1].has_snapshot]:
        ours, theirs = sum(each[2].seconds for each in steady), sum(each[0] for each in steady)
        row(f"unchanged, the {len(steady)} with no snapshot", ours, "plain", theirs, faster=20)
    slow = [each for each in results if each[1].seconds > max(each[0] / 0.9, each[0] + 0.3)]
    print(f"first runs under 0.9 and 0.3 s longer: {len(slow)}")
    print(f"notebooks whose outputs differ: {sum(bool(each[4]) for each in results)}")


def main():
    heading("Made-up notebooks under every-cell, first run")
    for title, cells, target in (
        ("four cells of pure Python", list(map(PUZZLE.format, range(4))), {"faster": 1.7}),
        (
            "ten columns added to a 96 MB frame",
            [FRAME, *map(COLUMN.format, range(10))],
            {"within": 2},
        ),
    ):
        with tempfile.TemporaryDirectory() as folder:
            plain, ours = (run(cells, folder, plain=plain) for plain in (True, False))
            assert ours.outputs == plain.outputs
            row(title, ours.seconds, "plain", plain.seconds, **target)
            stored = sum(
                s.st_size / s.st_nlink for s in map(os.stat, Path(folder).glob(".flownb/values/*"))
            )
    row("the same, stored", stored, "the last frame", 192e6, within=1.5, show=megabytes)


if __name__ == "__main__":
    folder_of_notebooks(sys.argv[1]) if sys.argv[1:] else main()
