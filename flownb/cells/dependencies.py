"""Which cells above a cell it must wait for, and why."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import filterfalse
from operator import attrgetter

from flownb.analysis.summary import ELEMENT, MADE, PART, RECEIVER, SAME
from flownb.cells.cell import Cell
from flownb.cells.index import nearest
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import info_at, predict
from flownb.engine.access import (
    NUMPY_RANDOM,
    Access,
    Conflict,
    Hazard,
    Kind,
    Resource,
    conflicts,
    file,
    of_kind,
    variable,
)
from flownb.engine.reasons import Code, Reason
from flownb.values.info import acts_as

_CHANGEABLE = ("array", "data", "flat", "object")
_PREDICTION, _ONLY_BINDS = attrgetter("prediction"), attrgetter("prediction.only_binds")


class Need(IntEnum):
    """What a cell needs of the one that it follows."""

    ORDER = 0  # only not to disturb it
    EFFECT = 1
    VALUE = 2


@dataclass(frozen=True, slots=True)
class Dependency:
    cell: Cell
    need: Need
    reason: Reason
    carries: Sequence[Resource] = ()
    caution: bool = False  # it rests on a change that may not happen

    @property
    def label(self) -> str:
        """What its edge carries, as far as that is known."""
        return ", ".join(_shown(r) for r in self.carries if "*" not in r.name)

    @property
    def is_obvious(self) -> bool:
        return self.reason.code is Code.GIVES

    @property
    def goes_without_saying(self) -> bool:
        """A cell that runs alone says so with its lane."""
        return self.is_obvious or self.reason.code is Code.THIS_RUNS_ALONE

    @property
    def matters(self) -> bool:
        """Whether a run needs the other cell, as opposed to minding it if it is there."""
        return self.need is not Need.ORDER or not self.cell.is_fresh

    def sentence(self, *, advice: bool = False) -> Reason:
        said = Code.AFTER(self.cell.label, self.reason)
        if not (advice and self.caution):
            return said
        first = self.carries[0]
        if not (first.is_variable or first.kind is Kind.GLOBAL or first == NUMPY_RANDOM):
            return said
        return (
            Code.LIFT_BY_SEED(said)
            if first == NUMPY_RANDOM
            else Code.LIFT_BY_COPY(said, str(first))
        )


def dependencies(
    cell: Cell, notebook: Notebook, unfinished: Callable[[Cell], bool]
) -> list[Dependency]:
    """Return the `unfinished` cells that this one must follow."""
    prediction = predict(cell, notebook)
    found: dict[Cell, Dependency] = {}
    for upper, given in _givers(cell, notebook).items():
        if unfinished(upper):
            found[upper] = Dependency(upper, Need.VALUE, Code.GIVES(*map(str, given)), given)
    for name in cell.options.after:
        if unfinished(other := notebook.task(name, cell.section.flow)):
            found.setdefault(other, Dependency(other, Need.EFFECT, Code.TOLD_TO_FOLLOW()))
    for other, reason in cell.follows.items():
        if other.position < cell.position and unfinished(other):
            found.setdefault(other, Dependency(other, Need.EFFECT, reason))
    for other in notebook.index.setters:  # its new code may set less than its last result has
        is_due = other.name and other.position < cell.position and not other.is_fresh
        if is_due and cell.source.uses_anything and unfinished(other):
            reason = Code.OTHER_RUNS_ALONE(Code.MAY_CHANGE_SETTING())
            found.setdefault(other, Dependency(other, Need.EFFECT, reason))
    above = notebook.cells[: cell.position]
    if prediction.only_binds and _only_bind(above, notebook):
        return list(found.values())
    acting = [upper for upper in above if unfinished(upper) and _may_yet_act(upper, notebook)]
    mine = _with_aliases(cell, acting, notebook)
    for upper in acting:
        if upper in found or (prediction.only_binds and predict(upper, notebook).only_binds):
            continue
        candidates = (
            _explain(conflict, upper, cell, notebook)
            for conflict in conflicts(_as_seen(upper, notebook), mine)
        )
        if strongest := max(filter(None, candidates), key=lambda d: d.need, default=None):
            found[upper] = strongest
    for edge in _through_unseen_files(cell, [c for c in acting if c.name], notebook):
        found.setdefault(edge.cell, edge)
    return sorted(found.values(), key=lambda dependency: dependency.cell.position)


def _through_unseen_files(
    cell: Cell, tasks: list[Cell], notebook: Notebook
) -> Iterator[Dependency]:
    """An unknown library may read any file, and write any that no cell is seen to."""
    mine = predict(cell, notebook)
    read = set(of_kind(Kind.FILE, mine.access.reads))
    theirs = {upper: predict(upper, notebook) for upper in tasks if read or mine.acts_unseen}
    unwritten = sorted(read.difference(*(other.access.writes for other in theirs.values())))
    for upper, other in theirs.items():
        paths = unwritten if other.acts_unseen else []
        if mine.acts_unseen:
            paths = paths or sorted(of_kind(Kind.FILE, other.access.writes))
        if paths:
            yield Dependency(upper, Need.EFFECT, Code.MAY_WRITE_FILE(_shown(paths[0])), paths[:1])


def _only_bind(cells: list[Cell], notebook: Notebook) -> bool:
    # Every cell asks this of all above it, so the loops are kept out of Python.
    unpredicted = filterfalse(_PREDICTION, cells)
    return all(map(_ONLY_BINDS, filter(_PREDICTION, cells))) and all(
        predict(cell, notebook).only_binds for cell in unpredicted
    )


def needed(
    roots: Iterable[Cell], notebook: Notebook, skip: Callable[[Cell], bool] = lambda cell: False
) -> dict[Cell, list[Dependency]]:
    """Return these cells and all that they rest on, by position, each with its dependencies."""
    found: dict[Cell, list[Dependency]] = {}
    todo = list(roots)
    for cell in todo:
        if cell not in found:
            edges = dependencies(cell, notebook, lambda other: not skip(other))
            found[cell] = [edge for edge in edges if edge.matters]
            todo += [edge.cell for edge in found[cell]]
    return dict(sorted(found.items(), key=lambda pair: pair[0].position))


def with_suspects(
    found: dict[Cell, list[Dependency]], notebook: Notebook
) -> dict[Cell, list[Dependency]]:
    """Add the unverified cells that hand a call some value which these read further down.

    Such a call changed nothing last time, but may with other data, and only running it tells.
    """
    skip = notebook.verified.__contains__
    for upper in reversed(notebook.cells[: max((c.position for c in found), default=0)]):
        if upper in found or skip(upper) or not (upper.every_cell and _is_harmless(upper)):
            continue
        shared = notebook.index.relatives(_handed_over(upper, notebook), upper).keys()
        below = (predict(cell, notebook) for cell in found if cell.position > upper.position)
        if shared and any(not shared.isdisjoint(lower.inputs) for lower in below):
            found = found | needed([upper], notebook, skip)
    return dict(sorted(found.items(), key=lambda pair: pair[0].position))


def _is_harmless(cell: Cell) -> bool:
    """Whether it may be run again unasked."""
    return bool(cell.result and not (cell.result.trace.external or cell.result.trace.writes))


def _handed_over(cell: Cell, notebook: Notebook) -> Iterator[Resource]:
    for name, uses in cell.source.summary.uses.items():
        kind = acts_as(info_at(name, cell, notebook).kind)
        is_argument = any(use.place != RECEIVER for use in uses)
        if is_argument and kind in _CHANGEABLE and not predict(cell, notebook).plots:
            yield variable(name)


def _givers(cell: Cell, notebook: Notebook) -> dict[Cell, list[Resource]]:
    """Return the cells that give, or may give, each version that this one reads."""
    found: dict[Cell, list[Resource]] = {}
    prediction = predict(cell, notebook)
    state = sorted(resource for resource in prediction.mutates if not resource.is_variable)
    # What a value that has since been used up would look up is known only from the last result.
    seen = cell.result.inputs if cell.name and cell.result and cell.result.code == cell.code else ()
    for resource in dict.fromkeys([*prediction.inputs, *of_kind(Kind.VARIABLE, seen), *state]):
        candidates = notebook.index.givers(resource)
        while upper := nearest(candidates, cell):
            candidates.remove(upper)
            if upper.function and cell.source.calls(resource.name):
                continue
            found.setdefault(upper, []).append(resource)
            sure = {upper.name} if upper.each else upper.source.names.sure
            # One that changed the value in place has the one before among its own givers.
            result = upper.result
            mutated = result and resource in result.outputs and resource in result.inputs
            if result and mutated and resource.is_variable:  # not one that only may assign it
                mutated = resource in result.mutated or resource in predict(upper, notebook).inputs
            if mutated or (resource.is_variable and resource.name in sure):
                break
    for setter in (*notebook.index.setters, *notebook.index.module_writers):
        if setter.position < cell.position and not setter.name:
            found.setdefault(setter, [])
    return found


def _may_yet_act(cell: Cell, notebook: Notebook) -> bool:
    """A plain cell has had its effect, but would have another if it were executed again."""
    result = cell.result
    if cell.name or result is None or not cell.is_fresh:
        return True
    acts = result.trace.writes or cell.source.names.guards or predict(cell, notebook).mutates
    return bool(result.inputs and acts)


def _as_seen(cell: Cell, notebook: Notebook) -> Access:
    """Return a cell's predicted access, corrected by what its last result shows."""
    access, result = predict(cell, notebook).access, cell.result
    if result is None:
        return access
    may_write = access.may_write
    if not cell.name:  # what it only might have changed, it has been seen not to
        may_write = {
            r for r in may_write if r in result.mutated or _is_container(r, cell, notebook)
        }
    return replace(
        access, writes=access.writes | {*map(file, result.trace.writes)}, may_write=may_write
    )


