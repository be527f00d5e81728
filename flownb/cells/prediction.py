"""Predicts what a cell will touch, from its source and from the versions above it."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from flownb.adapters import adapter
from flownb.analysis.effects import LOGS, Prediction, is_for_effect
from flownb.analysis.predictor import Lookup, predict_cell
from flownb.analysis.summary import IDENTIFIER, PART, RECEIVER
from flownb.cells import imports, unknown_libraries
from flownb.cells.cell import Cell, CellVersion, Each
from flownb.cells.cell_prediction import CellPrediction
from flownb.cells.index import family_above, nearest
from flownb.cells.notebook import Notebook
from flownb.engine.access import (
    DATABASE,
    FIGURES,
    FOLDERS,
    LOG,
    NUMPY_RANDOM,
    RANDOM,
    Kind,
    Resource,
    file,
    may_meet,
    of_kind,
    variable,
)
from flownb.engine.reasons import Code, code_of
from flownb.flow.version import Lost
from flownb.tracing.files import log_buffers, log_files
from flownb.tracing.pyplot import keeps_figures
from flownb.tracing.state import CONFIGURED, HELD, PATCHED, STREAMS
from flownb.values import libraries
from flownb.values.held import dotted_name, objects_at, objects_under
from flownb.values.info import UNKNOWN, ValueInfo

_IN_PLACE = (Kind.VARIABLE, Kind.GENERATOR, Kind.STATE, Kind.GLOBAL)


def predict(cell: Cell, notebook: Notebook) -> CellPrediction:
    if cell.prediction is None:
        cell.prediction = _predict(cell, notebook)
    return cell.prediction


def info_at(name: str, cell: Cell, notebook: Notebook) -> ValueInfo:
    """Return what is known of the value that a cell will find under a name."""
    index = notebook.index
    version = index.version(variable(name), cell)
    binder = nearest((other for other in index.binders(name) if not other.is_fresh), cell)
    if binder and (version is None or binder.position >= version.origin.cell.position):
        summary = binder.source.summary
        info = ValueInfo(imported=summary.imports.get(name, ""), defined=summary.defines.get(name))
        if not (info.imported or info.defined):  # it may be an object of any library that made it
            info.libraries.update(libraries.unknown_among(_predicted(binder, notebook).libraries))
        return info
    if version is None and not cell.name:
        version = notebook.namespace.published.get(name)
    if version is None or version.is_deleted:
        return UNKNOWN
    if not version.is_live and name in version.origin.cell.source.summary.imports:
        with suppress(Lost):  # only the value tells that it is `random.seed`, say
            version.get()
    return version.info


def _predicted(cell: Cell, notebook: Notebook) -> CellPrediction:
    """Predict from the top down, or a long chain of cells would exhaust the stack."""
    for upper in notebook.cells[: cell.position] if cell.prediction is None else ():
        predict(upper, notebook)
    return predict(cell, notebook)


def _predict(cell: Cell, notebook: Notebook) -> CellPrediction:
    source, names, prediction = cell.source, cell.source.names, CellPrediction()
    own = set(cell.each.target.names.binds) if cell.each else set()
    infos: dict[str, ValueInfo] = dict.fromkeys(own, UNKNOWN)

    def lookup(name: str) -> ValueInfo:
        if name not in infos:
            infos[name] = info_at(name, cell, notebook)
        return infos[name]

    def above() -> Iterator[CellPrediction]:
        return (predict(upper, notebook) for upper in notebook.cells[: cell.position])

    named = _named_in(cell, notebook, lookup)
    held = [*_read_by_libraries(cell, notebook), *_read_by_values(named, cell, notebook)]
    held += (buffers := _log_buffers(cell, notebook))
    held += _read_by_annotations(named, cell, notebook, lookup)
    freed = _freed(cell, notebook, lookup)
    prediction.frees = set(map(variable, freed))
    prediction.access.writes |= prediction.frees
    prediction.snapshot = Code.FREES(freed[0]) if freed else None
    reads = list(dict.fromkeys([*named, *held, *freed]))
    prediction.globals_read.update(held)
    prediction.access.may_write.update(map(variable, buffers))
    predict_cell(prediction, source.summary, reads, lookup, notebook.namespace.values)
    reads += _read_through_code(cell, notebook, prediction, lookup)
    if prediction.runs_sql:
        tables = _read_by_sql(cell, notebook, prediction, lookup, reads)
        prediction.globals_read.update(tables)
        prediction.libraries |= {library for name in tables for library in lookup(name).libraries}
        reads += tables
    if code_of(prediction.snapshot) is Code.READS_CLOCK:
        prediction.libraries.update(*(p.libraries & libraries.FAKE_THE_CLOCK for p in above()))
    if unknown := set(libraries.unknown_among(prediction.libraries)):
        reads += unknown_libraries.add_look_ups(prediction, cell, notebook, unknown, lookup)
        reads += unknown_libraries.add_callbacks(prediction, cell, notebook, above(), lookup)
    unknown_libraries.add_files_named_above(prediction, cell, above, unknown, infos)
    for top in source.packages - sys.modules.keys():
        if not find_spec(top) or libraries.is_local(top):  # a cell may write it
            prediction.access.reads.add(file(f"{top}.py"))
    if seeds := imports.seeds_of(cell, notebook).keys():
        prediction.access.binds |= seeds
        prediction.settings.add("import")  # so that it is made in each kernel
    if unknown and "seed" in source.summary.keywords and not (cell.is_kept or cell.each):
        unknown_libraries.add_hidden_seed(prediction, above())
    reads = [name for name in reads if name not in own]
    prediction.item_inputs = set(map(variable, reads))
    if cell.each:
        reads += _add_listing(prediction, cell, cell.each, notebook, lookup)

    if "stdin" in prediction.members and "sys" in prediction.libraries:
        prediction.settings.add("sys.stdin")  # reading moves it on, if a cell has put text there
    _add_held_objects(prediction, cell, notebook)
    is_log_reader = _add_tracked_state(prediction, notebook)
    opaque = source.opaque or (prediction.opaque and f"`{prediction.opaque}`")
    if opaque and cell.name:  # it depends on everything. For a plain cell, that is left open.
        bound = (name for upper in notebook.cells[: cell.position] for name in upper.bound_names)
        index = notebook.index
        reads += sorted({*bound, *(v.name for v in index.variables() if index.version(v, cell))})
    prediction.sees_all = bool(opaque)
    if opaque or names.star:
        prediction.alone = Code.UNANALYSABLE(opaque or "`import *`")
    elif prediction.library_changes:
        prediction.alone = Code.MAY_CHANGE_SETTING()
    elif prediction.asks:
        prediction.alone = Code.ASKS_ABOUT_PAST(prediction.asks)
    elif is_log_reader:
        prediction.alone = Code.READS_LOG()
    elif taker := unknown and unknown_libraries.taker_of_process(prediction, cell, infos.values()):
        prediction.alone = Code.TAKES_OVER(taker)

    _add_library_state(prediction, cell)
    unknown_libraries.add_state(prediction, cell, unknown, infos.values())
    prediction.inputs = dict.fromkeys(map(variable, [*reads, *cell.options.shared]))
    _add_mutations(prediction, cell, notebook)
    _complete_access(prediction, cell)
    _choose_namespace(prediction, cell, own)
    prediction.consulted = {*map(variable, infos), *prediction.inputs, RANDOM, NUMPY_RANDOM}
    return prediction


def _add_listing(
    prediction: CellPrediction, cell: Cell, each: Each, notebook: Notebook, lookup: Lookup
) -> list[str]:
    """Add what the expression after `--each` touches. Returns the variables that it reads."""
    names, access = each.collection.names.reads, prediction.access
    listing = prediction.listing = Prediction()
    predict_cell(listing, each.collection.summary, names, lookup, notebook.namespace.values)
    reads = [*names, *sorted(listing.globals_read)]
    if listing.runs_sql:
        reads += _read_by_sql(cell, notebook, listing, lookup, reads)
    prediction.globals_read |= listing.globals_read
    prediction.read_by_listing = listing.access.reads - access.reads
    access.reads |= listing.access.reads
    access.may_write.update(of_kind(Kind.GENERATOR, listing.access.changes))
    if not access.writes.isdisjoint(map(variable, each.target.names.binds)):  # it changes elements
        access.may_write.update(map(variable, names))
    return reads


def _read_by_sql(
    cell: Cell, notebook: Notebook, prediction: Prediction, lookup: Lookup, reads: list[str]
) -> list[str]:
    """Return the frames that a query may name. A task that names another starts over."""
    texts = (i.value for i in map(lookup, reads) if i.kind in ("fixed", "flat"))
    words = {
        *prediction.words,
        *cell.seen_in_sql,
        *IDENTIFIER.findall(" ".join(map(str, texts))),
    }
    for writer in (
        c for c in notebook.cells[: cell.position] if "register()" in c.source.summary.members
    ):
        words |= writer.source.summary.mentions  # the database keeps looking at what it is given
    calls = (call for call in cell.source.summary.calls if call.name in ("sql", "execute", "query"))
    is_literal = [
        type(part) is str and part != "*" for call in calls for part in call.texts.get(0, ())
    ]
    if not (cell.name or (is_literal and all(is_literal))):  # a plain cell cannot start over
        words |= {name for upper in notebook.cells[: cell.position] for name in upper.bound_names}
    given = (word for word in sorted(words) if nearest(notebook.index.givers(variable(word)), cell))
    return [name for name in given if may_be_table(lookup(name))]


def may_be_table(info: ValueInfo) -> bool:
    is_code = bool(info.imported or info.defined)
    is_data = info.kind in ("frame", "array", "unknown") or "handle" in info.traits
    holds_columns = info.kind in ("data", "client") and bool(info.libraries & {"numpy", "pyarrow"})
    return not is_code and (is_data or holds_columns)


def _add_library_state(prediction: CellPrediction, cell: Cell) -> None:
    """Any use of a library whose state is watched may change that, as may a magic."""
    reached = prediction.libraries
    if prediction.sees_all and cell.source.summary.words & {"duckdb", "sql"}:
        reached |= {"duckdb"} if "duckdb" in sys.modules or "duckdb" in cell.source.text else set()
    if cell.source.summary.calls or cell.source.names.reads:
        prediction.access.may_write.update(filter(None, (adapter(name).state for name in reached)))


def _freed(cell: Cell, notebook: Notebook, lookup: Lookup) -> list[str]:
    """Return the variables that the cell deletes or assigns, whose objects' end could be seen."""
    if not notebook.index.sees_freeing or cell.each:
        return []
    infos = {name: lookup(name) for name in cell.bound_names}
    return [name for name, info in infos.items() if info.kind == "object" and info.definitions]


