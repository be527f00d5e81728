"""What flownb knows of each library: a file of its name, which is loaded when the name comes up.

An adapter never imports its library at the top, as a cell is judged before its imports have run.
"""

import pkgutil
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from flownb.adapters.base import Adapter

NAMES = frozenset(module.name for module in pkgutil.iter_modules(__path__)) - {"base"}
_UNKNOWN = Adapter()


@cache
def adapter(library: str) -> Adapter:
    name = library.lstrip("_")  # its compiled half
    return import_module(f"{__name__}.{name}").ADAPTER if name in NAMES else _UNKNOWN


def loaded() -> Iterator[Adapter]:
    return map(adapter, sorted(NAMES & sys.modules.keys()))
