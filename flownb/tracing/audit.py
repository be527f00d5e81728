"""Fills in the `Trace` of running code, from audit events and from the functions in `patches`."""

import linecache
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import source_from_cache
from types import FrameType
from typing import Any

from flownb.adapters import adapter
from flownb.engine.context import observer
from flownb.engine.reasons import Code
from flownb.tracing import files
from flownb.tracing.trace import Trace, environ_digest
from flownb.values import libraries, secrets

_DEVICES = ("/proc/", "/sys/", "/dev/")
_CONFIGURATION = ("/etc/", "/usr/lib/", "/usr/share/", os.path.expanduser(os.path.join("~", ".")))
# What these modules do for their own purposes says nothing about a task's result.
_HOUSEKEEPING = frozenset(
    "inspect traceback warnings platform threadpoolctl IPython ipykernel filelock".split()
)
# These also serve the user, when called directly.
_READS_SOURCE = frozenset({"linecache", "tokenize"})
_IMPORTING = frozenset({"_find_and_load", "_find_spec", "invalidate_caches"})
# IPython's own `open`, and how `Image(filename)` and the like read their file.
_FOR_THE_USER = ("_modified_open", "reload", "__init__", "_safe_exists")
_RUNS_A_FILE = ("execfile", "get_cells")  # for `%run`
_ANY_FIELD = ("getattr(", "getatime", "getctime", "getmtime")
_SENDS = re.compile(rb"(POST|PUT|PATCH|DELETE) \S+ HTTP/")
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
_MAX_UNSEEDED = 20  # objects that a trace keeps alive
_FEEDS_WORKERS = "joblib._memmapping_reducer"
_PLUMBING = ("os", "genericpath", "posixpath", "ntpath", "pathlib", "glob", "collections")


def hook(event: str, args: tuple[Any, ...]) -> None:
    if event in _HANDLERS and observer.get() is not None:
        handle(_HANDLERS[event], args)


def handle(handler: Callable[..., None], args: tuple[Any, ...]) -> None:
    trace = observer.get()
    if trace.closed or _is_beside_the_point(trace, handler, args):
        return
    # The library frames between the event and the user's code, innermost first.
    callers: list[tuple[str, str]] = []
    frame: FrameType | None = sys._getframe(2)
    while frame and not libraries.is_local_file(frame.f_code.co_filename):
        module = (dotted := str(frame.f_globals.get("__name__"))).partition(".")[0]
        if module == "IPython" and frame.f_code.co_name in _RUNS_A_FILE:
            break
        if module == "IPython" and frame.f_code.co_name in _FOR_THE_USER:
            frame = frame.f_back
            continue
        if module in _HOUSEKEEPING or dotted.startswith("importlib.metadata"):
            return
        if dotted == _FEEDS_WORKERS:  # its own files are scratch
            if not trace.follows_workers:
                trace.outside(Code.CALLS("joblib.Parallel"), external=False)
            return
        if "importlib" in module and frame.f_code.co_name in _IMPORTING:
            return  # a module's code is in the key
        if module == "flownb" and frame.f_code.co_name.endswith(("traced", "_coroutine")):
            break
        callers.append((module, frame.f_code.co_name))
        frame = frame.f_back
    modules = [module for module, _ in callers]
    if not _READS_SOURCE.isdisjoint(modules) and modules[-1] not in _READS_SOURCE:
        return
    token = observer.set(None)
    try:
        is_read = handler in (on_stat, on_test) or (
            handler is _on_open and not args[2] & _WRITE_FLAGS
        )
        given = args[0] if is_read and args and isinstance(args[0], str | os.PathLike) else None
        outermost = adapter(modules[-1] if modules else "")
        counts = outermost.counts(modules, str(given) if given else None)
        if counts:
            _on_open(trace, callers, given, "r", os.O_RDONLY)
        elif counts is None and not (
            given and modules and _is_own_configuration(modules[-1], str(given))
        ):
            handler(trace, callers, *args)
    finally:
        observer.reset(token)


def _is_beside_the_point(trace: Trace, handler: Callable[..., None], args: tuple[Any, ...]) -> bool:
    """Tell an import's thousands of events without a walk up the stack for each."""
    if handler is on_environ:
        frame = sys._getframe(3)
        while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_PLUMBING):
            frame = frame.f_back
        is_a_librarys = frame.f_code.co_filename.startswith(libraries.INSTALLED)
        is_shell = str(frame.f_globals.get("__name__")).startswith(("IPython", "flownb"))
        return is_a_librarys and not (is_shell or _hands_environ_over(trace))
    path = args[0] if args and handler in (_on_open, on_stat, on_test, _on_listing) else None
    return type(path) is str and path.startswith(libraries.INSTALLED) and ".." not in path


