"""Adds cells to the notebook and removes them."""

import ast
import copy
import keyword
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from flownb.cells import parameters
from flownb.cells.cell import NO_ID, Cell, CellEvent, Each
from flownb.cells.notebook import Notebook
from flownb.cells.outline import Entry
from flownb.cells.source import ITEM, Source
from flownb.engine.access import variable
from flownb.engine.errors import FlowError
from flownb.flow.options import NO_OPTIONS, Options
from flownb.flow.version import Lost


def arrive(notebook: Notebook, cell_id: str | None, typed: str) -> Cell:
    """Return the cell that a request executes, in its place. A new one has no code yet."""
    page = notebook.page
    page.begin()
    follow_page(notebook, spare=cell_id)
    cell = notebook.by_id.get(cell_id) if cell_id else _known_as(typed, notebook)
    cell = cell or _new_cell(notebook, cell_id)
    cell.typed = typed
    for skipped in page.put(cell):
        remove(notebook, skipped, keep_variables=True)
    notebook.follow_page()
    return cell


def _new_cell(notebook: Notebook, cell_id: str | None) -> Cell:
    cell = Cell(cell_id or f"{NO_ID}{uuid.uuid4()}", Source("", []))
    notebook.add(cell)
    return cell


def _known_as(typed: str, notebook: Notebook) -> Cell | None:
    """Without an id, a task is known by its name, or else by its code."""
    name, page = Entry("", typed).task, notebook.page
    if name is None:
        return page.known_as(typed)
    last = notebook.cells[-1] if notebook.cells else None
    tasks = [c for c in notebook.tasks if last and c.section == (last.opens or last.section)]
    if name:
        return next((cell for cell in [*page.unreached, *tasks] if cell.name == name), None)
    tasks = page.unreached if page.is_running_all else tasks
    return next((cell for cell in tasks if cell.typed.split() == typed.split()), None)


def cell_for(notebook: Notebook, cell_id: str | None) -> Cell:
    """Return a cell that is declared other than by being executed."""
    if (cell := notebook.by_id.get(cell_id or "")) is None:
        notebook.page.place(cell := _new_cell(notebook, cell_id))
        notebook.follow_page()
    return cell


def follow_page(notebook: Notebook, spare: str | None = None) -> None:
    """Take the page's order, and remove the cells that it has lost."""
    page = notebook.page
    if page.follow():
        notebook.reorder()
    for cell in page.gone():
        if cell.id != spare and cell is not notebook.executing:
            is_sure = page.live or cell.name or page.outline.places.keys() & notebook.by_id.keys()
            remove(notebook, cell, keep_variables=not is_sure)


def declare_task(
    notebook: Notebook,
    cell: Cell,
    name: str | None,
    source: Source,
    options: Options,
    each: Each | None = None,
) -> Cell:
    """Make a cell a task, or take in its new code."""
    flow = cell.section.flow
    rivals = [other for other in notebook.cells if other.name == name] if name else notebook.tasks
    namesakes = {c.name: c for c in rivals if c.section.flow == flow and c is not cell}

    def is_taken(name: str) -> bool:
        return name in namesakes and notebook.page.still_has(namesakes[name], cell)

    name = name or default_name(source, cell, is_taken)
    if each and (not name.isidentifier() or keyword.iskeyword(name)):
        raise FlowError(
            f'the results of --each are bound to the task\'s name, so "{name}" will not do.'
        )
    if each and not source.has_value and not source.summary.calls:
        raise FlowError("an --each cell ends with an expression, which is the item's result.")
    if is_taken(name):
        raise FlowError(
            f'another cell is already the task "{name}". Rename one of them, or if that cell has '
            f"gone, use `%flow remove {name}`."
        )
    for other in options.after:
        notebook.task(other, flow)
    if name in namesakes:
        notebook.remove(namesakes[name])
    before = copy.copy(cell)
    if cell.name != name:
        notebook.set_result(cell, None)
    notebook.rewrite(cell, source, name=name, options=options, each=each, written=None, opens=None)
    cell.every_cell = cell.is_implicit = False
    try:
        if any(notebook.task(other, flow).position >= cell.position for other in options.after):
            from flownb.cells.dependencies import needed
            from flownb.cells.nodes import Nodes

            Nodes(notebook, flow).plan(needed([cell], notebook))  # refuses a cycle
    except FlowError:
        notebook.rewrite(
            cell, before.source, name=before.name, options=before.options, each=before.each
        )
        raise
    notebook.apply(cell, CellEvent.EXECUTED)
    cell.executed_at = cell.holds_since = time.time()
    cell.failure, cell.cut_short = None, False
    cell.executions += 1
    _prepare(cell, notebook)
    return cell


