"""A queue's connection and settings, and the transaction that every change goes through."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import xxhash

from flownb.db.database import Database, Row
from flownb.engine.context import observer
from flownb.queue import actors, values
from flownb.queue.errors import QueueError
from flownb.queue.filters import Filter, Tags, terms_of
from flownb.queue.schema import Place, label_of
from flownb.queue.vault import Vault

T = TypeVar("T")
Line = tuple[str | None, frozenset[str]]
"""A batch's name and a set of tags."""
Where = tuple[str, list[Any]]
"""A condition in SQL, and its parameters."""
MOST_FILTERS = 64

_HEADER = """
select revision, shuffles, last_line,
    (select min(moment) from items where state = 'deferred'),
    (select min(moment) from items where state = 'locked')
from queue
"""


@dataclass(frozen=True, slots=True)
class Settings:
    key: Sequence[str] = ()
    max_attempts: int = 3
    lease: float = 60.0
    backoff: float = 1.0
    ageing: float = 0.0

    def rank(self, priority: int, added: float) -> float:
        """All waiting items age alike, so their order by age never needs working out again."""
        return priority + added / self.ageing if self.ageing else priority


def unobserved(call: Callable[..., T], *args: Any, **options: Any) -> T:
    """Tell a watching task that it uses a queue, and hide the queue's own files from it."""
    watching = observer.get()
    if watching is None:
        return call(*args, **options)
    watching.queue()
    token = observer.set(None)
    try:
        return call(*args, **options)
    finally:
        observer.reset(token)


class Ledger:
    """Its attributes are read from the database, and are current inside a `write`."""

    settings: Settings
    vault: Vault
    paused = False
    shuffles = last_line = 0
    timers: Sequence[float | None] = ()  # the first deferral and the first lease to run out

    def __init__(
        self, name: str, place: Place, secret: str | None, own: dict[str, Any], fsync: bool
    ) -> None:
        self.name = name
        self.secret = secret
        self.db: Database = place.database(label_of(name), fsync=fsync)
        # A connection of its own, so that a long report holds up no claim and no renewal.
        self.reader: Database = place.database(label_of(name))
        self.revision = -1
        self._own = own  # settings that this user keeps, whatever others store
        self._filters: dict[object, Filter] = {}
        self._me = (0, 0)

    def write(self, change: Callable[..., T], *args: Any, alone: bool = False) -> T:
        write: Callable[..., T] = self.db.write
        if observer.get() is not None:
            return unobserved(write, self._transaction, change, args, alone=alone)
        return write(self._transaction, change, args, alone=alone)

    def _transaction(self, now: float, change: Callable[..., T], args: tuple[Any, ...]) -> T:
        [(revision, self.shuffles, self.last_line, *self.timers)] = self.db.run(_HEADER)
        if revision != self.revision:
            self._load()
        return change(now, *args)

    def _load(self) -> None:
        [(revision, paused, settings, salt, proof)] = self.db.run(
            "select revision, paused, settings, salt, proof from queue"
        )
        self.vault = Vault.unlock(self.name, self.secret, salt, proof)
        self.settings = Settings(**json.loads(settings) | self._own)
        self.revision, self.paused = revision, bool(paused)

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return unobserved(self.reader.read, sql, parameters)

    def me(self) -> int:
        """The actor for whatever this process does outside `work`."""
        if self._me[0] != os.getpid():
            self._me = (os.getpid(), self.enrol())
        return self._me[1]

    def enrol(self, name: str = "", crew: str = "", deadline: float | None = None) -> int:
        sql = f"insert into actors ({actors.COLUMNS}) values (?, ?, ?, ?, ?, ?, ?) returning id"

        def insert(now: float) -> Any:
            return self.db.run(sql, actors.describe(name, crew, deadline))[0][0]

        return int(unobserved(self.db.write, insert))

    def filter(self, tags: Tags, batch: object = None, use: str = "write") -> Filter | None:
        """Each connection has filters of its own, so that neither waits for the other."""
        if tags is None and batch is None:
            return None
        wanted = (terms_of(tags), None if batch is None else values.batch_name(batch))
        if wanted == ((), None):
            return None
        if (found := self._filters.get((wanted, use))) is None:
            if len(self._filters) >= MOST_FILTERS:
                self._filters.clear()
            found = self._filters[wanted, use] = Filter(*wanted)
        return found

    def where(self, tags: Tags, batch: object) -> Where:
        """The condition for `read` that selects by tags and batch."""
        chosen = self.filter(tags, batch, "read")
        if chosen is None:
            return "true", []
        [(last_line,)] = self.read("select last_line from queue")
        with self.reader.lock:
            return "line {among}", [self.db.numbers(chosen.catch_up(self.read, last_line))]

    def shuffled(self) -> None:
        """An item joins the line or moves in it. Those who say so take turns until they commit."""
        self.shuffles = token()
        self.db.run("update queue set shuffles = ?", [self.shuffles])

    def lines(self, wanted: Iterable[Line]) -> dict[Line, int]:
        """The numbers of these lines, which are made if they are new."""
        texts = {line: json.dumps(sorted(line[1])) for line in wanted}
        digests = {line: line_digest(line[0], tags) for line, tags in texts.items()}
        lookup = "select digest, id from lines where digest {among}"
        numbers = [self.db.numbers(digests.values())]
        known: dict[int, int] = dict(self.db.run(lookup, numbers))
        if len(known) < len(digests):
            [(last,)] = self.db.run("select last_line from queue {for_update}")
            known = dict(self.db.run(lookup, numbers))  # another may just have made some
            new = [line for line, digest in digests.items() if digest not in known]
            rows = [
                (n, line[0], texts[line], digests[line]) for n, line in enumerate(new, last + 1)
            ]
            self.db.insert("lines", ("id", "batch", "tags", "digest"), rows)
            self.db.run("update queue set last_line = ?", [last + len(new)])
            known |= {row[3]: row[0] for row in rows}
        return {line: known[digest] for line, digest in digests.items()}

    def note(self, now: float, actor: int, event: str, detail: str = "") -> None:
        """Record what happened to the whole queue, and have every user read its settings again."""
        [(revision,)] = self.db.run("update queue set revision = revision + 1 returning revision")
        self.db.run(
            "insert into history (item, seq, time, event, actor, status) values (0, ?, ?, ?, ?, ?)",
            [revision, now, event, actor, detail],
        )

    def no_item(self, item: int) -> QueueError:
        return QueueError(f'queue "{self.name}" has no item {item}. It may have been purged.')


def line_digest(batch: str | None, tags: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{batch or ''}\0{tags}".encode()) >> 1


def token() -> int:
    """Random, not counted, since a count that is rolled back gives the same number again."""
    return int.from_bytes(os.urandom(7)) + 1
