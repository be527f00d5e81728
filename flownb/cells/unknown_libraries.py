"""What a cell's place in the notebook adds to the prediction for a library that is not known."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

from flownb.analysis.effects import HARMLESS, OUTSIDE_READ, Prediction
from flownb.analysis.predictor import Lookup
from flownb.analysis.summary import IDENTIFIER
from flownb.analysis.unknown import add_listed_files, finishes_a_file, takes_over
from flownb.cells.cell import Cell
from flownb.cells.cell_prediction import CellPrediction
from flownb.cells.index import nearest
from flownb.cells.notebook import Notebook
from flownb.engine.access import NUMPY_RANDOM, Kind, Resource, file, variable
from flownb.values.info import UNKNOWN, ValueInfo
from flownb.values.libraries import unknown_among

_COMPARISON = re.compile(r"\A[^\n]{1,200}?([<>]=?|[=!]=) *\w[^\n]{0,200}\Z")
# Prose has one word after another, and a path or a name has no space or bracket.
_FORMULA = re.compile(r"(?=.{1,400}\Z)(?!.*\w \w).*(\w\(|\w\*+\w| [-+*/&|<>=!]+ )")


def add_look_ups(
    prediction: Prediction, cell: Cell, notebook: Notebook, unknown: set[str], lookup: Lookup
) -> list[str]:
    """Add, and return, the variables that such a library may find by itself.

    They are its subclasses, any class that is named, and those in a formula such as "a > b"
    or after a "$".
    """
    defined = (upper.source.summary.defines for upper in notebook.cells[: cell.position])
    classes = sorted({name for each in defined for name in each if "" not in each[name]})
    found = [
        name for name in classes if lookup(name).libraries & unknown or name in prediction.words
    ]
    texts = _texts(cell, map(lookup, cell.source.names.reads))
    conditions = [*filter(_COMPARISON.search, cell.source.summary.strings)]
    conditions += filter(_FORMULA.match, texts)
    conditions += re.findall(r"\$\w+", " ".join(cell.source.summary.strings))
    words = sorted(set(IDENTIFIER.findall(" ".join(conditions))))
    found += [word for word in words if nearest(notebook.index.givers(variable(word)), cell)]
    prediction.globals_read.update(found)
    bases = {library for name in cell.source.bases for library in lookup(name).libraries}
    prediction.registers = bases & unknown
    return found


def add_callbacks(
    prediction: Prediction,
    cell: Cell,
    notebook: Notebook,
    above: Iterable[Prediction],
    lookup: Lookup,
) -> list[str]:
    """Add, and return, the containers of the functions that cells above may have left with it.

    Any call may lead to those, and one such as `schedule.run_all()` is there to.
    """
    if cell.is_kept or cell.each or not cell.source.summary.calls:
        return []
    unknown, names = set(unknown_among(prediction.libraries)), set[str]()
    for upper, theirs in zip(notebook.cells, above, strict=False):
        if upper.source.summary.defines and not unknown.isdisjoint(theirs.libraries):
            names |= upper.source.names.nested
    given = (name for name in sorted(names) if nearest(notebook.index.givers(variable(name)), cell))
    infos = {name: lookup(name) for name in given}
    found = [
        name
        for name, info in infos.items()
        if info.kind in ("flat", "data", "unknown") and not (info.imported or info.defined)
    ]
    prediction.globals_read.update(found)
    prediction.access.may_write.update(map(variable, found))
    return found


def _texts(cell: Cell, infos: Iterable[ValueInfo]) -> Iterator[str]:
    """Yield the strings in a cell's code and in its small inputs."""
    yield from cell.source.summary.strings
    for value in (info.value for info in infos if info.kind in ("fixed", "flat")):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        parts = parts if isinstance(parts, list | tuple | set) else [parts]
        yield from (part for part in parts if isinstance(part, str))


def add_files_named_above(
    prediction: Prediction,
    cell: Cell,
    above: Callable[[], Iterable[Prediction]],
    unknown: set[str],
    infos: dict[str, ValueInfo],
) -> None:
    """An object may have been given its file when it was made."""
    calls = [call for call in cell.source.summary.calls if finishes_a_file(call)]
    receivers = (infos.get(link.root, UNKNOWN) for call in calls for link in call.receiver)
    is_undecided = any(info.kind == "unknown" and not info.imported for info in receivers)
    for theirs in above() if unknown or calls else ():
        written = {path for path, may_write in theirs.suspects.items() if may_write}
        if not unknown.isdisjoint(theirs.libraries):
            prediction.suspects |= dict.fromkeys(written, True)
        if calls and (is_undecided or not prediction.libraries.isdisjoint(theirs.libraries)):
            prediction.access.may_write.update(map(file, written | theirs.given_files))


def add_state(
    prediction: CellPrediction, cell: Cell, unknown: set[str], infos: Collection[ValueInfo]
) -> None:
    """Whatever uses an unknown library may change it, unless it only asks, or has a client ask."""
    source = cell.source
    if not (unknown and (source.summary.calls or source.names.reads)):
        return
    add_listed_files(prediction, _texts(cell, infos))
    services = {Resource(Kind.SERVICE, library) for library in unknown}
    # An operator on its objects may do anything, also one that `list(…)` applies.
    names = {call.name for call in source.summary.calls} - HARMLESS - {"list"}
    only_asks = names and not source.summary.stored_into and all(map(OUTSIDE_READ.fullmatch, names))
    is_read = only_asks or any("client" in info.traits for info in infos)
    (prediction.access.reads if is_read else prediction.access.may_write).update(services)
    prediction.acts_unseen = not is_read and bool(source.summary.calls)


def taker_of_process(prediction: Prediction, cell: Cell, infos: Iterable[ValueInfo]) -> str:
    """Return a module in use whose code may swap `sys.stdout` or the folder under other cells."""
    kinds = (i.value if isinstance(i.value, type) else type(i.value) for i in infos)
    modules = [base.__module__ for kind in kinds for base in kind.__mro__]
    modules += (dotted.rpartition(".")[0] for dotted in sorted(prediction.called))
    return takes_over(modules) if cell.source.summary.calls and not cell.each else ""


def add_hidden_seed(prediction: Prediction, above: Iterable[Prediction]) -> None:
    """An unknown library may pass a `seed=` on to NumPy, so the draws below follow this cell.

    Below a seed that is plain to see they do anyway.
    """
    if not any(NUMPY_RANDOM in theirs.seeds for theirs in above):
        prediction.access.binds.add(NUMPY_RANDOM)
        prediction.access.writes.add(NUMPY_RANDOM)
