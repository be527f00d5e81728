"""The order of the cells, and which of them have gone, from the best source that there is.

1. The *live* page, where the front end lets a widget read it.
2. The order of execution. A *pass* starts at the top and goes down, as Run All does.
3. The saved file, if it shares cells with this kernel.

A cell of which none of them tells is *guessed* to be at the bottom.
"""

import builtins
import math
import re
import time
from collections.abc import Container, Sequence

from flownb.cells.cell import Cell
from flownb.cells.index import VersionIndex
from flownb.cells.outline import Entry, Outline, SavedFile

PAUSE = 2.0  # seconds between two requests, past which a person has sent them one by one
_BUILTINS = frozenset(dir(builtins))
_BLANK = Outline()
_LOADER = re.compile(r"(?m)^\s*%(re)?load_ext\s+flownb\b")


class Page:
    def __init__(self) -> None:
        self.saved = SavedFile(None)
        self.live: Outline | None = None
        self.order: list[Cell] = []  # without function tasks, which follow their cell
        self.top_loads = False  # whether the page has a `%load_ext`, which marks its top
        self._places: dict[Cell, int] = {}  # in the outline
        self._followed = self.saved.outline
        self._has_been_live = False
        self._seen: set[Cell] = set()  # in some outline
        self._lacking: list[Cell] = []
        self._guessed: set[Cell] = set()
        self._pass: list[Cell] | None = None
        self._frontier: Cell | None = None  # the last cell that is not dormant
        self._streak: list[Cell] = []  # new cells, executed with no pause between them
        self._idle_since = -math.inf
        self._is_prompt = self._is_just_saved = self._streak_has_top = False

    @property
    def outline(self) -> Outline:
        """The live page, or else the file, if that has been seen to be this notebook's."""
        return self._followed if self.live or self._places else _BLANK

    def entry(self, cell: Cell) -> Entry | None:
        return self.outline.entries[self._places[cell]] if cell in self._places else None

    def is_tagged(self, cell: Cell, tag: str) -> bool:
        return bool((entry := self.entry(cell)) and tag in entry.tags)

    @property
    def is_running_all(self) -> bool:
        return self._pass is not None and self._is_prompt and not self.live

    @property
    def unreached(self) -> list[Cell]:
        """The cells that Run All has yet to come to, if it is under way. Some may have gone."""
        return self.order[self._cursor :] if self.is_running_all else []

    @property
    def dormant(self) -> list[Cell]:
        """The cells below all that has been executed since Run All began. They may have gone."""
        is_known = self._frontier in self.order and not self.live
        return self.order[self.order.index(self._frontier) + 1 :] if is_known else []  # type: ignore[arg-type]

    @property
    def _cursor(self) -> int:
        reached = (cell for cell in reversed(self._pass or ()) if cell in self.order)
        return next((self.order.index(cell) + 1 for cell in reached), 0)

    # Outlines.

    def follow(self) -> bool:
        """Take the order from the live page or the file, if that is new. Returns whether it is."""
        was_read = self._followed is self.saved.outline and bool(self.saved.time)
        if not self.live:
            self.saved.refresh()
        if (self.live or self.saved.outline) is self._followed:
            return False
        self._followed = self.live or self.saved.outline
        places = {cell: place for cell in self.order if (place := self._find(cell)) is not None}
        self._places = places  # none, if another notebook has taken the file's name
        # What the first live page lacks was deleted during the Run All that came before it.
        self._seen.update(self.order if self.live and not self._has_been_live else places)
        self._has_been_live |= bool(self.live)
        if self.live or (was_read and places):
            keys, place = {}, -1
            for cell in self.order:  # one that it lacks stays below the cell that it followed
                keys[cell] = place = places.get(cell, place)
            self.order.sort(key=keys.__getitem__)
            self._pass, self._frontier, self._is_just_saved = None, None, not self.live
        else:  # the file is older than the passes so far
            for cell in [cell for cell in self.order if cell in self._guessed and cell in places]:
                self.order.remove(cell)
                self.place(cell)
        self._guessed -= places.keys()
        self._lacking = [
            cell
            for cell in (self.order if self.live or places else ())
            if (not entry.text.strip() if (entry := self.entry(cell)) else cell in self._seen)
        ]
        return True

    def _find(self, cell: Cell) -> int | None:
        outline = self._followed
        if self.live:
            return outline.places.get(cell.id)
        if cell.id not in outline.places and any(c.id in outline.places for c in self.order[:3]):
            return None  # the file has this front end's ids, so the same text is another cell's
        place = outline.place_of(cell.id, cell.typed)
        if place is None and cell.name:
            named = [entry for entry in outline.tasks if entry.task == cell.name]
            return outline.entries.index(named[0]) if len(named) == 1 else None
        return place

    def gone(self) -> list[Cell]:
        """Return the cells that the outline has lost, or has as empty or as Markdown."""
        since = math.inf if self.live else self.saved.time
        return [cell for cell in self._lacking if cell.executed_at < since]

    def still_has(self, task: Cell, newcomer: Cell) -> bool:
        """Whether a task is there under its name, which another cell may want."""
        if task in self.unreached or task in self.dormant:
            return False
        if self.live and task in self._seen:
            entry = self.entry(task)
            return entry is not None and entry.task in ("", task.name)
        is_pasted = self._places.get(task, -1) == self._places.get(newcomer)
        return self.is_running_all or not is_pasted

    # Executions.

    def begin(self) -> None:
        """Note that a request has come."""
        self._is_prompt = time.monotonic() - self._idle_since < PAUSE
        self._is_just_saved = False
        if not self._is_prompt:
            self._streak, self._streak_has_top = [], False

    def end(self) -> None:
        self._idle_since = time.monotonic()

    def start_pass(self, *, has_id: bool) -> None:
        """Note that a request has loaded flownb, so the cells below it may follow."""
        self.top_loads, self._pass, self._streak_has_top = has_id, [], True

    def known_as(self, text: str) -> Cell | None:
        """Return the cell that a request without an id is for, if its text tells."""
        if _LOADER.search(text):
            return next((cell for cell in self.order if _LOADER.search(cell.typed)), None)
        if self.is_running_all:
            return next((cell for cell in self.unreached if cell.typed == text), None)
        is_unique = len(self.outline.by_text.get(text.strip(), ())) == 1
        return next((cell for cell in self.order if is_unique and cell.typed == text), None)

    def put(self, cell: Cell) -> list[Cell]:
        """Place a cell that is being executed. Returns those that a pass has thereby skipped."""
        is_new, skipped, dormant = cell not in self.order, [], self.dormant
        if (place := self._find(cell)) is not None and (is_new or self.live):
            self._places[cell] = place
            self._seen.add(cell)
        if _LOADER.search(cell.typed) and not self.live:
            self._start_at_loader(cell)
        elif self._pass is not None and self._goes_on(cell, is_new):
            if is_new:
                self.order.insert(self._cursor, cell)
            skipped = self.order[self._cursor : self.order.index(cell)]
            self._pass.append(cell)
        else:
            if is_new:
                self.place(cell, above=() if "%flow" in cell.typed else dormant)
            elif not self.live:
                self._lift_above(cell)
            self._pass = [cell] if self._is_top(cell, is_new) else None
        if self._pass is not None and self._is_prompt:
            self._guessed.discard(cell)
        is_run_all = self._pass and self._is_prompt and self._pass[1:]
        if is_run_all or cell in self.dormant:
            self._frontier = cell
        if is_new:
            self._streak.append(cell)
        return skipped

    def place(self, cell: Cell, above: Sequence[Cell] = ()) -> None:
        """Add a cell where the outline has it, or else at the bottom, but `above` these."""
        if self.live and cell.id in self._followed.places:
            self._places[cell] = self._followed.places[cell.id]
        place = self._places.get(cell, math.inf)
        is_last = not self.order or self._places.get(self.order[-1], math.inf) <= place
        others = enumerate(() if is_last else self.order)
        below = (n for n, other in others if self._places.get(other, -1) > place)
        self.order.insert(
            next(below, len(self.order) - (cell not in self._places) * len(above)), cell
        )
        if cell not in self._places:
            self._guessed.add(cell)

    def remove(self, cell: Cell) -> None:
        if cell in self.order:
            self.order.remove(cell)
        self._places.pop(cell, None)
        self._lacking = [other for other in self._lacking if other is not cell]
        self._seen.discard(cell)
        self._guessed.discard(cell)

    def _start_at_loader(self, loader: Cell) -> None:
        # New cells just before it are above it, unless they were the end of another pass.
        above = self.order[: self.order.index(loader)] if loader in self.order else []
        if not (self._streak_has_top or any(cell.name for cell in self._streak)):
            place = self._places.get(loader, math.inf)
            new = (cell for cell in self._streak if cell in self.order and not cell.name)
            above += [cell for cell in new if self._places.get(cell, -1) < place]
        self._pass = list(dict.fromkeys([*above, loader]))
        self.order = self._pass + [cell for cell in self.order if cell not in self._pass]
        self._streak, self._streak_has_top, self.top_loads = [], True, True

    def _is_top(self, cell: Cell, is_new: bool) -> bool:
        if self.live or self.top_loads or self.order[0] is not cell:
            return False
        return self._places.get(cell) == 0 if is_new else not self._is_just_saved

    def _goes_on(self, cell: Cell, is_new: bool) -> bool:
        assert self._pass is not None
        ahead = self.order[self._cursor :]
        if self.live or not (is_new or cell in ahead):
            return False
        if ahead[:1] == [cell]:
            return True
        # The top cell and then `%flow run` is how a person tries another constant.
        has_only_begun = bool(ahead) and len(self._pass) == 1
        is_trial = has_only_begun and ("%flow" in cell.typed or not self.top_loads)
        return self._is_prompt and not is_trial

    def _lift_above(self, cell: Cell) -> None:
        """In plain Jupyter a cell sees what was executed since, wherever that may be."""
        start, reads = self.order.index(cell), cell.source.names.reads.keys()
        below = {*cell.bound_names, *(cell.result.written_names if cell.result else ())}
        for other in self.order[start + 1 :]:
            names = other.source.names
            is_unsure = other in self._guessed or (self._is_prompt and not other.has_id)
            is_since = other.executed_at > cell.executed_at and other not in self._places
            gives = not reads.isdisjoint(
                other.result.written_names if other.result else names.binds
            )
            if is_unsure and is_since and gives and below.isdisjoint(names.reads):
                self.order.remove(other)
                self.order.insert(self.order.index(cell), other)
            else:
                below.update(other.bound_names)

    def cells(self, functions: list[Cell], index: VersionIndex) -> list[Cell]:
        """Return all cells by position, with each function task below the cell that declared it."""
        guests: dict[str, list[Cell]] = {}
        for function in functions:
            guests.setdefault(function.id.partition("\0")[0], []).append(function)
        cells = [each for cell in self.order for each in (cell, *guests.pop(cell.id, ()))]
        cells += [function for homeless in guests.values() for function in homeless]
        return _with_definitions_first(cells, self._places, index)


