"""What the released format 1 stored is used as it is. The release itself writes it here."""

import io
import json
import os
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.cli.command import notebook

ROOT = Path(__file__).parents[2]
FIRST_RELEASE, RELEASE = "a5284b7", "6913120"
SCRIPT = """
import json, sys, urllib.request
import flownb

URL = sys.argv[1]
flow = flownb.Flow("paid")

class Price:
    def __init__(self, amount):
        self.amount = amount

def ask(question: object) -> tuple:
    return question, int(urllib.request.urlopen(URL).read())

@flow.task
def questions(count):
    return [f"q{n}" for n in range(count)]

@flow.task(each="questions", keep="30d")
def answers(questions):
    return ask(questions)

@flow.task(keep="forever")
def price(answers):
    return Price(ask(len(answers))[1] + ask("tax")[1])

@flow.task(each="answers")
async def receipts(answers, price):
    return ask(answers[1] + price.amount)

@flow.task
def report(answers, price, receipts):
    seen = json.dumps([answers, price.amount, receipts])
    print(seen, file=open("seen.json", "w"), flush=True)
    open("ready").close()

flow.run(params={"count": 4})
"""
CELLS = [
    "%load_ext flownb\nimport json, random, urllib.request\nimport pandas as pd",
    "def ask(question):\n    return question, int(urllib.request.urlopen(URL).read())",
    "%%task questions\nrandom.seed(1)\nquestions = [random.random() for _ in range(4)]",
    "%%task answers --each q in questions --keep 30d\nask(q)",
    "%%task table --keep forever\ntable = pd.DataFrame(answers)\nalias = [table]",
    "%%task marked --keep forever\ntable['mark'] = ask('mark')[1]",
    "class Bill:\n    total: int = 0\nbill = Bill()",
    "%%task billed --keep forever\nbill.total += ask('bill')[1]",
    "%%task receipts --each n in table[1] + table['mark']\nask(n)",
    """%%task report
seen = json.dumps([answers, alias[0].to_csv(), list(receipts), bill.total])
print(seen, file=open("seen.json", "w"), flush=True)
open("ready").close()""",
    "%flow run",
]
QUEUE = """
import sys, urllib.request
import flownb

queue = flownb.Queue("invoices", key="number")
rows = [{"number": n} for n in range(6)]
queue.add_once("today", lambda: rows, tags=[["early"]] * 4 + [["late"]] * 2)
queue.work(lambda item: int(urllib.request.urlopen(sys.argv[1]).read()), tags=sys.argv[2])
print(queue.items("completed", reveal=True)["result"].tolist())
"""


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return check_out(RELEASE, tmp_path_factory.mktemp("release"))


def check_out(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit, "flownb"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture(params=["plain", "encrypted"])
def python(request, monkeypatch):
    if request.param == "encrypted":
        monkeypatch.setenv("FLOWNB_SECRET", "correct horse battery staple")

    def run(*arguments, code=ROOT, status=0):
        command = [sys.executable, "-B", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(code)}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


def write_job(kind, url):
    if kind == "script":
        Path("job.py").write_text(SCRIPT)
        return ["job.py", url]
    notebook(*(cell.replace("URL", repr(url)) for cell in CELLS))
    return ["-m", "flownb", "run", "nb.ipynb"]


def store_format():
    with closing(sqlite3.connect(Path(os.environ["FLOWNB_STORE"], "results.db"))) as db:
        return db.execute("pragma user_version").fetchone()[0]


def rows(run):
    """The clauses of an old reason have no codes, so they cannot be put in today's order."""
    return [row | {"reason": sorted(row["reason"].split("; "))} for row in json.loads(run)["tasks"]]


@pytest.mark.parametrize("kind", ["script", "notebook"])
def test_no_paid_call_is_repeated(kind, python, release, server):
    """The release pays for 6 kept calls and 4 others, and then its last task fails."""
    job = write_job(kind, server.url)
    history = ["-m", "flownb", "history", "--json"]
    python(*job, code=release, status=1)
    paid, runs = Path("seen.json").read_text(), python(*history, code=release)
    assert (server.count, store_format(), len(json.loads(runs))) == (10, 1, 1)
    tasks = rows(python(*history, "--run", "-1", code=release))

    assert (python(*history), rows(python(*history, "--run", "-1"))) == (runs, tasks)
    Path("ready").touch()
    Path("seen.json").unlink()
    python(*job)
    assert (server.count, store_format(), Path("seen.json").read_text()) == (10, 2, paid)
    python(*job)  # a new run, which resumes nothing
    assert server.count == 10 + 4


@pytest.mark.parametrize("kind", ["script", "notebook"])
@pytest.mark.parametrize("python", ["plain"], indirect=True)
def test_nor_is_one_that_the_first_release_kept(kind, python, server, tmp_path_factory):
    job = write_job(kind, server.url)
    Path("ready").touch()
    python(*job, code=check_out(FIRST_RELEASE, tmp_path_factory.mktemp("first")))
    python(*job)
    # That release knew aliases in another way, so a cell that changed one cannot be vouched for.
    assert server.count == 10 + 4 + (kind == "notebook")


def test_a_kept_partial_is_not_paid_for_again(python, release, server):
    Path("job.py").write_text(
        "import flownb, functools, sys, urllib.request\nflow = flownb.Flow('paid')\n"
        "def ask(url, tip): return int(urllib.request.urlopen(url).read()) + tip\n"
        "flow.task(functools.partial(ask, sys.argv[1], 10), name='price', keep='forever')\n"
        "print(flow.run()['price'])"
    )
    prices = [python("job.py", server.url, code=code) for code in (release, ROOT, ROOT)]
    assert (prices, server.count) == (["11\n"] * 3, 1)


def test_a_queue_goes_on_where_it_was(python, release, server):
    Path("job.py").write_text(QUEUE)
    assert python("job.py", server.url, "early", code=release) == "[1, 2, 3, 4]\n"
    assert python("job.py", server.url, "early") == "[1, 2, 3, 4]\n"
    assert python("job.py", server.url, "late") == "[1, 2, 3, 4, 5, 6]\n"


def test_a_result_that_cost_only_time_is_computed_once_more(python, release):
    Path("job.py").write_text(
        "import flownb\nflow = flownb.Flow('cheap')\nflow.task(lambda: 1, name='one')\n"
        "print(flow.run().progress.rows['one'].state)"
    )
    states = [python("job.py", code=release), python("job.py"), python("job.py")]
    assert states == ["done\n", "done\n", "reused\n"]
