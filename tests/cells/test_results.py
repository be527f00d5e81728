"""`load`, the history and sweeps, for cells."""

import os
import re
import threading

import pytest

import flownb
from flownb import FlowError
from tests.cells import test_random_notebooks as generated

SALES = """
import numpy as np
rate = 2
---
%%task base
base = np.arange(4)
---
%%task part
part = base[1:]
---
%%task price
class Price:
    def __init__(self, n): self.n = n
    def taxed(self): return int(np.sum(self.n)) * rate
---
%%task report
report = Price(part)
---
%%task squares --each n in {"a": 2, "b": 3}
n * n
---
class Local: ...
---
%%task odd
odd = Local()
"""
MODEL = """
a = 1
b = 1
---
%%task rows
rows = [1, 2, 3]
---
%%task scaled
scaled = [row * a for row in rows]
---
%%task mean
mean = sum(scaled) / b
"""


def test_load_gives_variables_items_views_and_the_notebooks_own_classes(notebook):
    notebook(SALES).run_all().run()
    assert flownb.load("book.ipynb", "part").tolist() == [1, 2, 3]
    assert flownb.load("book.ipynb", "report").taxed() == 12
    assert flownb.load("book.ipynb", "squares") == {"a": 4, "b": 9}
    assert flownb.load("book.ipynb", "rate") == 2
    with pytest.raises(FlowError, match=r"`Local` comes from cell \[\d+\].*%%task.*book.ipynb"):
        flownb.load("book.ipynb", "odd")


def test_a_variable_is_as_the_last_cell_left_it(notebook):
    book = notebook(["%%task xs\nxs = [1]", "%%task more\nxs.append(2)"]).run_all()
    book.run()
    assert flownb.load("book.ipynb", "xs") == [1, 2]
    assert book.execute("%flow history 1")["xs"] == [1]
    book.insert(2, "xs.append(3)")
    book.run()
    with pytest.raises(FlowError, match="plain cell"):
        flownb.load("book.ipynb", "xs")


def test_a_parameter_may_be_an_expression(notebook):
    book = notebook(MODEL.replace("b = 1", "b = 1\nname = ''\nkinds = {0}")).run_all()
    book.execute("given = {'a': 2}", "given")
    book.run("-p a={given['a'] + 1} -p name=n{given['a']}.csv -p kinds={1,2}")
    assert book.show("mean, name, kinds") == "(18.0, 'n2.csv', {1, 2})"
    assert list(book.execute("%flow history").loc[1, ["a", "mean"]]) == [3, 18]
    with pytest.raises(FlowError, match=r"cannot work out \{nothing\}"):
        book.run("-p a={nothing}")


@pytest.mark.parametrize("option", ["", "--sequential"])
def test_a_sweep_gives_a_table_and_leaves_the_variables(notebook, option):
    book = notebook(MODEL).run_all()
    book.run()
    book.execute(f"table = %flow sweep -p a={{range(2, 4)}} -p b=2,0 {option}", "sweep")
    table = book.execute("table", "show")
    assert list(table) == ["a", "b", "mean", "error"]
    assert list(table["mean"].fillna(-1)) == [6, -1, 9, -1]
    assert list(table.error) == [None, "mean: ZeroDivisionError: division by zero"] * 2
    space = book.shell.user_ns
    assert [space[name] for name in ("a", "b", "scaled", "mean")] == [1, 1, [1, 2, 3], 6]
    assert flownb.load("book.ipynb", "mean") == 6
    assert flownb.load("book.ipynb", "scaled", params={"a": 3, "b": 2}) == [3, 6, 9]

    before = len(book.restart().run_all().execute("%flow history"))
    book.execute(f"%flow sweep mean -p a=2,3,4 -p b=2 {option}", "sweep")
    assert sum("done" in tasks for tasks in book.execute("%flow history").tasks[before:]) == 1
    assert "mean" not in book.shell.user_ns


