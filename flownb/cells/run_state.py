"""What a run of cells is asked for, and what its cells share."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flownb.cells.cell import Cell
from flownb.cells.notebook import Notebook
from flownb.cells.source import Source

if TYPE_CHECKING:
    from flownb.cells.attempt import CellAttempt
    from flownb.flow.run_store import RunStore


@dataclass
class Goal:
    """What a run of cells is asked for."""

    roots: list[Cell]
    named: Collection[str] = ()  # the tasks that the user named
    pull_for: Cell | None = None  # the plain cell that waits for it
    partial: bool = False  # it looks at nothing outside for a cell that was not executed since
    background: bool = False
    is_comparison: bool = False  # it is run for its time, which is no news for the cells' lines
    until: Source | None = None
    left_out: Cell | None = None  # the first of the cells at the bottom that may have gone
    requested: Cell | None = None  # under every-cell: the one that the kernel is executing
    ahead: set[Cell] = field(default_factory=set)  # those in the run whose requests are to come

    @property
    def end(self) -> Cell | None:
        """The cell down to which the run goes, and whose variables it leaves. None for all."""
        return self.pull_for or self.left_out


@dataclass
class RunState:
    """What the cells of one run share."""

    notebook: Notebook
    goal: Goal
    store: "RunStore | None"
    running: dict[Cell, "CellAttempt"] = field(default_factory=dict)
    ran: dict[Cell, "CellAttempt"] = field(default_factory=dict)  # each cell's last attempt
    checked: set[Cell] = field(default_factory=set)  # against the world outside, which is done once
    forced: set[Cell] = field(default_factory=set)  # have had their one forced attempt
    sharers: set[Cell] = field(default_factory=set)  # have run with `--shared`
