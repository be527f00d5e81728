"""No logic reads English: with the same nonsense for every reason, all else stays the same."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from flownb.engine.reasons import Code, Reason, clauses, joined
from tests.cli.command import LOAD, mark, notebook

ROOT = Path(__file__).parents[2]
# Python runs this as it starts, so kernels and worker processes have it too.
NONSENSE = """
from flownb.engine.reasons import ENGLISH
ENGLISH.update(dict.fromkeys(ENGLISH, "blarg"))
"""
HALT = """%%task halt
import flownb, signal
os.kill(os.getppid(), signal.SIGTERM)
while not flownb.stop_requested():
    time.sleep(0.01)
halt = 1"""


@pytest.fixture
def in_both(tmp_path, monkeypatch):
    """Calls a function in English and in nonsense, each in an empty folder."""
    (tmp_path / "sitecustomize.py").write_text(NONSENSE)

    def both(function):
        for name, path in [("english", [ROOT]), ("nonsense", [ROOT, tmp_path])]:
            (tmp_path / name).mkdir()
            monkeypatch.chdir(tmp_path / name)
            monkeypatch.setenv("FLOWNB_STORE", str(tmp_path / name / ".flownb"))
            monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, path)))
            monkeypatch.setenv("PYTHONHASHSEED", "0")
            yield function()

    return both


def python(*arguments):
    return subprocess.run([sys.executable, "-B", *arguments], capture_output=True, text=True)


def last_line(*arguments):
    done = python(*arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_order_and_reuse(in_both):
    english, nonsense = in_both(lambda: last_line("-m", "tests.engine.case_histories"))
    assert len(english) > 50
    assert english == nonsense


def test_keys(in_both):
    english, nonsense = in_both(lambda: last_line(ROOT / "tests" / "cache" / "keyed_work.py"))
    assert english == nonsense != []


def test_exit_statuses(in_both):
    def command(*arguments):
        done = python("-m", "flownb", *arguments, "--json")
        tasks = json.loads(done.stdout)["tasks"]
        return done.returncode, {task["task"]: task["state"] for task in tasks}, done.stdout

    def commands():
        notebook(
            LOAD,
            f"%%task paid\n{mark('calls')}",
            "%%task extra --optional --timeout 0.1\ntime.sleep(2)",
            "%%task ready\nready = open('ready').read()",
            "%%task last\nlast = len(ready)",
        )
        found = [command("run", "nb.ipynb")]
        Path("ready").touch()
        found += [command("why", "nb.ipynb"), command("run", "nb.ipynb")]
        notebook(LOAD, HALT, "%%task after\nafter = halt")
        return [*found, command("run", "nb.ipynb")]

    english, nonsense = in_both(commands)
    assert [found[:2] for found in english] == [found[:2] for found in nonsense]
    assert [status for status, *_ in english] == [1, 0, 0, 3]
    assert "blarg" in nonsense[0][2] and "blarg" not in english[0][2]


def test_a_reason_keeps_its_code_in_the_store_and_between_processes():
    reason = joined(Code.FORCED(), None, Code.CHANGED(Code.PART_CODE(), Code.PART_INPUT("x")))
    for copy in (Reason.from_json(reason.to_json()), pickle.loads(pickle.dumps(reason))):
        assert copy == reason
        assert [clause.code for clause in clauses(copy)] == [Code.FORCED, Code.CHANGED]
