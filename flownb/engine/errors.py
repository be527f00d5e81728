"""The error for a flow that is written or called wrongly."""

from collections.abc import Iterable
from difflib import get_close_matches


class FlowError(Exception):
    """An error whose message says what happened, where, and what to do."""


class TaskError(FlowError):
    """An error whose message begins with the task that it is about."""


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence offering the known name nearest to `name`, or nothing."""
    near = get_close_matches(name, list(known), n=1)
    return f" Did you mean `{near[0]}`?" if near else ""
