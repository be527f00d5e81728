import os
import re
from pathlib import Path

import nbformat
import openpyxl
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError

import flownb

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
FIVE_ROWS = """
while not (count := run.progress.rows["workbook"].count) or count.done < 5:
    assert run.wait(0.01).state == "running"
"""


def execute(name, folder, stop=""):
    """Returns the text of each cell's output, by the cell's id."""
    book = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    for cell in book.cells:
        if cell.id == "stop" and stop:
            cell.source = stop
    NotebookClient(book, timeout=120, resources={"metadata": {"path": folder}}).execute()
    return {
        cell.id: "".join(o.get("text") or o.data.get("text/plain", "") for o in cell.outputs)
        for cell in book.cells
        if cell.cell_type == "code"
    }


def check_the_workbook(folder, shown):
    assert "1 request to the shop, 40 rows in the workbook" in shown["check"]
    [path] = folder.rglob("prices.xlsx")
    last = openpyxl.load_workbook(path).active["A41"]
    assert (last.value, last.data_type) == ("=1+1 bundle", "s")


def test_stop_and_rerun(tmp_path):
    shown = execute("04-stop-and-rerun", tmp_path)
    assert shown["stop"] == "'stopped'"
    gaps = [float(gap) for gap in re.findall(r"\+00:00 +([\d.]+) ", "".join(shown.values()))]
    assert max(gaps) >= 2
    check_the_workbook(tmp_path, shown)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_the_workbook_survives_a_kill(tmp_path):
    with pytest.raises(DeadKernelError):
        execute("04-stop-and-rerun", tmp_path, FIVE_ROWS + "import os; os.kill(os.getpid(), 9)")
    assert 5 <= flownb.Queue.list_all().loc[0, "completed"] < 40
    check_the_workbook(tmp_path, execute("04-stop-and-rerun", tmp_path))


def test_work_queue(tmp_path):
    shown = execute("05-work-queue", tmp_path)
    assert "will not be done by" in shown["alert"]
    assert "52 completed, 2 failed, 0 left" in shown["alert"]
    assert "•••" in shown["secret"] and "2 completed" in shown["reveal"]
    assert not any(
        secret in text for secret in ("E-1007", "52000", "4333") for text in shown.values()
    )
    assert "not the secret" in shown["rotate"]
