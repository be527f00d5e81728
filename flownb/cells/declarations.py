"""Adds cells to the notebook and removes them. After a mistake, the notebook is as it was."""

import ast
import copy
import keyword
import time

from flownb.analysis.predictor import predict_call
from flownb.cells import parameters
from flownb.cells.cell import Cell, CellEvent, Each
from flownb.cells.dependencies import needed
from flownb.cells.nodes import Nodes
from flownb.cells.notebook import Notebook
from flownb.cells.source import ITEM, Source
from flownb.engine.access import variable
from flownb.engine.errors import FlowError
from flownb.flow.functions import NO_OPTIONS, FunctionTask
from flownb.flow.options import Options
from flownb.values.info import UNKNOWN


def declare_task(
    notebook: Notebook,
    cell_id: str | None,
    name: str | None,
    source: Source,
    options: Options,
    each: Each | None = None,
) -> Cell:
    """Add a task cell, or take in its new code. Without an id, a task is known by its name."""
    cell = notebook.by_id.get(cell_id or "")
    flow = (cell.section if cell else notebook.section_for(cell_id)).flow
    others = {c.name: c for c in notebook.tasks if c.section.flow == flow and c is not cell}
    name = name or _default_name(source, cell, others, cell_id)
    if each and (not name.isidentifier() or keyword.iskeyword(name)):
        raise FlowError(
            f'the results of --each are bound to the task\'s name, so "{name}" will not do.'
        )
    if each and not source.has_value and not source.summary.calls:
        raise FlowError("an --each cell ends with an expression, which is the item's result.")
    if name in others and cell_id and not notebook.saved.has_lost(others[name].id):
        raise FlowError(
            f'another cell is already the task "{name}". Rename one of them, or if that cell has '
            f"gone, use `%flow remove {name}`."
        )
    for other in options.after:
        notebook.task(other, flow)
    if name in others and cell_id:
        notebook.remove(others[name])
    cell = cell if cell_id else others.get(name)
    before = copy.copy(cell)
    if cell is None:
        cell = Cell(cell_id or f"task {flow} {name}", source, name, options, each)
        notebook.add(cell)
    else:
        if cell.name != name:
            notebook.set_result(cell, None)
        notebook.rewrite(
            cell, source, name=name, options=options, each=each, written=None, opens=None
        )
    try:
        if any(notebook.task(other, flow).position >= cell.position for other in options.after):
            Nodes(notebook, flow).plan(needed([cell], notebook))  # refuses a cycle
    except FlowError:
        if before is None:
            notebook.remove(cell)
        else:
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


def declare_plain(notebook: Notebook, cell_id: str | None, source: Source, title: str) -> Cell:
    cell = notebook.by_id.get(cell_id or "")
    if cell is None:
        cell = Cell(cell_id or f"cell {time.time_ns()} {len(notebook.by_id)}", source, title=title)
        notebook.add(cell)
    else:
        if cell.name:
            notebook.set_result(cell, None)
        if cell.view:
            cell.view.close()
            cell.view = None
        _remove_functions(notebook, cell)
        reopens = cell.opens is not None
        plain = {"name": "", "options": NO_OPTIONS, "each": None, "written": None, "opens": None}
        notebook.rewrite(cell, source, title=title, failure=None, **plain)
        if reopens:
            notebook.reorder()
    cell.executed_at = time.time()
    _prepare(cell, notebook)
    return cell


def remove(notebook: Notebook, cell: Cell) -> None:
    _remove_functions(notebook, cell)
    notebook.remove(cell)
    if cell.name and notebook.active is None:
        notebook.publish()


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
        is_given = result and variable("_") in result.outputs and not upper.name
        if is_given or "_" in upper.source.names.binds:
            return
        if upper.name and upper.source.has_value and not upper.each:
            notebook.rewrite(upper, upper.source.giving_last())
            notebook.apply(upper, CellEvent.EXECUTED)
        elif result and result.last is not None:
            notebook.add_output(result, variable("_"), result.last)
            return


def _default_name(
    source: Source, cell: Cell | None, others: dict[str, Cell], cell_id: str | None
) -> str:
    names = source.names
    variables = [name for name in names.binds if name not in names.deletes and name != "_"]
    stem = next((name for name in reversed(variables) if name in names.sure), None)
    stem = stem or (variables[-1] if variables else "cell")
    number, name = 1, stem
    # With no id to go by, only the same code is taken for the same cell.
    while name in others and (cell_id or others[name].source.digest != source.digest):
        number += 1
        name = f"{stem}_{number}"
    kept = cell and cell.name.rpartition("_")[0] == stem and cell.name.rpartition("_")[2].isdigit()
    return cell.name if cell and kept else name


def declare_function(notebook: Notebook, host: Cell | None, task: FunctionTask) -> Cell:
    """Add a function task as a cell of one line, just below the cell that declared it."""
    if not task.name.isidentifier():
        raise FlowError(f'in a notebook\'s flow, "{task.name}" must be a valid variable name.')
    held = f"_function_of_{task.name}"
    defined = task.defaults
    given = [
        name
        for name in defined
        if name != task.name
        and (name in notebook.params or any(c.name == name for c in notebook.tasks))
    ]
    inputs, keywords = [*task.inputs, *given], [*task.keywords, *given]
    split = len(inputs) - len(keywords)
    places: list[int | str] = [*range(split), *keywords]
    unknown = {place: (name, UNKNOWN) for place, name in zip(places, inputs, strict=True)}
    changes = predict_call(task.fn, unknown).access.changes
    arguments = []
    for place, name in zip(places, inputs, strict=True):
        text = "_item" if task.options.each and place == 0 else _variable_of(name, notebook)
        if variable(name) in changes and name not in task.options.shared:
            text = f"__import__('copy').deepcopy({text})"
        arguments.append(f"{place}={text}" if isinstance(place, str) else text)
    call = f"{'await ' * (task.lane == 'async')}{held}({', '.join(arguments)})"
    each = (
        parse_each("_item", _variable_of(inputs[0], notebook), task.name)
        if task.options.each
        else None
    )
    text = call if each else f"{task.name} = {call}"
    if host is None:
        notebook.namespace.show(notebook.add_output(notebook.index.base, variable(held), task.fn))
    else:
        notebook.extra_outputs[held] = task.fn
    cell_id = f"{host.id if host else ''}\0{task.name}"
    if notebook.active and cell_id in notebook.by_id:  # a run is executing the declaring cell again
        return notebook.by_id[cell_id]
    for old in [
        c for c in notebook.tasks if c.function and c.name == task.name and c.id != cell_id
    ]:
        notebook.remove(old)
    cell = declare_task(
        notebook, cell_id, task.name, Source.parse(text, text, task.name), task.options, each
    )
    cell.function = True
    notebook.reorder()
    return cell


def _variable_of(task: str, notebook: Notebook) -> str:
    """Return the variable that holds a task's value."""
    cell = next((cell for cell in notebook.tasks if cell.name == task), None)
    binds = list(cell.source.names.binds) if cell and not cell.each else []
    return binds[-1] if binds and task not in binds else task


def parse_each(target: str, collection: str, title: str) -> Each:
    try:
        binder = Source.parse(target, f"{target} = {ITEM}", f"{title} --each")
        ast.parse(collection, mode="eval")
        return Each(binder, Source.parse(collection, collection, f"{title} --each"))
    except SyntaxError as error:
        raise FlowError(
            f"--each takes `NAME in EXPRESSION`, as in `--each url in urls`: {error.msg}."
        ) from None
