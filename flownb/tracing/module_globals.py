"""The globals of local modules, such as `helper.cache`: taking their state, and putting it back.

Importing a module again does not reset it, and other variables may hold its objects. So within a
kernel the very same objects are refilled. Only a state that comes from the store is a copy.
"""

import copy
import os
import pickle
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, cast

from flownb.engine.access import Resource
from flownb.engine.context import unobserved
from flownb.values import libraries
from flownb.values.aliases import Walk, has_only_a_dict, identity, remembered_by
from flownb.values.digests import digest_of
from flownb.values.fingerprint import Global, digest_again, fingerprint
from flownb.values.info import NOTHING, is_fixed, kind_of
from flownb.values.pickling import is_ordinary

MAX_SEARCHED = 200  # objects inside one global
_INERT = ("fixed", "module", "definition")
_REBOUND = b"="  # before the pickle of an object that has taken another's place
_last_seen: tuple[tuple[Any, ...], list[dict[str, Any]]] = ((), [])


def _module_of(name: Resource) -> Any:
    return sys.modules.get(name.owner)


def value_of(name: Resource) -> Any:
    return getattr(_module_of(name), name.name, NOTHING)


def digest_now(name: Resource) -> str:
    return fingerprint(value_of(name)).digest


def _file_time(module: str) -> float:
    with unobserved(), suppress(OSError, AttributeError):
        return os.path.getmtime(cast(Any, sys.modules.get(module)).__file__)
    return 0.0


def loads_of_modules() -> list[object]:
    """Return what changes when a local module is edited or loaded again, and is quick to get."""
    spaces = _local_namespaces(tuple(sys.modules.values()))
    names = (space.get("__name__", "") for space in spaces)
    return [*(id(space.get("__spec__")) for space in spaces), *map(_file_time, names)]


def homes_of(values: Iterable[object]) -> list[Global]:
    """Return the globals of local modules that are or hold one of these mutable objects."""
    spaces = _local_namespaces(tuple(sys.modules.values()))
    wanted = {identity(v) for v in values if kind_of(v) not in _INERT} if spaces else set()
    return [
        (space, name)
        for space in (spaces if wanted else ())
        for name, value in list(space.items())
        if not name.startswith("__") and not wanted.isdisjoint(map(identity, nearby(value)))
    ]


def nearby(value: object) -> list[object]:
    """Return a value, and the first few objects inside it. A module may hold very many."""
    found = [value]
    for obj in found:
        if len(found) > MAX_SEARCHED:
            break
        if isinstance(obj, dict | list | tuple):
            found += islice(obj.values() if isinstance(obj, dict) else obj, MAX_SEARCHED)
        elif is_ordinary(kind := cast(Any, type(obj))) and kind.__dictoffset__:
            found += vars(obj).values()
        else:
            found += remembered_by(obj)[:MAX_SEARCHED]
    return found


def _local_namespaces(modules: tuple[Any, ...]) -> list[dict[str, Any]]:
    """Return the globals of the local ones among these modules. Only new ones are looked at."""
    global _last_seen
    seen, spaces = _last_seen
    if modules[: len(seen)] != seen:
        seen, spaces = (), []
    # Not `vars`, which would make a lazy module load.
    real = (module for module in modules[len(seen) :] if issubclass(type(module), ModuleType))
    new = (ModuleType.__getattribute__(module, "__dict__") for module in real)
    in_files = (s for s in new if s.get("__file__") and s.get("__name__") != "__main__")
    _last_seen = modules, spaces + [s for s in in_files if libraries.is_local_file(s["__file__"])]
    return _last_seen[1]


def _bind(name: Resource, value: object) -> None:
    setattr(_module_of(name), name.name, value)


