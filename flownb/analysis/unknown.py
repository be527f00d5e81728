"""What a call into a library that flownb does not know may do, short of reaching a server.

It may open any file that it is given, in compiled code, and it may keep a random generator.
"""

import dis
import inspect
import re
import sys
from collections.abc import Iterable
from functools import cache
from itertools import chain
from types import CodeType, FunctionType

from flownb.analysis.effects import (
    OUTSIDE_READ,
    OUTSIDE_WRITE,
    PLOTS,
    SHOWS_OR_SAVES,
    ArgumentText,
    Prediction,
    is_for_effect,
)
from flownb.analysis.summary import Call, Summary
from flownb.engine.access import DATABASE, NUMPY_RANDOM, RANDOM, Kind, Resource, file
from flownb.values.info import ValueInfo
from flownb.values.libraries import unknown_among, unknown_compiled_in
from flownb.values.pickling import DEFINITIONS

_PATH = re.compile(r"(?!.*://)[^\n]{0,500}[\w*)-]\.[A-Za-z]\w{0,7}")
_SEPARATORS = re.compile(r"""[\s=,;'"]+""")
MAX_TEXT = 2000  # characters of a string that are searched for paths
_READS = re.compile(r"(im)?read\w*|load\w*|open_\w+|parse\w*|from_\w+", re.IGNORECASE)
_WRITES = re.compile(r"\w*(write|save|dump|export)\w*|to_\w+", re.IGNORECASE)
_WRITE_MODE = re.compile(r"[awx][bt]?\+?|r[bt]?\+")
_BUILDS = "create_engine declarative_base mapped_column relationship sessionmaker text".split()
_SETS = re.compile(
    r"(?i:(re)?set|(un)?register|add|activate|config|configure|disable|enable|use)([_A-Z]\w*)?"
)
_KEEPS = re.compile(r"add|append|insert|push|put|register|set", re.IGNORECASE)
_SWITCHES = re.compile(r"set|activate|disable|enable|use")
_IN_SETTINGS = re.compile(r"\.(config|defaults|options|rc\w*|settings)\.\w+$", re.IGNORECASE)
_GIVES_SETTINGS = re.compile(r"get_?\w*(config|context|options|settings)", re.IGNORECASE)
_FINISHES = re.compile(r"build|close|dump|export|finish|flush|render|save|write", re.IGNORECASE)
_SEEDS = re.compile(r"\w*seed(_?(all|everything|random|rng)\w*)?|rng|srand", re.IGNORECASE)


def generator_of(library: str) -> Resource:
    return Resource(Kind.STATE, f"{library}.random")


def is_seeding(call: Call) -> bool:
    return call.discarded and bool(_SEEDS.fullmatch(call.name))


def is_harmless(call: Call, service: Resource) -> bool:
    """Whether making it again, as when a plain cell's value is needed, can cost only time."""
    is_made = any(name[:1].isupper() for name in call.chain[-2:]) or call.name in _BUILDS
    is_read = service != DATABASE and (
        OUTSIDE_READ.fullmatch(call.name) or _READS.fullmatch(call.name)
    )
    is_sent = OUTSIDE_WRITE.fullmatch(call.name) and call.name not in _BUILDS
    return is_seeding(call) or bool((is_made or is_read) and not (call.discarded or is_sent))


def takes_over(modules: Iterable[str]) -> str:
    """Return one that may move the whole process to another folder or stream, for a while."""
    loaded = (name for name in modules if name in sys.modules)
    return next((n for n in loaded if unknown_among([n.partition(".")[0]]) and _takes_over(n)), "")


@cache
def _takes_over(module: str) -> bool:
    own = (v for v in vars(sys.modules[module]).values() if isinstance(v, DEFINITIONS))
    own = (each for each in own if each.__module__ == module)
    members = (m for each in own for m in [each, *vars(each).values()] if type(m) is FunctionType)
    return any(_swaps(getattr(inspect.unwrap(m), "__code__", m.__code__)) for m in members)


def _swaps(code: CodeType) -> bool:
    names = set(code.co_names)
    if names & {"chdir", "redirect_stdout"}:
        return True
    steps = dis.get_instructions(code) if names >= {"sys", "stdout"} else ()
    return any(step.opname == "STORE_ATTR" and step.argval == "stdout" for step in steps)


