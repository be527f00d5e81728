"""`Storage` holds a queue's connections and settings, and runs every change in a transaction."""

import getpass
import json
import os
import socket
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil
import xxhash

from flownb.db.database import Database, Row
from flownb.engine import context
from flownb.engine.context import observer
from flownb.queue import inputs
from flownb.queue.encryption import Encryption
from flownb.queue.errors import QueueError
from flownb.queue.inputs import Tags
from flownb.queue.schema import Location, database_name

T = TypeVar("T")
Line = tuple[str | None, frozenset[str]]
"""A line, a row of the table `lines`, is a batch's name and a set of tags."""
Where = tuple[str, list[Any]]
"""A condition in SQL, and its parameters."""
MAX_FILTERS = 64

_HEADER = """
select revision, shuffles, last_line,
    (select min(moment) from items where state = 'deferred'),
    (select min(moment) from items where state = 'locked')
from queue
"""
_LINES_PER_QUERY = 50_000
_HELD_HERE = """
select items.id, hold, holder, pid, crew from items join actors on actors.id = holder
where state = 'locked' and machine = ? and pid <> ?
"""
_NEW_ACTOR = """
insert into actors (worker, host, account, pid, machine, crew, deadline)
values (?, ?, ?, ?, ?, ?, ?) returning id
"""


@lru_cache(maxsize=1024)
def decode_tags(stored: str) -> tuple[str, ...]:
    return tuple(json.loads(stored))


class Filter:
    """A tag filter and a batch, with a cache of the lines and pending items that match them."""

    def __init__(self, terms: tuple[str, ...], batch: str | None) -> None:
        self.batch = batch
        self._tests = [inputs.parse_term(term) for term in terms]
        self.lines: list[int] = []
        self._next_line = 0
        # The first matching items, in order. While no item joins or moves in line, claims can
        # only remove items, so the list stays right and is used up instead of being asked again.
        self.candidates: list[Row] = []
        self.order_version = -1

    def matching_lines(self, query: Callable[..., list[Row]], last_line: int) -> list[int]:
        """Return the ids of the matching lines. Lines never change, so each is read once."""
        while (first := self._next_line) <= last_line:
            last = min(last_line, first + _LINES_PER_QUERY)
            rows = query(
                "select id, batch, tags from lines where id between ? and ? order by id",
                [first, last],
            )
            self.lines += [
                line for line, batch, tags in rows if self._matches(batch, decode_tags(tags))
            ]
            self._next_line = last + 1
        return self.lines

    def has(self, line: int) -> bool:
        at = bisect_left(self.lines, line)
        return self.lines[at : at + 1] == [line]

    def _matches(self, batch: str | None, tags: tuple[str, ...]) -> bool:
        return self.batch in (None, batch) and all(
            any(map(matches, tags)) == wanted for wanted, matches in self._tests
        )


@dataclass(frozen=True, slots=True)
class Settings:
    key: Sequence[str] = ()
    max_attempts: int = 3
    lease: float = 60.0
    backoff: float = 1.0
    ageing: float = 0.0

    def rank(self, priority: int, added: float) -> float:
        """Return an item's sort key. All items age alike, so it never has to be updated for age."""
        return priority + added / self.ageing if self.ageing else priority


def unobserved(call: Callable[..., T], *args: Any, **options: Any) -> T:
    """Tell a watching task that it uses a queue, and hide the queue's own files from it."""
    if (tracer := observer.get()) is None:
        return call(*args, **options)
    tracer.queue()
    with context.unobserved():
        return call(*args, **options)


