"""The cases and the random notebooks once more, with no `%%task` line and no `%flow run`.

Set FLOWNB_EXAMPLES to a range such as 0:1000 for a long run, which also takes all the cases.
"""

import linecache
import os
import sys
from types import ModuleType

import pytest

from tests.cells import test_random_notebooks as simple
from tests.cells.test_cases import write
from tests.notebook import Notebook, split, without_task_line
from tests.proof import test_random_notebooks as wide
from tests.proof.test_cases import CASES

FIRST, LAST = map(int, os.environ.get("FLOWNB_EXAMPLES", "0:10").split(":"))
SAMPLE = [c for c in CASES if "%%task" in c["cells"] and "--" not in c["cells"].replace("---", "")]
SAMPLE = [case for case in SAMPLE if case.get("every_cell", True)]
SAMPLE = SAMPLE if "FLOWNB_EXAMPLES" in os.environ else SAMPLE[::10]


def started(cells):
    book = Notebook(list(map(without_task_line, cells)))
    book.execute("%flow every-cell on", "switch")
    return book


def shown(cells, expression):
    book = started(split(cells)).run_all()
    book.execute(f"print(repr(({expression})))", "show")
    return book.printed.splitlines()[0]


@pytest.mark.parametrize("case", SAMPLE, ids=[case["name"] for case in SAMPLE])
def test_case(case, new_process):
    write(case.get("files", {}))
    seen = [new_process(shown, case["cells"], case["show"]) for _ in range(2)]
    write(case.get("change", {}))
    edited = case["cells"].replace(*case.get("edit", ("", "")))
    seen.append(new_process(shown, edited, case["show"]))
    assert seen == [case["want"], case["want"], case.get("then", case["want"])]


def shown_after_an_edit(case):
    book = started(split(case["cells"])).run_all()
    book.cells = {number: text.replace(*case["edit"]) for number, text in book.cells.items()}
    book.save()
    book.run_all().execute(f"print(repr(({case['show']})))", "show")
    return book.printed.splitlines()[0]


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.get("every_cell")], ids=lambda case: case["name"]
)
def test_case_edited_in_one_kernel(case, new_process):
    write(case.get("files", {}))
    assert new_process(shown_after_an_edit, case) == case["then"]


def shown_after_flow_run(case):
    book = started(split(case["cells"])).run_all()
    book.edit(*case["edit"])
    book.run()
    book.execute(f"print(repr(({case['show']})))", "show")
    return book.printed.splitlines()[0]


def test_a_query_follows_a_write_that_was_executed_again(new_process):
    cells = """
import sqlite3
db = sqlite3.connect("a.db")
---
db.executescript("drop table if exists t; create table t as select 1 as x");
---
rows = db.execute("select x from t").fetchall()
"""
    case = {"cells": cells, "edit": ("select 1", "select 2"), "show": "rows"}
    assert new_process(shown_after_flow_run, case) == "[(2,)]"


def test_a_lower_cell_sees_a_file_that_has_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"a.txt": "one"})
    book = started(["text = open('a.txt').read()", "size = len(text)", "print(size)"]).run_all()
    write({"a.txt": "three"})
    book.execute("print(size)", "c2")
    book.close()
    assert book.printed.splitlines()[0] == "5"


def test_a_call_that_changes_its_argument_only_after_an_edit_is_not_skipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = ["import numpy as np", "a = np.zeros(3)", "n = len(np.cumsum(a, 0, None, a))"]
    book = started([*cells, "total = int(a.sum())"]).run_all()
    book.edit("zeros", "ones")
    book.execute("print(total)", "show")
    book.close()
    assert book.printed.splitlines()[0] == "6"


