"""Which of the notebook's names a cell reads and binds, by Python's own scoping rules."""

import ast
import symtable
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# A lambda or generator that is handed to one of these is finished with when the call returns.
_IMMEDIATE = frozenset(
    "agg aggregate all any apply applymap assign Counter dict extend filter frozenset join list "
    "map max min next pipe reduce rename set sort sort_values sorted sub sum transform tuple "
    "where".split()
)
_ONLY_WRAP = frozenset(
    "cache contextmanager dataclass jit lru_cache njit register singledispatch step task "
    "total_ordering unique wraps".split()
)


@dataclass(slots=True)
class Names:
    reads: dict[str, frozenset[str]] = field(default_factory=dict)  # → what is surely bound by then
    required: set[str] = field(default_factory=set)  # reads that happen whatever the values
    binds: dict[str, None] = field(default_factory=dict)  # on some path, in order of last binding
    sure: set[str] = field(default_factory=set)  # bound on every path
    deletes: set[str] = field(default_factory=set)
    nested: set[str] = field(default_factory=set)  # globals of its inner scopes
    lasting: bool = False  # it makes code that may look names up after the cell has ended
    star: bool = False
    guards: bool = False  # it has an `assert` or `raise` outside any function


def names_of(body: Sequence[ast.stmt]) -> Names:
    walker = _Walker()
    walker.block(body)
    walker.names.sure = walker.bound
    return walker.names


def inner_globals(node: ast.AST) -> tuple[set[str], set[str]]:
    """Return the globals that the scopes inside `node` read, and those that they assign."""
    # Inside a coroutine, so that `await` is legal; the tables below its own are those of `node`.
    source = "\n".join(f" {line}" for line in ast.unparse(node).split("\n"))
    (outer,) = [
        table
        for table in symtable.symtable(f"async def _():\n{source}", "", "exec").get_children()
        if table.get_name() == "_"
    ]
    own = {s.get_name() for s in outer.get_symbols() if s.is_local()}
    reads, writes = set(), set()
    tables = [(table, own) for table in outer.get_children()]
    for table, visible in tables:
        for symbol in table.get_symbols():
            name = symbol.get_name()
            if symbol.is_global() or (symbol.is_free() and name in visible):
                if symbol.is_referenced() or symbol.is_declared_global():
                    reads.add(name)
                if symbol.is_declared_global() and symbol.is_assigned():
                    writes.add(name)
            elif table.get_type() == "class" and symbol.is_referenced():
                reads.add(name)  # `x = x` in a class body reads the global
        inside = visible
        if table.get_type() != "class":
            inside = visible - {s.get_name() for s in table.get_symbols() if s.is_local()}
        tables += [(child, inside) for child in table.get_children()]
    return reads, writes


