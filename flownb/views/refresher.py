"""Keeps the views of a run up to date from another thread, since the cell's own may be busy."""

import threading
import traceback
from collections.abc import Callable
from contextvars import Context
from queue import Empty, SimpleQueue

TICK_SECONDS = 0.1

Step = Callable[[], object]

# Threads are used again, because ipykernel keeps a socket for each that has published anything,
# and many quick runs would use sockets up before it collected them.
_idle: SimpleQueue[SimpleQueue[Step]] = SimpleQueue()


def refresh(closed: threading.Event, steps: list[Step], last: list[Step]) -> threading.Event:
    """Repeat `steps` until `closed` is set, then take the `last`, then set the returned event."""
    done = threading.Event()

    def follow() -> None:
        working = steps
        pause = TICK_SECONDS / 10  # the run's first tasks start before we draw
        while not closed.wait(pause):
            # A step that fails is reported and dropped, and does not take the others with it.
            working = [step for step in working if _succeeds(step)]
            pause = TICK_SECONDS
        for step in last:
            _succeeds(step)

    try:
        inbox = _idle.get_nowait()
    except Empty:
        inbox = SimpleQueue()
        thread = threading.Thread(target=_serve, args=[inbox], name="flownb views", daemon=True)
        Context().run(thread.start)  # so that it is not taken for part of a task
    inbox.put(follow)
    inbox.put(done.set)
    return done


def _serve(inbox: SimpleQueue[Step]) -> None:
    while True:
        inbox.get()()
        announce = inbox.get()
        _idle.put(inbox)  # first, so that a run that follows at once finds this thread
        announce()


def _succeeds(step: Step) -> bool:
    try:
        step()
    except Exception:
        traceback.print_exc()
        return False
    return True
