"""Earlier runs, each with its log of events."""

import json
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from flownb.cache.store import Store, encode
from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node
from flownb.engine.reasons import Reason

if TYPE_CHECKING:
    import pandas as pd

SAVE_SECONDS = 2.0
MAX_CHARACTERS = 1_000_000  # of one task's output; figures and tables are kept as their text


def _getter(kind: Any, layout: dict[str, list[str]], names: Iterable[str] = ()) -> Any:
    layout[kind.__name__] = list(names) or [f.name for f in fields(kind)]
    return attrgetter(*layout[kind.__name__])


def _fields_in_use(nodes: list[Node]) -> list[str]:
    """Return the fields that some node sets. Most are left at an empty default."""
    always = ("name", "position", "lane")
    return [f.name for f in fields(Node) if f.name in always or any(map(attrgetter(f.name), nodes))]


class Recorder:
    """Saves a run's log in pieces as it grows, so that a killed run leaves most of it behind."""

    def __init__(
        self, store: Store, flow: str, log: list[ev.Event], summary: Callable[[], str]
    ) -> None:
        self._store, self._unsaved, self._summary = store, ev.Cursor(log), summary
        self._saved_at = time.monotonic()
        self._characters: Counter[str] = Counter()
        self._id = store.sql(
            "insert into runs values (null, ?, ?, 'unfinished', 0, '') returning id",
            flow,
            time.time(),
        )[0][0]

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at > SAVE_SECONDS and (events := self._unsaved.read()):
            self._save(events)
            self._update("unfinished", events[-1].time)

    def close(self, closed: ev.Closed) -> None:
        self._save([*self._unsaved.read(), closed])
        self._update(closed.state, closed.time)

    def _update(self, state: str, seconds: float) -> None:
        statement = "update runs set state = ?, seconds = ?, summary = ? where id = ?"
        self._store.sql(statement, state, seconds, self._summary(), self._id)

    def _save(self, events: list[ev.Event]) -> None:
        self._saved_at = time.monotonic()
        # The names of the fields go with the log, so that any later release can read it.
        layout: dict[str, list[str]] = {}
        getters = {kind: _getter(kind, layout) for kind in {ev.Printed, *map(type, events)}}
        plans = [event.nodes for event in events if type(event) is ev.Planned]
        node_values = _getter(Node, layout, _fields_in_use(list(chain(*plans))))
        rows: list[tuple[str, Any]] = []
        for event in events:
            kind = type(event)
            if kind is ev.Planned:
                rows.append(("Planned", (event.time, "", list(map(node_values, event.nodes)))))  # type: ignore[attr-defined]
            elif kind is ev.Noted and type(text := event.text) is Reason:  # type: ignore[attr-defined]
                rows.append(("Noted", (event.time, event.task, {"reason": text.to_json()})))
            elif kind is ev.Ended and type(text := event.reason) is Reason:  # type: ignore[attr-defined]
                coded = replace(event, reason={"reason": text.to_json()})  # type: ignore[call-arg]
                rows.append(("Ended", getters[kind](coded)))
            elif kind is not ev.Printed and kind is not ev.Displayed:
                rows.append((kind.__name__, getters[kind](event)))
            elif printed := self._as_text(event):
                rows.append(("Printed", getters[ev.Printed](printed)))
        data = self._store.seal(zlib.compress(encode([layout, rows]).encode(), 1))
        self._store.sql("insert into logs values (?, ?, ?)", self._id, self._store.sealing, data)

    def _as_text(self, event: Any) -> ev.Printed | None:
        text = event.text if type(event) is ev.Printed else event.data.get("text/plain", "") + "\n"
        room = MAX_CHARACTERS - self._characters[event.task]
        self._characters[event.task] += len(text)
        stream = getattr(event, "stream", "stdout")
        return ev.Printed(event.time, event.task, text[:room], stream) if room > 0 else None


def table(store: Store, flow: str | None) -> "pd.DataFrame":
    """List the runs of a flow, or of all, oldest first. A killed or live one is "unfinished"."""
    import pandas as pd

    rows = store.sql(
        "select id, flow, datetime(clock, 'unixepoch', 'localtime'), state, seconds, summary "
        "from runs where flow = coalesce(?, flow) order by id",
        flow,
    )
    frame = pd.DataFrame(rows, columns=["run", "flow", "started", "state", "seconds", "tasks"])
    return frame.astype({"started": "datetime64[s]"}).set_index("run")


def events(store: Store, flow: str | None, run: int) -> list[ev.Event]:
    """Return the log of one run. A negative number counts back from the last."""
    ids = [n for (n,) in store.sql("select id from runs where flow = coalesce(?, flow)", flow)]
    if run not in ids and not -len(ids) <= run < 0:
        raise FlowError(f"there is no run {run} in the history, which has {len(ids)} runs.")
    query = "select events, sealed from logs where run = ? order by rowid"
    log: list[ev.Event] = []
    for piece in store.sql(query, sorted(ids)[run] if run < 0 else int(run)):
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
    return kind(**dict(zip(layout[kind.__name__], map(_decode, values), strict=True)))


def _decode(value: Any) -> Any:
    if isinstance(value, dict) and isinstance(value.get("reason"), list):
        return Reason.from_json(value["reason"])
    return tuple(map(_decode, value)) if isinstance(value, list) else value
