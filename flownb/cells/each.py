"""A cell with `--each`: its body runs once for every item."""

from typing import TYPE_CHECKING, Any

from flownb.analysis.effects import Effects
from flownb.cells import bundling, filing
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

if TYPE_CHECKING:
    from flownb.cells.work import CellWork

ITEM = "__flownb_item__"


class EachTurn(Turn):
    batch: Batch

    def launch(self, work: "CellWork", node: Node) -> list[ev.Event]:
        cell, reusing = self.cell, work.reusing
        assert cell.each is not None
        for name in self.reach.changes & self.reach.item_reads - {*cell.options.shared}:
            bundle = self.inputs.get(name)
            if bundle and bundle.known(name).kind in ("flat", "frame", "array"):
                raise self._changed_input(name)
        collection = self.collection()
        keeper = reusing.keeper_of(cell)
        if keeper:
            terms = reusing.terms(cell)
            forced = cell not in work.ran
            self.batch = StoredBatch(
                node, cell.options, collection, keeper, self.key, terms, cell.name, forced
            )
            keeping.replay(work, node.name, self.batch.output)
        else:
            self.batch = Batch(node, cell.options, collection)
        work.batches[node.name] = self.batch
        return self.batch.launch(work.driver.now())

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
        changed = self.changed()
        self.use_up(changed)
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
        record.modules = filing.modules_digest(record, self.book)
        record.output = stored.output if stored else []
        name = self.cell.name
        bundling.bundle_outputs(record, {name: batch.gather()}, {}, self.key.digest, self.book)
        if stored:
            record.created = stored.oldest or self.started
            record.outputs[name].digests[name] = stored.summary.digest
        return end, record

    def _changed_input(self, name: str) -> FlowError:
        return FlowError(
            f'the items of task "{self.cell.name}" change `{name}`, which they all share. End the '
            f"cell with the item's result instead, or give it --shared {name}."
        )
