"""A cell with `--each`: its body runs once for every item."""

from typing import TYPE_CHECKING, Any

from flownb.cells import bundling, local_code
from flownb.cells.ambient import GENERATORS
from flownb.cells.source import LAST
from flownb.cells.turn import Turn
from flownb.cells.versions import Record
from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node
from flownb.flow import keeping
from flownb.flow.functions import REMOTE
from flownb.flow.items import Batch, Item
from flownb.flow.stored_items import StoredBatch
from flownb.lanes.job import Job
from flownb.tracing.trace import Effects
from flownb.values.fingerprint import traits_of

if TYPE_CHECKING:
    from flownb.cells.work import CellWork

ITEM = "__flownb_item__"


class EachTurn(Turn):
    batch: Batch

    def launch(self, work: "CellWork", node: Node) -> list[ev.Event]:
        cell = self.cell
        assert cell.each is not None
        for name in self.reach.changes & self.reach.item_reads - {*cell.options.shared}:
            is_data = name in self.values and not _is_meant_to_be_shared(self.values[name])
            if self.reach.conduct.changes.get(name) and is_data:
                raise self._changed_input(name)
        for generator in self.reach.conduct.generators - self.reach.conduct.seeds:
            if self.watch.inputs.get(generator):
                raise self._changed_input(generator)
        self.look_up(work, node)
        keeping.replay(work, node.name, getattr(self.batch, "output", []))
        work.batches[node.name] = self.batch
        return self.batch.launch(work.driver.now())

    def look_up(self, work: "CellWork", node: Node) -> None:
        """Split the collection, and take from the store the items that it has."""
        cell, collection = self.cell, self.collection()
        if keeper := work.reusing.keeper_of(cell):
            stored = (keeper, self.key, work.reusing.terms(cell), cell.name, cell not in work.ran)
            self.batch = StoredBatch(node, cell.options, collection, *stored)
        else:
            self.batch = Batch(node, cell.options, collection)

    def collection(self) -> Any:
        assert self.cell.each is not None
        space = dict(self.values)
        exec(self.cell.each.collection.compile(()), space)
        return space[LAST]

    def begin_item(self, item: Item, job: Job) -> None:
        bound = {ITEM: self.batch.values[item.index]}
        assert self.cell.each is not None
        exec(self.cell.each.target.compile(()), {}, bound)
        del bound[ITEM]
        self.load(job, self.effects.fresh(), bound)

    def finish_item(self, item: Item, job: Job) -> None:
        result, effects = job.value
        result = self.unpacked(result)[0] if self.lane in REMOTE else result
        if isinstance(self.batch, StoredBatch):
            if self.reach.conduct.generators:
                effects.outside("draws random numbers", external=False)
            self.batch.save(item, result, effects)
        else:
            self.batch.results[item.index] = result

    def gather(self, now: float) -> tuple[ev.Ended, Record | None]:
        batch, stored = self.batch, self.batch if isinstance(self.batch, StoredBatch) else None
        changed = self.changed(presuming=False)
        self.use_up(changed)
        states = self.watch.outputs([n for n in self.watch.moved() if n not in GENERATORS], None)
        if changed_by_items := sorted(changed & self.reach.item_reads):
            if stored:
                stored.forget()
            raise self._changed_input(changed_by_items[0])
        end = batch.verdict(now)
        self.cell.failed_item = min(batch.errors, default=0)
        if end.state not in ev.SUCCEEDED:
            return end, None
        record = self.new_record(stored.effects if stored else Effects(), frozenset(), ())
        record.incomplete = bool(batch.errors)
        record.modules = local_code.modules_digest(record, self.book)
        record.output = stored.output if stored else []
        name = self.cell.name
        bundling.bundle_outputs(
            record, {name: batch.gather(), **states}, self.key.digest, self.reach.reads, self.book
        )
        self.book.installed |= {state: record.outputs[state] for state in states}
        if stored:
            record.created = stored.oldest or self.started
            record.outputs[name].digests[name] = stored.summary.digest
        return end, record

    def _changed_input(self, name: str) -> FlowError:
        kind = type(self.values.get(name)).__name__
        if name in GENERATORS or kind in ("Generator", "RandomState", "Random"):
            return FlowError(
                f'the items of task "{self.cell.name}" would draw from `{name.strip("<>")}` in no '
                "fixed order. Give each a generator of its own, such as "
                "`np.random.default_rng([seed, x])`."
            )
        return FlowError(
            f'the items of task "{self.cell.name}" change `{name}`, which they all share. End the '
            f"cell with the item's result instead, or give it --shared {name}."
        )


def _is_meant_to_be_shared(value: object) -> bool:
    """A widget, a mock or a pool of threads."""
    return not traits_of(type(value)).keys().isdisjoint({"signal", "opaque", "worker"})
