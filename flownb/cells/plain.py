"""A plain cell, which the kernel executes itself: what must happen before, and what it leaves."""

import ast
import re
import sys
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

from flownb.adapters import NAMES
from flownb.analysis.summary import RECEIVER
from flownb.cache.keys import Key
from flownb.cells import imports, keys, markers, process_state, watched_state
from flownb.cells.attempt import WRITING, mutated_in_use, pinned_by_both, pins_of
from flownb.cells.cell import Cell, CellEvent, CellVersion
from flownb.cells.dependencies import Dependency, Need, dependencies, needed
from flownb.cells.input_guard import MAX_HASHED_BY_PLAIN_CELL, InputGuard, is_mutable
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import predict
from flownb.cells.staleness import changed_files, has_same_code, outside_effect, stale_reason
from flownb.cells.work import CellWork
from flownb.engine.access import QUEUE, Kind, Resource, of_kind, variable
from flownb.engine.events import SUCCEEDED
from flownb.engine.reasons import Code, Reason
from flownb.engine.scheduler import OPEN
from flownb.flow.runnable import add_unseen_uses
from flownb.flow.version import Lost, Version, family
from flownb.tracing.state import PATCHED
from flownb.tracing.trace import Trace
from flownb.values import libraries
from flownb.values.info import NOTHING

MAX_WATCHED_BYTES, MAX_WATCHED_ELEMENTS = 1 << 26, 1000
_RUNS_THE_FLOW = re.compile(r"('flow', '|%flow +)(run|compare|sweep)")
_GIVES_WORK = ("add", "add_once", "retry", "resume")  # a queue's methods


def exposed_part(cell: Cell) -> Cell | None:
    """Return as much of a cell as tasks can affect. What follows a `%flow run` is that run's."""
    source = cell.source
    if not cell.name and "%flow" in source.text:
        running = (n for n, s in enumerate(source.body) if _RUNS_THE_FLOW.search(ast.unparse(s)))
        source = source.with_body(source.body[: next(running, None)])
        cell = replace(cell, source=source, prediction=None)
    return cell if source.uses_anything or source.names.binds or cell.name else None


def notice_changed_files(cell: Cell, notebook: Notebook) -> None:
    """Have the tasks that a plain cell rests on checked again, if a file of theirs has changed."""
    if any(t.result and (t.result.trace.reads or t.result.modules) for t in notebook.tasks):
        tasks = (other for other in needed([cell], notebook) if other.name and other is not cell)
        for task in changed_files(notebook, filter(attrgetter("is_fresh"), tasks)):
            notebook.apply(task, CellEvent.EXECUTED)


def to_pull(cell: Cell, notebook: Notebook) -> list[Cell]:
    """Return the cells that must have their turn before a plain one executes."""
    if not any(map(attrgetter("name"), notebook.cells)):
        return []
    edges = dependencies(cell, notebook, lambda other: other not in notebook.verified)
    roots = [edge.cell for edge in edges if _is_pulled(edge, notebook)]
    if roots:
        notebook.index.link()
    above = needed(roots, notebook, notebook.verified.__contains__)
    if any(not other.is_fresh or stale_reason(other, notebook) for other in above):
        return roots
    notebook.verified.update(above)
    for copy in notebook.index.detached(predict(cell, notebook).mutates, cell):
        copy.lose()
    hidden = process_state.hidden_state(predict(cell, notebook))
    for resource in (resource for resource in hidden if resource.owner):
        watched_state.notice_loss(resource, notebook.index.version(resource, cell), notebook.index)
    for resource in [*_inputs(cell, notebook), *hidden]:
        version = _version_for(resource, cell, notebook)
        if version is None or version.is_deleted:
            continue
        try:
            version.get()
        except Lost as lost:
            lacking = version if lost.version.retired else lost.version
            maker = lacking.origin.cell
            by_tasks = lacking.consumed_by_task or version.origin.from_task
            is_ours = by_tasks and lacking.origin is not notebook.index.base and maker.result
            if maker.name or (is_ours and not outside_effect(maker, notebook)):
                reason = Code.VALUE_NEEDED_BY_PLAIN_CELL(resource.name)
                notebook.apply(maker, CellEvent.INVALIDATED, reason)
                return [maker, version.origin.cell]
    return []


