"""What can be told of a function task before it runs: its key, and what it may touch."""

from collections.abc import Callable, Mapping
from typing import Any

from flownb.analysis.conduct import Conduct
from flownb.cache.keys import CODE, Key
from flownb.flow import keeping
from flownb.flow.functions import FunctionTask
from flownb.flow.values import Value
from flownb.tracing.trace import Effects
from flownb.values import bytecode
from flownb.values.fingerprint import SLOW_TO_HASH, Fingerprint, fingerprint
from flownb.values.info import NOTHING, UNKNOWN, Known, is_fixed

Arguments = dict[int | str, tuple[str, Known]]
"""By position or keyword: the name of the input, and what is known of its value."""
CHANGES_A_GLOBAL = "changes the global"


class Keys:
    """For one run, whose `results` fill up as it goes."""

    def __init__(
        self, results: Mapping[str, Value], judge: Callable[[FunctionTask, Arguments], Conduct]
    ) -> None:
        self.definitions: dict[str, list[Any]] = {}  # by task: those that its value may refer to
        self._results, self._judge = results, judge
        self._code: dict[int, Key] = {}  # by function, where nothing in it can change
        self._foreseen: dict[int, tuple[Conduct, Effects]] = {}  # the same
        self._slow: dict[int, tuple[object, Fingerprint]] = {}

    def reach(self, label: str, value: object) -> Key:
        key, found = Key(), self.fingerprint(value)
        key.add(label, found, value)
        key.follow(found.reads, find=self.fingerprint)
        return key

    def fingerprint(self, value: object) -> Fingerprint:
        """A large global is hashed once, until `forget_globals`."""
        if id(value) in self._slow:
            return self._slow[id(value)][1]
        found = fingerprint(value)
        if found.seconds > SLOW_TO_HASH:
            self._slow[id(value)] = (value, found)
        return found

    def forget_globals(self) -> None:
        self._slow.clear()

    def of(self, task: FunctionTask) -> Key:
        """With the inputs that are known so far: in a preview, some are not."""
        code = self._code.get(id(task.fn))
        if code is None:
            code = self.reach(CODE, task.fn)
            if _is_steady(task.fn, code):
                self._code[id(task.fn)] = code
        key = code.copy()
        inherited: list[Any] = []
        for number, name in enumerate(task.inputs):
            inherited += self.definitions.get(name, ())
            value = self._results.get(name)
            if value is None or (task.options.each and not number):
                continue
            key.parts[input_label(name)] = "shared" if name in task.options.shared else value.digest
            if value.traits:
                key.traits = key.traits | value.traits
        if inherited or task.keywords or len(task.inputs) > 1:
            key.parts["its arguments"] = " ".join((*task.inputs, *task.keywords))
            key.definitions = list({id(d): d for d in key.definitions + inherited}.values())
        self.definitions[task.name] = key.definitions
        return key

    def foresee(self, task: FunctionTask, key: Key) -> tuple[Conduct, Effects]:
        """What the task may do, and the effects that are known already. Loads its inputs."""
        values = [self._results[name] for name in task.inputs]
        # Numbers cannot be changed and rarely name files, so most tasks share one judgement.
        plain = id(task.fn) in self._code and all(type(v.get()) in (int, float) for v in values)
        if plain and (known := self._foreseen.get(id(task.fn))):
            return known[0], known[1].fresh()
        places: list[int | str] = [*range(len(values) - len(task.keywords)), *task.keywords]
        arguments = {p: (n, v.known) for p, n, v in zip(places, task.inputs, values, strict=True)}
        key.libraries = key.libraries.union(*(value.known.libraries for value in values))
        if task.options.each:
            arguments[0] = (task.inputs[0], UNKNOWN)
        conduct = self._judge(task, arguments)
        expected = keeping.expected_effects(key, conduct)
        if conduct.generators - conduct.seeds:
            expected.outside(keeping.UNSEEDED, external=False)
        if shared := [name for name in conduct.changes if name[0] == "<"] or _assigned(key):
            expected.outside(f"{CHANGES_A_GLOBAL} `{shared[0].strip('<>')}`", external=False)
        if plain and not conduct.files_in_c:
            self._foreseen[id(task.fn)] = (conduct, expected.fresh())
        return conduct, expected


def input_label(name: str) -> str:
    return f"input `{name}`"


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
