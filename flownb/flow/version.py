"""One value that a task or cell has left, and the other values that share its objects.

A version is *live* while its object is in memory, *stored* if it can be loaded, and otherwise
*lost*: it comes back only if the code that made it runs again.

Live objects are shared, never copied. Versions that one cell made and that share objects are
*siblings*, and are stored together. One that shares objects with an earlier version has that as a
*parent*, and is stored with references into it. All that are joined in these ways are a *family*,
and a change in place releases the whole family.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Generic, Protocol, Self, TypeVar
from weakref import WeakSet

from flownb.engine.access import Resource
from flownb.tracing import state
from flownb.values.aliases import Walk
from flownb.values.digests import digest_of
from flownb.values.fingerprint import Fingerprint, fingerprint
from flownb.values.info import NOTHING, ValueInfo, describe, kind_of
from flownb.values.libraries import unknown_among

CHEAP = ("fixed", "module", "definition", "flat")
"""The kinds of value that cost nothing to hash or hold."""
_NOT_LIVE: Any = object()  # as opposed to NOTHING, the live value of a deleted variable
_NONE: Mapping[str, Any] = MappingProxyType({})


class Origin(Protocol):
    def identify(self, version: "Version[Any]") -> str:
        """Return what stands in for the part of a value that cannot be hashed."""


OriginT = TypeVar("OriginT", bound=Origin | None)


class Lost(Exception):
    """A version is needed that is neither live nor stored."""

    def __init__(self, version: "Version[Any]") -> None:
        self.version = version


class Version(Generic[OriginT]):
    """Defaults live on the class, as most versions share nothing and change none of them."""

    load: Callable[[], Sequence[Any]] | None = None  # gives the values of its whole group
    size = 0  # of its group in the store
    summary: ValueInfo | None = None  # enough to predict a reader without loading
    retired = False  # its cell has a newer result
    siblings: Sequence[Self] = ()  # with itself, if it has any
    parents: Mapping[str, Self] = _NONE
    definers: Mapping[str, Self] = _NONE  # they hold the classes and functions that it uses
    children: "WeakSet[Self] | None" = None
    links = ""  # a digest of which objects it shares, and with whom
    overlaps = False  # it shares memory with its parents or siblings, which a stored copy does not
    is_marker = False  # it is or holds a constant that some cell compares with `is`
    is_log = False  # it is a buffer that a logger or `print` writes to
    home = ""  # where a library or a module's cache holds this very object
    is_copy = False  # its live object has come from the store
    consumed_by_task = False  # as opposed to by a plain cell
    in_memory_database = False  # it is a connection to one
    open_files: frozenset[str] = frozenset()  # so using it may write them
    cached_from: Sequence[Self] = ()  # a cached function's globals, when it was last in use
    in_flight: Sequence[Resource] = ()  # what its cell's threads may yet change, itself included
    verified_in: object = None  # the run in which it was last seen to be unchanged
    _fingerprint: Fingerprint | None = None
    _info: ValueInfo | None = None
    _walk: Walk | None = None

    def __init__(
        self, resource: Resource, origin: OriginT, value: object = _NOT_LIVE, digest: str = ""
    ) -> None:
        self.resource = resource
        self.origin = origin
        self._value = value
        self._digest = digest

    @property
    def name(self) -> str:
        return self.resource.name

    @property
    def group(self) -> Sequence[Self]:
        return self.siblings or (self,)

    @property
    def is_live(self) -> bool:
        return self._value is not _NOT_LIVE

    @property
    def is_deleted(self) -> bool:
        if self.is_live:
            return self._value is NOTHING
        return self.summary is not None and self.summary.kind == "deleted"

    @property
    def is_detached(self) -> bool:
        """Whether it would miss a change to the rest of its family."""
        return self.overlaps and (self.is_copy or not self.is_live)

    @property
    def is_hashed(self) -> bool:
        return self._fingerprint is not None

    def peek(self) -> Any:
        """Return the value if it is live, else NOTHING."""
        return self._value if self.is_live else NOTHING

    def get(self) -> Any:
        """Return the value, loading it and its parents if need be. May raise `Lost`."""
        if self._value is _NOT_LIVE:
            self._revive()
        return self._value

    def _revive(self) -> None:
        order, todo = [], [self]
        while todo:
            order.append(version := todo.pop())
            if version.load is None or version.retired:
                raise Lost(version)
            todo += [p for p in version.ancestors() if not p.is_live]
        for version in reversed(order):
            if not version.is_live and version.load:
                try:
                    values = version.load()
                except Exception:
                    for sibling in version.group:
                        sibling.load = None
                    raise Lost(version) from None
                for sibling, value in zip(version.group, values, strict=True):
                    sibling._value, sibling.is_copy = value, True

    def ancestors(self) -> list[Self]:
        return [*self.parents.values(), *self.definers.values()]

    def adopt(self, parents: Mapping[str, Self], definers: Mapping[str, Self]) -> None:
        """Give its whole group these parents and definers."""
        for member in self.group:
            member.parents = {**member.parents, **parents}
            member.definers = {**member.definers, **definers}
            for other in (*parents.values(), *definers.values()):
                if other.children is None:
                    other.children = WeakSet()
                other.children.add(member)

    def hold(
        self, value: object, found: Fingerprint | None = None, walk: Walk | None = None
    ) -> Self:
        self._value, self._fingerprint, self._walk, self._info = value, found, walk, None
        return self

    def overwrite(self, value: object) -> None:
        """Follow a live variable, of which there are no other versions."""
        self.hold(value)
        self._digest, self.load = "", None

    @property
    def fingerprint(self) -> Fingerprint:
        """That of the live object, when it was first asked for."""
        if self._fingerprint is None:
            self._fingerprint, self._info = fingerprint(self.get()), None
        return self._fingerprint

    @property
    def walk(self) -> Walk:
        if self._walk is None:
            self._walk = Walk(self.get())
        return self._walk

    @property
    def digest(self) -> str:
        """What the keys of its readers hold. May raise `Lost`, if it was never hashed."""
        if not self._digest and not self.resource.is_variable:
            self._digest = state.digest(self.resource, self.get())
        elif not self._digest:
            found = self.fingerprint
            self._digest = found.digest
            origin: Origin | None = self.origin
            if found.blind and origin:
                self._digest = digest_of(found.digest, origin.identify(self))
        return self._digest

    @digest.setter
    def digest(self, digest: str) -> None:
        self._digest = digest

    @property
    def info(self) -> ValueInfo:
        summary = self.summary
        if not self.is_live:
            if summary and summary.kind not in CHEAP and not summary.definitions:
                return summary
            try:
                self.get()
            except Lost:
                return ValueInfo(libraries=set(unknown_among(summary.libraries if summary else ())))
        if self._info is None:
            # A sample of its parts might miss the code that it is known to hold.
            found = self.fingerprint if summary and summary.definitions else self._fingerprint
            self._info = describe(self._value, found)
        return self._info

    def release(self) -> None:
        """Let go of the objects of its group."""
        for member in self.group:
            if member.is_live:
                if member.is_hashed:
                    member.digest = member.digest
                kind = "deleted" if member.is_deleted else member.info.kind
                member.summary = replace(member.info, kind=kind, value=NOTHING)
        for member in self.group:
            member.hold(_NOT_LIVE).verified_in = None

    def lose(self) -> None:
        """Have its cell make it again, as the stored copy will not do."""
        self.release()
        for member in self.group:
            member.load = None

    def retire(self) -> None:
        """Keep just enough to tell whether the version that takes its place is the same."""
        for member in self.group:
            is_cheap = not member.resource.is_variable or kind_of(member.peek()) in CHEAP
            if member.is_live and is_cheap:
                member.digest = member.digest
        self.release()
        self.load, self.retired = None, True

    def equals(self, other: "Version[Any] | None") -> bool:
        try:
            return other is not None and (self.digest, self.links) == (other.digest, other.links)
        except Lost:
            return False


V = TypeVar("V", bound=Version[Any])


def family(versions: Iterable[V], within: Callable[[V], bool] = lambda version: True) -> set[V]:
    """Return all that a change to these could reach: a class reaches its instances, not they it."""
    found = set(versions)
    todo = list(found)
    for version in todo:
        for other in (*version.siblings, *version.parents.values(), *(version.children or ())):
            if other not in found and within(other):
                found.add(other)
                todo.append(other)
    return found
