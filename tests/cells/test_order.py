"""Order that has no data edge, and order that shows only at run time."""

import sys
from pathlib import Path

import pytest

from flownb import RunFailed, RunStopped

MEET = "import threading\nboth = threading.Barrier(2, timeout=20)\n"
# No source shows that this changes its argument.
SLY = "def sly(xs):\n    return __import__('functools').reduce(list.__iadd__, [[9]], xs)\n"


def overlap(run, one, other):
    a, b = run.progress.rows[one], run.progress.rows[other]
    return max(a.start, b.start) < min(a.end, b.end)


def two(setup, first, second, wait="time.sleep(0.05)"):
    return f"import time\n{setup}\n---\n%%task a\n{wait}\n{first}\n---\n%%task b\n{second}"


CLIENT = "import requests\nclient = requests.Session()\nclient.request = lambda *a, **k: None"


@pytest.mark.parametrize(
    ("setup", "first", "second"),
    [
        (CLIENT, "a = client.get('u')", "b = client.get('v')"),
        (
            "import sqlalchemy, pandas as pd\nengine = sqlalchemy.create_engine('sqlite:///db')",
            *[f"{n} = pd.read_sql('select 1', engine)" for n in "ab"],
        ),
        ("import logging\nlog = logging.getLogger()", "log.info('a'); print(1)", "log.info('b')"),
        (
            "xs = [1]\ndef size(v): return len(v)",
            "a = size(xs)",
            "b = sorted(xs, key=lambda v: -v)",
        ),
        ("xs = [1]", "n = 1; a = [v + n for v in xs]", "n = 2; b = [v + n for v in xs]"),
        ("k = 1\ndef f(): return k", "i = 1; a = f()", "i = 2; b = f()"),
        ("import random", "a = random.random()", "b = random.random()"),
        (
            "import pandas as pd\ndf = pd.DataFrame({'x': [1]})",
            "df.to_csv('a.csv')",
            "df.to_csv('b.csv')",
        ),
        (
            "import pandas as pd\ndf = pd.DataFrame({'x': [1]})",
            "a = df.copy(); a['y'] = 1",
            "b = df[df.x > 0]; b['z'] = 2",
        ),
        (
            "import os",
            *[f"os.makedirs('o', exist_ok=True); open('o/{n}', 'w').close()" for n in "ab"],
        ),
    ],
)
def test_these_overlap(setup, first, second, notebook):
    book = notebook(two(MEET + setup, first, f"both.wait()\n{second}", "both.wait()"))
    assert overlap(book.run(), "a", "b")


@pytest.mark.parametrize(
    ("setup", "first", "second", "why"),
    [
        (CLIENT, "r = client.post('u')", "b = client.get('v')", "both use requests"),
        (CLIENT, "a = client.get('u')", "client.options('v')", "both use requests"),
        ("xs = [1]", "assert xs", "b = xs[0]", "it checks `xs`"),
        ("xs = [1]", "a = len(xs)", "xs[0] = 2", "which this cell changes"),
        ("import decimal", "a = 1", "decimal.getcontext().prec = 5", "runs alone"),
        ("", "a = 1", "!echo hi", "cannot be analysed"),
        ("", "open('f', 'w').close()", "b = open('f').read()", "it may write f"),
    ],
)
def test_these_keep_their_order_and_say_why(setup, first, second, why, notebook):
    book = notebook(two(setup, first, second))
    assert why in book.printed
    assert not overlap(book.run(), "a", "b")


def test_a_wait_that_is_only_caution_says_how_to_lift_it(notebook):
    book = notebook(two("import queue\nq = queue.Queue()", "a = q.get()", "q.put(1)"))
    assert "--shared q" in book.printed
    book.edit("task a", "task a --shared q")
    book.edit("task b", "task b --shared q")
    assert book.run()["a"] == 1


def test_no_wait_is_foretold_on_a_value_that_does_not_exist_yet(notebook):
    book = notebook(
        "%%task xs\nxs = [1]\n---\n%%task a\na = xs.__len__()\n---\n%%task b\nb = xs[0]"
    )
    assert "may change" not in book.printed


