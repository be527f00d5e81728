"""Whether a cell's record still follows from the cells above it.

This looks only inside the notebook. Time, packages and files changed from outside are the
business of `reuse.rules`.
"""

import os

from flownb.analysis.paths import may_meet
from flownb.cache.results import NEW
from flownb.cells import ambient
from flownb.cells.book import FILE, Book, nearest
from flownb.cells.cell import Cell
from flownb.cells.reach import reach_of
from flownb.cells.versions import Bundle, Record, family, same_version
from flownb.tracing import files
from flownb.tracing.trace import Effects


def staleness(cell: Cell, book: Book) -> str:
    """Why the cell's record will not do, or nothing."""
    if cell.must_run or cell.record is None:
        return cell.must_run or NEW
    return outdated(cell.record, book)


def outdated(record: Record, book: Book) -> str:
    cell = record.cell
    if (record.code != cell.code) if cell.name else not same_code(record, cell):
        return "its code changed"
    moved: dict[str, Bundle | None] = {}
    names = record.inputs.keys() | reach_of(cell, book).reads.keys() if cell.name else record.inputs
    for name in sorted(names):
        old, new = record.inputs.get(name), book.version(name, cell)
        if old is not new and name not in cell.options.shared:
            book.link()
            if not same_version(name, old, new) or _hangs_on(record, name, new):
                return f"`{name.strip('<>')}` changed"
            moved[name] = new
    if record.changed and (
        extra := book.relatives(record.changed, cell).keys() - record.inputs.keys()
    ):
        return f"`{min(extra)}` shares an object that it changes"
    if cell.name and record.settings != ambient.settings_digest(cell, book):
        return "a setting changed"
    record.inputs |= moved
    return file_out_of_order(record, book)


def same_code(record: Record, cell: Cell) -> bool:
    """A plain cell's digest is worked out only if it is needed."""
    return (
        record.source is cell.source or getattr(record.source, "digest", "") == cell.source.digest
    )


def _hangs_on(record: Record, name: str, new: Bundle | None) -> bool:
    """Whether it matters which objects an input has, so that an equal one will not do."""
    old = record.inputs.get(name)
    if name in record.changed and len(record.changed) > 1:
        return True
    for bundle in record.outputs.values():
        if old in bundle.parents.values() or old in bundle.definers.values():
            return True
    # Another input may have shared its objects, or may do so now.
    others = {bundle for other, bundle in record.inputs.items() if bundle and other != name}
    return any(v and (v.children or v.links) and others & _sharers(v) for v in (old, new))


def _sharers(version: Bundle) -> set[Bundle]:
    return family(
        [version],
        lambda other: (
            bool(other.parents) or any(other in c.parents.values() for c in other.children)
        ),
    )


def writer_above(path: str, cell: Cell, book: Book) -> Record | None:
    writer = nearest(book.writers(FILE + path), cell)
    return writer.record if writer else None


def file_out_of_order(record: Record, book: Book) -> str:
    """Whether the cell used a file before a cell above it had finished with that file."""
    cell, effects = record.cell, record.effects
    for (how, path), seen in effects.looks.items():
        for written in book.files_in(path) if how.startswith("list") else [path]:
            upper = writer_above(written, cell, book)
            if upper is None:
                continue
            left = upper.effects.writes[written]
            if how == "read" and "~" not in seen + left and written not in upper.effects.appends:
                differs = not files.same(seen, left)
            else:
                differs = upper.finished > record.started and not files.same(
                    files.look(how, path, seen), seen
                )
            if differs:
                return _follow(cell, upper, written)
    for path, left in effects.writes.items():
        upper = writer_above(path, cell, book)
        if upper and upper.finished > record.started:
            if path in effects.appends:
                if is_rewritten(path, cell, book):
                    return _follow(cell, upper, path)
            elif nearest(book.writers(FILE + path), None) is cell and not is_on_disk(path, left):
                return _follow(cell, upper, path)
    return ""


def _follow(cell: Cell, upper: Record, path: str) -> str:
    cell.follows[upper.cell] = f"it writes {files.shown(path)}"
    return f"file {files.shown(path)} changed"


def is_on_disk(path: str, state: str) -> bool:
    return files.same(files.content(path, state), state)


def is_rewritten(path: str, cell: Cell, book: Book) -> bool:
    """Whether a cell above starts the file afresh, so that adding to it can be done over."""
    records = (c.record for c in book.writers(FILE + path) if c.position < cell.position)
    return any(record and path not in record.effects.appends for record in records)


def overwritten_input(cell: Cell, book: Book, earlier: Effects | None) -> tuple[Cell, str] | None:
    """A cell above whose file this one may read, but which a lower cell has since changed."""
    patterns = [pattern for how, pattern in reach_of(cell, book).conduct.files if how == "read"]
    seen = {path for _, path in earlier.looks} | earlier.appends.keys() if earlier else set()
    everything = [pattern for _, pattern in reach_of(cell, book).conduct.files]
    for path in book.files() if everything else ():
        upper = writer_above(path, cell, book)
        if upper and upper.effects.writes[path] == files.FOLDER and not os.path.isdir(path):
            return upper.cell, path
    for path in book.files() if patterns or seen else ():
        if path in seen or any(may_meet(pattern, os.path.basename(path)) for pattern in patterns):
            upper = writer_above(path, cell, book)
            if (
                upper
                and is_rewritten(path, cell, book)
                and not is_on_disk(path, upper.effects.writes[path])
            ):
                exact = path in seen or any("*" not in pattern for pattern in patterns)
                if exact or upper.cell.name:
                    return upper.cell, path
    return None


class Vouched:
    """The files whose state on disk says nothing about a cell, as a lower cell left them so."""

    def __init__(self, cell: Cell, book: Book) -> None:
        self._cell, self._book = cell, book

    def __contains__(self, path: object) -> bool:
        cell, book = self._cell, self._book
        assert isinstance(path, str)
        for written in [path, *book.files_in(path)]:
            last = nearest(book.writers(FILE + written), None)
            if last and last.record and last.position > cell.position:
                return is_on_disk(written, last.record.effects.writes[written])
        return False
