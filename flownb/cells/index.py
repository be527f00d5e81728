"""Which cells write each resource, and so which version of it a cell sees."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping

from flownb.analysis.summary import Link
from flownb.cells.cell import Cell, CellVersion, Result
from flownb.cells.source import Source
from flownb.engine.access import Kind, Resource, file, variable
from flownb.flow.version import Version, family
from flownb.values.aliases import Walk, remembered_by
from flownb.values.digests import digest_of


class VersionIndex:
    def __init__(self) -> None:
        cell = Cell("", Source("", []), title="an earlier cell", position=-1)
        self.base = cell.result = Result(cell)  # holds what no known cell has made
        self.setters: list[Cell] = []  # the cells that changed a setting
        self.module_writers: set[Cell] = set()  # those that changed a local module's global
        self.settings_digests: dict[object, tuple[str, list[str]]] = {}  # by libraries and setters
        self.clearers: set[Cell] = set()  # those that have removed a folder
        self._writers: dict[Resource, list[Cell]] = {}  # by their results
        self._file_writers: dict[Resource, list[Cell]] = {}
        self._binders: dict[str, list[Cell]] = {}  # by their source
        self._caching: set[Cell] = set()  # the cells that define a cached function
        self._readings: set[str] = set()  # the variables that cells give a timer's reading
        self._bases: set[str] = set()  # the variables from which cells derive classes
        self.inspects = False  # some cell asks a definition for its subclasses or its source
        self.logs: set[str] = set()  # the files that cells are to log to
        self.tracked: set[Resource] = set()  # a log that is read back, or a cache that is changed
        self.measured: set[str] = set()  # the variables whose size in memory some cell asks for
        self.sees_freeing = False  # some cell has a weak reference or a `__del__`
        self._unlinked: dict[Result, None] = {}
        self.compared: set[str] = set()  # the names that cells compare with `is`, and their aliases

    def branch(self, copies: Mapping[Cell, Cell]) -> "VersionIndex":
        """Return one in which these cells' copies, which have no results, take their places."""
        other = copy.copy(self)
        other.setters, other._unlinked = self.setters[:], {}
        other._caching, other.module_writers = set(), self.module_writers - copies.keys()
        other._binders = {
            n: [copies.get(c, c) for c in cells] for n, cells in self._binders.items()
        }
        other._writers = {r: [c for c in cs if c not in copies] for r, cs in self._writers.items()}
        return other

    def add_source(self, cell: Cell) -> None:
        for name in cell.bound_names:
            self._binders.setdefault(name, []).append(cell)
        if cell.source.cached:
            self._caching.add(cell)
        todo = [*cell.source.summary.compared, *self.compared.intersection(cell.bound_names)]
        self._readings |= cell.source.summary.readings
        todo += self._readings & {*cell.source.names.reads, *cell.source.names.nested}
        self.measured |= cell.source.summary.measured
        self.sees_freeing |= cell.source.sees_freeing
        self._bases.update(cell.source.bases)
        self.inspects |= "__subclasses__" in cell.source.text or "getsource" in cell.source.text
        todo += [*self._remembering(), *(self._bases if self.inspects else ())]
        for name in todo:  # grows
            self.compared.add(name)
            links = (k for c in self.binders(name) for k in c.source.summary.derives.get(name, ()))
            todo += {link.root for link in links if link == Link(link.root)} - self.compared

    def _remembering(self) -> Iterator[str]:
        """Yield the cached functions that outlast a global, so that what they remember matters."""
        for definer in self._caching:
            for function, reads in definer.source.cached.items():
                for binders in map(self.binders, reads):
                    if binders[1:] and any(c.position > definer.position for c in binders):
                        yield function

    def remove_source(self, cell: Cell) -> None:
        self._caching.discard(cell)
        for name in cell.bound_names:
            self._binders[name].remove(cell)

    def set_result(self, cell: Cell, result: Result | None) -> set[Resource]:
        """Give a cell its result, and retire the last. Returns what either of them wrote."""
        old = cell.result
        if old and any(map(can_share, old.outputs.values())):
            self.link()  # while its objects are still there to be compared
        cell.result = result
        for resource in _written(old):
            self._table(resource)[resource].remove(cell)
        for resource in _written(result):
            self._table(resource).setdefault(resource, []).append(cell)
        if cell in self.setters:
            self.settings_digests.clear()
        kinds = {resource.kind for resource in result.outputs} if result else ()
        self.setters = [other for other in self.setters if other is not cell]
        if Kind.SETTING in kinds:
            self.setters.append(cell)
        (self.module_writers.add if Kind.GLOBAL in kinds else self.module_writers.discard)(cell)
        (self.clearers.add if result and result.trace.cleared else self.clearers.discard)(cell)
        changed = {*_written(old), *_written(result)}
        if old:
            for version in old.outputs.values():
                version.retire()
            old.last, old.inputs, old.output = None, {}, []
        return changed

    def add_output(self, result: Result, resource: Resource, value: object) -> CellVersion:
        if resource not in result.outputs and result is not self.base:
            self._writers.setdefault(resource, []).append(result.cell)
        version = result.outputs[resource] = Version(resource, result, value)
        if resource.is_variable:
            self.link_later(result)
        return version

    def link_later(self, result: Result) -> None:
        """Put off finding what a plain cell's outputs share, until a task or a change needs it."""
        self._unlinked[result] = None

    def link(self) -> None:
        results, self._unlinked = self._unlinked, {}
        for result in results:
            if result.cell.result is result:
                _link(result, self)

    def _table(self, resource: Resource) -> dict[Resource, list[Cell]]:
        return self._file_writers if resource.kind is Kind.FILE else self._writers

    def writers(self, resource: Resource) -> list[Cell]:
        return self._table(resource).get(resource, [])

    def binders(self, name: str) -> list[Cell]:
        return self._binders.get(name, [])

    def givers(self, resource: Resource) -> set[Cell]:
        """Return the cells that have written a resource, or whose source says that they will."""
        binders = self.binders(resource.name) if resource.is_variable else ()
        return {*binders, *self.writers(resource)}

    def resources(self) -> list[Resource]:
        """Return all that has a version."""
        written = (resource for resource, cells in self._writers.items() if cells)
        return list(dict.fromkeys([*self.base.outputs, *written]))

    def variables(self) -> list[Resource]:
        return [resource for resource in self.resources() if resource.is_variable]

    def version(self, resource: Resource, at: Cell | None) -> CellVersion | None:
        """Return the version that a cell sees, or without one, that which the last cell leaves."""
        writers = self._writers.get(resource, ())
        writer = nearest(writers, at)
        if at and writer and writer.function and at.source.calls(resource.name):
            writer = nearest(writers, writer)  # it wants the function, not its result
        return ((writer and writer.result) or self.base).outputs.get(resource)

    def relatives(self, resources: Iterable[Resource], at: Cell) -> dict[Resource, CellVersion]:
        """Return these variables, and all that a cell sees which share an object with them."""
        start = (v for r in resources if r.is_variable and (v := self.version(r, at)))
        return {
            version.resource: version
            for version in family_above(start, at)
            if self.version(version.resource, at) is version and not version.is_deleted
        }

    def detached(self, changed: Iterable[Resource], at: Cell) -> list[CellVersion]:
        """Return the copies that would miss a change to these variables, which they should see."""
        relatives = self.relatives(changed, at).values()
        return (
            [v for v in relatives if v.is_detached or _left_its_cache(v)]
            if len(relatives) > 1
            else []
        )

    def files(self) -> list[str]:
        """Return the paths that cells have written."""
        return [resource.name for resource, cells in self._file_writers.items() if cells]

    def files_in(self, folder: str) -> list[str]:
        return [path for path in self.files() if os.path.dirname(path) == folder]

    def file_writer(self, path: str, at: Cell | None) -> Result | None:
        """Return the result that wrote a file last above a cell, or else last of all."""
        writer = nearest(self.writers(file(path)), at)
        return writer.result if writer else None

    def is_rewritten(self, path: str, at: Cell) -> bool:
        """Whether a cell above starts the file afresh, so that adding to it can be done over."""
        above = (cell.result for cell in self.writers(file(path)) if cell.position < at.position)
        return any(result and path not in result.trace.appends for result in above)


