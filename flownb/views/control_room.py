"""A queue's control room: counts, throughput, forecast, items and the operator's buttons.

What the notebook saves is plain HTML, kept up to date. While the kernel lives, a script hides that
and puts the live room in its place. The page asks and the kernel answers, so a room that nobody
can see costs nothing, and what is revealed on request never reaches the saved notebook.
"""

import datetime as dt
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import cache
from typing import Any

import traitlets

from flownb.engine.context import current, unobserved
from flownb.engine.errors import FlowError
from flownb.queue import forecast, reports
from flownb.queue.queue import Queue, WorkProgress
from flownb.queue.schema import STATES
from flownb.queue.storage import Where
from flownb.tracing.output import shell
from flownb.views import kernel, macros
from flownb.views.display import watch
from flownb.views.labels import STYLES
from flownb.views.page import publish
from flownb.views.widget import Widget, asset

PAGE_SIZE, THROUGHPUT_BARS, MAX_EVENTS, MAX_ROOMS = 10, 30, 100, 50
POLL_FACTOR = 20  # the page waits this many times as long as the last answer took
_TASK_STATES = ("pending", "retrying", "running", "done", "failed")  # whose styles items borrow
STATE_STYLES = {
    state: STYLES[like]._replace(word=state)
    for state, like in zip(STATES, _TASK_STATES, strict=True)
}
TEMPLATE: Any = macros.environment.get_template("control_room.html").make_module(
    {
        "STATE_STYLES": STATE_STYLES,
        "clock": lambda moment: forecast.clock(dt.datetime.fromtimestamp(moment, dt.UTC)),
    }
)
_SESSION = uuid.uuid4().hex[:12]  # tells this kernel's rooms from those of others on the page
_rooms: dict[str, "ControlRoom"] = {}


def display(subject: Queue | WorkProgress) -> None:
    if isinstance(subject, WorkProgress):
        watch(subject.run)
    elif kernel.running() is None:
        print(_text(subject))
    elif current.get() is not None:  # a task's output is recorded, and cannot be live
        shell().display_pub.publish(ControlRoom(subject).saved())
    else:
        ControlRoom(subject).open()


def _text(queue: Queue) -> str:
    counts = ", ".join(f"{count:,} {state}" for state, count in queue.counts().items())
    return f'queue "{queue.name}"{" (paused)" if queue.paused else ""}: {counts}'


