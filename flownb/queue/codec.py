"""The codec writes item data as JSON, and a type that JSON lacks as `{"$": kind, "v": value}`.

Nothing is ever unpickled, so whoever can write to a queue cannot thereby run code in its workers.
"""

import base64
import datetime as dt
import json
import math
import sys
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import lru_cache
from importlib import import_module
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

_PLAIN = frozenset({str, int, float, bool, type(None)})
_write = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
# JSON never has a raw line break inside a string, so this one can only lie between two values.
_write_lines = json.JSONEncoder(ensure_ascii=False, separators=("\n", ":")).encode
_read_plain = json.JSONDecoder().raw_decode


class NotJson(ValueError):
    """A value cannot be encoded. The message says what it is, such as "a value of type set"."""


def encode(value: object) -> bytes:
    try:
        return _write(_tagged(value)).encode(errors="surrogatepass")
    except RecursionError:
        raise NotJson("a value that contains itself, or is nested too deeply") from None
    except ValueError as error:
        raise error if isinstance(error, NotJson) else NotJson("a number too long") from None


def encode_columns(columns: Mapping[Any, Any]) -> list[bytes]:
    """Encode the rows of these lists or Series. Returns none if JSON cannot have their names."""
    if "$" in columns or set(map(type, columns)) != {str}:
        return []
    form = "{" + ",".join(_write(name).replace("%", "%%") + ":%s" for name in columns) + "}"
    rows = zip(*map(_cells, columns.values()), strict=True)
    return [(form % row).encode("utf-8", "surrogatepass") for row in rows]


def _cells(column: Any) -> list[str]:
    if not isinstance(column, list):
        if str(column.dtype).startswith("datetime64"):
            zone = column.dt.tz
            if zone in (None, dt.UTC) or isinstance(zone, ZoneInfo):
                return _timestamp_cells(column, zone)
        column = column.tolist()
    if not (column and set(map(type, column)) <= _PLAIN):
        return [_write(_tagged(value)) for value in column]
    cells = _write_lines(column)[1:-1].split("\n")
    return list(map(_NOT_FINITE.get, cells, cells))


def _timestamp_cells(column: Any, zone: dt.tzinfo | None) -> list[str]:
    """Encode a column of times without making a `Timestamp` for each."""
    import numpy as np

    unit, missing = column.dt.unit, _write(_tag("pandas", "NaT"))
    texts = np.datetime_as_string(column.to_numpy(f"M8[{unit}]"), None, "UTC" if zone else "naive")
    form = _write(_tag("Timestamp", ["%s", getattr(zone, "key", None), unit]))
    return [missing if text == "NaT" else form % text for text in texts.tolist()]


def decode(stored: bytes) -> Any:
    text = stored.decode("utf-8", "surrogatepass")
    return (_read_tagged if '"$"' in text else _read_plain)(text)[0]


def is_missing(value: object) -> bool:
    """Return whether the value is None, NaN, NaT or NA."""
    if value is None or type(value).__name__ == "NAType":
        return True
    return not hasattr(value, "__len__") and bool(value != value)


def plain(value: Any) -> Any:
    """Convert to JSON's own types, for other programs. What is missing or infinite becomes None."""
    if type(value) in _PLAIN:
        return None if type(value) is float and not math.isfinite(value) else value
    if isinstance(value, dict):
        return {str(name): plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if is_missing(value):
        return None
    if hasattr(value, "tolist") and value.dtype.kind not in "mM":
        return plain(value.tolist())
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _tag(kind: str, value: object) -> dict[str, object]:
    return {"$": kind, "v": value}


def _tagged(value: Any) -> object:
    kind = type(value)
    if kind in _PLAIN:
        return _tag("float", repr(value)) if kind is float and not math.isfinite(value) else value
    if isinstance(value, dict):
        if all(type(key) is str for key in value) and "$" not in value:
            return {key: _tagged(part) for key, part in value.items()}
        return _tag("dict", [[_tagged(key), _tagged(part)] for key, part in value.items()])
    if isinstance(value, list | tuple):
        parts = list(map(_tagged, value))
        return parts if isinstance(value, list) else _tag("tuple", parts)
    if kind is dt.datetime:
        return _tag("datetime", [value.isoformat(), _zone(value), value.fold])
    if kind in _AS_TEXT:
        return _tag(kind.__name__, str(value))
    if kind is dt.timedelta:
        return _tag("timedelta", [value.days, value.seconds, value.microseconds])
    if kind is bytes:
        return _tag("bytes", base64.b64encode(value).decode())
    if (np := sys.modules.get("numpy")) and isinstance(value, np.generic | np.ndarray):
        if value.dtype.kind in "mM":
            return _tag("numpy", [str(value.dtype), value.astype("int64").tolist()])
        if value.dtype.kind in "biufUO" and value.dtype.char != "g":
            return _tag("numpy", [str(value.dtype), _tagged(value.tolist())])
    if pd := sys.modules.get("pandas"):
        if value is pd.NaT or value is pd.NA:
            return _tag("pandas", "NaT" if value is pd.NaT else "NA")
        if kind is pd.Timestamp:
            return _tag("Timestamp", [value.isoformat(), _zone(value), value.unit])
        if kind is pd.Timedelta:
            return _tag("Timedelta", _tagged(value.to_timedelta64()))
    raise NotJson(f"a value of type {kind.__name__}")


def _zone(moment: dt.datetime) -> str | None:
    return getattr(moment.tzinfo, "key", None)


def _datetime(text: str, zone: str | None, fold: int) -> dt.datetime:
    moment = dt.datetime.fromisoformat(text)
    return moment.replace(tzinfo=ZoneInfo(zone) if zone else moment.tzinfo, fold=fold)


@lru_cache(maxsize=4096)  # a column of days has few values
def _timestamp(text: str, zone: str | None, unit: str) -> object:
    moment = import_module("pandas").Timestamp(text).as_unit(unit)
    return moment.tz_convert(zone) if zone else moment


def _numpy(dtype: str, value: object) -> object:
    np = import_module("numpy")
    return np.array(value, "int64" if np.dtype(dtype).kind in "mM" else dtype).astype(dtype)[()]


_NOT_FINITE = {_write_lines(n): _write(_tagged(n)) for n in (math.nan, math.inf, -math.inf)}
_AS_TEXT = (dt.date, dt.time, Decimal, UUID)
_READERS: dict[str, Callable[[Any], object]] = {
    "float": float,
    "dict": dict,
    "tuple": tuple,
    "datetime": lambda parts: _datetime(*parts),
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "Decimal": Decimal,
    "UUID": UUID,
    "timedelta": lambda parts: dt.timedelta(*parts),
    "bytes": base64.b64decode,
    "numpy": lambda parts: _numpy(*parts),
    "pandas": lambda name: getattr(import_module("pandas"), "NaT" if name == "NaT" else "NA"),
    "Timestamp": lambda parts: _timestamp(*parts),
    "Timedelta": lambda value: import_module("pandas").Timedelta(value),
}
_read_tagged = json.JSONDecoder(
    object_hook=lambda found: _READERS[found["$"]](found["v"]) if "$" in found else found
).raw_decode
