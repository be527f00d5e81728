"""Process state as resources with get, put and digest: settings, generators and module globals."""

import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Container, Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

from flownb.adapters import adapter, loaded
from flownb.adapters.base import SettingGroup
from flownb.engine.access import NUMPY_RANDOM, RANDOM, Kind, Resource
from flownb.tracing import module_globals
from flownb.tracing.module_globals import SavedContents
from flownb.values import held, libraries
from flownb.values.digests import digest_of
from flownb.values.fingerprint import fingerprint
from flownb.values.info import NOTHING, is_fixed

PATCHED = Resource(Kind.SETTING, "", "patches")
"""Stands for the changes to libraries that no table can read back."""
CONFIGURED = Resource(Kind.SETTING, "", "procedures")
"""The same, for those that are only suspected from a call that returns nothing."""
LOG_HANDLERS = Resource(Kind.SETTING, "handlers", "logging")
STREAMS = [Resource(Kind.SETTING, f"sys.{name}", "attribute") for name in ("stdout", "stderr")]
HELD, CALLED = "held", "called"
"""The owners of a library's own objects, and of the calls whose effect cannot be undone."""
_ATTRIBUTE = "attribute"
_MAY_LACK = ("os.environ", "logging", "mocks")
_PER_THREAD = frozenset({"decimal", "numpy", "numpy errors", "sklearn"})


def calls_of(library: str) -> Resource:
    """Return what stands for the options that an unknown library has been given."""
    return Resource(Kind.SETTING, "", f"{library} calls")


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


def _put_option(pandas: Any, name: str, value: Any) -> None:
    if pandas.get_option(name) is not value:  # setting one may import a library that is not there
        pandas.set_option(name, value)


def _decimal(decimal: Any) -> dict[str, Any]:
    context = decimal.getcontext()
    return {name: getattr(context, name) for name in ("prec", "rounding", "Emin", "Emax")}


def _put_decimal(decimal: Any, name: str, value: Any) -> None:
    setattr(decimal.getcontext(), name, value)


def _loggers(logging: Any) -> dict[str, Any]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    levels = {f"level of {each.name}": each.level for each in loggers if getattr(each, "level", 0)}
    # A library gives its own loggers their handlers once, when it is imported.
    handlers = {
        f"handlers of {each.name}": tuple(each.handlers)
        for each in loggers[1:]
        if getattr(each, "handlers", ()) and _is_the_users(each.name.partition(".")[0])
    }
    return levels | handlers | {"handlers": tuple(logging.root.handlers)}


def _is_the_users(logger: str) -> bool:
    return logger not in sys.modules or libraries.is_local(logger)


def _put_logger(logging: Any, name: str, value: Any) -> None:
    what, _, logger = name.partition(" of ")
    if what == "handlers":  # `basicConfig` sets no level while there are any
        logging.getLogger(logger).handlers[:] = () if value is NOTHING else value
    else:
        logging.getLogger(logger).setLevel(0 if value is NOTHING else value)


def _put_mocks(mock: Any, name: str, wanted: Any) -> None:
    active, wanted = mock._patch._active_patches, () if wanted is NOTHING else wanted
    while active != list(wanted[: len(active)]):
        active[-1].stop()
    for patch in wanted[len(active) :]:
        patch.start()


def _single(module: str, getter: str, setter: str) -> SettingGroup:
    return SettingGroup(
        module, lambda m: {"": getattr(m, getter)()}, lambda m, _, v: getattr(m, setter)(v)
    )