def test_a_shared_number_is_one_live_variable(notebook):
    add = "seen = n\nboth.wait()\nn = seen + 1"
    book = notebook(
        f"{MEET}n = 0\n---\n%%task a --shared n\n{add}\n---\n%%task b --shared n\n{add}"
    )
    assert book.show("n") == "1"


def test_a_failed_check_blocks_the_readers_below(notebook):
    book = notebook(two("xs = []", "assert xs", "open('sent', 'w').write(str(xs))"))
    with pytest.raises(RunFailed, match="1 blocked"):
        book.run()
    assert not Path("sent").exists()


def test_a_hidden_change_is_learned_and_done_over_in_order(notebook):
    book = notebook(two(SLY + "xs = [1]", "n = len(sly(xs))", "b = len(xs)"))
    assert book.run()["b"] == 2
    book.edit("xs = [1]", "xs = [1, 2]")
    run = book.run()
    assert (run["b"], run.progress.rows["b"].attempts) == (3, 1)


def test_a_hidden_change_under_a_reader_above_is_done_over(notebook):
    book = notebook(two(SLY + "xs = [1]", "a = len(xs)", "n = len(sly(xs))", "time.sleep(0.2)"))
    book.run()
    assert book.show("a, xs") == "(1, [1, 9])"


def test_a_failure_that_came_of_running_too_soon_is_not_reported(notebook):
    assert notebook(two(SLY + "xs = []", "n = len(sly(xs))", "b = xs[0]")).run()["b"] == 9


def test_an_outside_effect_is_not_repeated_and_both_tasks_are_named(notebook):
    send = "import subprocess, sys\nb = subprocess.call([sys.executable, '-V']) + len(xs)"
    book = notebook(two(SLY + "xs = [1]", "n = len(sly(xs))", send, "time.sleep(0.3)"))
    with pytest.raises(RunFailed) as failure:
        book.run()
    assert all(word in str(failure.value) for word in ('"a"', '"b"', "`xs`"))
    assert book.run()["b"] == 2


def test_a_file_written_in_a_way_that_no_source_shows(notebook):
    Path("f").write_text("old")
    write = "getattr(Path('f'), 'write_' + 'text')('new')"
    book = notebook(two("from pathlib import Path", write, "b = open('f').read()"))
    assert book.run()["b"] == "new"


def test_a_file_that_is_begun_and_added_to_ends_the_same_after_an_edit(notebook):
    add = "with open('f', 'a') as f: f.write('{}')"
    book = notebook(
        f"%%task begin\nopen('f', 'w').close()\n---\n%%task a\n{add.format(1)}\n---\n"
        f"%%task b\n{add.format(2)}"
    )
    book.run()
    book.edit("'1'", "'7'")
    book.run()
    assert Path("f").read_text() == "72"
    book.restart().run_all().run()
    assert Path("f").read_text() == "72"


def test_a_database_in_memory_is_built_again_after_an_edit(notebook):
    book = notebook(
        two(
            "import sqlite3\ncon = sqlite3.connect(':memory:')",
            "con.execute('create table t as select 1')",
            "b = con.execute('select * from t').fetchall()",
        )
    )
    assert "works only on its own thread" in book.run().progress.rows["a"].reason
    book.edit("select 1", "select 2")
    assert book.run()["b"] == [(2,)]


def test_each_cell_runs_under_the_settings_above_it(notebook):
    third = "from decimal import Decimal\n{} = str(Decimal(1) / 3)"
    setting = "import decimal\ndecimal.getcontext().prec = {}"
    cells = [
        setting.format(2),
        "%%task a\n" + third.format("a"),
        "%%task s\n" + setting.format(4),
        "%%task b\n" + third.format("b"),
    ]
    book = notebook(cells)
    book.run()
    book.edit("a = str(Decimal(1)", "a = str(Decimal(2)")
    book.run()
    assert book.show("a, b, decimal.getcontext().prec") == "('0.67', '0.3333', 4)"
    sys.modules["decimal"].getcontext().prec = 28


def test_underscore_is_the_last_value_shown(notebook):
    assert notebook("%%task a\n6 * 7\n---\n%%task b\nb = _ + 1").run()["b"] == 43
    assert notebook("6 * 7\n---\n%%task b\nb = _ + 2").run()["b"] == 44


