"""Two kernels, `flownb run` and `flownb clean` use one store at once, which also keeps evicting."""

import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import check_output

import apsw

from tests.faults import victim
from tests.faults.helpers import ROUNDS, no_process_left
from tests.kernel.driver import Kernel

SCRIPT = """
from tests.faults import victim
flow = victim.functions(".", "thread")
flow.task(lambda n, total: print("right", total == victim.answer(n)), name="check")
"""


def test_nobody_fails_and_every_answer_is_right(tmp_path, monkeypatch, request):
    monkeypatch.setenv("FLOWNB_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("FLOWNB_STORE_CAP", "8MB")
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    (tmp_path / "script.py").write_text(SCRIPT)

    def flownb(*arguments):
        return check_output([sys.executable, "-m", "flownb", *arguments], cwd=tmp_path, text=True)

    def in_a_kernel(name):
        kernel = Kernel(tmp_path, name=name)
        try:
            for turn in range(5 * ROUNDS):
                n = turn % 3  # so that it looks for results that the others are removing
                for number, cell in enumerate(victim.cells(tmp_path, "thread", n)):
                    kernel.execute(cell, f"c{number}")
                assert kernel.execute("%flow run", "run").error == ""
                shown = kernel.execute("total, len(large)", "show").value
                assert shown == f"({victim.answer(n)}, 3000000)"
        finally:
            kernel.close()

    def command(act):
        turn = 0
        while not (turn and all(kernel.done() for kernel in kernels)):
            act(turn := turn + 1)
        return turn

    def run(turn):
        assert "right True" in flownb("run", "script.py", "-p", f"n={turn % 2}")

    with no_process_left(monkeypatch), ThreadPoolExecutor(4) as pool:
        kernels = [pool.submit(in_a_kernel, name) for name in ("one.ipynb", "two.ipynb")]
        runs, cleans = (pool.submit(command, act) for act in (run, lambda _: flownb("clean")))
        for kernel in kernels:
            kernel.result()
        print(f"{10 * ROUNDS} runs in kernels, {runs.result()} commands, {cleans.result()} cleans")
    assert apsw.Connection(str(tmp_path / "store/results.db")).pragma("integrity_check") == "ok"
