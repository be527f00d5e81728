"""The shared event loop, which runs on a thread of its own.

The loop outlives runs, because a queue or client made on one loop breaks on another.
"""

import asyncio
import contextvars
import os
import threading
from collections.abc import Coroutine
from contextlib import closing, suppress
from functools import cache
from typing import Any

from flownb.engine.context import unobserved
from flownb.tracing.patches import nestable_loop

_starting = threading.Lock()


def shared_loop() -> asyncio.AbstractEventLoop:
    with _starting, unobserved():
        return _start(os.getpid())


@cache
def _start(pid: int) -> asyncio.AbstractEventLoop:
    loop = nestable_loop()
    thread = threading.Thread(target=_keep_running, args=(loop,), name="event loop", daemon=True)
    contextvars.Context().run(thread.start)
    return loop


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    # One task's `loop.stop()`, or `sys.exit()` in a sub-task, must not end everyone's loop.
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def on_shared_loop() -> bool:
    return type(asyncio._get_running_loop()).__name__ == "NestableLoop"


def run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Finish a coroutine from plain code, in a lane that has no loop of its own."""
    if asyncio._get_running_loop() is None:
        with unobserved():  # a new loop opens a pair of sockets
            runner = asyncio.Runner()
            runner.get_loop()
        with closing(runner):
            return runner.run(coroutine, context=contextvars.copy_context())
    # A kernel's main thread is already inside a loop.
    loop = shared_loop()
    if on_shared_loop():
        return loop.run_until_complete(coroutine)
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        future.cancel()
