"""Tells from files' times what compiled code did with the paths that it was given."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping

from flownb.engine.access import may_meet
from flownb.tracing import files


def stamps(patterns: Iterable[str]) -> dict[str, str]:
    expanded = map(os.path.expanduser, patterns)
    paths = (path for one in expanded for path in (glob.glob(one) if "*" in one else [one]))
    return {path: files.content(path, largest=-1) for path in paths}


def used(patterns: Mapping[str, bool], earlier: dict[str, str]) -> Iterator[tuple[str, str, bool]]:
    """Yield each file that was written, or else may have been read, with its state before."""
    written = [pattern for pattern, may_write in patterns.items() if may_write]
    for path, stamp in stamps(patterns).items():
        before = earlier.get(path, files.MISSING)
        if stamp != before and any(may_meet(pattern, path) for pattern in written):
            yield path, before if before == files.MISSING else files.PRESENT, True
        elif before.startswith("~"):
            yield path, before, False


def changed(paths: Iterable[str], earlier: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yield those of these files that were there and have changed, with their state before."""
    for path, stamp in stamps(paths).items():
        if (before := earlier.get(path, "")).startswith("~") and stamp != before:
            yield path, before
