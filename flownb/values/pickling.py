"""Values as bytes, for the store and for other processes.

Two things never travel as copies. A *known* object (a class, say) is written as a token that the
reader resolves, so it comes back as itself. A function of the notebook's *namespace* is written
without its globals, and comes back attached to the reader's namespace.
"""

import copyreg
import functools
import io
import itertools
import linecache
import marshal
import math
import pickle
import pkgutil
import struct
import sys
import types
from ast import literal_eval
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, EnumType
from importlib import import_module
from importlib.util import MAGIC_NUMBER
from typing import Any

import cloudpickle

from flownb.adapters import adapter
from flownb.values import libraries, sources

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_DATA = ATOMS | {list, tuple, set, dict}
CachedFunction = type(functools.cache(len))
DEFINITIONS = (types.FunctionType, type, CachedFunction)
_FUNCTION_STATE = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__dict__",
)
_OWN_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__slots__")
_OWN_MAKING = ("__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")
_HOOKS = ("__new__", "__init__", "__setitem__", "append", "extend")
_TABLES = cloudpickle.Pickler.dispatch_table.maps[::-1]
# Values in store format 1 name our helpers by the modules that held them then.
_MOVED = {
    "flownb.analysis.pickling": __name__,
    "flownb.analysis.known": "flownb.values.info",
    "flownb.cells.aliases": "flownb.values.alias_packing",
}
_NEW = vars(copyreg)["__newobj__"]
_NANS = [pickle.BINFLOAT + struct.pack(">d", nan) for nan in (math.nan, -math.nan)]
_EXCEPTION_LINKS = ("__cause__", "__context__", "__suppress_context__")
_MAX_FRAME = 1 << 20
_IN_BAND = 1 << 16  # smaller buffers are not worth a place of their own


@dataclass(slots=True)
class Packed:
    data: bytes
    buffers: Sequence[Any] = ()  # large arrays, as views of their own memory

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self.data, [bytearray(buffer) for buffer in self.buffers])

    @property
    def size(self) -> int:
        return len(self.data) + sum(map(len, self.buffers))


def is_copied(definition: Any) -> bool:
    """Whether another process cannot import this class or function, and so gets a copy."""
    module = getattr(definition, "__module__", None)
    if module == "__main__" or module not in sys.modules:
        return True
    found: Any = sys.modules[module]
    for part in getattr(definition, "__qualname__", "<none>").split("."):
        found = getattr(found, part, None)
    return found is not definition


@functools.lru_cache(maxsize=1024)
def is_ordinary(kind: type) -> bool:
    """Whether it is a class of the user's, whose instances are no more than their attributes."""
    return (
        all(
            libraries.is_local(base.__module__) and vars(base).keys().isdisjoint(_OWN_PICKLING)
            for base in kind.__mro__[:-1]
        )
        and any("__dict__" in vars(base) for base in kind.__mro__)  # SWIG's types name no library
    )


def global_generator(obj: object) -> str:
    """Return the name of a library's global generator, which an object such as SciPy's may hold."""
    if type(obj).__name__ in ("Random", "RandomState"):
        for module, name in (("random", "_inst"), ("numpy.random.mtrand", "_rand")):
            if getattr(sys.modules.get(module), name, None) is obj:
                return f"{module}:{name}"
    return ""


def _arguments_of(counter: "itertools.count[Any]") -> Any:
    return literal_eval(f"{repr(counter)[5:-1]},)")


def copy_of_count(counter: "itertools.count[Any]") -> "itertools.count[Any]":
    return itertools.count(*_arguments_of(counter))


def dict_of(obj: object) -> Any:
    """Return an object's `__dict__` or None, without asking a `__getattr__`, which may fail."""
    return getattr(obj, "__dict__", None) if type(obj).__dictoffset__ else None


