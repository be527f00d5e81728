"""These functions change an item's state. Those that take `now` run inside `Storage.write`.

pending ⇄ deferred        A claim gives the item a random token, kept in `items.hold`. A
   ⇅    ↗                 holder's change counts only while the item still has that token
 locked → completed       and the lease has not run out.
        → failed
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from random import SystemRandom
from typing import Any, Literal

from flownb.db.database import Row
from flownb.queue import codec
from flownb.queue.encryption import Encryption
from flownb.queue.errors import DuplicateKey, LeaseLost, QueueError
from flownb.queue.inputs import Rows, TimeSpec, key_of
from flownb.queue.schema import FIRST_IN_LINES, HOLDS_KEY, NEXT_SEQ
from flownb.queue.storage import Filter, Storage, decode_tags, random_token

BUSINESS, SYSTEM = "Business Exception", "System Exception"
FAILURE_TAGS = frozenset({BUSINESS, SYSTEM})
MAX_BACKOFF = 300.0  # unless the first is longer
MIN_CANDIDATES = 64

# A claim reads only the first four. The rest are read for whoever asks for them.
ID, ATTEMPT, DATA, FAILED, STATE, STATUS, PRIORITY, DEADLINE, RESULT, ERROR = range(10)
BATCH, TAGS, TOKEN, MOMENT, ADDED, WORKED = range(10, 16)
ITEM = """
select id, attempt, data, failed, state, status, priority, deadline, result, error,
    (select batch from lines where id = line), (select tags from lines where id = line),
    hold, moment, added, worked
from items where id = ?
"""
_PENDING = "select id, attempt + 1, data, failed from items where state = 'pending'"
_IN_ORDER = "moment = 0 order by rank, id"
_FIRST = f"{_PENDING} and {_IN_ORDER} limit ? {{skip_locked}}"
_IF_PENDING = _PENDING + " and id = ? and line = ? {skip_locked}"
_FRONT = f"select id, line from items where state = 'pending' and {_IN_ORDER} limit ?"
_CLAIMING = f"""
items set {NEXT_SEQ}, state = 'locked', event = 'claimed', attempt = attempt + 1,
    started = coalesce(started, ?), moment = ?, actor = ?, holder = ?, hold = ?
"""
_CLAIM = f"{{update}} {_CLAIMING} where id = ?"
_CLAIM_IF_CURRENT = f"""
update {_CLAIMING}
where id = (select id from items where state = 'pending' and {_IN_ORDER} limit 1 {{skip_locked}})
    and (select revision from queue where paused = 0) = ?
    and not exists (select 1 from items where state = 'deferred' and moment <= ?)
    and not exists (select 1 from items where state = 'locked' and moment <= ?)
returning id, attempt, data, failed
"""
_COMPLETION = f"""
items set {NEXT_SEQ}, state = 'completed', event = 'completed',
    moment = ?, result = ?, worked = worked + ?, actor = holder, error = null
