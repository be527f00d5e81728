"""As much as is known of a variable's value, for predicting what code will do with it."""

import enum
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from types import BuiltinMethodType, GeneratorType, ModuleType
from typing import Any

from flownb.values import libraries
from flownb.values.fingerprint import Fingerprint, fingerprint, traits_of
from flownb.values.pickling import ATOMS, DEFINITIONS, dict_of


class _Absent(enum.Enum):
    NOTHING = 0


NOTHING: Any = _Absent.NOTHING
_FIXED_MODULES = ("datetime", "decimal", "fractions", "logging", "pathlib", "re", "uuid")
_FRAMES = ("DataFrame", "Series")
_SAMPLE_SIZE = 50  # elements of a container that are looked at


@dataclass(slots=True)
class ValueInfo:
    # fixed (cannot change), module, definition, frame, array, flat (a container of fixed values),
    # data (any other container), client, signal, object, or unknown
    kind: str = "unknown"
    value: Any = NOTHING
    definitions: list[Any] = field(default_factory=list)
    libraries: set[str] = field(default_factory=set)
    traits: dict[str, str] = field(default_factory=dict)
    # For a name whose cell has yet to run, what that cell's source says it will be.
    imported: str = ""
    defined: Mapping[str, object] | None = None

    @property
    def hides_code(self) -> bool:
        """Whether it could hold a function that no fingerprint finds."""
        is_plan = "polars" in self.libraries and self.kind in ("object", "client", "data")
        is_inert = self.kind in ("fixed", "module", "definition") and not self.definitions
        is_unknown = not is_inert and libraries.unknown_among(self.libraries)
        return bool(is_plan or is_unknown) or "figure" in self.traits or "opaque" in self.traits


UNKNOWN = ValueInfo()


def is_fixed(value: Any, depth: int = 10) -> bool:
    kind = type(value)
    if kind in ATOMS:
        return True
    if kind in (tuple, frozenset):
        return depth > 0 and len(value) < 1000 and all(is_fixed(part, depth - 1) for part in value)
    return is_fixed_type(kind)


def is_fixed_type(kind: type) -> bool:
    library = libraries.library_of(kind)
    if kind in (range, slice, _Absent):
        return True
    if library == "numpy":
        numpy = sys.modules[
            "numpy"
        ]  # a record is a view of its array, and can have its fields renamed
        is_record = issubclass(kind, numpy.void | numpy.dtypes.VoidDType)
        return issubclass(kind, numpy.generic | numpy.dtype) and not is_record
    is_scalar = library == "pandas" and kind.__name__ in ("Timestamp", "Timedelta", "NAType")
    return library in _FIXED_MODULES or is_scalar


def kind_of(value: Any) -> str:
    kind = type(value)
    if is_fixed(value):
        return "fixed"
    if isinstance(value, ModuleType):
        return "module"
    if kind is BuiltinMethodType and isinstance(value.__self__, Collection | Iterator):
        return "definition" if is_fixed(value.__self__) else "object"  # such as `seen.add`
    if isinstance(value, (*DEFINITIONS, BuiltinMethodType)) or libraries.is_a(kind, "numpy.ufunc"):
        return "definition"
    for trait in ("client", "signal"):
        if trait in traits_of(kind) and "iterator" not in traits_of(kind):
            return trait
    library = libraries.library_of(kind)
    if library in ("pandas", "polars", "pyarrow") and (
        kind.__name__ in _FRAMES or kind.__name__.endswith(("Index", "GroupBy", "Table"))
    ):
        return "frame"
    if library == "numpy" and kind.__name__ == "ndarray" and not value.dtype.hasobject:
        return "array"
    if library in ("builtins", "collections") and isinstance(value, Collection):
        few = len(value) <= _SAMPLE_SIZE and isinstance(_factory_of(value), type | None)
        return "flat" if few and all(map(is_fixed, _elements(value))) else "data"
    return "object"


def acts_as(kind: str) -> str:
    """Return the kind that a value has as far as changes to its parts go."""
    return "array" if kind == "frame" and libraries.frames_share_changes() else kind


def describe(value: Any, found: Fingerprint | None = None) -> ValueInfo:
    """Describe a value by its fingerprint if there is one, else by a sample of its parts."""
    kind = kind_of(value)
    if kind == "fixed":
        return ValueInfo(kind, value)
    if found is None:
        found = Fingerprint("")
        _sample(value, kind, found, 3)
    return ValueInfo(kind, value, found.definitions, found.libraries, found.traits)


def _elements(container: Any) -> list[Any]:
    return list(
        islice(container.values() if hasattr(container, "values") else container, _SAMPLE_SIZE)
    )


def _factory_of(container: Any) -> Any:
    return getattr(container, "default_factory", None)


def _objects_in(frame: Any) -> list[Any]:
    blocks = getattr(getattr(frame, "_mgr", None), "blocks", ())
    return [cell for b in blocks if b.dtype == object for cell in b.values[..., :1].flat]


def _attributes(value: Any) -> Any:
    if type(value) is partial:  # asking for its `__dict__` would make one, and so change its digest
        return value.__reduce__()[2][3] or {}
    return dict_of(value) or {}


def _sample(value: Any, kind: str, found: Fingerprint, depth: int) -> None:
    lazy = isinstance(value, GeneratorType | map | filter)
    if kind in ("module", "definition", "client") or lazy or hasattr(type(value), "__func__"):
        whole = fingerprint(getattr(value, "__func__", value))
        found.traits |= whole.traits
    elif kind in ("fixed", "flat"):
        return
    else:
        whole = fingerprint(type(value))
        found.traits |= traits_of(type(value))
    found.definitions += whole.definitions
    found.libraries |= whole.libraries
    if depth and kind in ("data", "object", "frame") and not found.blind:
        if kind == "object":
            function = value.func if isinstance(value, partial) else None
            inside = [*_elements(_attributes(value)), function]
        else:
            inside = (
                [*_elements(value), _factory_of(value)] if kind == "data" else _objects_in(value)
            )
        # One of each type will do, except that functions differ.
        for element in {id(e) if callable(e) else type(e): e for e in inside}.values():
            if type(element).__module__ != "ctypes":  # a pointer to the object's own memory
                _sample(element, kind_of(element), found, depth - 1)
