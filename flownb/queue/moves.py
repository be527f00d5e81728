"""Every way in which an item changes state. Each function runs inside `Ledger.write`.

pending ⇄ deferred        A claim gives the item a random token, its *hold*. A holder's
   ⇅    ↗                 change counts only while the item still has that token and the
 locked → completed       lease has not run out.
        → failed
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import SystemRandom
from typing import Any, Literal

from flownb.db.database import Row
from flownb.queue import actors, codec
from flownb.queue.errors import LeaseLost, QueueError
from flownb.queue.filters import Filter, tags_of
from flownb.queue.ledger import Ledger, token
from flownb.queue.schema import FIRST_IN_LINES, STEP
from flownb.queue.values import When
from flownb.queue.vault import Vault

BUSINESS, SYSTEM = "Business Exception", "System Exception"
BLAME = frozenset({BUSINESS, SYSTEM})
LONGEST_BACKOFF = 300.0  # unless the first is longer
SHORTLIST = 64

# A claim reads only the first four. The rest are read for whoever asks for them.
ID, ATTEMPT, DATA, FAILED, STATE, STATUS, PRIORITY, DEADLINE, RESULT, ERROR = range(10)
BATCH, TAGS, HOLD, MOMENT, ADDED, WORKED = range(10, 16)
ITEM = """
select id, attempt, data, failed, state, status, priority, deadline, result, error,
    (select batch from lines where id = line), (select tags from lines where id = line),
    hold, moment, added, worked
from items where id = ?
"""
_PENDING = "select id, attempt + 1, data, failed from items where state = 'pending'"
_FIRST = _PENDING + " and moment = 0 order by rank, id limit ? {skip_locked}"
_IF_PENDING = _PENDING + " and id = ? and line = ? {skip_locked}"
_FRONT = (
    "select id, line from items where state = 'pending' and moment = 0 order by rank, id limit ?"
)
_CLAIM = f"""
{{update}} items set {STEP}, state = 'locked', event = 'claimed', attempt = attempt + 1,
    started = coalesce(started, ?), moment = ?, actor = ?, holder = ?, hold = ?
where id = ?
"""
_COMPLETE = f"""
{{update}} items set {STEP}, state = 'completed', event = 'completed',
    moment = ?, result = ?, worked = worked + ?, actor = holder, error = null
