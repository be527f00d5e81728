"""Cells joining and leaving the notebook, with the checks that leave it as it was on a mistake."""

import ast
import copy
import keyword
import time

from flownb.analysis.judge import judge_call
from flownb.cells import parameters
from flownb.cells.book import Book, is_builtin, nearest
from flownb.cells.cell import Cell, Each
from flownb.cells.each import ITEM
from flownb.cells.order import waits
from flownb.cells.planning import Nodes, needed, placement
from flownb.cells.reach import is_unsettled, known_at, provide_last_value, reach_of
from flownb.cells.source import Source
from flownb.engine.errors import FlowError, suggest
from flownb.flow.functions import NO_OPTIONS, FunctionTask
from flownb.flow.options import Options
from flownb.values.info import UNKNOWN, kind_of


def declare_task(
    book: Book,
    cell_id: str | None,
    name: str | None,
    source: Source,
    options: Options,
    each: Each | None = None,
) -> Cell:
    """Without an id, a task is known by its name."""
    book.space.take_stock_once()
    cell = book.by_id.get(cell_id or "")
    flow = (cell.section if cell else book.section_for(cell_id)).flow
    others = {c.name: c for c in book.tasks if c.section.flow == flow and c is not cell}
    name = name or _default_name(source, cell, others, cell_id)
    if each and (not name.isidentifier() or keyword.iskeyword(name)):
        raise FlowError(
            f'the results of --each are bound to the task\'s name, so "{name}" will not do.'
        )
    if each and not source.has_value and not source.actions.calls:
        raise FlowError("an --each cell ends with an expression, which is the item's result.")
    if name in others and cell_id and not book.saved.has_lost(others[name].id):
        raise FlowError(
            f'another cell is already the task "{name}". Rename one of them, or if that cell has '
            f"gone, use `%flow remove {name}`."
        )
    for other in options.after:
        book.task(other, flow)
    if name in others and cell_id:
        book.remove(others[name])
    cell = cell if cell_id else others.get(name)
    before = copy.copy(cell)
    if cell is None:
        cell = Cell(cell_id or f"task {flow} {name}", source, name, options, each)
        book.add(cell)
    else:
        if cell.name != name:
            book.set_record(cell, None)
        book.rewrite(cell, source, name=name, options=options, each=each, written=None, opens=None)
    try:
        if any(book.task(other, flow).position >= cell.position for other in options.after):
            Nodes(book, flow).plan(needed([cell], book))  # refuses a cycle
    except FlowError:
        if before is None:
            book.remove(cell)
        else:
            book.rewrite(
                cell, before.source, name=before.name, options=before.options, each=before.each
            )
        raise
    cell.pending, cell.executed_at, cell.failure = True, time.time(), None
    cell.holds_since = cell.executed_at
    cell.cut_short = False
    cell.executions += 1
    _prepare(cell, book)
    return cell


def declare_plain(book: Book, cell_id: str | None, source: Source, title: str) -> Cell:
    book.space.take_stock_once()
    cell = book.by_id.get(cell_id or "")
    if cell is None:
        cell = Cell(cell_id or f"cell {time.time_ns()} {len(book.by_id)}", source, title=title)
        book.add(cell)
    else:
        if cell.name:
            book.set_record(cell, None)
        if cell.view:
            cell.view.close()
            cell.view = None
        _remove_functions(book, cell)
        reopens = cell.opens is not None
        book.rewrite(
            cell,
            source,
            name="",
            options=NO_OPTIONS,
            each=None,
            written=None,
            opens=None,
            title=title,
            pending=False,
            failure=None,
        )
        if reopens:
            book.reorder()
    cell.executed_at = time.time()
    _prepare(cell, book)
    return cell


def remove(book: Book, cell: Cell) -> None:
    _remove_functions(book, cell)
    book.remove(cell)
    if cell.name and book.active is None:
        book.space.publish()


def _remove_functions(book: Book, host: Cell) -> None:
    for other in [c for c in book.cells if c.function and c.id.startswith(f"{host.id}\0")]:
        book.remove(other)


def reaches_outside(cell: Cell, book: Book) -> bool:
    """Whether running a task once more might do harm."""
    conduct = reach_of(cell, book).conduct
    seen = cell.record is not None and bool(cell.record.effects.external)
    return bool(cell.name) and (seen or bool(conduct.uses) or bool(cell.source.unreadable))


def parse_condition(text: str) -> Source:
    try:
        quoted = getattr(ast.parse(text, mode="eval").body, "value", None)
        if isinstance(quoted, str):
            return parse_condition(quoted)
    except SyntaxError as error:
        raise FlowError(f"--until takes a Python expression: {error.msg}.") from None
    return Source.parse(text, text, "--until")


