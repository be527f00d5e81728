"""A function task in a notebook's flow, as a cell."""

from flownb.analysis.predictor import predict_call
from flownb.cells.cell import Cell
from flownb.cells.declarations import declare_task, parse_each
from flownb.cells.notebook import Notebook
from flownb.cells.source import Source
from flownb.engine.access import variable
from flownb.engine.errors import FlowError
from flownb.flow.functions import FunctionTask
from flownb.values.info import UNKNOWN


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
    source = Source.parse(text, text, task.name)
    if (cell := notebook.by_id.get(cell_id)) is None:
        notebook.add(cell := Cell(cell_id, Source("", []), function=True))
        notebook.reorder()
    declare_task(notebook, cell, task.name, source, task.options, each)
    notebook.reorder()
    return cell


def _variable_of(task: str, notebook: Notebook) -> str:
    """Return the variable that holds a task's value."""
    cell = next((cell for cell in notebook.tasks if cell.name == task), None)
    binds = list(cell.source.names.binds) if cell and not cell.each else []
    return binds[-1] if binds and task not in binds else task