where id = ? and hold = ? and state = 'locked' and moment > ?
"""
_COME_DUE = f"""
update items set {STEP}, state = 'pending', event = 'due', moment = 0, actor = ?
where id in (select id from items where state = 'deferred' and moment <= ? {{skip_locked}})
"""
_EXPIRED = "select id, holder from items where state = 'locked' and moment <= ? {skip_locked}"
_HELD_HERE = """
select items.id, hold, holder, pid, crew from items join actors on actors.id = holder
where state = 'locked' and machine = ? and pid <> ?
"""


@dataclass(slots=True)
class Change:
    kind: Literal["update", "complete", "fail", "expire", "defer", "release"]
    columns: dict[str, Any] = field(default_factory=dict)  # data, result and error not yet sealed
    tags: frozenset[str] | None = None  # in place of all that it has
    add: frozenset[str] = frozenset()
    remove: frozenset[str] = frozenset()
    retry: bool = False
    until: When | None = None
    worked: float = 0.0


Claim = tuple[int, list[Row], Vault]
"""The hold, the items, and what opens them even if the secret is rotated meanwhile."""


def claim(now: float, ledger: Ledger, actor: int, chosen: Filter | None, most: int) -> Claim:
    """Lock the first items that are due."""
    catch_up(now, ledger, actor)
    if ledger.paused or not most:
        return 0, [], ledger.vault
    rows = _first_matching(ledger, chosen, most) if chosen else ledger.db.run(_FIRST, (most,))
    if not rows:
        return 0, rows, ledger.vault
    if most > 1:
        # An item that was tried before goes alone, or one that kills its worker would use up
        # the attempts of its whole batch.
        tried = [row[ATTEMPT] > 1 for row in rows]
        if True in tried:
            rows = rows[: tried.index(True) or 1]
    hold = token()
    shared = (now, now, now + ledger.settings.lease, actor, actor, hold)
    ledger.db.run_each(_CLAIM, [(*shared, row[ID]) for row in rows])
    return hold, rows, ledger.vault


def _first_matching(ledger: Ledger, chosen: Filter, most: int) -> list[Row]:
    if chosen.shuffles == ledger.shuffles and (rows := _take(ledger, chosen, most)):
        return rows
    db = ledger.db
    lines = chosen.catch_up(db.run, ledger.last_line)
    chosen.shuffles, size = ledger.shuffles, max(SHORTLIST, most)
    if len(lines) > SHORTLIST:
        # A filter that matches many lines usually finds its items near the front. If it does not,
        # asking every line is dear, and the answer must last for many claims.
        chosen.shortlist = [row for row in db.run(_FRONT, (4 * size,)) if chosen.has(row[1])]
        if rows := _take(ledger, chosen, most):
            return rows
        size = max(size, len(lines) // 8)
    while True:
        chosen.shortlist = db.run(FIRST_IN_LINES[db.kind], (db.numbers(lines), size, size))
        whole = len(chosen.shortlist) < size
        if (rows := _take(ledger, chosen, most)) or whole:
            return rows
        size *= 2  # others are claiming all of these at this moment


def _take(ledger: Ledger, chosen: Filter, most: int) -> list[Row]:
    rows: list[Row] = []
    gone = 0
    for candidate in chosen.shortlist:
        rows += ledger.db.run(_IF_PENDING, candidate)
        gone += not rows
        if len(rows) == most:
            break
    # What is taken now is dropped only next time, since this transaction may yet be undone.
    del chosen.shortlist[:gone]
    return rows


def complete_all(
    now: float, ledger: Ledger, hold: int, done: Sequence[tuple[int, bytes | None, float]]
) -> int:
    """The quick way for items whose first attempt went well. Returns how many were still held."""
    if ledger.vault.cipher:
        seal = ledger.vault.seal
        done = [
            (item, result and seal(item, b"result", result), took) for item, result, took in done
        ]
    rows = [(now, now, result, took, item, hold, now) for item, result, took in done]
    return ledger.db.run_each(_COMPLETE, rows)


def renew(now: float, ledger: Ledger, holds: Sequence[int]) -> set[int]:
    """Extend these leases, and say which were still good."""
    rows = ledger.db.run(
        "update items set moment = ? where state = 'locked' and moment > ? and hold {among} "
        "returning hold",
        [now + ledger.settings.lease, now, ledger.db.numbers(holds)],
    )
    return {hold for (hold,) in rows}


def catch_up(now: float, ledger: Ledger, actor: int) -> float:
    """Carry out what the passing of time has brought about. Returns the time."""
    deferral, lease = ledger.timers
    if deferral is not None and deferral <= now:
        ledger.db.run(_COME_DUE, (now, actor, now))
        ledger.shuffled()
    if lease is not None and lease <= now:
        for item, holder in ledger.db.run(_EXPIRED, (now,)):
            _make(now, ledger, holder, _locked(ledger, item), _expiry("its lease ran out"))
    return now


def recover(ledger: Ledger, excused: str | None = None) -> bool:
    """Take back at once what dead processes on this machine hold, and say if there was any.

    It costs the items an attempt, unless their crew is `excused` because it was stopped.
    """

    def take_back(now: float, dead: list[Row]) -> None:
        for item, hold, holder, _, crew in dead:
            row = _locked(ledger, item)
            if (row[STATE], row[HOLD]) == ("locked", hold):
                how = Change("release") if crew == excused else _expiry("its worker died")
                _make(now, ledger, holder, row, how)

    dead = [
        row
        for row in ledger.read(_HELD_HERE, [actors.machine(), os.getpid()])
        if actors.is_dead(row[3])
    ]
    if dead:
        ledger.write(take_back, dead)
    return bool(dead)


def _expiry(why: str) -> Change:
    return Change("expire", {"error": codec.encode([f"Abandoned: {why}", ""])}, retry=True)


def apply(now: float, ledger: Ledger, actor: int, item: int, hold: int, change: Change) -> Row:
    """Make a change for the item's holder or, with no hold, for an operator."""
    row = _locked(ledger, item)
    name, state = f'item {item} of queue "{ledger.name}"', row[STATE]
    if hold and not (state == "locked" and row[HOLD] == hold and row[MOMENT] > now):
        raise lease_lost(ledger, item)
    if not hold and (change.kind != "update" or "data" in change.columns):
        if state == "locked":
            raise LeaseLost(f"{name} is held by a worker, and only that one can {change.kind} it.")
        if state == "completed" or (state == "failed" and change.kind != "update"):
            hint = " `retry` brings it back." if state == "failed" else ""
            raise QueueError(f"cannot {change.kind} {name}: it has already {state}.{hint}")
    _make(now, ledger, actor, row, change, held=bool(hold))
    return ledger.db.run(ITEM, (item,))[0]


