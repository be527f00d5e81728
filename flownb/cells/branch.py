"""A second set of results for some of a notebook's cells, so that combinations can overlap.

A *branch* has its own copies of the cells that the parameters reach, and shares all other cells and
their values. It leaves the namespace alone, so it suits only cells that need none of it.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from flownb.cells.cell import Cell, CellVersion, State
from flownb.cells.namespace import Namespace
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import predict
from flownb.cells.runnable import CellRunnable
from flownb.cells.work import CellWork
from flownb.engine.access import Kind, Resource, variable
from flownb.engine.errors import TaskError
from flownb.flow.work import Verdict
from flownb.lanes.job import Job


def may_branch(own: Collection[Cell], notebook: Notebook) -> bool:
    """Judge by the cells' source, and by what they did for the first combination."""
    index, space = notebook.index, notebook.namespace
    positions = [cell.position for cell in own]
    between = (cell.result for cell in notebook.cells[min(positions) : max(positions) + 1])
    if any(not resource.is_variable for result in between if result for resource in result.outputs):
        return False
    for cell in own:
        prediction = predict(cell, notebook)
        is_special = prediction.alone or prediction.plots or prediction.thread_bound
        is_outside = any(r.kind is not Kind.VARIABLE for r in prediction.access.writes)
        if is_special or is_outside or cell.each or cell.options.shared or not prediction.private:
            return False
        for name in prediction.namespace:  # which the notebook's functions will look up
            version = index.version(variable(name), cell)
            is_in_place = space.published.get(name) is version and (name in space.values) == bool(
                version
            )
            if not is_in_place or (version and version.origin.cell in own):
                return False
    return all(cell.result for cell in own) and is_self_contained(own)


def is_self_contained(own: Collection[Cell]) -> bool:
    """Whether these cells have changed nothing that the other cells, or the process, hold."""
    for result in filter(None, (cell.result or cell.failure for cell in own)):
        changed = (result.inputs.get(resource) for resource in result.mutated)
        used = [*result.outputs, *(r for r in result.inputs if r.is_generator)]
        shares = (
            v and v.info.traits.keys() & {"client", "signal"}
            for v in result.inputs.values()
            if v and v.resource.is_variable
        )
        if (
            result.trace.writes
            or any(shares)
            or not all(resource.is_variable for resource in used)
            or any(version and version.origin.cell not in own for version in changed)
        ):
            return False
    return True


class _Untouched(Namespace):
    def lend(self, name: str, value: object) -> None:
        """Do nothing, as the name has this value already."""

    def show(self, version: CellVersion) -> None:
        """Do nothing."""


class Branch(Notebook):
    def __init__(self, trunk: Notebook, own: Collection[Cell]) -> None:
        vars(self).update(vars(trunk))
        blank = {"state": State.DECLARED, "result": None, "failure": None, "prediction": None}
        self.copies = {c: replace(c, follows={}, view=None, **blank) for c in own}  # type: ignore[arg-type]
        self.cells = [self.copies.get(cell, cell) for cell in trunk.cells]
        self.by_id = {cell.id: cell for cell in self.cells}
        self.index = trunk.index.branch(self.copies)
        self.namespace = _Untouched(self.index, trunk.namespace.values, trunk.namespace.hidden)
        self.verified = set()

    def reorder(self) -> None:
        """Keep the trunk's order."""

    def adopt_strays(self) -> None:
        """Adopt none, as they are the trunk's."""

    def publish(self, at: Cell | None = None, spare: Collection[str] = ()) -> None:
        """Leave the namespace alone."""

    def release_unused(self, resources: Iterable[Resource]) -> None:
        """Keep all, as the trunk may need them."""


class BranchWork(CellWork):
    notebook: Branch

    def _reuse_or_run(self, cell: Cell, job: Job) -> Verdict:
        if cell in self.notebook.copies.values():
            return super()._reuse_or_run(cell, job)
        if not cell.is_fresh:
            raise TaskError(f'"{cell.label}" has to run again, which only the notebook can do.')
        return self.sequencer.end(cell, "reused")

    def _enter(self, runnable: CellRunnable) -> None:
        runnable.attempt.trace.refuses_writes = True
        super()._enter(runnable)

    def discard(self, node: object, job: Job) -> None:
        """A refused write is a failure here, and the combination is left to the notebook."""
        for attempt in self.run.running.values():
            attempt.trace.refusal = None
        super().discard(node, job)
