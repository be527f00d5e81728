"""A kept result's second key, by which it is found when its exact key has changed for nothing.

Exact keys hold bytecode, which differs in each version of Python, and whole rows and frames. A
portable key has the source in place of the one, and only the fields that are read of the other.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import FunctionType
from typing import Any, Self

from flownb.analysis.fields import Fields, narrowed
from flownb.cache.keys import Key, Part, qualified
from flownb.values import libraries, sources
from flownb.values.digests import digest_of, without_details
from flownb.values.fingerprint import CLASS_NOISE, UNHASHED, Hasher, fingerprint, record

# Of the special names in a class, these say what its author wrote. Python fills in the others.
_AUTHORED = ("__annotations__", "__slots__", "__pydantic_fields__", "_fields", "_field_defaults")


@dataclass
class PortableKey:
    parts: dict[str, str]
    narrowed: set[str] = field(default_factory=set)  # the parts of which only some fields count

    @classmethod
    def of(cls, key: Key) -> Self:
        """Make one from the code and globals in a key. The caller knows the other inputs."""
        made = cls(dict(key.parts))
        for part, digest in key.parts.items():
            if not isinstance(definition := key.sources.get(digest, ""), str):
                made.put(part, definition)
            elif part in key.classes and libraries.library_of(key.classes[part]):
                made.put(part, key.classes[part])
        for space, name in key.variables:
            found = fingerprint(space[name])
            for part in (kind.of(qualified(space, name)) for kind in (Part.VARIABLE, Part.CLASS)):
                if key.parts.get(part) == found.digest and may_differ(found):
                    made.put(part, space[name])
        return made

    def put(
        self,
        part: str,
        value: object,
        fields: Fields = None,
        *,
        follow: bool = False,
        only_fields: bool = False,
    ) -> None:
        """With `follow`, the globals of the code in a value count as a part of it."""
        narrow, reach = narrowed(value, fields), Key()
        if only_fields and narrow is value:  # its exact digest will do
            return
        reach.add(part, found := portable(narrow))
        reach.follow(found.reads if follow else (), find=portable)
        if reach.traits.keys().isdisjoint(UNHASHED):
            self.parts[part] = reach.digest
            self.narrowed.update([part] * (narrow is not value))

    def put_code(self, part: str, *code: object) -> None:
        self.parts[part] = digest_of(*map(sources.spelled, code))

    def digest(self, *names: object) -> str:
        return digest_of(names, sorted(self.parts.items()))


class FirstReleaseKey(PortableKey):
    """The exact key that version 0.1.0 gave a result. It hashed no docstrings."""

    def put(self, part: str, value: object, fields: Fields = None, **how: bool) -> None:
        if not how.get("follow"):  # a function's input has the digest that was stored with it
            self.parts[part] = fingerprint(value, using=_FirstReleaseHasher).digest

    def put_code(self, part: str, *code: object) -> None:
        """Leave it, as that digest has not changed."""

    def digest(self, *names: object) -> str:
        return without_details(Key(self.parts).digest)


class _FirstReleaseHasher(Hasher):
    def _function(self, function: FunctionType) -> Any:
        reduced = super()._function(function)
        is_the_users = self._found.definitions[-1:] == [function]
        return record("function", reduced[2][0], *reduced[2][2:]) if is_the_users else reduced

    def _class(self, kind: type) -> Any:
        reduced = super()._class(kind)
        if isinstance(body := reduced[2][-1], list):
            body[:] = [member for member in body if member[0] != "__doc__"]
        return reduced


def may_differ(value: Any) -> bool:
    """Whether a value, by its fingerprint or summary, may have another digest in another Python."""
    return bool(value.definitions) or not value.libraries.isdisjoint(("pathlib", "collections"))


class _PortableHasher(Hasher):
    def persistent_id(self, obj: Any) -> Any:
        """Which equal strings are one object is up to the compiler."""
        if isinstance(obj, PurePath):
            return b"path " + bytes(obj)
        return b"text " + obj.encode(errors="surrogatepass") if type(obj) is str else None

    def _function(self, function: FunctionType) -> Any:
        details = self.details[:]
        reduced, node = super()._function(function), None
        self.details[:] = details
        if self._found.definitions[-1:] == [function]:
            node = sources.syntax_of(function.__code__)
        if node is None:
            return reduced
        _, _, *extras = reduced[2]  # without the bytecode and the docstring
        return record("function", sources.spelled([node.args, node.body]), *extras)

    def _class(self, kind: type) -> Any:
        if library := self._library(kind.__module__, kind):  # which may have moved it within itself
            return record("class", library, kind.__qualname__)
        self._found.definitions.append(kind)
        body = {name: value for name, value in vars(kind).items() if _is_authored(name, value)}
        if issubclass(kind, Enum):
            body |= {name: member.value for name, member in kind.__members__.items()}
        if fields := getattr(kind, "__dataclass_fields__", None):
            body["__dataclass_fields__"] = [(f.name, f.default_factory) for f in fields.values()]
        return record("class", kind.__qualname__, kind.__bases__, sorted(body.items()))

    def _instance(self, obj: Any, *, sorts_sets: bool = False) -> Any:
        if isinstance(obj, Enum):
            return record("member", type(obj), obj.name)
        return super()._instance(obj, sorts_sets=sorts_sets)


def _is_authored(name: str, member: Any) -> bool:
    function = getattr(member, "__func__", member)
    if isinstance(function, FunctionType):
        file = function.__code__.co_filename
        is_made_up = name.startswith("__") and sources.syntax_of(function.__code__) is None
        return libraries.is_local_file(file) and not is_made_up
    if name == "__doc__" or name in CLASS_NOISE or (name == "__annotations__" and not member):
        return False
    return name in _AUTHORED or not (name.startswith("_") and name.endswith("_"))


portable = partial(fingerprint, using=_PortableHasher)


def item_digest(bound: Mapping[str, tuple[object, Fields]]) -> str:
    """Return a digest of what a task reads of one item, which it has under these names."""
    found = portable([narrowed(value, fields) for value, fields in bound.values()])
    return found.digest if found.traits.keys().isdisjoint(UNHASHED) else ""
