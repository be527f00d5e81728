"""Sets that come back from the store, perhaps in another order.

The order of strings differs in each process anyway. That of numbers does not, so it is kept.
"""

from numbers import Number

from flownb.cells.cell import CellVersion, Result


def rehash(result: Result) -> None:
    """A set in another order is another value to its readers, unless it can be made again."""
    for version in result.outputs.values():
        summary = version.summary
        has_set = summary and "set" in summary.traits and summary.kind != "definition"
        if has_set and version.load and not version.fingerprint.blind:
            if is_unfaithful(version, pops=False):
                version.lose()
            else:
                version.digest = version.fingerprint.digest


def is_unfaithful(version: CellVersion, *, pops: bool) -> bool:
    """Whether a copy will not do. Which member `pop` takes depends on more than the order."""
    result, summary = version.origin, version.summary
    if not (summary and "set" in summary.traits) or result.trace.snapshot or result.cell.is_kept:
        return False
    is_reordered = version.digest != version.fingerprint.digest and not version.fingerprint.blind
    if not (version.is_copy and (pops or is_reordered)):
        return False
    nodes = (*version.walk.nodes, *version.walk.tuples)
    members = [next(iter(n)) for n in nodes if isinstance(n, set | frozenset) and len(n) > 1]
    return bool(members) and all(map(_is_numbers, members))


def _is_numbers(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_numbers, value))
    return isinstance(value, Number)
