"""Every read counts, and what cannot be hashed is never taken for something else."""

import email.utils
import os
import shutil
import sqlite3
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from string import Template

import jinja2
import nbformat
import psutil
import pytest

import flownb
from flownb.cells import page
from flownb.engine.reasons import Code
from flownb.flow import executor
from tests.cli.command import flownb as command
from tests.cli.command import notebook as saved_notebook
from tests.notebook import Notebook
from tests.proof.test_every_cell import shown as shown_under_every_cell


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def runner(function, **options):
    """Returns a function that runs the task, and gives its value and its state."""
    flow = flownb.Flow("proof")
    flow.task(function, name="task", **options)

    def run(**params):
        done = flow.run(params=params)
        return done["task"], done.progress.rows["task"].state

    return run


def test_a_file_that_changes_after_a_plain_cell_ran_its_reader(notebook):
    Path("n").write_text("1")
    book = notebook("%%task total\ntotal = int(open('n').read())\n---\nprint(total)")
    Path("n").write_text("22")
    assert book.run()["total"] == 22


def test_a_plain_cell_gets_what_follows_from_the_file_as_it_is_now(notebook):
    Path("n").write_text("1")
    book = notebook(
        "%%task n\nn = int(open('n').read())\n---\n%%task twice\ntwice = 2 * n\n---\nprint(twice)"
    )
    Path("n").write_text("22")
    book.ran()
    assert (book.show("1"), book.ran()) == ("1", set())
    assert (book.show("twice"), book.ran()) == ("44", {"n", "twice"})
    assert (book.show("twice"), book.ran()) == ("44", set())


@dataclass
class Artist:
    name: str


def test_a_class_with_the_name_of_a_librarys():
    one = runner(lambda who: who.name)
    assert [one(who=Artist(name))[0] for name in ("Abba", "Queen")] == ["Abba", "Queen"]
    each = runner(lambda who: who.name, each="who")
    assert [each(who=[Artist(name)])[0] for name in ("Abba", "Queen")] == [["Abba"], ["Queen"]]


def test_a_parameter_or_an_item_that_cannot_be_hashed():
    total = runner(lambda xs: sum(map(int, xs)))
    assert [total(xs=(x for x in range(n)))[0] for n in (3, 4)] == [3, 6]
    for text in "12":
        Path("n").write_text(text)
        with open("n") as file:
            assert total(xs=file)[0] == int(text)
    each = runner(lambda xs: sum(xs), each="xs")
    assert [each(xs=[(x for x in range(n))])[0] for n in (3, 4)] == [[3], [6]]


def test_a_copy_of_the_project_writes_its_own_files(monkeypatch):
    monkeypatch.delenv("FLOWNB_STORE")
    Path("original").mkdir()
    cells = [
        "%load_ext flownb\nfrom pathlib import Path",
        "%%task ROOT\nROOT = Path.cwd()",
        "%%task save\n(ROOT / 'out').write_text(Path('in').read_text())",
    ]
    saved_notebook(*cells, path="original/nb.ipynb")
    Path("original/in").write_text("original")
    command("run", "original/nb.ipynb")
    shutil.copytree("original", "copy")
    Path("copy/in").write_text("copy")
    command("run", "copy/nb.ipynb")
    assert [Path(name, "out").read_text() for name in ("original", "copy")] == ["original", "copy"]


def test_a_task_that_asks_for_the_working_folder(monkeypatch):
    run = runner(lambda: Path.cwd().name)
    for name in "ab":
        os.mkdir(name)
        monkeypatch.chdir(name)
        assert [run(), run()] == [(name, "done"), (name, "reused")]


@pytest.mark.parametrize("place", ["~/.config", "~/.cache", "/dev/shm"])
def test_a_file_outside_the_project(place, tmp_path):
    path = f"{place}/flownb-test-{uuid.uuid4()}"
    program = f"""
import flownb, os, pathlib
path = pathlib.Path({path!r}).expanduser()
path.parent.mkdir(parents=True, exist_ok=True)
flow = flownb.Flow("proof")
flow.task(lambda: path.read_text(), name="text")
for text in ("old", "newer"):
    path.write_text(text)
    print(flow.run()["text"])
path.unlink()
"""
    environment = os.environ | {"HOME": str(tmp_path.with_name(f"{tmp_path.name}-home"))}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.split() == ["old", "newer"]


def test_a_link_that_is_followed():
    run = runner(lambda: Path("latest").resolve().name)
    for name in "ab":
        Path(name).touch()
        Path("latest").unlink(missing_ok=True)
        Path("latest").symlink_to(name)
        assert [run(), run()] == [(name, "done"), (name, "reused")]