def _add_held_objects(prediction: Prediction, cell: Cell, notebook: Notebook) -> None:
    """Add the objects of libraries that the cell changes through a variable."""
    if not (cell.source.summary.uses or prediction.access.changes or prediction.called):
        return
    for resource in of_kind(Kind.VARIABLE, prediction.access.changes):
        uses = cell.source.summary.uses.get(resource.name, ())
        is_meant = resource in prediction.access.writes or any(
            use.place == RECEIVER and (use.call is None or is_for_effect(use.call)) for use in uses
        )
        version = notebook.index.version(resource, cell) if is_meant else None
        for each in family_above([version], cell) if version else ():
            if each.home:
                with suppress(Lost):
                    prediction.held[each.home] = each.get()
    summary = cell.source.summary
    for name, uses in summary.uses.items():  # a variable that the cell itself has given one
        calls = (use.call for use in uses if use.place == RECEIVER and use.link.relation == PART)
        if any(call and call.chain[:1] != (name,) and is_for_effect(call) for call in calls):
            root = summary.imports.get(name) or dotted_name(info_at(name, cell, notebook).value)
            prediction.held |= objects_under(root, summary.attributes.get(name, ()))
    # One that a cell above has changed may since hold the like of a generator.
    setters = (c.result for c in notebook.index.setters if c.position < cell.position)
    if changed := {
        r.name for result in setters if result for r in result.outputs if r.owner == HELD
    }:
        reached = objects_at(prediction.called).items()
        prediction.held |= {home: each for home, each in reached if str(id(each)) in changed}


