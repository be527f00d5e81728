"""Turns a task cell's outputs into bundles, into stored values, and back."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flownb.cells.book import Book
from flownb.cells.module_state import homes_of
from flownb.cells.versions import Bundle, Record, can_share
from flownb.values import aliases
from flownb.values.aliases import AliasPacker, Walk
from flownb.values.fingerprint import digest_of, fingerprint
from flownb.values.info import NOTHING, Known, kind_of
from flownb.values.pickling import ATOMS, Packed, pack, unpack
from flownb.values.secrets import without_secrets

_SIBLING = "beside it: "  # before the name of a definition that the same cell made


@dataclass
class Packing:
    """A record's bundles as they are stored."""

    bundles: list[Bundle] = field(default_factory=list)
    values: list[Packed] = field(default_factory=list)
    described: list[dict[str, Any]] = field(default_factory=list)
    unstorable: str = ""


def bundle_outputs(
    record: Record, values: dict[str, Any], origin: str, keyed: Collection[str], book: Book
) -> None:
    """Fill in `record.outputs`. `origin` stands in for whatever in a value cannot be hashed.

    An output may refer only into the `keyed` inputs, since others may differ when it is reused.
    """
    walks = {name: Walk(value) for name, value in values.items() if name[0] != "<"}
    inputs = {
        name: b
        for name, b in sorted(record.inputs.items())
        if b and name in keyed and can_share(name, b)
    }
    for names in _groups(values, walks):
        bundle = Bundle(record, {name: values[name] for name in names})
        links: list[object] = []
        for number, name in enumerate(names):
            record.outputs[name] = bundle
            if name not in walks:
                continue
            seen = fingerprint(values[name])
            bundle.see(name, seen, walks[name])
            unhashed = seen.blind or ("cache" in seen.traits and name in record.changed)
            if unhashed and kind_of(values[name]) != "client":
                bundle.digests[name] = digest_of(seen.digest, origin, name)
            for other in names[:number]:
                links += [(name, other, walks[name].shared_with(walks[other]))]
            for other, parent in inputs.items() if walks[name].nodes else ():
                if shared := walks[name].shared_with(parent.walk(other)):
                    bundle.adopt({other: parent}, {})
                    links.append((name, other, shared, parent.links))
        if links:
            bundle.links = digest_of(links, [walks[name].geometry() for name in names])
    for bundle in set(record.outputs.values()):
        _find_definers(bundle, inputs, book)


def _groups(values: dict[str, Any], walks: dict[str, Walk]) -> list[list[str]]:
    """Names that share an object go together. So do the cell's own classes and functions."""
    groups: list[tuple[list[str], set[int]]] = []
    for name, value in values.items():
        keys = set(walks[name].keys) if name in walks and len(values) > 1 else set()
        if kind_of(value) == "definition" and getattr(value, "__module__", "") == "__main__":
            keys.add(0)
        joined = [group for group in groups if keys and not keys.isdisjoint(group[1])]
        groups = [group for group in groups if not any(group is other for other in joined)]
        names = [other for group in joined for other in group[0]]
        groups.append(([*names, name], keys.union(*(group[1] for group in joined))))
    return [names for names, _ in groups]


def _find_definers(bundle: Bundle, inputs: dict[str, Bundle], book: Book) -> None:
    """Where each class and function inside the bundle's values lives, if not in the bundle."""
    record, objects = bundle.record, bundle.objects or {}
    wanted = {id(d): d for name in objects if name[0] != "<" for d in bundle.seen(name).definitions}
    if not wanted:
        return
    holders = dict(inputs)
    for definition in wanted.values():
        name = definition.__name__
        upper = book.version(name, record.cell)
        if upper and upper.objects and upper.objects[name] is definition:
            holders = {name: upper, **holders}
    holds_definitions = any(kind_of(v) == "definition" for v in objects.values())
    for name, sibling in record.outputs.items() if not holds_definitions else ():
        if name[0] != "<" and sibling is not bundle and sibling.known(name).kind == "definition":
            holders[_SIBLING + name] = sibling
    # A class is best found under its own name, and only else inside some instance.
    for label in sorted(holders, key=lambda h: holders[h].known(_name(h)).kind != "definition"):
        for number, definition in enumerate(holders[label].seen(_name(label)).definitions):
            if wanted.pop(id(definition), None) is not None:
                bundle.adopt({}, {label: holders[label]})
                bundle.tokens[id(definition)] = (label, number)
                if label == _name(label):
                    record.inputs.setdefault(label, holders[label])