def may_change(dotted: str, argument: ValueInfo) -> bool:
    """Whether a library is handed an object of its own, of which no hash would show a change."""
    library = dotted.partition(".")[0]
    is_its_own = library in argument.libraries and bool(unknown_among([library]))
    return (
        is_its_own
        and argument.kind in ("object", "data")
        and ("opaque" in argument.traits or bool(unknown_compiled_in(type(argument.value))))
    )


def is_to_change(call: Call) -> bool:
    """Whether a method is called for an effect, other than to show or to save its object."""
    is_output = SHOWS_OR_SAVES.fullmatch(call.name) or _WRITES.fullmatch(call.name)
    return is_for_effect(call) and not (is_output or PLOTS.fullmatch(call.name))


def kept_by(name: str, summary: Summary) -> set[str]:
    """Return the variables that the code may have an object keep, as `tree.add(record)` does."""
    calls = (call for call in summary.calls if call.chain[:1] == (name,) and call.discarded)
    given = [call.arguments.values() for call in calls if _KEEPS.match(call.name)]
    outer = {link.root for arguments in given for links in arguments for link in links}
    return outer | summary.derives.keys() if any(given) else set()


def add_method(prediction: Prediction, call: Call, text: ArgumentText) -> None:
    """Add a method of a value that may turn out to be an unknown library's."""
    if _WRITES.fullmatch(call.name) and _PATH.fullmatch(path := text(0) or ""):
        prediction.access.may_write.add(file(path))


def add_constructor(prediction: Prediction, call: Call, text: ArgumentText) -> None:
    """Add a call of any library's class."""
    if call.name[:1].isupper() and _PATH.fullmatch(path := text(0) or text("filename") or ""):
        prediction.given_files.add(path)


def finishes_a_file(call: Call) -> bool:
    """Whether it may write a file that was named when its object was made."""
    return call.discarded and bool(_FINISHES.fullmatch(call.name))


def add_setter(prediction: Prediction, call: Call, dotted: str, summary: Summary) -> None:
    """Add a call that sets an option, or that gives the object in which the code sets one."""
    is_named_so = _SETS.fullmatch(call.name) or (
        is_for_effect(call) and _IN_SETTINGS.search(dotted)
    )
    # One that gives back the old option takes only constants, unlike `add(a, b)`.
    is_switch = _SWITCHES.match(call.name) and not any(call.arguments.values())
    is_meant = call.discarded or (is_switch and call.chain not in summary.decorators)
    is_setter = is_meant and is_named_so and not is_seeding(call)
    gives_settings = summary.stored_into and _GIVES_SETTINGS.fullmatch(call.name)
    if is_setter or gives_settings or call.chain in summary.stored_through:
        prediction.setters.add(dotted)


def add_call(prediction: Prediction, call: Call, libraries: list[str], text: ArgumentText) -> None:
    """Add a call that may go to one of these libraries."""
    access, generators = prediction.access, set(map(generator_of, libraries))
    access.may_write |= generators
    if is_seeding(call):
        if call.name.endswith(("_everything", "_all")):
            generators |= {RANDOM, NUMPY_RANDOM}
        access.binds |= generators
        access.writes |= generators
    given = [text(place) or "" for place in call.arguments]
    only_reads = bool(_READS.fullmatch(call.name)) or "r" in given
    only_reads &= not any(map(_WRITE_MODE.fullmatch, given))
    for path in filter(_PATH.fullmatch, given):
        prediction.suspects[path] = prediction.suspects.get(path, False) or not only_reads
        (access.reads if only_reads else access.may_write).add(file(path))
    if call.discarded and _WRITES.fullmatch(call.name) and "*" in given[:1]:
        access.may_write.add(file("*"))


def add_listed_files(prediction: Prediction, strings: Iterable[str]) -> None:
    """A path may reach the library inside a text, list or object, so any in reach may be read."""
    texts = list(strings)
    parts = (part for text in texts for part in _SEPARATORS.split(text[:MAX_TEXT]))
    for path in filter(_PATH.fullmatch, chain(texts, parts)):
        prediction.suspects.setdefault(path, False)
        prediction.access.reads.add(file(path))
