"""Reports show a queue's items, history, counts and work times as tables or spreadsheets."""

import csv
import datetime as dt
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, product, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flownb.db.cipher import Tampered
from flownb.db.database import Row
from flownb.engine.errors import suggest
from flownb.flow.targets import LocalFileTarget
from flownb.queue import codec, inputs, transitions
from flownb.queue.encryption import MASK
from flownb.queue.errors import QueueError
from flownb.queue.inputs import key_bytes, key_of
from flownb.queue.schema import FINISHED, HOLDS_KEY, STATES, in_state
from flownb.queue.storage import Storage, Where, decode_tags

if TYPE_CHECKING:
    import pandas as pd

Table = dict[str, Sequence[Any]]
"""A table maps the name of each column to its cells."""
DAMAGED = "[damaged]"
TIMES = ("time", "added", "due", "deadline", "started", "ended")
_ITEM_COLUMNS = (
    "id key state status priority tags batch attempt added due deadline started ended work_time "
    "worker host error result data"
)
_RETRIABLE = f"""
    select id, key from items where {{}} and state = 'failed'
    and (key is null or key not in (select key from items where {HOLDS_KEY})) order by id
"""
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
MAX_EXCEL_ROWS, MAX_EXCEL_COLUMNS, MAX_EXCEL_TEXT = 1_048_575, 16_384, 32_767  # Excel's own limits
MAX_EXCEL_DIGITS = 15  # that a spreadsheet keeps of a number
_FORMULA_PREFIXES = tuple("=+-@\t\r")
_EPOCH = dt.datetime(1970, 1, 1)


def refresh(storage: Storage) -> float:
    """Bring deferrals and leases up to date, and return the database's time."""
    return storage.write(transitions.fire_timers, storage.process_actor())


def narrow(where: Where, state: str | Iterable[str] | None, status: str | None) -> Where:
    condition, parameters = where
    if state is not None:
        states = [state] if isinstance(state, str) else list(state)
        if unknown := set(states).difference(STATES):
            wrong = unknown.pop()
            hint = suggest(str(wrong), STATES) or f" The states are {', '.join(STATES)}."
            raise QueueError(f"there is no state {wrong!r}.{hint}")
        condition += f" and state in ({','.join('?' * len(states)) or 'null'})"
        parameters = [*parameters, *states]
    if status is not None:
        condition, parameters = f"{condition} and status = ?", [*parameters, inputs.status(status)]
    return condition, parameters


def with_key(storage: Storage, where: Where, typed: str) -> Where:
    """Narrow to a key as a person types it: its parts between commas, each text or a number."""
    columns = storage.settings.key
    parts = [part.strip() for part in typed.split(",", len(columns) - 1)]
    rows = (dict(zip(columns, each, strict=False)) for each in product(*map(_readings, parts)))
    digests = [storage.encryption.digest(key_bytes(row, columns)) for row in rows]
    return f"{where[0]} and key in ({','.join('?' * len(digests))})", [*where[1], *digests]


def _readings(text: str) -> list[object]:
    readings: list[object] = [text]
    for kind in (int, float, dt.datetime.fromisoformat):
        with suppress(ValueError):
            readings.append(kind(text))
    return readings


def retriable(storage: Storage, where: Where) -> list[int]:
    """Return the failed items that can come back together: the latest of each key that is free."""
    rows = storage.read(_RETRIABLE.format(where[0]), where[1])
    return sorted({key or item: item for item, key in rows}.values())


def item_table(
    storage: Storage, where: Where, limit: int | None, offset: int, reveal: bool
) -> Table:
    limit = _NO_LIMIT if limit is None else inputs.integer("`limit`", limit, 0)
    page = [limit, inputs.integer("`offset`", offset, 0)]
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
        parameters = [*parameters, inputs.integer("`limit`", limit, 0)]
    table = _table(_HISTORY_COLUMNS, storage.read(_HISTORY.format(condition), parameters))
    table["error"] = _decode_column(storage, table["item"], "error", table["error"], reveal)
    return table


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


def records(table: Table) -> list[dict[str, Any]]:
    """Return a table's rows, for a page that is shown without pandas."""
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
        members = (decode_tags(group) or [""]) if by == "tag" else [group]
        for name in members:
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
    """Return the seconds that a bar covers, and how many items ended in each, for up to an hour."""
    recent = f"from items where {FINISHED} and moment > ?"
    [(first,)] = storage.read(f"select min(moment) {recent}", [now - 3600])
    width = math.ceil(max(now - (first or now), 1) / bars)
    start = math.ceil(now / width) * width - width * bars  # so that a bar keeps its height
    sql = f"select floor((moment - ?) / ?), count(*) {recent} group by 1"
    ended: dict[int, int] = dict(storage.read(sql, [float(start), float(width), start]))
    return width, [ended.get(bar, 0) for bar in range(bars)]


