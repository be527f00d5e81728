"""`%%task` and `%flow` as a person uses them, mistakes included."""

import time
from pathlib import Path

import pytest
from IPython.core.completer import provisionalcompleter

import flownb
from flownb import FlowError, RunFailed, RunStopped
from tests.queue.helpers import eventually

TWO = "%%task a\na = 1\n---\n%%task b\nb = a + 1"


def tasks(book):
    return [cell.name for cell in book.book.tasks]


def states(run):
    return {row.node.name: row.state for row in run.progress.tasks()}


def test_declaring_runs_nothing_and_says_where_inputs_come_from(notebook):
    book = notebook(TWO)
    assert "b: not run yet" in book.printed
    assert "reads `a`" in book.printed
    assert "a" not in book.shell.user_ns


def test_a_run_is_returned_only_to_be_assigned(notebook):
    book = notebook(TWO + "\n---\n%%task shown\nprint('x')\nb * 2")
    assert book.execute("%flow run a") is None
    run = book.execute("run = %flow run\nrun")
    assert (run["b"], run["shown"], run.output("shown")) == (2, 4, "x\n4\n")
    assert list(run.timings.state) == ["reused", "done", "done"]


@pytest.mark.parametrize(
    "cell", ["%flow run --sequential\nprint(b)", "%time %flow run --sequential"]
)
def test_a_cell_that_runs_the_flow_pulls_nothing_first(cell, notebook):
    book = notebook(TWO + "\n---\n%%task c\n!echo alone")
    book.execute("%flow why")
    book.execute(cell)
    assert [(run.summary(), run.events[0].workers) for run in book.runs] == [("3 done", 1)]


