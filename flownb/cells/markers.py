"""Values such as `BLANK = (0, 0)`, which cannot change but which some cell compares with `is`.

A stored copy of one is another object. So a marker, and whatever holds it, is not stored, and has
a digest that no other execution has: all that reads it runs again with the very same object. A
cached function is one too, if a cell asks for its `cache_info` or gives it another global.
So is a base class, if a cell lists `__subclasses__()`, and whatever a cell gives to `getsource`
or `getsizeof`. A timer's reading that another cell uses is stored, but no later run can use it.
"""

import ast
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from flownb.analysis.summary import summarize
from flownb.cells.cell import CellVersion, Result
from flownb.cells.index import VersionIndex
from flownb.engine.access import variable
from flownb.engine.reasons import Code, Reason
from flownb.values.aliases import identity
from flownb.values.pickling import CachedFunction

_MARKERS = (tuple, frozenset, str, bytes, CachedFunction)
_MAY_COMPARE = re.compile(r"cache_|\bis\b(?! +(not +)?(None|True|False))")


def foresee(texts: Iterable[str], index: VersionIndex) -> None:
    """Find the markers of cells that are still to come, or those above would have to run again."""
    for text in filter(_MAY_COMPARE.search, texts):
        with suppress(SyntaxError, ValueError):
            python = re.sub(r"(?m)^(\s*)%+\w+ ?", r"\1", text)
            index.compared |= summarize(ast.parse(python).body).compared


def missed(result: Result, index: VersionIndex) -> Reason | None:
    """Return why a result will not do, if it was made before any cell compared its marker."""
    is_retyped = index.inspects and result.source and result.source.text != result.cell.source.text
    for version in result.outputs.values() if index.compared else ():
        if _is_unmarked(version, index) or (version.is_marker and is_retyped):
            return Code.COMPARED_BY_IDENTITY(version.name)
    readings, trace = index.compared & result.cell.source.summary.readings, result.trace
    stands = result.finished or result.cell.is_kept or trace.snapshot or trace.external
    return Code.OLD_READING(min(readings)) if readings and not stands else None


def _is_unmarked(version: CellVersion, index: VersionIndex) -> bool:
    """Whether it has turned out to be a marker since it was made."""
    is_compared = version.name in index.compared and version.resource.is_variable
    if not is_compared or version.is_marker:
        return False
    is_inspected = index.inspects and version.info.kind == "definition" and version.info.definitions
    is_measured = version.name in index.measured
    return bool(is_inspected) or is_measured or isinstance(version.info.value, _MARKERS)


def mark(result: Result, index: VersionIndex) -> None:
    """Find the markers among the live outputs of a cell, and the outputs that hold one."""
    if not index.compared:
        return
    outputs = [v for v in result.outputs.values() if v.resource.is_variable and v.is_live]
    for version in outputs:
        version.is_marker = _is_unmarked(version, index)
    named = (version for name in index.compared for version in _versions(name, result, index))
    known = {identity(t) for v in named if v.is_marker and v.is_live for t in v.walk.tuples}
    for version in outputs if known else ():
        version.is_marker |= not known.isdisjoint(map(identity, version.walk.tuples))
    for version in outputs:
        if version.is_marker:
            version.digest = os.urandom(16).hex()


def _versions(name: str, result: Result, index: VersionIndex) -> list[CellVersion]:
    resource = variable(name)
    results = [result, index.base, *(cell.result for cell in index.writers(resource))]
    return [r.outputs[resource] for r in results if r and resource in r.outputs]
