"""Judges what code may do, from its actions and from what is known of its variables.

The user's own functions and classes are followed, wherever they are met. The judgement is
generous, because hashing afterwards cannot see a change that is made and undone.
"""

import builtins
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any

from flownb.analysis import habits, paths
from flownb.analysis.actions import MADE, PART, SAME, Actions, Call, Link, function_actions
from flownb.analysis.conduct import (
    Conduct,
    Text,
    changes_first_argument,
    library_call,
    method_changes,
    systems_of,
    touch_outside,
    use_files,
)
from flownb.values import bytecode, libraries
from flownb.values.info import NOTHING, UNKNOWN, Known, know

Paths = Iterable[tuple[str, ...]]
WHOLE: Paths = ((),)
DEEPEST = 40  # calls followed within calls
MOST_VISITS = 2000  # after these, a function is read only once, and may change all it is given


@dataclass(frozen=True, slots=True, eq=False)
class _Ref:
    name: str  # as the judged code knows it; empty for what it cannot name
    known: Known
    relation: int


@dataclass(slots=True)
class _Scope:
    actions: Actions
    space: dict[str, Any] | None  # None for the notebook's own
    given: dict[str, list[_Ref]]
    discarded: bool = False


def judge(
    actions: Actions,
    names: Iterable[str],
    lookup: Callable[[str], Known],
    namespace: dict[str, Any] | None,
) -> Conduct:
    """Judge a cell that reads `names`. `lookup` tells of the names in `namespace`."""
    judge = _Judge(lookup, namespace)
    scope = _Scope(actions, None, {})
    for name in names:
        judge.meet(_Ref(name, lookup(name), SAME), actions.paths_from(name) or WHOLE)
    judge.walk(scope)
    return judge.conduct


def judge_call(fn: object, arguments: dict[int | str, tuple[str, Known]]) -> Conduct:
    """Judge a call of `fn`, whose arguments are given by position or keyword, with their names."""
    judge = _Judge(lambda name: UNKNOWN, None)
    refs = {key: [_Ref(name, known, SAME)] for key, (name, known) in arguments.items()}
    for ref in [_Ref("", know(fn), SAME), *(one for (one,) in refs.values())]:
        judge.meet(ref)
    if not judge.enter(fn, refs, _Scope(Actions(), None, {})):
        judge.change((one for (one,) in refs.values()), sure=False)
    return judge.conduct