def _is_pulled(edge: Dependency, notebook: Notebook) -> bool:
    other = edge.cell
    # Looking at a queue or a database after a stop must not set its work going again.
    was_put_off = other.cut_short and not edge.carries
    # A task that wrote its file may rest on one that has been edited since.
    writes_file = edge.need is Need.EFFECT and other.name and of_kind(Kind.FILE, edge.carries)
    if edge.need is not Need.VALUE and ((other.is_fresh and not writes_file) or was_put_off):
        return False
    if other.name:
        return True
    follows_tasks = other.written or (other.result and other.result.from_task)
    return bool(follows_tasks) and not (other.result and outside_effect(other, notebook))


def lacking(cell: Cell, work: CellWork) -> list[Cell]:
    """Return the cells that a plain cell cannot do without, and that did not succeed in a run."""
    # A magic, such as `%debug` or `!pip install`, may be just what mends a failure.
    least = Need.VALUE if predict(cell, work.notebook).alone else Need.EFFECT
    edges = dependencies(cell, work.notebook, lambda c: work.state(c) not in ("", *SUCCEEDED))
    return [
        edge.cell
        for edge in edges
        if edge.need >= least
        and not edge.caution
        and (edge.need is Need.VALUE or not edge.cell.options.optional)
    ]


def in_flight(cell: Cell, work: CellWork) -> list[Cell]:
    """Return the unfinished cells of a background run that a plain cell must not overlap."""
    notebook = work.notebook
    prediction, mine = predict(cell, notebook), pins_of(cell, notebook)
    # A plain cell lives in the real namespace with all its names.
    mine |= {resource: notebook.index.version(resource, cell) for resource in prediction.inputs}
    mine |= dict.fromkeys(prediction.outputs, WRITING)
    edges = dependencies(cell, notebook, lambda other: work.state(other) in OPEN)
    found = {edge.cell: None for edge in edges}
    for other in list(work.nodes.of):
        if other.id == cell.id or work.state(other) not in OPEN:
            continue
        attempt = work.run.running.get(other)
        mutated = mutated_in_use(cell, other, notebook) or mutated_in_use(other, cell, notebook)
        if (
            pinned_by_both(mine, attempt.pins if attempt else pins_of(other, notebook))
            or (prediction.plots and predict(other, notebook).plots)
            or (mutated and not other.shares(mutated))
        ):
            found[other] = None
    return list(found)


def _inputs(cell: Cell, notebook: Notebook) -> list[Resource]:
    prediction, index = predict(cell, notebook), notebook.index
    resources = dict(prediction.inputs)
    if prediction.sees_all:
        resources |= dict.fromkeys(
            v for v in index.variables() if v.name not in notebook.namespace.values
        )
    if any(resource.is_variable for resource in prediction.mutates):
        index.link()
        resources |= dict.fromkeys(index.relatives(prediction.mutates, cell))
    return list(resources)


def _version_for(resource: Resource, cell: Cell, notebook: Notebook) -> CellVersion | None:
    """What only plain cells have touched is read as it stands, as in any notebook."""
    version = notebook.index.version(resource, cell)
    shown = notebook.namespace.published.get(resource.name)
    if version is None or shown is None:
        return version or shown
    is_a_tasks = version.origin.from_task or shown.origin.from_task
    is_older = shown.origin.finished < version.origin.finished  # a run has put it back
    return version if is_a_tasks or is_older or not shown.is_live else shown