@pytest.mark.parametrize(
    "read",
    [
        lambda: Path("f").stat().st_mtime,
        lambda: os.path.getmtime("f"),
        lambda: os.stat("f")[8],
        lambda: next(entry.stat().st_mtime for entry in os.scandir() if entry.name == "f"),
    ],
)
def test_a_files_time(read):
    Path("f").touch()
    run = runner(read)
    for seconds in (1000, 2000):
        os.utime("f", (seconds, seconds))
        assert [run(), run()] == [(seconds, "done"), (seconds, "reused")]


@pytest.mark.parametrize(
    "read",
    [
        lambda: Template("$PROOF").substitute(os.environ),
        lambda: jinja2.Template("{{ PROOF }}").render(os.environ),
        lambda: jinja2.Template("{{ env.PROOF }}").render(env=os.environ),
        lambda: os.environb[b"PROOF"].decode(),
    ],
)
def test_a_variable_that_is_read_through_a_library(read, monkeypatch):
    run = runner(read)
    for text in ("old", "new"):
        monkeypatch.setenv("PROOF", text)
        assert [run(), run()] == [(text, "done"), (text, "reused")]


@dataclass
class Stamped:
    at: float = field(default_factory=time.time)


def cutoff_and_stopwatch():
    start = time.time()
    cutoff = time.time() - 3600
    return cutoff, time.time() - start


def start_and_stopwatch():
    start = time.time()
    return start, time.time() - start


def stopwatch():
    start = time.time()
    print(f"{time.time() - start:.1f} s")
    return 1


@pytest.mark.parametrize(
    ("read", "then"),
    [
        (lambda: Stamped().at, "done"),
        (lambda: email.utils.formatdate(), "done"),
        (cutoff_and_stopwatch, "done"),
        (start_and_stopwatch, "done"),
        (stopwatch, "reused"),
    ],
)
def test_the_clock(read, then):
    run = runner(read)
    assert [run()[1], run()[1]] == ["done", then]


@pytest.mark.parametrize(
    ("code", "is_reused"),
    [
        ("start = time()\nx = time() - start", True),
        ("x = timed()", True),
        ("def own():\n    start = time()\n    return time() - start\nx = own()", True),
        ("x = time()", False),
        ("start = time()\nx = time() - start, stamp()", False),
        ("start = time()\nx = time() - start, next(iter(time, 0))", False),
        ("x = timed(), handed_on()", False),
        ("x = timed(), by_default()", False),
        ("x = timed(), clocks[0]()", False),
        ("x = timed(), eval('time()')", False),
        ("x = time()\ntime = 0", False),
    ],
)
def test_the_clock_imported_by_its_name(code, is_reused, notebook):
    book = notebook(f"""
from time import time
---
def timed():
    start = time()
    return time() - start
def stamp(): return time()
def handed_on(): return next(iter(time, 0))
def by_default(clock=time): return clock()
clocks = [time]
---
%%task x
{code}
""")
    book.run()
    book.restart().run_all().run()
    assert ("x" not in book.ran()) == is_reused


def shown_after_a_run(cells, expression):
    book = Notebook(cells).run_all()
    book.run()
    return book.show(expression)


@pytest.mark.parametrize("show", [shown_after_a_run, shown_under_every_cell])
@pytest.mark.parametrize(
    ("clock", "below", "is_new"),
    [
        ("time.time", "seen = start", True),
        ("time.perf_counter", "def look(): return start\nseen = look()", True),
        ("time.time", "start = CLOCK()\nseen = CLOCK() - start", False),
    ],
)
def test_a_reading_of_the_clock_that_another_cell_uses(clock, below, is_new, show, new_process):
    cells = f"""
import time
---
%%task timed
start = CLOCK()
print(CLOCK() - start)
---
%%task below
{below}
""".replace("CLOCK", clock)
    seen = [new_process(show, cells, "seen") for _ in range(2)]
    assert (seen[0] != seen[1]) == is_new


def test_a_question_is_asked_again_in_a_new_kernel(notebook, monkeypatch):
    answers = iter(["first", "second"])
    monkeypatch.setattr("builtins.input", lambda: next(answers))  # as a kernel replaces it
    book = notebook("%%task name\nname = input()")
    assert [book.run()["name"], book.restart().run_all().run()["name"]] == ["first", "second"]


def test_a_built_in_that_is_given_a_lambda_is_not_changed():
    run = runner(lambda xs: max(xs, key=lambda s: s.upper()))
    assert [run(xs=["a", "B"]), run(xs=["a", "B"])] == [("B", "done"), ("B", "reused")]


def read_conf():
    return import_module("conf").k


def run_read_conf():
    sys.path.insert(0, os.getcwd())
    return runner(read_conf)()


def test_a_module_that_is_imported_by_name(new_process):
    for k in (1, 22):
        Path("conf.py").write_text(f"k = {k}")
        assert [new_process(run_read_conf) for _ in "12"] == [(k, "done"), (k, "reused")]


