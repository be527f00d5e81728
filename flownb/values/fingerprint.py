"""A digest of a value that is the same in every process, and a list of what was met inside it.

The value is pickled into a hash. Arrays go in straight from their buffers, and the user's classes
and functions by their code. A function's globals are only listed: who reads the fingerprint knows
which version of them counts.
"""

import functools
import io
import pickle
import re
import sys
import time
import types
from abc import ABCMeta
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Thread
from time import perf_counter
from typing import Any

import cloudpickle
import xxhash

from flownb.adapters import adapter
from flownb.adapters.base import Adapter
from flownb.engine.errors import FlowError
from flownb.values import bytecode, libraries
from flownb.values.digests import digest_of
from flownb.values.pickling import (
    ATOMS,
    CachedFunction,
    global_generator,
    is_copied,
    is_ordinary,
    left_out,
)

Global = tuple[dict[str, Any], str]
SLOW_TO_HASH = 0.01  # seconds
UNHASHED = (
    "opaque",
    "figure",
    "handle",
)  # with these traits, a digest does not even tell what a value is
BLIND = (*UNHASHED, "client", "signal")  # with these, two different values may have one digest
_ADDRESS = ("base_url", "url", "host", "port", "dsn", "database")
CLASS_NOISE = frozenset(
    "__dict__ __weakref__ __module__ __firstlineno__ __slotnames__ __static_attributes__ "
    "__abstractmethods__ __annotations_cache__ _abc_impl "
    # pydantic derives these from the fields, and puts addresses in them.
    "__pydantic_core_schema__ __pydantic_validator__ __pydantic_serializer__ __signature__ "
    "__pydantic_parent_namespace__ __pydantic_setattr_handlers__".split()
)
_DATA_LIBRARIES = frozenset(
    "builtins collections datetime decimal fractions numpy pandas pathlib polars pyarrow".split()
)
_SIGNALS = frozenset("Barrier BoundedSemaphore Condition Event Lock RLock Semaphore lock".split())
_RANDOM = ("numpy.Generator", "numpy.RandomState", "_random.Random")
_WORKERS = re.compile(r"threading\.Thread|concurrent.*\.(Future|Executor)|_?asyncio.*\.Future")
_SET_OPCODES = (b"\x8f\x94(", b"\x94\x91\x94")
_FEW_CELLS, _FEW_COLUMNS = 1_000_000, 500


@dataclass(slots=True)
class Fingerprint:
    digest: str
    definitions: list[Any] = field(default_factory=list)  # the user's classes and functions
    reads: list[Global] = field(default_factory=list)
    libraries: set[str] = field(default_factory=set)
    # What a digest cannot tell, as trait → the name of a type that has it:
    #   client    stands for something outside      opaque   has state that cannot be read
    #   iterator  is changed by being used          figure   is drawn on, and changed by being shown
    #   bound     works only on its own thread      set      may come back in another order
    #   queue     is a flownb.Queue                 object   is not plain data
    #   signal    is a lock or the like, which is there to be shared
    #   memory    is a database in memory           worker   stands for code that may still run
    #   generator holds one of the global random generators
    #   handle    is a client that follows from the code that made it, such as a lazy query
    #   cache     holds a function that remembers its results
    #   unsteady  holds a function, such as `datetime.now`, that never gives the same twice
    traits: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0  # that hashing took

    @property
    def blind(self) -> bool:
        """Whether two different values could have this digest."""
        return any(trait in self.traits for trait in BLIND)


_registered: dict[type, Callable[[Any], object]] = {}


def register_fingerprint(cls: type, fn: Callable[[Any], object]) -> None:
    """Say what identifies an instance of a class: `fn` returns it, as data that can be pickled."""
    if not (isinstance(cls, type) and callable(fn)) or cls.__module__ == "builtins":
        raise FlowError("register_fingerprint takes a class that is not built in, and a function.")
    _registered[cls] = fn
    _traits_of.cache_clear()


def _registered_for(kind: type) -> Callable[[Any], object] | None:
    return next((_registered[base] for base in kind.__mro__ if base in _registered), None)


def members_digest(value: Any) -> str | None:
    """Return a digest of a set of strings that leaves out their order. None for other values."""
    is_set = type(value) in (set, frozenset) and len(value) > 1
    return digest_of(sorted(value)) if is_set and {*map(type, value)} == {str} else None


