"""A queue as tables: its items, their history, and counts with work times."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from flownb.db.cipher import Tampered
from flownb.db.database import Row
from flownb.engine.errors import suggest
from flownb.queue import inputs, transitions
from flownb.queue.encryption import MASK
from flownb.queue.errors import QueueError
from flownb.queue.filters import decode_tags
from flownb.queue.rows import key_of
from flownb.queue.schema import FINISHED, STATES, in_state
from flownb.queue.storage import Storage, Where

if TYPE_CHECKING:
    import pandas as pd

Table = dict[str, Sequence[Any]]
"""Columns by name."""
DAMAGED = "[damaged]"
TIMES = ("time", "added", "due", "deadline", "started", "ended")
_ITEM_COLUMNS = (
    "id key state status priority tags batch attempt added due deadline started ended work_time "
    "worker host error result data"
)
_ITEMS = """
select page.id, null, state, status, priority, tags, batch, attempt, added,
    case when state = 'deferred' then moment end, page.deadline, started,
    case when state in ('completed', 'failed') then moment end,
    worked, worker, host, error, result, data
from (select * from items where {} order by id limit ? offset ?) page
    join lines on lines.id = line left join actors on actors.id = holder
order by page.id
"""
_HISTORY_COLUMNS = "time item event state attempt status priority tags worker host account error"
_HISTORY = """
select time, nullif(item, 0), event, state, attempt, status, priority, coalesce(tags, '[]'),
    worker, host, account, error
from (select * from history where {}) page
    left join lines on lines.id = line left join actors on actors.id = actor
order by time, item, seq
"""
_GROUPS = {"state": "state", "status": "status", "tag": "line", "batch": "line"}
_TOTALS = """
select {0} grouped, state, count(*) items, count(nullif(worked, 0)) timed, sum(worked) total,
    max(worked) longest
