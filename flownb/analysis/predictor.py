"""Predicts what code may do, from its summary and from what is known of its variables.

There are three passes, and none visits anything twice, so the time is linear in the code:

1. find the user's own functions that are within reach;
2. add what each of their calls does by itself;
3. follow each variable through the summaries, to the places that may change it.
"""

import builtins
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from importlib.util import resolve_name
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from flownb.adapters import NAMES, adapter
from flownb.adapters.base import CallSite
from flownb.analysis import effects, paths, unknown
from flownb.analysis.effects import ArgumentText, Prediction
from flownb.analysis.summary import (
    IDENTIFIER,
    MADE,
    PART,
    RECEIVER,
    SAME,
    Call,
    Summary,
    Use,
    summary_of,
)
from flownb.engine.access import (
    DATABASE,
    NUMPY_RANDOM,
    QUEUE,
    RANDOM,
    Kind,
    Resource,
    of_kind,
    variable,
)
from flownb.engine.reasons import Code
from flownb.values import bytecode, held, libraries
from flownb.values.info import NOTHING, UNKNOWN, ValueInfo, acts_as, describe, is_fixed
from flownb.values.pickling import ATOMS, CachedFunction

Lookup = Callable[[str], ValueInfo]
Arguments = Mapping[int | str, tuple[str, ValueInfo]]
"""By position or keyword: the name of the input, and what is known of its value."""

_WHOLE: Iterable[tuple[str, ...]] = ((),)
# Python calls the other special methods unasked, with the object as their first argument.
_EXPLICIT = frozenset(
    "__init__ __post_init__ __new__ __setitem__ __delitem__ __setattr__ __iadd__ __call__".split()
)


class _Ref(NamedTuple):
    """A variable's value, or something that is related to it."""

    resource: Resource | None
    info: ValueInfo
    relation: int = SAME

    def related(self, relation: int) -> "_Ref":
        return self._replace(relation=relation) if relation > self.relation else self


@dataclass(eq=False)
class _Scope:
    summary: Summary
    space: dict[str, Any] | None  # its globals, or None for the notebook's
    has_source: bool = True
    closure: tuple[str, ...] = ()
    imports: Mapping[str, str] = field(default_factory=dict)  # of the scopes around it
    nested: list["_Scope"] = field(default_factory=list)
    is_setter: bool = False  # it assigns a global of its module
    discarded: bool = False  # some caller throws its result away, so it is called for an effect


@dataclass(slots=True)
class _Site:
    """What a call goes to: the user's function or class, a library's, or else a method."""

    callee: _Scope | None = None
    is_class: bool = False
    dotted: str = ""
    callbacks: list[_Scope] = field(default_factory=list)  # the user's, handed to a library


def predict_cell(
    prediction: Prediction,
    summary: Summary,
    names: Iterable[str],
    lookup: Lookup,
    namespace: dict[str, Any],
) -> None:
    """Fill in the prediction for a cell that reads `names`. `lookup` tells of `namespace`."""
    predictor = _Predictor(prediction, lookup, namespace)
    predictor.cell = predictor.scope_of(summary, None)
    for name in names:
        predictor.meet(_Ref(variable(name), lookup(name)), summary.attributes.get(name, _WHOLE))
    predictor.run()


def predict_call(fn: object, arguments: Arguments) -> Prediction:
    predictor = _Predictor(Prediction(), lambda name: UNKNOWN, None)
    predictor.meet(_Ref(None, describe(fn)))
    scope = predictor.scope_of(fn, None)
    for place, (name, info) in arguments.items():
        predictor.meet(ref := _Ref(variable(name), info))
        predictor.pass_to(scope, place, ref)
    predictor.run()
    return predictor.prediction


