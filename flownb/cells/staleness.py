"""Why the result that a cell has in memory will not do, as far as the notebook can tell."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator

from flownb.cells import markers
from flownb.cells.cell import Cell, Result
from flownb.cells.dependencies import Need, dependencies
from flownb.cells.index import VersionIndex
from flownb.cells.input_guard import DRIVERS, InputGuard
from flownb.cells.keys import modules_digest
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import predict
from flownb.cells.process_state import settings_digest
from flownb.cells.validation import Violation, validate
from flownb.engine.access import DATABASE, Kind, Resource, may_meet, of_kind
from flownb.engine.reasons import Code, Reason, code_of
from flownb.tracing import files
from flownb.tracing.module_globals import loads_of_modules
from flownb.tracing.trace import Trace, digest_if_set_to
from flownb.values import libraries

_SENDS = re.compile(r"(post|publish|send|upload)\w*\(")


def stale_reason(cell: Cell, notebook: Notebook) -> Reason | None:
    if cell.must_run or cell.result is None:
        return cell.must_run or (Code.NEW_OR_EDITED() if cell.is_implicit else Code.NEW())
    return outdated(cell.result, notebook)


def outdated(result: Result, notebook: Notebook) -> Reason | None:
    """Return why a result does not follow from its cell's code and from the cells above."""
    cell = result.cell
    if not has_same_code(result):
        is_as_typed = not cell.name and result.source and result.source.text == cell.source.text
        return Code.CHANGED(Code.PART_PARAMETER() if is_as_typed else Code.PART_CODE())
    reads = predict(cell, notebook).inputs if cell.name else ()
    if violation := validate(result, notebook.index, reads):
        return learn(cell, violation)
    if reason := markers.missed(result, notebook.index) or missed_state(result, notebook):
        return reason
    if cell.name and result.settings != settings_digest(cell, notebook):
        return Code.CHANGED(Code.PART_SETTINGS())
    if cell.name and result.trace.snapshot and (reason := _overtaken_in_library(result, notebook)):
        return reason
    if cell.name and result.trace.snapshot and _was_written_since(result, notebook):
        return Code.WRITTEN_ABOVE()
    for name, seen in result.trace.environ.items():
        version = notebook.index.version(Resource(Kind.SETTING, name, "os.environ"), cell)
        is_newer = version and version.origin.finished > result.started
        if version and is_newer and digest_if_set_to(version.peek()) != seen:
            return Code.ENVIRONMENT_VARIABLE_CHANGED(name)
    return None


def missed_state(result: Result, notebook: Notebook) -> Reason | None:
    """Return why a result will not do, if it was made before a log or a cache came to matter."""
    if not notebook.index.tracked or result.trace.external:
        return None
    missing = predict(result.cell, notebook).tracked - result.outputs.keys()
    return Code.STATE_MATTERS(min(missing).name) if missing else None


def _was_written_since(result: Result, notebook: Notebook) -> bool:
    cell = result.cell
    above = (upper.result for upper in notebook.cells[: cell.position] if upper.result)
    is_possible = any(other.created > result.created and other.trace.external for other in above)
    return is_possible and not cell.is_kept and result.created < last_write_above(cell, notebook)


def last_write_above(cell: Cell, notebook: Notebook) -> float:
    """Return when the last of the cells that this one follows had its effect outside."""
    if not ((services := predict(cell, notebook).services) or cell.options.after):
        return 0.0
    ahead = (
        edge.cell.result
        for edge in dependencies(cell, notebook, lambda other: True)
        if edge.need is Need.EFFECT
        or not predict(edge.cell, notebook).access.writes.isdisjoint(services)
    )
    return max(
        (result.created for result in ahead if result and result.trace.external), default=0.0
    )


def _overtaken_in_library(result: Result, notebook: Notebook) -> Reason | None:
    """An unknown library may hold what no digest shows, so what rests on it follows every change.

    That is unless the result reached outside or is kept, and so is not to be repeated lightly.
    """
    cell = result.cell
    unknown = libraries.unknown_among(predict(cell, notebook).libraries)
    if not unknown or cell.is_kept or result.trace.was_seen_outside:
        return None
    inside = _in_process(cell, notebook) if result.finished and not cell.each else set()
    if result.trace.external and not (
        inside and inside.issuperset(predict(cell, notebook).services)
    ):
        return None
    givers = {v.origin.cell for r in result.inputs if (v := notebook.index.version(r, cell))}
    for upper in notebook.cells[: cell.position]:
        if upper.result and upper.result.finished > max(result.started, cell.executed_at):
            if any(resource.owner == "os.environ" for resource in upper.result.outputs):
                return Code.LIBRARY_USED_ABOVE(upper.label, unknown[0])  # its reads are not traced
            theirs = predict(upper, notebook)
            reached = {*theirs.libraries, *upper.result.facts.get("packages", ())}
            for library in reached.intersection(unknown):
                is_changed = Resource(Kind.SERVICE, library) in theirs.access.changes
                if upper in givers or is_changed or upper.result.mutated:
                    return Code.LIBRARY_USED_ABOVE(upper.label, library)
    return None


