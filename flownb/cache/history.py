"""Earlier runs, each with its log of events, its parameters and the results that it left."""

import ast
import json
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from datetime import date
from itertools import chain
from numbers import Number
from operator import attrgetter
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from flownb.cache.store import Store, encode
from flownb.db.folder import StoreError
from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node
from flownb.engine.reasons import Reason
from flownb.values import secrets
from flownb.values.fingerprint import fingerprint

if TYPE_CHECKING:
    import pandas as pd

SAVE_SECONDS = 2.0
MAX_SMALL, MAX_SHOWN = 8, 80  # results of a run; characters of a parameter
MAX_CHARACTERS = 1_000_000  # of one task's output; figures and tables are kept as their text


def _getter(kind: Any, layout: dict[str, list[str]], names: Iterable[str] = ()) -> Any:
    layout[kind.__name__] = list(names) or [f.name for f in fields(kind)]
    return attrgetter(*layout[kind.__name__])


def _fields_in_use(nodes: list[Node]) -> list[str]:
    """Return the fields that some node sets. Most are left at an empty default."""
    always = ("name", "position", "lane")
    return [f.name for f in fields(Node) if f.name in always or any(map(attrgetter(f.name), nodes))]


@dataclass
class Outcome:
    """What a run has left. Each *step* names a task's or a cell's rows in the store."""

    steps: list[dict[str, Any]] = field(default_factory=list)
    small: dict[str, Any] = field(default_factory=dict)  # the results that a table can show


class Past(NamedTuple):
    id: int
    number: int  # among the runs of its flow
    flow: str
    state: str
    is_swept: bool
    params: dict[str, str]


class Recorder:
    """Saves a run's log in pieces as it grows, so that a killed run leaves most of it behind."""

    def __init__(
        self,
        store: Store,
        flow: str,
        log: list[ev.Event],
        summary: Callable[[], str],
        source: str,
        params: Mapping[str, object],
        *,
        swept: bool,
    ) -> None:
        """`source` is the notebook or script that it belongs to."""
        self._store, self._unsaved, self._summary = store, ev.Cursor(log), summary
        self._saved_at = time.monotonic()
        self._characters: Counter[str] = Counter()
        self._params = {name: shown(name, value) for name, value in params.items()}
        self.id = store.sql(
            "insert into runs values (null, ?, ?, 'unfinished', 0, '', ?, ?, ?, ?) returning id",
            *(flow, time.time(), source, swept, store.sealing, self._about({})),
        )[0][0]

    def _about(self, small: dict[str, Any]) -> bytes:
        return self._store.seal(encode([self._params, small]).encode())

    def save_if_due(self, after: float = SAVE_SECONDS) -> None:
        if time.monotonic() - self._saved_at >= after and (events := self._unsaved.read()):
            self._save(events)
            self._update("unfinished", events[-1].time)

    def close(self, closed: ev.Closed, outcome: Outcome) -> None:
        self._save([*self._unsaved.read(), closed])
        if outcome.steps:
            steps = self._store.seal(zlib.compress(encode(outcome.steps).encode(), 1))
            self._store.sql("insert or replace into steps values (?, ?)", self.id, steps)
        self._update(closed.state, closed.time, outcome.small)

    def _update(self, state: str, seconds: float, small: dict[str, Any] | None = None) -> None:
        statement = "update runs set state = ?, seconds = ?, summary = ?, about = ? where id = ?"
        about = self._about(dict(list((small or {}).items())[-MAX_SMALL:]))
        self._store.sql(statement, state, seconds, self._summary(), about, self.id)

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
        self._store.sql("insert into logs values (?, ?, ?)", self.id, self._store.sealing, data)

    def _as_text(self, event: Any) -> ev.Printed | None:
        text = event.text if type(event) is ev.Printed else event.data.get("text/plain", "") + "\n"
        room = MAX_CHARACTERS - self._characters[event.task]
        self._characters[event.task] += len(text)
        stream = getattr(event, "stream", "stdout")
        return ev.Printed(event.time, event.task, text[:room], stream) if room > 0 else None