def can_change(name: str, bundle: Bundle) -> bool:
    known = bundle.known(name)
    inert = known.kind in ("fixed", "module", "client", "signal", "deleted")
    return (
        name[0] != "<" and not inert and not (known.kind == "definition" and not known.definitions)
    )


def _name(label: str) -> str:
    return label.removeprefix(_SIBLING)


def pack_outputs(record: Record, book: Book) -> Packing:
    packing = Packing()
    for bundle in dict.fromkeys(record.outputs.values()):
        objects = bundle.objects or {}
        described: dict[str, Any] = {"names": {n: _summary(n, bundle) for n in objects}}
        described |= {
            "parents": [*bundle.parents],
            "definers": [*bundle.definers],
            "links": bundle.links,
        }
        try:
            packing.values.append(without_secrets(_pack(bundle, objects, book)))
            described["value"] = len(packing.values) - 1
        except Exception as error:
            needed = [name for name in objects if name not in record.cell.source.leftovers]
            if needed and not packing.unstorable:
                name = max(needed, key=lambda name: name[0] != "<" and bundle.seen(name).blind)
                what = (
                    f"`{name}` ({type(objects[name]).__name__})"
                    if name[0] != "<"
                    else f"the setting {name.strip('<:>')}"
                )
                packing.unstorable = f"{what} cannot be stored: {error}"
        packing.bundles.append(bundle)
        packing.described.append(described)
    return packing


def _pack(bundle: Bundle, objects: dict[str, Any], book: Book) -> Packed:
    if any(":" in name for name in objects):
        raise TypeError("it belongs to this process")
    if homes_of(value for name, value in objects.items() if name[0] != "<"):
        raise TypeError("it belongs to a local module")
    if all(name[0] == "<" or type(value) in ATOMS for name, value in objects.items()):
        return pack(objects)
    for name in objects:
        if "cache" in bundle.seen(name).traits and name in bundle.record.changed:
            raise TypeError("a copy would have an empty cache")
        for trait in ("client", "signal"):
            if kind := bundle.seen(name).traits.get(trait):
                raise TypeError(f"its {kind} belongs to this process")
    parents = {name: parent.walk(name) for name, parent in bundle.parents.items()}
    walks = [bundle.walk(name) for name in objects]
    return AliasPacker(walks, parents, bundle.tokens, book.namespace).pack(objects)


def _summary(name: str, bundle: Bundle) -> list[Any]:
    known = Known("fixed") if name[0] == "<" else bundle.known(name)
    kind = "deleted" if bundle.is_deleted(name) else known.kind
    return [
        bundle.digest(name),
        kind,
        known.traits,
        sorted(known.libraries),
        bool(known.definitions),
    ]


def restore_outputs(
    record: Record, described: list[dict[str, Any]], load: Callable[[int], Packed], book: Book
) -> list[Bundle]:
    """Fill in `record.outputs` with bundles that load when someone needs them."""
    bundles = [Bundle(record, None) for _ in described]
    for bundle, about in zip(bundles, described, strict=True):
        bundle.links = about["links"]
        for name, (digest, kind, traits, reached, has_code) in about["names"].items():
            record.outputs[name], bundle.digests[name] = bundle, digest
            bundle.summaries[name] = Known(kind, NOTHING, [None] * has_code, set(reached), traits)
    for bundle, about in zip(bundles, described, strict=True):
        holders: dict[str, Bundle] = {}
        for label in about["parents"] + about["definers"]:
            own = label.startswith(_SIBLING)
            holder = record.outputs[_name(label)] if own else book.version(label, record.cell)
            if holder is None:
                raise LookupError(label)
            holders[label] = holder
            if not own:
                record.inputs.setdefault(label, holder)
        bundle.adopt(
            {n: holders[n] for n in about["parents"]}, {n: holders[n] for n in about["definers"]}
        )
    attach(bundles, described, load, book)
    return bundles


def attach(
    bundles: list[Bundle],
    described: list[dict[str, Any]],
    load: Callable[[int], Packed],
    book: Book,
) -> None:
    """Tell stored bundles how to come back."""
    for bundle, about in zip(bundles, described, strict=True):
        if "value" in about:
            bundle.load = partial(
                _load, bundle.parents, bundle.definers, partial(load, about["value"]), book
            )


def _load(
    parents: dict[str, Bundle], definers: dict[str, Bundle], load: Callable[[], Packed], book: Book
) -> dict[str, Any]:
    def resolve(token: tuple[Any, ...]) -> Any:
        label = token[0]
        if len(token) == 2:
            return definers[label].seen(_name(label)).definitions[token[1]]
        return aliases.find(parents[label].walk(label), token)

    objects: dict[str, Any] = unpack(load(), resolve, book.namespace)
    return objects