def digest_again(value: object) -> str:
    """Return the digest alone, which is a little quicker, to see whether a value has changed."""
    return fingerprint(value, find_sets=False).digest


def fingerprint(
    value: object,
    *,
    by_value: bool = False,
    find_sets: bool = True,
    named: bool = True,
    using: "type[Hasher] | None" = None,
) -> Fingerprint:
    """Hash a value.

    `by_value` ignores which equal parts of the value are one object. Unless it is `named`, the
    name of a value that is a function does not count.
    """
    if type(value) in ATOMS:
        return Fingerprint(xxhash.xxh3_128_hexdigest(pickle.dumps(value, 5)))
    found, start = Fingerprint(""), perf_counter()
    sink = _Sink(found.traits if find_sets else {"set": ""})
    hasher = (using or Hasher)(sink, found)
    hasher.fast, hasher.unnamed, details = by_value, None if named else value, ""
    try:
        hasher.dump(value)
        details = _digest_details(hasher.details) if hasher.details else ""
    except Exception:
        if by_value:  # it refers to itself
            return fingerprint(value)
        # How far it got depends on the depth of the stack.
        found.traits["opaque"], sink.hash = type(value).__name__, xxhash.xxh3_128()
    finally:
        hasher.clear_memo()  # the hasher refers to itself, so it lingers until the collector runs
    if "set" in found.traits and any(
        a.ignores_set_order for a in libraries.adapters_of(type(value))
    ):
        del found.traits["set"]
    found.digest, found.seconds = sink.hash.hexdigest() + details, perf_counter() - start
    return found


def _digest_details(details: list[object]) -> str:
    """What only an annotation names is not used by the code, so it gives the value no traits."""
    sink = _Sink({"set": ""})
    hasher = Hasher(sink, Fingerprint(""))
    while details:
        hasher.dump(details)
        details, hasher.details = hasher.details, []
    hasher.clear_memo()
    return "+" + sink.hash.hexdigest()


def traits_of(kind: Any) -> dict[str, str]:
    """Return the traits that all instances of a type have."""
    return _traits_of(kind)


@functools.lru_cache(maxsize=1024)
def _traits_of(kind: Any) -> dict[str, str]:
    library, name = libraries.library_of(kind), kind.__name__
    bases = [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]
    traits: tuple[str, ...] = ()
    if _registered_for(kind):
        traits = ("object",)
    elif library == "flownb" and name == "Queue":
        traits = ("queue", "client")
    elif (
        (library == "flownb" and hasattr(kind, "_ipython_display_"))
        or (library in ("threading", "_thread", "asyncio") and name in _SIGNALS)
        or any(base.startswith("ipywidgets") for base in bases)  # they lead to the whole kernel
        or libraries.is_a(kind, libraries.SHELL)
    ):
        traits = ("signal",)
    elif "unittest.mock.NonCallableMock" in bases:  # it grows when it is looked at
        traits = ("opaque", "iterator")
    elif _is_proxy(kind):  # even a look at its attributes runs code, which may fail
        traits = ("opaque", "object")
    elif "_thread._local" in bases:
        traits = ("opaque", "object", "bound")
    elif libraries.is_client(kind):
        bound = any(base.startswith("sqlite3.") for base in bases)
        traits = ("client", *["bound"] * bound, *["iterator"] * name.endswith(("Cursor", "Thread")))
    elif libraries.is_a(kind, "matplotlib.Artist"):
        traits = ("figure",)
    elif issubclass(kind, Iterator) or libraries.is_a(kind, *_RANDOM):
        traits = ("iterator",)
    elif library not in _DATA_LIBRARIES:
        traits = ("object",)
    if any(map(_WORKERS.fullmatch, bases)):
        traits += ("worker",)
    return dict.fromkeys(traits, name)


def _is_proxy(kind: type) -> bool:
    is_unknown = libraries.unknown_among([libraries.library_of(kind) or "builtins"])
    return bool(is_unknown) and any("__class__" in vars(base) for base in kind.__mro__[:-1])


