"""Earlier runs, each with its log of events."""

import json
import time
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node
from flownb.reuse.store import Store, encode

if TYPE_CHECKING:
    import pandas as pd

SAVE_SECONDS = 2.0
MOST_CHARACTERS = 1_000_000  # of one task's output; figures and tables are kept as their text
_NODE_FIELDS = [f.name for f in fields(Node)]
_node_values = attrgetter(*_NODE_FIELDS)


@cache
def _fields(kind: type) -> tuple[list[str], Callable[[Any], Any]]:
    names = [f.name for f in fields(kind)]
    return names, attrgetter(*names)


class Recorder:
    """Saves a run's log in pieces as it grows, so that a killed run leaves most of it behind."""

    def __init__(
        self, store: Store, flow: str, log: list[ev.Event], summary: Callable[[], str]
    ) -> None:
        self._store, self._log, self._summary = store, log, summary
        self._saved = 0
        self._saved_at = time.monotonic()
        self._characters: Counter[str] = Counter()
        self._id = store.sql(
            "insert into runs values (null, ?, ?, 'unfinished', 0, '') returning id",
            flow,
            time.time(),
        )[0][0]

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self._save(self._log[self._saved :])
            self._update("unfinished", self._log[-1].time)

    def close(self, closed: ev.Closed) -> None:
        self._save([*self._log[self._saved :], closed])
        self._update(closed.state, closed.time)

    def _update(self, state: str, seconds: float) -> None:
        statement = "update runs set state = ?, seconds = ?, summary = ? where id = ?"
        self._store.sql(statement, state, seconds, self._summary(), self._id)

    def _save(self, events: list[ev.Event]) -> None:
        self._saved += len(events)
        self._saved_at = time.monotonic()
        # The names of the fields go with the log, so that any later release can read it.
        layout, rows = {"Node": _NODE_FIELDS}, []
        for event in events:
            kind: Any = type(event)
            if isinstance(event, ev.Printed | ev.Displayed):
                text = (
                    event.text
                    if isinstance(event, ev.Printed)
                    else event.data.get("text/plain", "") + "\n"
                )
                room = max(0, MOST_CHARACTERS - self._characters[event.task])
                self._characters[event.task] += len(text)
                if not room:
                    continue
                event = ev.Printed(
                    event.time, event.task, text[:room], getattr(event, "stream", "stdout")
                )
                kind = ev.Printed
            layout[kind.__name__], values = _fields(kind)
            if isinstance(event, ev.Planned):
                rows.append(("Planned", (event.time, "", list(map(_node_values, event.nodes)))))
            else:
                rows.append((kind.__name__, values(event)))
        data = self._store.seal(zlib.compress(encode([layout, rows]).encode(), 1))
        self._store.sql("insert into logs values (?, ?, ?)", self._id, self._store.sealing, data)


def table(store: Store, flow: str | None) -> "pd.DataFrame":
    """The runs of a flow, or of all flows, oldest first. A killed or live one is "unfinished"."""
    import pandas as pd

    rows = store.sql(
        "select id, flow, datetime(clock, 'unixepoch', 'localtime'), state, seconds, summary "
        "from runs where flow = coalesce(?, flow) order by id",
        flow,
    )
    frame = pd.DataFrame(rows, columns=["run", "flow", "started", "state", "seconds", "tasks"])
    return frame.astype({"started": "datetime64[s]"}).set_index("run")


def events(store: Store, flow: str | None, run: int) -> list[ev.Event]:
    """The log of one run. A negative number counts back from the last."""
    ids = [n for (n,) in store.sql("select id from runs where flow = coalesce(?, flow)", flow)]
    if run not in ids and not -len(ids) <= run < 0:
        raise FlowError(f"there is no run {run} in the history, which has {len(ids)} runs.")
    query = "select events, sealed from logs where run = ? order by rowid"
    log: list[ev.Event] = []
    for piece in store.sql(query, sorted(ids)[run] if run < 0 else run):
        layout, rows = json.loads(zlib.decompress(store.unseal(*piece)))
        for name, values in rows:
            if name == "Planned":
                log.append(ev.Planned(values[0], "", [_make(Node, layout, n) for n in values[2]]))
            else:
                log.append(_make(getattr(ev, name), layout, values))
    if not log or not isinstance(log[-1], ev.Closed):
        log.append(ev.Closed(log[-1].time if log else 0.0, "", "stopped"))
    return log


def _make(kind: Any, layout: dict[str, list[str]], values: list[Any]) -> Any:
    return kind(**dict(zip(layout[kind.__name__], map(_tuples, values), strict=True)))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