def nearest(cells: Iterable[Cell], at: Cell | None) -> Cell | None:
    """Return the lowest of these cells that is above `at`."""
    best = None
    for cell in cells:
        is_above = at is None or cell.position < at.position
        if is_above and (best is None or cell.position > best.position):
            best = cell
    return best


def family_above(versions: Iterable[CellVersion], cell: Cell) -> set[CellVersion]:
    return family(versions, lambda v: v.origin.cell.position < cell.position and not v.retired)


def _left_its_cache(version: CellVersion) -> bool:
    """When two cells make the same call at once, the cache keeps only one's result."""
    if not version.overlaps or version.origin.remade:
        return False
    caches = filter(None, (remembered_by(parent.peek()) for parent in version.parents.values()))
    return any(not version.walk.shared_with(Walk(remembered)) for remembered in caches)


def can_share(version: CellVersion) -> bool:
    is_live = version.is_live and version.resource.is_variable and not version.is_deleted
    return is_live and version.info.kind not in ("fixed", "module")


def _written(result: Result | None) -> list[Resource]:
    return [*result.outputs, *map(file, result.trace.writes)] if result else []


def _link(result: Result, index: VersionIndex) -> None:
    earlier = [v for _, v in sorted(result.inputs.items()) if v and can_share(v)]
    for _, version in sorted(result.outputs.items()):
        if not can_share(version):
            continue
        links = []
        for other in earlier:
            # An output may have the name of an input, so it is known by another.
            label = f"{other.name} beside it" if other.origin is result else other.name
            if shared := version.walk.shared_with(other.walk):
                version.adopt({label: other}, {})
                links.append((label, shared, version.walk.geometry(), other.links))
            if version.walk.overlaps(other.walk):
                version.adopt({label: other}, {})
            definition = other.info.value if other.info.kind == "definition" else None
            if any(used is definition for used in version.info.definitions):
                version.adopt({}, {label: other})
        for used in filter(None, version.info.definitions):  # its cell need not name its class
            upper = index.version(variable(used.__name__), result.cell)
            if upper and upper.peek() is used and upper.resource not in result.outputs:
                version.adopt({}, {upper.name: upper})
                result.inputs.setdefault(upper.resource, upper)
        version.links = digest_of(links) if links else version.links
        earlier.append(version)
