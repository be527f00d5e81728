"""What calls into libraries do, told by their names, and the prediction that this adds up to."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from flownb.adapters import NAMES, adapter
from flownb.analysis import paths
from flownb.analysis.summary import RECEIVER, SQL_WRITE, Call, Summary
from flownb.engine.access import (
    DATABASE,
    FOLDERS,
    NUMPY_RANDOM,
    QUEUE,
    RANDOM,
    Access,
    Kind,
    Resource,
    file,
    of_kind,
    url,
)
from flownb.engine.reasons import Code, Reason
from flownb.values import bytecode, held, libraries
from flownb.values.info import ValueInfo

ArgumentText = Callable[[int | str], str | None]
"""Gives an argument of a call, by position or keyword, as text with `*` for what is not known."""


@dataclass
class Prediction:
    """What code may do. It errs on the generous side, and is checked after the code has run."""

    access: Access = field(default_factory=Access)
    globals_read: set[str] = field(default_factory=set)  # by the notebook's functions
    globals_bound: set[str] = field(default_factory=set)
    iterated: set[str] = field(default_factory=set)  # the names that do more than follow `in`
    libraries: set[str] = field(default_factory=set)
    native: Access = field(default_factory=Access)  # files that compiled code opens, unaudited
    cached_files: set[str] = field(default_factory=set)  # that its cached functions read
    cached_environ: set[str] = field(default_factory=set)  # the variables that they may read
    caches: list[Any] = field(default_factory=list)  # those functions, and any others
    changed_caches: list[Any] = field(default_factory=list)  # whose results it changes in place
    called: set[str] = field(default_factory=set)  # the dotted names that it calls in libraries
    suspects: dict[str, bool] = field(default_factory=dict)  # as in `Trace`
    logs: set[str] = field(default_factory=set)  # the files that it has loggers write to
    given_files: set[str] = field(default_factory=set)  # to objects, which may write them later
    acts_on: set[Resource] = field(default_factory=set)  # services, in a way that may do harm twice
    may_sample: bool = False  # from NumPy's generator, inside a library
    # It may change a library's state in these ways, each named by the call or attribute:
    settings: set[str] = field(default_factory=set)  # that `tracing.state` can read back
    patches: set[str] = field(default_factory=set)  # that it cannot
    procedures: set[str] = field(default_factory=set)  # calls that seem to have no other purpose
    setters: set[str] = field(default_factory=set)  # of an unknown library's options
    held: dict[str, Any] = field(default_factory=dict)  # its own objects, which may be changed
    registers: set[str] = field(default_factory=set)  # unknown libraries that it gives a subclass
    calls_setter: bool = False  # of a local module, as opposed to a function that fills a cache
    leaves_code: bool = False  # with a library, as far as such a call is given more than constants
    members: set[str] = field(default_factory=set)  # as in `Summary`, of all code within reach
    asks: str = ""  # a call whose answer depends on all that has happened before
    opaque: str = ""  # the name that keeps it from being analysed
    snapshot: Reason | None = None
    only_calls_time: bool = True  # so that, after `from time import time`, each reading is seen
    plots: bool = False
    pickles: bool = False
    runs_sql: bool = False  # in which a library finds frames by their variables' names
    changes_values_of: set[str] = field(default_factory=set)  # any at all, of these libraries
    words: set[str] = field(default_factory=set)  # in the text of all code within reach
    spawns: bool = False  # it starts code that may outlast it
    thread_bound: str = ""  # the type of a value that works only on its own thread

    @property
    def services(self) -> list[Resource]:
        return [*self.access.of_kind(Kind.SERVICE), *self.access.of_kind(Kind.URL)]

    @property
    def seeds(self) -> list[Resource]:
        return of_kind(Kind.GENERATOR, self.access.binds)

    @property
    def generators(self) -> list[Resource]:
        """The global generators that it surely draws from."""
        return of_kind(Kind.GENERATOR, self.access.writes)

    @property
    def library_changes(self) -> set[str]:
        calls = self.procedures | self.setters | self.registers
        return self.settings | self.patches | calls | self.held.keys()

    def changes_library(self, dotted: str, *, by_assignment: bool = False) -> None:
        is_setting = (TABLES if by_assignment else READ_BACK).search(dotted)
        (self.settings if is_setting else self.patches).add(dotted)

    def is_snapshot(self, reason: Reason) -> None:
        self.snapshot = self.snapshot or reason


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CHANGES_CONTAINER = _words(
    "add append appendleft clear difference_update discard extend extendleft insert "
    "intersection_update move_to_end pop popitem popleft remove reverse rotate setdefault sort "
    "subtract symmetric_difference_update update __setitem__ __delitem__ __iadd__"
)
CHANGES_FRAME = _words("insert isetitem pop update drop_in_place extend")
CHANGES_ARRAY = _words("byteswap fill itemset partition put resize setflags sort")
CHANGES_FIRST_ARGUMENT = _words(
    "at copyto delattr fill_diagonal heapify heappop heappush heappushpop heapreplace insort "
    "insort_left insort_right next place put put_along_axis putmask setattr setitem shuffle"
)
READ_ONLY_METHOD = re.compile(
    r"(predict|score|transform|inverse_transform|decision_function|get_(?!nowait)|to_|is_|as_|has_)"
    r"\w*|copy|count|describe|dot|format|head|index|items|json|keys|max|mean|min|split|sum|summary|"
    r"toarray|tolist|values|raise_for_status|locked|qsize|empty"
)
HARMLESS = _words(
    "debug display error exception info pprint print raise_for_status sleep warn warning"
)
LOGS = _words("critical() debug() error() exception() info() log() warning()")
SHOWS_OR_SAVES = re.compile(
    "|".join([*HARMLESS, r"(assert|display|dump|plot|print|save|show|write)\w*"])
)
OUTSIDE_READ = re.compile(r"(get|head|read|fetch|list|query|select|json|describe)\w*")
OUTSIDE_WRITE = re.compile(
    r"post|put|patch|delete|commit|to_sql|executemany|executescript|publish|sendmail|"
    r"(insert|upload|create|drop|put|delete|write|send)(_\w+)?"
)
DATABASES = _words("MySQLdb apsw duckdb psycopg psycopg2 pymysql pyodbc sqlalchemy sqlite3")
OBJECT_STORES = _words("adlfs boto3 botocore fsspec gcsfs minio obstore s3fs smart_open")
PLOTS = re.compile(
    r"plot(_\w+)?|\w+_plot|hist|boxplot|scatter_matrix|dendrogram|from_estimator|from_predictions"
)
ONLY_SHOWS = re.compile("Progress|Label|HTML|Output")  # widgets
SPAWNS = _words("create_task ensure_future run_in_executor start submit")
PASSES_ARGUMENTS_ON = _words("Thread Timer partial run_in_executor submit to_thread")
OPAQUE = _words("eval exec get_ipython globals locals")

CHANGES_SETTING = re.compile(
    r"time\.tzset|os\.(chdir|putenv|unsetenv|umask)|contextlib\.(chdir|redirect_\w+)|sys\.set\w+|"
    r"(os\.environ|sys\.path|sys\.modules|matplotlib.*\.rcParams)\.(?!get|copy|keys|items|index)\w+|"
    r"warnings\.(\w*filter\w*|resetwarnings|catch_warnings)|\w*decimal\.[gs]etcontext|"
    r"pandas.*\.((re)?set_option|option_context)|numpy.*\.(set_printoptions|seterr)|"
    r"matplotlib.*\.(use|context|rc|rcdefaults|rc_context|set_cmap|switch_backend|xkcd)|"
    r"seaborn.*\.(set|set_theme|set_style|set_context|set_palette)|sklearn.*\.set_config|"
    r"dotenv.*\.load_dotenv|locale\.setlocale|logging\.basicConfig|importlib\.reload|"
    r"csv\.field_size_limit|calendar\.(\w+\.)?setfirstweekday|"
    r"(unittest\.)?mock\.patch.*|signal\.signal|.*\.register_\w+"
)
READ_BACK = re.compile(
    r"^(os\.(environ|chdir)|sys\.path|contextlib|warnings|\w*decimal|dotenv|logging|importlib|"
    r"calendar|csv|matplotlib|mpmath|seaborn|(unittest\.)?mock)\b|"
    r"^(pandas|numpy|sklearn)\b.*(option|seterr|set_config)"
)
# An assignment to anything else in those libraries, such as `warnings.warn`, is a patch.
TABLES = re.compile(
    r"^(os\.environ|sys\.path|\w*decimal|mpmath|warnings\.filters|pandas.*\.options)\b|\.rcParams\b"
)
# What their procedures do is traced, ordered in another way, or only shown.
NO_STATE = _words(
    "IPython _thread asyncio builtins concurrent flownb http logging os pathlib posix random "
    "shutil sys threading time unittest urllib"
)
SETS = re.compile(
    r"(add|init|set|use)_|(activate|configure|disable|enable|install|(un)?register)(_|$)"
)
READS_THE_NOTEBOOK = re.compile(r"doctest\.\w+|unittest\.main.*|timeit\.(timeit|repeat)")
SEEDS_ITSELF = _words(
    "default_rng RandomState Random SeedSequence PCG64 MT19937 Philox SFC64 Sobol Halton "
    "LatinHypercube"
)
ELSEWHERE = re.compile(r"joblib.*\.Memory|concurrent.*\.ProcessPoolExecutor")
RUNS_A_PROGRAM = re.compile(r"subprocess\.\w+|(os|posix)\.(system|popen)")
ON_THE_WEB = re.compile(r"urllib\.request\.\w+|http\.client\.\w+")
MAY_SAMPLE = re.compile(
    r"sample|rvs|random|rand|resample|shuffle|train_test_split|make_[a-z_]+|fit\w*|cross_val\w*"
)


def library_call(
    prediction: Prediction, dotted: str, call: Call, summary: Summary, text: ArgumentText
) -> None:
    """Add what a call of a library's function does, whatever values it is given."""
    library, *_, name = dotted.split(".")
    prediction.called.add(dotted)
    if library in NAMES:
        prediction.libraries.add(library)
    lists_names = name in ("dir", "vars") and not call.arguments
    if library == "builtins" and (name in OPAQUE or lists_names):
        prediction.opaque = prediction.opaque or name
    if READS_THE_NOTEBOOK.fullmatch(dotted):
        prediction.opaque = dotted
    if name in ("import_module", "__import__") and text(0) not in summary.dynamic_imports:
        prediction.is_snapshot(Code.IMPORTS_BY_NAME())
    if CHANGES_SETTING.fullmatch(dotted):
        prediction.changes_library(dotted)
    elif library not in NO_STATE and is_for_effect(call):
        prediction.held |= held.objects_at([dotted.rpartition(".")[0]])
    if library == "logging" and (name == "basicConfig" or name.endswith("FileHandler")):
        prediction.logs.update(filter(None, [text("filename") or text(0)]))
    if dotted.startswith("sqlite3.") and name == "connect":
        prediction.thread_bound = "Connection"
    if name == "create_engine" and libraries.IN_MEMORY_URL.match(text(0) or ""):
        prediction.thread_bound = "database in memory"
    if library == "asyncio" and name == "get_event_loop":
        prediction.thread_bound = "running event loop"
    if dotted == "builtins.input":  # a kernel's own raises no audit event
        prediction.is_snapshot(Code.ASKS_FOR_INPUT())
    prediction.pickles |= library in ("pickle", "joblib", "shelve", "multiprocessing")
    prediction.pickles |= name in ("read_pickle", "ProcessPoolExecutor")
    prediction.pickles |= text("allow_pickle") == "True"
    if library == "inspect" and name.startswith(("getsource", "getcomments")):
        prediction.is_snapshot(Code.CALLS(dotted))  # comments are no part of a key
    prediction.plots |= library in libraries.DRAWING
    _random_call(prediction, dotted, call, text)
    if _reads_clock(dotted, call, summary, text):
        prediction.is_snapshot(Code.READS_CLOCK())
    elif libraries.UNPREDICTABLE.fullmatch(dotted) or ELSEWHERE.fullmatch(dotted):
        prediction.is_snapshot(Code.CALLS(dotted))
    elif RUNS_A_PROGRAM.fullmatch(dotted):
        (prediction.access.writes if call.discarded else prediction.access.reads).add(file("*"))


