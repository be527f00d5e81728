"""Items, parameters, sweeps and shared variables give no stale answer, alone or together."""

import os
import sys
import threading
from functools import cached_property
from pathlib import Path

import pytest

import flownb
from flownb import FlowError, RunFailed

HELPER = """\
N, TABLE = 0, {"n": 0}
def configure(n):
    global N
    N = n
def total(): return N + TABLE["n"]
"""


HANDING = ["hp.N = n", 'hp.TABLE["n"] = n', "hp.configure(n)", "configure(n)"]


@pytest.mark.parametrize("handing", [*HANDING, *(f"%%task give\n{line}" for line in HANDING)])
def test_a_value_that_a_cell_hands_to_a_module_follows_its_source(notebook, handing):
    Path("hp.py").write_text(HELPER)
    imports = "import hp\nfrom hp import configure, total"
    book = notebook([imports, "n = 1", handing, "%%task t\nt = total()"])
    assert book.show("t") == "1"
    assert [book.run(given)["t"] for given in ("", "-p n=9", "")] == [1, 9, 1]
    book.execute("table = %flow sweep t -p n=2,3", "sweep")
    assert book.show("list(table.t)") == "[2, 3]"
    book.edit("n = 1", "n = 5")
    assert book.run()["t"] == 5


def test_a_plain_cell_gets_what_a_reloaded_module_gives(notebook):
    Path("hp.py").write_text("def f(): return 1")
    book = notebook(
        [reloading := "import hp, importlib\nimportlib.reload(hp)", "%%task\nr = hp.f()"]
    )
    assert book.show("r") == "1"
    Path("hp.py").write_text("def f(): return 22")
    assert book.show("r") == "1"
    book.execute(reloading, "c0")
    assert book.show("r") == "22"


def test_a_name_from_a_module_follows_the_file_that_its_import_has_read(notebook):
    Path("rate.txt").write_text("1")
    Path("hp.py").write_text("import pathlib\nRATE = int(pathlib.Path('rate.txt').read_text())")
    book = notebook(["%flow every-cell on", "from hp import RATE", "r = RATE * 10"])
    Path("rate.txt").write_text("22")
    assert book.run_all().show("r") == "220"


def test_the_class_of_an_unpickled_object_counts(notebook):
    Path("m.pkl").write_bytes(b"chp\nModel\n)R.")
    cell = "%%task r\nr = pickle.loads(Path('m.pkl').read_bytes()).predict()"
    for answer in (1, 22):
        Path("hp.py").write_text(f"class Model:\n    def predict(self): return {answer}")
        assert notebook(["import pickle\nfrom pathlib import Path", cell]).run()["r"] == answer


def test_an_input_that_crosses_to_a_process_is_not_taken_for_a_pickle(notebook):
    Path("hp.py").write_text("class Model: n = 1")
    cells = ["import hp\nmodel = hp.Model()", "%%task r --on process\nr = model.n"]
    states = [notebook(cells).run().progress.rows["r"].state for _ in range(2)]
    assert states == ["done", "reused"]


def test_a_variable_that_a_cached_function_has_read_counts(notebook, monkeypatch):
    Path("hp.py").write_text(
        "import functools, os\n@functools.cache\ndef f(): return os.getenv('ST')"
    )
    book = notebook(run_all=False)
    for stage in ("dev", "prod"):
        book.close()
        monkeypatch.setenv("ST", stage)
        book = notebook(["from hp import f\nf()", "%%task r\nr = f()"])
        assert book.run()["r"] == stage


def test_a_plain_cell_gets_a_failed_item_once_its_file_is_mended(notebook):
    Path("a").write_text("x")
    cell = "%%task r --each name in ['a'] --allow-failures 1\nint(Path(name).read_text())"
    book = notebook(["from pathlib import Path", cell])
    assert book.show("r") == "[None]"
    Path("a").write_text("22")
    assert book.show("r") == "[22]"


@pytest.mark.parametrize("cell", ["a, b = 1, 2", "a = b = 1", "b = 1\nif b: a = 1"])
def test_a_parameter_that_would_be_overwritten_is_refused(notebook, cell):
    book = notebook([cell, "%%task t\nt = a + b"])
    with pytest.raises(FlowError, match="would overwrite the parameter `a`"):
        book.run("-p a=9")


