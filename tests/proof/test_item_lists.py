"""What the expression after `--each` reads counts, as if it stood in a task of its own."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

IMPORTS = """\
import glob, os, random, sqlite3
from pathlib import Path
import pandas as pd
def listing(): return os.listdir("data")
db = sqlite3.connect("a.db", check_same_thread=False)"""
TOTAL = "%%task total\ntotal = len(sizes)"


@pytest.fixture
def add(notebook, monkeypatch):
    """Adds one more entry to a folder, a file, a variable and a database."""
    Path("data").mkdir()
    Path("names.csv").write_text("name\n")
    names = []

    def add(name):
        names.append(name)
        Path("data", name).touch()
        Path("names.csv").write_text("\n".join(["name", *names]))
        monkeypatch.setenv("NAMES", " ".join(names))
        with closing(sqlite3.connect("a.db")) as db, db:
            db.execute("create table if not exists t (name)")
            db.execute("insert into t values (?)", [name])

    add("a")
    return add


FILES = [
    'sorted(glob.glob("data/*"))',
    'Path("data").glob("*")',
    "listing()",
    'pd.read_csv("names.csv").name',
]


@pytest.mark.parametrize(
    "expression", [*FILES, 'os.environ["NAMES"].split()', 'db.execute("select * from t")']
)
def test_a_run_finds_a_new_item_and_runs_only_that(notebook, add, expression):
    book = notebook([IMPORTS, f"%%task sizes --each x in {expression}\nlen(str(x))", TOTAL])
    book.run()
    add("b")
    if "db." in expression:  # a kernel holds a snapshot until its cell is executed again
        book.run_all()
    run = book.run()
    assert book.show("total") == "2"
    assert sorted(run.items("sizes").state) == ["done", "reused"]
    assert book.run().progress.rows["total"].state == "reused"


@pytest.mark.parametrize("expression", FILES)
def test_a_plain_cell_finds_a_new_item_too(notebook, add, expression):
    book = notebook([IMPORTS, f"%%task sizes --each x in {expression}\n1", TOTAL])
    assert book.show("total") == "1"
    add("b")
    assert book.show("total") == "2"


@pytest.mark.parametrize(
    ("write", "expression"),
    [
        ('Path("data/b").touch()', 'glob.glob("data/*")'),
        ("db.execute(\"insert into t values ('b')\")", 'db.execute("select * from t")'),
    ],
)
def test_items_are_listed_after_the_task_that_adds_to_them(notebook, add, write, expression):
    cells = [IMPORTS, f"%%task writer\n{write}", f"%%task sizes --each x in {expression}\n1", TOTAL]
    book = notebook(cells)
    book.run("total")
    assert book.show("total") == "2"


def test_a_seeded_sample_is_the_same_after_an_edit_and_moves_the_generator_on(notebook):
    cells = [
        "import random\nrandom.seed(1)",
        "%%task picks --each x in random.sample(range(1000), 3)\nx + 0",
        "%%task after\nafter = random.random()",
    ]
    book, twin = notebook(cells), random.Random(1)
    want = repr((twin.sample(range(1000), 3), twin.random()))
    book.run()
    assert book.show("picks, after") == want
    book.edit("x + 0", "x * 1")
    book.execute("%flow why")
    book.run()
    assert book.show("picks, after") == want


def test_an_unseeded_sample_is_drawn_for_each_run(notebook):
    cells = ["import random", "%%task picks --each x in random.sample(range(10**15), 2)\nx"]
    book = notebook(cells)
    assert book.run()["picks"] != book.run_all().run()["picks"]


def test_the_size_of_a_listed_entry_counts(notebook, add):
    book = notebook([IMPORTS, '%%task sizes --each f in os.scandir("data")\nf.stat().st_size'])
    assert book.run()["sizes"] == [0]
    Path("data/a").write_text("abc")
    assert book.run()["sizes"] == [3]
