"""The work queue beside persist-queue and litequeue, and how its costs grow with the backlog.

The peers are not installed with flownb: `pip install persist-queue litequeue` (Python 3.12+).
Each comparison is at equal durability, on the disk that holds the temporary folder.
"""

import json
import tempfile
from pathlib import Path

import flownb
from benchmarks import common

ROUNDS = 5
CLAIMS = 200


def rows(size):
    return [{"n": n, "customer": "Müller GmbH", "amount": n / 4} for n in range(size)]


def ignore(item):
    return None


def timed(cases):
    """The best time of each `(prepare, size)`, in turns. Only the call that it returns is timed."""
    best = [float("inf")] * len(cases)
    for _ in range(ROUNDS):
        for index, (prepare, size) in enumerate(cases):
            with tempfile.TemporaryDirectory() as folder:
                [took] = common.best_of(prepare(Path(folder), rows(size)), rounds=1)
                best[index] = min(best[index], took)
    return best


def each(size, *preparations):
    return [took / size for took in timed([(prepare, size) for prepare in preparations])]


def working(fsync, batch=1):
    def prepare(folder, data):
        queue = flownb.Queue("bench", store=folder, fsync=fsync, secret=False)
        queue.add(data)

        def work():
            assert queue.work(ignore, batch=batch).completed == len(data)

        return work

    return prepare


def by_hand(folder, data):
    queue = flownb.Queue("bench", store=folder, fsync=False, secret=False)
    queue.add(data)

    def work():
        while item := queue.next():
            item.complete()

    return work


def adding(folder, data):
    queue = flownb.Queue("bench", store=folder, fsync=False, secret=False)
    return lambda: queue.add(data)


def persist_queue_working(folder, data):
    from persistqueue import SQLiteAckQueue

    queue = SQLiteAckQueue(str(folder))
    for row in data:
        queue.put(row)

    def work():
        for _ in data:
            queue.ack(queue.get())

    return work


def litequeue_adding(folder, data):
    from litequeue import LiteQueue

    queue = LiteQueue(folder / "bench.db")

    def add():
        with queue.transaction():
            for row in data:
                queue.put(json.dumps(row))
        return queue

    return add


def litequeue_working(folder, data):
    queue = litequeue_adding(folder, data)()

    def work():
        while message := queue.pop():
            json.loads(message.data)
            queue.done(message.message_id, claim_id=message.claim_id)

    return work


def beside_peers():
    common.heading("Work queue on SQLite, time for one item")
    try:
        one, batched, peer = each(5_000, working(True), working(True, 32), persist_queue_working)
        common.row("claim and complete, synced", one, "persist-queue", peer, faster=1.5)
        common.row("the same, batch=32", batched, "persist-queue", peer, faster=8)
        one, manual, peer = each(10_000, working(False), by_hand, litequeue_working)
        common.row("claim and complete, not synced", one, "litequeue", peer, faster=2)
        common.row("the same, by next() and complete()", manual, "litequeue", peer)
        ours, peer = each(20_000, adding, litequeue_adding)
        common.row("bulk add", ours, "litequeue", peer, faster=3)
    except ImportError as error:
        print(f"not measured: {error.name} is not installed")


def backlog(folder, size):
    """The wanted items are the last to come, which is the worst case for a filter."""
    queue = flownb.Queue(f"backlog {size}", store=folder, fsync=False, secret=False)
    queue.add(rows(size), tags=lambda row: "vip" if row["n"] >= size - 3_000 else "test")
    return queue


def growth():
    common.heading("Work queue, growth")
    with tempfile.TemporaryDirectory() as folder:
        queues = [backlog(folder, size) for size in (1_000_000, 10_000)]
        for tags in None, "+vip", "-test":
            calls = [
                lambda queue=queue, tags=tags: [queue.next(tags).id for _ in range(CLAIMS)]
                for queue in queues
            ]
            large, small = (took / CLAIMS for took in common.best_of(*calls, rounds=ROUNDS))
            work = f"claim from 1,000,000, tags={tags}"
            common.row(work, large, "from 10,000", small, within=1.5)
    for work, prepare in ("add", adding), ("work", working(False)):
        large, small = timed([(prepare, 50_000), (prepare, 5_000)])
        common.row(f"{work} 50,000 items", large, "5,000", small, within=12)
        peaks = []
        for size in 50_000, 5_000:
            with tempfile.TemporaryDirectory() as folder:
                peaks.append(common.peak_memory(prepare(Path(folder), rows(size))))
        common.row("its memory", peaks[0], "5,000", peaks[1], within=12, show=common.megabytes)


def main():
    beside_peers()
    growth()
