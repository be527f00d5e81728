"""Which mutable objects two values have in common."""

import enum
import gc
import io
import os
import re
import sys
import types
import weakref
from array import array as packed
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import compress, count
from typing import Any

from flownb.values import libraries
from flownb.values.fingerprint import traits_of, work_of
from flownb.values.info import is_fixed_type
from flownb.values.pickling import (
    ATOMS,
    CachedFunction,
    dict_of,
    global_generator,
    is_ordinary,
)

# As unique as `id`, which is several times slower once any audit hook is installed.
identity = object.__hash__
_IMMUTABLE_TYPE = 1 << 8  # a flag that no class written in Python has
_SKIP, _PASS, _CONTAINER, _OTHER = range(4)
_PYTHONS = re.compile(r"__.*|_\w+_|_abc_impl|_field_defaults")  # among the members of a class
_CODE = ("ufunc", "Dispatcher", "_lru_cache_wrapper", "_descriptor")
# A logger holds these. To put back what they once held would break the kernel's output.
_STANDARD_STREAMS = ("flownb.Router", "ipykernel.OutStream")
_NO_PART_OF_A_VALUE = (
    type,
    types.ModuleType,
    types.CodeType,
    types.FrameType,
    types.TracebackType,
    enum.Enum,
)


class Walk:
    """The mutable objects inside a value, in an order that equal values share.

    It goes level by level, so that plain containers are opened without a Python call each.
    """

    def __init__(self, value: object) -> None:
        self._found: dict[int, Any] = {}  # by identity
        self._others: list[Any] = []  # than plain containers
        self.tuples: list[Any] = []  # and frozensets
        self._states = packed("q")  # of the objects' `__dict__`s, and of what is weakly held
        # What frames hold and do not share with each other, as they copy it before a change.
        self.memory: set[int] = set()
        self.axes: set[int] = set()  # these they do share, and a stored copy cannot
        self.addresses: dict[int, set[int]] = {}  # of memory, with the compiled objects that use it
        self._behind: set[int] = set()  # the objects that a copy would no longer reach
        # The unknown libraries whose compiled objects it holds. Those may point to one another.
        self.sealed: set[str] = set()
        self.has_columns = False  # in Arrow's format, which may be any array's own memory
        if libraries.is_a(type(value), "pandas.Index"):
            self.axes.add(identity(value))
        self._descend(value)
        # Kept as long as the value is, in a fifth of the memory that the dict takes.
        self.nodes, self.keys = list(self._found.values()), packed("q", self._found)
        self._found = {}

    def _descend(self, value: object) -> None:
        level, passed, found = [value], dict[int, Any](), self._found
        if isinstance(value, type) and libraries.is_local(value.__module__):
            level = [member for name, member in vars(value).items() if not _PYTHONS.fullmatch(name)]
        elif isinstance(value, type):
            level = _held_by_class(value)
        while level:
            roles = {kind: _role(kind) for kind in set(map(type, level))}
            containers = level
            inside: list[Any] = []
            if not any(roles.values()):
                break
            if set(roles.values()) != {_CONTAINER}:
                containers = []
                for obj in level:
                    role = roles[type(obj)]
                    if role == _CONTAINER:
                        containers.append(obj)
                    elif role and identity(obj) not in passed and identity(obj) not in found:
                        passed[identity(obj)] = obj
                        inside += self._open(obj) if role == _OTHER else gc.get_referents(obj)
            fresh = dict(zip(map(identity, containers), containers, strict=True))
            for key in fresh.keys() & found.keys():
                del fresh[key]
            found |= fresh
            level = gc.get_referents(*fresh.values()) + inside
        self.tuples = [obj for obj in passed.values() if isinstance(obj, tuple | frozenset)]

    def _open(self, obj: Any) -> Iterable[Any]:
        kind: Any = type(obj)
        if _is_just_attributes(kind):
            self._found[identity(obj)] = obj
            self._states.append(identity(vars(obj)))
            return vars(obj).values()  # type: ignore[no-any-return]
        library, traits = libraries.library_of(kind), traits_of(kind)
        if kind is types.FunctionType:
            if not libraries.is_local(obj.__globals__.get("__name__")):
                return ()
            return [obj.__closure__, obj.__defaults__, *vars(obj).values()]
        if global_generator(obj):
            return ()
        self._found[identity(obj)] = obj
        self._others.append(obj)
        if library == "numpy" and hasattr(obj, "base") and hasattr(obj, "dtype"):
            # Its memory always takes a number of its own, whether the array owns it or not.
            self._found[memory_key(obj)] = None
            return obj.ravel().tolist() if obj.dtype.hasobject else [_exporter(obj), obj.dtype]
        if isinstance(obj, weakref.ref):
            self._states.extend([] if obj() is None else [identity(obj())])
            return ()
        if sealed := libraries.unknown_compiled_in(kind):
            self.sealed.add(sealed)
            if address := _address_of(obj):
                self.addresses.setdefault(address, set()).add(identity(obj))
        if (parts := self._open_adapted(obj)) is not None:
            return parts
        self.has_columns |= library in ("polars", "pyarrow") and hasattr(kind, "__len__")
        if "opaque" in traits:
            return ()
        if "figure" in traits:
            return [obj.figure]
        if "client" in traits:
            is_cursor = "iterator" in traits and hasattr(obj, "connection")
            return [obj.connection] if is_cursor else work_of(obj)
        if library == "pandas" and hasattr(obj, "_mgr"):
            arrays = (_numbers_of(b.values) for b in obj._mgr.blocks)
            self.memory.update(map(memory_key, filter(is_array, arrays)))
            self.axes.update(map(identity, obj.axes))
            cells = (b.values for b in obj._mgr.blocks if b.dtype == object)
            return [cell for values in cells for cell in values.ravel().tolist()]
        if library in ("pandas", "polars", "pyarrow") and not kind.__module__.startswith(
            "pandas.io"
        ):
            frame = getattr(obj, "__dict__", {}).get("obj")  # of a group, a window or the like
            return () if frame is None else [frame]
        state = dict_of(obj)
        self._states.extend([] if state is None else [identity(state)])
        if type(state) is dict and has_only_a_dict(kind):
            return [*state.values(), *_held_by_class(kind)]
        return [
            *_held_by_class(kind),
            *(state or {}).values(),
            *(part for part in gc.get_referents(obj) if part is not state),
        ]

    def _open_adapted(self, obj: Any) -> Iterable[Any] | None:
        for each in libraries.adapters_of(type(obj)):
            addresses, behind = each.ties(obj)
            for address in addresses:
                self.addresses.setdefault(address, set()).add(identity(obj))
            self._behind.update(map(identity, behind))
            if (parts := each.parts(obj)) is not None:
                return parts
        return None

    @cached_property
    def _extents(self) -> list[tuple[int, int]]:
        roots = map(root_of, self.arrays)
        return [(start := r.__array_interface__["data"][0], start + r.nbytes) for r in roots]

    def _reaches(self, other: "Walk", is_sibling: bool) -> bool:
        """Whether its compiled objects share memory with the other, or lead to its objects."""
        if not self._behind.isdisjoint(other.keys):
            return True
        # One pickle keeps what its tensors share, and the same tensor in both is a reference.
        is_viewed = any(
            other.addresses.get(a, users) != users for a, users in self.addresses.items()
        )
        if is_viewed and not is_sibling:
            return True
        return any(a <= address < b for a, b in other._extents for address in self.addresses)

    @property
    def ties(self) -> set[int]:
        """All through which a change to another value could reach this one."""
        return {
            *self.keys,
            *self._states,
            *self.memory,
            *self.axes,
            *self.addresses,
            *self._behind,
            *map(hash, self.sealed),
        }

    @property
    def is_weak(self) -> bool:
        """Whether it is no more than some weak references, which must keep nothing alive."""
        return bool(self._others) and all(isinstance(o, weakref.ref) for o in self._others)

    @property
    def shape(self) -> object:
        """Differs between two walks of a value if an equal object has taken another's place."""
        return self.keys, self.memory, self.axes

    @cached_property
    def numbers(self) -> dict[int, int]:
        return dict(zip(self.keys, count()))

    def numbers_of(self, keys: set[int]) -> Iterator[int]:
        if "numbers" in vars(self):  # worth its memory only to a value that is asked often
            return iter(sorted(map(self.numbers.__getitem__, self.numbers.keys() & keys)))
        return compress(count(), map(keys.__contains__, self.keys))

    def shared_with(self, other: "Walk") -> list[tuple[int, int]]:
        """Return, for each object in both, its number here and there."""
        if len(self.keys) > len(other.keys):
            return sorted((here, there) for there, here in other.shared_with(self))
        mine = dict(zip(self.keys, count()))
        return sorted((mine[other.keys[n]], n) for n in other.numbers_of({*mine})) if mine else []

    def overlaps(self, other: "Walk", *, is_sibling: bool = False) -> bool:
        """Whether they share what a copy could not: a frame's memory or index, or a `__dict__`."""
        pairs = ((self, other), (other, self))
        viewed = (not one.memory.isdisjoint(two._array_memory) for one, two in pairs if one.memory)
        if any(not one._flat_parts.isdisjoint(two.keys) for one, two in pairs if one._flat_parts):
            return True
        if any(one._reaches(two, is_sibling) for one, two in pairs if one.addresses or one._behind):
            return True
        if self.sealed & other.sealed or any(one.has_columns and two.arrays for one, two in pairs):
            return True
        if any(one.sealed and any(map(_is_borrowed, two.arrays)) for one, two in pairs):
            return True
        if not self.memory.isdisjoint(other.memory) and libraries.frames_share_changes():
            return True
        is_state = any(one._lends_state(two) for one, two in pairs if one._states)
        return is_state or not self.axes.isdisjoint(other.axes) or any(viewed)

    @cached_property
    def _flat_parts(self) -> set[int]:
        """The objects whose copies would have only their present content, and all inside them."""
        parts = tuple(filter(_is_pickled_flat, self._others))
        return set((self if self.sealed else Walk(parts)).keys) if parts else set()

    @cached_property
    def _array_memory(self) -> set[int]:
        return set(map(memory_key, self.arrays))

    def _lends_state(self, other: "Walk") -> bool:
        """Whether the other has the `__dict__` of one of these objects, other than through it."""
        states = set(self._states)
        return not states.isdisjoint(other.keys) or (
            len(states.intersection(other._states)) > len(self.shared_with(other))
        )

    @cached_property
    def arrays(self) -> list[Any]:
        return list(filter(is_array, self._others))

    def open_files(self) -> set[str]:
        """Return the files that something inside can write to, with no event to tell of it."""
        paths = []
        for node in self._others:
            if issubclass(type(node), io.IOBase) and not node.closed and node.writable():
                paths.append(getattr(node, "name", None))
            elif type(node).__name__ == "memmap" and node.mode in ("r+", "w+"):
                paths.append(node.filename)
        return {os.path.abspath(path) for path in paths if isinstance(path, str | os.PathLike)}

    def geometry(self) -> list[tuple[Any, ...]]:
        """Return where each array lies in its memory."""
        return list(map(layout_of, self.arrays))


