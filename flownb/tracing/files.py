"""The state of a file or folder, as text that can be stored and compared later."""

import io
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from os import readlink as _readlink
from os import stat as _stat  # bound now, so that our own looking is never observed
from typing import Any

import xxhash

from flownb.values.digests import digest_of

MISSING, FOLDER, PRESENT = "missing", "folder", "present"
STATUS = ("size", "stat", "link")
LOAD = "load "  # before what `flownb.load` was asked for
other_states: dict[str, Callable[[str, str], str]] = {}  # by how they begin; from layers above
_SETTLED_NS = 2_000_000_000  # a younger file could change again without its times showing it
_CLUTTER = frozenset({".flownb", ".ipynb_checkpoints", "__pycache__", ".DS_Store"})
_MAX_REMEMBERED = 200_000
_remembered: dict[str, str] = {}
_first_links: dict[int, str] = {}  # by inode


def presence(path: str) -> str:
    try:
        return FOLDER if stat.S_ISDIR(_stat(path).st_mode) else PRESENT
    except (OSError, ValueError):
        return MISSING


def content(path: str, earlier: str = "", *, largest: int | None = None) -> str:
    """Return "digest stamp". A file whose stamp is that of an `earlier` state is not read again.

    A file of more than `largest` bytes is not read at all, and its stamp stands for its content.
    """
    try:
        status = _stat(path)
        if earlier == PRESENT or not stat.S_ISREG(status.st_mode):
            return FOLDER if stat.S_ISDIR(status.st_mode) else PRESENT
        stamp = f"{status.st_size},{status.st_mtime_ns},{status.st_ctime_ns},{status.st_ino}"
        if earlier.startswith("~") or (largest is not None and status.st_size > largest):
            return f"~{stamp}"
        for known in (earlier, _remembered.get(path, "")):
            if known.partition(" ")[2] == stamp:
                return known
        settled = time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) > _SETTLED_NS
        digest = xxhash.xxh3_128()
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(min(status.st_size + 1, 1 << 20)):
                digest.update(chunk)
    except (OSError, ValueError):
        return MISSING
    if not settled:
        return digest.hexdigest()
    if len(_remembered) > _MAX_REMEMBERED:
        _remembered.clear()
    _remembered[path] = found = f"{digest.hexdigest()} {stamp}"
    return found


def names_of(path: str) -> list[str]:
    """Return a path and, if that differs, the one that all the names of its file have in common."""
    common = os.path.realpath(path) if os.path.islink(path) else _in_real_folder(path)
    with suppress(OSError):
        if (found := _stat(common)).st_nlink > 1 and stat.S_ISREG(found.st_mode):
            first = _first_links.get(found.st_ino, common)
            is_same = os.path.exists(first) and os.path.samestat(_stat(first), found)
            common = _first_links[found.st_ino] = first if is_same else common
    folder, name = os.path.split(common)
    if name != name.lower() and ignores_case(folder):
        common = os.path.join(folder, name.lower())
    return [path] if common == path else [path, common]


def _in_real_folder(path: str) -> str:
    folder, name = os.path.split(path)
    return path if folder == os.getcwd() else os.path.join(os.path.realpath(folder), name)


@lru_cache(maxsize=1024)
def ignores_case(folder: str) -> bool:
    with suppress(OSError):
        return folder != folder.swapcase() and os.path.samefile(folder, folder.swapcase())
    return False


def _log_handlers() -> list[Any]:
    return [each() for each in getattr(sys.modules.get("logging"), "_handlerList", ())]


def log_files() -> list[str]:
    """Return the files that loggers write to, which raises no event."""
    return [handler.baseFilename for handler in _log_handlers() if hasattr(handler, "baseFilename")]


def log_buffers() -> list[io.StringIO]:
    streams = (getattr(handler, "stream", None) for handler in _log_handlers())
    return [stream for stream in streams if isinstance(stream, io.StringIO)]


def status(how: str, path: str) -> str:
    """Return a file's size, all that `stat` commonly tells of it, or where a link leads."""
    try:
        if how == "link":
            return digest_of(_readlink(path))
        found = _stat(path)
    except (OSError, ValueError):
        return MISSING
    size = FOLDER if stat.S_ISDIR(found.st_mode) else found.st_size
    return f"{size}" if how == "size" else f"{size},{found.st_mtime_ns},{found.st_mode}"


def listing(path: str, pattern: str) -> str:
    """Digest the names that match a pattern. One that starts with "/" also takes folders."""
    try:
        with os.scandir(path) as entries:
            names = [e.name for e in entries if matches(e.name, pattern, e.is_dir())]
    except (OSError, ValueError):
        return MISSING
    return digest_of(sorted(names))


def matches(name: str, pattern: str, is_folder: bool = False) -> bool:
    if name in _CLUTTER:
        return False
    return (is_folder and pattern.startswith("/")) or any(
        fnmatchcase(name.lower(), one.lower()) for one in pattern.split("/")
    )


def state(how: str, path: str, earlier: str = "") -> str:
    """Return what one kind of read sees: "read", "test", one of `STATUS`, or "list PATTERN"."""
    if how == "read":
        return content(path, earlier)
    if how.startswith(LOAD):
        return other_states[LOAD](how, path)
    if how in STATUS:
        return status(how, path)
    return presence(path) if how == "test" else listing(path, how.partition(" ")[2])


def same(one: str, other: str) -> bool:
    return one.partition(" ")[0] == other.partition(" ")[0]


def shown(path: str) -> str:
    """Return a path as the user would write it."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))
