"""Keeps what concurrent tasks print and display apart, and turns it into events."""

import io
import sys
import threading
from base64 import b64encode
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, TextIO

from flownb.analysis.secrets import mask
from flownb.engine.context import Attempt, current, observer
from flownb.engine.events import Displayed, Event, Noted, Printed

MOST_CHARACTERS = 64_000_000  # kept for one attempt
SINGLE_LINES = 1_000  # after which lines are logged in batches, so that a flood stays cheap
BATCH_SECONDS, BATCH_PARTS = 0.1, 4_096


class Printer:
    """Gathers one attempt's writes into whole lines."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._lock = threading.RLock()
        self._parts: list[str] = []
        self._stream = "stdout"
        self._lines = self._characters = 0
        self._sent_at = 0.0

    def write(self, stream: str, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        with self._lock:
            if stream != self._stream:
                self()
                self._stream = stream
            self._parts.append(text)
            if text.endswith("\n") or "\r" in text:
                self._lines += 1
                if (
                    self._lines <= SINGLE_LINES
                    or len(self._parts) >= BATCH_PARTS
                    or self._attempt.host.now() - self._sent_at > BATCH_SECONDS
                ):
                    self()
        return len(text)

    def __call__(self) -> None:
        with self._lock:
            text, attempt = "".join(self._parts), self._attempt
            self._parts.clear()
            room = MOST_CHARACTERS - self._characters
            if not text or attempt.over or room < 0:
                return
            self._characters += len(text)
            if len(text) > room:
                text = f"{text[:room]}\n[output past {MOST_CHARACTERS:,} characters is dropped]\n"
            self._sent_at = attempt.host.now()
            attempt.host.post(Printed(self._sent_at, attempt.task, text, self._stream))


class Router:
    """Stands in for `sys.stdout` or `sys.stderr`, and writes to whichever task is calling."""

    def __init__(self, name: str, real: TextIO) -> None:
        self._name = name
        self.real = real

    # A property, because IPython replaces and later restores the `write` of whatever it finds.
    @property
    def write(self) -> Callable[[str], int]:
        attempt = current.get()
        if attempt is None:
            return self.real.write
        if not isinstance(attempt.flush, Printer):
            attempt.flush = Printer(attempt)
        return partial(attempt.flush.write, self._name)

    @write.setter
    def write(self, replacement: Callable[[str], int]) -> None:
        self.real.write = replacement  # type: ignore[method-assign]

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        if current.get() is None:
            self.real.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


io.TextIOBase.register(Router)


def shell() -> Any:
    """The running IPython shell, if any, without importing IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if hasattr(ipython, "get_ipython") else None  # type: ignore[union-attr]


def show(data: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
    """Log a MIME bundle as output of the calling task."""
    attempt = current.get()
    if attempt is not None and not attempt.over:
        if attempt.flush:
            attempt.flush()
        data = {k: b64encode(v).decode() if isinstance(v, bytes) else v for k, v in data.items()}
        attempt.host.post(Displayed(attempt.host.now(), attempt.task, data, metadata or {}))


def masked(event: Event) -> Event:
    """The event without the values of secret-named environment variables."""
    if isinstance(event, Printed | Noted):
        event.text = mask(event.text)
    elif isinstance(event, Displayed):
        return Displayed(event.time, event.task, _masked(event.data), _masked(event.metadata))
    return event


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _masked(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(part) for part in value]
    return mask(value) if isinstance(value, str) else value


def echo(event: Printed | Displayed) -> None:
    """Show a task's output where the caller's own would go."""
    if isinstance(event, Printed):
        getattr(sys, event.stream).write(event.text)
    elif running := shell():
        running.display_pub.publish(event.data, event.metadata)
    else:
        print(event.data.get("text/plain", ""))


class Routing:
    """The patches that make routing work. They are in place only while some task may print."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo: list[Callable[[], None]] = []

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            for name in ("stdout", "stderr"):
                self._route_stream(name)
            if self._users == 1:
                self._follow_threads()
                if running := shell():
                    self._route_displays(running.display_pub)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            while self._undo and not self._users:
                self._undo.pop()()

    def _replace(self, owner: Any, name: str, new: Any) -> None:
        missing = object()
        old = vars(owner).get(name, missing)

        def undo() -> None:
            if vars(owner).get(name) is new:  # unless someone has since put theirs there
                delattr(owner, name) if old is missing else setattr(owner, name, old)

        setattr(owner, name, new)
        self._undo.append(undo)

    def _route_stream(self, name: str) -> None:
        real = getattr(sys, name)
        if isinstance(real, Router):
            return
        router = Router(name, real)
        self._replace(sys, name, router)
        logging = sys.modules.get("logging")
        for reference in list(getattr(logging, "_handlerList", ())):
            handler = reference()
            if handler is not None and vars(handler).get("stream") is real:
                self._replace(handler, "stream", router)

    def _route_displays(self, publisher: Any) -> None:
        publish, clear = publisher.publish, publisher.clear_output

        def routed_publish(data: Any, metadata: Any = None, *args: Any, **options: Any) -> None:
            if current.get() is None or options.get("update"):
                publish(data, metadata, *args, **options)
            else:
                show(data, metadata)

        def routed_clear(wait: bool = False) -> None:
            if current.get() is None:
                clear(wait)

        self._replace(publisher, "publish", routed_publish)
        self._replace(publisher, "clear_output", routed_clear)

    def _follow_threads(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        start, submit = threading.Thread.start, ThreadPoolExecutor.submit

        def start_within_task(thread: threading.Thread) -> None:
            if current.get() is not None:
                thread.run = _within_task(thread.run)  # type: ignore[method-assign]
            start(thread)

        def submit_within_task(pool: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
            # The call belongs to the task. A thread that the pool starts for it does not.
            call = _within_task(fn) if current.get() else fn
            return _as_task(None, None, submit, pool, call, *args, **kwargs)

        self._replace(threading.Thread, "start", start_within_task)
        self._replace(ThreadPoolExecutor, "submit", submit_within_task)


def _within_task(fn: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_as_task, current.get(), observer.get(), fn)


def _as_task(attempt: Any, seen: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    context = copy_context()
    context.run(current.set, attempt)
    context.run(observer.set, seen)
    return context.run(fn, *args, **kwargs)


routing = Routing()
