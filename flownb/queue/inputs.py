"""These functions check and encode what users give a queue: settings, filters, rows and results."""

import datetime as dt
import fnmatch
import glob
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import islice, repeat
from typing import Any, NamedTuple

from flownb.engine.errors import suggest
from flownb.flow.options import seconds
from flownb.queue import codec
from flownb.queue.errors import QueueError

Tags = str | Iterable[str] | None
MAX_TEXT_LENGTH = 500
MAX_INTEGER = 1_000_000_000
MIN_TIMESTAMP = 1e9  # as a delay this would be 31 years, so such a number is a `time.time()`
MAX_ITEM_BYTES = 1_000_000  # bytes of JSON, for an item's data and for its result
MAX_ROWS = 5_000_000  # so that an endless generator is refused


def text(what: str, value: object, *, empty: bool = False) -> str:
    if not isinstance(value, str) or not (value or empty):
        raise QueueError(f"{what} must be text{'' if empty else ', and not empty'}, not {value!r}.")
    if len(value) > MAX_TEXT_LENGTH:
        raise QueueError(f"{what} has {len(value):,} characters; the most is {MAX_TEXT_LENGTH}.")
    if re.search("[\0\ud800-\udfff]", value):
        raise QueueError(f"{what} {value!r} has a character that a database cannot store.")
    return str(value)


def status(value: object) -> str:
    return "" if codec.is_missing(value) else text("a status", value, empty=True)


def batch_name(value: object) -> str:
    return text("a batch's name", str(value) if isinstance(value, dt.date) else value)


def tags(value: Any) -> frozenset[str]:
    if codec.is_missing(value):
        return frozenset()
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    found = frozenset(text("a tag", tag) for tag in value)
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
    return 0 if codec.is_missing(value) else integer("a priority", value, -MAX_INTEGER)


def item_id(value: object) -> int:
    return integer("an item's id", value, 1, 2**62)


def duration(what: str, value: object) -> float:
    """Return a duration in seconds, which may be 0."""
    try:
        return 0.0 if value in (0, "0s", "0d", dt.timedelta(0)) else seconds(value)
    except (ValueError, TypeError, KeyError):
        wanted = 'a duration such as 30, "90s", "10m" or "7d"'
        raise QueueError(f"{what} must be {wanted}, not {value!r}.") from None


def secret(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise QueueError("a secret must be text, and not empty.")
    return value


def positive_duration(what: str, value: object) -> float:
    if length := duration(what, value):
        return length
    raise QueueError(f"{what} must be longer than 0 seconds.")


def settings(
    key: Any, max_attempts: object, backoff: object, lease: object, ageing: object
) -> dict[str, Any]:
    """Check the settings of a queue, and return those that were given."""
    given: dict[str, Any] = {}
    if key is not None:
        columns = key if isinstance(key, list | tuple) else [key]
        given["key"] = [text("`key`, a column's name,", column) for column in columns]
    if max_attempts is not None:
        given["max_attempts"] = integer("`max_attempts`", max_attempts, 1)
    if backoff is not None:
        given["backoff"] = duration("`backoff`", backoff)
    if lease is not None:
        given["lease"] = positive_duration("`lease`", lease)
    if ageing is not None:
        given["ageing"] = duration("`ageing`", ageing)
    return given


class TimeSpec(NamedTuple):
    """A time, or a delay that is kept as one so that it counts from the database's clock."""

    seconds: float
    relative: bool

    def at(self, now: float) -> float:
        return now + self.seconds if self.relative else self.seconds


def time_spec(what: str, given: Any) -> TimeSpec | None:
    """Parse a delay from now, or a time, which is in this machine's zone unless it has its own."""
    if codec.is_missing(given):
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


def filter_terms(tags: Tags) -> tuple[str, ...]:
    """Split a tag filter such as `+vip;-test*` at each `;`. In a list, each entry is one term."""
    if tags is None:
        return ()
    if not isinstance(tags, str):
        listed = tags if isinstance(tags, Iterable) else [tags]
        return tuple(text("a filter's term", term) for term in listed)
    terms = [term.strip() for term in re.findall(r"((?:\\.?|[^;\\])*)(?:;|$)", tags, re.DOTALL)]
    while terms and not terms[-1]:
        terms.pop()
    for term in terms:
        if re.search(r"[\s,][+-][^\s+-]", term):
            raise _malformed(term, "seems to be two terms with no `;` between them")
    return tuple(terms)


def parse_term(term: str) -> tuple[bool, Callable[[str], object]]:
    """Return whether a matching tag is wanted or forbidden, and the function that matches one."""
    pattern = term[1:].strip() if term.startswith(("+", "-")) else term
    if not pattern:
        raise _malformed(term, "names no tag")
    if pattern[0] in "+-":
        raise _malformed(term, "has two signs")
    pieces = re.findall(r"\\.?|.", pattern, re.DOTALL)
    if pieces[-1] == "\\":
        raise _malformed(term, "ends in a backslash")
    wildcard = "".join(piece if piece == "*" else glob.escape(piece[-1]) for piece in pieces)
    return not term.startswith("-"), re.compile(fnmatch.translate(wildcard)).match


def _malformed(term: str, problem: str) -> QueueError:
    return QueueError(
        f'the tag filter\'s term {term!r} {problem}. Write it like "+vip;-test;+region:*", '
        "with a backslash before any + - ; or * that is part of a tag."
    )


ADD_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "priority": priority,
    "tags": tags,
    "status": status,
    "not_before": partial(time_spec, "`not_before`"),
    "deadline": partial(time_spec, "a deadline"),
}


