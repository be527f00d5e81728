"""A task cell's key, and the conditions that its result has beyond that key."""

import sys
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from importlib import import_module
from types import FunctionType
from typing import Any

from flownb.analysis.fields import Fields, fields_read
from flownb.cache.keys import Key, Part, part_for
from flownb.cache.portable import PortableKey, may_differ
from flownb.cells import imports
from flownb.cells.cell import Cell, CellVersion, Result
from flownb.cells.cell_prediction import CellPrediction
from flownb.cells.index import family_above
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import predict
from flownb.cells.process_state import notice_reloads, settings_digest
from flownb.engine.access import Kind, Resource, variable
from flownb.engine.reasons import Code, Reason
from flownb.flow.version import Lost
from flownb.tracing.module_globals import homes_of
from flownb.values import bytecode, libraries, secrets
from flownb.values.aliases import Walk
from flownb.values.digests import digest_of, without_details
from flownb.values.fingerprint import BLIND, Fingerprint, Global, fingerprint, members_digest
from flownb.values.info import NOTHING

_SEEN_BY_IMPORTS = ("os.", "sys.path", "dotenv")


def key_of(cell: Cell, notebook: Notebook, unknown: Collection[Resource] = ()) -> Key:
    """Return a cell's key. May raise `Lost`, if an input was lost before it was ever hashed."""
    prediction = predict(cell, notebook)
    key = Key({Part.CODE: cell.source.digest}, {cell.source.digest: cell.source.text})
    key.libraries |= prediction.libraries
    inputs = []
    for resource in sorted(prediction.item_inputs) if cell.each else prediction.inputs:
        version = notebook.index.version(resource, cell)
        if version is None or version.is_deleted or cell.shares(resource) or resource in unknown:
            continue
        inputs.append(version)
        digest, info = version.digest, version.info
        secrets.note_variable(resource.name, info.value)
        definitions = list(filter(None, info.definitions))
        definition = info.value if info.kind == "definition" else None
        if "set" in info.traits and not prediction.sees_all:
            digest = _unordered_digest(version, cell, prediction) or digest
        traits = {} if _is_judged_clock(version, cell, prediction) else info.traits
        found = Fingerprint(digest, definitions, [], info.libraries, traits)
        key.add(part_for(resource.name, definition), found, definition)
    if cell.each:
        key.parts[Part.ITEM] = cell.each.target.digest
    if aliases := _aliases(inputs, cell):
        key.parts[Part.ALIASES] = digest_of(aliases)
    if settings := settings_digest(cell, notebook):
        key.parts[Part.SETTINGS] = settings
    modules = modules_key(cell, inputs, notebook)
    key.parts |= modules.parts
    key.sources |= modules.sources
    key.classes |= modules.classes
    key.libraries |= modules.libraries
    key.traits |= modules.traits
    key.modules, key.variables = modules.modules, modules.variables
    return key


def complete_portable_key(made: PortableKey, cell: Cell, notebook: Notebook) -> None:
    made.put_code(Part.CODE, cell.source.body, cell.source.shows_value)
    if cell.each:
        made.put_code(Part.ITEM, cell.each.target.body)
    for resource in predict(cell, notebook).inputs:
        version, name = notebook.index.version(resource, cell), resource.name
        parts = made.parts.keys() & {
            kind.of(name) for kind in (Part.VARIABLE, Part.FUNCTION, Part.CLASS)
        }
        if version and parts and version.info.traits.keys().isdisjoint(BLIND):
            fields = fields_of(name, cell, notebook) if version.info.kind == "frame" else None
            if (differs := may_differ(version.info)) or fields:
                made.put(parts.pop(), version.get(), fields, only_fields=not differs)


def fields_of(name: str, cell: Cell, notebook: Notebook) -> Fields:
    """Return the only fields that a cell reads of a variable, if that can be shown."""
    prediction, source = predict(cell, notebook), cell.source
    is_exposed = name in prediction.globals_read | source.summary.quoted
    if is_exposed or prediction.sees_all or variable(name) in prediction.access.writes:
        return None

    def value_of(other: str) -> object:
        version = notebook.index.version(variable(other), cell)
        return version.get() if version and version.info.kind == "definition" else None

    return fields_read(name, source.body, value_of)


def _is_judged_clock(version: CellVersion, cell: Cell, prediction: CellPrediction) -> bool:
    """Whether it is `time.time`, and the prediction says if the cell does more than time itself."""
    if version.name != "time" or version.info.value is not time.time or prediction.sees_all:
        return False
    unseen = cell.source.summary.quoted | cell.source.names.binds.keys()
    return prediction.only_calls_time and "time" not in unseen


def _unordered_digest(version: CellVersion, cell: Cell, prediction: CellPrediction) -> str | None:
    """A set's order differs from process to process, and is nothing to code that only asks `in`."""
    own = bytecode.read(cell.source.compile(()))
    is_named = version.name in own.reads or version.name in prediction.globals_read
    is_iterated = version.name in own.iterated | prediction.iterated | cell.source.summary.quoted
    return members_digest(version.get()) if is_named and not is_iterated else None


def _aliases(inputs: Iterable[CellVersion], cell: Cell) -> list[tuple[str, str, list[str]]]:
    """Return which of these versions share objects, and how."""
    linked = [
        version
        for version in inputs
        if version.links
        or (any(v.children for v in version.group) and version.info.kind != "definition")
    ]
    if len(linked) < 2:
        return []
    found = []
    for version in linked:
        kin = family_above([version], cell)
        if others := sorted(
            other.name for other in linked if other is not version and other in kin
        ):
            found.append((version.name, version.links, others))
    return sorted(found)


