"""Freeing room in the store: on request, and when it has outgrown its cap."""

import math
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress

from flownb.cache.store import Store
from flownb.db.folder import StoreError

DEFAULT_CAP = "10GB"
DAY = 86400
_LEAST_SECONDS = 0.1  # shorter times are noise
_ORPHAN_SECONDS = 3600  # a younger file without a row may be about to get one
_OF_UNFINISHED_RUN = """exists (select 1 from unfinished where unfinished.flow = results.flow
    and created between since and left_at and left_at > ?)"""


def clean(store: Store, flow: str | None = None, tasks: Sequence[str] = ()) -> tuple[int, int]:
    """Free a flow's results, or all. Returns how many went, and their size in bytes.

    Those of an unfinished run stay, and so do those kept for ever unless their task is named.
    """
    where = f"flow = coalesce(?, flow) and not {_OF_UNFINISHED_RUN}"
    ids = [
        id_
        for id_, task, pinned in store.sql(
            f"select id, task, pinned from results where {where}", flow, 0
        )
        if (re.sub(r"\[[\w+]+ \d+\]$", "", task) in tasks if tasks else not pinned)
    ]
    freed = store.delete(ids)
    store.forget_sources()
    _tidy(store)
    with suppress(StoreError):  # it takes room, which a full disk lacks
        store.sql("vacuum")  # or what was deleted would linger in the file's free space
        store.sql("pragma wal_checkpoint(truncate)")
    return len(ids), freed


def evict(store: Store, spare_since: float) -> None:
    """Bring the store under its cap. What saves the least time for its size goes first."""
    ((in_files,),) = store.sql("select total(size) from results where files != ''")
    ((pages,),), ((page,),) = store.sql("pragma page_count"), store.sql("pragma page_size")
    if in_files + pages * page <= cap():
        return None
    rows = store.sql("select id, files from results where instr(files, '-')")
    shared = {id_: store.files.shared_bytes(names.split()) for id_, names in rows}
    total = store.sql("select total(size) from results")[0][0] - sum(shared.values())
    excess, now = total - cap(), time.time()
    # A snapshot cannot be made again, so it stays while it is kept or may well be resumed.
    is_needed = f"pinned or kept_until > ? or (kept_until and {_OF_UNFINISHED_RUN})"
    query = f"select id, size, seconds, used from results where not ({is_needed})"

    def worth(row: tuple[int, int, float, float]) -> tuple[int, float]:
        _, size, seconds, used = row
        idle = DAY + max(0.0, now - used)
        return round(math.log2(max(seconds, _LEAST_SECONDS) / size / idle)), used

    doomed = []
    for id_, size, _, used in (
        sorted(store.sql(query, now, now - DAY), key=worth) if excess > 0 else ()
    ):
        doomed += [id_] * (used < spare_since)  # nothing dearer goes in its place
        if (excess := excess - size + shared.get(id_, 0)) <= 0:
            break
    store.delete(doomed)
    # What a deleted result shared now belongs to the others.
    return evict(store, spare_since) if any(map(shared.get, doomed)) else _tidy(store)


def _tidy(store: Store) -> None:
    rows = store.sql("select files from results where files != ''")
    named = {name for (names,) in rows for name in names.split()}
    for path in store.files.folder.glob("*"):
        with suppress(OSError):
            if path.name not in named and time.time() - path.stat().st_mtime > _ORPHAN_SECONDS:
                path.unlink()
    store.sql("delete from chains where result not in (select id from results)")
    store.sql("pragma incremental_vacuum")


def cap() -> float:
    text = os.environ.get("FLOWNB_STORE_CAP", DEFAULT_CAP)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT]?)B?\s*", text.upper())
    if not match:
        raise StoreError(f"FLOWNB_STORE_CAP must be a size such as 500MB or 10GB, not {text!r}.")
    return float(float(match[1]) * 1000 ** " KMGT".index(match[2] or " "))
