"""The teaching lab: how steady the four patterns are, how near what-if comes, and what the
experiments cost.
"""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from random import Random
from tempfile import TemporaryDirectory

import flownb
from benchmarks.common import best_of, duration
from flownb import Parallel
from flownb.lab.branches import branch
from flownb.lab.classroom import interleaved

RUNS = 50


def patterns():
    """Branches that only sleep, with no hand-shake, beside one busy process for each CPU."""
    spin = [sys.executable, "-c", "while True: pass"]
    burners = [subprocess.Popen(spin) for _ in range(os.cpu_count())]
    pairs = [p for x in ("thread", "async") for p in [(x, x), ("sync", x), (x, "sync")]]
    try:
        for left, right in [("sync", "sync"), *pairs]:
            tree = Parallel(branch("a", left, seconds=0.008), branch("b", right, seconds=0.008))
            with redirect_stdout(StringIO()):
                held = sum(interleaved(flownb.run(tree)) == (left != "sync") for _ in range(RUNS))
            print(f"{left} then {right}: as taught in {held} of {RUNS} runs")
    finally:
        for burner in burners:
            burner.kill()


def what_if():
    errors = []
    for seed in range(4):
        random, flow = Random(seed), flownb.Flow(store=None)
        for number in range(12):
            needs = [f"t{n}" for n in range(number) if random.random() < 0.15]
            seconds = random.uniform(0.05, 0.3)
            flow.task(lambda *_, s=seconds: time.sleep(s), name=f"t{number}", needs=needs)
        predicted = flownb.what_if(flow.run(workers=1))
        errors += [abs(predicted[n] / flow.run(workers=n).progress.now - 1) for n in (2, 3, 4, 8)]
    print(f"what-if: at most {max(errors):.1%} off, in {len(errors)} runs of 12 waiting tasks")


def costs():
    async def walk():
        for _ in range(5):
            await asyncio.sleep(1)

    before = time.perf_counter()
    found = flownb.explore(Parallel(walk, walk), list, list)
    print(f"explore: {len(found.orders)} orders in {time.perf_counter() - before:.1f} s")
    flow = flownb.Flow()
    flow.task(lambda number: number, name="echo", each="numbers")
    before = time.perf_counter()
    test = flownb.check_idempotent(flow, list, list, params={"numbers": range(20)})
    print(f"crash test: {len(test.trials)} points in {time.perf_counter() - before:.1f} s")


def large_runs():
    for count in (500, 100_000):
        flow = flownb.Flow(store=None)
        for number in range(count):
            needs = [f"t{number - 25}"] if number >= 25 else []
            flow.task(lambda *_: None, name=f"t{number}", needs=needs)
        run = flow.run()
        shown = flownb.replay(run)
        shown.slider.value = shown.slider.max
        predict, back = best_of(partial(flownb.what_if, run), partial(step_back, shown), rounds=2)
        print(f"{count:,} tasks: what-if {duration(predict)}, replay's step back {duration(back)}")


def step_back(replay):
    replay.slider.value -= 1


def main():
    print("\nThe teaching lab")
    with TemporaryDirectory() as store:
        os.environ["FLOWNB_STORE"] = store
        costs()
    large_runs()
    what_if()
    patterns()
