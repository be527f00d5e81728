"""Keeps the values of secret-named environment variables out of the store and the log."""

import os
import re
from collections.abc import Iterable
from typing import Any

from flownb.values.pickling import Packed

MIN_LENGTH = 6  # shorter values would match by chance
_NAME = re.compile(
    r"SECRET|PASSW(OR)?D|CREDENTIAL|API_?KEY|(^|_)(TOKEN|KEY|PASS|PAT|AUTH)$|(^|_)TOKEN_|ACCESS_KEY",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_seen: tuple[dict[Any, Any], dict[str, str]] = ({}, {})


def secrets() -> dict[str, str]:
    """Return each secret value, longest first, with its variable's name."""
    global _seen
    # The raw table: comparing it is quick, and is not a task reading its environment.
    raw = vars(os.environ)["_data"]
    if raw != _seen[0]:
        raw, found = dict(raw), {}
        for name, value in ((os.fsdecode(k), os.fsdecode(v)) for k, v in raw.items()):
            if _NAME.search(name) and not name.endswith(("_FILE", "_PATH", "_DIR", "_URL")):
                found[value] = name
            elif match := _URL_PASSWORD.search(value):
                found[match[1]] = name
        longest_first = sorted(found, key=len, reverse=True)
        _seen = raw, {value: found[value] for value in longest_first if len(value) >= MIN_LENGTH}
    return _seen[1]


def mask(text: str) -> str:
    for value, name in secrets().items():
        if value in text:
            text = text.replace(value, f"[{name}]")
    return text


def without_secrets(packed: Packed) -> Packed:
    """Return the pickle itself, if it is fit to be stored."""
    if name := _secret_in(packed.data, packed.buffers):
        raise TypeError(f"it holds the secret {name}")
    return packed


def _secret_in(data: bytes, buffers: Iterable[memoryview] = ()) -> str:
    """Return the name of a secret whose value is in this pickle, or nothing."""
    for value, name in secrets().items():
        needle = os.fsencode(value)
        wide = value.encode("utf-32-le", "replace")  # how NumPy holds text
        if needle in data or wide in data:
            return name
        for buffer in buffers:
            kind = getattr(getattr(buffer.obj, "dtype", None), "kind", "S")
            if kind in "SUVu" and re.search(re.escape(wide if kind == "U" else needle), buffer):
                return name
    return ""
