"""The scheduler in a made-up world, with a clock that moves only when told."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node, select
from flownb.engine.scheduler import ABANDONED_TIMEOUT, OPEN, Cancel, Scheduler, Start, Wake

CAPS = {"one": 1, "two": 2}
CPUS = 2


class World:
    """Plays the lanes, and checks every command against the rules."""

    def __init__(self, nodes, workers=None, fail_fast=False):
        self.scheduler = Scheduler(workers, CPUS, fail_fast)
        self.workers, self.now, self.wake = workers, 0.0, None
        self.nodes, self.ended, self.log = {}, {}, []
        self.running, self.cancelled, self.begun, self.idle = set(), set(), set(), set()
        self.waits, self.last_start, self.stopped = {}, {}, False
        self.send(ev.Planned, "", nodes)

    def send(self, kind, task, *details):
        if kind in (ev.Ended, ev.Waiting, ev.Conflicted):
            self.leave(task)
        self.stopped |= kind is ev.Stopping
        for command in self.scheduler.step(kind(self.now, task, *details)):
            self.log.append(command)
            match command:
                case ev.Planned():
                    for node in command.nodes:
                        self.nodes[node.name] = node
                        if self.ended.pop(node.name, None):
                            self.waits.pop(node.name, None)
                case ev.Conflicted():  # those that waited for the attempt get another turn
                    self.waits = {n: on for n, on in self.waits.items() if command.task not in on}
                    for name in command.tasks:
                        if self.ended.pop(name, None):
                            self.waits.pop(name, None)
                case Start():
                    self.check_start(command)
                case Cancel():
                    assert command.task in self.running - self.cancelled
                    self.cancelled.add(command.task)
                case Wake():
                    self.wake = command.at
                case ev.Resumed():
                    self.idle.discard(command.task)
                    self.check_caps()
                case ev.Ended():
                    assert command.task not in self.ended, "ended twice"
                    self.ended[command.task] = command.state

    def leave(self, task):
        for group in (self.running, self.cancelled, self.begun, self.idle):
            group.discard(task)

    def tick(self):
        self.now, self.wake = max(self.now, self.wake), None
        self.send(ev.Tick, "")

    def check_start(self, start):
        node = start.node
        assert not self.stopped and node.name not in self.running and node.name not in self.ended
        assert all(self.ended[name] in ev.SUCCEEDED for name in node.needs)
        assert all(name in self.ended for name in node.after + self.waits.get(node.name, ()))
        assert start.attempt <= node.retries + 1
        assert not any(self.nodes[n].lane == "sync" for n in self.running - self.cancelled)
        self.running.add(node.name)
        self.check_caps()

    def check_caps(self):
        held = Counter(name for n in self.running for name, _ in self.nodes[n].uses)
        assert all(count <= CAPS[name] for name, count in held.items())
        lanes = Counter(self.nodes[n].lane for n in self.running - self.idle)
        assert lanes["thread"] <= (self.workers or 64)
        assert lanes["process"] <= (self.workers or CPUS)
        assert self.workers != 1 or lanes.total() <= 1


def random_node(random, index, needs=None, after=None):
    def earlier(most):
        return tuple(
            f"t{i}" for i in random.sample(range(index), min(index, random.randint(0, most)))
        )

    return Node(
        f"t{index}",
        random.random(),
        random.choice(["thread", "thread", "async", "process", "sync"]),
        earlier(2) if needs is None else needs,
        earlier(1) if after is None else after,
        retries=random.choice([0, 0, 2]),
        timeout=random.choice([None, None, 1.0]),
        optional=random.random() < 0.2,
        uses=tuple(claim for claim in CAPS.items() if random.random() < 0.25),
    )


def act(world, random, name):
    """One thing that a running task, or its work, might do."""
    node, roll = world.nodes[name], random.random()
    if name in world.cancelled:
        world.send(ev.Ended, name, "cancelled")
    elif name in world.idle:
        world.send(ev.Resumed, name, "mark")
    elif name in world.begun and roll < 0.15 and node.lane in ("async", "sync"):
        world.idle.add(name)
        world.send(ev.Idled, name, "mark")
    elif name in world.begun and roll < 0.25:
        world.send(ev.Conflicted, name, (name,), "its input changed")
    elif name in world.begun:
        world.send(ev.Ended, name, "failed" if roll > 0.8 else "done")
    elif roll < 0.1 and name != "t0":
        world.waits[name] = (f"t{random.randrange(int(name[1:]))}",)
        world.send(ev.Waiting, name, world.waits[name])
    elif roll < 0.2:
        world.leave(name)
        moved = random_node(random, int(name[1:]), node.needs, node.after)
        world.send(ev.Planned, "", [replace(moved, retries=node.retries)], True)
    else:
        world.begun.add(name)
        world.send(ev.Started, name, 1, "here")


def play(world, random):
    for _ in range(20_000):
        if not world.scheduler.unfinished:
            return
        roll = random.random()
        if roll < 0.005:
            world.send(ev.Stopping, "", random.random() < 0.5)
        elif roll < 0.02:
            world.send(ev.Cancelling, "", (random.choice(list(world.nodes)),))
        elif world.running and (roll > 0.1 or world.wake is None):
            act(world, random, random.choice(sorted(world.running)))
        else:
            assert world.wake is not None, "the run hangs"
            world.tick()
    raise AssertionError("the run never ends")


@pytest.mark.parametrize("hundred", range(15))
def test_random_runs_keep_order_and_caps_and_end_every_task_once(hundred):
    for seed in range(hundred * 100, hundred * 100 + 100):
        random = Random(seed)
        nodes = [random_node(random, index) for index in range(random.randint(1, 25))]
        world = World(nodes, random.choice([None, 1, 2, 3]), random.random() < 0.15)
        play(world, random)
        if not world.scheduler.halted:  # once more, while attempts of the first pass may linger
            again = [n for n in world.nodes.values() if n.name in world.running]
            again += [
                random_node(random, int(n.name[1:]), (), ())
                for n in nodes
                if n.name not in world.running and random.random() < 0.5
            ]
            world.send(ev.Planned, "", sorted(again, key=lambda node: int(node.name[1:])))
            play(world, random)
        states = {name: task.state for name, task in world.scheduler.tasks.items()}
        assert world.ended == states and not set(states.values()) & set(OPEN), seed
        for name in sorted(world.running):
            world.send(ev.Ended, name, "cancelled")
        assert not any(world.scheduler.resources.holders.values()), seed


def test_a_chain_of_any_depth_is_selected_and_blocked():
    nodes = {f"t{i}": Node(f"t{i}", needs=(f"t{i - 1}",) if i else ()) for i in range(100_000)}
    world = World(select(nodes, ["t99999"]))
    world.send(ev.Ended, "t0", "failed")
    assert Counter(world.ended.values()) == {"failed": 1, "blocked": 99_999}


def test_a_cycle_is_shown_as_a_path():
    nodes = {a: Node(a, needs=(b,)) for a, b in ("ab", "bc", "ca")}
    with pytest.raises(FlowError, match="a → c → b → a"):
        select(nodes, ["a"])


def test_tasks_start_lowest_position_first():
    world = World([Node("late", 2, "async"), Node("early", 1, "process"), Node("first", 0)])
    assert [c.node.name for c in world.log if type(c) is Start] == ["first", "early", "late"]


def test_a_timeout_from_an_earlier_pass_does_not_end_the_next():
    node = Node("a", timeout=5)
    world = World([node])
    world.send(ev.Started, "a", 1, "here")
    world.send(ev.Ended, "a", "done")
    world.now = 4
    world.send(ev.Planned, "", [node])
    world.send(ev.Started, "a", 1, "here")
    world.tick()
    assert not world.ended and world.wake == 9


def test_a_run_gives_up_on_an_abandoned_holder_and_names_it():
    world = World([Node(name, timeout=1, uses=(("one", 1),)) for name in "ab"])
    world.send(ev.Started, "a", 1, "here")
    world.tick()
    world.tick()
    assert world.now == 1 + ABANDONED_TIMEOUT
    assert world.log[-1].reason.endswith('waits for `one`, held by the abandoned "a"')


def test_waiting_for_a_holder_outside_the_run_is_no_deadlock():
    world = World([Node("a", uses=(("one", 1),))])
    world.send(ev.Holding, "a", "one", "wants")
    assert not world.ended


def test_a_deadlock_over_a_resource_with_two_slots_is_found():
    world = World([Node(name) for name in "abc"])
    for task, resource in (("a", "two"), ("b", "two"), ("c", "one")):
        world.send(ev.Holding, task, resource, "holds", CAPS[resource])
    world.send(ev.Holding, "c", "two", "wants", 2)
    world.send(ev.Holding, "a", "one", "wants", 1)
    assert not world.ended
    world.send(ev.Holding, "b", "one", "wants", 1)
    assert world.ended == {"b": "failed"}


def test_a_conflict_costs_no_retry_and_reopens_the_tasks_that_it_names():
    world = World([Node("a"), Node("b"), Node("c", needs=("b",))])
    for name in "bc":
        world.send(ev.Ended, name, "done")
    world.send(ev.Started, "a", 1, "here")
    world.send(ev.Conflicted, "a", ("a",), "its input changed")
    world.send(ev.Conflicted, "", ("b", "c"), "a wrote what b had read")
    assert world.running == {"a", "b"}
    for name in "abc":
        world.send(ev.Ended, name, "done")
    starts = [(c.node.name, c.attempt) for c in world.log if type(c) is Start]
    assert starts == [(name, 1) for name in "abcabc"]
    assert not world.scheduler.unfinished


def test_planning_a_running_task_again_does_not_start_it_twice():
    scheduler, node = Scheduler(), Node("t", lane="sync")
    scheduler.step(ev.Planned(0.0, "", [node]))
    commands = scheduler.step(ev.Planned(0.0, "", [replace(node, lane="thread")]))
    assert [type(command) for command in commands] == [ev.Planned]