def _add_tracked_state(prediction: CellPrediction, notebook: Notebook) -> bool:
    """Add a log once some cell reads its file, and a module's cache once one changes a result.

    Returns whether this cell reads the log.
    """
    index = notebook.index
    if not (prediction.members or prediction.libraries or prediction.caches):
        return False
    read = [r.name for r in of_kind(Kind.FILE, prediction.access.reads) if "*" not in r.name]
    index.logs.update(log for log in prediction.logs if "*" not in log)
    logs = [os.path.basename(log) for log in (*index.logs, *log_files())] if read else []
    reads_log = any(may_meet(path, log) for path in read for log in logs)
    changed = {cache_of(f) for f in prediction.changed_caches if f.__module__ != "__main__"}
    if new := (changed | {LOG} if reads_log else changed) - index.tracked:
        index.tracked |= new
        notebook.forget_predictions()
        notebook.edits += 1  # so that a run looks again at the cells that have ended
    used = set(map(cache_of, prediction.caches))
    if reads_log or "logging" in prediction.libraries or prediction.members & LOGS - {"log()"}:
        used.add(LOG)
    prediction.tracked = used & index.tracked
    prediction.access.writes |= prediction.tracked
    return reads_log


def cache_of(function: Any) -> Resource:
    return Resource(Kind.STATE, f"the cache of {function.__module__}.{function.__name__}")


