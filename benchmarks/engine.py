"""The cost of a task that does nothing, beside dask and Hamilton, and how that cost grows."""

import asyncio
import subprocess
import sys
from functools import partial
from types import ModuleType

import flownb
from benchmarks.common import best_of, heading, megabytes, peak_memory, row

WIDTH = 50
SHAPES = {
    "chain": lambda i: [i - 1] if i else [],
    "fan": lambda i: [0] if i else [],
    "layered": lambda i: (
        [i - WIDTH, (i // WIDTH - 1) * WIDTH + (i + 1) % WIDTH] if i >= WIDTH else []
    ),
}


def edges(shape, tasks):
    return {f"t{i}": [f"t{j}" for j in SHAPES[shape](i)] for i in range(tasks)}


def nothing(*inputs):
    return None


async def nothing_async(*inputs):
    return None


def with_flownb(graph, lane):
    flow, fn = flownb.Flow(store=None), nothing_async if lane == "async" else nothing
    for name, needs in graph.items():
        flow.task(fn, name=name, needs=needs, on=lane)
    flow.run()


def with_dask(graph, get):
    get({name: (nothing, *needs) for name, needs in graph.items()}, list(graph))


def hamilton_module(graph, body="return 0", prefix="async def"):
    """Hamilton reads a graph from a module's functions. Compiling them is not counted."""
    module = sys.modules["graph"] = ModuleType("graph")
    for name, needs in graph.items():
        parameters = ", ".join(f"{need}: int" for need in needs)
        exec(f"{prefix} {name}({parameters}) -> int: {body}", vars(module))
    return module


def with_hamilton(graph, module):
    from hamilton import async_driver

    async def run():
        driver = await async_driver.Builder().with_modules(module).build()
        await driver.execute(list(graph))

    asyncio.run(run())


def alone(lane, shape, tasks):
    """Seconds for one run. Beside the peers' many objects, the collector would leave a small run
    alone and sweep them all in a large one."""
    command = [sys.executable, "-m", "benchmarks.engine", lane, shape, str(tasks)]
    return float(subprocess.check_output(command))


def main():
    import dask
    import dask.threaded

    heading("Empty tasks, built and run with no store: time for each task")
    sys.setrecursionlimit(100_000)  # for Hamilton on a chain
    for lane in ("sync", "thread", "async"):
        for shape in SHAPES:
            for tasks in (1_000, 10_000):
                graph = edges(shape, tasks)
                if lane == "async":
                    peer, target = "Hamilton", 3
                    theirs = partial(with_hamilton, graph, hamilton_module(graph))
                else:
                    peer, target = "dask", 2
                    get = dask.get if lane == "sync" else dask.threaded.get
                    theirs = partial(with_dask, graph, get)
                rounds = 7 if tasks == 1_000 else 3
                a, b = best_of(partial(with_flownb, graph, lane), theirs, rounds=rounds)
                row(f"{lane}, {shape}, {tasks:,}", a / tasks, peer, b / tasks, faster=target)

    heading("Peak memory: 10,000 tasks")
    graph = edges("layered", 10_000)
    ours = peak_memory(partial(with_flownb, graph, "thread"))
    theirs = peak_memory(partial(with_dask, graph, dask.threaded.get))
    row("thread, layered", ours, "dask", theirs, show=megabytes)

    heading("Growth: 100,000 tasks, each size in a new process")
    for lane, shape in (("sync", "chain"), ("thread", "layered"), ("async", "fan")):
        turns = [[alone(lane, shape, n) for n in (100_000, 10_000)] for _ in range(3)]
        large, small = map(min, zip(*turns, strict=True))
        row(f"{lane}, {shape}, time", large, "10,000 tasks", small, within=12)
        runs = [partial(with_flownb, edges(shape, n), lane) for n in (100_000, 10_000)]
        large, small = map(peak_memory, runs)
        row(f"{lane}, {shape}, memory", large, "10,000 tasks", small, within=12, show=megabytes)

    heading("Import, in a new interpreter")
    imports = [[sys.executable, "-c", line] for line in ("from flownb import Flow", "import dask")]
    ours, theirs = best_of(*(partial(subprocess.check_call, c) for c in imports), rounds=10)
    row("from flownb import Flow", ours, "import dask", theirs, faster=1)


if __name__ == "__main__":
    lane, shape, tasks = sys.argv[1:]
    with_flownb(edges(shape, 10), lane)
    print(*best_of(partial(with_flownb, edges(shape, int(tasks)), lane), rounds=1))
