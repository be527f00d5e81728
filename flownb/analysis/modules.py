"""Makes sure that another process runs the same local modules as this one has loaded."""

import importlib
import sys
from collections.abc import Iterable
from types import FunctionType

from flownb.analysis import bytecode
from flownb.analysis.fingerprint import digest_of
from flownb.engine.errors import FlowError

_checked: dict[str, str] = {}


def local_code(modules: Iterable[str]) -> dict[str, str]:
    """A digest of each module's loaded functions and methods."""
    return {name: _digest(name) for name in modules if name in sys.modules}


def load_same_code(code: dict[str, str]) -> None:
    for name, digest in code.items():
        if _checked.get(name) != digest:
            module = importlib.import_module(name)
            if _digest(name) != digest:
                raise FlowError(
                    f"{module.__file__} has changed since it was imported, so another process "
                    f"would run other code. Reload `{name}`, or restart."
                )
            _checked[name] = digest


def _digest(name: str) -> str:
    found = []
    for key, value in vars(sys.modules[name]).items():
        if getattr(value, "__module__", None) == name:
            for member in vars(value).values() if isinstance(value, type) else [value]:
                if isinstance(member, FunctionType):
                    found.append((key, bytecode.read(member.__code__).digest))
    return digest_of(found)