class _Sink:
    def __init__(self, traits: dict[str, str]) -> None:
        self.hash = xxhash.xxh3_128()
        self._traits = traits

    def write(self, data: Any) -> None:
        self.hash.update(data)
        # The pickler reports no sets, but its output shows them. A false alarm costs only time.
        if (
            "set" not in self._traits
            and type(data) is bytes
            and any(opcodes in data for opcodes in _SET_OPCODES)
        ):
            self._traits["set"] = "set"

    def buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.hash.update(xxhash.xxh3_128_digest(buffer.raw()))


def record(label: str, *parts: object) -> tuple[Any, ...]:
    # The parts go in as state, which is written after the object is memoised: cycles end there.
    return str, (label,), parts


class Hasher(pickle.Pickler):
    def __init__(self, sink: _Sink, found: Fingerprint) -> None:
        super().__init__(sink, 5, buffer_callback=sink.buffer)
        self._found = found
        self.details: list[object] = []  # hashed apart: see `digests`
        self.unnamed: object = None
        self._ordinary: set[type] = set()
        self._reducers: dict[type, Callable[[Any], Any]] = {}

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in self._ordinary or obj is str:
            return NotImplemented
        if kind not in self._reducers:
            self._reducers[kind] = self._choose(kind)
        return self._reducers[kind](obj)

    def _choose(self, kind: Any) -> Callable[[Any], Any]:
        if issubclass(kind, type):
            return self._class
        if issubclass(kind, types.ModuleType):
            return self._module
        if kind is types.FunctionType:
            return self._function
        if kind is CachedFunction:
            return self._cached
        if kind in _SIMPLE:
            return _SIMPLE[kind]
        library = self._library(kind.__module__, kind)
        traits, name = traits_of(kind), kind.__name__
        if identify := _registered_for(kind):
            self._found.traits |= traits
            return lambda obj: record("registered", kind, identify, identify(obj))
        if traits.keys() == {"iterator"}:
            return self._iterator
        self._found.traits |= {
            t: n for t, n in traits.items() if t != "client" or "queue" in traits
        }
        if "queue" in traits:
            return lambda queue: record(name, queue.name)
        if "client" in traits:
            return self._client
        if traits.keys() & {"opaque", "figure", "signal"}:
            return lambda obj: record(name)
        if library == "numpy" and name == "ndarray":
            return _array
        if library == "pandas":
            return self._pandas
        if adapted := libraries.adapters_of(kind):
            return functools.partial(self._adapted, adapted)
        if is_ordinary(kind):
            self._ordinary.add(kind)
        return self._instance

    def _adapted(self, adapters: list[Adapter], obj: Any) -> Any:
        for each in adapters:
            if (parts := each.identity(obj, self._found.traits)) is not None:
                return record(type(obj).__name__, *parts)
        return self._instance(obj, sorts_sets=any(each.ignores_set_order for each in adapters))

    def _library(self, module: str | None, kind: type | None = None) -> str:
        if module is None or libraries.is_local(module):
            return ""
        top = libraries.library_of(kind) if kind else module.partition(".")[0]
        if not (kind and adapter(top).is_data(kind)):
            self._found.libraries.add(top)
        return top

    def _class(self, kind: type) -> Any:
        if self._library(kind.__module__, kind):
            return record("class", f"{kind.__module__}.{kind.__qualname__}")
        self._found.definitions.append(kind)
        members = _without_order(vars(kind))
        body = [(k, members[k]) for k in sorted(members) if k not in CLASS_NOISE]
        self.details.append(" ".join(name for name in members if not name.startswith("_")))
        if isinstance(kind, ABCMeta) and (registered := sys.modules["_abc"]._get_dump(kind)[0]):
            self.details.append(sorted((reference() for reference in registered), key=repr))
        # Reading a class's annotations may create them.
        body = [(k, v) for k, v in body if k != "__annotations__" or v]
        return record("class", kind.__qualname__, type(kind), kind.__bases__, body)

    def _module(self, module: types.ModuleType) -> Any:
        if not self._library(module.__name__) and module.__name__ != "__main__":
            space = vars(module)
            self._found.reads += [(space, name) for name in space if not name.startswith("__")]
        return record("module", module.__name__)

    def _function(self, function: types.FunctionType) -> Any:
        space = function.__globals__
        extras = (function.__defaults__, function.__kwdefaults__, function.__closure__)
        if "__file__" in space and self._library(space.get("__name__")):
            if space["__name__"].startswith("flownb.adapters."):  # it stands for what it wraps
                return record("global", self._library(function.__module__), function.__name__)
            name = f"{space['__name__']}.{function.__qualname__}"
            if libraries.UNPREDICTABLE.fullmatch(name):
                self._found.traits["unsteady"] = name
            # A decorator's wrapper holds the user's function.
            wraps = is_copied(function) or libraries.is_local(function.__module__)
            if wraps and "registry" in vars(function):  # singledispatch, whose closure has a cache
                return record("function", name, vars(function)["registry"])
            return record("function", name, *(extras if wraps else ()))
        code = bytecode.read(function.__code__)
        self._found.definitions.append(function)
        self._found.reads += [(space, name) for name in code.reads]
        if function is not self.unnamed:
            self.details.append(f"{function.__name__}()")
        with suppress(NameError):  # from Python 3.14 they are worked out when first asked for
            if hints := function.__annotations__:
                self.details += [f"{[*hints]}", *hints.values()]
        imported = [self._imported(space, *entry) for entry in code.imports]
        return record("function", code.digest, function.__doc__, *extras, vars(function), imported)

    def _cached(self, cached: Any) -> Any:
        if libraries.is_local(cached.__module__):
            self._found.traits["cache"] = cached.__name__
        return record("cached", cached.__wrapped__)

    def _imported(self, space: dict[str, Any], name: str, level: int, names: Any) -> object:
        if level or libraries.is_local(name):
            try:
                return __import__(name, space, None, names, level)
            except ImportError:
                return None
        self._library(name)
        return name

    def _client(self, client: object) -> Any:
        kind = type(client)
        if adapter(libraries.library_of(kind)).is_handle(client):
            self._found.traits["handle"] = kind.__name__
            return record(kind.__name__)
        self._found.traits["client"] = kind.__name__
        address = (getattr(client, name, None) for name in _ADDRESS)
        shown = [a for a in address if isinstance(a, str | int) or type(a).__name__ == "URL"]
        own = getattr(client, "__dict__", {})  # a session or a connection holds its engine
        behind = (getattr(own.get(name), "url", "") for name in ("bind", "engine"))
        in_memory = any(libraries.IN_MEMORY_URL.match(str(a)) for a in (*shown, *behind))
        with suppress(Exception):  # a closed connection refuses to tell
            in_memory |= libraries.takes_turns(kind) and getattr(client, "filename", None) == ""
        if in_memory:
            self._found.traits |= dict.fromkeys(("bound", "memory"), "database in memory")
        return record(type(client).__name__, *map(str, shown), *work_of(client))

    def _opaque(self, obj: object) -> Any:
        self._found.traits.setdefault("opaque", type(obj).__name__)
        return record(type(obj).__name__)

    def _iterator(self, obj: Any) -> Any:
        if name := global_generator(obj):  # it has versions of its own
            self._found.traits["generator"] = type(obj).__name__
            return record("global", name)
        if isinstance(obj, io.IOBase) and obj.closed:
            return record("closed file", getattr(obj, "name", None))
        self._found.traits["iterator"] = type(obj).__name__
        if isinstance(obj, io.TextIOWrapper):  # cloudpickle would take its whole text
            return self._opaque(obj)
        if isinstance(obj, types.GeneratorType) and (frame := getattr(obj, "gi_frame", None)):
            # What is left of it is code that has yet to run, and may draw on other iterators.
            cells = tuple(types.CellType() for _ in frame.f_code.co_freevars)
            code = types.FunctionType(frame.f_code, frame.f_globals, closure=cells)
            lazy = [v for v in frame.f_locals.values() if isinstance(v, Iterator) or callable(v)]
            self._opaque(obj)
            return record("generator", code, lazy)
        return self._instance(obj)

    def _instance(self, obj: Any, *, sorts_sets: bool = False) -> Any:
        if type(obj) is types.BuiltinMethodType and _reads_clock(obj):
            self._found.traits["unsteady"] = obj.__name__
        try:
            special = cloudpickle.Pickler.dispatch_table.get(type(obj))
            reduced = special(obj) if special else obj.__reduce_ex__(5)
        except Exception:
            return self._opaque(obj)
        if isinstance(reduced, str):
            if not reduced.replace(".", "").isidentifier():  # so no module has it
                return self._opaque(obj)
            self._library(getattr(obj, "__module__", None))
            return record("global", getattr(obj, "__module__", None), reduced)
        if extra := left_out(obj, reduced):
            self.details.append(extra)
        if len(reduced) > 2 and type(reduced[2]) is dict:
            return (*reduced[:2], _without_order(reduced[2], all_names=sorts_sets), *reduced[3:])
        return reduced

    def _pandas(self, obj: Any) -> Any:
        name = type(obj).__name__
        if extra := left_out(obj):
            self.details.append(extra)
        if name == "DataFrame" and obj.shape[1] <= _FEW_COLUMNS:
            # By column, so that the way pandas happens to group them does not count.
            columns = list(obj._iter_column_arrays())
            strided = (c for c in columns if hasattr(c, "strides") and not c.flags.c_contiguous)
            if obj.size <= _FEW_CELLS or next(strided, None) is None:
                return record(name, obj.columns, obj.index, columns, obj.attrs)
        if name == "Series":
            return record(name, obj.name, obj.index, obj._values, obj.attrs)
        if hasattr(obj, "__arrow_array__") and "_pa_array" in getattr(obj, "__dict__", ()):
            return record(name, repr(obj.dtype), _compact(obj._pa_array))
        if name in ("DatetimeArray", "TimedeltaArray", "PeriodArray", "Categorical", "StringArray"):
            return record(name, obj.dtype, obj._ndarray, getattr(obj, "freq", None))
        reduced = self._instance(obj)
        if len(reduced) > 2 and isinstance(reduced[2], dict):
            state = {k: v for k, v in reduced[2].items() if k not in ("_cache", "_readonly")}
            return (*reduced[:2], state, *reduced[3:])
        return reduced


