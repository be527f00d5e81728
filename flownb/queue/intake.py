"""Rows on their way into a queue: all are checked first, then added whole or not at all."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

from flownb.engine.errors import suggest
from flownb.queue import codec, values
from flownb.queue.errors import DuplicateKey, QueueError
from flownb.queue.ledger import Ledger
from flownb.queue.schema import KEYED
from flownb.queue.vault import MASK

LARGEST_ITEM = 1_000_000  # bytes of JSON, for an item's data and for its result
_KEYS_AT_ONCE = 500
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "priority": values.priority,
    "tags": values.tags,
    "status": values.status,
    "not_before": partial(values.when, "`not_before`"),
    "deadline": partial(values.when, "a deadline"),
}
_RECORD = """
insert into history (item, seq, time, event, actor, state, attempt, priority, status, line)
select id, seq, changed, event, actor, state, attempt, priority, status, line
from items where id between ? and ?
"""


@dataclass(slots=True)
class Load:
    rows: Sequence[dict[Any, Any]]
    data: list[bytes]
    options: dict[str, list[Any]]  # a value for each row; absent where all have the default


def check_options(names: Iterable[str]) -> None:
    for name in set(names).difference(_CHECKS):
        raise QueueError(f"`add` has no option `{name}`.{suggest(name, _CHECKS)}")


def prepare(given: Any, options: Mapping[str, Any]) -> Load:
    rows = _rows(given)
    data = codec.encode_flat(rows)
    if data is None or max(map(len, data)) > LARGEST_ITEM:
        data = [_encode_row(f"row {number}", row) for number, row in enumerate(rows)]
    each = {
        name: _for_each_row(name, value, rows, given)
        for name, value in options.items()
        if value is not None
    }
    return Load(rows, data, each)


def _is_pandas(value: object, kind: str) -> bool:
    return "pandas" in sys.modules and isinstance(value, getattr(sys.modules["pandas"], kind))


def _rows(given: Any) -> list[dict[Any, Any]]:
    if _is_pandas(given, "DataFrame"):
        named = [name for name in given.index.names if name not in (None, *given.columns)]
        frame = given.reset_index(named) if named else given
        if not frame.columns.is_unique:
            twice = frame.columns[frame.columns.duplicated()][0]
            raise QueueError(f"the frame has two columns named {twice!r}. Rename one.")
        # Not `to_dict`, which turns NA into None.
        columns = [frame.iloc[:, n].tolist() for n in range(frame.shape[1])]
        names = frame.columns.tolist()
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    if hasattr(given, "to_dicts"):  # Polars
        given = given.to_dicts()
    if isinstance(given, Mapping):
        return [dict(given)]
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise QueueError(f"items are dicts or a DataFrame's rows, not a {type(given).__name__}.")
    rows = list(given)
    if set(map(type, rows)) <= {dict}:
        return rows
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise QueueError(
                f"row {number} is a {type(row).__name__}, but an item is a dict, such as "
                '{"value": …}. Nothing was added.'
            )
    return list(map(dict, rows))


def _encode(what: str, value: object) -> bytes:
    try:
        encoded = codec.encode(value)
    except codec.NotJson as error:
        raise QueueError(
            f"{what} holds {error}, which cannot be stored as JSON. Convert it to text, a number, "
            "a list or a dict. Nothing was stored."
        ) from None
    if len(encoded) > LARGEST_ITEM:
        raise QueueError(
            f"{what} takes {len(encoded):,} bytes; the most is {LARGEST_ITEM:,}. Keep the content "
            "in a file and store its path. Nothing was stored."
        )
    return encoded


def _encode_row(what: str, row: dict[Any, Any]) -> bytes:
    try:
        return _encode(what, row)
    except QueueError:
        for column, value in row.items():
            _encode(f"{what}, column {column!r},", value)
        raise


def result(item: int, value: object) -> bytes | None:
    return None if value is None else _encode(f"the result of item {item}", value)


def replacement(ledger: Ledger, item: int, old: dict[Any, Any], new: object) -> bytes:
    what, key = f"the data of item {item}", ledger.settings.key
    if not isinstance(new, Mapping):
        raise QueueError(f"{what} must be a dict, not a {type(new).__name__}.")
    encoded = _encode_row(what, dict(new))
    if key and key_bytes(what, new, key) != key_bytes(what, old, key):
        raise QueueError(f"{what} must keep its key, {', '.join(key)}. Add a new item instead.")
    return encoded


def key_of(row: Mapping[Any, Any], key: Sequence[str]) -> Any:
    parts = tuple(row.get(column) for column in key)
    return parts if len(parts) > 1 else parts[0] if parts else None


def key_bytes(what: str, row: Mapping[Any, Any], key: Sequence[str]) -> bytes:
    """The same for equal keys, although a frame may turn 7 into 7.0 or a NumPy number."""
    parts = []
    for column in key:
        part = row.get(column)
        if type(part) not in (str, int):
            if codec.is_missing(part):
                raise QueueError(f"{what} has no value for the key {column!r}. Nothing was stored.")
            if getattr(getattr(part, "dtype", None), "kind", "O") in "iufU":
                part = part.tolist()  # type: ignore[union-attr]
            if isinstance(part, float) and part.is_integer():
                part = int(part)
            elif hasattr(part, "isoformat"):
                part = part.isoformat()  # type: ignore[union-attr]
        parts.append(ascii(part).encode() if type(part) in (str, int) else codec.encode(part))
    return b"\0".join(parts)


def _for_each_row(name: str, value: Any, rows: Sequence[Any], given: Any) -> list[Any]:
    """An option is one value for all rows, a function of the row, or a value for each."""
    check = _CHECKS[name]
    several = isinstance(value, Iterable) and not isinstance(value, str)
    if _is_pandas(value, "Series"):
        if _is_pandas(given, "DataFrame") and not value.index.equals(given.index):
            raise QueueError(f"`{name}` has another index than the frame. Reindex it first.")
    elif several:
        value = list(value)
        several = name != "tags" or not all(isinstance(tag, str) for tag in value)
    if not (several or callable(value)):
        return [check(value)] * len(rows)
    if several and len(value) != len(rows):
        raise QueueError(f"`{name}` has {len(value):,} values for {len(rows):,} rows.")
    checked: list[Any] = []
    try:
        for each in value if several else map(value, rows):
            checked.append(check(each))
    except QueueError as error:
        raise QueueError(f"row {len(checked)}: {error} Nothing was added.") from None
    return checked


def loaded(query: Callable[..., list[Any]], batch: str) -> list[int] | None:
    """The ids of a batch, if it has been added."""
    for first, size in query("select first, size from batches where name = ?", [batch]):
        return list(range(first, first + size))
    return None


def add(now: float, ledger: Ledger, actor: int, load: Load, batch: str | None) -> list[int]:
    db, size = ledger.db, len(load.data)
    ledger.shuffled()
    if batch is not None and (earlier := loaded(db.run, batch)) is not None:
        return earlier
    [(last,)] = db.run("update queue set last_item = last_item + ? returning last_item", [size])
    ids = range(last - size + 1, last + 1)
    if batch is not None:
        db.run("insert into batches values (?, ?, ?)", [batch, ids.start, size])
    columns = _columns(now, ledger, load, batch)
    columns |= {"id": ids, "changed": repeat(now), "added": repeat(now), "actor": repeat(actor)}
    if ledger.vault.cipher:
        columns["data"] = map(ledger.vault.seal, ids, repeat(b"data"), load.data)
    db.insert("items", list(columns), zip(*columns.values(), strict=False))
    db.run(_RECORD, [ids.start, last])
    return list(ids)


def _columns(now: float, ledger: Ledger, load: Load, batch: str | None) -> dict[str, Iterable[Any]]:
    options, settings = load.options, ledger.settings
    columns: dict[str, Iterable[Any]] = {"data": load.data}
    if settings.key:
        columns["key"] = _unique_keys(ledger, load)
    if "status" in options:
        columns["status"] = options["status"]
    if "priority" in options or settings.ageing:
        columns["priority"] = priorities = options.get("priority") or [0] * len(load.data)
        columns["rank"] = map(settings.rank, priorities, repeat(now))
    if "tags" in options or batch is not None:
        tags = options.get("tags") or [frozenset()] * len(load.data)
        lines = ledger.lines((batch, each) for each in dict.fromkeys(tags))
        columns["line"] = [lines[batch, each] for each in tags]
    if "not_before" in options:
        due = [when.at(now) if when else now for when in options["not_before"]]
        columns["state"] = ["deferred" if moment > now else "pending" for moment in due]
        columns["moment"] = [moment if moment > now else 0 for moment in due]
    if "deadline" in options:
        columns["deadline"] = [when and when.at(now) for when in options["deadline"]]
    return columns


def _unique_keys(ledger: Ledger, load: Load) -> list[bytes]:
    def duplicate(number: int, other: str) -> DuplicateKey:
        key = MASK if ledger.vault.cipher else repr(key_of(load.rows[number], ledger.settings.key))
        return DuplicateKey(
            f'row {number} has the key {key}, and so has {other}. In queue "{ledger.name}" a key '
            "is unique among unfinished items. Nothing was added. To load rows once however "
            "often the code runs, use `add_once`."
        )

    numbers: dict[bytes, int] = {}
    for number, row in enumerate(load.rows):
        digest = ledger.vault.digest(key_bytes(f"row {number}", row, ledger.settings.key))
        if numbers.setdefault(digest, number) != number:
            raise duplicate(number, f"row {numbers[digest]}")
    digests = list(numbers)
    if clash := first_taken(ledger, digests):
        raise duplicate(numbers[clash[0]], f"item {clash[1]}")
    return digests


def first_taken(ledger: Ledger, digests: Sequence[bytes]) -> tuple[bytes, int] | None:
    """One of these keys that an unfinished item has, with that item."""
    for start in range(0, len(digests), _KEYS_AT_ONCE):
        some = digests[start : start + _KEYS_AT_ONCE]
        marks = ",".join("?" * len(some))
        sql = f"select key, id from items where key in ({marks}) and {KEYED} limit 1"
        for digest, item in ledger.db.run(sql, some):
            return digest, item
    return None