def left_out(obj: Any, reduced: Any = ()) -> dict[str, Any]:
    """Return the attributes that an object's own way of pickling would lose for good."""
    kind = type(obj)
    if libraries.is_a(kind, "pandas.NDFrame"):
        known = {*kind._internal_names_set, *kind._metadata, *kind._accessors, "_attrs"}
        return {name: value for name, value in vars(obj).items() if name not in known}
    if len(reduced) < 2 or libraries.library_of(kind):
        return {}
    state = (reduced[2] if len(reduced) > 2 else None) or {}
    if hasattr(kind, "__setstate__"):  # which makes anew what is not data, such as a lock
        kept = state if type(state) is dict else {}
        data = (p for p in (dict_of(obj) or {}).items() if type(p[1]) in _DATA)
        return {k: v for k, v in data if kept.get(k, kept) is not v}
    if type(state) is not dict or (reduced[0] is not _NEW and _reduces_itself(kind)):
        return {}
    own = (dict_of(obj) or {}).items()
    if isinstance(obj, Enum):
        return {k: v for k, v in own if not k.startswith("_")}
    return {k: v for k, v in own if state.get(k, state) is not v}


def _reduces_itself(kind: type) -> bool:
    ours = (base for base in kind.__mro__ if not libraries.library_of(base))
    return any(vars(base).keys() & {"__reduce__", "__reduce_ex__"} for base in ours)


class _MetNaN(Exception):
    pass


class _File:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.refuses_nan = True

    def write(self, data: Any) -> None:
        # A longer piece is the content of one large string, which the pickler writes apart.
        is_frame = type(data) is bytes and len(data) < _MAX_FRAME
        if self.refuses_nan and is_frame and any(map(data.__contains__, _NANS)):
            raise _MetNaN
        self.pieces.append(bytes(data))


