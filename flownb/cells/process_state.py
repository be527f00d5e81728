"""The versions of what lives outside the namespace: settings, generators and modules' globals.

The process holds one version of each at a time, so a cell's versions are installed before it runs.
"""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

from flownb.adapters import NAMES
from flownb.analysis.effects import may_set_state
from flownb.cache.keys import hashed_name
from flownb.cells import imports, lingering, watched_state
from flownb.cells.cell import Cell, CellVersion
from flownb.cells.cell_prediction import CellPrediction
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import cache_of, predict
from flownb.cells.program import enter_context
from flownb.engine.access import (
    FIGURES,
    POLARS_RANDOM,
    Kind,
    Resource,
    of_kind,
)
from flownb.flow.version import Lost
from flownb.tracing import module_globals, pyplot, state
from flownb.values import libraries
from flownb.values.digests import as_details, digest_of
from flownb.values.info import NOTHING

# Files and variables are traced as they are used, and the other settings change no result.
_KEYED = frozenset({"decimal", "matplotlib", "numpy", "pandas", "sklearn"})
_KEYED_AS_DETAILS = frozenset({"calendar", "csv", *NAMES}) - _KEYED
_TRAVELLING = _KEYED | _KEYED_AS_DETAILS | {"digits", "recursion"}
_BLANK = digest_of(repr(""))  # of the state in which no figure is open
_ASKED_BY = dict.fromkeys(("level", "getEffectiveLevel", "isEnabledFor"), "logging") | {
    "stdin": "stdin"
}


def settings_at(cell: Cell | None, notebook: Notebook) -> dict[Resource, CellVersion]:
    """Return the settings that the cells above a cell, or all cells, have changed."""
    setters = sorted(notebook.index.setters, key=lambda setter: setter.position)
    above = (s.result for s in setters if s.result and (not cell or s.position < cell.position))
    return {r: v for result in above for r, v in result.outputs.items() if r.kind is Kind.SETTING}


def _library_of(setting: Resource) -> str:
    return setting.owner.partition(" ")[0]


def settings_digest(cell: Cell, notebook: Notebook) -> str:
    """Return a digest of the settings above a cell that belong to libraries within its reach."""
    prediction, index = predict(cell, notebook), notebook.index
    hidden = (index.version(resource, cell) for resource in hidden_state(prediction))
    details = [version.digest for version in hidden if version and version.digest != _BLANK]
    if not (index.setters or details):
        return ""
    reached = prediction.libraries | ({"matplotlib"} if prediction.plots else set())
    if not reached.isdisjoint(libraries.MAY_DRAW_FROM_NUMPY):
        reached |= {"numpy", "pandas"}
    asks = {_ASKED_BY[member] for member in prediction.members & _ASKED_BY.keys()}
    asks.update(libraries.unknown_among(reached))
    setters = sorted(index.setters, key=lambda setter: setter.position)
    above = (setter.result for setter in setters if setter.position < cell.position)
    known = (frozenset(reached & (_KEYED | _KEYED_AS_DETAILS)).union(asks), *above)
    if known not in index.settings_digests:  # a library brings hundreds of settings
        versions = sorted(settings_at(cell, notebook).items())
        keyed = (reached & _KEYED) | {state.PATCHED.owner}
        digests = sorted((hashed_name(r), v.digest) for r, v in versions if _library_of(r) in keyed)
        keyed = (reached & _KEYED_AS_DETAILS) | {state.CONFIGURED.owner, *asks}
        others = [version.digest for r, version in versions if _library_of(r) in keyed]
        index.settings_digests[known] = digest_of(digests) if digests else "", others
    digest, others = index.settings_digests[known]
    return digest + (as_details(*details, *others) if details or others else "")


def hidden_state(prediction: CellPrediction) -> list[Resource]:
    """Return the state that cannot be read back, and that a cell goes on from."""
    if not prediction.mutates:
        return []
    return of_kind(Kind.STATE, prediction.mutates - prediction.access.binds)


def library_settings(cell: Cell, notebook: Notebook) -> dict[Resource, Any]:
    """Return the settings that travel with a cell to another process."""
    versions = settings_at(cell, notebook).items()
    found = {r: version.get() for r, version in versions if _library_of(r) in _TRAVELLING}
    # A filter for a library's own category would make the process import that library.
    filters = tuple(each for each in warnings.filters if each[2].__module__ == "builtins")
    return found | {Resource(Kind.SETTING, "", "warnings"): filters}


def install_settings(cell: Cell | None, notebook: Notebook) -> dict[Resource, Any]:
    """Give the process the settings that a cell should find. Returns those for its own thread."""
    installed, wanted = notebook.installed, settings_at(cell, notebook)
    initial = notebook.index.base.outputs
    for setting in (initial.keys() | installed.keys()) - wanted.keys():
        if setting.kind is Kind.SETTING:  # no cell above sets it
            wanted[setting] = initial[setting]
    for_thread = {}
    for setting, version in wanted.items():
        if state.is_per_thread(setting):
            for_thread[setting] = version.get()
        elif installed.get(setting) is not version:
            state.put(setting, version.get())
        installed[setting] = version
    return for_thread


