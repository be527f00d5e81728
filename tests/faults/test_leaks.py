"""A kernel that has made many runs, or unloaded flownb, holds no more than it did before."""

from ast import literal_eval

import pytest

from tests.faults.helpers import ROUNDS
from tests.kernel.driver import Kernel

PROBES = """
import builtins, collections, gc, multiprocessing, os, signal, sys, threading
import comm, ipywidgets, psutil

def holdings():
    shell = get_ipython()
    gc.collect()
    ours = (type(o) for o in gc.get_objects() if "flownb" in str(type(o).__module__))
    return {
        "objects": collections.Counter(kind.__name__ for kind in ours),
        "threads": threading.active_count(),
        "files": psutil.Process().num_fds(),
        "comms": len(comm.get_comm_manager().comms),
        "widgets": len(ipywidgets.widgets.widget._instances),
        "callbacks": sum(map(len, shell.events.callbacks.values())),
        "memory": psutil.Process().memory_info().rss,
    }

def fittings():
    shell = get_ipython()
    return repr([
        vars(shell).keys() & {"run_ast_nodes"}, vars(shell.display_pub).keys(),
        shell.events.callbacks, shell.input_transformers_cleanup, shell.Completer.custom_matchers,
        {kind: sorted(magics) for kind, magics in shell.magics_manager.magics.items()},
        sys.stdout, sys.stderr, os.stat, type(os.environ), threading.Thread.start,
        signal.getsignal(signal.SIGINT), sorted(vars(builtins)),
        len(comm.get_comm_manager().comms), multiprocessing.active_children(),
    ]).split(", ")
"""
FUNCTIONS = """
flow = flownb.Flow("functions")
@flow.task
def big(n): print(n); return bytes([n % 256]) * 1_000_000
@flow.task
async def size(big): return len(big)
run = flow.start(params={"n": n})
display(run)
run.wait();  # or IPython keeps it in `Out`
"""
CACHED = {"Box", "Bytecode", "Call", "Curve", "Edge", "Layout", "Resource", "Shape", "Summary"}
"""These kinds are kept in caches of a fixed size."""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaks")
    (folder / "probes.py").write_text(PROBES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOWNB_STORE", str(folder / "store"))
        kernel = Kernel(folder, plain=True)
    kernel.execute("import probes, flownb")
    yield kernel
    kernel.close()


def ask(kernel, question):
    reply = kernel.execute(f"print(__import__('json').dumps(probes.{question}()))", "probe")
    assert reply.error == ""
    return literal_eval(reply.text())


def four_runs(kernel, n, lane="thread"):
    """By `%flow run`, for a plain cell, in the background, and of functions."""
    cells = [
        ("n", f"n = {n}"),
        ("a", "%%task a\nprint(n)\na = bytes([n % 256]) * 1_000_000"),
        ("b", f"%%task b --on {lane} --each i in range(3)\ndisplay(i)\nlen(a) + n"),
        ("run", "%flow run"),
        ("c", "%%task c --on async\nc = sum(b)"),
        ("plain", "assert c == 3 * (1_000_000 + n)"),
        ("d", "%%task d --on sync\nd = c + 1"),
        ("background", "%flow run --background"),
        ("wait", "assert d == c + 1"),
        ("functions", FUNCTIONS),
    ]
    for cell_id, code in cells:
        assert kernel.execute(code, cell_id).error == ""


def test_unloading_and_reloading_leave_the_kernel_as_it_was(kernel):
    before = ask(kernel, "fittings")
    kernel.execute("%load_ext flownb")
    for n in range(2 * ROUNDS):
        four_runs(kernel, n, "process" if n else "thread")
        assert kernel.execute("%reload_ext flownb").error == ""
    assert kernel.execute("%unload_ext flownb").error == ""
    assert kernel.execute("d - 3 * n").value == "3000001"
    assert ask(kernel, "fittings") == before
    assert not ask(kernel, "holdings")["objects"].keys() & {"Session", "Notebook", "StatusLine"}


def test_many_runs_leak_nothing(kernel):
    kernel.execute("%load_ext flownb")
    settled, turns = 3, 13 * ROUNDS if ROUNDS > 1 else 8
    for n in range(settled + turns):
        if n == settled:
            before = ask(kernel, "holdings")
        four_runs(kernel, n)
    after = ask(kernel, "holdings")
    print(f"{4 * turns} runs: from {before['memory']:,} to {after['memory']:,} bytes")
    grown = {k: n - before["objects"].get(k, 0) for k, n in after.pop("objects").items()}
    assert {kind: n for kind, n in grown.items() if n >= turns}.keys() <= CACHED
    assert after.pop("memory") - before["memory"] < 20e6 + 1e5 * turns
    # Pools grow a little when the machine is busy. A leak would grow with every turn.
    assert {what: n for what, n in after.items() if n - before[what] >= 8} == {}
