"""A kernel's connection to the `flownb` command that started it, which no busy cell blocks.

Events go out and stops come in. When it breaks, the kernel dies.
"""

import threading
from contextlib import suppress
from dataclasses import fields
from multiprocessing.connection import Client
from os import getpid

from flownb.cells.planning import Nodes
from flownb.cells.work import CellWork
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.lanes import processes

SEND_SECONDS = 0.05


class Link:
    def __init__(self, address: str, key: bytes) -> None:
        self._pipe, self._lifeline = Client(address, authkey=key), Client(address, authkey=key)
        with suppress(OSError):  # a kernel that was started by a wrapper leads no process group
            processes.die_with_parent(self._lifeline)
        self.stop: bool | None = None  # whether at once, if a stop has been asked for
        self._lock = threading.RLock()
        self._sent: dict[CellWork, int] = {}
        self._stopped: dict[CellWork, bool] = {}
        threading.Thread(target=self._serve, name="flownb command", daemon=True).start()

    def follow(self, work: CellWork) -> None:
        with self._lock:
            self._sent[work] = 0

    def _serve(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                if self._pipe.poll(SEND_SECONDS):
                    self.stop = self._pipe.recv()
                self._pass_on_stop()
                self.flush()
        processes.kill_with_children(getpid())  # the command has gone

    def _pass_on_stop(self) -> None:
        for work in list(self._sent) if self.stop is not None else ():
            if work is work.book.active and self._stopped.get(work) != self.stop:
                self._stopped[work] = bool(self.stop)
                work.driver.stop(now=bool(self.stop))

    def flush(self) -> None:
        with self._lock:
            for work, sent in list(self._sent.items()):
                news = work.driver.log[sent:] if hasattr(work, "driver") else []
                self._sent[work] += len(news)
                if news and work.options.reuse:  # `%flow compare` shows its runs itself
                    self.send_events(news, work.nodes)
                if news and isinstance(news[-1], ev.Closed):
                    del self._sent[work]

    def send_events(self, events: list[ev.Event], nodes: Nodes) -> None:
        homes = {name: cell.id for name, cell in list(nodes.cells.items())}
        self.send("events", (list(map(_portable, events)), homes))

    def send(self, kind: str, value: object) -> None:
        with self._lock:
            self._pipe.send((kind, value))


def _portable(event: ev.Event) -> ev.Event:
    """An item's node holds more than the command needs."""
    if not isinstance(event, ev.Planned):
        return event
    nodes = [Node(*(getattr(node, f.name) for f in fields(Node))) for node in event.nodes]
    return ev.Planned(event.time, "", nodes)