where id = ? and hold = ? and state = 'locked' and moment > ?
"""
_COMPLETE = "{update}" + _COMPLETION
_COMPLETE_IF_CURRENT = f"update {_COMPLETION} and (select revision from queue) = ?"
_MARK_DUE = f"""
update items set {NEXT_SEQ}, state = 'pending', event = 'due', moment = 0, actor = ?
where id in (select id from items where state = 'deferred' and moment <= ? {{skip_locked}})
"""
_EXPIRED = "select id, holder from items where state = 'locked' and moment <= ? {skip_locked}"
_KEYS_PER_QUERY = 500
_LARGE_CACHE_THRESHOLD = 50_000  # more than fit in the usual cache
_RECORD_ADDED = """
insert into history (item, seq, time, event, actor, state, attempt, priority, status, line)
select id, seq, changed, event, actor, state, attempt, priority, status, line
from items where id between ? and ?
"""


@dataclass(slots=True)
class Change:
    """A requested change to one item, which `apply` carries out."""

    kind: Literal["update", "complete", "fail", "expire", "defer", "release"]
    columns: dict[str, Any] = field(default_factory=dict)  # data, result and error not yet sealed
    tags: frozenset[str] | None = None  # in place of all that it has
    add: frozenset[str] = frozenset()
    remove: frozenset[str] = frozenset()
    retry: bool = False
    until: TimeSpec | None = None
    worked: float = 0.0


Claim = tuple[int, list[Row], Encryption]
"""A claim is a token, the items, and their cipher, which outlasts a rotation of the secret."""


def batch_ids(query: Callable[..., list[Any]], batch: str) -> range | None:
    """Return the ids of a batch, if it has been added."""
    found = query("select first, first + size from batches where name = ?", [batch])
    return range(*found[0]) if found else None


def add(now: float, storage: Storage, actor: int, rows: Rows, batch: str | None) -> range:
    """Insert all the rows or none, and return their ids."""
    db, size = storage.db, rows.size
    storage.order_changed()
    if batch is not None and (earlier := batch_ids(db.execute, batch)) is not None:
        return earlier
    [(last,)] = db.execute("update queue set last_item = last_item + ? returning last_item", [size])
    ids = range(last - size + 1, last + 1)
    if batch is not None:
        db.execute("insert into batches values (?, ?, ?)", [batch, ids.start, size])
    if storage.settings.key and size > _LARGE_CACHE_THRESHOLD:
        db.enlarge_cache()
    columns = _new_columns(now, storage, rows, batch)
    columns |= {"id": ids, "changed": repeat(now), "added": repeat(now), "actor": repeat(actor)}
    if storage.encryption.cipher:
        columns["data"] = map(storage.encryption.seal, ids, repeat(b"data"), rows.data)
    db.insert("items", list(columns), zip(*columns.values(), strict=False))
    db.execute(_RECORD_ADDED, [ids.start, last])
    return ids


def _new_columns(
    now: float, storage: Storage, rows: Rows, batch: str | None
) -> dict[str, Iterable[Any]]:
    options, settings = rows.options, storage.settings
    columns: dict[str, Iterable[Any]] = {"data": rows.data}
    if settings.key:
        columns["key"] = _unique_keys(storage, rows, batch)
    if "status" in options:
        columns["status"] = options["status"]
    if "priority" in options or settings.ageing:
        columns["priority"] = priorities = options.get("priority") or [0] * rows.size
        columns["rank"] = map(settings.rank, priorities, repeat(now))
    if "tags" in options or batch is not None:
        tags = options.get("tags") or [frozenset()] * rows.size
        lines = storage.lines((batch, each) for each in dict.fromkeys(tags))
        columns["line"] = [lines[batch, each] for each in tags]
    if "not_before" in options:
        due = [when.at(now) if when else now for when in options["not_before"]]
        columns["state"] = ["deferred" if moment > now else "pending" for moment in due]
        columns["moment"] = [moment if moment > now else 0 for moment in due]
    if "deadline" in options:
        columns["deadline"] = [when and when.at(now) for when in options["deadline"]]
    return columns


def _unique_keys(storage: Storage, rows: Rows, batch: str | None) -> list[bytes]:
    key = storage.settings.key
    digests = list(map(storage.encryption.digest, rows.keys(key)))
    if not (clash := first_clash(storage, digests)):
        return digests
    number, earlier, holder = clash
    other = f"item {holder}" if holder else f"row {earlier}"
    shown = storage.encryption.shown(repr(key_of(rows.dicts[number], key)))
    hint = " To load rows once however often the code runs, use `add_once`."
    raise DuplicateKey(
        f"row {number} (counting from 0; in a spreadsheet, add 2) has the key {shown}, and so has "
        f'{other}. In queue "{storage.name}" a key is unique among unfinished items. '
        f"Nothing was added.{hint if holder and not batch else ''}"
    )


def first_clash(storage: Storage, keys: Sequence[bytes]) -> tuple[int, int, int] | None:
    """Find one of these digests that occurs twice, or that an unfinished item has.

    Returns its position, the position where it first occurs, and that item's id or else 0.
    """
    positions: dict[bytes, int] = {}
    for position, key in enumerate(keys):
        if positions.setdefault(key, position) != position:
            return position, positions[key], 0
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        some = keys[start : start + _KEYS_PER_QUERY]
        marks = ",".join("?" * len(some))
        sql = f"select key, id from items where key in ({marks}) and {HOLDS_KEY} limit 1"
        for key, holder in storage.db.execute(sql, some):
            return positions[key], positions[key], holder
    return None


def claim(
    now: float, storage: Storage, actor: int, item_filter: Filter | None, limit: int
) -> Claim:
    """Lock the first items that are due."""
    fire_timers(now, storage, actor)
    if storage.paused or not limit:
        rows = []
    elif item_filter:
        rows = _first_matching(storage, item_filter, limit)
    else:
        rows = storage.db.execute(_FIRST, (limit,))
    if not rows:
        return 0, rows, storage.encryption
    if limit > 1:
        # An item that was tried before goes alone, or one that kills its worker would use up
        # the attempts of its whole batch.
        tried = [row[ATTEMPT] > 1 for row in rows]
        if True in tried:
            rows = rows[: tried.index(True) or 1]
    token = random_token()
    shared = (now, now, now + storage.settings.lease, actor, actor, token)
    storage.db.execute_many(_CLAIM, [(*shared, row[ID]) for row in rows])
    return token, rows, storage.encryption


def claim_first(now: float, storage: Storage, actor: int) -> Claim:
    """Lock one item in `Storage.autocommit`, unless a timer is due or the settings have changed."""
    token, expiry = random_token(), now + storage.settings.lease
    values = (now, now, expiry, actor, actor, token, storage.revision, now, now)
    return token, storage.db.execute(_CLAIM_IF_CURRENT, values), storage.encryption


def _first_matching(storage: Storage, item_filter: Filter, limit: int) -> list[Row]:
    current = item_filter.order_version == storage.order_version
    if current and (rows := _take_candidates(storage, item_filter, limit)):
        return rows
    db = storage.db
    lines = item_filter.matching_lines(db.execute, storage.last_line)
    item_filter.order_version, size = storage.order_version, max(MIN_CANDIDATES, limit)
    if len(lines) > MIN_CANDIDATES:
        # A filter that matches many lines usually finds its items near the front. If it does not,
        # querying every line is slow, and the answer must last for many claims.
        front = db.execute(_FRONT, (4 * size,))
        item_filter.candidates = [row for row in front if item_filter.has(row[1])]
        if rows := _take_candidates(storage, item_filter, limit):
            return rows
        size = max(size, len(lines) // 8)
    while True:
        found = db.execute(FIRST_IN_LINES[db.kind], (db.int_array(lines), size, size))
        item_filter.candidates, exhausted = found, len(found) < size
        if (rows := _take_candidates(storage, item_filter, limit)) or exhausted:
            return rows
        size *= 2  # others are claiming all of these at this moment


def _take_candidates(storage: Storage, item_filter: Filter, limit: int) -> list[Row]:
    rows: list[Row] = []
    gone = 0
    for candidate in item_filter.candidates:
        rows += storage.db.execute(_IF_PENDING, candidate)
        gone += not rows
        if len(rows) == limit:
            break
    # What is taken now is dropped only next time, since this transaction may yet be undone.
    del item_filter.candidates[:gone]
    return rows


def complete_all(
    now: float, storage: Storage, token: int, done: Sequence[tuple[int, bytes | None, float]]
) -> int:
    """Complete items on their first attempt, unread. Returns how many were still held."""
    if storage.encryption.cipher:
        seal = storage.encryption.seal
        done = [
            (item, result and seal(item, b"result", result), took) for item, result, took in done
        ]
    rows = [(now, now, result, took, item, token, now) for item, result, took in done]
    return storage.db.execute_many(_COMPLETE, rows)


def complete_one(
    now: float, storage: Storage, token: int, item: int, result: bytes | None, took: float
) -> int:
    """Complete one such item in `Storage.autocommit`, unless the settings have changed."""
    sealed = result and storage.encryption.seal(item, b"result", result)
    row = (now, now, sealed, took, item, token, now, storage.revision)
    return storage.db.execute_many(_COMPLETE_IF_CURRENT, (row,))


def renew(now: float, storage: Storage, token: int) -> bool:
    """Extend a claim's lease. Returns false if it has run out."""
    sql = """update items set moment = ? where state = 'locked' and moment > ? and hold = ?
        returning hold"""
    return bool(storage.db.execute(sql, [now + storage.settings.lease, now, token]))


