"""A library's state that cannot be read back, but that its adapter sees change.

The process holds one version of it, which is known by a mark. Any other is lost, and comes back
when the state is emptied and the cells that changed it run again.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from flownb.adapters import adapter
from flownb.cells.cell import CellVersion
from flownb.cells.index import VersionIndex
from flownb.engine.access import Resource
from flownb.values.digests import digest_of


@dataclass(frozen=True)
class Marked:
    digest: str  # of all that has been done to the state
    mark: object = field(repr=False)


def notice_loss(resource: Resource, version: CellVersion | None, index: VersionIndex) -> None:
    """Let go of a version unless the process still holds it."""
    mark = adapter(resource.owner).get()
    if version and version.is_live and version.get().mark != mark:
        version.digest = version.digest
        version.consumed_by_task = mark is None or any(c.name for c in index.writers(resource))
        version.lose()


def require(resource: Resource, version: CellVersion | None, index: VersionIndex) -> None:
    """Give the process this version, or raise `Lost`."""
    notice_loss(resource, version, index)
    if version:
        version.get()
    elif adapter(resource.owner).get() is not None:
        adapter(resource.owner).put(None)


class Guard:
    def __init__(self, resource: Resource, above: CellVersion | None) -> None:
        self._resource, self._above = resource, above
        self._before = adapter(resource.owner).get()

    def output(self, origin: Callable[[], str], *, opens: bool) -> dict[Resource, Marked]:
        """Return the new version, if the cell has made one. With `opens`, it starts its own."""
        mark, above = adapter(self._resource.owner).get(), self._above
        if mark == self._before:
            return {}
        if above is None and (self._before is None or opens):
            start = ""
        elif above and above.is_live and above.get().mark == self._before:
            start = above.digest
        else:  # a plain cell was executed out of order
            start = os.urandom(16).hex()
        return {self._resource: Marked(digest_of(start, origin()), mark)}
