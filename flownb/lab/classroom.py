"""The lessons' helpers: an exercise checker, a slow server and a few measures."""

import threading
import time
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

from flownb.engine import events as ev
from flownb.flow.options import RunOptions
from flownb.flow.run import RunRecord
from flownb.flow.trees import Parallel, TreeWork, step
from flownb.lab.branches import compute
from flownb.lab.trials import run_quietly

__all__ = ["check", "compute", "interleaved", "overlap", "printed", "report_cpus", "slow_server"]

SERVER_SECONDS = 0.4


def check(passed: object, hint: str) -> None:
    """Mark an exercise. It never raises, so that Run All gets past one that is not done yet."""
    print("✓ Correct." if passed else f"✗ Not yet. {hint}")


def printed(run: RunRecord) -> list[str]:
    """Return the lines of all tasks, in the order in which they were printed."""
    texts = (event.text for event in run.events if isinstance(event, ev.Printed))
    return [line for text in texts for line in text.splitlines()]


def interleaved(run: RunRecord) -> bool:
    """Return whether a task printed between two lines of another."""
    turns = [task for task, _ in groupby(e.task for e in run.events if isinstance(e, ev.Printed))]
    return len(turns) > len(set(turns))


def overlap(run: RunRecord, one: str, other: str) -> bool:
    """Return whether two tasks were under way at the same moment."""
    times = run.timings.set_index("task").loc[[one, other]]
    return bool(times["start"].max(skipna=False) < times["end"].min(skipna=False))


def report_cpus() -> None:
    """Say whether two processes can compute at once here.

    It is measured, because a container may show many CPUs and be allowed the time of one.
    """
    pair = Parallel(*[step(compute, on="process", needs="seconds")] * 2)
    run_quietly(TreeWork(pair, RunOptions({"seconds": 0.0})))  # starts the processes
    run = run_quietly(TreeWork(pair, RunOptions({"seconds": 0.5}))).check()
    cpus = run.timings["cpu"].sum() / run.progress.now
    if cpus > 1.4:
        print(f"Two processes got {cpus:.1f} CPUs between them, so you can see them gain.")
    else:
        print(
            f"Two processes got only {cpus:.1f} CPUs between them.\n"
            "One CPU hides the effect, as does a busy machine: expect little gain from processes."
        )


class _SlowHandler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        time.sleep(SERVER_SECONDS)
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"page {self.path[1:]}".encode())

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since it would print into the lesson."""


@cache
def slow_server() -> str:
    """Return the host and port of a local server that takes 0.4 s to answer each request."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _SlowHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"