def fire_timers(now: float, storage: Storage, actor: int) -> float:
    """Make due items pending, and reclaim those whose lease has run out. Returns `now`."""
    if storage.next_due is not None and storage.next_due <= now:
        storage.db.execute(_MARK_DUE, (now, actor, now))
        storage.order_changed()
    if storage.next_expiry is not None and storage.next_expiry <= now:
        for item, holder in storage.db.execute(_EXPIRED, (now,)):
            row = _lock_item(storage, item)
            _write_change(now, storage, holder, row, _abandoned("its lease ran out"))
    return now


def recover(storage: Storage, stopped_pool: str | None = None) -> bool:
    """Reclaim the items of dead processes on this machine, and return whether there were any.

    Each item loses an attempt, unless its worker belonged to `stopped_pool`.
    """

    def reclaim(now: float, storage: Storage, orphans: list[Row]) -> None:
        died = _abandoned("its worker died")
        for item, token, holder, _, pool_id in orphans:
            row = _lock_item(storage, item)
            if (row[STATE], row[TOKEN]) == ("locked", token):
                change = Change("release") if pool_id == stopped_pool else died
                _write_change(now, storage, holder, row, change)

    if orphans := storage.orphans():
        storage.write(reclaim, orphans)
    return bool(orphans)


def _abandoned(why: str) -> Change:
    return Change("expire", {"error": codec.encode([f"Abandoned: {why}", ""])}, retry=True)


