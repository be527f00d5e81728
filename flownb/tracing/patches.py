"""The changes that flownb makes to the interpreter and to libraries. The manual lists them all.

The `Patches` below are in place only while some run or cell uses them. The exception is the
audit hook, which Python cannot remove: it returns at once when nothing is being traced.
"""

import builtins
import gc
import getpass
import io
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial, wraps
from inspect import isbuiltin
from random import SystemRandom
from typing import TYPE_CHECKING, Any, NoReturn, TextIO, cast

from flownb.engine.context import current, observer
from flownb.tracing import audit
from flownb.tracing.output import mask_all, printer, shell, show
from flownb.values import secrets

if TYPE_CHECKING:
    import asyncio

_ABSENT = object()


class Patches:
    """Some attributes that are replaced, and put back together."""

    def __init__(self) -> None:
        self.users = 0
        self._lock = threading.RLock()
        self._undo: list[Callable[[], None]] = []

    def acquire(self) -> None:
        with self._lock:
            self.users += 1
            self.install()

    def release(self) -> None:
        with self._lock:
            self.users -= 1
            if not self.users:
                self.undo()

    def install(self) -> None:
        """Make the replacements. It is called for each new user."""

    def replace(self, owner: Any, name: str, new: Any) -> None:
        old = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name) is not new:  # someone has since put theirs there
                return
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)

        setattr(owner, name, new)
        self._undo.append(undo)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


# Reads that raise no audit event.


def _tracing(real: Callable[..., Any], handler: Callable[..., None]) -> Callable[..., Any]:
    @staticmethod  # type: ignore[misc]  # like a built-in, it does not bind to a class that holds it
    @wraps(real)
    def tracing(*args: Any, **options: Any) -> Any:
        if observer.get() is not None and options.get("dir_fd") is None:
            audit.handle(handler, (options["path"],) if "path" in options else args[:1])
        return real(*args, **options)

    # Libraries look a function up in these sets to learn what it accepts.
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if real in able:
            able.add(tracing)
    return tracing


_Environ: Any = type(os.environ)
_HANDLERS: dict[str, Callable[..., None]] = {
    "stat": audit.on_stat,
    "lstat": audit.on_stat,
    "access": audit.on_stat,
    "readlink": audit.on_readlink,
    "getcwd": audit.on_getcwd,
}
# On Windows these are compiled, and do not go through `os.stat`.
_TESTS = ("exists", "lexists", "isfile", "isdir", "islink")
_REAL = [(os, name, getattr(os, name), handler) for name, handler in _HANDLERS.items()]
_REAL += [(os.path, n, t, audit.on_test) for n in _TESTS if isbuiltin(t := getattr(os.path, n))]
_WRAPPED = [(owner, name, real, _tracing(real, handler)) for owner, name, real, handler in _REAL]


class _TracedEnviron(_Environ):  # type: ignore[misc]
    def __getitem__(self, name: str) -> Any:
        if observer.get() is not None:
            audit.handle(audit.on_environ, (name,))
        return super().__getitem__(name)

    def __iter__(self) -> Any:
        if observer.get() is not None:
            audit.handle(audit.on_environ, ("",))
        return super().__iter__()


@cache
def _add_audit_hook() -> None:
    sys.addaudithook(audit.hook)


def _random_bits(count: int) -> int:
    if observer.get() is not None:
        audit.handle(audit.on_entropy, (sys._getframe(1),))
    return SystemRandom().getrandbits(count)


class _TracingPatches(Patches):
    def install(self) -> None:
        seeder = sys.modules.get("numpy.random.bit_generator")
        if getattr(seeder, "randbits", _random_bits) is not _random_bits:
            self.replace(seeder, "randbits", _random_bits)
        if self.users > 1:
            return
        _add_audit_hook()
        for owner, name, real, tracing in _WRAPPED:
            if getattr(owner, name) is real:
                self.replace(owner, name, tracing)
        for environ in (os.environ, getattr(os, "environb", None)):
            if type(environ) is _Environ:
                environ.__class__ = _TracedEnviron
                self._undo.append(partial(setattr, environ, "__class__", _Environ))


TRACING = _TracingPatches()
"""Wraps those functions of `os` and the environment, and adds the audit hook."""


# Output, and the threads that a task starts.


