"""Fills in the `Effects` of running code, from audit events and a few wrapped functions.

The wrappers are in place only while something is observed. An audit hook cannot be removed, so it
is added on first use and returns at once for events that are of no interest.
"""

import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from time import perf_counter
from types import CoroutineType, FrameType
from typing import Any

from flownb.engine.context import observer
from flownb.tracing.trace import Effects, variable
from flownb.values import libraries

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/usr/share/", "/usr/lib/", "/etc/", *libraries.INSTALLED)
_CACHES = tuple(os.path.expanduser(f"~/{name}/") for name in (".cache", ".config", ".ipython"))
# What these modules do for their own purposes says nothing about a task's result.
_HOUSEKEEPING = frozenset(
    "importlib _frozen_importlib _frozen_importlib_external linecache tokenize inspect traceback "
    "warnings logging platform threadpoolctl IPython ipykernel filelock".split()
)
# IPython's own `open`, and how `Image(filename)` and the like read their file.
_FOR_THE_USER = ("_modified_open", "reload", "__init__", "_safe_exists")
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
_PLUMBING = ("os", "genericpath", "posixpath", "ntpath", "pathlib", "glob", "collections")


def observed(effects: Effects, fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn`, filling in `effects`. Returns `(value, effects)`, which suits other processes."""
    watcher.acquire()
    token, start = observer.set(effects), perf_counter()
    try:
        value = fn(*args)
    except BaseException:
        effects.close()
        raise
    finally:
        observer.reset(token)
        watcher.release()
    if type(value) is CoroutineType:
        return _observed_coroutine(effects, value)
    effects.seconds = perf_counter() - start
    effects.close()
    return value, effects


async def _observed_coroutine(effects: Effects, coroutine: Any) -> Any:
    watcher.acquire()
    token = observer.set(effects)
    try:
        return await coroutine, effects
    finally:
        observer.reset(token)
        watcher.release()
        effects.close()


class Watcher:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._hooked = False
        self._real = {name: getattr(os, name) for name in ("stat", "lstat", "access")}
        self._wrapped = {name: _watching(real) for name, real in self._real.items()}
        self._environ = type(os.environ)

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._swap(self._real, self._wrapped, _WatchedEnviron)
                if not self._hooked:
                    self._hooked = True
                    sys.addaudithook(_audit)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._swap(self._wrapped, self._real, self._environ)

    def _swap(self, old: dict[str, Any], new: dict[str, Any], environ: type) -> None:
        for name, function in old.items():
            if getattr(os, name) is function:
                setattr(os, name, new[name])
        if type(os.environ) in (self._environ, _WatchedEnviron):
            os.environ.__class__ = environ


def _watching(real: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real)
    def watching(path: Any, *args: Any, **options: Any) -> Any:
        if observer.get() is not None and options.get("dir_fd") is None:
            _handle(_on_stat, (path,))
        return real(path, *args, **options)

    # Libraries look a function up in these sets to learn what it accepts.
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if real in able:
            able.add(watching)
    return watching


class _WatchedEnviron(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, name: str) -> Any:
        if observer.get() is not None:
            _handle(_on_environ, (name,))
        return super().__getitem__(name)

    def __iter__(self) -> Any:
        if observer.get() is not None:
            _handle(_on_environ, ("",))
        return super().__iter__()


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _HANDLERS and observer.get() is not None:
        _handle(_HANDLERS[event], args)


def _handle(handler: Callable[..., None], args: tuple[Any, ...]) -> None:
    effects = observer.get()
    if effects.closed:
        return
    # The library frames between the event and the user's code, innermost first.
    callers: list[tuple[str, str]] = []
    frame: FrameType | None = sys._getframe(2)
    while frame and not libraries.is_local_file(frame.f_code.co_filename):
        module = str(frame.f_globals.get("__name__")).partition(".")[0]
        if module == "IPython" and frame.f_code.co_name in _FOR_THE_USER:
            frame = frame.f_back
            continue
        if module in _HOUSEKEEPING:
            return
        if module == "flownb" and frame.f_code.co_name.endswith(("observed", "_coroutine")):
            break
        callers.append((module, frame.f_code.co_name))
        frame = frame.f_back
    token = observer.set(None)
    try:
        handler(effects, callers, *args)
    finally:
        observer.reset(token)


Callers = list[tuple[str, str]]


def _path(given: Any) -> str | None:
    if isinstance(given, int):
        return None
    try:
        path = os.path.abspath(os.fsdecode("." if given is None else given))
    except (TypeError, OSError):
        return None
    ours = os.path.join(os.getcwd(), "")
    if path.startswith(libraries.INSTALLED) or "__pycache__" in path:
        return None
    return None if path.startswith(_SYSTEM + _CACHES) and not path.startswith(ours) else path


def _on_open(effects: Effects, callers: Callers, given: Any, mode: Any, flags: int) -> None:
    if not (path := _path(given)) or ("shutil", "_rmtree_safe_fd") in callers:
        return
    if any(module == "tempfile" for module, _ in callers) and os.path.isdir(path):
        return
    if flags & _WRITE_FLAGS:
        fresh = flags & (os.O_TRUNC | os.O_EXCL)
        effects.wrote(path, keeps_content=not fresh)
    else:
        effects.looked("read", path)


def _on_stat(effects: Effects, callers: Callers, given: Any) -> None:
    names = [name for module, name in callers]
    if (path := _path(given)) and not {"realpath", "_joinrealpath", "makedirs", "mkdir"} & {*names}:
        by_user = all(module in _PLUMBING for module, _ in callers)
        only_presence = any(n.lstrip("_").startswith(("is", "exists", "lexists")) for n in names)
        if by_user and not only_presence and "getmtime" in names:
            effects.outside("reads a file's time", external=False)
        effects.looked("read" if by_user and not only_presence else "test", path)


def _on_listing(effects: Effects, callers: Callers, given: Any) -> None:
    if (path := _path(given)) and not any(name.endswith("rmtree") for _, name in callers):
        globbing = any(
            module == "glob" or (module == "pathlib" and "glob" in name) for module, name in callers
        )
        effects.looked(f"list {effects.pattern if globbing and effects.pattern else '*'}", path)


def _on_glob(effects: Effects, callers: Callers, pattern: Any, deep: bool = False) -> None:
    *folders, last = os.fsdecode(pattern).replace(os.sep, "/").split("/")
    deep = deep or any("*" in folder or "?" in folder or "[" in folder for folder in folders)
    known = [one for one in effects.pattern.split("/") if one]
    deep = deep or effects.pattern.startswith("/")
    effects.pattern = "/" * deep + "/".join(dict.fromkeys([*known, last or "*"]))


def _on_write(effects: Effects, callers: Callers, given: Any, *rest: Any) -> None:
    if (path := _path(given)) and not any(name == "_rmtree_safe_fd" for _, name in callers):
        effects.wrote(path)


def _on_rename(effects: Effects, callers: Callers, source: Any, target: Any, *rest: Any) -> None:
    if path := _path(source):
        effects.looked("read", path)
    _on_write(effects, callers, source)
    _on_write(effects, callers, target)


def _on_environ(effects: Effects, callers: Callers, name: str) -> None:
    # A library's own settings would make every result depend on the machine's whims.
    if isinstance(name, str) and all(module in _PLUMBING for module, _ in callers):
        effects.environ.setdefault(name, variable(name))


def _on_process(effects: Effects, callers: Callers, *args: Any) -> None:
    if not any(module in libraries.SELF_CONTAINED - {"flownb"} for module, _ in callers):
        effects.outside("starts a subprocess")


def _on_network(effects: Effects, callers: Callers, *args: Any) -> None:
    if not any(name in ("socketpair", "_fallback_socketpair") for _, name in callers):
        effects.outside("uses the network")


def _on_unpickling(effects: Effects, callers: Callers, module: str, name: str) -> None:
    if module == "__main__":  # no source shows that the result depends on this class
        effects.outside(f"unpickles a {name}", external=False)


def _on_sqlite(effects: Effects, callers: Callers, database: Any) -> None:
    if ":memory:" in str(database) or not database:
        effects.in_memory = True
    else:
        effects.outside("uses a database")


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "glob.glob": _on_glob,
    "pathlib.Path.glob": lambda effects, callers, _, pattern: _on_glob(effects, callers, pattern),
    "pathlib.Path.rglob": lambda e, callers, _, pattern: _on_glob(e, callers, pattern, True),
    "os.rename": _on_rename,
    "sqlite3.connect": _on_sqlite,
    "pickle.find_class": _on_unpickling,
    "builtins.input": lambda effects, *_: effects.outside("asks for input"),
    **dict.fromkeys(["os.remove", "os.mkdir", "os.rmdir", "shutil.rmtree"], _on_write),
    **dict.fromkeys(["socket.connect", "socket.sendto", "socket.bind"], _on_network),
    **dict.fromkeys(["socket.getaddrinfo", "http.client.send"], _on_network),
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"], _on_process),
}
watcher = Watcher()
