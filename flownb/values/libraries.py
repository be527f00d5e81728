"""Whose code a module is, and what is known about libraries."""

import builtins
import importlib.util
import os
import re
import site
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import filterfalse
from pathlib import Path
from types import MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

from flownb.adapters import NAMES, adapter, loaded
from flownb.adapters.base import Adapter
from flownb.engine.access import NUMPY_RANDOM, Resource
from flownb.engine.context import unobserved
from flownb.engine.errors import FlowError

OUTSIDE_STDLIB = frozenset(
    "ctypes dbm ftplib getpass imaplib multiprocessing poplib secrets shelve smtplib socket "
    "socketserver sqlite3 _sqlite3 _socket ssl subprocess webbrowser xmlrpc".split()
)
SELF_CONTAINED = frozenset(
    "IPython PIL altair annotated_types arch attr attrs bs4 cloudpickle cycler dateutil dotenv "
    "flownb imblearn jinja2 joblib lightgbm markupsafe matplotlib matplotlib_inline mpl_toolkits "
    "narwhals networkx numba numpy openpyxl packaging pandas patsy plotly _plotly_utils pydantic "
    "pydantic_core pylab pytz regex scipy seaborn shapely skimage statsmodels sympy "
    "tabulate toolz tqdm typing_extensions uarray vega_datasets xgboost xlsxwriter yaml".split()
)
"""Their results follow from their arguments, and from files and sockets that can be watched.

Those of which there is more to say have an adapter.
"""
trusted: set[str] = set()  # by the user

CLIENTS = frozenset(
    "MySQLdb aiohttp anthropic apsw boto3 botocore fsspec httpcore httpx openai psycopg psycopg2 "
    "pymysql pyodbc requests s3fs sqlalchemy urllib3".split()
)
"""They are there to reach a server."""
IN_MEMORY_URL = re.compile(r"sqlite[^:]*://(/:memory:|/%3Amemory%3A)?$")
SHELL = "IPython.InteractiveShell"
DRAWING = frozenset({"matplotlib", "mpl_toolkits", "pylab", "seaborn"})
FAKE_THE_CLOCK = frozenset({"freezegun", "libfaketime", "time_machine"})
READS_FILES_IN_C = frozenset({"lightgbm", "xgboost"})
SETTINGS_TYPES = ("decimal.Context", "matplotlib.RcParams", "os._Environ", "pandas.DictWrapper")
USES_TIME_ZONE = frozenset({"datetime", "dateutil", "email", "pandas", "time"})
READS_THE_DATE = frozenset("now today utcnow localtime gmtime ctime asctime".split())
UNPREDICTABLE = re.compile(
    r"uuid\.uuid[1467]|(os|posix)\.(urandom|getpid)|random\.SystemRandom|"
    r"email\.utils\.(formatdate|localtime|make_msgid)"
)
MAY_DRAW_FROM_NUMPY = frozenset(
    "arch imblearn numpy pandas scipy seaborn sklearn statsmodels".split()
)
DRAWS_FROM_ANY_GENERATOR = frozenset({"networkx"})
_CLIENT = re.compile(
    r"(Client|Connection|Cursor|Engine|Executor|Pool|PoolManager|Popen|Redis|Server|Session|Thread|socket)$"
)
_CLIENTS_IN_DISGUISE = re.compile(
    r"(polars.*\.LazyFrame|pyarrow\..*(Dataset|ParquetFile|FileSystem)|fsspec\..*FileSystem|"
    r"_?duckdb.*\.DuckDBPy(Connection|Relation))$"
)
_CONNECTION = re.compile(r"(Connection|Cursor|Session|socket|SMTP|FTP|IMAP4|POP3)$", re.IGNORECASE)
_SAFE_BETWEEN_THREADS = (
    "aiohttp.ClientSession",
    "boto3.Session",
    "botocore.Session",
    "pyspark.SparkSession",
    "requests.Session",
)
_COMPILED = (MethodDescriptorType, WrapperDescriptorType)
_PYTHON = sys.version.split()[0]
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (
        os.path.dirname(os.__file__),
        # On Windows these include the environment's root, which may hold the user's project.
        *(folder for folder in site.getsitepackages() if folder.endswith("-packages")),
        site.getusersitepackages(),
    )
)