class Rows:
    """The checked and encoded rows of one `add`, read by column where possible for speed."""

    def __init__(self, given: Any, options: Mapping[str, Any]) -> None:
        self._index = None
        if _is_pandas(given, "DataFrame"):
            self._index, self._columns = given.index, _frame_columns(given)
            self.size = len(given) if self._columns else 0
        else:
            self.dicts = dicts = _dicts(given)
            names = dicts[0] if len(set(map(tuple, dicts))) == 1 else ()
            self._columns = {name: [row[name] for row in dicts] for name in names}
            self.size = len(dicts)
        self.data = self._encoded()
        # A value for each row; absent where all have the default.
        self.options = {
            name: self._for_each_row(name, value)
            for name, value in options.items()
            if value is not None
        }

    @cached_property
    def dicts(self) -> list[dict[Any, Any]]:
        # Not a frame's `to_dict`, which turns NA into None.
        rows = zip(*map(self._column, self._columns), strict=True)
        return [dict(zip(self._columns, row, strict=True)) for row in rows]

    def _column(self, name: Any) -> list[Any]:
        if (column := self._columns.get(name)) is None:
            return [row.get(name) for row in self.dicts]
        return column if isinstance(column, list) else column.tolist()

    def _encoded(self) -> list[bytes]:
        with suppress(ValueError, RecursionError):  # found again below, with its row and column
            data = codec.encode_columns(self._columns)
            if data and max(map(len, data)) <= MAX_ITEM_BYTES:
                return data
        return [encode_row(f"row {number}", row) for number, row in enumerate(self.dicts)]

    def _for_each_row(self, name: str, value: Any) -> list[Any]:
        """An option is one value for all rows, a function of the row, or a value for each."""
        check = ADD_OPTIONS[name]
        several = isinstance(value, Iterable) and not isinstance(value, str)
        if _is_pandas(value, "Series"):
            if self._index is not None and not value.index.equals(self._index):
                raise QueueError(f"`{name}` has another index than the frame. Reindex it first.")
            value = value.tolist()
        elif several:
            value = list(value)
            several = name != "tags" or not all(isinstance(tag, str) for tag in value)
        if not (several or callable(value)):
            return [check(value)] * self.size
        if several and len(value) != self.size:
            raise QueueError(f"`{name}` has {len(value):,} values for {self.size:,} rows.")
        checked: list[Any] = []
        cached_check = lru_cache(1024)(check)
        per_row = value if several else map(value, self.dicts)
        try:
            for each in per_row:
                checked.append(cached_check(each) if type(each) in (str, int) else check(each))
        except QueueError as error:
            raise QueueError(f"row {len(checked)}: {error} Nothing was added.") from None
        return checked

    def keys(self, key: Sequence[str]) -> list[bytes]:
        parts = []
        for name in key:
            column = list(map(_key_part, self._column(name)))
            if None in column:
                row = self.dicts[number := column.index(None)]
                names = ", ".join(map(repr, row))[:200]
                lack = "is empty in" if name in row else f"has the columns {names}, and not"
                raise QueueError(
                    f"row {number} (counting from 0) {lack} the key column {name!r}. "
                    "Nothing was added."
                )
            parts.append(column)
        return list(map(bytes.join, repeat(b"\0"), zip(*parts, strict=True)))