def export(storage: Storage, where: Where, path: Path, reveal: bool) -> int:
    """Write the items to a spreadsheet in which text stays text and numbers stay exact."""
    size, suffix = sum(counts(storage, where).values()), path.suffix.lower()
    if suffix not in (".csv", ".xlsx"):
        raise QueueError(f"cannot tell a format from {path}. End it in .xlsx or .csv.")
    if suffix == ".xlsx" and size > MAX_EXCEL_ROWS:
        raise _too_big(f"{size:,} items", MAX_EXCEL_ROWS)
    table = item_table(storage, where, None, 0, reveal)
    columns = _flatten(table)
    rows = chain([tuple(columns)], zip(*columns.values(), strict=True))
    if suffix == ".csv":
        # Excel takes a file for UTF-8 only if it starts with the mark.
        with LocalFileTarget(path).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows(map(_escape_formulas, rows))
    elif len(columns) > MAX_EXCEL_COLUMNS:
        raise _too_big(f"{len(columns):,} columns", MAX_EXCEL_COLUMNS)
    else:
        with LocalFileTarget(path).open("wb") as file:
            _write_workbook(file, list(columns), rows)
    return len(table["id"])


def _too_big(what: str, limit: int) -> QueueError:
    return QueueError(f"Excel cannot hold {what}; its most is {limit:,}. Export to .csv instead.")


def _flatten(table: Table) -> dict[str, Iterable[Any]]:
    """Give each field of the data and of the results a column of its own."""
    columns: dict[str, Iterable[Any]] = {}
    for name, cells in table.items():
        if name in TIMES:
            columns[f"{name} (UTC)"] = map(_spreadsheet_time, cells)
        elif name == "tags":
            columns[name] = map("; ".join, cells)
        elif name in ("data", "result"):
            dicts = [cell if type(cell) is dict else {} for cell in cells]
            for field in dict.fromkeys(chain.from_iterable(dicts)):
                columns[f"{name}.{field}"] = map(_cell, map(dict.get, dicts, repeat(field)))
            if set(map(type, cells)) - {dict, type(None)}:
                columns[name] = (None if type(cell) is dict else _cell(cell) for cell in cells)
        else:
            columns[name] = map(_cell, cells)
    return columns


def _spreadsheet_time(moment: float | None) -> dt.datetime | None:
    return None if moment is None else _EPOCH + dt.timedelta(0, int(moment))


def _cell(value: Any) -> Any:
    """Convert to None, text, or a number, boolean or date that a spreadsheet keeps exact."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, dt.date) and value.year > 1900 and not getattr(value, "tzinfo", None):
        return value
    if isinstance(value, Decimal) and value.is_finite() and len(str(value)) <= MAX_EXCEL_DIGITS:
        return value
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    value = codec.plain(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return str(value) if type(value) is int and abs(value) >= 10**MAX_EXCEL_DIGITS else value


def _escape_formulas(row: Sequence[Any]) -> list[Any]:
    """Put a quote before text that looks like a formula, as CSV has no other way to mark it."""
    return [
        f"'{cell}" if type(cell) is str and cell.startswith(_FORMULA_PREFIXES) else cell
        for cell in row
    ]


def _write_workbook(file: Any, names: list[str], rows: Iterable[Sequence[Any]]) -> None:
    from xlsxwriter import Workbook

    with Workbook(file, {"constant_memory": True, "use_zip64": True}) as book:
        sheet = book.add_worksheet("items")
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(names) - 1, 18)
        day, moment = (book.add_format({"num_format": f"yyyy-mm-dd{t}"}) for t in ("", " hh:mm:ss"))
        for row_number, row in enumerate(rows):
            for column, cell in enumerate(row):
                if cell is None or cell == "":
                    continue
                if type(cell) is str:
                    # An older xlsxwriter takes such text for its own XML, unless it is in parts.
                    is_like_xml = cell.startswith("<r>") and cell.endswith("</r>")
                    write = sheet.write_rich_string if is_like_xml else sheet.write_string
                    parts = (cell[0], cell[1], cell[2:]) if is_like_xml else (cell,)
                    if write(row_number, column, *parts):
                        what = f"the text in {names[column]} of item {row[0]}"
                        raise _too_big(what, MAX_EXCEL_TEXT)
                elif isinstance(cell, dt.date):
                    style = moment if isinstance(cell, dt.datetime) else day
                    sheet.write_datetime(row_number, column, cell, style)
                else:
                    sheet.write(row_number, column, cell)
