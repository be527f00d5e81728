"""A run in the history, and the values that it left. They are loaded, and nothing is executed."""

import builtins
import pickle
import pkgutil
from base64 import b64decode
from collections.abc import Callable, Mapping
from typing import Any

from flownb.cache import history
from flownb.cache.entry import CacheEntry
from flownb.cache.store import Store
from flownb.cache.value_files import Damaged
from flownb.engine.access import Kind
from flownb.engine.errors import FlowError, suggest
from flownb.flow.items import gathered
from flownb.flow.options import task_name
from flownb.flow.run import RunRecord, UnknownTask
from flownb.values import alias_packing, aliases
from flownb.values.digests import digest_of
from flownb.values.fingerprint import fingerprint
from flownb.values.pickling import unpack

SIBLING = "beside it: "  # before the name of a definition that the same cell made
Definitions = Callable[[str], Mapping[Any, Any]]
"""Gives a function task's own classes and functions, by the tokens that its stored value has."""


class _NotStored(Exception):
    """Its text says why, and follows the value's name."""


def variables_in(group: Mapping[str, Any]) -> list[str]:
    return [name for (kind, name, *_), *_ in group["versions"] if Kind(kind) is Kind.VARIABLE]


class Values:
    """The values of one run. A *place* is the number of a step, with a cell's variable."""

    def __init__(self, store: Store, run: history.Past, definitions: Definitions | None) -> None:
        self._store, self._run, self._definitions = store, run, definitions
        self._steps = history.steps(store, run)
        self._namespace: dict[str, Any] = {"__name__": "__main__", "__builtins__": builtins}
        self._has_code = False
        self._loaded: dict[tuple[int, str], Any] = {}

    @property
    def names(self) -> list[str]:
        return [name for s in self._steps for name in (s.get("task", ""), *s.get("names", ()))]

    def place(self, name: str, *, task_first: bool = False) -> tuple[int, str]:
        """A name may be a task's and a variable's too, which a later cell may have changed."""
        steps = self._steps
        task = next((n for n, step in enumerate(steps) if step.get("task") == name), None)
        variable = self._above(name, len(steps))
        is_task = task is not None and (
            not variable or (task_first and not steps[task]["implicit"])
        )
        if task is not None and is_task:
            return task, steps[task].get("value", "")
        if variable is None:
            raise UnknownTask(f"{self._title} left no `{name}`.{suggest(name, self.names)}")
        return variable

    def has_result(self, place: tuple[int, str]) -> bool:
        return not self._steps[place[0]].keys().isdisjoint(("row", "items", "plain"))

    def _above(self, name: str, end: int) -> tuple[int, str] | None:
        places = (n for n in reversed(range(end)) if name in self._steps[n].get("names", ()))
        return next(((number, name) for number in places), None)

    @property
    def _title(self) -> str:
        return f"run {self._run.number} of {self._run.flow}"

    def digest(self, place: tuple[int, str]) -> str:
        """Return what changes when the value does."""
        step, name = self._steps[place[0]], place[1]
        entry = "row" in step and self._store.by_id(step["row"])
        if not entry:
            return digest_of(step)
        versions = (v for group in entry.info.get("groups", ()) for v in group["versions"])
        found = next((version for version in versions if version[0][1] == name), None)
        if found and found[5]:  # it holds code, whose globals may be anything
            return digest_of(self._steps)
        return str(found[1] if found else entry.info.get("digest"))

    def get(self, name: str, place: tuple[int, str]) -> Any:
        try:
            value = self._value(*place)
            todo = [value]
            while self._has_code and todo:  # the notebook's functions need their globals
                for space, other in fingerprint(todo.pop()).reads:
                    given = self._above(other, len(self._steps))
                    if space is self._namespace and other not in space and given:
                        todo.append(space.setdefault(other, self._value(*given)))
        except _NotStored as error:
            raise FlowError(f"`{name}` of {self._title} cannot be loaded: {error}") from None
        return value

    def _value(self, number: int, name: str) -> Any:
        step = self._steps[number]
        if (number, name) in self._loaded:
            return self._loaded[number, name]
        if "plain" in step:
            return self._plain_value(step, name)
        if "items" in step and name in ("", step["task"]):
            results = [self._result(step["task"], row) if row else None for row in step["items"]]
            return gathered(results, pickle.loads(b64decode(step["labels"])), step["task"])
        if "names" not in step:
            return self._result(step["task"], step.get("row", -1))
        if "row" not in step:
            raise _NotStored(f"{step['cell']} left no stored result in it. {self._cure(step)}")
        entry = self._entry(step.get("task", ""), step["row"])
        group: Any = next((g for g in entry.info["groups"] if name in variables_in(g)), {})
        if "value" not in group:
            what = f"`{name}` is of a kind that is not stored" if name else "it assigns no variable"
            raise _NotStored(f"{what}. Have {step['cell']} leave it as plain data, and run that.")
        self._has_code |= any(version[5] for version in group["versions"])
        values = self._unpack(
            step["task"], entry, group["value"], lambda t: self._resolve(t, number)
        )
        self._loaded |= {(number, each): value for each, value in values.items()}
        if dict(zip(variables_in(group), group["versions"], strict=True))[name][2] == "deleted":
            raise _NotStored(f"{step['cell']} deletes it.")
        return values[name]

    def _plain_value(self, step: Mapping[str, Any], name: str) -> Any:
        if name in step["imports"]:
            return pkgutil.resolve_name(step["imports"][name])
        if name not in step["plain"]:
            raise _NotStored(
                f"`{name}` comes from {step['cell']}, which is a plain cell and stores nothing. "
                f"Put %%task on that cell, and run {self._run.flow}."
            )
        return step["plain"][name]

    def _resolve(self, token: tuple[Any, ...], number: int) -> Any:
        name = token[0].removeprefix(SIBLING)
        place = (number, name) if name != token[0] else self._above(name, number)
        if place is None:
            raise _NotStored(f"it needs `{name}`, which no cell of the notebook makes.")
        holder = self._value(*place)
        if len(token) == 2:
            return fingerprint(holder).definitions[token[1]]
        return alias_packing.find(aliases.Walk(holder), token)

    def _result(self, task: str, row: int) -> Any:
        """Return the result of a function task or of an item."""

        def resolve(token: Any) -> Any:
            known = self._definitions(task) if self._definitions else {}
            if not isinstance(token, str) or token not in known:
                name = (
                    token.rpartition(" ")[0] if isinstance(token, str) else token[0] or "its item"
                )
                raise _NotStored(
                    f"it needs `{name}`, which only running its code can give. Import the flow and "
                    f'pass that to `load`, or call `flow.run("{task}")`, which reuses it.'
                )
            return known[token]

        return self._unpack(task, self._entry(task, row), 0, resolve)

    def _entry(self, task: str, row: int) -> CacheEntry:
        entry = self._store.by_id(row)
        if entry is None or "unstored" in entry.info:
            why = "it was not stored" if entry or row < 0 else "it is no longer in the store"
            raise _NotStored(f"{why}. {self._cure({'task': task})}")
        return entry

    def _unpack(self, task: str, entry: CacheEntry, index: int, resolve: Any) -> Any:
        try:
            return unpack(self._store.load(entry, index), resolve, self._namespace)
        except (_NotStored, FlowError):
            raise
        except Exception as error:
            cause = "its file is damaged or gone" if isinstance(error, Damaged) else repr(error)
            raise _NotStored(f"{cause}. {self._cure({'task': task})}") from None

    def _cure(self, step: Mapping[str, Any]) -> str:
        task = f'task "{step["task"]}" of ' if step.get("task") and not step.get("implicit") else ""
        params = ", ".join(f"{name}={text}" for name, text in self._run.params.items())
        return f"Run {task}{self._run.flow}{f' with {params}' * bool(params)} to make it again."


class PastRun(RunRecord):
    def __init__(self, store: Store, run: history.Past, definitions: Definitions | None) -> None:
        super().__init__(history.events(store, run))
        self.params = run.params
        self._given = store, run, definitions

    def __getitem__(self, task: object) -> Any:
        name, values = task_name(task), Values(*self._given)
        return values.get(name, values.place(name, task_first=True))
