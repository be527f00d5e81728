"""Names, comments, the folder and the hash seed change neither the answer nor what is reused."""

import os
import shutil

import pytest

from tests.notebook import Notebook

CELLS = """
import math
class Kind:
    def __init__(self): self.n = 0
    def __eq__(self, other): return self.n == other.n
WORDS = {"a", "b", "c", "d"}
math.RATE = 2
---
%%task make
thing = Kind()
others = [thing]
---
%%task change
thing.n += 1
---
%%task read
read = others[0].n * math.RATE + ("a" in WORDS)
---
%%task apart
apart = Kind() == Kind()
"""
HISTORY = [
    ("(3, True)", {"make", "change", "read", "apart"}),
    ("(11, True)", {"change", "read"}),
    ("(11, True)", set()),
]


def kernel(cells, edits):
    book, seen = Notebook(cells).run_all(), []
    for edit in edits:
        if edit:
            book.edit(*edit)
        book.run()
        seen.append((book.show("read, apart"), book.ran() & HISTORY[0][1]))
    return seen


def history(new_process, first=CELLS, second=None):
    seen = new_process(kernel, first, [None, ("+= 1", "+= 5")])
    return seen + new_process(kernel, (second or first).replace("+= 1", "+= 5"), [None])


@pytest.mark.parametrize(
    "name",
    "Artist Client Connection DataFrame DictWrapper EventDispatcher Generator Index Lock Queue "
    "Random Series Session Thread Timestamp ndarray record ufunc".split(),
)
def test_the_name_of_a_class(name, new_process):
    assert history(new_process, CELLS.replace("Kind", name)) == HISTORY


@pytest.mark.parametrize("name", "df environ np options plot random read_csv time".split())
def test_the_name_of_a_variable(name, new_process):
    assert history(new_process, CELLS.replace("thing", name)) == HISTORY


@pytest.mark.parametrize("comment", ["option", "warnings, os.environ", "@thing", "%flow run"])
def test_a_comment(comment, new_process):
    lines = (f"{line}  # {comment}" if "=" in line else line for line in CELLS.split("\n"))
    commented = "\n".join(lines)
    assert history(new_process, commented, CELLS) == HISTORY


def test_the_folder(new_process, tmp_path, monkeypatch):
    def enter(name):
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv("FLOWNB_STORE", str(tmp_path / name / ".flownb"))

    os.mkdir("old")
    enter("old")
    assert new_process(kernel, CELLS, [None]) == HISTORY[:1]
    shutil.move(tmp_path / "old", tmp_path / "new")
    enter("new")
    assert new_process(kernel, CELLS, [None]) == [("(3, True)", set())]