def test_such_a_call_runs_however_long_it_took(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = ["import numpy as np", "a = np.zeros(3)", "n = len(np.cumsum(a, 0, None, a))"]
    book = started(cells).run_all()
    for cell in book.book.tasks:
        cell.result.seconds = 3600
    book.edit("zeros", "ones")
    book.execute("print(a.sum())", "show")
    book.close()
    assert book.printed.splitlines()[0] == "6.0"


def in_one_kernel(steps):
    book, seen = started(steps[0][2]), []
    for number, (action, place, cells) in enumerate(steps):
        text = "" if place is None else without_task_line(cells[place])
        if number == 0 or action == "run all":
            book.run_all()
        elif action == "insert":
            book.insert(place, text)
        else:
            cell_id = list(book.cells)[place]
            book.cells[cell_id] = text
            book.execute(text, cell_id)
        book.execute("print(seen)", "show")
        seen.append(book.printed.splitlines()[0])
    book.close()
    return seen


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_same_answer_as_plain_ipython(seed, new_process):
    grammar = (wide.NAMES, wide.START, wide.STATEMENTS, wide.MIXES, wide.SEEN)
    steps, kernels = simple.story(seed, *grammar)[0], [[]]
    wanted = new_process(wide.in_plain_ipython, steps)
    for step in steps:
        kernels += [[]] * ("restart" in step[0])
        kernels[-1].append(step)
    assert [each for own in kernels for each in new_process(in_one_kernel, own)] == wanted


def last_printed(cells):
    return started(cells).run_all().printed


@pytest.mark.parametrize(
    "cells",
    [
        ["import csv, sys; rows = csv.writer(sys.stdout)", "rows.writerow([6]);"],
        ["def run(n): print(2 * n)", "run(3)"],
    ],
    ids=["a stream that was kept", "a function with the name of a magic"],
)
def test_output_comes_also_after_a_restart(cells, new_process):
    assert [new_process(last_printed, cells).strip() for _ in range(2)] == ["6", "6"]


def test_postponed_annotations_count_for_the_cells_below(new_process):
    cells = ["def f(x: int): pass", "print(f.__annotations__)"]
    tops = ["from __future__ import annotations"] * 2 + ["pass"]
    seen = [new_process(last_printed, [top, *cells]).strip() for top in tops]
    assert seen == ["{'x': 'int'}", "{'x': 'int'}", "{'x': <class 'int'>}"]


def cells_that_ran(cells):
    book = started(cells).run_all()
    book.execute("get_ipython", "gives the deferred cells their results")
    return [cell.typed for cell in book.book.tasks if cell.result.finished]


FLIP = "def flip(c):\n    if c:\n        c = list(c)\n        c[0] = 'T'\n    return ''.join(c)"


@pytest.mark.parametrize(
    "cells",
    [
        ["Belief = frozenset", FLIP, "a = Belief([flip('HH')])"],
        ["import random", FLIP, "random.seed(0)\na = flip(random.choice(['HH']))"],
    ],
    ids=["a class that is given the result", "the module that has chosen the argument"],
)
def test_a_store_into_an_argument_is_not_taken_for_a_patch_of(cells, new_process):
    assert [new_process(cells_that_ran, cells) for _ in range(2)] == [cells, []]


def test_an_ensemble_is_not_fitted_again_to_get_its_base_estimator(new_process):
    cells = [
        "from sklearn.ensemble import BaggingRegressor as Bag\n"
        "from sklearn.tree import DecisionTreeRegressor as Tree",
        "base = Tree(random_state=0)\nbag = Bag(base, 2, random_state=0).fit([[0], [1]], [0, 1])",
    ]
    new_process(cells_that_ran, cells)
    last = "base.fit([[0]], [7])\nassert bag.estimator.predict([[0]]) == 7"
    assert new_process(cells_that_ran, [*cells, last]) == [last]


DICE = """\
import numpy as np
class Dice:
    def __init__(self):
        self.rng = np.random.default_rng()
    def roll(self):
        return self.rng.random()
"""


@pytest.mark.parametrize(("use", "outcomes"), [("roll()", 2), ("rng.bit_generator.state", 1)])
def test_a_constructors_own_generator_counts_once_it_is_drawn_from(new_process, use, outcomes):
    cells = f"import scipy.dice\n---\nx = scipy.dice.Dice().{use}"
    assert len({new_process(shown_with_dice, cells) for _ in range(2)}) == outcomes


def shown_with_dice(cells):
    """As a known library's class, whose source no analysis reads."""
    import scipy

    file = os.path.join(os.path.dirname(scipy.__file__), "dice.py")
    linecache.cache[file] = (len(DICE), None, DICE.splitlines(True), file)
    scipy.dice = sys.modules["scipy.dice"] = ModuleType("scipy.dice")
    scipy.dice.__file__ = file
    exec(compile(DICE, file, "exec"), vars(scipy.dice))
    return shown(cells, "x")
