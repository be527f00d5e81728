import asyncio
import subprocess
import sys
import threading
import time
from functools import partial
from random import Random

import pytest

import flownb
from flownb import FlowError, Parallel, RunFailed, Sequence, step
from flownb.flow.progress import Progress
from flownb.views import graph

PATIENCE = 20


def states(run):
    return {row.node.name: row.state for row in run.progress.tasks()}


@pytest.fixture
def log():
    return []


@pytest.fixture
def say(log):
    return lambda name, on="sync", **more: step(lambda: log.append(name), name=name, on=on, **more)


async def forever():
    await asyncio.Event().wait()


def test_two_sync_sequences_run_one_after_the_other(say, log):
    flownb.run(Parallel(Sequence(say("a1"), say("a2")), Sequence(say("b1"), say("b2"))))
    assert log == ["a1", "a2", "b1", "b2"]


@pytest.fixture(scope="module")
def load():
    """Keeps a CPU busy, and makes threads change places a thousand times as often."""
    burner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(interval / 1000)
    yield
    sys.setswitchinterval(interval)
    burner.kill()
    burner.wait()


def branch(name, lane, log, may_print):
    """Logs its name three times. Before each it pauses, at least once and until it may go on."""
    deadline = time.monotonic() + PATIENCE

    def pauses():
        for _ in range(3):
            yield
            while not may_print():
                assert time.monotonic() < deadline, log
                yield
            log.append(name)

    def blocking():
        for _ in pauses():
            time.sleep(0.0001)

    async def awaiting():
        for _ in pauses():
            await asyncio.sleep(0.0001)

    return step(awaiting if lane == "async" else blocking, name=name, on=lane)


@pytest.mark.parametrize(
    "left, right",
    [("sync", "sync")]
    + [p for x in ("thread", "async") for p in [(x, x), ("sync", x), (x, "sync")]],
)
def test_the_four_patterns_hold_in_every_run(left, right, load):
    # Branches that should interleave take strict turns, which serial ones never could. Those that
    # should be serial are free to print whenever they run.
    serial = left == "sync"
    for _ in range(200):
        log = []
        a = branch("a", left, log, lambda log=log: serial or len(log) % 2 == 0)
        b = branch("b", right, log, lambda log=log: serial or len(log) % 2 == 1)
        rows = flownb.run(Parallel(a, b)).progress.rows
        assert "".join(log) == ("aaabbb" if serial else "ababab")
        assert (rows["a"].end <= rows["b"].start) == serial


@pytest.mark.parametrize("tree", [Sequence(), Parallel(), Parallel(Sequence(), until=lambda: True)])
def test_an_empty_tree_succeeds(tree):
    run = flownb.run(tree)
    assert (run.state, states(run), len(run.timings)) == ("done", {}, 0)


@pytest.mark.parametrize("lane", ["sync", "thread", "async"])
@pytest.mark.parametrize("workers", [None, 1])
def test_a_true_condition_lets_only_the_first_sync_branch_run(say, log, lane, workers):
    rest = Sequence(say("b1", lane), say("b2", lane)), say("c", lane)
    race = Parallel(Sequence(say("a1"), say("a2")), *rest, until=lambda: True)
    run = flownb.run(Sequence(race, say("next", lane)), workers=workers)
    assert log == ["a1", "a2", "next"]
    assert [n for n, state in states(run).items() if state == "cancelled"] == ["b1", "b2", "c"]


def test_the_condition_is_checked_after_each_child_and_not_each_step(say, log):
    tree = Parallel(Sequence(say("a1"), say("a2")), say("b"), until=lambda: log.append("?"))
    flownb.run(tree)
    assert log == ["a1", "a2", "?", "b", "?"]


def test_an_inner_condition_ends_the_outer_child_at_once(say, log):
    inner = Parallel(say("a"), say("b", "thread"), until=lambda: True)
    flownb.run(Parallel(inner, say("c", "thread"), until=lambda: True))
    assert log == ["a"]


def test_the_condition_cancels_a_watcher_at_its_bookmark(say, log):
    async def watcher():
        await flownb.bookmark("dialog")

    race = Parallel(Sequence(watcher, say("dismiss")), say("save"), until=lambda: "save" in log)
    run = flownb.run(Sequence(race, say("close")))
    assert log == ["save", "close"]
    assert states(run)["watcher"] == states(run)["dismiss"] == "cancelled"


def test_the_condition_cancels_items(say, log):
    began = threading.Event()

    async def page(number):
        began.set()
        await forever()

    pages = step(page, each="numbers", limit=1)
    race = Parallel(pages, lambda: began.wait(PATIENCE), until=lambda: True)
    run = flownb.run(Sequence(race, say("next")), params={"numbers": [1, 2, 3]})
    assert (states(run)["page"], log) == ("cancelled", ["next"])


