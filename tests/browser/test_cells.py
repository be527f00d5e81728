import re
from pathlib import Path

from playwright.sync_api import expect

REPORT = Path(__file__).parents[1] / "cells" / "realistic" / "report.py"
WITH_A_FIGURE = (
    "monthly.temp_max.plot",
    "plt.subplots",
    "plt.scatter",
    "plt.figure",
    ".plot(",
    "barh",
)


def test_each_figure_of_a_report_appears_under_its_own_cell(open_notebook):
    cells = [cell.strip() for cell in REPORT.read_text().split("# %%\n")[1:]]
    notebook = open_notebook(
        "%load_ext flownb", *(f"%%task\n{cell}" for cell in cells), "%flow run"
    )
    notebook.run_all()
    expect(notebook.output(len(cells) + 1)).to_contain_text(f"{len(cells)} done")
    for index, cell in enumerate(cells, 1):
        figures = notebook.output(index).locator("img[src^='data:image/png']")
        expect(figures).to_have_count(int(any(call in cell for call in WITH_A_FIGURE)))


def test_results_below_an_edit_say_that_they_are_out_of_date(open_notebook):
    notebook = open_notebook(
        "%load_ext flownb",
        "size = 1",
        "%%task\na = size + 1",
        "%%task\nb = a * 100\nb",
        "%%task\nimport ipywidgets\nipywidgets.Button(description=f'{size} wide')",
        "%flow run",
    )
    notebook.run_all()
    below, widget = notebook.output(3), notebook.output(4)
    expect(widget.get_by_role("button", name="1 wide")).to_be_visible()
    for cell, old, new, why in [
        (2, "%%task\na = size + 1", "%%task\na = size + 2", "a was edited"),
        (1, "size = 1", "size = 2", "size changed"),
    ]:
        notebook.edit(cell, new)
        notebook.run(cell)
        expect(below).to_contain_text(re.compile(f"out of date.*{why}.*200", re.DOTALL))
        notebook.edit(cell, old)
        notebook.run(cell)
        expect(below).to_contain_text("done")
    notebook.edit(1, "size = 5")
    notebook.run(1)
    below.get_by_role("button", name="Run").click()
    expect(below).to_contain_text(re.compile("done.*600", re.DOTALL))
    expect(widget).to_contain_text("out of date")
