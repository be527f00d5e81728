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
