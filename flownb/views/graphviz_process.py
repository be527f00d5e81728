"""The long-lived helper process in which Graphviz runs.

In this process it would hold the GIL against running tasks, could not be given up on, and would
write its font warnings into the cell.
"""

import atexit
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec

from flownb.engine.errors import FlowError

LAYOUT_TIMEOUT = 10.0  # seconds

_HELPER = """
import pickle, sys, pygraphviz
while True:
    source, form = pickle.load(sys.stdin.buffer)
    pickle.dump(pygraphviz.AGraph(string=source).draw(format=form, prog="dot"), sys.stdout.buffer)
    sys.stdout.flush()
"""


class NotDrawn(FlowError):
    """The graph is past a limit, or Graphviz is missing."""


class GraphvizProcess:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._kill)

    def draw(self, source: str, form: str) -> bytes:
        """Convert DOT source to one of Graphviz's output formats."""
        if find_spec("pygraphviz") is None:
            raise NotDrawn(
                "The graph needs pygraphviz, which has no wheel for this machine. Install "
                "Graphviz, and then run `pip install pygraphviz`."
            )
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._kill()
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _HELPER],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # out of reach of a kernel interrupt
                )
            process = self._process
            assert process.stdin and process.stdout
            timer = threading.Timer(LAYOUT_TIMEOUT, process.kill)
            timer.daemon = True
            timer.start()
            try:
                pickle.dump((source, form), process.stdin)
                process.stdin.flush()
                return bytes(pickle.load(process.stdout))
            except (EOFError, OSError, pickle.UnpicklingError):
                self._kill()
                raise NotDrawn(
                    f"Graphviz failed on this graph, or needed over {LAYOUT_TIMEOUT:g} s. "
                    "Name some tasks to see their part of it."
                ) from None
            except BaseException:
                self._kill()  # or its answer would be taken for that of the next graph
                raise
            finally:
                timer.cancel()

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


draw = GraphvizProcess().draw
