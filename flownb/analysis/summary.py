"""A summary of a cell or function: what it stores into, what it calls, and with which names.

A summary does not depend on the caller or on any value, so each code object is summarised once.
Every expression is traced back to the outer names (globals and parameters) that it may reach.
"""

import ast
import inspect
import linecache
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import zip_longest
from types import CodeType
from typing import NamedTuple

from flownb.analysis.paths import ANYTHING, Template, template
from flownb.values import sources

SAME, PART, ELEMENT, MADE, DERIVED = range(5)
"""The object itself; a piece or view of it; an element, via a copy; made by it; made by that."""

_MAX_PARSED_FILES = 64
SQL_WRITE = re.compile(
    r"\s*(insert|update|delete|create|drop|alter|replace|truncate|merge|copy)\s", re.IGNORECASE
)
_UNSTEADY = re.compile(
    r"(^|\.)(now|today|utcnow|uuid[1467]|time\.time(_ns)?|random\.(?!seed)[a-z_]+)$"
)
_CLOCKS = frozenset({"time", "time_ns"})
_TIMERS = re.compile(r"(time|perf_counter|monotonic|process_time)(_ns)?|default_timer")
_READER = re.compile(r"(read|scan)_\w+")
_GIVES_PART = frozenset(
    "get pop popitem popleft setdefault reshape ravel view transpose squeeze swapaxes".split()
)
_GIVES_SELF = frozenset("fit partial_fit set_params asarray asanyarray getattr".split())
_HOLDS_STEPS = frozenset({"Pipeline", "make_pipeline"})  # fitting it fits those very objects
_GIVES_COPY = frozenset(
    "copy dict enumerate filter items iter list reversed set sorted tuple values zip".split()
)
_GIVES_ELEMENT = frozenset("choice max min next".split())


class Link(NamedTuple):
    root: str
    relation: int = SAME
    depth: int = 0  # how many new containers lie around it


Links = frozenset[Link]
NONE: Links = frozenset()


IDENTIFIER = re.compile(r"[^\W\d]\w*")
RECEIVER = -1
"""Stands beside the positions and keywords of a call's arguments for the object that is called."""


@dataclass(slots=True, eq=False)
class Call:
    chain: tuple[str, ...]  # ("np", "random", "seed"), if it is a plain dotted name
    name: str
    receiver: Links
    arguments: dict[int | str, Links]
    texts: dict[int | str, Template]  # each argument, and a method's receiver, read as a path
    discarded: bool


class Use(NamedTuple):
    """One place where an outer name's value, or a part of it, is stored into or handed over."""

    link: Link
    call: Call | None  # None for a store
    place: int | str = RECEIVER


