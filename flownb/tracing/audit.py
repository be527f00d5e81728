"""Fills in the `Trace` of running code, from audit events and from the functions in `patches`."""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from flownb.engine.context import observer
from flownb.engine.reasons import Code
from flownb.tracing.trace import Trace, environ_digest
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


def hook(event: str, args: tuple[Any, ...]) -> None:
    if event in _HANDLERS and observer.get() is not None:
        handle(_HANDLERS[event], args)


def handle(handler: Callable[..., None], args: tuple[Any, ...]) -> None:
    trace = observer.get()
    if trace.closed:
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
        if module == "flownb" and frame.f_code.co_name.endswith(("traced", "_coroutine")):
            break
        callers.append((module, frame.f_code.co_name))
        frame = frame.f_back
    token = observer.set(None)
    try:
        handler(trace, callers, *args)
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


def _on_open(trace: Trace, callers: Callers, given: Any, mode: Any, flags: int) -> None:
    if not (path := _path(given)) or ("shutil", "_rmtree_safe_fd") in callers:
        return
    if any(module == "tempfile" for module, _ in callers) and os.path.isdir(path):
        return
    if flags & _WRITE_FLAGS:
        fresh = flags & (os.O_TRUNC | os.O_EXCL)
        trace.write(path, keeps_content=not fresh)
    else:
        trace.read("read", path)


def on_stat(trace: Trace, callers: Callers, given: Any) -> None:
    names = [name for module, name in callers]
    if (path := _path(given)) and not {"realpath", "_joinrealpath", "makedirs", "mkdir"} & {*names}:
        by_user = all(module in _PLUMBING for module, _ in callers)
        only_presence = any(n.lstrip("_").startswith(("is", "exists", "lexists")) for n in names)
        if by_user and not only_presence and "getmtime" in names:
            trace.outside(Code.READS_FILE_TIME(), external=False)
        trace.read("read" if by_user and not only_presence else "test", path)


def _on_listing(trace: Trace, callers: Callers, given: Any) -> None:
    if (path := _path(given)) and not any(name.endswith("rmtree") for _, name in callers):
        globbing = any(
            module == "glob" or (module == "pathlib" and "glob" in name) for module, name in callers
        )
        trace.read(f"list {trace.pattern if globbing and trace.pattern else '*'}", path)


def _on_glob(trace: Trace, callers: Callers, pattern: Any, deep: bool = False) -> None:
    *folders, last = os.fsdecode(pattern).replace(os.sep, "/").split("/")
    deep = deep or any("*" in folder or "?" in folder or "[" in folder for folder in folders)
    known = [one for one in trace.pattern.split("/") if one]
    deep = deep or trace.pattern.startswith("/")
    trace.pattern = "/" * deep + "/".join(dict.fromkeys([*known, last or "*"]))


def _on_write(trace: Trace, callers: Callers, given: Any, *rest: Any) -> None:
    if (path := _path(given)) and not any(name == "_rmtree_safe_fd" for _, name in callers):
        trace.write(path)


def _on_mkdir(trace: Trace, callers: Callers, given: Any, *rest: Any) -> None:
    if path := _path(given):
        trace.make_folder(path)


def _on_rename(trace: Trace, callers: Callers, source: Any, target: Any, *rest: Any) -> None:
    if path := _path(source):
        trace.read("read", path)
    _on_write(trace, callers, source)
    _on_write(trace, callers, target)


def on_environ(trace: Trace, callers: Callers, name: str) -> None:
    # A library's own settings would make every result depend on the machine's whims.
    if isinstance(name, str) and all(module in _PLUMBING for module, _ in callers):
        trace.environ.setdefault(name, environ_digest(name))


def _on_process(trace: Trace, callers: Callers, *args: Any) -> None:
    if not any(module in libraries.SELF_CONTAINED - {"flownb"} for module, _ in callers):
        trace.outside(Code.STARTS_PROCESS())


def _on_network(trace: Trace, callers: Callers, *args: Any) -> None:
    if not any(name in ("socketpair", "_fallback_socketpair") for _, name in callers):
        trace.outside(Code.USES_NETWORK())


def _on_unpickling(trace: Trace, callers: Callers, module: str, name: str) -> None:
    if module == "__main__":  # no source shows that the result depends on this class
        trace.outside(Code.UNPICKLES(name), external=False)


def _on_sqlite(trace: Trace, callers: Callers, database: Any) -> None:
    if ":memory:" in str(database) or not database:
        trace.in_memory = True
    else:
        trace.outside(Code.USES_DATABASE())


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
    "glob.glob": _on_glob,
    "pathlib.Path.glob": lambda trace, callers, _, pattern: _on_glob(trace, callers, pattern),
    "pathlib.Path.rglob": lambda e, callers, _, pattern: _on_glob(e, callers, pattern, True),
    "os.mkdir": _on_mkdir,
    "os.rename": _on_rename,
    "sqlite3.connect": _on_sqlite,
    "pickle.find_class": _on_unpickling,
    "builtins.input": lambda trace, *_: trace.outside(Code.ASKS_FOR_INPUT()),
    **dict.fromkeys(["os.remove", "os.rmdir", "shutil.rmtree"], _on_write),
    **dict.fromkeys(["socket.connect", "socket.sendto", "socket.bind"], _on_network),
    **dict.fromkeys(["socket.getaddrinfo", "http.client.send"], _on_network),
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"], _on_process),
}
