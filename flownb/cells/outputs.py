"""Turns what a task cell has left into versions, those into stored values, and back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from flownb.analysis.summary import MADE, Link
from flownb.analysis.unknown import kept_by
from flownb.cache.cache import Cache, Payload
from flownb.cache.entry import CacheEntry
from flownb.cells import markers
from flownb.cells.cell import CellVersion, Result
from flownb.cells.index import can_share
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import lasting_reads
from flownb.engine.access import Kind, Resource, variable
from flownb.engine.reasons import Code, Reason
from flownb.flow.past_run import SIBLING
from flownb.flow.version import Version
from flownb.tracing import figures
from flownb.tracing.module_globals import MAX_SEARCHED, homes_of
from flownb.values import aliases, held
from flownb.values.alias_packing import AliasPacker, find
from flownb.values.aliases import Walk
from flownb.values.digests import as_details, digest_of
from flownb.values.fingerprint import fingerprint
from flownb.values.info import NOTHING, ValueInfo, kind_of
from flownb.values.libraries import unknown_among
from flownb.values.pickling import ATOMS, Packed, pack, unpack
from flownb.values.secrets import mask

Group = Sequence[CellVersion]


def add_outputs(
    result: Result,
    values: Mapping[Resource, Any],
    origin: str,
    keyed: Collection[Resource],
    notebook: Notebook,
) -> None:
    """Fill in `result.outputs`. `origin` stands in for whatever in a value cannot be hashed.

    An output may refer only into the `keyed` inputs, since others may differ when it is reused.
    """
    given = sorted(result.inputs.items())
    inputs = {r.name: v for r, v in given if v and r in keyed and can_share(v)}
    for resource, value in values.items():
        version = result.outputs[resource] = Version(resource, result, value)
        if resource.is_variable:
            found = version.hold(value, fingerprint(value)).fingerprint
            unhashed = found.blind or ("cache" in found.traits and resource in result.mutated)
            # A plain cell's handle has one digest, whether the kernel or a run executed the cell.
            is_handle = "handle" in found.traits and result.cell.name
            if unhashed and (kind_of(value) != "client" or is_handle):
                version.digest = digest_of(found.digest, origin, resource.name)
            elif unknown_among(found.libraries) and version.walk.sealed:  # a pickle may omit some
                version.digest = digest_of(found.digest, result.identify(version))
            elif unknown_among(found.libraries) and resource in result.mutated:
                version.digest = found.digest + as_details(result.identify(version))
    groups = _groups(
        [version for version in result.outputs.values() if version.resource.is_variable]
    )
    for group in groups:
        _join(group)
        _find_parents(group, inputs)
    for group in groups:
        _find_definers(group, inputs, notebook)
    markers.mark(result, notebook.index)


def _groups(versions: Group) -> list[Group]:
    """Versions that share an object go together. So do the cell's own classes and functions."""
    groups: list[tuple[list[CellVersion], set[int]]] = []
    has_columns = len(versions) > 1 and any(
        v.walk.has_columns or v.walk.addresses or v.walk.sealed for v in versions
    )
    has_both = has_columns and any(version.walk.arrays for version in versions)
    holding = _holding(versions)
    for version in versions:
        value = version.get()
        keys = version.walk.ties if len(versions) > 1 else set()
        if kind_of(value) == "definition" and getattr(value, "__module__", "") == "__main__":
            keys.add(0)
        if has_both and (version.walk.has_columns or _lends_memory(version, versions)):
            keys.add(1)
        if version in holding:
            keys.add(2)
        joined = [group for group in groups if not keys.isdisjoint(group[1])]
        groups = [group for group in groups if not any(group is other for other in joined)]
        members = [member for group in joined for member in group[0]]
        groups.append(([*members, version], keys.union(*(group[1] for group in joined))))
    return [members for members, _ in groups]


def _holding(versions: Group) -> set[CellVersion]:
    """Return those of which one may hold another unseen."""
    sealed = [version for version in versions if len(versions) > 1 and version.walk.sealed]
    pairs = ((one, other) for one in sealed for other in versions if _may_hold(one, other))
    return {version for pair in pairs for version in pair}


def _may_hold(version: CellVersion, other: CellVersion) -> bool:
    """A compiled object need not show the garbage collector the objects that it was given."""
    return (
        bool(version.walk.sealed)
        and version is not other
        and other.info.kind in ("data", "flat", "object")
        and other.name in kept_by(version.name, version.origin.cell.source.summary)
    )


