"""The options of a task and of a run, checked where they are written."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from flownb.engine.errors import FlowError, suggest
from flownb.engine.graph import AUTO, LANES, Claim
from flownb.values import secrets

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
KEEP_WORDS = ("today", "forever", "never")


@dataclass(frozen=True, slots=True)
class Options:
    """The keywords of `@flow.task`, which are also the options of `%%task`."""

    on: str | None = None
    after: tuple[str, ...] = ()
    retries: int = 0
    timeout: float | None = None
    optional: bool = False
    uses: tuple[Claim, ...] = ()
    keep: str | float | None = None
    shared: tuple[str, ...] = ()
    each: str | None = None
    limit: int | None = None
    rate: float | None = None  # starts a second
    allow_failures: int | str = 0

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        parsed = {}
        for name, value in given.items():
            if name not in _PARSERS:
                raise FlowError(f"there is no option `{name}`.{suggest(name, _PARSERS)}")
            if value is not None:
                parsed[name] = _checked(name, value, *_PARSERS[name])
        for name in ("limit", "rate", "allow_failures"):
            if name in parsed and "each" not in parsed:
                raise FlowError(f"`{name}` applies to items, so it needs `each` as well.")
        return cls(**parsed)

    def tolerated(self, items: int) -> int:
        """Return how many of this many items may fail."""
        if isinstance(self.allow_failures, int):
            return self.allow_failures
        return math.floor(float(self.allow_failures[:-1]) * items / 100)


@dataclass(slots=True)
class RunOptions:
    """The keywords of `flow.run`, which are also the options of `%flow run`."""

    params: Mapping[str, Any] = field(default_factory=dict)
    workers: int | None = None
    force: bool = False  # redo the named tasks, or all
    adopt: bool = False  # the stored items of the named tasks, or all, count as up to date
    fail_fast: bool = False
    resume: bool | None = None  # None: only if the flow was left unfinished lately
    watched: bool = False  # by a person at another process's terminal
    reuse: bool = True  # False: run everything, and neither read nor write the store
    on: str | None = None  # one lane for every task, to compare lanes

    def __post_init__(self) -> None:
        if self.params and isinstance(self.params, Mapping):
            secrets.note_parameters(self.params)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "RunOptions":
        names = [f.name for f in fields(cls)]
        for name in given:
            if name not in names:
                raise FlowError(f"a run has no option `{name}`.{suggest(name, names)}")
        options = cls(**{name: value for name, value in given.items() if value is not None})
        if options.workers is not None:
            options.workers = _checked("workers", options.workers, *_PARSERS["limit"])
        if options.on is not None:
            _lane(options.on)
        return options


def seconds(value: object) -> float:
    """Parse a positive duration: seconds, a `timedelta`, or text such as "90s" or "2h"."""
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    elif isinstance(value, str) and (match := re.fullmatch(r"\s*(.+?)\s*([a-z]+)\s*", value)):
        value = float(match[1]) * _UNITS[match[2]]
    return _positive(float(value))  # type: ignore[arg-type]


def parse_keep(value: object) -> str | float:
    parsed: str | float = _checked("keep", value, *_PARSERS["keep"])
    return parsed


def claim(text: str) -> Claim:
    name, colon, count = text.rpartition(":")
    return (name, _count(count, 1)) if colon else (text, 1)


def _checked(name: str, value: object, parser: Any, wanted: str) -> Any:
    try:
        return parser(value)
    except (ValueError, TypeError, KeyError):
        raise FlowError(f"`{name}` must be {wanted}, not {value!r}.") from None


def _positive(number: float) -> float:
    if not 0 < number < math.inf:
        raise ValueError
    return number


def _count(value: Any, least: int) -> int:
    if int(value) != float(value) or int(value) < least:
        raise ValueError
    return int(value)


def _lane(value: str) -> str:
    if value not in (*LANES, AUTO):
        hint = suggest(str(value), LANES) or f" The lanes are {', '.join(LANES)}."
        raise FlowError(f'there is no lane "{value}".{hint}')
    return value


def task_name(task: object) -> str:
    """Return the name of a task that is given by its name or as its function."""
    name = task if isinstance(task, str) else getattr(task, "__name__", None)
    if not isinstance(name, str):
        raise FlowError(f"{task!r} is not a task. Give a task's name or its function.")
    return name


def _names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return tuple(name.strip() for name in value.split(",") if name.strip())
    return tuple(map(task_name, value if isinstance(value, Iterable) else [value]))


def _claims(value: Any) -> tuple[Claim, ...]:
    if isinstance(value, Mapping):
        return tuple((name, _count(count, 1)) for name, count in value.items())
    return tuple(map(claim, _names(value)))


def _rate(value: Any) -> float:
    count, _, period = str(value).partition("/")
    period = period.strip() or "s"
    return _positive(float(count)) / (_UNITS.get(period) or seconds(period))


def _failures(value: Any) -> int | str:
    if isinstance(value, str) and value.endswith("%") and 0 <= float(value[:-1]) <= 100:
        return value
    return _count(value, 0)


_PARSERS: dict[str, tuple[Any, str]] = {
    "on": (_lane, "a lane"),
    "after": (_names, "task names"),
    "retries": (lambda v: _count(v, 0), "a whole number, 0 or more"),
    "timeout": (seconds, "a duration such as 30, 90s or 5m"),
    "optional": (bool, "true or false"),
    "uses": (_claims, "a resource such as excel or api:4"),
    "keep": (lambda v: v if v in KEEP_WORDS else seconds(v), "1h, today, forever or never"),
    "shared": (_names, "variable names"),
    "each": (task_name, "the name of a task or parameter"),
    "limit": (lambda v: _count(v, 1), "a whole number, 1 or more"),
    "rate": (_rate, "a rate such as 10/s or 100/m"),
    "allow_failures": (_failures, "a count such as 3 or a share such as 2%"),
}


NO_OPTIONS = Options()
