"""What a command is asked to do, and the ways in which it can end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from flownb.db.folder import StoreError
from flownb.engine.errors import FlowError

STATUS = {"done": 0, "failed": 1, "misused": 2, "stopped": 3}


class UsageError(FlowError):
    """The command cannot work as it was given, however often it is tried."""


@contextmanager
def as_usage_errors() -> Iterator[None]:
    """Blame the command line for an error, unless the store is at fault."""
    try:
        yield
    except StoreError:
        raise
    except FlowError as error:
        raise UsageError(str(error)) from None


@dataclass
class Request:
    tasks: tuple[str, ...] = ()
    params: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # the keywords of a run that were given
    every_cell: bool = False
    until: str | None = None
    kernel: str | None = None
    connect: bool = False
    sweep: bool = False  # each of the parameters is a list of values
