"""What `%%task` adds to a cell, in a real kernel."""

import json
import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks.common import heading, row
from tests.kernel.driver import Kernel

FRAME = """
import numpy as np, pandas as pd
n = 3_000_000
data = pd.DataFrame({f"c{k}": np.arange(n, dtype=float) for k in range(6)})
data["text"] = pd.Series(np.arange(n) + 10**10).astype(str)
"""
DICTS = "data = [{'id': k, 'name': 'x', 'price': 1.5} for k in range(1_000_000)]"


def seconds(cells, *, plain=False, warm_up=(), finish=()):
    """To execute the cells of a saved notebook one after another, and then `finish`."""
    with tempfile.TemporaryDirectory() as folder:
        saved = [{"id": f"c{n}", "cell_type": "code"} for n in range(len(warm_up) + len(cells))]
        Path(folder, "book.ipynb").write_text(json.dumps({"cells": saved}))
        kernel = Kernel(Path(folder), plain=plain)
        try:
            for number, cell in enumerate([*warm_up, *cells, *finish]):
                if number == len(warm_up):
                    start = perf_counter()
                reply = kernel.execute(cell, f"c{number}")
                assert reply.status == "ok", reply.error
            return perf_counter() - start
        finally:
            kernel.close()


def main():
    heading("Cells: four that each wait 0.3 s")
    waiting = ["import time", *(f"%%task t{n}\ntime.sleep(0.3); v{n} = 1" for n in range(4))]
    runs = ("%flow run", "%flow run --sequential")
    together, in_turn = (min(seconds([run], warm_up=waiting) for _ in range(3)) for run in runs)
    row("%flow run, with its dashboard", together, "--sequential", in_turn, faster=3.3)

    heading("Cells: the time added to each")
    warm = ["%%task warm\nwarm = 1", "%flow run"]
    for count in (10, 500):
        cells = [f"v{n} = {f'v{n // 2}' if n else 0} + {n}" for n in range(count)]
        tasks = [f"%%task t{n}\n{cell}" for n, cell in enumerate(cells)]
        runs = [
            (
                seconds(cells, plain=True, warm_up=["1"]),
                seconds(cells, warm_up=warm),
                seconds(
                    tasks,
                    warm_up=warm,
                    finish=[f"print({', '.join(f'v{n}' for n in range(count))})"],
                ),
            )
            for _ in range(3)
        ]
        bare, loaded, as_tasks = (min(times) / count for times in zip(*runs, strict=True))
        row(f"plain cell, {count} cells", loaded - bare, "the limit", 0.001, within=1)
        row(
            f"task cell, declared and run, {count} cells",
            as_tasks - bare,
            "the limit",
            0.005,
            within=1,
        )

    for title, make, limit in (
        ("200 MB frame", FRAME, 0.05),
        ("million dicts", DICTS, 0.4),
    ):
        ready = [f"%%task make\n{make}", "%flow run"]
        for body in ("n = len(data)", "n = [len(data)]", "n = data[:5]"):
            cost = min(seconds([f"%%task reader\n{body}", "n"], warm_up=ready) for _ in range(2))
            row(f"{title}, read by {body[4:]}", cost, "the limit", limit, within=1)


if __name__ == "__main__":
    main()