def work_of(client: object) -> list[Any]:
    """Return the code and the data of a thread that has yet to be started."""
    if not isinstance(client, Thread) or client.ident is not None:
        return []
    given = ("_target", "_args", "_kwargs")
    return [
        type(client),
        *(v for name, v in vars(client).items() if name in given or name[0] != "_"),
    ]


def _reads_clock(function: Any) -> bool:
    return function in (time.time, time.time_ns) or function.__name__ in libraries.READS_THE_DATE


def _without_order(state: Mapping[str, Any], *, all_names: bool = False) -> Mapping[str, Any]:
    """Sort the sets under special names, which libraries keep for themselves."""
    sets = {
        name: sorted(value, key=repr)
        for name, value in state.items()
        if type(value) in (set, frozenset)
        and len(value) > 1
        and (str(name).endswith("__") or all_names)
    }
    return {**state, **sets} if sets else state


def _array(array: Any) -> Any:
    kind = repr(array.dtype.descr) if array.dtype.names else array.dtype.str
    if array.dtype.hasobject:
        return record("objects", kind, array.shape, array.tolist())
    transposed = array.flags.f_contiguous and not array.flags.c_contiguous
    flat = (array.T if transposed else array).ravel()
    content = xxhash.xxh3_128_digest(flat.view("u1") if flat.nbytes else b"")
    return record("array", f"{kind}{array.shape}{transposed}".encode() + content)


def _compact(column: Any) -> Any:
    """Arrow data, without the rest of the buffers that a small slice looks into."""
    if 0 < len(column) < 100_000:
        return sys.modules["pyarrow"].concat_arrays(column.chunks)
    return column.chunks


def _cell(cell: types.CellType) -> Any:
    try:
        return record("cell", cell.cell_contents)
    except ValueError:
        return record("empty cell")


_SIMPLE: dict[type, Callable[[Any], Any]] = {
    types.CellType: _cell,
    types.CodeType: lambda code: record("code", bytecode.read(code).digest),
    types.MethodType: lambda method: record("method", method.__func__, method.__self__),
    types.MemberDescriptorType: lambda slot: record("slot", slot.__name__),
    types.MappingProxyType: lambda proxy: record("proxy", dict(proxy)),
    property: lambda p: record("property", p.fget, p.fset, p.fdel),
    classmethod: lambda method: record("classmethod", method.__func__),
    staticmethod: lambda method: record("staticmethod", method.__func__),
    functools.cached_property: lambda p: record("cached property", p.func),
}