@lru_cache(maxsize=1024)
def _role(kind: type) -> int:
    if kind in (list, dict, set):
        return _CONTAINER
    if kind in (tuple, frozenset, types.MethodType, types.BuiltinFunctionType):
        return _PASS
    fixed = kind in ATOMS or is_fixed_type(kind) or issubclass(kind, _NO_PART_OF_A_VALUE)
    is_index = libraries.is_a(kind, "pandas.Index", "pandas.ExtensionDtype")
    is_code = libraries.library_of(kind) and kind.__name__.endswith(_CODE)
    is_shared = "signal" in traits_of(kind) or libraries.is_a(kind, *_STANDARD_STREAMS)
    return _SKIP if fixed or is_index or is_code or is_shared else _OTHER


@lru_cache(maxsize=1024)
def _is_just_attributes(kind: type) -> bool:
    return is_ordinary(kind) and kind.__dictoffset__ != 0 and not hasattr(kind, "__iter__")


@lru_cache(maxsize=1024)
def has_only_a_dict(kind: type) -> bool:
    is_compiled = any(base.__flags__ & _IMMUTABLE_TYPE for base in kind.__mro__[:-1])
    return not (is_compiled or hasattr(kind, "__slots__") or hasattr(kind, "__iter__"))


def _held_by_class(kind: type) -> list[Any]:
    if not libraries.is_made_at_run_time(kind):
        return []
    return [member for name, member in vars(kind).items() if not name.startswith("__")]


