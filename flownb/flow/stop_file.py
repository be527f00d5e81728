"""How `flownb stop` reaches a run: through files in the store, so from any machine that shares it.

A run holds a lock of its own for as long as it listens, which tells it from one that was killed.
"""

import json
import os
import platform
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flownb.db.folder import StoreError, prepare
from flownb.flow.work import WorkHost

_PARTS = (".json", ".stop", ".now", ".lock")


class StopFile:
    def __init__(self, store: Path, subject: object) -> None:
        """`subject` is what `flownb stop` calls the run: its file, or its queue."""
        self._store, self._subject = store, str(subject)
        self._path = store / "running" / uuid.uuid4().hex
        self._lock = _lock(self._path)

    def open(self) -> None:
        prepare(self._store)
        self._lock.acquire()
        card = {"subject": self._subject, "pid": os.getpid(), "host": platform.node()}
        self._path.with_suffix(".json").write_text(json.dumps(card))

    def read(self) -> bool | None:
        """Return whether a stop is to be immediate, or None if none has been asked for."""
        if self._path.with_suffix(".now").exists():
            return True
        return False if self._path.with_suffix(".stop").exists() else None

    def close(self) -> None:
        if self._lock.is_locked:
            self._lock.release()
            _remove(self._path)

    def relay(self, driver: WorkHost) -> None:
        """Pass a stop on. Call it now and then during a run, and once after it."""
        if driver.closed.is_set():
            self.close()
        elif not self._lock.is_locked:
            with suppress(OSError, StoreError):  # a full disk is for the run itself to report
                self.open()
        elif (now := self.read()) is not None:
            self._path.with_suffix(".now" if now else ".stop").unlink()
            driver.stop(now=now)


def listening(store: Path) -> dict[Path, dict[str, Any]]:
    """Return the runs that are under way, by their stop file."""
    found = {}
    for path in sorted(store.glob("running/*.json")):
        if is_open(path):
            with suppress(FileNotFoundError, ValueError):  # it is just ending, or just starting
                found[path] = json.loads(path.read_text())
    return found


def is_open(path: Path) -> bool:
    try:
        with _lock(path).acquire(blocking=False):
            pass
    except Timeout:
        return True
    _remove(path)
    return False


def ask_to_stop(path: Path, *, now: bool) -> None:
    path.with_suffix(".now" if now else ".stop").touch()


def _lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), thread_local=False)


def _remove(path: Path) -> None:
    for suffix in _PARTS:
        with suppress(OSError):
            path.with_suffix(suffix).unlink()
