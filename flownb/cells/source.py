"""A cell's code: parsed once, analysed, and compiled to run in a namespace of its own."""

import ast
import copy
import linecache
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from inspect import CO_COROUTINE
from types import CodeType
from typing import Any

from flownb.analysis.scopes import Names, names_of
from flownb.analysis.summary import Summary, summarize
from flownb.engine.reasons import Code
from flownb.values.digests import digest_of

LAST, ITEM = "__flownb_last__", "__flownb_item__"
_HISTORY = re.compile(r"In|Out|_{2,3}|_i{1,3}|_i?\d+|_[iod]h")
# They change nothing that a cell could depend on, or are flownb's own.
_HARMLESS_MAGICS = frozenset("flow load_ext reload_ext unload_ext debug tb pinfo pinfo2".split())


class Source:
    def __init__(self, text: str, body: list[ast.stmt], filename: str = "", flags: int = 0) -> None:
        self.text = text  # as the user wrote it
        self.body = body
        self.filename = filename
        self.flags = flags  # the `__future__` imports in force
        self._untimed = analysed = body
        self.summary: Summary = summarize(body)
        if "get_ipython" in self.summary.mentions:
            module = _Untimed().visit(ast.Module(copy.deepcopy(body), []))
            self._untimed = module.body
            analysed = _WithoutHarmlessMagics().visit(copy.deepcopy(module)).body
            self.summary = summarize(analysed)
        self.names: Names = names_of(analysed)
        last = self._untimed[-1] if body else None
        self.has_value = isinstance(last, ast.Expr)
        self._compiled: dict[frozenset[str], CodeType] = {}

    @classmethod
    def parse(cls, text: str, python: str, title: str, flags: int = 0) -> "Source":
        """Parse a cell. `python` is `text` with IPython's syntax replaced, line for line."""
        filename = f"<cell {title} {digest_of(text)[:4]}>"
        linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
        source = cls(text, ast.parse(python, filename).body, filename, flags)
        source.compile(())  # some syntax errors show only now
        return source

    @cached_property
    def digest(self) -> str:
        return digest_of([ast.dump(statement) for statement in self.body], self.shows_value)

    @cached_property
    def shows_value(self) -> bool:
        return self.has_value and not re.search(
            r";[ \t]*(#.*)?(\s*\n\s*(#.*)?)*\Z", self.text[-500:]
        )

    @cached_property
    def leftovers(self) -> set[str]:
        """The names that `with` statements bind, and that outlive their use."""
        items = (n for s in self.body for n in ast.walk(s) if isinstance(n, ast.withitem))
        return {item.optional_vars.id for item in items if isinstance(item.optional_vars, ast.Name)}

    def statements_for(self, name: str) -> tuple[str, set[str]]:
        """Return a digest of just the statements that bear on a name, and all the names in them."""
        imports = (ast.Import, ast.ImportFrom)
        own = self.names.binds.keys() - self.summary.imports.keys()
        left = {
            s: {*names_of([s]).reads, *names_of([s]).binds}
            for s in self.body
            if not isinstance(s, imports)
        }
        names = {name}
        taken: set[ast.stmt] = set()
        while more := [s for s in left.keys() - taken if left[s] & names & (own | {name})]:
            taken.update(more)
            names.update(*(left[statement] for statement in more))
        statements = [ast.dump(s) for s in self.body if s in taken or not taken]
        return digest_of(statements), names

    @property
    def uses_anything(self) -> bool:
        return bool(self.names.reads or self.summary.calls or self.summary.modules)

    def calls(self, name: str) -> bool:
        return any(call.chain == (name,) for call in self.summary.calls)

    @property
    def awaits(self) -> bool:
        return bool(self.compile(()).co_flags & CO_COROUTINE)

    @cached_property
    def opaque(self) -> str:
        """What, by its syntax alone, keeps the cell from being analysed."""
        if "get_ipython" in self.summary.mentions:
            return Code.MAGIC()
        return next((f"`{name}`" for name in self.names.reads if _HISTORY.fullmatch(name)), "")

    def compile(self, shared: Collection[str]) -> CodeType:
        """Compile it with the `shared` names as globals, and its last value left in `LAST`."""
        key = frozenset(shared)
        if key not in self._compiled:
            body = list(self._untimed)
            if body and isinstance(last := body[-1], ast.Expr):
                body[-1] = ast.copy_location(
                    ast.Assign([ast.Name(LAST, ast.Store())], last.value), last
                )
            if key:
                futures = sum(
                    getattr(statement, "module", "") == "__future__" for statement in body
                )
                body.insert(futures, ast.Global(sorted(key)))
            module = ast.fix_missing_locations(ast.Module(body, []))
            flags = self.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            self._compiled[key] = compile(module, self.filename, "exec", flags, dont_inherit=True)
        return self._compiled[key]

    def ends_with_magic(self) -> bool:
        call = getattr(self.body[-1], "value", None) if self.has_value else None
        return getattr(getattr(call, "func", None), "attr", "") == "run_line_magic"

    def with_body(self, body: list[ast.stmt]) -> "Source":
        return Source(self.text, body, self.filename, self.flags)

    def giving_last(self) -> "Source":
        """Return the same cell, but leaving its value in `_` as IPython would."""
        last = self._untimed[-1]
        assert isinstance(last, ast.Expr)
        keep = ast.Assign([ast.Name(LAST, ast.Store())], last.value)
        added = [keep, *ast.parse(f"if {LAST} is not None: _ = {LAST}\n{LAST}").body]
        for statement in added[1:]:
            ast.increment_lineno(statement, last.lineno - statement.lineno)
        source = self.with_body([*self._untimed[:-1], ast.copy_location(keep, last), *added[1:]])
        del source.names.binds[LAST]
        return source


class _Untimed(ast.NodeTransformer):
    """Puts the code of `%time` and `%%time` in their place. A task is timed anyway."""

    def visit_Expr(self, node: ast.Expr | ast.Assign) -> Any:
        match node.value:
            case ast.Call(
                ast.Attribute(attr=magic), [ast.Constant("time"), *_, ast.Constant(code)]
            ):
                with suppress(SyntaxError):  # it has IPython's own syntax in it
                    inner = ast.increment_lineno(
                        ast.parse(str(code)), node.lineno - ("line" in magic)
                    )
                    if isinstance(node, ast.Expr) and magic.endswith("_magic") and inner.body:
                        return inner.body
                    if isinstance(node, ast.Assign) and [type(s) for s in inner.body] == [ast.Expr]:
                        node.value = inner.body[0].value  # type: ignore[attr-defined]
        return node

    visit_Assign = visit_Expr


class _WithoutHarmlessMagics(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_magic = getattr(node.func, "attr", "") == "run_line_magic" and node.args
        if is_magic and getattr(node.args[0], "value", None) in _HARMLESS_MAGICS:
            return ast.copy_location(ast.Constant(None), node)
        return self.generic_visit(node)
