"""A task with `each`: one sub-task for every item, and their results put back together."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby, islice
from numbers import Integral
from typing import TYPE_CHECKING, Any

from flownb.engine import events as ev
from flownb.engine.errors import TaskError
from flownb.engine.graph import Node
from flownb.engine.reasons import Code, joined
from flownb.flow.options import Options
from flownb.flow.progress import Progress
from flownb.flow.waits import LIMIT
from flownb.values import libraries
from flownb.values.fingerprint import UNHASHED, fingerprint
from flownb.values.pickling import ATOMS

if TYPE_CHECKING:
    import pandas as pd

MAX_ITEMS = 5_000_000


@dataclass(slots=True, eq=False)
class ItemNode(Node):
    index: int = 0


class Batch:
    def __init__(self, node: Node, options: Options, collection: Any) -> None:
        self.node = node
        self._options = options
        self._collection = collection
        self.values = split(node.name, collection)
        self.results: list[Any] = [None] * len(self.values)
        self.states = ["pending"] * len(self.values)
        self.errors: dict[int, str] = {}
        self._traces: dict[int, str] = {}

    def keys(self, *, reads_labels: bool) -> list[str]:
        """Return each item's digest and occurrence number: never its position."""
        seen: Counter[str] = Counter()
        keys = []
        for value in self.values:
            if type(value) not in ATOMS and libraries.is_a(type(value), "pandas.Series"):
                # A row's number is a position by another name, unless the code looks at it.
                label = value.name if reads_labels or not isinstance(value.name, Integral) else None
                value = [label, *zip(value.index, value.array, strict=True)]
            found = fingerprint(value, by_value=True)
            is_unknown = found.traits and not found.traits.keys().isdisjoint(UNHASHED)
            digest = os.urandom(16).hex() if is_unknown else found.digest
            seen[digest] += 1
            keys.append(f"{digest} {seen[digest]}")
        return keys

    def launch(self, now: float) -> list[ev.Event]:
        """Return the events that start the outstanding items, and make their task wait for them."""
        node, options, total = self.node, self._options, len(self.states)
        limit = ((LIMIT + node.name, options.limit),) if options.limit else ()
        items = [
            ItemNode(
                f"{node.name}[{index}]",
                node.position + index / total,
                node.lane,
                retries=options.retries,
                timeout=options.timeout,
                optional=True,  # their task decides whether a failure matters
                uses=node.uses + limit,
                parent=node.name,
                gap=1 / options.rate if options.rate else 0.0,
                index=index,
            )
            for index, state in enumerate(self.states)
            if state == "pending"
        ]
        return [
            ev.Counted(now, node.name, total, reused=total - len(items)),
            ev.Planned(now, "", items),
            ev.Waiting(now, node.name, tuple(item.name for item in items)),
        ]

    def ended(self, item: ItemNode, event: ev.Ended) -> None:
        self.states[item.index] = event.state
        if event.state == "failed":
            self.errors[item.index], self._traces[item.index] = event.reason, event.traceback

    def verdict(self, now: float) -> ev.Ended:
        """Return how the task ends, now that all its items have."""
        name, total = self.node.name, len(self.states)
        counts = Counter(self.states)
        whole = Code.ONE_ITEM() if total == 1 else Code.ITEMS(total)
        reason: str = Code.ITEM_COUNTS(whole, *(f"{n} {state}" for state, n in counts.items()))
        if len(self.errors) > self._options.tolerated(total):
            first = min(self.errors)
            value = self.values[first]
            item = repr(value)[:60] if isinstance(value, str | int | float) else f"number {first}"
            reason = joined(reason, Code.ITEM_FAILED(item, self.errors[first]))
            return ev.Ended(now, name, "failed", 0.0, reason, self._traces[first])
        if counts["stopped"] or counts["cancelled"]:
            return ev.Ended(now, name, "stopped", 0.0, reason)
        return ev.Ended(now, name, "reused" if counts["reused"] == total > 0 else "done", 0, reason)

    def labels(self) -> Any:
        """Return a dict's keys as a list, a frame's index, or else None."""
        if isinstance(self._collection, Mapping):
            return list(self._collection)
        pandas = sys.modules.get("pandas")
        has_index = pandas and isinstance(self._collection, pandas.DataFrame | pandas.Series)
        return self._collection.index if has_index else None

    def gather(self) -> Any:
        return gathered(self.results, self.labels(), self.node.name)

    def table(self, progress: Progress) -> "pd.DataFrame":
        rows = []
        for index, (value, result) in enumerate(zip(self.values, self.results, strict=True)):
            row = progress.rows.get(f"{self.node.name}[{index}]")
            ran = (row.attempts, progress.wall(row)) if row else (0, 0.0)
            rows.append((value, self.states[index], result, self.errors.get(index, ""), *ran))
        return _table(rows)

    def table_when_reused(self) -> Callable[[], "pd.DataFrame"]:
        """Return what makes the table later, without keeping the batch and its run alive."""
        values, results, errors = self.values, self.results, self.errors
        return lambda: _table(
            (value, "failed" if n in errors else "reused", results[n], errors.get(n, ""), 0, 0.0)
            for n, value in enumerate(values)
        )


def _table(rows: Iterable[tuple[object, ...]]) -> "pd.DataFrame":
    import pandas as pd

    columns = ["item", "state", "result", "error", "attempts", "wall"]
    return pd.DataFrame(list(rows), columns=columns, dtype=object).astype(
        {"state": str, "error": str, "attempts": int, "wall": float}
    )


def gathered(results: list[Any], labels: Any, task: str) -> Any:
    """Return the results of a task's items in the shape of their collection."""
    if labels is None:
        return list(results)
    if isinstance(labels, list):
        return dict(zip(labels, results, strict=True))
    return sys.modules["pandas"].Series(results, labels, name=task)


def split(task: str, collection: Any) -> list[Any]:
    if isinstance(collection, str | bytes) or not isinstance(collection, Iterable):
        raise TaskError(
            f'task "{task}" runs for each item of a collection, but was given one '
            f"{type(collection).__name__}. Give it a list, a dict or a DataFrame."
        )
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(collection, pandas.DataFrame):
        # As objects, or whole numbers would turn into floats beside a column of floats.
        collection = (row for _, row in collection.astype(object).iterrows())
    elif isinstance(collection, Mapping):
        collection = collection.values()
    elif isinstance(collection, groupby):  # each group ends when the next is asked for
        collection = ((key, iter(list(group))) for key, group in collection)
    values = list(islice(collection, MAX_ITEMS + 1))
    if len(values) > MAX_ITEMS:
        raise TaskError(f'task "{task}" has more than {MAX_ITEMS:,} items. Put them in batches.')
    return values
