"""`Queue` is the public interface to durable work items."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from flownb.db.cipher import Tampered
from flownb.db.database import Row
from flownb.engine.context import current
from flownb.flow import run as runs
from flownb.flow.displayable import Displayable
from flownb.flow.run import Run, RunEnded
from flownb.lanes import loop
from flownb.queue import admin, forecast, inputs, reports, transitions
from flownb.queue.encryption import Encryption
from flownb.queue.errors import QueueError, log
from flownb.queue.inputs import Rows, Tags
from flownb.queue.item import Item, permanent_failure
from flownb.queue.listeners import work_listeners
from flownb.queue.pool import WorkerPool, WorkOptions, WorkResult
from flownb.queue.schema import STATES, Location
from flownb.queue.storage import Storage, unobserved
from flownb.tracing.output import shell

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
Folder = str | os.PathLike[str] | None
Handler = Callable[[Item], Any]


class Ids(list[int]):
    """A list that does not fill the page when it is the last line of a cell."""

    def __repr__(self) -> str:
        if len(self) <= 10:
            return super().__repr__()
        return f"<{len(self):,} ids: {self[0]}, {self[1]}, …, {self[-1]}>"


class Queue(Displayable):
    """A durable queue, in the store or, with `url`, on PostgreSQL.

    `key` names the column, or columns, whose value is unique among unfinished items. An item is
    tried `max_attempts` times (3), first `backoff` (1 s) apart. A dead worker's item comes back
    after `lease` (60 s). With `ageing`, each such stretch of waiting is worth one step of priority.
    These five are stored with the queue, for those who open it by its name alone.

    `secret` defaults to FLOWNB_QUEUE_SECRET, else FLOWNB_SECRET; `secret=False` ignores both.
    """

    def __init__(
        self,
        name: str,
        *,
        key: str | Sequence[str] | None = None,
        max_attempts: int | None = None,
        backoff: object = None,
        lease: object = None,
        ageing: object = None,
        secret: str | Literal[False] | None = None,
        url: str | None = None,
        store: Folder = None,
        fsync: bool = True,
    ) -> None:
        self.name = inputs.text("a queue's name", name)
        if secret is not None and secret is not False:
            inputs.secret(secret)
        location = Location.of(url, store)
        given = inputs.settings(key, max_attempts, backoff, lease, ageing)
        overrides = {name: given[name] for name in given.keys() - {"key", "ageing"}}
        self._storage = unobserved(Storage, self.name, location, secret, overrides, fsync)
        unobserved(admin.initialize, self._storage, given)

    @staticmethod
    def list_all(*, url: str | None = None, store: Folder = None) -> "pd.DataFrame":
        """List the queues in a store or database, with their counts. This needs no secret."""
        import pandas as pd

        location, rows = Location.of(url, store), []
        for database in unobserved(location.database_names):
            db = location.database(database)
            found = unobserved(db.read, "select state, count(*) from items group by state")
            counts: dict[str, int] = dict(found)
            for name, paused, salt in db.read("select name, paused, salt from queue"):
                rows.append([name, *(counts.get(s, 0) for s in STATES), bool(paused), bool(salt)])
            db.close()
        return pd.DataFrame(sorted(rows), columns=["name", *STATES, "paused", "encrypted"])

    def add(
        self,
        rows: Any,
        *,
        priority: Any = None,
        tags: Any = None,
        status: Any = None,
        not_before: Any = None,
        deadline: Any = None,
    ) -> list[int]:
        """Add a dict, several, or a DataFrame's rows: all or none. Returns their ids.

        Each option is one value for all rows, a function of the row, or a value for each row.
        """
        options = {"priority": priority, "tags": tags, "status": status}
        options |= {"not_before": not_before, "deadline": deadline}
        return Ids(self._write(transitions.add, Rows(rows, options), None))

    def add_once(self, batch: object, rows: Any, **options: Any) -> list[int]:
        """Add a named batch unless it has been added. Returns its ids either way.

        `rows` may be a function that fetches them, which is called only if they are needed.
        The options are those of `add`.
        """
        storage, name = self._storage, inputs.batch_name(batch)
        inputs.check_option_names("add", options, inputs.ADD_OPTIONS)
        with ExitStack() as stack:
            ids = transitions.batch_ids(storage.read, name)
            if ids is None:
                unobserved(stack.enter_context, storage.db.advisory_lock(name))
                ids = transitions.batch_ids(storage.read, name)
            if ids is None:
                rows = rows() if callable(rows) else rows
                rows = loop.run_coroutine(rows) if inspect.iscoroutine(rows) else rows
                ids = self._write(transitions.add, Rows(rows, options), name)
            unobserved(stack.close)
        return Ids(ids)

    def _write(self, change: Callable[..., T], *args: Any, exclusive: bool = False) -> T:
        """Make a change that the history attributes to this process."""
        actor = self._storage.process_actor()
        return self._storage.write(change, actor, *args, exclusive=exclusive)

    def next(self, tags: Tags = None, *, batch: object = None) -> Item | None:
        """Claim the first item that is due, or return None."""
        storage = self._storage
        actor, item_filter = storage.process_actor(), storage.filter(tags, batch)
        rows: list[Row] = []
        if item_filter is None and storage.revision >= 0:  # else the settings are yet to be read
            token, rows, encryption = storage.autocommit(transitions.claim_first, actor)
        if not rows:
            token, rows, encryption = storage.write(transitions.claim, actor, item_filter, 1)
        if not rows and transitions.recover(storage):
            token, rows, encryption = storage.write(transitions.claim, actor, item_filter, 1)
        try:
            return Item(storage, encryption, rows[0], actor, token) if rows else None
        except Tampered as error:
            self._write(transitions.apply, rows[0][transitions.ID], token, permanent_failure(error))
            raise

    def get(self, id: int) -> Item:
        """Return an item in any state, without claiming it."""
        storage = self._refreshed()
        return Item(storage, storage.encryption, transitions.look_up(storage, inputs.item_id(id)))

    def work(self, handler: Handler, **options: Any) -> WorkResult:
        """Call `handler` with each item until none is due. What it returns is the item's result.

        workers=1        how many items are worked at once
        on=None          the lane: thread, async, process, sync or dask
        tags=None        a filter such as "+vip;-test"
        batch_name=None  only the items of this `add_once`
        batch=1          items claimed and recorded together; a kill may repeat as many
        wait=False       keep waiting for new items, until stopped
        stop_after=5     raise `Outage` after this many items in a row had a system failure
        deadline=None    raise an alert if the queue will not be empty by then
        on_alert=None    called with the forecast when there is an alert
        progress=None    show the live view; by default, in a notebook

        Raises `RunStopped` if it was stopped.
        """
        pool = self._pool(handler, options)
        nested, progress = current.get() is not None, pool.work_options.progress
        if pool.lane == "async" and loop.on_shared_loop():
            # Waiting in the usual way would block the very loop that the workers need.
            return loop.run_coroutine(_work_on_loop(pool))  # type: ignore[no-any-return]
        shown = not nested and (hasattr(shell(), "kernel") if progress is None else progress)
        run = Run(pool, echo=not (nested or shown))
        with run.driver.interruptible():
            run.driver.open()
            if shown:
                Displayable.viewer(WorkProgress(run))
            else:
                run.driver.serve()
        return _finish(pool, run)

    async def work_async(self, handler: Handler, **options: Any) -> WorkResult:
        """Do what `work` does, with an async handler on the caller's event loop."""
        return await _work_on_loop(self._pool(handler, options))

    def start(self, handler: Handler, **options: Any) -> Run:
        """Start `work` in the background. `run["items"]` is what `work` would have returned."""
        return runs.run_in_background(self._pool(handler, options))

    def _pool(self, handler: Handler, options: dict[str, Any]) -> WorkerPool:
        pool = WorkerPool(self._storage, handler, WorkOptions.parse(options))
        pool.listeners = work_listeners
        return pool

    def retry(
        self,
        ids: int | Iterable[int] | None = None,
        *,
        tags: Tags = None,
        batch: object = None,
        restart: bool = False,
    ) -> list[int]:
        """Bring back these failed items, or all, with fresh attempts. Returns their ids.

        They keep their status, and so go on from their last step, unless `restart` is true.
        """
        if ids is not None:
            ids = list(map(inputs.item_id, ids if isinstance(ids, Iterable) else [ids]))
        return Ids(self._write(admin.retry, ids, self._storage.filter(tags, batch), restart))

    def pause(self) -> None:
        """Keep every worker, on any machine, from claiming another item until `resume`."""
        self._write(admin.set_paused, True, exclusive=True)

    def resume(self) -> None:
        self._write(admin.set_paused, False, exclusive=True)

    @property
    def paused(self) -> bool:
        return self._refreshed().paused

    @property
    def encrypted(self) -> bool:
        return self._refreshed().encryption.cipher is not None

    def purge(self, older_than: object) -> int:
        """Delete the items that finished this long ago, with their history. Returns how many."""
        return self._write(admin.purge, inputs.duration("`older_than`", older_than))

    def rotate(self, secret: str) -> None:
        """Encrypt everything again under a new secret. The old one then opens nothing."""
        storage, encryption = self._storage, Encryption.new(self.name, inputs.secret(secret))
        with storage.db.lock:
            self._write(admin.rotate, encryption, exclusive=True)
            storage.use_secret(secret)
        unobserved(storage.db.vacuum, "items", "history", "queue")

    def _refreshed(self) -> Storage:
        reports.refresh(self._storage)
        return self._storage

    def counts(self, tags: Tags = None, *, batch: object = None) -> dict[str, int]:
        """Return how many items are in each state."""
        return reports.counts(self._refreshed(), self._storage.where(tags, batch))

    def items(
        self,
        state: str | Iterable[str] | None = None,
        *,
        tags: Tags = None,
        batch: object = None,
        status: str | None = None,
        limit: int | None = None,
        offset: int = 0,
        reveal: bool = False,
    ) -> "pd.DataFrame":
        """Return a row for each item, by id. Encrypted values are masked without `reveal`."""
        where = reports.narrow(self._refreshed().where(tags, batch), state, status)
        return reports.frame(reports.item_table(self._storage, where, limit, offset, reveal))

    def export(
        self,
        path: str | os.PathLike[str],
        state: str | Iterable[str] | None = None,
        *,
        tags: Tags = None,
        batch: object = None,
        status: str | None = None,
        reveal: bool = False,
    ) -> int:
        """Write `items` to an .xlsx or .csv file, a column for each field. Returns how many."""
        where = reports.narrow(self._refreshed().where(tags, batch), state, status)
        return reports.export(self._storage, where, Path(path).expanduser(), reveal)

    def history(
        self,
        id: int | None = None,
        *,
        tags: Tags = None,
        batch: object = None,
        limit: int | None = None,
        reveal: bool = False,
    ) -> "pd.DataFrame":
        """Return the transitions of one item or of all, oldest first. `limit` keeps the latest."""
        where = self._refreshed().where(tags, batch)
        return reports.frame(reports.history_table(self._storage, where, id, limit, reveal))

    def report(
        self, by: str = "state", *, tags: Tags = None, batch: object = None
    ) -> "pd.DataFrame":
        """Return counts, and work times in seconds, by "state", "tag", "status" or "batch"."""
        return reports.report(self._refreshed(), self._storage.where(tags, batch), by)

    def forecast(
        self,
        until: object = None,
        *,
        tags: Tags = None,
        batch: object = None,
        workers: int | None = None,
        work_time: object = None,
        arrivals_per_hour: float | None = None,
    ) -> "pd.DataFrame":
        """Return one row that says when the queue will be empty and how many workers `until` needs.

        The last three keywords replace what was measured, to ask "what if".
        """
        import pandas as pd

        storage, rate = self._storage, arrivals_per_hour
        deadline = inputs.time_spec("`until`", until)
        if rate is not None and not (isinstance(rate, int | float) and rate >= 0):
            raise QueueError(f"`arrivals_per_hour` must be a number, 0 or more, not {rate!r}.")
        if workers is not None:
            workers = inputs.integer("`workers`", workers, 1)
        took = None if work_time is None else inputs.positive_duration("`work_time`", work_time)
        prediction = forecast.make(
            storage,
            storage.where(tags, batch),
            deadline and deadline.at(reports.refresh(storage)),
            workers=workers,
            work_time=took,
            arrivals=rate and rate / 3600,
        )
        return pd.DataFrame([asdict(prediction)])

    def close(self) -> None:
        """Let go of the connections. Using the queue again reopens them."""
        self._storage.db.close()
        self._storage.reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Queue {self.name!r} at {self._storage.db.address}>"


@dataclass(frozen=True)
class WorkProgress:
    """An opened run of workers, which the viewer is to serve while it shows their progress."""

    run: Run


async def _work_on_loop(pool: WorkerPool) -> WorkResult:
    try:
        run = await runs.run_on_loop(pool)
    except RunEnded as ended:
        run = ended.run
    return _finish(pool, run)


def _finish(pool: WorkerPool, run: Run) -> WorkResult:
    """Return the result, and warn of failed items or a pause, since neither raises an error."""
    worked = pool.result(run)
    if worked.failed or (worked.paused and worked.left):
        log.warning('queue "%s": %s.', pool.config.storage.name, worked.summary())
    return worked
