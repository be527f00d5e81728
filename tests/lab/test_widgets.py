import pytest

import flownb
from flownb import FlowError, Parallel, Sequence, step
from flownb.lab import branches


def test_replay_steps_forwards_and_back():
    async def watcher():
        await flownb.bookmark("dialog")

    def sync(name):
        return step(lambda: print(f"<{name}>"), name=name, on="sync")

    tree = Parallel(watcher, Sequence(sync("a"), sync("b")), until=lambda: True)
    shown = flownb.replay(flownb.run(tree, workers=1))
    frames = []
    for place in range(shown.slider.max + 1):
        shown.slider.value = place
        frames.append((shown.lists(), shown.picture.value))
    lists = [each for each, _ in frames]
    assert lists[0] == {"ready": ["watcher", "a"], "running": [], "idle": []}
    assert {"ready": [], "running": ["b"], "idle": ["watcher"]} in lists
    assert not any(lists[-1].values())
    assert "&lt;b&gt;" in frames[-1][1] and "&lt;b&gt;" not in frames[3][1]
    for place in reversed(range(len(frames))):
        shown.slider.value = place
        assert (shown.lists(), shown.picture.value) == frames[place]


def test_replay_takes_a_stored_run_with_items_but_not_a_live_one():
    flow = flownb.Flow()
    flow.task(lambda number: number, name="each", each="numbers")
    flow.run(params={"numbers": [1, 2]}, workers=1)
    shown = flownb.replay(flow.history(-1))
    shown.slider.value = shown.slider.max
    assert "the run ends as done" in shown.picture.value

    live = flownb.start(Sequence(lambda: flownb.bookmark("never")))
    with pytest.raises(FlowError, match="has not ended"):
        flownb.replay(live)
    live.stop()
    live.wait()


@pytest.mark.parametrize(
    "first, kind, second, why",
    [
        ("sync", "waiting", "async", "a sync branch keeps the scheduler's thread"),
        ("async", "waiting", "sync", "gave way at each `await`"),
        ("async", "computing", "async", "a coroutine that never awaits"),
        ("async", "computing", "thread", "kept the event loop, but that is another thread"),
        ("thread", "computing", "thread", "handed to another thread"),
        ("sync", "computing", "process", "a sync branch keeps"),
    ],
)
def test_the_playground_explains_what_happened(first, kind, second, why):
    shown = flownb.playground(first, second, times=2)
    shown.branches[0].kind.value = kind
    shown.branches[1].message.value = "<i>"
    shown.button.click()
    (sentence,) = branches.explain_order(shown.last.progress)
    assert why in sentence
    assert shown.last.output("<i>") == "<i> 1\n<i> 2\n"
    assert "&lt;i&gt; 2" in shown.result.value and "<i>" not in shown.result.value


@pytest.mark.parametrize("lanes", [("sync",), ("sync",) * 5, ("sync", "dask")])
def test_the_playground_has_two_to_four_branches(lanes):
    with pytest.raises(FlowError, match="two to four lanes"):
        flownb.playground(*lanes)


def test_the_playground_says_why_a_computing_coroutine_makes_the_lines_serial():
    left, right = branches.branch("a", "async"), branches.branch("b", "async", "computing", 2)
    [why] = branches.explain_order(flownb.run(Parallel(left, right)).progress)
    assert "their lines are serial" in why and "never awaits" in why
