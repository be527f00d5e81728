"""A forecast says when a queue will be empty, and how many workers a deadline needs.

The model is a fluid one: w workers clear w / work_time items a second while others arrive.
"""

import datetime as dt
import math
from dataclasses import dataclass

from flownb.queue import reports
from flownb.queue.schema import FINISHED, OPEN, UNFINISHED, in_state
from flownb.queue.storage import Storage, Where

SAMPLE_SIZE = 200  # the mean work time is that of this many of the latest items
ARRIVAL_WINDOW = 3600.0  # seconds over which arrivals are counted
MAX_HORIZON = 100 * 365 * 86400.0

_LATEST = """
select worked, moment, holder from items
where state = ? and worked > 0 and {} order by moment desc limit ?
"""
# The goal of each item that has a deadline. No arrivals count, as they come after it.
_DEADLINE_POSITIONS = f"""
select place, deadline, due, 0 from (
    select deadline, case when state = 'deferred' then moment else 0 end due,
        row_number() over (order by state <> 'locked', state = 'deferred', rank, id) place
    from items where {UNFINISHED} and {{}}
) places where deadline is not null
"""


@dataclass(frozen=True, slots=True)
class Forecast:
    backlog: int
    arrivals_per_hour: float
    work_time: float | None  # seconds for an item; None until one has been worked
    workers: int
    empty_at: dt.datetime | None  # None if unknown, or if items arrive faster than they are worked
    until: dt.datetime | None
    workers_needed: int | None  # for `until` and the items' own deadlines; None if none would do
    late: int  # items that will miss a deadline of their own
    on_time: bool | None  # None with no deadline, or nothing to judge by

    @property
    def alert(self) -> str:
        """The text says what will be missed and what would help. It is empty if nothing is late."""
        if self.on_time is not False:
            return ""
        problems = [f"{self.late:,} item(s) will miss their deadline"] if self.late else []
        if self.until and self.backlog and not (self.empty_at and self.empty_at <= self.until):
            expected = f" (expected {clock(self.empty_at)})" if self.empty_at else ""
            problems.append(
                f"{self.backlog:,} item(s) will not be done by {clock(self.until)}{expected}"
            )
        needed = self.workers_needed
        advice = f"It needs {needed:,} workers" if needed else "No number of workers is enough"
        return f"{', and '.join(problems)}. {advice}; it has {self.workers:,}."


def clock(moment: dt.datetime) -> str:
    local = moment.astimezone()
    return f"{local:%H:%M:%S}" if local.date() == dt.date.today() else f"{local:%Y-%m-%d %H:%M}"


def has_deadlines(storage: Storage, where: Where) -> bool:
    sql = "select 1 from {} and deadline is not null and {} limit 1"
    return any(storage.read(sql.format(in_state(storage.db, s), where[0]), where[1]) for s in OPEN)


def make(
    storage: Storage,
    where: Where,
    until: float | None,
    *,
    workers: int | None = None,
    min_workers: int = 1,
    work_time: float | None = None,
    arrivals: float | None = None,  # a second
) -> Forecast:
    now = reports.refresh(storage)
    condition, parameters = where
    # What is deferred past the deadline is not meant to be done by it.
    [(backlog, last_due)] = storage.read(
        "select count(*), max(case when state = 'deferred' then moment else 0 end) from items "
        f"where {UNFINISHED} and (state <> 'deferred' or moment <= ?) and {condition}",
        [math.inf if until is None else until, *parameters],
    )
    latest = [
        row
        for state in ("completed", "failed")
        for row in storage.read(_LATEST.format(condition), [state, *parameters, SAMPLE_SIZE])
    ]
    latest = sorted(latest, key=lambda row: -row[1])[:SAMPLE_SIZE]
    if work_time is None and latest:
        work_time = sum(row[0] for row in latest) / len(latest)
    workers = workers or max(min_workers, _workers(storage, where, latest[0][2] if latest else 0))
    arrivals = _arrivals(storage, where, now) if arrivals is None else arrivals

    # Each goal is a number of items, when they must be done, when the last can start, and arrivals.
    goals = [(backlog, until, last_due, arrivals)] if until is not None and backlog else []
    places = _DEADLINE_POSITIONS.format(condition)
    own = storage.read(places, parameters) if has_deadlines(storage, where) else []

    def finish(items: float, due: float, rate: float) -> float:
        if work_time is None:
            return now
        spare = workers / work_time - rate
        return max(now + items / spare, max(now, due) + work_time) if spare > 0 else math.inf

    def need(items: float, deadline: float, due: float, rate: float) -> float:
        if work_time is None or deadline < max(now, due) + work_time:
            return math.inf
        return work_time * (items / (deadline - now) + rate)

    late = sum(finish(items, due, rate) > deadline for items, deadline, due, rate in own)
    missed = late or any(finish(items, due, rate) > by for items, by, due, rate in goals)
    needed = max((need(*goal) for goal in goals + own), default=math.inf if backlog else 0)
    known = work_time is not None or not backlog
    empty = now if not backlog else finish(backlog, last_due, arrivals) if known else math.inf
    decided = missed or (known and (until is not None or own))
    return Forecast(
        backlog=backlog,
        arrivals_per_hour=arrivals * 3600,
        work_time=work_time,
        workers=workers,
        empty_at=_time(empty) if empty < now + MAX_HORIZON else None,
        until=None if until is None else _time(until),
        workers_needed=math.ceil(needed) if needed < math.inf else None,
        late=late,
        on_time=not missed if decided else None,
    )


def _time(moment: float) -> dt.datetime:
    return dt.datetime.fromtimestamp(moment, dt.UTC)


def _workers(storage: Storage, where: Where, last_holder: int) -> int:
    """Count the workers that hold an item now or, if none does, those of the last pool."""
    holders = f"select count(distinct holder) from items where state = 'locked' and {where[0]}"
    last_pool = """select count(distinct worker) from actors
        where crew <> '' and crew = (select crew from actors where id = ?)"""
    [(holding,)] = storage.read(holders, where[1])
    return int(holding or storage.read(last_pool, [last_holder])[0][0])


def _arrivals(storage: Storage, where: Where, now: float) -> float:
    """Return the items added per second while the queue was worked, less the largest load."""
    condition, parameters = where
    [(since,)] = storage.read(
        f"select min(started) from items where {FINISHED} and moment > ? and {condition}",
        [now - ARRIVAL_WINDOW, *parameters],
    )
    if since is None or since >= now:
        return 0.0
    since = max(since, now - ARRIVAL_WINDOW)
    [(added, biggest)] = storage.read(
        "select sum(size), max(size) from (select count(*) size from items "
        f"where added > ? and {condition} group by added) loads",
        [since, *parameters],
    )
    return float(added - biggest) / (now - since) if added else 0.0


def active_deadline(storage: Storage) -> float | None:
    """Return the earliest deadline that was given to the workers that hold items now."""
    sql = """select min(actors.deadline) from items join actors on actors.id = holder
        where state = 'locked'"""
    return storage.read(sql)[0][0]  # type: ignore[no-any-return]