class _Walker(ast.NodeVisitor):
    """Visits in the order of evaluation, keeping the set of names that are surely bound."""

    def __init__(self) -> None:
        self.names = Names()
        self.bound: set[str] = set()
        self._maybe = 0  # depth inside code that may not run
        self._loop_names: list[set[str]] = []  # the variables of the comprehensions around here
        self._defined: dict[str, tuple[set[str], set[str]]] = {}
        self._immediate: set[ast.AST] = set()

    def block(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node is not None:
                self.visit(node)

    def _branch(self, *nodes: ast.AST | None) -> set[str] | None:
        """Visit code that may not run. Returns what it leaves bound, unless it never gets there."""
        before, self.bound = self.bound, set(self.bound)
        self._maybe += 1
        self.block(nodes)
        self._maybe -= 1
        after, self.bound = self.bound, before
        return None if nodes and isinstance(nodes[-1], ast.Raise) else after

    def _join(self, *ends: set[str] | None) -> None:
        reached = [end for end in ends if end is not None]
        self.bound = set.intersection(*reached) if reached else self.bound

    def _read(self, name: str, *, required: bool = True) -> None:
        if self._loop_names:
            if any(name in names for names in self._loop_names):
                return
            self.names.nested.add(name)
        if name not in self.bound:
            self.names.reads.setdefault(name, frozenset(self.bound))
            if required and not self._maybe and name not in self.names.binds:
                self.names.required.add(name)
        if name in self._defined:
            self._use(*self._defined.pop(name))

    def _use(self, reads: set[str], writes: set[str]) -> None:
        """Code that was only defined so far may now run."""
        for name in sorted(reads):
            self._read(name, required=False)
        self.names.binds |= dict.fromkeys(writes)

    def _bind(self, name: str) -> None:
        self.names.binds.pop(name, None)
        self.names.binds[name] = None
        self.bound.add(name)

    def _unbind(self, name: str) -> None:
        self.names.binds.setdefault(name)
        self.names.deletes.add(name)
        self.bound.discard(name)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self._bind(node.id)
        else:
            self._read(node.id)
            if isinstance(node.ctx, ast.Del):
                self._unbind(node.id)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.block([node.value, *node.targets])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.block([node.value, node.value and node.target])
        self._branch(node.annotation)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._read(node.target.id)
        self.block([node.value, node.target])

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.block([node.value, node.target])
        if self._loop_names:
            self.names.nested.add(node.target.id)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if alias.name == "*":
                self.names.star = True
            else:
                self._bind(alias.asname or alias.name.partition(".")[0])

    visit_ImportFrom = visit_Import

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._join(self._branch(*node.body), self._branch(*node.orelse))

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        self._join(self._branch(node.body), self._branch(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self.visit(node.values[0])
        self._join(self.bound, self._branch(*node.values[1:]))

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        inside = self._branch(node.target, *node.body)
        always = isinstance(node.iter, ast.List | ast.Tuple) and node.iter.elts
        leaves = any(isinstance(n, ast.Break | ast.Continue) for n in ast.walk(node))
        self._join(inside, None if always and not leaves else self.bound)
        self._join(self.bound, self._branch(*node.orelse))

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._join(self.bound, self._branch(*node.body), self._branch(*node.orelse))

    def visit_With(self, node: ast.With | ast.AsyncWith) -> None:
        self.block(node.items)
        if any("suppress" in ast.dump(item.context_expr) for item in node.items):
            self._join(self.bound, self._branch(*node.body))
        else:
            self.block(node.body)

    visit_AsyncWith = visit_With

    def visit_Try(self, node: ast.Try | ast.TryStar) -> None:
        self._join(self._branch(*node.body, *node.orelse), *map(self._handler, node.handlers))
        self.block(node.finalbody)

    visit_TryStar = visit_Try

    def _handler(self, node: ast.ExceptHandler) -> set[str] | None:
        name = ast.Name(node.name, ast.Store()) if node.name else None
        after = self._branch(node.type, name, *node.body)
        if node.name:
            self.names.deletes.add(node.name)
        return after and after - {node.name}

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self._join(self.bound, *[self._branch(c.pattern, c.guard, *c.body) for c in node.cases])

    def visit_MatchAs(self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> None:
        self.generic_visit(node)
        if name := (node.rest if isinstance(node, ast.MatchMapping) else node.name):
            self._bind(name)

    visit_MatchStar = visit_MatchMapping = visit_MatchAs

    def visit_Assert(self, node: ast.Assert | ast.Raise) -> None:
        self.names.guards = True
        self._branch(*ast.iter_child_nodes(node))

    visit_Raise = visit_Assert

    def visit_Call(self, node: ast.Call) -> None:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        lazy_builtin = isinstance(node.func, ast.Name) and name in ("map", "filter")
        if name in _IMMEDIATE and (not lazy_builtin or node in self._immediate):
            self._immediate |= {*node.args, *(keyword.value for keyword in node.keywords)}
        self.generic_visit(node)

    def _comprehension(self, node: ast.ListComp | ast.DictComp | ast.GeneratorExp) -> None:
        self.visit(node.generators[0].iter)
        targets = (n for loop in node.generators for n in ast.walk(loop.target))
        self._loop_names.append({n.id for n in targets if isinstance(n, ast.Name)})
        parts: list[ast.AST] = []
        for loop in node.generators:
            parts += loop.ifs if loop is node.generators[0] else [loop.iter, *loop.ifs]
        self._branch(*parts, *([node.key, node.value] if hasattr(node, "key") else [node.elt]))  # type: ignore[union-attr]
        self._loop_names.pop()
        if isinstance(node, ast.GeneratorExp) and node not in self._immediate:
            self.names.lasting = True

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self.block([*node.args.defaults, *node.args.kw_defaults])
        reads, _ = inner_globals(node)
        reads = reads.difference(*self._loop_names)
        self.names.nested |= reads
        self.names.lasting |= node not in self._immediate
        self._use(reads, set())

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self.block([*node.decorator_list, *node.args.defaults, *node.args.kw_defaults])
        arguments = (a for a in ast.walk(node.args) if isinstance(a, ast.arg))
        self._branch(node.returns, *(argument.annotation for argument in arguments))
        self._define(node)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self.block([*node.decorator_list, *node.bases, *node.keywords])
        self._use(set(names_of(node.body).reads), set())
        self._define(node)

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        reads, writes = inner_globals(node)
        self.names.nested |= reads | writes | {node.name}
        self.names.lasting = True
        self._bind(node.name)
        self._defined[node.name] = (reads, writes)
        called = (getattr(decorator, "func", decorator) for decorator in node.decorator_list)
        if not {getattr(c, "attr", None) or getattr(c, "id", "") for c in called} <= _ONLY_WRAP:
            self._read(node.name, required=False)  # a decorator may call it at once

    def generic_visit(self, node: ast.AST) -> None:
        if isinstance(node, _COMPREHENSIONS):
            self._comprehension(node)  # type: ignore[arg-type]
        else:
            super().generic_visit(node)
