"""One work item, as a handler or an operator holds it."""

import datetime as dt
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any

from flownb.db.database import Row
from flownb.lanes.job import summary, user_traceback
from flownb.queue import codec, moves, rows, values
from flownb.queue.errors import LeaseLost, QueueError
from flownb.queue.filters import tags_of
from flownb.queue.ledger import Ledger
from flownb.queue.moves import Change
from flownb.queue.vault import MASK, Vault
from flownb.values.secrets import mask

LONGEST_ERROR = 8_000  # characters kept of an error's text, and of its traceback
_UNSET: Any = object()
_NO_TAGS = ()
Step = Callable[["Item"], Any]


class Item:
    """It shows the item as of its own last change; `Queue.get` looks again."""

    __slots__ = ("_actor", "_began", "_hold", "_ledger", "_row", "_vault", "data", "id")

    def __init__(
        self, ledger: Ledger, vault: Vault, row: Row, actor: int = 0, hold: int = 0
    ) -> None:
        self._ledger = ledger
        self._vault = vault
        self._row = row
        self._actor = actor
        self._hold = hold
        self._began = perf_counter()
        self.id: int = row[0]
        self.data: dict[str, Any] = vault.read(row[0], b"data", row[moves.DATA])

    def _column(self, index: int) -> Any:
        if index >= len(self._row):  # a claim reads no more than every handler needs
            self._row, self._vault = moves.look_up(self._ledger, self.id), self._ledger.vault
        return self._row[index]

    @property
    def key(self) -> Any:
        """The value of the queue's key column, a tuple for several columns, or None."""
        return rows.key_of(self.data, self._ledger.settings.key)

    @property
    def attempt(self) -> int:
        """Which try this is, counting from 1."""
        return int(self._row[moves.ATTEMPT])

    @property
    def state(self) -> str:
        return str(self._column(moves.STATE))

    @property
    def status(self) -> str:
        return str(self._column(moves.STATUS))

    @property
    def priority(self) -> int:
        return int(self._column(moves.PRIORITY))

    @property
    def tags(self) -> list[str]:
        return list(tags_of(self._column(moves.TAGS)))

    @property
    def batch(self) -> str | None:
        return self._column(moves.BATCH)  # type: ignore[no-any-return]

    @property
    def deadline(self) -> dt.datetime | None:
        moment = self._column(moves.DEADLINE)
        return None if moment is None else dt.datetime.fromtimestamp(moment, dt.UTC)

    @property
    def result(self) -> Any:
        stored = self._column(moves.RESULT)
        return self._vault.read(self.id, b"result", stored)

    @property
    def error(self) -> str | None:
        """Why its latest failed attempt failed."""
        return self._failure()[0]

    @property
    def traceback(self) -> str | None:
        return self._failure()[1]

    def _failure(self) -> list[str | None]:
        stored = self._column(moves.ERROR)
        return self._vault.read(self.id, b"error", stored) or [None, None]

    def update(
        self,
        *,
        status: str | None = _UNSET,
        priority: int = _UNSET,
        tags: Iterable[str] = _UNSET,
        deadline: object = _UNSET,
        data: Mapping[str, Any] = _UNSET,
    ) -> None:
        """Store these at once. `tags` and `data` replace what the item has. Renews its lease."""
        change = Change("update", tags=None if tags is _UNSET else values.tags(tags))
        if status is not _UNSET:
            change.columns["status"] = values.status(status)
        if priority is not _UNSET:
            change.columns["priority"] = values.priority(priority)
        if deadline is not _UNSET:
            change.columns["deadline"] = values.when("a deadline", deadline)
        if data is not _UNSET:
            stored = self._vault.read(self.id, b"data", self._row[moves.DATA])
            key = self._ledger.settings.key
            change.columns["data"] = rows.replacement(self.id, key, stored, data)
        self._apply(change)
        if data is not _UNSET and data is not self.data:
            self.data = dict(data)

    def tag(self, *tags: str) -> None:
        self._apply(Change("update", add=values.tags(tags)))

    def untag(self, *tags: str) -> None:
        self._apply(Change("update", remove=values.tags(tags)))

    def renew(self) -> None:
        """Start the lease again. `work` does this by itself."""
        if self._hold not in self._ledger.write(moves.renew, self._ledger, [self._hold]):
            raise LeaseLost(f"item {self.id} is not held any more, so it has no lease to renew.")

    def complete(self, result: object = None, tags: Iterable[str] = _NO_TAGS) -> None:
        """`tags` are added to those that it has."""
        change = Change("complete", {"result": rows.encode_result(self.id, result)})
        if tags is not _NO_TAGS:
            change.add = values.tags(tags)
        self._apply(change)

    def fail(self, reason: object, retry: bool = False, tags: Iterable[str] = ()) -> None:
        """A business exception or, with `retry`, a system exception that is tried again."""
        self._apply(failure(reason, retry, values.tags(tags)))

    def defer(self, until: object) -> None:
        """Put it back until a time, or for a delay such as "10m". Costs no attempt."""
        moment = values.when("`until`", until)
        if moment is None:
            raise QueueError('`defer` needs a time or a delay, such as `item.defer("10m")`.')
        self._apply(Change("defer", until=moment))

    def release(self) -> None:
        """Put it back in its place in line. Costs no attempt."""
        self._apply(Change("release"))

    def _apply(self, change: Change) -> None:
        ledger, ending = self._ledger, change.kind != "update"
        if ending and self._hold:
            change.worked = perf_counter() - self._began
        if change.kind == "complete" and not change.add and self._hold and self._untried():
            done = [(self.id, change.columns["result"], change.worked)]
            if not ledger.write(moves.complete_all, ledger, self._hold, done):
                raise moves.lease_lost(ledger, self.id)
            self._row = self._row[: moves.STATE]
        else:
            actor = self._actor or ledger.me()
            self._row = ledger.write(moves.apply, ledger, actor, self.id, self._hold, change)
            self._vault = ledger.vault
        if ending:
            self._hold = 0

    def _untried(self) -> bool:
        """No failure has left a tag on it, so it can be completed without being read."""
        return self._row[moves.ATTEMPT] == 1 and self._row[moves.FAILED] is None

    def steps(self, steps: Mapping[str, Step]) -> Any:
        """Call each function with the item, skipping those that an earlier attempt finished.

        After each, its name becomes the status and `item.data` is saved, so a step can leave
        values there for later ones. Returns the last value. Await it if any step is async.
        """
        names = [values.text("a step's name", name) for name in steps]
        left = names[names.index(self.status) + 1 :] if self.status in names else names
        if any(map(inspect.iscoroutinefunction, steps.values())):
            return self._steps_async(steps, left)
        value = None
        for step in self._recording(steps, left):
            value = step(self)
            if inspect.iscoroutine(value):
                value.close()
                raise QueueError("a step returned a coroutine. Write that step as an `async def`.")
        return value

    async def _steps_async(self, steps: Mapping[str, Step], left: list[str]) -> Any:
        value = None
        for step in self._recording(steps, left):
            value = step(self)
            if inspect.isawaitable(value):
                value = await value
        return value

    def _recording(self, steps: Mapping[str, Step], left: list[str]) -> Iterator[Step]:
        for name in left:
            yield steps[name]
            self.update(status=name, data=self.data)

    def __repr__(self) -> str:
        key = MASK if self._vault.cipher else repr(self.key)
        named = f", key {key}" if self._ledger.settings.key else ""
        return f"<Item {self.id} of {self._ledger.name!r}{named}: {self.state}>"

    def __reduce__(self) -> Any:
        raise TypeError("an Item belongs to its worker; pass on `item.id` or `item.data`")


def failure(reason: object, retry: bool, tags: frozenset[str] = frozenset()) -> Change:
    if isinstance(reason, BaseException):
        trace = user_traceback(reason)
        try:
            text = summary(reason)
        except Exception:  # its own `__str__` is broken
            text = type(reason).__name__
    else:
        text, trace = str(reason), ""
    error = [mask(text)[:LONGEST_ERROR], mask(trace)[-LONGEST_ERROR:]]
    return Change("fail", {"error": codec.encode(error)}, add=tags, retry=retry)
