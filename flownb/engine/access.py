"""What code touches, and when the order of two pieces of code matters.

Analysis predicts an `Access` and tracing observes one. `conflicts` serves both.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from functools import lru_cache
from typing import NamedTuple


class Kind(StrEnum):
    VARIABLE = auto()  # of the notebook, or the input of a function task
    FILE = auto()  # a path, in which a prediction has `*` for what it does not know
    URL = auto()  # the same, of a file on a server
    FOLDERS = auto()  # which folders exist
    SERVICE = auto()  # a library that reaches outside, a database or a queue
    SETTING = auto()  # one value of a library's or of the process; its owner is its group
    GENERATOR = auto()  # a global random generator
    STATE = auto()  # a library's, which cannot be read: only its cells can bring it back
    TURN = auto()  # the use of something that serves one thread at a time
    GLOBAL = auto()  # a variable of a module, which is its owner


class Resource(NamedTuple):
    kind: Kind
    name: str
    owner: str = ""

    def __str__(self) -> str:
        if self.kind in (Kind.STATE, Kind.TURN):
            return self.name
        separator = ":" if self.kind is Kind.SETTING else "."
        return separator.join(filter(None, (self.owner, self.name)))

    @property
    def is_variable(self) -> bool:
        return self.kind is _VARIABLE

    @property
    def is_generator(self) -> bool:
        return self.kind is _GENERATOR

    @property
    def is_random(self) -> bool:
        """Whether it is a generator, which may be one whose state cannot be read."""
        return self.is_generator or (self.kind is Kind.STATE and self.name.endswith(".random"))


_VARIABLE, _GENERATOR = Kind.VARIABLE, Kind.GENERATOR  # looking a member up on its class is slow
RANDOM = Resource(Kind.GENERATOR, "random")
NUMPY_RANDOM = Resource(Kind.GENERATOR, "numpy.random")
POLARS_RANDOM = Resource(Kind.STATE, "polars.random")
FIGURES = Resource(Kind.STATE, "the open figures")
LOG = Resource(Kind.STATE, "the log")  # once some cell reads it back
_PATTERNS = (Kind.FILE, Kind.URL)
FOLDERS = Resource(Kind.FOLDERS, "")
DATABASE = Resource(Kind.SERVICE, "a database")
QUEUE = Resource(Kind.SERVICE, "a queue")


@lru_cache(maxsize=65536)
def variable(name: str) -> Resource:
    return tuple.__new__(Resource, (_VARIABLE, name, ""))  # without a Python call


def file(path: str) -> Resource:
    return Resource(Kind.FILE, path)


def url(address: str) -> Resource:
    return Resource(Kind.URL, address.partition("?")[0])  # a query may hold a signature


def of_kind(kind: Kind, resources: Iterable[Resource]) -> list[Resource]:
    return sorted(resource for resource in resources if resource.kind is kind)


@dataclass(slots=True)
class Access:
    reads: set[Resource] = field(default_factory=set)
    writes: set[Resource] = field(default_factory=set)  # in place, so the old state is lost
    may_write: set[Resource] = field(default_factory=set)
    binds: set[Resource] = field(default_factory=set)  # a new version, beside the old one
    checks: set[Resource] = field(default_factory=set)  # so their later readers rely on it
    exclusive: bool = False  # it may touch anything

    @property
    def changes(self) -> set[Resource]:
        return self.writes | self.may_write

    def of_kind(self, kind: Kind) -> list[Resource]:
        return of_kind(kind, self.reads | self.writes | self.may_write)


class Hazard(Enum):
    """How the second of two pieces of code depends on the first. The strongest come first."""

    WRITE = auto()  # the first changes what the second uses
    BIND = auto()  # the first gives a new version of what the second uses
    CHECK = auto()  # the first checks what the second reads
    FIRST_EXCLUSIVE = auto()
    SECOND_EXCLUSIVE = auto()
    READ = auto()  # the second changes what the first reads


class Conflict(NamedTuple):
    hazard: Hazard
    resources: list[Resource]  # all of one kind


def conflicts(first: Access, second: Access) -> Iterator[Conflict]:
    """Yield the ways in which running the two in another order could change the outcome."""
    changed = second.changes
    used = second.reads | changed
    yield from _overlaps(Hazard.WRITE, first.changes, used)
    yield from _overlaps(Hazard.BIND, first.binds, used)
    yield from _overlaps(Hazard.CHECK, first.checks, second.reads)
    if first.exclusive:
        yield Conflict(Hazard.FIRST_EXCLUSIVE, [])
    elif second.exclusive:
        yield Conflict(Hazard.SECOND_EXCLUSIVE, [])
    yield from _overlaps(Hazard.READ, first.reads, changed)


def _overlaps(hazard: Hazard, ours: set[Resource], theirs: set[Resource]) -> Iterator[Conflict]:
    if not (ours and theirs):
        return
    common = ours & theirs
    for one in sorted(r for r in ours - common if r.kind in _PATTERNS):
        for other in of_kind(one.kind, theirs):
            if may_meet(one.name, other.name):
                common.add(other if "*" in one.name else one)
    for kind in sorted({resource.kind for resource in common}, key=list(Kind).index):
        yield Conflict(hazard, of_kind(kind, common))


def may_meet(one: str, other: str) -> bool:
    """Whether two patterns may name one file. Folders have aliases, and disks may ignore case."""
    (*above_a, a), (*above_b, b) = (re.split(r"[/\\]", pattern.lower()) for pattern in (one, other))
    if a in above_b or b in above_a:
        return True
    parts_a, parts_b = (re.split(r"[*?]|\[.*?\]", name) for name in (a, b))
    if len(parts_a) == 1 or len(parts_b) == 1:
        plain, parts = (a, parts_b) if len(parts_a) == 1 else (b, parts_a)
        return re.fullmatch(".*".join(map(re.escape, parts)), plain, re.DOTALL) is not None
    starts = parts_a[0].startswith(parts_b[0]) or parts_b[0].startswith(parts_a[0])
    return starts and (parts_a[-1].endswith(parts_b[-1]) or parts_b[-1].endswith(parts_a[-1]))
