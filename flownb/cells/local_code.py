"""What a cell takes from local modules: their loaded code, and the state of their globals."""

import sys
from enum import Enum
from importlib import import_module
from types import FunctionType
from typing import Any

from flownb.analysis import libraries, settings
from flownb.analysis.fingerprint import digest_of, fingerprint
from flownb.analysis.known import NOTHING
from flownb.cells import bundling
from flownb.cells.book import Book
from flownb.cells.cell import Cell
from flownb.cells.versions import Record
from flownb.reuse.keys import Key


def local_modules(cell: Cell, inputs: dict[str, Any], book: Book, *, importing: bool = True) -> Key:
    """The part of a key that comes from local modules: their loaded code, and their globals."""
    key, reads, classes = Key(), [], []
    for name, bundle in inputs.items():
        if bundle and name[0] != "<" and not bundle.is_deleted(name):
            known = bundle.known(name)
            classes += known.definitions
            if known.kind not in ("fixed", "module", "definition"):
                key.variables += bundling.local_homes(name, book)
            if known.value is not NOTHING and (known.definitions or known.kind == "module"):
                code = known.value if known.kind == "module" else known.definitions
                reads += fingerprint(code).reads
    for imported in cell.source.actions.imports.values():
        top = imported.partition(".")[0]
        if top and (importing or top in sys.modules) and libraries.is_local(top):
            for depth in range(imported.count(".") + 1):
                try:
                    reads += fingerprint(import_module(imported.rsplit(".", depth)[0])).reads
                except Exception:  # the cell will meet the error itself
                    continue
    key.follow(reads, book.namespace)
    for kind in filter(_is_a_module_class, [*classes, *key.definitions]):
        key.variables.append((vars(sys.modules[kind.__module__]), kind.__name__))
    for name in variables(key):
        if bundle := book.version(name, cell):  # the state above the cell, not the present one
            key.parts[f"`{name[1:-1]}`"] = bundle.digest(name)
            key.parts |= _without_state(key, name)
        elif original := book.originals.digest(name):
            for part in key.parts.keys() & {f"`{name[1:-1]}`", f"class `{name[1:-1]}`"}:
                key.parts[part] = original
    return key


def _is_a_module_class(definition: Any) -> bool:
    module = sys.modules.get(getattr(definition, "__module__", ""))
    return (
        isinstance(definition, type)
        and not issubclass(definition, Enum)
        and hasattr(module, "__file__")
        and getattr(module, definition.__name__, None) is definition
    )


def _without_state(key: Key, variable: str) -> dict[str, str]:
    """If the variable is a class that the key holds, that part with just the class's code."""
    module, _, name = variable[1:-1].rpartition(".")
    if (part := f"class `{module}.{name}`") not in key.parts:
        return {}
    members = vars(kind := getattr(sys.modules[module], name))
    code = sorted(members.keys() - settings.class_data(kind).keys() - {"__slotnames__"})
    functions = [getattr(members[n], "__func__", members[n]) for n in code]
    return {
        part: fingerprint([f for f in functions if isinstance(f, FunctionType | property)]).digest
    }


def modules_digest(record: Record, book: Book) -> str:
    """Of the code alone: a module's globals are among the record's inputs."""
    inputs = {name: book.version(name, record.cell) for name in record.inputs}
    key = local_modules(record.cell, inputs, book, importing=False)
    parts = key.parts
    for name in variables(key):
        parts |= _without_state(key, name)
    return digest_of(sorted(p for p in parts.items() if not p[0].startswith("`"))) if parts else ""


def variables(key: Key) -> list[str]:
    in_modules = (v for v in key.variables if {"__file__", "__name__"} <= v[0].keys())
    return list(dict.fromkeys(f"<{space['__name__']}.{name}>" for space, name in in_modules))
