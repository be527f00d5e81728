"""What a cell takes from local modules: their loaded code, and the state of their globals."""

import sys
from enum import Enum
from importlib import import_module
from typing import Any

from flownb.cache.keys import Key
from flownb.cells.book import Book, family_above
from flownb.cells.cell import Cell
from flownb.cells.module_state import homes_of
from flownb.cells.versions import Record
from flownb.values import libraries
from flownb.values.fingerprint import fingerprint
from flownb.values.info import NOTHING


def local_modules(cell: Cell, inputs: dict[str, Any], book: Book, *, importing: bool = True) -> Key:
    """The part of a key that comes from local modules: their loaded code, and their globals."""
    key, reads, classes = Key(), [], []
    for name, bundle in inputs.items():
        if bundle and name[0] != "<" and not bundle.is_deleted(name):
            known = bundle.known(name)
            classes += known.definitions
            if known.kind not in ("fixed", "module", "definition"):
                kin = (b.objects or {} for b in family_above([bundle], cell))
                key.variables += homes_of(value for objects in kin for value in objects.values())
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
    book.notice_reloads()
    for name in variables(key):
        bundle, label = book.version(name, cell), f"`{name[1:-1]}`"
        # The state above the cell, not the present one.
        if digest := bundle.digest(name) if bundle else book.originals.digest(name):
            for part in key.parts.keys() & {label, f"class {label}"} or [label] * bool(bundle):
                key.parts[part] = digest
    return key


def _is_a_module_class(definition: Any) -> bool:
    module = sys.modules.get(getattr(definition, "__module__", ""))
    return (
        isinstance(definition, type)
        and not issubclass(definition, Enum)
        and hasattr(module, "__file__")
        and getattr(module, definition.__name__, None) is definition
    )


def modules_digest(record: Record, book: Book) -> str:
    inputs = {name: book.version(name, record.cell) for name in record.inputs}
    key = local_modules(record.cell, inputs, book, importing=False)
    return key.digest if key.parts else ""


def variables(key: Key) -> list[str]:
    in_modules = (v for v in key.variables if {"__file__", "__name__"} <= v[0].keys())
    return list(dict.fromkeys(f"<{space['__name__']}.{name}>" for space, name in in_modules))
