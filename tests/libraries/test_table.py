"""Produces the manual's table of libraries. FLOWNB_WRITE_TABLE=1 writes it there."""

import os
import re
import tomllib
from pathlib import Path

import pytest

from tests.cells.test_cases import write
from tests.notebook import Notebook

HERE = Path(__file__).parent
MANUAL = HERE.parents[1] / "docs" / "libraries.md"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
HEAD = "| Library | Right | Overlapped | Reused after a restart |\n|---|---|---|---|\n"


def run(cells, plain=False):
    book = Notebook(cells, plain=plain).run_all()
    rows = {} if plain else book.run().progress.rows
    return book.show("one, two"), rows and ("one" not in rows["two"].upstream, book.ran())


def measure(row, new_process):
    cells = [row["setup"].replace("MODEL", MODEL)]
    for number, name in enumerate(["one", "two"], 1):
        use = re.sub(r"\bN\b", str(number), row["use"]).replace("MODEL", MODEL)
        cells.append(f"%%task {name}\n{name} = {use}")
    want, _ = new_process(run, cells, True)
    first, (overlapped, _) = new_process(run, cells)
    again, (_, ran) = new_process(run, cells)
    marks = (first == again == want, overlapped, not ran)
    return f"| {row['library']} | {' | '.join('yes' if mark else 'no' for mark in marks)} |\n"


@pytest.mark.timeout(600)
def test_the_manual_has_what_is_measured(new_process, s3, llm):
    write({"a.csv": "x\n1\n2\n", ".env": "HOST=db"})
    s3.put_object(Bucket="bucket", Key="table.csv", Body="x\n1\n")
    rows = tomllib.loads((HERE / "table.toml").read_text())["row"]
    table = HEAD + "".join(measure(row, new_process) for row in rows)
    updated = re.sub(re.escape(HEAD) + r"(\|.*\n)*", table, MANUAL.read_text())
    if os.environ.get("FLOWNB_WRITE_TABLE"):
        MANUAL.write_text(updated)
    assert table in MANUAL.read_text()
    assert not re.search(r"(?m)^\|[^|]+\| no ", table)
