"""The crash points between the lines of a task, which a trace function finds."""

import dis
import inspect
import linecache
import sys
from collections import Counter
from collections.abc import Callable, Coroutine
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from flownb.lanes.coroutines import stepwise
from flownb.values.libraries import is_local, is_local_file
from flownb.values.secrets import mask_code
from flownb.views.labels import one_line

VISITS = ("", ", the second time")  # of one line by one task: enough to crash midway in a loop


class SimulatedCrash(BaseException):
    """A crash. It is not an `Exception`, as a real one gives the code no chance to recover."""


class LineTracer:
    """A follower of the user's own lines, through all the tasks of one trial."""

    def __init__(self) -> None:
        self._visits: Counter[tuple[str, str, int]] = Counter()

    def traced(
        self,
        fn: Callable[..., Any],
        owner: str,
        before_line: Callable[[str], None],
        on_crash: Callable[[], None],
    ) -> Callable[..., Any]:
        """Wrap `fn`, so that `before_line` is told of each line but the first, and may crash."""
        has_begun = False

        def trace(frame: FrameType, event: str, _: object) -> Any:
            nonlocal has_begun
            code, number = frame.f_code, frame.f_lineno
            if event == "call":
                return trace if _is_the_users(frame) else None
            if event == "line" and frame.f_lasti in _line_starts(code):
                line = owner, code.co_name, number
                if has_begun and (visit := self._visits[line]) < len(VISITS):
                    self._visits[line] += 1
                    text = mask_code(linecache.getline(code.co_filename, number).strip())
                    place = f"line {number} of {code.co_name}{VISITS[visit]}"
                    before_line(f"before {place}: {one_line(text, 80)}".removesuffix(": "))
                has_begun = True
            return trace

        def follow(call: Callable[..., Any], *args: Any) -> Any:
            previous = sys.gettrace()
            sys.settrace(trace)
            try:
                return call(*args)
            finally:
                sys.settrace(previous)

        async def finish(pending: Coroutine[Any, Any, Any]) -> Any:
            try:
                return await stepwise(pending, follow)
            except SimulatedCrash:
                return on_crash()

        def wrapper(*args: Any) -> Any:
            try:
                value = follow(fn, *args)
            except SimulatedCrash:
                return on_crash()
            return finish(value) if inspect.iscoroutine(value) else value

        return wrapper


def _is_the_users(frame: FrameType) -> bool:
    # The module decides for code that a library generates, such as a dataclass's `__init__`.
    return is_local_file(frame.f_code.co_filename) and is_local(frame.f_globals.get("__name__"))


@lru_cache(maxsize=4096)
def _line_starts(code: CodeType) -> frozenset[int]:
    """Return where each line begins.

    An error at the end of a `with` block, which revisits its line, or at a line that does nothing,
    such as `try:`, would skip the block's exit and leave a lock held.
    """
    starts = {line: offset for offset, line in reversed(list(dis.findlinestarts(code)))}
    return frozenset(at for at in starts.values() if code.co_code[at] != dis.opmap["NOP"])
