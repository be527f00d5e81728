"""Real signals, at random moments, to a script and to a kernel that run tasks in each lane."""

import os
import signal
import subprocess
import sys
import time
from itertools import count
from random import Random

import pytest

from tests.faults import victim
from tests.faults.helpers import ROUNDS, SEED, no_process_left
from tests.kernel.driver import Kernel
from tests.lanes.helpers import ALL, until


class Script:
    def __init__(self, folder, lane):
        command = [sys.executable, victim.__file__, str(folder), lane]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen(command, **pipes, text=True, start_new_session=True)
        self.pid = self.process.pid

    def begin(self, n):
        print(n, file=self.process.stdin, flush=True)

    def outcome(self):
        return self.process.stdout.readline().strip() or self.process.stderr.read()

    def interrupt(self):
        os.killpg(self.pid, signal.SIGINT)  # as a terminal does

    def close(self):
        errors = self.process.communicate(timeout=60)[1]
        assert self.process.returncode == -signal.SIGKILL or not errors, errors


class Cells:
    def __init__(self, folder, lane):
        self.folder, self.lane, self.kernel = folder, lane, Kernel(folder)
        self.pid = self.kernel.manager.provisioner.pid
        self.interrupt, self.close = self.kernel.manager.interrupt_kernel, self.kernel.close

    def begin(self, n):
        for number, cell in enumerate(victim.cells(self.folder, self.lane, n)):
            assert self.kernel.execute(cell, f"c{number}").status == "ok"
        self.request = self.kernel.send("%flow run", "run")

    def outcome(self):
        reply = self.kernel.collect(self.request)
        assert "Traceback" not in reply.text("stderr")
        if "RunStopped" in reply.error or "KeyboardInterrupt" in reply.error:
            return "stopped"
        return reply.error or self.kernel.execute("total", "show").value


@pytest.fixture(scope="module")
def cluster():
    from distributed import LocalCluster

    place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=3, **place) as cluster:
        yield cluster


# In brief, one kernel stands for each way in which lanes differ: a thread's place, or a process.
CASES = [(Script, lane) for lane in ALL] + [
    (Cells, lane) for lane in (ALL if ROUNDS > 1 else ["process"])
]


@pytest.mark.parametrize(("kind", "lane"), CASES)
def test_interrupts_and_kills(kind, lane, tmp_path, monkeypatch, request):
    chance, numbers, cut = Random(f"{SEED} {lane}"), count(), {"interrupt": 0, "kill": 0}
    if lane == "dask":
        monkeypatch.setenv("FLOWNB_SCHEDULER", request.getfixturevalue("cluster").scheduler_address)

    def begin_and_wait(n):
        running.begin(n)
        # After a number of tasks and items that is as often a large task's turn as an item's.
        due = chance.choice([1, 2, 2, 3, chance.randint(4, 15), 16, 16, 17])
        deadline = time.monotonic() + 60
        while len(victim.begun(tmp_path, n)) < due:
            assert time.monotonic() < deadline, running.outcome()
            time.sleep(0.0005)
        time.sleep(chance.uniform(0, 0.01))

    with no_process_left(monkeypatch) as others:
        running = kind(tmp_path, lane)
        try:
            for blow in ["interrupt", "kill"] * ROUNDS:
                begin_and_wait(n := next(numbers))
                if blow == "interrupt":
                    running.interrupt()
                    assert running.outcome() in ("stopped", str(victim.answer(n)))
                else:
                    os.kill(running.pid, signal.SIGKILL)
                    until(lambda: not others())  # nobody has told its workers
                    running.close()
                    running = kind(tmp_path, lane)
                cut[blow] += "total" not in victim.begun(tmp_path, n)
                running.begin(n)
                assert running.outcome() == str(victim.answer(n))
                victim.check_little_was_repeated(tmp_path, n)
        finally:
            running.close()
    print(f"of {ROUNDS} of each, these came before the last task: {cut}")