def test_default_names_are_unique_and_steady(notebook):
    book = notebook("%%task\nx = 1\ndf = 2\n---\n%%task\ndf = df + 1\n---\n%%task\nprint(df)")
    book.edit("df + 1", "df + 2")
    assert tasks(book) == ["df", "df_2", "cell"]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%task c --retrys 2\nc = 1", "no option `--retrys`. Did you mean `--retries`"),
        ("%%task c --on proces\nc = 1", "Did you mean `process`"),
        ("%%task c --timeout soon\nc = 1", "`timeout` must be a duration"),
        ("%%task c --after bb\nc = 1", 'no task "bb". Did you mean `b`'),
        ("%%task c --each x of xs\nx", "--each takes `NAME in EXPRESSION`"),
        ("%%task c --limit 2\nc = 1", "needs `each`"),
        ("%%task a\nc = 1", 'already the task "a"'),
        ("%flow rn", "Did you mean `run`"),
        ("%flow run aa", 'no task "aa". Did you mean `a`'),
        ("%flow run --workers 0", "`workers` must be"),
        ("%flow run -p aa=1", "no cell assigns a parameter `aa`. Did you mean `a`"),
        ("%flow run -p a=x", "`a` must be of type int"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(cell, message, notebook):
    book = notebook(TWO)
    with pytest.raises(FlowError, match=message):
        book.execute(cell, "new")
    assert states(book.run()) == {"a": "done", "b": "done"}


def test_a_cycle_is_shown_as_a_path_and_changes_nothing(notebook):
    book = notebook(TWO)
    with pytest.raises(FlowError, match="a → b → a"):
        book.edit("task a", "task a --after b")
    assert book.run()["b"] == 2


def test_a_syntax_error_names_the_cells_own_line(notebook):
    book = notebook(TWO)
    with pytest.raises(SyntaxError) as error:
        book.edit("b = a + 1", "\nx = 1\nb = a +")
    assert (error.value.lineno, error.value.text.strip()) == (4, "b = a +")
    with pytest.raises(RunFailed, match='task "b" failed: SyntaxError'):
        book.run()


def test_an_unknown_name_gets_the_nearest_match(notebook):
    book = notebook("rate = 1\n---\n%%task report\nreport = rates")
    with pytest.raises(RunFailed, match=r'"report" reads `rates`, but no cell above.*mean `rate`'):
        book.run()


def test_a_name_from_below_is_not_seen(notebook):
    book = notebook("def f(): return late\n---\n%%task a\na = f()\n---\n%%task b\nlate = 1")
    book.run("b")
    with pytest.raises(RunFailed, match="A cell below it does"):
        book.run()


@pytest.mark.parametrize("lane", ["sync", "thread", "async", "process"])
def test_a_traceback_shows_the_cells_lines_and_none_of_ours(lane, notebook):
    book = notebook(f"def f(x):\n    return 1 / x\n---\n%%task a --on {lane}\n\nf(0)")
    with pytest.raises(RunFailed) as failure:
        book.run()
    trace = failure.value.run.progress.rows["a"].traceback
    assert all(text in trace for text in ("line 3", "f(0)", "return 1 / x", '"<cell [2]>"'))
    assert "flownb/" not in trace


def test_renaming_unmarking_and_removing(notebook):
    book = notebook(TWO + "\n---\n%%task c\nc = 3")
    book.run()
    book.edit("task a", "task first")
    book.edit("%%task b\n", "")
    book.execute("%flow remove c")
    assert tasks(book) == ["first"]
    assert (book.show("b"), "c" in book.shell.user_ns) == ("2", False)


def test_a_comment_may_stand_above_the_magic(notebook):
    assert notebook("# first\n\n%%task a  # note\na = 1").run()["a"] == 1


def test_a_cell_inserted_in_the_middle_takes_its_saved_place(notebook):
    book = notebook(TWO)
    book.run()
    book.insert(1, "%%task double\na = a * 10")
    assert book.run()["b"] == 11


def test_without_saving_a_task_follows_the_cell_that_defines_what_it_needs(notebook):
    book = notebook("%%task a\na = math.floor(1.5)\n---\nimport math", saved=False)
    assert book.run()["a"] == 1


def test_without_ids_a_task_is_known_by_its_name(notebook):
    book = notebook(saved=False)
    for cell in ("%%task a\na = 1", "%%task b\nb = a + 1", "%%task a\na = 5"):
        book.execute(cell)
    assert book.execute("b") == 6


def test_a_failure_blocks_readers_and_a_plain_cell_does_not_repeat_it(notebook):
    book = notebook(
        "%%task a\nopen('tries', 'a').write('x')\na = 1 / 0\n---\n%%task b\nb = a\n---\n"
        "%%task c\nc = 1"
    )
    with pytest.raises(RunFailed) as failure:
        book.run()
    assert states(failure.value.run) == {"a": "failed", "b": "blocked", "c": "done"}
    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        book.show("b")
    assert (book.show("c"), book.execute("%who_ls int"), Path("tries").read_text()) == (
        "1",
        ["c"],
        "x",
    )


def test_an_optional_failure_blocks_only_its_readers(notebook):
    book = notebook(
        "%%task a --optional\na = 1 / 0\n---\n%%task b --after a\nb = 1\n---\n%%task c\nc = a"
    )
    assert states(book.run()) == {"a": "failed", "b": "done", "c": "blocked"}


def test_a_retry_starts_from_untouched_inputs(notebook):
    book = notebook(
        "import flownb\n---\n%%task xs\nxs = []\n---\n%%task t --retries 1\n"
        "xs.append(1)\nassert flownb.attempt() == 2"
    )
    book.run()
    assert book.show("xs") == "[1]"


def test_a_timed_out_cell_leaves_nothing(notebook):
    book = notebook(
        "import threading\ngate = threading.Event()\n---\n%%task t --timeout 0.05\nlate "
        "= 1\ngate.wait()"
    )
    with pytest.raises(RunFailed, match="timed out"):
        book.run()
    book.execute("gate.set()")
    assert "late" not in book.shell.user_ns


def test_a_cell_in_a_process_keeps_classes_changes_and_aliases(notebook):
    book = notebook(
        """
import os
class P:
    def k(self): return k
rows, k = [[1]], 1
---
first = rows[0]
---
%%task far --on process
first.append(2); p = P(); pid = os.getpid()
def get(): return k
---
k = 5
"""
    )
    book.run()
    assert (
        book.show("rows, first is rows[0], type(p) is P, p.k(), get(), pid != os.getpid()")
        == "([[1, 2]], True, True, 5, 5, True)"
    )


def test_a_value_that_cannot_cross_to_a_process_is_named(notebook):
    book = notebook("g = (n for n in ())\n---\n%%task t --on process\nt = list(g)")
    with pytest.raises(RunFailed, match=r"cannot send `g` \(generator\)"):
        book.run()


def test_parameters_take_the_type_of_their_default(notebook):
    book = notebook(
        "code, n = 'x', 1\ncode = '001'\nn = 2\nlabel = f'{code}!'\n---\n%%task t\nt = label * n"
    )
    assert book.run("-p code=007 -p n=3")["t"] == "007!" * 3
    assert book.show("t, code") == repr(("007!" * 3, "007"))
    assert book.run()["t"] == "001!" * 2


def test_use_gives_the_cells_below_a_flow_of_their_own(notebook):
    book = notebook(
        "%flow use one\n---\n%%task a\na = 1\n---\n%flow use two --keep never\n---\n"
        "%%task a\nb = a + 1"
    )
    assert states(book.run()) == {"one/a": "done", "a": "done"}
    assert states(book.run()) == {"one/a": "reused", "a": "done"}
    assert book.execute("import flownb\nflownb.current_flow().name") == "two"


def test_cells_and_functions_live_in_one_flow(notebook):
    book = notebook(
        """
%%task orders
orders = [1, 2]
---
import flownb
flow = flownb.current_flow()
@flow.task
def total(orders):
    orders.append(10)
    return sum(orders)
---
%%task report
report = f"{total} from {orders}"
"""
    )
    assert book.execute("flow.run()['report']") == "13 from [1, 2]"
    book.edit("[1, 2]", "[5]")
    assert book.run()["total"] == 15
    book.edit("append(10)", "append(20)")
    assert book.show("report") == "'25 from [5]'"


def test_why_runs_nothing_and_shows_the_chain(notebook):
    book = notebook(
        "def inner(x):\n    return x + 1\n---\n%%task clean\nc = inner(1)\n---\n%%task "
        "report\nr = c"
    )
    book.run()
    book.ran()
    book.restart().run_all().execute("%flow why")
    assert book.printed == "up to date: clean, report\n"
    book.edit("x + 1", "x + 2")
    book.execute("%flow why report")
    assert "report ← clean ← function `inner` changed" in book.printed
    assert "+    return x + 2" in book.printed
    assert not book.ran()


def test_graph_timings_history_and_clean_work_in_text(notebook):
    book = notebook(TWO)
    book.execute("%flow graph")
    assert "b" in book.printed
    book.run()
    book.restart().run_all().execute("%flow timings")
    assert "done" in book.printed
    assert list(book.execute("%flow history").tasks) == ["2 done"]
    book.execute("%flow clean")
    assert book.printed.startswith("Freed 2 stored results")


def test_compare_runs_twice_and_wants_outside_effects_named(notebook):
    book = notebook("%%task a\nopen('log', 'a').write('x')\n---\n%%task b\nb = 1")
    book.run()
    with pytest.raises(FlowError, match="%flow compare a"):
        book.execute("%flow compare")
    book.execute("%flow compare a b")
    assert "sequential" in book.printed
    assert Path("log").read_text() == "xxx"


def test_until_cancels_the_rest(notebook):
    book = notebook(
        "import asyncio\n---\n%%task watch\nawait asyncio.sleep(99)\n---\n%%task save\nsaved = True"
    )
    assert states(book.run("--until saved")) == {"watch": "cancelled", "save": "done"}


def test_debug_lets_the_error_through_with_its_frames(notebook):
    book = notebook("%%task t --each x in [2, 0]\nhalf = x / 2\n1 / half")
    with pytest.raises(RunFailed):
        book.run()
    with pytest.raises(ZeroDivisionError) as error:
        book.execute("%flow debug t")
    assert error.traceback[-1].frame.f_locals["half"] == 0
    book.execute("%flow debug t 2")
    assert "1.0" in book.printed


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("%flow ru", ["run"]),
        ("%flow run --se", ["--sequential"]),
        ("run = %flow why ", ["a", "b"]),
        ("%%task c --on pr", ["process"]),
        ("%%task c --after a,", ["a", "b"]),
    ],
)
def test_completion(line, wanted, notebook):
    completer = notebook(TWO).shell.Completer
    with provisionalcompleter():
        assert [c.text for c in completer.completions(line, len(line))] == wanted