def test_a_cell_says_that_a_parameter_has_replaced_its_value(notebook):
    book = notebook(["n = 1", "%%task t\nt = n"])
    book.run("-p n=4")
    book.edit("n = 1", "n = 2")
    assert "`n` still has the value that `-p` gave it" in book.printed
    assert book.run()["t"] == 2


def test_a_run_keeps_its_own_values(notebook):
    book = notebook(["n = 1", "%%task b\nb = [n * 2]", "%%task c --each x in b\nx + 1"])
    runs = [book.run(f"-p n={n}") for n in (2, 3)]
    assert [(run["b"], run["c"]) for run in runs] == [([4], [5]), ([6], [7])]


def test_a_reader_follows_a_shared_variable(notebook):
    cells = ["n = 1", "seen = []", "%%task a --shared seen\nseen.append(n)"]
    book = notebook([*cells, "%%task t --after a\nt = sum(seen)"])
    book.run()
    assert repr(book.run("-p n=7")["t"]) == book.show("sum(seen)") != "1"


def test_a_function_that_reads_the_items_name_as_a_global_is_refused(notebook):
    cells = ["year = 2020\ndef since(y): return y - year"]
    book = notebook([*cells, "%%task r --each year in [2024]\nsince(year)"])
    with pytest.raises(RunFailed, match="`since` reads a global `year`"):
        book.run()


@pytest.mark.parametrize("items", ["[[1]]", "pd.DataFrame({0: [1]})"])
def test_an_item_is_not_retried_on_what_its_failure_left(notebook, items):
    body = "x[0] *= 100\nassert x[0] > 100\nx[0]"
    book = notebook(["import pandas as pd", f"%%task r --each x in {items} --retries 2\n{body}"])
    with pytest.raises(RunFailed, match="changed the item in place"):
        book.run()


def test_a_result_that_is_made_of_a_row_has_its_label(notebook):
    frame = "import pandas as pd\ndf = pd.DataFrame({'a': [1]}, index=[2023])"
    book = notebook([frame, "%%task r --each row in df\nrow * 2"])
    book.run()
    book.edit("2023", "2025")
    assert book.run()["r"][2025].name == 2025


def test_items_that_share_a_scratch_file_fail_unless_they_take_turns(notebook, monkeypatch):
    monkeypatch.setattr(os, "meet", threading.Barrier(2, timeout=30).wait, raising=False)
    body = "Path('tmp').write_text(x)\nos.meet()\nPath('tmp').read_text()"
    book = notebook(
        ["import os\nfrom pathlib import Path", f"%%task r --each x in [*'ab']\n{body}"]
    )
    with pytest.raises(RunFailed, match="wrote and read tmp at the same time"):
        book.run()
    monkeypatch.setattr(os, "meet", lambda: None)
    book.edit("--each", "--limit 1 --each")
    assert book.run()["r"] == ["a", "b"]


@pytest.fixture
def flow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return flownb.Flow("options")


def test_the_combinations_of_a_sweep_take_turns_at_a_file(flow):
    @flow.task
    def clean(n=0):
        Path("clean.txt").write_text(str(n))
        return "clean.txt"

    @flow.task
    def scaled(clean, by=1):
        return int(Path(clean).read_text()) * by

    table = flow.sweep("scaled", params={"by": [1, 10], "n": [1, 2, 3]})
    assert list(table.scaled) == [1, 2, 3, 10, 20, 30]


def test_the_command_line_is_read_anew(flow, monkeypatch):
    flow.task(lambda: sys.argv[1], name="month")
    for month in ("jan", "feb"):
        monkeypatch.setattr(sys, "argv", ["report.py", month])
        assert flow.run()["month"] == month


class Settings:
    @cached_property
    def text(self):
        return Path("settings.txt").read_text()


def test_every_item_follows_a_file_that_only_the_first_has_opened(flow):
    settings = Settings()
    flow.task(lambda xs: settings.text, name="read", each="xs", limit=1)
    for text in ("1", "22"):
        vars(settings).clear()
        Path("settings.txt").write_text(text)
        assert flow.run(params={"xs": [1, 2]})["read"] == [text, text]
