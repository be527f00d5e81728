"""The views' only access to ipykernel's private parts.

A click does not reach a widget while a cell blocks, because the kernel handles one message at a
time. So the messages for our own dashboards are picked off the shell socket as they arrive.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

from flownb.tracing import patches
from flownb.tracing.output import shell

_listeners: dict[str, Callable[[Any], None]] = {}


def running() -> Any:
    """Return the kernel that we are in, or None in a terminal or a script."""
    return getattr(shell(), "kernel", None)


def publish(data: dict[str, Any], display_id: str, metadata: Any = None, *, new: bool) -> None:
    """Show an output in the running cell, or replace one wherever it is."""
    options = {"transient": {"display_id": display_id}, "update": not new}
    if new:
        shell().display_pub.publish(data, metadata, **options)
    else:
        # Outside any context it is sent in the name of the cell that runs now. nbclient
        # ignores it otherwise.
        Context().run(shell().display_pub.publish, data, metadata, **options)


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

    def __call__(self, frames: Any) -> Any:
        if _listeners:
            with suppress(ValueError, TypeError, KeyError):  # the kernel reports a bad message
                _, parts = self._session.feed_identities(frames, copy=False)
                # This checks the signature, but does not yet count the message as seen.
                message = self._session.deserialize(parts, content=False, copy=False)
                if message["msg_type"] == "comm_msg":
                    content = self._session.unpack(message["content"])
                    handle = _listeners.get(content["comm_id"])
                    if handle and content["data"]["method"] == "custom":
                        self._session.deserialize(parts, copy=False)  # now it counts
                        return handle(content["data"]["content"])
        return self._receive(frames)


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


def between_cells(call: Callable[[], None]) -> None:
    """Have the main thread make a call when it is free. JupyterLab sends clicks to another."""
    kernel = running()

    def interruptibly() -> None:
        kernel.pre_handler_hook()
        try:
            call()
        finally:
            kernel.post_handler_hook()

    if threading.current_thread() is threading.main_thread():
        call()
    else:
        kernel.io_loop.add_callback(interruptibly)
