"""The lessons' helpers: an exercise checker, a slow server and a few measures."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate, groupby

from flownb.engine import events as ev
from flownb.engine.context import current
from flownb.flow.options import RunOptions
from flownb.flow.run import RunRecord
from flownb.flow.trees import Parallel, TreeWork, step
from flownb.lab.branches import compute
from flownb.lab.trials import run_quietly
from flownb.lanes.job import summary

__all__ = [
    "compute",
    "holding",
    "interleaved",
    "marking",
    "most_requests_at_once",
    "printed",
    "report_cpus",
    "slow_server",
]

SERVER_SECONDS = 0.4
_requests: list[int] = []  # 1 as each comes, and -1 as it is answered


class _WrongAnswer(Exception):
    pass


def _require(passed: object, hint: object) -> None:
    if not passed:
        raise _WrongAnswer(hint)


@contextmanager
def marking() -> Iterator[Callable[[object, object], None]]:
    """Mark an exercise by a block of `require(rule, hint)` calls, up to the first that is broken.

    It never raises, so that Run All gets past an exercise that is not done yet.
    """
    try:
        yield _require
    except _WrongAnswer as wrong:
        print(f"✗ Not yet. {wrong}")
    except Exception as error:
        print(f"✗ Not yet. {summary(error)}")
    else:
        print("✓ Correct.")


def holding() -> set[str]:
    """Return the resources that the running task holds."""
    attempt = current.get()
    return set(attempt.held if attempt else ())


def printed(run: RunRecord) -> list[str]:
    """Return the lines of all tasks, in the order in which they were printed."""
    texts = (event.text for event in run.events if isinstance(event, ev.Printed))
    return [line for text in texts for line in text.splitlines()]


def interleaved(run: RunRecord) -> bool:
    """Return whether a task printed between two lines of another."""
    turns = [task for task, _ in groupby(e.task for e in run.events if isinstance(e, ev.Printed))]
    return len(turns) > len(set(turns))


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
        _requests.append(1)
        time.sleep(SERVER_SECONDS)
        _requests.append(-1)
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


def most_requests_at_once() -> int:
    """Return how many requests the slow server has had in hand at once, since this was asked."""
    most = max(accumulate(_requests), default=0)
    _requests.clear()
    return most