def apply(now: float, storage: Storage, actor: int, item: int, token: int, change: Change) -> Row:
    """Make a change for the item's holder or, with no token, for an operator."""
    row = _lock_item(storage, item)
    name, state = f'item {item} of queue "{storage.name}"', row[STATE]
    if token and not (state == "locked" and row[TOKEN] == token and row[MOMENT] > now):
        raise LeaseLost(
            f"the lease on {name} ran out, so another worker may have it. Nothing was changed. "
            "Leave the item; for long work, use `work`, `item.renew()` or a longer `lease`."
        )
    if not token and (change.kind != "update" or "data" in change.columns):
        if state == "locked":
            raise LeaseLost(f"{name} is held by a worker, and only that one can {change.kind} it.")
        if state == "completed" or (state == "failed" and change.kind != "update"):
            hint = " `retry` brings it back." if state == "failed" else ""
            raise QueueError(f"cannot {change.kind} {name}: it has already {state}.{hint}")
    _write_change(now, storage, actor, row, change, held=bool(token))
    return storage.db.execute(ITEM, (item,))[0]


def look_up(storage: Storage, item: int) -> Row:
    """Read an item's row, outside a `write`."""
    if rows := storage.read(ITEM, [item]):
        return rows[0]
    raise storage.no_item(item)


def _lock_item(storage: Storage, item: int) -> Row:
    # Lock first and read afterwards: a row that was waited for may name a line that is newer
    # than the waiting statement's view of the other tables.
    if not storage.db.execute("select 1 from items where id = ? {for_update}", (item,)):
        raise storage.no_item(item)
    return storage.db.execute(ITEM, (item,))[0]


def _write_change(
    now: float, storage: Storage, actor: int, row: Row, change: Change, held: bool = False
) -> None:
    before = frozenset(decode_tags(row[TAGS]))
    columns, tags = _next_state(now, storage, row, change, before, held)
    columns |= change.columns
    for name in ("data", "result", "error"):
        if columns.get(name) is not None:
            columns[name] = storage.encryption.seal(row[ID], name.encode(), columns[name])
    if columns.get("deadline") is not None:
        columns["deadline"] = columns["deadline"].at(now)
    if "priority" in columns:
        columns["rank"] = storage.settings.rank(columns["priority"], row[ADDED])
    if columns.get("state", row[STATE]) == "pending":
        storage.order_changed()
    if tags != before:
        [columns["line"]] = storage.lines([(row[BATCH], tags)]).values()
    columns |= {"actor": actor, "worked": row[WORKED] + change.worked}
    assignments = ", ".join(f"{name} = ?" for name in columns)
    sql = f"update items set {NEXT_SEQ}, {assignments} where id = ?"
    storage.db.execute(sql, [now, *columns.values(), row[ID]])


def _next_state(
    now: float, storage: Storage, row: Row, change: Change, tags: frozenset[str], held: bool
) -> tuple[dict[str, Any], frozenset[str]]:
    settings, attempt = storage.settings, row[ATTEMPT]
    tags = ((tags if change.tags is None else change.tags) | change.add) - change.remove
    if change.kind == "update":
        return {"event": "updated"} | ({"moment": now + settings.lease} if held else {}), tags
    if change.kind == "complete":
        ending = {"event": "completed", "state": "completed", "moment": now, "error": None}
        return ending, tags - (FAILURE_TAGS - change.add)
    if change.kind in ("defer", "release"):
        # Handing an item back is no failure, so the attempt does not count.
        event = "deferred" if change.until else "released"
        due = change.until.at(now) if change.until else now
        refund = {"attempt": attempt - (row[STATE] == "locked"), "failed": None}
        return {"event": event, **refund, **_scheduled(now, due)}, tags
    tags = (tags - FAILURE_TAGS) | {SYSTEM if change.retry or SYSTEM in change.add else BUSINESS}
    if not change.retry or attempt >= settings.max_attempts:
        return {"event": "failed", "state": "failed", "moment": now, "failed": now}, tags
    if change.kind == "expire":  # it has waited long enough
        return {"event": "expired", "failed": now, **_scheduled(now, now)}, tags
    max_delay = max(settings.backoff, MAX_BACKOFF)
    delay = min(settings.backoff * 2 ** min(max(attempt - 1, 0), 30), max_delay)
    due = now + delay * SystemRandom().uniform(0.5, 1)
    return {"event": "retrying", "failed": now, **_scheduled(now, due)}, tags


def _scheduled(now: float, due: float) -> dict[str, Any]:
    return {"state": "deferred", "moment": due} if due > now else {"state": "pending", "moment": 0}