def install_in_kernel(cell: Cell | None, notebook: Notebook) -> None:
    """Give the kernel's own thread, which must be the caller, the state that a cell should find."""
    enter_context(notebook.context)
    if notebook.active is None:
        notebook.context.clear()
    for setting, value in install_settings(cell, notebook).items():
        state.put(setting, value)
    if cell is None:
        known = (r for r in notebook.index.resources() if r.kind in (Kind.GENERATOR, Kind.GLOBAL))
        _install({*known, *notebook.initial_globals.altered}, cell, notebook)


def notice_reloads(notebook: Notebook, *, running: bool = False) -> list[Resource]:
    """Forget, and return, the globals of modules that have been loaded again."""
    found = notebook.initial_globals.forget_reloaded(running=running or bool(notebook.in_use))
    for resource in found:
        notebook.installed.pop(resource, None)
    return found


def _install(resources: Iterable[Resource], cell: Cell | None, notebook: Notebook) -> None:
    notice_reloads(notebook)
    initial = notebook.initial_globals
    for resource in resources:
        version = notebook.index.version(resource, cell)
        if version is None:
            initial.put_back(resource)
            notebook.installed.pop(resource, None)
        elif notebook.installed.get(resource) is not version:
            try:
                value = version.get()
            except Lost:
                continue
            if resource.kind is Kind.GLOBAL:
                import_module(resource.owner)
                initial.keep(resource, state.get(resource))
            state.put(resource, value)
            initial.alter(resource, state.get(resource))
            notebook.installed[resource] = version


def state_used(prediction: CellPrediction, globals_: Iterable[Resource]) -> list[Resource]:
    """Return the generators that a cell may draw from, and then these globals."""
    generators = set(of_kind(Kind.GENERATOR, prediction.mutates))
    generators.update(libraries.generators_of(prediction.libraries) if prediction.libraries else ())
    return [*sorted(generators), *globals_]


