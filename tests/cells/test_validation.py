"""Validation in a made-up world: cells are formulas that run in any order, on a made-up disk."""

from dataclasses import dataclass
from itertools import count
from random import Random

import pytest

from flownb.cells.cell import Cell, Result
from flownb.cells.index import VersionIndex
from flownb.cells.source import Source
from flownb.cells.validation import validate
from flownb.engine.access import variable
from flownb.flow.version import Version

VARIABLES = [variable(name) for name in "wxyz"]
PATHS = ["/nowhere/f", "/nowhere/g"]  # so validation cannot have looked at them


@dataclass
class Formula:
    reads: list
    writes: list
    salt: int

    def __call__(self, seen):
        # Few values, so that a changed input often leaves an output as it was.
        return (self.salt + sum(int(value or 0) for value in seen)) % 3


class World:
    def __init__(self, formulas):
        self.formulas, self.index, self.disk, self.clock = formulas, VersionIndex(), {}, count(1)
        self.cells = [Cell(str(n), Source("", []), position=n) for n in range(len(formulas))]
        self.seen = {}

    def run(self, cell):
        formula, result = self.formulas[cell.position], Result(cell, started=next(self.clock))
        seen = self.seen[cell] = []
        for read in formula.reads:
            if read in PATHS:
                seen.append(result.trace.reads.setdefault(("read", read), self.disk[read]))
            else:
                version = result.inputs[read] = self.index.version(read, cell)
                seen.append(version and version.get())
        for write in formula.writes:
            if write in PATHS:
                self.disk[write] = result.trace.writes[write] = str(formula(seen))
            else:
                result.outputs[write] = Version(write, result, formula(seen))
        result.finished = next(self.clock)
        self.index.set_result(cell, result)

    def lowest_invalid(self):
        return next((c for c in self.cells if not c.result or validate(c.result, self.index)), None)

    def top_to_bottom(self):
        """Yields each cell with what it should see, and the files as it should find them."""
        state = {}
        for cell, formula in zip(self.cells, self.formulas, strict=True):
            seen = [state.get(read) for read in formula.reads]
            yield cell, seen, {path: state[path] for path in PATHS if path in state}
            state |= {
                w: str(formula(seen)) if w in PATHS else formula(seen) for w in formula.writes
            }

    def settle(self):
        """Runs the lowest invalid cell until there is none, and returns those that ran."""
        ran, expected = [], list(self.top_to_bottom())
        while cell := self.lowest_invalid():
            assert not ran or ran[-1].position < cell.position, "the run may never end"
            for upper, seen, _ in expected[: cell.position]:
                assert self.seen[upper] == seen, "a wrong result passed for valid"
            self.disk |= expected[cell.position][2]  # as running their writers again would
            self.run(cell)
            ran.append(cell)
        assert self.seen == {cell: seen for cell, seen, _ in expected}
        return ran


def random_formula(random, resources):
    reads, writes = (random.sample(resources, random.randint(0, 2)) for _ in "rw")
    return Formula(reads, writes, random.randrange(3))


@pytest.mark.parametrize("seed", range(0, 1000, 250))
def test_after_any_order_one_pass_gives_the_answer_from_top_to_bottom(seed):
    for random in map(Random, range(seed, seed + 250)):
        formulas = [random_formula(random, VARIABLES + PATHS) for _ in range(random.randint(1, 12))]
        world = World([Formula([], PATHS, 0), *formulas])
        world.run(world.cells[0])
        for cell in random.choices(world.cells, k=20):
            world.run(cell)
        world.settle()
        assert world.settle() == []


@pytest.mark.parametrize("seed", range(0, 1000, 250))
def test_after_an_edit_just_the_cells_whose_inputs_differ_are_invalid(seed):
    for random in map(Random, range(seed, seed + 250)):
        world = World([random_formula(random, VARIABLES) for _ in range(random.randint(1, 12))])
        world.settle()
        before, edited = dict(world.seen), random.choice(world.cells)
        world.formulas[edited.position] = random_formula(random, VARIABLES)
        world.run(edited)
        differ = [
            c for c, seen, _ in world.top_to_bottom() if c is not edited and seen != before[c]
        ]
        assert world.settle() == differ
