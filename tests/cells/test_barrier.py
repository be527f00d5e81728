"""A write to a file waits for the cells above that it could disturb, and for no others."""

from pathlib import Path

import pytest

from flownb import RunFailed
from flownb.engine import events as ev
from flownb.engine.reasons import Code, code_of

SETUP = """
import os, threading
from pathlib import Path
reached = threading.Event()
def hidden(method, *args):
    return getattr(Path(chr(102)), method)(*args)
"""
# The lower cell gets to its write first. No source shows that it writes, or which file.
RACE = "{setup}\n---\n%%task a\nreached.wait(20)\n{upper}\n---\n%%task b{options}\n{lower}"


def race(upper, lower, options=""):
    return RACE.format(setup=SETUP, upper=upper, lower=f"reached.set()\n{lower}", options=options)


def held(run):
    notes = (event for event in run.events if isinstance(event, ev.Noted))
    return [note.task for note in notes if code_of(note.text) is Code.AT_WRITE_BARRIER]


@pytest.mark.parametrize(
    ("lower", "then"),
    [
        ("hidden('write_text', 'new')", "new"),
        ("hidden('unlink')", None),
        ("hidden('rename', 'g')", None),
        ("Path('g').write_text('new')\ngetattr(os, 'rep' + 'lace')('g', chr(102))", "new"),
        ("with hidden('open', 'a') as file: file.write('er')", "older"),
    ],
)
def test_the_cell_above_reads_what_was_there(notebook, lower, then):
    Path("f").write_text("old")
    run = notebook(race("import time; time.sleep(0.1)\na = open('f').read()", lower)).run()
    assert run["a"] == "old"
    assert (Path("f").read_text() if Path("f").exists() else None) == then
    assert [row.attempts for row in run.progress.tasks() if not row.node.plain] == [1, 1]


def test_a_file_that_no_cell_made_waits_for_a_reader_that_no_source_shows(notebook):
    Path("f").write_text("old")
    upper = "import time; time.sleep(0.1)\na = hidden('read_text')"
    assert notebook(race(upper, "hidden('write_text', 'new')")).run()["a"] == "old"


def test_a_new_file_does_not_wait(notebook):
    cells = f"""{SETUP}
---
%%task a
a = reached.wait(20)
---
%%task b
Path('new').write_text('x')
reached.set()
"""
    run = notebook(cells).run()
    assert run["a"] is True
    assert held(run) == []


def test_a_held_write_leaves_its_worker_to_the_cells_above(notebook):
    Path("f").write_text("old")
    cells = f"""{SETUP}
---
%%task first
first = reached.wait(20)
---
%%task second
second = first and hidden('read_text')
---
%%task third
third = first and hidden('read_text')
---
%%task b
reached.set()
hidden('write_text', 'new')
"""
    run = notebook(cells).run("--workers 2")
    assert (run["second"], run["third"], Path("f").read_text()) == ("old", "old", "new")


def test_a_write_in_another_process_that_came_too_soon_fails_and_names_both(notebook):
    Path("f").write_text("old")
    cells = """
import time
from pathlib import Path
---
%%task a
while not Path('written').exists():
    time.sleep(0.01)
time.sleep(1)
a = open('f').read()
---
%%task b --on process
getattr(Path(chr(102)), 'write_' + 'text')('new')
getattr(Path('writ' + 'ten'), 'to' + 'uch')()
"""
    with pytest.raises(RunFailed, match=r'"b" wrote .* before "a"'):
        notebook(cells).run()
