"""The patches that send what code prints and displays to the task that it runs in."""

import io
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TextIO

from flownb.engine.context import current, observer
from flownb.tracing.output import printer, shell, show


class Router:
    """Stands in for `sys.stdout` or `sys.stderr`, and writes to whichever task is calling."""

    def __init__(self, name: str, real: TextIO) -> None:
        self._name = name
        self.real = real

    # A property, because IPython replaces and later restores the `write` of whatever it finds.
    @property
    def write(self) -> Callable[[str], int]:
        attempt = current.get()
        return partial(printer(attempt).write, self._name) if attempt else self.real.write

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


class Routing:
    """The patches that make routing work. They are in place only while some task may print."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo: list[Callable[[], None]] = []
        # `print` keeps no reference to `sys.stdout`, so freeing a router while another thread
        # prints would crash Python. They are kept, and used again.
        self._routers: deque[Router] = deque(maxlen=16)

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
        router = next((r for r in self._routers if r.real is real and r._name == name), None)
        if router is None:
            self._routers.append(router := Router(name, real))
        self._replace(sys, name, router)
        logging = sys.modules.get("logging")
        for reference in list(getattr(logging, "_handlerList", ())):
            handler = reference()
            if handler is not None and vars(handler).get("stream") is real:
                self._replace(handler, "stream", router)

    def _route_displays(self, publisher: Any) -> None:
        publish, clear = publisher.publish, publisher.clear_output

        def routed_publish(data: Any, metadata: Any = None, *args: Any, **options: Any) -> None:
            attempt = current.get()
            display_id = (options.get("transient") or {}).get("display_id", "")
            # A display that some cell made is updated where it stands.
            if not attempt or (options.get("update") and display_id not in printer(attempt).ids):
                publish(data, metadata, *args, **options)
            else:
                show(data, metadata, display_id)

        def routed_clear(wait: bool = False) -> None:
            attempt = current.get()
            printer(attempt).clear(wait) if attempt else clear(wait)

        self._replace(publisher, "publish", routed_publish)
        self._replace(publisher, "clear_output", routed_clear)

    def _follow_threads(self) -> None:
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