def _is_own_configuration(library: str, path: str) -> bool:
    """Whether a client looks at the like of `~/.netrc`, which is no input of what it is paid for.

    To use such a library makes a task a snapshot anyway.
    """
    is_of_machine = path.startswith(_CONFIGURATION) and not path.startswith(os.getcwd())
    return is_of_machine and not libraries.is_self_contained(library)


Callers = list[tuple[str, str]]


def _path(trace: Trace, given: Any) -> str | None:
    if isinstance(given, int):
        return None
    try:
        path = trace.locate(os.fsdecode("." if given is None else given))
    except (TypeError, OSError):
        return None
    is_device = f"{path}/".startswith(_DEVICES) and not path.startswith("/dev/shm/")
    if is_device or path.startswith(libraries.INSTALLED):
        return None
    return None if "__pycache__" in path else path


def _by_user(callers: Callers) -> bool:
    return all(module in _PLUMBING for module, _ in callers)


def _on_open(trace: Trace, callers: Callers, given: Any, mode: Any, flags: int) -> None:
    path, is_read = _path(trace, given), not flags & _WRITE_FLAGS
    if is_read and str(given).endswith(".pyc"):  # it is read in place of its source
        with suppress(ValueError):
            path = _path(trace, source_from_cache(str(given)))
    if not path and is_read and _by_user(callers) and str(given).startswith(_DEVICES):
        trace.outside(Code.USES(str(given)), external=False)
    if not path or ("shutil", "_rmtree_safe_fd") in callers:
        return
    if any(module == "tempfile" for module, _ in callers) and os.path.isdir(path):
        return
    if is_read:
        secrets.note_file(path)
    for name in files.names_of(path):
        trace.relative.setdefault(
            name, trace.relative[path] and not os.path.isabs(files.shown(name))
        )
        if is_read:
            trace.read("read", name)
        else:
            trace.write(name, keeps_content=not flags & (os.O_TRUNC | os.O_EXCL))


def on_stat(trace: Trace, callers: Callers, given: Any) -> None:
    names = [name for module, name in callers]
    if (path := _path(trace, given)) and not {"realpath", "_joinrealpath", "makedirs", "mkdir"} & {
        *names
    }:
        only_presence = any(n.lstrip("_").startswith(("is", "exists", "lexists")) for n in names)
        if only_presence or not _by_user(callers) or "resolve" in names:
            trace.read("test", path)
        else:
            trace.read("size" if "getsize" in names else _status_read(trace), path)


def on_test(trace: Trace, callers: Callers, given: Any) -> None:
    if (path := _path(trace, given)) and not any(
        name in ("makedirs", "mkdir") for _, name in callers
    ):
        trace.read("test", path)


def _status_read(trace: Trace) -> str:
    """What `stat` returns cannot be watched, so all of it counts unless the code wants the size."""
    fields = {name for name in trace.members if name.startswith(("st_", *_ANY_FIELD))}
    return "size" if fields == {"st_size"} else "stat"


def on_readlink(trace: Trace, callers: Callers, given: Any) -> None:
    if path := _path(trace, given):
        trace.read("link", path)


def on_getcwd(trace: Trace, callers: Callers) -> None:
    if not any(module == "flownb" for module, _ in callers):
        trace.folder, trace.knows_folder = trace.folder or os.getcwd(), True


def _on_listing(trace: Trace, callers: Callers, given: Any) -> None:
    if (path := _path(trace, given)) and not any(name.endswith("rmtree") for _, name in callers):
        globbing = any(
            module == "glob" or (module == "pathlib" and "glob" in name) for module, name in callers
        )
        trace.read(f"list {trace.pattern if globbing and trace.pattern else '*'}", path)
        if not callers and "stat()" in trace.members:  # an entry's own `stat` raises no event
            with suppress(OSError):
                for name in os.listdir(path):
                    if files.matches(name, "*"):
                        entry = trace.locate(os.path.join(os.fsdecode(given or "."), name))
                        trace.read(_status_read(trace), entry)


