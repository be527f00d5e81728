import subprocess
import time
from pathlib import Path

from tests.cli.command import FLOWNB, LOAD, data, flownb, notebook, refusal

SCRIPT = """
import flownb
flow = flownb.Flow()
@flow.task
def share(n=1, of=1): return n / of
"""


def test_a_notebook_is_swept():
    path = notebook(
        LOAD, "n = 1\nof = 1", "%%task share\nleft = 9 - n\nshare = n / of", "print(share)"
    )
    rows = data("sweep", path, "-p", "n=1,3", "-p", "of=2,0", status=1)
    assert [(row["n"], row["share"]) for row in rows] == [(1, 0.5), (1, None), (3, 1.5), (3, None)]
    assert "ZeroDivisionError" in rows[1]["error"]
    assert flownb("sweep", path, "share", "-p", "n=4").stdout.split() == ["n", "share", "4", "4"]
    assert data("history", path)[-1]["share"] == 4
    assert [row["left"] for row in data("sweep", path, "left", "-p", "n=1,2")] == [8, 7]
    assert "no cell assigns" in refusal("sweep", path, "-p", "m=1,2")


def test_a_script_is_swept():
    Path("shares.py").write_text(SCRIPT)
    assert [row["share"] for row in data("sweep", "shares.py", "-p", "of=2,4")] == [0.5, 0.25]
    assert "must be of type int" in refusal("sweep", "shares.py", "-p", "of=2,x")


def test_a_killed_run_shows_its_tasks():
    Path("slow.py").write_text(
        f"{SCRIPT}@flow.task\ndef slow(share): __import__('time').sleep(600)"
    )
    with subprocess.Popen([*FLOWNB, "run", "slow.py"], stdout=subprocess.DEVNULL) as process:
        while [run["tasks"] for run in data("history")] != ["1 done, 1 unfinished"]:
            time.sleep(0.1)
        process.kill()
    assert [task["state"] for task in data("history", "--run", "1")["tasks"]] == ["done", "stopped"]


def test_a_value_of_the_wrong_type_is_refused_before_anything_runs():
    path = notebook("%load_ext flownb", "x = 2", "%%task y\ny = x * 2")
    assert "must be of type int" in flownb("sweep", path, "-p", "x=1,2.5", status=2).stderr
