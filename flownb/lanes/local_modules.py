"""Digests of the local modules, by which another process checks that it runs the same code."""

import importlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from types import FunctionType

from flownb.engine.errors import FlowError
from flownb.values import bytecode
from flownb.values.digests import digest_of

_UNCHANGED = "as on disk"
_checked: dict[str, str] = {}


def local_code(modules: Iterable[str]) -> dict[str, str]:
    """Return a digest of the loaded code of each module whose file is newer than this process."""
    return {
        name: _digest(name) if _is_newer(sys.modules[name].__file__ or "") else _UNCHANGED
        for name in modules
        if name in sys.modules
    }


def load_same_code(code: dict[str, str]) -> None:
    for name, digest in code.items():
        if digest == _UNCHANGED:
            with suppress(ImportError):  # it is wanted only for what it may register
                importlib.import_module(name)
        elif digest != _checked.get(name):
            module = importlib.import_module(name)
            if _digest(name) != digest:
                raise FlowError(
                    f"{module.__file__} has changed since it was imported, so another process "
                    f"would run other code. Reload `{name}`, or restart."
                )
            _checked[name] = digest


def _is_newer(path: str) -> bool:
    return os.path.exists(path) and os.path.getmtime(path) > _process_start()


@cache
def _process_start() -> float:
    import psutil

    return float(psutil.Process().create_time()) - 1  # it is known only to the second


def _digest(name: str) -> str:
    found = []
    for key, value in vars(sys.modules[name]).items():
        if key.isupper() and isinstance(value, int | float | str):
            found.append((key, repr(value)))
        elif getattr(value, "__module__", None) == name:
            members = vars(value).values() if isinstance(value, type) else [value]
            for member in members:
                if isinstance(member, FunctionType):
                    found.append((key, bytecode.read(member.__code__).digest))
    return digest_of(found)