def _named_in(cell: Cell, notebook: Notebook, lookup: Lookup) -> list[str]:
    """Return the variables that the cell's own text names, in code or in a string."""
    source, index = cell.source, notebook.index
    reads = [*source.names.reads, *sorted(source.summary.quoted - source.names.sure)]
    if any(call.name in ("query", "eval") for call in source.summary.calls):
        # The text of a query may be in a variable.
        texts = (repr(i.value) for i in map(lookup, reads) if i.kind in ("fixed", "flat"))
        reads += re.findall(r"@([^\W\d]\w*)", " ".join(texts))
    if source.opaque:  # a magic's code is text, so any word in it may be a name
        words = IDENTIFIER.findall(source.text)
        reads += [
            w for w in words if index.givers(variable(w)) or w in notebook.namespace.published
        ]
    return list(dict.fromkeys(reads))


def patchers_above(cell: Cell, notebook: Notebook) -> list[Cell]:
    """Return the cells above that have changed a library in a way that cannot be read back."""
    above = (setter for setter in notebook.index.setters if setter.position < cell.position)
    return [c for c in above if c.result and c.result.outputs.keys() & {PATCHED, CONFIGURED}]


def _read_by_libraries(cell: Cell, notebook: Notebook) -> list[str]:
    """Return the globals of the code that cells above have left with a library."""
    names: set[str] = set()
    if notebook.index.setters and cell.source.uses_anything:
        for patcher in patchers_above(cell, notebook):
            theirs = predict(patcher, notebook)
            if theirs.leaves_code or (patcher.result and PATCHED in patcher.result.outputs):
                names |= patcher.source.names.nested | theirs.globals_read
    return sorted(name for name in names if notebook.index.givers(variable(name)))


