"""`Postgres` uses one schema of a PostgreSQL database, over connections that may break."""

import re
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import xxhash

from flownb.db.database import Database, Dialect, Row, Unreachable
from flownb.db.folder import StoreError

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise StoreError("a `url` needs PostgreSQL's driver: pip install 'flownb[postgres]'") from None

T = TypeVar("T")
RECONNECT_TIMEOUT = 30.0  # seconds for a server that was reached before to come back
_DEFAULTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 30_000,
    "keepalives_idle": 15,
    "application_name": "flownb",
    "client_encoding": "utf8",
}
# A frozen client must not keep its locks. And a queue's tables change too fast for the planner's
# statistics, which would otherwise choose a scan for a table that was empty a second ago.
_SETTINGS = """
set {local} search_path = {schema}; set {local} idle_in_transaction_session_timeout = '30s';
set {local} synchronous_commit = {synchronous}; set {local} jit = off;
set {local} enable_seqscan = off; set {local} enable_bitmapscan = off
"""
_START = "begin isolation level read committed"
_CREATE = """
create schema if not exists {schema};
create table format (number integer not null);
insert into format values (0);
create table receipts (client uuid primary key, serial bigint not null, time timestamptz not null)
"""
# The receipt is how a client learns whether a commit got through when the answer did not.
_BEGIN = """
{start}; select pg_advisory_xact_lock{shared}({lock});
insert into receipts values ('{client}', {serial}, now())
on conflict (client) do update set serial = excluded.serial, time = excluded.time
returning extract(epoch from clock_timestamp())::float8
"""
# An update, so that it waits for the lost transaction if the server is still busy with it.
_RECEIPT = """
insert into receipts values (?, 0, now())
on conflict (client) do update set time = excluded.time returning serial
"""


