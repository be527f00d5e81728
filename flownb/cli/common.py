"""The options and the kinds of output that several commands share."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
SCHEDULER = click.option("--scheduler", metavar="ADDRESS", help="The dask lane's cluster.")
WIDEST_CELL = 80


def use_scheduler(address: str | None) -> None:
    """Fails now if it cannot be reached. A kernel inherits the address."""
    if address:
        from flownb.lanes import cluster

        os.environ[cluster.ADDRESS] = address
        cluster.connect().close()


def write_private(path: Path, text: str, store: Path) -> None:
    """A new file is open only to those who may read the store. An old one keeps its mode."""
    opener = partial(os.open, mode=store.stat().st_mode & 0o666 if store.exists() else 0o600)
    with open(path, "w", encoding="utf-8", errors="replace", opener=opener) as file:
        file.write(text)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def tell(as_json: bool, data: object, sentence: str) -> None:
    return print_json(data) if as_json else print(sentence)


def print_table(frame: Any, as_json: bool, when_empty: str, floats: str = ".2f") -> None:
    """Not by pandas, whose JSON rounds numbers and whose text takes minutes for a big queue."""
    if as_json:
        rows = zip(*(_json_cells(column) for _, column in frame.items()), strict=True)
        names = list(frame)
        lines = (json.dumps(dict(zip(names, row, strict=True))) for row in rows)
        sys.stdout.write("[")
        sys.stdout.writelines(f"{',' * bool(n)}\n  {line}" for n, line in enumerate(lines))
        print("\n]")
    elif frame.empty:
        print(when_empty)
    else:
        columns = [_text_cells(c, floats) for _, c in frame.items() if c.notna().any()]
        sys.stdout.writelines("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True))


def _json_cells(column: Any) -> Any:
    import numpy as np

    from flownb.queue.codec import plain

    if column.dtype.kind != "M":
        return map(plain, column.tolist())
    texts = np.datetime_as_string(
        column.to_numpy("M8[ms]"), None, "UTC" if column.dt.tz else "naive"
    )
    return (None if text == "NaT" else text for text in texts.tolist())


def _text_cells(column: Any, floats: str) -> list[str]:
    from flownb.views.labels import one_line

    kind = column.dtype.kind
    show = f"{{:{floats}}}".format if kind == "f" else str
    pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
    cells = [column.name, *("" if gap else one_line(show(v), WIDEST_CELL) for v, gap in pairs)]
    width, pad = max(map(len, cells)), str.rjust if kind in "iuf" else str.ljust
    return [pad(cell, width) for cell in cells]
