"""What a task prints and displays, as events."""

import sys
import threading
from base64 import b64encode
from dataclasses import replace
from typing import Any

from flownb.engine.context import Attempt, current
from flownb.engine.events import Cleared, Displayed, Event, Noted, Output, Printed, add_output
from flownb.values.secrets import mask

MAX_PRINTED, MAX_DISPLAYED = 64_000_000, 256_000_000  # characters kept for one attempt
SINGLE_OUTPUTS = 1_000  # after which output is logged in batches, so that a flood stays cheap
BATCH_SECONDS, BATCH_PARTS = 0.1, 4_096


class Printer:
    """Gathers one attempt's output, and posts it in whole lines when it is called."""

    def __init__(self, attempt: Attempt) -> None:
        self.ids: set[str] = set()  # of the displays that it can update
        self._attempt = attempt
        self._lock = threading.RLock()
        self._parts: list[str] = []  # of the text that follows `_unsent`
        self._stream = "stdout"
        self._unsent: Output = []
        self._cleared = self._clear_next = False
        self._outputs = self._printed = self._displayed = 0
        self._sent_at = 0.0

    def write(self, stream: str, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        with self._lock:
            room = MAX_PRINTED - self._printed
            if room < 0 or not text:
                return len(text)
            if self._clear_next:
                self._forget()
            if stream != self._stream:
                self._end_text()
                self._stream = stream
            self._printed += len(text)
            if len(text) > room:
                self._parts += text[:room], _dropped("output", MAX_PRINTED)
                self()
                return len(text)
            self._parts.append(text)
            if len(self._parts) >= BATCH_PARTS:
                self()
            elif text.endswith("\n") or "\r" in text:
                self._send_if_due()
        return len(text)

    def display(self, event: Displayed) -> None:
        with self._lock:
            if self._clear_next:
                self._forget()
            if event.display_id:
                self.ids.add(event.display_id)
            self._end_text()
            add_output(self._unsent, event)
            self._send_if_due()

    def clear(self, wait: bool) -> None:
        """Clear the output. With `wait`, not until there is something new to show."""
        with self._lock:
            if self._printed > MAX_PRINTED or self._displayed > MAX_DISPLAYED:
                return  # the line that says so must stay
            self._clear_next = True
            if not wait:
                self._forget()
                self._send_if_due()

    def _forget(self) -> None:
        self._cleared, self._clear_next = True, False
        self._parts, self._unsent = [], []
        self.ids.clear()

    def _end_text(self) -> None:
        if self._parts:
            text, self._parts = "".join(self._parts), []
            self._unsent.append(Printed(0.0, self._attempt.task, text, self._stream))

    def _send_if_due(self) -> None:
        self._outputs += 1
        if self._outputs <= SINGLE_OUTPUTS or (
            self._attempt.host.now() - self._sent_at > BATCH_SECONDS
        ):
            self()

    def __call__(self) -> None:
        with self._lock:
            self._end_text()
            attempt = self._attempt
            events: list[Event] = [Cleared(0.0, attempt.task)] if self._cleared else []
            events += filter(None, map(self._within_limit, self._unsent))
            self._unsent, self._cleared = [], False
            self._sent_at = attempt.host.now()
            if attempt.over:
                return
            for event in events:
                event.time = self._sent_at
                attempt.host.post(event)

    def _within_limit(self, event: Printed | Displayed) -> Event | None:
        if isinstance(event, Printed):
            return event
        if self._displayed > MAX_DISPLAYED:
            return None
        self._displayed += sum(len(str(part)) for part in event.data.values())
        if self._displayed > MAX_DISPLAYED:
            return Printed(0.0, event.task, _dropped("what is displayed", MAX_DISPLAYED))
        return event


def _dropped(what: str, most: int) -> str:
    return f"\n[{what} past {most:,} characters is dropped]\n"


def printer(attempt: Attempt) -> Printer:
    """Return the attempt's printer. It is made on first use, since most tasks print nothing."""
    if not isinstance(attempt.flush, Printer):
        attempt.flush = Printer(attempt)
    return attempt.flush


def shell() -> Any:
    """Return the running IPython shell, if any, without importing IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if hasattr(ipython, "get_ipython") else None  # type: ignore[union-attr]


def show(data: dict[str, Any], metadata: Any = None, display_id: str = "") -> None:
    """Log a MIME bundle as output of the calling task."""
    if attempt := current.get():
        printer(attempt).display(displayed(0.0, attempt.task, data, metadata or {}, display_id))


def displayed(time: float, task: str, data: dict[str, Any], *rest: Any) -> Displayed:
    data = {k: b64encode(v).decode() if isinstance(v, bytes) else v for k, v in data.items()}
    return Displayed(time, task, data, *rest)


def masked(event: Event) -> Event:
    """Return the event without the secrets in it."""
    if isinstance(event, Printed | Noted):
        event.text = mask(event.text)
    elif isinstance(event, Displayed):
        return replace(event, data=mask_all(event.data), metadata=mask_all(event.metadata))
    return event


def mask_all(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: mask_all(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [mask_all(part) for part in value]
    return mask(value) if isinstance(value, str) else value


def echo(event: Printed | Displayed | Cleared, shown: set[str]) -> None:
    """Show a task's output where the caller's own would go. `shown` gathers its display ids."""
    running = shell()
    if isinstance(event, Printed):
        getattr(sys, event.stream).write(event.text)
    elif isinstance(event, Cleared):
        shown.clear()
        if running:
            running.display_pub.clear_output()
    elif not running:
        print(event.data.get("text/plain", ""))
    elif name := event.display_id:
        options = {"transient": {"display_id": name}, "update": name in shown}
        shown.add(name)
        running.display_pub.publish(event.data, event.metadata, **options)
    else:
        running.display_pub.publish(event.data, event.metadata)


def is_watched_kernel() -> bool:
    """Whether a person is there. A notebook that a program executes does not offer input."""
    running = shell()
    return running is not None and getattr(getattr(running, "kernel", None), "_allow_stdin", True)
