"""What a result is stored under. The parts of a key are kept apart, so that "why?" is a diff.

Everything that is hashed here is part of the store's format. A change makes users compute their
results again, so `tests/cache/test_keys.py` pins the digests.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from types import FunctionType
from typing import Any

from xxhash import xxh3_128_hexdigest

from flownb.engine.access import Kind, Resource
from flownb.engine.reasons import Code, Reason
from flownb.values import bytecode, libraries, secrets
from flownb.values.digests import as_details, digest_text
from flownb.values.fingerprint import Fingerprint, Global, fingerprint, members_digest
from flownb.values.info import kind_of
from flownb.values.pickling import DEFINITIONS

MAX_PARTS_NAMED = 3


class Part(StrEnum):
    """The kinds of part. The first four have a name as well, as in "input:orders"."""

    INPUT = auto()
    VARIABLE = auto()
    FUNCTION = auto()
    CLASS = auto()
    CODE = auto()
    ARGUMENTS = auto()
    ITEM = auto()
    ALIASES = auto()
    SETTINGS = auto()

    def of(self, name: str) -> str:
        return self + ":" + name


def part_for(name: str, value: object) -> str:
    """Return the part that stands for a global variable."""
    if isinstance(value, type):
        return Part.CLASS.of(name)
    return (Part.FUNCTION if isinstance(value, DEFINITIONS) else Part.VARIABLE).of(name)


@dataclass(slots=True)
class Key:
    parts: dict[str, str] = field(default_factory=dict)  # what it depends on → digest
    sources: dict[str, Any] = field(default_factory=dict)  # digest → text or definition, for diffs
    libraries: set[str] = field(default_factory=set)
    definitions: list[Any] = field(default_factory=list)
    traits: dict[str, str] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)  # the local modules that it reaches
    variables: list[Global] = field(default_factory=list)  # the globals that are data, not code
    classes: dict[str, type] = field(default_factory=dict)  # by part, those of libraries too
    _hashed: dict[str, str] | None = None  # the parts that `_digest` is of
    _digest: str = ""

    @property
    def digest(self) -> str:
        if self._hashed != self.parts:  # each of a million items asks
            self._hashed, self._digest = self.parts.copy(), _digest(self.parts.items())
        return self._digest

    def copy(self) -> "Key":
        """Return one with parts of its own."""
        return Key(
            self.parts.copy(),
            self.sources,
            self.libraries,
            self.definitions,
            self.traits,
            self.modules,
            self.variables,
            self.classes,
        )

    def add(self, part: str, found: Fingerprint, value: object = None) -> None:
        self.parts[part] = found.digest
        self.libraries |= found.libraries
        self.definitions += found.definitions
        self.traits |= found.traits
        if isinstance(value, type):
            self.classes[part] = value
        if isinstance(value, (*DEFINITIONS, str)) and (found.definitions or part == Part.CODE):
            self.sources[found.digest] = value

    def follow(
        self,
        reads: Iterable[Global],
        skip: dict[str, Any] | None = None,
        find: Callable[[Any], Fingerprint] = fingerprint,
    ) -> None:
        """Add the globals that code reads, and theirs, except those of the namespace `skip`."""
        todo, seen = list(reads), set()
        known: dict[int, Fingerprint] = {}  # a package holds one function under many names
        for space, name in todo:
            if space is skip or name not in space or (id(space), name) in seen:
                continue
            seen.add((id(space), name))
            value, module = space[name], space.get("__name__", "__main__")
            if module in sys.modules and module != "__main__" and "__file__" in space:
                self.modules.add(module)
            if (found := known.get(id(value))) is None:
                found = known[id(value)] = find(value)
                todo += found.reads
                # A module may have put its functions into this one's table when it was imported.
                homes = (sys.modules.get(d.__module__) for d in found.definitions)
                named = (home.__name__ for home in homes if home and hasattr(home, "__file__"))
                self.modules.update(name for name in named if name != "__main__")
            self.add(part_for(qualified(space, name), value), found, value)
            is_dispatcher = type(value) is FunctionType and "registry" in vars(value)
            if is_dispatcher or kind_of(value) not in ("module", "definition"):
                self.variables.append((space, name))
                secrets.note_variable(name, value)

    def forget_set_order(self) -> None:
        """Leave out the order of each global set of which its code only asks `in`."""
        codes = [bytecode.read(d.__code__) for d in self.definitions if hasattr(d, "__code__")]
        tested = {name for code in codes for name in code.reads}
        tested.difference_update(*(code.iterated for code in codes))
        for space, name in self.variables:
            if name in tested and (digest := members_digest(space[name])):
                self.parts[Part.VARIABLE.of(qualified(space, name))] = digest

    def snapshot_cause(self) -> Reason | None:
        """Return what, among the things that it reaches, makes its result a snapshot."""
        for trait in ("client", "signal"):
            if name := self.traits.get(trait):
                return Code.USES_OBJECT("an" if name[0] in "AEIO" else "a", name)
        if "unhashed" in self.traits:
            return Code.USES_UNHASHED(self.traits["unhashed"])
        if "unsteady" in self.traits:
            return Code.MAY_CALL(self.traits["unsteady"])
        if unknown := libraries.unknown_among(self.libraries):
            return Code.USES_UNKNOWN_LIBRARY(unknown[0])
        outside = sorted(name for name in self.libraries if not libraries.is_self_contained(name))
        return Code.USES_LIBRARY(outside[0]) if outside else None


def qualified(space: dict[str, Any], name: str) -> str:
    module = space.get("__name__", "__main__")
    return name if module == "__main__" else f"{module}.{name}"


# How the digest of a value spells the parts that it reaches. It is the same in every format, since
# such a digest is an input of other keys, which a migration could not translate.
_IN_VALUE = {
    "input": "parameter {}",
    "variable": "`{}`",
    "function": "function `{}`",
    "class": "class `{}`",
}


def value_digest(key: Key) -> str:
    """Return the digest of a value that holds code, from the key of all that the code reaches."""
    named = ((part.split(":", 1), digest) for part, digest in key.parts.items())
    return _digest((_IN_VALUE[kind].format(name), digest) for (kind, name), digest in named)


def hashed_name(resource: Resource) -> str:
    """Return how a digest spells a resource. This too is the same in every format."""
    if resource.kind is Kind.SETTING:
        return f"<{resource.owner}:{resource.name}>"
    return resource.name if resource.is_variable else f"<{resource}>"


def _digest(parts: Iterable[tuple[str, str]]) -> str:
    # A part that is nothing but details was no part in format 1.
    lines = sorted(map("=".join, parts))
    if "+" not in (text := "\0".join(lines)):
        return xxh3_128_hexdigest(text.encode())
    if "=+" in text:
        new = [line for line in lines if "=+" in line]
        text = "\0".join(line for line in lines if line not in new) + as_details(new)
    return digest_text(text)


def source_of(definition: Any) -> str:
    if isinstance(definition, str):
        return definition
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    functions = (inspect.unwrap(m) for m in members if isinstance(m, FunctionType))
    texts = []
    for function in functions:
        try:
            texts.append(inspect.getsource(function))
        except (OSError, TypeError):
            continue
    return "".join(texts)


def changed_parts(old: dict[str, str], new: dict[str, str]) -> list[str]:
    changed = [part for part in {**new, **old} if old.get(part) != new.get(part)]
    # Parts that come or go are the doing of one that changed.
    return [part for part in changed if part in old and part in new] or changed


def change_of(parts: Sequence[str]) -> Reason:
    """Return the reason that these parts have changed."""
    pairs = (part.partition(":") for part in parts[:MAX_PARTS_NAMED])
    named = [Code[f"PART_{kind.upper()}"](name) for kind, _, name in pairs]
    more = len(parts) - len(named)
    return Code.MANY_CHANGED(*named, more) if more else Code.CHANGED(*named)