def shown(name: str, value: object) -> str:
    """Return a parameter's value as text that tells it from others, and holds no secret."""
    is_plain = isinstance(value, str | Number | date | PurePath | None)
    text = str(value) if is_plain else repr(value)
    if secrets.is_secret(name, text):
        return "[hidden]"
    if len(text) > MAX_SHOWN or not (is_plain or _literal(text) is not text):
        return f"{type(value).__name__} {fingerprint(value).digest[:12]}"
    return secrets.mask(text)


def is_same(one: str, other: str) -> bool:
    """Whether two parameters, as `shown` gives them, are equal: one may have been typed."""
    return bool(_literal(one) == _literal(other))


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def small(name: str, value: Any) -> dict[str, Any]:
    """Return the value under its name, if it is fit for a cell of a table."""
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    if type(value) in (bool, float) or (type(value) is int and abs(value) < 1 << 63):
        return {name: value}
    is_short = type(value) is str and len(value) <= MAX_SHOWN // 2
    return {name: shown(name, value)} if is_short else {}


def _about(store: Store, about: bytes, sealed: bool) -> list[dict[str, Any]]:
    with suppress(StoreError, ValueError):  # it has another secret, or is from format 1
        return list(json.loads(store.unseal(about, sealed)))
    return [{}, {}]


_NUMBERED = "select *, row_number() over (partition by flow order by id) as number from runs"


def table(store: Store, flows: Sequence[str] | None) -> "pd.DataFrame":
    """List the runs of these flows, or all, oldest first. A killed or live one is "unfinished"."""
    import pandas as pd

    columns = ["run", "flow", "started", "state", "seconds", "tasks"]
    rows = store.sql(
        "select number, flow, datetime(clock, 'unixepoch', 'localtime'), state, seconds, summary, "
        f"about, sealed from ({_NUMBERED}) where ?1 = 'null' or flow in "
        "(select value from json_each(?1)) order by id",
        encode(flows),
    )
    abouts = [_about(store, *row[-2:]) for row in rows]
    params = [{name: _literal(text) for name, text in given.items()} for given, _ in abouts]
    results = [found for _, found in abouts]
    frame = pd.DataFrame([row[:-2] for row in rows], columns=columns)
    for values in (params, results):
        latest = dict.fromkeys(name for each in reversed(values) for name in each)
        for name in list(latest)[:MAX_SMALL]:
            if name not in frame.columns[len(columns) :]:
                frame[name + "_" * (name in columns)] = [each.get(name) for each in values]
    return frame.astype({"started": "datetime64[s]"}).set_index("run")


def runs_of(store: Store, flow: str, *, or_source: bool = False) -> list[Past]:
    """Return the runs of a flow, and perhaps all others of the file of that name, oldest first."""
    query = f"""select id, number, flow, state, swept, about, sealed from ({_NUMBERED})
        where flow = ?1 or (?2 and source = ?1) order by id"""
    rows = store.sql(query, flow, or_source)
    return [Past(*row[:5], _about(store, *row[5:])[0]) for row in rows]  # type: ignore[call-arg]


def numbered(runs: Sequence[Past], number: int) -> Past:
    """Return a run by its number. A negative one counts back from the last."""
    found = (
        runs[number:][:1] if -len(runs) <= number < 0 else [r for r in runs if r.number == number]
    )
    if not found:
        raise FlowError(f"there is no run {number} in the history, which has {len(runs)} runs.")
    if found[1:]:
        raise FlowError(f"several flows have a run {number}. Say which flow is meant.")
    return found[0]


def steps(store: Store, run: Past) -> list[dict[str, Any]]:
    query = "select steps, sealed from steps join runs on id = run where run = ?"
    pieces = (json.loads(zlib.decompress(store.unseal(*row))) for row in store.sql(query, run.id))
    return next(pieces, [])


def events(store: Store, run: Past) -> list[ev.Event]:
    query = "select events, sealed from logs where run = ? order by rowid"
    log: list[ev.Event] = []
    for piece in store.sql(query, run.id):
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
