"""Tasks that wait, tasks in a warm process, and items on a Dask cluster, beside the peers."""

import math
import os
import tempfile
import time
from functools import partial

import flownb
from benchmarks.common import best_of, heading, row
from benchmarks.engine import edges, hamilton_module, nothing

WAITERS = [f"t{i}" for i in range(1_000)]


def wait():
    time.sleep(0.05)


def waiting_flownb():
    with tempfile.TemporaryDirectory() as store:
        flow = flownb.Flow(store=store)
        for name in WAITERS:
            flow.task(wait, name=name)
        flow.run()


def waiting_dask():
    import dask.threaded

    dask.threaded.get(dict.fromkeys(WAITERS, (wait,)), WAITERS)


def waiting_hamilton():
    from hamilton import driver
    from hamilton.plugins.h_threadpool import FutureAdapter

    module = hamilton_module({name: [] for name in WAITERS}, "wait(); return 0", "def")
    module.wait = lambda: wait()
    driver.Builder().with_modules(module).with_adapters(FutureAdapter()).build().execute(WAITERS)


def waiting():
    heading("1,000 tasks that wait 50 ms, default settings")
    (ours,) = best_of(waiting_flownb, rounds=2)
    row("thread", ours, "64 perfect threads", math.ceil(len(WAITERS) / 64) * 0.05, within=1.1)
    for peer, run in (("dask", waiting_dask), ("Hamilton", waiting_hamilton)):
        row("thread", ours, peer, *best_of(run, rounds=1), faster=4)
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(PREFECT_HOME=home, PREFECT_LOGGING_LEVEL="ERROR")
        import prefect
        from prefect.testing.utilities import prefect_test_harness

        task = prefect.task(wait)
        flow = prefect.flow(
            lambda n: [f.result() for f in [task.submit() for _ in range(n)]], name="w"
        )
        with prefect_test_harness(server_startup_timeout=120):  # a server of its own, on loopback
            flow(1)
            row("thread", ours, "Prefect", *best_of(partial(flow, 1_000), rounds=1), faster=4)


def warm_process(tasks=1_000):
    from loky import ProcessPoolExecutor

    flow = flownb.Flow(store=None)
    for name, needs in edges("chain", tasks).items():
        flow.task(nothing, name=name, needs=needs, on="process")
    with ProcessPoolExecutor(1) as pool:
        ours, theirs = best_of(
            flow.run, lambda: [pool.submit(nothing).result() for _ in range(tasks)]
        )
    heading("An empty task in a warm process")
    row("process", ours / tasks, "loky", theirs / tasks, within=1.5)


def cluster(items=10_000):
    from distributed import Client

    flow = flownb.Flow(store=None)
    flow.task(nothing, needs=["numbers"], each="numbers", on="dask")
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as client:

        def settled(call):
            call()
            while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
                time.sleep(0.01)  # or one side would pay for forgetting the other's tasks

        ours, theirs = best_of(
            partial(settled, lambda: flow.run(params={"numbers": range(items)})),
            partial(settled, lambda: client.gather(client.map(nothing, range(items), pure=False))),
            rounds=2,
        )
    heading("Items on a local Dask cluster")
    row(f"dask, {items:,} items", ours, "client.map", theirs, within=1.5)


def main():
    warm_process()
    cluster()
    waiting()
