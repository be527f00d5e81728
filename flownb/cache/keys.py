"""What a result is filed under. The parts of a key are kept apart, so that "why?" is a diff."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import xxhash

from flownb.values import libraries
from flownb.values.fingerprint import Fingerprint, Global, fingerprint
from flownb.values.info import kind_of
from flownb.values.pickling import DEFINITIONS

CODE = "its code"


@dataclass(slots=True)
class Key:
    parts: dict[str, str] = field(default_factory=dict)  # what it depends on → digest
    sources: dict[str, Any] = field(default_factory=dict)  # digest → text or definition, for diffs
    libraries: set[str] = field(default_factory=set)
    definitions: list[Any] = field(default_factory=list)
    traits: dict[str, str] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)  # the local modules that it reaches
    variables: list[Global] = field(default_factory=list)  # the globals that are data, not code

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(
            "\0".join(sorted(map("=".join, self.parts.items()))).encode()
        )

    def copy(self) -> "Key":
        """One with parts of its own."""
        shared = (self.sources, self.libraries, self.definitions, self.traits)
        return Key(dict(self.parts), *shared, self.modules, self.variables)

    def add(self, label: str, found: Fingerprint, value: object = None) -> None:
        self.parts[label] = found.digest
        self.libraries |= found.libraries
        self.definitions += found.definitions
        self.traits |= found.traits
        if isinstance(value, (*DEFINITIONS, str)) and (found.definitions or label == CODE):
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
            qualified = name if module == "__main__" else f"{module}.{name}"
            self.add(label(qualified, value), found, value)
            if kind_of(value) not in ("module", "definition"):
                self.variables.append((space, name))

    def snapshot_cause(self) -> str:
        """What, among the things it reaches, makes its result a snapshot."""
        for trait in ("client", "signal"):
            if trait in self.traits:
                name = self.traits[trait]
                return f"uses {'an' if name[0] in 'AEIO' else 'a'} {name}"
        if "unsteady" in self.traits:
            return f"may call {self.traits['unsteady']}"
        unknown = sorted(name for name in self.libraries if not libraries.is_self_contained(name))
        return f"uses {unknown[0]}, which may reach outside" if unknown else ""


def label(name: str, value: object) -> str:
    kind = (
        "class "
        if isinstance(value, type)
        else "function "
        if isinstance(value, DEFINITIONS)
        else ""
    )
    return f"{kind}`{name}`"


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
