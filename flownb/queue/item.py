"""`Item` is one work item, as a handler or an operator holds it."""

import datetime as dt
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any

from flownb.db.database import Row
from flownb.engine.errors import FlowError
from flownb.lanes.job import summary, user_traceback
from flownb.queue import codec, inputs, transitions
from flownb.queue.encryption import Encryption
from flownb.queue.errors import LeaseLost, QueueError
from flownb.queue.storage import Storage, decode_tags
from flownb.queue.transitions import Change
from flownb.values.secrets import mask

MAX_ERROR_LENGTH = 8_000  # characters kept of an error's text, and of its traceback
_UNSET: Any = object()
Step = Callable[["Item"], Any]


class Item:
    """A work item as of its own last change. `Queue.get` reads it again."""

    __slots__ = ("_actor", "_encryption", "_row", "_started", "_storage", "_token", "data", "id")

    def __init__(
        self, storage: Storage, encryption: Encryption, row: Row, actor: int = 0, token: int = 0
    ) -> None:
        self._storage = storage
        self._encryption = encryption
        self._row = row
        self._actor = actor
        self._token = token
        self._started = perf_counter()
        self.id: int = row[0]
        self.data: dict[str, Any] = encryption.read(row[0], b"data", row[transitions.DATA])

    def _column(self, index: int) -> Any:
        if index >= len(self._row):  # a claim reads no more than every handler needs
            self._row = transitions.look_up(self._storage, self.id)
            self._encryption = self._storage.encryption
        return self._row[index]

    @property
    def key(self) -> Any:
        """The key is the value of the queue's key column, a tuple for several columns, or None."""
        return inputs.key_of(self.data, self._storage.settings.key)

    @property
    def attempt(self) -> int:
        """The number of this attempt, counting from 1."""
        return int(self._row[transitions.ATTEMPT])

    @property
    def state(self) -> str:
        return str(self._column(transitions.STATE))

    @property
    def status(self) -> str:
        return str(self._column(transitions.STATUS))

    @property
    def priority(self) -> int:
        return int(self._column(transitions.PRIORITY))

    @property
    def tags(self) -> list[str]:
        return list(decode_tags(self._column(transitions.TAGS)))

    @property
    def batch(self) -> str | None:
        return self._column(transitions.BATCH)  # type: ignore[no-any-return]

    @property
    def deadline(self) -> dt.datetime | None:
        moment = self._column(transitions.DEADLINE)
        return None if moment is None else dt.datetime.fromtimestamp(moment, dt.UTC)

    @property
    def result(self) -> Any:
        stored = self._column(transitions.RESULT)
        return self._encryption.read(self.id, b"result", stored)

    @property
    def error(self) -> str | None:
        """The reason why the item's latest failed attempt failed."""
        return self._failure()[0]

    @property
    def traceback(self) -> str | None:
        return self._failure()[1]

    def _failure(self) -> list[str | None]:
        stored = self._column(transitions.ERROR)
        return self._encryption.read(self.id, b"error", stored) or [None, None]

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
        change = Change("update", tags=None if tags is _UNSET else inputs.tags(tags))
        if status is not _UNSET:
            change.columns["status"] = inputs.status(status)
        if priority is not _UNSET:
            change.columns["priority"] = inputs.priority(priority)
        if deadline is not _UNSET:
            change.columns["deadline"] = inputs.time_spec("a deadline", deadline)
        if data is not _UNSET:
            stored = self._encryption.read(self.id, b"data", self._row[transitions.DATA])
            key = self._storage.settings.key
            change.columns["data"] = inputs.replacement(self.id, key, stored, data)
        self._apply(change)
        if data is not _UNSET and data is not self.data:
            self.data = dict(data)

    def tag(self, *tags: str) -> None:
        self._apply(Change("update", add=inputs.tags(tags)))

    def untag(self, *tags: str) -> None:
        self._apply(Change("update", remove=inputs.tags(tags)))

    def renew(self) -> None:
        """Start the lease again. `work` does this by itself."""
        if not self._storage.write(transitions.renew, self._token):
            raise LeaseLost(f"item {self.id} is not held any more, so it has no lease to renew.")

    def complete(self, result: object = None, tags: Iterable[str] | None = None) -> None:
        """Mark the item as completed. `tags` are added to those that it has."""
        change = Change("complete", {"result": inputs.encode_result(self.id, result)})
        if tags is not None:
            change.add = inputs.tags(tags)
        self._apply(change)

    def fail(self, reason: object, retry: bool = False, tags: Iterable[str] = ()) -> None:
        """Record a business exception or, with `retry`, a system exception that is tried again."""
        self._apply(failure(reason, retry, inputs.tags(tags)))

    def defer(self, until: object) -> None:
        """Put it back until a time, or for a delay such as "10m". Costs no attempt."""
        moment = inputs.time_spec("`until`", until)
        if moment is None:
            raise QueueError('`defer` needs a time or a delay, such as `item.defer("10m")`.')
        self._apply(Change("defer", until=moment))

    def release(self) -> None:
        """Put it back in its place in line. Costs no attempt."""
        self._apply(Change("release"))

    def _apply(self, change: Change) -> None:
        storage, ending = self._storage, change.kind != "update"
        if ending and self._token:
            change.worked = perf_counter() - self._started
        if change.kind == "complete" and self._complete_unread(change):
            self._row = self._row[: transitions.STATE]
        else:
            actor = self._actor or storage.process_actor()
            self._row = storage.write(transitions.apply, actor, self.id, self._token, change)
            self._encryption = storage.encryption
        if ending:
            self._token = 0

    def _complete_unread(self, change: Change) -> bool:
        """Try the quick way. If it changes nothing, `transitions.apply` finds out why."""
        if change.add or not (self._token and self._is_first_attempt()):
            return False
        outcome = self._token, self.id, change.columns["result"], change.worked
        return bool(self._storage.autocommit(transitions.complete_one, *outcome))

    def _is_first_attempt(self) -> bool:
        """Return whether no failure has tagged the item, so that it can be completed unread."""
        return self._row[transitions.ATTEMPT] == 1 and self._row[transitions.FAILED] is None

    def steps(self, steps: Mapping[str, Step]) -> Any:
        """Call each function with the item, skipping those that an earlier attempt finished.

        After each, its name becomes the status and `item.data` is saved, so a step can leave
        values there for later ones. Returns the last value. Await it if any step is async.
        """
        left = self._steps_left(steps)
        if any(map(inspect.iscoroutinefunction, steps.values())):
            return self._steps_async(left)
        value = None
        for step in left:
            value = step(self)
            if inspect.iscoroutine(value):
                value.close()
                raise QueueError("a step returned a coroutine. Write that step as an `async def`.")
        return value

    async def _steps_async(self, left: Iterator[Step]) -> Any:
        value = None
        for step in left:
            value = step(self)
            if inspect.isawaitable(value):
                value = await value
        return value

    def _steps_left(self, steps: Mapping[str, Step]) -> Iterator[Step]:
        """Yield each unfinished step, and record it as finished when the next is asked for."""
        names = [inputs.text("a step's name", name) for name in steps]
        for name in names[names.index(self.status) + 1 :] if self.status in names else names:
            yield steps[name]
            self.update(status=name, data=self.data)

    def __repr__(self) -> str:
        key = self._encryption.shown(repr(self.key))
        named = f", key {key}" if self._storage.settings.key else ""
        return f"<Item {self.id} of {self._storage.name!r}{named}: {self.state}>"

    def __reduce__(self) -> Any:
        raise TypeError("an Item belongs to its worker; pass on `item.id` or `item.data`")


def failure(reason: object, retry: bool, tags: frozenset[str] = frozenset()) -> Change:
    """Return the change that records a failure, with secrets masked in its text."""
    if isinstance(reason, BaseException):
        trace, text = user_traceback(reason), summary(reason)
    else:
        trace, text = "", str(reason)
    error = [mask(text)[:MAX_ERROR_LENGTH], mask(trace)[-MAX_ERROR_LENGTH:]]
    return Change("fail", {"error": codec.encode(error)}, add=tags, retry=retry)


def permanent_failure(error: FlowError) -> Change:
    """Return the change for a system exception that another attempt would not cure."""
    return failure(str(error), False, frozenset({transitions.SYSTEM}))
