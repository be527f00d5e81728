"""The threads that refresh the views of a run, since the cell's own thread may be busy."""

import threading
import traceback
from collections.abc import Callable

from flownb.lanes.threads import ThreadPool

REFRESH_INTERVAL = 0.1  # seconds

Callback = Callable[[], object]

# Threads are reused, because ipykernel keeps a socket for each that has published anything,
# and many quick runs would use sockets up before it collected them.
_pool = ThreadPool()


def refresh(
    closed: threading.Event, callbacks: list[Callback], final: list[Callback]
) -> threading.Event:
    """Repeat `callbacks` until `closed` is set, call the `final` ones, then set the result."""
    done = threading.Event()

    def follow() -> None:
        working = callbacks
        pause = REFRESH_INTERVAL / 10  # the run's first tasks start before we draw
        while not closed.wait(pause):
            # A callback that fails is reported and dropped, and does not take the others with it.
            working = [callback for callback in working if _succeeds(callback)]
            pause = REFRESH_INTERVAL
        for callback in final:
            _succeeds(callback)
        done.set()

    _pool.submit(follow)
    return done


def _succeeds(callback: Callback) -> bool:
    try:
        callback()
    except Exception:
        traceback.print_exc()
        return False
    return True
