"""A cell's code as a lane calls it: in this process, or in another."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from inspect import CO_COROUTINE
from types import CodeType
from typing import Any

from flownb.cells.source import LAST
from flownb.engine.access import Resource
from flownb.engine.context import current
from flownb.engine.errors import TaskError
from flownb.lanes import remote
from flownb.lanes.job import awaited
from flownb.tracing import state
from flownb.tracing.output import shell
from flownb.tracing.pyplot import pyplot_lock
from flownb.values.alias_packing import AliasPacker
from flownb.values.aliases import Walk
from flownb.values.fingerprint import fingerprint
from flownb.values.info import NOTHING
from flownb.values.pickling import Packed, unpack

Context = dict[ContextVar[Any], Any]
_THE_KERNELS = ("parent_header", "shell_parent", "shell_parent_ident")  # they last for one request


@dataclass(eq=False)
class Program:
    code: CodeType
    shows_value: bool
    draws: bool
    thread_settings: dict[Resource, Any]
    reads_settings: bool = False
    sends_value: bool = False  # back from another process, for the kernel to show
    context: Context | None = None  # the context variables that cells have set, this one too
    settings_after: dict[Resource, Any] | None = field(default=None, init=False)


def run(program: Program, outer: dict[str, Any], own: dict[str, Any]) -> Any:
    """Execute with these globals and locals. Returns the value of the last expression."""
    if program.code.co_flags & CO_COROUTINE:
        return _run_async(program, outer, own)
    with _running(program):
        exec(program.code, outer, own)
        return _conclude(program, own)


async def _run_async(program: Program, outer: dict[str, Any], own: dict[str, Any]) -> Any:
    with _running(program):
        await eval(program.code, outer, own)
        return _conclude(program, own)


def enter_context(context: Context) -> None:
    for variable, value in context.copy().items():
        variable.set(value)


@contextmanager
def _running(program: Program) -> Iterator[None]:
    enter_context(program.context or {})
    for name, value in program.thread_settings.items():
        state.put(name, value)
    before = copy_context()
    with pyplot_lock.around_cell(remote.display, expected=program.draws):
        try:
            yield
        finally:
            if program.context is not None:  # its own context ends with it
                now = (pair for pair in copy_context().items() if pair[0].name not in _THE_KERNELS)
                program.context |= {v: x for v, x in now if before.get(v, NOTHING) is not x}
            if program.reads_settings:  # here, since some belong to this thread
                program.settings_after = state.settings()


def _conclude(program: Program, own: dict[str, Any]) -> Any:
    last = own.pop(LAST, None)
    if program.shows_value and last is not None:
        _display()(last, metadata={"flownb": "result"})  # tells it from what the cell displayed
    return last


def _display() -> Callable[..., object]:
    return sys.modules["IPython.display"].display if shell() else remote.display


def run_elsewhere(
    program: Program, inputs: Packed, binds: list[str] | None, families: list[list[str]]
) -> Packed:
    """Return the last value, the names that were bound, and any inputs that must go back too.

    Those are the families of which the cell changed or kept a part, as copies would lose that.
    An item has no `binds`, and its value refers into the inputs that it has left as they were.
    """
    space: dict[str, Any] = {"__name__": "__main__"}
    given, copied = unpack(inputs, namespace=space)
    space |= given
    before = {name: fingerprint(given[name]).digest for names in families for name in names}
    walks = {name: Walk(given[name]) for name in before if binds is None}
    classes = {c: fingerprint(c).digest for c in copied if isinstance(c, type)}
    last = run(program, space, space)
    last = awaited(last) if program.code.co_flags & CO_COROUTINE else last
    for kind, digest in classes.items():
        if fingerprint(kind).digest != digest:
            raise TaskError(
                f"the task changed the class `{kind.__name__}`, of which another process has only "
                "a copy. Run it with --on thread."
            )
    bound = {n: space.get(n, NOTHING) for n in binds or () if n in space or n in given}
    made = Walk([last] if binds is None else list(bound.values()))

    def is_shared(name: str) -> bool:
        return len(made.keys) > 1 and bool(made.shared_with(walks.get(name) or Walk(given[name])))

    def has_changed(name: str) -> bool:
        return fingerprint(given[name]).digest != before[name]

    parents = {name: walks[name] for name in walks if is_shared(name) and not has_changed(name)}
    back = {
        name: given[name]
        for names in families
        if binds is not None and any(has_changed(name) or is_shared(name) for name in names)
        for name in names
    }
    known: dict[int, object] = {id(definition): number for number, definition in enumerate(copied)}
    try:
        packer = AliasPacker([made, Walk(back)], parents, known, space, exact=False)
        return packer.pack((None if binds and not program.sends_value else last, bound, back))
    except Exception as error:
        task = getattr(current.get(), "task", "")
        raise remote.transfer_error(task, {"its result": last, **bound}, error) from None
