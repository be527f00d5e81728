"""Process-wide state that cells can change, as variables with names such as `<os.environ:HOME>`."""

import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from flownb.analysis.habits import NUMPY_RANDOM, RANDOM
from flownb.values.info import NOTHING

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


def read_generator(name: str) -> Any:
    if name == RANDOM:
        return sys.modules["random"].getstate() if "random" in sys.modules else None
    return numpy_random_state() if "numpy" in sys.modules else None


def put(name: str, value: Any) -> None:
    if name == RANDOM:
        import_module("random").setstate(value)
    elif name == NUMPY_RANDOM:
        kind, keys, *rest = value
        numpy = import_module("numpy")
        numpy.random.set_state((kind, numpy.frombuffer(keys, "u4"), *rest))
    else:
        group, _, setting = name[1:-1].partition(":")
        if group in TABLES and (value is not NOTHING or group == "os.environ"):
            TABLES[group].put(import_module(TABLES[group].module), setting, value)


def numpy_random_state() -> Any:
    from numpy import random

    state: Any = random.get_state()
    kind, keys, *rest = state
    return (kind, keys.tobytes(), *rest)
