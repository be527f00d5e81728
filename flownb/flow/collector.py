"""Keeps Python's garbage collector from sweeping a very large run over and over.

Each task leaves a few objects that live until the run ends. To the collector they look like a
growing heap that is worth a full sweep, and those sweeps would take a fifth of the run's time.
"""

import gc
import threading

MANY_TASKS = 20_000
_RARER = 50  # times, for full sweeps. Young objects are collected as often as ever.
_lock = threading.Lock()
_runs: set[object] = set()
_usual = gc.get_threshold()


def ease(run: object, tasks: int) -> None:
    global _usual
    with _lock:
        if tasks >= MANY_TASKS:
            if not _runs:
                _usual = gc.get_threshold()
                gc.set_threshold(*_usual[:2], _usual[2] * _RARER)
            _runs.add(run)


def restore(run: object) -> None:
    with _lock:
        if _runs == {run}:
            gc.set_threshold(*_usual)
        _runs.discard(run)
