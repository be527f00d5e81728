"""Every-cell: a cell that has no `%%task` line is a task all the same."""

import ast
import re
from collections.abc import Container

from flownb.cells import declarations
from flownb.cells.cell import Cell
from flownb.cells.notebook import Notebook
from flownb.cells.source import Source
from flownb.flow.options import NO_OPTIONS
from flownb.tracing.output import shell

SWITCH = re.compile(r"(?m)^[ \t]*%flow[ \t]+every-cell[ \t]+(on|off)\b")
# Output that a task's log cannot hold, and what only the kernel's own execution provides.
_STAYS_PLAIN = re.compile(
    r"get_ipython|\bflownb\.(?!load\()|from flownb|\bsignal\.(signal|alarm|setitimer)\b"
    r"|\bwidgets\.[A-Z]|os\.system|subprocess\.(?!check_output)(?!.*(capture_output|PIPE))"
)


def stays_plain(source: Source) -> bool:
    return bool(source.opaque or _STAYS_PLAIN.search(source.without_known_magics) or source.awaits)


def declare(notebook: Notebook, cell: Cell, source: Source, reserved: Container[str] = ()) -> None:
    """A cell that only imports or shows is named by its first line, which survives its moving."""
    others = {other.name for other in notebook.cells if other is not cell}

    def is_taken(name: str) -> bool:
        return name in others or name in reserved

    names = source.names.binds.keys()
    if names - source.summary.imports.keys():
        name = declarations.default_name(source, cell, is_taken)
    else:
        name = source.first_line
        while is_taken(name):
            name += "'"
    declarations.declare_task(notebook, cell, name, source, NO_OPTIONS)
    cell.every_cell = cell.is_implicit = True
    if futures := source.futures:  # the shell's compiler remembers them, for the cells below
        shell().compile(ast.Module([*futures], []), source.filename, "exec")
