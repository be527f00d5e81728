"""`flownb.run` and `flownb.start`, for every way of writing a workflow."""

from pathlib import Path
from typing import Any

from flownb.db.folder import store_folder
from flownb.engine.errors import FlowError
from flownb.flow import run as runs
from flownb.flow.flow import Flow
from flownb.flow.options import RunOptions
from flownb.flow.target_work import TargetWork
from flownb.flow.targets import Task
from flownb.flow.trees import Sequence, Step, Tree, TreeWork
from flownb.flow.work import Work


def run(workflow: object, **options: Any) -> runs.Run:
    """Run a tree, a `Task`, a list of tasks or a `Flow`. The keywords are those of `Flow.run`."""
    return runs.run_here(work_for(workflow, RunOptions.parse(options)))


def start(workflow: object, **options: Any) -> runs.Run:
    """Start a run in the background, and return it at once."""
    return runs.run_in_background(work_for(workflow, RunOptions.parse(options)))


def work_for(workflow: object, options: RunOptions, folder: Path | None = None) -> Work:
    """Return the work for a workflow. `folder` is the store for targets, which name none."""
    if isinstance(workflow, Flow):
        return workflow.work([], options)
    if isinstance(workflow, Tree | Step):
        return TreeWork(workflow if isinstance(workflow, Tree) else Sequence(workflow), options)
    roots: list[Any] = list(workflow) if isinstance(workflow, list | tuple) else [workflow]
    if not all(isinstance(root, Task) for root in roots):
        raise FlowError(
            f"cannot run {workflow!r}. Give a flow, a tree such as `Sequence(a, b)`, "
            "or a task such as `Report()`."
        )
    return TargetWork(roots, options, store_folder(folder))