class _Judge:
    def __init__(self, lookup: Callable[[str], Known], namespace: dict[str, Any] | None) -> None:
        self.conduct = Conduct()
        self._lookup = lookup
        self._namespace = namespace
        self._seen: set[object] = set()
        self._cached: set[FunctionType] = set()  # being judged on their own
        self._foreign: dict[tuple[int, str], Known] = {}
        self._methods: dict[str, list[Any]] = {}
        self._depth = 0

    def meet(self, ref: _Ref, paths: Paths = WHOLE) -> None:
        """A value is within reach: so is everything that its code does. Of a local module, only
        the parts at the end of these `paths` are."""
        known, conduct = ref.known, self.conduct
        conduct.libraries |= known.libraries
        if known.kind == "module" and getattr(known.value, "__name__", "") == "__main__":
            conduct.unreadable = "__main__"
            return
        if known.imported:
            self._import(known.imported, paths)
        conduct.bound = conduct.bound or known.traits.get("bound", "")
        if "iterator" in known.traits or "figure" in known.traits:
            self.change([ref], sure=True)
        conduct.draws |= "figure" in known.traits
        if "cache" in known.traits:
            self._meet_cache(ref)
        for system in systems_of(known):
            conduct.uses[system] = conduct.uses.get(system, False) or system == "a queue"
        members = [(name, found) for name, found in (known.defined or {}).items()]
        for definition in known.definitions:
            if isinstance(definition, type):
                members += [(n, getattr(m, "__func__", m)) for n, m in vars(definition).items()]
            members.append(("", definition))
        self._reach(members, ref)
        if isinstance(known.value, ModuleType) and libraries.is_local(known.value.__name__):
            for path in paths:
                self._meet_member(known.value, path)

    def _meet_member(self, module: ModuleType, path: tuple[str, ...]) -> None:
        space = vars(module)
        if (id(module), path) in self._seen:
            return
        self._seen.add((id(module), path))
        if path and path[0] in space:
            member = self._global(path[0], _Scope(Actions(), space, {}), SAME)
            self.meet(member, [path[1:]])
        else:
            members = [("", member) for member in list(space.values())]
            self._reach(members, _Ref("", UNKNOWN, SAME))

    def _meet_cache(self, ref: _Ref) -> None:
        """A call that a cache answers opens no file, so no event tells what it rests on."""
        for function in ref.known.definitions:
            if isinstance(function, FunctionType) and function not in self._cached:
                alone = _Judge(self._lookup, self._namespace)
                alone._cached = self._cached | {function}
                alone.enter(function, {}, _Scope(Actions(), None, {}))
                self.conduct.cached |= {path for how, path in alone.conduct.files if how == "read"}

    def _reach(self, members: list[tuple[str, Any]], owner: _Ref) -> None:
        code = [(name, m) for name, m in members if isinstance(m, FunctionType | Actions)]
        for name, member in code:
            if name and not any(member is other for other in self._methods.get(name, ())):
                self._methods.setdefault(name, []).append(member)
        for name, member in code:
            # Python calls the special methods unasked, with the object as their first argument.
            implicit = name.startswith("__") and name not in (
                "__init__",
                "__post_init__",
                "__new__",
            )
            given = {0: [owner]} if implicit and name not in _ONLY_BY_STATEMENT else {}
            self.enter(member, given, _Scope(Actions(), None, {}), owner)  # type: ignore[arg-type]

    def enter(
        self, fn: Any, given: dict[int | str, list[_Ref]], caller: _Scope, owner: _Ref | None = None
    ) -> bool:
        """Follow a call into the user's own code. False if there is none that can be read."""
        space, actions = caller.space, fn
        if len(self._seen) > MOST_VISITS and id(fn) in self._seen:
            return False
        if isinstance(fn, FunctionType):
            if "__file__" in fn.__globals__ and not libraries.is_local(
                fn.__globals__.get("__name__")
            ):
                return False
            space = None if fn.__globals__ is self._namespace else fn.__globals__
            actions = function_actions(fn.__code__)
        elif not isinstance(fn, Actions):
            return False
        passed = frozenset((k, r.name, r.relation) for k, refs in given.items() for r in refs)
        visit = (id(fn), passed, caller.discarded)
        if visit in self._seen or self._depth > DEEPEST:
            return actions is not None
        self._seen |= {visit, id(fn)}
        self._depth += 1
        scope = _Scope(actions or Actions(), space, {}, caller.discarded)
        parameters = scope.actions.parameters
        for key, refs in given.items():
            in_range = isinstance(key, int) and key < len(parameters)
            named = parameters[key] if in_range else key if key in parameters else None  # type: ignore[index]
            for name in [named] if named else parameters[-2:]:  # else *args or **kwargs has it
                scope.given.setdefault(str(name), []).extend(refs)
        if isinstance(fn, FunctionType):
            code = bytecode.read(fn.__code__)
            reads: Iterable[str] = code.reads
            if space is None:
                self.conduct.binds.update(code.writes)
            else:
                self.conduct.changes |= {
                    f"<{space.get('__name__')}.{n}>": True for n in code.writes
                }
            # What it keeps between calls belongs to the variable that holds it.
            for name in fn.__code__.co_freevars:
                scope.given[name] = [_Ref(owner.name, UNKNOWN, MADE)] if owner else []
        else:
            reads = scope.actions.mentions - scope.actions.derives.keys() - {*parameters}
        for name in reads:
            if not (isinstance(fn, Actions) and name in caller.actions.defines | caller.given):
                self.meet(self._global(name, scope, SAME), scope.actions.paths_from(name) or WHOLE)
        self.walk(scope)
        self._depth -= 1
        return actions is not None

    def _global(self, name: str, scope: _Scope, relation: int) -> _Ref:
        if name in scope.actions.imports:
            return _Ref("", _imported(_absolute(scope.actions.imports[name], scope)), relation)
        if scope.space is None:
            if self._depth:
                self.conduct.through.add(name)
            return _Ref(name, self._lookup(name), relation)
        if (
            name in scope.space
            and self._lookup(name).value is scope.space[name]
            and self._lookup(name).kind in ("flat", "data", "object", "frame", "array")
        ):
            self.conduct.through.add(name)
            return _Ref(name, self._lookup(name), relation)
        key = (id(scope.space), name)
        if key not in self._foreign:
            self._foreign[key] = know(scope.space[name]) if name in scope.space else UNKNOWN
        return _Ref(f"<{scope.space.get('__name__')}.{name}>", self._foreign[key], relation)

    def _refs(self, links: Iterable[Link], scope: _Scope, *, inside: bool = False) -> list[_Ref]:
        refs = []
        for root, relation, depth in links:
            if depth and not inside:
                continue
            if root in scope.actions.parameters or root in scope.given:
                given = scope.given.get(root, ())
                refs += [_Ref(r.name, r.known, max(r.relation, relation)) for r in given]
            elif root not in scope.actions.defines:
                refs.append(self._global(root, scope, relation))
        # Repeats would multiply with each call that passes them on.
        return list({(r.name or id(r.known), r.relation): r for r in refs}.values())

    def walk(self, scope: _Scope) -> None:
        actions = scope.actions
        for name, imported in actions.imports.items():
            used = actions.paths_from(name) if name.isidentifier() else WHOLE
            self._import(_absolute(imported, scope), used)
        own = sys.modules.get(scope.space.get("__name__", "")) if scope.space else None
        if own and "__file__" in vars(own) and actions.mentions & {"globals", "eval", "sys"}:
            self._meet_member(own, ())  # it may reach any name
        for name, members in actions.defines.items():
            if name in actions.mentions:
                for method, member in members.items():
                    self._methods.setdefault(method, []).append(member)
                    self.enter(member, {}, scope)
        for ref in self._refs(actions.stores, scope):
            if ref.relation >= MADE:
                self.change([ref], sure=False)
            elif ref.known.kind == "module" or ref.known.imported or _is_settings(ref.known.value):
                self.conduct.setting = ref.name or ref.known.imported
            elif ref.known.kind == "definition" and not ref.known.definitions:  # a library's class
                self.conduct.setting = ref.name
            elif habits.ONLY_SHOWS.search(ref.known.traits.get("signal", "")):
                continue
            elif ref.known.kind in ("client", "signal") and ref.name and ref.relation == SAME:
                self.conduct.changes[ref.name] = True
            else:
                self.change([ref], sure=ref.relation == SAME)
        for call in actions.calls:
            self._call(call, scope)
        self.conduct.draws |= actions.plots
        if actions.writes_sql and "a database" in self.conduct.uses:
            self.conduct.uses["a database"] = True

    def _import(self, dotted: str, paths: Paths) -> None:
        top, *inner = dotted.split(".")
        if top == "__main__":
            self.conduct.unreadable = top
        elif not libraries.is_local(top):
            self.conduct.libraries.add(top)
        elif top in sys.modules:
            for path in paths:
                self._meet_member(sys.modules[top], (*inner, *path))

    def change(self, refs: Iterable[_Ref], *, sure: bool) -> None:
        for ref in refs:
            kind, relation = ref.known.kind, ref.relation
            if not ref.name or kind in ("fixed", "module", "signal", "client"):
                continue
            reaches = SAME if kind in ("frame", "flat") else PART if kind == "array" else MADE - 1
            if "cache" in ref.known.traits:  # it keeps what it makes
                reaches = MADE
            if relation <= reaches:
                self.conduct.changes[ref.name] = self.conduct.changes.get(ref.name, False) or sure

    def _call(self, call: Call, scope: _Scope) -> None:
        callee, dotted = self._resolve(call, scope)
        receivers = self._refs(call.receiver, scope)
        arguments = {
            k: self._refs(links, scope, inside=True) for k, links in call.arguments.items()
        }
        everything = [ref for refs in arguments.values() for ref in refs]
        discarded = (call.discarded or scope.discarded) and call.name not in habits.HARMLESS
        inner = _Scope(scope.actions, scope.space, scope.given, discarded)

        def text(key: int | str) -> str | None:
            def value_of(name: str) -> object:
                refs = self._refs([Link(name)], scope)
                return refs[0].known.value if len(refs) == 1 and not refs[0].relation else None

            return paths.fill(call.texts[key], value_of) if key in call.texts else None

        if callee is not None:
            if not self._enter_callee(callee, arguments, inner):
                self.change(everything, sure=False)
            return
        if dotted:
            library_call(self.conduct, dotted, call, scope.actions, text)
            sends = habits.OUTSIDE_READ.fullmatch(call.name) or habits.OUTSIDE_WRITE.fullmatch(
                call.name
            )
            if (
                not libraries.is_self_contained(dotted.partition(".")[0])
                and call.discarded
                and not sends
            ):
                self.change(everything, sure=False)
        else:
            self._method_call(call, receivers, arguments, inner, text)
        if changes_first_argument(call, dotted):
            self.change(self._refs(call.arguments.get(0, ()), scope), sure=False)
        self.change(arguments.get("out", ()), sure=True)
        if habits.MAY_DRAW.fullmatch(call.name) and "random_state" not in scope.actions.keywords:
            self.conduct.may_draw = True
        # A function that is handed to a library will be called, perhaps on what comes with it.
        others = [_Ref(r.name, r.known, max(r.relation, PART)) for r in receivers + everything]
        for ref in everything:
            if isinstance(handed := ref.known.value, FunctionType):
                given: dict[int | str, list[_Ref]] = {0: receivers + others}
                if call.name in habits.PASSES_ARGUMENTS_ON:
                    data = [other for other in everything if other is not ref]
                    given = dict.fromkeys(range(handed.__code__.co_argcount or 1), data)
                self.enter(handed, given, inner)
        self.conduct.spawns |= call.name in habits.SPAWNS
        values = [ref.known for ref in receivers + everything]
        touch_outside(self.conduct, call, dotted, values, discarded, text)

    def _resolve(self, call: Call, scope: _Scope) -> tuple[Any, str]:
        """The user's own code that is called, or else the dotted name of a library's."""
        head, *rest = call.chain or ("",)
        actions = scope.actions
        if head in actions.defines and not rest:
            return actions.defines[head], ""
        if not head or head in actions.derives or head in actions.parameters:
            return None, ""
        known = self._global(head, scope, SAME).known
        value = known.value
        if known.defined is not None and not rest:
            return known.defined, ""
        if known.imported:
            top, *rest = [*known.imported.split("."), *rest]
            if not libraries.is_local(top):
                return None, ".".join([top, *rest])
            value = sys.modules.get(top, NOTHING)
        while rest and isinstance(value, ModuleType) and libraries.is_local(value.__name__):
            value = vars(value).get(rest.pop(0), NOTHING)
        if isinstance(value, ModuleType):
            return None, ".".join([value.__name__, *rest])
        if value is NOTHING:
            return None, f"builtins.{head}" if hasattr(builtins, head) and not rest else ""
        if not callable(value) or (rest and not isinstance(value, type)):
            return None, ""
        owner = getattr(value, "__self__", None)
        module = getattr(value, "__module__", None) or type(owner or value).__module__
        if libraries.is_local(module):
            return (
                (None, "")
                if rest or (known.kind != "definition" and known.kind != "module")
                else (value, "")
            )
        return None, ".".join([module.lstrip("_"), getattr(value, "__name__", ""), *rest])

    def _enter_callee(self, callee: Any, given: dict[int | str, list[_Ref]], scope: _Scope) -> bool:
        if isinstance(callee, dict) and "" in callee:
            return self.enter(callee[""], given, scope)
        if isinstance(callee, dict | type):
            make = callee.get("__init__") if isinstance(callee, dict) else callee.__init__  # type: ignore[misc]
            self.enter(make, _after_self([], given), scope)
            return True
        return self.enter(getattr(callee, "__wrapped__", callee), given, scope)

    def _method_call(
        self,
        call: Call,
        receivers: list[_Ref],
        arguments: dict[int | str, list[_Ref]],
        scope: _Scope,
        text: Text,
    ) -> None:
        name, is_method = call.name, -1 in call.texts
        own = self._methods.get(name if is_method else "__call__", [])
        given = _after_self(receivers, arguments)
        read = [self.enter(method, given, scope) for method in own[:]]
        if not is_method and not read:  # a function that is held in a variable or a container
            self.change((r for refs in arguments.values() for r in refs), sure=False)
            self.change((r for r in receivers if r.relation), sure=False)  # a bound method, perhaps
        for ref in receivers:
            kind = ref.known.kind
            configures = len(call.chain) > 2 and name in habits.CHANGES_CONTAINER
            alters = configures or name == "close" or (name == "submit" and call.discarded)
            if kind == "client" and ref.name in call.chain[:1] and alters:
                self.conduct.changes[ref.name] = True
            if kind == "signal" and name in ("is_set", "clear", "locked"):
                self.conduct.asks = f"{ref.name}.{name}"
            is_followed = bool(read) and all(read) and ref.relation == SAME
            if method_changes(ref.known, name, text, is_followed):
                self.change([ref], sure=kind in ("frame", "array", "flat") and ref.relation == SAME)
        if name in ("cache_info", "cache_clear"):
            self.conduct.asks = name
        self.conduct.draws |= bool(habits.DRAWS.fullmatch(name))
        if name in ("query", "eval"):
            self.conduct.through.update(re.findall(r"@(\w+)", text(0) or ""))
        use_files(self.conduct, name, "", text)


_ONLY_BY_STATEMENT = ("__setitem__", "__delitem__", "__setattr__", "__iadd__", "__call__")


@lru_cache(maxsize=1024)
def _imported(dotted: str) -> Known:
    return Known("module", imported=dotted)


def _absolute(dotted: str, scope: _Scope) -> str:
    package = (scope.space or {}).get("__package__")
    return resolve_name(dotted, package) if package and dotted.startswith(".") else dotted


def _after_self(
    receivers: list[_Ref], arguments: dict[int | str, list[_Ref]]
) -> dict[int | str, list[_Ref]]:
    return {0: receivers, **{k + 1 if isinstance(k, int) else k: v for k, v in arguments.items()}}


def _is_settings(value: object) -> bool:
    return type(value).__name__ in ("RcParams", "_Environ", "_WatchedEnviron", "DictWrapper")