def modules_key(
    cell: Cell, inputs: Iterable[CellVersion | None], notebook: Notebook, *, importing: bool = True
) -> Key:
    """Return the part of a key that comes from local modules: their loaded code and globals."""
    key, reads, classes = Key(), [], []
    for version in inputs:
        if version is None or not version.resource.is_variable or version.is_deleted:
            continue
        info = version.info
        classes += info.definitions
        if info.kind not in ("fixed", "module", "definition"):
            key.variables += homes_of(v.peek() for v in family_above([version], cell))
        if info.value is not NOTHING and (info.definitions or info.kind == "module"):
            reads += fingerprint(info.value if info.kind == "module" else info.definitions).reads
    if importing and cell.source.packages:  # a setting may be meant for the module that it imports
        importing = not any(
            s.startswith(_SEEN_BY_IMPORTS) for s in predict(cell, notebook).settings
        )
    for imported in cell.source.modules:
        top = imported.partition(".")[0]
        if top and (importing or top in sys.modules) and libraries.is_local(top):
            load = imports.load if importing else import_module
            for depth in range(imported.count("."), -1, -1):  # a failed `a.b` would load `a` unseen
                with suppress(Exception):  # the cell will meet the error itself
                    reads += fingerprint(load(imported.rsplit(".", depth)[0])).reads
    key.follow(reads, notebook.namespace.values)
    key.follow(_assigned_by([*classes, *key.definitions]), notebook.namespace.values)
    for kind in filter(_has_state_in_module, [*classes, *key.definitions]):
        key.variables.append((vars(sys.modules[kind.__module__]), kind.__name__))
    notice_reloads(notebook)
    for resource in globals_in(key):
        # The state above the cell, not the present one.
        version, name = notebook.index.version(resource, cell), str(resource)
        if digest := version.digest if version else notebook.initial_globals.digest(resource):
            parts = key.parts.keys() & {
                p.of(name) for p in (Part.VARIABLE, Part.CLASS, Part.FUNCTION)
            }
            key.parts |= dict.fromkeys(parts or [Part.VARIABLE.of(name)] * bool(version), digest)
    return key


def _assigned_by(definitions: list[Any]) -> list[Global]:
    """Return the globals that functions assign, which a setter does without reading them."""
    functions = (d for d in definitions if type(d) is FunctionType)
    return [(f.__globals__, n) for f in functions for n in sorted(bytecode.read(f.__code__).writes)]


def _has_state_in_module(definition: Any) -> bool:
    """Whether it is a module's class, or a function of its with a default that can change."""
    module = sys.modules.get(getattr(definition, "__module__", ""))
    is_its_global = id(getattr(module, definition.__name__, None)) == id(definition)
    if not (is_its_global and hasattr(module, "__file__")):
        return False
    if isinstance(definition, type):
        return not issubclass(definition, Enum)
    may_hold = definition.__defaults__ or definition.__closure__ or vars(definition)
    return bool(may_hold and Walk(definition).keys)


def modules_digest(result: Result, notebook: Notebook) -> str:
    inputs = [notebook.index.version(resource, result.cell) for resource in result.inputs]
    key = modules_key(result.cell, inputs, notebook, importing=False)
    # Values that were made before a reload have the classes of before.
    loads = sorted(id(getattr(sys.modules.get(name), "__spec__", None)) for name in key.modules)
    return f"{key.digest} {loads}" if key.parts else ""


def globals_in(key: Key) -> list[Resource]:
    in_modules = (v for v in key.variables if {"__file__", "__name__"} <= v[0].keys())
    return list(
        dict.fromkeys(Resource(Kind.GLOBAL, n, space["__name__"]) for space, n in in_modules)
    )


def conditions_of(result: Result) -> dict[str, Any]:
    """Return what only running the cell showed that its result depends on."""
    found: dict[str, Any] = {}
    if result.mutated:
        found["changed"] = sorted(resource.name for resource in result.mutated)
        members = filter(None, map(result.inputs.get, result.mutated))
        found["family"] = _family_digest(list(members), result.cell)
    if used := {r.name: v and v.digest for r, v in result.inputs.items() if r.is_generator}:
        found["generators"] = used
    return found


def unmet_condition(conditions: Mapping[str, Any], cell: Cell, notebook: Notebook) -> Reason | None:
    index = notebook.index
    if "family" in conditions:
        changed, inputs = {*map(variable, conditions["changed"])}, predict(cell, notebook).inputs
        relatives = index.relatives(changed & inputs.keys(), cell)
        if parted := changed - relatives.keys() - inputs.keys():  # it was a view, and is no longer
            return Code.ALIAS_CHANGED(min(parted).name)
        digest = _family_digest(relatives.values(), cell)
        # If they are all inputs, the key has vouched for them, and a portable one in any Python.
        is_keyed = relatives.keys() == changed <= inputs.keys()
        if not is_keyed and conditions["family"] not in (digest, without_details(digest)):
            return Code.ALIAS_CHANGED(conditions["changed"][0])
    for name, digest in conditions.get("generators", {}).items():
        version = index.version(Resource(Kind.GENERATOR, name), cell)
        if digest != (version and version.digest):
            return Code.GENERATOR_CHANGED(name)
    return None


def _family_digest(members: Collection[CellVersion], cell: Cell) -> str:
    try:
        digests = sorted((version.name, version.digest) for version in members)
    except Lost:
        return str(time.time())
    return digest_of(digests, _aliases(members, cell))