class SavedContents:
    """An object, and what each object inside it holds."""

    def __init__(
        self, value: object, digest: str = "", *, with_arrays: bool = True, is_deep: bool = True
    ) -> None:
        """Without a `digest`, it is told from another by which objects it holds."""
        self.value, self.has_arrays = value, with_arrays
        nodes = [] if is_fixed(value) else [value, *(Walk(value).nodes if is_deep else ())]
        kept = (node for node in nodes if with_arrays or kind_of(node) != "array")
        self._contents = [(node, _contents(node)) for node in kept]
        held = (
            _parts(c) if type(c) in (dict, list) else digest_again(c) for _, c in self._contents
        )
        self.digest = digest or digest_of(identity(value), list(held))
        # An iterator, such as a counter, cannot be wound back, so its holder gets a copy.
        spent = (n for n, held in self._contents[1:] if held is None and isinstance(n, Iterator))
        self._copies = {id(node): data for node in spent if (data := _pickled(node))}

    def __repr__(self) -> str:
        return self.digest

    def put_back(self) -> None:
        copies = {key: pickle.loads(data) for key, data in self._copies.items()}
        for node, contents in self._contents:
            if copies and type(contents) is dict:
                _refill(node, {key: copies.get(id(v), v) for key, v in contents.items()})
            else:
                _refill(node, contents)


class SavedState(SavedContents):
    """The same for a global, which may also be bound to another object."""

    def __init__(self, name: Resource, digest: str = "", *, with_arrays: bool = True) -> None:
        super().__init__(value_of(name), digest, with_arrays=with_arrays)
        self.name, self._spec = name, getattr(_module_of(name), "__spec__", None)
        self.file_time = _file_time(name.owner)
        # One that cannot be refilled is replaced by a copy, unless it is a mere marker.
        is_sealed = kind_of(self.value) == "object" and self._contents[0][1] is None
        is_sealed &= type(self.value) is not object
        self._pickle = _pickled(self.value) if is_sealed else b""

    def is_current(self) -> bool:
        """Whether its module has not been loaded again since."""
        return self._spec is getattr(_module_of(self.name), "__spec__", None)

    def put_back(self) -> None:
        _bind(self.name, pickle.loads(self._pickle) if self._pickle else self.value)
        super().put_back()


class PickledState(bytes):
    """A version of a global. The store gets just the pickle."""

    saved: SavedState

    def __reduce__(self) -> tuple[Any, ...]:
        if not self:
            raise TypeError("it cannot be pickled")
        return bytes, (bytes(self),)


def state_of(name: Resource, before: object) -> PickledState | None:
    """Take the state of a global that held `before`. A client or a lock has none to take."""
    value = value_of(name)
    found = fingerprint(value)
    if found.blind or value is NOTHING:
        return None
    data = _pickled(_class_data(value) if isinstance(value, type) else value)
    # A pickle has only the name of a function, and of what the notebook defines.
    if (value is before and isinstance(value, FunctionType)) or b"__main__" in data:
        data = b""
    state = PickledState(_REBOUND + data if data and value is not before else data)
    state.saved = SavedState(name, found.digest)
    return state


def _pickled(value: object) -> bytes:
    try:
        data = pickle.dumps(value, 5)
        pickle.loads(data)
    except Exception:
        return b""
    return data


def put(name: Resource, state: bytes) -> None:
    if isinstance(state, PickledState) and state.saved.is_current():
        return state.saved.put_back()
    new, old = pickle.loads(state.removeprefix(_REBOUND)), value_of(name)
    if isinstance(old, type):
        return _refill(old, new)
    alike = type(old) is type(new) and getattr(old, "shape", ()) == getattr(new, "shape", ())
    if state.startswith(_REBOUND) or not alike or (contents := _contents(new)) is None:
        return _bind(name, new)
    return _refill(old, contents)


def _class_data(kind: type) -> dict[str, Any]:
    """Return the attributes that are no part of the module's code."""
    return {
        name: value
        for name, value in vars(kind).items()
        if not (name.startswith(("__", "_abc")) or callable(value) or hasattr(value, "__get__"))
        or getattr(value, "__module__", "") == "__main__"
    }