@lru_cache(maxsize=8192)
def is_local_file(path: str) -> bool:
    """Whether this file holds the user's own code, as opposed to a library's."""
    return not (
        path.startswith((*INSTALLED, _OURS, "<frozen"))
        or f"{os.sep}site-packages{os.sep}" in path
        or f"{os.sep}dist-packages{os.sep}" in path
        or _was_installed(path)
    )


def _was_installed(path: str) -> bool:
    """Whether an installer put the file somewhere else, as `pip install --target` does."""
    folder, name = os.path.split(path)
    return (
        os.path.isabs(path)
        and bool(name)
        and (name in _installed_in(folder) or _was_installed(folder))
    )


@lru_cache(maxsize=1024)
def _installed_in(folder: str) -> set[str]:
    names: set[str] = set()
    with unobserved(), suppress(OSError):
        if folder in sys.path:
            for record in Path(folder).glob("*.dist-info/RECORD"):
                names.update(re.findall(r"(?m)^[^/,\n]+", record.read_text("utf-8")))
    return names


def is_local(module: str | None) -> bool:
    """Whether the module is the user's own: the notebook, a script, or a file beside them."""
    if module is None or module == "__main__":
        return True
    top = module.partition(".")[0]
    if top in sys.builtin_module_names or top == "flownb":
        return False
    found = sys.modules.get(module) or sys.modules.get(top)
    try:
        # A submodule that compiled code has made has no spec of its own.
        specs = (getattr(each, "__spec__", None) for each in (found, sys.modules.get(top)))
        spec = next(filter(None, specs), None) if found else importlib.util.find_spec(top)
    except ValueError:
        return False
    if spec is None:
        return top not in sys.stdlib_module_names and not is_known(top) and bool(found)
    path = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return path not in ("frozen", "built-in", "") and is_local_file(path)


def is_a(kind: type, *names: str) -> bool:
    """Whether a type is, or derives from, one of these, each as "library.Class"."""
    return not _lineage(kind).isdisjoint(names)


def library_of(kind: type) -> str:
    """Return the library that defines a type, or nothing if it is the user's."""
    return _library_of(kind)


@lru_cache(maxsize=4096)
def _library_of(kind: Any) -> str:
    module = str(kind.__module__)
    if module == "builtins" and kind.__name__[:1].isupper() and kind.__name__ not in vars(builtins):
        module = _exporter_of(kind) or module  # a compiled class need not name its module
    return "" if is_local(module) else module.partition(".")[0]