def learn(cell: Cell, violation: Violation) -> Reason:
    """Remember an order that only a file shows. Returns the violation as a reason."""
    if violation.resource.kind is not Kind.FILE:
        return violation.reason(str(violation.resource))
    shown = files.shown(violation.resource.name)
    if violation.writer:
        cell.follows[violation.writer] = Code.WROTE_FILE(shown)
    return violation.reason(shown)


def has_same_code(result: Result) -> bool:
    cell = result.cell
    if cell.name:
        return result.code == cell.code
    return (
        result.source is cell.source or getattr(result.source, "digest", "") == cell.source.digest
    )


def rewritten_by_library(result: Result, notebook: Notebook) -> Reason | None:
    """Return a file that has changed, if a library above may since have written it unseen."""
    cell = result.cell
    above = notebook.cells[: cell.position] if result.trace.reads else ()
    since = (c for c in above if c.result and c.result.finished > result.started)
    if any(predict(upper, notebook).acts_unseen for upper in since):
        return result.trace.changed_file(LeftByLowerCell(cell, notebook.index))
    return None


def changed_files(notebook: Notebook, among: Iterable[Cell] | None = None) -> dict[Cell, Reason]:
    """Return the results that rest on a file or a loaded module which is different now."""
    cells = notebook.cells if among is None else list(among)
    readers = ((c, c.result) for c in cells if c.result and c.result.trace.reads)
    reasons = ((c, r.trace.changed_file(LeftByLowerCell(c, notebook.index))) for c, r in readers)
    found = {cell: reason for cell, reason in reasons if reason}
    users = [cell.result for cell in cells if cell.name and cell.result and cell.result.modules]
    loads = loads_of_modules() if users else None
    for result in (result for result in users if result.module_loads != loads):
        if result.modules == modules_digest(result, notebook):
            result.module_loads = loads
        else:
            found[result.cell] = Code.MODULE_CHANGED()
    return found


def root_causes(notebook: Notebook, known: dict[Cell, Reason]) -> dict[Cell, Reason]:
    """Return the results that an edit has made stale, each with the first cause above it.

    It is quick enough to ask after any cell, as files and time are left to the `known` causes.
    """
    causes, awaited = dict(known), dict[Resource, Cell]()
    for cell in notebook.cells:
        result = cell.result
        if result is None and cell.name:  # a new task, which may come between two results
            prediction = predict(cell, notebook)
            awaited |= dict.fromkeys(prediction.outputs | prediction.access.writes, cell)
        if result is None or cell in causes:
            continue
        writers = (notebook.index.file_writer(path, cell) for _, path in result.trace.reads)
        origins = (version and version.origin for version in result.inputs.values())
        givers = [origin.cell for origin in (*origins, *writers) if origin]
        cause = next((causes[giver] for giver in givers if giver in causes), None)
        if awaited:
            new = (awaited[r] for r in result.inputs if r in awaited)
            cause = cause or next((Code.YET_TO_RUN(task.name) for task in new), None)
            awaited = {r: task for r, task in awaited.items() if r not in result.outputs}
        if cell.name and not has_same_code(result):
            cause = Code.EDITED(cell.name)
        elif (
            not cause
            and result.from_task
            and (
                result.trace.reads
                or any(notebook.index.version(r, cell) is not v for r, v in result.inputs.items())
            )
        ):
            cause = stale_reason(cell, notebook)
        if cause:
            causes[cell] = cause
    return causes


def outside_effect(cell: Cell, notebook: Notebook) -> Reason | None:
    """Return why a plain cell is not executed again without asking."""
    assert cell.result is not None
    trace = cell.result.trace
    if code_of(trace.external) is Code.APPENDS:
        return None if is_repeatable(trace, cell, notebook.index) else trace.external
    versions = (*cell.result.inputs.values(), *cell.result.outputs.values())
    in_memory = trace.in_memory or any(v and v.in_memory_database for v in versions)
    prediction = predict(cell, notebook)
    unknown = {Resource(Kind.SERVICE, n) for n in libraries.unknown_among(prediction.libraries)}
    harmless = ((unknown | {DATABASE}) - prediction.acts_on) | ({DATABASE} if in_memory else set())
    ran_here = cell.result.created >= notebook.created  # it may since have come from the store
    if ran_here:
        harmless |= _in_process(cell, notebook)
    services = [service for service in prediction.services if service not in harmless]
    is_presumed = in_memory or (unknown and ran_here)
    external = None if is_presumed and not (trace.was_seen_outside or services) else trace.external
    return external or (Code.USES(services[0].name) if services else None)


def _in_process(cell: Cell, notebook: Notebook) -> set[Resource]:
    """Return the cell's unknown libraries that have had no way out of this process."""
    prediction = predict(cell, notebook)
    if any(map(_SENDS.match, prediction.members)):
        return set()
    unknown = {*libraries.unknown_among(prediction.libraries)} - notebook.connected
    return {Resource(Kind.SERVICE, library) for library in unknown}