class Router:
    """Stands in for `sys.stdout` or `sys.stderr`, and writes to whichever task is calling."""

    def __init__(self, name: str, real: TextIO) -> None:
        self._name = name
        self.real = real

    # A property, because IPython replaces and later restores the `write` of whatever it finds.
    @property
    def write(self) -> Callable[[str], int]:
        return self.real.write if current.get() is None else self._write

    @write.setter
    def write(self, replacement: Callable[[str], int]) -> None:
        self.real.write = replacement  # type: ignore[method-assign]

    def _write(self, text: str) -> int:
        """A `csv.writer` keeps this method, so the task is looked up at each call."""
        attempt = current.get()
        if attempt is None or (attempt.over and attempt.is_live):  # its thread has outlasted it
            return self.real.write(text)
        return printer(attempt).write(self._name, text)

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        if (attempt := current.get()) is None:
            self.real.flush()
        elif attempt.is_live and attempt.flush:
            attempt.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle a standard stream")


io.TextIOBase.register(Router)
# `print` keeps no reference to `sys.stdout`, so freeing a router while another thread prints would
# crash Python. They are kept, and used again.
_routers: deque[Router] = deque(maxlen=16)


def replaced_streams() -> list[Any]:
    """Return what a cell may have put in place of the standard streams."""
    return [stream for stream in (sys.stdout, sys.stderr) if not isinstance(stream, Router)]


class _OutputPatches(Patches):
    def install(self) -> None:
        for name in ("stdout", "stderr"):
            self._route_stream(name)
        if self.users == 1:
            self._follow_threads()
            if running := shell():
                self._route_displays(running.display_pub)

    def _route_stream(self, name: str) -> None:
        real = getattr(sys, name)
        if isinstance(real, Router):
            return
        router = next((r for r in _routers if r.real is real and r._name == name), None)
        if router is None:
            _routers.append(router := Router(name, real))
        self.replace(sys, name, router)
        logging = sys.modules.get("logging")
        for reference in list(getattr(logging, "_handlerList", ())):
            handler = reference()
            if handler is not None and vars(handler).get("stream") is real:
                self.replace(handler, "stream", router)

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
            if attempt := current.get():
                printer(attempt).clear(wait)
            else:
                clear(wait)

        self.replace(publisher, "publish", routed_publish)
        self.replace(publisher, "clear_output", routed_clear)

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

        self.replace(threading.Thread, "start", start_within_task)
        self.replace(ThreadPoolExecutor, "submit", submit_within_task)


def _within_task(fn: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_as_task, current.get(), observer.get(), fn)