@pytest.mark.parametrize(
    "line", ["%flow --help", "%flow run --help", "%flow debug --help", "%%task --help\n1"]
)
def test_help(line, notebook):
    book = notebook()
    book.execute(line)
    assert book.printed.startswith("usage: %")


def test_unloading_leaves_the_shell_as_it_was_and_the_values_loaded(notebook):
    book = notebook("%%task big\nbig = bytes(10**6)")
    book.run()
    book.restart().run_all().run()
    shell = book.shell
    assert "big" not in shell.user_ns
    book.execute("%unload_ext flownb")
    assert len(shell.user_ns["big"]) == 10**6
    assert "run_ast_nodes" not in vars(shell)
    assert (shell.find_cell_magic("task"), shell.Completer.custom_matchers) == (None, [])
    book.execute("%load_ext flownb")
    book.execute("%reload_ext flownb")
    book.run_all()
    assert book.show("len(big)") == "1000000"


GATED = """
import threading
gate = threading.Event()
k = 1
---
%%task slow
gate.wait()
slow = k
---
%%task quick
quick = 2
"""


def test_plain_cells_answer_during_a_background_run(notebook):
    book = notebook(GATED)
    book.run("--background")
    assert (book.execute("k = 7\nk"), book.execute("quick")) == (7, 2)
    assert book.runs[0].state == "running"
    book.execute("threading.Timer(0.2, gate.set).start()")
    assert book.execute("slow") == 1
    assert "Waiting for `slow`" in book.printed