def _on_glob(trace: Trace, callers: Callers, pattern: Any, deep: bool = False) -> None:
    *folders, last = os.fsdecode(pattern).replace(os.sep, "/").split("/")
    deep = deep or any("*" in folder or "?" in folder or "[" in folder for folder in folders)
    known = [one for one in trace.pattern.split("/") if one]
    deep = deep or trace.pattern.startswith("/")
    trace.pattern = "/" * deep + "/".join(dict.fromkeys([*known, last or "*"]))


def _on_write(trace: Trace, callers: Callers, given: Any, *rest: Any) -> None:
    if (path := _path(trace, given)) and not any(name == "_rmtree_safe_fd" for _, name in callers):
        trace.write(path)


def _on_clearing(trace: Trace, callers: Callers, given: Any, *rest: Any) -> None:
    if (path := _path(trace, given)) and not any(module == "tempfile" for module, _ in callers):
        trace.cleared = [*trace.cleared, path]
    _on_write(trace, callers, given)


def _on_temporary_folder(trace: Trace, callers: Callers, given: Any) -> None:
    """It is used again with its cell's result, but the cells below are to find it empty."""
    if path := _path(trace, given):
        trace.cleared = [*trace.cleared, path]


def _on_mkdir(trace: Trace, callers: Callers, given: Any, *rest: Any) -> None:
    if path := _path(trace, given):
        trace.make_folder(path)


def _on_rename(trace: Trace, callers: Callers, source: Any, target: Any, *rest: Any) -> None:
    _on_copy(trace, callers, source, target)
    _on_write(trace, callers, source)


def _on_copy(trace: Trace, callers: Callers, source: Any, target: Any, *rest: Any) -> None:
    if path := _path(trace, source):
        trace.read("read", path)
    _on_write(trace, callers, target)


def on_environ(trace: Trace, callers: Callers, name: str) -> None:
    # A library's own settings would make every result depend on the machine's whims.
    if isinstance(name, str | bytes) and (_by_user(callers) or _hands_environ_over(trace)):
        trace.environ.setdefault(text := os.fsdecode(name), environ_digest(text))


def _hands_environ_over(trace: Trace) -> bool:
    return "(environ)" in trace.members or "(environb)" in trace.members


def on_entropy(trace: Trace, callers: Callers, caller: FrameType) -> None:
    """NumPy asks for some also when it is about to put a seed or a stored state in its place.

    A generator that a constructor makes is mostly never used, so it counts only if it then is.
    """
    if "default_rng(" not in linecache.getline(caller.f_code.co_filename, caller.f_lineno):
        return
    if caller.f_code.co_name == "__init__":
        trace.unseeded = [*trace.unseeded[-_MAX_UNSEEDED:], caller.f_locals.get("self")]
    else:
        trace.outside(Code.UNSEEDED(), external=False)


def _on_process(trace: Trace, callers: Callers, *args: Any) -> None:
    if not any(module != "flownb" and libraries.is_known(module) for module, _ in callers):
        trace.outside(Code.STARTS_PROCESS())


def _on_network(trace: Trace, callers: Callers, *args: Any) -> None:
    if not any(name in ("socketpair", "_fallback_socketpair") for _, name in callers):
        trace.outside(Code.USES_NETWORK())


def _on_http(trace: Trace, callers: Callers, connection: Any, data: Any) -> None:
    trace.outside(Code.USES_NETWORK())
    if isinstance(data, bytes) and not trace.may_have_written and (verb := _SENDS.match(data)):
        trace.external = Code.SENDS(verb[1].decode())


def _on_unpickling(trace: Trace, callers: Callers, module: str, name: str) -> None:
    is_an_input = any(caller == "flownb" for caller, _ in callers)
    if libraries.is_local(module) and not is_an_input:  # so no key has this class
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
    "os.symlink": lambda trace, callers, _, link, *rest: _on_write(trace, callers, link),
    "os.link": lambda trace, callers, _, link, *rest: _on_write(trace, callers, link),
    "os.mkdir": _on_mkdir,
    "tempfile.mkdtemp": _on_temporary_folder,
    "os.rename": _on_rename,
    "_winapi.CopyFile2": _on_copy,
    "sqlite3.connect": _on_sqlite,
    "pickle.find_class": _on_unpickling,
    "builtins.input": lambda trace, *_: trace.outside(Code.ASKS_FOR_INPUT()),
    **dict.fromkeys(["os.remove", "os.rmdir", "os.truncate"], _on_write),
    "shutil.rmtree": _on_clearing,
    **dict.fromkeys(["socket.connect", "socket.sendto", "socket.bind"], _on_network),
    "socket.getaddrinfo": _on_network,
    "http.client.send": _on_http,
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"], _on_process),
}
