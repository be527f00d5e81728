"""A table of items as a spreadsheet, in which text stays text and numbers stay exact."""

import csv
import datetime as dt
import json
import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from flownb.flow.targets import LocalFileTarget
from flownb.queue import codec
from flownb.queue.errors import QueueError
from flownb.queue.reports import TIMES, Table

MAX_EXCEL_ROWS, MAX_EXCEL_COLUMNS, MAX_EXCEL_TEXT = 1_048_575, 16_384, 32_767  # Excel's own limits
MAX_EXCEL_DIGITS = 15  # that a spreadsheet keeps of a number
_FORMULA_PREFIXES = tuple("=+-@\t\r")
_EPOCH = dt.datetime(1970, 1, 1)


def check(path: Path, items: int) -> None:
    if path.suffix.lower() not in (".csv", ".xlsx"):
        raise QueueError(f"cannot tell a format from {path}. End it in .xlsx or .csv.")
    if path.suffix.lower() == ".xlsx" and items > MAX_EXCEL_ROWS:
        raise _too_big(f"{items:,} items", MAX_EXCEL_ROWS)


def _too_big(what: str, limit: int) -> QueueError:
    return QueueError(f"Excel cannot hold {what}; its most is {limit:,}. Export to .csv instead.")


def write(path: Path, table: Table) -> None:
    columns = _flatten(table)
    rows = chain([tuple(columns)], zip(*columns.values(), strict=True))
    if path.suffix.lower() == ".csv":
        # Excel takes a file for UTF-8 only if it starts with the mark.
        with LocalFileTarget(path).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows(map(_escape_formulas, rows))
    elif len(columns) > MAX_EXCEL_COLUMNS:
        raise _too_big(f"{len(columns):,} columns", MAX_EXCEL_COLUMNS)
    else:
        with LocalFileTarget(path).open("wb") as file:
            _write_workbook(file, list(columns), rows)


def _flatten(table: Table) -> dict[str, Iterable[Any]]:
    """The fields of the data and of the results get columns of their own."""
    columns: dict[str, Iterable[Any]] = {}
    for name, cells in table.items():
        if name in TIMES:
            columns[f"{name} (UTC)"] = map(_time, cells)
        elif name == "tags":
            columns[name] = map("; ".join, cells)
        elif name in ("data", "result"):
            dicts = [cell if type(cell) is dict else {} for cell in cells]
            for field in dict.fromkeys(chain.from_iterable(dicts)):
                columns[f"{name}.{field}"] = map(_cell, map(dict.get, dicts, repeat(field)))
            if set(map(type, cells)) - {dict, type(None)}:
                columns[name] = (None if type(cell) is dict else _cell(cell) for cell in cells)
        else:
            columns[name] = map(_cell, cells)
    return columns


def _time(moment: float | None) -> dt.datetime | None:
    return None if moment is None else _EPOCH + dt.timedelta(0, int(moment))


def _cell(value: Any) -> Any:
    """None, text, or a number, truth value or date that a spreadsheet can hold as it is."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, dt.date) and value.year > 1900 and not getattr(value, "tzinfo", None):
        return value
    if isinstance(value, Decimal) and value.is_finite() and len(str(value)) <= MAX_EXCEL_DIGITS:
        return value
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    value = codec.plain(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return str(value) if type(value) is int and abs(value) >= 10**MAX_EXCEL_DIGITS else value


def _escape_formulas(row: Sequence[Any]) -> list[Any]:
    """CSV has no other way to say that such text is not a formula."""
    return [
        f"'{cell}" if type(cell) is str and cell.startswith(_FORMULA_PREFIXES) else cell
        for cell in row
    ]


def _write_workbook(file: Any, names: list[str], rows: Iterable[Sequence[Any]]) -> None:
    from xlsxwriter import Workbook

    with Workbook(file, {"constant_memory": True, "use_zip64": True}) as book:
        sheet = book.add_worksheet("items")
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(names) - 1, 18)
        day, moment = (book.add_format({"num_format": f"yyyy-mm-dd{t}"}) for t in ("", " hh:mm:ss"))
        for row_number, row in enumerate(rows):
            for column, cell in enumerate(row):
                if cell is None or cell == "":
                    continue
                if type(cell) is str:
                    if sheet.write_string(row_number, column, cell):
                        raise _too_big(
                            f"the text in {names[column]} of item {row[0]}", MAX_EXCEL_TEXT
                        )
                elif isinstance(cell, dt.date):
                    style = moment if isinstance(cell, dt.datetime) else day
                    sheet.write_datetime(row_number, column, cell, style)
                else:
                    sheet.write(row_number, column, cell)
