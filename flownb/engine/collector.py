"""Spares imports the garbage collector, which would take a tenth of their time.

A callback of the collector's could tell every import, but would swallow an interrupt.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

IMPORTED_OBJECTS = 999_983  # more than the largest libraries make, and no one else's threshold


@contextmanager
def sparing_imports() -> Iterator[None]:
    young = gc.get_threshold()[0]
    gc.set_threshold(young and IMPORTED_OBJECTS)
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this makes all objects old, without looking at any
            gc.freeze()
            gc.unfreeze()
        if is_importing():
            gc.set_threshold(young)


def is_importing() -> bool:
    return gc.get_threshold()[0] == IMPORTED_OBJECTS
