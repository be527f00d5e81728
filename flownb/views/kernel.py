"""The views' only access to ipykernel's private parts.

A click does not reach a widget while a cell blocks, because the kernel handles one message at a
time. So the messages for our own dashboards are picked off the shell socket as they arrive.
"""

import asyncio
import signal
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from flownb.tracing import patches
from flownb.tracing.output import shell

_WIDGET_CONTROL = "jupyter.widget.control"  # through which a reloaded page asks for its widgets
MAX_QUEUED, _POLLIN = 1_000, 1
_queues: dict[object, "_RequestQueue"] = {}
_listeners: dict[str, Callable[[Any], None]] = {}


def running() -> Any:
    """Return the kernel that we are in, or None in a terminal or a script."""
    return getattr(shell(), "kernel", None)


def request() -> dict[str, Any]:
    """Return the message that the kernel is handling."""
    return running().get_parent("shell") or {}


def request_text() -> str:
    return str(request().get("content", {}).get("code", ""))


def broadcast(kind: str, content: dict[str, Any]) -> None:
    """Send output that need not keep its place among what is printed, which spares two flushes."""
    kernel = running()
    # Outside any context it is sent in the name of the cell that runs now, as nbclient wants.
    Context().run(kernel.send_response, kernel.iopub_socket, kind, content, channel="shell")


def listen(comm_id: str, handle: Callable[[Any], None]) -> bool:
    """Pass a widget's custom messages to `handle` at once, on any thread. Return success."""
    stream = getattr(running(), "shell_stream", None)
    receive = getattr(stream, "_recv_callback", None)
    if stream is None or receive is None:
        return False
    if not isinstance(receive, _Interceptor):
        patches.intercept_shell_messages(stream, _Interceptor(receive, running().session))
    _listeners[comm_id] = handle
    return True


def unlisten(comm_id: str) -> None:
    _listeners.pop(comm_id, None)


class _Interceptor:
    def __init__(self, receive: Callable[[Any], Any], session: Any) -> None:
        self._receive = receive
        self._session = session
        self._control = ""

    def __call__(self, frames: Any) -> Any:
        if _listeners:
            with suppress(ValueError, TypeError, KeyError):  # the kernel reports a bad message
                if handle := self._handler(_peek(self._session, frames)):
                    _, parts = self._session.feed_identities(frames, copy=False)
                    return handle(self._session.deserialize(parts, copy=False))  # now it counts
        return self._receive(frames)

    def _handler(self, message: Any) -> Callable[[Any], object] | None:
        kind = message["msg_type"]
        if kind not in ("comm_open", "comm_msg"):
            return None
        content = self._session.unpack(message["content"])
        if content.get("target_name") == _WIDGET_CONTROL:
            self._control = content["comm_id"]
        if content["comm_id"] == self._control:
            return partial(getattr(running().comm_manager, kind), None, None)
        listener = _listeners.get(content["comm_id"])
        if listener and content["data"]["method"] == "custom":
            return lambda message: listener(message["content"]["data"]["content"])
        return None


def queued() -> list[dict[str, Any]]:
    """Return the requests to execute a cell that wait behind this one. For the main thread only."""
    kernel = running()
    manager = getattr(getattr(kernel, "shell_channel_thread", None), "manager", None)
    pair = getattr(manager, "_shell_channel_to_main", None)  # ipykernel 7 passes them on
    stream: Any = pair.to_stream if pair else getattr(kernel, "shell_stream", None)
    if not getattr(stream, "_recv_callback", None):
        return []
    if stream not in _queues:
        _queues[stream] = _RequestQueue(stream._recv_callback, kernel.session)
        patches.intercept_shell_messages(stream, _queues[stream])
        for frames in _already_read(kernel):
            _queues[stream].note(frames)
    stream.flush(_POLLIN)
    return _queues[stream].after(request().get("header", {}).get("msg_id"))


def _already_read(kernel: Any) -> list[Any]:
    """Return the messages that have left the socket: in a queue in ipykernel 6, in tasks in 7."""
    if waiting := getattr(kernel, "msg_queue", None):
        return [arguments[0] for *_, arguments in waiting._queue if arguments]
    tasks = sorted(asyncio.all_tasks(), key=lambda task: (len(task.get_name()), task.get_name()))
    frames = (getattr(task.get_coro(), "cr_frame", None) for task in tasks)
    return [given[-1] for frame in frames if frame and (given := frame.f_locals.get("args"))]


class _RequestQueue:
    def __init__(self, receive: Callable[[Any], Any], session: Any) -> None:
        self._receive, self._session = receive, session
        self._requests: deque[dict[str, Any]] = deque(maxlen=MAX_QUEUED)

    def __call__(self, frames: Any) -> Any:
        self.note(frames)
        return self._receive(frames)

    def note(self, frames: Any) -> None:
        with suppress(ValueError, TypeError, KeyError, AttributeError, IndexError):
            message = _peek(self._session, frames)
            is_ours = not message["header"].get("subshell_id")
            if message["msg_type"] == "execute_request" and is_ours:
                self._requests.append(
                    message | {"content": self._session.unpack(message["content"])}
                )

    def after(self, request_id: str) -> list[dict[str, Any]]:
        """Return none for a request that came before we listened, as others may have too."""
        ids = [message["msg_id"] for message in self._requests]
        for _ in range(ids.index(request_id) if request_id in ids else 0):
            self._requests.popleft()
        return list(self._requests)[1:] if request_id in ids else []


def _peek(session: Any, frames: Any) -> Any:
    """Check a message's signature and read its header, without yet counting it as seen."""
    return session.deserialize(session.feed_identities(frames, copy=False)[1], False, False)


def message_pump() -> Callable[[], object]:
    """Return what another thread must call now and then, while this one blocks the kernel.

    ipykernel 7 reads the socket on a thread of its own. In 6 nobody does while a cell runs, and
    the run's owner cannot, because it may be inside a sync task.
    """
    kernel = running()
    stream = getattr(kernel, "shell_stream", None)
    blocked = threading.current_thread() is threading.main_thread()
    if stream is None or not blocked or stream.io_loop is not kernel.io_loop:
        return lambda: None
    return stream.flush  # type: ignore[no-any-return]


def when_idle(call: Callable[[], object], delay: float = 0.0, *, is_brief: bool = True) -> bool:
    """Have the main thread make a call once no cell holds it. Returns False without a kernel."""
    kernel = running()

    def interruptibly() -> None:
        kernel.pre_handler_hook()
        try:
            call()
        finally:
            kernel.post_handler_hook()

    if loop := getattr(kernel, "io_loop", None):
        loop.add_callback(loop.call_later, delay, call if is_brief else interruptibly)
    return bool(loop)


def on_idle_interrupt(call: Callable[[], None]) -> Callable[[], None]:
    """Have an interrupt between cells make a call. Returns what makes it ignored again."""
    kernel = running()
    if getattr(kernel, "saved_sigint_handler", None) != signal.SIG_IGN:
        return lambda: None

    def handle(*_: object) -> None:
        kernel.io_loop.asyncio_loop.call_soon_threadsafe(call)

    kernel.saved_sigint_handler = handle
    return partial(setattr, kernel, "saved_sigint_handler", signal.SIG_IGN)
