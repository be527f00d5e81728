"""Whether a cell's result follows from the results above it.

This compares what the cell read with what the index now gives it. It does no I/O: time, packages
and files that changed from outside are the business of `cache.rules`.
"""

import os
from collections.abc import Iterable
from typing import NamedTuple

from flownb.cells.cell import Cell, CellVersion, Result
from flownb.cells.index import VersionIndex
from flownb.engine.access import Kind, Resource
from flownb.engine.reasons import Code, Reason
from flownb.flow.version import family
from flownb.tracing.files import FOLDER, MISSING, PRESENT, STATUS, matches, same


class Violation(NamedTuple):
    """A resource that the cell did not find as it would have, going from top to bottom."""

    resource: Resource
    writer: Cell | None  # the cell above whose doing it missed
    new_alias: bool = False

    def reason(self, shown: str) -> Reason:
        if self.new_alias:
            return Code.NEW_ALIAS(shown)
        return (Code.FILE_CHANGED if self.resource.kind is Kind.FILE else Code.INPUT_CHANGED)(shown)


def validate(
    result: Result, index: VersionIndex, reads: Iterable[Resource] = ()
) -> Violation | None:
    """Return the first violation. `reads` are inputs that the cell is now predicted to have.

    A valid result is pointed at the equal versions that have taken the place of its inputs.
    """
    cell, moved = result.cell, {}
    for resource in sorted({*result.inputs, *reads}):
        old, new = result.inputs.get(resource), index.version(resource, cell)
        if old is None and new and new.origin is index.base and resource.kind is Kind.SETTING:
            continue  # what a setting was at first is noted only once some cell changes it
        if old is not new and not cell.shares(resource):
            index.link()
            if not (old and new and old.equals(new)) or _needs_identity(result, old, new):
                return Violation(resource, new.origin.cell if new else None)
            moved[resource] = new
    if result.mutated:
        aliases = index.relatives(result.mutated, cell)
        if missed := min(aliases.keys() - result.inputs.keys(), default=None):
            return Violation(missed, aliases[missed].origin.cell, new_alias=True)
    result.inputs |= moved
    return validate_files(result, index)


def _needs_identity(result: Result, old: CellVersion, new: CellVersion) -> bool:
    """Whether it matters which objects an input has, so that an equal one will not do."""
    if old.resource in result.mutated and len(result.mutated) > 1:
        return True
    if any(ancestor in old.group for v in result.outputs.values() for ancestor in v.ancestors()):
        return True
    # Another input may have shared its objects, or may do so now.
    others = {version for version in result.inputs.values() if version is not old}
    linked = (v for v in (old, new) if v.links or any(member.children for member in v.group))
    return any(not others.isdisjoint(family([version], _shares_objects)) for version in linked)


def _shares_objects(version: CellVersion) -> bool:
    """Whether it has more in common with its family than classes and functions."""
    children = version.children or ()
    return bool(version.parents or version.siblings) or any(
        version in c.parents.values() for c in children
    )


def validate_files(result: Result, index: VersionIndex) -> Violation | None:
    """Return the first file that the cell used before a cell above had finished with it."""
    cell, trace = result.cell, result.trace
    for (how, path), seen in trace.reads.items():
        for written in index.files_in(path) if how.startswith("list") else [path]:
            upper = index.file_writer(written, cell)
            if upper and _missed_write(result, how, seen, written, upper):
                return Violation(Resource(Kind.FILE, written), upper.cell)
    for path, left in trace.writes.items():
        upper = index.file_writer(path, cell)
        if upper is None or upper.finished <= result.started:
            continue
        if path in trace.appends:
            is_lost = index.is_rewritten(path, cell)
        else:
            last = index.file_writer(path, None)
            is_last = last is None or last.cell.position <= cell.position
            overlapped = upper.started < result.finished and left != FOLDER
            is_lost = is_last and (overlapped or not same(left, upper.trace.writes[path]))
        if is_lost:
            return Violation(Resource(Kind.FILE, path), upper.cell)
    return None


def _missed_write(result: Result, how: str, seen: str, path: str, upper: Result) -> bool:
    left, came_later = upper.trace.writes[path], upper.finished > result.started
    if how == "read":
        # A large file or a log is known by its times, which differ for the same content.
        comparable = "~" not in seen + left and left != PRESENT and path not in upper.trace.appends
        # A cell that ran in order saw what was there to be seen, whoever had left it so.
        return not same(seen, left) and (came_later or (comparable and not result.in_order))
    if how in STATUS:
        return came_later
    presence = left if left in (MISSING, FOLDER) else PRESENT
    if how == "test":
        return seen != presence and (came_later or not result.in_order)
    is_listed = matches(os.path.basename(path), how.partition(" ")[2], left == FOLDER)
    return came_later and is_listed and upper.trace.before.get(path) != presence