def _lends_memory(version: CellVersion, versions: Group) -> bool:
    """Whether it has arrays that Arrow may hold, or memory that an array has a share in."""
    walk, others = version.walk, [other.walk for other in versions if other is not version]
    if walk.arrays and any(other.has_columns for other in others):
        return True
    compiled = (o for o in others if walk.addresses or o.addresses or walk.sealed != o.sealed)
    return any(map(walk.overlaps, compiled))


def _join(group: Group) -> None:
    if len(group) > 1:
        for version in group:
            version.siblings = group


def _find_parents(group: Group, inputs: Mapping[str, CellVersion]) -> None:
    links: list[object] = []
    mutated, made_from = group[0].origin.mutated, group[0].origin.cell.source.summary.derives
    holding = _holding(group)
    for number, version in enumerate(group):
        walk = version.walk
        links += [
            (version.name, other.name, walk.shared_with(other.walk)) for other in group[:number]
        ]
        version.overlaps = any(
            walk.overlaps(v.walk, is_sibling=True) for v in group if v is not version
        )
        version.overlaps |= version in holding
        version.overlaps |= "figure" in version.info.traits  # a copy has no callbacks
        if walk.nodes or walk.axes:
            for name, parent in inputs.items():
                shared = walk.shared_with(parent.walk)
                # What it changed in place is this version now, and no longer its parent.
                overlaps = parent.resource not in mutated and (
                    walk.overlaps(parent.walk) or _may_hold(version, parent)
                )
                if remembered := aliases.remembered_by(parent.get()):
                    is_its_result = Link(name, MADE) in made_from.get(version.name, ())
                    overlaps = is_its_result or bool(walk.shared_with(Walk(remembered)))
                if overlaps and not shared:
                    version.adopt({name: parent}, {})
                version.overlaps |= overlaps
                if shared:
                    version.adopt({name: parent}, {})
                    links.append((version.name, name, shared, parent.links))
    if links:
        digest = digest_of(links, [version.walk.geometry() for version in group])
        for version in group:
            version.links = digest


def _find_definers(group: Group, inputs: Mapping[str, CellVersion], notebook: Notebook) -> None:
    """Find where each class and function inside the group's values lives, if not in the group."""
    wanted = {id(d): d for version in group for d in version.fingerprint.definitions}
    if not wanted:
        return
    result, holders = group[0].origin, dict(inputs)
    for definition in wanted.values():
        upper = notebook.index.version(variable(definition.__name__), result.cell)
        if upper and upper.peek() is definition:
            holders = {upper.name: upper, **holders}
    if all(version.info.kind != "definition" for version in group):
        for other in result.outputs.values():
            if other.resource.is_variable and other.info.kind == "definition":
                holders[SIBLING + other.name] = other
    # A class is best found under its own name, and only else inside some instance.
    for label, holder in sorted(holders.items(), key=lambda h: h[1].info.kind != "definition"):
        for definition in holder.fingerprint.definitions:
            if wanted.pop(id(definition), None) is not None:
                group[0].adopt({}, {label: holder})
                if holder.origin is not result:
                    result.inputs.setdefault(holder.resource, holder)


def groups_of(result: Result) -> list[Group]:
    return [version.group for version in result.outputs.values() if version is version.group[0]]


def pack_outputs(result: Result, notebook: Notebook) -> Payload:
    payload = Payload(info={"groups": []})
    for group in groups_of(result):
        first = group[0]
        about: dict[str, Any] = {"versions": list(map(_summary, group)), "links": first.links}
        about |= {"parents": [*first.parents], "definers": [*first.definers]}
        about["overlapping"] = [version.name for version in group if version.overlaps]
        if _is_by_reference(group):
            about["homes"] = {version.name: version.home for version in group}
        payload.info["groups"].append(about)
        # A figure is slow to pickle and seldom used again. Its cell can draw it anew if it is.
        is_drawn = first.resource.is_variable and all("figure" in v.info.traits for v in group)
        if is_drawn and result.cell.is_implicit and not result.trace.snapshot:
            continue
        try:
            payload.values.append(_pack(group, notebook))
            about["value"] = len(payload.values) - 1
        except Exception as error:
            payload.problem = payload.problem or _problem(group, mask(str(error)))
    return payload


def _problem(group: Group, error: str) -> Reason | None:
    first = group[0]
    if first.resource.kind is Kind.SETTING:
        return Code.SETS_UP_KERNEL()
    if not first.resource.is_variable:
        return Code.SETTING_UNSTORABLE(str(first.resource), error)
    needed = [v for v in group if v.name not in first.origin.cell.source.leftovers]
    if not needed:
        return None
    worst = max(needed, key=lambda version: version.fingerprint.blind)
    return Code.VARIABLE_UNSTORABLE(worst.name, type(worst.get()).__name__, error)


