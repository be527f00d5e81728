"""Stored tasks beside joblib.Memory and Hamilton's cache. Each figure is from a new process."""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from time import perf_counter

from benchmarks.common import heading, megabytes, row

TASKS, ROWS = 1000, 2_500_000  # ten columns of eight bytes make 200 MB


def step(before):
    return before + 1


def add(before, amount):
    return before + amount


def load():
    import numpy as np
    import pandas as pd

    return pd.DataFrame({f"c{n}": np.arange(ROWS, dtype=float) + n for n in range(10)})


def second(load):
    return load + 1


def third(second):
    return second * 2


def fourth(third):
    return third - 3


def fifth(fourth):
    return fourth / 4


FRAME_STEPS = (load, second, third, fourth, fifth)


def flownb_chain(folder):
    from flownb import Flow

    def run():
        flow = Flow("chain", store=folder)
        for n in range(TASKS):
            flow.task(step, name=f"t{n}", needs=[f"t{n - 1}" if n else "start"])
        assert flow.run(params={"start": 0})[f"t{TASKS - 1}"] == TASKS

    return run


def joblib_chain(folder):
    import joblib

    def run():
        cached, value = joblib.Memory(folder, verbose=0).cache(step), 0
        for _ in range(TASKS):
            value = cached(value)
        assert value == TASKS

    return run


def flownb_partial_chain(folder):
    from flownb import Flow

    def run():
        flow = Flow("chain", store=folder)
        for n in range(TASKS):
            flow.task(partial(add, amount=n), name=f"t{n}", needs=[f"t{n - 1}" if n else "start"])
        assert flow.run(params={"start": 0})[f"t{TASKS - 1}"] == sum(range(TASKS))

    return run


def joblib_partial_chain(folder):
    import joblib

    def run():
        cached, value = joblib.Memory(folder, verbose=0).cache(add), 0
        for n in range(TASKS):
            value = cached(value, amount=n)
        assert value == sum(range(TASKS))

    return run


def flownb_frames(folder):
    from flownb import Flow

    def run():
        flow = Flow("frames", store=folder)
        for function in FRAME_STEPS:
            flow.task(function)
        return flow.run()["fifth"]

    return run


def joblib_frames(folder):
    import joblib

    return lambda: _through(map(joblib.Memory(folder, verbose=0).cache, FRAME_STEPS))


def unstored_frames(folder):
    return lambda: _through(FRAME_STEPS)


def _through(steps):
    values = []
    for function in steps:
        values = [function(*values)]
    return values[0]


def hamilton_frames(folder):
    import pandas as pd
    from hamilton import ad_hoc_utils, driver

    for function in FRAME_STEPS:
        names = [*function.__code__.co_varnames[: function.__code__.co_argcount], "return"]
        function.__annotations__ = dict.fromkeys(names, pd.DataFrame)
    module = ad_hoc_utils.create_temporary_module(*FRAME_STEPS, module_name="frames")
    builder = driver.Builder().with_modules(module)
    return lambda: builder.with_cache(path=folder).build().execute(["fifth"])["fifth"]


def flownb_items(folder, count):
    from flownb import Flow

    flow = Flow("items", store=folder)
    flow.task(step, each="numbers")
    return lambda: flow.run(params={"numbers": range(int(count))})["step"]


def flownb_long_chain(folder):
    from flownb import Flow

    flow = Flow("long", store=folder)
    flow.task(load, name="t0")
    for n in range(1, 20):
        flow.task(second, name=f"t{n}", needs=[f"t{n - 1}"])
    return flow.run


def touch_memory():
    """A virtual machine takes back free pages, and whoever uses them next pays five times the
    cost of the write itself. So each side starts with pages that have just been used."""
    with tempfile.TemporaryFile() as file:
        block = b"x" * 200_000_000
        for _ in range(9):
            file.write(block)


def measure(work, folder, *arguments):
    """Seconds for the work alone, after its imports; and the process's peak memory in bytes."""
    command = [sys.executable, "-m", "benchmarks.store", work, folder, *map(str, arguments)]
    return tuple(map(float, subprocess.check_output(command, text=True).split()[-2:]))


def first_and_again(works, *arguments, rounds=3):
    """For each work, its best (seconds, bytes) on an empty store and then on the full one."""
    results = {work: [] for work in works}
    for _ in range(rounds):
        for work in works:
            folder = tempfile.mkdtemp()
            if "frames" in work:
                touch_memory()
            results[work].append([measure(work, folder, *arguments) for _ in range(2)])
            shutil.rmtree(folder)
    return [[min(run[n] for run in runs) for n in range(2)] for runs in results.values()]


def main():
    heading("Stored tasks")
    for title, work in ("1,000 tasks", "chain"), ("1,000 partials", "partial_chain"):
        ours, joblib = first_and_again([f"flownb_{work}", f"joblib_{work}"], rounds=7)
        row(f"{title}, first run", ours[0][0], "joblib.Memory", joblib[0][0], faster=2)
        row(f"{title}, nothing changed", ours[1][0], "joblib.Memory", joblib[1][0], faster=3)

    works = ["flownb_frames", "joblib_frames", "hamilton_frames", "unstored_frames"]
    ours, joblib, hamilton, bare = first_and_again(works)
    cost = [first[0] - bare[0][0] for first, _ in (ours, joblib)]
    row("five 200 MB frames, cost of storing", cost[0], "joblib.Memory", cost[1], faster=3)
    row("the same, peak memory", ours[0][1], "joblib.Memory", joblib[0][1], show=megabytes)
    row("the same, read the last value", ours[1][0], "Hamilton", hamilton[1][0], faster=8)
    row("the same, read the last value", ours[1][0], "joblib.Memory", joblib[1][0], faster=20)

    (few,), (many,) = (first_and_again(["flownb_items"], n, rounds=3) for n in (10_000, 100_000))
    for n, title in enumerate(("first run", "nothing changed")):
        row(f"100,000 items, {title}", many[n][0], "10,000 items", few[n][0], within=12)
    row(
        "100,000 items, peak memory",
        many[0][1],
        "10,000 items",
        few[0][1],
        within=12,
        show=megabytes,
    )
    ((chain, _),) = first_and_again(["flownb_long_chain"], rounds=1)
    row("twenty 200 MB frames, peak memory", chain[1], "the limit", 1e9, within=1, show=megabytes)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        import resource

        if "chain" not in sys.argv[1] or "long" in sys.argv[1]:
            import pandas  # noqa: F401
        work = globals()[sys.argv[1]](*sys.argv[2:])
        start = perf_counter()
        work()
        seconds = perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(seconds, peak * (1 if sys.platform == "darwin" else 1024))
