"""A task cell's key, and its records on their way into and out of the store."""

import ast
import re
import time
from functools import partial
from importlib import import_module
from typing import Any

from flownb.cache.keys import CODE, Key, label
from flownb.cache.results import Made, Stale, past, stored_output
from flownb.cache.rules import Past, Terms
from flownb.cache.store import Entry
from flownb.cells import ambient, bundling
from flownb.cells.book import Book, family_above
from flownb.cells.cell import Cell
from flownb.cells.local_code import local_modules, variables
from flownb.cells.reach import Reach, reach_of
from flownb.cells.versions import Bundle, Record, Unavailable
from flownb.flow.keeping import Keeper
from flownb.values.fingerprint import Fingerprint, digest_of
from flownb.values.info import Known
from flownb.values.pickling import Packed

_TEMPORARY = re.compile(r"[._]context|catch_|redirect_|contextlib|patch")


def key_of(cell: Cell, reach: Reach, book: Book, unknown: set[str] | None = None) -> Key:
    """May raise `Unavailable`, if a plain cell's value was used up before it was ever hashed."""
    key = Key({CODE: cell.source.digest}, {cell.source.digest: cell.source.text})
    key.libraries |= reach.conduct.libraries
    inputs = {}
    for name in sorted(reach.item_reads) if cell.each else reach.reads:
        bundle = book.version(name, cell)
        if (
            bundle is None
            or bundle.is_deleted(name)
            or name in cell.options.shared
            or name in (unknown or ())
        ):
            continue
        inputs[name] = bundle
        digest, known = bundle.digest(name), bundle.known(name)
        found = Fingerprint(
            digest, [d for d in known.definitions if d], [], known.libraries, known.traits
        )
        key.add(
            input_label(name, known), found, known.value if known.kind == "definition" else None
        )
    if cell.each:
        key.parts["its item's name"] = cell.each.target.digest
    if shared := _sharing(inputs, cell):
        key.parts["which inputs share objects"] = digest_of(shared)
    if in_force := ambient.settings_digest(cell, book):
        key.parts["a setting"] = in_force
    modules = local_modules(cell, inputs, book)
    key.parts |= modules.parts
    key.sources |= modules.sources
    key.libraries |= modules.libraries
    key.traits |= modules.traits
    key.modules, key.variables = modules.modules, modules.variables
    return key


def input_label(name: str, known: Known) -> str:
    return label(name, known.value) if known.kind == "definition" else f"`{name}`"


def _sharing(inputs: dict[str, Bundle], cell: Cell) -> list[tuple[str, str, list[str]]]:
    linked = {
        n: b
        for n, b in inputs.items()
        if b.links or (b.children and b.known(n).kind != "definition")
    }
    shared = []
    for name, bundle in linked.items() if len(linked) > 1 else ():
        kin = family_above([bundle], cell)
        if others := sorted(other for other, b in linked.items() if other != name and b in kin):
            shared.append((name, bundle.links, others))
    return sorted(shared)


def conditions(record: Record, book: Book) -> dict[str, Any]:
    """What only the run showed that the record depends on, beyond its key."""
    found: dict[str, Any] = {}
    if record.changed:
        found["changed"] = sorted(record.changed)
        members = {n: record.inputs[n] for n in record.changed if n[0] != "<"}
        found["family"] = _family_digest(members, record.cell)
    used = {n: b for n, b in record.inputs.items() if n in ambient.GENERATORS}
    if used:
        found["generators"] = {
            name: bundle and bundle.digest(name) for name, bundle in used.items()
        }
    return found


def _family_digest(members: dict[str, Any], cell: Cell) -> str:
    try:
        values = sorted((name, bundle.digest(name)) for name, bundle in members.items())
    except Unavailable:
        return str(time.time())
    return digest_of(values, _sharing(members, cell))


def unmet(cell: Cell, book: Book, terms: Terms, earlier: Past) -> str:
    wanted = earlier.conditions
    if "setting" in wanted:
        return "it changes a setting, which each kernel needs anew"
    if "partial" in wanted and terms.resumed_since is None and terms.keep is None:
        return str(wanted["partial"])
    if (
        "family" in wanted
        and _family_digest(book.relatives(wanted["changed"], cell), cell) != wanted["family"]
    ):
        return f"what shares objects with `{wanted['changed'][0]}` changed"
    for name, digest in wanted.get("generators", {}).items():
        bundle = book.version(name, cell)
        if digest != (bundle and bundle.digest(name)):
            return f"the state of {name.strip('<>')} changed"
    return ""


def save(record: Record, key: Key, terms: Terms, stale: Stale, keeper: Keeper, book: Book) -> str:
    """Returns what could not be stored, if anything."""
    packing = bundling.pack_outputs(record, book)
    depends = conditions(record, book) | (
        {"partial": packing.unstorable} if packing.unstorable else {}
    )
    if (setting := reach_of(record.cell, book).conduct.setting) and not _TEMPORARY.search(setting):
        depends["setting"] = setting
    info = {"bundles": packing.described, "conditions": depends}
    made = Made(record.effects, packing.values, record.output, info)
    entry = keeper.results.save(record.cell.name, key, made, terms, stale)
    record.created = entry.created
    bundling.attach(packing.bundles, packing.described, partial(_load, keeper.store, entry), book)
    _note_sizes(packing.bundles, entry)
    return packing.unstorable


def restore(
    cell: Cell, reach: Reach, key: Key, entry: Entry, keeper: Keeper, book: Book
) -> Record | None:
    """The record that a stored result stands for, or None if it cannot be put back."""
    earlier = past(entry)
    record = Record(
        cell, cell.code, cell.source, effects=earlier.effects, versions=earlier.versions
    )
    record.created, record.started, record.from_task = entry.created, entry.created, True
    record.output = stored_output(entry)
    record.changed = frozenset(earlier.conditions.get("changed", ()))
    names = [
        *reach.reads,
        *variables(key),
        *record.changed,
        *earlier.conditions.get("generators", ()),
    ]
    record.inputs = {name: book.version(name, cell) for name in names}
    try:
        load = partial(_load, keeper.store, entry)
        bundles = bundling.restore_outputs(record, entry.info["bundles"], load, book)
        _note_sizes(bundles, entry)
        _import_submodules(cell)
    except (LookupError, ImportError):
        return None
    return record


def refresh_sets(record: Record) -> None:
    """A set may come back in another order, and then it is another value to its readers."""
    for name, bundle in record.outputs.items():
        summary = bundle.summaries[name]
        if (
            "set" in summary.traits
            and summary.kind != "definition"
            and bundle.load
            and not bundle.seen(name).blind
        ):
            bundle.digests[name] = bundle.seen(name).digest


def _load(store: Any, entry: Entry, index: int) -> Packed:
    try:
        packed: Packed = store.load(entry, index)
    except Exception:
        store.delete([entry.id])
        raise
    return packed


def _note_sizes(bundles: list[Bundle], entry: Entry) -> None:
    for bundle, about in zip(bundles, entry.info["bundles"], strict=True):
        bundle.size = entry.size_of(about["value"]) if "value" in about else 0


def _import_submodules(cell: Cell) -> None:
    """`import a.b` binds only `a`, so the stored value alone would not bring `a.b` back."""
    for statement in cell.source.body:
        for alias in statement.names if isinstance(statement, ast.Import) else ():
            if "." in alias.name and not alias.asname:
                import_module(alias.name)