def _contents(node: Any) -> Any:
    """Return a shallow copy of what an object holds, or None if it cannot be refilled."""
    if isinstance(node, type):
        return _class_data(node)
    if isinstance(node, list | deque | dict | set):
        return dict(node.items()) if isinstance(node, dict) else list(node)
    if kind_of(node) == "array":
        return node.copy()
    if isinstance(node, FunctionType):
        return None
    if kind_of(node) == "frame" and hasattr(node, "_mgr"):
        return node.copy(deep=libraries.frames_share_changes()).__getstate__()
    if _has_hidden_state(node):
        with suppress(Exception):
            return copy.deepcopy(node.__reduce_ex__(5)[2])
    kind: Any = type(node)
    is_plain = has_only_a_dict(kind) or is_ordinary(kind) or kind is SimpleNamespace
    return dict(vars(node)) if is_plain and hasattr(node, "__dict__") else None


def _refill(node: Any, contents: Any) -> None:
    if contents is None:
        return
    if isinstance(node, type):
        for name in _class_data(node).keys() - contents.keys():
            delattr(node, name)
        for name, value in contents.items():
            setattr(node, name, value)
    elif isinstance(node, list | deque | dict | set):
        if _parts(node) != _parts(contents):
            node.clear()
            (node.extend if isinstance(node, list | deque) else node.update)(contents)
    elif kind_of(node) == "array":
        if node.flags.writeable:
            node[...] = contents
    elif _has_hidden_state(node):
        node.__setstate__(copy.deepcopy(contents))
    else:
        _refill(vars(node), contents)


def _has_hidden_state(node: object) -> bool:
    """Whether only its own pickling gets at all that it holds. That makes copies of the parts."""
    kind: Any = type(node)
    is_plain = has_only_a_dict(kind) and kind.__basicsize__ <= SavedContents.__basicsize__
    return hasattr(kind, "__setstate__") and not is_plain


def _parts(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return list(map(identity, chain(container, values)))


class InitialGlobals:
    """The globals as they were before any cell changed them, for the cells above the first."""

    def __init__(self) -> None:
        self._kept: dict[Resource, SavedState] = {}
        self.altered: dict[Resource, str] = {}  # the digest that each was left with
        self.lasting: set[Resource] = set()  # of those, the ones that cannot have versions

    def __contains__(self, name: Resource) -> bool:
        return name in self._kept

    def forget_reloaded(self, *, running: bool) -> list[Resource]:
        """Returns the globals that a reload of their module has given new originals.

        While a cell is `running`, a change in a value may be its doing.
        """
        names = [name for name in self._kept if self._was_reloaded(name, running)]
        for name in names:
            del self._kept[name]
            self.altered.pop(name, None)
        return names

    def _was_reloaded(self, name: Resource, running: bool) -> bool:
        kept = self._kept[name]
        # `%autoreload` may patch a module in place, which shows only in its file and its values.
        may_be_edited = not running and name in self.altered
        is_edited = may_be_edited and kept.file_time != _file_time(name.owner)
        is_patched = is_edited and digest_now(name) != self.altered[name]
        return is_patched or not kept.is_current()

    def keep(self, name: Resource, digest: str, *, with_arrays: bool = True) -> None:
        kept = self._kept.get(name)
        if name not in self.altered and not (
            kept
            and (kept.digest, id(kept.value)) == (digest, id(value_of(name)))
            and kept.has_arrays >= with_arrays
        ):
            self._kept[name] = SavedState(name, digest, with_arrays=with_arrays)

    def alter(self, name: Resource, digest: str) -> None:
        if name in self._kept:
            self.altered[name] = digest

    def digest(self, name: Resource) -> str:
        """Return the digest of the original, if the global is something else just now."""
        return self._kept[name].digest if name in self.altered else ""

    def put_back(self, name: Resource) -> None:
        if name in self.altered and name not in self.lasting:
            self._kept[name].put_back()
            del self.altered[name]
