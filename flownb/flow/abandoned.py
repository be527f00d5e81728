"""Attempts that were cancelled but still run, from any run in this process.

A later run inherits them: they keep their resources there too, and bar their own rerun.
"""

import threading
from typing import TYPE_CHECKING

from flownb.engine.events import Ended
from flownb.engine.graph import Node
from flownb.lanes.job import Job

if TYPE_CHECKING:
    from flownb.flow.driver import Driver

_lock = threading.Lock()
abandoned: dict[Job, tuple[str, Node]] = {}  # with its flow and task
_heirs: dict[Job, dict["Driver", str]] = {}  # the later runs, and what each calls the attempt


def add(job: Job, flow: str, node: Node) -> None:
    with _lock:
        abandoned[job], _heirs[job] = (flow, node), {}


def bequeath(heir: "Driver") -> None:
    with _lock:
        for job, (flow, node) in abandoned.items():
            name = node.name if flow == heir.work.flow else f"{flow}/{node.name}"
            if name not in heir.scheduler.lingering:
                _heirs[job][heir] = name
                heir.scheduler.inherit(name, node.uses)


def disown(heir: "Driver") -> None:
    """A thread that never ends must not keep every later run in memory."""
    with _lock:
        for heirs in _heirs.values():
            heirs.pop(heir, None)


def gone(job: Job) -> None:
    with _lock:
        del abandoned[job]
        heirs = _heirs.pop(job)
    for heir, name in heirs.items():
        heir.post(Ended(heir.now(), name, "cancelled"))
