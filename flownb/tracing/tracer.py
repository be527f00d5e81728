"""Calls a function with tracing on. This is what a lane is given to run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from types import CoroutineType
from typing import Any

from flownb.engine.access import NUMPY_RANDOM
from flownb.engine.collector import sparing_imports
from flownb.engine.context import observer
from flownb.tracing import joblib_workers, patches, state
from flownb.tracing.trace import Trace


def traced(trace: Trace, fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn`, filling in `trace`. Returns `(value, trace)`, which suits other processes."""
    if trace.watched or trace.suspects or trace.exposed:
        trace.watch()
    trace.follows_workers = joblib_workers.follow(traced)
    patches.TRACING.acquire()
    token, start = observer.set(trace), perf_counter()
    try:
        value = fn(*args)
    except BaseException:
        trace.close()
        raise
    finally:
        observer.reset(token)
        patches.TRACING.release()
    if type(value) is CoroutineType:
        return _traced_coroutine(trace, value)
    trace.seconds = perf_counter() - start
    trace.close()
    return value, trace


async def _traced_coroutine(trace: Trace, coroutine: Any) -> Any:
    patches.TRACING.acquire()
    token = observer.set(trace)
    try:
        return await coroutine, trace
    finally:
        observer.reset(token)
        patches.TRACING.release()
        trace.close()


@contextmanager
def loading_library() -> Iterator[None]:
    """Stands around a cell's `import` of something new, which may bring joblib or NumPy."""
    with sparing_imports():
        yield
    if trace := observer.get():
        trace.follows_workers = joblib_workers.follow(traced)
        is_late = trace.watched and not trace.draws  # an adapter may have had to wait for NumPy
        if is_late and not state.has_moved(NUMPY_RANDOM, None, state.get(NUMPY_RANDOM)):
            trace.watch_libraries()
