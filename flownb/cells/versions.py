"""The versions of the notebook's variables.

Each time a cell runs it leaves a `Record`, whose outputs are a new version of every name that it
bound or changed. Versions live in `Bundle`s: names that share objects and so are stored together.
A bundle that shares objects with an earlier one has it as a *parent*, and is stored with
references into it. Bundles that are joined in this way form a *family*.

Live objects are shared, never copied. When a cell changes one in place, the whole family is *used
up*, and the cell's outputs include all its names. A version that is used up, or not yet loaded,
comes back from the store, or else by running its cell again.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from flownb.cells.module_state import State
from flownb.tracing.trace import Effects
from flownb.values.aliases import Walk
from flownb.values.fingerprint import Fingerprint, digest_of, fingerprint
from flownb.values.info import NOTHING, Known, kind_of, know

if TYPE_CHECKING:
    from flownb.cache.results import Output
    from flownb.cells.cell import Cell
    from flownb.cells.source import Source

# The kinds of value that cost nothing to hash or hold.
CHEAP = ("fixed", "module", "definition", "flat")


class Unavailable(Exception):
    """A version can come back only by running its cell again."""

    def __init__(self, bundle: "Bundle") -> None:
        self.bundle = bundle


@dataclass(slots=True, eq=False)
class Record:
    cell: "Cell"
    code: str = ""
    source: "Source | None" = None
    inputs: dict[str, "Bundle | None"] = field(default_factory=dict)
    outputs: dict[str, "Bundle"] = field(default_factory=dict)
    changed: frozenset[str] = frozenset()  # the outputs that are inputs, changed in place
    effects: Effects = field(default_factory=Effects)
    versions: dict[str, str] = field(default_factory=dict)  # of packages
    modules: str = ""  # a digest of the local modules that it reached
    started: float = 0.0
    created: float = 0.0  # when its result was made, perhaps in another kernel
    finished: float = 0.0  # when it ran in this kernel, if it did
    settings: str = ""  # a digest of those that it ran under
    incomplete: bool = False  # some of its items failed
    output: "Output" = field(default_factory=list)
    from_task: bool = False  # it is a task's, or was made from a task's value
    pulled: bool = False  # made for a plain cell, and not yet reported by a `%flow run`
    called_back: bool = False  # made again for a cell that could not get the stored one
    linked: bool = True  # else its bundles' parents have yet to be looked for
    last: Any = None  # the value of its last expression


class Bundle:
    def __init__(self, record: Record, objects: dict[str, Any] | None) -> None:
        self.record = record
        self.objects = objects  # None unless live. A deleted name holds NOTHING
        self.digests: dict[str, str] = {}  # what its readers' keys hold
        self.summaries: dict[str, Known] = {}  # enough to judge a reader without loading
        self.parents: dict[str, Bundle] = {}
        self.definers: dict[str, Bundle] = {}  # they hold the classes and functions that it uses
        self.children: WeakSet[Bundle] = WeakSet()
        self.links = ""  # a digest of which objects it shares, and with whom
        self.load: Callable[[], dict[str, Any]] | None = None
        self.tokens: dict[int, object] = {}  # where among its definers each definition is
        self.size = 0
        self.spoiled_by_task = False
        self.stateful = False  # a connection to a database in this process
        self.files: set[str] = set()  # that it holds open, so that using it may write them
        self.busy: list[str] = []  # the names, its own too, that its cell's threads may yet change
        self.verified: object = None  # the run in which it was last seen to be unchanged
        self._seen: dict[str, Fingerprint] = {}
        self._walks: dict[str, Walk] = {}
        self._known: dict[str, Known] = {}

    def adopt(self, parents: dict[str, "Bundle"], definers: dict[str, "Bundle"]) -> None:
        self.parents |= parents
        self.definers |= definers
        for other in (*parents.values(), *definers.values()):
            other.children.add(self)

    def get(self, name: str) -> Any:
        if self.objects is None:
            self._revive()
        assert self.objects is not None
        return self.objects[name]

    def _revive(self) -> None:
        order, todo = [], [self]
        while todo:
            order.append(bundle := todo.pop())
            if bundle.load is None or not bundle.is_current():
                raise Unavailable(bundle)
            todo += [p for p in (bundle.parents | bundle.definers).values() if p.objects is None]
        for bundle in reversed(order):
            if bundle.objects is None and bundle.load:
                try:
                    bundle.objects = bundle.load()
                except Exception:
                    bundle.load = None
                    raise Unavailable(bundle) from None

    def is_current(self) -> bool:
        return self.record.cell.record is self.record

    def is_deleted(self, name: str) -> bool:
        if self.objects is None:
            return self.summaries.get(name, Known()).kind == "deleted"
        return self.objects[name] is NOTHING

    def seen(self, name: str) -> Fingerprint:
        """The fingerprint of the live object when it was first looked at."""
        if name not in self._seen:
            self._seen[name] = fingerprint(self.get(name))
            self._known.pop(name, None)
        return self._seen[name]

    def was_seen(self, name: str) -> bool:
        return name in self._seen

    def see(self, name: str, found: Fingerprint, walk: Walk | None = None) -> None:
        self._seen[name] = found
        self._known.pop(name, None)
        if walk:
            self._walks[name] = walk

    def overwrite(self, name: str, value: object) -> None:
        self.objects, self.load = {**(self.objects or {}), name: value}, None
        for cache in (self.digests, self._seen, self._known, self._walks):
            cache.pop(name, None)

    def walk(self, name: str) -> Walk:
        if name not in self._walks:
            self._walks[name] = Walk(self.get(name))
        return self._walks[name]

    def digest(self, name: str) -> str:
        if name not in self.digests and ":" in name:  # a setting, whose text says it all
            self.digests[name] = digest_of(repr(self.get(name)))
        if name not in self.digests and isinstance(state := self.get(name), State):
            self.digests[name] = state.memento.digest
        if name not in self.digests:
            found = self.seen(name)
            self.digests[name] = (
                digest_of(found.digest, self._origin(name)) if found.blind else found.digest
            )
        return self.digests[name]

    def _origin(self, name: str) -> str:
        """What cannot be hashed is known by the code and the inputs that built it."""
        record = self.record
        effects = record.effects
        code, used = record.source.making_of(name) if record.source else ("", set())
        # Only for a client can the rest of its cell be left aside: it is not made of what they do.
        if "client" not in self.seen(name).traits or self.stateful:
            code, used = getattr(record.source, "digest", ""), set(record.inputs)
        try:
            inputs = [(n, b and b.digest(n)) for n, b in sorted(record.inputs.items()) if n in used]
        except (Unavailable, RecursionError):
            return os.urandom(16).hex()
        looks = sorted((look, state.partition(" ")[0]) for look, state in effects.looks.items())
        return digest_of(code, inputs, looks, effects.environ)

    def known(self, name: str) -> Known:
        summary = self.summaries.get(name)
        if self.objects is None and (
            summary is None or summary.kind in CHEAP or summary.definitions
        ):
            try:
                self.get(name)
            except Unavailable:
                return Known()
        if self.objects is None:
            return summary or Known()
        if name not in self._known:
            self._known[name] = know(self.objects[name], self._seen.get(name))
        return self._known[name]

    def release(self) -> None:
        for name in self.objects or ():
            known = self.known(name)
            if name in self._seen:
                self.digest(name)
            kind = "deleted" if self.is_deleted(name) else known.kind
            self.summaries[name] = Known(
                kind, NOTHING, known.definitions, known.libraries, known.traits
            )
        self.objects, self.verified = None, None
        self._seen, self._walks, self._known = {}, {}, {}

    def retire(self) -> None:
        """Its cell has run again. Keep just enough to tell whether the new value is the same."""
        for name, value in (self.objects or {}).items():
            if name[0] == "<" or kind_of(value) in CHEAP:
                self.digest(name)
        self.release()
        self.load = None


def same_version(name: str, old: Bundle | None, new: Bundle | None) -> bool:
    if old is new or old is None or new is None:
        return old is new
    try:
        return old.digest(name) == new.digest(name) and old.links == new.links
    except Unavailable:
        return False


def family(
    bundles: Iterable[Bundle], within: Callable[[Bundle], bool] = lambda b: True
) -> set[Bundle]:
    """All that a change to these could reach: a class reaches its instances, but not they it."""
    found = set(bundles)
    todo = list(found)
    for bundle in todo:
        for other in (*bundle.parents.values(), *bundle.children):
            if other not in found and within(other):
                found.add(other)
                todo.append(other)
    return found


def link_plain(record: Record) -> None:
    """Find what a plain cell's outputs share. This is put off until a task or a change needs it."""
    record.linked = True
    earlier = [(n, b) for n, b in sorted(record.inputs.items()) if b and can_share(n, b)]
    for name, bundle in sorted(record.outputs.items()):
        if not can_share(name, bundle):
            continue
        links = []
        for other, parent in earlier:
            # A sibling may have the name of an input, so it is filed under another.
            label = other if parent.record is not record else f"{other} beside it"
            if shared := bundle.walk(name).shared_with(parent.walk(other)):
                bundle.adopt({label: parent}, {})
                links.append((label, shared, bundle.walk(name).geometry(), parent.links))
            if uses_definition(bundle.known(name), parent.known(other)):
                bundle.adopt({}, {label: parent})
        bundle.links = digest_of(links) if links else bundle.links
        earlier.append((name, bundle))


def can_share(name: str, bundle: Bundle) -> bool:
    live = bundle.objects is not None and not name.startswith("<") and not bundle.is_deleted(name)
    return live and bundle.known(name).kind not in ("fixed", "module")


def uses_definition(value: Known, holder: Known) -> bool:
    return holder.kind == "definition" and any(d is holder.value for d in value.definitions)