def declare_broken(notebook: Notebook, cell: Cell, error: Exception) -> None:
    """Have a cell fail whose new text was refused, as its old code is no longer on the page."""
    text = f"raise SyntaxError({str(error)!r})\n{' = '.join([*cell.bound_names, 'None'])}"
    notebook.rewrite(cell, Source.parse(text, text, cell.label), each=None, written=None)
    notebook.apply(cell, CellEvent.EXECUTED)


def declare_plain(notebook: Notebook, cell: Cell, source: Source, title: str) -> Cell:
    if cell.name:
        notebook.set_result(cell, None)
    if cell.view:
        cell.view.close()
        cell.view = None
    _remove_functions(notebook, cell)
    cell.every_cell = cell.is_implicit = False
    reopens = cell.opens is not None
    plain = {"name": "", "options": NO_OPTIONS, "each": None, "written": None, "opens": None}
    notebook.rewrite(cell, source, title=title, failure=None, **plain)
    if reopens:
        notebook.reorder()
    cell.executed_at = time.time()
    _prepare(cell, notebook)
    return cell


def remove(notebook: Notebook, cell: Cell, *, keep_variables: bool = False) -> None:
    """With `keep_variables`, those that no other cell gives stay, as in plain Jupyter."""
    index, kept = notebook.index, {}
    for resource, version in cell.result.outputs.items() if keep_variables and cell.result else ():
        is_its_own = index.givers(resource) == {cell} and resource not in index.base.outputs
        with suppress(Lost):
            if resource.is_variable and is_its_own and not version.is_deleted:
                kept[resource] = version.get()
    had_result = cell.result is not None
    _remove_functions(notebook, cell)
    notebook.remove(cell)
    for resource, value in kept.items():
        notebook.namespace.show(notebook.add_output(index.base, resource, value))
    if had_result and notebook.active is None:
        notebook.namespace.withdraw(cell)


def _remove_functions(notebook: Notebook, host: Cell) -> None:
    for other in [c for c in notebook.cells if c.function and c.id.startswith(f"{host.id}\0")]:
        notebook.remove(other)


def parse_condition(text: str) -> Source:
    try:
        quoted = getattr(ast.parse(text, mode="eval").body, "value", None)
        if isinstance(quoted, str):
            return parse_condition(quoted)
    except SyntaxError as error:
        raise FlowError(f"--until takes a Python expression: {error.msg}.") from None
    return Source.parse(text, text, "--until")


def _prepare(cell: Cell, notebook: Notebook) -> None:
    if notebook.params:
        parameters.apply(cell, notebook)
    provide_last_value(cell, notebook)


def provide_last_value(cell: Cell, notebook: Notebook) -> None:
    """Make `_` the last value that a cell above showed, if this cell reads it."""
    if "_" not in cell.source.names.reads:
        return
    for upper in reversed(notebook.cells[: cell.position]):
        result = upper.result
        is_plain = not upper.name or (upper.is_implicit and result and result.last is not None)
        is_given = result and variable("_") in result.outputs and is_plain
        if is_given or "_" in upper.source.names.binds:
            return
        if not is_plain and upper.source.has_value and not upper.each:
            notebook.rewrite(upper, upper.source.giving_last())
            notebook.apply(upper, CellEvent.EXECUTED)
        elif result and result.last is not None:
            notebook.add_output(result, variable("_"), result.last)
            return


def default_name(source: Source, cell: Cell, is_taken: Callable[[str], bool]) -> str:
    names = source.names
    variables = [name for name in names.binds if name not in names.deletes and name != "_"]
    stem = next((name for name in reversed(variables) if name in names.sure), None)
    stem = stem or (variables[-1] if variables else "cell")
    number, name = 1, stem
    while is_taken(name):
        number += 1
        name = f"{stem}_{number}"
    kept = cell.name.rpartition("_")[0] == stem and cell.name.rpartition("_")[2].isdigit()
    return cell.name if kept else name


def parse_each(target: str, collection: str, title: str) -> Each:
    try:
        binder = Source.parse(target, f"{target} = {ITEM}", f"{title} --each")
        ast.parse(collection, mode="eval")
        return Each(binder, Source.parse(collection, collection, f"{title} --each"))
    except SyntaxError as error:
        raise FlowError(
            f"--each takes `NAME in EXPRESSION`, as in `--each url in urls`: {error.msg}."
        ) from None
