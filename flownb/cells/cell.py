"""One cell of the notebook, plain or task: its state, and the result that it last left."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from flownb.cache.keys import hashed_name
from flownb.cells.source import Source
from flownb.engine.access import Kind, Resource, variable
from flownb.engine.events import Output
from flownb.engine.reasons import Reason
from flownb.flow.options import NO_OPTIONS, Options
from flownb.flow.version import Lost, Version
from flownb.tracing.trace import Trace
from flownb.values.digests import digest_of

if TYPE_CHECKING:
    from flownb.cells.cell_prediction import CellPrediction

NO_ID = "\1"
"""Starts the id that a cell is given if the front end sends none."""


class State(Enum):
    DECLARED = auto()  # it has no result, or has been executed since its result was checked
    STALE = auto()  # a run has found a reason against its result
    RUNNING = auto()
    FRESH = auto()  # it has a result, and no reason against that is known
    FAILED = auto()


class CellEvent(Enum):
    EXECUTED = auto()  # by the user
    STARTED = auto()
    COMMITTED = auto()
    VERIFIED = auto()  # an earlier result will do
    INVALIDATED = auto()
    FAILED = auto()
    DISCARDED = auto()  # its result has been dropped


_NEXT_STATE = {
    CellEvent.EXECUTED: State.DECLARED,
    CellEvent.STARTED: State.RUNNING,
    CellEvent.COMMITTED: State.FRESH,
    CellEvent.VERIFIED: State.FRESH,
    CellEvent.INVALIDATED: State.STALE,
    CellEvent.FAILED: State.FAILED,
    CellEvent.DISCARDED: State.DECLARED,
}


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


@dataclass(slots=True, eq=False)
class Result:
    """What one execution of a cell read, and the new version of all that it bound or changed."""

    cell: "Cell"
    source: Source | None = None
    code: str = ""  # a plain cell's is worked out only if it is needed
    inputs: dict[Resource, "CellVersion | None"] = field(default_factory=dict)
    outputs: dict[Resource, "CellVersion"] = field(default_factory=dict)
    mutated: frozenset[Resource] = frozenset()  # the outputs that are inputs, changed in place
    trace: Trace = field(default_factory=Trace)
    facts: dict[str, Any] = field(default_factory=dict)  # for `cache.rules`
    modules: str = ""  # a digest of the local modules that it reached
    module_loads: object = None  # when that was last seen to hold
    settings: str = ""  # a digest of those that it ran under
    started: float = 0.0
    created: float = 0.0  # perhaps in another kernel
    finished: float = 0.0  # if it ran in this kernel
    in_order: bool = False  # every cell above it had ended when it started
    incomplete: bool = False  # some of its items failed
    output: Output = field(default_factory=list)
    from_task: bool = False  # it is a task's, or was made from a task's value
    pulled: bool = False  # made for a plain cell, and not yet reported by a `%flow run`
    remade: bool = False  # for a cell that could not get the earlier one
    seconds: float = 0.0  # that it took to make
    stored: Mapping[str, Any] = field(default_factory=dict)  # as a step in the history has it
    last: Any = None  # the value of its last expression
    items: Callable[[], Any] | None = None  # makes their table, for a run that reuses this

    @property
    def written_names(self) -> list[str]:
        return [resource.name for resource in self.outputs if resource.is_variable]

    @property
    def value_name(self) -> str:
        """The variable that is its task's value: that of the task's name, or else the last."""
        names = [name for name in self.cell.source.names.binds if variable(name) in self.outputs]
        return self.cell.name if variable(self.cell.name) in self.outputs else "".join(names[-1:])

    def identify(self, version: Version[Any]) -> str:
        """Return a digest of the code and the inputs that built a value."""
        code, used = getattr(self.source, "digest", ""), self.inputs
        # Only for a client can the rest of its cell be left aside: it is not made of what they do.
        if (
            self.source
            and "client" in version.fingerprint.traits
            and not version.in_memory_database
        ):
            code, names = self.source.statements_for(version.name)
            used = {r: v for r, v in used.items() if r.is_variable and r.name in names}
        if "handle" in version.fingerprint.traits:
            return self.provenance()
        return self._digest(code, used)

    def provenance(self) -> str:
        """Return a digest of all that went into it, which is a new one if that is not all known."""
        if self.source is None or self.trace.snapshot:
            return os.urandom(16).hex()
        given = {r: v for r, v in self.inputs.items() if v and r.kind is not Kind.SETTING}
        return self._digest(self.source.digest, dict(given))

    def _digest(self, code: str, used: "dict[Resource, CellVersion | None]") -> str:
        try:
            inputs = sorted((hashed_name(r), v and v.digest) for r, v in used.items())
        except (Lost, RecursionError):
            return os.urandom(16).hex()
        return digest_of(code, inputs, self.trace.inputs, self.trace.environ)


CellVersion = Version[Result]


@dataclass(eq=False)
class Cell:
    id: str
    source: Source
    name: str = ""  # a plain cell has none
    options: Options = NO_OPTIONS
    each: Each | None = None
    typed: str = ""  # its text, as it was last executed
    title: str = ""  # what messages call a plain cell
    position: int = 0
    section: Section = Section("")
    opens: Section | None = None
    written: Source | None = None  # as it was before parameters were put in
    function: bool = False  # it stands for a function task
    every_cell: bool = False  # it is a task under every-cell
    is_implicit: bool = False  # and has no `%%task` line

    state: State = State.DECLARED  # changed only by `apply`, as is the next
    reason: str = ""  # why it is stale, or how it failed
    result: Result | None = None
    failure: Result | None = None  # what its failed attempt read
    prediction: "CellPrediction | None" = None
    seen_mutating: set[Resource] = field(default_factory=set)  # though no source shows it
    seen_in_sql: set[str] = field(default_factory=set)  # the same, of the frames that it reads
    follows: dict["Cell", Reason] = field(default_factory=dict)  # order found at run time
    executed_at: float = 0.0
    made_at: float = 0.0  # when its last result was, even if that has been dropped
    holds_since: float = 0.0  # the kernel keeps the snapshots that were taken from then on
    executions: int = 0
    failed_item: int = 0
    cut_short: bool = False  # its last run did not succeed, and it has not been executed since
    view: Any = None  # its status line

    def apply(self, event: CellEvent, reason: str = "") -> None:
        """Change its state. Only the notebook calls this, as the cells below depend on it."""
        if event is CellEvent.COMMITTED and self.state is not State.RUNNING:
            return  # it was executed again while it ran, so its result has yet to be checked
        self.state, self.reason = _NEXT_STATE[event], reason

    @property
    def is_fresh(self) -> bool:
        return self.state is State.FRESH

    @property
    def must_run(self) -> Reason | None:
        """Why no earlier result of it will do."""
        reason = self.reason if self.state is State.STALE else None
        return reason if isinstance(reason, Reason) and reason.must_run else None

    @property
    def is_kept(self) -> bool:
        return bool(self.options.keep or self.section.keep)

    @property
    def has_id(self) -> bool:
        return not self.id.startswith(NO_ID)

    @property
    def label(self) -> str:
        return self.name or self.title

    @property
    def code(self) -> str:
        if self.each is None:
            return self.source.digest
        return self.source.digest + self.each.target.digest + self.each.collection.digest

    @property
    def bound_names(self) -> list[str]:
        if self.each:
            return [self.name]
        return [name for name in self.source.names.binds if name not in self.options.shared]

    def shares(self, resource: Resource) -> bool:
        """Whether it has this variable as `--shared`."""
        return resource.name in self.options.shared and resource.is_variable

    def __repr__(self) -> str:
        return f"<Cell {self.label}>"
