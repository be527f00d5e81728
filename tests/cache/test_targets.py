import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

import flownb
from flownb import LocalFileTarget, Task


@dataclass
class Numbers(Task):
    last: int = 10

    def output(self):
        return LocalFileTarget("data/numbers.txt")

    def run(self):
        with self.output().open("w") as file:
            file.write(" ".join(map(str, range(1, self.last + 1))))
            if Path("break").exists():
                raise OSError("cut off")


@dataclass
class Total(Task):
    last: int = 10

    def requires(self):
        return Numbers(self.last)

    def output(self):
        return LocalFileTarget("total.txt")

    def run(self):
        with self.input.open() as numbers, self.output().open("w") as file:
            file.write(str(sum(map(int, numbers.read().split()))))


def states(task, **options):
    return {
        r.node.name.partition("(")[0]: r.state for r in flownb.run(task, **options).progress.tasks()
    }


def total():
    return Path("total.txt").read_text()


def test_a_target_is_made_once_and_again_when_its_key_changes_or_it_goes():
    assert (states(Total()), total()) == ({"Numbers": "done", "Total": "done"}, "55")
    assert states(Total()) == {"Numbers": "reused", "Total": "reused"}
    assert (states(Total(3)), total()) == ({"Numbers": "done", "Total": "done"}, "6")
    Path("data/numbers.txt").unlink()
    assert states(Total(3)) == {"Numbers": "done", "Total": "reused"}
    assert (states(Total()), total()) == ({"Numbers": "done", "Total": "done"}, "55")


def test_an_existing_target_is_adopted_and_says_so():
    Path("data").mkdir()
    Path("data/numbers.txt").write_text("1 2")
    run = flownb.run(Total())
    assert total() == "3"
    assert "adopted" in run.timings.set_index("task").reason["Numbers(last=10)"]
    assert run[Total()].path == "total.txt"
    assert set(states(Total()).values()) == {"reused"}


def test_a_target_changed_by_hand_is_named_and_left_alone():
    flownb.run(Total())
    Path("total.txt").write_text("mine")
    with pytest.raises(flownb.RunFailed, match=r"total\.txt was changed"):
        flownb.run(Total())
    assert total() == "mine"
    assert (states(Total(), force=True)["Total"], total()) == ("done", "55")


def test_a_half_written_target_never_counts():
    Path("break").touch()
    with pytest.raises(flownb.RunFailed, match="cut off"):
        flownb.run(Total())
    assert list(Path("data").iterdir()) == []
    Path("data/numbers.txt").write_text("1 2")  # as a task that writes to the path itself would
    Path("break").unlink()
    assert (states(Total())["Numbers"], total()) == ("done", "55")


def test_a_task_that_makes_no_target_fails_and_names_it():
    class Idle(Numbers):
        def run(self):
            pass

    with pytest.raises(flownb.RunFailed, match=r"without making its target data/numbers\.txt"):
        flownb.run(Idle())


def test_a_diamond_shares_its_top_and_overlaps_its_middle():
    both = threading.Barrier(2, timeout=30)

    @dataclass
    class Side(Task):
        name: str

        def requires(self):
            return [Numbers()]

        def output(self):
            return LocalFileTarget(self.name)

        def run(self):
            both.wait()
            with self.output().open("wb") as file:
                file.write(self.input[0].path.encode())

    class Join(Task):
        def requires(self):
            return {"left": Side("l"), "right": Side("r")}

        def run(self):
            print({side: target.path for side, target in self.input.items()})

    run = flownb.run(Join())
    assert len(run.timings) == 4
    assert run.output("Join") == "{'left': 'l', 'right': 'r'}\n"


def test_a_cycle_is_shown_as_a_path():
    @dataclass
    class Loop(Task):
        n: int

        def requires(self):
            return Loop(1 - self.n)

        def run(self):
            pass

    with pytest.raises(flownb.FlowError, match=r"Loop\(n=0\) → Loop\(n=1\) → Loop\(n=0\)"):
        flownb.run(Loop(0))
