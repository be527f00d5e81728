"""A queue as tables: its items, their history, and counts with work times."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from flownb.db.cipher import Tampered
from flownb.db.database import Row
from flownb.engine.errors import suggest
from flownb.queue import intake, moves, values
from flownb.queue.errors import QueueError
from flownb.queue.filters import tags_of
from flownb.queue.ledger import Ledger, Where
from flownb.queue.schema import FINISHED, STATES
from flownb.queue.vault import MASK

if TYPE_CHECKING:
    import pandas as pd

Record = dict[str, Any]
DAMAGED = "[damaged]"
ITEM_COLUMNS = """id key state status priority tags batch attempt added due deadline started ended
    work_time worker host error result data""".split()
HISTORY_COLUMNS = """time item event state attempt status priority tags worker host account
    error""".split()
_TIMES = ("time", "added", "due", "deadline", "started", "ended")
_ITEMS = """
select page.id, null, state, status, priority, tags, batch, attempt, added,
    case when state = 'deferred' then moment end, page.deadline, started,
    case when state in ('completed', 'failed') then moment end,
    worked, worker, host, error, result, data
from (select * from items where {} order by id limit ? offset ?) page
    join lines on lines.id = line left join actors on actors.id = holder
order by page.id
"""
_HISTORY = """
select time, nullif(item, 0), event, state, attempt, status, priority, tags, worker, host,
    account, error
from history left join lines on lines.id = line left join actors on actors.id = actor
where {} order by time desc, item desc, seq desc limit ?
"""
_GROUPS = {"state": "state", "status": "status", "tag": "line", "batch": "line"}
_TOTALS = """
select {0} grouped, state, count(*) items, count(nullif(worked, 0)) timed, sum(worked) total,
    max(worked) longest
from items where {1} group by 1, 2
"""
_ALL = 2**62


def refresh(ledger: Ledger) -> float:
    """Bring deferrals and leases up to date, so that a report shows the present. Returns that."""
    return ledger.write(moves.catch_up, ledger, ledger.me())


def narrowed(where: Where, state: str | Iterable[str] | None, status: str | None) -> Where:
    condition, parameters = where
    if state is not None:
        states = [state] if isinstance(state, str) else list(state)
        for each in set(states).difference(STATES):
            hint = suggest(str(each), STATES) or f" The states are {', '.join(STATES)}."
            raise QueueError(f"there is no state {each!r}.{hint}")
        condition += f" and state in ({','.join('?' * len(states)) or 'null'})"
        parameters = [*parameters, *states]
    if status is not None:
        condition, parameters = f"{condition} and status = ?", [*parameters, values.status(status)]
    return condition, parameters


def _limit(limit: int | None) -> int:
    return _ALL if limit is None else values.whole("`limit`", limit, 0)


def _private(ledger: Ledger, item: int, field: str, stored: bytes | None, reveal: bool) -> Any:
    """One damaged item must not hide the others from an audit."""
    if stored is not None and ledger.vault.cipher and not reveal:
        return MASK
    try:
        value = ledger.vault.read(item, field.encode(), stored)
    except Tampered:
        return DAMAGED
    return value[0] if value and field == "error" else value


def items(
    ledger: Ledger, where: Where, limit: int | None, offset: int, reveal: bool
) -> list[Record]:
    page = [_limit(limit), values.whole("`offset`", offset, 0)]
    rows = ledger.read(_ITEMS.format(where[0]), [*where[1], *page])
    records = [dict(zip(ITEM_COLUMNS, row, strict=True)) for row in rows]
    for record in records:
        record["tags"] = list(tags_of(record["tags"]))
        for field in ("data", "result", "error"):
            record[field] = _private(ledger, record["id"], field, record[field], reveal)
        if key := ledger.settings.key:
            data = record["data"]
            record["key"] = intake.key_of(data, key) if isinstance(data, dict) else data
    return records


def history(
    ledger: Ledger, where: Where, item: int | None, limit: int | None, reveal: bool
) -> list[Record]:
    condition, parameters = where
    if parameters:  # by the tags that an item has now, so that its story comes whole
        condition = f"item in (select id from items where {condition})"
    if item is not None:
        condition, parameters = f"{condition} and item = ?", [*parameters, values.item_id(item)]
    rows = ledger.read(_HISTORY.format(condition), [*parameters, _limit(limit)])
    records = [dict(zip(HISTORY_COLUMNS, row, strict=True)) for row in reversed(rows)]
    for record in records:
        record["tags"] = list(tags_of(record["tags"] or "[]"))
        record["error"] = _private(ledger, record["item"], "error", record["error"], reveal)
    return records


def frame(records: list[Record], columns: Sequence[str]) -> "pd.DataFrame":
    import pandas as pd

    table: dict[str, Any] = {}
    for name in columns:
        cells = [record[name] for record in records]
        if name in _TIMES:
            micros = pd.array([cell and round(cell * 1e6) for cell in cells], "Int64")
            table[name] = pd.to_datetime(pd.Series(micros), unit="us", utc=True)
        elif name in ("key", "result", "data", "tags", "error"):
            table[name] = pd.Series(cells, dtype=object)  # as they went in, not as floats
        else:
            gaps = name in ("item", "attempt", "priority") and None in cells
            table[name] = pd.Series(cells, dtype="Int64" if gaps else None)
    return pd.DataFrame(table)


def counts(ledger: Ledger, where: Where) -> dict[str, int]:
    sql = f"select state, count(*) from items where {where[0]} group by state"
    return dict.fromkeys(STATES, 0) | dict(ledger.read(sql, where[1]))


def report(ledger: Ledger, where: Where, by: str) -> "pd.DataFrame":
    import pandas as pd

    if by not in _GROUPS:
        raise QueueError(f"a report is by {', '.join(_GROUPS)}, not {by!r}.{suggest(by, _GROUPS)}")
    sql = _TOTALS.format(_GROUPS[by], where[0])
    if _GROUPS[by] == "line":
        shown = "tags" if by == "tag" else "coalesce(batch, '')"
        sql = f"""select {shown}, state, items, timed, total, longest
            from ({sql}) totals join lines on lines.id = grouped"""
    groups: dict[str, list[Row]] = defaultdict(list)
    for group, *totals in ledger.read(sql, where[1]):
        for name in (tags_of(group) or [""]) if by == "tag" else [group]:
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


def throughput(ledger: Ledger, now: float, bars: int) -> tuple[float, list[int]]:
    """The seconds that a bar covers, and how many items ended in each, for up to the last hour."""
    recent = f"from items where {FINISHED} and moment > ?"
    [(first,)] = ledger.read(f"select min(moment) {recent}", [now - 3600])
    width = math.ceil(max(now - (first or now), 1) / bars)
    start = math.ceil(now / width) * width - width * bars  # so that a bar keeps its height
    sql = f"select floor((moment - ?) / ?), count(*) {recent} group by 1"
    ended: dict[int, int] = dict(ledger.read(sql, [float(start), float(width), start]))
    return width, [ended.get(bar, 0) for bar in range(bars)]
