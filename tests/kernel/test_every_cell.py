"""`%flow every-cell on` in a real kernel: cells feel as they always did."""

import os
import subprocess
import sys
import time

import pytest


def run_all(one, *cells):
    """Send all requests at once, and stop at the first error, as JupyterLab does."""
    requests = [one.send(cell, f"c{n}", stop_on_error=True) for n, cell in enumerate(cells)]
    return [one.collect(request) for request in requests]


def is_marked(reply):
    return any(c["metadata"].get("flownb") == "mark" for k, c in reply.outputs if "metadata" in c)


def restart(one, start):
    one.client.stop_channels()
    one.manager.shutdown_kernel()
    return start()


def test_a_cell_runs_when_it_is_executed_and_has_its_usual_output(start):
    one = start()
    assert one.execute("import threading\nx = [1]\nprint('made')", "a").text() == "made\n"
    assert one.execute("x + [2]", "b").value == "[1, 2]"
    assert one.execute("len(_)", "c").value == "2"
    assert one.execute("threading.current_thread().name", "d").value == "'MainThread'"
    assert one.execute("__doc__[:13]", "e").value == "'Automatically'"
    assert not one.displays


def test_an_error_is_the_usual_one_and_leaves_what_the_cell_had_done(start):
    one = start()
    reply = one.execute("first = 41\nsecond = first / 0", "a")
    assert reply.status == "error"
    assert "ZeroDivisionError" in reply.error
    assert "flownb" not in reply.error
    assert one.execute("first + 1", "b").value == "42"
    assert "NameError" in one.execute("second", "c").error
    one.execute("first = 1\nsecond = first / 2", "a")
    assert one.execute("second", "c").value == "0.5"


def test_an_interrupt_leaves_what_the_cell_had_done(start, tmp_path):
    one = start()
    request = one.send("steps = [1]\nopen('began', 'w').close()\nwhile True: pass", "a")
    while not (tmp_path / "began").exists():
        time.sleep(0.01)
    one.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in one.collect(request).error
    assert one.execute("steps", "b").value == "[1]"


def test_a_snapshot_is_taken_anew_each_time_also_after_an_error(start):
    one = start()
    one.execute("import numpy as np, scipy.stats\nfrom scipy.stats import qmc", "a")
    one.execute("1 / 0", "z")
    for code in ("np.random.rand()", "qmc.Halton(1).random(1)"):
        assert one.execute(code, "b").value != one.execute(code, "b").value


def test_executing_a_cell_brings_the_stale_cells_above_up_to_date(start):
    one = start()
    run_all(one, "rate = 2", "total = rate * 10", "total")
    one.execute("rate = 3", "c0")
    reply = one.execute("total", "c2")
    assert reply.value == "30"
    assert "ran again" in reply.text("stderr")


def test_but_not_one_that_reaches_outside(start, tmp_path):
    one = start()
    run_all(one, "word = 'a'", "size = open('log', 'a').write(word)", "size")
    one.execute("word = 'bb'", "c0")
    assert "Run that cell yourself" in one.execute("size", "c2").error
    assert (tmp_path / "log").read_text() == "a"


def test_a_seed_imported_by_its_name_is_edited_while_imports_are_put_off(start):
    imports = "from random import randint, seed\nfrom time import sleep"
    draw = "sleep(0.1)\nrandint(1, 99)"
    run_all(one := start(), imports, "seed(2)", draw)
    for is_reused in (False, True):
        reply = run_all(one := restart(one, start), imports, "seed(3)", draw)[-1]
        assert (reply.value, is_marked(reply)) == ("31", is_reused)


def test_after_a_restart_output_comes_back_before_anything_is_imported(start):
    cells = [
        "%matplotlib inline\nimport time\nimport matplotlib.pyplot as plt, numpy as np",
        "from __future__ import annotations\n"
        "from sklearn.ensemble import RandomForestRegressor as Forest\nnp.random.seed(0)",
        "%%time\ntime.sleep(0.1)\nmodel = Forest(3).fit([[0], [1]], [0, 1])",
        "%time guess = model.predict([[1]])\nguess",
        "%%capture quiet\nprint('hidden')",
        "plt.plot(guess);",
        "assert quiet.stdout == 'hidden\\n'",
    ]
    first = run_all(one := start(), *cells)
    assert [reply.status for reply in first] == ["ok"] * len(cells)
    assert "Wall time" in first[2].text()
    assert not first[4].text()
    one = restart(one, start)
    slow = {"sklearn", "matplotlib", "flownb.engine.scheduler", "flownb.analysis.predictor"}
    ask = {
        "code": "",
        "silent": True,
        "user_expressions": {"n": f"len({slow} & __import__('sys').modules.keys())"},
    }
    requests = [one.send(cell, f"c{n}") for n, cell in enumerate(cells)]
    one.client.shell_channel.send(one.client.session.msg("execute_request", ask))
    again = [one.collect(request) for request in requests]
    answer = one.client.get_shell_msg(timeout=60)["content"]["user_expressions"]["n"]
    assert answer["data"]["text/plain"] == "0"
    assert is_marked(again[2])
    assert (again[2].text(), again[3].value) == (first[2].text(), first[3].value)
    assert any("image/png" in content.get("data", ()) for _, content in again[5].outputs)
    assert one.execute("model.n_estimators", "later").value == "3"
    assert one.execute(cells[2], "c2").text() == first[2].text()


