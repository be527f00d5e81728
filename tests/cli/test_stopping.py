import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.cli.command import GATE, LOAD, count, data, flownb, mark, notebook, refusal, states

CHAIN = (
    LOAD,
    f"%%task first\nfirst = 1\n{mark('first')}",
    f"%%task slow\nslow = first\n{GATE}\n{mark('slow')}",
    f"%%task last\nlast = slow\n{mark('last')}",
)
SCRIPT = """
import flownb, time
flow = flownb.Flow()

@flow.task(on={lane!r})
def slow():
    print("at the gate", flush=True)
    time.sleep(600)
"""


def test_a_requested_stop_lets_the_running_task_finish_and_the_next_run_resumes(start):
    path = notebook(*CHAIN)
    running = start("run", path, "--output", "out.ipynb")
    running.until("at the gate")
    assert "already being run" in refusal("run", path, status=1)
    running.process.terminate()
    running.until("Stopping")
    Path("go").touch()
    assert running.ends(3).endswith("done (2): first, slow\nstopped (1): last\n")
    assert Path("out.ipynb").exists()

    assert states("run", path) == {"first": "reused", "slow": "reused", "last": "done"}
    assert [count(name) for name in ("first", "slow", "last")] == [1, 1, 1]


def test_a_second_interrupt_ends_a_plain_cell_that_ignores_it(start):
    stubborn = (
        "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        "print('at the gate', flush=True)\ntime.sleep(600)"
    )
    running = start("run", notebook(LOAD, stubborn, mark("below")))
    running.until("at the gate")
    running.process.send_signal(signal.SIGINT)
    running.until("Stopping")
    running.process.send_signal(signal.SIGINT)
    running.ends(3)
    assert count("below") == 0


def test_stop_from_another_terminal(start):
    path, other = notebook(*CHAIN), notebook(LOAD, path="other.ipynb")
    running = start("run", path)
    running.until("at the gate")
    assert flownb("stop", other).stdout.startswith("Nothing is running")
    assert [run["pid"] for run in data("stop", path)] == [running.process.pid]
    running.until("Stopping")
    flownb("stop", "--now", "--wait")
    assert running.ends(3).endswith("done (1): first\nstopped (2): slow, last\n")


def test_nothing_outlives_sigkill_and_the_next_run_resumes(start):
    # The thread task never lets go of the GIL, so the kernel cannot notice anything itself.
    path = notebook(
        f"{LOAD}\nimport ctypes",
        f"%%task first\nfirst = 1\n{mark('first')}",
        "print(first)",
        "%%task worker --on process\nworker = first\nprint('at the gate', flush=True)\n"
        "while not os.path.exists('go'): time.sleep(0.02)",
        "%%task hog\nhog = first\nif not os.path.exists('go'):\n"
        "    while not os.path.exists('hog'): time.sleep(0.02)\n"
        "    Path('hogging').touch()\n    ctypes.PyDLL(None).sleep(600)",
    )
    running = start("run", path)
    running.until("at the gate")
    Path("hog").touch()
    while not Path("hogging").exists():
        assert running.process.poll() is None
        time.sleep(0.02)
    assert len(running.family) >= 2
    running.process.kill()
    running.ends(-signal.SIGKILL)
    assert data("stop") == []

    Path("go").touch()
    result = data("run", path)
    assert [task["state"] for task in result["tasks"]] == ["reused", "done", "done"]
    assert [note.split()[0] for note in result["notes"]] == ["Resuming"]
    assert count("first") == 1


def test_a_kill_between_two_runs_of_tasks_resumes_too_unless_fresh(start):
    path = notebook(LOAD, f"%%task first\nfirst = 1\n{mark('first')}", f"first\n{GATE}")
    for options, times in (((), 1), ((), 1), (("--fresh",), 2)):
        running = start("run", path, *options)
        running.until("at the gate")
        running.process.kill()
        running.ends(-signal.SIGKILL)
        assert count("first") == times


@pytest.mark.parametrize("lane", ["sync", "thread", "process"])
def test_a_script_stops_immediately_in_any_lane(start, lane):
    Path("jobs.py").write_text(SCRIPT.format(lane=lane))
    running = start("run", "jobs.py")
    running.until("at the gate")
    flownb("stop", "jobs.py", "--now")
    assert running.ends(3).endswith("stopped (1): slow\n")


def test_stop_reaches_an_interactive_kernel(folder, monkeypatch):
    path = notebook(
        f"{LOAD}\nimport flownb",
        "%%task slow\nwhile not flownb.stop_requested(): time.sleep(0.02)",
        "%flow run",
    )
    monkeypatch.setenv("JPY_SESSION_NAME", str(folder / path))
    client = NotebookClient(nbformat.read(path, 4), allow_errors=True, timeout=120)
    with ThreadPoolExecutor() as pool:
        executed = pool.submit(client.execute)
        while not data("stop", path):
            assert not executed.done()
    assert executed.result().cells[-1].outputs[-1].ename == "RunStopped"
    assert data("stop") == []
