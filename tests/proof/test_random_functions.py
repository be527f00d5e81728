"""Random flows of functions and items, edited at random, against calling each function in turn."""

import copy
import os
from random import Random

import pytest

import flownb

FIRST, LAST = map(int, os.environ.get("FLOWNB_EXAMPLES", "0:20").split(":"))
SETUP = """
import functools, numpy as np, pandas as pd
class Artist:
    def __init__(self, n): self.n = n
def helper(v): return v + {0}
RATE, WORDS = {1}, {{"a", "b", "c{2}"}}
"""
# Each takes two lists of numbers. An item's function has one number as `a`.
BODIES = """
[v + K for v in a] + b[:2]
[helper(v) for v in a]
[v * RATE % 97 for v in b]
[int('c1' in WORDS), *a]
functools.reduce(list.__iadd__, [[K]], list(a))
a.append(K) or a
b.reverse() or b
np.cumsum(a).tolist()
pd.Series(a + b).nlargest(3).tolist()
[x.n for x in map(Artist, b)]
[int(open('n').read()), *b]
[[np.nan, K].count(np.nan), *a]
""".strip().split("\n")
ITEM_BODIES = ["a + K", "helper(a)", "a * RATE % 97 + len(b)", "a + int(open('n').read())"]


def random_task(random, number):
    each = random.random() < 0.3
    body = random.choice(ITEM_BODIES if each else BODIES).replace("K", random.choice("123"))
    return each, body, random.sample(["xs", "ys", *(f"t{n}" for n in range(number))], 2)


def run_both_ways(constants, tasks):
    space, flow = {"__name__": "__main__"}, flownb.Flow("random")
    exec(SETUP.format(*constants), space)
    params = {"xs": [1, 2], "ys": [3]}
    wanted = copy.deepcopy(params)
    for number, (each, body, needs) in enumerate(tasks):
        function = eval(f"lambda a, b: {body}", space)
        flow.task(function, name=f"t{number}", needs=needs, each=needs[0] if each else None)
        a, b = (copy.deepcopy(wanted[name]) for name in needs)
        wanted[f"t{number}"] = [function(v, b) for v in a] if each else function(a, b)
    run = flow.run(params=params)
    return wanted, params | {name: run[name] for name in wanted.keys() - params.keys()}


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_same_answer_as_calling_in_turn(seed, new_process, tmp_path):
    random, constants = Random(seed), [1, 1, 1]
    tasks = [random_task(random, number) for number in range(random.randint(2, 7))]
    for _ in range(3):
        (tmp_path / "n").write_text(random.choice(["1", "22"]))
        wanted, seen = new_process(run_both_ways, constants, tasks)
        assert seen == wanted
        place = random.randrange(len(tasks))
        tasks[place] = random_task(random, place) if random.random() < 0.5 else tasks[place]
        constants[random.randrange(3)] = random.randint(1, 2)
