"""The threads that refresh the views of a run, since the cell's own thread may be busy."""

import threading
import traceback
from collections.abc import Callable
from contextvars import Context
from queue import Empty, SimpleQueue

REFRESH_INTERVAL = 0.1  # seconds

Callback = Callable[[], object]

# Threads are reused, because ipykernel keeps a socket for each that has published anything,
# and many quick runs would use sockets up before it collected them.
_idle: SimpleQueue[SimpleQueue[Callback]] = SimpleQueue()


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

    try:
        inbox = _idle.get_nowait()
    except Empty:
        inbox = SimpleQueue()
        thread = threading.Thread(target=_serve, args=[inbox], name="flownb views", daemon=True)
        Context().run(thread.start)  # so that it is not taken for part of a task
    inbox.put(follow)
    inbox.put(done.set)
    return done


def _serve(inbox: SimpleQueue[Callback]) -> None:
    while True:
        inbox.get()()
        set_done = inbox.get()
        _idle.put(inbox)  # first, so that a run that follows at once finds this thread
        set_done()


def _succeeds(callback: Callback) -> bool:
    try:
        callback()
    except Exception:
        traceback.print_exc()
        return False
    return True