class ControlRoom:
    def __init__(self, queue: Queue) -> None:
        self.id = _SESSION + uuid.uuid4().hex
        self._queue = queue
        self._storage = queue._storage
        self._saved_state: object = None
        self._last_view: object = None
        self._last_top = ""
        self._offered: list[int] = []  # the failed items whose retry waits to be confirmed
        self._counted: object = None

    def open(self) -> None:
        self._counted, saved = self._counts(), self.saved()
        _bridge()
        _rooms[self.id] = self
        if len(_rooms) > MAX_ROOMS:
            del _rooms[next(iter(_rooms))]
        publish(saved, self.id, new=True)
        # An output of its own, since replacing the saved one would take the focus from a field.
        shell().display_pub.publish({"text/html": str(TEMPLATE.place(self.id)), "text/plain": ""})

    def catch_up(self) -> None:
        """Bring the saved room up to date, if no page asks for that, as in an unattended run."""
        with suppress(FlowError), unobserved():  # the queue may have been closed
            if self._last_view is None and (counts := self._counts()) != self._counted:
                self._counted = counts
                self._refresh_top()

    def _counts(self) -> object:
        return self._queue.counts(), self._queue.paused

    def saved(self, top: str = "") -> dict[str, str]:
        top, (table, position, _) = top or self._top()[0], self._table({})
        as_of = f"{dt.datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}"
        html = TEMPLATE.saved(self.id, top, table, position, as_of)
        return {"text/html": str(html), "text/plain": _text(self._queue)}

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Perform the action that was clicked, if any, and return the room's parts as HTML."""
        view, answer = request["view"], {"message": "", "problem": ""}
        try:
            answer["message"] = self._perform(request, view)
        except FlowError as error:
            answer["message"] = str(error)
        parts: dict[str, Any] = {}
        try:
            # The forecast reads the whole backlog, which turning a page should not wait for.
            browsing = self._last_view not in (None, view) and not request.get("do")
            self._last_view = view
            if browsing:
                self._offered = []
            parts["top"] = self._last_top if browsing and self._last_top else self._refresh_top()
            parts |= {
                "paused": self._storage.paused,
                "encrypted": bool(self._storage.encryption.cipher),
                "keyed": bool(self._storage.settings.key),
                "offered": len(self._offered),
            }
            parts["table"], parts["position"], parts["pages"] = self._table(view)
            parts["detail"] = self._detail(view)
        except FlowError as error:
            answer["problem"] = str(error)
        return answer | parts

    def _refresh_top(self) -> str:
        self._last_top, summary = self._top()
        # Only when something has happened, or the notebook would never stay saved.
        if (seen := (summary, self._table({}))) != self._saved_state:
            self._saved_state = seen
            publish(self.saved(self._last_top), self.id, new=False)
        return self._last_top

    def _perform(self, request: dict[str, Any], view: dict[str, Any]) -> str:
        queue = self._queue
        match request.get("do"):
            case "pause":
                queue.pause()
            case "resume":
                queue.resume()
            case "retry" if view["item"] is not None:  # or it would mean all of them
                queue.retry(view["item"])
                return f"Item {view['item']} is pending again."
            case "retry all":
                where = self._where(view | {"state": "failed"})
                self._offered = reports.retriable(self._storage, where)
                left = reports.counts(self._storage, where)["failed"] - len(self._offered)
                offer = f"{len(self._offered):,} failed item(s) can be retried."
                twins = f" {left:,} will stay failed, as another item has the same key."
                return offer + twins if left else offer
            case "confirm":
                still = set(reports.retriable(self._storage, self._storage.where(None, None)))
                chosen, self._offered = [item for item in self._offered if item in still], []
                return f"{len(queue.retry(chosen)):,} failed item(s) are pending again."
            case "cancel":
                self._offered = []
            case "priority" if request["priority"] is not None:
                queue.get(view["item"]).update(priority=request["priority"])
                return f"Item {view['item']} has priority {request['priority']}."
        return ""

    def _top(self) -> tuple[str, object]:
        storage, everything = self._storage, self._storage.where(None, None)
        now = reports.refresh(storage)
        counts = reports.counts(storage, everything)
        ahead = forecast.make(storage, everything, forecast.active_deadline(storage))
        width, bars = reports.throughput(storage, now, THROUGHPUT_BARS)
        encrypted = storage.encryption.cipher is not None
        html = TEMPLATE.top(storage.name, storage.paused, encrypted, counts, ahead, width, bars)
        return str(html), (counts, storage.paused, ahead.on_time)

    def _where(self, view: dict[str, Any]) -> Where:
        where = self._storage.where(view.get("tags"), None)
        if key := view.get("key", "").strip():
            where = reports.with_key(self._storage, where, key)
        return reports.narrow(where, view.get("state") or None, view.get("status") or None)

    def _table(self, view: dict[str, Any]) -> tuple[str, str, int]:
        storage, where = self._storage, self._where(view)
        total = sum(reports.counts(storage, where).values())
        pages = max(1, -(-total // PAGE_SIZE))
        first = min(view.get("page", 0), pages - 1) * PAGE_SIZE
        table = reports.item_table(storage, where, PAGE_SIZE, first, view.get("reveal", False))
        items = reports.records(table)
        position = f"{first + 1:,} to {first + len(items):,} of {total:,}" if items else "no items"
        html = TEMPLATE.table(items, bool(storage.settings.key), view.get("item"))
        return str(html), position, pages

    def _detail(self, view: dict[str, Any]) -> str:
        if view["item"] is None:
            return ""
        storage, chosen, reveal = self._storage, view["item"], view["reveal"]
        everything = storage.where(None, None)
        history = reports.history_table(storage, everything, chosen, MAX_EVENTS, reveal)
        table = reports.item_table(storage, ("id = ?", [chosen]), 1, 0, reveal)
        for item in reports.records(table):
            return str(TEMPLATE.detail(item, reports.records(history)))
        raise storage.no_item(chosen)


class ControlRoomBridge(Widget):
    """The widget behind all rooms. It is never displayed, so a reopened notebook cannot miss it."""

    _esm = asset("control_room.js")
    _css = asset("dashboard.css") + asset("control_room.css")
    session = traitlets.Unicode(_SESSION).tag(sync=True)


@cache
def _bridge() -> ControlRoomBridge:
    bridge, executor = ControlRoomBridge(), ThreadPoolExecutor(1, "flownb control room")

    def reply(request: dict[str, Any]) -> None:
        began, room = time.monotonic(), _rooms.get(request["room"])
        answer: dict[str, Any] = {"gone": True}
        try:
            if room:
                answer = room.answer(request)
        finally:
            wait = max(1.0, POLL_FACTOR * (time.monotonic() - began))
            bridge.send(answer | {"ticket": request["ticket"], "wait": wait})

    def on_message(request: dict[str, Any]) -> None:
        # In an empty context, so that its thread is not taken for part of a task.
        Context().run(executor.submit, reply, request)

    def after_cell() -> None:
        for room in list(_rooms.values()):
            room.catch_up()

    shell().events.register("post_execute", after_cell)
    bridge.listen(on_message)
    return bridge
