"""Process-wide state that cells can change, as variables with names such as `<os.environ:HOME>`."""

import os
import sys
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from flownb.analysis.habits import NUMPY_RANDOM, RANDOM
from flownb.analysis.known import NOTHING, is_fixed, kind_of

MAY_DRAW_FROM_NUMPY = frozenset({"numpy", "pandas", "scipy", "seaborn", "sklearn", "statsmodels"})


@dataclass(frozen=True)
class Table:
    """A group of settings. It exists once its module is loaded."""

    module: str
    get: Callable[[Any], dict[str, Any]]
    put: Callable[[Any, str, Any], object]


def _put_variable(_: Any, name: str, value: Any) -> None:
    if value is NOTHING:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _put_filters(_: Any, name: str, filters: Any) -> None:
    warnings.resetwarnings()  # which also forgets the warnings already shown
    warnings.filters[:] = filters  # type: ignore[index]


def _pandas_options(pandas: Any) -> dict[str, Any]:
    config = sys.modules["pandas._config.config"]
    names = (name for name in config._registered_options if name not in config._deprecated_options)
    return {name: pandas.get_option(name) for name in names}


def _decimal(decimal: Any) -> dict[str, Any]:
    context = decimal.getcontext()
    return {name: getattr(context, name) for name in ("prec", "rounding", "Emin", "Emax")}


def _put_decimal(decimal: Any, name: str, value: Any) -> None:
    context = decimal.getcontext().copy()  # the old one may be shared with other threads
    setattr(context, name, value)
    decimal.setcontext(context)


TABLES = {
    "working folder": Table("os", lambda os: {"": os.getcwd()}, lambda os, _, v: os.chdir(v)),
    "os.environ": Table("os", lambda os: dict(os.environ), _put_variable),
    "sys.path": Table(
        "sys",
        lambda sys: {"": tuple(sys.path)},
        lambda sys, _, v: sys.path.__setitem__(slice(None), v),
    ),
    "warnings": Table("warnings", lambda w: {"": tuple(w.filters)}, _put_filters),
    "pandas": Table("pandas", _pandas_options, lambda pd, name, v: pd.set_option(name, v)),
    "numpy": Table(
        "numpy",
        lambda np: np.get_printoptions(),
        lambda np, name, v: np.set_printoptions(**{name: v}),
    ),
    "numpy errors": Table(
        "numpy", lambda np: np.geterr(), lambda np, name, v: np.seterr(**{name: v})
    ),
    "matplotlib": Table(
        "matplotlib",
        lambda mpl: {
            k: v for k, v in dict.items(mpl.rcParams) if k not in ("backend", "interactive")
        },
        lambda mpl, name, v: dict.__setitem__(mpl.rcParams, name, v),
    ),
    "sklearn": Table(
        "sklearn", lambda sk: sk.get_config(), lambda sk, name, v: sk.set_config(**{name: v})
    ),
    "decimal": Table("decimal", _decimal, _put_decimal),
}


def read_all() -> dict[str, Any]:
    return {
        f"<{group}:{name}>": value
        for group, table in TABLES.items()
        if table.module in sys.modules
        for name, value in table.get(sys.modules[table.module]).items()
    }


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The settings that differ. Those of a library that was loaded meanwhile all count."""
    return {
        name: after.get(name, NOTHING)
        for name in before.keys() | after.keys()
        if before.get(name, NOTHING) is not after.get(name, NOTHING)
        and repr(before.get(name, NOTHING)) != repr(after.get(name, NOTHING))
    }


def is_setting(name: str) -> bool:
    return name.startswith("<") and ":" in name


def read(name: str) -> Any:
    """The value of a random generator, or of a local module's global such as `<helper.n>`."""
    if name == RANDOM:
        return sys.modules["random"].getstate() if "random" in sys.modules else None
    if name == NUMPY_RANDOM:
        return numpy_random_state() if "numpy" in sys.modules else None
    module, _, variable = name[1:-1].rpartition(".")
    value = getattr(sys.modules.get(module), variable, NOTHING)
    return class_data(value) if isinstance(value, type) else value


def class_data(kind: type) -> dict[str, Any]:
    """The attributes of a class that are state, not code."""
    return {
        name: value
        for name, value in vars(kind).items()
        if not (name.startswith(("__", "_abc")) or callable(value) or hasattr(value, "__get__"))
    }


def put(name: str, value: Any) -> None:
    if name == RANDOM:
        import_module("random").setstate(value)
    elif name == NUMPY_RANDOM:
        kind, keys, *rest = value
        numpy = import_module("numpy")
        numpy.random.set_state((kind, numpy.frombuffer(keys, "u4"), *rest))
    elif is_setting(name):
        group, _, setting = name[1:-1].partition(":")
        if group in TABLES and (value is not NOTHING or group == "os.environ"):
            TABLES[group].put(import_module(TABLES[group].module), setting, value)
    else:
        module, _, variable = name[1:-1].rpartition(".")
        _put_global(import_module(module), variable, value)


def _put_global(module: Any, name: str, value: Any) -> None:
    """In place where that is possible, because `from helper import registry` holds the object."""
    old = getattr(module, name, NOTHING)
    if isinstance(old, type) and isinstance(value, dict):
        for attribute in class_data(old).keys() - value.keys():
            delattr(old, attribute)
        for attribute in value:
            _put_global(old, attribute, value[attribute])
    elif type(old) is not type(value) or is_fixed(old):
        setattr(module, name, value)
    elif isinstance(old, list | deque | dict | set):
        old.clear()
        (old.extend if isinstance(old, list | deque) else old.update)(value)
    elif kind_of(old) == "array" and (old.shape, old.dtype) == (value.shape, value.dtype):
        old[...] = value
    elif hasattr(old, "__dict__") and not callable(old):
        vars(old).clear()
        vars(old).update(vars(value))
    else:
        setattr(module, name, value)


def numpy_random_state() -> Any:
    from numpy import random

    state: Any = random.get_state()
    kind, keys, *rest = state
    return (kind, keys.tobytes(), *rest)