def _is_container(resource: Resource, cell: Cell, notebook: Notebook) -> bool:
    """For these the source is a sure guide, as their methods are known."""
    kinds = ("flat", "data", "array", "unknown")
    return not resource.is_variable or info_at(resource.name, cell, notebook).kind in kinds


def _explain(conflict: Conflict, upper: Cell, cell: Cell, notebook: Notebook) -> Dependency | None:
    """Return the dependency that a conflict amounts to, if any."""
    hazard, resources = conflict
    kind = resources[0].kind if resources else None
    kind = Kind.SERVICE if kind is Kind.URL else kind
    has_had_effect = not upper.name and upper.is_fresh
    if hazard is Hazard.CHECK:
        return _on_check(resources, upper, cell, notebook)
    if hazard is Hazard.BIND and kind is not Kind.FOLDERS:
        return Dependency(upper, Need.VALUE, Code.ASSIGNS(str(resources[0])), resources[:1])
    if hazard is Hazard.WRITE and kind is Kind.FILE:
        first = min(resources, key=lambda resource: "*" in resource.name)
        return Dependency(upper, Need.EFFECT, Code.MAY_WRITE_FILE(_shown(first)), [first])
    if hazard is Hazard.WRITE and kind is not Kind.SERVICE:
        return _on_mutation(conflict, upper, cell, notebook)
    if has_had_effect:
        return None
    if hazard is Hazard.FIRST_EXCLUSIVE:
        why = predict(upper, notebook).alone or ""
        is_inert = not (cell.name or cell.source.uses_anything)
        return None if is_inert else Dependency(upper, Need.EFFECT, Code.OTHER_RUNS_ALONE(why))
    if hazard is Hazard.SECOND_EXCLUSIVE:
        return Dependency(
            upper, Need.ORDER, Code.THIS_RUNS_ALONE(predict(cell, notebook).alone or "")
        )
    if kind is Kind.FOLDERS:
        return Dependency(upper, Need.EFFECT, Code.MAKES_FOLDER())
    if kind is Kind.SERVICE and hazard is Hazard.WRITE:
        return Dependency(upper, Need.EFFECT, Code.MAY_WRITE_SERVICE(_shown(resources[0])))
    if kind is Kind.SERVICE:
        return Dependency(upper, Need.ORDER, Code.MAY_READ_SERVICE(_shown(resources[0])))
    if kind is Kind.FILE:
        return Dependency(upper, Need.ORDER, Code.MAY_READ_FILE(_shown(resources[0])))
    return _on_mutation(conflict, upper, cell, notebook)