def test_stop_ends_a_background_run(notebook):
    book = notebook(GATED)
    run = book.run("--background")
    book.execute("%flow stop --now")
    assert (run.state, states(run)["slow"]) == ("stopped", "stopped")
    book.execute("gate.set()")
    assert book.execute("slow") == 1


def test_auto_starts_a_cell_when_it_is_executed(notebook):
    book = notebook("%flow auto on\n---" + GATED)
    while not Path(book.book.folder).exists() or not book.book.tasks[-1].result:
        time.sleep(0.01)
    book.execute("gate.set()")
    assert states(book.runs[0].wait()) == {"slow": "done", "quick": "done"}


def test_a_plain_cell_with_outside_effects_is_asked_for_not_repeated(notebook):
    book = notebook(
        "%%task a\na = 1\n---\nopen('sent', 'a').write('x')\nb = a\n---\n%%task c\nc = b"
    )
    book.run()
    book.edit("a = 1", "a = 2")
    with pytest.raises(RunStopped, match=r"open\('sent'.*Run that cell yourself"):
        book.run()
    assert Path("sent").read_text() == "x"
    book.execute(book.cells["c1"], "c1")
    assert book.run()["c"] == 2


def test_current_flow_outside_a_notebook():
    with pytest.raises(FlowError, match="%load_ext flownb"):
        flownb.current_flow()


PAID = """
def pay(x):
    with open("ledger", "a") as ledger:
        ledger.write(f"{x} ")
    return x
---
%%task paid --each x in range(101) --keep forever
pay(x)
"""


def payments():
    return len(Path("ledger").read_text().split())