def _exporter_of(kind: type) -> str:
    """Return the compiled module of an unknown library that has this class."""
    for name, module in sys.modules.copy().items():
        space = vars(module) if type(module) is ModuleType else {}
        is_compiled = str(space.get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
        if is_compiled and space.get(kind.__name__) is kind:
            return name if unknown_among([name.partition(".")[0]]) else ""
    return ""


@lru_cache(maxsize=4096)
def _lineage(kind: Any) -> frozenset[str]:
    return frozenset(f"{library_of(base)}.{base.__name__}" for base in kind.__mro__)


def trust_library(name: str) -> None:
    """Say that a library's results follow from its arguments, and from what flownb can observe.

    Tasks that use it are then reused. `name` is the one that is imported, such as "skimage".
    """
    if not (isinstance(name, str) and name.isidentifier()):
        raise FlowError(f"trust_library takes the name of a top-level module, not {name!r}.")
    trusted.add(name)


def is_self_contained(library: str) -> bool:
    if library in sys.stdlib_module_names:
        return library not in OUTSIDE_STDLIB or library in trusted
    return library in trusted or is_known(library)


def unknown_among(libraries: Iterable[str]) -> list[str]:
    """Return those that flownb knows neither as self-contained nor as clients."""
    others = (
        name for name in libraries if name not in CLIENTS and name not in sys.stdlib_module_names
    )
    return sorted(filterfalse(is_self_contained, others))


def unknown_compiled_in(kind: type) -> str:
    """Return the unknown library whose compiled code holds an instance's state, if one does."""
    library = _compiled_in(kind)
    return "" if library in trusted else library


@lru_cache(maxsize=4096)
def _compiled_in(kind: Any) -> str:
    if kind.__name__ in ("ImagingCore", "PixelAccess"):  # they name no module, and share pixels
        return "PIL"
    if not (unknown := unknown_among([library_of(kind) or "builtins"])) or is_client(kind):
        return ""
    bases = (base for base in kind.__mro__ if library_of(base) not in sys.stdlib_module_names)
    return unknown[0] if any(map(_is_compiled, bases)) else ""


def _is_compiled(kind: type) -> bool:
    """Classes from Boost.Python, pybind11 or SWIG have no methods of the usual compiled kinds."""
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    is_bound = type(kind).__module__.startswith(("Boost.", "pybind11_", "nanobind"))
    is_bound |= "thisown" in vars(kind)
    has_methods = any(isinstance(member, _COMPILED) for member in vars(kind).values())
    return has_methods or is_bound or str(file).endswith(tuple(EXTENSION_SUFFIXES))


def is_made_at_run_time(kind: type) -> bool:
    """Whether an unknown library has made this class for one object, such as a unit registry."""
    return _is_made_at_run_time(kind) and library_of(kind) not in trusted


@lru_cache(maxsize=4096)
def _is_made_at_run_time(kind: Any) -> bool:
    if not unknown_among([library_of(kind) or "builtins"]):
        return False
    named = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get(kind.__qualname__)
    return named is not kind and "." not in kind.__qualname__


def is_known(library: str) -> bool:
    """Whether flownb itself knows a library to be self-contained."""
    return (
        library in SELF_CONTAINED
        or library.startswith(("_cython", "cython_", "pybind11_"))
        or adapter(library).is_self_contained
        or any(library in other.companions for other in loaded())
    )


def adapters_of(kind: type) -> list[Adapter]:
    """Return the adapters of a type's library and of its bases', its own first."""
    return _adapters_of(kind)


@lru_cache(maxsize=4096)
def _adapters_of(kind: Any) -> list[Adapter]:
    return [adapter(name) for name in dict.fromkeys(map(library_of, kind.__mro__)) if name in NAMES]


def with_reached(libraries: set[str]) -> set[str]:
    """Return these libraries, and those that they work through."""
    reached = (other for name in libraries for other in (name.lstrip("_"), *adapter(name).reaches))
    return libraries | {name for name in reached if name in NAMES}


def generators_of(libraries: set[str]) -> list[Resource]:
    """Return the global generators from which these libraries may draw unannounced."""
    own = (adapter(name).generator for name in sorted(with_reached(libraries)))
    return [NUMPY_RANDOM] * (not libraries.isdisjoint(MAY_DRAW_FROM_NUMPY)) + [*filter(None, own)]


def takes_turns(kind: type) -> bool:
    """Whether it is a connection or cursor that is not known to be safe between threads."""
    is_connection = any(_CONNECTION.search(b.__name__) and library_of(b) for b in kind.__mro__)
    is_outside = is_client(kind) or not is_known(library_of(kind))
    return is_connection and is_outside and not is_a(kind, *_SAFE_BETWEEN_THREADS)


def is_client(kind: type) -> bool:
    """Whether instances stand for something outside this process, so their state says nothing."""
    for base in kind.__mro__:
        top = str(base.__module__).partition(".")[0]
        if _CLIENTS_IN_DISGUISE.match(f"{base.__module__}.{base.__name__}"):
            return True
        if _CLIENT.search(base.__name__) and not is_known(top) and not is_local(top):
            return True
    return False


def frames_share_changes() -> bool:
    """Whether a change to a frame shows in its views, as it does without copy-on-write."""
    pandas = sys.modules.get("pandas")
    is_old = getattr(pandas, "__version__", "3") < "3"
    return is_old and pandas.get_option("mode.copy_on_write") is not True  # type: ignore[union-attr]


def version(library: str) -> str:
    """Return the version that is loaded, else the one that an import would load."""
    if library == "Python":
        return _PYTHON
    own = getattr(sys.modules.get(library), "__dict__", {}).get("__version__")
    return str(own) if isinstance(own, str) else _installed_version(library)


@cache
def _installed_version(library: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        names = metadata.packages_distributions().get(library, ())
        return ",".join(metadata.version(name) for name in sorted(names))


def versions(libraries: set[str]) -> dict[str, str]:
    if libraries <= sys.stdlib_module_names:
        return {"Python": _PYTHON}
    others = {name for name in libraries if name not in sys.stdlib_module_names} - {"flownb"}
    found = {
        name: version(name) for name in others if not name.startswith(("_", "cython_", "pybind11_"))
    }
    return {"Python": _PYTHON, **found}
