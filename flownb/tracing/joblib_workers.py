"""Counts what joblib's worker processes touch, as under `n_jobs=2`, as the task's doing.

The methods that are wrapped are those that joblib documents for a custom backend.
"""

import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from time import perf_counter
from typing import Any

from flownb.adapters import adapter
from flownb.engine.access import NUMPY_RANDOM, RANDOM
from flownb.engine.context import Attempt, current, observer, unobserved
from flownb.engine.events import Event, Printed
from flownb.engine.reasons import Code
from flownb.tracing import patches, state
from flownb.tracing.output import printer
from flownb.tracing.trace import Trace
from flownb.values.libraries import is_local_file

Tracer = Callable[[Trace, Callable[[], Any]], tuple[Any, Trace]]
_UNSEEN = Code.CALLS("joblib.Parallel")
_installing = threading.Lock()


def follow(traced: Tracer) -> bool:
    """Have the workers report from now on. False if joblib is not loaded, or older than 1.5."""
    loky = getattr(sys.modules.get("joblib.parallel"), "LokyBackend", None)
    if loky is None or "submit" not in vars(loky):
        return False
    with _installing:
        if loky.submit.__module__ != __name__:
            _wrap(loky, sys.modules["joblib.parallel"].ParallelBackendBase, traced)
    return True


def _wrap(loky: Any, base: Any, traced: Tracer) -> None:
    start, send, retrieve = base.start_call, loky.submit, loky.retrieve_result_callback

    def start_call(backend: Any) -> None:
        """Only this is called on the task's own thread."""
        trace, backend.flownb_context = observer.get(), None
        is_here = getattr(backend, "uses_threads", False)
        if trace and trace.follows_workers and not (trace.closed or is_here):
            if trace.refuses_writes:  # a worker cannot be held back
                trace.refuse(_UNSEEN)
            # A generator's batches may run after the task has ended.
            if isinstance(backend, loky) and not backend.parallel.return_generator:
                backend.flownb_context = copy_context()
            else:
                trace.outside(_UNSEEN, external=False)
        start(backend)

    def submit(backend: Any, func: Any, callback: Any = None) -> Any:
        if context := getattr(backend, "flownb_context", None):
            trace = Trace(members=context[observer].members, watched=context[observer].watched)
            func = partial(_run_batch, traced, trace, func)
            # It takes the result, and the next items of the task's generator, on loky's thread.
            callback = partial(context.copy().run, callback)
        return send(backend, func, callback)

    def retrieve_result_callback(backend: Any, future: Any) -> Any:
        if not (context := getattr(backend, "flownb_context", None)):
            return retrieve(backend, future)
        trace = context[observer]
        try:
            results, found, text = retrieve(backend, future)
        except BaseException:  # the task may catch it, and the batch's trace is lost
            trace.outside(_UNSEEN, external=False)
            raise
        with unobserved():
            if found.changed_input():  # a worker keeps the folder and variables of its start
                found.outside(_UNSEEN, external=False)
        trace.add(found)
        print(text, end="")
        return results

    base.start_call = start_call
    loky.submit, loky.retrieve_result_callback = submit, retrieve_result_callback


class _Host:
    """Keeps what a batch prints for its task. Warnings and progress bars should not wait."""

    stopping = False
    now = staticmethod(perf_counter)

    def __init__(self) -> None:
        self.texts: list[str] = []

    def post(self, event: Event) -> None:
        if isinstance(event, Printed) and event.stream == "stdout":
            self.texts.append(event.text)
        elif isinstance(event, Printed):
            print(event.text, end="", file=sys.__stderr__, flush=True)


def _run_batch(traced: Tracer, trace: Trace, batch: Callable[[], Any]) -> tuple[Any, Trace, str]:
    """This runs in a worker, whose generators no seed in the kernel has reached."""
    own = filter(None, (adapter(name).generator for name in trace.watched))
    generators = {each: state.get(each) for each in (RANDOM, NUMPY_RANDOM, *own)}
    attempt = Attempt(host := _Host(), "", 1)
    token = current.set(attempt)
    patches.OUTPUT.acquire()
    try:
        results = traced(trace, batch)[0]
    except BaseException:
        printer(attempt)()
        print(*host.texts, sep="", end="", file=sys.__stdout__, flush=True)
        raise
    finally:
        printer(attempt)()
        patches.OUTPUT.release()
        current.reset(token)
    for generator, before in generators.items():
        is_wasted = generator == NUMPY_RANDOM and trace.only_wasted
        if state.has_moved(generator, before, state.get(generator)) and not is_wasted:
            trace.outside(Code.UNSEEDED(), external=False)
    if trace.writes or _has_local_module():  # which it keeps, also after an edit
        trace.outside(_UNSEEN, external=False)
    trace.writes, trace.appends = {}, {}  # they have not passed the barrier
    return results, trace, "".join(host.texts)


def _has_local_module() -> bool:
    spaces = (vars(m) for m in sys.modules.copy().values() if type(m) is type(sys))
    return any(is_local_file(path) for space in spaces if (path := space.get("__file__")))
