"""State outside the namespace that cells read and change: settings, the global random
generators and local modules' globals. Each is a variable with versions, named `<…>`."""

import re
from collections.abc import Iterable
from typing import Any

from flownb.analysis.habits import NUMPY_RANDOM, RANDOM
from flownb.cells import module_state
from flownb.cells.book import Book
from flownb.cells.cell import Cell
from flownb.cells.reach import Reach, reach_of
from flownb.cells.versions import CHEAP, Bundle, Unavailable
from flownb.tracing import settings
from flownb.values import libraries
from flownb.values.fingerprint import digest_of
from flownb.values.info import NOTHING

GENERATORS = (RANDOM, NUMPY_RANDOM)
PLAIN_LARGEST = 1 << 20  # bytes; a plain cell should not pay for hashing the files that it reads
PATCHES = "<patches:>"
_READ_BACK = re.compile(
    r"environ|rcParams|option|sys\.path|context|warnings|chdir|redirect|mock|reload|dotenv|logging|"
    r"seterr|set_config|matplotlib|seaborn|\.patch"
)
_PER_THREAD = ("<decimal:", "<numpy:", "<numpy errors:", "<sklearn:")
# Files and variables are watched as they are used, and the others change no result.
_KEYED = frozenset({"decimal", "matplotlib", "numpy", "pandas", "sklearn"})


def settings_at(cell: Cell | None, book: Book) -> dict[str, Bundle]:
    names = {name for c in book.setters if c.record for name in c.record.outputs if ":" in name}
    return {name: bundle for name in names if (bundle := book.version(name, cell))}


def settings_digest(cell: Cell, book: Book) -> str:
    """Of the settings above a cell that belong to libraries within its reach."""
    if not book.setters:
        return ""
    conduct = reach_of(cell, book).conduct
    reached = conduct.libraries | ({"matplotlib"} if conduct.draws else set())
    if not reached.isdisjoint(settings.MAY_DRAW_FROM_NUMPY):
        reached |= {"numpy", "pandas"}
    groups = ("<patches:", *(f"<{library}" for library in reached & _KEYED))
    above = [
        c for c in sorted(book.setters, key=lambda c: c.position) if c.position < cell.position
    ]
    values = {
        name: bundle.digest(name)
        for setter in above
        for name, bundle in (setter.record.outputs if setter.record else {}).items()
        if ":" in name and name.startswith(groups)
    }
    return digest_of(sorted(values.items())) if values else ""


def install_settings(cell: Cell | None, book: Book) -> dict[str, Any]:
    """Put the process in the state that a cell should find. Returns what its own thread needs."""
    wanted = settings_at(cell, book)
    assert book.base.record is not None
    for name in book.installed.keys() - wanted.keys():
        if ":" in name:  # the cell that set it no longer does
            wanted[name] = book.base.record.outputs[name]
    local = {}
    for name, bundle in wanted.items():
        if name.startswith(_PER_THREAD):
            local[name] = bundle.get(name)
        elif book.installed.get(name) is not bundle:
            settings.put(name, bundle.get(name))
        book.installed[name] = bundle
    return local


def options_at(cell: Cell, book: Book) -> dict[str, Any]:
    """The libraries' settings, for a cell that runs in another process."""
    groups = tuple(f"<{library}" for library in _KEYED)
    return {n: b.get(n) for n, b in settings_at(cell, book).items() if n.startswith(groups)}


def install_in_kernel(cell: Cell | None, book: Book) -> None:
    """To be called on the kernel's own thread."""
    for name, value in install_settings(cell, book).items():
        settings.put(name, value)
    if cell is None:
        states = {name for name in book.names() if name[0] == "<" and ":" not in name}
        install(states | book.originals.altered.keys(), cell, book)


def install(names: Iterable[str], cell: Cell | None, book: Book) -> None:
    book.notice_reloads()
    for name in names:
        bundle = book.version(name, cell)
        if bundle is None:
            book.originals.put_back(name)
            book.installed.pop(name, None)
        elif book.installed.get(name) is not bundle:
            try:
                state = bundle.get(name)
            except Unavailable:
                continue
            if name in GENERATORS:
                settings.put(name, state)
            else:
                module_state.import_home(name)
                book.originals.keep(name, _mark(name))
                module_state.put(name, state)
                book.originals.alter(name, _mark(name))
            book.installed[name] = bundle


