"""The reasons to run a task again although its code and inputs are unchanged.

Each is one small function in `RULES`. They judge a result in the store and one in a kernel's
memory alike, and they also answer "why?". A rule that compares then with now records its own side
of that in `facts_of`.
"""

import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from datetime import date
from typing import Any, Protocol

from flownb.cache.entry import NOTHING_TOUCHED
from flownb.cache.keys import Key
from flownb.engine.reasons import Code, Reason, code_of
from flownb.tracing import files
from flownb.tracing.trace import Trace
from flownb.values import libraries

MAX_CLOCK_SKEW = 60  # seconds, between machines that share a store


class Recorded(Protocol):
    """What is known of an earlier result."""

    @property
    def created(self) -> float: ...
    @property
    def trace(self) -> Trace: ...
    @property
    def facts(self) -> dict[str, Any]: ...


@dataclass(slots=True)
class ReusePolicy:
    """The conditions under which a task may reuse a result in this run."""

    keep: str | float | None = None
    resumed_since: float | None = None
    forced: bool = False
    redone_since: float | None = None  # when the forced redo began, if it goes on from a cut
    retaken_before: float = 0.0  # what it only fetched before then has made a task below it fail
    dropped_since: float | None = None  # when today's unfinished run began, if it is not resumed
    held_since: float | None = None  # a kernel holds what was taken since the cell's execution
    not_before: float = 0.0  # when the last of the tasks that it follows had its effect
    excused: Container[str] = ()  # files whose state on disk says nothing about this task
    # Whether a file is as a later task of the flow left it.
    overwritten: Callable[[str], bool] = lambda path: False

    def refusal(self, created: float = 0.0) -> Reason | None:
        """Return why a result of this time will not do, whatever it rests on."""
        if self.keep == "never":
            return Code.NEVER_KEPT()
        is_redone = self.redone_since is not None and created >= self.redone_since
        return Code.FORCED() if self.forced and not is_redone else None


def facts_of(key: Key) -> dict[str, Any]:
    """Return what is kept with a new result, as JSON. Older results lack a fact that is added."""
    facts: dict[str, Any] = {"packages": libraries.versions(key.libraries)}
    if not key.libraries.isdisjoint(libraries.USES_TIME_ZONE):
        facts["time zone"] = _time_zone()
    if trusted := key.libraries & libraries.trusted:
        facts["trusted"] = sorted(trusted)
    return facts


def _time_zone() -> str:
    return f"{time.tzname} {time.timezone}"


_NO_FACTS = facts_of(Key())


def first_broken(result: Recorded, policy: ReusePolicy) -> Reason | None:
    trace = result.trace  # a stored one is decoded each time
    if trace is NOTHING_TOUCHED and not policy.keep and result.facts == _NO_FACTS:
        return None  # no rule has anything to compare, as is usual among a million items
    for rule in RULES:
        if reason := rule(result, trace, policy):
            return reason
    return None


def files_changed(result: Recorded, policy: ReusePolicy) -> Reason | None:
    given = (result, result.trace, policy)
    return file_or_environment_changed(*given) or output_changed(*given)


def package_changed(result: Recorded, trace: Trace, policy: ReusePolicy) -> Reason | None:
    if not policy.keep:
        for name, version in result.facts["packages"].items():
            if version != (now := libraries.version(name)):
                return Code.PACKAGE_CHANGED(name, version, now)
    return None


def trust_withdrawn(result: Recorded, trace: Trace, policy: ReusePolicy) -> Reason | None:
    doubted = (
        name for name in result.facts.get("trusted", ()) if not libraries.is_self_contained(name)
    )
    return None if policy.keep else next(map(Code.NO_LONGER_TRUSTED, doubted), None)


def time_zone_changed(result: Recorded, trace: Trace, policy: ReusePolicy) -> Reason | None:
    then = result.facts.get("time zone")
    return Code.TIME_ZONE_CHANGED() if then and then != _time_zone() and not policy.keep else None


def stored_by_format_1(result: Recorded, trace: Trace, policy: ReusePolicy) -> Reason | None:
    """Format 1 missed some reads. What was kept, or reached outside, is too dear to repeat."""
    if "format" not in result.facts or policy.keep or trace.snapshot or trace.external:
        return None
    is_resumed = _is_held(result.created, policy, policy.resumed_since)
    return None if is_resumed else Code.STORED_BY_FORMAT_1()


def file_or_environment_changed(
    result: Recorded, trace: Trace, policy: ReusePolicy
) -> Reason | None:
    return trace.changed_input(policy.excused) if trace.folder or trace.environ else None


def output_changed(result: Recorded, trace: Trace, policy: ReusePolicy) -> Reason | None:
    for path, state in trace.writes.items():
        if path in trace.appends or path in policy.excused:
            continue
        now = files.content(path, state)
        if not files.same(now, state) and not policy.overwritten(path):
            code = Code.OUTPUT_MISSING if now == files.MISSING else Code.OUTPUT_CHANGED
            return code(files.shown(path))
    return None


def too_old(result: Recorded, trace: Trace, policy: ReusePolicy) -> Reason | None:
    keep, created = policy.keep, result.created
    if trace.every_run:
        return Code.EVERY_RUN()
    if keep == "forever" or not (keep or trace.snapshot):
        return None
    if created > time.time() + MAX_CLOCK_SKEW:
        return Code.CLOCK_WAS_AHEAD()
    if keep is None and not trace.may_have_written and created < policy.retaken_before:
        return Code.FAILED_ON_IT()
    if _is_held(created, policy, policy.resumed_since):
        return None
    if keep is None:
        # A file may change at any time, so not even a kernel holds on to one that it cannot see.
        since = None if code_of(trace.snapshot) is Code.USES_UNSEEN_FILE else policy.held_since
        if trace.snapshot and not _is_held(created, policy, since):
            return Code.SNAPSHOT_EXPIRED(trace.snapshot)
    elif keep == "today":
        if date.fromtimestamp(created) != date.today():
            return Code.NOT_FROM_TODAY()
    elif isinstance(keep, str) or time.time() - created > keep:
        return Code.TOO_OLD(age(created))
    return None


RULES = (
    package_changed,
    trust_withdrawn,
    time_zone_changed,
    file_or_environment_changed,
    output_changed,
    too_old,
    stored_by_format_1,
)


def _is_held(created: float, policy: ReusePolicy, since: float | None) -> bool:
    return since is not None and created >= max(since, policy.not_before)


def age(created: float) -> str:
    seconds = max(0.0, time.time() - created)
    unit, length = next(
        u for u in (("d", 86400), ("h", 3600), ("min", 60), ("s", 0)) if seconds >= u[1]
    )
    return f"{seconds // max(length, 1):.0f} {unit}"