def check_option_names(method: str, given: Iterable[str], known: Collection[str]) -> None:
    if unknown := set(given).difference(known):
        name = unknown.pop()
        raise QueueError(f"`{method}` has no option `{name}`.{suggest(name, known)}")


def _is_pandas(value: object, kind: str) -> bool:
    return "pandas" in sys.modules and isinstance(value, getattr(sys.modules["pandas"], kind))


def _frame_columns(frame: Any) -> dict[Any, Any]:
    if named := [name for name in frame.index.names if name not in (None, *frame.columns)]:
        frame = frame.reset_index(named)
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise QueueError(f"the frame has two columns named {twice!r}. Rename one.")
    return {name: frame.iloc[:, n] for n, name in enumerate(frame.columns.tolist())}


def _dicts(given: Any) -> list[dict[Any, Any]]:
    if hasattr(given, "to_dicts"):  # Polars
        given = given.to_dicts()
    if isinstance(given, Mapping):
        return [dict(given)]
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise QueueError(f"items are dicts or a DataFrame's rows, not a {type(given).__name__}.")
    rows = list(islice(given, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise QueueError(f"one `add` takes {MAX_ROWS:,} dicts at most. Nothing was added.")
    if set(map(type, rows)) <= {dict}:
        return rows
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise QueueError(
                f"row {number} is a {type(row).__name__}, but an item is a dict, such as "
                '{"value": …}. Nothing was added.'
            )
    return list(map(dict, rows))


def _encode(what: str, value: object) -> bytes:
    try:
        encoded = codec.encode(value)
    except codec.NotJson as error:
        raise QueueError(
            f"{what} holds {error}, which cannot be stored as JSON. Convert it to text, a number, "
            "a list or a dict. Nothing was stored."
        ) from None
    if len(encoded) > MAX_ITEM_BYTES:
        raise QueueError(
            f"{what} takes {len(encoded):,} bytes; the most is {MAX_ITEM_BYTES:,}. Keep the "
            "content in a file and store its path. Nothing was stored."
        )
    return encoded


def encode_row(what: str, row: dict[Any, Any]) -> bytes:
    try:
        return _encode(what, row)
    except QueueError:
        for column, value in row.items():
            _encode(f"{what}, column {column!r},", value)
        raise


def encode_result(item: int, value: object) -> bytes | None:
    return None if value is None else _encode(f"the result of item {item}", value)


def replacement(item: int, key: Sequence[str], old: dict[Any, Any], new: object) -> bytes:
    what = f"the data of item {item}"
    if not isinstance(new, Mapping):
        raise QueueError(f"{what} must be a dict, not a {type(new).__name__}.")
    encoded = encode_row(what, dict(new))
    if key_bytes(new, key) != key_bytes(old, key):
        raise QueueError(f"{what} must keep its key, {', '.join(key)}. Add a new item instead.")
    return encoded


def key_of(row: Mapping[Any, Any], key: Sequence[str]) -> Any:
    return row.get(key[0]) if len(key) == 1 else tuple(map(row.get, key)) or None


def key_bytes(row: Mapping[Any, Any], key: Sequence[str]) -> bytes:
    return b"\0".join(_key_part(row.get(name)) or b"" for name in key)


def _key_part(part: Any) -> bytes | None:
    """Encode equal values alike, although a frame may turn 7 into 7.0 or a NumPy number."""
    if type(part) not in (str, int):
        if codec.is_missing(part):
            return None
        if getattr(getattr(part, "dtype", None), "kind", "O") in "iufU":
            part = part.tolist()
        if isinstance(part, float) and part.is_integer():
            part = int(part)
        elif hasattr(part, "isoformat"):
            part = part.isoformat()
    return ascii(part).encode() if type(part) in (str, int) else codec.encode(part)