def stayed_in_process(attempt: InputGuard) -> bool:
    """Whether an attempt's effect outside was only presumed, and cannot have been one."""
    inside = _in_process(attempt.cell, attempt.notebook)
    variables = (v for r, v in attempt.inputs.items() if v and r.is_variable)
    clients = [
        v.in_memory_database for v in variables if v.in_memory_database or "client" in v.info.traits
    ]
    if all(clients) and (clients or attempt.trace.in_memory) and not DRIVERS & sys.modules.keys():
        inside.add(DATABASE)
    services = attempt.prediction.services
    return bool(services) and inside.issuperset(services) and not attempt.trace.was_seen_outside


def is_repeatable(trace: Trace, cell: Cell, index: VersionIndex) -> bool:
    """Whether a cell reached outside only by adding to files that a cell above starts afresh."""
    rewritten = (index.is_rewritten(path, cell) for path in trace.appends)
    return not trace.external or (bool(trace.appends) and all(rewritten))


def is_on_disk(path: str, state: str) -> bool:
    return files.same(files.content(path, state), state)


def has_read_old_files(function: object, notebook: Notebook) -> bool:
    """Whether a function's users have read content that is not on disk, and that no cell leaves."""
    results = [cell.result for cell in notebook.cells if cell.result]
    users = (r for r in results if r.trace.reads and function in predict(r.cell, notebook).caches)
    return any(
        not is_on_disk(path, seen)
        and not any(files.same(r.trace.writes.get(path, ""), seen) for r in results)
        for user in users
        for (how, path), seen in user.trace.reads.items()
        if how == "read"
    )


def lost_files(cell: Cell, earlier: Trace | None, notebook: Notebook) -> Iterator[tuple[Cell, str]]:
    """Yield each file that a cell may use and that is not as its writer above left it.

    The disk holds one version of a file, so only running that writer again brings it back.
    """
    index, prediction = notebook.index, predict(cell, notebook)
    access, removes = prediction.access, prediction.members & {"remove()", "unlink()"}
    patterns = [
        r.name for r in of_kind(Kind.FILE, access.reads | (access.writes if removes else set()))
    ]
    seen = {path for _, path in earlier.reads} | earlier.appends.keys() if earlier else set()
    if earlier and prediction.suspects:  # compiled code may have built on what it found there
        seen |= {p for p in earlier.writes if any(may_meet(p, s) for s in prediction.suspects)}
    if not (seen or access.of_kind(Kind.FILE) or of_kind(Kind.FOLDERS, access.binds)):
        return
    for path in index.files():
        if (upper := index.file_writer(path, cell)) is None:
            continue
        left = upper.trace.writes[path]
        if left == files.FOLDER:
            is_needed = True
        elif path in seen or any(may_meet(p, os.path.basename(path)) for p in patterns):
            exact = path in seen or any("*" not in pattern for pattern in patterns)
            is_needed = bool(exact or upper.cell.name) and index.is_rewritten(path, cell)
        else:
            is_needed = False
        if is_needed and not is_on_disk(path, left):
            yield upper.cell, path


def cleared_folders(cell: Cell, notebook: Notebook) -> Iterator[str]:
    """Yield each folder, with a last separator, that a cell above removes with all in it."""
    for upper in notebook.index.clearers:
        if upper.result and upper.position < cell.position:
            yield from (os.path.join(path, "") for path in upper.result.trace.cleared)


class LeftByLowerCell:
    """The files whose state on disk says nothing about a cell, as a lower cell left them so."""

    def __init__(self, cell: Cell, index: VersionIndex) -> None:
        self._cell, self._index = cell, index

    def __contains__(self, path: object) -> bool:
        assert isinstance(path, str)
        for written in [path, *self._index.files_in(path)]:
            last = self._index.file_writer(written, None)
            if last and last.cell.position > self._cell.position:
                return is_on_disk(written, last.trace.writes[written])
        return False


def loose_ends(
    notebook: Notebook, flow: str, end: Cell | None, only_reused: Callable[[Cell], bool]
) -> Iterator[tuple[Cell, Reason | None]]:
    """Yield the cells without which a run would not end as it does top to bottom.

    With a reason, the cell must run again: its variable or file is the last, and is not there.
    """
    index = notebook.index
    for resource in index.variables():
        version = index.version(resource, end)
        if version is None or version.origin is index.base:
            continue
        cell, is_lost = version.origin.cell, not (version.is_live or version.is_deleted)
        follows_task = any(writer.name for writer in index.writers(resource))
        if cell.name or cell.section.flow != flow or not (is_lost or follows_task):
            continue
        if not outside_effect(cell, notebook):
            may_be_replaced = any(c.name and not c.result for c in notebook.cells[cell.position :])
            yield (
                cell,
                Code.CHANGE_UNDONE(resource.name) if is_lost and not may_be_replaced else None,
            )
    for path in index.files():
        last = index.file_writer(path, end)
        if last and last.cell.name and only_reused(last.cell):
            trace = last.trace
            if path not in trace.appends and not is_on_disk(path, trace.writes[path]):
                yield last.cell, Code.OUTPUT_CHANGED(files.shown(path))
