"""Each queue keeps its tables in a SQLite file, or a PostgreSQL schema, of its own.

`items.moment` means what the item's state needs it to: when a deferred item is due, when a lease
runs out, when a finished item ended, and 0 while it is pending. One index thus serves claims,
timers and reports, and the entries that a claim moves lie side by side on one page.

A *line* is a batch and a set of tags. Filters are matched against lines, of which there are few,
and each line's pending items are indexed in order, so a filter never walks the backlog.

A trigger copies every change of `items.seq` to `history`, so no transition can go unrecorded.

Three columns have other names in the code: `items.hold` is the claim's `token`, `actors.crew` is
the `pool_id`, and `queue.shuffles` is the `order_version`.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import xxhash

from flownb.db.database import Database, SQLite
from flownb.db.folder import prepare, store_folder

OPEN = ("pending", "deferred", "locked")
STATES = (*OPEN, "completed", "failed")
UNFINISHED = f"state in {OPEN}"
FINISHED = "state in ('completed', 'failed')"
# Here and in the trigger, an `in` of three would make SQLite build a table for each row changed.
HOLDS_KEY = "key is not null and state <> 'completed' and state <> 'failed'"

# Every transition sets these, given the time. A transaction that began earlier may come second,
# and a clock may be set back, but an item's history must not run backwards.
NEXT_SEQ = "seq = seq + 1, changed = {greatest}(changed, ?)"

_TABLES = f"""
create table queue (
    name text not null,
    settings text not null,
    salt {{blob}},
    proof {{blob}},                       -- opens only under the right secret
    paused integer not null default 0,
    revision bigint not null default 0,   -- counts changes to the columns above
    shuffles bigint not null default 0,   -- changes whenever an item joins or moves in line
    last_item bigint not null default 0,
    last_line bigint not null default 0
);
create table lines (
    id BIG_KEY, batch text, tags text not null, digest bigint not null unique
);
create table batches (name text primary key, first bigint not null, size bigint not null);
create table actors (
    id NEW_KEY, worker text not null, host text not null, account text not null,
    pid bigint not null, machine text not null, crew text not null, deadline double precision
);
create table items (
    id BIG_KEY,
    state text not null default 'pending',
    moment double precision not null default 0,
    rank double precision not null default 0,     -- the priority, allowing for age
    line bigint not null default 0,
    seq integer not null default 0,
    event text not null default 'added',
    changed double precision not null,
    actor bigint not null,
    hold bigint,                                  -- the token of the latest claim
    holder bigint,
    attempt integer not null default 0,
    priority bigint not null default 0,
    status text not null default '',
    added double precision not null,
    deadline double precision,
    started double precision,
    failed double precision,
    worked double precision not null default 0,
    key {{blob}},                                 -- a digest
    result {{blob}},
    error {{blob}},
    data {{blob}} not null
);
create index by_state on items (state, moment, rank, id);
create index by_line on items (line, rank, id) where state = 'pending';
create unique index by_key on items (key) where {HOLDS_KEY};
create table history (
    item bigint not null,                         -- 0 for what concerns the whole queue
    seq bigint not null,
    time double precision not null,
    event text not null,
    actor bigint not null,
    state text, attempt integer, priority bigint, status text, line bigint, error {{blob}},
    primary key (item, seq)
) CLUSTERED;
"""
_RECORD = """
insert into history values (
    new.id, new.seq, new.changed, new.event, new.actor, new.state, new.attempt, new.priority,
    new.status, new.line,
    case when new.event = 'failed' or new.event in ('retrying', 'expired') then new.error end
);
"""
MIGRATIONS = {
    "sqlite": [
        _TABLES.replace("BIG_KEY", "integer primary key")
        .replace("NEW_KEY", "integer primary key")
        .replace("CLUSTERED", "without rowid")
        + f"create trigger record after update of seq on items begin {_RECORD} end;"
    ],
    "postgres": [
        _TABLES.replace("BIG_KEY", "bigint primary key")
        .replace("NEW_KEY", "bigint generated always as identity primary key")
        .replace("CLUSTERED", "")
        + f"""
        create function record() returns trigger language plpgsql
            as $$ begin {_RECORD} return null; end $$;
        create trigger record after update of seq on items
            for each row execute function record();
        alter table items set (
            autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000
        );
        """
    ],
}
# The first pending items of some lines. Both stop reading a line once it cannot contribute.
FIRST_IN_LINES = {
    "sqlite": """
        select id, line from items indexed by by_line where state = 'pending' and line {in_array}
        order by rank, id limit min(?, ?)""",
    "postgres": """
        select id, line from unnest(?::bigint[]) wanted, lateral (
            select id, line, rank from items where state = 'pending' and line = wanted
            order by line, rank, id limit ?
        ) firsts order by rank, id limit ?""",
}
PREFIX = "flownb_queue_"


@dataclass(frozen=True, repr=False)
class Location:
    """The place where queues are kept: a PostgreSQL URL or, without one, a store's folder."""

    url: str | None
    folder: Path

    @classmethod
    def of(cls, url: str | None, store: str | os.PathLike[str] | None) -> "Location":
        return cls(url, store_folder(store))

    def database(self, name: str, *, fsync: bool = True) -> Database:
        if self.url is None:
            return SQLite(
                prepare(self.folder) / "queues" / f"{name}.db", MIGRATIONS["sqlite"], fsync=fsync
            )
        from flownb.db.postgres import Postgres

        return Postgres(self.url, name, MIGRATIONS["postgres"], fsync=fsync)

    def database_names(self) -> list[str]:
        """Return the file or schema names of the queues that exist."""
        if self.url is None:
            found = [path.stem for path in self.folder.glob("queues/*.db")]
        else:
            from flownb.db.postgres import Postgres

            schemas = "select nspname from pg_namespace where has_schema_privilege(oid, 'usage')"
            found = [name for (name,) in Postgres(self.url, "public", (), fsync=True).read(schemas)]
        return [name for name in found if re.fullmatch(PREFIX + "[a-z0-9_]+", name)]


def in_state(db: Database, state: str) -> str:
    """Return a `from` clause whose index hint lets a filter read only the items that it matches."""
    hint = "indexed by by_line" if (db.kind, state) == ("sqlite", "pending") else ""
    return f"items {hint} where state = '{state}'"


def database_name(name: str) -> str:
    """Return a safe name for the file or schema, whatever characters the queue's name has."""
    readable = re.sub("[^a-z0-9]+", "_", name.lower())[:24]
    return f"{PREFIX}{readable}_{xxhash.xxh3_64_hexdigest(name.encode())}"