class _Predictor:
    def __init__(
        self, prediction: Prediction, lookup: Lookup, namespace: dict[str, Any] | None
    ) -> None:
        self.prediction, self._access = prediction, prediction.access
        self._lookup, self._namespace = lookup, namespace
        self.cell: _Scope | None = None
        self._scopes: dict[int, _Scope] = {}  # by the identity of a function or summary
        self._unread: list[tuple[_Scope, Any]] = []
        self._methods: dict[str, dict[_Scope, None]] = {}  # the user's, of any class, by name
        self._sites: dict[Call, _Site] = {}
        self._globals: dict[tuple[int, str], ValueInfo] = {}
        self._returned: set[Resource] = set()  # the modules' data that functions hand out
        self._has_client = False
        self._cached: list[Any] = []
        self._flows: list[tuple[_Scope, str, _Ref]] = []
        self._seen: set[tuple[object, ...]] = set()

    def run(self) -> None:
        self._find_functions()
        self._add_calls()
        for scope, name, ref in self._flows:  # grows
            self._follow(scope, name, ref)
        if self._cached:
            # A call that a cache answers opens no file, so no event tells what it rests on.
            alone = _Predictor(Prediction(), self._lookup, self._namespace)
            for function in self._cached:
                alone.scope_of(function, None)
            alone._find_functions()
            alone._add_calls()
            self.prediction.cached_files = {f.name for f in of_kind(Kind.FILE, alone._access.reads)}
            if not alone.prediction.members.isdisjoint(("environ", "getenv()")):
                named = (w for w in self.prediction.words if w.isupper() or w in os.environ)
                self.prediction.cached_environ = set(named)

    def _is_new(self, *key: object) -> bool:
        size = len(self._seen)
        self._seen.add(key)
        return len(self._seen) > size

    # Pass 1.

    def scope_of(self, code: object, space: dict[str, Any] | None) -> _Scope | None:
        """Return the scope of the user's function or of a summary, and have it read."""
        if id(code) in self._scopes:
            return self._scopes[id(code)]
        if isinstance(code, Summary):
            scope = _Scope(code, space)
        elif isinstance(code, FunctionType) and _is_the_users(code):
            summary = summary_of(code.__code__)
            space = None if code.__globals__ is self._namespace else code.__globals__
            scope = _Scope(summary or Summary(), space, bool(summary), code.__code__.co_freevars)
        else:
            return None
        self._scopes[id(code)] = scope
        self._unread.append((scope, code))
        return scope

    def meet(self, ref: _Ref, attributes: Iterable[tuple[str, ...]] = _WHOLE) -> None:
        """Bring a value within reach. Of a local module, only these attributes are."""
        info, prediction = ref.info, self.prediction
        if info.kind == "module" and getattr(info.value, "__name__", "") == "__main__":
            prediction.opaque = "__main__"
        elif info.kind == "signal" and libraries.is_a(type(info.value), libraries.SHELL):
            prediction.opaque = "get_ipython"
        elif info.imported:
            self._import(info.imported, attributes)
        elif isinstance(info.value, ModuleType) and libraries.is_local(info.value.__name__):
            for path in attributes:
                self._meet_attribute(info.value, path)
        if info is UNKNOWN or not self._is_new(ref.resource or id(info)):
            return
        prediction.libraries |= info.libraries
        prediction.thread_bound = prediction.thread_bound or info.traits.get("bound", "")
        prediction.plots |= "figure" in info.traits
        self._has_client |= "client" in info.traits
        if "iterator" in info.traits or "figure" in info.traits:
            self._change(ref, sure=True)
        if "generator" in info.traits and info.kind != "definition":  # a call shows those
            self._access.may_write.add(
                RANDOM if info.traits["generator"] == "Random" else NUMPY_RANDOM
            )
        if "cache" in info.traits:
            self._cached += info.definitions
            if isinstance(info.value, CachedFunction):
                prediction.caches.append(info.value)
        for service in effects.services_behind(info):
            (self._access.writes if service == QUEUE else self._access.reads).add(service)
        for library in libraries.unknown_among(info.libraries):  # its objects heed its options
            self._access.reads.add(Resource(Kind.SERVICE, library))
        members = list((info.defined or {}).items())
        for definition in info.definitions:
            if isinstance(definition, type):
                members += [(n, _unbound(m)) for n, m in vars(definition).items()]
            members.append(("", definition))
        for name, member in members:
            if scope := self._add_member(name, member, None):
                if name.startswith("__") and name not in _EXPLICIT:
                    self.pass_to(scope, 0, ref)
                # What a function keeps between calls belongs to the variable that holds it.
                kept = _Ref(ref.resource, UNKNOWN, MADE)
                self._flows += [(scope, free, kept) for free in scope.closure]

    def _add_member(self, name: str, member: object, space: dict[str, Any] | None) -> _Scope | None:
        scope = self.scope_of(member, space)
        if scope and name:
            self._methods.setdefault(name, {})[scope] = None
        return scope

    def _meet_attribute(self, module: ModuleType, path: tuple[str, ...]) -> None:
        space = vars(module)
        if not self._is_new(id(module), path):
            return
        if path and path[0] in space:
            self.meet(self._global(path[0], _Scope(Summary(), space)), [path[1:]])
        else:
            for member in list(space.values()):
                self.scope_of(member, None)

    def _import(self, dotted: str, attributes: Iterable[tuple[str, ...]]) -> None:
        top, *inner = dotted.split(".")
        if top == "__main__":
            self.prediction.opaque = top
        elif not libraries.is_local(top):
            self.prediction.libraries.add(top)
        elif top in sys.modules:
            for path in attributes:
                self._meet_attribute(sys.modules[top], (*inner, *path))

    def _find_functions(self) -> None:
        for scope, code in self._unread:  # grows
            summary, space = scope.summary, scope.space
            reads: Iterable[str] = ()
            if isinstance(code, FunctionType):
                loaded = bytecode.read(code.__code__)
                reads = loaded.reads
                self.prediction.iterated |= loaded.iterated
                if space is None:
                    self.prediction.globals_bound.update(loaded.writes)
                else:
                    self._access.writes.update(_global_of(space, name) for name in loaded.writes)
                    scope.is_setter = bool(loaded.writes)
                    given = (n for n in summary.returned if n in reads and n in space)
                    mutable = (n for n in given if not is_fixed(space[n]) or n in loaded.writes)
                    self._returned.update(_global_of(space, name) for name in mutable)
            elif scope is not self.cell:
                reads = summary.mentions - {*summary.derives, *summary.parameters, *scope.closure}
            for name in reads:
                self.meet(self._global(name, scope), summary.attributes.get(name, _WHOLE))
            if "time" in reads or "time" in summary.mentions:
                self.prediction.only_calls_time &= scope.has_source and not summary.hands_on_time
            for name, imported in summary.imports.items():
                self._import(_absolute(imported, space), summary.attributes.get(name, ()))
            for imported in summary.dynamic_imports:
                self._import(_absolute(imported, space), _WHOLE)
            module = sys.modules.get(space.get("__name__", "")) if space else None
            if hasattr(module, "__file__") and summary.mentions & {"globals", "eval", "sys"}:
                self._meet_attribute(module, ())  # type: ignore[arg-type]  # it may reach any name
            self._add_nested(scope)
            self._sites |= {call: self._resolve(call, scope) for call in summary.calls}

    def _add_nested(self, scope: _Scope) -> None:
        summary = scope.summary
        outer = (
            () if scope is self.cell else (*summary.parameters, *summary.derives, *scope.closure)
        )
        for name in summary.defines.keys() & summary.mentions:
            for method, member in summary.defines[name].items():
                if nested := self._add_member(method, member, scope.space):
                    nested.closure = (*outer, *summary.defines)
                    nested.imports = {**scope.imports, **summary.imports}
                    scope.nested.append(nested)

    def _global(self, name: str, scope: _Scope) -> _Ref:
        space = scope.space
        if imported := scope.summary.imports.get(name) or scope.imports.get(name):
            return _Ref(None, _imported(_absolute(imported, space)))
        if space is not None and name not in space:
            return _Ref(None, UNKNOWN)
        info = self._lookup(name)
        is_data = info.kind in ("flat", "data", "object", "frame", "array")
        if space is None or (is_data and info.value is space[name]):
            if scope is not self.cell:
                self.prediction.globals_read.add(name)
            return _Ref(variable(name), info)
        if (key := (id(space), name)) not in self._globals:
            self._globals[key] = describe(space[name])
            if self._globals[key].kind != "module":
                self._access.reads.add(_global_of(space, name))
        return _Ref(_global_of(space, name), self._globals[key])

    def _is_global(self, name: str, scope: _Scope) -> bool:
        summary = scope.summary
        return not (name in summary.parameters or name in summary.defines or name in scope.closure)

    def _resolve(self, call: Call, scope: _Scope) -> _Site:
        callee, dotted = self._callee(call, scope)
        if isinstance(callee, Mapping) and "" in callee:
            return _Site(self.scope_of(callee[""], scope.space))
        if isinstance(callee, Mapping | type):
            make = callee.get("__init__") if isinstance(callee, Mapping) else callee.__init__  # type: ignore[misc]
            return _Site(self.scope_of(make, scope.space) or _Scope(Summary(), None), is_class=True)
        if callee is not None:
            found = self.scope_of(getattr(callee, "__wrapped__", callee), None)
            return _Site(found or _Scope(Summary(), None, has_source=False))
        given = (link for links in call.arguments.values() for link in links)
        roots = {link.root for link in given if link.relation < MADE}  # `f(x)` is not `f`
        values = (self._global(n, scope).info.value for n in roots if self._is_global(n, scope))
        callbacks = (self.scope_of(value, None) for value in values)
        return _Site(dotted=dotted, callbacks=list(filter(None, callbacks)))

    def _callee(self, call: Call, scope: _Scope) -> tuple[Any, str]:
        """Return the user's own code that is called, or else the dotted name of a library's."""
        head, *rest = call.chain or ("",)
        summary = scope.summary
        if head in summary.defines and not rest:
            return summary.defines[head], ""
        if not head or head in summary.derives or not self._is_global(head, scope):
            return None, ""
        info = self._global(head, scope).info
        value = info.value
        if info.defined is not None and not rest:
            return info.defined, ""
        if info.imported:
            top, *rest = [*info.imported.split("."), *rest]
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
        if module == "builtins" and isinstance(value, type):
            module = libraries.library_of(value)
        if not libraries.is_local(module):
            return None, ".".join([module.lstrip("_"), getattr(value, "__name__", ""), *rest])
        return (value if not rest and info.kind in ("definition", "module") else None), ""

    # Pass 2.

    def _add_calls(self) -> None:
        scopes = list(self._scopes.values())
        self.prediction.libraries = libraries.with_reached(self.prediction.libraries)
        discarded = [call for scope in scopes for call in scope.summary.calls if call.discarded]
        for call in discarded:  # grows
            for callee in self._discard(call):
                if not callee.discarded:
                    callee.discarded = True
                    discarded += callee.summary.calls
        for scope in scopes:
            summary = scope.summary
            for call in summary.calls:
                if not self._sites[call].callee:
                    self._add_call(call, scope)
            self.prediction.calls_setter |= scope.is_setter and scope.discarded
            self.prediction.members |= summary.members
            self.prediction.words |= summary.words
            if (
                scope.space is None
                and "__name__" in summary.mentions
                and "modules" in summary.members
            ):
                self.prediction.opaque = "__main__"
            self.prediction.plots |= "plot" in summary.members
            for name in summary.uses:
                if self._is_global(name, scope):
                    info = (ref := self._global(name, scope)).info
                    is_built_in = info is UNKNOWN and name in vars(builtins)
                    if not (is_built_in or type(info.value) in ATOMS):
                        self._flows.append((scope, name, ref))
        if DATABASE in self._access.reads and any(scope.summary.writes_sql for scope in scopes):
            self._access.writes.add(DATABASE)

    def _discard(self, call: Call) -> list[_Scope]:
        """Return the functions whose result this call throws away."""
        site = self._sites[call]
        if call.name in effects.HARMLESS:
            return []
        if site.callee:
            return [site.callee]
        if not site.dotted and self._is_new("discarded", name := _method_name(call)):
            return [*site.callbacks, *self._methods.get(name, ())]
        return site.callbacks

    def _add_call(self, call: Call, scope: _Scope) -> None:
        prediction, dotted, text = (
            self.prediction,
            self._sites[call].dotted,
            self._text(call, scope),
        )
        name = dotted.rpartition(".")[2] or call.name
        if "." in dotted:
            effects.library_call(prediction, dotted, call, scope.summary, text)
            unknown.add_constructor(prediction, call, text)
            if call.discarded and self._is_procedure(call, dotted, scope):
                prediction.procedures.add(dotted)
                prediction.leaves_code |= any("*" in (text(key) or "") for key in call.arguments)
        elif name in ("cache_info", "cache_clear"):
            prediction.asks = name
        if dotted in ("builtins.id", "builtins.hash") and scope not in self._methods.get(
            "__hash__", ()
        ):
            prediction.is_snapshot(Code.CALLS(name))  # its answers hold only in this process
        if name in ("query", "eval"):
            prediction.globals_read.update(re.findall(r"@(\w+)", text(0) or ""))
            if text(0) == "*" and "pandas" in prediction.libraries:  # it may name any variable
                prediction.opaque = prediction.opaque or name
        if name in ("eval", "sql") and dotted:  # a library's own takes bare names
            words = IDENTIFIER.findall(text(0) or "")
            prediction.globals_read.update(w for w in words if self._lookup(w) is not UNKNOWN)
        effects.file_call(prediction, call, name, dotted.partition(".")[0], text)
        prediction.plots |= bool(effects.PLOTS.fullmatch(name))
        prediction.spawns |= call.name in effects.SPAWNS
        if effects.MAY_SAMPLE.fullmatch(call.name) and "random_state" not in scope.summary.keywords:
            prediction.may_sample = True
        for library in NAMES & prediction.libraries:
            site = CallSite(dotted, name, call.arguments, text, call.discarded)
            adapter(library).predict(site, prediction)
        if suspects := libraries.unknown_among(
            [dotted.partition(".")[0]] if dotted else prediction.libraries
        ):
            unknown.add_call(prediction, call, suspects, text)
            if dotted:
                unknown.add_setter(prediction, call, dotted, scope.summary)
        elif not dotted:
            unknown.add_method(prediction, call, text)
        reached = {dotted.partition(".")[0]} if dotted else prediction.libraries
        if (suspects and not self._has_client) or reached & libraries.DRAWS_FROM_ANY_GENERATOR:
            self._access.may_write |= {RANDOM, NUMPY_RANDOM}
        if not dotted and (call.name in effects.CHANGES_CONTAINER or call.name == "register"):
            self._change_in_module(call, scope)
        effects.method_call(prediction, call)
        self._use_services(effects.services_called(call, dotted), call, scope)

    def _change_in_module(self, call: Call, scope: _Scope) -> None:
        """Add the global that a call such as `helpers.TABLE.update(…)` changes."""
        head, *rest = call.chain or ("",)
        info = self._global(head, scope).info if head and self._is_global(head, scope) else UNKNOWN
        if dotted := _local_name(info):
            path = [*dotted.split("."), *rest]
            reached = of_kind(Kind.GLOBAL, self._access.reads)
            self._access.may_write.update(g for g in reached if g.name in path[1:-1])

    def _is_procedure(self, call: Call, dotted: str, scope: _Scope) -> bool:
        """Whether a call is given no data to change, and so may be there to change its library."""
        roots = {link.root for links in call.arguments.values() for link in links}
        own = scope.summary.defines
        infos = (self._global(root, scope).info for root in roots - {*own, *vars(builtins)})
        return (
            all(self._is_global(root, scope) or root in own for root in roots)
            and all(i.kind in ("fixed", "module", "definition") or i.defined for i in infos)
            and not paths.file_uses(call.name, dotted.partition(".")[0], self._text(call, scope))
            and effects.may_set_state(dotted)
        )

    def _use_services(self, services: Iterable[Resource], call: Call, scope: _Scope) -> None:
        if call.name in effects.HARMLESS:
            return
        for service in services:
            discarded = call.discarded or scope.discarded
            writes = effects.writes_to_service(call, discarded, self._text(call, scope))
            writes &= not (adapter(service.name).is_query(call.chain) or unknown.is_seeding(call))
            if not unknown.is_harmless(call, service):
                self.prediction.acts_on.add(service)
            (self._access.writes if writes else self._access.reads).add(service)

    def _text(self, call: Call, scope: _Scope) -> ArgumentText:
        return partial(self._argument_text, call, scope)

    def _argument_text(self, call: Call, scope: _Scope, place: int | str) -> str | None:
        def value_of(name: str) -> object:
            return self._global(name, scope).info.value if self._is_global(name, scope) else None

        return paths.fill(call.texts[place], value_of) if place in call.texts else None

    # Pass 3.

    def pass_to(self, callee: _Scope | None, place: int | str, ref: _Ref) -> None:
        if callee is None or not callee.has_source:
            return self._change(ref, sure=False)
        parameters = callee.summary.parameters
        if isinstance(place, int) and place < len(parameters):
            place = parameters[place]
        names = [str(place)] if place in parameters else parameters[-2:]  # *args or **kwargs
        return self._flows.extend((callee, name, ref) for name in names)

    def _follow(self, scope: _Scope, name: str, ref: _Ref) -> None:
        if not self._is_new(scope, name, ref.resource, id(ref.info), ref.relation):
            return
        if not self._is_global(name, scope):
            inner = (nested for nested in scope.nested if name not in nested.summary.parameters)
            self._flows += [(nested, name, ref) for nested in inner]
        for use in scope.summary.uses.get(name, ()):
            if use.call is None:
                self._store_into(ref.related(use.link.relation), name, scope.summary)
            else:
                self._hand_over(ref.related(use.link.relation), use, use.call, scope)

    def _store_into(self, ref: _Ref, name: str, summary: Summary) -> None:
        info = ref.info
        is_a_librarys = info.kind == "module" or (
            info.kind == "definition" and not info.definitions
        )
        singleton = _singleton_name(info.value, name) if info.kind == "object" else ""
        if ref.relation >= MADE:
            self._change(ref, sure=False, is_meant=True)
        elif libraries.is_a(type(info.value), *libraries.SETTINGS_TYPES):
            self.prediction.settings.add(name)
        elif is_a_librarys or info.imported or singleton:
            owner = info.imported or singleton or _dotted_name(info.value)
            for _, *path in [c for c in summary.stored_into if c[:1] == (name,)] or [(name,)]:
                dotted = ".".join([owner, *path])
                if libraries.is_local(owner):  # its globals have versions of their own
                    self.prediction.settings.add(dotted)
                else:
                    self.prediction.changes_library(dotted, by_assignment=True)
                    if dotted in self.prediction.patches and not dotted.startswith("sys."):
                        self.prediction.held |= held.objects_at([dotted])
        elif effects.ONLY_SHOWS.search(info.traits.get("signal", "")):
            return
        elif info.kind in ("client", "signal") and ref.resource and ref.relation == SAME:
            self._access.writes.add(ref.resource)
        else:
            self._change(ref, sure=ref.relation == SAME)

    def _hand_over(self, ref: _Ref, use: Use, call: Call, scope: _Scope) -> None:
        """Follow a value into a call, of which it is the receiver or an argument."""
        site, place = self._sites[call], use.place
        if site.callee:
            if place != RECEIVER:
                self.pass_to(site.callee, _after_self(place) if site.is_class else place, ref)
            return
        self._use_services(effects.services_behind(ref.info), call, scope)
        is_bound = isinstance(ref.info.value, MethodType | BuiltinMethodType)
        if is_bound and place == RECEIVER and ref.info.kind == "object":  # as in `note = seen.add`
            self._change(ref, sure=False)
        for callback in site.callbacks:
            if call.name not in effects.PASSES_ARGUMENTS_ON:
                self.pass_to(callback, 0, ref if place == RECEIVER else ref.related(PART))
            elif place != RECEIVER and not isinstance(ref.info.value, FunctionType):
                self._flows += [(callback, name, ref) for name in callback.summary.parameters]
        if not site.dotted:
            self._call_method(ref, place, call, scope)
        elif place == RECEIVER and RECEIVER not in call.texts and ref.info.kind == "object":
            if libraries.adapters_of(type(ref.info.value)):  # a model that is called, say
                self._change(ref, sure=False)
        elif place != RECEIVER and effects.changes_any_argument(call, site.dotted):
            self._change(ref, sure=False)
        if site.dotted and place != RECEIVER and unknown.may_change(site.dotted, ref.info):
            self._change(ref, sure=False)
        if place == 0 and not use.link.depth and effects.changes_first_argument(call, site.dotted):
            self._change(ref, sure=False)
        if (
            site.dotted
            and place != RECEIVER
            and effects.works_in_place(call, self._text(call, scope))
        ):
            self._change(ref, sure=False)
        if place == "out":
            self._change(ref, sure=True)

    def _call_method(self, ref: _Ref, place: int | str, call: Call, scope: _Scope) -> None:
        name, info = _method_name(call), ref.info
        methods = self._methods.get(name, {})
        if self._is_new(name, place, ref.resource, id(info), ref.relation):
            for method in methods:
                if method.has_source:
                    self.pass_to(method, _after_self(place), ref)
        # A function that is held in a variable or a container may do anything, or be a method.
        if RECEIVER not in call.texts and not methods and (place != RECEIVER or ref.relation):
            self._change(ref, sure=False)
        if place != RECEIVER:
            unknown_ones = libraries.unknown_among(self.prediction.libraries)
            if not self._has_client and any(
                effects.changes_any_argument(call, library) for library in unknown_ones
            ):
                self._change(ref, sure=False)
            return
        is_named = ref.resource and ref.resource.name in call.chain[:1]
        if info.kind == "client" and ref.resource and is_named and effects.configures_client(call):
            self._access.writes.add(ref.resource)
        if info.kind == "signal" and call.name in ("is_set", "clear", "locked"):
            self.prediction.asks = f"{ref.resource or ''}.{call.name}"
        if ref.relation == MADE and (
            call.name in effects.CHANGES_CONTAINER or "inplace" in call.texts
        ):
            self._change(ref, sure=False, is_meant=True)
        is_whole = ref.relation == SAME
        is_followed = is_whole and bool(methods) and all(m.has_source for m in methods)
        if effects.changes_receiver(info, call.name, self._text(call, scope), is_followed):
            self._change(ref, sure=is_whole and info.kind in ("frame", "array", "flat"))

    def _change(self, ref: _Ref, *, sure: bool, is_meant: bool = False) -> None:
        info = ref.info
        if ref.relation == MADE and is_meant:  # a function may give what its module holds
            self._access.may_write |= self._returned
            if _local_name(info):
                self.prediction.changed_caches += self.prediction.caches
        if ref.resource is None or info.kind in ("fixed", "module", "signal", "client"):
            return
        # How far from a value a change still reaches it. A cache keeps what it makes.
        reach = MADE if "cache" in info.traits else _REACH.get(acts_as(info.kind), MADE - 1)
        if ref.relation == MADE and isinstance(info.value, CachedFunction) and is_meant:
            self.prediction.changed_caches.append(info.value)
        if ref.relation <= reach:
            (self._access.writes if sure else self._access.may_write).add(ref.resource)


