"""What code may do, and what each call into a library adds to that."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from flownb.analysis import habits, paths
from flownb.analysis.actions import Actions, Call
from flownb.values import libraries
from flownb.values.info import Known

Text = Callable[[int | str], str | None]
"""An argument of a call, by position or keyword, as text with `*` for what is not known."""
_OF_PATHS = ("write_text", "write_bytes")


@dataclass(slots=True)
class Conduct:
    through: set[str] = field(default_factory=set)  # globals that its functions read
    binds: set[str] = field(default_factory=set)  # globals that its functions assign
    changes: dict[str, bool] = field(default_factory=dict)  # in place: name → whether surely
    libraries: set[str] = field(default_factory=set)
    uses: dict[str, bool] = field(default_factory=dict)  # outside system → whether it writes
    files: set[tuple[str, str]] = field(default_factory=set)  # (how, pattern)
    files_in_c: set[tuple[str, str]] = field(default_factory=set)  # no audit event tells of these
    cached: set[str] = field(default_factory=set)  # the files that its cached functions read
    generators: set[str] = field(default_factory=set)  # global random generators that it uses
    seeds: set[str] = field(default_factory=set)
    may_draw: bool = False  # from NumPy's generator, inside a library
    setting: str = ""  # the call or variable by which it changes one
    asks: str = ""  # a question whose answer depends on all that has happened before
    unreadable: str = ""  # what keeps it from being analysed
    snapshot: str = ""
    draws: bool = False
    pickles: bool = False
    spawns: bool = False  # it starts code that may outlast it
    bound: str = ""  # the type of a value that works only on its own thread


def library_call(conduct: Conduct, dotted: str, call: Call, actions: Actions, text: Text) -> None:
    library, *_, name = dotted.split(".")
    if library == "builtins" and (
        name in habits.UNREADABLE or (name in ("dir", "vars") and not call.arguments)
    ):
        conduct.unreadable = conduct.unreadable or name
    if name in ("import_module", "__import__") and f"<{text(0)}>" not in actions.imports:
        conduct.snapshot = conduct.snapshot or "imports a module whose name is worked out"
    if habits.READS_THE_NOTEBOOK.fullmatch(dotted):
        conduct.unreadable = dotted
    if habits.CHANGES_SETTING.fullmatch(dotted):
        conduct.setting = dotted
    conduct.pickles |= library in ("pickle", "joblib", "shelve") or name == "read_pickle"
    conduct.draws |= library in libraries.DRAWING or bool(habits.DRAWS.fullmatch(name))
    unseeded = text(0) in (None, "None") and text("seed") in (None, "None")
    if (
        name in habits.SEEDS_ITSELF
        and library == "scipy"
        and not {"seed", "rng"} & {*call.arguments}
    ):
        conduct.snapshot = conduct.snapshot or "draws unseeded random numbers"
    if library == "random" or dotted.startswith("numpy.random."):
        generator = habits.RANDOM if library == "random" else habits.NUMPY_RANDOM
        if name in habits.SEEDS_ITSELF or name == "seed":
            if unseeded:
                conduct.snapshot = conduct.snapshot or "draws unseeded random numbers"
            elif name == "seed":
                conduct.seeds.add(generator)
        if name[0].islower() and name not in habits.SEEDS_ITSELF:
            conduct.generators.add(generator)
    reads_clock = dotted in ("time.time", "time.time_ns") and not actions.stopwatch
    if (
        reads_clock
        or name in habits.READS_THE_DATE
        or (dotted == "time.strftime" and 1 not in call.arguments)
        or (library in ("pandas", "numpy") and {"now", "today"} & {*map(text, call.arguments)})
    ):
        conduct.snapshot = conduct.snapshot or "reads the date or time"
    elif habits.UNPREDICTABLE.fullmatch(dotted) or habits.ELSEWHERE.fullmatch(dotted):
        conduct.snapshot = conduct.snapshot or f"calls {dotted}"
    elif habits.RUNS_A_PROGRAM.fullmatch(dotted):
        conduct.files.add(("write" if call.discarded else "read", "*"))
    use_files(conduct, name, library, text)


def use_files(conduct: Conduct, name: str, library: str, text: Text) -> None:
    uses = paths.file_uses(name, library, text)
    conduct.files.update(uses)
    in_c = library in libraries.READS_FILES_IN_C or "parquet" in name or name == "save_model"
    if in_c or (not library and name.startswith(("write_", "sink_")) and name not in _OF_PATHS):
        conduct.files_in_c.update(uses)


def touch_outside(
    conduct: Conduct,
    call: Call,
    dotted: str,
    values: list[Known],
    discarded: bool,
    text: Text,
) -> None:
    library = dotted.partition(".")[0]
    systems = {system for known in values for system in systems_of(known)}
    if library and (not libraries.is_self_contained(library) or habits.ON_THE_WEB.match(dotted)):
        systems.add(_system(library))
    if "_sql" in call.name:
        systems.add("a database")
    if library == "sqlite3" and call.name == "connect":
        conduct.bound = "Connection"
    writes = bool(
        (discarded and not habits.OUTSIDE_READ.fullmatch(call.name))
        or habits.OUTSIDE_WRITE.fullmatch(call.name)
        or habits.SQL_WRITE.match(text(0) or "")
    )
    for system in systems if call.name not in habits.HARMLESS else ():
        conduct.uses[system] = conduct.uses.get(system, False) or writes


def systems_of(known: Known) -> Iterator[str]:
    if "queue" in known.traits:
        yield "a queue"
    elif "client" in known.traits or known.kind in ("module", "definition") or known.imported:
        top = known.imported.partition(".")[0]
        for library in known.libraries | ({top} if top and not libraries.is_local(top) else set()):
            if not libraries.is_self_contained(library):
                yield _system(library)


def changes_first_argument(call: Call, dotted: str) -> bool:
    if call.name in habits.CHANGES_FIRST_ARGUMENT:
        return bool(dotted) or call.name == "shuffle"
    library = dotted.partition(".")[0]
    if library == "builtins" and dotted.count(".") == 2:  # such as `list.append(xs, 1)`
        return call.name in habits.CHANGES_CONTAINER
    # A call whose result is thrown away was made for some effect.
    has_other_effect = library in libraries.DRAWING or habits.SHOWS_OR_SAVES.fullmatch(call.name)
    return bool(library and library != "builtins" and call.discarded and not has_other_effect)


def method_changes(known: Known, name: str, text: Text, is_followed: bool) -> bool:
    """Whether a method may change its object. One that `is_followed` is judged by its own code."""
    if text("inplace") not in (None, "False"):
        return True
    if known.kind in ("frame", "array"):
        return name in (habits.CHANGES_FRAME if known.kind == "frame" else habits.CHANGES_ARRAY)
    if known.kind != "unknown" and "object" not in known.traits:
        return name in habits.CHANGES_CONTAINER or name in habits.CHANGES_ARRAY
    if is_followed and known.kind != "unknown":
        return False
    if "client" in known.traits and "iterator" not in known.traits:
        return name in habits.CHANGES_CONTAINER  # the rest go to the client inside it
    return not habits.LEAVES_OBJECT.fullmatch(name)


def _system(library: str) -> str:
    return "a database" if library.lstrip("_") in habits.DATABASES else library