def test_a_failure_cancels_siblings_and_blocks_what_follows(say, log):
    bad = step(lambda: 1 / 0, name="bad", on="sync")
    tree = Sequence(Parallel(forever, Sequence(bad, say("b")), say("c"), until=bool), say("d"))
    with pytest.raises(RunFailed, match='"bad" failed: ZeroDivisionError') as caught:
        flownb.run(tree)
    assert log == []
    assert states(caught.value.run) == {
        "forever": "cancelled",
        "bad": "failed",
        "b": "blocked",
        "c": "cancelled",
        "d": "blocked",
    }


def test_an_optional_failure_is_an_end_like_any_other(say, log):
    bad = step(lambda: 1 / 0, on="sync", optional=True, retries=1)
    run = flownb.run(Sequence(Parallel(bad, forever, until=lambda: True), say("next")))
    assert (log, run.progress.rows["step"].attempts) == (["next"], 2)


def test_a_condition_that_raises_fails_the_run(say, log):
    with pytest.raises(RunFailed, match=r"`until` of Parallel\(a, b\) raised ZeroDivisionError"):
        flownb.run(Sequence(Parallel(say("a"), say("b"), until=lambda: 1 / 0), say("c")))
    assert log == ["a"]


def test_a_step_that_needs_a_cancelled_one_fails_the_run(say, log):
    race = Parallel(forever, say("a"), until=lambda: True)
    with pytest.raises(RunFailed, match='"step" needs a value that an `until` cancelled'):
        flownb.run(Sequence(race, lambda forever: None, say("b")))
    assert log == ["a"]


def test_random_sync_trees_match_a_recursive_reading(say, log):
    def grow(random, depth, names):
        if not depth or random.random() < 0.3:
            return say(f"s{next(names)}")
        children = [grow(random, depth - 1, names) for _ in range(random.randrange(4))]
        if random.random() < 0.4:
            return Sequence(*children)
        every = random.randrange(1, 4)
        return Parallel(*children, until=random.choice([None, lambda: len(log) % every == 0]))

    def read(tree):
        if not hasattr(tree, "children"):
            return tree.fn()
        for child in tree.children:
            read(child)
            if tree.until and tree.until():
                break
        return None

    for seed in range(300):
        tree = grow(Random(seed), 4, iter(range(1000)))
        read(tree)
        expected, log[:] = log[:], []
        flownb.run(tree)
        assert log == expected, seed
        log.clear()


def test_depth_and_width_have_no_limit(say, log):
    deep = say("core")
    for level in range(1500):
        deep = (Sequence if level % 2 else Parallel)(deep)
    wide = [Parallel(*(say(name, "thread") for _ in range(300))) for name in "ab"]
    run = flownb.run(Sequence(deep, *wide))
    assert log == ["core", *"a" * 300, *"b" * 300]
    assert sum(len(row.upstream) for row in run.progress.rows.values()) < 1500


def test_steps_get_names_values_and_parameters():
    def base(start):
        return start + 1

    twice = step(lambda value: value * 2, needs="base", name="twice")
    run = flownb.run(Sequence(base, twice, base, partial(max, 1, 2), dict), params={"start": 1})
    assert list(states(run)) == ["base", "twice", "base 2", "max", "dict"]
    assert (run[base], run[twice], run["max"]) == (2, 4, 2)


def test_blocks_are_drawn_as_clusters(say):
    tree = Parallel(Sequence(say("a")), Sequence(say("b")), Sequence(say("c"), name="<main>"))
    picture = graph.svg(Progress(tree.preview()))
    for title in ("Parallel", "Sequence", "Sequence 2", "&lt;main&gt;"):
        assert f">{title}</text>" in picture


def test_a_bookmark_in_a_tree_holds_no_worker():
    other_ran = threading.Event()

    async def ask():
        return await flownb.bookmark("answer")

    run = flownb.start(Parallel(ask, other_ran.set), workers=1)
    assert other_ran.wait(PATIENCE)
    with pytest.raises(FlowError, match="Did you mean `answer`"):
        run.resume_bookmark("anwser", 1)
    run.resume_bookmark("answer", 42)
    assert run.wait()["ask"] == 42
    with pytest.raises(RunFailed, match='already waits at a bookmark named "answer"'):
        flownb.run(Parallel(ask, ask))


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: Sequence(None), "Write `save`, not `save"),
        (lambda: Parallel(print, until=True), "`until` is a plain function"),
        (lambda: Parallel(print, until=forever), "`until` is a plain function"),
        (lambda: step(print, on="thred"), "Did you mean `thread`"),
        (lambda: flownb.run(Sequence(lambda x: x)), "needs `x`"),
        (lambda: flownb.run(Sequence(step(dict, after="set"), set)), "wait for each other"),
        (lambda: flownb.run(print), "a tree such as"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(FlowError, match=message):
        mistake()