_REACH = {"frame": SAME, "flat": SAME, "array": PART}


def _local_name(info: ValueInfo) -> str:
    """Return the dotted name of a local module, or of what is imported from one. Else nothing."""
    name = info.value.__name__ if isinstance(info.value, ModuleType) else info.imported
    return name if name and libraries.is_local(name.partition(".")[0]) else ""


def _is_the_users(function: FunctionType) -> bool:
    space = function.__globals__
    return "__file__" not in space or libraries.is_local(space.get("__name__"))


def _unbound(member: object) -> object:
    return (
        member.__func__ if isinstance(member, classmethod | staticmethod | MethodType) else member
    )


def _dotted_name(value: object) -> str:
    name = getattr(value, "__name__", "")
    return name if isinstance(value, ModuleType) else f"{getattr(value, '__module__', '')}.{name}"


def _singleton_name(value: object, name: str) -> str:
    """Return the dotted name of an object that was imported from a library, as mpmath's `mp` is."""
    library = libraries.library_of(type(value))
    is_its_global = getattr(sys.modules.get(library), "__dict__", {}).get(name) is value
    return f"{library}.{name}" if library and is_its_global else ""


def _global_of(space: dict[str, Any], name: str) -> Resource:
    return Resource(Kind.GLOBAL, name, str(space.get("__name__")))


@lru_cache(maxsize=1024)
def _imported(dotted: str) -> ValueInfo:
    return ValueInfo("module", imported=dotted)


def _absolute(dotted: str, space: dict[str, Any] | None) -> str:
    package = (space or {}).get("__package__")
    return resolve_name(dotted, package) if package and dotted.startswith(".") else dotted


def _method_name(call: Call) -> str:
    return call.name if RECEIVER in call.texts else "__call__"


def _after_self(place: int | str) -> int | str:
    return place + 1 if isinstance(place, int) else place
