"""Stores a value without losing the objects and the memory that it shares with others."""

import enum
import pickle
import sys
from collections import Counter
from collections.abc import Iterable, MappingView
from functools import lru_cache
from typing import Any

from flownb.values import libraries
from flownb.values.aliases import Walk, identity, is_array, layout_of, memory_key, root_of
from flownb.values.pickling import Packer, is_copied

_PLAIN_METACLASSES = ("builtins", "abc", "enum", "typing")


class AliasPacker(Packer):
    """Writes an object of a parent value as "number n of that parent", and a view as a view."""

    def __init__(
        self,
        walks: list[Walk],
        parents: dict[str, Walk],
        known: dict[int, object],
        namespace: dict[str, Any] | None,
        *,
        exact: bool = True,
    ) -> None:
        """Unless it has to be `exact`, it takes what no copy could stand in for."""
        self._is_exact = exact
        self._tokens: dict[int, tuple[Any, ...]] = {}
        self._roots: dict[int, tuple[Any, ...]] = {}
        own = set().union(*(walk.keys for walk in walks)) if parents else set()
        for name, walk in parents.items():
            views = {identity(array) for array in walk.arrays if memory_key(array) in own}
            for number in walk.numbers_of(own | views):
                key, node = walk.keys[number], walk.nodes[number]
                token = (name, number, len(walk.nodes), type(node).__name__)
                if node is not None and key in own:
                    self._tokens.setdefault(key, token)
                if key in views:
                    self._roots.setdefault(memory_key(node), (*token, layout_of(node)))
        if self._tokens or self._roots:
            self.token = self._token  # a call for every object, so only when needed
        super().__init__(known, namespace)
        arrays = {identity(array): array for walk in walks for array in walk.arrays}
        users = Counter(map(memory_key, arrays.values()))
        self._viewed = {key for key, number in users.items() if number > 1} | self._roots.keys()
        self._arrays = arrays
        self._memories: dict[int, _Memory] = {}

    def _token(self, obj: object) -> Any:
        if type(obj) is _Memory:
            return self._roots.get(memory_key(obj.root))
        return self._tokens.get(identity(obj))

    def _refuse_if_inexact(self, obj: Any) -> None:
        kind: Any = type(obj)
        if problem := _inexact(kind):
            raise TypeError(problem)
        if isinstance(obj, enum.EnumType) and id(obj) not in self._known and is_copied(obj):
            members: Iterable[Any] = obj
            if any(name[0] != "_" for member in members for name in vars(member)):
                raise TypeError("its members have attributes that a copy would lack")
        if isinstance(obj, type) and id(obj) not in self._known and _has_creation_hook(obj):
            raise TypeError(f"making the class {obj.__name__} again would run other code")
        if libraries.is_made_at_run_time(type(obj)):
            raise TypeError("a copy would have another class")
        if isinstance(obj, BaseException) and obj.__traceback__:
            raise TypeError("a copy would have no traceback")

    def reduce(self, obj: Any) -> Any:
        if self._is_exact:
            self._refuse_if_inexact(obj)
        if type(obj) is _Memory:
            return _load_memory, (pickle.PickleBuffer(_bytes_of(obj.root)),)
        if is_array(obj) and (key := memory_key(obj)) in self._viewed:
            root = root_of(obj)
            if type(obj).__name__ == "ndarray" and root.flags.forc and not obj.dtype.hasobject:
                memory = self._memories.setdefault(key, _Memory(root))
                return _view, (memory, obj.dtype, *layout_of(obj)[:3], obj.flags.writeable)
            if self._is_exact:
                raise TypeError("it is a kind of view that cannot be made again")
        if self._is_exact and identity(obj) in self._arrays and _has_gaps(obj):
            return _with_gaps, (obj.copy(), *layout_of(obj))
        return super().reduce(obj)


@lru_cache(maxsize=1024)
def _inexact(kind: type) -> str:
    """Return why no copy could stand in for an instance."""
    if libraries.is_a(kind, *libraries.SETTINGS_TYPES):
        return "a copy would no longer be the process's settings"
    if libraries.is_a(kind, "argparse.Action"):
        return "its library tells some of its strings from copies, with `is`"
    if any("__del__" in vars(base) and not libraries.library_of(base) for base in kind.__mro__):
        return "its `__del__` would run for the copy too"
    is_view = issubclass(kind, MappingView | memoryview)
    if is_view or libraries.is_a(kind, "numpy.memmap", "numpy.void"):
        return "a copy would no longer follow what it is a view of"
    return ""


def _has_gaps(array: Any) -> bool:
    """Whether `ravel` and `reshape` copy it, as they would not copy what a pickle gives back."""
    is_plain = type(array) is sys.modules["numpy"].ndarray and not array.dtype.hasobject
    return is_plain and array.flags.writeable and root_of(array).flags.forc and not array.flags.forc


def _with_gaps(content: Any, offset: int, shape: Any, strides: Any, size: int) -> Any:
    import numpy

    array = _view(numpy.empty(size, "u1"), content.dtype, offset, shape, strides)
    array[...] = content
    return array


def _has_creation_hook(kind: type) -> bool:
    """Whether a class that has to be stored whole is built by a metaclass or a hook."""
    hooks = (vars(base).get("__init_subclass__") for base in kind.__mro__[1:])
    own_hook = any(
        libraries.is_local(hook.__func__.__module__)
        for hook in hooks
        if isinstance(hook, classmethod)
    )
    return is_copied(kind) and (own_hook or type(kind).__module__ not in _PLAIN_METACLASSES)


class _Memory:
    """The whole buffer behind some views."""

    def __init__(self, root: Any) -> None:
        self.root = root


def find(walk: Walk, token: tuple[Any, ...]) -> Any:
    """Return the object of a parent's walk that a token names."""
    _, number, size, kind, *layout = token
    node = walk.nodes[number]
    if (
        len(walk.nodes) != size
        or type(node).__name__ != kind
        or (layout and layout_of(node) != layout[0])
    ):
        raise LookupError("the value that it shares an object with is built differently now")
    return _bytes_of(root_of(node)) if layout else node


def _bytes_of(root: Any) -> Any:
    return root.ravel(order="K").view("u1")


def _load_memory(buffer: Any) -> Any:
    import numpy

    return numpy.frombuffer(buffer, "u1")


def _view(
    memory: Any, dtype: Any, offset: int, shape: Any, strides: Any, writeable: bool = True
) -> Any:
    import numpy

    view = numpy.ndarray(shape, dtype, memory, offset, strides)
    view.flags.writeable &= writeable
    return view