@dataclass(eq=False)
class Summary:
    parameters: tuple[str, ...] = ()
    stores: set[Link] = field(default_factory=set)
    calls: list[Call] = field(default_factory=list)
    imports: dict[str, str] = field(default_factory=dict)  # name → what it stands for
    dynamic_imports: set[str] = field(default_factory=set)  # named in a call
    defines: dict[str, dict[str, "Summary"]] = field(default_factory=dict)  # "" or methods
    derives: dict[str, Links] = field(default_factory=dict)  # the names that it binds
    mentions: set[str] = field(default_factory=set)  # every name that it loads
    quoted: set[str] = field(default_factory=set)  # names inside queries and formulas
    words: set[str] = field(default_factory=set)  # in its text
    strings: set[str] = field(default_factory=set)
    compared: set[str] = field(default_factory=set)  # by `is`, here or in what it defines
    measured: set[str] = field(default_factory=set)  # of those, the ones that `getsizeof` is given
    keywords: set[str] = field(default_factory=set)  # of all its calls
    writes_sql: bool = False  # some text in it is a statement that changes a database
    # The attributes that it names, its calls as "f()", and their arguments as "(x)".
    members: set[str] = field(default_factory=set)
    stored_into: set[tuple[str, ...]] = field(default_factory=set)  # ("a", "b") for `a.b[k] = …`
    stored_through: set[tuple[str, ...]] = field(default_factory=set)  # for `a.b().c = …`
    decorators: set[tuple[str, ...]] = field(default_factory=set)
    entered: list[Call] = field(default_factory=list)  # by a `with`
    clock_uses: int = 0  # of `time.time()`, other than to subtract one reading from another
    readings: set[str] = field(default_factory=set)  # the names that it gives a timer's reading
    body: Sequence[ast.AST] = ()

    @property
    def modules(self) -> list[str]:
        """All that it imports, as dotted names."""
        return [*self.imports.values(), *sorted(self.dynamic_imports)]

    @cached_property
    def uses(self) -> dict[str, list[Use]]:
        found = [Use(link, None) for link in self.stores]
        for call in self.calls:
            found += [Use(link, call) for link in call.receiver if not link.depth]
            for place, links in call.arguments.items():
                found += [Use(link, call, place) for link in links]
        by_root: dict[str, list[Use]] = {}
        for use in found:
            by_root.setdefault(use.link.root, []).append(use)
        return by_root

    @cached_property
    def attributes(self) -> dict[str, set[tuple[str, ...]]]:
        """The attributes that it takes of each name: ("a", "b") for `name.a.b`, () for all."""
        found: dict[str, set[tuple[str, ...]]] = {}
        todo = list(self.body)
        for node in todo:
            if chain := _chain(node):
                found.setdefault(chain[0], set()).add(chain[1:])
            else:
                todo += ast.iter_child_nodes(node)
        return found

    @cached_property
    def returned(self) -> set[str]:
        """The names whose very objects it returns."""
        nodes = (node for part in self.body for node in ast.walk(part))
        return {n.value.id for n in nodes if type(n) is ast.Return and type(n.value) is ast.Name}

    @cached_property
    def hands_on_time(self) -> bool:
        """Whether it does anything with the name `time` other than call it."""
        nodes = [node for part in self.body for node in ast.walk(part)]
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        return any(getattr(node, "id", "") == "time" and node not in called for node in nodes)


def summarize(body: Sequence[ast.AST], parameters: Iterable[str] = ()) -> Summary:
    visitor = _Summarizer(Summary(tuple(parameters), body=body))
    for node in body:
        visitor.visit(node)
    visitor.summary.clock_uses += len(visitor.clocks - visitor.subtracted)
    return visitor.summary


def summary_of(code: CodeType) -> Summary | None:
    """Summarise a function from its source. Returns None if that cannot be found."""
    lines = linecache.getlines(code.co_filename)
    return _from_file(code, code.co_filename) if lines else None


@lru_cache(maxsize=16384)
def _from_file(code: CodeType, filename: str) -> Summary | None:
    # The name is for the cache, as code objects compare equal across files.
    found = _functions_of(filename).get((code.co_name, code.co_firstlineno), [])
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    body = [part for f in found for part in (f.body if isinstance(f.body, list) else [f.body])]
    return summarize(body, code.co_varnames[:count]) if found else None


_Functions = dict[sources.Place, list[sources.Function]]
_parsed: dict[str, tuple[list[str], _Functions]] = {}  # by file, with the lines that were parsed


def _functions_of(filename: str) -> _Functions:
    lines = linecache.getlines(filename)
    if filename not in _parsed or _parsed[filename][0] is not lines:
        if len(_parsed) > _MAX_PARSED_FILES:
            _parsed.clear()
        _parsed[filename] = lines, _functions_in("".join(lines))
    return _parsed[filename][1]


