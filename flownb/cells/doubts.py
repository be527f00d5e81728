"""Which results an edit has put in doubt. Quick enough to ask after any cell."""

from flownb.cells import currency
from flownb.cells.book import Book
from flownb.cells.cell import Cell


def doubted(book: Book) -> dict[Cell, str]:
    """Each with its root cause. Only variables are followed: files and time are left to a run."""
    causes: dict[Cell, str] = {}
    for cell in book.cells:
        record = cell.record
        if record is None or not record.from_task:
            continue
        givers = (bundle.record.cell for bundle in record.inputs.values() if bundle)
        moved = (book.version(name, cell) is not seen for name, seen in record.inputs.items())
        cause = next((causes[giver] for giver in givers if giver in causes), "")
        if cell.name and record.code != cell.code:
            cause = f"`{cell.name}` was edited"
        elif not cause and any(moved):
            cause = currency.staleness(cell, book)
        if cause:
            causes[cell] = cause
    return causes
