"""Run Jupyter cells, or plain functions, as a workflow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flownb.engine.collector import sparing_imports as _sparing_imports

with _sparing_imports():
    from flownb.engine.context import attempt, stop_requested
    from flownb.engine.errors import FlowError
    from flownb.flow.displayable import Displayable as _Displayable
    from flownb.tracing import files as _files
    from flownb.tracing import output as _output
    from flownb.tracing import patches as _patches
    from flownb.values.fingerprint import register_fingerprint
    from flownb.values.libraries import trust_library

if TYPE_CHECKING:
    from flownb.flow.flow import Flow
    from flownb.flow.launch import run, start
    from flownb.flow.loading import load
    from flownb.flow.run import Run, RunFailed, RunStopped
    from flownb.flow.targets import LocalFileTarget, Target, Task
    from flownb.flow.trees import Parallel, Sequence, step
    from flownb.flow.waits import bookmark, uses
    from flownb.ipython.extension import (
        current_flow,
        load_ipython_extension,
        unload_ipython_extension,
    )
    from flownb.lab.exploration import explore
    from flownb.lab.idempotency import check_idempotent
    from flownb.lab.playground import playground
    from flownb.lab.prediction import what_if
    from flownb.lab.replay import replay
    from flownb.queue.errors import BusinessError, LeaseLost
    from flownb.queue.queue import Queue

__version__ = "0.2.0"
__all__ = [
    "BusinessError",
    "Flow",
    "FlowError",
    "LeaseLost",
    "LocalFileTarget",
    "Parallel",
    "Queue",
    "Run",
    "RunFailed",
    "RunStopped",
    "Sequence",
    "Target",
    "Task",
    "attempt",
    "bookmark",
    "check_idempotent",
    "current_flow",
    "explore",
    "load",
    "load_ipython_extension",
    "playground",
    "register_fingerprint",
    "replay",
    "run",
    "start",
    "step",
    "stop_requested",
    "trust_library",
    "unload_ipython_extension",
    "uses",
    "what_if",
]

# Loaded on first use, so that `import flownb` costs no pandas, IPython or widget code, and
# a notebook whose cells are all reused does not wait for the engine.
_LAZY = {
    "Flow": "flownb.flow.flow",
    "load": "flownb.flow.loading",
    "Run": "flownb.flow.run",
    "RunFailed": "flownb.flow.run",
    "RunStopped": "flownb.flow.run",
    "bookmark": "flownb.flow.waits",
    "uses": "flownb.flow.waits",
    "BusinessError": "flownb.queue.errors",
    "LeaseLost": "flownb.queue.errors",
    "Queue": "flownb.queue.queue",
    "LocalFileTarget": "flownb.flow.targets",
    "Target": "flownb.flow.targets",
    "Task": "flownb.flow.targets",
    "run": "flownb.flow.launch",
    "start": "flownb.flow.launch",
    "Parallel": "flownb.flow.trees",
    "Sequence": "flownb.flow.trees",
    "step": "flownb.flow.trees",
    "check_idempotent": "flownb.lab.idempotency",
    "explore": "flownb.lab.exploration",
    "playground": "flownb.lab.playground",
    "replay": "flownb.lab.replay",
    "what_if": "flownb.lab.prediction",
    "current_flow": "flownb.ipython.extension",
    "load_ipython_extension": "flownb.ipython.extension",
    "unload_ipython_extension": "flownb.ipython.extension",
}
_VIEWS = {"flownb.queue.queue": "control_room", "flownb.flow.sweep": "sweep"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'flownb' has no attribute {name!r}")
    with _sparing_imports():
        globals()[name] = getattr(import_module(_LAZY[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


def _view(subject: object) -> None:
    homes = (kind.__module__ for kind in type(subject).__mro__)
    view = next((_VIEWS[home] for home in homes if home in _VIEWS), "display")
    import_module(f"flownb.views.{view}").display(subject)


def _state_of_load(how: str, path: str) -> str:
    return str(import_module("flownb.flow.loading").state_of(how, path))


_Displayable.viewer, _files.other_states[_files.LOAD] = _view, _state_of_load
_patches.notice_passwords(getattr(_output.shell(), "kernel", None))