def _prepare(cell: Cell, book: Book) -> None:
    if book.params:
        parameters.apply(cell, book)
    provide_last_value(cell, book)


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


def declare_function(book: Book, host: Cell | None, task: FunctionTask) -> Cell:
    """A function task is a cell of one line, just below the cell that declared it."""
    if not task.name.isidentifier():
        raise FlowError(f'in a notebook\'s flow, "{task.name}" must be a valid variable name.')
    held = f"_function_of_{task.name}"
    defined = task.defaults
    given = [
        name
        for name in defined
        if name != task.name and (name in book.params or any(c.name == name for c in book.tasks))
    ]
    inputs, keywords = [*task.inputs, *given], [*task.keywords, *given]
    split = len(inputs) - len(keywords)
    places: list[int | str] = [*range(split), *keywords]
    changes = judge_call(
        task.fn, {p: (n, UNKNOWN) for p, n in zip(places, inputs, strict=True)}
    ).changes
    arguments = []
    for place, name in zip(places, inputs, strict=True):
        variable = _variable_of(name, book)
        text = "_item" if task.options.each and place == 0 else variable
        if name in changes and name not in task.options.shared:
            text = f"__import__('copy').deepcopy({text})"
        arguments.append(f"{place}={text}" if isinstance(place, str) else text)
    call = f"{'await ' * (task.lane == 'async')}{held}({', '.join(arguments)})"
    each = (
        parse_each("_item", _variable_of(inputs[0], book), task.name) if task.options.each else None
    )
    text = call if each else f"{task.name} = {call}"
    if host is None:
        book.namespace[held] = task.fn
        book.space.published[held] = book.add_output(book.base, held, task.fn)
    else:
        book.extra_outputs[held] = task.fn
    cell_id = f"{host.id if host else ''}\0{task.name}"
    if book.active and cell_id in book.by_id:  # a run is executing the declaring cell again
        return book.by_id[cell_id]
    for old in [c for c in book.tasks if c.function and c.name == task.name and c.id != cell_id]:
        book.remove(old)
    cell = declare_task(
        book, cell_id, task.name, Source.parse(text, text, task.name), task.options, each
    )
    cell.function = True
    book.reorder()
    return cell


def _variable_of(task: str, book: Book) -> str:
    """The variable that holds a task's value."""
    cell = next((cell for cell in book.tasks if cell.name == task), None)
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


def _is_yet_to_come(names: str, cell: Cell, book: Book) -> bool:
    name = names.partition(",")[0]
    return bool(book.binders(name)) and known_at(name, cell, book).kind == "unknown"


def describe(cell: Cell, book: Book) -> tuple[str, list[tuple[str, str]], list[str]]:
    """For a task's status line: its lane, where each input comes from, and what else to know."""
    reach, where = reach_of(cell, book), placement(cell, book)
    inputs, notes = [], [where.why] if where.why else []
    for name in reach.reads if not reach.sees_all else cell.source.names.reads:
        givers = {*book.binders(name), *book.writers(name)} - {cell}
        giver, bundle = nearest(givers, cell), book.version(name, cell)
        if giver is None and bundle is None:
            if name in cell.source.names.required and not is_builtin(name) and not reach.alone:
                known = [*book.names(), *(n for c in book.cells for n in c.source.names.binds)]
                notes.append(f"No cell above defines `{name}`.{suggest(name, set(known) - {name})}")
            continue
        kind = bundle.known(name).kind if bundle and not (giver and is_unsettled(giver)) else ""
        # What was imported before flownb was loaded has no cell to tell that it was.
        imported = name in giver.source.actions.imports if giver else _is_a_librarys(name, book)
        if kind != "module" and not imported:
            inputs.append((name, (giver or book.base).label))
        unplaced = [c for c in (cell, *givers) if c.id not in book.saved.places]
        if giver and len(givers) > 1 and unplaced and book.saved.path:
            notes.append(
                f"Several cells write `{name}`; it is taken from `{giver.label}`. Saving "
                "the notebook settles the order."
            )
    others = [
        w
        for w in waits(cell, book, lambda other: bool(other.name))
        if not w.why.startswith("it gives")
    ]
    # Until a value exists, nearly any method may change it, and nearly all turn out not to.
    others = [w for w in others if not (w.caution and _is_yet_to_come(w.carries, cell, book))]
    notes += [f"{wait.sentence()}.{wait.advice()}".removesuffix(".") for wait in others[-3:]]
    return where.lane, inputs, notes


def _is_a_librarys(name: str, book: Book) -> bool:
    value = book.namespace.get(name)
    return kind_of(value) == "definition" and getattr(value, "__module__", "") != "__main__"
