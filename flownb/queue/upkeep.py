"""What an operator does to a whole queue. Each `now` function runs inside `Ledger.write`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from flownb.db.cipher import Tampered
from flownb.queue import intake
from flownb.queue.errors import DuplicateKey, QueueError
from flownb.queue.filters import Filter, tags_of
from flownb.queue.ledger import Ledger, line_digest
from flownb.queue.moves import BLAME
from flownb.queue.rows import key_bytes
from flownb.queue.schema import FINISHED, STEP
from flownb.queue.vault import Vault

_ROWS_AT_ONCE = 500
_RETRY = f"""
update items set {STEP}, state = 'pending', event = 'retried', actor = ?,
    moment = 0, attempt = 0, failed = null, line = ?, status = coalesce(?, status)
where id {{among}}
"""


def establish(ledger: Ledger, given: dict[str, Any]) -> None:
    """Create the queue if it is new, check the secret, and store the settings that were given."""
    db = ledger.db

    def create(now: float, actor: int, vault: Vault) -> None:
        if not db.run("select 1 from queue"):
            row = [ledger.name, json.dumps(given), vault.salt, vault.proof()]
            db.run("insert into queue (name, settings, salt, proof) values (?, ?, ?, ?)", row)
            db.run("insert into lines values (0, null, '[]', ?)", [line_digest(None, "[]")])
            ledger.note(now, actor, "created")

    def stored(now: float) -> dict[str, Any]:
        return json.loads(db.run("select settings from queue")[0][0])  # type: ignore[no-any-return]

    def configure(now: float, actor: int) -> None:
        before = stored(now)
        changes = {name: value for name, value in given.items() if before.get(name) != value}
        if "key" in changes and db.run("select 1 from items limit 1"):
            has = f"the key {', '.join(before['key'])}" if before.get("key") else "no key"
            raise QueueError(
                f'queue "{ledger.name}" has {has}, and items that rely on that. '
                "Leave out `key`, or use a queue of another name."
            )
        if changes.get("ageing"):
            db.run("update items set rank = priority + added / ?", [changes["ageing"]])
        elif "ageing" in changes:
            db.run("update items set rank = priority")
        db.run("update queue set settings = ?", [json.dumps(before | changes)])
        ledger.shuffled()
        ledger.note(now, actor, "configured", ", ".join(f"{n}={v}" for n, v in changes.items()))

    if not db.read("select 1 from queue"):
        db.write(create, ledger.me(), Vault.new(ledger.name, ledger.secret), alone=True)
    if not given.items() <= ledger.write(stored).items():
        ledger.write(configure, ledger.me(), alone=True)
        ledger.write(stored)


def set_paused(now: float, ledger: Ledger, actor: int, paused: bool) -> None:
    if paused != ledger.paused:
        ledger.db.run("update queue set paused = ?", [int(paused)])
        ledger.note(now, actor, "paused" if paused else "resumed")


def retry(
    now: float,
    ledger: Ledger,
    actor: int,
    ids: Sequence[int] | None,
    chosen: Filter | None,
    restart: bool,
) -> list[int]:
    db = ledger.db
    ledger.shuffled()
    sql = "select id, state, key, line from items where {} order by id"
    if ids is None:
        rows = db.run(sql.format("state = 'failed'"))
    else:
        rows = db.run(sql.format("id {among}"), [db.numbers(ids)])
        _check_failed(ledger, ids, {item: state for item, state, *_ in rows})
    if chosen:
        chosen.catch_up(db.run, ledger.last_line)
        rows = [row for row in rows if chosen.has(row[3])]
    _check_keys(ledger, [(item, key) for item, _, key, _ in rows if key])
    by_line = defaultdict(list)
    for item, *_, line in rows:
        by_line[line].append(item)
    old = db.run("select id, batch, tags from lines where id {among}", [db.numbers(by_line)])
    cleared = {line: (batch, frozenset(tags_of(tags)) - BLAME) for line, batch, tags in old}
    new, status = ledger.lines(cleared.values()), "" if restart else None
    for line, items in by_line.items():
        db.run(_RETRY, (now, actor, new[cleared[line]], status, db.numbers(items)))
    return [row[0] for row in rows]


def _check_failed(ledger: Ledger, ids: Sequence[int], states: dict[int, str]) -> None:
    for item in ids:
        if item not in states:
            raise ledger.no_item(item)
        if states[item] != "failed":
            raise QueueError(
                f'item {item} of queue "{ledger.name}" is {states[item]}, and only a failed '
                "item can be retried. Nothing was retried."
            )


def _check_keys(ledger: Ledger, keyed: list[tuple[int, bytes]]) -> None:
    digests = [digest for _, digest in keyed]
    if twice := intake.first_repeat(digests):
        item, other = keyed[twice[1]][0], keyed[twice[0]][0]
    elif taken := intake.first_taken(ledger, digests):
        item, other = keyed[digests.index(taken[0])][0], taken[1]
    else:
        return
    raise DuplicateKey(
        f'item {item} of queue "{ledger.name}" has the same key as item {other}, and only one of '
        "them can be unfinished. Nothing was retried. Give `retry` the ids that you want."
    )


def purge(now: float, ledger: Ledger, actor: int, age: float) -> int:
    old, before = f"from items where {FINISHED} and moment <= ?", [now - age]
    [(count,)] = ledger.db.run(f"select count(*) {old}", before)
    if count:
        ledger.db.run(f"delete from history where item in (select id {old})", before)
        ledger.db.run(f"delete {old}", before)
        ledger.note(now, actor, "purged", f"{count:,} items")
    return int(count)


def rotate(now: float, ledger: Ledger, actor: int, new: Vault) -> None:
    """Every value is sealed again, so the old secret opens nothing even with an old backup."""
    db, old, key = ledger.db, ledger.vault, ledger.settings.key

    def again(item: int, field: bytes, stored: bytes | None) -> bytes | None:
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
    while rows := db.run(some, [last, _ROWS_AT_ONCE]):
        sealed = [
            (
                *(again(item, b"data", data), again(item, b"result", result)),
                *(again(item, b"error", error), digest(item, data) if key else None, item),
            )
            for item, data, result, error in rows
        ]
        db.run_each(
            "update items set data = ?, result = ?, error = ?, key = ? where id = ?", sealed
        )
        errors = db.run(
            "select item, seq, error from history "
            "where item > ? and item <= ? and error is not null",
            [last, last := rows[-1][0]],
        )
        db.run_each(
            "update history set error = ? where item = ? and seq = ?",
            [(again(item, b"error", error), item, seq) for item, seq, error in errors],
        )
    db.run("update queue set salt = ?, proof = ?", [new.salt, new.proof()])
    ledger.note(now, actor, "rotated")
