"""A cell's inputs while it runs, and what it turns out to have changed in place."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from flownb.cells.book import Book
from flownb.cells.bundling import can_change
from flownb.cells.cell import Cell
from flownb.cells.reach import Reach
from flownb.cells.versions import Bundle, Unavailable, family
from flownb.values.aliases import Walk
from flownb.values.fingerprint import digest_again
from flownb.values.info import NOTHING, kind_of


class Holding:
    def __init__(self, cell: Cell, reach: Reach, book: Book) -> None:
        self.cell, self.reach, self.book = cell, reach, book
        self.source = cell.source  # the cell may be edited while it runs
        self.started = time.time()
        self.inputs: dict[str, Bundle | None] = {}
        self.values: dict[str, Any] = {}
        self._before: dict[str, tuple[str, bool]] = {}  # digest, and whether it can be trusted
        self._shapes: dict[str, Sequence[int]] = {}
        self._presumed: set[str] = set()

    def take(self, name: str, bundle: Bundle | None, *, watch: bool) -> None:
        """Hold an input. Unless it is to be watched, it is hashed only if it has been already."""
        self.inputs[name] = bundle
        if bundle is None or (value := bundle.get(name)) is NOTHING:
            return
        self.values[name] = value
        known, may_change = bundle.known(name), name in self.reach.changes
        is_handle = known.kind in ("client", "signal")
        watched = can_change(name, bundle) or (may_change and is_handle)
        if not watched or name in self.cell.options.shared:
            return
        if watch or bundle.was_seen(name) or is_handle or known.kind in ("definition", "flat"):
            seen = bundle.seen(name)
            unseen = (
                bundle.files
                or is_handle
                or self.reach.conduct.spawns  # its threads may have yet to get there
                or seen.traits.keys() & {"opaque", "figure"}
                or (known.kind == "definition" and "cache" in seen.traits)
                or ("iterator" in seen.traits and seen.blind)
            )
            self._before[name] = (seen.digest, not unseen)
            if may_change and known.kind in ("data", "object", "flat"):
                self._shapes[name] = bundle.walk(name).keys
        elif may_change:
            self._presumed.add(name)

    def changed(self, *, presuming: bool = True) -> set[str]:
        """With `presuming`, what cannot be hashed has changed if the source says that it may."""
        changed = set(self._presumed)
        for name, (digest, trusted) in self._before.items():
            is_presumed = presuming and not trusted and name in self.reach.changes
            if is_presumed or digest_again(self.values[name]) != digest:
                changed.add(name)
            elif name in self._shapes and Walk(self.values[name]).keys != self._shapes[name]:
                changed.add(name)  # an equal object took another's place, which its aliases notice
        return changed

    def use_up(self, changed: Iterable[str]) -> tuple[dict[str, Any], set[Bundle]]:
        """Release the changed inputs' families. Returns the names that the cell now writes, with
        their objects (NOTHING for one that was not loaded), and the bundles that were released."""
        written = {name: self.values[name] for name in changed}
        for name, bundle in self.book.relatives(written, self.cell).items():
            if self.inputs.setdefault(name, bundle) is bundle:
                written.setdefault(name, bundle.objects[name] if bundle.objects else NOTHING)
        for name in written if self.cell.name else ():  # the record's conditions will need these
            with suppress(Unavailable):
                self.inputs[name].digest(name)  # type: ignore[union-attr]
        # A widget stays in use, since making it again would not replace the one that is shown.
        lost = (name for name in changed if kind_of(self.values[name]) != "signal")
        spoiled = family(b for name in lost if (b := self.inputs[name]))
        for bundle in spoiled:
            bundle.spoiled_by_task |= bool(self.cell.name)
            bundle.release()
        return dict(sorted(written.items())), spoiled