def _read_by_values(names: list[str], cell: Cell, notebook: Notebook) -> list[str]:
    """Return the globals of the code that may be hidden inside these variables."""
    found: set[str] = set()
    todo = [v for name in names if (v := notebook.index.version(variable(name), cell))]
    seen = set()
    for version in todo:  # grows
        result = version.origin
        if (
            result not in seen
            and result.source
            and result.cell.position < cell.position  # it may have been moved since
            and version.resource.is_variable
            and version.info.hides_code
        ):
            seen.add(result)
            found |= lasting_reads(result.cell, notebook)
            if libraries.unknown_among(version.info.libraries):  # it may call their methods
                found.update(r.name for r in result.mutated if r.is_variable)
            todo += filter(None, result.inputs.values())
    return sorted(name for name in found if notebook.index.givers(variable(name)))


def _log_buffers(cell: Cell, notebook: Notebook) -> list[str]:
    """Return the variables that hold a buffer to which the cell's logging or printing may add."""
    index, summary = notebook.index, cell.source.summary
    if not summary.calls:
        return []
    streams = ((index.version(stream, cell), index.base.outputs.get(stream)) for stream in STREAMS)
    is_diverted = any(now and usual and now.peek() is not usual.peek() for now, usual in streams)
    logs = not summary.members.isdisjoint(LOGS) and log_buffers()
    if not (logs or is_diverted):
        return []
    visible = (index.version(resource, cell) for resource in index.variables())
    return [v.name for v in visible if v and v.is_log]


def _read_by_annotations(
    names: list[str], cell: Cell, notebook: Notebook, lookup: Lookup
) -> list[str]:
    """Return the names in quoted annotations that are looked up only when this cell asks."""
    asks = "get_type_hints()" in cell.source.summary.members
    definitions = (d for name in names for d in lookup(name).definitions if d)
    # pydantic asks for those of a model that it could not complete when the model was defined.
    pending = (d for d in definitions if asks or vars(d).get("__pydantic_complete__") is False)
    hints = (hint for d in pending for hint in getattr(d, "__annotations__", {}).values())
    words = {word for hint in hints for word in IDENTIFIER.findall(repr(hint))}
    return sorted(word for word in words if notebook.index.givers(variable(word)))


def lasting_reads(cell: Cell, notebook: Notebook) -> set[str]:
    """Return the globals that the functions which a cell makes or uses may look up later."""
    names = cell.source.names
    return predict(cell, notebook).globals_read | (names.nested if names.lasting else set())


def _read_through_code(
    cell: Cell, notebook: Notebook, prediction: Prediction, lookup: Lookup
) -> list[str]:
    """Return the variables that its functions, classes and pickles look up."""
    names = cell.source.names
    # A global that the cell assigns before it touches any function is not read from above.
    holders = [
        b for name, b in names.reads.items() if lookup(name).definitions or lookup(name).defined
    ]
    already = frozenset.intersection(*holders) if holders else frozenset(names.sure)
    reads = sorted((prediction.globals_read | prediction.globals_bound) - already)
    # A pickle names its classes and functions, and looks for them in the namespace.
    if prediction.pickles or "__subclasses__()" in prediction.members:
        upper = [c.source for c in notebook.cells[: cell.position] if c.source.summary.defines]
        classes = {name for source in upper for name in source.summary.defines}
        if prediction.pickles:  # and what their code looks up
            looked_up = {name for source in upper for name in source.names.nested}
            bound = {
                name for other in notebook.cells[: cell.position] for name in other.bound_names
            }
            made = (name for name in bound if lookup(name).kind == "definition")  # by `namedtuple`
            classes.update(name for name in made if lookup(name).definitions)
            classes |= {name for name in looked_up if notebook.index.givers(variable(name))}
        reads += sorted(classes - names.sure)
        prediction.globals_read |= classes
    return reads


