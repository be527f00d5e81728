"""Proves that code reads only some named fields of a row, a dict or a frame."""

import ast
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

from flownb.analysis.effects import OPAQUE
from flownb.values import libraries, sources
from flownb.values.info import is_fixed

_MAX_CALL_DEPTH = 5


class Field(NamedTuple):
    name: str
    is_attribute: bool = False


Fields = set[Field] | None  # None if the code may see the whole value


def fields_read(
    name: str, body: Iterable[ast.AST], value_of: Callable[[str], object], depth: int = 0
) -> Fields:
    """`value_of` gives the globals, so that calls of the user's functions can be followed."""
    nodes = [node for part in body for node in ast.walk(part)]
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.id for node in names if not isinstance(node.ctx, ast.Load)}
    local |= {
        str(getattr(node, "name", None) or getattr(node, "arg", ""))
        for node in nodes
        if not isinstance(node, ast.keyword)
    }
    if any(node.id in OPAQUE or node.id == "vars" for node in names) or any(
        getattr(node, "attr", "") in ("query", "eval", "sql") for node in nodes
    ):
        return None
    found: set[Field] = set()
    for use in (node for node in names if node.id == name):
        parent = parents.get(use)
        match parent, parents.get(parent or use):
            case ast.Subscript(_, key, ast.Load()), _ if key is not use:
                keys = key.elts if isinstance(key, ast.List) else [key]
                if not all(isinstance(k, ast.Constant) and type(k.value) is str for k in keys):
                    return None
                found.update(Field(ast.literal_eval(k)) for k in keys)
            case ast.Attribute(attr="get"), ast.Call(func, [ast.Constant(str(text)), *_]) if (
                func is parent
            ):
                found.add(Field(text))
            case ast.Attribute(_, attribute, ast.Load()), _:
                found.add(Field(attribute, is_attribute=True))
            case ast.Call(ast.Name(callee), arguments), _ if (
                use in arguments and callee not in local
            ):
                is_placed = not any(isinstance(each, ast.Starred) for each in arguments)
                inner = fields_of_argument(
                    value_of(callee), arguments.index(use), value_of, depth + 1
                )
                if inner is None or not is_placed:
                    return None
                found |= inner
            case _:
                return None
    return found


def fields_of_argument(
    function: object,
    place: int | str,
    value_of: Callable[[str], object] | None = None,
    depth: int = 0,
) -> Fields:
    """`value_of` gives a notebook's globals as the calling cell has them."""
    if not isinstance(function, FunctionType) or depth > _MAX_CALL_DEPTH:
        return None
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount * isinstance(place, str)]
    name = names[place] if isinstance(place, int) and place < len(names) else place
    if name not in names or (node := sources.syntax_of(code)) is None:
        return None
    hidden = (*code.co_varnames, *code.co_freevars, *code.co_cellvars)
    body = node.body if isinstance(node.body, list) else [node.body]
    space = function.__globals__
    outer = value_of if value_of and "__file__" not in space else space.get
    return fields_read(str(name), body, lambda n: None if n in hidden else outer(n), depth)


def narrowed(value: Any, fields: Fields) -> Any:
    """Return what stands for those fields of a value, or the value itself if it is no record.

    A result could hold a mutable field itself, and would then find it by its place in the whole.
    """
    kind = type(value)
    is_pandas = libraries.library_of(kind) == "pandas"
    is_frame = is_pandas and kind.__name__ == "DataFrame"
    is_row = is_pandas and kind.__name__ == "Series"
    is_tuple = isinstance(value, tuple) and hasattr(kind, "_fields") and kind.__base__ is tuple
    if not fields or not (is_frame or is_row or is_tuple or kind is dict):
        return value
    held = value._asdict() if is_tuple else value
    for name, is_attribute in fields:
        is_its_own = hasattr(tuple if is_tuple else kind, name) or name not in held
        if is_attribute and is_its_own and not (is_row and name == "name"):
            return value
    parts = {name: held[name] for name, _ in sorted(fields) if name in held}
    if is_frame:
        return (
            ["columns", value.index, *map(_column, parts.items())]
            if all(map(_is_plain, parts.values()))
            else value
        )
    label = [value.name] if is_row and Field("name", True) in fields else []
    return ["fields", *label, *parts.items()] if all(map(is_fixed, parts.values())) else value


def _is_plain(column: Any) -> bool:
    return bool(column.ndim == 1 and (column.dtype != object or all(map(is_fixed, column))))


def _column(named: tuple[str, Any]) -> tuple[str, Any]:
    name, column = named
    is_text = column.dtype.name in ("object", "str")  # which of them is up to pandas' version
    return name, column.tolist() if is_text else column.array