def test_paid_items_survive_a_new_name_for_the_task_and_for_the_notebook(notebook):
    book = notebook(PAID)
    book.run()
    book.edit("%%task paid", "%%task bought")
    book.run()
    Path("book.ipynb").unlink()
    book.name = "renamed.ipynb"
    book.restart().run_all().run()
    assert (book.show("sum(bought)"), payments()) == ("5050", 101)


def test_a_run_asks_before_paying_again_and_adopt_keeps_the_items(notebook):
    book = notebook(PAID)
    book.run()
    book.edit("return x", "return x + 0")
    with pytest.raises(RunStopped, match=r"101 stored items would be fetched again.*--adopt"):
        book.run()
    book.run("paid --adopt")
    book.restart().run_all().run()
    assert (book.show("sum(paid)"), payments()) == ("5050", 101)


def test_a_copy_of_a_notebook_finds_its_results_and_leaves_them_to_the_original(notebook):
    book = notebook(f"{PAID}\n---\n%%task total\ntotal = sum(paid)")
    book.run()
    for name in ("copy.ipynb", "book.ipynb"):
        book.name = name
        book.restart().run_all().run()
        assert (book.show("total"), payments(), book.ran()) == ("5050", 101, set())


def test_a_renamed_notebook_resumes_its_unfinished_run(notebook):
    fetch = "assert x < 6 or __import__('os').path.exists('up')\nopen('paid', 'a').write('x')\nx"
    book = notebook(f"%%task fetched --each x in range(20) --limit 1\n{fetch}")
    with pytest.raises(RunFailed):
        book.run()
    book.name = Path("book.ipynb").rename("sales.ipynb").name
    Path("up").touch()
    book.restart().run_all().run()
    assert Path("paid").read_text() == "x" * 20


def test_a_run_waits_for_the_items_that_a_stop_left_running_and_says_so(notebook, monkeypatch):
    monkeypatch.setattr("flownb.engine.scheduler.ABANDONED_TIMEOUT", 0)
    book = notebook(
        "import threading\nbegun, go = threading.Semaphore(0), threading.Event()\n---\n"
        "%%task t --each x in range(20) --limit 2\nbegun.release(), go.wait(20); x"
    )
    run, space = book.run("--background"), book.shell.user_ns
    assert space["begun"].acquire(timeout=20) and space["begun"].acquire(timeout=20)
    run.stop()
    run.wait()
    run = book.run("--background")
    eventually(lambda: "Waiting for the calls" in str(run.progress.notes) or run.state != "running")
    space["go"].set()
    assert run.wait()["t"] == list(range(20))


def test_a_requested_stop_keeps_the_items_in_flight(notebook):
    book = notebook(
        "import threading\nbegun, go = threading.Barrier(3, timeout=20), threading.Event()\n---\n"
        "%%task t --each x in range(4) --limit 2\nx < 2 and (begun.wait(), go.wait(20)); x"
    )
    run, space = book.run("--background"), book.shell.user_ns
    space["begun"].wait()
    run.request_stop()
    space["go"].set()
    assert run.wait().state == "stopped"
    assert list(book.run().items("t").state) == ["reused", "reused", "done", "done"]


def test_why_names_a_variable_that_no_cell_defines(notebook):
    book = notebook(TWO)
    book.edit("a = 1", "c = 1")
    book.execute("%flow why")
    assert "b ← it reads `a`, which no cell above defines" in book.printed


def test_why_tells_of_an_edit_to_items_whose_collection_is_yet_to_be_fetched(notebook):
    source = "%%task xs --keep never\nxs = [1, 2]\n---\n%%task paid --each x in xs"
    book = notebook(PAID.replace("%%task paid --each x in range(101)", source))
    book.run()
    book.execute("%flow why")
    assert "paid ← xs ← it is never kept" in book.printed
    book.edit("return x", "return x + 0")
    book.execute("%flow why")
    assert "paid ← function `pay` changed" in book.printed
