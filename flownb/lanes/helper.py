"""A long-lived process that does one of flownb's own jobs, and loads nothing else."""

import atexit
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any


class HelperDied(Exception):
    """It has crashed, was killed, or took too long. The next call starts another."""


class HelperProcess:
    def __init__(self, *arguments: str) -> None:
        """With these, Python is to answer each pickle on its input with one on its output."""
        self._command = [sys.executable, "-P", *arguments]
        self._lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None
        atexit.register(self.kill)

    def call(self, request: object, timeout: float = threading.TIMEOUT_MAX) -> Any:
        with self._lock:
            if self.process is None or self.process.poll() is not None:
                self._reap()
                self.process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # out of reach of a kernel interrupt
                )
            process = self.process
            assert process.stdin and process.stdout
            timer = threading.Timer(timeout, process.kill)
            timer.daemon = True
            timer.start()
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                self._reap()
                raise HelperDied from None
            except BaseException:
                self._reap()  # or its answer would be taken for that of the next request
                raise
            finally:
                timer.cancel()

    def kill(self) -> None:
        if process := self.process:
            process.kill()
            process.wait()

    def _reap(self) -> None:
        process, self.process = self.process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
