"""Decides, for one run, whether a cell's record or a stored result will do."""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING

from flownb.cache import rules
from flownb.cache.keys import Key
from flownb.cache.results import NEW, Stale, past, reuse_note
from flownb.cache.rules import Past, Terms
from flownb.cells import ambient, currency, filing, local_code
from flownb.cells.book import FILE, nearest
from flownb.cells.cell import Cell
from flownb.cells.order import EFFECT, waits
from flownb.cells.reach import Reach, reach_of
from flownb.cells.turn import Turn
from flownb.cells.versions import Record, Unavailable
from flownb.engine import events as ev
from flownb.flow import keeping
from flownb.flow.keeping import Keeper
from flownb.tracing import files
from flownb.tracing.trace import Effects

if TYPE_CHECKING:
    from flownb.cells.work import CellWork


class Reusing:
    def __init__(self, work: "CellWork", named: Collection[str]) -> None:
        self._work, self._book = work, work.book
        self._named = named
        self._checked: set[Cell] = set()  # against the world outside, which is done once a run
        self._rewritten: set[Cell] = set()
        self.keeper = Keeper(work, work.book.folder, named) if work.options.reuse else None
        self._outputs = self.keeper.output if self.keeper else keeping.Outputs(work).take

    def open(self, tasks: Collection[str]) -> None:
        book, keeper = self._book, self.keeper
        if keeper:
            # Snapshots that the kernel holds belong to this run too, should it have to resume.
            records = (cell.record for cell in book.tasks if cell.record and not cell.pending)
            held = [record.created for record in records if record.effects.snapshot]
            keeper.open(tasks, min(held, default=None))
            if not book.has_run or self._work.options.resume is False:
                book.resumed_since = keeper.journal.whole_since
        book.has_run = True

    def close(self, state: str) -> None:
        if self.keeper:
            book = self._book
            more_to_come = self._work.partial or book.saved.tasks - book.by_id.keys()
            declared = None if more_to_come else [cell.name for cell in book.tasks]
            self.keeper.close(state, declared)

    def save_log(self) -> None:
        if self.keeper:
            self.keeper.recorder.save_if_due()

    def keeper_of(self, cell: Cell) -> Keeper | None:
        return self.keeper and self.keeper.of(cell.section.flow)

    def terms(self, cell: Cell) -> Terms:
        book, keeper = self._book, self.keeper_of(cell)
        keep = "never" if cell.options.shared else cell.options.keep or cell.section.keep
        terms = keeper.terms(cell.name, keep) if keeper else Terms(keep)
        if cell.record is None and terms.resumed_since is None and cell.executions == 1:
            terms.resumed_since = book.resumed_since  # the kernel's first run began the resuming
        if self._work.book.active is self._work:  # a mere preview resumes nothing
            cell.holds_since = min(cell.holds_since, terms.resumed_since or cell.holds_since)
        terms.held_since = cell.holds_since
        terms.excused = currency.Vouched(cell, book)
        terms.overwritten = partial(self._overwritten, cell)
        terms.unmet = partial(filing.unmet, cell, book, terms)
        if cell.options.after or reach_of(cell, book).conduct.uses:
            ahead = (w.cell.record for w in waits(cell, book, lambda c: True) if w.kind == EFFECT)
            terms.not_before = max(
                (r.created for r in ahead if r and r.effects.external), default=0.0
            )
        return terms

    def _overwritten(self, cell: Cell, path: str) -> bool:
        """Whether a file is as a lower task left it, whose record this kernel has yet to meet."""
        keeper = self.keeper_of(cell)
        name = keeper.results.left_by(path) if keeper else None
        others = [other for other in self._book.tasks if other.name == name]
        if name is None or not others:
            return name is not None and self._work.partial
        return others[0].position > cell.position and others[0].record is None

    def find(self, cell: Cell, reach: Reach) -> ev.Ended | tuple[Key, Stale]:
        """How the cell ends without running, or else its key and why it has to run."""
        book = self._book
        first = cell not in self._checked
        reason = currency.staleness(cell, book) or self._objection(cell, first)
        if not reason:
            assert cell.record is not None
            return self._reused(cell, cell.record, first)
        keeper = self.keeper_of(cell)
        if not cell.name:
            inputs = {name: book.version(name, cell) for name in reach.reads}
            return local_code.local_modules(cell, inputs, book), Stale(reason)
        key = filing.key_of(cell, reach, book)
        if keeper is None or cell.each:
            return key, Stale(reason)
        found = self.stored(cell, reach, key, reason)
        return (key, found) if isinstance(found, Stale) else self._reused(cell, found, True)

    def stored(self, cell: Cell, reach: Reach, key: Key, reason: str) -> Record | Stale:
        """Give the cell its record from the store, if there is one that will do."""
        work, book, keeper, terms = self._work, self._book, self.keeper_of(cell), self.terms(cell)
        assert keeper is not None
        found = keeper.find(cell.name, key, terms, None if cell in work.ran else cell.name)
        if isinstance(found, Stale):
            if found.reason == NEW or cell.must_run:
                found.reason = reason
            return found
        record = None if cell.must_run else filing.restore(cell, reach, key, found, keeper, book)
        if record is None:
            return Stale(reason, found, [found.id])
        if disorder := currency.file_out_of_order(record, book):
            return Stale(disorder, found)
        record.settings = key.parts.get("a setting", "")
        record.modules = self._modules(record)
        keeper.results.use(found, terms)
        work.accept(cell, record)
        try:
            filing.refresh_sets(record)
        except Unavailable:
            cell.must_run = "its stored value is damaged"
            return Stale(cell.must_run, found, [found.id])
        return record

    def _reused(self, cell: Cell, record: Record, first: bool) -> ev.Ended:
        work, name = self._work, self._work.nodes.name(cell)
        self._checked.add(cell)
        work.accept(cell, record)
        if first and cell.name:
            keeping.replay(work, name, record.output)
        note = reuse_note(record.created, record.effects.snapshot) if cell.name else ""
        if record.pulled and not work.partial:
            record.pulled = False
            note = "; ".join(filter(None, ["already run for a plain cell", note]))
        return ev.Ended(work.driver.now(), name, "reused", 0.0, note)

    def _objection(self, cell: Cell, first: bool) -> str:
        """What speaks against a record that does follow from the cells above it."""
        work, record = self._work, cell.record
        assert record is not None
        if cell in work.ran and not cell.pending:
            return ""
        if cell.name and not work.options.reuse:
            return "reuse is off"
        if not cell.pending and (work.partial or not first):
            return ""
        return self.objection(cell, record)

    def objection(self, cell: Cell, record: Record) -> str:
        if record.modules != self._modules(record):
            return "a local module changed"
        if not cell.name:
            return record.effects.changed_input(currency.Vouched(cell, self._book))
        terms, keeper = self.terms(cell), self.keeper_of(cell)
        if keeper and keeper.forced(cell.name, terms):
            return "forced"
        if record.pulled and not cell.pending:
            return ""
        if terms.keep == "never":
            return "it is never kept"
        if record.incomplete:
            return "some of its items failed"
        return rules.objection(Past(record.created, record.effects, record.versions, {}), terms)

    def _modules(self, record: Record) -> str:
        return local_code.modules_digest(record, self._book)

    def second_thoughts(self, cell: Cell) -> str:
        """Why a cell that has ended needs another turn, now that all the others have too."""
        book = self._book
        if reason := currency.staleness(cell, book):
            return reason
        assert cell.record is not None
        effects = cell.record.effects
        for path, state in effects.writes.items() if cell.name and not self._work.partial else ():
            is_last = (
                nearest(book.writers(FILE + path), None) is cell and path not in effects.appends
            )
            if (
                is_last
                and cell not in self._work.ran
                and cell not in self._rewritten
                and not currency.is_on_disk(path, state)
            ):
                self._rewritten.add(cell)
                cell.must_run = f"its file {files.shown(path)} changed"
        return cell.must_run

    @staticmethod
    def effects_of(stale: Stale) -> Effects | None:
        return past(stale.earlier).effects if stale.earlier else None

    @staticmethod
    def localised(turn: Turn, effects: Effects, moved: Collection[str]) -> Effects:
        effects = turn.effects = keeping.localised(effects, turn.lane)
        conduct = turn.reach.conduct
        for name in ambient.GENERATORS:
            unseeded = name not in conduct.seeds and turn.watch.inputs.get(name) is None
            # If a cell that is known to draw ran meanwhile, the generator's moving is its doing.
            others = any(name in other.reach.changes for other in turn.overlapped)
            drew = name in moved and (name in turn.reach.changes or not others)
            if unseeded and (drew or name in conduct.generators):
                effects.outside(keeping.UNSEEDED, external=False)
        return effects

    def save(self, record: Record, turn: Turn, name: str) -> None:
        cell, keeper, driver = record.cell, self.keeper_of(record.cell), self._work.driver
        self._checked.add(cell)
        record.modules = self._modules(record)
        if not cell.name:
            return
        record.output = self._outputs(name)
        terms = self.terms(cell)
        if (
            keeper
            and terms.keep != "never"
            and (problem := filing.save(record, turn.key, terms, turn.stale, keeper, self._book))
        ):
            driver.note(name, problem)
        snapshot = record.effects.snapshot
        if snapshot and terms.keep != "never" and not turn.stale.reason.endswith(snapshot):
            driver.note(name, f"a snapshot: it {snapshot}")