_GROUPS = {
    "working folder": _single("os", "getcwd", "chdir"),
    "recursion": _single("sys", "getrecursionlimit", "setrecursionlimit"),
    "digits": _single("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "csv": _single("csv", "field_size_limit", "field_size_limit"),
    "calendar": _single("calendar", "firstweekday", "setfirstweekday"),
    "locale": SettingGroup(
        "locale", lambda m: {"": m.setlocale(m.LC_ALL)}, lambda m, _, v: m.setlocale(m.LC_ALL, v)
    ),
    "stdin": SettingGroup(
        "sys",
        lambda sys: {"": sys.stdin.tell()} if isinstance(sys.stdin, io.StringIO) else {},
        lambda sys, _, place: isinstance(sys.stdin, io.StringIO) and sys.stdin.seek(place),
    ),
    "mocks": SettingGroup(
        "unittest.mock", lambda mock: {"": tuple(mock._patch._active_patches)}, _put_mocks
    ),
    "logging": SettingGroup("logging", _loggers, _put_logger),
    "os.environ": SettingGroup("os", lambda os: dict(os.environ), _put_variable),
    "sys.path": SettingGroup(
        "sys",
        lambda sys: {"": tuple(sys.path)},
        lambda sys, _, v: sys.path.__setitem__(slice(None), v),
    ),
    "warnings": SettingGroup("warnings", lambda w: {"": tuple(w.filters)}, _put_filters),
    "pandas": SettingGroup("pandas", _pandas_options, _put_option),
    "numpy": SettingGroup(
        "numpy",
        lambda np: np.get_printoptions(),
        lambda np, name, v: np.set_printoptions(**{name: v}),
    ),
    "numpy errors": SettingGroup(
        "numpy", lambda np: np.geterr(), lambda np, name, v: np.seterr(**{name: v})
    ),
    "matplotlib": SettingGroup(
        "matplotlib",
        lambda mpl: {
            k: v for k, v in dict.items(mpl.rcParams) if k not in ("backend", "interactive")
        },
        lambda mpl, name, v: dict.__setitem__(mpl.rcParams, name, v),
    ),
    "sklearn": SettingGroup(
        "sklearn", lambda sk: sk.get_config(), lambda sk, name, v: sk.set_config(**{name: v})
    ),
    "decimal": SettingGroup("decimal", _decimal, _put_decimal),
}


def _group_of(setting: Resource) -> SettingGroup | None:
    owner = setting.owner
    return _GROUPS.get(owner) or adapter(owner.partition(" ")[0]).settings.get(owner)


def is_per_thread(setting: Resource) -> bool:
    return setting.owner in _PER_THREAD or bool((group := _group_of(setting)) and group.per_thread)


def settings() -> dict[Resource, Any]:
    return {
        Resource(Kind.SETTING, name, owner): value
        for groups in (_GROUPS, *(each.settings for each in loaded()))
        for owner, group in groups.items()
        if sys.modules.get(group.module)
        for name, value in group.get(sys.modules[group.module]).items()
    }


def attributes(dotted_names: Iterable[str]) -> dict[Resource, Any]:
    """Return those attributes of libraries whose module or class is loaded."""
    found = {}
    for dotted in dotted_names:
        path, _, name = dotted.rpartition(".")
        with suppress(AttributeError, ImportError, TypeError, ValueError):
            if path.partition(".")[0] in sys.modules:
                owner = pkgutil.resolve_name(path)
                has_dict = type(owner).__dictoffset__
                value = vars(owner).get(name, NOTHING) if has_dict else getattr(owner, name)
                found[Resource(Kind.SETTING, dotted, _ATTRIBUTE)] = value
    return found


def held_objects(objects: Iterable[object]) -> dict[Resource, Any]:
    return {Resource(Kind.SETTING, str(id(each)), HELD): SavedContents(each) for each in objects}


def globals_beside(functions: Iterable[str]) -> dict[Resource, Resource]:
    """Return the data in the modules and packages of these functions, if they are loaded."""
    found: list[Resource] = []
    for dotted in functions:
        with suppress(AttributeError, ImportError, KeyError, ValueError):
            package = sys.modules[dotted.partition(".")[0]]
            module = sys.modules[pkgutil.resolve_name(dotted).__module__]
            names = [name for name, value in list(vars(package).items()) if is_fixed(value)]
            found += [Resource(Kind.GLOBAL, name, package.__name__) for name in names]
            for name, value in list(vars(module).items()):
                is_its_class = isinstance(value, type) and value.__module__ == module.__name__
                if is_fixed(value) or held.is_data(value) or is_its_class:
                    found.append(Resource(Kind.GLOBAL, name, module.__name__))
    return {Resource(Kind.SETTING, str(r), HELD): r for r in found if not r.name.startswith("__")}


def registries(names: Container[str]) -> dict[Resource, Any]:
    """Return these libraries' global containers, each known by the notebook's classes in it."""
    found = {}
    for name, module in sys.modules.copy().items() if names else ():
        space = vars(module) if name.partition(".")[0] in names else {}
        for attribute, value in list(space.items()):
            if type(value) in (dict, list, set) and not attribute.startswith("__"):
                members = [*(value.values() if type(value) is dict else value)]
                inside = module_globals.nearby(members[::-1])  # the newest come last
                ours = [id(c) for c in inside if isinstance(c, type) and c.__module__ == "__main__"]
                saved = SavedContents(value, digest_of(sorted(ours)), is_deep=False)
                found[Resource(Kind.SETTING, str(id(value)), HELD)] = saved
    return found


def _put_attribute(dotted: str, value: Any) -> None:
    path, _, name = dotted.rpartition(".")
    owner = pkgutil.resolve_name(path)
    if value is not NOTHING:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def changes(before: dict[Resource, Any], after: dict[Resource, Any]) -> dict[Resource, Any]:
    """Return the settings that differ. Those of a library that was loaded meanwhile all count."""
    return {
        name: after.get(name, NOTHING)
        for name in before.keys() | after.keys()
        if before.get(name, NOTHING) is not after.get(name, NOTHING)
        and repr(before.get(name, NOTHING)) != repr(after.get(name, NOTHING))
    }


def get(resource: Resource) -> Any:
    """Return a generator's state, or a digest of a module's global: enough to see a change."""
    if resource == RANDOM:
        return sys.modules["random"].getstate() if "random" in sys.modules else None
    if resource.kind is Kind.GLOBAL:
        return module_globals.digest_now(resource)
    if resource != NUMPY_RANDOM:
        return adapter(resource.name).get()
    if "numpy" not in sys.modules:
        return None
    kind, keys, *rest = import_module("numpy.random").get_state()
    return (kind, keys.tobytes(), *rest)


def has_moved(resource: Resource, before: Any, now: Any) -> bool:
    """A library that was imported meanwhile has a new generator, but need not have used it."""
    if before is not None or now is None or not resource.is_generator:
        return bool(now != before)
    if resource == NUMPY_RANDOM:  # seeding it from the system leaves this first word and position
        return (now[1][:4], now[2]) != ((1 << 31).to_bytes(4, sys.byteorder), 623)
    return not adapter(resource.name).is_untouched()


def put(resource: Resource, value: Any) -> None:
    if resource == RANDOM:
        import_module("random").setstate(value)
    elif resource == NUMPY_RANDOM:
        kind, keys, *rest = value
        numpy = import_module("numpy")
        numpy.random.set_state((kind, numpy.frombuffer(keys, "u4"), *rest))
    elif resource.is_generator:
        adapter(resource.name).put(value)
    elif resource.kind is Kind.GLOBAL:
        module_globals.put(resource, value)
    elif isinstance(value, SavedContents):
        value.put_back()
    elif resource.owner == _ATTRIBUTE:
        _put_attribute(resource.name, value)
    elif (group := _group_of(resource)) and (value is not NOTHING or resource.owner in _MAY_LACK):
        group.put(import_module(group.module), resource.name, value)


def digest(resource: Resource, value: Any) -> str:
    if resource.kind in (Kind.SETTING, Kind.STATE):  # its text says it all
        return digest_of(repr(value))
    if isinstance(value, module_globals.PickledState):
        return value.saved.digest
    return fingerprint(value).digest
