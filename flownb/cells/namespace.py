"""The kernel's real namespace, and which version of each name it holds."""

import builtins
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from flownb.cells.cell import Cell, CellVersion
from flownb.cells.index import VersionIndex
from flownb.engine.access import variable
from flownb.flow.version import Lost, family
from flownb.values.info import NOTHING

MAX_EAGER_BYTES = 1 << 16  # a larger reused value enters the namespace when a cell reads it


class Namespace:
    def __init__(
        self, index: VersionIndex, values: dict[str, Any], hidden: Mapping[str, Any]
    ) -> None:
        self._index = index
        self.values = values
        self.hidden = hidden  # what the shell put there itself
        self.published: dict[str, CellVersion] = {}
        self.busy: set[str] = set()  # the names of the plain cell that is executing
        self.displaced: dict[str, Any] = {}  # what a name held before a task borrowed it

    def is_the_shells(self, name: str) -> bool:
        if name in self.hidden:
            return name != "_" and self.values.get(name) is self.hidden[name]
        return name.startswith("__") or (name[0] == "_" and name.lstrip("_i").isdigit())

    def is_given(self, name: str) -> bool:
        """Whether a name exists without any cell defining it."""
        is_special = name.startswith("__") or name == "get_ipython"
        return is_special or name in vars(builtins) or name in self.hidden

    def lend(self, name: str, value: object) -> None:
        """Put a value in the namespace for a running task's functions. NOTHING takes it out."""
        self.displaced.setdefault(name, self.values.get(name, NOTHING))
        self._put(name, value)

    def _put(self, name: str, value: object) -> None:
        if value is NOTHING:
            self.values.pop(name, None)
        else:
            self.values[name] = value

    def show(self, version: CellVersion) -> None:
        self._put(version.name, version.get())
        self.displaced.pop(version.name, None)
        self.published[version.name] = version

    def publish(self, at: Cell | None, spare: Collection[str]) -> None:
        """Leave the namespace as running down to a cell, or to the end, would.

        On the way to a cell, what only plain cells have touched stays as the user left it.
        """
        for name in self.displaced.keys() - spare:
            self._put(name, self.displaced.pop(name))
        for name in dict.fromkeys([*self.published, *(v.name for v in self._index.variables())]):
            if name == "_" or name in spare:
                continue
            shown, version = self.published.get(name), self._index.version(variable(name), at)
            from_task = any(v and v.origin.from_task for v in (shown, version))
            if version is None:
                if at is None and shown and shown.origin.cell.name:  # its task has gone
                    self._put(name, NOTHING)
                    del self.published[name]
            elif from_task or at is None or (shown and shown.retired):
                self._publish(version)

    def withdraw(self, cell: Cell) -> None:
        """Replace the values of a cell that has gone. A task's go even if nothing replaces them."""
        for name, shown in list(self.published.items()):
            if shown.origin.cell is not cell or name in self.busy:
                continue
            if version := self._index.version(shown.resource, None):
                self._publish(version)
            elif cell.name:
                self._put(name, NOTHING)
                del self.published[name]

    def _publish(self, version: CellVersion) -> None:
        unloaded = () if version.is_live else (v for v in family([version]) if not v.is_live)
        try:
            if sum(v.size / len(v.group) for v in unloaded) <= MAX_EAGER_BYTES:
                return self.show(version)
        except Lost:
            if not version.origin.cell.name:
                return None
        self._put(version.name, NOTHING)
        self.published[version.name] = version
        return None

    def load(self, names: Iterable[str]) -> None:
        """Bring in those of these values that were left in the store."""
        for name in list(names):
            if name not in self.values and (version := self.published.get(name)):
                with suppress(Lost):
                    self.show(version)
