"""A cell's code: parsed once, analysed, and compiled to run in a namespace of its own."""

import __future__

import ast
import linecache
import re
import sys
from collections.abc import Collection
from functools import cached_property
from inspect import CO_COROUTINE
from types import CodeType

from flownb.analysis.scopes import Names, inner_globals, names_of
from flownb.analysis.summary import Summary, summarize
from flownb.cells import magics
from flownb.engine.reasons import Code
from flownb.values.digests import as_details, digest_of

LAST, ITEM = "__flownb_last__", "__flownb_item__"
_SCRIPT_MAGICS = {"!", "bash", "cmd", "script", "sh", "sx", "system"}
_CACHE = re.compile(r"(\w+\.)?(lru_)?cache\b")
_HISTORY = re.compile(r"In|Out|_{2,3}|_i{1,3}|_i?\d+|_[iod]h")


class Source:
    def __init__(self, text: str, body: list[ast.stmt], filename: str = "", flags: int = 0) -> None:
        self.text = text  # as the user wrote it
        self.body = body
        self.filename = filename
        self.flags = flags  # the `__future__` imports in force
        self._untimed = self._inlined = named = body
        self.summary: Summary = summarize(body)
        if "get_ipython" in self.summary.mentions:
            self._untimed, self._inlined = magics.untimed(body), magics.inlined(body)
            named = magics.analysed(body, stand_ins=False)
            self.summary = summarize(magics.analysed(body, stand_ins=True))
        self.names: Names = names_of(named)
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
        code = digest_of([ast.dump(statement) for statement in self.body], self.shows_value)
        is_postponed = self.flags & __future__.annotations.compiler_flag and not self.futures
        return code + as_details("annotations") if is_postponed else code

    @property
    def futures(self) -> list[ast.stmt]:
        return [s for s in self.body if getattr(s, "module", "") == "__future__"]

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

    @cached_property
    def cached(self) -> dict[str, set[str]]:
        """The functions that it defines with a cache, and the other globals that each reads."""
        functions = (s for s in self.body if isinstance(s, ast.FunctionDef))
        return {
            function.name: inner_globals(function)[0] - {function.name}
            for function in functions
            if any(_CACHE.match(ast.unparse(each)) for each in function.decorator_list)
        }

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
    def first_line(self) -> str:
        line = self.text.strip().partition("\n")[0]
        return line if len(line) <= 40 else f"{line[:39]}…"

    @property
    def without_known_magics(self) -> str:
        """Its code without comments, and without the magics that a task can do for itself."""
        has_magics = self._inlined is not self.body
        return ast.unparse(
            ast.Module(magics.inlined(self.body, bare=True) if has_magics else self.body, [])
        )

    @property
    def uses_anything(self) -> bool:
        return bool(self.names.reads or self.summary.calls or self.summary.modules)

    @property
    def only_defines(self) -> bool:
        return all(
            isinstance(statement, ast.FunctionDef | ast.ClassDef)
            or isinstance(getattr(statement, "value", None), ast.Constant | ast.Name)
            for statement in self.body
        )

    @cached_property
    def bases(self) -> list[str]:
        """The variables above from which its classes derive."""
        classes = (s for s in self.body if isinstance(s, ast.ClassDef))
        named = (ast.unparse(base).partition(".")[0] for kind in classes for base in kind.bases)
        return [name for name in named if name in self.names.reads]

    @cached_property
    def packages(self) -> set[str]:
        """The top-level modules that it or its functions import."""
        return {module.partition(".")[0] for module in self.modules} - {""}

    @cached_property
    def modules(self) -> list[str]:
        functions = (f for methods in self.summary.defines.values() for f in methods.values())
        return [module for summary in (self.summary, *functions) for module in summary.modules]

    @property
    def star_imported(self) -> set[str]:
        """The names that its `import *` statements have bound, once they have run."""
        imports = (s for s in self.body if isinstance(s, ast.ImportFrom) and s.names[0].name == "*")
        modules = filter(None, (sys.modules.get(statement.module or "") for statement in imports))
        return {
            name
            for module in modules
            for name in getattr(module, "__all__", [n for n in vars(module) if n[0] != "_"])
        }

    @property
    def runs_programs(self) -> bool:
        summary = self.summary
        is_shell = not summary.members.isdisjoint(("system()", "getoutput()", "popen()"))
        is_script = "get_ipython" in summary.mentions and summary.strings & _SCRIPT_MAGICS
        return bool(is_shell or is_script or "subprocess" in summary.mentions) and (
            "%flow" not in self.text
        )

    @property
    def sees_freeing(self) -> bool:
        is_imported = any(name.startswith("weakref") for name in self.summary.imports.values())
        return is_imported or any("__del__" in methods for methods in self.summary.defines.values())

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
            body = list(map(_sparing_import, _keeping_last(self._inlined)))
            if key:
                body.insert(len(self.futures), ast.Global(sorted(key)))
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


def _sparing_import(statement: ast.stmt) -> ast.stmt:
    """Keep the garbage collector out of a statement that has a library to load."""
    match statement:
        case ast.Import(names):
            modules = {name.name for name in names}
        case ast.ImportFrom(str(module)) if module != "__future__":
            modules = {module}
        case ast.Expr(
            ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant("matplotlib"), _])
        ):
            modules = {"matplotlib.pyplot"}
        case _:
            return statement
    if sys.modules.keys() >= modules:
        return statement
    call = "__import__('flownb.tracing.tracer').tracing.tracer.loading_library()"
    sparing = ast.parse(call, mode="eval").body
    for node in ast.walk(sparing):
        ast.copy_location(node, statement)
    return ast.copy_location(ast.With([ast.withitem(sparing)], [statement]), statement)


def _keeping_last(body: list[ast.stmt]) -> list[ast.stmt]:
    last = body[-1] if body else None
    if isinstance(last, ast.Expr):
        last = ast.copy_location(ast.Assign([ast.Name(LAST, ast.Store())], last.value), last)
    elif isinstance(last, ast.With) and magics.is_timer(last):
        last = ast.copy_location(ast.With(last.items, _keeping_last(last.body)), last)
    return [*body[:-1], last] if last else []
