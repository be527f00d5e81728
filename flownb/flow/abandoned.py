"""Attempts that were cancelled but still run, from any run in this process.

A later run inherits them: they keep their resources there too, and bar their own rerun.
"""

import threading

from flownb.engine.events import Ended
from flownb.engine.graph import Node
from flownb.flow.work import WorkHost
from flownb.lanes.job import Job

_lock = threading.Lock()
abandoned: dict[Job, tuple[str, Node]] = {}  # with its flow and task
_heirs: dict[Job, dict[WorkHost, str]] = {}  # the later runs, and what each calls the attempt


def add(job: Job, flow: str, node: Node) -> None:
    with _lock:
        abandoned[job], _heirs[job] = (flow, node), {}


def inherit(heir: WorkHost, heirs_flow: str) -> None:
    with _lock:
        for job, (flow, node) in abandoned.items():
            name = node.name if flow == heirs_flow else f"{flow}/{node.name}"
            if name not in heir.scheduler.abandoned:
                _heirs[job][heir] = name
                heir.scheduler.inherit(name, node.uses, stopped=job.host.stopping)


def disown(heir: WorkHost) -> None:
    """Forget a run, as a thread that never ends must not keep every later run in memory."""
    with _lock:
        for heirs in _heirs.values():
            heirs.pop(heir, None)


def gone(job: Job) -> None:
    with _lock:
        del abandoned[job]
        heirs = _heirs.pop(job)
    for heir, name in heirs.items():
        heir.post(Ended(heir.now(), name, "cancelled"))