class _NaN:
    """Stands for one NaN object. The pickle's memo keeps it one."""

    def __init__(self, value: float) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        modules = (math, sys.modules.get("numpy", math))
        return _nan, (next((m.__name__ for m in modules if m.nan is self._value), ""),)


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    token: Callable[[Any], Any] | None = None  # gives what stands for an object, if anything does

    def __init__(
        self, known: Mapping[int, object] | None = None, namespace: dict[str, Any] | None = None
    ) -> None:
        self._file = _File()
        buffers: list[memoryview] = []

        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if len(raw) >= _IN_BAND:
                buffers.append(raw)
            return len(raw) < _IN_BAND

        # As one dict, since looking in cloudpickle's ChainMap is a Python call for each object.
        self.dispatch_table = {k: v for table in _TABLES for k, v in table.items()}
        if self.token:
            self.persistent_id = self.token
        super().__init__(self._file, 5, set_aside)
        self._buffers = buffers
        self._known = known or {}
        self._namespace = namespace
        self._ordinary: set[type] = set()
        self._memo: dict[Any, Any] = {}  # of the adapters
        self.copied: list[Any] = []  # the classes and functions that were written out whole

    def pack(self, value: object) -> Packed:
        try:
            self.dump(value)
        except _MetNaN:
            # Only a hook that is called for every object sees floats, so it waits until now.
            self._start_again()
            self.dump(value)
        return Packed(b"".join(self._file.pieces), self._buffers)

    def _start_again(self) -> None:
        """`x in values` finds a NaN only by its identity, so that has to come back too."""
        others, nans = self.token, dict[int, _NaN]()

        def token(obj: Any) -> Any:
            if type(obj) is float and obj != obj:
                return nans.setdefault(id(obj), _NaN(obj))
            return others(obj) if others else None

        self._file.refuses_nan = False
        del self._file.pieces[:], self._buffers[:], self.copied[:]
        self.persistent_id = token
        self.clear_memo()

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if kind in self._ordinary:  # the pickler asks about each of a million objects
            return NotImplemented
        if is_ordinary(kind) and not _has_hooks(kind):
            self._ordinary.add(kind)
        return self.reduce(obj)

    def reduce(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if isinstance(obj, DEFINITIONS):
            if id(obj) in self._known:
                return resolve, (self._known[id(obj)],)
            if is_copied(obj):
                self.copied.append(obj)
            if isinstance(obj, types.FunctionType) and obj.__globals__ is self._namespace:
                state = {name: getattr(obj, name) for name in _FUNCTION_STATE}
                return _function, (obj.__code__, obj.__closure__), state, None, None, _fill
            if isinstance(obj, CachedFunction) and is_copied(obj):
                return _cached, (obj.__wrapped__, obj.cache_parameters())
            if "__slots__" in vars(obj) and is_copied(obj) and not isinstance(obj, EnumType):
                reduced = super().reducer_override(obj)
                reduced[1][3]["__slots__"] = obj.__slots__  # type: ignore[union-attr]
                return reduced  # cloudpickle would make the class first, and so without them
        elif isinstance(obj, types.CodeType):
            # The lines travel too, or a traceback could not show a notebook's code.
            origin = (MAGIC_NUMBER, obj.co_filename, (obj.co_name, obj.co_firstlineno))
            return _code, (marshal.dumps(obj), sources.lines_in_memory(obj.co_filename), origin)
        elif isinstance(obj, types.CellType):
            # Filled afterwards, so that closures which share a cell still do.
            state = {"cell_contents": obj.cell_contents} if obj != types.CellType() else None  # type: ignore[assignment]
            return _cell, (), state, None, None, _fill
        elif type(obj) is functools.cached_property:  # it holds a lock, up to Python 3.11
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        elif type(obj) is itertools.count and sys.version_info >= (3, 14):  # figures hold some
            return itertools.count, _arguments_of(obj)
        elif (
            own := adapter(libraries.library_of(kind)).pickled(obj, self._memo)
        ) is not NotImplemented:
            return own
        elif issubclass(kind, io.IOBase) and obj.closed:
            return _closed_file, (getattr(obj, "name", None),)
        elif name := global_generator(obj):
            return pkgutil.resolve_name, (name,)
        elif kind is io.TextIOWrapper and obj not in (sys.stdout, sys.stderr):
            raise TypeError("it is an open file")
        elif isinstance(obj, BaseException) and _is_plain_error(kind):
            return _reduce_error(obj)
        elif issubclass(kind, dict) and id(dict_of(obj)) == id(obj):
            return _own_attributes, (kind,), None, None, iter(obj.items())
        elif kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            if not (obj.flags.writeable or obj.flags.forc):
                return _read_only, (obj.copy(),)
            if obj.dtype.kind in "Mm" and obj.nbytes >= _IN_BAND:  # NumPy would copy these
                return type(obj).view, (obj.view("i8"), obj.dtype)
            if obj.nbytes < _IN_BAND and obj.flags.writeable:  # or a bytearray would own its memory
                return obj.__reduce__()
        elif (
            kind not in self._ordinary and kind not in self.dispatch_table and _may_leave_out(kind)
        ):
            reduced = obj.__reduce_ex__(5)
            if _has_hooks(kind) and reduced[0] in (_NEW, kind):
                return _without_hooks(obj, reduced)
            if not isinstance(reduced, str) and (extra := left_out(obj, reduced)):
                make, arguments, own, *items = (*reduced, None, None, None)[:5]
                return make, arguments, (own, extra), *items, _restore
        return super().reducer_override(obj)


@functools.lru_cache(maxsize=1024)
def _has_hooks(kind: Any) -> bool:
    """Whether unpickling would call the user's methods, on what has been through them once."""
    ours = [base for base in kind.__mro__ if not libraries.library_of(base)]
    is_plain = len(ours) == len(kind.__mro__) - 1
    for base in () if issubclass(kind, Enum) else ours:
        if not vars(base).keys().isdisjoint(_OWN_MAKING):
            return False
        if not vars(base).keys().isdisjoint(["__new__"] if is_plain else _HOOKS):
            return True
    return False


def _inherited(kind: type, name: str) -> Any:
    """Return a method as it would be if the user's classes did not define it."""
    bases = (base for base in kind.__mro__ if libraries.library_of(base) and name in vars(base))
    return next((getattr(base, name) for base in bases), None)


def _without_hooks(obj: Any, reduced: Any) -> tuple[Any, ...]:
    make, arguments, own, items, pairs = (*reduced, None, None, None)[:5]
    if make is _NEW:
        arguments = (_inherited(type(obj), "__getnewargs__") or (lambda _: ()))(obj)
    state = (own, left_out(obj, reduced), list(items or ()), list(pairs or ()))
    return _blank, (type(obj), arguments, make is not _NEW), state, None, None, _refill


def _is_plain_error(kind: Any) -> bool:
    """Whether it leaves its pickling to Python's own classes."""
    methods = (kind.__reduce__, kind.__reduce_ex__, kind.__setstate__)
    return not any(isinstance(method, types.FunctionType) for method in methods)


def _reduce_error(error: Any) -> tuple[Any, ...]:
    kind: Any = type(error)
    make, arguments, *state = error.__reduce__()
    if not libraries.library_of(kind) and kind.__reduce__ is BaseException.__reduce__:
        make, arguments = _NEW, (kind, *arguments)  # its `__init__` may not expect its own `args`
    links = {name: getattr(error, name) for name in _EXCEPTION_LINKS}
    return make, arguments, dict(*filter(None, state[:1])) | links, None, None, _fill


@functools.lru_cache(maxsize=1024)
def _may_leave_out(kind: Any) -> bool:
    return not libraries.library_of(kind) or libraries.is_a(kind, "pandas.NDFrame")


def pack(
    value: object,
    known: Mapping[int, object] | None = None,
    namespace: dict[str, Any] | None = None,
) -> Packed:
    if type(value) in ATOMS:
        return Packed(pickle.dumps(value, 5))
    return Packer(known, namespace).pack(value)


def unpack(
    packed: Packed,
    known: Callable[[Any], object] | None = None,
    namespace: dict[str, Any] | None = None,
) -> Any:
    return _Unpacker(packed, known, namespace).load()


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: Packed, known: Any, namespace: dict[str, Any] | None) -> None:
        super().__init__(io.BytesIO(packed.data), buffers=packed.buffers)
        self._known = known
        self._namespace = namespace

    def persistent_load(self, token: Any) -> Any:
        return token if type(token) is float else self._known(token)

    def find_class(self, module: str, name: str) -> Any:
        module = _MOVED.get(module, module)
        if module == __name__ and name == "resolve":
            return self._known
        if module == __name__ and name == "_function":
            return functools.partial(_function, namespace=self._namespace)
        found = super().find_class(module, name)
        if self._namespace is not None and name in ("_make_skeleton_class", "_make_skeleton_enum"):
            # Given its tracking id, cloudpickle would overwrite a class that is still in use.
            return lambda *args: found(*args[:-2], None, args[-1])
        return found


