"""Which cells above a cell must let it wait, and why."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from flownb.analysis import paths
from flownb.analysis.actions import ELEMENT, MADE, PART, SAME
from flownb.analysis.habits import NUMPY_RANDOM, RANDOM
from flownb.cells.book import Book, calls, nearest
from flownb.cells.cell import Cell
from flownb.cells.reach import Reach, is_unsettled, known_at, reach_of

VALUE, EFFECT, COURTESY = "value", "effect", "courtesy"
"""The cell needs a value from the other; or an effect of it; or must only not disturb it."""


@dataclass(frozen=True, slots=True)
class Wait:
    cell: Cell
    kind: str
    why: str  # completes "after `cell`: …"
    carries: str = ""  # the variables or file, for the edge
    caution: bool = False  # there may be no need

    def sentence(self) -> str:
        return f"after `{self.cell.label}`: {self.why}"

    def advice(self) -> str:
        if not self.caution:
            return ""
        first = self.carries.partition(",")[0]
        if first == NUMPY_RANDOM.strip("<>"):
            return " Passing random_state= lifts this wait."
        return f" If it does not, pass a copy, or give both tasks --shared {first}."


def waits(cell: Cell, book: Book, unfinished: Callable[[Cell], bool]) -> list[Wait]:
    """The `unfinished` cells that this one must follow."""
    reach = reach_of(cell, book)
    found: dict[Cell, Wait] = {}
    for upper, names in sources(cell, book).items():
        if unfinished(upper):
            carries = ", ".join(name.strip("<>") for name in names)
            found[upper] = Wait(upper, VALUE, f"it gives `{carries}`", carries)
    for name in cell.options.after:
        if unfinished(other := book.task(name, cell.section.flow)):
            found.setdefault(other, Wait(other, EFFECT, "--after says so"))
    for other, why in cell.follows.items():
        if other.position < cell.position and unfinished(other):
            found.setdefault(other, Wait(other, EFFECT, why))
    above = book.cells[: cell.position]
    if reach.only_binds and all(reach_of(upper, book).only_binds for upper in above):
        return list(found.values())
    acting = (upper for upper in above if unfinished(upper) and _may_yet_act(upper, book))
    tasks = [(upper, reach_of(upper, book)) for upper in acting]
    if not tasks:
        return list(found.values())
    touched: Collection[str] = ()
    altered: Collection[str] = ()
    if reach.changes or any(theirs.changes for _, theirs in tasks):
        # Redoing a cell with outside effects is not safe, so it heeds even remote possibilities.
        wary = any(reach.conduct.uses.values()) or any(h == "write" for h, _ in reach.conduct.files)
        kin = _Kin(cell, book, tasks, wary)
        touched = kin.of(reach.reads) | reach.changes
        altered = kin.of(reach.changes)
    for upper, theirs in tasks:
        if reach.only_binds and theirs.only_binds:
            continue
        if upper not in found and (
            wait := _conflict(cell, reach, upper, theirs, touched, altered, book)
        ):
            found[upper] = wait
    return sorted(found.values(), key=lambda wait: wait.cell.position)


def _may_yet_act(cell: Cell, book: Book) -> bool:
    """A plain cell has had its effect, but would have another if it were executed again."""
    if cell.name or cell.record is None or cell.must_run:
        return True
    acts = cell.record.effects.writes or cell.source.names.guards or reach_of(cell, book).changes
    return bool(cell.record.inputs and acts)


def sources(cell: Cell, book: Book) -> dict[Cell, list[str]]:
    """The cells that give, or may give, each name that this one reads."""
    found: dict[Cell, list[str]] = {}
    reach = reach_of(cell, book)
    states = sorted(name for name in reach.changes if name[0] == "<")
    for name in [*reach.reads, *states]:
        candidates = {*book.binders(name), *book.writers(name)}
        while upper := nearest(candidates, cell):
            candidates.remove(upper)
            if upper.function and calls(cell, name):
                continue
            gave = upper.record is not None and name in upper.record.outputs
            found.setdefault(upper, []).append(name)
            surely = name == upper.name if upper.each else name in upper.source.names.sure
            # One that changed the value in place has the one before among its own sources.
            if surely or (gave and name in upper.record.inputs):  # type: ignore[union-attr]
                break
    for setter in book.setters:
        if setter.position < cell.position and not setter.name:
            found.setdefault(setter, [])
    return found


def _conflict(
    cell: Cell,
    mine: Reach,
    upper: Cell,
    theirs: Reach,
    touched: Collection[str],
    altered: Collection[str],
    book: Book,
) -> Wait | None:
    def common(names: Iterable[str], others: Collection[str]) -> list[str]:
        found = (
            n
            for n in names
            if n in others and not (n in upper.options.shared and n in cell.options.shared)
        )
        return sorted(name for name in found if _is_ordered(name, upper, book))

    # What a plain cell only might have changed, it has been seen not to.
    seen = upper.record.changed if upper.record and not upper.name else None
    changes = (
        theirs.changes
        if seen is None
        else {
            n
            for n in theirs.changes
            if n in seen or theirs.conduct.changes.get(n) or _is_container(n, upper, book)
        }
    )
    if changes and (names := common(changes, touched)):
        sure = any(_surely_changes(theirs, name) for name in names)
        carries = ", ".join(name.strip("<>") for name in names)
        return Wait(
            upper, VALUE, f"it {'changes' if sure else 'may change'} `{carries}`", carries, not sure
        )
    if (theirs.conduct.binds or theirs.conduct.seeds) and (
        names := sorted(theirs.writes & (mine.reads.keys() | mine.changes))
    ):
        return Wait(upper, VALUE, f"it assigns `{names[0].strip('<>')}`", names[0].strip("<>"))
    if upper.source.names.guards and (cell.name or upper.name):
        checked = (
            n
            for n in theirs.reads
            if n in mine.reads and book.version(n, upper) is book.version(n, cell)
        )
        for name in checked:
            if _is_data(name, upper, book):
                return Wait(upper, EFFECT, f"it checks `{name}`", name)
    if not upper.name and not is_unsettled(upper):
        wait = _file_conflict(mine, upper, theirs) if mine.conduct.files else None
        return wait if wait and wait.carries else None
    is_inert = not (
        cell.name or mine.reads or cell.source.actions.calls or cell.source.actions.imports
    )
    if (theirs.alone and not is_inert) or mine.alone:
        why = (
            f"that cell runs alone: {theirs.alone}"
            if theirs.alone
            else f"this cell runs alone: {mine.alone}"
        )
        return Wait(upper, EFFECT if theirs.alone else COURTESY, why)
    if mine.conduct.files and (wait := _file_conflict(mine, upper, theirs)):
        return wait
    for system, writes in mine.conduct.uses.items():
        if theirs.conduct.uses.get(system) or (writes and system in theirs.conduct.uses):
            they_write = theirs.conduct.uses[system]
            why = f"both use {system}, and {'it' if they_write else 'this cell'} may write"
            return Wait(upper, EFFECT if they_write else COURTESY, why)
    if altered and (names := common(theirs.reads, altered)):
        sure = any(_surely_changes(mine, name) for name in mine.changes)
        why = f"it reads `{names[0]}`, which this cell {'changes' if sure else 'may change'}"
        return Wait(upper, COURTESY, why, names[0], not sure)
    return None


def _surely_changes(reach: Reach, name: str) -> bool:
    if name in (RANDOM, NUMPY_RANDOM):
        return name in reach.conduct.generators
    return reach.conduct.changes.get(name, True)


def _is_ordered(name: str, upper: Cell, book: Book) -> bool:
    """The global generators keep order only once a cell has seeded them."""
    if name not in (RANDOM, NUMPY_RANDOM):
        return True
    seeders = (c for c in book.cells[: upper.position + 1] if c.name and is_unsettled(c))
    return book.version(name, upper) is not None or any(
        name in reach_of(c, book).writes for c in seeders
    )


def _is_container(name: str, cell: Cell, book: Book) -> bool:
    """For these the source is a sure guide, as their methods are known."""
    return known_at(name, cell, book).kind in ("flat", "data", "array", "unknown")


def _is_data(name: str, cell: Cell, book: Book) -> bool:
    known = known_at(name, cell, book)
    exists = book.version(name, cell) or nearest(book.binders(name), cell)
    return bool(exists) and known.kind not in ("module", "definition") and not known.imported


def _file_conflict(mine: Reach, upper: Cell, theirs: Reach) -> Wait | None:
    known = {("write", path) for path in upper.record.effects.writes} if upper.record else set()
    makes_folder = any(how == "mkdir" for how, _ in mine.conduct.files)
    folder = weakest = None
    for their_how, their_path in sorted(theirs.conduct.files | known):
        for my_how, my_path in mine.conduct.files:
            if their_how == "mkdir" and not makes_folder:
                folder = Wait(upper, EFFECT, "it makes a folder")
            if (
                "write" in (their_how, my_how)
                and "mkdir" not in (their_how, my_how)
                and paths.may_meet(their_path, my_path)
            ):
                name = their_path if "*" not in their_path else my_path
                shown = name.rpartition("/")[2] if "*" not in name else "a file"
                if their_how == "write":
                    return Wait(upper, EFFECT, f"it may write {shown}, which this cell uses", shown)
                weakest = Wait(upper, COURTESY, f"it may read {shown}, which this cell writes")
    return folder or weakest


class _Kin:
    """Which names may come to share an object, once the unfinished cells above have run."""

    def __init__(self, cell: Cell, book: Book, tasks: list[tuple[Cell, Reach]], wary: bool) -> None:
        self._cell, self._book = cell, book
        self._edges: dict[str, set[str]] = {}
        for upper, reach in tasks:
            for name, links in upper.source.actions.derives.items():
                for root, relation, depth in links:
                    likely = wary or not depth or relation == ELEMENT
                    if (
                        likely
                        and root != name
                        and root in reach.reads
                        and relation <= _SHARES.get(known_at(root, upper, book).kind, MADE - 1)
                    ):
                        self._edges.setdefault(name, set()).add(root)
                        self._edges.setdefault(root, set()).add(name)

    def of(self, names: Iterable[str]) -> set[str]:
        found: set[str] = set()
        fresh = set(names)
        while fresh:
            found |= fresh
            linked = {other for name in fresh for other in self._edges.get(name, ())}
            fresh = (linked | self._book.relatives(fresh, self._cell).keys()) - found
        return found


_NEVER = -1
_SHARES = {"frame": SAME, "flat": SAME, "array": PART} | dict.fromkeys(
    ("fixed", "module", "definition", "client", "signal"), _NEVER
)