def _on_mutation(
    conflict: Conflict, upper: Cell, cell: Cell, notebook: Notebook
) -> Dependency | None:
    unshared = (r for r in conflict.resources if not (upper.shares(r) and cell.shares(r)))
    resources = [r for r in unshared if not r.is_random or _is_seeded(r, upper, notebook)]
    if not resources:
        return None
    if conflict.hazard is Hazard.WRITE:
        sure = not predict(upper, notebook).access.writes.isdisjoint(resources)
        code = Code.MUTATES if sure else Code.MAY_MUTATE
        return Dependency(upper, Need.VALUE, code(*map(str, resources)), resources, not sure)
    mine = predict(cell, notebook)
    sure = not mine.access.writes.isdisjoint(mine.mutates)
    code = Code.READS_MUTATED if sure else Code.READS_MAYBE_MUTATED
    return Dependency(upper, Need.ORDER, code(str(resources[0])), resources[:1], not sure)


def _is_seeded(generator: Resource, at: Cell, notebook: Notebook) -> bool:
    """The global generators keep order only once a cell has seeded them."""
    seeders = (c for c in notebook.cells[: at.position + 1] if c.name and not c.is_fresh)
    return notebook.index.version(generator, at) is not None or any(
        generator in predict(seeder, notebook).outputs for seeder in seeders
    )