class Postgres(Database):
    kind = "postgres"
    _sql = Dialect(
        "%s",
        {
            "in_array": "= any(?::bigint[])",
            "blob": "bytea",
            "for_update": "for update",
            "greatest": "greatest",
            "skip_locked": "for update skip locked",
            "update": "update",
        },
    )

    def __init__(self, url: str, schema: str, migrations: Sequence[str], *, fsync: bool) -> None:
        """`schema` is a plain identifier. With no migrations, nothing is created."""
        super().__init__()
        self._options = _DEFAULTS | _parse(url)
        host, port, name = (self._options.get(part) for part in ("host", "port", "dbname"))
        self.address = f"postgresql://{host or ''}{f':{port}' if port else ''}/{name or ''}"
        self._schema = schema
        self._migrations = migrations
        self._fsync = fsync
        self._has_connected = self._is_pooled = False
        self._start = _START
        self._client = uuid.uuid4()
        self._serial = 0

    def _open(self) -> psycopg.Connection[Row]:
        return psycopg.connect(**self._options, autocommit=True)  # type: ignore[arg-type]

    def _connect(self) -> None:
        connection = self._open()
        self._disconnect = weakref.finalize(self, connection.close)
        self._cursor = connection.cursor()
        try:
            # A pooler makes up a process id. It may give each transaction another session, so
            # nothing may be set or prepared for longer than that.
            [(pid,)] = self.execute("select pg_backend_pid()")
            self._is_pooled = pid != connection.info.backend_pid
            settings = _SETTINGS.format(
                local="local" * self._is_pooled,
                schema=self._schema,
                synchronous="on" if self._fsync else "off",
            )
            if self._is_pooled:
                connection.prepare_threshold, self._start = None, f"{_START}; {settings}"
            else:
                self._cursor.execute(
                    f"{settings}; set default_transaction_isolation = 'read committed'"
                )
            if self._migrations and not self._has_connected:
                self._migrate()
        except BaseException:
            self.close()
            raise
        self._has_connected = True

    def _migrate(self) -> None:
        wanted = len(self._migrations)
        with self._transaction(self._start):
            self.execute("select pg_advisory_xact_lock(?)", [self._lock_number("format")])
            exists = "select 1 from pg_tables where schemaname = ? and tablename = 'format'"
            if not self.execute(exists, [self._schema]):
                self._cursor.execute(_CREATE.format(schema=self._schema))
            [(found,)] = self.execute("select number from format")
            if found > wanted:
                raise StoreError(
                    f"{self._schema} at {self.address} has format {found}, written by a newer "
                    f"flownb; this one reads up to format {wanted}. Upgrade flownb to use it."
                )
            for script in self._migrations[found:]:
                self._cursor.execute(self._sql[script])
                self.execute("update format set number = number + 1")
            self.execute("delete from receipts where time < now() - interval '7 days'")

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        try:
            self._cursor.execute(begin, prepare=False)
            yield
            self._cursor.execute("commit", prepare=False)
        except BaseException:
            try:
                self._cursor.connection.rollback()
            except psycopg.Error:
                self.close()
            raise

    def _lock_number(self, name: str) -> int:
        return xxhash.xxh3_64_intdigest(f"{self._schema} {name}".encode()) >> 1

    def _with_retries(self, action: Callable[[], T]) -> T:
        """Try again after a deadlock, and on a new connection after losing one."""
        deadline = None
        with self.lock:
            while True:
                try:
                    if self._cursor is None:
                        self._connect()
                    return action()
                except KeyboardInterrupt:  # the connection may be in mid-conversation
                    self.close()
                    raise
                except psycopg.errors.DeadlockDetected:
                    continue
                except psycopg.Error as error:
                    if self._cursor is not None and not self._cursor.connection.closed:
                        message = f"cannot use {self.address}: {_first_line(error)}"
                        raise StoreError(message) from None
                    self.close()
                    deadline = deadline or time.monotonic() + RECONNECT_TIMEOUT
                    if not self._has_connected or time.monotonic() > deadline:
                        raise self._unreachable(error) from None
                time.sleep(0.1)

    def _unreachable(self, error: psycopg.Error) -> Unreachable:
        return Unreachable(
            f"cannot reach {self.address}: {_first_line(error)}. "
            "Check the URL, and that the server is running."
        )

    def write(self, change: Callable[..., T], *args: Any, exclusive: bool = False) -> T:
        in_doubt: list[T] = []

        def once() -> T:
            if in_doubt and self._execute_alone(_RECEIPT, [self._client]) == [(self._serial,)]:
                return in_doubt[0]
            in_doubt.clear()
            self._serial += 1
            begin = _BEGIN.format(
                start=self._start,
                shared="" if exclusive else "_shared",
                lock=self._lock_number("write"),
                client=self._client,
                serial=self._serial,
            )
            with self._transaction(begin):
                while self._cursor.nextset():
                    pass
                in_doubt.append(change(self._cursor.fetchone()[0], *args))
            return in_doubt[0]

        return self._with_retries(once)

    def read(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        return self._with_retries(lambda: self._execute_alone(sql, values))

    def _execute_alone(self, sql: str, values: Sequence[Any]) -> list[Row]:
        with self._transaction(self._start) if self._is_pooled else nullcontext():
            return self.execute(sql, values)

    def execute(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        cursor = self._cursor.execute(self._sql[sql], values)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def execute_many(self, sql: str, rows: Sequence[Sequence[Any]]) -> int:
        if len(rows) == 1:
            self._cursor.execute(self._sql[sql], rows[0])
        else:
            self._cursor.executemany(self._sql[sql], rows)
        return int(self._cursor.rowcount)

    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        with self._cursor.copy(f"copy {table} ({', '.join(columns)}) from stdin") as copy:
            for row in rows:
                copy.write_row(row)

    def int_array(self, numbers: Iterable[int]) -> object:
        return "{" + ",".join(map(str, numbers)) + "}"

    @contextmanager
    def advisory_lock(self, name: str) -> Iterator[None]:
        try:
            connection = self._open()
            # A transaction's lock, as a pooler would keep a session's after we have gone.
            connection.execute(
                f"{_START}; set local idle_in_transaction_session_timeout = 0; "
                f"select pg_advisory_xact_lock({self._lock_number(f'turn {name}')})"
            )
        except psycopg.Error as error:
            raise self._unreachable(error) from None
        try:
            yield
        finally:
            connection.close()

    def vacuum(self, *tables: str) -> None:
        named = ", ".join(f"{self._schema}.{table}" for table in tables)
        self._with_retries(lambda: self.execute(f"vacuum (full, analyze) {named}"))

    def close(self) -> None:
        with self.lock:
            if self._cursor is not None:
                self._cursor = None
                self._disconnect()

    def after_fork(self) -> None:
        super().after_fork()
        self._client = uuid.uuid4()


def _first_line(error: psycopg.Error) -> str:
    """Leave out the server's details, which can quote the values of a row."""
    return str(error).partition("\n")[0]


def _parse(url: str) -> dict[str, Any]:
    """Parse a URL. An error never quotes it, since a stray `@` or `/` could expose the password."""
    if isinstance(url, str) and re.fullmatch(r"postgres(ql)?://([^@/?]*@)?[^@]*", url):
        try:
            options = conninfo_to_dict(url)
            if re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
                return options
        except (psycopg.Error, UnicodeError):
            pass
    raise StoreError(
        "`url` must have the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE. "
        "In a password, write @ as %40, / as %2F, ? as %3F and % as %25."
    )
