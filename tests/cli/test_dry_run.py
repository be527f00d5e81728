from pathlib import Path
from xml.etree import ElementTree

from tests.cli.command import LOAD, count, flownb, mark, notebook, refusal, states


def cells(rate):
    return [
        f"{LOAD}\n%matplotlib inline\nPath('out').mkdir(exist_ok=True)\nrows = 3",
        "%%task orders\norders = list(range(rows))",
        "large = [n for n in orders if n]",
        f"%%task total\ntotal = sum(large) * {rate}",
        "%flow run",
        "%%task report\nreport = str(total)",
    ]


def test_why_and_graph_tell_what_is_out_of_date():
    flownb("run", notebook(*cells(1)))
    assert flownb("why", "nb.ipynb").stdout == "up to date: orders, total, report\n"
    path = notebook(*cells(2))
    said = flownb("why", path).stdout
    assert "report ← total ← its code changed" in said
    assert said.endswith("up to date: orders\n")
    assert states("graph", path, "-p", "rows=4", "-o", "flow.svg")["orders"] == "out of date"
    assert "report" in "".join(ElementTree.parse("flow.svg").getroot().itertext())


def test_looking_has_no_effect_outside():
    Path("kept").mkdir()
    path = notebook(
        f"{LOAD}\nimport flownb, shutil, sqlite3, threading",
        f"try:\n    {mark('appended')}\nexcept Exception: pass\nn = 1",
        "shutil.rmtree('kept')",
        "sqlite3.connect('made.db')",
        "threading.Thread(target=lambda: Path('threaded').touch()).start()",
        f"%%task a\na = n\n{mark('task')}",
        "flownb.current_flow().run()",
        "print(a)",
        "!touch shell",
        "os.system('touch system')",
        "%flow run",
    )
    said = flownb("why", path).stdout
    assert "cell [2] ← not executed for this answer, as it writes appended" in said
    assert {each.name for each in Path().iterdir()} == {".flownb", "kept", "nb.ipynb"}
    assert count("task") == 0


def test_a_graph_in_each_format():
    Path("jobs.py").write_text(
        "import flownb\nflow = flownb.Flow()\nprint('loading')\n"
        "flow.task(lambda: 1, name='a')\nflow.task(lambda a: a, name='b')"
    )
    assert flownb("graph", "jobs.py", "--format", "dot").stdout.startswith("digraph")
    flownb("graph", "jobs.py", "-o", "flow.png")
    assert Path("flow.png").read_bytes().startswith(b"\x89PNG")
    assert "cannot tell a format" in refusal("graph", "jobs.py", "-o", "flow.pdf")


def test_what_rests_on_a_cell_that_is_left_out_is_not_called_out_of_date():
    def cells(rate):
        return [
            f"{LOAD}\nimport sqlite3",
            "(n,) = sqlite3.connect('shop.db').execute('select 3').fetchone()",
            "%%task double\ndouble = 2 * n",
            f"%%task rate\nrate = {rate}",
            "%%task total\ntotal = double * rate",
            "sqlite3.connect('sent.db')",
        ]

    flownb("run", notebook(*cells(1)))
    Path("sent.db").unlink()
    assert flownb("why", "nb.ipynb", "--connect").stdout == "up to date: double, rate, total\n"
    assert not Path("sent.db").exists()
    lines = flownb("why", notebook(*cells(2))).stdout.splitlines()
    assert "double ← not known, as it rests on cell [2]" in lines
    assert "rate ← its code changed" in lines
    assert not any(line.startswith("total ← not known") for line in lines)