def resolve(token: object) -> object:
    """Stands in a pickle for the reader's own way of finding a known object."""
    raise pickle.UnpicklingError(f"nothing is known as {token!r}")


def _function(code: types.CodeType, closure: Any, namespace: Any = None) -> types.FunctionType:
    return types.FunctionType(code, namespace, closure=closure)


def _fill(obj: object, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(obj, name, value)


def _restore(obj: Any, states: tuple[Any, dict[str, Any]]) -> None:
    own, extra = states
    if own is not None:
        getattr(obj, "__setstate__", vars(obj).update)(own)
    vars(obj).update(extra)


def _blank(kind: type, arguments: Any, is_initialised: bool) -> Any:
    made, initialise = _inherited(kind, "__new__")(kind, *arguments), _inherited(kind, "__init__")
    if is_initialised and initialise is not object.__init__:
        initialise(made, *arguments)
    return made


def _refill(obj: Any, state: tuple[Any, dict[str, Any], list[Any], list[Any]]) -> None:
    own, extra, items, pairs = state
    append, put = _inherited(type(obj), "append"), _inherited(type(obj), "__setitem__")
    for item in items:
        append(obj, item)
    for key, value in pairs:
        put(obj, key, value)
    if type(own) is tuple and not hasattr(obj, "__setstate__"):
        own, slots = own
        for name, value in slots.items():
            object.__setattr__(obj, name, value)
    if own is not None or extra:
        _restore(obj, (own, extra))


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _own_attributes(kind: Any) -> Any:
    made = kind.__new__(kind)
    made.__dict__ = made
    return made


def _nan(module: str) -> Any:
    return import_module(module).nan if module else float("nan")


def _cell() -> types.CellType:
    return types.CellType()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _code(data: bytes, lines: Any, origin: Any = (MAGIC_NUMBER,)) -> types.CodeType:
    if origin[0] == MAGIC_NUMBER:
        code: types.CodeType = marshal.loads(data)
    else:  # another version's bytecode would crash Python
        code = sources.recompiled("".join(lines[2]), *origin[1:])
    if lines:
        linecache.cache.setdefault(code.co_filename, lines)
    return code


def _closed_file(name: object) -> io.StringIO:
    file = io.StringIO()
    file.name = name
    file.close()
    return file