class StateGuard:
    """Sees what one cell does to the process's state."""

    def __init__(self, cell: Cell, globals_: Iterable[Resource], notebook: Notebook) -> None:
        self._cell, self._notebook, self._prediction = cell, notebook, predict(cell, notebook)
        used = state_used(self._prediction, globals_)
        self.inputs = {resource: notebook.index.version(resource, cell) for resource in used}
        hidden = hidden_state(self._prediction)
        self._hidden = {resource: notebook.index.version(resource, cell) for resource in hidden}
        self._before: dict[Resource, Any] = {}
        self._objects: dict[Resource, object] = {}  # that the modules' globals held
        self._watched: list[watched_state.Guard] = []
        self._origin: list[str] = []
        self._settings: dict[Resource, Any] | None = None

    def require_hidden(self) -> None:
        """Raise `Lost` unless a library's hidden state is as the cells above leave it."""
        for resource, version in self._hidden.items():
            if resource.owner:
                watched_state.require(resource, version, self._notebook.index)
            elif version and version.digest != _BLANK:
                version.get()
            elif resource == FIGURES and self._notebook.index.writers(FIGURES):
                pyplot.close_figures()
        for function in self._prediction.caches:
            if self._hidden.get(cache_of(function), True) is None:
                function.cache_clear()

    def start(self, *, install: bool = True) -> None:
        notebook, prediction = self._notebook, self._prediction
        self._watched = [watched_state.Guard(r, v) for r, v in self._hidden.items() if r.owner]
        for resource in of_kind(Kind.STATE, prediction.mutates):
            if resource.owner:
                continue
            if held := notebook.installed.pop(resource, None):
                held.digest = held.digest
                held.lose()
        if install:
            _install(self.inputs, self._cell, notebook)
        for generator, left in imports.seeds_of(self._cell, notebook).items():
            state.put(generator, left)
        self._before = {resource: state.get(resource) for resource in self.inputs}
        # Arrays are costly to keep, so only if the source shows some change.
        expected = bool(prediction.mutates or prediction.alone)
        for resource in of_kind(Kind.GLOBAL, self.inputs):
            self._objects[resource] = module_globals.value_of(resource)
            # While other cells run, a difference from what was kept may be their doing.
            if not (notebook.in_use and resource in notebook.initial_globals):
                notebook.initial_globals.keep(
                    resource, self._before[resource], with_arrays=expected
                )
        if prediction.alone:
            self._settings = state.settings() | state.attributes(prediction.patches)
            self._settings |= self._held()
            self._origin = _origin_of_patches(self._cell, prediction, notebook)

    def _held(self) -> dict[Resource, Any]:
        """A library mostly keeps its options beside the function that sets them."""
        prediction = self._prediction
        found = state.registries(prediction.registers)
        for setting, its in state.globals_beside(self._calls()).items():
            with suppress(AttributeError, KeyError, ValueError):  # it refuses to be looked at
                found[setting] = module_globals.SavedState(its)
        return found | state.held_objects(prediction.held.values())

    def _calls(self) -> list[str]:
        return sorted(
            {*filter(may_set_state, self._prediction.procedures), *self._prediction.setters}
        )

    @property
    def is_unseeded(self) -> bool:
        return self._hidden.get(POLARS_RANDOM, True) is None

    @property
    def watched_inputs(self) -> dict[Resource, CellVersion | None]:
        return {resource: version for resource, version in self._hidden.items() if resource.owner}

    def moved(self) -> list[Resource]:
        """Return the generators and globals that are not as the cell found them."""
        notebook = self._notebook
        reloaded, moved = notice_reloads(notebook, running=True), []
        for resource, before in self._before.items():
            if resource in reloaded and self.inputs[resource] is None:
                continue  # so it is what the cells above find from now on, too
            if state.has_moved(resource, before, now := state.get(resource)):
                moved.append(resource)
                notebook.initial_globals.alter(resource, now)
                notebook.installed.pop(resource, None)
        return moved

    def read(self, moved: Iterable[Resource]) -> dict[Resource, CellVersion | None]:
        """Return the versions that the cell's result depends on."""
        drawn_from = {*moved} - {*self._prediction.seeds}
        return {r: v for r, v in self.inputs.items() if not r.is_generator or r in drawn_from}

    def outputs(
        self,
        moved: Iterable[Resource],
        settings: dict[Resource, Any] | None,
        origin: Callable[[], str],
    ) -> dict[Resource, Any]:
        """Return the new states. `settings` are as the cell's own thread saw them at its end."""
        seeds, notebook = self._prediction.seeds, self._notebook
        found: dict[Resource, Any] = {}
        for resource in {*moved, *seeds}:
            if resource.kind is Kind.GLOBAL:
                found[resource] = module_globals.state_of(resource, self._objects[resource])
                if found[resource] is None:
                    notebook.initial_globals.lasting.add(resource)
            elif resource in seeds or self.inputs[resource] is not None:
                found[resource] = state.get(resource)
        found = {resource: value for resource, value in found.items() if value is not None}
        for guard in self._watched:
            found |= guard.output(origin, opens="connect()" in self._prediction.members)
        for resource in (r for r in of_kind(Kind.STATE, self._prediction.mutates) if not r.owner):
            goes_on = self._hidden.get(resource, True)  # from a seed, if it is a generator
            is_set = (
                pyplot.open_figures()
                if resource == FIGURES
                else goes_on or resource in self._prediction.tracked
            )
            if is_set or goes_on:
                found[resource] = os.urandom(16).hex() if is_set else ""
        if self._settings is not None:
            # What an attribute was before its library was loaded cannot be known, or put back.
            patched = state.attributes(self._prediction.patches)
            self._settings = patched | self._settings
            # Nor can a global's of a library that the cell has loaded.
            held = self._held()
            self._settings = held | self._settings
            changes = state.changes(self._settings, (settings or state.settings()) | patched | held)
            changes |= self._patches(changes.keys() & held.keys(), changes.values()) | patched
            base = notebook.index.base
            for setting in changes.keys() - base.outputs.keys():
                notebook.add_output(base, setting, self._settings.get(setting, NOTHING))
            found |= changes
        return found

    def _patches(self, held: set[Resource], values: Iterable[Any]) -> dict[Resource, str]:
        """A change to a library that no table can read back is known by the code that made it."""
        source, prediction, code, found = self._cell.source, self._prediction, {}, {}
        if prediction.patches or (prediction.held and held) or any(map(_is_our_code, values)):
            code[state.PATCHED] = source.digest
        if calls := self._calls():  # their libraries are loaded by now
            # Such a call often stands among imports and constants, which change without it.
            called = {
                call.chain[0] for call in source.summary.calls if call.discarded and call.chain
            }
            digest = digest_of([source.statements_for(n)[0] for n in sorted(called)])
            if any(map(may_set_state, prediction.procedures)):
                code[state.CONFIGURED] = digest
            for library in {setter.partition(".")[0] for setter in prediction.setters}:
                code[state.calls_of(library)] = digest
            made = lingering.record(calls, digest, self._cell, self._notebook, held)
            found = dict.fromkeys(made, "")
        for resource, digest in code.items():
            earlier = self._notebook.index.version(resource, self._cell)
            found[resource] = digest_of(
                digest, self._origin + ([earlier.digest] if earlier else [])
            )
        return found


def _is_our_code(setting: object) -> bool:
    parts = setting.values() if type(setting) is dict else [setting]
    return any(callable(p) and getattr(p, "__module__", "") == "__main__" for p in parts)


def _origin_of_patches(cell: Cell, prediction: CellPrediction, notebook: Notebook) -> list[str]:
    has_code = cell.source.names.lasting or prediction.globals_read
    if not (prediction.library_changes - (set() if has_code else prediction.settings)):
        return []
    try:
        return [v.digest for r in prediction.inputs if (v := notebook.index.version(r, cell))]
    except Lost:
        return [os.urandom(16).hex()]
