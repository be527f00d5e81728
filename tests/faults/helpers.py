"""The fault tests are brief by default. In long form:

    FLOWNB_FAULT_ROUNDS=20 pytest tests/faults --timeout 0

`FLOWNB_FAULT_SEED` picks other moments.
"""

import os
import signal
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


class Interrupter:
    """Raises SIGINT as this thread enters a function, or returns from C, for the `at`th time.

    Those are the places where Python handles a signal, and a timer would hit few of them.
    """

    def __init__(self, at=None):
        self.at, self.steps, self.place = at, 0, ""

    def __enter__(self):
        sys.setprofile(self._step)
        return self

    def __exit__(self, *error):
        sys.setprofile(None)

    def _step(self, frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self.steps += 1
            if self.steps == self.at:
                self.place = f"step {self.at}, {frame.f_code.co_filename}:{frame.f_lineno}"
                signal.raise_signal(signal.SIGINT)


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
