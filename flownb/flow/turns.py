"""Function tasks take turns at a connection, at a library's state, and at a seeded generator."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import Any

from flownb.values import libraries
from flownb.values.aliases import Walk


def connections_in(walk: Walk) -> list[object]:
    return [node for node in walk.nodes if libraries.takes_turns(type(node))]


class Turns:
    """The locks of one run. What is shared shows only in the values, once a task has its turn."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def at(self, things: Iterable[Hashable]) -> list[threading.Lock]:
        """Return them in the one order in which all tasks take them."""
        return sorted({self._locks[thing] for thing in things}, key=id)


def in_turn(locks: list[threading.Lock], fn: Callable[..., Any], *args: Any) -> Any:
    with ExitStack() as stack:
        for lock in locks:
            stack.enter_context(lock)
        return fn(*args)
