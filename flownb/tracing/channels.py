"""Sockets, pipes and devices, which compiled code opens with no audit event."""

import os
import stat
from contextlib import suppress

from flownb.engine.context import unobserved

_KINDS = (stat.S_IFSOCK, stat.S_IFIFO, stat.S_IFCHR)


def open_channels() -> set[tuple[int, int]] | None:
    """Return those that the process has open, or None where the system does not list them."""
    found = set()
    with unobserved():
        if not os.path.isdir("/dev/fd"):
            return None
        for number in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if stat.S_IFMT((status := os.fstat(number)).st_mode) in _KINDS:
                    found.add((number, status.st_ino))
    return found
