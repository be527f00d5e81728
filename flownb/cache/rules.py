"""The reasons to run a task again. Each is one small rule, and the same rules answer "why?"."""

import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from datetime import date
from typing import Any

from flownb.tracing import files
from flownb.tracing.trace import Effects
from flownb.values import libraries


@dataclass(slots=True)
class Past:
    """What is known of an earlier result."""

    created: float
    effects: Effects
    versions: dict[str, str]
    conditions: dict[str, Any]  # what only the task's own run could show that it depends on


@dataclass(slots=True)
class Terms:
    """On which a task may reuse a result now."""

    keep: str | float | None = None
    resumed_since: float | None = None
    held_since: float | None = None  # a kernel holds what was taken since the cell's execution
    not_before: float = 0.0  # when the last of the tasks that it follows had its effect
    excused: Container[str] = ()  # files that the caller vouches for
    # Whether a file is as a later task of the flow left it.
    overwritten: Callable[[str], bool] = lambda path: False
    unmet: Callable[[Past], str] = lambda past: ""  # the caller's own objection


def objection(past: Past, terms: Terms) -> str:
    """Why the result will not do, or nothing."""
    if past.effects is NO_EFFECTS:  # as most are, and few of the rules apply to them
        return package_changed(past, terms) or terms.unmet(past) or too_old(past, terms)
    return next(filter(None, (rule(past, terms) for rule in RULES)), "")


def uses_a_queue(past: Past, terms: Terms) -> str:
    return "it uses a queue" if past.effects.every_run else ""


def package_changed(past: Past, terms: Terms) -> str:
    if terms.keep != "forever":
        for name, version in past.versions.items():
            if version != (now := libraries.version(name)):
                return f"{name} changed from {version} to {now}"
    return ""


def input_changed(past: Past, terms: Terms) -> str:
    return terms.unmet(past) or past.effects.changed_input(terms.excused)


def output_changed(past: Past, terms: Terms) -> str:
    for path, state in past.effects.writes.items():
        if path in past.effects.appends or path in terms.excused:
            continue
        now = files.content(path, state)
        if not files.same(now, state) and not terms.overwritten(path):
            what = "is missing" if now == files.MISSING else "changed"
            return f"its file {files.shown(path)} {what}"
    return ""


def too_old(past: Past, terms: Terms) -> str:
    keep = terms.keep
    if keep == "forever" or _is_held(past, terms, terms.resumed_since):
        return ""
    if keep is None:
        if past.effects.snapshot and not _is_held(past, terms, terms.held_since):
            return f"{SNAPSHOT}: it {past.effects.snapshot}"
    elif keep == "today":
        if date.fromtimestamp(past.created) != date.today():
            return "its result is not from today"
    elif isinstance(keep, str) or time.time() - past.created > keep:
        return f"its result is {age(past.created)} old, which is longer than it is kept"
    return ""


def _is_held(past: Past, terms: Terms, since: float | None) -> bool:
    return since is not None and past.created >= max(since, terms.not_before)


SNAPSHOT = "a snapshot, taken afresh"
RULES = (uses_a_queue, package_changed, input_changed, output_changed, too_old)
NO_EFFECTS = Effects()  # of the many results that touched nothing


def age(created: float) -> str:
    seconds = max(0.0, time.time() - created)
    unit, length = next(
        u for u in (("d", 86400), ("h", 3600), ("min", 60), ("s", 0)) if seconds >= u[1]
    )
    return f"{seconds // max(length, 1):.0f} {unit}"
