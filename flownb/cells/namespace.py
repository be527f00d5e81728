"""The kernel's real namespace, and which version of each name it holds."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from flownb.cells.cell import Cell
from flownb.cells.versions import Bundle, Unavailable, family
from flownb.values.info import NOTHING

if TYPE_CHECKING:
    from flownb.cells.book import Book

LOADED_AT_ONCE = 1 << 16  # bytes; a larger reused value enters the namespace when a cell reads it


class Namespace:
    def __init__(self, book: "Book", values: dict[str, Any], hidden: Mapping[str, Any]) -> None:
        self._book, self._values = book, values
        self.hidden = hidden  # what the shell put there itself
        self.published: dict[str, Bundle] = {}
        self.busy: set[str] = set()  # the names of the plain cell that is executing
        self._displaced: dict[str, Any] = {}  # what a name held before a task borrowed it

    def take_stock_once(self) -> None:
        if not self._book.by_id:
            self.take_stock()

    def take_stock(self) -> None:
        """Adopt what entered the namespace by no cell that we saw: before loading, or from a
        widget."""
        for name, value in list(self._values.items()):
            if name not in self.busy and name not in self._displaced:
                self.notice(name, value)

    def notice(self, name: str, value: object) -> None:
        bundle = self.published.get(name)
        if bundle is None:
            if not self.is_ours(name) and name != "_":
                self.published[name] = self._book.add_output(self._book.base, name, value)
        elif bundle.objects and bundle.objects[name] is not value and name != "_":
            cell = bundle.record.cell
            if not cell.name and bundle.is_current():
                self.published[name] = self._book.add_output(cell, name, value)

    def is_ours(self, name: str) -> bool:
        """Whether a name is one that the shell keeps for itself."""
        if name in self.hidden:
            return name != "_" and self._values.get(name) is self.hidden[name]
        return name.startswith("__") or (name[0] == "_" and name.lstrip("_i").isdigit())

    def displace(self, name: str, value: object) -> None:
        self._displaced.setdefault(name, value)

    def lend(self, name: str, value: object) -> None:
        """Put a value in the namespace for a running task's functions. NOTHING takes it out."""
        self.displace(name, self._values.get(name, NOTHING))
        self._put(name, value)

    def _put(self, name: str, value: object) -> None:
        if value is NOTHING:
            self._values.pop(name, None)
        else:
            self._values[name] = value

    def show(self, name: str, bundle: Bundle) -> None:
        self._put(name, bundle.get(name))
        self._displaced.pop(name, None)
        self.published[name] = bundle

    def give_back(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._displaced:
                self._put(name, self._displaced.pop(name))

    def publish(self, at: Cell | None = None, spare: Collection[str] = ()) -> None:
        """Leave the namespace as running down to a cell, or to the end, would.

        On the way to a cell, what only plain cells have touched stays as the user left it.
        """
        self.give_back([name for name in self._displaced if name not in spare])
        for name in dict.fromkeys([*self.published, *self._book.names()]):
            if name[0] == "<" or name == "_" or name in spare:
                continue
            shown, bundle = self.published.get(name), self._book.version(name, at)
            from_task = any(b and b.record.from_task for b in (shown, bundle))
            if bundle is None:
                if at is None and shown and shown.record.cell.name:  # its task has gone
                    self._put(name, NOTHING)
                    del self.published[name]
            elif from_task or at is None or (shown and not shown.is_current()):
                self._publish(name, bundle)
        self._book.let_go()

    def _publish(self, name: str, bundle: Bundle) -> None:
        ancestors = family([bundle]) if bundle.objects is None else ()
        try:
            if sum(b.size for b in ancestors if b.objects is None) <= LOADED_AT_ONCE:
                return self.show(name, bundle)
        except Unavailable:
            if not bundle.record.cell.name:
                return None
        self._put(name, NOTHING)
        self.published[name] = bundle
        return None

    def load_for_executing_cell(self) -> None:
        """The cell that ran the flow may go on to read a value that was left in the store."""
        with self._book.lock:
            self._load(
                self._book.executing.source.names.reads
                if self._book.executing and not self._book.active
                else ()
            )

    def leave(self) -> None:
        """Nobody will load a value on demand any more."""
        with self._book.lock:
            self._load([name for name in self.published if name not in self._values])
            for cell in self._book.cells:
                if cell.view:
                    cell.view.close()

    def _load(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._values and (bundle := self.published.get(name)):
                with suppress(Unavailable):
                    self.show(name, bundle)