def lease_lost(ledger: Ledger, item: int) -> LeaseLost:
    return LeaseLost(
        f'the lease on item {item} of queue "{ledger.name}" ran out, so another worker may have '
        "it. Nothing was changed. Leave the item; for long work, use `work`, `item.renew()` or a "
        "longer `lease`."
    )


def look_up(ledger: Ledger, item: int) -> Row:
    """Outside a `write`."""
    for row in ledger.read(ITEM, [item]):
        return row
    raise ledger.no_item(item)


def _locked(ledger: Ledger, item: int) -> Row:
    # Lock first and read afterwards: a row that was waited for may name a line that is newer
    # than the waiting statement's view of the other tables.
    if not ledger.db.run("select 1 from items where id = ? {for_update}", (item,)):
        raise ledger.no_item(item)
    return ledger.db.run(ITEM, (item,))[0]


def _make(
    now: float, ledger: Ledger, actor: int, row: Row, change: Change, held: bool = False
) -> None:
    before = frozenset(tags_of(row[TAGS]))
    columns, tags = _outcome(now, ledger, row, change, before, held)
    columns |= change.columns
    for name in ("data", "result", "error"):
        if columns.get(name) is not None:
            columns[name] = ledger.vault.seal(row[ID], name.encode(), columns[name])
    if columns.get("deadline") is not None:
        columns["deadline"] = columns["deadline"].at(now)
    if "priority" in columns:
        columns["rank"] = ledger.settings.rank(columns["priority"], row[ADDED])
    if columns.get("state", row[STATE]) == "pending":
        ledger.shuffled()
    if tags != before:
        [columns["line"]] = ledger.lines([(row[BATCH], tags)]).values()
    columns |= {"actor": actor, "worked": row[WORKED] + change.worked}
    assignments = ", ".join(f"{name} = ?" for name in columns)
    sql = f"update items set {STEP}, {assignments} where id = ?"
    ledger.db.run(sql, [now, *columns.values(), row[ID]])


def _outcome(
    now: float, ledger: Ledger, row: Row, change: Change, tags: frozenset[str], held: bool
) -> tuple[dict[str, Any], frozenset[str]]:
    settings, attempt = ledger.settings, row[ATTEMPT]
    tags = ((tags if change.tags is None else change.tags) | change.add) - change.remove
    if change.kind == "update":
        return {"event": "updated"} | ({"moment": now + settings.lease} if held else {}), tags
    if change.kind == "complete":
        ending = {"event": "completed", "state": "completed", "moment": now, "error": None}
        return ending, tags - (BLAME - change.add)
    if change.kind in ("defer", "release"):
        # Handing an item back is no failure, so the attempt does not count.
        event = "deferred" if change.until else "released"
        due = change.until.at(now) if change.until else now
        refund = {"attempt": attempt - (row[STATE] == "locked"), "failed": None}
        return {"event": event, **refund, **_waiting(now, due)}, tags
    tags = (tags - BLAME) | {SYSTEM if change.retry or SYSTEM in change.add else BUSINESS}
    if not change.retry or attempt >= settings.max_attempts:
        return {"event": "failed", "state": "failed", "moment": now, "failed": now}, tags
    if change.kind == "expire":  # it has waited long enough
        return {"event": "expired", "failed": now, **_waiting(now, now)}, tags
    longest = max(settings.backoff, LONGEST_BACKOFF)
    delay = min(settings.backoff * 2 ** min(max(attempt - 1, 0), 30), longest)
    due = now + delay * SystemRandom().uniform(0.5, 1)
    return {"event": "retrying", "failed": now, **_waiting(now, due)}, tags


def _waiting(now: float, due: float) -> dict[str, Any]:
    return {"state": "deferred", "moment": due} if due > now else {"state": "pending", "moment": 0}
