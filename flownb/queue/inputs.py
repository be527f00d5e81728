"""Checks on the small things that users give a queue: names, tags, priorities and times."""

import datetime as dt
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from flownb.flow.options import seconds
from flownb.queue.codec import is_missing
from flownb.queue.errors import QueueError

MAX_TEXT_LENGTH = 500
MAX_INTEGER = 1_000_000_000
MIN_TIMESTAMP = 1e9  # as a delay this would be 31 years, so such a number is a `time.time()`


def text(what: str, value: object, *, empty: bool = False) -> str:
    if not isinstance(value, str) or not (value or empty):
        raise QueueError(f"{what} must be text{'' if empty else ', and not empty'}, not {value!r}.")
    if len(value) > MAX_TEXT_LENGTH:
        raise QueueError(f"{what} has {len(value):,} characters; the most is {MAX_TEXT_LENGTH}.")
    if re.search("[\0\ud800-\udfff]", value):
        raise QueueError(f"{what} {value!r} has a character that a database cannot store.")
    return str(value)


def status(value: object) -> str:
    return "" if is_missing(value) else text("a status", value, empty=True)


def batch_name(value: object) -> str:
    return text("a batch's name", str(value) if isinstance(value, dt.date) else value)


def tags(value: Any) -> frozenset[str]:
    if is_missing(value):
        return frozenset()
    several = isinstance(value, Iterable) and not isinstance(value, str)
    found = frozenset(text("a tag", tag) for tag in (value if several else [value]))
    for tag in found:
        if tag != tag.strip():
            raise QueueError(f"the tag {tag!r} starts or ends with a space. Strip it.")
    return found


def integer(what: str, value: Any, minimum: int, maximum: int = MAX_INTEGER) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if int(value) == value and minimum <= value <= maximum:
            return int(value)
    raise QueueError(
        f"{what} must be a whole number from {minimum:,} to {maximum:,}, not {value!r}."
    )


def priority(value: object) -> int:
    return 0 if is_missing(value) else integer("a priority", value, -MAX_INTEGER)


def item_id(value: object) -> int:
    return integer("an item's id", value, 1, 2**62)


def duration(what: str, value: object) -> float:
    """Seconds, which may be none."""
    try:
        return 0.0 if value in (0, "0s", "0d", dt.timedelta(0)) else seconds(value)
    except (ValueError, TypeError, KeyError):
        wanted = 'a duration such as 30, "90s", "10m" or "7d"'
        raise QueueError(f"{what} must be {wanted}, not {value!r}.") from None


class TimeSpec(NamedTuple):
    """A delay stays one until it is used, so that it counts from the database's clock."""

    seconds: float
    relative: bool

    def at(self, now: float) -> float:
        return now + self.seconds if self.relative else self.seconds


def time_spec(what: str, given: Any) -> TimeSpec | None:
    """A time, in this machine's zone unless it has one of its own, or a delay from now."""
    if is_missing(given):
        return None
    value = given
    with suppress(ValueError, TypeError, KeyError, OverflowError, OSError):
        if getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M"):
            value = value.astype(f"{value.dtype.kind}8[us]").item()
        if isinstance(value, str) and re.match(r"\d\d?:\d\d", value):
            value = dt.time.fromisoformat(value.zfill(5))
        elif isinstance(value, str) and re.match(r"\d{4}-\d", value):
            value = dt.datetime.fromisoformat(value)
        if isinstance(value, dt.time):
            value = dt.datetime.combine(dt.datetime.now(value.tzinfo), value)
        if isinstance(value, dt.date):
            # Through `combine`, since pandas alone takes a time with no zone to be in UTC.
            clock = value.timetz() if isinstance(value, dt.datetime) else dt.time()
            return TimeSpec(dt.datetime.combine(value, clock).timestamp(), False)
        if isinstance(value, dt.timedelta):
            return TimeSpec(value.total_seconds(), True)
        number = 0.0 if value == 0 else seconds(value)
        dt.datetime.fromtimestamp(number)  # refuses milliseconds given as seconds
        return TimeSpec(number, number < MIN_TIMESTAMP)
    raise QueueError(
        f'{what} must be a datetime, a time such as "17:30" or a delay such as "10m", '
        f"not {given!r}."
    )