def test_a_snapshot_is_held_until_its_cell_is_executed_again(notebook):
    book = notebook("import uuid\n---\n%%task a\na = uuid.uuid4()")
    first = book.show("a")
    assert (book.run().progress.rows["a"].state, book.show("a")) == ("reused", first)
    book.execute(book.cells["c1"], "c1")
    second = book.show("a")
    assert second != first
    assert book.restart().run_all().show("a") not in (first, second)


def test_run_all_resumes_across_the_runs_that_plain_cells_start(notebook):
    book = notebook(
        "import uuid\n---\n%%task a\na = uuid.uuid4()\n---\nprint(a)\n---\n%%task b\nb "
        "= open('late').read(), a"
    )
    first = book.show("a")
    with pytest.raises(RunFailed):
        book.run()
    Path("late").touch()
    book.restart().run_all().run()
    assert book.show("a") == first
    assert book.restart().run_all().show("a") != first


ITEMS = """
import uuid
urls = list(range(COUNT))
---
%%task pages --each url in urls --limit 8
url * 2, uuid.uuid4()
"""


def test_only_new_items_run_while_the_kernel_holds_the_rest(notebook):
    book = notebook(ITEMS.replace("COUNT", "3"))
    first = book.run()["pages"]
    book.edit("range(3)", "range(4)")
    run = book.run()
    assert (run["pages"][:3], list(run.items("pages").state)) == (first, ["reused"] * 3 + ["done"])


def test_many_outside_items_are_not_repeated_without_a_word(notebook):
    book = notebook(ITEMS.replace("COUNT", "101"))
    first = book.run()["pages"]
    book.restart().run_all()
    with pytest.raises(Exception, match=r"101 stored items.*--keep.*--force"):
        book.run()
    book.edit("--limit 8", "--keep 1d")
    assert book.run()["pages"] == first
    assert book.run("pages --force")["pages"] != first


def test_items_may_not_change_what_they_share(notebook):
    book = notebook("found = []\n---\n%%task t --each a, b in [(1, 2)]\nfound.append(a + b)")
    with pytest.raises(RunFailed, match="change `found`, which they all share"):
        book.run()
    book.edit("found.append(a + b)", "a + b")
    assert book.run()["t"] == [3]


def test_a_value_that_is_deleted_or_replaced_is_let_go(notebook):
    book = notebook(
        "import weakref, numpy as np\n---\n%%task a\nbig = np.zeros(9)\n---\nwatch = "
        "[weakref.ref(big)]"
    )
    watch = book.shell.user_ns["watch"][0]
    book.execute("del big")
    assert watch() is None


# Each is (cells, what to show, an edit). It must agree with plain IPython throughout.
HABITS = {
    "a file held open": (
        ["f = open('w', 'w')", "f.write('one')", "f.close()", "r = open('w').read()"],
        "r",
        ("one", "two"),
    ),
    "a generator's globals": (
        [
            "step = 1\ng = (n * step for n in range(1, 9))",
            "a = next(g)",
            "step = 10",
            "b = next(g)",
        ],
        "a, b",
        ("= 10", "= 20"),
    ),
    "a docstring": (["def f():\n    'one'", "d = f.__doc__"], "d", ("one", "two")),
    "a dict's view": (
        ["d = {'a': 1}", "k = d.keys()", "d['b'] = 2", "r = list(k)"],
        "r",
        ("'b'", "'c'"),
    ),
    "a client's settings": (
        ["import requests\ns = requests.Session()", "s.headers['X'] = 'one'", "r = s.headers['X']"],
        "r",
        ("one", "two"),
    ),
    "a closed connection": (
        [
            "import sqlite3\ncon = sqlite3.connect('db')",
            "r = con.execute('select 1').fetchone()",
            "con.close()",
        ],
        "r",
        ("select 1", "select 2"),
    ),
    "a folder that is removed": (
        [
            "import os, shutil\nos.mkdir('d')",
            "open('d/a', 'w').close()\nr = os.listdir('d'), 1",
            "shutil.rmtree('d')",
        ],
        "r",
        (", 1", ", 2"),
    ),
    "a subclass hook": (
        [
            "class B:\n    seen = []\n    def __init_subclass__(c): B.seen.append(c.__name__)",
            "class One(B): pass",
            "r = list(B.seen)",
        ],
        "r",
        ("One", "Two"),
    ),
    "a query in a variable": (
        [
            "import pandas as pd\nq = 'a > @low'",
            "low = 1",
            "r = len(pd.DataFrame({'a': [1, 2]}).query(q))",
        ],
        "r",
        ("low = 1", "low = 0"),
    ),
    "a pickled instance": (
        [
            "import pickle\nclass M:\n    def f(self): return 1",
            "data = pickle.dumps(M())",
            "r = pickle.loads(data).f()",
        ],
        "r",
        ("return 1", "return 2"),
    ),
    "a timed cell": (["n = 5", "%time x = sum(range(n))", "r = x + 1"], "r", ("n = 5", "n = 6")),
    "a mock": (
        ["from unittest.mock import MagicMock\nm = MagicMock(return_value=1)", "r = m() + 1"],
        "r",
        ("+ 1", "+ 2"),
    ),
    "a long chain": (
        ["h = None\nfor i in range(20_000): h = [h]", "r = len(h) + 1"],
        "r",
        ("+ 1", "+ 2"),
    ),
}