def is_for_effect(call: Call) -> bool:
    is_dropped = call.discarded and not READ_ONLY_METHOD.fullmatch(call.name)
    return is_dropped or call.name in CHANGES_CONTAINER


def method_call(prediction: Prediction, call: Call) -> None:
    """Add what a method does to a library, whichever of its objects it is called on."""
    if call.name in ("setLevel", "addHandler", "removeHandler"):
        prediction.settings.add("logging")
    if call.name == "__subclasses__":  # a class from before an edit lingers in its process
        prediction.is_snapshot(Code.CALLS(call.name))
    if call.name in ("start", "stop", "stopall") and "unittest" in prediction.libraries:
        prediction.patches.add(f"unittest.mock.patch.{call.name}")


def may_set_state(dotted: str) -> bool:
    """Whether a library's function is a setter or returns nothing, and has no known effect.

    Until its library is loaded, any function may be one.
    """
    library, *path = dotted.split(".")
    is_known = library in NO_STATE or "random" in dotted or path[-1].endswith("_seed")
    is_known |= adapter(library).state is not None
    is_known |= library in libraries.DRAWING and "register" not in path[-1]
    if is_known or not libraries.is_self_contained(library) or CHANGES_SETTING.fullmatch(dotted):
        return False
    if SHOWS_OR_SAVES.fullmatch(path[-1]) or path[-1] in CHANGES_FIRST_ARGUMENT:
        return False
    found: Any = sys.modules.get(library)
    if found is None or SETS.match(path[-1]):
        return True
    for name in path:
        found = inspect.getattr_static(found, name, found if isinstance(found, type) else None)
    code = getattr(inspect.unwrap(getattr(found, "__func__", found)), "__code__", None)
    return code is not None and not bytecode.read(code).returns