from items where {1} group by 1, 2
"""
_NO_LIMIT = 2**62


def refresh(storage: Storage) -> float:
    """Bring deferrals and leases up to date, so that a report shows the present. Returns that."""
    return storage.write(transitions.fire_timers, storage, storage.process_actor())


def narrow(where: Where, state: str | Iterable[str] | None, status: str | None) -> Where:
    condition, parameters = where
    if state is not None:
        states = [state] if isinstance(state, str) else list(state)
        for each in set(states).difference(STATES):
            hint = suggest(str(each), STATES) or f" The states are {', '.join(STATES)}."
            raise QueueError(f"there is no state {each!r}.{hint}")
        condition += f" and state in ({','.join('?' * len(states)) or 'null'})"
        parameters = [*parameters, *states]
    if status is not None:
        condition, parameters = f"{condition} and status = ?", [*parameters, inputs.status(status)]
    return condition, parameters


def item_table(
    storage: Storage, where: Where, limit: int | None, offset: int, reveal: bool
) -> Table:
    page = [_NO_LIMIT if limit is None else _limit(limit), inputs.integer("`offset`", offset, 0)]
    table = _table(_ITEM_COLUMNS, storage.read(_ITEMS.format(where[0]), [*where[1], *page]))
    for field in ("data", "result", "error"):
        table[field] = _decode_column(storage, table["id"], field, table[field], reveal)
    if key := storage.settings.key:
        table["key"] = [key_of(row, key) if type(row) is dict else row for row in table["data"]]
    return table


def history_table(
    storage: Storage, where: Where, item: int | None, limit: int | None, reveal: bool
) -> Table:
    condition, parameters = where
    if parameters:  # by the tags that an item has now, so that its story comes whole
        condition = f"item in (select id from items where {condition})"
    if item is not None:
        condition, parameters = f"{condition} and item = ?", [*parameters, inputs.item_id(item)]
    if limit is not None:
        condition += " order by time desc, item desc, seq desc limit ?"
        parameters = [*parameters, _limit(limit)]
    table = _table(_HISTORY_COLUMNS, storage.read(_HISTORY.format(condition), parameters))
    table["error"] = _decode_column(storage, table["item"], "error", table["error"], reveal)
    return table


def _limit(limit: int) -> int:
    return inputs.integer("`limit`", limit, 0)


def _table(names: str, rows: list[Row]) -> Table:
    table: Table = {name: [row[n] for row in rows] for n, name in enumerate(names.split())}
    rows.clear()  # before the decoding, which needs as much memory again
    table["tags"] = list(map(list, map(decode_tags, table["tags"])))
    return table


def _decode_column(
    storage: Storage, ids: Sequence[int], field: str, column: Sequence[bytes | None], reveal: bool
) -> list[Any]:
    encryption, name = storage.encryption, field.encode()
    if encryption.cipher and not reveal:
        return [None if stored is None else MASK for stored in column]

    def read(item: int, stored: bytes) -> Any:
        try:
            value = encryption.read(item, name, stored)
        except Tampered:  # one damaged item must not hide the others from an audit
            return DAMAGED
        return value[0] if field == "error" and value else value

    pairs = zip(ids, column, strict=True)
    return [None if stored is None else read(item, stored) for item, stored in pairs]


def items(*arguments: Any) -> list[dict[str, Any]]:
    """The same by row, as is `history`, for a page that is shown without pandas."""
    return _records(item_table(*arguments))


def history(*arguments: Any) -> list[dict[str, Any]]:
    return _records(history_table(*arguments))


def _records(table: Table) -> list[dict[str, Any]]:
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def frame(table: Table) -> "pd.DataFrame":
    import pandas as pd

    def series(name: str, cells: Any) -> Any:
        if name in TIMES:
            micros = (pd.Series(cells, dtype=float) * 1e6).round().astype("Int64")
            return pd.to_datetime(micros, unit="us", utc=True)
        if name in ("key", "result", "data", "tags", "error"):
            return pd.Series(cells, dtype=object)  # as they went in, not as floats
        gaps = name in ("item", "attempt", "priority") and None in cells
        return pd.Series(cells, dtype="Int64" if gaps else None)

    return pd.DataFrame({name: series(name, cells) for name, cells in table.items()}, copy=False)


def counts(storage: Storage, where: Where, states: Sequence[str] = STATES) -> dict[str, int]:
    each = (f"(select count(*) from {in_state(storage.db, s)} and {where[0]})" for s in states)
    [row] = storage.read(f"select {', '.join(each)}", where[1] * len(states))
    return dict(zip(states, row, strict=True))


def report(storage: Storage, where: Where, by: str) -> "pd.DataFrame":
    import pandas as pd

    if by not in _GROUPS:
        raise QueueError(f"a report is by {', '.join(_GROUPS)}, not {by!r}.{suggest(by, _GROUPS)}")
    sql = _TOTALS.format(_GROUPS[by], where[0])
    if _GROUPS[by] == "line":
        shown = "tags" if by == "tag" else "coalesce(batch, '')"
        sql = f"""select {shown}, state, items, timed, total, longest
            from ({sql}) totals join lines on lines.id = grouped"""
    groups: dict[str, list[Row]] = defaultdict(list)
    for group, *totals in storage.read(sql, where[1]):
        for name in (decode_tags(group) or [""]) if by == "tag" else [group]:
            groups[name].append(tuple(totals))
    names = STATES if by == "state" else sorted(groups)
    columns = ["items", *STATES, "work_total", "work_mean", "work_max"]
    table = pd.DataFrame([_sums(groups[name]) for name in names], pd.Index(names, name=by), columns)
    return table.drop(columns=list(STATES)) if by == "state" else table


def _sums(rows: list[Row]) -> list[float]:
    states = [sum(row[1] for row in rows if row[0] == state) for state in STATES]
    ended = [row for row in rows if row[0] in ("completed", "failed")]
    times = [math.nan, math.nan]
    if timed := sum(row[2] for row in ended):
        times = [sum(row[3] for row in ended) / timed, max(row[4] for row in ended)]
    return [sum(states), *states, sum((row[3] for row in rows), 0.0), *times]


def throughput(storage: Storage, now: float, bars: int) -> tuple[float, list[int]]:
    """The seconds that a bar covers, and how many items ended in each, for up to the last hour."""
    recent = f"from items where {FINISHED} and moment > ?"
    [(first,)] = storage.read(f"select min(moment) {recent}", [now - 3600])
    width = math.ceil(max(now - (first or now), 1) / bars)
    start = math.ceil(now / width) * width - width * bars  # so that a bar keeps its height
    sql = f"select floor((moment - ?) / ?), count(*) {recent} group by 1"
    ended: dict[int, int] = dict(storage.read(sql, [float(start), float(width), start]))
    return width, [ended.get(bar, 0) for bar in range(bars)]
