"""Runs a task cell once more on the kernel's own thread, and lets its error through."""

import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from flownb.cells import ambient, filing, surprises
from flownb.cells.book import Book
from flownb.cells.cell import Cell
from flownb.cells.each import EachTurn
from flownb.cells.reach import reach_of
from flownb.cells.turn import Turn
from flownb.engine.errors import FlowError
from flownb.engine.graph import Node
from flownb.flow.items import Batch, Item
from flownb.lanes.loop import run_coroutine


def debug(cell: Cell, item: str | None, book: Book) -> None:
    """Nothing is recorded or stored."""
    if item is not None and not cell.each:
        raise FlowError(f'task "{cell.name}" has no items.')
    call: Any = SimpleNamespace()
    with book.lock:
        reach = reach_of(cell, book)
        turn = (EachTurn if cell.each else Turn)(
            cell, reach, filing.key_of(cell, reach, book), "sync", book
        )
        turn.hold(turn)
    try:
        with book.lock:
            turn.prepare(call, ambient.install_settings(cell, book))
            if isinstance(turn, EachTurn):
                collection = turn.collection()
                turn.batch = Batch(Node(cell.name), cell.options, collection)
                turn.begin_item(Item("", index=_index(cell, item, collection, turn.batch)), call)
                turn.program.shows_value = True
        if inspect.iscoroutine(result := call.fn(*call.args)):
            run_coroutine(result)
    finally:
        with book.lock:
            surprises.settle(turn, ())
            book.space.publish()


def _index(cell: Cell, item: str | None, collection: object, batch: Batch) -> int:
    """An item is named by its value or key, else by its number. The default is the first that
    failed."""
    if item is None:
        return cell.failed_item
    for labels in (batch.values, collection if isinstance(collection, Mapping) else ()):
        for index, label in enumerate(labels):
            if isinstance(label, str | int | float) and str(label) == item:
                return index
    if item.isdigit() and int(item) < len(batch.values):
        return int(item)
    raise FlowError(f'task "{cell.name}" has no item {item!r} among its {len(batch.values)}.')
