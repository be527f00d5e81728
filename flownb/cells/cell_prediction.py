"""What `prediction` finds out about a cell."""

from dataclasses import dataclass, field, replace

from flownb.analysis.effects import Prediction
from flownb.engine.access import Resource
from flownb.engine.reasons import Reason


@dataclass
class CellPrediction(Prediction):
    """All that a cell may read, write and touch, as judged from its place in the notebook."""

    inputs: dict[Resource, None] = field(default_factory=dict)  # its variables, in a steady order
    item_inputs: set[Resource] = field(default_factory=set)  # those of an `--each` cell's body
    listing: Prediction | None = None  # of the expression that gives its items
    read_by_listing: set[Resource] = field(default_factory=set)  # and not by the items
    outputs: set[Resource] = field(default_factory=set)  # of which it may leave a new version
    mutates: set[Resource] = field(default_factory=set)  # variables and process state, in place
    tracked: set[Resource] = field(default_factory=set)  # its log and caches, if they matter
    frees: set[Resource] = field(default_factory=set)  # objects whose end other code notices
    namespace: set[str] = field(default_factory=set)  # must be in the real one while it runs
    consulted: set[Resource] = field(default_factory=set)  # the prediction rests on their values
    open_files: set[str] = field(default_factory=set)  # that it may write through an input
    alone: Reason | None = None  # why nothing may overlap it
    sees_all: bool = False  # it may use any name at all
    acts_unseen: bool = False  # through an unknown library, on any file or argument
    only_binds: bool = False  # it can affect other cells through names alone
    private: bool = False  # it can run with a namespace of its own

    def without_listing(self) -> "CellPrediction":
        """Leave out what only the expression after `--each` reads."""
        if not self.read_by_listing:
            return self
        own = replace(self.access, reads=self.access.reads - self.read_by_listing)
        return replace(self, access=own)
