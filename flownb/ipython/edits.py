"""Code that is on the page but has not been executed: telling it from the old, and taking it in."""

import ast
import re
from functools import lru_cache
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from flownb.cells import declarations, every_cell
from flownb.cells.cell import Cell
from flownb.cells.notebook import Notebook
from flownb.cells.outline import TASK_LINE, Entry
from flownb.cells.source import Source
from flownb.engine.errors import FlowError
from flownb.flow.options import Options
from flownb.ipython import arguments


def declare_task(shell: Any, notebook: Notebook, cell: Cell, line: str, body: str) -> bool:
    """Take in the line and the body of a `%%task` cell. Returns False if it only asked for help."""
    try:
        if (given := arguments.TASK.read(line)) is None:
            return False
        values = {k: ",".join(v) if isinstance(v, list) else v for k, v in vars(given).items() if v}
        name, each = values.pop("name", None), None
        if "each" in values:
            target, _, collection = re.sub(r"\sin\s", " in ", values["each"]).partition(" in ")
            each = declarations.parse_each(target.strip(), collection.strip(), name or "task")
        options = Options.parse(values)
        # The transformer drops leading blank lines, and an error should name the cell's own line.
        blank = len(body) - len(body.lstrip("\r\n \t"))
        python = shell.input_transformer_manager.transform_cell(body)
        python = "\n" * (1 + body[:blank].count("\n")) + python.lstrip("\r\n")
        source = Source.parse(f"%%task {line}\n{body}", python, name or "task", shell.compile.flags)
        declarations.declare_task(notebook, cell, name, source, options, each)
    except (SyntaxError, FlowError) as error:
        if cell.name and _code(f"%%task\n{body}") != _code(
            TASK_LINE.sub("%%task", cell.source.text)
        ):
            declarations.declare_broken(notebook, cell, error)
        raise
    return True


def task_magic(nodes: list[ast.stmt]) -> tuple[str, str] | None:
    """Return the line and the body, if this is a `%%task` cell."""
    match nodes:
        case [
            ast.Expr(
                ast.Call(
                    ast.Attribute(attr="run_cell_magic"),
                    [ast.Constant("task"), ast.Constant(str(line)), ast.Constant(str(body))],
                )
            )
        ]:
            return line, body
    return None


@lru_cache(maxsize=4096)
def _code(text: str) -> object:
    """Return what is left of a cell without its comments and layout."""
    line = TASK_LINE.match(text)
    options = line and line[0].rpartition("%%task")[2].partition("#")[0].split()
    try:
        return options, ast.dump(ast.parse(_python(TASK_LINE.sub("", text))))
    except (SyntaxError, ValueError):
        return text


def _python(text: str) -> str:
    return str(TransformerManager().transform_cell(text))  # type: ignore[no-untyped-call]


def edited(notebook: Notebook) -> dict[Cell, Entry]:
    """Return the cells whose code on the live page is not what was executed."""
    page = notebook.page
    entries = ((cell, page.entry(cell)) for cell in page.order if page.live)
    return {
        cell: entry
        for cell, entry in entries
        if entry and entry.text != cell.typed and _code(entry.text) != _code(cell.typed)
    }


def take(shell: Any, notebook: Notebook, entry: Entry) -> Cell | None:
    """Declare a cell as the page has it, without executing it. Returns it if it is a task."""
    cell = declarations.cell_for(notebook, entry.id)
    every, is_implicit = cell.every_cell, cell.is_implicit
    try:
        if line := TASK_LINE.match(entry.text):
            body = entry.text[line.end() + 1 :]
            declare_task(shell, notebook, cell, line[0].rpartition("%%task")[2].strip(), body)
            cell.every_cell = every
        else:
            title, opens = cell.title or f"cell `{cell.name}`", cell.opens
            source = Source.parse(entry.text, _python(entry.text), title, shell.compile.flags)
            if is_implicit and not every_cell.stays_plain(source):
                every_cell.declare(notebook, cell, source)
            else:
                declarations.declare_plain(notebook, cell, source, title).opens = opens
            notebook.reorder()
    except (
        SyntaxError,
        FlowError,
    ) as error:  # it is half typed, which matters only if it is needed
        declarations.declare_broken(notebook, cell, error)
    cell.typed = entry.text
    return cell if cell.name else None