def _is_pickled_flat(obj: object) -> bool:
    """Whether it looks into another object, of which a copy would have only the present content."""
    if is_array(obj):
        return _exporter(obj) is not None
    if issubclass(kind := type(obj), Iterator):
        return kind.__name__.startswith(("dict_", "odict_", "set_"))
    restore = getattr(kind, "__setstate__", None)
    is_compiled = restore is not None and not isinstance(restore, types.FunctionType)
    return (is_compiled and not traits_of(kind).get("iterator")) or kind is types.MappingProxyType


def remembered_by(function: object) -> list[Any]:
    """Return what a `functools.cache` holds."""
    if not isinstance(function, CachedFunction):
        return []
    return [part for part in gc.get_referents(function) if part is not vars(function)]


def _numbers_of(column: Any) -> Any:
    return getattr(column, "_ndarray", getattr(column, "_data", column))


def is_array(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("numpy"), "ndarray", ()))


def root_of(array: Any) -> Any:
    """Return the array that owns the memory which this one looks at."""
    while True:
        base = array.base if is_array(array.base) else _behind(array.base)
        if not is_array(base):
            return array
        array = base


def _behind(base: Any) -> Any:
    """`frombuffer` and `as_strided` put an object between a view and what it looks at."""
    return base.obj if isinstance(base, memoryview) else getattr(base, "base", base)


def _exporter(array: Any) -> Any:
    """Return what owns an array's memory, if that is a buffer that Python code can change."""
    owner = _behind(root_of(array).base)
    return owner if isinstance(owner, bytearray | packed) else None


def _address_of(obj: Any) -> int:
    """Return where a compiled object's memory is, if it lends that to others. Else 0."""
    try:
        return int(sys.modules["numpy"].asarray(memoryview(obj)).__array_interface__["data"][0])
    except (BufferError, KeyError, TypeError, ValueError):
        return 0


def _is_borrowed(array: Any) -> bool:
    """Whether it looks at memory that no array owns, and so that any compiled object may."""
    return not root_of(array).flags.owndata


def memory_key(array: Any) -> int:
    return ~identity(root_of(array))


def layout_of(array: Any) -> tuple[Any, ...]:
    root = root_of(array)
    offset = array.__array_interface__["data"][0] - root.__array_interface__["data"][0]
    return offset, array.shape, array.strides, root.nbytes