def _as_task(attempt: Any, trace: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    context = copy_context()
    context.run(current.set, attempt)
    context.run(observer.set, trace)
    return context.run(fn, *args, **kwargs)


OUTPUT = _OutputPatches()
"""Sends streams, logging and displays to the calling task, also from threads that it starts."""


class _CollectorPatches(Patches):
    def install(self) -> None:
        if self.users == 1:
            young, middle, old = gc.get_threshold()
            self._undo.append(lambda: gc.set_threshold(*gc.get_threshold()[:2], old))
            gc.set_threshold(young, middle, 50 * old)


RARER_SWEEPS = _CollectorPatches()
"""Full sweeps find little in a very large run or among a notebook's imports, at 0.1 s each."""


class _SwitchPatches(Patches):
    def install(self) -> None:
        if self.users == 1:
            self._undo.append(partial(sys.setswitchinterval, sys.getswitchinterval()))
            sys.setswitchinterval(min(sys.getswitchinterval(), 0.001))


QUICKER_SWITCHES = _SwitchPatches()
"""Beside a task that holds the GIL, each of our own system calls waits for a whole interval."""


# Other libraries. A function that returns its patches leaves it to the caller to undo them.


def _patched(owner: Any, replacements: Mapping[str, Any]) -> Patches:
    patches = Patches()
    for name, new in replacements.items():
        patches.replace(owner, name, new)
    return patches


def before_using_figures(callback: Callable[[], None]) -> Patches | None:
    """Have pyplot call back before it gives out any open figure. None if it is not loaded."""
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    if registry is None:
        return None

    def calling_back(real: Callable[..., Any], *args: Any) -> Any:
        callback()
        return real(*args)

    names = ("get_active", "get_all_fig_managers", "get_fig_manager")
    wrappers = {n: staticmethod(partial(calling_back, getattr(registry, n))) for n in names}
    return _patched(registry, wrappers)


def around_formatting(formatter: Any, wrapper: Callable[..., Any]) -> Patches:
    """Have the shell turn each displayed value into its output through `wrapper`."""
    return _patched(formatter, {"format": wrapper})


def around_cells(ipython: Any, wrapper: Callable[..., Any]) -> Patches:
    """Have the shell execute each cell through `wrapper`."""
    return _patched(ipython, {"run_ast_nodes": wrapper})


def intercept_shell_messages(stream: Any, receiver: Callable[[Any], Any]) -> None:
    """Have the kernel's shell socket hand its messages to `receiver`, for the kernel's life."""
    _patched(stream, {"_recv_callback": receiver})


def nestable_loop() -> "asyncio.AbstractEventLoop":
    """Make a loop on which a task may call `run_until_complete`, as much notebook code does."""
    import asyncio

    import nest_asyncio

    # nest-asyncio patches the loop's class, so a class of our own keeps it from all other loops.
    base = getattr(asyncio, "ProactorEventLoop", asyncio.SelectorEventLoop)
    loop: Any = type("NestableLoop", (base,), {})()
    nest_asyncio._patch_loop(loop)
    nested = loop.run_until_complete

    def run_until_complete(future: Any) -> Any:
        outer = asyncio.current_task(loop)
        if outer is None:
            return nested(future)
        asyncio._leave_task(loop, outer)
        try:
            return nested(future)
        finally:
            asyncio._enter_task(loop, outer)

    loop.run_until_complete = run_until_complete
    return cast(asyncio.AbstractEventLoop, loop)


def take_over_loop(loop: "asyncio.AbstractEventLoop", methods: Mapping[str, Any]) -> Patches:
    """Have what tasks ask of our own event loop come to `explore` instead."""
    return _patched(loop, methods)


def before_starting_threads(callback: Callable[[], None]) -> Patches:
    """Call back whenever a thread is started, or given a call through an executor."""

    def announcing(real: Callable[..., Any]) -> Callable[..., Any]:
        def announce(*args: Any, **options: Any) -> Any:
            callback()
            return real(*args, **options)

        return announce

    patches = _patched(threading.Thread, {"start": announcing(threading.Thread.start)})
    patches.replace(ThreadPoolExecutor, "submit", announcing(ThreadPoolExecutor.submit))
    return patches


def provide_display(display: Callable[..., object]) -> None:
    """Give a worker process the `display` that a notebook has as a built-in."""
    vars(builtins).setdefault("display", display)


def for_unattended_kernel(ipython: Any) -> None:
    """Adapt a kernel that a command has started for itself. It ends with the command."""
    import atexit

    from ipykernel.iostream import OutStream

    # As it exits, ipykernel may wait 10 s for a flush by a thread that it has just stopped.
    atexit.register(_patched, OutStream, {"flush_timeout": 0.1})
    session, serialize = ipython.kernel.session, ipython.kernel.session.serialize

    def serialize_masked(message: dict[str, Any], *args: Any, **options: Any) -> Any:
        """Only the kernel knows the secrets that its cells have read."""
        if isinstance(content := message.get("content"), dict):
            shown = content.keys() & {"text", "data", "evalue", "traceback"}
            message = message | {"content": content | {n: mask_all(content[n]) for n in shown}}
        return serialize(message, *args, **options)

    _patched(session, {"serialize": serialize_masked})
    reload = ipython.extension_manager.reload_extension

    def reload_others(name: str) -> Any:
        return None if name == "flownb" else reload(name)  # ours would get an ordinary session

    _patched(ipython.extension_manager, {"reload_extension": reload_others})


@cache
def notice_passwords(kernel: Any = None) -> None:
    """Have what is typed at `getpass` count as a secret, in a terminal or in this kernel.

    The functions beneath it are wrapped, since `getpass` itself may have been imported already.
    """

    def ask(real: Callable[..., str], *args: Any, **options: Any) -> str:
        answer = real(*args, **options)
        if options.get("password", kernel is None):
            secrets.note("password", answer)
        return answer

    owner, name = getpass, "getpass" if sys.platform == "win32" else "_raw_input"
    if kernel is not None:
        owner, name = kernel, "_input_request"
    if real := getattr(owner, name, None):
        _patched(owner, {name: partial(ask, real)})


def skip_iri_checker() -> None:
    """Spare the command the second that jsonschema takes to load this optional module."""
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