def _functions_in(source: str) -> _Functions:
    try:
        return sources.functions_in(ast.parse(re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", source)))
    except SyntaxError:
        return {}


def _reads_timer(node: ast.expr | None) -> bool:
    if not isinstance(node, ast.Call) or node.args:
        return False
    return any(map(_TIMERS.fullmatch, _chain(node.func)[-1:]))


def _part(links: Links) -> Links:
    return frozenset(
        Link(r, rel, depth - 1) if depth else Link(r, max(rel, PART)) for r, rel, depth in links
    )


def _wrapped(links: Iterable[Link]) -> Links:
    return frozenset(Link(root, relation, min(depth + 1, 3)) for root, relation, depth in links)


def _copied(links: Links) -> Links:
    return frozenset(k if k.depth else Link(k.root, max(k.relation, ELEMENT), 1) for k in links)


class _Summarizer(ast.NodeVisitor):
    """Fills in a summary. Visiting an expression returns its links."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self._texts: dict[str, Template] = {}
        self.clocks: set[str] = set()  # the names that hold a reading of the clock
        self.subtracted: set[str] = set()
        self._maybe = 0
        self._discarded: ast.AST | None = None
        self._called: ast.AST | None = None
        self._elements = NONE  # what a lambda's parameters would be given

    def generic_visit(self, node: ast.AST) -> Links:
        branches = isinstance(node, ast.If | ast.While | ast.Try | ast.Match)
        self._maybe += branches
        links = NONE.union(*[self.visit(child) for child in ast.iter_child_nodes(node)])
        self._maybe -= branches
        if isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict):
            return _wrapped(links)
        if isinstance(node, ast.BinOp):
            if isinstance(node.op, ast.Sub) and all(map(self._is_clock, (node.left, node.right))):
                self.summary.clock_uses -= 2
                self.subtracted.update(getattr(n, "id", "") for n in (node.left, node.right))
            return _copied(links)
        return links if isinstance(node, ast.IfExp | ast.BoolOp | ast.Await) else NONE

    def _is_clock(self, node: ast.expr | None) -> bool:
        if isinstance(node, ast.Call):
            return not _CLOCKS.isdisjoint(_chain(node.func)[-1:])
        return getattr(node, "id", None) in self.clocks

    def visit_Compare(self, node: ast.Compare) -> Links:
        operands = [node.left, *node.comparators]
        links = list(map(self.visit, operands))
        for place, (operator, right) in enumerate(zip(node.ops, node.comparators, strict=True)):
            if isinstance(operator, ast.Is | ast.IsNot) and not isinstance(right, ast.Constant):
                pair = links[place] | links[place + 1]
                self.summary.compared.update(link.root for link in pair if link == Link(link.root))
                self.summary.compared.update([right.id] if isinstance(right, ast.Name) else [])
        return NONE

    def visit_Constant(self, node: ast.Constant) -> Links:
        if isinstance(node.value, str) and len(node.value) < 10_000:
            self.summary.quoted.update(re.findall(r"(?<!\w)@([^\W\d]\w*)", node.value))
            self.summary.words.update(IDENTIFIER.findall(node.value))
            self.summary.strings.add(node.value)
            self.summary.writes_sql |= bool(SQL_WRITE.match(node.value))
            if "~" in node.value:  # a model formula may call the notebook's functions
                self.summary.quoted.update(re.findall(r"([^\W\d]\w*)[(.]", node.value))
        return NONE

    def visit_Name(self, node: ast.Name) -> Links:
        self.summary.mentions.add(node.id)
        self.summary.clock_uses += node.id in self.clocks
        self._handed_on(node)
        return self.summary.derives.get(node.id, frozenset({Link(node.id)}))

    def visit_Attribute(self, node: ast.Attribute | ast.Starred) -> Links:
        self.summary.members.add(getattr(node, "attr", ""))
        self._handed_on(node)
        return _part(self.visit(node.value))

    def _handed_on(self, node: ast.expr) -> None:
        """A function that is named and not called, as in `map(read_csv, …)`, will be called."""
        chain = _chain(node)
        if not chain or node is self._called or not isinstance(getattr(node, "ctx", 0), ast.Load):
            return
        if _READER.fullmatch(chain[-1]) or (chain[1:] and _UNSTEADY.search(".".join(chain))):
            texts: dict[int | str, Template] = {RECEIVER: ()}
            texts |= {0: ANYTHING} if _READER.fullmatch(chain[-1]) else {}
            self.summary.calls.append(Call(chain, chain[-1], NONE, {}, texts, False))
            self.summary.clock_uses += chain[-1] in _CLOCKS

    visit_Starred = visit_Attribute

    def visit_Subscript(self, node: ast.Subscript) -> Links:
        self.visit(node.slice)
        return _part(self.visit(node.value))

    def visit_Expr(self, node: ast.Expr) -> Links:
        self._discarded = node.value.value if isinstance(node.value, ast.Await) else node.value
        self.visit(node.value)
        return NONE

    def _assign(self, target: ast.AST, links: Links, value: ast.expr | None = None) -> None:
        if isinstance(target, ast.Name):
            text = template(value, self._texts)
            if self._is_clock(value):
                self.clocks.add(target.id)
                self.summary.clock_uses -= 1
            if _reads_timer(value):
                self.summary.readings.add(target.id)
            if self._maybe:
                links |= self.summary.derives.get(target.id, {Link(target.id)})
                text = text if self._texts.get(target.id, text) == text else template(None, {})
            self.summary.derives[target.id], self._texts[target.id] = links, text
        elif isinstance(target, ast.Tuple | ast.List):
            values = value.elts if isinstance(value, ast.Tuple) else []
            for element, own in zip_longest(target.elts, values[: len(target.elts)]):
                self._assign(
                    element, _part(links), own if len(values) == len(target.elts) else None
                )
        elif isinstance(target, ast.Starred):
            self._assign(target.value, _wrapped(links))
        else:
            self._store(target, links)

    def _store(self, target: ast.AST, links: Links = NONE) -> None:
        """Note that `x.a[k] = …` changes `x`, and makes it hold the value."""
        holder = self.visit(target.value)  # type: ignore[attr-defined]
        self.visit(target)
        base, chain = target, _chain(target)
        while isinstance(base, ast.Attribute | ast.Subscript):
            base = base.value
            chain = chain or _chain(base)
        self.summary.stored_into.add(chain)
        if isinstance(base, ast.Call):
            self.summary.stored_through.add(_chain(base.func))
        direct = self.visit(base) if isinstance(base, ast.Name) else NONE
        self.summary.stores.update(k for k in holder | direct if not k.depth)
        self._holds(base, links)

    def _holds(self, base: ast.AST, links: Links) -> None:
        if isinstance(base, ast.Name) and links:
            self.summary.derives[base.id] = self.visit(base) | _wrapped(links)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr) -> Links:
        links = self.visit(node.value) if node.value else NONE
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if node.value:
                self._assign(target, links, node.value)
        return links

    visit_AnnAssign = visit_NamedExpr = visit_Assign

    def visit_AugAssign(self, node: ast.AugAssign) -> Links:
        links = _part(self.visit(node.value))
        if isinstance(node.target, ast.Name):
            own = self.visit(node.target)
            self.summary.stores.update(k for k in own if not k.depth and k.relation < MADE)
            self._holds(node.target, links)
            self._texts[node.target.id] = template(None, {})
        else:
            self._store(node.target, links)
        return NONE

    def visit_Delete(self, node: ast.Delete) -> Links:
        for target in node.targets:
            if isinstance(target, ast.Attribute | ast.Subscript):
                self._store(target)
        return NONE

    def visit_For(self, node: ast.For | ast.AsyncFor) -> Links:
        self._assign(node.target, _part(self.visit(node.iter)))
        self._maybe += 1
        for statement in [*node.body, *node.orelse]:
            self.visit(statement)
        self._maybe -= 1
        return NONE

    visit_AsyncFor = visit_For

    def visit_withitem(self, node: ast.withitem) -> Links:
        links = self.visit(node.context_expr)
        if isinstance(node.context_expr, ast.Call):
            self.summary.entered += self.summary.calls[-1:]
        if node.optional_vars:
            self._assign(node.optional_vars, links, node.context_expr)
        return NONE

    def _scoped(self, bindings: Iterable[tuple[ast.AST, ast.AST | None]], *body: ast.AST) -> Links:
        outer = dict(self.summary.derives), dict(self._texts), self._maybe
        self._maybe = 0
        for target, source in bindings:
            self._assign(target, _part(self.visit(source)) if source else self._elements)
        links = NONE.union(*[self.visit(part) for part in body])
        self.summary.derives, self._texts, self._maybe = outer
        return links

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp) -> Links:
        tests = [ast.Assert(test) for loop in node.generators for test in loop.ifs]
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        loops = [(loop.target, loop.iter) for loop in node.generators]
        return _wrapped(self._scoped(loops, *tests, *results))

    visit_SetComp = visit_GeneratorExp = visit_DictComp = visit_ListComp  # type: ignore[assignment]

    def visit_Lambda(self, node: ast.Lambda) -> Links:
        self._scoped([(ast.Name(name), None) for name in _parameters(node.args)], node.body)
        return NONE

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> Links:
        inside = summarize(node.body, _parameters(node.args))
        self.summary.defines[node.name] = {"": inside}
        self.summary.compared |= inside.compared - {*inside.parameters, *inside.derives}
        self._decorate(node)
        for part in node.args.defaults:
            self.visit(part)
        return NONE

    def _decorate(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        for decorator in node.decorator_list:
            function = getattr(decorator, "func", decorator)
            self.summary.decorators.add(_chain(function))
            call = ast.Call(function, [ast.Name(node.name, ast.Load())], [])
            if "register" in "".join(_chain(function)[-1:]):  # it is there to keep the definition
                self.visit(ast.Expr(call))
            elif function is decorator:
                self.visit(call)
            self.visit(decorator)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> Links:
        inside = summarize(node.body)
        methods = {name: found[""] for name, found in inside.defines.items() if "" in found}
        self.summary.defines[node.name] = methods
        self.summary.calls += inside.calls
        self.summary.compared |= inside.compared
        self.summary.words |= inside.words
        self.summary.clock_uses += inside.clock_uses
        self._decorate(node)
        for part in node.bases:
            self.visit(part)
        return NONE

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> Links:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.ImportFrom):
                dotted = f"{node.module}.{alias.name}" if node.module else alias.name
                self.summary.imports[name] = "." * node.level + dotted
            else:
                self.summary.imports[name] = alias.name if alias.asname else name
            self.summary.derives.pop(name, None)
        return NONE

    visit_ImportFrom = visit_Import

    def visit_Call(self, node: ast.Call) -> Links:
        discarded, func = node is self._discarded, node.func
        is_method, self._called = isinstance(func, ast.Attribute), func
        self.summary.clock_uses += self._is_clock(node)
        receiver = self.visit(func.value if isinstance(func, ast.Attribute) else func)
        name = getattr(func, "attr", None) or getattr(func, "id", "")
        self.summary.members.add(f"{name}()")
        given: dict[int | str, ast.expr] = dict(enumerate(node.args))
        given |= {keyword.arg or "**": keyword.value for keyword in node.keywords}
        arguments = {k: self.visit(v) for k, v in given.items() if not isinstance(v, ast.Lambda)}
        self.summary.keywords.update(key for key in given if isinstance(key, str))
        self.summary.members.update(f"({_chain(v)[-1]})" for v in given.values() if _chain(v))
        passed = NONE.union(*arguments.values())
        for key in given.keys() - arguments.keys():
            self._elements = _part(receiver | passed)
            arguments[key] = self.visit(given[key])
        texts = {key: template(value, self._texts) for key, value in given.items()}
        if isinstance(func, ast.Attribute):
            texts[RECEIVER] = template(func.value, self._texts)
            if name == "cache_info":  # which tells a function from a copy, as `is` would
                self.summary.compared.update(link.root for link in receiver)
            if name in ("append", "extend", "insert", "add", "update", "setdefault"):
                self._holds(func.value, passed)
        if name.startswith("getsource"):  # which tells two texts of the same code apart
            self.summary.compared.update(link.root for link in passed)
        if name == "getsizeof":  # which tells a container from its copy
            self.summary.measured.update(link.root for link in passed)
            self.summary.compared |= self.summary.measured
        if name in ("import_module", "__import__") and isinstance(given.get(0), ast.Constant):
            self.summary.dynamic_imports.add(str(getattr(given[0], "value", "")))
        if name in ("sql", "eval", "evaluate") and isinstance(given.get(0), ast.Constant):
            self.summary.quoted.update(IDENTIFIER.findall(ast.unparse(given[0])))
        self.summary.calls.append(Call(_chain(func), name, receiver, arguments, texts, discarded))
        made = frozenset(Link(k.root, MADE if k.relation < MADE else DERIVED) for k in receiver)
        subject = (receiver if is_method and name != "choice" else NONE) | passed
        if name in _GIVES_COPY:
            return _copied(subject)
        if name in _GIVES_PART or name in _GIVES_ELEMENT:
            return made | _part(subject)
        if name in _HOLDS_STEPS:
            return frozenset(Link(k.root, k.relation) for k in passed)
        if name in _GIVES_SELF:
            return receiver if name in ("fit", "partial_fit", "set_params") else made | passed
        return made | _wrapped(passed)


def _parameters(arguments: ast.arguments) -> list[str]:
    named = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
    return [a.arg for a in [*named, arguments.vararg, arguments.kwarg] if a]


def _chain(node: ast.AST) -> tuple[str, ...]:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return (node.id, *reversed(parts)) if isinstance(node, ast.Name) else ()
