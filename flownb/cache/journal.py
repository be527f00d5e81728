"""Which runs are under way or were left unfinished, so that the next one can resume."""

import json
import os
import platform
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import apsw

from flownb.cache.store import Store, encode
from flownb.db import sqlite
from flownb.db.folder import StoreError
from flownb.engine.errors import FlowError
from flownb.engine.reasons import Code, Reason
from flownb.values.digests import digest_of

GRACE = 600.0  # seconds after its last result in which a run is resumed, or longer if it was long
_NOTE_SECONDS = 1.0
_WRITE = "insert or replace into unfinished values (?, ?, ?, ?, ?, ?, ?, ?)"


class Journal:
    """One flow's entry, for one set of parameters. `left_at` is when its last result was made."""

    def __init__(
        self, store: Store, flow: str, params: str, resume: bool | None, *, watched: bool
    ) -> None:
        self._store = store
        self._id = (flow, params)
        self._lock: Any = None
        self.note: Reason | None = None
        self.since: float | None = None  # results from this time on belong to the resumed run
        self.dropped_since: float | None = None  # the same, for today's run that it does not resume
        self.failures: list[Any] = []  # of the resumed run, if nobody has asked for it
        self._left_at = self.began = now = time.time()
        self._noted_at = self._ran = 0.0  # `_ran` is for how long it ran before this resumption
        self._outstanding: set[str] = set()
        self._whole = True  # else only the failed items of the outstanding tasks are unfinished
        mine = "where flow = ? and params = ?"
        columns = "since, left_at, tasks, whole, ran, failures"
        self._found = store.sql(f"select {columns} from unfinished {mine}", *self._id)
        self.redone: dict[str, float] = dict(
            store.sql(f"select task, since from redone {mine}", *self._id)
        )
        if resume and not self._found:
            others = store.sql("select 1 from unfinished where flow = ? limit 1", flow)
            self.note = Code.NOTHING_TO_RESUME() if others else None
        for since, left_at, tasks, whole, ran, failures in self._found:
            when = datetime.fromtimestamp(left_at)
            is_todays = when.date() == datetime.fromtimestamp(now).date()
            is_prompt = whole and now - left_at <= max(GRACE, ran)
            if resume or (resume is None and (is_prompt or (watched and is_todays))):
                self.since, self._left_at, self._ran = since, left_at, ran
                self._outstanding, self._whole = set(json.loads(tasks)), whole
                self.note = Code.RESUMING(f"{when:%H:%M}", f"{when:%Y-%m-%d}")
                with suppress(StoreError, ValueError):  # it has another secret now
                    if failures and not (resume or watched):
                        self.failures = json.loads(store.unseal(failures, store.sealing))
            elif resume is None and whole:
                self.note = Code.NOT_RESUMING(f"{when:%Y-%m-%d %H:%M}")
                self.dropped_since = since if is_todays else None

    @property
    def whole_since(self) -> float | None:
        return self.since if self._whole else None

    def resumed_since(self, task: str) -> float | None:
        return self.since if self._whole or task in self._outstanding else None

    def open(self, tasks: Collection[str], since: float) -> None:
        """Take the lock, and count the run as unfinished until it says otherwise."""
        path = self._store.folder / "locks" / digest_of(*self._id)
        holder = path.with_suffix(".holder")
        with sqlite.translate_errors(path.parent):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            # An empty database serves as the lock: SQLite is loaded already, and takes the
            # system's own lock, which goes when its process does.
            lock = apsw.Connection(str(path))
            try:
                lock.execute("pragma journal_mode = off; begin exclusive").fetchall()
            except apsw.BusyError:
                lock.close()
                who = "another run"
                with suppress(OSError):
                    who = holder.read_text() or who
                raise FlowError(
                    f'flow "{self._id[0]}" is already being run with these parameters, by {who}. '
                    "Wait for that run, or stop it."
                ) from None
            self._lock = lock
            try:
                holder.unlink(missing_ok=True)  # truncating makes ext4 wait for the disk
                holder.write_text(
                    f"process {os.getpid()} on {platform.node()} since {time.ctime()}"
                )
                self._start = min(since, self.since or since) if self._whole else since
                self._write(self._start, self._outstanding | {*tasks}, whole=True)
            except BaseException:
                lock.close()
                raise

    def note_result(self) -> None:
        """Note that a task or item has been done, in a way that outlasts a kill."""
        self._left_at = time.time()
        if self._left_at - self._noted_at > _NOTE_SECONDS:
            self._noted_at = self._left_at
            update = "update unfinished set left_at = ?, ran = ? where flow = ? and params = ?"
            # Ahead of time, for the results that come before the next note.
            self._store.sql(update, self._left_at + _NOTE_SECONDS, self._time_run(), *self._id)

    def _time_run(self) -> float:
        """A retry that gets nothing done does not lengthen the grace."""
        return self._ran + (time.time() - self.began if self._noted_at else 0.0)

    def begin_redo(self, task: str) -> None:
        self.redone[task] = now = time.time()
        self._store.sql("insert or replace into redone values (?, ?, ?, ?)", *self._id, task, now)

    def end_redo(self, task: str) -> None:
        del self.redone[task]
        self._store.sql(
            "delete from redone where flow = ? and params = ? and task = ?", *self._id, task
        )

    def put_back(self) -> None:
        """Leave the entry as it was found, so that `--resume` still continues the earlier run."""
        try:
            self._store.sql(_WRITE, *self._id, *self._found[0])
        finally:
            self.unlock()

    def close(
        self,
        unfinished: set[str] | None,
        settled: set[str],
        incomplete: set[str],
        declared: Collection[str] | None,
        failures: list[Any],
    ) -> None:
        """Record how the run ended: `unfinished` is None if it succeeded.

        `incomplete` tasks have failed items. One that is no longer `declared` is let go.
        """
        try:
            earlier = self._outstanding if declared is None else self._outstanding & {*declared}
            left = (earlier - settled) | (unfinished or set())
            if unfinished is not None or (left and self._whole):
                self._write(self._start, left | incomplete, failures, whole=True)
            elif left or incomplete:
                self._write(self.since or self._start, left | incomplete, whole=False)
            else:
                self._store.sql("delete from unfinished where flow = ? and params = ?", *self._id)
        finally:
            self.unlock()

    def unlock(self) -> None:
        self._lock.close()

    def _write(
        self, since: float, tasks: set[str], failures: Sequence[Any] = (), *, whole: bool
    ) -> None:
        sealed = self._store.seal(encode(failures).encode()) if failures else b""
        about = (since, self._left_at, encode(list(tasks)), whole, self._time_run(), sealed)
        self._store.sql(_WRITE, *self._id, *about)