class Storage:
    """A queue's database. Attributes that are read from it are current inside a `write`."""

    settings: Settings
    encryption: Encryption
    paused = False
    order_version = last_line = 0
    next_due: float | None = None  # when the first deferral runs out
    next_expiry: float | None = None  # and the first lease

    def __init__(
        self,
        name: str,
        location: Location,
        secret: str | Literal[False] | None,
        overrides: dict[str, Any],
        fsync: bool,
    ) -> None:
        self.name = name
        self._location = location
        self._fsync = fsync
        self.use_secret(secret)
        self.db: Database = location.database(database_name(name), fsync=fsync)
        # A connection of its own, so that a long report holds up no claim and no renewal.
        self.reader: Database = location.database(database_name(name))
        self.revision = -1
        self._overrides = overrides  # settings that this user keeps, whatever others store
        self._filters: dict[object, Filter] = {}
        self._process_actor = (0, 0)

    def use_secret(self, given: str | Literal[False] | None) -> None:
        """Set the secret. None stands for the one in the environment, and False for no secret."""
        default = os.environ.get("FLOWNB_QUEUE_SECRET") or os.environ.get("FLOWNB_SECRET")
        self._given_secret = given
        self.secret = (default if given is None else given) or None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the arguments, not the connections, and never a secret from the environment."""
        arguments = (self.name, self._location, self._given_secret, self._overrides, self._fsync)
        return unobserved, (Storage, *arguments)

    def write(self, change: Callable[..., T], *args: Any, exclusive: bool = False) -> T:
        """Call `change(now, storage, *args)` in a transaction, as `Database.write` does."""
        write: Callable[..., T] = self.db.write
        if observer.get() is not None:
            return unobserved(write, self._transaction, change, args, exclusive=exclusive)
        return write(self._transaction, change, args, exclusive=exclusive)

    def autocommit(self, change: Callable[..., T], *args: Any) -> T:
        """Make a change of one statement, which must itself check that `revision` is current."""
        autocommit: Callable[..., T] = self.db.autocommit
        if observer.get() is not None:
            return unobserved(autocommit, self._transaction, change, args, False)
        return autocommit(self._transaction, change, args, False)

    def _transaction(
        self, now: float, change: Callable[..., T], args: tuple[Any, ...], reads_header: bool = True
    ) -> T:
        if reads_header:
            [header] = self.db.execute(_HEADER)
            revision, self.order_version, self.last_line, self.next_due, self.next_expiry = header
            if revision != self.revision:
                self._load()
        return change(now, self, *args)

    def _load(self) -> None:
        [(revision, paused, settings, salt, proof)] = self.db.execute(
            "select revision, paused, settings, salt, proof from queue"
        )
        self.encryption = Encryption.unlock(self.name, self.secret, salt, proof)
        self.settings = Settings(**json.loads(settings) | self._overrides)
        self.revision, self.paused = revision, bool(paused)

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return unobserved(self.reader.read, sql, parameters)

    def process_actor(self) -> int:
        """Return the actor to whom the history attributes what this process does outside `work`."""
        if self._process_actor[0] != os.getpid():
            self._process_actor = (os.getpid(), self.register_actor())
        return self._process_actor[1]

    def register_actor(
        self, name: str = "", pool_id: str = "", deadline: float | None = None
    ) -> int:
        def insert(now: float) -> Any:
            account, pid = "", os.getpid()
            with suppress(OSError, KeyError):  # a container's user may have no name
                account = getpass.getuser()
            worker = f"{name} in process {pid}" if name else f"process {pid}"
            row = [worker, socket.gethostname(), account, pid, machine(), pool_id, deadline]
            return self.db.execute(_NEW_ACTOR, row)[0][0]

        return int(unobserved(self.db.write, insert))

    def orphans(self) -> list[Row]:
        """Return the items that dead processes on this machine hold."""
        return [row for row in self.read(_HELD_HERE, [machine(), os.getpid()]) if _is_dead(row[3])]

    def filter(self, tags: Tags, batch: object = None, use: str = "write") -> Filter | None:
        """Return a cached filter. Each connection has its own, so that neither has to wait."""
        if tags is None and batch is None:
            return None
        wanted = (inputs.filter_terms(tags), None if batch is None else inputs.batch_name(batch))
        if wanted == ((), None):
            return None
        if (found := self._filters.get((wanted, use))) is None:
            if len(self._filters) >= MAX_FILTERS:
                self._filters.clear()
            found = self._filters[wanted, use] = Filter(*wanted)
        return found

    def where(self, tags: Tags, batch: object) -> Where:
        """Return the condition for `read` that selects by tags and batch."""
        item_filter = self.filter(tags, batch, "read")
        if item_filter is None:
            return "true", []
        [(last_line,)] = self.read("select last_line from queue")
        with self.reader.lock:
            lines = item_filter.matching_lines(self.read, last_line)
            return "line {in_array}", [self.db.int_array(lines)]

    def order_changed(self) -> None:
        """Record that a pending item is new or has moved. Other callers wait for the commit."""
        self.order_version = random_token()
        self.db.execute("update queue set shuffles = ?", [self.order_version])

    def lines(self, wanted: Iterable[Line]) -> dict[Line, int]:
        """Return the ids of these lines, creating those that are new."""
        texts = {line: json.dumps(sorted(line[1])) for line in wanted}
        digests = {line: line_digest(line[0], tags) for line, tags in texts.items()}
        lookup = "select digest, id from lines where digest {in_array}"
        numbers = [self.db.int_array(digests.values())]
        known: dict[int, int] = dict(self.db.execute(lookup, numbers))
        if len(known) < len(digests):
            [(last,)] = self.db.execute("select last_line from queue {for_update}")
            known = dict(self.db.execute(lookup, numbers))  # another may just have made some
            new = [line for line, digest in digests.items() if digest not in known]
            rows = [
                (n, line[0], texts[line], digests[line]) for n, line in enumerate(new, last + 1)
            ]
            self.db.insert("lines", ("id", "batch", "tags", "digest"), rows)
            self.db.execute("update queue set last_line = ?", [last + len(new)])
            known |= {row[3]: row[0] for row in rows}
        return {line: known[digest] for line, digest in digests.items()}

    def record_event(self, now: float, actor: int, event: str, detail: str = "") -> None:
        """Record what happened to the whole queue, and have every user read its settings again."""
        [(revision,)] = self.db.execute(
            "update queue set revision = revision + 1 returning revision"
        )
        self.db.execute(
            "insert into history (item, seq, time, event, actor, status) values (0, ?, ?, ?, ?, ?)",
            [revision, now, event, actor, detail],
        )

    def no_item(self, item: int) -> QueueError:
        return QueueError(
            f'queue "{self.name}" has no item {item}. '
            "It may have been purged, or that is its key and not its id."
        )


def line_digest(batch: str | None, tags: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{batch or ''}\0{tags}".encode()) >> 1


def random_token() -> int:
    """Return a random number. A counter that is rolled back would give the same one again."""
    return int.from_bytes(os.urandom(7)) + 1


@cache
def machine() -> str:
    """Identify the scope of a process id, which changes with each boot and each container."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return f"{socket.gethostname()} {psutil.boot_time():.0f}"


def _is_dead(pid: int) -> bool:
    """Return whether a process has ended. In doubt it counts as alive, and its lease decides."""
    if not psutil.pid_exists(pid):
        return True
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return False