STOP = {"the", "a", "of", "and", "to", "in", "it", "is"}


def run_with_set(iterates):
    return runner((lambda: [*STOP]) if iterates else (lambda: "a" in STOP))(), [*STOP]


def test_a_sets_order_counts_only_for_a_function_that_may_iterate(new_process):
    assert [new_process(run_with_set, False)[0][1] for _ in "12"] == ["done", "reused"]
    for (value, _), order in [new_process(run_with_set, True) for _ in "12"]:
        assert value == order


def make_log():
    logging = import_module("logging")
    logging.FileHandler("made").close()
    return 1


@pytest.mark.parametrize("make", [lambda: os.symlink("f", "made") or 1, make_log])
def test_a_link_or_a_log_that_is_deleted_is_made_again(make):
    Path("f").touch()
    run = runner(make)
    for _ in range(2):
        run()
        Path("made").unlink()


def test_a_result_from_a_clock_that_ran_ahead(monkeypatch):
    run, ahead = runner(lambda: 1, keep="1h"), time.time() + 4 * 86400
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: ahead)
        run()
    assert [run()[1], run()[1]] == ["done", "reused"]


def test_the_reader_of_a_file_is_out_of_date_with_its_writer(notebook):
    from flownb.cells.staleness import root_causes

    book = notebook(
        "n = 1\n---\n%%task a\nopen('f', 'w').write(str(n))\n---\n%%task b\nb = open('f').read()"
    )
    book.run()
    book.edit("n = 1", "n = 2")
    assert {cell.name for cell in root_causes(book.book, {})} == {"a", "b"}
    book.execute("%flow why", "why")
    assert "b ← a" in book.printed and "up to date" not in book.printed
    book.run("a")
    assert {cell.name for cell in root_causes(book.book, {})} == {"b"}


def test_asking_for_a_databases_size_keeps_its_lock(notebook):
    book = notebook(
        "import os, sqlite3\ndb = sqlite3.connect('db')\ndb.execute('begin immediate')\n---\n"
        "size = os.path.getsize('db'), os.stat('db')"
    )
    second = "import sqlite3; sqlite3.connect('db', timeout=0).execute('begin immediate')"
    done = subprocess.run([sys.executable, "-c", second], capture_output=True, text=True)
    assert "database is locked" in done.stderr
    assert isinstance(book.execute("db"), sqlite3.Connection)


def test_adding_up_sizes_reads_no_file():
    Path("inbox").mkdir()
    for number in range(20):
        Path(f"inbox/{number}").write_bytes(bytes(1_000_000))
    run = runner(lambda: sum(path.stat().st_size for path in Path("inbox").iterdir()))
    before = psutil.Process().io_counters().read_chars
    assert run() == (20_000_000, "done")
    Path("inbox/0").touch()
    assert run() == (20_000_000, "reused")
    assert psutil.Process().io_counters().read_chars - before < 10_000_000


def test_an_option_of_pandas_needs_no_matplotlib():
    saved_notebook(
        "%load_ext flownb\nimport sys\nsys.modules['matplotlib'] = None",
        "%%task first\nfirst = 1",
        "import pandas as pd; pd.set_option('display.width', 50)",
        "%%task width\nwidth = pd.get_option('display.width')",
        "assert (first, width) == (1, 50)",
    )
    command("run", "nb.ipynb")


def test_running_another_notebook_that_has_tasks(notebook):
    cells = ["%load_ext flownb", "%%task a\na = 1", "%%task b\nb = a + 1", "%flow run"]
    other = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(other, "other.ipynb")
    assert notebook("%run other.ipynb\n---\n%%task c\nc = b + 1").run()["c"] == 3


def test_a_task_cell_has_the_event_loop_that_a_plain_cell_has():
    saved_notebook(
        "%load_ext flownb\nimport asyncio",
        "%%task found\nfound = id(asyncio.get_event_loop())",
        "assert found == id(asyncio.get_event_loop())",
    )
    command("run", "nb.ipynb")


def test_a_slow_snapshot_names_its_cause_and_its_cure(monkeypatch):
    monkeypatch.setattr(executor, "SLOW_SECONDS", 0)
    flow = flownb.Flow("proof")
    flow.task(lambda: uuid.uuid4(), name="task")
    notes = [getattr(event, "text", None) for event in flow.run().events]
    assert [note.code for note in notes if note][1:] == [Code.SNAPSHOT, Code.SLOW_SNAPSHOT]


def _read_log():
    book = Notebook(
        "import logging\nlogging.basicConfig(filename='run.log', format='%(message)s')\n---\n"
        "%%task a\nlogging.warning('loaded')\n---\n%%task b\nlog = open('run.log').read()"
    ).run_all()
    book.run()
    return book.show("log")


