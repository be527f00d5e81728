"""These functions open the store's SQLite files safely and migrate them to the current format."""

import errno
import os
import platform
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import apsw

from flownb.db.folder import StoreError, prepare

BUSY_TIMEOUT = 60
NETWORK_FILE_SYSTEMS = tuple(
    "9p afp afs beegfs ceph cifs fuse gpfs lustre nfs smb virtiofs webdav".split()
)
ERRORS = (
    OSError,
    apsw.FullError,
    apsw.ReadOnlyError,
    apsw.CantOpenError,
    apsw.IOError,
    apsw.BusyError,
    apsw.CorruptError,
    apsw.NotADBError,
)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def connect(
    path: Path, migrations: Sequence[str], *, fsync: bool, layout: str = "auto_vacuum = incremental"
) -> apsw.Connection:
    """Open the database at `path`. Script `migrations[n]` turns format n into format n + 1.

    `layout` is the pragma that shapes a new file.
    """
    prepare(path.parent)
    with translate_errors(path):
        if not path.exists():
            # SQLite gives its journal files the database's own permissions.
            path.touch(mode=0o600)
        db = apsw.Connection(str(path))
        db.set_busy_timeout(BUSY_TIMEOUT * 1000)
        found = db.pragma("user_version")
        if found > len(migrations):
            db.close()
            raise StoreError(
                f"{path} has format {found}, written by a newer flownb; this one reads up to "
                f"format {len(migrations)}. It was left untouched. Upgrade flownb to use it."
            )
        if found == 0:
            db.pragma("synchronous", "off")  # there is nothing to lose yet, and syncing is slow
            db.execute(f"pragma {layout}")
            db.pragma("synchronous", "full")
        # WAL needs shared memory, which machines that share a folder do not have.
        # Finding that out is slow, so it is done again only when the file is on another device.
        device = zlib.crc32(f"{platform.node()} {path.stat().st_dev}".encode()) >> 1
        moved = db.pragma("application_id") != device
        wal = not on_network(path) if moved else db.pragma("journal_mode") == "wal"
        _set_journal(db, "wal" if wal else "delete")
        db.pragma("synchronous", "normal" if wal and not fsync else "full")
        db.pragma("fullfsync", fsync)  # on macOS, a plain sync stops at the drive's cache
        if moved:
            db.pragma("application_id", device)
        if found < len(migrations):
            with transaction(db):
                for script in migrations[db.pragma("user_version") :]:
                    db.execute(script)
                db.pragma("user_version", len(migrations))
    return db


@contextmanager
def transaction(db: apsw.Connection) -> Iterator[None]:
    """Take the write lock at the start, since a reader that upgrades is refused, not queued."""
    try:
        db.execute("begin immediate")
        yield
        db.execute("commit")
    finally:
        if db.in_transaction:
            db.execute("rollback")


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Wait for the system's lock on an empty database, which goes when its process does.

    Not a `FileLock`: an interrupt inside that library can hang every later use of it.
    """

    def wait(tries: int) -> bool:
        time.sleep(0.02)
        return True

    with translate_errors(path):
        path.touch(mode=0o600)
        lock = apsw.Connection(str(path))
    with closing(lock):
        lock.set_busy_handler(wait)
        with translate_errors(path):
            lock.execute("pragma journal_mode = off; begin exclusive").fetchall()
        yield


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Turn a full disk, a read-only folder or a damaged file into a message that names it."""
    try:
        yield
    except ERRORS as error:
        raise store_error(path, error) from None


def store_error(path: Path, error: Exception) -> StoreError:
    advice = ""
    if isinstance(error, apsw.FullError | apsw.IOError) or getattr(error, "errno", 0) in _DISK_FULL:
        advice = ". If the disk is full, free some space (`flownb clean` may) and run again."
    elif isinstance(error, apsw.BusyError):
        advice = f". Another process has been writing to it for {BUSY_TIMEOUT} s."
    elif isinstance(error, apsw.CorruptError | apsw.NotADBError):
        advice = ". Restore that file from a backup, or move it away to start afresh."
    what = getattr(error, "strerror", None) or error
    return StoreError(f"cannot use the store at {path}: {what}{advice}")


def on_network(path: Path) -> bool:
    import psutil

    real = Path(os.path.realpath(path))
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    nearest = max(reversed(mounts), key=lambda m: len(m.mountpoint), default=None)
    return nearest is None or bool(nearest.fstype.startswith(NETWORK_FILE_SYSTEMS))


def _set_journal(db: apsw.Connection, mode: str) -> None:
    # Changing the mode ignores the busy timeout when two processes create one file together.
    deadline = time.monotonic() + BUSY_TIMEOUT
    while True:
        try:
            db.pragma("journal_mode", mode)
            return
        except apsw.BusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)