@pytest.mark.parametrize(("cells", "show", "edit"), HABITS.values(), ids=HABITS)
def test_habits_of_real_notebooks(cells, show, edit, notebook):
    before = notebook(cells, plain=True).show(show)
    after = notebook([cell.replace(*edit) for cell in cells], plain=True).show(show)
    book = notebook([f"%%task t{number}\n{cell}" for number, cell in enumerate(cells)])
    for _ in range(2):
        book.run()
        assert book.show(show) == before
        book.restart().run_all()
    book.run()
    book.edit(*edit)
    book.run()
    assert book.show(show) == after != before


def test_a_plain_check_is_made_again_after_an_edit(notebook):
    book = notebook(
        "%%task n\nn = 1\n---\nassert n > 0\n---\n%%task send\nopen(f'sent{n}', 'w').close()"
    )
    book.run()
    book.edit("n = 1", "n = 0")
    with pytest.raises(RunFailed, match="AssertionError"):
        book.run()
    assert not Path("sent0").exists()


def test_nothing_finished_is_repeated_across_a_notebooks_several_runs(notebook):
    post = "%%task {0}\n{0} = open('posts', 'a').write('{0}')"
    cells = [
        post.format("a"),
        "%flow run",
        post.format("b"),
        "print(b)",
        "%%task c\nc = open('late').read(), b",
    ]
    book = notebook(cells)
    with pytest.raises(RunFailed):
        book.run()
    Path("late").touch()
    book.restart().run_all().run()
    book.run()
    assert Path("posts").read_text() == "ab"


def test_kept_items_outlast_edits_that_cannot_affect_them(notebook):
    setup = "import pandas as pd, requests\ns = requests.Session()\nrows = 3"
    book = notebook([setup, "%%task paid --each x in [1, 2] --keep forever\ns.max_redirects + x"])
    book.run()
    book.edit("rows = 3", "rows = 4\nimport decimal; decimal.getcontext().Emax = 999_998")
    book.restart().run_all().execute("%flow why")
    assert book.printed == "up to date: paid\n"
    assert book.run().summary() == "1 reused"


def test_a_cell_that_has_left_the_saved_notebook_is_dropped(notebook):
    book = notebook("%%task a\nk = 1\n---\n%%task b\nk = 2\n---\n%%task c\nc = k")
    book.run()
    del book.cells["c1"]
    book.save()
    assert book.run()["c"] == 1


QUEUE = """
import flownb
q = flownb.Queue("jobs")
---
q.add([{"n": 1}, {"n": 2}])
---
%%task work
def handle(item):
    if open("orders").read() == "stop":
        flownb.current_flow().notebook.active.driver.stop(now=False)
        while not flownb.stop_requested(): pass
q.work(handle, workers=1)
"""


def test_looking_at_a_queue_does_not_resume_work_that_was_stopped(notebook):
    Path("orders").write_text("stop")
    book = notebook(QUEUE)
    with pytest.raises(RunStopped):
        book.run()
    Path("orders").write_text("go on")
    assert book.show("q.counts()['pending']") == "2"


