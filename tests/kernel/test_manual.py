"""The manual's examples, and the notebooks that no other test runs."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_examples_run(page, kernel, tmp_path):
    (tmp_path / "orders.csv").write_text("currency,amount\nNOK,5\n")
    (tmp_path / "rates.csv").write_text("currency,rate\nNOK,0.1\n")
    one = kernel()
    one.execute("base = '.'")
    cells = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert cells
    for number, cell in enumerate(cells):
        reply = one.execute(cell, f"c{number}")
        assert reply.status == "ok", reply.error


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def execute(name, folder, check):
    notebook = nbformat.read(ROOT / "notebooks" / name, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    return "".join(o.get("text", "") for c in notebook.cells for o in c.get("outputs", ()))


def test_run_it_again_reuses_everything_the_second_time(tmp_path):
    check = "print('items', *run.items('wettest').state, table.wet.sum(), flownb_runs.iloc[-2])"
    check = f"flownb_runs = %flow history\nflownb_runs = flownb_runs.tasks\n{check}"
    execute("01-quickstart.ipynb", tmp_path, "")  # the tour runs in one folder
    check += "\n%flow history 1"
    assert "items done done done 623 4 done" in execute("02-run-it-again.ipynb", tmp_path, check)
    assert "items reused reused reused 623 4 reused" in execute(
        "02-run-it-again.ipynb", tmp_path, check
    )


def test_targets_sum_to_55_and_the_diamond_overlaps(tmp_path):
    check = "t = diamond.timings; p = t[t.task.str.contains('Power')]\n"
    check += "print(len(t), p.start.max() < p.end.min(), Out[3].summary())"
    assert (
        execute("03-targets.ipynb", tmp_path, check)
        == "55\nsquares 30\ncubes 100\n4 True 2 reused\n"
    )