def _pack(group: Group, notebook: Notebook) -> Packed:
    first, values = group[0], {version.name: version.get() for version in group}
    if first.resource.kind in (Kind.SETTING, Kind.STATE):
        raise TypeError("it belongs to this process")
    if any(version.is_log for version in group):
        raise TypeError("a logger or `print` writes to it")
    if any(version.is_marker for version in group):
        raise TypeError("a cell can tell it from a copy, as with `is`")
    if not first.resource.is_variable or all(type(value) in ATOMS for value in values.values()):
        return pack(values)
    if homes_of(node for version in group for node in version.walk.nodes[:MAX_SEARCHED]):
        raise TypeError("it belongs to a local module")
    if _is_by_reference(group):
        return pack({version.name: held.Reference(version.home) for version in group})
    for version in group:
        traits = version.fingerprint.traits
        if "figure" in traits:
            figures.catch_up(version.walk.nodes)
        if "cache" in traits and version.resource in version.origin.mutated:
            raise TypeError("a copy would have an empty cache")
        is_plan = version.info.hides_code and "polars" in version.info.libraries
        if is_plan and lasting_reads(version.origin.cell, notebook):
            raise TypeError("a copy would have its own copy of the notebook's variables")
        if kind := traits.get("client") or traits.get("signal"):
            raise TypeError(f"its {kind} belongs to this process")
    tokens: dict[int, object] = {}
    wanted = {id(d) for version in group for d in version.fingerprint.definitions}
    for label, holder in first.definers.items():
        for number, definition in enumerate(holder.fingerprint.definitions):
            if id(definition) in wanted:
                tokens.setdefault(id(definition), (label, number))
    parents: dict[str, Walk] = {name: parent.walk for name, parent in first.parents.items()}
    walks = [version.walk for version in group]
    return AliasPacker(walks, parents, tokens, notebook.namespace.values).pack(values)


def _is_by_reference(group: Group) -> bool:
    return all(v.home and v.resource not in v.origin.mutated for v in group)


def _summary(version: CellVersion) -> list[Any]:
    info = version.info if version.resource.is_variable else ValueInfo("fixed")
    kind = "deleted" if version.is_deleted else info.kind
    return [
        version.resource,
        version.digest,
        kind,
        info.traits,
        sorted(info.libraries),
        bool(info.definitions),
    ]


def restore_outputs(result: Result, entry: CacheEntry, notebook: Notebook) -> None:
    """Fill in `result.outputs` from a stored result. May raise `LookupError`."""
    for about in entry.info["groups"]:
        versions = []
        for (kind, *names), digest, value_kind, traits, reached, has_code in about["versions"]:
            version = Version(Resource(Kind(kind), *names), result, digest=digest)
            version.summary = ValueInfo(
                value_kind, NOTHING, [None] * has_code, set(reached), traits
            )
            version.links, result.outputs[version.resource] = about["links"], version
            version.overlaps = version.name in about.get("overlapping", ())
            version.home = about.get("homes", {}).get(version.name, "")
            versions.append(version)
        _join(versions)

    def holder(label: str) -> CellVersion:
        if label.startswith(SIBLING):
            return result.outputs[variable(label.removeprefix(SIBLING))]
        if (version := notebook.index.version(variable(label), result.cell)) is None:
            raise LookupError(label)
        result.inputs.setdefault(version.resource, version)
        return version

    for group, about in zip(groups_of(result), entry.info["groups"], strict=True):
        group[0].adopt(
            *({label: holder(label) for label in about[r]} for r in ("parents", "definers"))
        )


def attach(result: Result, cache: Cache, entry: CacheEntry, notebook: Notebook) -> None:
    """Tell a stored result's versions how to come back."""
    for group, about in zip(groups_of(result), entry.info["groups"], strict=True):
        if "value" in about:
            read = partial(cache.load, entry, about["value"])
            load = partial(_load, group[0].parents, group[0].definers, read, notebook)
            for version in group:
                version.load, version.size = load, entry.size_of(about["value"])


def _load(
    parents: Mapping[str, CellVersion],
    definers: Mapping[str, CellVersion],
    read: Callable[[], Packed],
    notebook: Notebook,
) -> list[Any]:
    def resolve(token: tuple[Any, ...]) -> Any:
        if len(token) == 2:
            return definers[token[0]].fingerprint.definitions[token[1]]
        return find(parents[token[0]].walk, token)

    return list(unpack(read(), resolve, notebook.namespace.values).values())
