import csv
import datetime as dt
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest

import flownb
from flownb.queue import reports
from flownb.queue.errors import QueueError
from tests.queue.helpers import numbered

TEXTS = ["=1+1", "{=A1}", "<r>A & B</r>", "http://example.com", "007", "Müller\nGmbH"]
CELLS = [
    *zip(TEXTS, TEXTS, strict=True),
    (-5, -5),
    (np.float32(0.5), 0.5),
    (Decimal("19.99"), 19.99),
    (True, True),
    (1234567890123456789, "1234567890123456789"),
    (float("nan"), None),
    (float("inf"), "inf"),
    (pd.NaT, None),
    (dt.date(2027, 1, 2), dt.datetime(2027, 1, 2)),
    (dt.date(1850, 1, 2), "1850-01-02"),
    (pd.Timestamp("2027-01-02 09:30"), dt.datetime(2027, 1, 2, 9, 30)),
    (pd.Timestamp("2027-01-02 09:30", tz="Europe/Paris"), "2027-01-02T09:30:00+01:00"),
    ({"é": [1, float("nan")]}, '{"é": [1, null]}'),
]


def test_excel_gets_each_value_as_it_is(tmp_path):
    queue = flownb.Queue("jobs")
    queue.add([{"v": value} for value, _ in CELLS])
    assert queue.export(tmp_path / "jobs.xlsx") == len(CELLS)
    columns = openpyxl.load_workbook(tmp_path / "jobs.xlsx").active.columns
    [cells] = [cells for head, *cells in columns if head.value == "data.v"]
    assert [cell.value for cell in cells] == [expected for _, expected in CELLS]
    assert "f" not in {cell.data_type for cell in cells}


def test_csv_has_a_column_for_each_field_and_no_formula(make, clock, tmp_path):
    queue = make()
    queue.add([{"name": "=1+1", "n": -5}, {"town": "Köln"}, {}], tags=["a", "b"])
    queue.next().complete({"paid": 1.5})
    queue.next().complete("skipped")
    assert queue.export(tmp_path / "jobs.csv", "completed") == 2
    with open(tmp_path / "jobs.csv", encoding="utf-8-sig", newline="") as file:
        rows = [list(row.items()) for row in csv.DictReader(file)]
    assert {("tags", "a; b"), ("added (UTC)", "2030-03-17 17:46:40")} < set(rows[0])
    names = ["result.paid", "result", "data.name", "data.n", "data.town"]
    assert rows[0][-5:] == list(zip(names, ["1.5", "", "'=1+1", "-5", ""], strict=True))
    assert rows[1][-5:] == list(zip(names, ["", "skipped", "", "", "Köln"], strict=True))


def test_what_is_encrypted_is_exported_only_on_request(tmp_path):
    queue, path = flownb.Queue("jobs", key="iban", secret="sesame"), tmp_path / "jobs.csv"
    queue.add({"iban": "DE02"})
    queue.export(path)
    assert b"DE02" not in path.read_bytes()
    queue.export(path, reveal=True)
    assert b"DE02" in path.read_bytes()


def test_what_excel_cannot_hold_is_refused_and_the_old_file_stays(tmp_path, monkeypatch):
    queue, path = flownb.Queue("jobs"), tmp_path / "jobs.xlsx"
    path.write_text("old")
    queue.add([*numbered(2), {"page": "x" * 40_000}])
    with pytest.raises(QueueError, match=r"the text in data\.page of item 3"):
        queue.export(path)
    monkeypatch.setattr(reports, "MAX_EXCEL_ROWS", 2)
    with pytest.raises(QueueError, match="cannot hold 3 items"):
        queue.export(path)
    with pytest.raises(QueueError, match="cannot tell a format"):
        queue.export(tmp_path / "jobs.xls")
    assert path.read_text() == "old"
