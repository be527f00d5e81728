"""Adding rows to a queue, whole or not at all. `add` runs inside `Ledger.write`."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

from flownb.queue.encryption import MASK
from flownb.queue.errors import DuplicateKey
from flownb.queue.rows import Rows, key_of
from flownb.queue.schema import HOLDS_KEY
from flownb.queue.storage import Storage

_KEYS_PER_QUERY = 500
_LARGE_CACHE_THRESHOLD = 50_000  # more than fit in the usual cache
_RECORD = """
insert into history (item, seq, time, event, actor, state, attempt, priority, status, line)
select id, seq, changed, event, actor, state, attempt, priority, status, line
from items where id between ? and ?
"""


def batch_ids(query: Callable[..., list[Any]], batch: str) -> range | None:
    """The ids of a batch, if it has been added."""
    for first, size in query("select first, size from batches where name = ?", [batch]):
        return range(first, first + size)
    return None


def add(now: float, storage: Storage, actor: int, rows: Rows, batch: str | None) -> range:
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
    columns = _columns(now, storage, rows, batch)
    columns |= {"id": ids, "changed": repeat(now), "added": repeat(now), "actor": repeat(actor)}
    if storage.encryption.cipher:
        columns["data"] = map(storage.encryption.seal, ids, repeat(b"data"), rows.data)
    db.insert("items", list(columns), zip(*columns.values(), strict=False))
    db.execute(_RECORD, [ids.start, last])
    return ids


def _columns(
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
    if twice := first_repeat(digests):
        number, other = twice[1], f"row {twice[0]}"
    elif taken := first_taken(storage, digests):
        number, other = digests.index(taken[0]), f"item {taken[1]}"
    else:
        return digests
    shown = MASK if storage.encryption.cipher else repr(key_of(rows.dicts[number], key))
    hint = " To load rows once however often the code runs, use `add_once`."
    raise DuplicateKey(
        f"row {number} (counting from 0; in a spreadsheet, add 2) has the key {shown}, and so has "
        f'{other}. In queue "{storage.name}" a key is unique among unfinished items. '
        "Nothing was added."
        f"{'' if twice or batch else hint}"
    )


def first_repeat(digests: Sequence[bytes]) -> tuple[int, int] | None:
    """The places of two that are equal."""
    places: dict[bytes, int] = {}
    for place, digest in enumerate(digests):
        if places.setdefault(digest, place) != place:
            return places[digest], place
    return None


def first_taken(storage: Storage, digests: Sequence[bytes]) -> tuple[bytes, int] | None:
    """One of these keys that an unfinished item has, with that item."""
    for start in range(0, len(digests), _KEYS_PER_QUERY):
        some = digests[start : start + _KEYS_PER_QUERY]
        marks = ",".join("?" * len(some))
        sql = f"select key, id from items where key in ({marks}) and {HOLDS_KEY} limit 1"
        for digest, item in storage.db.execute(sql, some):
            return digest, item
    return None
