"""The variables that a real crash would wipe, and that a simulated one has to put back."""

import asyncio
import copy
import gc
import os
import sqlite3
from _thread import LockType
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from functools import _lru_cache_wrapper as CachedFunction
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from flownb.values import libraries
from flownb.values.fingerprint import fingerprint
from flownb.values.info import is_fixed

_ABSENT = object()
_CONTAINERS = (list, set, dict, deque, bytearray)
_WRAPPERS = (tuple, partial, MethodType, BuiltinMethodType)


class SavedVariable(NamedTuple):
    name: str
    restore: Callable[[], bool]  # says whether there was a change to undo
    is_stuck: bool = False  # a change can only be noticed


class Memory:
    """The state that tasks can reach. What `observe` can reach stands for the outside world."""

    def __init__(self, observe: object) -> None:
        named, known = set[str](), -1
        while known < len(named):  # each method that it names may name more attributes
            known = len(named)
            self._world = {key for key, _ in _reach("", observe, {}, named)}
        self._saved: dict[object, SavedVariable] = {}
        self._seen: dict[int, object] = {}  # by identity
        self.stuck: set[str] = set()  # the variables that `wipe` could not put back
        self.save("os.environ", os.environ)

    def save(self, name: str, root: object) -> None:
        """Remember what can be reached from here, as it is when it is first met."""
        for key, saved in _reach(name, root, self._seen):
            if key not in self._world:
                self._saved.setdefault(key, saved)

    def release(self) -> None:
        """Free the locks and undo the transactions that a crash in mid-task has left open."""
        for value in self._seen.values():
            if isinstance(value, LockType | asyncio.Lock) and value.locked():
                value.release()
            elif isinstance(value, sqlite3.Connection):
                with suppress(sqlite3.Error):  # it is closed, or belongs to another thread
                    value.rollback()

    def wipe(self) -> list[str]:
        """Undo the changes, and return the names of the variables that had some."""
        changed = [saved for saved in self._saved.values() if saved.restore()]
        self.stuck.update(saved.name for saved in changed if saved.is_stuck)
        return sorted({saved.name for saved in changed})


def _reach(
    name: str, root: object, seen: dict[int, object], named: set[str] | None = None
) -> Iterator[tuple[object, SavedVariable]]:
    """Walk from `root`. With `named`, follow only attributes that the code on the way names."""

    def is_followed(attribute: str) -> bool:
        return attribute != "__builtins__" and (named is None or attribute in {*named, "__call__"})

    names = set[str]() if named is None else named  # an attribute may not have been set yet
    pending: list[tuple[str, Any]] = [(name, root)]
    for name, value in pending:  # grows
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):
            if not libraries.is_local(value.__module__):
                continue
            code, space = value.__code__, value.__globals__
            names |= _names(code)
            pending += zip(code.co_freevars, value.__closure__ or (), strict=True)
            pending += [(value.__name__, each) for each in (value.__defaults__, vars(value))]
            for used in _names(code) & space.keys():
                pending.append((used, space[used]))
                restore = partial(_rebind, space, used, space[used])
                yield (id(space), used), SavedVariable(used, restore)
        elif isinstance(value, CellType):
            with suppress(ValueError):  # it is not assigned yet
                pending.append((name, value.cell_contents))
                yield id(value), SavedVariable(name, partial(_refill, value, value.cell_contents))
        elif isinstance(value, _CONTAINERS):
            pending += [(name, member) for member in gc.get_referents(value)]
            yield id(value), SavedVariable(name, partial(_put_back, value, copy.copy(value)))
        elif value is os.environ:
            yield id(value), SavedVariable(name, partial(_put_back_environ, dict(value)))
        elif isinstance(value, CachedFunction):
            pending.append((name, value.__wrapped__))
            yield id(value), SavedVariable(name, partial(_clear, value, value.cache_info().misses))
        elif isinstance(value, _WRAPPERS):
            pending += [(name, part) for part in gc.get_referents(value)]
        elif isinstance(value, type | ModuleType):
            if libraries.is_local(value.__module__ if isinstance(value, type) else value.__name__):
                pending += [(n, member) for n, member in vars(value).items() if is_followed(n)]
        elif isinstance(value, SimpleNamespace) or libraries.is_local(type(value).__module__):
            pending.append((name, type(value)))
            state = getattr(value, "__dict__", {})
            for attribute in filter(is_followed, {*state, *names, *_method_names(type(value))}):
                label, old = f"{name}.{attribute}", state.get(attribute, _ABSENT)
                pending.append((label, old))
                restore = partial(_rebind, state, attribute, old)
                yield (id(state), attribute), SavedVariable(label, restore)
        elif not is_fixed(value):
            found = fingerprint(value)
            if "memory" in found.traits or _is_sqlite_in_memory(value):
                yield id(value), SavedVariable(name, lambda: True, is_stuck=True)
            elif not found.traits:  # an array or a frame
                differs = partial(_differs, value, found.digest)
                yield id(value), SavedVariable(name, differs, is_stuck=True)


def _names(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names, inner))


def _method_names(kind: type) -> set[str]:
    methods = (each for each in vars(kind).values() if isinstance(each, FunctionType))
    return set[str]().union(*(_names(method.__code__) for method in methods))


def _rebind(space: MutableMapping[str, Any], name: str, old: object) -> bool:
    changed = space.get(name, _ABSENT) is not old
    if old is _ABSENT:
        space.pop(name, None)
    else:
        space[name] = old
    return changed


def _refill(cell: CellType, old: object) -> bool:
    changed, cell.cell_contents = cell.cell_contents is not old, old
    return changed


def _is_sqlite_in_memory(value: object) -> bool:
    with suppress(sqlite3.Error):  # it is closed
        if isinstance(value, sqlite3.Connection):
            return not value.execute("pragma database_list").fetchone()[2]
    return False


def _differs(value: object, digest: str) -> bool:
    return fingerprint(value).digest != digest


def _clear(cached: Any, misses: int) -> bool:
    if changed := bool(cached.cache_info().misses != misses):
        cached.cache_clear()
    return changed


def _put_back_environ(old: dict[str, str]) -> bool:
    changed = old != dict(os.environ)
    for name in os.environ.keys() - old.keys():
        del os.environ[name]
    os.environ.update(old.items() - os.environ.items())
    return changed


def _put_back(container: Any, old: Any) -> bool:
    if _identities(container) == _identities(old):
        return False
    container.clear()
    (container.update if isinstance(container, set | dict) else container.extend)(old)
    return True


def _identities(container: Any) -> set[tuple[object, int]]:
    """Identify the members without comparing them, which arrays would not allow."""
    if isinstance(container, set):
        return {(None, id(member)) for member in container}
    members = container.items() if isinstance(container, dict) else enumerate(container)
    return {(place, id(member)) for place, member in members}
