"""An operator's actions on a whole queue: create, configure, pause, retry, purge and rotate.

A function whose first parameter is `now` runs inside `Storage.write`.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from flownb.db.cipher import Tampered
from flownb.queue.encryption import Encryption
from flownb.queue.errors import DuplicateKey, QueueError
from flownb.queue.inputs import key_bytes
from flownb.queue.schema import FINISHED, NEXT_SEQ
from flownb.queue.storage import Filter, Storage, decode_tags, line_digest
from flownb.queue.transitions import FAILURE_TAGS, first_clash

_ROWS_PER_QUERY = 500
_RETRY = f"""
update items set {NEXT_SEQ}, state = 'pending', event = 'retried', actor = ?,
    moment = 0, attempt = 0, failed = null, line = ?, status = coalesce(?, status)
where id {{in_array}}
"""


def initialize(storage: Storage, given: dict[str, Any]) -> None:
    """Create the queue if it is new, check the secret, and store the settings that were given."""
    db = storage.db

    def create(now: float, actor: int, encryption: Encryption) -> None:
        if not db.execute("select 1 from queue"):
            row = [storage.name, json.dumps(given), encryption.salt, encryption.proof()]
            db.execute("insert into queue (name, settings, salt, proof) values (?, ?, ?, ?)", row)
            db.execute("insert into lines values (0, null, '[]', ?)", [line_digest(None, "[]")])
            storage.record_event(now, actor, "created")

    def stored(now: float, storage: Storage) -> dict[str, Any]:
        return json.loads(db.execute("select settings from queue")[0][0])  # type: ignore[no-any-return]

    def configure(now: float, storage: Storage, actor: int) -> None:
        before = stored(now, storage)
        changes = {name: value for name, value in given.items() if before.get(name) != value}
        if "key" in changes and db.execute("select 1 from items limit 1"):
            has = f"the key {', '.join(before['key'])}" if before.get("key") else "no key"
            raise QueueError(
                f'queue "{storage.name}" has {has}, and items that rely on that. '
                "Leave out `key`, or use a queue of another name."
            )
        if changes.get("ageing"):
            db.execute("update items set rank = priority + added / ?", [changes["ageing"]])
        elif "ageing" in changes:
            db.execute("update items set rank = priority")
        db.execute("update queue set settings = ?", [json.dumps(before | changes)])
        storage.order_changed()
        detail = ", ".join(f"{name}={value}" for name, value in changes.items())
        storage.record_event(now, actor, "configured", detail)

    if not db.read("select 1 from queue"):
        actor = storage.process_actor()
        db.write(create, actor, Encryption.new(storage.name, storage.secret), exclusive=True)
    if not given.items() <= storage.write(stored).items():
        storage.write(configure, storage.process_actor(), exclusive=True)
        storage.write(stored)


def set_paused(now: float, storage: Storage, actor: int, paused: bool) -> None:
    if paused != storage.paused:
        storage.db.execute("update queue set paused = ?", [int(paused)])
        storage.record_event(now, actor, "paused" if paused else "resumed")


def retry(
    now: float,
    storage: Storage,
    actor: int,
    ids: Sequence[int] | None,
    item_filter: Filter | None,
    restart: bool,
) -> list[int]:
    db = storage.db
    storage.order_changed()
    sql = "select id, state, key, line from items where {} order by id"
    if ids is None:
        rows = db.execute(sql.format("state = 'failed'"))
    else:
        rows = db.execute(sql.format("id {in_array}"), [db.int_array(ids)])
        _check_failed(storage, ids, {item: state for item, state, *_ in rows})
    if item_filter:
        item_filter.matching_lines(db.execute, storage.last_line)
        rows = [row for row in rows if item_filter.has(row[3])]
    keyed = [(item, key) for item, _, key, _ in rows if key]
    if clash := first_clash(storage, [key for _, key in keyed]):
        position, earlier, holder = clash
        raise DuplicateKey(
            f'item {keyed[position][0]} of queue "{storage.name}" has the same key as item '
            f"{holder or keyed[earlier][0]}, and only one of them can be unfinished. "
            "Nothing was retried. Give `retry` the ids that you want."
        )
    by_line = defaultdict(list)
    for item, *_, line in rows:
        by_line[line].append(item)
    old = db.execute(
        "select id, batch, tags from lines where id {in_array}", [db.int_array(by_line)]
    )
    cleared = {
        line: (batch, frozenset(decode_tags(tags)) - FAILURE_TAGS) for line, batch, tags in old
    }
    new, status = storage.lines(cleared.values()), "" if restart else None
    for line, items in by_line.items():
        db.execute(_RETRY, (now, actor, new[cleared[line]], status, db.int_array(items)))
    return [row[0] for row in rows]


def _check_failed(storage: Storage, ids: Sequence[int], states: dict[int, str]) -> None:
    for item in ids:
        if item not in states:
            raise storage.no_item(item)
        if states[item] != "failed":
            raise QueueError(
                f'item {item} of queue "{storage.name}" is {states[item]}, and only a failed '
                "item can be retried. Nothing was retried."
            )


def purge(now: float, storage: Storage, actor: int, age: float) -> int:
    old, before = f"from items where {FINISHED} and moment <= ?", [now - age]
    [(count,)] = storage.db.execute(f"select count(*) {old}", before)
    if count:
        storage.db.execute(f"delete from history where item in (select id {old})", before)
        storage.db.execute(f"delete {old}", before)
        storage.record_event(now, actor, "purged", f"{count:,} items")
    return int(count)


def rotate(now: float, storage: Storage, actor: int, new: Encryption) -> None:
    """Encrypt every value again, so that the old secret opens nothing, even with an old backup."""
    db, old, key = storage.db, storage.encryption, storage.settings.key

    def reseal(item: int, field: bytes, stored: bytes | None) -> bytes | None:
        try:
            return stored and new.seal(item, field, old.unseal(item, field, stored))
        except Tampered:  # it stays unreadable, and must not keep the rest under an old secret
            return stored

    def digest(item: int, data: bytes) -> bytes | None:
        try:
            return new.digest(key_bytes(old.read(item, b"data", data), key))
        except Tampered:
            return None

    last = 0
    some = "select id, data, result, error from items where id > ? order by id limit ?"
    while rows := db.execute(some, [last, _ROWS_PER_QUERY]):
        sealed = [
            (
                *(reseal(item, b"data", data), reseal(item, b"result", result)),
                *(reseal(item, b"error", error), digest(item, data) if key else None, item),
            )
            for item, data, result, error in rows
        ]
        db.execute_many(
            "update items set data = ?, result = ?, error = ?, key = ? where id = ?", sealed
        )
        errors = db.execute(
            "select item, seq, error from history "
            "where item > ? and item <= ? and error is not null",
            [last, last := rows[-1][0]],
        )
        db.execute_many(
            "update history set error = ? where item = ? and seq = ?",
            [(reseal(item, b"error", error), item, seq) for item, seq, error in errors],
        )
    db.execute("update queue set salt = ?, proof = ?", [new.salt, new.proof()])
    storage.record_event(now, actor, "rotated")
