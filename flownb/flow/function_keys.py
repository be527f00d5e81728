"""What can be told of a function task before it runs: its key, and what it may touch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from xxhash import xxh3_128_hexdigest

from flownb.analysis.effects import Prediction
from flownb.analysis.predictor import Arguments
from flownb.cache.keys import Key, Part
from flownb.engine.access import Kind, of_kind
from flownb.engine.reasons import Code
from flownb.flow.functions import FunctionTask
from flownb.flow.runnable import expected_trace
from flownb.flow.turns import Turns
from flownb.flow.version import Version
from flownb.tracing.trace import Trace
from flownb.values import bytecode
from flownb.values.fingerprint import SLOW_TO_HASH, Fingerprint, fingerprint
from flownb.values.info import NOTHING, UNKNOWN, is_fixed

_INPUT = Part.INPUT.of("")
_READS_ARGUMENTS = frozenset({"argv", "parse_args()", "parse_known_args()"})
_NUMBERS = frozenset({int, float})
_CONSTANTS = _NUMBERS | {bool, str, type(None)}


class FunctionVersion(Version[None]):
    """A function task's result, or a parameter."""

    created = 0.0
    stored: Mapping[str, Any] = {}  # as a step in the history has it
    readers: tuple[str, ...] = ()  # the running tasks that were given this very object
    traits: dict[str, str]
    definitions: list[Any]  # those that its stored form may refer to


class FunctionKeys:
    """Works out keys and predictions for one run, whose `versions` fill up as it goes."""

    def __init__(self) -> None:
        self.versions: dict[str, FunctionVersion] = {}
        self.turns = Turns()
        self._code: dict[int, Key] = {}  # by function, where nothing in it can change
        self._predicted: dict[object, tuple[Prediction, Trace]] = {}  # by `_shape`
        self._slow: dict[int, tuple[object, Fingerprint]] = {}

    def reach(self, part: str, value: object) -> Key:
        # A task that is renamed keeps its key, and so its items.
        key, found = Key(), self.fingerprint(value, named=part != Part.CODE)
        key.add(part, found, value)
        key.follow(found.reads, find=self.fingerprint)
        return key

    def fingerprint(self, value: object, *, named: bool = True) -> Fingerprint:
        """Hash a value. A large global is hashed once, until `forget_globals`."""
        if id(value) in self._slow:
            return self._slow[id(value)][1]
        found = fingerprint(value, named=named)
        if found.seconds > SLOW_TO_HASH:
            self._slow[id(value)] = (value, found)
        return found

    def forget_globals(self) -> None:
        self._slow.clear()

    def key(self, task: FunctionTask, *, whole: bool = False) -> Key:
        """Return a task's key, with the inputs that are known: in a preview, some are not.

        The constants that a `partial` binds count as arguments, unless it is to be hashed `whole`.
        """
        fn: Any = task.fn
        bound = ""
        if not whole and binds_constants(task):
            fn, bound = fn.func, xxh3_128_hexdigest(ascii((fn.args, fn.keywords)).encode())
        code = self._code.get(id(fn))
        if code is None:
            code = self.reach(Part.CODE, fn)
            if "set" in code.traits:
                code.forget_set_order()
            if kind := code.traits.get("opaque") or code.traits.get("handle"):
                code.traits["unhashed"] = kind
            if _is_steady(fn, code):
                self._code[id(fn)] = code
        key = code.copy()
        inherited: list[Any] = []
        for number, name in enumerate(task.inputs):
            if (version := self.versions.get(name)) is None:
                continue
            inherited += version.definitions
            if task.options.each and not number:
                continue
            digest = "shared" if name in task.options.shared else version.digest
            key.parts[_INPUT + name] = digest
            if version.traits:
                key.traits = key.traits | version.traits
        if bound or inherited or task.keywords or len(task.inputs) > 1:
            key.parts[Part.ARGUMENTS] = bound + " ".join((*task.inputs, *task.keywords))
        if inherited:
            key.definitions = list({id(d): d for d in key.definitions + inherited}.values())
        return key

    def predict(
        self, task: FunctionTask, key: Key, predict: Callable[[Arguments], Prediction]
    ) -> tuple[Prediction, Trace]:
        """Return what the task may do, and the effects that are known already. Loads its inputs."""
        inputs = [self.versions[name] for name in task.inputs]
        # Numbers cannot be changed and rarely name files, so most tasks share one prediction.
        shape = self._shape(task.fn)
        plain = shape is not None and all(type(v.get()) in _NUMBERS for v in inputs)
        if plain and (known := self._predicted.get(shape)):
            return known[0], known[1].copy()
        for version in inputs:
            key.libraries = key.libraries | version.fingerprint.libraries
        arguments = {p: (v.name, v.info) for p, v in zip(task.places, inputs, strict=True)}
        if task.options.each:
            arguments[0] = (task.inputs[0], UNKNOWN)
        prediction = predict(arguments)
        trace = expected_trace(key, prediction)
        if {*prediction.generators} - {*prediction.seeds}:
            trace.outside(Code.UNSEEDED(), external=False)
        if not _READS_ARGUMENTS.isdisjoint(prediction.members):
            trace.outside(Code.USES("`sys.argv`"), external=False)
        if patches := prediction.patches | prediction.procedures:
            trace.outside(Code.CHANGES_GLOBAL(min(patches)), external=False)
        if changed := of_kind(Kind.GLOBAL, prediction.access.changes) or _assigned(key):
            trace.outside(Code.CHANGES_GLOBAL(str(changed[0])), external=False)
        if plain and not (prediction.native.reads or prediction.native.writes):
            self._predicted[shape] = (prediction, trace.copy())
        return prediction, trace

    def _shape(self, fn: Callable[..., Any]) -> object:
        """Identify a steady function, or a `partial` of one but for the numbers that it binds."""
        if type(fn) is not partial:
            return id(fn) if id(fn) in self._code else None
        only_numbers = _NUMBERS.issuperset(map(type, (*fn.args, *fn.keywords.values())))
        if only_numbers and id(fn.func) in self._code:
            return (id(fn.func), len(fn.args), *fn.keywords)
        return None


def binds_constants(task: FunctionTask) -> bool:
    """Whether it is a `partial` whose function may be that of a thousand other tasks."""
    fn = task.fn
    return (
        type(fn) is partial
        and not task.options.each
        and _CONSTANTS.issuperset(map(type, (*fn.args, *fn.keywords.values())))
    )


def _is_steady(fn: Callable[..., Any], key: Key) -> bool:
    """Whether nothing that a task does could change the function's key during a run."""
    return (
        getattr(fn, "__closure__", NOTHING) is None
        and not _assigned(key)
        and all(is_fixed(space[name]) for space, name in key.variables)
    )


def _assigned(key: Key) -> list[str]:
    codes = (d.__code__ for d in key.definitions if hasattr(d, "__code__"))
    return [name for code in codes for name in bytecode.read(code).writes]
