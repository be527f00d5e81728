"""What running code changes among the Python objects that an unknown library keeps for itself.

Nothing is hashed. Each dict, list, set and class within reach of the library's modules is copied
one level deep, and compared by identity afterwards.
"""

import builtins
import gc
import sys
import threading
from collections import deque
from contextlib import suppress
from itertools import chain, count, filterfalse
from operator import delitem, is_, setitem
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from flownb.values.aliases import identity
from flownb.values.info import NOTHING
from flownb.values.pickling import DEFINITIONS, copy_of_count

MAX_OBJECTS = 300_000
_CONTAINERS: tuple[Any, ...] = (dict, list, set, deque)
_WHOLE = object()  # in place of a key, for a container that has none
_MEMBER = object()  # or for one thing that was added to such a container
_CLASS = object()  # or for an object's class, which a lazy proxy swaps
_DEPTH, _BREADTH = 8, 1000  # enough for a function in a closure or an attribute, inside a list


class Change(NamedTuple):
    holder: Any
    key: Any
    old: Any
    new: Any

    def is_current(self) -> bool:
        if self.key is _WHOLE:
            return _is_same(_copy(self.holder), self.new)
        if self.key is _MEMBER:
            return any(member is self.new for member in _copy(self.holder))
        now = self._entry()
        return now is self.new or (type(now) is count and repr(now) == repr(self.new))

    def is_undone(self) -> bool:
        """Whether an entry has its old value, as one that is also a setting may."""
        return self.key is not _WHOLE and self.key is not _MEMBER and self._entry() is self.old

    def _entry(self) -> Any:
        if self.key is _CLASS:
            return type(self.holder)
        entries = vars(self.holder) if isinstance(self.holder, type) else self.holder
        return entries.get(self.key, NOTHING)

    def put(self, value: Any) -> None:
        holder, key = self.holder, self.key
        if key is _MEMBER:
            others = [member for member in _copy(holder) if member is not self.new]
            key, value = _WHOLE, others if value is NOTHING else [*others, value]
        if key is _WHOLE:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(value)
        elif key is _CLASS:
            object.__setattr__(holder, "__class__", value)
        elif value is NOTHING:
            (type.__delattr__ if isinstance(holder, type) else delitem)(holder, key)
        else:
            (type.__setattr__ if isinstance(holder, type) else setitem)(holder, key, value)


def undo(changes: list[Change]) -> bool:
    """Undo all, or else none, if other code has since changed the same or a holder refuses."""
    undone: list[Change] = []
    with suppress(Exception):
        for change in filterfalse(Change.is_undone, reversed(changes)):
            if not change.is_current():
                break
            change.put(change.old)
            undone.append(change)
        else:
            return True
    for change in reversed(undone):
        change.put(change.new)
    return False


class Snapshot:
    def __init__(self, library: str, root: object = None) -> None:
        """Copy what is within reach of one of the library's objects, or else of its modules."""
        spaces = _spaces_of(library)
        self._library, self._modules = library, len(spaces)
        roots = spaces if root is None else [root]
        holders, instances = _reach(library, roots)
        self._copies = [(holder, _copy(holder)) for holder in holders]
        self._classes = [(instance, type(instance)) for instance in instances]
        # A counter changes in place, and can only be replaced by a copy.
        tables = ((holder, old) for holder, old in self._copies if type(old) is dict)
        self._counters = [
            (holder, key, value, copy_of_count(value))
            for holder, old in tables
            if count in map(type, old.values())
            for key, value in old.items()
            if type(value) is count
        ]

    def changes(self) -> list[Change]:
        """Return what the code has changed.

        An import happens only once, so its changes must stay. After one, only those count that
        leave the notebook's own code with the library, which no import does.
        """
        found = self.differences()
        if len(_spaces_of(self._library)) == self._modules:
            return found
        return [c for change in found for c in _by_member(change) if _holds_notebook_code(c.new)]

    def differences(self) -> list[Change]:
        moved = (each for each in self._counters if repr(each[2]) != repr(each[3]))
        found = [Change(holder, key, old, copy_of_count(now)) for holder, key, now, old in moved]
        found += (Change(o, _CLASS, k, type(o)) for o, k in self._classes if type(o) is not k)
        for holder, old in self._copies:
            if _is_same(old, new := _copy(holder)):
                continue
            if type(old) is not dict:
                found.append(Change(holder, _WHOLE, old, new))
                continue
            for key in old | new:
                if old.get(key, NOTHING) is not new.get(key, NOTHING):
                    found.append(Change(holder, key, old.get(key, NOTHING), new.get(key, NOTHING)))
        return found


