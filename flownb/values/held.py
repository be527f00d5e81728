"""Objects that a library holds, such as `plt.cm.viridis`. A change to one is a change to it."""

import pkgutil
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from flownb.values import libraries
from flownb.values.fingerprint import traits_of
from flownb.values.info import NOTHING, kind_of

DATA = ("array", "data", "flat", "frame", "object")


def objects_at(dotted_names: Iterable[str]) -> dict[str, Any]:
    """Return the mutable data that these names lead to or through, by "module:attribute"."""
    found = {}
    for dotted in dotted_names:
        module, _, rest = dotted.partition(":")
        top, *path = [module, *rest.split(".")] if rest else dotted.split(".")
        value, home = sys.modules.get(top), ""
        while path and isinstance(value, ModuleType | type):
            name = path.pop(0)
            is_module = isinstance(value, ModuleType)
            home = f"{value.__name__}:{name}" if is_module else f"{home}.{name}"
            value = vars(value).get(name, NOTHING)  # `getattr` could import or compute something
        if home and is_data(value) and not libraries.is_local(top):
            found[home] = value
    return found


def dotted_name(value: object) -> str:
    """Return what a library's module or class is called, or nothing for any other value."""
    if isinstance(value, type) and libraries.library_of(value):
        return f"{value.__module__}:{value.__qualname__}"
    return value.__name__ if isinstance(value, ModuleType) else ""


def objects_under(root: str, paths: Iterable[tuple[str, ...]]) -> dict[str, Any]:
    return objects_at(".".join([root, *path]) for path in paths) if root else {}


def home_beside_class(value: object) -> str:
    """Return where a library holds one of its objects that a call may have given out."""
    kind = type(value)
    for name in (top, kind.__module__) if (top := libraries.library_of(kind)) else ():
        for attribute, other in list(getattr(sys.modules.get(name), "__dict__", {}).items()):
            if other is value and is_data(value):
                return f"{name}:{attribute}"
    return ""


def is_data(value: object) -> bool:
    """Whether it can change, and is not a stream, a generator or a known table of settings."""
    if kind_of(value) not in DATA or hasattr(type(value), "__get__"):
        return False
    is_settings = libraries.is_a(type(value), *libraries.SETTINGS_TYPES)
    return not is_settings and traits_of(type(value)).keys() <= {"object"}


class Reference:
    """Is pickled in place of a held object, and comes back as that very object."""

    def __init__(self, home: str) -> None:
        self._home = home

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._home,)
