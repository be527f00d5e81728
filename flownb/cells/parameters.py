"""`-p NAME=VALUE`: a value in place of the one that a cell assigns."""

import ast
import copy
import re
from collections.abc import Mapping
from datetime import date, datetime
from pathlib import PurePath
from typing import Any

from flownb.cells.cell import Cell
from flownb.cells.notebook import Notebook
from flownb.cells.source import Source
from flownb.engine.access import variable
from flownb.engine.errors import FlowError, suggest
from flownb.values.fingerprint import fingerprint

_given: dict[str, object] = {}  # by digest, which is what the rewritten code holds
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Text(str):
    """A value as it was typed. It takes the type of the default that it replaces."""

    __slots__ = ()


def listed(given: Any) -> Any:
    """Split typed text at the commas that are outside brackets and quotation marks."""
    if not isinstance(given, Text):
        return given
    parts, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", given):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [Text(part.strip()) for part in parts]


def convert(name: str, given: object, default: object) -> Any:
    if not isinstance(given, Text):
        return given
    text = str(given)
    try:
        if isinstance(default, str):
            return text
        if isinstance(default, bool):
            return _TRUTH[text.lower()]
        if isinstance(default, date | datetime):
            return type(default).fromisoformat(text)
        if isinstance(default, int | float | PurePath) or type(default).__name__ == "Decimal":
            return type(default)(text)  # type: ignore[call-arg]
        if default is not None:
            value = ast.literal_eval(text)
            if not isinstance(value, list | tuple | set | dict):
                raise ValueError
            return type(default)(value)  # type: ignore[call-arg]
    except (ValueError, SyntaxError, KeyError, TypeError, ArithmeticError):
        kind = type(default).__name__
        hint = f" For fractions, make its default {default}.0." * (kind == "int" and "." in text)
        raise FlowError(
            f"parameter `{name}` must be of type {kind}, like {default!r}, not {text!r}.{hint}"
        ) from None
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def value(name: str, digest: str, default: object) -> Any:
    """Return a parameter's value. Rewritten cells call this, so its name is in their keys."""
    return convert(name, _given[digest], default)


def assigned(statements: list[ast.stmt]) -> dict[str, ast.Assign | ast.AnnAssign]:
    """Return the first plain assignment of each name."""
    found: dict[str, ast.Assign | ast.AnnAssign] = {}
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if len(targets) == 1 and isinstance(targets[0], ast.Name):
                found.setdefault(targets[0].id, statement)
    return found


def owner(name: str, notebook: Notebook) -> Cell | None:
    """Return the cell whose assignment a parameter replaces: the tagged one, else the first."""
    cells = [
        c for c in notebook.index.binders(name) if name in assigned((c.written or c.source).body)
    ]
    tagged = [cell for cell in cells if notebook.page.is_tagged(cell, "parameters")]
    return min(tagged or cells, key=lambda cell: cell.position, default=None)


def apply(cell: Cell, notebook: Notebook) -> None:
    """Make the cell's source follow `notebook.params`."""
    written = cell.written or cell.source
    names = [
        name
        for name in notebook.params
        if name in written.names.binds and owner(name, notebook) is cell
    ]
    source = (
        _rewritten(written, {name: notebook.params[name] for name in names}) if names else written
    )
    if source is not cell.source and source.digest != cell.source.digest:
        cell.written = written
        notebook.rewrite(cell, source)


def _rewritten(source: Source, params: Mapping[str, object]) -> Source:
    body = copy.deepcopy(source.body)
    for name, given in params.items():
        digest = fingerprint(given).digest
        _given[digest] = given
        statement: Any = assigned(body)[name]
        call: Any = ast.parse(
            f"__import__({__name__!r}, fromlist='_').value({name!r}, {digest!r})"
        ).body[0]
        for node in ast.walk(call):
            ast.copy_location(node, statement)
        call.value.args.append(statement.value)
        statement.value = call.value
    return source.with_body(body)


def typed(params: Mapping[str, object], notebook: Notebook) -> dict[str, object]:
    """Return the values, each in the type of its default where the source shows that."""
    found = dict(params)
    for name, given in params.items():
        cell = owner(name, notebook)
        if cell is None and not any(name in task.source.names.reads for task in notebook.tasks):
            known = (n for c in notebook.cells for n in assigned((c.written or c.source).body))
            raise FlowError(f"no cell assigns a parameter `{name}`.{suggest(name, known)}")
        if cell is None and (binder := _overwriter(name, notebook)):
            raise FlowError(
                f"{binder.label} would overwrite the parameter `{name}`. Give it a line of its "
                f"own there, as in `{name} = 1`, and outside any `if` or loop."
            )
        default = assigned((cell.written or cell.source).body)[name].value if cell else None
        if isinstance(default, ast.Constant) or cell is None:
            found[name] = convert(name, given, getattr(default, "value", None))
    return found


def _overwriter(name: str, notebook: Notebook) -> Cell | None:
    """Return the cell that assigns a name before any has looked at it."""
    for cell in notebook.cells:
        if name in cell.source.names.reads or name in cell.source.summary.strings:
            break
        if name in cell.bound_names:
            return cell
    return None


def use(params: Mapping[str, object], notebook: Notebook) -> None:
    """Have the notebook follow these parameters, until it is given others."""
    owners = {name: owner(name, notebook) for name in params}
    typed(params, notebook)  # a bad one is refused now, before anything changes
    notebook.params = dict(params)
    for name, cell in owners.items():
        if cell is None:
            notebook.add_output(
                notebook.index.base, variable(name), convert(name, params[name], None)
            )
    for cell in list(notebook.cells):
        if cell.written or cell in owners.values():
            apply(cell, notebook)