def test_a_changed_file_ends_the_replay(start, tmp_path):
    cells = ["n = 1", "text = open('data').read()", "text * n"]
    (tmp_path / "data").write_text("old")
    run_all(one := start(), *cells)
    (tmp_path / "data").write_text("new")
    assert run_all(one := restart(one, start), *cells[:2])[1].status == "ok"
    assert run_all(restart(one, start), *cells)[2].value == "'new'"


def test_independent_cells_overlap_under_run_all_and_keep_their_output(start):
    top = "import threading\nboth = threading.Barrier(2, timeout=30)"
    _, a, b = run_all(start(), top, "both.wait()\nprint('a')", "print('b')\nboth.wait()\n7")
    assert (a.text(), b.text(), b.value) == ("a\n", "b\n", "7")


def test_pure_python_goes_to_a_process_beside_a_cell_that_holds_the_gil(start, tmp_path):
    one = start()
    spin = "while not any(e.name == 'go' for e in os.scandir()):\n    sum(range(1_000_000))"
    cells = ["import os", spin, "n = len(open('pipe').read()) + 42\nn"]
    os.mkfifo(tmp_path / "pipe")
    requests = [one.send(cell, f"c{n}") for n, cell in enumerate(cells)]
    with open(tmp_path / "pipe", "w"):  # which returns once the last cell has begun
        (tmp_path / "go").touch()
    assert [one.collect(request) for request in requests][2].value == "42"
    assert "sent to a process" in str(one.execute("%flow timings", "last").outputs)


@pytest.mark.parametrize("write", ["open('out', 'w').close()", "[open][0]('out', 'w').close()"])
def test_nothing_is_written_below_a_cell_that_fails(start, tmp_path, write):
    one = start()
    top = "import threading\nboth = threading.Barrier(2, timeout=30)"
    replies = run_all(one, top, "both.wait()\n1 / 0", write, "later = both.wait()")
    assert [reply.status for reply in replies] == ["ok", "error", "aborted", "aborted"]
    assert not (tmp_path / "out").exists()
    assert "NameError" in one.execute("later", "last").error


def test_a_task_line_gives_its_options_and_off_ends_the_mode(start):
    one = start()
    one.execute("import flownb", "a")
    flaky = "%%task --retries 1\nassert flownb.attempt() == 2\nprint('second')"
    assert one.execute(flaky, "b").text() == "second\n"
    assert one.execute("%%task sq --each n in [2, 3]\nn * n", "c").status == "ok"
    one.execute("%flow every-cell off", "d")
    assert one.execute("%%task later\nprint('not yet')", "e").text() == ""
    assert one.execute("sq", "f").value == "[4, 9]"


def test_an_import_leaves_the_collector_as_it_was_and_fails_as_usual(start):
    one = start()
    before = one.execute("import gc\ngc.get_threshold()[0]", "a").value
    assert one.execute("import wave\ngc.get_threshold()[0]", "b").value == before
    error = one.execute("import no_such_module", "c").error
    assert "ModuleNotFoundError" in error
    assert "flownb" not in error
    assert one.execute("gc.get_threshold()[0] + 0", "d").value == before


def test_a_loaded_value_is_checked_before_any_cell_has_imported_load(start, tmp_path):
    script = "import flownb\nflow = flownb.Flow('f')\nflow.task(lambda: {}, name='n')\nflow.run()"
    cells, seen = ["import flownb", "flownb.load('make.py', 'n')"], []
    for number in (1, 1, 22):
        (tmp_path / "make.py").write_text(script.format(number))
        subprocess.run([sys.executable, "make.py"], cwd=tmp_path, check=True)
        seen.append(run_all(one := start(), *cells)[-1].value)
        one.client.stop_channels()
        one.manager.shutdown_kernel()
    assert seen == ["1", "1", "22"]


@pytest.mark.parametrize(("draw", "is_reused"), [("0", True), ("np.random.rand()", False)])
def test_a_wasted_seed_is_seen_in_the_cell_that_loads_numpy(start, draw, is_reused):
    fit = "from sklearn.svm import SVC\nSVC().fit([[0], [1]], [0, 1]).n_iter_"
    cell = f"import numpy as np\nfirst = getattr(np, 'e') * {draw}\n{fit}"
    run_all(one := start(), cell)
    assert is_marked(*run_all(restart(one, start), cell)) == is_reused
