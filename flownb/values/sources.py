"""The source of loaded code. Unlike bytecode, it is the same in every version of Python."""

import ast
import linecache
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any

from flownb.engine.context import unobserved
from flownb.values import bytecode

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Place = tuple[str, int]  # a code object's name and first line


def syntax_of(code: CodeType) -> Function | None:
    """Return a function's syntax tree, if it surely is what was loaded."""
    text = "".join(linecache.getlines(code.co_filename))
    with suppress(SyntaxError, ValueError):
        place = (code.co_name, code.co_firstlineno)
        [node] = _functions(text).get(place, [])
        file = code.co_filename  # if it is a real one, it may have been edited since
        if lines_in_memory(file) or _digest(recompiled(text, file, place)) == _digest(code):
            return node
    return None


def lines_in_memory(filename: str) -> Any:
    """Return linecache's entry for code that has no file, such as a cell."""
    entry = linecache.cache.get(filename, ())
    with unobserved():  # IPython 7 gives a cell a time, as if it were a file
        return (
            entry
            if len(entry) == 4 and (entry[1] is None or not os.path.exists(filename))
            else None
        )


def _digest(code: CodeType) -> str:
    return bytecode.read(code).digest


def recompiled(text: str, filename: str, place: Place) -> CodeType:
    """Compile one function of a text anew. Raises `ValueError` unless just one is at that place."""
    [code] = (c for c in _codes(text, filename) if (c.co_name, c.co_firstlineno) == place)
    return code


@lru_cache(maxsize=32)
def _codes(text: str, filename: str) -> list[CodeType]:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    found = [compile(_parse(text), filename, "exec", flags, dont_inherit=True)]
    for code in found:  # grows
        found += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return found


def _parse(text: str) -> ast.Module:
    return ast.parse(re.sub(r"\A%%task.*", "", text))


@lru_cache(maxsize=32)
def _functions(text: str) -> dict[Place, list[Function]]:
    return functions_in(_parse(text))


def functions_in(tree: ast.AST) -> dict[Place, list[Function]]:
    found: dict[Place, list[Function]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Function):
            line = min(n.lineno for n in [node, *getattr(node, "decorator_list", ())])
            found.setdefault((getattr(node, "name", "<lambda>"), line), []).append(node)
    return found


def spelled(tree: Any) -> str:
    """Like `ast.dump`, but without the empty fields that each version of Python adds."""
    return " ".join(_words(tree))


def _words(tree: Any) -> Iterator[str]:
    todo = [tree]
    while todo:
        part = todo.pop()
        if isinstance(part, list):
            yield f"[{len(part)}"
            todo += part
        elif isinstance(part, ast.AST):
            fields = {
                name: value for name, value in ast.iter_fields(part) if value not in (None, [])
            }
            if isinstance(part, ast.JoinedStr):  # some versions put empty text between its parts
                fields = {"values": [v for v in part.values if getattr(v, "value", None) != ""]}
            yield f"{type(part).__name__}({','.join(fields)})"
            todo += fields.values()
        else:
            yield ascii(part)
