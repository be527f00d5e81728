"""What users give a queue to keep, checked and encoded: rows with their options, and results."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import islice, repeat
from typing import Any

from flownb.engine.errors import suggest
from flownb.queue import codec, inputs
from flownb.queue.errors import QueueError

MAX_ITEM_BYTES = 1_000_000  # bytes of JSON, for an item's data and for its result
MAX_ROWS = 5_000_000  # so that an endless generator is refused
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "priority": inputs.priority,
    "tags": inputs.tags,
    "status": inputs.status,
    "not_before": partial(inputs.time_spec, "`not_before`"),
    "deadline": partial(inputs.time_spec, "a deadline"),
}


class Rows:
    """The rows of one `add`. They are read by column where possible, which is much quicker."""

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
        check = _CHECKS[name]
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
        remembered = lru_cache(1024)(check)
        try:
            for each in value if several else map(value, self.dicts):
                checked.append(remembered(each) if type(each) in (str, int) else check(each))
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


def check_options(names: Iterable[str]) -> None:
    for name in set(names).difference(_CHECKS):
        raise QueueError(f"`add` has no option `{name}`.{suggest(name, _CHECKS)}")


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
    """The same for equal values, although a frame may turn 7 into 7.0 or a NumPy number."""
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
