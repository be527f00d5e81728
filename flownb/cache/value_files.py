"""The files that hold large values.

A value's place is `[file, checksum, lengths]`, followed by `[part, file, length]` for each large
buffer. Such a buffer has a file of its own, named after its checksum. If this process has already
written or read one with that content, the new file is a hard link to it, and takes no room.
"""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from flownb.db import sqlite
from flownb.engine.context import unobserved

OWN_FILE_BYTES = 1 << 20
Place = list[Any]


class Damaged(Exception):
    """A stored value is gone, or is not what was written."""


def names_in(place: Place) -> list[str]:
    return [place[0], *(name for _, name, _ in place[3:])]


def size_of(place: Place) -> int:
    return int(sum(place[2]) + sum(length for *_, length in place[3:]))


class ValueFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known: dict[str, str] = {}  # by checksum: a file with that content
        self._writer = ThreadPoolExecutor(1, "flownb store")
        self._pending: list[Future[None]] = []

    def write(self, parts: Sequence[Any], *, may_wait: bool) -> Place:
        """Return the place of a value's parts. If they `may_wait`, the large ones are put off."""
        large = {n: part for n, part in enumerate(parts) if n and len(part) >= OWN_FILE_BYTES}
        small = [part for n, part in enumerate(parts) if n not in large]
        checksum = xxhash.xxh3_128()
        for part in small:
            checksum.update(part)
        place: Place = [os.urandom(16).hex(), checksum.hexdigest(), list(map(len, small))]
        try:
            self._write_file(place[0], small)
            for number, part in large.items():
                name = f"{xxhash.xxh3_128_hexdigest(part)}-{os.urandom(8).hex()}"
                place.append([number, name, len(part)])
                if may_wait:
                    with unobserved():
                        self._pending.append(self._writer.submit(self._write_later, name, part))
                else:
                    self._write_buffer(name, part)
        except BaseException:
            self.unlink(names_in(place))
            raise
        return place

    def _write_buffer(self, name: str, part: Any) -> bool:
        """Return whether it had to be written."""
        checksum = name.partition("-")[0]
        with suppress(KeyError, OSError):  # it is new, or has gone, or the disk has no links
            os.link(self.folder / self._known[checksum], self.folder / name)
            self._known[checksum] = name
            return False
        self._write_file(name, [part])
        return True

    def _write_later(self, name: str, part: Any) -> None:
        """A task may change the buffer meanwhile. The result then counts as damaged."""
        try:
            if self._write_buffer(name, part) and not name.startswith(
                xxhash.xxh3_128_hexdigest(part)
            ):
                self.unlink([name])
        except BaseException:
            self.unlink([name])
            raise

    def _write_file(self, name: str, parts: Sequence[Any]) -> None:
        with sqlite.translate_errors(self.folder):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            with open(self.folder / name, "xb", opener=lambda p, f: os.open(p, f, 0o600)) as file:
                file.writelines(parts)
        self._note(name)

    def _note(self, name: str) -> None:
        if "-" in name:
            self._known[name.partition("-")[0]] = name

    def flush(self) -> None:
        """Wait for the writes that were put off. Raises the error of one that failed."""
        pending, self._pending = self._pending, []
        errors = [future.exception() for future in pending]
        if error := next(filter(None, errors), None):
            raise error

    def _wait(self) -> None:
        for future in self._pending[:]:
            future.exception()

    def is_whole(self, place: Place) -> bool:
        """Whether its files have the right sizes. Their content is checked when it is read."""
        self._wait()
        try:
            return sum((self.folder / n).stat().st_size for n in names_in(place)) == size_of(place)
        except OSError:
            return False

    def read(self, place: Place) -> list[Any]:
        self._wait()
        parts = self._read_file(*place[:3])
        for number, name, length in place[3:]:
            parts.insert(number, *self._read_file(name, name.partition("-")[0], [length]))
        return parts

    def _read_file(self, name: str, expected: str, lengths: list[int]) -> list[Any]:
        import numpy

        checksum, parts = xxhash.xxh3_128(), []
        with suppress(OSError), open(self.folder / name, "rb") as file:
            for length in lengths:
                # NumPy's memory is aligned, not zeroed first, and writable, as the arrays must be.
                parts.append(numpy.empty(length, "u1").data)
                checksum.update(parts[-1][: file.readinto(parts[-1])])
        if checksum.hexdigest() != expected:
            self._known.pop(expected, None)
            raise Damaged
        self._note(name)
        return parts

    def shared_bytes(self, names: Iterable[str]) -> float:
        """Return the bytes by which these files take less than their sizes, as they are shared."""
        spared = 0.0
        for name in (name for name in names if "-" in name):
            with suppress(OSError):
                status = (self.folder / name).stat()
                spared += status.st_size * (1 - 1 / status.st_nlink)
        return spared

    def unlink(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                (self.folder / name).unlink()

    def delete(self, names: Iterable[str]) -> int:
        """Return the bytes that were not freed, as other results share them."""
        self._wait()
        kept = 0
        for name in names:
            with suppress(OSError):
                status = (self.folder / name).stat()
                kept += status.st_size * (status.st_nlink > 1)
            self.unlink([name])
        return kept
