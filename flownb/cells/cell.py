"""One cell of the notebook, plain or task."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from flownb.cells.source import Source
from flownb.cells.versions import Record
from flownb.flow.functions import NO_OPTIONS
from flownb.flow.options import Options

if TYPE_CHECKING:
    from flownb.cells.reach import Reach
    from flownb.engine.events import Ended


@dataclass(frozen=True, slots=True)
class Section:
    """What `%flow use` says of the cells below it."""

    flow: str
    keep: str | float | None = None
    resume: bool | None = None


@dataclass(frozen=True, slots=True)
class Each:
    """`--each TARGET in COLLECTION`."""

    target: Source  # assigns the item to the target
    collection: Source


@dataclass(eq=False)
class Cell:
    id: str
    source: Source
    name: str = ""  # a plain cell has none
    options: Options = NO_OPTIONS
    each: Each | None = None
    title: str = ""  # what messages call a plain cell
    position: int = 0
    section: Section = Section("")
    opens: Section | None = None
    written: Source | None = None  # as it was before parameters were put in
    function: bool = False  # it stands for a function task

    record: Record | None = None
    pending: bool = False  # executed since its record was made or last checked
    executed_at: float = 0.0
    must_run: str = ""  # why, whatever its record says
    failure: "tuple[Record, Ended] | None" = None
    reach: "Reach | None" = None
    changes_found: set[str] = field(default_factory=set)  # at run time, though no source shows them
    follows: dict["Cell", str] = field(default_factory=dict)  # order found at run time, and why
    holds_since: float = 0.0  # the kernel keeps the snapshots that were taken from then on
    executions: int = 0
    failed_item: int = 0
    cut_short: bool = False  # its last run did not succeed, and it has not been executed since
    calm: bool = False  # it, and all that it rests on, was up to date when last looked at
    view: Any = None  # its status line

    @property
    def label(self) -> str:
        return self.name or self.title

    @property
    def code(self) -> str:
        if self.each is None:
            return self.source.digest
        return self.source.digest + self.each.target.digest + self.each.collection.digest

    @property
    def summary(self) -> str:
        line = self.source.text.strip().partition("\n")[0]
        return line if len(line) <= 40 else f"{line[:39]}…"

    def __repr__(self) -> str:
        return f"<Cell {self.label}>"