class Watch:
    """Sees what one cell does to the ambient state."""

    def __init__(self, cell: Cell, reach: Reach, variables: Iterable[str], book: Book) -> None:
        self._book, self._reach = book, reach
        may_draw = not reach.conduct.libraries.isdisjoint(settings.MAY_DRAW_FROM_NUMPY)
        generators = [
            g for g in GENERATORS if g in reach.changes or (may_draw and g == NUMPY_RANDOM)
        ]
        self.names = [*generators, *variables]
        self.inputs = {name: book.version(name, cell) for name in self.names}
        self._before: dict[str, Any] = {}
        self._objects: dict[str, object] = {}  # that the modules' globals held
        self._patch: dict[str, str] = {}
        self._settings: dict[str, Any] | None = None

    def start(self, cell: Cell, *, install_versions: bool = True) -> None:
        book, reach = self._book, self._reach
        if install_versions:
            install(self.names, cell, book)
        self._before = {name: _mark(name) for name in self.names}
        self._objects = {
            name: module_state.value_of(name) for name in self._before.keys() - GENERATORS
        }
        # Arrays are costly to keep, so only if the source shows some change.
        expected = bool(reach.changes or reach.alone)
        for name in self._objects:
            # While other cells run, a difference from what was kept may be their doing.
            if not (book.active and book.active.turns and name in book.originals):
                book.originals.keep(name, self._before[name], with_arrays=expected)
        if reach.alone:
            self._settings = settings.read_all()
            self._patch = _patch(cell, reach, book)

    def moved(self) -> list[str]:
        """The generators and globals that are not as the cell found them."""
        reloaded, moved = self._book.notice_reloads(running=True), []
        for name, before in self._before.items():
            if name in reloaded and self.inputs[name] is None:
                continue  # so it is what the cells above find from now on, too
            if (mark := _mark(name)) != before:
                moved.append(name)
                self._book.originals.alter(name, mark)
        return moved

    def outputs(
        self, moved: Iterable[str], settings_after: dict[str, Any] | None
    ) -> dict[str, Any]:
        seeds, book = self._reach.conduct.seeds, self._book
        found: dict[str, Any] = {}
        for name in {*moved, *seeds}:
            book.installed.pop(name, None)
            if name not in GENERATORS:
                found[name] = module_state.state_of(name, self._objects[name])
                if found[name] is None:
                    book.originals.lasting.add(name)
            elif name in seeds or self.inputs[name] is not None:
                found[name] = settings.read_generator(name)
        found = {name: state for name, state in found.items() if state is not None}
        if self._settings is not None:
            assert book.base.record is not None
            changes = settings.changes(self._settings, settings_after or settings.read_all())
            changes |= self._patch
            for name in changes.keys() - book.base.record.outputs.keys():
                book.add_output(book.base, name, self._settings.get(name, NOTHING))
            found |= changes
        return found


def _patch(cell: Cell, reach: Reach, book: Book) -> dict[str, str]:
    """A change to a library that no table can read back is known by the code that made it."""
    setting = reach.conduct.setting
    own = book.version(setting, cell) if setting else None
    is_local = own and libraries.is_local(getattr(own.known(setting).value, "__name__", "sys"))
    if (
        not setting
        or _READ_BACK.search(f"{setting} {cell.source.text}")
        or (is_local and own and own.known(setting).kind == "module")
    ):
        return {}
    inputs = ((name, book.version(name, cell)) for name in [*reach.reads, PATCHES])
    cheap = [b.digest(n) for n, b in inputs if b and (n == PATCHES or b.known(n).kind in CHEAP)]
    return {PATCHES: digest_of(cell.source.digest, cheap)}


def _mark(name: str) -> Any:
    return settings.read_generator(name) if name in GENERATORS else module_state.digest_now(name)
