"""A kernel's connection to the `flownb` command that started it, which no busy cell blocks.

Events go out and stops come in. When it breaks, the kernel dies.
"""

import threading
from contextlib import suppress
from dataclasses import fields
from multiprocessing.connection import Client
from os import getpid

from flownb.cells.work import CellWork
from flownb.engine import events as ev
from flownb.engine.context import CancelScope
from flownb.engine.graph import Node
from flownb.lanes import processes

SEND_SECONDS = 0.05


class CommandLink:
    def __init__(self, address: str, key: bytes) -> None:
        self._pipe, self._lifeline = Client(address, authkey=key), Client(address, authkey=key)
        with suppress(OSError):  # a kernel that was started by a wrapper leads no process group
            processes.die_with_parent(self._lifeline)
        self.stop = CancelScope()
        self._lock = threading.RLock()
        self._followed: tuple[CellWork, ev.Cursor] | None = None
        threading.Thread(target=self._serve, name="flownb command", daemon=True).start()

    def follow(self, work: CellWork) -> None:
        self._followed = work, ev.Cursor(work.driver.log)

    def _serve(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                if self._pipe.poll(SEND_SECONDS):
                    self.stop.cancel(now=self._pipe.recv())
                self.flush()
        processes.kill_with_children(getpid())  # the command has gone

    def flush(self) -> None:
        """Send the new events, and the name of each cell's row by the cell's id."""
        with self._lock:
            if self._followed and (events := self._followed[1].read()):
                cells = list(self._followed[0].nodes.cells.items())
                self.send("events", list(map(_portable, events)), {c.id: n for n, c in cells})

    def send(self, kind: str, *values: object) -> None:
        with self._lock:
            self._pipe.send((kind, *values))


def _portable(event: ev.Event) -> ev.Event:
    """An item's node holds more than the command needs."""
    if not isinstance(event, ev.Planned):
        return event
    nodes = [Node(*(getattr(node, f.name) for f in fields(Node))) for node in event.nodes]
    return ev.Planned(event.time, "", nodes)
