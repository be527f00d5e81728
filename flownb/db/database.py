"""`Database` is one interface to SQLite and PostgreSQL, so that its callers are written once.

Statements take `?` parameters. The few words in which the dialects differ are written in braces,
such as `{skip_locked}`, and each kind of database has a table of them.
"""

import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import apsw
import xxhash

from flownb.db import sqlite
from flownb.db.folder import StoreError

T = TypeVar("T")
Row = tuple[Any, ...]


class Unreachable(StoreError):
    """The database server does not answer."""


class Dialect(dict[str, str]):
    """A cache of statements, each translated into one database's SQL when first asked for."""

    def __init__(self, placeholder: str, words: Mapping[str, str]) -> None:
        self._placeholder = placeholder
        self._words = words

    def __missing__(self, sql: str) -> str:
        self[sql] = translated = sql.format_map(self._words).replace("?", self._placeholder)
        return translated


class Database(ABC):
    """One connection, opened when first needed, which threads take turns to use."""

    kind: str
    address: str  # for messages, so it never holds a password

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._cursor: Any = None  # while it is connected
        _databases.add(self)

    @abstractmethod
    def write(self, change: Callable[..., T], *args: Any, exclusive: bool = False) -> T:
        """Call `change(now, *args)` in a transaction, which takes effect once or not at all.

        `change` may be called again if a try is rolled back. With `exclusive`, no other
        transaction overlaps this one. `now` is the database's time, so all machines agree on it.
        """

    def autocommit(self, change: Callable[..., T], *args: Any) -> T:
        """Do as `write` does, perhaps faster, for a change that is a single statement."""
        return self.write(change, *args)

    @abstractmethod
    def read(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        """Run a query on its own, outside `write`."""

    @abstractmethod
    def execute(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        """Run a statement. Like `execute_many` and `insert`, this is for use inside `write`."""

    @abstractmethod
    def execute_many(self, sql: str, rows: Sequence[Sequence[Any]]) -> int:
        """Run a statement for each row, and return how many rows were changed."""

    @abstractmethod
    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None: ...

    @abstractmethod
    def int_array(self, numbers: Iterable[int]) -> object:
        """Return these numbers as the parameter for `{in_array}`."""

    @abstractmethod
    def advisory_lock(self, name: str) -> AbstractContextManager[None]:
        """Keep out all others who ask for this name, without holding up any transaction."""

    @abstractmethod
    def vacuum(self, *tables: str) -> None:
        """Rewrite the tables' files, so that overwritten and deleted values are really gone."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection. The next use connects again."""

    def enlarge_cache(self) -> None:  # noqa: B027
        """Enlarge the page cache for a `write` that is about to change much of an index."""

    def after_fork(self) -> None:
        """Reset the state that a child process must not share with its parent."""
        self.lock = threading.RLock()


class SQLite(Database):
    kind = "sqlite"
    _sql = Dialect(
        "?",
        {
            "in_array": "in (select value from json_each(?))",
            "blob": "blob",
            "for_update": "",
            "greatest": "max",
            "skip_locked": "",
            # Spares SQLite a journal for undoing the one statement, which nobody would go on from.
            "update": "update or fail",
        },
    )

    def __init__(self, path: Path, migrations: Sequence[str], *, fsync: bool) -> None:
        super().__init__()
        self.address = str(path)
        self._path = path
        self._migrations = [self._sql[script] for script in migrations]
        self._fsync = fsync
        self._cache_enlarged = False
        self._busy = _BusyHandler()

    def _connect(self) -> Any:
        # Small pages, because a commit rewrites whole pages for the sake of a few short rows.
        layout = "page_size = 1024"
        connection = sqlite.connect(self._path, self._migrations, fsync=self._fsync, layout=layout)
        connection.pragma("temp_store", "memory")
        if not self._fsync:  # a checkpoint waits for the disk, so they are made rarer
            connection.pragma("wal_autocheckpoint", 16_000)
        # Or a statement is compiled again whenever its `limit` is bound.
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)
        connection.set_busy_handler(self._busy)
        self._cursor = connection.cursor()
        return self._cursor

    def write(self, change: Callable[..., T], *args: Any, exclusive: bool = False) -> T:
        with self.lock:
            cursor = self._cursor or self._connect()
            try:
                try:
                    cursor.execute("begin immediate")
                    result = change(time.time(), *args)
                    cursor.execute("commit")
                except BaseException:
                    if cursor.connection.in_transaction:
                        cursor.execute("rollback")
                    raise
            except sqlite.ERRORS as error:
                raise sqlite.store_error(self._path, error) from None
            finally:
                # A cache that has once been large slows every later commit.
                if self._cache_enlarged:
                    self._cache_enlarged = False
                    self.close()
        return result

    def autocommit(self, change: Callable[..., T], *args: Any) -> T:
        # A statement is a transaction by itself, which spares the `begin` and the `commit`.
        # It must not wait for another writer, as `now` would then be out of date.
        with self.lock:
            if self._cursor is None:
                self._connect()
            try:
                self._busy.waits = False
                return change(time.time(), *args)
            except apsw.BusyError:
                pass
            except sqlite.ERRORS as error:
                raise sqlite.store_error(self._path, error) from None
            except BaseException:  # a statement whose rows were not read would keep its lock
                self.close()
                raise
            finally:
                self._busy.waits = True
            return self.write(change, *args)

    def enlarge_cache(self) -> None:
        self._cache_enlarged = True
        self.execute("pragma cache_size = -64000")

    def read(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        with self.lock, sqlite.translate_errors(self._path):
            if self._cursor is None:
                self._connect()
            return self.execute(sql, values)

    def execute(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        return self._cursor.execute(self._sql[sql], values).fetchall()  # type: ignore[no-any-return]

    def execute_many(self, sql: str, rows: Sequence[Sequence[Any]]) -> int:
        # Not `executemany`, whose only count includes what triggers did.
        sql, cursor, changed = self._sql[sql], self._cursor, 0
        for row in rows:
            changed += cursor.execute(sql, row).connection.changes()
        return changed

    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        marks = ", ".join("?" * len(columns))
        self._cursor.executemany(
            f"insert or fail into {table} ({', '.join(columns)}) values ({marks})", rows
        )

    def int_array(self, numbers: Iterable[int]) -> object:
        return str(list(numbers))

    def advisory_lock(self, name: str) -> AbstractContextManager[None]:
        digest = xxhash.xxh3_64_hexdigest(name.encode())
        return sqlite.file_lock(self._path.with_suffix(f".{digest}.turn"))

    def vacuum(self, *tables: str) -> None:
        self.read("vacuum")
        self.read("pragma wal_checkpoint(truncate)")

    def close(self) -> None:
        with self.lock:
            if self._cursor is not None:
                self._cursor.connection.close(True)
                self._cursor = None


class _BusyHandler:
    """Waits 1 ms. SQLite's own waits grow to 100 ms, in which others can starve a lease renewal."""

    waits = True

    def __call__(self, tries: int) -> bool:
        if not self.waits:
            return False
        time.sleep(0.001)
        return tries < sqlite.BUSY_TIMEOUT * 1000


_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_forking: list[Database] = []


def _before_fork() -> None:
    """Close every connection, since neither kind survives being shared with a child."""
    for database in sorted(_databases, key=id):
        database.lock.acquire()
        _forking.append(database)
        database.close()


def _in_parent() -> None:
    while _forking:
        _forking.pop().lock.release()


def _in_child() -> None:
    while _forking:
        _forking.pop().after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
