"""A workflow to be cut off, as functions and as cells, and what must be true afterwards.

Each task needs the one before it, and notes in a file that it has begun. Their values are
alternately small and large, so that a blow may fall in either kind of write to the store.
"""

import signal
import sys
from collections import Counter
from pathlib import Path

import flownb

ITEMS, LIMIT = 12, 3
TASKS = ["small", "large", "numbers", "squares", "larger", "total"]
CELLS = [
    """n = {n}
def note(n, name):
    with open(f"{folder}/{{n}}.log", "a") as log:
        print(name, file=log)""",
    "%%task small {options}\nnote(n, 'small')\nsmall = n + 1",
    "%%task large {options}\nnote(n, 'large')\nlarge = bytes([small % 256]) * 3_000_000",
    "%%task numbers {options}\nnote(n, 'numbers')\nnumbers = [large[-1] + i for i in range(12)]",
    "%%task squares {options} --limit 3 --each x in numbers\nnote(n, f'squares {{x}}')\nx * x",
    "%%task larger {options}\nnote(n, 'larger')\nlarger = squares * 20_000",
    "%%task total {options}\nnote(n, 'total')\ntotal = sum(larger)",
]


def cells(folder, lane, n):
    return [cell.format(folder=folder, n=n, options=f"--on {lane} --keep 1d") for cell in CELLS]


def functions(folder, lane):
    flow = flownb.Flow("victim", keep="1d")

    def note(n, name):
        with open(f"{folder}/{n}.log", "a") as log:
            print(name, file=log)

    @flow.task(on=lane)
    def small(n):
        note(n, "small")
        return n + 1

    @flow.task(on=lane)
    def large(n, small):
        note(n, "large")
        return bytes([small % 256]) * 3_000_000

    @flow.task(on=lane)
    def numbers(n, large):
        note(n, "numbers")
        return [large[-1] + i for i in range(ITEMS)]

    @flow.task(on=lane, each="numbers", limit=LIMIT)
    def squares(x, n):
        note(n, f"squares {x}")
        return x * x

    @flow.task(on=lane)
    def larger(n, squares):
        note(n, "larger")
        return squares * 20_000

    @flow.task(on=lane)
    def total(n, larger):
        note(n, "total")
        return sum(larger)

    return flow


def answer(n):
    return 20_000 * sum(((n + 1) % 256 + i) ** 2 for i in range(ITEMS))


def begun(folder, n):
    log = Path(folder, f"{n}.log")
    return log.read_text().splitlines() if log.exists() else []


def check_little_was_repeated(folder, n):
    """Only what was running at the blow may have run twice: one task, or a few items of one."""
    calls = Counter(begun(folder, n))
    again = [name.split()[0] for name in (calls - Counter(set(calls))).elements()]
    assert len(calls) == len(TASKS) - 1 + ITEMS, calls
    assert len(again) <= 1 or (set(again) == {"squares"} and len(again) <= LIMIT), calls


if __name__ == "__main__":
    flow = functions(*sys.argv[1:])
    for line in sys.stdin:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                run = flow.run(params={"n": int(line)})
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # for a blow that comes too late
            print(run["total"], flush=True)
        except (flownb.RunStopped, KeyboardInterrupt):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            print("stopped", flush=True)