def _by_member(change: Change) -> list[Change]:
    if change.key is not _WHOLE:
        return [change]
    old = set(map(identity, change.old))
    added = (member for member in change.new if identity(member) not in old)
    return [Change(change.holder, _MEMBER, NOTHING, member) for member in added]


def _holds_notebook_code(value: object) -> bool:
    level = [value]
    for _ in range(_DEPTH):
        code = [each for each in level if issubclass(type(each), DEFINITIONS)]
        if any(getattr(each, "__module__", "") == "__main__" for each in code):
            return True
        # A library's function or class leads to all of the library, but for its closure.
        closures = [each.__closure__ for each in code if type(each) is FunctionType]
        data = (each for each in level if not issubclass(type(each), (*DEFINITIONS, ModuleType)))
        level = gc.get_referents(*closures, *data)[:_BREADTH]
    return False


def _spaces_of(library: str) -> list[dict[str, Any]]:
    """Return the globals of each of its loaded modules."""
    prefix = f"{library}."
    named = (m for name, m in sys.modules.copy().items() if f"{name}.".startswith(prefix))
    modules = (module for module in named if issubclass(type(module), ModuleType))
    return [object.__getattribute__(module, "__dict__") for module in modules]


def imports(library: str, module: str) -> bool:
    """Whether a loaded part of a library has a global for this module."""
    return any(module in space for space in _spaces_of(library))


def keeps_state_by_thread(library: str) -> bool:
    kinds = chain.from_iterable(map(type, list(space.values())) for space in _spaces_of(library))
    return any(issubclass(kind, threading.local) for kind in kinds)


def _reach(library: str, level: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return the containers and classes within reach, and the library's other objects."""
    holders, instances = [], []
    shared = (sys.modules, sys.path, vars(builtins), vars(sys.modules["__main__"]))
    seen, is_its_own = set(map(identity, shared)), dict[int, bool]()
    while level and len(seen) + len(level) < MAX_OBJECTS:
        inner: list[Any] = []
        for obj in level:
            # A class may refuse to be hashed.
            if (is_own := is_its_own.get(identity(kind := type(obj)))) is None:
                is_own = _is_defined_by(library, kind) or issubclass(kind, (*_CONTAINERS, type))
                is_its_own[identity(kind)] = is_own
            if not is_own or (key := identity(obj)) in seen:
                continue
            seen.add(key)
            if issubclass(kind, type):
                if _is_defined_by(library, obj):
                    holders.append(obj)
                    inner += vars(obj).values()
            elif issubclass(kind, _CONTAINERS):
                holders.append(obj)
                inner += gc.get_referents(obj)
            elif kind.__dictoffset__:
                instances.append(obj)
                with suppress(AttributeError):
                    inner.append(object.__getattribute__(obj, "__dict__"))
        level = inner
    return holders, instances


def _is_defined_by(library: str, kind: type) -> bool:
    return str(getattr(kind, "__module__", "")).partition(".")[0] == library


def _copy(holder: Any) -> Any:
    if isinstance(holder, dict):
        return dict.copy(holder) if type(holder) is dict else dict(dict.items(holder))
    if isinstance(holder, type):
        return dict(vars(holder))
    # A subclass's own way of iterating may do anything.
    return list(next(kind for kind in _CONTAINERS if isinstance(holder, kind)).__iter__(holder))


def _is_same(one: Any, other: Any) -> bool:
    if len(one) != len(other):
        return False
    if type(one) is dict:
        return all(map(is_, chain(one, one.values()), chain(other, other.values())))
    return all(map(is_, one, other))
