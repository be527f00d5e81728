"""What keeps a cell that has to run from starting: the user's say, or a cell above."""

from flownb.cache.cache import Stale
from flownb.cells import lingering, rewinding
from flownb.cells.attempt import CellAttempt
from flownb.cells.cell import Cell, State
from flownb.cells.refilling import earlier_writers
from flownb.cells.run_state import RunState
from flownb.cells.sequencer import Sequencer
from flownb.cells.staleness import (
    is_repeatable,
    lost_files,
    outdated,
    outside_effect,
    stayed_in_process,
)
from flownb.engine.errors import TaskError
from flownb.engine.reasons import Code, Reason, code_of
from flownb.flow.work import Verdict
from flownb.tracing import files


class Preconditions:
    def __init__(self, run: RunState, sequencer: Sequencer) -> None:
        self._run, self._notebook, self._sequencer = run, run.notebook, sequencer
        self.last_writer: dict[str, Cell] = {}  # of each file, in time

    def refuse(self, cell: Cell, reason: Reason, earlier: CellAttempt | None) -> Verdict:
        """Return, or raise, why a cell that has to run is not run without the user."""
        notebook, sequencer = self._notebook, self._sequencer
        is_failed = cell.state is State.FAILED and cell.failure and self._run.goal.partial
        if is_failed and cell.failure and not outdated(cell.failure, notebook):
            return sequencer.end(cell, "failed", cell.reason)  # only `%flow run` tries again
        requested = self._run.goal.requested
        is_unasked = cell.is_implicit and requested and cell.position < requested.position
        if (
            (is_unasked or not cell.name)
            and cell.result
            and (effect := outside_effect(cell, notebook))
        ):
            return sequencer.ask(
                cell, Code.ASK_TO_EXECUTE(cell.label, cell.source.first_line, reason, effect)
            )
        if call := lingering.in_force(cell, notebook):
            return sequencer.ask(cell, Code.ASK_TO_RESTART(cell.label, call))
        if earlier and not (
            is_repeatable(earlier.trace, cell, notebook.index) or stayed_in_process(earlier)
        ):
            raise _out_of_order(earlier, cell.reason if code_of(cell.reason) else reason)
        return None

    def restore_outside(self, cell: Cell, stale: Stale, earlier: CellAttempt | None) -> Verdict:
        """Have a cell above run again, if this one needs what it left outside the variables."""
        if not earlier:
            for writer in earlier_writers(cell, self._notebook):
                return self._sequencer.rewind(cell, writer, Code.TABLES_NEEDED(cell.label))
            for setter, call in rewinding.overridden_setters(cell, self._notebook):
                return self._sequencer.rewind(cell, setter, Code.OPTION_NEEDED(cell.label, call))
            for upper, call in lingering.to_remake_first(cell, self._notebook):
                return self._sequencer.rewind(cell, upper, Code.BEFORE_SETTER(cell.label, call))
        known = earlier or cell.result or stale.earlier
        for maker, path in lost_files(cell, known.trace if known else None, self._notebook):
            if self.last_writer.get(path) is not maker:  # or running it again would not help
                return self._sequencer.rewind(
                    cell, maker, Code.FILE_NEEDED(cell.label, files.shown(path))
                )
        return None


def _out_of_order(earlier: CellAttempt, reason: str) -> TaskError:
    """Within one run, an outside effect happens once, unless a retry or the user asks for more."""
    cell, index = earlier.cell, earlier.notebook.index
    now = ((index.version(resource, cell), seen) for resource, seen in earlier.inputs.items())
    writers = [version.origin.cell for version, seen in now if version and version is not seen]
    if culprit := next(iter([*writers, *cell.follows]), None):
        reason = Code.CAUSED_BY(reason, culprit.label)
    return TaskError(
        f'task "{cell.label}" ran out of order: {reason}. It is not done over by itself, because '
        f"it {earlier.trace.external}. The order is known now, so run again if that is safe; "
        "--after makes it last."
    )