def _random_call(prediction: Prediction, dotted: str, call: Call, text: ArgumentText) -> None:
    library, *_, name = dotted.split(".")
    if name in SEEDS_ITSELF and library == "scipy" and not {"seed", "rng"} & {*call.arguments}:
        prediction.is_snapshot(Code.UNSEEDED())
    if library != "random" and not dotted.startswith("numpy.random."):
        return
    generator = RANDOM if library == "random" else NUMPY_RANDOM
    if name in SEEDS_ITSELF or name == "seed":
        if text(0) in (None, "None") and text("seed") in (None, "None"):
            prediction.is_snapshot(Code.UNSEEDED())
        elif name == "seed":
            prediction.access.binds.add(generator)
    if name[0].islower() and name not in SEEDS_ITSELF:
        prediction.access.writes.add(generator)


def _reads_clock(dotted: str, call: Call, summary: Summary, text: ArgumentText) -> bool:
    library, *_, name = dotted.split(".")
    if library in ("pandas", "numpy") and {"now", "today"} & {*map(text, call.arguments)}:
        return True
    return (
        name in libraries.READS_THE_DATE
        or (dotted in ("time.time", "time.time_ns") and not _is_stopwatch(call, summary))
        or (dotted == "time.strftime" and 1 not in call.arguments)
    )