def test_load_matches_a_parameter_that_kept_its_default(notebook):
    book = notebook(['region = "north"\nleast = 1', "%%task total\ntotal = region * least"])
    book.run()
    row = book.run("-p region=south").progress.tasks()[0]
    assert "a parameter changed" in str(row.notes)
    book.run("-p region=north -p least=2")
    asked = [{"region": "north"}, {"least": 1, "region": "south"}, {"least": 2}, {}]
    found = [flownb.load("book.ipynb", "total", params=params) for params in asked]
    assert found == ["north", "south", "northnorth", "north"]


def test_combinations_overlap(notebook, monkeypatch):
    monkeypatch.setattr(os, "both", threading.Barrier(2, timeout=30), raising=False)
    book = notebook(["import os", "n = 0", "%%task met\nmet = n and os.both.wait() >= 0"]).run_all()
    book.execute("table = %flow sweep -p n=0,1,2", "sweep")
    assert book.show("list(table.met)") == "[0, True, True]"


def test_a_combination_that_changes_what_they_share_spoils_no_other(notebook):
    cells = MODEL.replace("scaled = [", "a == 2 and [list.clear][0](rows)\nscaled = [")
    book = notebook(cells).run_all()
    book.execute("table = %flow sweep -p a=1,2,3,4,5,6", "sweep")
    assert (
        book.show("table['mean'].tolist(), rows")
        == "([6.0, 0.0, 18.0, 24.0, 30.0, 36.0], [1, 2, 3])"
    )


def test_under_every_cell_a_sweep_takes_variables(notebook):
    book = notebook(["%flow every-cell on", "n = 1", "x = n + 1", "x = x * 2\nprint(x)"]).run_all()
    book.execute("table = %flow sweep x -p n=2,3", "sweep")
    assert book.show("list(table.x), x") == "([6, 8], 4)"


def test_a_sweep_of_another_variable_hides_no_value(notebook):
    book = notebook(["%flow every-cell on", "n = 1", "x = n + 1", "y = n * 10"]).run_all()
    book.execute("%flow sweep x -p n=2,3", "sweep")
    book.execute("%flow sweep y -p n=2,3", "sweep")
    assert [flownb.load("book.ipynb", name, params={"n": 3}) for name in "xy"] == [4, 30]


FIRST, LAST = map(int, os.environ.get("FLOWNB_EXAMPLES", "0:12").split(":"))


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_each_row_is_what_plain_ipython_gives(seed, notebook):
    cells = generated.story(seed)[0][0][2]
    # The values go in at the top, or else only at some cell further down.
    cells.insert(0, "pp = 1\nqq = 2")
    cells.insert(len(generated.START) + 1 + seed % 3, "%%task given\nx0, x1 = pp, qq")
    wanted = []
    for p, q in [(1, 2), (3, 2), (3, 7), (4, 2), (4, 7)]:
        texts = [re.sub("^pp = 1\nqq = 2", f"pp = {p}\nqq = {q}", cell) for cell in cells]
        wanted.append(notebook(texts, plain=True).run_all().execute("seen"))
    book = notebook(cells).run_all()
    book.run()
    book.execute("table = %flow sweep seen -p pp=3,4 -p qq=2,7", "sweep")
    assert book.execute("[seen, *table.seen]", "show") == wanted
    assert book.show(generated.SEEN) == wanted[0]


def test_a_task_that_the_kernel_reused_has_its_items(notebook):
    book = notebook("%%task doubles --each n in [1, 2]\nn * 2")
    book.run()
    items = book.run().items("doubles")
    assert items[["item", "state", "result"]].values.tolist() == [
        [1, "reused", 2],
        [2, "reused", 4],
    ]


def test_scipys_fourier_transform_is_no_snapshot(notebook):
    book = notebook("from scipy.fft import fft\n---\n%%task\npeak = abs(fft([1, 1])[0])")
    assert "snapshot" not in book.run().timings.reason[0]