def test_a_run_works_the_items_that_were_added_since_a_pull(notebook):
    Path("orders").write_text("")
    book = notebook(QUEUE)
    assert book.show("q.counts()['completed']") == "2"
    book.execute("q.add({'n': 3})")
    assert book.run().progress.rows["work"].state == "done"


def test_only_the_part_of_a_local_module_that_a_cell_uses_is_held_against_it(notebook):
    Path("tools.py").write_text(
        "import datetime\ndef double(x): return 2 * x\ndef day(): return datetime.date.today()"
    )
    book = notebook(
        "import tools\n---\n%%task a\na = tools.double(1)\n---\n%%task b\nb = tools.day()"
    )
    book.run("--sequential")
    book.restart().run_all().run("--fresh")
    assert book.ran() == {"b"}


def test_arguments_that_are_passed_on_and_on_are_judged_in_good_time(notebook):
    steps = "\n".join(f"def f{n}(a, b): return f{n + 1}([a, b], [b, a])" for n in range(30))
    book = notebook(f"{steps}\ndef f30(a, b): return 1\nxs = [1]\n---\n%%task t\nt = f0(xs, xs)")
    assert book.run()["t"] == 1


def test_a_package_that_was_installed_into_any_folder_is_a_library(notebook):
    Path("vendored-1.dist-info").mkdir()
    Path("vendored-1.dist-info/RECORD").write_text("vendored.py,,\n")
    Path("vendored-1.dist-info/METADATA").write_text("Name: vendored\nVersion: 1\n")
    for name in ("vendored", "own"):
        Path(f"{name}.py").write_text("def one(): return 1")
    book = notebook(
        "import own, vendored\n---\n%%task a\na = own.one()\n---\n%%task b\nb = vendored.one()"
    )
    rows = book.run().progress.rows
    assert "snapshot" not in rows["a"].reason
    assert "uses vendored, which may reach outside" in rows["b"].reason


@pytest.mark.parametrize(
    "module",
    [
        "RATE = {}\ndef rate(_): return RATE",
        "import functools\n@functools.singledispatch\ndef rate(_): return {}",
        "import contextlib\n@contextlib.contextmanager\ndef held(): yield {}\n"
        "def rate(_):\n    with held() as n: return n",
        "import functools\nclass Tax:\n    made = 0\n    @functools.cached_property\n"
        "    def rate(self): return {}\ndef rate(_):\n    Tax.made += 1\n    return Tax().rate",
    ],
    ids=["constant", "singledispatch", "contextmanager", "class with state"],
)
def test_an_edit_to_a_local_module_is_noticed_after_a_reload_and_a_restart(module, notebook):
    Path("tax.py").write_text(module.format(1))
    book = notebook("import tax\n---\n%%task a\na = tax.rate(0)\n---\n%%task b\nb = tax.rate(0)")
    book.run()
    Path("tax.py").write_text(module.format(22))
    book.execute("import importlib; importlib.reload(tax)", "scratch")
    assert book.run()["b"] == 22
    Path("tax.py").write_text(module.format(333))
    assert book.restart().run_all().run()["b"] == 333


def test_a_task_is_judged_by_the_module_that_it_is_the_first_to_import(notebook):
    Path("clock.py").write_text("import datetime\ndef day(): return datetime.date.today()")
    run = notebook("%%task a\nfrom clock import day\na = day()").run()
    assert "reads the date" in run.progress.rows["a"].reason


def test_a_function_that_imports_for_itself_is_used_before_its_task_has_run(notebook):
    book = notebook(
        "%%task a\ndef root(x):\n    import math\n    return math.sqrt(x)\n---\n"
        "%%task b\nb = root(4)"
    )
    assert book.run()["b"] == 2


def test_a_plain_cell_reads_the_file_that_follows_from_an_edit_further_up(notebook):
    book = notebook("%%task n\nn = 1\n---\n%%task save\nopen('a.txt', 'w').write(str(n))")
    assert book.show("open('a.txt').read()") == "'1'"
    book.edit("n = 1", "n = 2")
    assert book.show("open('a.txt').read()") == "'2'"