def test_a_log_is_read_after_the_tasks_above_have_written_it(new_process):
    assert new_process(_read_log) == repr("loaded\n")


def after_an_edit_of_a_call(cells, old, new):
    book = Notebook(["import gc", *cells]).run_all()
    book.run()
    book.edit(old, new)
    try:
        book.run()
    except flownb.RunStopped as stop:
        return str(stop)
    return book.show("state")


OFF, STATE = "%%task off\ngc.disable()", "%%task state\nstate = gc.isenabled(), 1"


@pytest.mark.parametrize(
    ("cells", "old", "new"),
    [([OFF, STATE], "gc.disable()", "pass"), ([STATE, OFF], ", 1", ", 2")],
    ids=["deleted", "below"],
)
def test_no_task_runs_under_a_call_that_cannot_be_undone(cells, old, new, new_process):
    said = new_process(after_an_edit_of_a_call, cells, old, new)
    assert "`gc.disable` that is not above it" in said
    assert "Restart the kernel" in said


def test_such_a_call_is_replaced_by_one_with_another_value(new_process):
    cells = ["%%task set\ngc.set_threshold(800)", "%%task state\nstate = gc.get_threshold()[0]"]
    assert new_process(after_an_edit_of_a_call, cells, "800", "900") == "900"


def test_under_a_call_that_only_may_have_set_something_a_result_is_a_snapshot(notebook):
    book = notebook(
        ["import filecmp", "%%task n\nn = filecmp.BUFSIZE + 1", "filecmp.clear_cache()"]
    )
    book.run()
    book.edit("+ 1", "+ 2")
    book.run()
    assert book.book.tasks[0].result.trace.snapshot.code is Code.LINGERS


def after_two_passes():
    cells = ["from math import *", "%%task root\nroot = sqrt(4)", "%flow run"]
    return Notebook(cells, saved=False).run_all().run_all().show("root")


def test_a_star_import_gives_its_names_again(new_process):
    assert new_process(after_two_passes) == "2.0"


def edited_with_no_page(cells, old, new, expression):
    page.PAUSE = 0  # as if each cell were executed by hand
    book = Notebook(cells, saved=False).run_all()
    book.run()
    book.edit(old, new)
    book.run()
    return book.show(expression)


def test_two_cells_that_change_one_object_keep_their_guessed_order(new_process):
    cells = ["xs = []", "%%task first\nxs.append(1)", "%%task second\nxs.append(2)"]
    assert new_process(edited_with_no_page, cells, "(1)", "(3)", "xs") == "[3, 2]"


def with_a_setting_for_an_import():
    Path("conf.py").write_text("import os\nMODE = os.environ.get('MODE')")
    book = Notebook(["%%task mode\nimport os\nos.environ['MODE'] = 'a'\nimport conf"]).run_all()
    book.run()
    return book.show("conf.MODE")


def test_a_module_is_imported_after_the_settings_of_its_cell(new_process):
    assert new_process(with_a_setting_for_an_import) == "'a'"


def after_a_pass_from_the_loader():
    cells = [
        "import math",
        "%%task xs\nxs = [1]",
        "%%task n\nn = len(xs)",
        "%%task add\nxs.append(2)",
    ]
    book = Notebook([*cells, "%flow run"], saved=False).run_all()
    book.execute("%load_ext flownb", "loader")
    return book.run_all().show("n")


def test_a_second_pass_keeps_the_order_in_a_shell(new_process):
    assert new_process(after_a_pass_from_the_loader) == "1"


def run_after_an_edited_insert(table):
    first = f"db.executescript('drop table if exists {table}; create table if not exists t (x)')"
    cells = ["import sqlite3\ndb = sqlite3.connect('a.db')", f"%%task reset\n{first}"]
    book = Notebook([*cells, "%%task add\ndb.execute('insert into t values (1)')\ndb.commit()"])
    book.run_all().run()
    book.ran()
    book.edit("(1)", "(2)")
    book.run()
    return book.ran()


def test_an_edited_insert_goes_back_only_to_the_drop_of_its_own_table(new_process):
    assert new_process(run_after_an_edited_insert, "t") == {"reset", "add"}
    assert new_process(run_after_an_edited_insert, "scratch") == {"add"}


def with_a_patch_below_a_plain_cell():
    cells = [
        "import string\nword = string.capwords('a b')",
        "string.capwords = str.upper",
        "%%task both\nboth = word, string.capwords('a b')",
    ]
    rows = Notebook(cells).run_all().run().progress.rows.values()
    return {row.state for row in rows if row.node.plain}


def test_a_plain_cell_is_not_executed_again_for_a_patch_below_it(new_process):
    assert new_process(with_a_patch_below_a_plain_cell) == {"reused"}
