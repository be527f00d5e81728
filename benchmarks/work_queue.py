"""The work queue beside persist-queue and litequeue, and how its costs grow with the backlog.

Each comparison is at equal durability, on the disk that holds the temporary folder.
"""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

import flownb
from benchmarks import common

ROUNDS = 5
CLAIMS = 200


def rows(size):
    return [{"n": n, "customer": "Müller GmbH", "amount": n / 4} for n in range(size)]


def ignore(item):
    return None


def timed(cases, rounds=ROUNDS):
    """The best time of each `(prepare, size)`, in turns. Only the call that it returns is timed."""
    best = [float("inf")] * len(cases)
    for _ in range(rounds):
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


def adding(fsync):
    def prepare(folder, data):
        queue = flownb.Queue("bench", store=folder, fsync=fsync, secret=False)
        return lambda: queue.add(data)

    return prepare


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
    one, batched, peer = each(5_000, working(True), working(True, 32), persist_queue_working)
    common.row("claim and complete, synced", one, "persist-queue", peer, faster=1.5)
    common.row("the same, batch=32", batched, "persist-queue", peer, faster=8)
    ours = {
        "claim and complete, not synced": working(False),
        "the same, by next(), complete()": by_hand,
    }
    beside_litequeue(10_000, ours, litequeue_working, faster=2)
    beside_litequeue(20_000, {"bulk add": adding(False)}, litequeue_adding, faster=3)


def beside_litequeue(size, ours, theirs, faster):
    peers = [theirs] if find_spec("litequeue") else []
    times = each(size, *ours.values(), *peers)
    for work, took in zip(ours, times, strict=False):
        if peers:
            common.row(work, took, "litequeue", times[-1], faster=faster)
        else:
            print(
                f"{work:40}{common.duration(took):>10}  litequeue is absent: it needs Python 3.12"
            )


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
    # Synced, or the smaller load would stay in the write-ahead log and be spared a checkpoint.
    for work, prepare, size in ("add", adding(True), 500_000), ("work", working(False), 100_000):
        sizes, tenth = (size, size // 10), f"{size // 10:,}"
        large, small = timed([(prepare, count) for count in sizes], rounds=2)
        common.row(f"{work} {size:,} items", large, tenth, small, within=12)
        peaks = []
        for count in sizes:
            with tempfile.TemporaryDirectory() as folder:
                peaks.append(common.peak_memory(prepare(Path(folder), rows(count))))
        common.row("its memory", peaks[0], tenth, peaks[1], within=12, show=common.megabytes)


def main():
    beside_peers()
    growth()
