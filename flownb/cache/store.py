"""Stored results: rows in SQLite, with large values in files beside it.

A row's `info` is JSON. Its `values` say where each value is: `[offset, length]` in the row's own
`inline` bytes, or a place in `value_files`. Everything is checked against a checksum when read,
so a torn write shows as damage and nothing needs to be synced.
"""

import json
import os
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from flownb.cache import format_1
from flownb.cache.entry import CacheEntry
from flownb.cache.keys import source_of
from flownb.cache.value_files import Damaged, ValueFiles, names_in, size_of
from flownb.cache.vault import Vault
from flownb.db import sqlite
from flownb.db.cipher import Cipher, Tampered
from flownb.db.folder import StoreError
from flownb.values.pickling import Packed
from flownb.values.secrets import mask_code

MIGRATIONS = (
    """
    create table results(
        id integer primary key, flow text not null, task text not null, key text not null,
        created real not null, used real not null, size integer not null, pinned integer not null,
        files text not null, sealed integer not null, checksum text not null,
        info blob not null, inline blob not null);
    create index results_by_key on results(flow, task, key);
    create index results_in_files on results(size) where files != '';
    create table sources(digest text primary key, sealed integer not null, text blob not null);
    create table written(
        flow text not null, path text not null, task text not null, state text not null,
        primary key (flow, path)) without rowid;
    create table unfinished(
        flow text not null, params text not null, since real not null, left_at real not null,
        tasks text not null, whole integer not null, primary key (flow, params));
    create table runs(
        id integer primary key, flow text not null, clock real not null, state text not null,
        seconds real not null, summary text not null);
    create index runs_by_flow on runs(flow);
    create table logs(run integer not null, sealed integer not null, events blob not null);
    create index logs_by_run on logs(run);
    create table salt(salt blob not null);
    insert into salt values (randomblob(16));
    """,
    format_1.MIGRATION,
)
GROUP_SECONDS = 0.25  # items' names are hashes, so each commit rewrites much of the index
MAX_INLINE_BYTES = 1 << 15
_COLUMNS = "id, key, created, sealed, checksum, info, inline"
_KEEP_SOURCE = "insert or ignore into sources values (?, ?, ?)"
_FILES = 8  # the place of that column
_decode = json.JSONDecoder().raw_decode
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=str).encode


class Retention(NamedTuple):
    """What protects a result from the cap."""

    is_pinned: bool
    seconds: float | None  # for which it is kept, if it is a snapshot