def _with_definitions_first(
    cells: list[Cell], placed: Container[Cell], index: VersionIndex
) -> list[Cell]:
    """Where order is only guessed, a task follows the first cell that defines a name it needs."""
    number = {cell: n for n, cell in enumerate(cells)}
    defined = {resource.name for resource in index.base.outputs if resource.is_variable}
    done: dict[Cell, None] = {}
    for first in cells:
        stack = [first] if first not in done and first.name else []
        while stack:
            cell = stack[-1]
            missing = (name for name in needs(cell) if name not in defined)
            writers = (min(index.binders(n), key=number.__getitem__, default=cell) for n in missing)
            guessed = (w for w in writers if cell not in placed or w not in placed or cell.function)
            writer = next((w for w in guessed if w not in done and w not in stack), None)
            if writer:
                stack.append(writer)
            else:
                done[stack.pop()] = None
                defined.update([cell.name] if cell.each else cell.source.names.binds)
        done[first] = None
        defined.update(first.source.names.binds)
    return list(done)


def needs(cell: Cell) -> set[str]:
    names = cell.source.names
    needs = {name for name in names.reads if name not in names.binds and name not in _BUILTINS}
    if cell.each:
        needs -= cell.each.target.names.binds.keys()
        needs |= cell.each.collection.names.reads.keys() - _BUILTINS
    return needs