def _is_stopwatch(call: Call, summary: Summary) -> bool:
    """Whether all that the code does with the clock is to subtract one reading from another."""
    return call.name in ("time", "time_ns") and not summary.clock_uses


def file_call(
    prediction: Prediction, call: Call, name: str, library: str, text: ArgumentText
) -> None:
    """Add the files that a library's function uses or, with no `library`, that a method does."""
    native = library in libraries.READS_FILES_IN_C or adapter(library).reads_files_in_c
    native |= ("parquet" in name and library != "duckdb") or name == "save_model"
    native |= (library, name) == ("torch", "save") or library == "linecache"
    if not library and name.startswith(("write_", "sink_")):
        native |= name not in ("write_text", "write_bytes")
    if native and RECEIVER in call.texts:  # a name that was imported may be the unwrapped function
        owners = [library] if library else NAMES & prediction.libraries
        native = not any(adapter(owner).watches(name) for owner in owners)
    accesses = [prediction.access, prediction.native] if native else [prediction.access]
    for how, pattern in paths.file_uses(name, library, text):
        if how == "mkdir":
            prediction.access.binds.add(FOLDERS)
            continue
        resource = url(pattern) if "://" in pattern else file(pattern)
        for access in accesses[:1] if "://" in pattern else accesses:
            (access.writes if how == "write" else access.reads).add(resource)