def _add_mutations(prediction: CellPrediction, cell: Cell, notebook: Notebook) -> None:
    """Add the changes in place that no source shows: seen before, or made through a handle."""
    access, inputs, result = prediction.access, prediction.inputs, cell.result
    for changes in (access.writes, access.may_write):
        changes -= {resource for resource in changes if resource.is_variable} - inputs.keys()
    found = cell.seen_mutating | set(map(variable, cell.options.shared))
    if result:
        found |= result.mutated & inputs.keys()
    for resource in list(inputs):
        if (version := notebook.index.version(resource, cell)) is None:
            continue
        if version.in_flight and version.info.traits.keys() & {"worker", "signal"}:
            # It may wait for the threads, and then their changes count as its own.
            inputs |= dict.fromkeys(version.in_flight)
            found.update(version.in_flight)
        if resource in access.changes:
            imported = version.origin.cell.source.summary.imports.get(resource.name, "")
            module, _, name = imported.rpartition(".")
            if module and libraries.is_local(module):  # whose functions know it by that name
                access.may_write.add(Resource(Kind.GLOBAL, name, module))
        prediction.open_files |= version.open_files
        if "handle" in version.info.traits:  # a lazy query reads its files when it is used
            access.reads.update(file(path) for _, path in version.origin.trace.reads)
        if not prediction.changes_values_of.isdisjoint(
            version.info.libraries
        ) and version.info.kind in ("object", "data"):
            access.may_write.add(resource)
        is_counted = version.is_marker and "cache" in version.info.traits
        is_counted |= resource.name in cell.source.bases and keeps_subclasses(version)
        if (
            is_counted
            or version.open_files
            or (version.in_memory_database and DATABASE in access.writes)
        ):
            found.add(resource)
    access.writes |= (found - access.may_write) | set(map(file, prediction.open_files))
    if prediction.may_sample and not prediction.libraries.isdisjoint(libraries.MAY_DRAW_FROM_NUMPY):
        access.may_write.add(NUMPY_RANDOM)
    if prediction.plots and keeps_figures():
        access.writes.add(FIGURES)
    prediction.mutates = {resource for resource in access.changes if resource.kind in _IN_PLACE}


def keeps_subclasses(version: CellVersion) -> bool:
    """Whether deriving from a class changes it in a way that no hash shows, as with an ORM's."""
    maker = libraries.library_of(type(version.info.value))
    is_imported = version.name in version.origin.cell.source.summary.imports
    is_own = maker and not (is_imported or libraries.is_self_contained(maker))
    return version.info.kind == "definition" and bool(version.is_marker or is_own)


def _complete_access(prediction: CellPrediction, cell: Cell) -> None:
    """Add the cell's variables. Those that it binds itself are found through the index."""
    access = prediction.access
    access.binds |= set(map(variable, prediction.globals_bound))
    access.exclusive = prediction.alone is not None
    if access.of_kind(Kind.FILE) and FOLDERS not in access.binds:
        access.reads.add(FOLDERS)
    guards = cell.source.names.guards
    prediction.only_binds = not (access.reads or access.changes or access.binds or guards)
    prediction.only_binds &= not access.exclusive
    access.reads |= prediction.inputs.keys()
    access.checks = set(prediction.inputs) if guards else set()
    prediction.outputs = {*map(variable, cell.bound_names), *(access.binds - {FOLDERS})}
    prediction.outputs |= cell.result.outputs.keys() if cell.result else set()


def _choose_namespace(prediction: CellPrediction, cell: Cell, own: set[str]) -> None:
    """A cell has a namespace of its own, unless code that outlasts it must find its names."""
    names, bound = cell.source.names, prediction.globals_bound
    by_functions = prediction.globals_read | bound
    assigns_one = not prediction.outputs.isdisjoint(map(variable, by_functions))
    needs_real = names.lasting or names.star or prediction.sees_all or bound or assigns_one
    prediction.private = bool(cell.each) or not (needs_real or cell.options.shared)
    if prediction.private and not cell.options.shared:
        prediction.namespace = by_functions - own
    else:
        prediction.namespace = by_functions | names.nested
