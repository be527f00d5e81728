"""Sockets and devices, which compiled code opens with no audit event.

Pipes and socket pairs do not count: they lead to a child process at most, and flownb's own
helpers, such as Graphviz, open theirs at any moment.
"""

import os
import socket
import stat
from contextlib import suppress

from flownb.engine.context import unobserved


def open_channels() -> set[object] | None:
    """Return those that the process has open, or None where they cannot be listed."""
    with unobserved():
        # With a default time-out, to look at a socket would make it non-blocking.
        if not os.path.isdir("/dev/fd") or socket.getdefaulttimeout() is not None:
            return None
        found, null = set[object](), os.stat(os.devnull)
        for number in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                status = os.fstat(number)
                if stat.S_ISSOCK(status.st_mode):
                    found.add(_address(number, status.st_ino))
                elif stat.S_ISCHR(status.st_mode) and not os.path.samestat(status, null):
                    found.add((number, status.st_ino))
    return found - {""}


def _address(number: int, inode: int) -> object:
    """A front end that connects to the kernel adds none: it shares the listener's."""
    with socket.socket(fileno=os.dup(number)) as copy:
        if isinstance(address := copy.getsockname(), tuple):
            return address[1]
        return address or (copy.getpeername() and inode)