class Store:
    def __init__(self, folder: Path, secret: str) -> None:
        self.folder = folder
        self.path = folder / "results.db"
        self.files = ValueFiles(folder / "values")
        self.lock = threading.RLock()  # one connection serves all threads
        self._db = sqlite.connect(self.path, MIGRATIONS, fsync=False)
        # Room for the index of some 300,000 items, all of whose pages a group commit may touch.
        self._db.pragma("cache_size", -32_000)
        self._db.pragma("wal_autocheckpoint", 16_000)
        self._identity = self.path.stat().st_ino
        self._rows: list[tuple[Any, ...]] = []  # saved, but not yet committed
        self._texts: list[tuple[Any, ...]] = []  # the same, of sources
        self._timer: threading.Timer | None = None
        self._last_id = 0
        self._sources: set[str] = set()
        [(salt,)] = self.sql("select salt from salt")
        self._cipher, self.vault = Cipher(secret, salt) if secret else None, Vault(salt)
        self.was_format_1 = bool(self.sql("select 1 from was_format_1"))
        if self.sql("select 1 from format_1_results limit 1"):
            self._migrate_results()

    def _migrate_results(self) -> None:
        """Translate the rows of format 1. Encrypted ones wait until their secret is given."""
        waiting = "select id from format_1_results where sealed <= ?"
        with self.lock, sqlite.translate_errors(self.path), sqlite.transaction(self._db):
            for (id_,) in self.sql(waiting, self.sealing):
                for row in self.sql(f"select {_COLUMNS} from results where id = ?", id_):
                    try:
                        entries = self.entries([row])
                    except StoreError:  # it has another secret
                        break
                    for entry in entries:  # none, if it is damaged
                        self.rewrite(entry, *format_1.translate(entry.key, entry.info))
                else:
                    self.sql("delete from format_1_results where id = ?", id_)

    def rewrite(
        self, entry: CacheEntry, key: str, info: dict[str, Any], task: str | None = None
    ) -> None:
        """Give a result another key and info, and perhaps another task."""
        entry.key, entry.info, text = key, info, encode(info).encode()
        text = self.seal(text) if entry.sealed else text
        update = "update results set task = coalesce(?, task), key = ?, info = ?, checksum = ?"
        resize = "size = size + length(?3) - length(info)"
        for (inline,) in self.sql("select inline from results where id = ?", entry.id):
            checksum = xxhash.xxh3_128_hexdigest(text + inline)
            values = (task, key, text, checksum, info.get("portable"), entry.id)
            self.sql(f"{update}, portable = ?, {resize} where id = ?", *values)

    def sql(self, statement: str, *values: Any) -> list[Any]:
        try:
            with self.lock:
                if self._rows and not statement.startswith("select"):
                    self.commit()
                return self._db.execute(statement, values).fetchall()
        except sqlite.ERRORS as error:
            raise sqlite.store_error(self.path, error) from None

    def commit(self) -> None:
        with self.lock, sqlite.translate_errors(self.path):
            rows, self._rows = self._rows, []
            if self._timer:
                self._timer.cancel()
                self._timer = None
            try:
                if rows:
                    with sqlite.transaction(self._db):
                        self._db.executemany(f"insert into results values (?{', ?' * 15})", rows)
                        self._db.executemany(_KEEP_SOURCE, self._texts)
                    self._texts = []
            except BaseException:
                self.files.unlink(name for row in rows for name in row[_FILES].split())
                raise

    def commit_soon(self) -> None:
        with self.lock:
            if self._rows and not self._timer:
                self._timer = threading.Timer(GROUP_SECONDS, self._commit_quietly)
                self._timer.start()

    def _commit_quietly(self) -> None:
        with suppress(StoreError):  # the run's next write will meet the same fault, and report it
            self.commit()

    def seal(self, data: bytes) -> bytes:
        return self._cipher.seal(data, b"results") if self._cipher else data

    def unseal(self, data: bytes, sealed: bool) -> bytes:
        if not sealed:
            return data
        with suppress(Tampered):
            if self._cipher:
                return self._cipher.open(data, b"results")
        raise StoreError(
            f"the results in {self.folder} are encrypted, and FLOWNB_SECRET is "
            f"{'not the right one' if self._cipher else 'not set'}. Set it before "
            "Python or Jupyter starts. Or drop the results with `flownb clean`, which keeps queues."
        )

    @property
    def sealing(self) -> bool:
        return self._cipher is not None

    def find(self, flow: str, task: str, key: str) -> list[CacheEntry]:
        """Return the results under one key, newest first. They differ in the files they read."""
        where = "flow = ? and task = ? and key = ? order by id desc"
        return self.entries(
            self.sql(f"select {_COLUMNS} from results where {where}", flow, task, key)
        )

    def find_all(self, flow: str, most: int) -> dict[tuple[str, str], list[Any]] | None:
        """Return a flow's rows by task and key, in one query, unless it has more than `most`."""
        query = f"""select task, {_COLUMNS} from results where flow = ?
            order by task desc, key desc, id desc limit ?"""
        rows = self.sql(query, flow, most + 1)
        if len(rows) > most:
            return None
        found: dict[tuple[str, str], list[Any]] = {}
        for row in rows:
            found.setdefault((row[0], row[2]), []).append(row[1:])
        return found

    def latest(self, flow: str, task: str) -> CacheEntry | None:
        """Return the result last used. A `task` that ends with "[" stands for all its items."""
        last = f"{task}~" if task.endswith("[") else task
        newest = """select id from results where flow = ? and task between ? and ?
            order by used desc limit 1"""
        rows = self.sql(f"select {_COLUMNS} from results where id = ({newest})", flow, task, last)
        return next(iter(self.entries(rows)), None)

    def entries(self, rows: list[Any]) -> list[CacheEntry]:
        found = []
        for id_, key, created, sealed, checksum, info, inline in rows:
            if checksum == xxhash.xxh3_128_hexdigest(info + inline):
                if sealed:
                    info, inline = self.unseal(info, True), self.unseal(inline, True)
                found.append(
                    CacheEntry(id_, key, created, _decode(info.decode())[0], inline, sealed)
                )
        return found

    def find_in(self, flows: Sequence[str], task: str | None, key: str) -> list[CacheEntry]:
        named = "task = ?" if task else "? is null"
        where = f"flow in (select value from json_each(?)) and {named} and key = ?"
        query = f"select {_COLUMNS} from results where {where} order by id desc limit 10"
        with suppress(StoreError):  # another flow may have another secret
            return self.entries(self.sql(query, encode(flows), task, key))
        return []

    def find_portable(self, flow: str, portable: str) -> list[CacheEntry]:
        query = f"select {_COLUMNS} from results where portable = ? and +flow = ? order by id desc"
        return self.entries(self.sql(query, portable, flow))

    def find_by_chain(self, chain: str) -> list[CacheEntry]:
        chained = "select result from chains where chain = ?"
        return self.entries(
            self.sql(f"select {_COLUMNS} from results where id = ({chained}) and key != ''", chain)
        )

    def keep_chains(self, results: dict[str, int]) -> None:
        self.sql(
            "insert or replace into chains select key, value from json_each(?)", encode(results)
        )

    def other_flows(self, flow: str) -> list[str]:
        return [
            name for (name,) in self.sql("select distinct flow from runs where flow != ?", flow)
        ]

    def rename_flow(self, old: str, new: str) -> None:
        with self.lock:
            self.commit()
            with sqlite.translate_errors(self.path), sqlite.transaction(self._db):
                self.sql("update runs set source = ? where source = ?", new, old)
                for table in ("results", "written", "unfinished", "redone", "runs"):
                    self.sql(f"update or replace {table} set flow = ? where flow = ?", new, old)

    def other_with(self, key: str, flow: str, task: str) -> tuple[str, str] | None:
        """Return the flow and name of another task that has items under this key."""
        query = """select flow, substr(task, 1, instr(task, '[') - 1) as name from results
            where key = ? and name != '' and (flow, name) != (?, ?) order by id desc limit 1"""
        return next(iter(self.sql(query, key, flow, task)), None)

    def save(
        self,
        flow: str,
        task: str,
        key: str,
        info: dict[str, Any],
        values: Sequence[Packed],
        retention: Retention,
        created: float | None = None,
        *,
        may_wait: bool = False,
    ) -> CacheEntry:
        """Add a result. It is to be followed by `commit` or `commit_soon`.

        If it `may_wait`, its large buffers are written in the background.
        """
        self.files.flush()  # so that memory is held for one result at most
        inline, names, size = b"", list[str](), 0
        places = info["values"] = []
        info.pop("locks", None)
        try:
            for value, locks in map(self.vault.lock, values):
                if locks:
                    info.setdefault("locks", {})[str(len(places))] = locks
                if value.buffers or len(value.data) > MAX_INLINE_BYTES:
                    parts = [value.data, *value.buffers]
                    parts = [self.seal(bytes(part)) for part in parts] if self._cipher else parts
                    places.append(self.files.write(parts, may_wait=may_wait))
                    names += names_in(places[-1])
                    size += size_of(places[-1])
                else:
                    places.append([len(inline), len(value.data)])
                    inline += value.data
        except BaseException:
            self.files.delete(names)
            raise
        text, stored, now = self.seal(encode(info).encode()), self.seal(inline), time.time()
        content = (self.sealing, xxhash.xxh3_128_hexdigest(text + stored), text, stored)
        size += len(text) + len(stored)
        about = (flow, task, key, created or now, now, size, retention.is_pinned, " ".join(names))
        kept_until = 0 if retention.seconds is None else (created or now) + retention.seconds
        worth = (info.get("seconds", 0.0), kept_until, info.get("portable"))
        with self.lock:
            # The time, with the process in its last digits, so that processes need not agree.
            id_ = max(time.time_ns() // 1024 * 1024 + os.getpid() % 1024, self._last_id + 1024)
            self._last_id = id_
            self._rows.append((id_, *about, *content, *worth))
        return CacheEntry(id_, key, created or now, info, inline, self.sealing)

    def is_whole(self, entry: CacheEntry) -> bool:
        for place in entry.info["values"]:
            if len(place) > 2 and not self.files.is_whole(place):
                return False
        return True

    def load(self, entry: CacheEntry, index: int) -> Packed:
        locks = entry.info.get("locks", {}).get(str(index), ())
        if (value := self.vault.unlock(self._read(entry, index), locks)) is None:
            raise Damaged
        return value

    def _read(self, entry: CacheEntry, index: int) -> Packed:
        place = entry.info["values"][index]
        if len(place) == 2:
            return Packed(entry.inline[place[0] : place[0] + place[1]])
        parts = self.files.read(place)
        if entry.sealed:
            parts = [memoryview(bytearray(self.unseal(bytes(part), True))) for part in parts]
        return Packed(bytes(parts[0]), parts[1:])

    def keep_sources(self, sources: dict[str, Any]) -> None:
        """Keep code for diffs. It is committed with the next result."""
        for digest in sources.keys() - self._sources:
            text = self.seal(mask_code(source_of(sources[digest])).encode(errors="replace"))
            with self.lock:
                self._texts.append((digest, self.sealing, text))
            self._sources.add(digest)

    def forget_sources(self) -> None:
        self.sql("delete from sources")
        self._sources.clear()

    def source(self, digest: str) -> str:
        rows = self.sql("select text, sealed from sources where digest = ?", digest)
        return self.unseal(*rows[0]).decode() if rows else ""

    def touch(self, ids: Iterable[int], retention: Retention) -> None:
        self.sql(
            """update results set used = ?, pinned = ?, kept_until = coalesce(created + ?, 0)
            where id in (select value from json_each(?))""",
            *(time.time(), *retention, encode(list(ids))),
        )

    def retire(self, ids: Iterable[int]) -> None:
        """Keep results only for the history: no key finds them, and the cap may take them."""
        self.sql(
            """update results set key = '', portable = null, pinned = 0, kept_until = 0
            where id in (select value from json_each(?))""",
            encode(list(ids)),
        )

    def by_id(self, id_: int) -> CacheEntry | None:
        rows = self.sql(f"select {_COLUMNS} from results where id = ?", id_)
        return next(iter(self.entries(rows)), None)

    def delete(self, ids: Iterable[int]) -> int:
        """Delete results, and return the bytes that were freed."""
        chosen, listed = "results where id in (select value from json_each(?))", encode(list(ids))
        self._commit_quietly()
        rows = self.sql(f"select files, size from {chosen}", listed)
        # The files first, since on a full disk even deleting a row needs room.
        kept = self.files.delete(name for names, _ in rows for name in names.split())
        self.sql(f"delete from {chosen}", listed)
        return int(sum(size for _, size in rows)) - kept

    def is_current(self) -> bool:
        try:
            return self.path.stat().st_ino == self._identity
        except OSError:
            return False


def open_store(folder: Path) -> Store:
    """Return the store in a folder. Opening costs more than a small run, so a few stay open."""
    arguments = (folder, os.environ.get("FLOWNB_SECRET", ""), os.getpid())
    if not _opened(*arguments).is_current():  # its folder was deleted meanwhile
        _opened.cache_clear()
    return _opened(*arguments)


@lru_cache(maxsize=4)
def _opened(folder: Path, secret: str, pid: int) -> Store:
    return Store(folder, secret)
