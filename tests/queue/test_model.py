"""Random calls on a real queue and on a plain list must give the same answers."""

import random
from dataclasses import dataclass

import pytest

import flownb
from flownb.queue.errors import DuplicateKey, QueueError

LEASE, ATTEMPTS, BACKOFF = 50, 3, 1
FILTERS = {
    None: lambda tags: True,
    "+a": lambda tags: "a" in tags,
    "-a": lambda tags: "a" not in tags,
    "+b*;-a": lambda tags: "a" not in tags and bool(tags & {"b1", "b2"}),
    "+System*": lambda tags: "System Exception" in tags,
}
BLAME = {"Business Exception", "System Exception"}


@dataclass
class Entry:
    id: int
    key: int
    priority: int
    tags: set
    added: float
    state: str
    until: float
    attempt: int = 0
    holder: object = None

    @property
    def finished(self):
        return self.state in ("completed", "failed")


class Machine:
    def __init__(self, queues, clock, ageing, seed):
        self.queues, self.clock, self.ageing = queues, clock, ageing
        self.chance = random.Random(seed)
        self.entries, self.held, self.paused, self.last = {}, [], False, 0

    @property
    def queue(self):
        return self.chance.choice(self.queues)

    def some_tags(self):
        return set(self.chance.sample(["a", "b1", "b2"], self.chance.randrange(3)))

    def taken(self):
        return {entry.key for entry in self.entries.values() if not entry.finished}

    def add(self):
        keys = [self.chance.randrange(60) for _ in range(self.chance.randint(1, 3))]
        priority, tags = self.chance.randint(-1, 1), self.some_tags()
        delay, now = self.chance.choice([0, 0, 25]), self.clock.now
        rows, options = [{"k": k} for k in keys], {"priority": priority, "not_before": delay}
        if len(set(keys) - self.taken()) < len(keys):
            with pytest.raises(DuplicateKey):
                self.queue.add(rows, tags=tags, **options)
            return
        for id, key in zip(self.queue.add(rows, tags=tags, **options), keys, strict=True):
            self.last += 1
            assert id == self.last
            state = "deferred" if delay else "pending"
            self.entries[id] = Entry(id, key, priority, tags, now, state, now + delay)

    def claim(self):
        wanted = self.chance.choice(list(FILTERS))
        due = [e for e in self.entries.values() if e.state == "pending" and FILTERS[wanted](e.tags)]
        item = self.queue.next(wanted)
        if self.paused or not due:
            assert item is None
            return

        def place(entry):
            credit = (self.clock.now - entry.added) / self.ageing if self.ageing else 0
            return entry.priority - credit, entry.id

        first = min(due, key=place)
        first.state, first.holder, first.until = "locked", item, self.clock.now + LEASE
        first.attempt += 1
        assert (item.id, item.key, item.attempt) == (first.id, first.key, first.attempt)
        self.held.append(item)

    def settle(self):
        if not self.held:
            return
        item = self.held.pop(self.chance.randrange(len(self.held)))
        entry, now = self.entries.get(item.id), self.clock.now
        how = self.chance.choice(["complete", "business", "system", "system", "defer", "release"])
        call = {
            "complete": lambda: item.complete(tags=["b2"]),
            "business": lambda: item.fail("no"),
            "system": lambda: item.fail("not now", retry=True),
            "defer": lambda: item.defer(25),
            "release": item.release,
        }[how]
        if entry is None or entry.state != "locked" or entry.holder is not item:
            with pytest.raises(flownb.LeaseLost if entry else QueueError):
                call()
            return
        call()
        if how == "complete":
            entry.state, entry.until, entry.tags = "completed", now, entry.tags - BLAME | {"b2"}
        elif how == "business":
            entry.state, entry.until = "failed", now
            entry.tags = entry.tags - BLAME | {"Business Exception"}
        elif how == "system":
            self.system_failure(entry, "deferred")
        else:
            entry.state, entry.until = "deferred" if how == "defer" else "pending", now + 25
            entry.attempt -= 1

    def system_failure(self, entry, otherwise):
        entry.tags = entry.tags - BLAME | {"System Exception"}
        entry.state = "failed" if entry.attempt >= ATTEMPTS else otherwise
        entry.until = self.clock.now  # every wait is longer than any back-off

    def renew(self):
        for entry in self.entries.values():
            if entry.state == "locked" and self.chance.random() < 0.5:
                entry.holder.renew()
                entry.until = self.clock.now + LEASE

    def edit(self):
        if self.entries:
            entry = self.chance.choice(list(self.entries.values()))
            entry.priority, entry.tags = self.chance.randint(-2, 2), self.some_tags()
            self.queue.get(entry.id).update(priority=entry.priority, tags=entry.tags)

    def retry(self):
        failed = [entry for entry in self.entries.values() if entry.state == "failed"]
        if failed and (entry := self.chance.choice(failed)).key in self.taken():
            with pytest.raises(DuplicateKey):
                self.queue.retry([entry.id])
        elif failed:
            self.queue.retry([entry.id])
            entry.state, entry.attempt, entry.tags = "pending", 0, entry.tags - BLAME

    def toggle(self):
        self.paused = self.chance.random() < 0.3
        self.queue.pause() if self.paused else self.queue.resume()

    def purge(self):
        old = [e.id for e in self.entries.values() if e.finished and e.until <= self.clock.now - 99]
        assert self.queue.purge(99) == len(old)
        for id in old:
            del self.entries[id]

    def wait(self):
        self.clock.wait(self.chance.choice([8, 16, 40]))
        for entry in self.entries.values():
            if entry.state == "deferred" and entry.until <= self.clock.now:
                entry.state = "pending"
            elif entry.state == "locked" and entry.until <= self.clock.now:
                self.system_failure(entry, "pending")
        self.compare()

    def compare(self):
        columns = ["id", "key", "state", "priority", "attempt", "tags"]
        assert self.queue.items()[columns].to_numpy().tolist() == [
            [e.id, e.key, e.state, e.priority, e.attempt, sorted(e.tags)]
            for e in self.entries.values()
        ]


WEIGHTS = {"add": 3, "claim": 9, "settle": 7, "wait": 2, "edit": 2, "retry": 1}
WEIGHTS |= {"renew": 1, "toggle": 0.5, "purge": 0.5}


@pytest.mark.parametrize("seed", range(4))
def test_the_queue_agrees_with_a_simple_model(make, clock, seed):
    ageing = 64 * (seed % 2)  # a power of two, so that both sides round alike
    settings = {"lease": LEASE, "max_attempts": ATTEMPTS, "backoff": BACKOFF, "ageing": ageing}
    queues = [make(key="k", fsync=False, **settings), make(fsync=False)]
    machine = Machine(queues, clock, ageing, seed)
    for action in machine.chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=700):
        getattr(machine, action)()
    machine.compare()
    history = queues[0].history().dropna(subset="item")
    last = history.groupby("item")["state"].last().to_dict()
    assert last == {entry.id: entry.state for entry in machine.entries.values()}
