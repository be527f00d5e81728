"""The magics that a task does for itself, so that they need not keep a cell from being analysed.

`%time`, `%%time` and `%%capture` would execute their code as text in the kernel's namespace. That
code is put in their place instead, inside a `with` block that does the rest of their job.
"""

import ast
import copy
import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from flownb.engine import events as ev
from flownb.engine.context import current, unobserved
from flownb.tracing.output import Printer, printer
from flownb.tracing.pyplot import pyplot_lock, show_figures

# They change nothing that a cell could depend on, or are flownb's own.
_HARMLESS = frozenset("flow load_ext reload_ext unload_ext debug tb pinfo pinfo2".split())
_SETS_BACKEND = "from matplotlib import use as __flownb_use__; __flownb_use__('inline')"
_HERE = f"__import__({__name__!r}, fromlist='_')"
_BLOCKS = {"time": "timed", "capture": "captured"}

Body = list[ast.stmt]
Rewrite = Callable[[str, str, Body], Body | None]
"""Is given a magic's name, its line and its code, and returns what takes its place, if anything."""


def untimed(body: Body) -> Body:
    return _rewritten(body, lambda name, line, code: code if name == "time" else None)


def inlined(body: Body, *, bare: bool = False) -> Body:
    """Return the code to execute. A `bare` one has only the user's own statements."""

    def rewrite(name: str, line: str, code: Body) -> Body | None:
        if bare or name == "matplotlib":
            return code if bare else None
        block: Any = ast.parse(
            f"with {_HERE}.{_BLOCKS[name]}(){f' as {line}' * bool(line)}: pass"
        ).body[0]
        for node in ast.walk(block):
            ast.copy_location(node, code[0])
        if name == "capture" and isinstance(last := code[-1], ast.Expr):
            last.value = ast.Call(ast.parse(f"{_HERE}.show", mode="eval").body, [last.value], [])
        block.body, block.magic = code, name
        return [block]

    return _rewritten(body, rewrite)


def is_timer(block: ast.With) -> bool:
    return getattr(block, "magic", "") == "time"


def analysed(body: Body, *, stand_ins: bool) -> Body:
    """Return code with the same effects. The `stand_ins` for a magic's own bind names of theirs."""

    def rewrite(name: str, line: str, code: Body) -> Body:
        if name == "matplotlib":
            return ast.parse(_SETS_BACKEND if stand_ins else "pass").body
        return code + ast.parse(f"{line} = []" if line else "").body

    module = ast.Module(_rewritten(body, rewrite), [])
    return list(_WithoutHarmless().visit(module).body)


def _rewritten(body: Body, rewrite: Rewrite) -> Body:
    return list(_Rewriter(rewrite).visit(ast.Module(copy.deepcopy(body), [])).body)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite

    def visit_Expr(self, node: ast.Expr | ast.Assign) -> Any:
        match node.value:
            case ast.Call(ast.Attribute(attr="run_line_magic" | "run_cell_magic"), arguments):
                words = [getattr(argument, "value", None) for argument in arguments]
                with suppress(SyntaxError):  # it has IPython's own syntax in it
                    if found := _parts(node, words):
                        return self._rewrite(*found) or node
        return node

    visit_Assign = visit_Expr


def _parts(node: ast.Expr | ast.Assign, words: list[Any]) -> tuple[str, str, Body] | None:
    match words:
        case ["matplotlib", str(backend)] if backend.partition("#")[0].strip() == "inline":
            return "matplotlib", "", [ast.copy_location(ast.Pass(), node)]
        case ["time", str(text)] | ["time", "", str(text)]:
            name, line = "time", ""
        case ["capture", str(line), str(text)] if not line.strip() or line.strip().isidentifier():
            name = "capture"
        case _:
            return None
    code = ast.increment_lineno(ast.parse(text), node.lineno - (len(words) == 2)).body
    if isinstance(node, ast.Assign):
        if [type(statement) for statement in code] != [ast.Expr]:
            return None
        code = [ast.copy_location(ast.Assign(node.targets, code[0].value), node)]  # type: ignore[attr-defined]
    return (name, line.strip(), code) if code else None


class _WithoutHarmless(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_magic = getattr(node.func, "attr", "") == "run_line_magic" and node.args
        if is_magic and getattr(node.args[0], "value", None) in _HARMLESS:
            return ast.copy_location(ast.Constant(None), node)
        return self.generic_visit(node)


# What the inlined code calls.


@contextmanager
def timed() -> Iterator[None]:
    with unobserved():
        from IPython.core.magics.execution import _format_time
        from IPython.utils.timing import clock2

    shown: Any = _format_time
    began, before = time.perf_counter(), clock2()
    yield
    wall, (user, system) = (
        time.perf_counter() - began,
        (now - then for now, then in zip(clock2(), before, strict=True)),
    )
    print(f"CPU times: user {shown(user)}, sys: {shown(system)}, total: {shown(user + system)}")
    print(f"Wall time: {shown(wall)}")


class _Capture:
    """Stands in for the run, to get what a task prints and displays."""

    def __init__(self, task: str) -> None:
        self.task, self.host, self.over = task, self, False
        self.streams = {"stdout": io.StringIO(), "stderr": io.StringIO()}
        self.displays: list[dict[str, Any]] = []
        self.now = time.perf_counter

    def post(self, event: ev.Event) -> None:
        if isinstance(event, ev.Printed):
            self.streams[event.stream].write(event.text)
        elif isinstance(event, ev.Displayed):
            self.displays.append({"data": event.data, "metadata": event.metadata})


@contextmanager
def captured() -> Iterator[Any]:
    with unobserved():
        from IPython.utils.capture import CapturedIO, capture_output

    if (attempt := current.get()) is None:  # as under `%flow debug`
        with capture_output() as found:
            yield found
        return
    usual, capture = printer(attempt), _Capture(attempt.task)
    attempt.flush = own = Printer(capture)  # type: ignore[arg-type]
    try:
        yield CapturedIO(capture.streams["stdout"], capture.streams["stderr"], capture.displays)
        if pyplot_lock.holder is attempt:
            show_figures(show)
    finally:
        own()
        attempt.flush = usual


def show(*values: object) -> None:
    from IPython.display import display

    display(*(value for value in values if value is not None))  # type: ignore[no-untyped-call]
