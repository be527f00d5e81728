"""The fault tests are brief by default. In long form:

    FLOWNB_FAULT_ROUNDS=20 pytest tests/faults --timeout 0

`FLOWNB_FAULT_SEED` picks other moments.
"""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.lanes.helpers import until

ROUNDS = int(os.environ.get("FLOWNB_FAULT_ROUNDS", "1"))
SEED = os.environ.get("FLOWNB_FAULT_SEED", "1")
ROOT = Path(__file__).parents[2]
MARK = "FLOWNB_FAULT_FAMILY"
STEPS = ("call", "c_return")


class Interrupter:
    """Raises a signal as this thread enters a function, or returns from C, for the `at`th time.

    Those are the places where Python handles a signal, and a timer would hit few of them. Only
    steps in files whose path holds one of `within` count.
    """

    def __init__(self, at=None, number=signal.SIGINT, within=("",)):
        self.at, self.number, self.within = at, number, within
        self.steps, self.place = 0, ""

    def __enter__(self):
        sys.setprofile(self._step)
        return self

    def __exit__(self, *error):
        sys.setprofile(None)

    def _step(self, frame, event, argument):
        file = frame.f_code.co_filename
        if event == "c_return" and argument.__name__ == "__enter__":
            return  # on Python 3.14 this would leave the lock of any `with` held, in any library
        if event in STEPS and file != __file__ and any(part in file for part in self.within):
            self.steps += 1
            if self.steps == self.at:
                self.place = f"step {self.at}, {file}:{frame.f_lineno}"
                signal.raise_signal(self.number)


def run_module(name, folder, *arguments, through=()):
    """Run one of this package's programs in a folder that holds its store."""
    done = subprocess.run(
        [*through, sys.executable, "-m", f"tests.faults.{name}", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT), "FLOWNB_STORE": ".flownb"},
        text=True,
        capture_output=True,  # pipes, since a limit on the size of files would apply to pytest's
    )
    print(done.stdout)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


@contextmanager
def no_process_left(monkeypatch):
    """Every process started in the block must end, however distant. Gives a way to list them."""
    monkeypatch.setenv(MARK, family := uuid.uuid4().hex)

    def alive():
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(MARK) == family
        ]

    try:
        yield alive
        until(lambda: not alive())
    finally:
        for process in alive():
            with suppress(psutil.Error):
                print("left behind:", process.cmdline())
                process.kill()