def services_called(call: Call, dotted: str) -> Iterator[Resource]:
    library = dotted.partition(".")[0]
    if library and (not libraries.is_self_contained(library) or ON_THE_WEB.match(dotted)):
        yield _service(library)
    if "_sql" in call.name:
        yield DATABASE


def services_behind(info: ValueInfo) -> Iterator[Resource]:
    if "queue" in info.traits:
        yield QUEUE
    elif "client" in info.traits or info.kind in ("module", "definition") or info.imported:
        top = info.imported.partition(".")[0]
        for library in info.libraries | ({top} if top and not libraries.is_local(top) else set()):
            is_open = "client" in info.traits and library.lstrip("_") in DATABASES
            if is_open or not libraries.is_self_contained(library):
                yield _service(library)


def _service(library: str) -> Resource:
    if library in OBJECT_STORES:
        return url("*")
    return DATABASE if library.lstrip("_") in DATABASES else Resource(Kind.SERVICE, library)


def writes_to_service(call: Call, discarded: bool, text: ArgumentText) -> bool:
    return bool(
        (discarded and not OUTSIDE_READ.fullmatch(call.name))
        or OUTSIDE_WRITE.fullmatch(call.name)
        or call.chain == ("shelve", "open")
        or (call.name == "open" and not {*(text("mode") or text(1) or "")}.isdisjoint("wax*"))
        or SQL_WRITE.match(text(0) or "")
    )


def changes_any_argument(call: Call, dotted: str) -> bool:
    """Whether an unknown library is called for an effect that is not to send something."""
    sends = OUTSIDE_READ.fullmatch(call.name) or OUTSIDE_WRITE.fullmatch(call.name)
    is_known = libraries.is_self_contained(dotted.partition(".")[0])
    return call.discarded and not (is_known or sends)


def works_in_place(call: Call, text: ArgumentText) -> bool:
    """Whether a keyword lets the call overwrite what it is given."""
    allowing = (k for k in call.arguments if str(k).startswith(("overwrite", "inplace")))
    return text("copy") == "False" or any(text(keyword) != "False" for keyword in allowing)


def changes_first_argument(call: Call, dotted: str) -> bool:
    if call.name in CHANGES_FIRST_ARGUMENT:
        return bool(dotted) or call.name == "shuffle"
    library = dotted.partition(".")[0]
    if library == "builtins" and dotted.count(".") == 2:  # such as `list.append(xs, 1)`
        return call.name in CHANGES_CONTAINER
    # A call whose result is thrown away was made for some effect.
    has_other_effect = library in libraries.DRAWING or SHOWS_OR_SAVES.fullmatch(call.name)
    return bool(library and library != "builtins" and call.discarded and not has_other_effect)


def changes_receiver(info: ValueInfo, name: str, text: ArgumentText, is_followed: bool) -> bool:
    """Whether a method may change its object. If it `is_followed`, its own summary tells."""
    if text("inplace") not in (None, "False"):
        return True
    if info.kind in ("frame", "array"):
        return name in (CHANGES_FRAME if info.kind == "frame" else CHANGES_ARRAY)
    if info.kind != "unknown" and "object" not in info.traits:
        return name in CHANGES_CONTAINER or name in CHANGES_ARRAY
    if is_followed and info.kind != "unknown":
        return False
    if "client" in info.traits and "iterator" not in info.traits:
        return name in CHANGES_CONTAINER  # the rest go to the client inside it
    return not READ_ONLY_METHOD.fullmatch(name)


def configures_client(call: Call) -> bool:
    """Whether a method call changes a client itself, as opposed to sending something through it."""
    if len(call.chain) > 2 and call.name in CHANGES_CONTAINER:
        return True
    return call.name in ("close", "shutdown") or (call.name == "submit" and call.discarded)
