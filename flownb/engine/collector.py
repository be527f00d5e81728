"""Spares imports the garbage collector, which would take a tenth of their time."""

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
        if gc.get_threshold()[0] == IMPORTED_OBJECTS:
            gc.set_threshold(young)