def _on_check(
    checked: list[Resource], upper: Cell, cell: Cell, notebook: Notebook
) -> Dependency | None:
    if not (cell.name or upper.name):
        return None
    index = notebook.index
    for resource in filter(predict(cell, notebook).inputs.__contains__, checked):
        version, info = index.version(resource, upper), info_at(resource.name, upper, notebook)
        exists = version or nearest(index.binders(resource.name), upper)
        is_data = info.kind not in ("module", "definition") and not info.imported
        if exists and is_data and version is index.version(resource, cell):
            return Dependency(upper, Need.EFFECT, Code.CHECKS(resource.name), [resource])
    return None


def _shown(resource: Resource) -> str:
    if resource.kind not in (Kind.FILE, Kind.URL):
        return str(resource)
    return "a file" if "*" in resource.name else os.path.basename(resource.name)


def _with_aliases(cell: Cell, acting: list[Cell], notebook: Notebook) -> Access:
    """Return a cell's access, with each name that may come to share an object with one of its."""
    prediction = predict(cell, notebook)
    access = prediction.access
    if not any(predict(other, notebook).mutates for other in [cell, *acting]):
        return access
    # Redoing a cell with outside effects is not safe, so it heeds even remote possibilities.
    wary = any(resource.kind in (Kind.SERVICE, Kind.URL, Kind.FILE) for resource in access.writes)
    edges: dict[Resource, set[Resource]] = {}
    for upper in acting:
        for one, other in _future_aliases(upper, notebook, wary):
            edges.setdefault(one, set()).add(other)
            edges.setdefault(other, set()).add(one)

    def closure(resources: Iterable[Resource]) -> set[Resource]:
        found: set[Resource] = set()
        fresh = set(resources)
        while fresh:
            found |= fresh
            linked = {other for resource in fresh for other in edges.get(resource, ())}
            fresh = (linked | notebook.index.relatives(fresh, cell).keys()) - found
        return found

    reads, may_write = closure(prediction.inputs), closure(prediction.mutates)
    return replace(access, reads=access.reads | reads, may_write=access.may_write | may_write)


def _future_aliases(
    cell: Cell, notebook: Notebook, wary: bool
) -> Iterator[tuple[Resource, Resource]]:
    inputs = predict(cell, notebook).inputs
    wary |= predict(cell, notebook).acts_unseen  # such a library may keep what it is given
    for name, links in cell.source.summary.derives.items():
        for root, relation, depth in links:
            likely = wary or not depth or relation == ELEMENT
            if not likely or root == name or variable(root) not in inputs:
                continue
            info = info_at(root, cell, notebook)
            reach = MADE if "cache" in info.traits else _SHARES.get(acts_as(info.kind), MADE - 1)
            if relation <= reach:
                yield variable(name), variable(root)


_NEVER = -1
_SHARES = {"frame": SAME, "flat": SAME, "array": PART} | dict.fromkeys(
    ("fixed", "module", "definition", "client", "signal"), _NEVER
)