class PlainAttempt(InputGuard):
    def __init__(self, cell: Cell, notebook: Notebook, trace: Trace) -> None:
        for name in imports.made_by(cell, notebook):
            with suppress(Exception):  # it stays as it was
                imports.load(name)
        super().__init__(cell, notebook)
        # If the cell calls nothing, all that happens is the doing of the modules that it imports.
        packages = set() if self.source.summary.calls else self.source.packages - sys.modules.keys()
        self._new_modules = list(filter(libraries.is_local, packages))
        self._generators = imports.generators() if self._new_modules else {}
        prediction, real = self.prediction, notebook.namespace.values
        for resource in _inputs(cell, notebook):
            notebook.adopt(resource.name)
            self._take(resource)
        key = keys.modules_key(cell, self.inputs.values(), notebook, importing=False)
        self._state = process_state.StateGuard(cell, keys.globals_in(key), notebook)
        # What only plain cells have set stays as it is, as in any notebook.
        follows_tasks = notebook.active is None and (
            notebook.has_run or cell in notebook.index.setters
        )
        if follows_tasks:
            process_state.install_in_kernel(cell, notebook)
        self._state.start(install=follows_tasks)
        # What it leaves may be known only by its making.
        if prediction.suspects or not NAMES.isdisjoint(prediction.libraries):
            trace.max_hashed, trace.snapshot = MAX_HASHED_BY_PLAIN_CELL, self._unsteadiness()
            add_unseen_uses(trace, prediction)
        self.start_trace(trace)
        reads = {resource.name for resource in prediction.inputs}
        writes = {resource.name for resource in prediction.outputs if resource.is_variable}
        notebook.namespace.busy = reads | writes
        self._set_aside: dict[str, Any] = {}
        self._perhaps_bound: set[str] = set()
        if not prediction.alone:
            # Taken out for a moment, so that assigning the very same object still shows.
            names = cell.source.names
            unread = (writes - reads - names.deletes - names.sure) & real.keys()
            # A thread may look for a function's global meanwhile, so that counts as read instead.
            for name in unread:
                if any(name in other.source.names.nested for other in notebook.cells):
                    self._take(variable(name))
                    self._perhaps_bound.add(name)
                else:
                    self._set_aside[name] = real.pop(name)
        self._found = dict(real) if prediction.alone else {n: real.get(n, NOTHING) for n in writes}
        self.let_go()
        self._found |= {r.name: self.values[r] for r in prediction.frees & self.values.keys()}

    def _unsteadiness(self) -> Reason | None:
        prediction = self.prediction
        unseeded = [g for g in prediction.generators if not self._state.inputs.get(g)]
        is_unseeded = not {*prediction.seeds}.issuperset(unseeded)
        cause = prediction.snapshot or Key(libraries=prediction.libraries).snapshot_cause()
        return cause or (Code.UNSEEDED() if is_unseeded else None)

    def _take(self, resource: Resource) -> None:
        space = self.notebook.namespace
        version = _version_for(resource, self.cell, self.notebook)
        try:
            if version and (
                space.published.get(version.name) is not version or version.origin.from_task
            ):
                space.show(version)
            watch = self._is_handed_over(version) or self._is_awaited(resource)
            self.take(resource, version, watch=watch)
        except Lost:  # so it reads what is there, and its result says that it did
            shown = space.published.get(resource.name)
            if not (shown and shown.is_live):
                shown = Version(
                    resource, self.notebook.index.base, space.values.get(resource.name, NOTHING)
                )
                shown.retired = True
            self.take(resource, shown, watch=False)

    def _is_handed_over(self, version: CellVersion | None) -> bool:
        """Whether a call is given the value, and so might change it, and it is quick to hash."""
        uses = self.source.summary.uses.get(version.name, ()) if version else ()
        if not (version and any(use.place != RECEIVER for use in uses)):
            return False
        info = version.info
        if info.kind == "array":
            return bool(version.get().nbytes <= MAX_WATCHED_BYTES)
        is_plain_data = info.kind == "data" and info.libraries <= sys.stdlib_module_names
        return is_plain_data and len(version.get()) <= MAX_WATCHED_ELEMENTS

    def _is_awaited(self, resource: Resource) -> bool:
        """Whether a task above has yet to read the value, and so must not miss a change to it."""
        notebook, index = self.notebook, self.notebook.index
        version = index.version(resource, self.cell)
        if version is None or not version.is_live or not is_mutable(version):
            return False
        waiting = [c for c in notebook.cells[: self.cell.position] if c.name and not c.is_fresh]
        if waiting:
            index.link()
        kin = {other.resource for other in family([version])}
        return any(not kin.isdisjoint(predict(task, notebook).inputs) for task in waiting)

    def conclude(self, succeeded: bool, last: Any) -> None:
        cell, notebook, index = self.cell, self.notebook, self.notebook.index
        space = notebook.namespace
        self.trace.close()
        bound = self._bound(succeeded) | notebook.extra_outputs
        notebook.extra_outputs = {}
        for name, value in self._set_aside.items():
            space.values.setdefault(name, value)
        mutated = {r for r in self.mutated() if (version := self.inputs[r]) and version.is_live}
        if mutated:
            index.link()
        written, _ = self.consume(mutated)
        moved = self._state.moved()
        for name in self._new_modules:
            imports.record(name, self.trace, self._generators)
        result = self.new_result(written)
        # A name that no cell above defines is taken as given.
        result.inputs = {r: v if index.version(r, cell) else None for r, v in self.inputs.items()}
        result.inputs |= {r: v for r, v in self._state.read(moved).items() if r in moved}
        if self.source.uses_anything:
            result.inputs[PATCHED] = index.version(PATCHED, cell)
        result.inputs |= (states := self._state.watched_inputs)
        result.from_task |= any(v and v.origin.from_task for v in states.values())
        result.last, result.in_order = last, False
        values = {resource: value for resource, value in written.items() if value is not NOTHING}
        values |= {variable(name): value for name, value in bound.items()}
        values |= imports.seeds_of(cell, notebook) if self._new_modules else {}
        for resource, value in (
            values | self._state.outputs(moved, None, result.provenance)
        ).items():
            result.outputs[resource] = Version(resource, result, value)
        self.mark_handles(result)
        markers.mark(result, index)
        result.modules = keys.modules_digest(result, notebook)
        notebook.set_result(cell, result)
        notebook.apply(cell, CellEvent.VERIFIED)
        index.link_later(result)
        notebook.edits += 1
        self._wake_queue_tasks()
        for resource, version in result.outputs.items():
            if not resource.is_variable:
                notebook.installed[resource] = version
            elif resource.name in bound or space.values.get(resource.name) is version.get():
                space.show(version)
        space.busy = set()
        notebook.release_unused(map(variable, bound))

    def _bound(self, succeeded: bool) -> dict[str, Any]:
        """Return the names that the cell assigned or deleted, with what they hold now."""
        space, before, names = self.notebook.namespace, self._found, self.source.names
        earlier, alone = self.cell.result, self.prediction.alone
        sure = names.sure | self._perhaps_bound | self.source.star_imported if succeeded else set()
        if succeeded and alone and earlier and has_same_code(earlier):
            # It may have assigned the very same objects.
            sure = sure | {resource.name for resource in earlier.outputs if resource.is_variable}
        found = {}
        for name in [*names.binds, *(space.values if alone else ()), *before]:
            value = space.values.get(name, NOTHING)
            is_assigned = value is not before.get(name, NOTHING) or name in sure
            if is_assigned and not (space.is_the_shells(name) or self._was_published(name, value)):
                found[name] = value
        return found

    def _was_published(self, name: str, value: object) -> bool:
        """The cell may have run the flow, which fills the namespace with the tasks' values."""
        shown = self.notebook.namespace.published.get(name)
        if (
            shown is None
            or name in self.source.names.binds
            or (self.source.names.star and name in self.source.star_imported)
            or name in self.prediction.globals_bound
        ):
            return False
        return value is shown.peek() or (value is NOTHING and shown.origin.from_task)

    def _wake_queue_tasks(self) -> None:
        """What a task did with a queue for a plain cell no longer stands once it has more work."""
        calls = self.source.summary.calls
        if QUEUE in self.prediction.access.writes and any(c.name in _GIVES_WORK for c in calls):
            for task in self.notebook.tasks:
                if task.result and task.result.trace.every_run:
                    task.result.pulled = False
